import itertools

import geoopt
import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

import manifold_caution as mc
from tests.zoo import F64, tensor

NON_NEGATIVE = {"type": "ineq", "fun": lambda x: x}


def best_non_negative_axis(c):
    """Try every support: on the right one, the answer is a leading eigenvector."""
    best, n = -np.inf, len(c)
    for support in itertools.chain(*(itertools.combinations(range(n), k) for k in range(1, n + 1))):
        values, vectors = np.linalg.eigh(c[np.ix_(support, support)])
        if abs(np.sign(vectors[:, -1]).sum()) == len(support):
            best = max(best, values[-1])
    return best


@pytest.fixture
def covariance():
    signal = tensor(3, 2, 1, 1, -1, -0.5, 0.2)
    noise = torch.randn(7, 7, dtype=F64)
    return torch.outer(signal, signal) + 0.1 * noise @ noise.T


@pytest.mark.parametrize("method", [None, "cg", "trust-regions"])
@pytest.mark.parametrize(("scale", "units"), [(1, 1), (1e-8, 1e4), (1e8, 1e-4)])
def test_non_negative_pca(covariance, method, scale, units):
    rule = {"type": "ineq", "fun": lambda x: units * x}
    x0 = torch.ones(7, dtype=F64)
    r = mc.minimize(
        lambda x: -scale * x @ covariance @ x, x0, mc.Sphere(), constraints=rule, method=method
    )
    assert r.success
    assert -r.fun / scale == pytest.approx(best_non_negative_axis(covariance.numpy()), rel=1e-7)
    assert r.violation == pytest.approx(max(0, -units * r.x.min()), abs=0)
    assert r.violation <= 1e-8 * units
    assert r.fun == r.history[-1].cost
    pull, multipliers = -2 * covariance @ r.x, r.multipliers[0] * units / scale
    assert multipliers.min() >= 0
    assert multipliers.max() > 1
    assert mc.Sphere().proju(r.x, pull - multipliers).norm() < 1e-5
    assert (multipliers * r.x).abs().max() < 1e-6


@pytest.mark.parametrize(
    "jac", [None, lambda x: np.eye(7), lambda x: scipy.sparse.eye_array(7).tocsr()]
)
def test_numpy_constraints_with_any_form_of_jacobian(covariance, jac):
    c = covariance.numpy()
    rule = NON_NEGATIVE | {"jac": jac}
    r = mc.minimize(
        lambda x: -x @ c @ x, np.ones(7), mc.Sphere(), jac=lambda x: -2 * c @ x, constraints=[rule]
    )
    assert r.success
    assert -r.fun == pytest.approx(best_non_negative_axis(c), rel=1e-7)


def test_an_equality_and_an_idle_inequality_have_the_multipliers_of_the_closed_form():
    rules = [
        {"type": "EQ", "fun": lambda x, height: x[2] - height, "args": (0.6,)},
        {"type": "ineq", "fun": lambda x: x[1] + 0.5},
    ]
    r = mc.minimize(lambda x: x[0], tensor(1, 1, 1), mc.Sphere(), constraints=rules)
    assert r.success
    assert_close(r.x, tensor(-0.8, 0, 0.6), rtol=0, atol=1e-7)
    # The optimum is −√(1 − h²), and its derivative in h is the multiplier.
    assert [m.item() for m in r.multipliers] == pytest.approx([0.75, 0], abs=1e-6)


def test_a_batch_with_an_infeasible_problem():
    heights = tensor(0.6, 2.0, -0.8)
    rule = {"type": "eq", "fun": lambda x: x[:, 2] - heights}
    r = mc.minimize(
        lambda x: x[:, 0], torch.ones(3, 3, dtype=F64), mc.Sphere(), constraints=rule, batch=True
    )
    assert r.status == [mc.Status.CONVERGED, mc.Status.INFEASIBLE, mc.Status.CONVERGED]
    assert_close(r.fun[[0, 2]], tensor(-0.8, -0.6))
    assert r.violation[1] == pytest.approx(1)


def test_maxiter_covers_all_the_rounds(covariance):
    r = mc.minimize(
        lambda x: -x @ covariance @ x,
        torch.ones(7, dtype=F64),
        mc.Sphere(),
        constraints=NON_NEGATIVE,
        maxiter=30,
    )
    assert (r.status, r.nit) == (mc.Status.MAX_ITERATIONS, 30)


@pytest.mark.parametrize("dtype", [F64, torch.float32])
@pytest.mark.parametrize(
    ("kind", "fun", "cost"),
    [
        ("ineq", lambda x: torch.stack([1e10 - x[3], torch.inf - x[2], 0.25 - x[0] ** 2]), 1.75),
        ("ineq", lambda x: np.exp(10) - (40 * x[0] ** 2).exp(), 1.75),
        ("eq", lambda x: torch.stack([1e4 * (x[0] - 0.5), x[1] - 0.5]), 2.25),
        ("ineq", lambda x: x[:0], 1),
    ],
)
def test_each_constraint_is_held_in_its_own_units(dtype, kind, fun, cost):
    d, x0 = torch.arange(1, 9, dtype=dtype), torch.tensor([4, 1, 1, 1, 1, 1, 1, 1], dtype=dtype)
    r = mc.minimize(lambda x: d @ x**2, x0, mc.Sphere(), constraints={"type": kind, "fun": fun})
    assert r.success
    assert r.fun == pytest.approx(cost, abs=1e-4 if dtype == torch.float32 else 1e-7)


def test_a_penalty_does_not_loosen_the_tolerance_at_a_kink():
    target, rule = 2 * torch.randn(4, 3, dtype=F64), {"type": "eq", "fun": lambda w: w[0, 0]}
    r = mc.minimize(
        lambda w: (w - target).square().sum(),
        torch.randn(4, 3, dtype=F64),
        mc.SpectralSphere(),
        constraints=rule,
    )
    assert r.success
    assert r.grad_norm < 1e-4


@pytest.mark.parametrize("cost", [lambda x: x.sum(), lambda x: (x + tensor(1, 0.3)).square().sum()])
def test_an_optimum_at_the_origin_is_feasible(cost):
    r = mc.minimize(cost, tensor(1, 2), geoopt.Euclidean(), constraints=NON_NEGATIVE)
    assert r.success
    assert r.x.abs().max() < 1e-8


@pytest.mark.parametrize(
    ("dtype", "size"), [(F64, 1e-14), (F64, 0), (torch.float32, 1e-8), (torch.float32, 1e-6)]
)
def test_a_tiny_start_does_not_set_the_penalty_for_good(dtype, size):
    d, c = tensor(1, 10, 100, dtype=dtype), tensor(1, 2, 3, dtype=dtype)
    rule = {"type": "eq", "fun": lambda x: x.sum() - 1}
    r = mc.minimize(lambda x: d @ (x - c) ** 2, size * c, geoopt.Euclidean(), constraints=rule)
    assert r.success
    assert_close(r.x, c - 5 / d / (1 / d).sum(), rtol=0, atol=1e-4)
    assert r.multipliers[0].item() == pytest.approx(-10 / 1.11, rel=1e-3)
