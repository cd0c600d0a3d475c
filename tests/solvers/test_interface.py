import pickle

import geoopt
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from torch.testing import assert_close

import manifold_caution as mc
from tests.zoo import F64

D = torch.arange(1.0, 11, dtype=F64)
X0 = torch.ones(10, dtype=F64)
LINE_SEARCH_METHODS = ["gradient-descent", "momentum", "cg", "bb", "lbfgs"]


def rayleigh(x):
    return (D * x * x).sum(-1)


def solve(fun=rayleigh, x0=X0, manifold=None, **settings):
    return mc.minimize(fun, x0, manifold or mc.Sphere(), **settings)


@pytest.mark.parametrize("method", LINE_SEARCH_METHODS)
@pytest.mark.parametrize(
    "mask", ["tangent", "householder", "vector", "ambient", None, lambda u, g: u * g > 0]
)
def test_any_mask_goes_with_any_line_search_method(method, mask):
    r = solve(method=method, mask=mask)
    assert r.success
    assert r.fun == pytest.approx(1)


@pytest.mark.parametrize("method", LINE_SEARCH_METHODS)
@pytest.mark.parametrize("search", ["armijo", "wolfe", "non-monotone"])
def test_any_search_goes_with_any_line_search_method(method, search):
    r = solve(method=method, options={"line_search": search})
    assert r.success
    assert r.fun == pytest.approx(1)


def test_momentum_defaults_to_householder_and_a_manifolds_mask_wins():
    def path(manifold=None, **settings):
        return solve(manifold=manifold, method="momentum", maxiter=15, **settings).x

    assert torch.equal(path(), path(mask="householder"))
    assert not torch.equal(path(), path(mask="tangent"))
    assert torch.equal(
        path(mc.CautiousManifold(mc.Sphere(), None), mask="tangent"), path(mask=None)
    )


@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_momentum_never_accepts_a_rise(dtype):
    r = solve(
        lambda x: (1 / torch.pdist(x)).sum(), torch.randn(12, 3, dtype=dtype), method="momentum"
    )
    assert r.success
    assert (np.diff(r.history.cost) <= 0).all()
    assert 0 < r.history.kept[1:].mean() < 1


@pytest.mark.parametrize("method", [*LINE_SEARCH_METHODS[2:], "trust-regions"])
@pytest.mark.parametrize("units", [1, 1e-6])
def test_a_preconditioner_cuts_the_work(method, units):
    d, calls = np.logspace(0, 4, 60), []

    def jac(x):
        calls.append(None)
        return 2 * d * x

    def work(**options):
        calls.clear()
        r = solve(lambda x: d @ x**2, np.ones(60), jac=jac, method=method, options=options)
        assert r.success
        assert r.fun == pytest.approx(1)
        return len(calls)

    assert work(preconditioner=lambda x, v: units * v / d) < work() / 3


def test_trust_regions_take_the_same_path_with_any_source_of_curvature():
    d, used = D.numpy(), []

    def hessp(x, v, factor):
        used.append(factor)
        return factor * d * v

    given = {
        "fun": lambda x, _: d @ x**2,
        "x0": X0.numpy(),
        "jac": lambda x, c: c * d * x,
        "args": (2,),
    }
    runs = [solve(method="trust-regions", **s) for s in ({}, given, given | {"hessp": hessp})]
    assert used
    for r in runs:
        assert r.nit < 20
        np.testing.assert_allclose(r.history.cost[:5], runs[0].history.cost[:5], rtol=1e-6)


def test_trust_regions_manage_a_cost_that_torch_cannot_differentiate_twice():
    r = solve(
        lambda x: (1 / torch.pdist(x)).sum(), torch.randn(12, 3, dtype=F64), method="trust-regions"
    )
    assert r.fun == pytest.approx(49.165253058)


def test_a_numpy_cost_without_a_gradient_is_differenced():
    r = solve(lambda x: D.numpy() @ x**2, [1] * 10)
    assert r.success
    assert abs(r.x[0]) == pytest.approx(1, abs=1e-10)


def test_a_users_projection_and_retraction_define_the_problem():
    own = mc.CautiousManifold(
        geoopt.Euclidean(1),
        projection=lambda x, v: v - (x @ v) * x,
        retraction=lambda x, v: (x + v) / (x + v).norm(),
    )
    for method in ("lbfgs", "trust-regions"):
        r = solve(x0=3 * torch.eye(10, dtype=F64)[9], manifold=own, method=method)
        assert r.success
        assert r.fun == pytest.approx(1)


def test_variables_keep_their_own_dtypes():
    x0 = {"a": torch.ones(3), "b": torch.ones(2, 2, dtype=torch.complex128)}
    r = solve(lambda z: z["a"][0] + z["b"][:, 0].imag.sum(), x0)
    assert r.success
    assert r.fun == pytest.approx(-3, abs=1e-5)
    assert (r.x["a"].dtype, r.x["b"].dtype) == (torch.float32, torch.complex128)


