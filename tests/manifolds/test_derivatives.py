"""Maps that a cost may call have the right derivatives, at ties too."""

import math

import geoopt
import numpy as np
import pytest
import scipy.linalg
import torch
from scipy.spatial.transform import Rotation
from torch.testing import assert_close

import manifold_caution as mc
from tests.zoo import F64, OURS, slope, tensor

EYE = torch.eye(4, dtype=F64)
TIED = tensor(2, 2, 2, 0.5).diag()


def differences(function, x, v, h=1e-4):
    values = [function(x + t * v) for t in (-h, 0, h)]
    return (values[2] - values[0]) / (2 * h), (values[0] - 2 * values[1] + values[2]) / h**2


def derivatives(function, x, v):
    t = torch.zeros((), dtype=F64, requires_grad=True)
    (first,) = torch.autograd.grad(function(x + t * v) + 0 * t**2, t, create_graph=True)
    return first.detach(), torch.autograd.grad(first, t)[0]


@pytest.mark.parametrize(
    ("manifold", "x"),
    [
        (mc.Stiefel(), EYE),
        (mc.Stiefel(2.0), TIED[:3]),
        (mc.Stiefel(None), EYE[:, :2] * (1 + 1j)),
        (mc.Grassmann(), EYE[:, :2]),
        (mc.Rotations(), EYE),
        (mc.Rotations(), tensor(2, 2, 2, -1).diag()),
        (mc.Rotations(), tensor(2, 2, 2, 0).diag()),
        (mc.PositiveDefinite(), EYE),
        (mc.PositiveDefinite(), tensor(2, 2, -1, -1).diag()),
        (OURS["generalized-sparse"].manifold, torch.eye(6, 2, dtype=F64)),
        (mc.SpectralSphere(), TIED),
        (mc.SpectralBall(), TIED),
        (mc.SpectralBall(), 0 * EYE),
        (mc.Ball(), 0 * EYE),
    ],
)
def test_the_nearest_point_is_twice_differentiable_at_ties(manifold, x):
    weights, v = torch.randn_like(x), torch.randn_like(x)

    def function(y):
        return slope(weights, manifold.projx(y)).sin()

    expected = differences(function, x, v)
    assert_close(derivatives(function, x, v), expected, rtol=1e-5, atol=1e-5)
    assert_close(torch.func.jvp(function, (x,), (v,))[1], expected[0], rtol=1e-5, atol=1e-5)


def turn(*angles):
    planes = [tensor([math.cos(a), -math.sin(a)], [math.sin(a), math.cos(a)]) for a in angles]
    return torch.block_diag(*planes)


@pytest.mark.parametrize(
    ("manifold", "x", "y"),
    [
        (mc.Sphere(), EYE[0], EYE[0]),
        (mc.Grassmann(), EYE[:, :2], EYE[:, :2]),
        (mc.Grassmann(), EYE[:2], 0.6 * EYE[:2] + 0.8 * EYE[2:]),
        (mc.Grassmann(), EYE[:, :2] + 0j, 0.6 * EYE[:, :2] + 0.8j * EYE[:, 2:]),
        (mc.Rotations(), EYE, EYE),
        (mc.Rotations(), EYE, turn(1, 1)),
        (mc.Rotations(), EYE, turn(3.1, 0)),
        (mc.PositiveDefinite(), EYE, EYE),
        (mc.PositiveDefinite(), TIED + 0j, EYE + 0j),
        (mc.CautiousManifold(geoopt.SymmetricPositiveDefinite()), EYE, TIED),
        (mc.CautiousManifold(geoopt.Lorentz()), EYE[0], EYE[0]),
        (mc.CautiousManifold(geoopt.PoincareBall()), EYE[0] / 2, EYE[0] / 2),
        (mc.Simplex(), EYE[0] * 0 + 0.25, EYE[0] * 0 + 0.25),
    ],
)
@pytest.mark.parametrize("moved", [0, 1])
def test_logarithm_and_squared_distance_have_their_limits_at_ties(manifold, x, y, moved):
    start, weights = (x, y)[moved], torch.randn_like(x)
    v = manifold.proju(start, torch.randn_like(x)) / 4

    def pair(u):
        point = manifold.expmap(start, u)
        return (x, point) if moved else (point, y)

    for function in (
        lambda u: slope(weights, manifold.logmap(*pair(u))),
        lambda u: manifold.dist2(*pair(u)),
    ):
        assert_close(
            derivatives(function, 0 * v, v), differences(function, 0 * v, v), rtol=1e-4, atol=1e-5
        )
    squared = derivatives(lambda u: manifold.dist(*pair(u)) ** 2, 0 * v, v)[0]
    assert_close(squared, -2 * manifold.inner(start, manifold.logmap(start, (y, x)[moved]), v))


