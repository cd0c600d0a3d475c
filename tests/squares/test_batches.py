"""`least_squares(batch=True)`."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import manifold_caution as mc
from benchmarks.registration import kabsch, problem
from benchmarks.solver_waits import registration_waits
from manifold_caution.solvers.squares import lockstep
from tests.zoo import F64, SOLVABLE

TIMES = np.linspace(0, 3, 15)


@pytest.mark.parametrize("dtype", [F64, torch.float32], ids=str)
def test_registrations_equal_kabschs_in_their_own_dtype(dtype):
    points, seen, start = problem(64, dtype)
    manifolds = mc.Rotations(), mc.Euclidean()
    result = mc.least_squares(lambda z: points @ z[0] + z[1] - seen, start, manifolds, batch=True)
    assert result.success.all()
    assert result.nit.max() < 15
    assert_close(result.x[0], kabsch(points, seen), rtol=0, atol=1e-9 if dtype is F64 else 1e-5)
    assert_close(result.cost, result.fun.double().square().sum((1, 2)) / 2)


@pytest.mark.parametrize("name", SOLVABLE)
def test_on_every_manifold_each_problem_ends_as_it_would_alone(name):
    case, manifold = SOLVABLE[name], mc.CautiousManifold(SOLVABLE[name].manifold)
    start = case.point((3,))
    pull = 0.05 * torch.randn_like(case.gap(start, start))

    def solve(k, **settings):
        def residuals(x):
            return case.gap(torch.cat(x, -2) if isinstance(x, tuple) else x, start[k]) - pull[k]

        return mc.least_squares(residuals, manifold.unpack(start[k]), case.manifold, **settings)

    together = solve(slice(None), batch=True)
    assert together.success.all()
    assert_close(together.fun[1], solve(1).fun, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "way", ["autograd", "differences", "jac", "linear", "huber", "box", "large"]
)
def test_curve_fits_equal_those_made_one_by_one(way, monkeypatch):
    rng = np.random.default_rng(0)
    y = rng.uniform(1, 3, (6, 1)) * np.exp(-rng.uniform(0.5, 2, (6, 1)) * TIMES) + rng.normal(
        0, 0.02, (6, 15)
    )
    xp, cast = (np, np.array) if way in ("differences", "jac") else (torch, torch.tensor)

    def residuals(b, y):
        return b["size"] * xp.exp(-b["rate"] * cast(TIMES)) - y

    def jac(b, _):
        decay = np.exp(-b["rate"] * TIMES)
        return np.stack([decay, -b["size"] * TIMES * decay], -1)

    if way == "large":
        monkeypatch.setattr(lockstep, "MOST_ENTRIES", 0)
    settings = {
        "jac": {"jac": jac},
        "linear": {"linear": "size"},
        "huber": {"loss": "huber", "f_scale": 0.02},
        "box": {"manifold": mc.Box(0, 1.5)},
    }.get(way, {})

    def solve(y, **batch):
        start = {name: cast(np.ones((*y.shape[:-1], 1))) for name in ("size", "rate")}
        return mc.least_squares(residuals, start, args=(cast(y),), **settings, **batch)

    together = solve(y, batch=True)
    assert together.success.all()
    for k, alone in enumerate(map(solve, y)):
        assert_close(together.fun[k], alone.fun, rtol=0, atol=1e-6)
        assert_close(together.covariance()[k], alone.covariance(), rtol=1e-4, atol=0)
        assert_close(together.stderr["rate"][k], alone.stderr["rate"], rtol=1e-4, atol=0)
        assert np.allclose(together.jac[k], alone.jac, atol=1e-5)


def test_each_problem_has_its_own_status():
    y = torch.tensor([[2.0], [torch.nan], [-1.0]], dtype=F64)
    result = mc.least_squares(
        lambda x: x.exp() - y * torch.ones(2), torch.zeros(3, 1, dtype=F64), batch=True
    )
    assert [status.name for status in result.status] == ["CONVERGED", "NOT_FINITE", "FLAT"]
    assert result.x[0].item() == pytest.approx(np.log(2))
    assert result.stderr[:, 0].isnan().tolist() == [False, True, True]


def test_residuals_without_the_axis_of_problems_are_refused():
    with pytest.raises(ValueError, match="leading axis of 3 problems"):
        mc.least_squares(lambda x: x.flatten(), torch.zeros(3, 2), batch=True)


def test_an_iteration_waits_once_for_a_device():
    assert np.diff(registration_waits()[3:8]).tolist() == [1] * 4
