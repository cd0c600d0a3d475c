"""Small problems that other solvers get wrong, under every method."""

import geoopt
import numpy as np
import pytest
import scipy.io
import torch
from torch.testing import assert_close

import manifold_caution as mc
from benchmarks.problems import quadratic
from tests.zoo import F64, METHODS, tensor

D = torch.arange(1.0, 21, dtype=F64)
AXES = torch.eye(20, dtype=F64)

every_method = pytest.mark.parametrize("method", METHODS)


def rayleigh(x):
    return (D.to(x.dtype) * x * x).sum(-1)


def start():
    return mc.Sphere().random(20, dtype=F64)


@every_method
@pytest.mark.parametrize(("scale", "shift"), [(1, 0), (1e-8, 0), (1e8, 0), (1, 1e6), (1, -1)])
@pytest.mark.parametrize("tol", [None, 1e-7])
def test_success_does_not_depend_on_the_costs_scale_or_shift(method, scale, shift, tol):
    r = mc.minimize(
        lambda x: scale * rayleigh(x) + shift, start(), mc.Sphere(), method=method, tol=tol
    )
    assert r.success
    assert_close(r.x.abs(), AXES[0], rtol=0, atol=1e-6)


@every_method
@pytest.mark.parametrize("axis", [0, 1, 19])
def test_a_start_at_the_minimum_a_saddle_or_the_maximum_ends_at_the_minimum(method, axis):
    r = mc.minimize(rayleigh, AXES[axis], mc.Sphere(), method=method)
    assert r.success
    assert r.fun == pytest.approx(1, abs=1e-12)
    assert (r.nit == 0) == (axis == 0)


@every_method
def test_a_warm_start_succeeds_at_once(method):
    first = mc.minimize(rayleigh, start(), mc.Sphere())
    again = mc.minimize(rayleigh, first.x, mc.Sphere(), method=method)
    assert again.success
    assert again.nit <= 20


@every_method
@pytest.mark.parametrize("scale", [1, 1e-8, 1e8])
def test_float32_stays_float32(method, scale):
    r = mc.minimize(lambda x: scale * rayleigh(x), start().float(), mc.Sphere(), method=method)
    assert r.success
    assert r.x.dtype == torch.float32
    assert r.fun / scale == pytest.approx(1, abs=1e-5)


def test_a_start_off_the_manifold_is_projected_unless_it_is_zero():
    r = mc.minimize(rayleigh, 0.1 * start(), mc.Sphere())
    assert r.fun == pytest.approx(1)
    assert r.history.cost[0] > 1
    with pytest.raises(ValueError, match=r"all zeros.*random"):
        mc.minimize(rayleigh, 0 * start(), mc.Sphere())


@every_method
@pytest.mark.parametrize("factor", [-2, 1, 4])
@pytest.mark.parametrize("x0", [torch.ones(20, dtype=F64), AXES[19]])
def test_a_wrong_gradient_is_named(method, factor, x0):
    if factor > 0 and x0[19] == 1:
        x0 = x0 + 0.3  # at a stationary point, a gradient of the wrong size is still zero
    r = mc.minimize(rayleigh, x0, mc.Sphere(), jac=lambda x: factor * D * x, method=method)
    assert not r.success
    assert r.status == mc.Status.WRONG_GRADIENT
    assert "gradient" in r.message


@pytest.mark.parametrize("seed", range(5))
def test_a_gradient_with_a_small_term_missing_does_not_succeed(seed):
    torch.manual_seed(seed)
    pull = 0.01 * torch.randn(20, dtype=F64)
    r = mc.minimize(lambda x: rayleigh(x) + pull @ x, start(), mc.Sphere(), jac=lambda x: 2 * D * x)
    assert not r.success
    assert "check_gradient" in r.message


@every_method
def test_a_run_cut_short_describes_its_point(method):
    r = mc.minimize(rayleigh, start(), mc.Sphere(), method=method, maxiter=3)
    assert (r.success, r.status, r.nit, len(r.history)) == (False, mc.Status.MAX_ITERATIONS, 3, 4)
    assert r.fun == r.history[-1].cost == pytest.approx(rayleigh(r.x).item(), rel=1e-14)
    expected = (2 * (D - r.fun) * r.x).norm().item()
    assert r.grad_norm == r.history[-1].grad_norm == pytest.approx(expected, rel=1e-10)


@every_method
def test_trial_points_outside_the_costs_domain_are_rejected(method):
    r = mc.minimize(
        lambda x: -np.log(x).sum(),
        [0.9, 0.4, 0.1],
        mc.Sphere(),
        jac=lambda x: -1 / x,
        method=method,
    )
    assert r.success
    assert r.fun == pytest.approx(1.647918433, abs=1e-9)


@every_method
def test_a_product_of_spheres_with_a_tuple_gradient(method):
    r = mc.minimize(
        lambda z: z[0][0] + z[1][0],
        (np.ones(3), np.ones(5)),
        (mc.Sphere(), mc.Sphere()),
        jac=lambda z: (np.eye(3)[0], np.eye(5)[0]),
        method=method,
    )
    assert r.success
    assert r.fun == pytest.approx(-2)


@pytest.mark.parametrize("method", [None, "trust-regions"])
def test_an_ill_conditioned_sparse_eigenproblem_from_gradients_alone(method, data):
    p = quadratic(
        "", "sphere", scipy.io.mmread(data / "matrices/494_bus.mtx").tocsr(), None, seed=0
    )
    r = mc.minimize(p.fun, p.x0, mc.Sphere(), jac=p.jac, method=method)
    assert r.success
    assert r.fun == pytest.approx(0.012422375135, abs=1e-10)


