"""Gradients through a solve, against closed forms and against differences."""

import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import torch
from torch import nn
from torch.testing import assert_close

import manifold_caution as mc
from benchmarks.common import peak_bytes
from benchmarks.pose_graph_files import MANIFOLDS, chain
from manifold_caution.solvers import implicit
from tests.zoo import F64, SOLVABLE, tensor


def leaf(*shape, dtype=F64):
    return torch.randn(*shape, dtype=dtype, requires_grad=True)


def assert_same_gradient(ours, theirs, source, digits=6):
    weights = torch.randn_like(theirs)
    a, b = (
        torch.autograd.grad((y * weights).real.sum(), source, retain_graph=True)[0]
        for y in (ours, theirs)
    )
    assert b.norm() > 0
    assert (a - b).norm() <= 10**-digits * b.norm()


def assert_matches_differences(solve, source, h=1e-4, tolerance=1e-6):
    """Compare one random slope with Richardson's extrapolation."""
    source = source.detach().requires_grad_()
    y, d = solve(source), torch.randn_like(source)
    weights = torch.randn_like(y)
    (gradient,) = torch.autograd.grad((y * weights).real.sum(), source)
    with torch.no_grad():
        near, far = ((solve(source + t * d) - solve(source - t * d)) / (2 * t) for t in (h, 2 * h))
    expected = (4 * near - far) / 3
    error = (gradient.conj() * d).real.sum() - (expected * weights).real.sum()
    assert expected.norm() > 1e-3
    assert abs(error) <= tolerance * expected.norm() * weights.norm()


@pytest.fixture(params=["dense", "iterative"])
def _either_solver(request, monkeypatch):
    if request.param == "iterative":
        monkeypatch.setattr(implicit, "MOST_DENSE", 0)


either_solver = pytest.mark.usefixtures("_either_solver")


@either_solver
@pytest.mark.parametrize("dtype", [F64, torch.complex128], ids=str)
def test_an_eigenvector_and_its_value_have_the_gradients_of_eigh(dtype):
    a = leaf(12, 12, dtype=dtype)
    start = torch.randn(12, dtype=dtype)
    result = mc.minimize(lambda x, a: (x.conj() @ a @ x).real, start, mc.Sphere(), args=(a,))
    values, vectors = torch.linalg.eigh((a + a.mH) / 2)
    assert_same_gradient(result.x.outer(result.x.conj()), vectors[:, :1] @ vectors[:, :1].mH, a)
    assert_same_gradient(result.fun, values[0], a)


@either_solver
@pytest.mark.parametrize("front", ["minimize", "least_squares"])
@pytest.mark.parametrize("batch", [(), (5,)], ids=str)
@pytest.mark.parametrize("unit", [1.0, 1e6])
def test_a_registration_has_the_gradient_of_procrustes(unit, batch, front):
    points = torch.randn(*batch, 20, 3, dtype=F64)
    seen = (points + 0.3 * torch.randn_like(points) + 1).requires_grad_()

    def misfit(z):
        return points @ z[0] + z[1] / unit - seen

    start = torch.eye(3, dtype=F64).expand(*batch, 3, 3), torch.zeros(*batch, 1, 3, dtype=F64)
    fun = misfit if front == "least_squares" else lambda z: misfit(z).square().sum((-2, -1))
    result = getattr(mc, front)(fun, start, MANIFOLDS, batch=bool(batch), differentiable=True)
    u, _, vh = torch.linalg.svd((points - points.mean(-2, True)).mT @ seen)
    assert_same_gradient(result.x[0], u @ vh, seen)
    assert_same_gradient(result.x[1] / unit, (seen - points @ u @ vh).mean(-2, True), seen)
    if front == "least_squares":
        exact = misfit((u @ vh, unit * (seen - points @ u @ vh).mean(-2, True)))
        assert_same_gradient(result.fun, exact, seen)
        assert_same_gradient(result.cost, exact.square().sum((-2, -1)) / 2, seen)


@either_solver
@pytest.mark.parametrize("posed", ["simplex", "box and equality", "rows", "sparse rows", "batch"])
def test_a_projection_on_the_simplex_has_the_gradient_of_sparsemax(posed):
    y = (
        tensor(0.9, 0.5, -0.2, 0.4, 0.05)
        .expand(*[2] * (posed == "batch"), 5)
        .clone()
        .requires_grad_()
    )
    total = {"type": "eq", "fun": lambda x: x.sum(-1) - 1}
    settings = {
        "simplex": {"manifold": mc.Simplex()},
        "box and equality": {"bounds": [(0, None)] * 5, "constraints": total},
        "rows": {"constraints": [total, {"type": "ineq", "fun": lambda x: x}]},
        "sparse rows": {
            "constraints": [total, scipy.optimize.LinearConstraint(scipy.sparse.eye_array(5), 0)]
        },
        "batch": {"manifold": mc.Box(0), "constraints": total, "batch": True},
    }[posed]
    result = mc.minimize(
        lambda x, y: (x - y).square().sum(-1), 0 * y.detach() + 0.2, args=(y,), **settings
    )
    support = tensor(1, 1, 0, 1, 0)
    exact = support * (y - ((y * support).sum(-1, True) - 1) / 3)
    assert_same_gradient(result.x, exact, y)
    assert_same_gradient(result.fun, (exact - y).square().sum(-1), y)


