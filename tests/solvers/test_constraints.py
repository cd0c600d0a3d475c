import itertools

import geoopt
import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse
import torch
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint
from torch.testing import assert_close

import manifold_caution as mc
from tests.zoo import F64, tensor

NON_NEGATIVE = {"type": "ineq", "fun": lambda x: x}
FLAT = mc.Euclidean()
both_methods = pytest.mark.parametrize("method", [None, "lbfgs"])


def solve(fun, x0, manifold, constraints, method, **settings):
    """Minimize, and check that the default did not need its fallback."""
    r = mc.minimize(fun, x0, manifold, constraints=constraints, method=method, **settings)
    assert r.success, r.message
    assert method is not None or r.method == "sqp"
    return r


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
@both_methods
def test_numpy_constraints_with_any_form_of_jacobian(covariance, jac, method):
    c = covariance.numpy()
    rule = NON_NEGATIVE | {"jac": jac}
    r = solve(
        lambda x: -x @ c @ x, np.ones(7), mc.Sphere(), [rule], method, jac=lambda x: -2 * c @ x
    )
    assert -r.fun == pytest.approx(best_non_negative_axis(c), rel=1e-7)


@both_methods
def test_an_equality_and_an_idle_inequality_have_the_multipliers_of_the_closed_form(method):
    rules = [
        {"type": "EQ", "fun": lambda x, height: x[2] - height, "args": (0.6,)},
        {"type": "ineq", "fun": lambda x: x[1] + 0.5},
    ]
    r = solve(lambda x: x[0], tensor(1, 1, 1), mc.Sphere(), rules, method)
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


@pytest.mark.parametrize(("method", "maxiter"), [(None, 3), ("lbfgs", 30)])
def test_maxiter_covers_all_the_rounds(covariance, method, maxiter):
    r = mc.minimize(
        lambda x: -x @ covariance @ x,
        torch.ones(7, dtype=F64),
        mc.Sphere(),
        constraints=NON_NEGATIVE,
        method=method,
        maxiter=maxiter,
    )
    assert (r.status, r.nit) == (mc.Status.MAX_ITERATIONS, maxiter)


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
@both_methods
def test_each_constraint_is_held_in_its_own_units(dtype, kind, fun, cost, method):
    d, x0 = torch.arange(1, 9, dtype=dtype), torch.tensor([4, 1, 1, 1, 1, 1, 1, 1], dtype=dtype)
    r = solve(lambda x: d @ x**2, x0, mc.Sphere(), {"type": kind, "fun": fun}, method)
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
@both_methods
def test_an_optimum_at_the_origin_is_feasible(cost, method):
    r = solve(cost, tensor(1, 2), geoopt.Euclidean(), NON_NEGATIVE, method)
    assert r.x.abs().max() < 1e-8


@pytest.mark.parametrize(
    ("dtype", "size"), [(F64, 1e-14), (F64, 0), (torch.float32, 1e-8), (torch.float32, 1e-6)]
)
@both_methods
def test_a_tiny_start_does_not_set_the_penalty_for_good(dtype, size, method):
    d, c = tensor(1, 10, 100, dtype=dtype), tensor(1, 2, 3, dtype=dtype)
    rule = {"type": "eq", "fun": lambda x: x.sum() - 1}
    r = solve(lambda x: d @ (x - c) ** 2, size * c, geoopt.Euclidean(), rule, method)
    assert_close(r.x, c - 5 / d / (1 / d).sum(), rtol=0, atol=1e-4)
    assert r.multipliers[0].item() == pytest.approx(-10 / 1.11, rel=1e-3)


@both_methods
def test_a_cost_that_is_unbounded_outside_the_constraints(method):
    rule = {"type": "ineq", "fun": lambda x: torch.cat([1 - x, 1 + x])}
    r = solve(lambda x: -(x**4).sum(), tensor(0.5, 0.5), FLAT, rule, method)
    assert r.fun == pytest.approx(-2, abs=1e-7)


