"""The certificate: right in any units, cheap on easy problems, and plain about its claims."""

import math

import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.special import xlogy

import manifold_caution as mc
from benchmarks import invariance, solver_waits, unseen
from benchmarks.problems import easy
from benchmarks.solvers import MANIFOLDS
from benchmarks.unseen.__main__ import run as run_unseen
from tests.zoo import F64, tensor

E = mc.Euclidean()


def rosenbrock(x):
    return 100 * (x[1] - x[0] ** 2) ** 2 + (1 - x[0]) ** 2


@pytest.mark.parametrize(("index", "most"), [(0, 40), (2, 50)])
def test_an_easy_problem_takes_few_gradients_and_is_shown_to_be_a_minimum(index, most):
    p = list(easy(seed=1))[index]
    r = mc.minimize(p.fun, p.x0, MANIFOLDS[p.kind], jac=p.jac)
    assert r.success
    assert r.njev <= most
    assert r.grad_norm < 1e-8 * r.history.grad_norm[0]
    assert "is a minimum" in r.message


# Units and origins.


def test_a_line_through_dates():
    t, y = 1.7e9 + np.linspace(0, 3600, 50), np.linspace(0, 5, 50)
    r = mc.minimize(lambda p: ((p[0] * t + p[1] - y) ** 2).sum(), [0, 0], E)
    assert r.success
    assert r.x[0] == pytest.approx(5 / 3600, rel=1e-5)


@pytest.mark.parametrize("seed", range(20))
def test_a_single_precision_regression_on_unscaled_columns(seed):
    torch.manual_seed(seed)
    a = torch.stack([torch.ones(200), 2000 + 100 * torch.randn(200), torch.randn(200) / 100], 1)
    y = a @ torch.tensor([0, 0.01, 30])
    r = mc.minimize(lambda w: (a @ w - y).square().mean(), torch.zeros(3), E)
    assert r.success
    assert r.x[2].item() == pytest.approx(30, rel=1e-3)


def test_no_variable_sets_the_tolerance_of_another():
    k = np.array([1e6, 1e-9])
    r = mc.minimize(lambda x: ((x / k - 1) ** 2).sum(), 3 * k, E)
    assert r.success
    np.testing.assert_allclose(r.x, k, rtol=1e-7)


@pytest.mark.parametrize(("start", "method"), [(0, None), (3, None), (3, "trust-regions")])
def test_a_violation_is_judged_in_each_variables_unit(start, method):
    k = np.array([1, 1e-9])
    rule = {"type": "ineq", "fun": lambda x: 2 - ((x / k) ** 2).sum()}
    r = mc.minimize(
        lambda x: ((x / k - 2) ** 2).sum(), start * k, E, constraints=rule, method=method
    )
    assert r.success
    np.testing.assert_allclose(r.x, k, rtol=1e-6)


def test_a_huge_residual_does_not_hide_an_ordinary_one():
    r = mc.least_squares(lambda p: [1e12 * (p[0] + p[1] - 1), p[0] - p[1] - 3], [0, 0])
    assert r.success
    np.testing.assert_allclose(r.x, [2, -1], rtol=1e-7)


def test_a_quintic_in_years_is_beyond_differences_and_is_no_success():
    t = np.arange(1990.0, 2021)
    r = mc.least_squares(lambda p: np.polyval(p, t) - np.sin((t - 2005) / 10), np.zeros(6))
    assert r.status == mc.Status.STALLED


@pytest.mark.parametrize("result_type", [np.float32, float])
def test_a_cost_that_rounds_its_argument(result_type):
    r = mc.minimize(lambda x: result_type(rosenbrock(x.astype(np.float32))), [-1.2, 1], E)
    assert r.success or result_type is float  # which hides the precision
    assert abs(r.x - 1).max() < 1e-3


@pytest.mark.parametrize("index", range(0, invariance.COUNT, 13))
def test_a_slice_of_the_sweep_by_invariance(index):
    record = invariance.run(index)
    assert not record.false_success
    assert record.solved or not record.in_reach


@pytest.mark.parametrize("family", sorted(set(unseen.FAMILIES) - {"touching_ranges"}))
def test_one_of_each_family_that_was_written_blind(family):
    outcome = run_unseen(family, 0)
    assert not outcome.false
    assert not outcome.raised
    assert outcome.solved or not unseen.FAMILIES[family].smooth


# Plateaus and kinks.


@pytest.mark.parametrize("centre", [50, -50])
def test_a_peak_is_found_from_a_start_that_does_not_see_it(centre):
    t = np.linspace(0, 100, 201)

    def peak(p):
        return p[0] * np.exp(-(((t - p[1]) / p[2]) ** 2) / 2)

    r = mc.least_squares(lambda p: peak(p) - peak([4, 60, 2]), [1, centre, 1])
    assert r.success
    np.testing.assert_allclose(abs(r.x), [4, 60, 2], rtol=1e-7)