@pytest.mark.parametrize("name", SOLVABLE)
def test_on_every_manifold_it_matches_differences(name):
    case = SOLVABLE[name]
    start = case.point()
    scales = 1 + torch.rand(case.gap(start, start).shape, dtype=F64)

    def solve(pull):
        def gap(x):
            return case.gap(torch.cat(x) if isinstance(x, tuple) else x, start)

        x0 = mc.CautiousManifold(case.manifold).unpack(start)
        result = mc.least_squares(
            lambda x: scales * gap(x) - pull, x0, case.manifold, differentiable=True
        )
        return gap(result.x)

    assert_matches_differences(
        solve, 0.03 * torch.randn_like(case.gap(start, start)), tolerance=1e-5
    )


def test_a_karcher_mean_matches_differences():
    manifold = mc.PositiveDefinite()

    def solve(roots):
        matrices = roots @ roots.mT + torch.eye(3)
        cost = lambda x, matrices: manifold.dist2(x, matrices).sum()  # noqa: E731
        return mc.minimize(cost, torch.eye(3, dtype=F64), manifold, args=matrices).x

    assert_matches_differences(solve, leaf(4, 3, 3), h=1e-2)


@either_solver
def test_tensors_in_curved_constraints_on_a_sphere_match_differences():
    def solve(p):
        rules = [
            {"type": "eq", "fun": lambda x: x[0] * x[1] - p[0] / 10},
            {"type": "ineq", "fun": lambda x: p[1] / 10 - x[2] ** 3},
            {"type": "ineq", "fun": lambda x: p[2] + x[3]},
        ]
        result = mc.minimize(
            lambda x: -(p[3:] @ x),
            tensor(1, 0.5, 0.2, 1),
            mc.Sphere(),
            constraints=rules,
            differentiable=True,
        )
        assert [bool(m > 0) for m in result.multipliers[1:]] == [True, False]
        return torch.cat([result.x, torch.as_tensor(result.fun, dtype=F64)[None]])

    assert_matches_differences(solve, tensor(1, 0.3, 2, 1, 0.5, 2, 0.7), h=1e-2)


@pytest.mark.parametrize("poses", [12, 80])
def test_a_pose_graph_with_a_free_gauge_matches_differences_in_a_relative_pose(poses):
    graph = chain(poses, noise=0.05)

    def solve(shifts):
        graph.shifts = shifts.detach()
        start, graph.shifts = graph.odometry(), shifts
        turns, places = mc.least_squares(graph.residuals, start, MANIFOLDS, differentiable=True).x
        return (places[-1] - places[0]) @ turns[0]

    assert_matches_differences(solve, graph.shifts, h=3e-3)


def test_a_loss_that_depends_on_a_gauge_is_told(monkeypatch):
    y = leaf(())
    result = mc.minimize(lambda x, y: (x.sum() - y) ** 2, torch.zeros(2, dtype=F64), args=(y,))
    with pytest.warns(UserWarning, match="free gauge"):
        result.x[0].backward(retain_graph=True)
    assert y.grad == pytest.approx(1 / 2)
    monkeypatch.setattr(implicit, "MOST_DENSE", 0)
    with pytest.raises(RuntimeError, match="free gauge"):
        result.x[0].backward()


def test_a_modules_parameters_and_a_loss_scale_get_gradients():
    net, inputs = nn.Linear(2, 1, dtype=F64), torch.randn(9, 2, dtype=F64)
    result = mc.least_squares(lambda m: net(inputs) - m, tensor(0), differentiable=True)
    assert_same_gradient(result.x, net(inputs).mean(0), net.weight)
    fit = lambda s: mc.least_squares(lambda m: inputs - m, tensor(0), loss="soft_l1", f_scale=s).x  # noqa: E731
    assert_matches_differences(fit, tensor(0.5)[0], h=1e-2)


def test_a_failure_is_refused_by_number_unless_the_loss_leaves_it_out():
    slope, targets = leaf(()), leaf(3)
    bend = tensor(1, -1, 1)

    def cost(x, targets):
        return bend * (x[:, 0] - slope * targets) ** 2

    result = mc.minimize(cost, torch.zeros(3, 1, dtype=F64), args=(targets,), batch=True)
    with pytest.raises(RuntimeError, match=r"1 \(DIVERGED\)"):
        result.x.sum().backward(retain_graph=True)
    assert_same_gradient(result.x[result.success, 0], slope * targets[::2], slope)
    alone = mc.minimize(lambda x, a: (x - a).pow(4).sum(), tensor(9), args=(slope,), maxiter=1)
    with pytest.raises(RuntimeError, match="MAX_ITERATIONS"):
        alone.fun.backward()


