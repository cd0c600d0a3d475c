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