def test_a_well_beyond_an_underflow_is_found_or_else_the_cost_is_flat():
    def solve(centre):
        return mc.minimize(lambda x: -(-((x - centre) ** 2)).exp().sum(), torch.zeros(1), E)

    assert solve(12).success
    assert solve(12).x.item() == pytest.approx(12, abs=1e-3)
    assert solve(1e5).status == mc.Status.FLAT


def test_flat_names_the_variable_that_has_run_off():
    r = mc.minimize(
        lambda z: (z["a"] - 1).square().sum() + z["b"][0] ** 2 + (-z["b"][1]).exp() + 1,
        {"a": tensor(0), "b": tensor(1, 0)},
        E,
    )
    assert r.status == mc.Status.FLAT
    assert "depend on x['b'][1]," in r.message
    assert "Start nearer" in r.message


@pytest.mark.parametrize(
    "cost",
    [
        lambda x: (x[0] - 1) ** 2,
        lambda x: (x[0] - x[1]) ** 2,
        lambda x: (x[0] - x[1]) ** 2 / (x @ x),
    ],
)
def test_an_unused_variable_or_a_symmetry_is_no_plateau(cost):
    r = mc.minimize(cost, tensor(2, 3), E)
    assert r.success
    assert r.fun < 1e-14


@pytest.mark.parametrize("loss", ["lasso", "hinge"])
def test_a_kink_is_named_with_its_cure(loss):
    rng = np.random.default_rng(0)
    a = rng.standard_normal((30, 5))
    y = a @ [1, 2, 0, 0, 0] + rng.standard_normal(30) / 10
    costs = {
        "lasso": lambda w: ((a @ w - y) ** 2).sum() / 2 + 3 * abs(w).sum(),
        "hinge": lambda w: np.maximum(0, 1 - np.sign(y) * (a @ w)).sum() + w @ w,
    }
    r = mc.minimize(costs[loss], np.zeros(5), E)
    assert r.status == mc.Status.NOT_SMOOTH
    assert "Split it" in r.message


# Saddles and corners.


def test_least_squares_leaves_a_maximum():
    assert mc.least_squares(lambda x: [x[0] ** 2 - 1, 0.1 * x[0]], [0]).cost == pytest.approx(
        0.0049875
    )
    b = np.random.default_rng(0).standard_normal((6, 5))
    r = mc.least_squares(lambda z: (np.outer(z[:6], z[6:]) - b, 0.1 * z), np.zeros(11))
    values = scipy.linalg.svdvals(b)
    assert r.cost == pytest.approx((values @ values - (values[0] - 0.01) ** 2) / 2)


def test_a_corner_is_left_across_several_bounds():
    r = mc.minimize(lambda x: x @ x - 3 * x[0] * x[1] + 10 * x[0] * x[2], np.zeros(3), mc.Box(0, 1))
    assert (r.success, r.fun) == (True, -1)


def test_a_corner_of_third_order_is_left():
    rule = {"type": "ineq", "fun": lambda x: 3 - x.sum()}
    r = mc.minimize(lambda x: -x.prod(), np.zeros(3), E, bounds=[(0, None)] * 3, constraints=rule)
    assert r.success
    assert r.fun == pytest.approx(-1)


def test_points_that_start_together_are_spread():
    i, j = np.triu_indices(3, 1)

    def gaps(z):
        points = z[:6].reshape(3, 2)
        return ((points[i] - points[j]) ** 2).sum(1) - z[6]

    r = mc.minimize(
        lambda z: -z[6],
        [*[0.5] * 6, 0],
        E,
        bounds=[*[(0, 1)] * 6, (None, None)],
        constraints={"type": "ineq", "fun": gaps},
    )
    assert r.success
    assert -r.fun == pytest.approx(8 - 4 * math.sqrt(3))


def test_a_symmetric_start_does_not_end_on_the_second_eigenvector():
    def cost(x):
        return -(x.diff().square().sum() + x[0] ** 2 + x[-1] ** 2)

    r = mc.minimize(cost, torch.ones(600, dtype=F64), mc.Sphere())
    assert r.success
    assert r.fun == pytest.approx(-2 - 2 * math.cos(math.pi / 601), abs=1e-12)
    assert "is stationary" in r.message  # twenty steps cannot rule out every saddle


@pytest.mark.parametrize("seed", range(6))
def test_a_likelihood_of_singular_data_diverges(seed):
    torch.manual_seed(seed)
    data = torch.randn(3, 5, dtype=F64)

    def cost(x):
        return torch.logdet(x) + torch.linalg.solve_ex(x, data.T @ data / 3).result.trace()

    r = mc.minimize(cost, torch.eye(5, dtype=F64), mc.PositiveDefinite())
    assert r.status == mc.Status.DIVERGED


