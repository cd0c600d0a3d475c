"""Losses on observations, linear variables, a pattern that is passed on, and rigid motions."""

import numpy as np
import pytest
import scipy.optimize
import torch
from torch.testing import assert_close

import manifold_caution as mc
from benchmarks import dinosaur
from benchmarks.pose_graph_files import MANIFOLDS, chain
from benchmarks.registration import kabsch
from tests.zoo import F64

T = np.linspace(0, 3, 30)
Y = (
    2 * np.exp(-1.3 * T)
    + np.random.default_rng(0).normal(0, 0.02, 30)
    + 3 * (np.arange(30) % 10 == 4)
)


def decay(b):
    return b[0] * np.exp(-b[1] * T) - Y


def test_a_robust_registration_does_not_depend_on_the_frame():
    points = torch.randn(40, 3, dtype=F64)
    seen = (
        points
        + 0.05 * torch.randn_like(points)
        + 3 * torch.randn_like(points) * (torch.arange(40) < 8)[:, None]
    )

    def fit(frame):
        start, settings = (
            (frame, torch.zeros(3, dtype=F64)),
            {"loss": "huber", "f_scale": 0.2, "loss_ndim": 1},
        )
        return mc.least_squares(
            lambda z: points @ z[0] + z[1] - seen @ frame, start, MANIFOLDS, **settings
        )

    plain, turned = fit(torch.eye(3, dtype=F64)), fit(mc.Rotations().random(3, 3, dtype=F64).data)
    expected = torch.nn.functional.huber_loss(norms := plain.fun.norm(dim=1), 0 * norms, "sum", 0.2)
    assert [plain.cost, turned.cost] == pytest.approx([expected.item()] * 2)


def test_each_part_has_its_own_loss_and_scale():
    def cost(b):
        return 0.01 * np.log1p(decay(b) ** 2 / 0.01).sum() / 2 + np.square(b - 1).sum() / 2

    result = mc.least_squares(
        lambda b: (decay(b), b - 1), [1, 1], loss=("cauchy", "linear"), f_scale=(0.1, 1)
    )
    assert result.cost == pytest.approx(cost(result.x))
    assert_close(result.x, scipy.optimize.minimize(cost, [1, 1], tol=1e-10).x, rtol=1e-5, atol=0)


def test_tukeys_loss_ignores_outliers_altogether():
    result = mc.least_squares(decay, [2, 1], loss="Tukey", f_scale=1.0)
    clean = mc.least_squares(lambda b: decay(b)[np.arange(30) % 10 != 4], [2, 1], loss="tukey")
    assert_close(result.x, clean.x)
    assert result.cost == pytest.approx(clean.cost + 3 / 6)
    assert clean.cost == pytest.approx((1 - (1 - clean.fun**2) ** 3).sum() / 6)


