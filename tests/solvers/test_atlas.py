import numpy as np
import pytest
import scipy.linalg
import torch

import manifold_caution as mc
from tests.zoo import F64

D = torch.arange(1.0, 21, dtype=F64)


@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-8, 0), (1e8, 0), (1, 1e6)])
@pytest.mark.parametrize("rotated", [False, True])
def test_a_rayleigh_optimum_on_the_sphere(scale, shift, rotated):
    basis = mc.Stiefel().random(20, 20, dtype=F64) if rotated else torch.eye(20, dtype=F64)
    a = basis * D @ basis.T
    r = mc.minimize(
        lambda x: scale * x @ a @ x + shift, torch.randn(20, dtype=F64), mc.Sphere(), method="atlas"
    )
    assert (r.x @ a @ r.x).item() == pytest.approx(1, abs=1e-6)
    assert r.success


@pytest.mark.parametrize(
    "settings", [{}, {"mask": None}, {"mask": "tangent"}, {"options": {"lookahead": True}}]
)
def test_a_procrustes_optimum_on_stiefel_from_numpy(settings):
    a = np.random.default_rng(0).standard_normal((8, 3))
    r = mc.minimize(
        lambda x: ((x - a) ** 2).sum(),
        np.eye(8, 3),
        mc.Stiefel(),
        jac=lambda x: 2 * (x - a),
        method="atlas",
        **settings,
    )
    assert r.fun == pytest.approx(((scipy.linalg.polar(a)[0] - a) ** 2).sum(), abs=1e-6)


def test_success_is_as_honest_as_any_other_methods():
    def solve(x0, **settings):
        return mc.minimize(lambda x: D @ x**2, x0, mc.Sphere(), method="atlas", **settings)

    start = torch.ones(20, dtype=F64)
    short = solve(start, maxiter=20)
    assert (short.status, short.nit) == (mc.Status.MAX_ITERATIONS, 20)
    assert (np.diff(short.history.cost) <= 0).all()
    assert solve(start, jac=lambda x: -2 * D * x).status == mc.Status.WRONG_GRADIENT
    assert solve(torch.eye(20, dtype=F64)[19]).fun == pytest.approx(1)


def test_a_batch_of_products_takes_each_problems_own_path():
    scales = torch.tensor([1, 1e4, torch.nan], dtype=F64)
    x0 = (torch.randn(3, 20, dtype=F64), torch.randn(3, 4, 2, dtype=torch.complex128))

    def solve(x0, scale, batch):
        def cost(z):
            return scale * (z[0] ** 2 @ D + z[1][..., 0, :].real.sum(-1))

        return mc.minimize(
            cost, x0, (mc.Sphere(), mc.Stiefel()), method="atlas", batch=batch, maxiter=300
        )

    together, alone = solve(x0, scales, True), solve((x0[0][1], x0[1][1]), 1e4, False)
    np.testing.assert_allclose(together.history.cost[:30, 1], alone.history.cost[:30], rtol=1e-6)
    assert (together.fun / scales)[:2].tolist() == pytest.approx([1 - 2**0.5] * 2, abs=1e-5)
    assert together.status[2] == mc.Status.NOT_FINITE
