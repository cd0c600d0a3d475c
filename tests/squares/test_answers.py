"""`least_squares` against answers that are known without it."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import torch
from torch.testing import assert_close

import manifold_caution as mc
from benchmarks import nist, pose_graph_files
from benchmarks.pose_graph_files import MANIFOLDS, OPTIMA, chain, distance
from tests.zoo import F64, SOLVABLE, tensor

FRONTS = ["torch", "differences", "jac"]
every_front = pytest.mark.parametrize("front", FRONTS)


def solve(fun, x0, manifold=None, front="torch", **settings):
    """Solve with a torch function, given to the solver in one of three ways."""
    if front == "torch":
        return mc.least_squares(fun, x0, manifold, **settings)
    if front == "jac":
        settings["jac"] = lambda x: torch.autograd.functional.jacobian(fun, torch.tensor(x)).numpy()
    result = mc.least_squares(
        lambda x: fun(torch.tensor(x)).numpy(), x0.numpy(), manifold, **settings
    )
    result.x = torch.tensor(result.x)
    return result


@pytest.mark.parametrize(
    ("real", "jac"), [(F64, None), (F64, "3-point"), (torch.float32, None)], ids=str
)
@pytest.mark.parametrize("name", [name for name in SOLVABLE if "fixed-rank" not in name])
def test_every_manifold_reaches_a_point_of_its_own(name, real, jac):
    case = SOLVABLE[name]
    target = case.point((2,))
    start = case.near(target, 0.1).to(case.dtype(real))
    weights = 10 ** torch.rand(case.gap(target, target).shape, dtype=real)
    target = target.to(case.dtype(real))
    r = mc.least_squares(lambda x: weights * case.gap(x, target), start, case.manifold, jac=jac)
    assert r.success
    assert r.x.dtype == start.dtype
    assert case.gap(r.x, target).abs().max() < (1e-7 if real == F64 else 1e-4)


@every_front
@pytest.mark.parametrize(
    ("manifold", "shape"),
    [
        (mc.Sphere(), (4, 3)),
        (mc.Sphere(), (150,)),
        (mc.Stiefel(), (5, 2)),
        (mc.Stiefel(), (45, 3)),
        (mc.Rotations(), (3, 3)),
        (mc.SpectralSphere(), (4, 3)),
        (mc.SpectralBall(), (4, 3)),
        (mc.Ball(), (3, 4)),
        (mc.Simplex(), (2, 5)),
        (mc.Box(-0.5, 0.5), (8,)),
    ],
    ids=str,
)
def test_large_residuals_lead_to_the_nearest_point(manifold, shape, front):
    target = 2 * torch.randn(shape, dtype=F64)
    r = solve(lambda x: x - target, torch.randn(shape, dtype=F64), manifold, front)
    assert r.success
    assert_close(r.x, manifold.projx(target), rtol=0, atol=1e-6)


@every_front
def test_non_negative_least_squares(front):
    a, b = torch.randn(40, 20, dtype=F64), torch.randn(40, dtype=F64)
    r = solve(lambda x: a @ x - b, torch.ones(20, dtype=F64), mc.Box(0), front)
    expected = torch.tensor(scipy.optimize.nnls(a, b)[0])
    assert r.success
    assert_close(r.x, expected, rtol=0, atol=1e-7)
    assert torch.equal(r.x == 0, expected == 0)


@every_front
@pytest.mark.parametrize("loss", ["linear", "soft_l1", "huber", "cauchy", "arctan"])
def test_losses_mean_what_scipys_do(loss, front):
    t = torch.linspace(0, 3, 40, dtype=F64)
    y = 2 * (-t).exp() + 0.5 + 0.03 * torch.randn_like(t)
    y[::9] += 2

    def fun(b):
        return b[0] * (-b[1] * t).exp() + b[2] - y

    start, settings = tensor(1.8, 0.9, 0.6), {"loss": loss, "f_scale": 0.1}
    tight = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "jac": "3-point"}
    theirs = scipy.optimize.least_squares(lambda b: fun(tensor(*b)), start, **settings, **tight)
    r = solve(fun, start, None, front, **settings)
    assert r.success
    assert r.cost == pytest.approx(theirs.cost, rel=1e-10)
    assert np.allclose(r.x, theirs.x, rtol=1e-6)
    assert np.allclose(r.fun, theirs.fun, atol=1e-6)


@every_front
@pytest.mark.parametrize("units", [(1, 1, 1), (1e-10, 1e10, 1), (1e12, 1e-12, 1e-6), (1e-9,) * 3])
@pytest.mark.parametrize("scale", [1e-12, 1e12])
def test_the_units_of_variables_and_residuals_do_not_matter(units, scale, front):
    t, units, answer = torch.linspace(0, 3, 30, dtype=F64), tensor(*units), tensor(2, 1.3, 0.5)

    def curve(b):
        return b[0] * (-b[1] * t).exp() + b[2]

    # Noise that is orthogonal to the Jacobian leaves the answer where it is.
    q = torch.linalg.qr(torch.autograd.functional.jacobian(curve, answer)).Q
    noise = 0.05 * torch.randn_like(t)
    y = curve(answer) + noise - q @ (q.T @ noise)
    r = solve(lambda x: scale * (curve(x / units) - y), tensor(1, 0.5, 1) * units, None, front)
    assert r.success
    assert_close(r.x / units, answer, rtol=1e-6, atol=0)


@every_front
@pytest.mark.parametrize(("rows", "columns", "rank"), [(20, 6, 3), (3, 8, 3), (130, 110, 60)])
def test_a_rank_deficient_jacobian(rows, columns, rank, front):
    a = torch.randn(rows, rank, dtype=F64) @ torch.randn(rank, columns, dtype=F64)
    a[:, 1], b = 0, torch.randn(rows, dtype=F64)
    r = solve(lambda x: a @ x - b, torch.ones(columns, dtype=F64), None, front)
    assert r.success
    assert_close(a @ r.x, a @ torch.linalg.pinv(a, rtol=1e-10) @ b, rtol=0, atol=1e-6)
    assert r.x[1] == pytest.approx(1)
    assert r.x.abs().max() < 10


def test_a_polynomial_fit_that_the_normal_equations_would_lose():
    a = torch.vander(torch.linspace(0, 1, 60, dtype=F64), 15)
    assert torch.linalg.cond(a) > 1e10
    r = mc.least_squares(lambda x: a @ x - a.sum(1), torch.zeros(15, dtype=F64))
    assert r.success
    assert (r.x - 1).abs().max() < 1e-4


@every_front
@pytest.mark.parametrize(
    ("fun", "start", "least"),
    [
        (lambda x: x**2 - 1, (0,), 0),  # a maximum, where the Jacobian is zero
        (lambda x: (x[0] * x[1] - 2)[None], (0, 0), 0),  # a saddle
        (lambda x: torch.stack([10 * (x[1] - x[0] ** 2), 1 - x[0]]), (-1.2, 1), 0),  # Rosenbrock
        (lambda x: torch.stack([1e4 * x.prod() - 1, (-x).exp().sum() - 1.0001]), (0, 1), 0),
        (lambda x: torch.stack([x[0] - 1e6, x[1] - 2e-6, x.prod() - 2]), (1, 1), 0),  # Brown
        (lambda x: torch.cat([x + 1, -4 * x**2 + x - 1]), (1,), 1),  # Gauss–Newton diverges
        (lambda x: x.log() - tensor(-5), (10,), 0),  # the first step leads to NaN
        (lambda x: x.exp() - 1, (3, -1), 0),  # the answer is zero
        (lambda x: x - tensor(-1, 1), (5,), 1),
    ],
)
def test_hard_small_problems(fun, start, least, front):
    r = solve(fun, tensor(*start), None, front)
    assert r.success
    assert r.cost == pytest.approx(least, abs=1e-13)


@every_front
def test_jennrich_and_sampson_whose_jacobian_is_singular_at_the_answer(front):
    i = torch.arange(1, 11, dtype=F64)
    r = solve(lambda x: 2 + 2 * i - (i[:, None] * x).exp().sum(1), tensor(0.3, 0.4), None, front)
    assert r.success
    assert 2 * r.cost == pytest.approx(124.362, abs=1e-3)  # Moré, Garbow and Hillstrom, 1981
    assert abs(r.x[0] - r.x[1]) < 1e-6


@every_front
def test_a_half_turn_is_left(front):
    turn = tensor(-1, -1, 1).diag()
    r = solve(lambda x: x - turn, torch.eye(3, dtype=F64), mc.Rotations(), front)
    assert r.success
    assert_close(r.x, turn)


@pytest.mark.parametrize("fun", [lambda x: (-x).exp(), lambda x: 1 / x, lambda x: 1 + 1 / x])
def test_no_success_on_the_way_to_infinity(fun):
    r = mc.least_squares(fun, tensor(1), maxiter=200)
    assert not r.success


def test_complex_residuals_and_variables():
    a, b = torch.randn(12, 4, dtype=torch.complex128), torch.randn(12, dtype=torch.complex128)
    expected, (a_, b_) = torch.linalg.lstsq(a, b).solution, (a.numpy(), b.numpy())
    for r in (
        mc.least_squares(lambda x: a @ x - b, 0 * expected),
        mc.least_squares(lambda x: a_ @ x - b_, np.zeros(4, complex)),
        mc.least_squares(lambda x: a_ @ x - b_, np.zeros(4, complex), jac=lambda x: a_),
        mc.least_squares(lambda x: a_ @ x - b_, np.zeros(4, complex), jac_sparsity=a_),
    ):
        assert r.success
        assert np.allclose(r.x, expected, atol=1e-8)
        assert np.allclose(r.fun, a @ expected - b, atol=1e-8)


def test_a_loss_takes_a_complex_residual_by_its_modulus():
    data = torch.randn(30, dtype=torch.complex128) + 20 * (torch.arange(30) < 4)
    turn = np.exp(0.7j)
    plain, turned = (
        mc.least_squares(lambda z, u=u: (z - data) * u, 0 * data[:1], loss="cauchy")
        for u in (1, turn)
    )
    assert plain.cost == pytest.approx(torch.log1p(plain.fun.abs() ** 2).sum() / 2)
    assert_close(plain.x, turned.x)


@pytest.mark.parametrize("manifold", [mc.FixedRank(), (mc.Euclidean(), mc.Euclidean())], ids=str)
@pytest.mark.parametrize("size", [8, 120])
def test_matrix_completion(manifold, size):
    truth = torch.randn(size, 2, dtype=F64) @ torch.randn(2, size, dtype=F64)
    seen = torch.rand(size, size) < max(0.25, 7 / size)
    i, j = seen.nonzero().T
    u, s, vh = torch.linalg.svd(truth * seen / seen.double().mean())
    start = u[:, :2] * s[:2].sqrt(), vh[:2].T * s[:2].sqrt()
    r = mc.least_squares(lambda f: (f[0][i] * f[1][j]).sum(1) - truth[i, j], start, manifold)
    assert r.success
    assert_close(r.x[0] @ r.x[1].T, truth, rtol=0, atol=1e-7)


@pytest.mark.parametrize(("real", "error"), [(F64, 1e-7), (torch.float32, 1e-3)])
def test_a_pose_graph_with_a_free_gauge_and_no_noise(real, error):
    graph = chain(200, noise=1e-12)
    truth = graph.odometry()
    fields = graph.turns, graph.shifts, graph.kappa / 1e24, graph.tau / 1e24
    graph = pose_graph_files.PoseGraph(graph.i, graph.j, *(field.to(real) for field in fields))
    start = tuple((part + 0.1 * torch.randn_like(part)).to(real) for part in truth)
    r = mc.least_squares(graph.residuals, start, MANIFOLDS)
    assert r.success
    assert r.nit < 20
    assert distance(r.x[1].double(), truth[1]) < error


def test_a_long_chain_ends_though_its_hessian_is_indefinite_near_the_answer():
    graph = chain(10_000, seed=3)
    r = mc.least_squares(graph.residuals, graph.odometry(), MANIFOLDS, maxiter=300)
    local = mc.least_squares(graph.local_residuals, graph.odometry(), MANIFOLDS)
    assert r.success
    assert r.cost == pytest.approx(local.cost, rel=1e-9)


@pytest.mark.parametrize("name", OPTIMA)
def test_pose_graphs_reach_their_optima(data, name):
    graph = pose_graph_files.read(data / "pose_graphs" / f"{name}.g2o")
    r = mc.least_squares(graph.residuals, graph.odometry(), MANIFOLDS)
    assert r.success
    assert 2 * r.cost == pytest.approx(OPTIMA[name], rel=1e-6)


def test_cauchys_loss_withstands_false_loop_closures():
    graph = chain(300)
    start, spoilt = graph.odometry(), graph.with_false_closures(0.1, seed=0)
    clean = mc.least_squares(graph.residuals, start, MANIFOLDS, loss="cauchy", f_scale=3)
    robust = mc.least_squares(spoilt.residuals, start, MANIFOLDS, loss="cauchy", f_scale=3)
    plain = mc.least_squares(spoilt.residuals, start, MANIFOLDS, maxiter=20)
    assert robust.success
    assert distance(robust.x[1], clean.x[1]) < 0.1
    assert distance(plain.x[1], clean.x[1]) > 0.3


def test_differences_succeed_in_a_flat_valley_however_they_round(data):
    problem = nist.read(data / "nist" / "Bennett5.dat")
    fits = [
        mc.least_squares(problem.residuals, problem.starts[0] * (1 + k / 1e9)) for k in range(40)
    ]
    assert all(r.success and problem.digits(r.x) >= 4 for r in fits)


@pytest.mark.parametrize("name", ["Bennett5", "BoxBOD", "Lanczos3", "MGH17", "Misra1a", "Nelson"])
def test_nist_regressions_from_the_far_start(data, name):
    problem = nist.read(data / "nist" / f"{name}.dat")
    for start, digits in ((torch.tensor(problem.starts[0]), 6), (problem.starts[0], 4)):
        r = mc.least_squares(problem.residuals, start)
        assert r.success
        assert problem.digits(r.x) >= digits
