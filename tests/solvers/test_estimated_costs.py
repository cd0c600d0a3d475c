"""Where the trapezoid rule is exact, slopes stand in for the cost. No user can tell but by nfev."""

import numpy as np
import pytest
from geoopt import Euclidean

import manifold_caution as mc

RNG = np.random.default_rng(0)
A = RNG.standard_normal((200, 80)) * np.logspace(0, -1, 80)
START = RNG.standard_normal(80)


def watched(fun, jac, x0, manifold):
    """Return the result, and the real cost at each point that a callback was shown."""
    costs = []
    result = mc.minimize(fun, x0, manifold, jac=jac, callback=lambda x: costs.append(fun(x)))
    return result, np.array(costs)


def test_a_quadratic_cost_is_seldom_evaluated():
    gram = A.T @ A
    problem = lambda x: -x @ gram @ x, lambda x: -2 * gram @ x, START, mc.Sphere()
    r = mc.minimize(problem[0], START, mc.Sphere(), jac=problem[1])
    seen, costs = watched(*problem)
    assert r.success
    assert r.nfev < r.njev / 3
    assert r.fun == problem[0](r.x) == pytest.approx(-np.linalg.eigvalsh(gram)[-1], rel=1e-13)
    np.testing.assert_array_equal(r.x, seen.x)
    np.testing.assert_allclose(r.history.cost[1:], costs, rtol=1e-12)


def test_a_cost_that_falls_to_zero_keeps_its_digits():
    b = A @ np.ones(80)
    problem = lambda x: np.square(A @ x - b).sum(), lambda x: 2 * A.T @ (A @ x - b)
    r = mc.minimize(problem[0], 1e3 * START, Euclidean(), jac=problem[1])
    costs = watched(*problem, 1e3 * START, Euclidean())[1]
    assert costs[-1] < 1e-18 * costs[0]
    np.testing.assert_allclose(r.history.cost[1:], costs, rtol=1e-4, atol=1e-20)


@pytest.mark.parametrize("seed", range(4))
def test_a_cost_that_is_quadratic_only_in_pieces(seed):
    # The penalty is zero over the first steps, on which the trapezoid rule earns its trust.
    b = A @ np.random.default_rng(seed).uniform(0, 2, 80)

    def fun(x):
        return np.square(A @ x - b).sum() + 50 * np.square(np.maximum(x - 1.7, 0)).sum()

    def jac(x):
        return 2 * A.T @ (A @ x - b) + 100 * np.maximum(x - 1.7, 0)

    r = mc.minimize(fun, np.zeros(80), Euclidean(), jac=jac)
    assert r.success
    assert r.fun == fun(r.x)
    assert abs(jac(r.x)).max() < 1e-5
    assert (np.diff(r.history.cost) <= 1e-10).all()
    seen, costs = watched(fun, jac, np.zeros(80), Euclidean())
    np.testing.assert_allclose(seen.history.cost[1:], costs, rtol=1e-11)


def test_a_wall_that_only_the_cost_knows_of():
    b = A @ np.ones(80)

    def fun(x):
        return np.square(A @ x - b).sum() if x[-1] < 0.5 else np.inf

    r = mc.minimize(fun, np.zeros(80), Euclidean(), jac=lambda x: 2 * A.T @ (A @ x - b))
    assert not r.success
    assert r.fun == fun(r.x) < fun(np.zeros(80))


@pytest.mark.parametrize("maxfev", [30, 50, 70])
@pytest.mark.parametrize("beyond", [np.inf, 1.0])
def test_a_run_that_is_cut_short_reports_a_real_cost(maxfev, beyond):
    curvatures = np.logspace(0, 2, 100)

    def fun(x):
        return curvatures @ (x - 1) ** 2 / 2 + (beyond if x[0] > 0.8 else 0)

    settings = {"jac": lambda x: curvatures * (x - 1), "options": {"maxfev": maxfev}}
    r = mc.minimize(fun, np.zeros(100), Euclidean(), **settings)
    assert r.fun == pytest.approx(fun(r.x), rel=1e-12)


def test_a_long_step_down_a_slight_slope_is_evaluated():
    fun, jac = lambda x: 1 - np.exp(-x @ x), lambda x: 2 * x * np.exp(-x @ x)
    r, costs = watched(fun, jac, np.array([7.0]), Euclidean())
    np.testing.assert_allclose(r.history.cost[1:], costs, atol=1e-14)
