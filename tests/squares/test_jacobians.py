"""The Jacobian's sparsity is found, any function is served, and each linear solver is right."""

import numpy as np
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import manifold_caution as mc
from manifold_caution.problems.squares.sparsity import WIDEST_ROW, Compression, find_pattern
from manifold_caution.solvers.squares import factors
from tests.zoo import F64

N = 400


def broyden(x):
    """Broyden's tridiagonal system, for tensors and arrays."""
    r = (3 - 2 * x) * x + 1
    r[1:] -= x[:-1]
    r[:-1] -= 2 * x[1:]
    return r


def broyden_jac(x):
    return scipy.sparse.diags_array(
        [-1, 3 - 4 * np.asarray(x), -2], offsets=[-1, 0, 1], shape=(N, N)
    )


BAND = broyden_jac(np.ones(N))


@given(st.integers(1, 40), st.integers(1, 300), st.integers(0, 100))
def test_probes_find_any_pattern_and_colours_recover_the_matrix(rows, columns, seed):
    a = scipy.sparse.random_array((rows, columns), density=0.03, rng=seed).toarray()
    a[0] = 1
    pattern, wide = find_pattern(lambda chosen: a @ chosen != 0, rows, columns)
    assert np.array_equal(wide, (a != 0).sum(1) > WIDEST_ROW)
    a[wide] = 0
    compression = Compression(columns, pattern)
    products = (a @ chosen for chosen in compression.selections())
    assert (pattern.toarray() >= (a != 0)).all()
    assert columns == 1 or pattern.nnz == (a != 0).sum()
    assert np.array_equal(compression.recover(products).toarray(), a)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"jac": "2-point"},
        {"jac": broyden_jac},
        {"jac_sparsity": BAND},
        {"jac_sparsity": BAND.toarray() != 0},
    ],
    ids=["found", "differenced", "jac", "sparse pattern", "dense pattern"],
)
@pytest.mark.parametrize("start", [-np.ones(N), -torch.ones(N, dtype=F64)], ids=["numpy", "torch"])
def test_a_sparse_jacobian_takes_few_evaluations(start, settings):
    r = mc.least_squares(broyden, start, **settings)
    assert r.success
    assert abs(broyden(r.x)).max() < 1e-10
    assert r.nfev < 2 * N  # which one dense Jacobian would take
    assert r.jac.nnz <= 3 * N
    assert abs(r.jac - broyden_jac(r.x)).max() < 1e-7


class Cube(torch.autograd.Function):
    """Its backward pass has no derivative, and nothing says so."""

    @staticmethod
    def forward(ctx, x):
        ctx.slope = 3 * x.detach().numpy() ** 2
        return x**3

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(ctx.slope * grad.detach().numpy())


class OnceCube(Cube):
    backward = staticmethod(torch.autograd.function.once_differentiable(Cube.backward))


class GuardedCube(Cube):
    @staticmethod
    def backward(ctx, grad):
        return Guard.apply(torch.from_numpy(ctx.slope) * grad)


class Guard(torch.autograd.Function):
    """The identity, whose backward pass removes the NaN of a probe."""

    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, grad: grad.nan_to_num())


def branching(x):
    return torch.stack([entry**3 if entry.item() > 0 else -(entry.abs() ** 3) for entry in x])


@pytest.mark.parametrize("size", [5, 120])
@pytest.mark.parametrize("cube", [Cube.apply, OnceCube.apply, GuardedCube.apply, branching])
def test_functions_that_forward_mode_or_vmap_cannot_run(cube, size):
    answer = 1 + torch.rand(size, dtype=F64)
    target = answer**3 + answer.roll(1)
    r = mc.least_squares(lambda x: cube(x) + x.roll(1) - target, torch.ones_like(answer))
    assert r.success
    assert r.nit < 15
    assert_close(r.x, answer, rtol=0, atol=1e-8)


def test_distances_by_cdist_which_has_no_second_derivative():
    points, anchors = torch.randn(60, 2, dtype=F64), 5 * torch.randn(4, 2, dtype=F64)

    def ranges(x):
        return torch.cdist(x, anchors, compute_mode="donot_use_mm_for_euclid_dist")

    r = mc.least_squares(lambda x: ranges(x) - ranges(points), points + 0.1)
    assert r.success
    assert_close(r.x, points)