def test_a_generalized_eigenproblem_with_each_equality_given_twice():
    a = torch.randn(20, 20, dtype=F64)
    a, b = a + a.T, torch.from_numpy(scipy.linalg.toeplitz([2.0, -1, *[0] * 18]))
    rule = {"type": "eq", "fun": lambda x: x.T @ b @ x - torch.eye(3)}
    r = solve(lambda x: -(x.T @ a @ x).trace(), torch.randn(20, 3, dtype=F64), FLAT, rule, None)
    assert -r.fun == pytest.approx(scipy.linalg.eigvalsh(a, b)[-3:].sum(), rel=1e-9)
    assert r.violation < 1e-8
    assert r.multipliers[0].shape == (3, 3)


@both_methods
@pytest.mark.parametrize("form", [np.array, torch.tensor, lambda x: torch.tensor(x).float()])
@pytest.mark.parametrize("kind", ["eq", "ineq"])
def test_a_constraint_that_the_manifold_already_holds(method, form, kind):
    d, x0 = form(np.arange(1.0, 6)), form(np.array([0.3, 1, 2, 1, 0.7]))
    rule = {"type": kind, "fun": lambda x: x @ x - 1}
    r = solve(lambda x: d @ x**2, x0, mc.Sphere(), rule, method)
    assert abs(r.x[1:]).max() < (1e-5 if d.dtype == torch.float32 else 1e-7)


@both_methods
@pytest.mark.parametrize("x0", [np.ones(2), torch.ones(2)])
@pytest.mark.parametrize("fun", [lambda x: x[0] <= 0, lambda x: [x[0], x[1] <= 0]])
def test_a_constraint_that_returns_a_bool_is_refused(method, x0, fun):
    with pytest.raises(TypeError, match=r"constraints\[0\] returned a bool"):
        solve(lambda x: x @ x, x0, FLAT, {"type": "ineq", "fun": fun}, method)


@both_methods
@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
@pytest.mark.parametrize("rows", [2, 3])
def test_a_transposed_jacobian_is_refused(method, form, rows):
    a = np.array([[1.0, 2, 3], [0, 1, 5], [0, 0, 1]])[:rows]
    rule = {"type": "ineq", "fun": lambda x: a @ x - 1, "jac": lambda x: form(a.T)}
    with pytest.raises(ValueError, match="is transposed"):
        solve(lambda x: x @ x, np.ones(3), FLAT, rule, method)


@pytest.mark.parametrize("wrong", ["cost", "constraint"])
def test_a_wrong_derivative_is_no_success(wrong):
    error = {"cost": 0, "constraint": 0, wrong: np.array([0.3, 0])}
    rule = {
        "type": "eq",
        "fun": lambda x: x.sum() - 1,
        "jac": lambda x: np.ones(2) + error["constraint"],
    }
    r = mc.minimize(
        lambda x: x @ x, [3.0, 1], FLAT, jac=lambda x: 2 * x + error["cost"], constraints=rule
    )
    assert r.status == mc.Status.WRONG_GRADIENT


@both_methods
@pytest.mark.parametrize(
    ("x0", "manifold", "fun", "rule", "least"),
    [
        # A maximum and a saddle of a quadratic on the sphere, which is here a constraint.
        ((0, 0, 1), FLAT, lambda x: tensor(1, 2, 3) @ x**2, ("eq", lambda x: x @ x - 1), 1),
        ((0, 1, 0), FLAT, lambda x: tensor(1, 2, 3) @ x**2, ("eq", lambda x: x @ x - 1), 1),
        ((0, 0, 1), mc.Sphere(), lambda x: tensor(1, 2, 3) @ x**2, ("eq", lambda x: x[0]), 2),
        # All the curvature is the constraint's.
        ((1, 0), FLAT, lambda x: x[0], ("eq", lambda x: x @ x - 1), -1),
        # The constraint's gradient vanishes at the start.
        ((0, 0), FLAT, lambda x: tensor(1, 2) @ x**2, ("eq", lambda x: x @ x - 1), 1),
        # Both inequalities are active, with multipliers of zero.
        ((0, 0), FLAT, lambda x: -x @ x, ("ineq", lambda x: torch.cat([x, 1 - x])), -2),
    ],
)
def test_a_stationary_start_that_is_no_minimum_is_left(method, x0, manifold, fun, rule, least):
    rule = {"type": rule[0], "fun": rule[1]}
    r = mc.minimize(fun, tensor(*x0), manifold, constraints=rule, method=method)
    assert r.success
    assert r.fun == pytest.approx(least, abs=1e-7)


