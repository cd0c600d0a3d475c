"""`success` is true: stiff, single-precision, noisy and misdescribed problems."""

import tracemalloc

import numpy as np
import pytest
import scipy.linalg
import torch
from sklearn.datasets import load_wine

import manifold_caution as mc
from benchmarks import success
from tests.zoo import F64, METHODS, tensor

EVERY = [None, *METHODS]


def honest(r, right, method):
    """No method may succeed at a wrong point, and the default must succeed."""
    assert right or not r.success
    assert r.success or method is not None


@pytest.mark.parametrize("method", EVERY)
@pytest.mark.parametrize("rotated", [False, True])
@pytest.mark.parametrize("tol", [None, 1e-6])
def test_stiff_directions_do_not_hide_soft_ones(method, rotated, tol):
    basis = mc.Stiefel().random(4, 4, dtype=F64).numpy() if rotated else np.eye(4)
    a = basis * [1, 2, 1e10, 2e10] @ basis.T
    settings = {"jac": lambda x: 2 * a @ x, "method": method, "tol": tol, "maxiter": 200}
    r = mc.minimize(lambda x: x @ a @ x, basis @ np.ones(4), mc.Sphere(), **settings)
    honest(r, abs(r.x @ basis[:, 1]) < (1e-4 if rotated else 1e-6), method)


@pytest.mark.parametrize("method", [None, "cg", "trust-regions"])
@pytest.mark.parametrize("values", [[1, 2, 3000], range(1, 2001)])
def test_a_saddle_in_single_precision_is_left(method, values):
    d = np.array(values, np.float32)
    x0 = (d == 2).astype(np.float32)
    r = mc.minimize(lambda x: d @ x**2, x0, mc.Sphere(), jac=lambda x: 2 * d * x, method=method)
    honest(r, r.fun == pytest.approx(1, abs=1e-5), method)


def wine(rank, dtype):
    c = np.cov(load_wine().data.T)
    given, x0 = torch.tensor(c, dtype=dtype), mc.Grassmann().random(13, rank, dtype=dtype)
    r = mc.minimize(lambda x: -(x * (given @ x)).sum(), x0, mc.Grassmann())
    angles = scipy.linalg.subspace_angles(r.x.double(), np.linalg.eigh(c)[1][:, -rank:])
    return r, np.degrees(angles.max())


@pytest.mark.parametrize("seed", range(4))
def test_the_axes_of_unscaled_data_in_single_precision(seed):
    torch.manual_seed(seed)
    r, degrees = wine(5, torch.float32)
    assert r.success
    assert degrees < 1


def test_the_default_hands_a_badly_conditioned_problem_to_trust_regions():
    r, degrees = wine(10, F64)
    assert (r.success, r.method) == (True, "trust-regions")
    assert degrees < 1e-4
    assert r.njev < 1000


@pytest.mark.parametrize("blur", [lambda f: f + 1e12, lambda f: round(f, 3)])
def test_differences_of_a_blurred_cost_find_the_answer_within_the_blur(blur):
    r = mc.minimize(lambda x: blur(((x - [1, 2, 3]) ** 2).sum()), np.zeros(3), mc.Euclidean())
    assert r.success
    assert abs(r.x - [1, 2, 3]).max() < 0.05


def test_a_cost_that_a_constant_hides_altogether_stalls():
    r = mc.minimize(lambda x: ((x - [1, 2, 3]) ** 2).sum() + 1e20, np.zeros(3))
    assert r.status == mc.Status.STALLED


@pytest.mark.parametrize("jac", [None, "2-point", "3-point"])
@pytest.mark.parametrize("manifold", [mc.Euclidean(), mc.Box(0, None)])
def test_differences_follow_each_coordinates_scale(jac, manifold):
    t = np.linspace(0, 3e5, 20)
    y = 50 * np.exp(-1e-5 * t)
    r = mc.minimize(
        lambda x: ((x[1] * np.exp(-x[0] * t) - y) ** 2).sum(), [2e-5, 40], manifold, jac=jac
    )
    assert r.success
    np.testing.assert_allclose(r.x, [1e-5, 50], rtol=1e-4 if jac == "2-point" else 1e-6)


@pytest.mark.parametrize("dtype", [F64, torch.float32])
@pytest.mark.parametrize("rotated", [False, True])
def test_a_likelihood_that_is_unbounded_below_diverges(dtype, rotated):
    data = torch.randn(2, 3, dtype=dtype) if rotated else torch.eye(3, dtype=dtype)[:2]

    def cost(x):
        return torch.logdet(x) + (data.T * torch.linalg.solve_ex(x, data.T).result).sum()

    r = mc.minimize(cost, torch.eye(3, dtype=dtype), mc.PositiveDefinite())
    assert r.status == mc.Status.DIVERGED
    assert r.nit < 1000


@pytest.mark.parametrize("power", [4, 6])
@pytest.mark.parametrize("centre", [0, 1])
def test_a_degenerate_minimum_is_found(power, centre):
    r = mc.minimize(lambda x: ((x - centre) ** power).sum(), tensor(0.3, 2, 3), mc.Euclidean())
    assert r.success
    assert (r.x - centre).abs().max() < 1e-6


