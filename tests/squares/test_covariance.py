"""`covariance` and `stderr`, against NIST, SciPy, dense inverses and the scatter of many fits."""

import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import torch
from torch.testing import assert_close

import manifold_caution as mc
from benchmarks import nist
from benchmarks.pose_graph_files import MANIFOLDS, chain
from benchmarks.registration import problem
from tests.zoo import F64

T = np.linspace(0, 3, 25)
Y = 2 * np.exp(-1.3 * T) + np.random.default_rng(0).normal(0, 0.05, 25)


@pytest.mark.parametrize("cast", [torch.from_numpy, np.array], ids=["autograd", "differences"])
def test_nists_standard_deviations_have_four_digits(cast, data):
    for regression in map(nist.read, sorted((data / "nist").glob("*.dat"))):
        if regression.name != "Lanczos1":  # whose residuals are rounding
            found = mc.least_squares(regression.residuals, cast(regression.starts[1])).stderr
            assert abs(np.asarray(found) / regression.deviations - 1).max() < 1e-4, regression.name


@pytest.mark.parametrize("scaled", [True, False])
@pytest.mark.parametrize("unit", [1.0, 1e-9])
def test_it_equals_curve_fits(unit, scaled):
    def model(t, size, rate):
        return size * np.exp(-rate * t)

    expected = scipy.optimize.curve_fit(model, T, Y, [1, 1], absolute_sigma=not scaled)[1]
    units = np.array([unit, 1 / unit])
    result = mc.least_squares(lambda b: model(T, *(b / units)) - Y, units)
    assert_close(
        result.covariance(scaled=scaled) / np.outer(units, units), expected, rtol=1e-4, atol=0
    )
    assert_close(result.stderr**2, result.covariance().diagonal().copy())


def test_a_robust_loss_weighs_each_observation():
    design, y = np.c_[np.ones(25), T], Y + 5 * (np.arange(25) == 3)
    result = mc.least_squares(lambda b: design @ b - y, [0, 0], loss="cauchy", f_scale=0.5)
    weights = 1 / (1 + (result.fun / 0.5) ** 2)
    assert_close(result.covariance(scaled=False), np.linalg.inv(design.T * weights @ design))


def dense_jacobian(residuals, turns, places):
    """Return J, and the ambient vectors, for turns by an angle of √2 a unit and for shifts."""
    count, generator = len(turns), torch.tensor([[0, -1], [1, 0]], dtype=F64) / 2**0.5

    def poses(z):
        return turns @ torch.linalg.matrix_exp(z[:count, None, None] * generator), places + z[
            count:
        ].view(-1, 2)

    def flat(parts):
        return torch.cat([part.flatten() for part in parts])

    zero = torch.zeros(3 * count, dtype=F64)
    return (
        torch.func.jacfwd(f)(zero)
        for f in (lambda z: flat(residuals(poses(z))), lambda z: flat(poses(z)))
    )


@pytest.mark.parametrize("poses", [20, 120])
def test_the_marginals_of_an_anchored_pose_graph_are_those_of_a_dense_inverse(poses):
    graph = chain(poses)

    def residuals(x):
        return *graph.residuals(x), 100 * (x[0][0] - torch.eye(2)), 100 * x[1][0]

    result = mc.least_squares(residuals, graph.odometry(), MANIFOLDS)
    jacobian, vectors = dense_jacobian(residuals, *result.x)
    whole = vectors @ torch.linalg.inv(jacobian.T @ jacobian) @ vectors.T
    chosen = 4 * poses + torch.tensor([14, 15, 2 * poses - 2, 2 * poses - 1])
    assert_close(
        result.covariance(1, [7, -1], scaled=False), whole[chosen][:, chosen], rtol=1e-6, atol=0
    )
    variance = 2 * result.cost / (jacobian.shape[0] - jacobian.shape[1])
    assert_close(
        torch.cat([part.flatten() for part in result.stderr]), (variance * whole.diagonal()).sqrt()
    )


