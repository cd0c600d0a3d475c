"""Known answers on the manifolds and sets that need more than a sphere's geometry."""

import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.optimize
import scipy.sparse
import torch
from torch.testing import assert_close

import manifold_caution as mc
from tests.manifolds.test_geometry import LargestTensor
from tests.zoo import F64, METHODS, tensor

every_method = pytest.mark.parametrize("method", [None, *METHODS])


def nearest(manifold, target, x0, **settings):
    return mc.minimize(lambda x: ((x - target) ** 2).sum(), x0, manifold, **settings)


@every_method
def test_the_nearest_rotation_to_a_reflection(method):
    target = tensor(3, 2, -1).diag()
    r = nearest(mc.Rotations(), target, target, method=method)
    assert r.success
    assert r.fun == pytest.approx(9)
    assert_close(r.x, torch.eye(3, dtype=F64))


@every_method
@pytest.mark.parametrize("numpy", [False, True])
@pytest.mark.parametrize(
    ("manifold", "target", "answer"),
    [
        (mc.Simplex(), (0.9, 0.5, -0.2, 0.1), (0.7, 0.3, 0, 0)),
        (mc.Ball(), (3, 4, 0), (0.6, 0.8, 0)),
        (mc.Ball(), (0.3, 0.4, 0), (0.3, 0.4, 0)),
        (mc.Box([0, None, -1], 1), (-2, -5, 3), (0, -5, 1)),
        (mc.SpectralBall(), ((3, 0), (0, 0.5), (0, 0)), ((1, 0), (0, 0.5), (0, 0))),
    ],
)
def test_nearest_points_of_sets_from_zero_and_without_leaving_them(
    method, numpy, manifold, target, answer
):
    target, answer = tensor(*target), tensor(*answer)
    given = target.numpy() if numpy else target

    def cost(x):
        assert manifold.check_point_on_manifold(tensor(*x.tolist()), atol=1e-14, rtol=0)
        return ((x - given) ** 2).sum()

    r = mc.minimize(cost, 0 * given, manifold, method=method)
    assert r.success
    assert_close(torch.as_tensor(r.x), answer, rtol=0, atol=1e-7)
    if isinstance(manifold, mc.Simplex | mc.Box):
        at_bound = (answer == 0) | (answer == 1)
        assert torch.equal(torch.as_tensor(r.x)[at_bound], answer[at_bound])


@every_method
def test_non_negative_least_squares(method):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((40, 20)), rng.standard_normal(40)
    expected = scipy.optimize.nnls(a, b)[0]
    r = mc.minimize(
        lambda x: (((a @ x - b) ** 2).sum(), 2 * a.T @ (a @ x - b)),
        np.ones(20),
        mc.Box(0, None),
        jac=True,
        method=method,
    )
    assert r.success
    np.testing.assert_allclose(r.x, expected, atol=1e-6)
    assert ((r.x == 0) == (expected == 0)).all()


@pytest.mark.parametrize("manifold", [mc.Box(0, 1), mc.Box(-1, 0), mc.Ball()])
def test_a_maximum_on_a_bound_or_inside_is_left(manifold):
    r = mc.minimize(lambda x: -x @ x, torch.zeros(3, dtype=F64), manifold)
    assert r.success
    assert r.fun == pytest.approx(-1 if isinstance(manifold, mc.Ball) else -3)


