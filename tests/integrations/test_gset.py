"""The larger max-cut relaxations of Helmberg and Rendl's Gset, with the default method."""

import pytest

import manifold_caution as mc
from benchmarks.problems import max_cut

CERTIFIED = {
    "G14": 3191.566804,
    "G22": 14135.945728,
    "G43": 7032.221842,
    "G48": 6000,
    "G51": 4006.255522,
}
TABULATED = {"G11": 629.1648, "G32": 1567.640}  # SDPLIB's seven digits; badly conditioned


@pytest.mark.parametrize(("graph", "optimum"), (CERTIFIED | TABULATED).items())
def test_the_known_optimum_is_reached(graph, optimum, data):
    p = max_cut(data, graph, seed=1)
    r = mc.minimize(p.fun, p.x0, mc.Sphere(), jac=p.jac)
    assert r.success
    assert -r.fun == pytest.approx(optimum, rel=1e-9 if graph in CERTIFIED else 1e-6)
