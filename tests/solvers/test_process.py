"""A solve suits whatever its cost is made of, and leaves the process as it was."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

import manifold_caution as mc
from manifold_caution.solvers.squares.factors import SparseSolver
from tests.zoo import F64


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x * x

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx, grad):
        return 2 * grad * ctx.saved_tensors[0]


class SquareInNumPy(Square):
    @staticmethod
    def backward(ctx, grad):
        return grad * torch.from_numpy(2 * ctx.saved_tensors[0].numpy(force=True))


SQUARES = {
    "once differentiable": lambda: Square.apply,
    "a backward pass in NumPy": lambda: SquareInNumPy.apply,
    "compiled": lambda: torch.compile(lambda x: x * x, backend="aot_eager"),
}


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # torch.compile's, as it traces
@pytest.mark.parametrize("name", SQUARES)
def test_a_cost_without_a_second_derivative_is_solved_as_with_one(name):
    square, weights = SQUARES[name](), torch.logspace(0, 4, 20, dtype=F64)

    def cost(x):
        return weights @ square(x - 1) + x @ x

    r = mc.minimize(cost, torch.zeros(20, dtype=F64), mc.Euclidean(), method="trust-regions")
    assert (r.success, r.nit < 30) == (True, True)
    assert_close(r.x, weights / (weights + 1))
    dense = mc.hessian(cost, r.x, mc.Euclidean()) @ np.eye(20)
    np.testing.assert_allclose(dense.diagonal(), 2 * weights + 2, rtol=1e-5)


@pytest.mark.filterwarnings("ignore:The .grad attribute")
@pytest.mark.parametrize("name", SQUARES)
def test_least_squares_leaves_a_maximum_that_such_a_function_hides(name):
    square = SQUARES[name]()
    r = mc.least_squares(lambda x: square(x) - 1, torch.zeros(1, dtype=F64))
    assert (r.success, r.x.abs().item()) == (True, pytest.approx(1))


def test_a_cost_has_no_tf32_in_its_convolutions():
    def cost(x):
        seen.add((torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.allow_tf32))
        return x @ x

    seen = set()
    mc.minimize(cost, torch.ones(2), mc.Euclidean())
    assert seen == {("ieee", False)}
    assert (torch.backends.cudnn.conv.fp32_precision, torch.backends.cudnn.allow_tf32) == (
        "tf32",
        True,
    )


def test_numpy_solves_that_overlap_leave_new_threads_their_count(request):
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    inside, first_is_done = [threading.Event(), threading.Event()], threading.Event()

    def solve(began, awaited):
        def cost(x):
            began.set()
            assert awaited.wait(60)
            return x @ x

        return mc.minimize(cost, np.ones(2), mc.Euclidean(), options={"fused": False})

    with ThreadPoolExecutor(2) as pool:
        first = pool.submit(solve, inside[0], inside[1])
        assert inside[0].wait(60)
        second = pool.submit(solve, inside[1], first_is_done)
        assert first.result().success
        first_is_done.set()
        assert second.result().success
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(torch.get_num_threads).result() == 2


def test_a_zero_pivot_in_a_pattern_that_was_factored_before():
    solver, b = SparseSolver(), np.array([1.0, 1, 3])
    for corner in (2.0, 1.0):  # the second matrix is singular
        matrix = np.array([[1, 1, 0], [1, corner, 0], [0, 0, corner]])
        y = solver.solve(scipy.sparse.csc_array(np.triu(matrix)), 1e-20, b)
        np.testing.assert_allclose(matrix @ y, b)