@pytest.mark.parametrize(("dtype", "least"), [(F64, 1e-16), (F64, 1e-30), (torch.float32, 1e-12)])
def test_the_edge_of_an_open_manifold_is_not_taken_for_a_minimum(dtype, least):
    x0 = tensor(least, 2, dtype=dtype).diag()
    r = mc.minimize(lambda x: (x - torch.eye(2)).square().sum(), x0, mc.PositiveDefinite())
    assert r.success
    assert r.fun < 1e-10


@pytest.mark.parametrize("manifold", [mc.Box(0, 1), mc.Simplex()])
def test_differences_succeed_at_a_vertex(manifold):
    r = mc.minimize(lambda x: ((x - [3, -1]) ** 2).sum(), [0.5, 0.5], manifold)
    assert r.success
    assert r.x.tolist() == [1, 0]


def test_a_newton_step_that_was_cut_short_proves_nothing():
    d, x0 = np.r_[1, np.logspace(5, 11, 299)], np.r_[1.01, np.full(299, 1 + 1e-9)]
    settings = {"jac": lambda x: d * (x - 1), "options": {"max_inner": 50}, "maxiter": 100}
    r = mc.minimize(lambda x: d @ (x - 1) ** 2 / 2, x0, mc.Euclidean(), **settings)
    assert (r.status, r.x[0]) == (mc.Status.MAX_ITERATIONS, pytest.approx(1.01, abs=5e-3))


@pytest.mark.parametrize(
    ("centre", "settings"),
    [
        (1.7e9, {}),
        (0, {"hessp": lambda x, v: 8 * x * x * v}),
        (0, {"options": {"preconditioner": lambda x, v: v * x * x}}),
    ],
)
def test_a_maximum_is_left_despite_an_offset_or_a_misleading_model(centre, settings):
    r = mc.minimize(
        lambda x: ((x - centre) ** 2 - 1).square().sum(), tensor(centre), mc.Euclidean(), **settings
    )
    assert r.fun < 1e-10


def test_curvature_that_a_bound_blocks_hides_no_other():
    def cost(x):
        return 10 * x[0] * x[1] + x[0] ** 2 + x[1] ** 2 - 0.1 * x[2] ** 2

    assert mc.minimize(cost, tensor(0, 0, 0), mc.Box([0, 0, -1], 1)).fun == pytest.approx(-0.1)


def test_a_gradient_that_underflows_is_no_success():
    assert not mc.minimize(lambda x: (-x).exp().sum(), tensor(0), mc.Euclidean()).success


@pytest.mark.parametrize("rules", [(), {"type": "ineq", "fun": lambda x: x[0] + 2}])
def test_tol_is_tightened_for_a_flat_cost(rules):
    r = mc.minimize(
        lambda x: 1e-9 * (x - 1).square().sum(),
        tensor(0, 0),
        mc.Euclidean(),
        tol=1e-6,
        constraints=rules,
    )
    assert (r.x - 1).abs().max() < 1e-5


def test_a_cost_that_ignores_its_argument_is_an_error():
    layer = torch.nn.Linear(3, 1)
    with pytest.raises(TypeError, match=r"torch\.func\.functional_call"):
        mc.minimize(lambda w: layer(torch.ones(3)).sum(), layer.weight, mc.Sphere())


def test_a_cost_that_tells_apart_two_forms_of_one_point_is_an_error():
    b = torch.randn(5, 2, dtype=F64)
    with pytest.raises(ValueError, match=r"depends on the basis.*Stiefel"):
        mc.minimize(lambda x: (x - b).square().sum(), b + 1, mc.Grassmann())
    with pytest.raises(ValueError, match=r"L @ R\.mH alone"):
        mc.minimize(lambda x: x[0].square().sum(), (b, b), mc.FixedRank())
    basis = torch.linalg.qr(b).Q
    assert mc.minimize(lambda x: 2 - (x.T @ basis).square().sum(), b, mc.Grassmann()).success


def test_solving_again_takes_no_more_memory():
    d, peaks, x = np.linspace(2, 3, 20_000), [], np.ones(20_000)
    d[0] = 1
    for _ in range(3):
        tracemalloc.start()
        x = mc.minimize(lambda x: d @ x**2, x, mc.Sphere(), jac=lambda x: 2 * d * x).x
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] <= 1.01 * min(peaks[0], 50 * x.nbytes)


def test_differencing_a_large_problem_is_refused_and_stops_in_time_if_asked_for():
    x0 = np.ones(10**6)
    with pytest.raises(ValueError, match=r"2000000 evaluations.*Pass jac"):
        mc.minimize(lambda x: x @ x, x0, mc.Euclidean(), options={"max_time": 1})
    r = mc.minimize(
        lambda x: x @ x, x0[: 10**5], mc.Euclidean(), jac="3-point", options={"max_time": 0}
    )
    assert (r.status, r.fun) == (mc.Status.MAX_TIME, 10**5)
    assert r.nfev < 100


@pytest.mark.parametrize("index", range(0, 2070, 61))
def test_a_slice_of_the_sweep(index):
    assert success.run(index).solved
    assert not success.run(index, METHODS[index % 7], maxiter=60).false_success