def test_an_inflection_is_left():
    rules = [{"type": "eq", "fun": lambda x: x[1] - 1}, {"type": "ineq", "fun": lambda x: x[0] + 1}]
    assert solve(lambda x: x[0] ** 3, tensor(0, 1), FLAT, rules, None).fun == pytest.approx(-1)


def test_negative_curvature_outside_the_feasible_cone_does_not_count():
    r = solve(lambda x: x @ x + 4 * x[0] * x[1], tensor(0, 0), FLAT, NON_NEGATIVE, None)
    assert r.x.abs().max() == 0


def test_a_kink_of_the_cost_is_not_taken_for_a_stiff_minimum():
    w, target = tensor(1, 2, -1, 0.5), tensor(1, 0, 1, 0)
    rule = {"type": "eq", "fun": lambda x: x.sum() - 2}
    r = mc.minimize(
        lambda x: (x - target).square().sum() + 9 * (w @ x).abs(),
        tensor(3, 1, -2, 0),
        FLAT,
        constraints=rule,
        maxiter=150,
    )
    assert r.status == mc.Status.NOT_SMOOTH
    assert (r.x - target).abs().max() < 1e-3


def test_inconsistent_linearizations_are_passed_through():
    # At the start, the first asks for a step of 9.95 and the second allows 2.9.
    rule = {"type": "ineq", "fun": lambda x: torch.stack([x[0] ** 2 - 2, 3 - x[0]])}
    r = solve(lambda x: x @ x, tensor(0.1, 1), FLAT, rule, None)
    assert_close(r.x, tensor(2**0.5, 0), rtol=0, atol=1e-8)


@both_methods
def test_constraints_that_contradict_each_other(method):
    rule = {"type": "ineq", "fun": lambda x: torch.stack([x[0] - 2, 1 - x[0]])}
    r = mc.minimize(lambda x: x @ x, tensor(0, 1), FLAT, constraints=rule, method=method)
    assert r.status == mc.Status.INFEASIBLE
    assert r.violation >= 0.5


@both_methods
def test_a_cost_that_is_unbounded_on_the_constraints_diverges(method):
    rule = {"type": "eq", "fun": lambda x: x[0] - 1}
    r = mc.minimize(lambda x: -(x[1] ** 2), tensor(0, 1), FLAT, constraints=rule, method=method)
    assert r.status == mc.Status.DIVERGED


@pytest.mark.parametrize("length", [1e-9, 1, 1e9])
@pytest.mark.parametrize(("scale", "units"), [(1e-12, 1e12), (1e12, 1e-12)])
def test_the_nearest_point_of_a_ball_in_any_units(length, scale, units):
    target = tensor(3, 4, 12)
    rule = {"type": "ineq", "fun": lambda x: units * (length**2 - x @ x)}
    r = solve(
        lambda x: scale * (x / length - target).square().sum(),
        length * tensor(1, -1, 0.5),
        FLAT,
        rule,
        None,
    )
    assert_close(r.x / length, target / 13, rtol=0, atol=1e-8)