@pytest.mark.parametrize("method", [*LINE_SEARCH_METHODS, "trust-regions"])
@pytest.mark.parametrize("fused", [True, False])
def test_problems_in_a_batch_are_independent(method, fused):
    scales = torch.tensor([1, 1e-8, 1e8, torch.nan, 1, 1], dtype=F64)
    x0 = torch.randn(6, 10, dtype=F64)
    x0[4], x0[5] = torch.eye(10)[[0, 9]]
    settings = {"method": method, "options": {"fused": fused}}
    r = solve(lambda x: scales * rayleigh(x), x0, batch=True, **settings)
    assert r.success.tolist() == [True, True, True, False, True, True]
    assert r.status[3] == mc.Status.NOT_FINITE
    assert_close(r.x[r.success, 0].abs(), torch.ones(5, dtype=F64))
    assert r.nit[4] == 0 < r.nit[0]
    alone = solve(x0=x0[0], **settings)
    np.testing.assert_allclose(r.history.cost[:6, 0], alone.history.cost[:6], rtol=1e-7)


def test_a_wrong_gradient_in_one_problem_spoils_no_other():
    signs = np.array([[2], [-2], [2]])
    r = solve(
        lambda x: x**2 @ D.numpy(),
        np.ones((3, 10)),
        jac=lambda x: signs * D.numpy() * x,
        batch=True,
    )
    assert r.status == [mc.Status.CONVERGED, mc.Status.WRONG_GRADIENT, mc.Status.CONVERGED]
    assert "1 WRONG_GRADIENT" in repr(r)


def test_callbacks_follow_scipy():
    points, costs = [], []

    def stop(intermediate_result):
        costs.append(intermediate_result.fun)
        if intermediate_result.nit == 4:
            raise StopIteration

    r = solve(callback=points.append)
    assert len(points) == r.nit
    assert torch.equal(points[-1], r.x)
    r = solve(callback=stop)
    assert (r.status, r.success, r.nit) == (mc.Status.CALLBACK, False, 4)
    assert costs == r.history.cost[1:].tolist()


def test_a_time_limit_stops_the_run():
    r = solve(options={"max_time": 0})
    assert (r.status, r.nit) == (mc.Status.MAX_TIME, 0)


@pytest.mark.parametrize("last_call", range(2, 30, 3))
def test_ctrl_c_propagates_with_the_best_point_so_far(last_call):
    d, calls = torch.logspace(0, 4, 10, dtype=F64), []

    def fun(x):
        calls.append(None)
        if len(calls) == last_call:
            raise KeyboardInterrupt
        return d @ x**2

    with pytest.raises(KeyboardInterrupt) as caught:
        solve(fun, method="bb")
    r = caught.value.result
    assert (r.status, r.success) == (mc.Status.INTERRUPTED, False)
    assert r.fun == r.history.cost.min() == r.history[-1].cost == pytest.approx((d @ r.x**2).item())


def test_nfev_counts_the_calls():
    calls = []
    assert solve(lambda x: calls.append(None) or rayleigh(x)).nfev == len(calls)


def test_a_run_to_infinity_says_so():
    assert solve(lambda x: -x.sum(), manifold=geoopt.Euclidean()).status == mc.Status.DIVERGED


def test_the_callers_state_is_left_alone():
    weight = torch.nn.Parameter(D.clone())
    threads, generator = torch.get_num_threads(), torch.get_rng_state()
    with torch.no_grad():
        assert solve(lambda x: weight @ x**2).success
    assert weight.grad is None
    assert torch.get_num_threads() == threads
    assert torch.equal(torch.get_rng_state(), generator)


def test_a_result_prints_plots_and_pickles(capsys):
    r = solve(method="momentum", progress=True)
    assert "momentum" in capsys.readouterr().err
    assert "CONVERGED" in repr(r)
    figure = r.plot()
    np.testing.assert_array_equal(figure.axes[1].lines[0].get_ydata(), r.history.grad_norm)
    assert len(figure.axes) == 4
    plt.close(figure)
    assert pickle.loads(pickle.dumps(r)).history.cost.tolist() == r.history.cost.tolist()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "lbfsg"}, "Did you mean 'lbfgs'"),
        ({"options": {"momentum": 0.5}}, "Unknown option of \"lbfgs\": 'momentum'.*Choose from"),
        ({"options": {"memory": 0}}, "memory must be a positive integer"),
        ({"method": "trust-regions", "mask": "tangent"}, "cannot take a mask"),
        ({"manifold": mc.Simplex(), "mask": "householder"}, "no Householder frame"),
        (
            {"manifold": mc.CautiousManifold(mc.Sphere(None), retraction="decay")},
            '"decay" retraction',
        ),
        ({"manifold": mc.Stiefel()}, r"x0 has shape \(10,\).*Reshape"),
        ({"manifold": (mc.Sphere(), mc.Sphere())}, "tuple of 2"),
        ({"x0": X0 * torch.nan}, "NaN"),
        ({"fun": lambda x: D * x}, r"one number, but returned shape \(10,\)"),
        ({"fun": lambda x: x.sum().item()}, "no autograd graph"),
        ({"fun": lambda x: (x.sum(), x)}, "jac=True"),
        ({"jac": lambda x: x[:3]}, r"jac's result has shape \(3,\)"),
        ({"batch": True}, "leading axis"),
        ({"maxiter": -1}, "maxiter must be"),
        ({"constraints": {"type": "le", "fun": sum}}, "Choose from 'eq', 'ineq'"),
    ],
)
def test_errors_name_the_cause_and_the_cure(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        solve(**settings)