@pytest.mark.parametrize("cast", [np.array, torch.tensor])
def test_a_loss_that_is_a_function_means_what_it_does_in_scipy(cast):
    def geman_mcclure(z):
        return np.stack([z / (1 + z), (1 + z) ** -2, -2 * (1 + z) ** -3])

    settings, xp = {"loss": geman_mcclure, "f_scale": 0.3}, np if cast is np.array else torch
    ours = mc.least_squares(
        lambda b: b[0] * xp.exp(-b[1] * cast(T)) - cast(Y), cast(np.array([2.0, 1])), **settings
    )
    theirs = scipy.optimize.least_squares(
        decay, [2, 1], ftol=1e-15, xtol=1e-15, gtol=1e-15, **settings
    )
    assert ours.success
    assert np.allclose([*ours.x, ours.cost], [*theirs.x, theirs.cost], rtol=1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": ("huber", "linear")}, "one for each of the residuals' 1 parts"),
        ({"loss": "huber", "loss_ndim": 2}, "at most the 1 axes"),
        ({"loss": lambda z: z}, r"shape \(3, 3\)"),
        ({"loss": lambda z: (z, 2, 0)}, "not the derivative"),
        ({"linear": 1}, r"not linear in x0\[1\]"),
        ({"linear": "size"}, "key or position"),
        ({"linear": 0, "manifold": (mc.Positive(), mc.Euclidean())}, "must be flat"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_settings_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        mc.least_squares(decay, (np.ones(1), np.ones(1)), **settings)


def test_a_curvature_that_the_start_hides_is_found_at_the_end():
    def residuals(b):
        return b[0] * np.exp(-b[1] * T) - Y

    with pytest.raises(ValueError, match="not linear"):
        mc.least_squares(residuals, (np.zeros(1), np.ones(1)), linear=1)


@pytest.mark.parametrize(
    ("amplitude", "rates"), [(0.0, [1, 2, 4]), (1e6, [1, 2, 4]), (0.0, [1, 1, 1])]
)
def test_a_sum_of_exponentials_needs_no_start_for_its_amplitudes(amplitude, rates):
    y = np.exp(-np.outer(T, [0.7, 3, 9])) @ [1, -2, 3]
    start = {"rates": rates, "sizes": np.full(3, amplitude)}
    result = mc.least_squares(
        lambda b: np.exp(-np.outer(T, b["rates"])) @ b["sizes"] - y, start, linear="sizes"
    )
    assert result.success
    assert result.nit < 40
    assert np.allclose(sorted(result.x["rates"]), [0.7, 3, 9])


def test_the_dinosaur_reaches_its_best_known_fit(data):
    # Rounding decides which starts get there, and over half do.
    fits = (dinosaur.fit(dinosaur.read(data), seed, maxiter=100) for seed in range(12))
    assert any(abs(error - dinosaur.BEST) < 1e-6 for error, _ in fits)


def test_a_pattern_that_is_passed_on_saves_the_search():
    graph = chain(100)
    start = tuple(part.numpy() for part in graph.odometry())

    def residuals(x):
        return [part.numpy() for part in graph.residuals(tuple(map(torch.from_numpy, x)))]

    first = mc.least_squares(residuals, start, MANIFOLDS, maxiter=1)
    again = mc.least_squares(
        residuals, start, MANIFOLDS, maxiter=1, jac_sparsity=first.jac_sparsity
    )
    assert again.status == mc.Status.MAX_ITERATIONS
    assert again.cost == pytest.approx(first.cost)
    assert again.nfev < first.nfev


@pytest.mark.parametrize("front", ["least_squares", "differences", "minimize", "constrained"])
@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_a_rigid_motion_is_found_in_any_unit_of_length(unit, front):
    points = torch.randn(20, 3, dtype=F64)
    seen = points.roll(1, 1) + 0.1 * torch.randn_like(points) + 5

    def misfit(motion):
        return points @ motion[:3, :3].T + motion[:3, 3] / unit - seen

    start, manifold = torch.eye(4, dtype=F64), mc.RigidMotions()
    if front in ("least_squares", "differences"):
        result = mc.least_squares(
            misfit, start, manifold, jac="3-point" if front == "differences" else None
        )
    else:
        rules = [{"type": "ineq", "fun": lambda m: 9 - m[0, 3] / unit}] * (front == "constrained")
        result = mc.minimize(lambda m: misfit(m).square().sum(), start, manifold, constraints=rules)
    turn = kabsch(points, seen)
    assert result.success
    assert_close(result.x[:3, :3].T, turn, rtol=0, atol=1e-7)
    assert_close(result.x[:3, 3] / unit, (seen - points @ turn).mean(0), rtol=0, atol=1e-6)


@pytest.mark.parametrize("temperature", [0.3, 0.01])
def test_entropic_transport_reaches_sinkhorns_value(temperature):
    prices = torch.cdist(*torch.rand(2, 40, 2, dtype=F64)) ** 2

    def cost(plan):
        return (plan * (prices + temperature * plan.log())).sum()

    plan = (-prices / temperature).exp()
    for _ in range(5000):
        plan = (plan := plan / plan.sum(0)) / plan.sum(1, keepdim=True)
    result = mc.minimize(cost, torch.ones(40, 40, dtype=F64), mc.DoublyStochastic())
    assert result.success
    assert result.fun == pytest.approx(cost(plan).item(), abs=1e-9)


def test_a_channel_with_a_dense_jacobian_and_a_large_gauge_is_fitted_as_minimize_fits_it():
    truth, start = (mc.Stiefel().random(64, 4, dtype=torch.complex128).data for _ in range(2))
    states, effects = (mc.Sphere().random(600, 4, dtype=torch.complex128).data for _ in range(2))

    def probabilities(kraus):
        amplitudes = torch.einsum("ma,kab,mb->mk", effects.conj(), kraus.view(16, 4, 4), states)
        return amplitudes.abs().square().sum(1)

    seen = probabilities(truth) + 0.01 * torch.randn(600, dtype=F64)
    result = mc.least_squares(lambda k: probabilities(k) - seen, start, mc.Stiefel())
    other = mc.minimize(lambda k: (probabilities(k) - seen).square().sum() / 2, start, mc.Stiefel())
    assert (result.success, result.cost) == (True, pytest.approx(other.fun))
    assert isinstance(result.jac, np.ndarray)