def test_there_is_no_graph_unless_it_is_asked_for_and_no_second_derivative():
    a = leaf(2)

    def solve(**settings):
        return mc.minimize(
            lambda x, a: (x.exp() - a * a * x).sum(), tensor(0, 0), args=(a,), **settings
        )

    with torch.no_grad():
        assert isinstance(solve().fun, float)
    assert not solve(differentiable=False).x.requires_grad
    (first,) = torch.autograd.grad(solve().fun, a, create_graph=True)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        first.sum().backward()
    with pytest.raises(TypeError, match="needs a tensor"):
        mc.minimize(np.sum, np.zeros(2), differentiable=True)


def test_the_backward_pass_uses_the_function_as_it_was():
    a, gains = leaf(2), [1]

    def cost(x):
        return (gains[-1] * x - a).square().sum()

    result = mc.minimize(cost, tensor(0, 0), differentiable=True)
    gains.append(2)
    assert_close(torch.autograd.grad(result.x.sum(), a)[0], tensor(1, 1))


def test_memory_does_not_grow_with_the_iterations():
    def peak(condition):
        target, scales = leaf(20000), torch.logspace(0, condition, 20000, dtype=F64)
        found = []

        def run():
            cost = lambda x, t: (scales * (x - t) ** 2).sum()  # noqa: E731
            found.append(mc.minimize(cost, 0 * scales, args=(target,), method="cg"))
            found[0].x.sum().backward()

        return peak_bytes(run), found[0].nit

    (few, short), (many, long) = peak(0.5), peak(2.5)
    assert long > 5 * short
    assert many < 1.5 * few


@pytest.mark.parametrize("cause", ["overflow", "data", "data in a closure"])
def test_a_problem_that_is_not_finite_does_not_spoil_a_shared_gradient(cause):
    gain, start, y = (
        tensor(2)[0].requires_grad_(),
        torch.ones(3, 1, dtype=F64),
        torch.full((3, 1), 3.0),
    )
    start[1], y[1] = (1000, 3) if cause == "overflow" else (1, torch.nan)

    def residuals(x, gain, given):
        return (gain * x).exp() - (y if "closure" in cause else given)

    result = mc.least_squares(residuals, start, args=(gain, y), batch=True)
    loss = result.x[result.success].sum()
    if "closure" in cause:
        with pytest.raises(RuntimeError, match="Pass its data in args"):
            loss.backward()
    else:
        assert torch.autograd.grad(loss, gain)[0] == pytest.approx(-np.log(3) / 2)


@pytest.mark.parametrize(("degree", "dtype", "digits"), [(1, torch.float32, 3), (9, F64, 6)])
def test_an_ill_conditioned_fit_has_the_gradient_of_a_projection(degree, dtype, digits):
    t = torch.linspace(0, 1, 20, dtype=F64) if degree > 1 else torch.arange(2000.0, 2020).double()
    design, y = t[:, None] ** torch.arange(degree + 1), leaf(20, dtype=dtype)
    a, q = design.to(dtype), torch.linalg.qr(design).Q.to(dtype)
    result = mc.least_squares(lambda b, y: a @ b - y, a.new_zeros(degree + 1), args=(y,))
    assert_same_gradient(a @ result.x, q @ (y @ q), y, digits)


def test_the_points_of_a_large_problem_may_differ_widely_in_scale():
    a = torch.logspace(-4, 4, 301, dtype=F64).requires_grad_()
    result = mc.minimize(lambda x, a: (x - a).square().sum(), a.detach(), mc.Positive(), args=(a,))
    assert_close(torch.autograd.grad(result.x.sum(), a)[0], torch.ones_like(a))


@pytest.mark.parametrize("place", ["cost", "cost with jac", "constraint"])
def test_a_missing_second_derivative_is_an_error(place):
    class Cube(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x**3

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, gradient):
            return 3 * ctx.saved_tensors[0] ** 2 * gradient

    def cost(x, a):
        return (x - a).square().sum() + Cube.apply(x).sum() * (place != "constraint")

    settings = {
        "cost with jac": {"jac": lambda x, a: 2 * (x - a) + 3 * x * x},
        "constraint": {"constraints": {"type": "eq", "fun": lambda x: Cube.apply(x).sum() - 1}},
    }.get(place, {})
    result = mc.minimize(cost, tensor(1, 1), args=(tensor(1, 2).requires_grad_(),), **settings)
    with pytest.raises(RuntimeError, match="second derivatives"):
        result.x[0].backward()