@pytest.mark.parametrize(
    ("dtype", "condition", "error"), [(F64, 1e8, 1e-7), (torch.float32, 1e3, 1e-3)]
)
def test_a_stiff_quadratic_on_a_plane_matches_its_kkt_system(dtype, condition, error):
    q = torch.linalg.qr(torch.randn(8, 8, dtype=F64)).Q
    h, a = (
        q * torch.logspace(0, np.log10(condition), 8, dtype=F64) @ q.T,
        torch.randn(2, 8, dtype=F64),
    )
    pulls = torch.linalg.solve(h, a.T)
    answer = pulls @ torch.linalg.solve(a @ pulls, torch.ones(2, dtype=F64))
    rule = LinearConstraint(a.numpy(), 1, 1)
    r = solve(lambda x: x @ h.to(dtype) @ x, torch.ones(8, dtype=dtype), FLAT, rule, None)
    assert_close(r.x.double(), answer, rtol=0, atol=error)


@both_methods
def test_a_curved_metric(method):
    # The likeliest covariance with a given determinant is a multiple of the sample's.
    s = tensor(2, 0.5, 0.5, 1).reshape(2, 2)
    rule = {"type": "eq", "fun": lambda x: x.logdet()}
    r = solve(
        lambda x: torch.linalg.solve(x, s).trace(),
        3 * torch.eye(2, dtype=F64),
        mc.PositiveDefinite(),
        rule,
        method,
    )
    assert_close(r.x, s / s.det().sqrt(), rtol=0, atol=1e-7)


@both_methods
def test_a_complex_variable_beside_a_real_one(method):
    x0 = {"z": torch.ones(2, dtype=torch.complex128), "t": tensor(0)}
    rule = {"type": "ineq", "fun": lambda x: x["t"] - x["z"][0].imag - x["z"][1].real}
    r = solve(lambda x: x["t"].sum(), x0, {"z": mc.Sphere(), "t": FLAT}, rule, method)
    assert_close(r.x["z"], -(0.5**0.5) * torch.tensor([1j, 1], dtype=torch.complex128))


def test_tol_bounds_the_gradient_of_the_lagrangian(covariance):
    loose, tight = (
        solve(
            lambda x: -x @ covariance @ x,
            torch.ones(7, dtype=F64),
            mc.Sphere(),
            NON_NEGATIVE,
            None,
            tol=tol,
        )
        for tol in (1e-2, 1e-11)
    )
    assert loose.grad_norm <= 1e-2
    assert tight.grad_norm <= 1e-11
    assert loose.nit < tight.nit


def test_non_negative_pca_with_2000_inequalities():
    # The best axis for (sᵀx)² is the larger of the positive and the negative part of s.
    signal = torch.randn(2000, dtype=F64) + 0.5
    r = mc.minimize(
        lambda x: -((signal @ x) ** 2),
        torch.ones_like(signal),
        mc.Sphere(),
        constraints=NON_NEGATIVE,
    )
    assert r.success
    assert_close(r.x, signal.relu() / signal.relu().norm(), rtol=0, atol=1e-7)


@both_methods
@pytest.mark.parametrize("form", [np.array, scipy.sparse.csr_array])
def test_a_linear_program_matches_highs(method, form):
    generator = np.random.default_rng(0)
    a, c = generator.normal(size=(4, 5)), generator.normal(size=5)
    rule = LinearConstraint(form(a), [-1, -np.inf, 0.2, -0.3], [1, 0.1, 0.2, np.inf])
    r = solve(
        lambda x: c @ x, np.zeros(5), FLAT, rule, method, jac=lambda x: c, bounds=Bounds(-1, 1)
    )
    answer = scipy.optimize.milp(c, constraints=rule, bounds=Bounds(-1, 1))
    np.testing.assert_allclose(r.x, answer.x, atol=1e-7)
    inside = abs(answer.x) < 1
    assert (abs(r.x[~inside]) == 1).all()
    np.testing.assert_allclose((c - r.multipliers[0] @ a)[inside], 0, atol=1e-5)


