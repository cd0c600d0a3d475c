import math

import geoopt
import pytest
import scipy.linalg
import scipy.stats
import torch
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import manifold_caution as mc
from tests.zoo import ALL, F64, OURS, tensor


class LargestTensor(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        for value in result if isinstance(result, tuple) else (result,):
            self.size = max(self.size, value.numel() if isinstance(value, torch.Tensor) else 0)
        return result


def test_sphere_distance_is_exact_at_small_angles_in_float32():
    x, y = torch.tensor([1.0, 0, 0]), torch.tensor([math.cos(1e-3), math.sin(1e-3), 0])
    assert mc.Sphere().dist(x, x) == 0
    assert mc.Sphere().dist(x, y).item() == pytest.approx(1e-3, rel=1e-5)
    assert mc.Sphere(2.0).dist(2 * x, -2 * x).item() == pytest.approx(2 * math.pi)


def test_grassmann_distance_is_the_norm_of_the_principal_angles():
    x, y = mc.Grassmann().random(2, 7, 3, dtype=F64)
    expected = torch.tensor(scipy.linalg.subspace_angles(x, y).copy()).norm()
    assert_close(mc.Grassmann().dist(x, y), expected)
    assert_close(mc.Grassmann().dist(x.T, y.T), expected)


def test_stiefel_retractions_match_their_dense_definitions():
    m, x = mc.Stiefel(), mc.Stiefel().random(6, 3, dtype=F64)
    eye = torch.eye(6, dtype=F64)
    for length in (0.1, 3.0):  # within Cholesky QR's reach, and beyond it
        v, by_name = length * m.proju(x, torch.randn_like(x)), m.retractions()
        half = (eye - x @ x.T / 2) @ v
        skew = half @ x.T - x @ half.T
        assert_close(by_name["qr"](x, v), geoopt.EuclideanStiefel().retr(x, v))
        assert_close(by_name["exp"](x, v), geoopt.EuclideanStiefel().expmap(x, v))
        assert_close(by_name["polar"](x, v), torch.tensor(scipy.linalg.polar(x + v)[0]))
        assert_close(by_name["cayley"](x, v), torch.linalg.solve(eye - skew / 2, x + skew @ x / 2))


@pytest.mark.parametrize("retraction", ["qr", "polar", "cayley", "exp"])
def test_stiefel_does_not_drift_in_5000_float32_steps(retraction):
    m = mc.CautiousManifold(mc.Stiefel(), retraction=retraction)
    x = m.random(20, 5)
    for u in 0.02 * torch.randn(5000, 20, 5):
        x = m.retr(x, m.proju(x, u))
    assert_close(x.T @ x, torch.eye(5), rtol=0, atol=1e-5)


@pytest.mark.parametrize("shape", [(3000, 10), (4, 4)])
@pytest.mark.parametrize("mask", ["tangent", "householder"])
@pytest.mark.parametrize("retraction", ["qr", "polar", "cayley", "exp"])
def test_geoopts_stiefel_steps_by_lr_and_forms_no_large_matrix(shape, mask, retraction):
    m = mc.CautiousManifold(geoopt.Stiefel(), mask, retraction=retraction)
    x, (u, g) = mc.Stiefel().random(*shape, dtype=F64), torch.randn(2, *shape, dtype=F64)
    with LargestTensor() as largest:
        moved = (m.step(x, u, g, 1e-6) - x).norm()
    assert moved.item() == pytest.approx(1e-6 * m.direction(x, u, g).norm().item(), rel=1e-4)
    assert largest.size <= 4 * x.numel()


def test_random_points_are_uniform():
    def is_uniform(values, low, high):
        return scipy.stats.kstest(values, "uniform", (low, high - low)).pvalue > 1e-3

    # Archimedes: a coordinate of a uniform point on S² is uniform.
    assert is_uniform(mc.Sphere(2.0).random(4000, 3)[:, 0], -2, 2)
    assert is_uniform(mc.Stiefel().random(4000, 3, 2)[:, 0, 0], -1, 1)
    assert is_uniform(mc.Grassmann().random(4000, 1, 3)[:, 0, 0].abs(), 0, 1)
    assert is_uniform(mc.Sphere().random(4000, 2, dtype=torch.complex64)[:, 0].abs() ** 2, 0, 1)
    assert 0.45 < (torch.linalg.det(mc.Stiefel().random(4000, 4, 4)) > 0).float().mean() < 0.55
    # On the 2 × 2 spectral sphere, area gives σ₂ the density 1.5·(1 − σ₂²).
    second = torch.linalg.svdvals(mc.SpectralSphere().random(4000, 2, 2))[:, 1]
    assert is_uniform(1.5 * second - 0.5 * second**3, 0, 1)


def test_nearest_point_of_the_spectral_sphere():
    m = mc.SpectralSphere()
    assert_close(m.projx(tensor(3, 2, 0.5).diag()), tensor(1, 1, 0.5).diag())
    assert_close(m.projx(tensor(0.2, 0.6, 0.5).diag()), tensor(0.2, 1, 0.5).diag())


def test_tangent_cone_in_a_batch_of_unequal_clusters():
    x = torch.stack([tensor(1, 1, 0.5).diag(), tensor(1, 0.7, 0.5).diag(), torch.eye(3, dtype=F64)])
    v = torch.stack([tensor(2, -3, 4).diag(), tensor(2, 3, 4).diag(), tensor(-1, -2, -3).diag()])
    expected = [tensor(0, -3, 4).diag(), tensor(0, 3, 4).diag(), tensor(0, -2, -3).diag()]
    assert_close(mc.SpectralSphere().proju(x, v), torch.stack(expected))


@pytest.mark.parametrize("shape", [(200, 150), (2, 140, 160)])
def test_rescale_finds_the_largest_singular_value_of_a_large_matrix(shape):
    m, x = mc.CautiousManifold(mc.SpectralSphere(), retraction="rescale"), torch.randn(shape)
    assert_close(
        m.retr(x, 0 * x), x / torch.linalg.matrix_norm(x, 2, keepdim=True), rtol=1e-4, atol=0
    )


@pytest.mark.parametrize("real", [torch.float32, F64])
def test_rescale_takes_large_matrices_with_few_distinct_singular_values(real):
    m, spike = mc.CautiousManifold(mc.SpectralSphere(), retraction="rescale"), torch.zeros(200, 150)
    spike[2, 3] = 1
    low = [torch.randn(200, rank) @ torch.randn(rank, 150) for rank in (1, 2, 20)]
    x = torch.stack([spike, torch.eye(200, 150), torch.ones(200, 150), *low]).to(real)
    for given in (x, *x):
        assert (torch.linalg.matrix_norm(m.retr(given, 0 * given), 2) - 1).abs().max() < 1e-5


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_nearest_point_of_the_sphere_at_extreme_scales(scale):
    assert_close(mc.Sphere().projx(torch.tensor([3.0, 4.0]) * scale), torch.tensor([0.6, 0.8]))


@pytest.mark.parametrize("optimizer", [geoopt.optim.RiemannianSGD, geoopt.optim.RiemannianAdam])
@pytest.mark.parametrize(
    "name", ["sphere-radius", "sphere-frobenius", "spectral", "stiefel-wide", "grassmann"]
)
@pytest.mark.parametrize("wrapped", [False, True])
def test_manifolds_work_in_geoopts_optimizers(optimizer, name, wrapped):
    case = OURS[name]
    m, target = mc.CautiousManifold(case.manifold) if wrapped else case.manifold, case.point()
    x = geoopt.ManifoldParameter(m.projx(target + 0.2 * torch.randn_like(target)), manifold=m)
    view = (lambda a: a @ a.T) if name == "grassmann" else (lambda a: a)
    opt = optimizer([x], lr=0.05, stabilize=10)
    for _ in range(200):
        opt.zero_grad()
        (view(x) - view(target)).square().sum().backward()
        opt.step()
    assert_close(view(x).detach(), view(target), rtol=0, atol=1e-3)
    m.assert_check_point_on_manifold(x)


@pytest.mark.parametrize("manifold", [geoopt.UpperHalf(), geoopt.BoundedDomain()])
def test_manifolds_without_a_projection_are_refused_by_name(manifold):
    with pytest.raises(TypeError, match=f"{type(manifold).__name__}.*not a projection"):
        mc.CautiousManifold(manifold)


def test_a_subclass_whose_projection_is_not_one_is_refused():
    class Mine(geoopt.CanonicalStiefel):
        def __new__(cls):
            return object.__new__(cls)

        def proju(self, x, u):
            return u - x @ u.mT @ x

    x = mc.Stiefel().random(5, 3)
    with pytest.raises(TypeError, match="not a projection"):
        mc.CautiousManifold(Mine()).step(x, x, x, 0.1)


def test_to_frame_whitens_a_positive_definite_matrix():
    x, eye = torch.diag(torch.tensor([4.0, 9])), torch.eye(2)
    assert_close(mc.PositiveDefinite().to_frame(x, eye), torch.diag(torch.tensor([1 / 4, 1 / 9])))


@pytest.mark.parametrize("name", ALL)
def test_a_frame_makes_the_metric_the_dot_product(name):
    m, x = mc.CautiousManifold(ALL[name].manifold), ALL[name].point()
    for manifold in (m, m.geometry) if m.has_frame else ():
        u = m.proju(x, torch.randn_like(x))
        coordinates = manifold.to_frame(x, u)
        assert_close(coordinates.abs().square().sum(), m.inner(x, u).sum())
        assert_close(manifold.from_frame(x, coordinates), u)


@pytest.mark.parametrize("name", [name for name in OURS if name.startswith("sphere")])
@pytest.mark.parametrize("real", [torch.float32, F64])
@pytest.mark.parametrize("gap", [0, 1e-12, 1e-6, 1e-3])
def test_the_logarithm_at_and_near_the_antipode(name, real, gap):
    m, x = OURS[name].manifold, OURS[name].point((5,), real)
    y = OURS[name].near(-x, gap) if gap else -x
    v = m.logmap(x, y)
    assert_close(m.norm(x, v), m.dist(x, y))
    assert_close(m.proju(x, v), v)
    assert_close(m.expmap(x, v), y)


WITH_A_DISTANCE = ["euclidean", "sphere", "sphere-complex", "grassmann", "rotations", "ball"]
WITH_A_DISTANCE += ["positive-definite", "geoopt-poincare", "geoopt-lorentz", "geoopt-scaled"]


@pytest.mark.parametrize("name", WITH_A_DISTANCE)
def test_the_squared_distance_under_vmap(name):
    m, x, y = mc.CautiousManifold(ALL[name].manifold), ALL[name].point((3,)), ALL[name].point((3,))
    y[0] = x[0]
    assert_close(torch.vmap(m.dist2)(x, y), m.dist2(x, y))