# Right answers that are hard to prove.


@pytest.mark.parametrize(("mean", "least"), [(5.999, -0.00790826), (5.995, -0.03150407)])
def test_the_die_of_most_entropy(mean, least):
    rules = [
        {"type": "eq", "fun": lambda p: p.sum() - 1},
        {"type": "eq", "fun": lambda p: np.arange(1, 7) @ p - mean},
    ]
    r = mc.minimize(
        lambda p: xlogy(p, p).sum(), np.ones(6) / 6, E, bounds=[(0, 1)] * 6, constraints=rules
    )
    assert r.success
    assert r.fun == pytest.approx(least, abs=1e-7)  # a step of 1e-8, times multipliers near 10


@pytest.mark.parametrize("front", [np.asarray, torch.as_tensor])
def test_an_entropy_on_the_simplex_gives_the_softmax(front):
    c, product = front(np.linspace(0, 20, 40)), xlogy if front is np.asarray else torch.xlogy
    r = mc.minimize(lambda x: c @ x + product(x, x).sum(), front(np.ones(40) / 40), mc.Simplex())
    assert r.success
    np.testing.assert_allclose(r.x, torch.softmax(-torch.as_tensor(c), 0), rtol=1e-2, atol=1e-10)
    assert r.fun == pytest.approx(-0.913306, abs=1e-6)


def test_the_nearest_point_of_a_large_simplex():
    z = torch.randn(3000, dtype=F64) / 3000
    r = mc.minimize(lambda x: (x - z).square().sum(), torch.ones_like(z), mc.Simplex())
    assert r.success
    torch.testing.assert_close(r.x, mc.Simplex().projx(z), rtol=0, atol=1e-12)


def test_an_exact_fit_of_too_high_a_rank():
    target = torch.randn(12, 2, dtype=F64) @ torch.randn(2, 10, dtype=F64)
    start = torch.randn(12, 4, dtype=F64), torch.randn(10, 4, dtype=F64)
    r = mc.minimize(lambda z: (z[0] @ z[1].T - target).square().sum(), start, mc.FixedRank())
    assert r.success
    assert r.fun < 1e-14


@pytest.mark.parametrize("solver", ["least_squares", "minimize"])
def test_differences_stand_in_where_autograd_gives_nan(solver):
    dose = tensor(0, 0.1, 0.3, 1, 3, 10, 30)

    def residuals(p):
        curves = [top / (1 + 1 / (dose / k) ** h) for top, k, h in (p, (100, 2, 0.7))]
        return curves[0] - curves[1]

    if solver == "minimize":
        r = mc.minimize(lambda p: residuals(p).square().sum(), tensor(80, 1, 1), E)
    else:
        r = mc.least_squares(residuals, tensor(80, 1, 1))
    assert r.success
    torch.testing.assert_close(r.x, tensor(100, 2, 0.7), rtol=1e-6, atol=0)


# Budgets.


@pytest.mark.parametrize("rules", [(), {"type": "ineq", "fun": lambda x: 4 - x @ x}])
def test_maxfev_bounds_the_evaluations(rules):
    r = mc.minimize(rosenbrock, [-1.2, 1], E, constraints=rules, options={"maxfev": 100})
    assert r.status == mc.Status.MAX_ITERATIONS
    assert 100 <= r.nfev <= 130
    assert r.fun == rosenbrock(r.x) < rosenbrock([-1.2, 1])


@pytest.mark.parametrize("name", solver_waits.PROBLEMS)
def test_a_device_waits_seldom_and_sends_no_vector(name):
    found = solver_waits.count(*solver_waits.PROBLEMS[name])
    assert found.operators <= 60
    assert found.waits <= 3
    assert found.largest < 200


@pytest.mark.parametrize("scale", [1e-6, 1.0, 1e7])
def test_sqp_tightens_tol_in_the_variables_units(scale):
    r = mc.minimize(
        lambda x: ((x / scale - 1) ** 2 + (x / scale - 1) ** 4).sum(),
        torch.tensor([0, 0.3 * scale], dtype=F64),
        E,
        tol=1e-6,
        constraints={"type": "ineq", "fun": lambda x: 10 - x[0] / scale},
    )
    assert r.success
    assert r.fun < 1e-10


@pytest.mark.parametrize("rules", [(), {"type": "ineq", "fun": lambda x: 10 - x.sum()}])
@pytest.mark.parametrize("first", [1.0, -2.0])
@pytest.mark.parametrize("origin", [0.0, 1.0])
def test_a_cubic_saddle_that_vanishes_along_every_axis(origin, first, rules):
    def fun(x):
        return (x[0] - 1).cosh() - 1 + (x[1:] - origin).prod() + (x[1:] - origin).pow(4).sum()

    r = mc.minimize(fun, torch.tensor([first, *[origin] * 3], dtype=F64), E, constraints=rules)
    assert r.success
    assert r.fun == pytest.approx(-1 / 256)