@both_methods
@pytest.mark.parametrize(("distance", "radius", "multiplier"), [(5, 2, -1.5), (0.5, 1, 0.5)])
def test_a_two_sided_constraint_has_one_signed_multiplier(method, distance, radius, multiplier):
    axis, ring = np.array([0.6, 0.8]), NonlinearConstraint(lambda x: x @ x, 1, 4)
    r = solve(lambda x: ((x - distance * axis) ** 2).sum(), [1.0, 0], FLAT, ring, method)
    np.testing.assert_allclose(r.x, radius * axis, atol=1e-7)
    assert r.multipliers[0] == pytest.approx(multiplier, abs=1e-5)


@pytest.mark.parametrize(
    "bounds",
    [
        [(0, None), (None, 1), (2, 2), (None, None)],
        Bounds([0, -np.inf, 2, -np.inf], [np.inf, 1, 2, np.inf]),
    ],
)
@pytest.mark.parametrize("shape", [(4,), (2, 2)])
def test_bounds_on_a_flat_variable_hold_at_every_evaluation(bounds, shape):
    def cost(x):
        x = x.ravel()
        assert (x[0] >= 0, x[1] <= 1, x[2]) == (True, True, 2)
        return ((x - [-1, 3, 0, 5]) ** 2).sum()

    r = mc.minimize(cost, np.full(shape, -4.0), FLAT, bounds=bounds)
    assert r.success
    assert r.x.ravel()[:3].tolist() == [0, 1, 2]
    assert r.x.ravel()[3] == pytest.approx(5, abs=1e-7)


def test_bounds_on_a_sphere_are_inequalities(covariance):
    r = solve(
        lambda x: -x @ covariance @ x,
        torch.ones(7, dtype=F64),
        mc.Sphere(),
        (),
        None,
        bounds=[(0, None)] * 7,
    )
    assert -r.fun == pytest.approx(best_non_negative_axis(covariance.numpy()), rel=1e-7)
    assert r.multipliers[0].shape == (7,)


@both_methods
def test_bounds_for_some_of_several_variables(method):
    x0, manifolds = (tensor(0), tensor(0, 0), tensor(1, 1)), (FLAT, mc.Box(-3, 3), mc.Sphere())
    bounds = None, [(None, 1), (None, 9)], Bounds(-1, [0.6, 1])
    r = solve(
        lambda x: (x[0] - 7).square().sum() - x[1].sum() - x[2].sum(),
        x0,
        manifolds,
        (),
        method,
        bounds=bounds,
    )
    assert_close(torch.cat(r.x), tensor(7, 1, 3, 0.6, 0.8), rtol=0, atol=1e-7)


def test_a_batch_with_a_linear_constraint_and_limits_of_its_own():
    rule = LinearConstraint([[1.0, 1]], 1, 1), NonlinearConstraint(lambda x: x[:, 0], [0, 0.75], 9)
    r = mc.minimize(
        lambda x: x.square().sum(-1),
        torch.zeros(2, 2, dtype=F64),
        FLAT,
        constraints=rule,
        batch=True,
    )
    assert r.success.all()
    assert_close(r.x, tensor(0.5, 0.5, 0.75, 0.25).reshape(2, 2))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"bounds": [(0, 1)] * 2}, r"bounds has shape \(2,\), but its variable has shape \(3,\)"),
        ({"bounds": [(1, 0)] * 3}, "needs low ≤ high"),
        ({"bounds": [0, 1, 2]}, r"sequence of \(low, high\) pairs"),
        ({"constraints": Bounds(0, 1)}, "Pass Bounds as bounds="),
        ({"constraints": LinearConstraint(np.eye(2), 0, 1)}, "a column for each of the 3"),
        ({"constraints": NonlinearConstraint(np.sin, [0, 0], 1)}, r"limits of shape \(2,\)"),
        ({"constraints": {"type": "eq", "fun": lambda x: np.nan}}, "is NaN at x0"),
    ],
)
def test_errors_name_the_cause(settings, message):
    with pytest.raises(ValueError, match=message):
        mc.minimize(lambda x: x @ x, np.ones(3), FLAT, **settings)