@pytest.mark.parametrize(
    "form",
    [
        scipy.sparse.csr_matrix,
        scipy.sparse.dia_array,
        lambda b: b.toarray().tolist(),
        lambda b: torch.tensor(b.toarray()).to_sparse(),
    ],
)
def test_a_generalized_eigenproblem(form):
    n, rng = 60, np.random.default_rng(0)
    order = rng.permutation(n)
    b = scipy.sparse.diags_array([-1.0, 2.05, -1], offsets=[-1, 0, 1], shape=(n, n)).tocsr()
    b, a = b[order][:, order], rng.standard_normal((n, n))
    a = a + a.T
    manifold = pickle.loads(pickle.dumps(mc.GeneralizedStiefel(form(b))))
    r = mc.minimize(
        lambda x: np.vdot(x, a @ x), rng.standard_normal((n, 3)), manifold, jac=lambda x: 2 * a @ x
    )
    assert r.success
    assert r.fun == pytest.approx(scipy.linalg.eigvalsh(a, b.toarray())[:3].sum(), rel=1e-12)
    np.testing.assert_allclose(r.x.T @ (b @ r.x), np.eye(3), atol=1e-12)


def test_a_large_sparse_b_is_never_made_dense():
    b = scipy.sparse.diags_array([-1.0, 3, -1], offsets=[-1, 0, 1], shape=(200_000, 200_000))
    x = mc.GeneralizedStiefel(b).random(200_000, 2, dtype=F64).numpy()
    np.testing.assert_allclose(x.T @ (b @ x), np.eye(2), atol=1e-12)


@pytest.mark.parametrize("method", [None, "cg", "trust-regions"])
@pytest.mark.parametrize("dtype", [F64, torch.complex128])
def test_a_karcher_mean_from_a_data_point(method, dtype):
    m = mc.PositiveDefinite()
    data = m.random(6, 4, 4, dtype=dtype).data
    r = mc.minimize(lambda x: m.dist(x, data).square().sum(), data[0], m, method=method)
    assert r.success
    inverse_root = np.linalg.inv(scipy.linalg.sqrtm(r.x.numpy()))
    logarithms = [scipy.linalg.logm(inverse_root @ y @ inverse_root) for y in data.numpy()]
    assert abs(sum(logarithms)).max() < 1e-6


@pytest.mark.parametrize(("condition", "method"), [(1, None), (10, None), (1, "trust-regions")])
def test_matrix_completion_never_forms_the_matrix(condition, method):
    m, (rows, columns) = mc.FixedRank(), (torch.rand(200, 200) < 1 / 4).nonzero().T
    left, right = m.random(200, 200, 2, dtype=F64)
    left = left * tensor(1, 1 / condition)
    seen = (left[rows] * right[columns]).sum(-1)

    def cost(pair):
        return ((pair[0][rows] * pair[1][columns]).sum(-1) - seen).square().sum()

    u, s, vh = torch.linalg.svd(torch.zeros(200, 200).double().index_put((rows, columns), 4 * seen))
    x0 = (u[:, :2] * s[:2], vh[:2].T)
    with LargestTensor() as largest:
        mc.minimize(cost, x0, m, method=method, maxiter=2)
    r = mc.minimize(cost, x0, m, method=method, maxiter=300)
    assert r.success
    assert (r.x[0] @ r.x[1].T - left @ right.T).norm() < 1e-7
    assert largest.size < 200 * 200


def test_a_batch_of_complex_low_rank_approximations_beside_another_variable():
    rng = np.random.default_rng(0)
    target = rng.standard_normal((3, 6, 5, 2)) @ [1, 1j]

    def fun(z):
        (left, right), shift = z["factors"], z["shift"]
        gap = left @ right.mT.conj() - target
        gradient = {"factors": (2 * gap @ right, 2 * gap.mT.conj() @ left), "shift": 2 * shift}
        return (abs(gap) ** 2).sum((1, 2)) + shift**2, gradient

    factors = [f.numpy() for f in mc.FixedRank().random(3, 6, 5, 2, dtype=torch.complex128)]
    manifolds = {"factors": mc.FixedRank(), "shift": mc.Euclidean()}
    r = mc.minimize(fun, {"factors": factors, "shift": np.ones(3)}, manifolds, jac=True, batch=True)
    assert r.success.all()
    np.testing.assert_allclose(r.fun, (np.linalg.svdvals(target)[:, 2:] ** 2).sum(1))