def test_an_inactive_constraint_does_not_hide_a_plateau():
    r = mc.minimize(
        lambda x: (x[0] - 1) ** 2 + (x[1].clamp(max=5) - 3) ** 2,
        torch.tensor([0, 9], dtype=F64),
        E,
        constraints={"type": "ineq", "fun": lambda x: 1000 - x.sum()},
    )
    np.testing.assert_allclose(r.x, [1, 3])


def test_a_neighbours_unused_variables_do_not_hide_a_plateau():
    x0, used = torch.zeros(2, 100, dtype=F64), torch.ones(2, 99, dtype=F64)
    x0[0, -1], used[1, :20] = 9, 0

    def fun(x):
        return (used * (x[:, :-1] - 1) ** 2).sum(-1) + (x[:, -1].clamp(max=5) - 3) ** 2

    assert mc.minimize(fun, x0, E, batch=True).fun.max() < 1e-12


def test_a_minimum_at_the_origin_is_no_plateau():
    assert mc.minimize(lambda x: (1 - np.cos(x)).sum(), [0.1, 0.05], E, jac=np.sin).success


def test_an_entropy_may_start_on_a_face_and_have_any_neighbours():
    c = torch.tensor([0, 1, 2, 3], dtype=F64) * torch.tensor([[1], [1], [torch.nan]])
    x0 = torch.tensor([[0.25] * 4, [0.5, 0.5, 0, 0], [0.25] * 4], dtype=F64)
    r = mc.minimize(lambda x: (x.xlogy(x) + c * x).sum(-1), x0, mc.Simplex(), batch=True)
    assert r.success.tolist() == [True, True, False]
    np.testing.assert_allclose(r.x[:2], torch.softmax(-c[:2], -1), rtol=1e-6)
    r = mc.minimize(lambda x: (c * x).sum(-1), x0, mc.Simplex(), batch=True)
    assert r.x[:2].tolist() == [[1, 0, 0, 0]] * 2


def test_a_restart_may_leave_the_costs_domain():
    def fun(x):
        torch.linalg.cholesky(1 + 1e3 * x[1:, None])
        return (x[0] - 1) ** 2

    assert mc.minimize(fun, torch.zeros(2, dtype=F64), E).success


def beale(x):
    return [c - x[0] * (1 - x[1] ** k) for k, c in ((1, 1.5), (2, 2.25), (3, 2.625))]


@pytest.mark.parametrize("front", [np.array, lambda x: torch.tensor(x, dtype=F64), torch.tensor])
def test_beales_function_and_its_endless_valley(front):
    def fun(x):
        return sum(residual**2 for residual in beale(x))

    r = mc.minimize(fun, front([1.0, 1]))
    assert r.success
    np.testing.assert_allclose(r.x, [3, 0.5], rtol=1e-3)
    r = mc.minimize(fun, front([-2.0, 2]))
    assert r.x[0] < -100
    assert not r.success


@pytest.mark.parametrize("front", [np.array, lambda x: torch.tensor(x, dtype=F64)])
def test_powells_singular_function(front):
    def fun(x):
        a, b, c, d = x
        return (a + 10 * b) ** 2 + 5 * (c - d) ** 2 + (b - 2 * c) ** 4 + 10 * (a - d) ** 4

    r = mc.minimize(fun, front([3.0, -1, 0, 1]))
    assert r.success
    assert abs(r.x).max() < 1e-6


@pytest.mark.parametrize("seed", range(8))
def test_a_covariance_beyond_single_precision_is_not_claimed(seed):
    samples = np.random.default_rng(seed).normal(size=(3, 20)) * [[1e-6], [1], [1e6]]
    c = torch.tensor(np.cov(samples), dtype=torch.float32)

    def fun(x):
        return x.logdet() + torch.linalg.solve_ex(x, c).result.trace()

    r = mc.minimize(fun, torch.eye(3), mc.PositiveDefinite())
    assert r.success == (r.fun < fun(c) + 1e-3) or r.status.name == "STALLED"


def test_many_equalities_on_variables_of_mixed_units():
    rng, units = np.random.default_rng(0), np.logspace(-1, 1, 202)
    a, b = rng.normal(size=(20, 202)), rng.normal(size=20)
    r = mc.minimize(
        lambda x: (x / units) @ (x / units),
        np.zeros(202),
        jac=lambda x: 2 * x / units**2,
        constraints={
            "type": "eq",
            "fun": lambda x: a @ (x / units) - b,
            "jac": lambda _: a / units,
        },
    )
    assert r.success
    np.testing.assert_allclose(r.x / units, np.linalg.pinv(a) @ b, atol=1e-7)