def boxed_sphere(seed, dtype, **settings):
    """Solve a quadratic on a sphere in a box, and return the result with its KKT residual."""
    rng = np.random.default_rng(seed)
    a, b, e = rng.normal(size=(7, 7)), rng.normal(size=7), rng.normal(size=7)
    a_, b_, e_ = (torch.tensor(v, dtype=dtype) for v in (a + a.T, b, e))
    rules = [
        {"type": "eq", "fun": lambda x: x @ e_ - 0.2},
        {"type": "ineq", "fun": lambda x: 0.1 - x[..., :2].square().sum(-1)},
    ]
    x0 = torch.ones((1, 7) if settings.get("batch") else 7, dtype=dtype)
    r = mc.minimize(
        lambda x: ((x @ a_ + b_) * x).sum(-1),
        x0,
        mc.Sphere(),
        constraints=rules,
        bounds=Bounds(-0.3, 0.5),
        **settings,
    )
    x, level, disc, box = (v.double().numpy().ravel() for v in (r.x, *r.multipliers))
    residual = 2 * (a + a.T) @ x + b - level * e + 2 * disc * x * (np.arange(7) < 2) - box
    return r, abs(residual - x * (x @ residual)).max()


@pytest.mark.parametrize("settings", [{"method": "lbfgs"}, {"batch": True}])
@pytest.mark.parametrize("seed", [0, 4])
def test_a_violation_too_small_to_mend_does_not_spoil_the_multipliers(seed, settings):
    r, residual = boxed_sphere(seed, torch.float32, **settings)
    assert r.success
    assert residual < 1e-2


@pytest.mark.parametrize("settings", [{"method": "lbfgs"}, {"batch": True}])
@pytest.mark.parametrize("seed", [1, 5])
def test_a_cost_that_leads_to_a_local_minimum_of_the_violation(seed, settings):
    r, residual = boxed_sphere(seed, F64, **settings)
    assert r.success
    assert r.violation < 1e-8
    assert residual < 1e-5


@pytest.mark.parametrize("maxiter", [29, 30, 40, 10000])
def test_a_second_attempt_at_feasibility_never_loses_the_first(maxiter):
    rules = {"type": "ineq", "fun": lambda x: np.array([1 - x @ x, x[0] - 1.001])}
    r = mc.minimize(
        lambda x: x @ x, [30.0, 40], FLAT, constraints=rules, method="lbfgs", maxiter=maxiter
    )
    assert r.violation < 3e-3
    assert r.fun == pytest.approx(r.x @ r.x)


@pytest.mark.parametrize("seed", [1, 2, 5, 6])
def test_nearly_parallel_constraints_in_float32_are_not_called_infeasible(seed):
    rng = np.random.default_rng(seed)
    a = rng.normal(size=(3, 4))
    a[1] = a[0] + 0.1 * rng.normal(size=4)
    b, target = rng.normal(size=3), rng.normal(size=4)
    a_, b_, target_ = (torch.tensor(v, dtype=torch.float32) for v in (a, b, target))
    r = mc.minimize(
        lambda x: (x - target_).square().sum() / 2,
        torch.zeros(4),
        FLAT,
        constraints={"type": "eq", "fun": lambda x: a_ @ x - b_},
        method="lbfgs",
    )
    multipliers = np.linalg.solve(a @ a.T, b - a @ target)
    assert r.status != mc.Status.INFEASIBLE
    x = target + multipliers @ a
    assert np.linalg.norm(r.x.numpy() - x) < 1e-3 * np.linalg.norm(x)
    # Rounding decides whether the hardest of these ends as STALLED, which vouches for nothing.
    error = np.linalg.norm(r.multipliers[0].numpy() - multipliers) / np.linalg.norm(multipliers)
    assert error < 1e-2 or r.status == mc.Status.STALLED