@pytest.mark.parametrize("jac", [None, "3-point"])
def test_a_pattern_that_a_branch_changes(jac):
    answer = 1 + torch.rand(N, dtype=F64)

    def coupled(x):
        return x + 0.9 * x.roll(7).relu()

    r = mc.least_squares(lambda x: coupled(x) - coupled(answer), -answer, jac=jac)
    assert r.success
    assert r.nit < 13
    assert_close(r.x, answer)
    assert r.jac.nnz == 2 * N


@pytest.mark.parametrize("front", ["torch", "jac", "differences"])
def test_one_residual_that_depends_on_everything(front):
    n = 3000 if front != "differences" else 150
    answer = torch.randn(n, dtype=F64)
    a = scipy.sparse.vstack(
        [scipy.sparse.eye_array(n - 1, n, k=1) - scipy.sparse.eye_array(n - 1, n), np.ones((1, n))]
    )

    def fun(x):
        return torch.cat([(x - answer).diff(), (x - answer).sum()[None]])

    jac = {"torch": None, "jac": lambda x: a, "differences": "3-point"}[front]
    r = mc.least_squares(fun, 0 * answer, jac=jac)
    assert r.success
    assert_close(r.x, answer)
    assert np.allclose(r.jac @ answer.numpy(), a @ answer.numpy())


def test_a_dense_jacobian_that_is_too_large_to_store():
    answer, gains = torch.randn(8192, dtype=F64), 1 + torch.rand(4097, dtype=F64)
    r = mc.least_squares(lambda x: gains * torch.fft.rfft(x.sinh() - answer.sinh()), 0 * answer)
    assert r.success
    assert isinstance(r.jac, scipy.sparse.linalg.LinearOperator)
    assert_close(r.x, answer)


def test_conjugate_gradients_serve_where_the_factor_would_not_fit(monkeypatch):
    monkeypatch.setattr(factors, "MOST_ENTRIES", 100)
    monkeypatch.setattr(factors, "qdldl", None)
    r = mc.least_squares(broyden, -torch.ones(N, dtype=F64))
    assert r.success
    assert broyden(r.x).abs().max() < 1e-10


def test_a_chains_factor_fits_and_a_random_graphs_does_not():
    n, rng = 8000, np.random.default_rng(0)

    def fits(ends):
        rows = np.arange(len(ends)).repeat(2)
        a = scipy.sparse.csr_array((np.ones(ends.size), (rows, ends.ravel())), (len(ends), n))
        return factors.factor_fits(a, np.arange(n))

    shuffled = rng.permutation(n)
    assert fits(np.stack([shuffled[1:], shuffled[:-1]], 1))
    assert fits(np.stack([0 * shuffled, shuffled], 1))
    assert not fits(rng.integers(n, size=(3 * n, 2)))


@given(st.integers(1, 30), st.integers(1, 30), st.integers(0, 100))
def test_the_sparse_factor_solves_the_damped_normal_equations(rows, columns, seed):
    a, factor = (
        scipy.sparse.random_array((rows, columns), density=0.3, rng=seed),
        factors.SparseSolver(),
    )
    b = np.arange(1.0, columns + 1)
    for matrix, damping in (
        (a, 0.5),
        (2 * a, 0.01),
        (a + scipy.sparse.eye_array(rows, columns), 1),
    ):
        upper = factors.upper_normal_matrix(matrix.tocsr().sorted_indices())
        normal = (matrix.T @ matrix).toarray() + damping * np.eye(columns)
        assert np.allclose(factor.solve(upper, damping, b), np.linalg.solve(normal, b))


@pytest.mark.parametrize("copies", [2, 50, 3000])
def test_twin_columns_in_a_sparse_problem(copies):
    weights, y = torch.rand(2, copies, 60, dtype=F64)
    r = mc.least_squares(lambda x: weights * x.sin().sum(0) - y, torch.zeros(2, 60, dtype=F64))
    assert r.success
    best = (weights * y).sum(0) / weights.square().sum(0)
    assert_close(r.x.sin().sum(0), best.clamp_max(2), rtol=0, atol=1e-7)