@pytest.mark.parametrize("angle", [0, 1e-9, 1, 3, math.pi - 1e-9, math.pi])
@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_rotations_have_an_accurate_logarithm_up_to_a_half_turn(angle, dtype):
    m, tolerance = mc.Rotations(), 500 * torch.finfo(dtype).eps
    axes = np.random.default_rng(0).standard_normal((20, 3))
    axes = np.concatenate([np.eye(3), axes / np.linalg.norm(axes, axis=1, keepdims=True)])
    x = m.random(23, 3, 3, dtype=F64).data
    y = x @ torch.tensor(Rotation.from_rotvec(angle * axes).as_matrix())
    x, y = x.to(dtype), y.to(dtype)
    assert_close(
        m.dist(x, y), torch.full((23,), 2**0.5 * angle, dtype=dtype), rtol=0, atol=tolerance
    )
    assert_close(m.expmap(x, m.logmap(x, y)), y, rtol=0, atol=tolerance)
    basis = m.random(6, 6, dtype=F64).data
    y = (basis @ turn(angle, angle, 2) @ basis.T).to(dtype)
    assert_close(m.expmap(y @ y.T, m.logmap(y @ y.T, y)), y, rtol=0, atol=tolerance)


@pytest.mark.parametrize("dtype", [F64, torch.complex128])
def test_positive_definite_distance_is_that_of_the_generalized_eigenvalues(dtype):
    m = mc.PositiveDefinite()
    x, y = m.random(2, 4, 4, dtype=dtype).data
    expected = np.linalg.norm(np.log(scipy.linalg.eigvalsh(x, y)))
    graded = torch.logspace(-8, 8, 4, dtype=F64).diag().to(dtype)
    assert m.dist(x, y).item() == pytest.approx(expected, rel=1e-12)
    assert m.dist(graded @ x @ graded, graded @ y @ graded).item() == pytest.approx(
        expected, rel=1e-12
    )


MODES = [torch.func.jacfwd, torch.func.jacrev]


@pytest.mark.parametrize("outer", MODES)
@pytest.mark.parametrize("inner", MODES)
@pytest.mark.parametrize("autograd", [True, False])
def test_every_way_to_a_second_derivative_agrees_with_plain_eigh(outer, inner, autograd):
    def expected(x):
        values, vectors = torch.linalg.eigh((x + x.T) / 2)
        return vectors * values.log() @ vectors.T

    def logarithm(x):
        return mc.PositiveDefinite().logmap(EYE[:2, :2], x)

    x = tensor([2, 0.3], [0.3, 1])
    with torch.set_grad_enabled(autograd):
        found = outer(inner(logarithm))(x)
    assert_close(found, torch.func.jacrev(torch.func.jacrev(expected))(x))


def test_a_mixed_derivative_sees_the_argument_of_the_outer_transform():
    def cost(x, y):
        return slope(mc.Stiefel().projx(x), y)

    x, y = torch.randn(2, 3, 2, dtype=F64)
    mixed = torch.func.jacrev(torch.func.grad(cost, 1))(x, y)
    assert_close(mixed, torch.func.jacrev(lambda x: x.svd().U @ x.svd().V.T)(x))


@pytest.mark.parametrize("m", [mc.Ball(), mc.Simplex(), mc.CautiousManifold(mc.Ball())])
def test_squared_distance_on_the_boundary_of_a_convex_set_is_euclidean(m):
    assert_close(torch.autograd.functional.hessian(lambda y: m.dist2(EYE[0], y), EYE[0]), 2 * EYE)


@pytest.mark.parametrize("manifold", [mc.SpectralBall(), mc.SpectralSphere()])
def test_a_large_singular_value_does_not_make_small_ones_look_tied(manifold):
    v = torch.zeros(3, 3)
    v[1, 2] = v[2, 1] = 1
    _, change = torch.func.jvp(manifold.projx, (torch.tensor([300, 2, 0.9]).diag(),), (v,))
    assert_close(change, v * (1 - 0.9) / (2 - 0.9))