@pytest.mark.parametrize("poses", [20, 120])
@pytest.mark.parametrize("frame", ["local_residuals", "residuals"])
def test_under_a_free_gauge_it_is_the_pseudoinverse_even_if_the_residuals_turn(frame, poses):
    graph = chain(poses)
    result = mc.least_squares(getattr(graph, frame), graph.odometry(), MANIFOLDS)
    jacobian, vectors = dense_jacobian(getattr(graph, frame), *result.x)
    gauges = scipy.linalg.null_space(next(dense_jacobian(graph.local_residuals, *result.x)), 1e-10)
    rest = torch.from_numpy(scipy.linalg.null_space(gauges.T))
    expected = (
        vectors
        @ rest
        @ torch.linalg.inv(rest.T @ jacobian.T @ jacobian @ rest)
        @ rest.T
        @ vectors.T
    )
    with pytest.warns(UserWarning, match="do not determine"):
        found = result.covariance(scaled=False)
    assert gauges.shape[1] == 3
    assert (found - expected).norm() < 1e-5 * expected.norm()
    assert result.stderr[1].isinf().all()
    assert result.stderr[0][1:].isinf().all()


def test_only_the_entries_that_the_data_do_not_determine_have_an_infinite_error():
    result = mc.least_squares(lambda b: (b[0] + 1e6 * b[1]) * np.exp(-b[2] * T) - Y, [1, 0, 1, 5])
    reduced = mc.least_squares(lambda b: b[0] * np.exp(-b[1] * T) - Y, [1, 1])
    assert_close(
        result.stderr, np.array([np.inf, np.inf, reduced.stderr[1], np.inf]), rtol=1e-5, atol=0
    )
    assert result.covariance(points=2).item() == pytest.approx(reduced.stderr[1] ** 2)


def test_it_predicts_the_scatter_of_a_thousand_noisy_registrations():
    points, seen, start = problem(1, F64)
    seen = seen + 0.05 * torch.randn(1000, 50, 3, dtype=F64)
    start = tuple(part.expand(1000, -1, -1) for part in start)
    result = mc.least_squares(lambda z: points @ z[0] + z[1] - seen, start, MANIFOLDS, batch=True)
    scatter = torch.cat([part.flatten(1) for part in result.x], 1).T.cov()
    values, axes = torch.linalg.eigh(result.covariance().mean(0))
    root = axes[:, -6:] / values[-6:].sqrt()
    # Marchenko and Pastur's edges are 0.85 and 1.16.
    assert (torch.linalg.eigvalsh(root.T @ scatter @ root) - 1).abs().max() < 0.22


def test_what_has_no_covariance_says_why():
    def fit(**settings):
        return mc.least_squares(
            lambda b: b["a"] * np.exp(-b["k"] * T) - Y, {"a": [1], "k": [9]}, **settings
        )

    with pytest.raises(ValueError, match="MAX_ITERATIONS"):
        fit(maxiter=1).covariance()
    with pytest.raises(ValueError, match=r"one of \['a', 'k'\]"):
        fit().covariance("b")
    with pytest.raises(ValueError, match="points does not index"):
        fit().covariance("a", [1])
    expected = (result := fit()).stderr
    assert_close(pickle.loads(pickle.dumps(result)).stderr, expected)
    assert mc.least_squares(lambda b: b - 1, [0.0]).stderr == np.inf


@pytest.mark.parametrize("loss", ["huber", "cauchy", "tukey"])
def test_under_a_robust_loss_it_predicts_the_scatter_however_large_the_outliers(loss):
    y = torch.randn(1000, 60, dtype=F64) + 1000 * (torch.rand(1000, 60) < 0.1)
    result = mc.least_squares(lambda b: b - y, 0 * y[:, :1], batch=True, loss=loss, f_scale=2.5)
    assert result.stderr.mean() / result.x.std() == pytest.approx(1, abs=0.1)


def test_a_function_that_has_changed_since_the_fit_is_noticed():
    gains = [1]
    result = mc.least_squares(lambda b: gains[-1] * (b * T - Y), [1])
    gains.append(10)
    with pytest.raises(ValueError, match="no longer returns"):
        result.covariance()


def test_an_entry_that_a_gauge_moves_only_slightly_is_undetermined():
    design = torch.tensor(np.c_[T, T * T, T + 1e-8 * T * T])
    assert (
        mc.least_squares(lambda b: design @ b - torch.tensor(Y), torch.zeros(3, dtype=F64))
        .stderr.isinf()
        .all()
    )