@pytest.mark.parametrize("method", [None, *METHODS])
def test_an_optimum_on_a_kink_of_the_spectral_sphere(method):
    target = tensor(3, 2, 0.5).diag()
    x0 = torch.randn(3, 3, dtype=F64)
    r = mc.minimize(
        lambda w: (w - target).square().sum() / 2, x0, mc.SpectralSphere(), method=method
    )
    assert r.success
    assert r.fun == pytest.approx(2.5)
    assert_close(r.x, tensor(1, 1, 0.5).diag(), rtol=0, atol=1e-6)


def test_random_starts_reach_both_components_of_the_orthogonal_group():
    for target in (torch.eye(4, dtype=F64), tensor(-1, 1, 1, 1).diag()):
        x0 = mc.Stiefel().random(20, 4, 4, dtype=F64)
        r = mc.minimize(
            lambda x, t: (x - t).square().sum((1, 2)), x0, mc.Stiefel(), args=(target,), batch=True
        )
        assert r.success.all()
        assert r.fun.min() == pytest.approx(0, abs=1e-12)
        assert r.fun.max() == pytest.approx(4)


def test_a_start_as_users_bring_it_gives_the_clean_result():
    a, clean = np.arange(12.0).reshape(4, 3) ** 2, np.eye(4, 3) + np.eye(4, 3, -1)
    frozen = clean.copy()
    frozen.flags.writeable = False

    def solve(x0):
        return mc.minimize(
            lambda x: (a * x).sum(), x0, mc.Stiefel(), jac=lambda x: a, method="L_BFGS"
        ).x

    expected = solve(clean)
    for x0 in (clean.tolist(), clean.astype(int), clean.T.copy().T, frozen, clean.astype(">f8")):
        assert np.array_equal(solve(x0), expected)
        assert np.array_equal(x0, np.eye(4, 3) + np.eye(4, 3, -1))


def test_functions_may_overwrite_their_argument_and_reuse_their_result():
    buffer, d = np.empty(20), D.numpy()

    def fun(x):
        x *= x
        return d @ x

    r = mc.minimize(fun, np.ones(20), mc.Sphere(), jac=lambda x: np.multiply(2 * d, x, out=buffer))
    assert r.success
    assert r.fun == pytest.approx(1)


@every_method
def test_a_stiff_direction_does_not_hide_a_soft_one(method):
    r = mc.minimize(
        lambda x: 1e9 * x[0] ** 2 + x[1] ** 2,
        tensor(1, 1),
        geoopt.Euclidean(),
        method=method,
        maxiter=200,
    )
    assert r.success == (r.x.norm() < 1e-6)
    assert r.success or method in ("gradient-descent", "atlas")


@pytest.mark.parametrize("method", ["momentum", "cg", "lbfgs"])
def test_jamming_at_a_kink_of_the_cost_is_no_success(method):
    r = mc.minimize(
        lambda x: (D * x).abs().sum(), start(), mc.Sphere(), method=method, maxiter=1000
    )
    # Which comes first depends on the rounding.
    assert r.status in (mc.Status.NOT_SMOOTH, mc.Status.MAX_ITERATIONS)


@pytest.mark.parametrize("method", ["cg", "lbfgs"])
def test_a_variable_far_from_the_origin_is_resolved_in_float32(method):
    x0 = 1e4 + 0.5 * torch.randn(5)
    r = mc.minimize(lambda x: -(x - 1e4).cos().sum(), x0, geoopt.Euclidean(), method=method)
    assert r.success
    assert r.fun == pytest.approx(-5, abs=1e-4)


def test_a_large_variable_does_not_loosen_the_tolerance():
    def cost(z):
        return rayleigh(z[0]) + (z[1] / 1e4 - 1).square().sum()

    r = mc.minimize(cost, (start(), tensor(2e4, 2e4)), (mc.Sphere(), geoopt.Euclidean()))
    assert r.success
    assert r.fun == pytest.approx(1, abs=1e-7)


@pytest.mark.parametrize("unit", [1e-8, 1, 1e8])
@pytest.mark.parametrize("x0", [(-1.2, 1), (0, 0), (1e-9, 0)])
def test_rosenbrock_in_any_units(unit, x0):
    def cost(x):
        return 100 * (x[1] / unit - (x[0] / unit) ** 2) ** 2 + (1 - x[0] / unit) ** 2

    r = mc.minimize(cost, unit * tensor(*x0), geoopt.Euclidean())
    assert r.success
    assert_close(r.x / unit, tensor(1, 1), rtol=0, atol=1e-6)


@pytest.mark.parametrize("cost", [lambda x: -x.sum(), lambda x: -x @ x, lambda x: -x.exp().sum()])
@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_an_unbounded_cost_is_no_success(cost, dtype):
    x0 = (start().to(dtype), torch.ones(3, dtype=dtype))
    manifolds = (mc.Sphere(), geoopt.Euclidean())
    assert not mc.minimize(
        lambda z: rayleigh(z[0]) + cost(z[1]), x0, manifolds, maxiter=500
    ).success


def test_a_start_on_a_narrow_saddle_is_left():
    d = torch.arange(1.0, 1001, dtype=F64)
    assert mc.minimize(lambda x: d @ x**2, (d == 2).double(), mc.Sphere()).fun == pytest.approx(1)
