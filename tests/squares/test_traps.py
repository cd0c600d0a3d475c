"""Problems on which a solver could claim success too soon, or deny it at the answer."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import torch
from torch.testing import assert_close

import manifold_caution as mc
from tests.squares.test_answers import every_front, solve
from tests.zoo import F64, tensor

T = torch.linspace(0, 3, 40, dtype=F64)
DECAY = 2 * (-1.3 * T).exp()


@every_front
@pytest.mark.parametrize(
    ("origin", "width"), [(2459000.5, 0.01), (1.7e9, 1), (1.7e9, 60), (5e6, 1)]
)
def test_a_peak_far_from_the_origin_of_its_axis(origin, width, front):
    times = origin + width * (3 * T - 4.5)
    y = 3 * (-(((times - origin) / width) ** 2) / 2).exp() + 0.01 * torch.randn_like(T)

    def fit(shift):
        t, start = times - shift, tensor(2, origin - shift + 0.7 * width, 1.5 * width)
        return solve(
            lambda b: b[0] * (-(((t - b[1]) / b[2]) ** 2) / 2).exp() - y, start, None, front
        )

    far, near = fit(0), fit(origin)
    assert far.success
    assert far.cost == pytest.approx(near.cost, rel=1e-6)


def sensors(count):
    places = torch.rand(count, 2, dtype=F64)
    i, j = (torch.cdist(places, places) < 0.4).triu(1).nonzero().T
    ranges = (places[i] - places[j]).norm(dim=1) + 0.002 * torch.randn(len(i))
    return lambda z: (z[i] - z[j]).norm(dim=1) - ranges, places + 0.02 * torch.randn_like(places)


@pytest.mark.parametrize("front", ["torch", "differences"])
@pytest.mark.parametrize(("count", "origin"), [(25, 0), (55, 0), (55, 5e6)])
def test_map_coordinates_with_a_free_gauge(count, origin, front):
    fun, start = sensors(count)
    r = solve(fun, start + origin, None, front)
    assert r.success
    assert r.nit < 20
    tight = {"ftol": 1e-12, "xtol": None, "gtol": None, "jac": "3-point"}
    theirs = scipy.optimize.least_squares(
        lambda z: fun(tensor(*z).view(-1, 2)), start.ravel(), **tight
    )
    assert r.cost == pytest.approx(theirs.cost, rel=1e-8)


@pytest.mark.parametrize(
    ("real", "jac", "count"), [(F64, "3-point", 50), (torch.float32, None, 1000)]
)
def test_rotation_averaging_with_a_free_gauge(real, jac, count):
    truth = mc.Rotations().random(count, 3, 3, dtype=real).data
    i = torch.arange(3 * count) % count
    j = (i + torch.randint(1, 10, i.shape)) % count
    seen = mc.Rotations().projx(truth[i].mT @ truth[j] + 0.01 * torch.randn(len(i), 3, 3))
    r = mc.least_squares(
        lambda x: x[i].mT @ x[j] - seen,
        truth + 0.1 * torch.randn_like(truth),
        mc.Rotations(),
        jac=jac,
    )
    assert r.success
    assert r.nit < 20
    assert (r.x[i].mT @ r.x[j] - truth[i].mT @ truth[j]).abs().max() < 0.05


@every_front
@pytest.mark.parametrize("start", [(1, -15), (1, -20), (1, 40), (1, 1e4), (0, 0)])
def test_an_exponential_from_a_plateau_or_the_wrong_side(start, front):
    r = solve(
        lambda b: b[0] * (-b[1] * (T + 0.1)).exp() - DECAY, tensor(*start), None, front, maxiter=300
    )
    assert r.cost < 1e-20 or not r.success


@every_front
@pytest.mark.parametrize("size", [1e16, 1e20, 1e60])
def test_data_so_large_that_a_first_difference_rounds_to_zero(size, front):
    r = solve(
        lambda b: b[0] + b[1] * T - size * (1 + 2 * T),
        tensor(0, 0) + size**0.9 * (size > 1e50),
        None,
        front,
    )
    assert r.success
    assert_close(r.x / size, tensor(1, 2))


@pytest.mark.parametrize("unit", [1e4, 1e6, 1e8])
def test_a_difference_that_overflows_is_shortened(unit):
    r = solve(lambda b: b[0] * (-b[1] * T * unit).exp() - DECAY, tensor(0, 0), None, "differences")
    assert r.success
    assert_close(r.x * tensor(1, unit), tensor(2, 1.3))


@every_front
def test_a_large_constant_residual_does_not_blur_a_small_variable(front):
    r = solve(lambda x: torch.cat([(1e10 * x).exp() - 20, tensor(1e8)]), tensor(1e-11), None, front)
    assert r.success
    assert 1e10 * r.x.item() == pytest.approx(np.log(20), rel=1e-6)


@pytest.mark.parametrize("softness", [1e-7, 1e-9, 1e-11])
def test_a_sparse_problem_beyond_the_reach_of_the_normal_equations(softness):
    r = mc.least_squares(
        lambda x: (x.sum(1) - 3, softness * (x.diff() - 1)), torch.zeros(60, 2, dtype=F64)
    )
    assert r.success
    assert (r.x - tensor(1, 2)).abs().max() < 1e-4


def test_very_soft_directions_are_followed_to_the_answer():
    answer = torch.linspace(0, 3, 2000, dtype=F64).sin()
    r = mc.least_squares(lambda x: ((x - answer)[:4], (x - answer).diff(n=4)), 0 * answer)
    assert r.success
    assert (r.x - answer).abs().max() < 1e-2


@pytest.mark.parametrize("unit", [1e-5, 1e-9])
def test_a_missing_column_of_a_variable_in_large_units(unit):
    t, column = T.numpy(), np.c_[np.ones(40), np.zeros(40)]
    for settings in ({"jac": lambda b: column}, {"jac_sparsity": column}):
        r = mc.least_squares(lambda b: b[0] + unit * b[1] * t - (1 + t), [0, 0], **settings)
        assert r.status is mc.Status.WRONG_GRADIENT


@pytest.mark.parametrize("unit", [1, 1e-12])
def test_products_from_zeros_with_a_pattern_that_differences_must_find(unit):
    r = mc.least_squares(lambda x: (x[0] - 1, unit * x[0] * x[1] - 2), np.zeros((2, 60)))
    assert r.success
    assert np.allclose(r.x * [[1], [unit]], [[1], [2]])
    r = mc.least_squares(lambda x: x[0] * x[1] - 1, np.zeros((2, 60)))
    assert r.success
    assert r.cost < 1e-20


def test_a_shallow_saddle_among_many_minima():
    curvatures = torch.cat([tensor(-0.01), torch.logspace(-3, 1, 89, dtype=F64)])
    r = mc.least_squares(lambda x: (x, 1 + (curvatures - 1) * x * x / 2), 0 * curvatures)
    assert r.success
    assert abs(r.x[0]) == pytest.approx(0.02**0.5 / 1.01)


@pytest.mark.parametrize(("manifold", "size"), [(mc.Rotations(), 1), (mc.Grassmann(), 3)], ids=str)
def test_a_manifold_that_is_one_point(manifold, size):
    r = mc.least_squares(lambda x: x @ x.T - 2, np.eye(size), manifold)
    assert (r.success, r.nit) == (True, 0)


def test_a_declared_row_that_is_dense_takes_no_colours():
    n = 5000
    pattern = scipy.sparse.vstack([scipy.sparse.eye_array(n), np.ones((1, n))])
    r = mc.least_squares(
        lambda x: (x - 1, x.mean() - 1), torch.zeros(n, dtype=F64), jac_sparsity=pattern
    )
    assert r.success
    assert isinstance(r.jac, scipy.sparse.linalg.LinearOperator)


def test_scipys_habits_and_masked_arrays():
    assert mc.least_squares(lambda x, a, b: a * x - b, [0], args=[2, 6]).x == pytest.approx(3)
    with pytest.raises(TypeError, match=r"Box\(low, high\)"):
        mc.least_squares(lambda x: x, [1], bounds=(0, 1))
    with pytest.raises(TypeError, match="masked entries"):
        mc.least_squares(lambda x: x - np.ma.array([1, 2], mask=[0, 1]), [0])


@pytest.mark.parametrize(("origin", "unit"), [(1.7e9, 1), (0, 1e-9)])
def test_minimize_differences_such_variables_too(origin, unit):
    r = mc.minimize(
        lambda x: (
            -np.exp(-(((x[0] - origin) / unit - 2) ** 2))
            - np.tanh((x[0] - origin) / unit - 2) ** 3 / 9
        ),
        [origin + 1.5 * unit],
        mc.Euclidean(),
    )
    assert r.success
    assert (r.x[0] - origin) / unit == pytest.approx(2, abs=1e-5)


@every_front
@pytest.mark.parametrize("gaps", [(1,), (1, 2, 3)])
def test_hinge_residuals(gaps, front):
    y = torch.linspace(0, 1, 110, dtype=F64) + 0.1 * torch.randn(110)

    def fun(x):
        return torch.cat([x - y, *(10 * (x[:-gap] - x[gap:]).relu() for gap in gaps)])

    r = solve(fun, torch.arange(110.0, dtype=F64), None, front)
    assert r.success
    x = r.x.requires_grad_()
    assert torch.autograd.grad(fun(x).square().sum(), x)[0].norm() < 1e-5  # the cost is convex


@pytest.mark.parametrize("batch", [False, True])
def test_a_rate_that_has_run_off_is_a_plateau(batch):
    t = torch.linspace(0, 5, 25, dtype=F64)
    y, start = 2 * (-t).exp() + 1, tensor(1.7, 1e9, 1.3).view(*[1] * batch, 3)
    r = mc.least_squares(
        lambda x: x[..., :1] * (-x[..., 1:2] * t).exp() + x[..., 2:] - y, start, batch=batch
    )
    assert r.status == ([mc.Status.FLAT] if batch else mc.Status.FLAT)


@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize("form", [np.asarray, torch.tensor])
@pytest.mark.parametrize(
    ("centre", "span", "degree"), [(1.7e9, 3600, 2), (1.7e9, 1e4, 2), (2000, 20, 4), (2000, 20, 5)]
)
def test_a_polynomial_in_a_date_is_no_free_gauge(centre, span, degree, form, batch):
    s = np.linspace(-1, 1, 60)
    y = s**degree + 0.01 * np.random.default_rng(0).normal(size=60)
    design, seen = form(np.vander(centre + span * s, degree + 1).T.copy()), form(y)
    start = form(np.zeros((2, degree + 1) if batch else degree + 1))
    r = mc.least_squares(lambda p: p @ design - seen, start, batch=batch)
    assert np.allclose(r.cost, np.polyfit(s, y, degree, full=True)[1] / 2, rtol=0.02)
    assert np.allclose(r.history.cost[-1], r.cost, rtol=0.02)
