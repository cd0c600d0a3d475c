"""Every kind of manifold, with a point shape, for the tests that run over all of them."""

from collections.abc import Callable
from typing import NamedTuple

import geoopt
import scipy.sparse
import torch

import manifold_caution as mc
from manifold_caution.manifolds.fixed_rank import StackedFactors

F64 = torch.float64
METHODS = ["gradient-descent", "momentum", "cg", "bb", "lbfgs", "trust-regions", "atlas"]


class Plane(mc.Manifold):
    """A user's manifold: the plane of vectors that sum to one."""

    def projx(self, x):
        return x + (1 - x.sum(-1, keepdim=True)) / x.shape[-1]

    def proju(self, x, u):
        return u - u.mean(-1, keepdim=True)


class Orthant(geoopt.Manifold):
    """A user's geoopt manifold: positive vectors, with the metric Σ uv / x²."""

    name, ndim = "Orthant", 1

    def projx(self, x):
        return x.abs()

    def proju(self, x, u):
        return u

    def inner(self, x, u, v=None, *, keepdim=False):
        return (u * (u if v is None else v) / x**2).sum(-1, keepdim=keepdim)

    def egrad2rgrad(self, x, u):
        return u * x**2

    def expmap(self, x, u):
        return x * (u / x).exp()

    retr = expmap

    def transp(self, x, y, v):
        return v * y / x

    def _check_point_on_manifold(self, x, **_):
        return bool((x > 0).all()), None

    def _check_vector_on_tangent(self, x, u, **_):
        return True, None


class FramedOrthant(mc.Manifold):
    """The same set and metric as a manifold of ours, with a frame."""

    def projx(self, x):
        return x.abs()

    def proju(self, x, u):
        return u

    def to_frame(self, x, u):
        return u / x

    def from_frame(self, x, c):
        return c * x

    def retr(self, x, u):
        return x * (u / x).exp()


class Sheared(Orthant):
    """Flat space under a metric that is far from diagonal, with no frame."""

    name = "Sheared"
    root = torch.tensor([[1.0, 0, 0], [-1.2, 1, 0], [0.3, 0.4, 1]], dtype=F64)

    def projx(self, x):
        return x

    def inner(self, x, u, v=None, *, keepdim=False):
        root = self.root.to(x)
        return ((u @ root) * ((u if v is None else v) @ root)).sum(-1, keepdim=keepdim)

    def egrad2rgrad(self, x, u):
        return u @ (self.root @ self.root.T).inverse().to(x)

    def expmap(self, x, u):
        return x + u

    retr = expmap

    def transp(self, x, y, v):
        return v


class Ellipsoid(mc.Manifold):
    """A user's manifold xᵀBx = 1, whose projection is oblique."""

    def __init__(self, *diagonal):
        super().__init__()
        self.b = torch.tensor(diagonal, dtype=F64)

    def projx(self, x):
        return x / (x * x * self.b.to(x)).sum(-1, keepdim=True).sqrt()

    def proju(self, x, u):
        return u - x * (x * self.b.to(x) * u).sum(-1, keepdim=True)


# How far points are from a set, by its defining equation and apart from the package's own measure.
# Each is also given the points from which they came.


def norm_is(radius, ndim=1):
    def norm(x):
        return x.norm(dim=tuple(range(-ndim, 0)))

    return lambda x, start: (norm(x) / (radius or norm(start)) - 1).abs()


def singular_values_are(radius, count=None, factor=None):
    def values(x):
        x = x if x.shape[-2] >= x.shape[-1] else x.mH
        return torch.linalg.svdvals(x if factor is None else factor.to(x) @ x)[..., :count]

    return lambda x, start: (values(x) / (radius or values(start)) - 1).abs()


def at_most(measure, bound):
    return lambda x, _: (measure(x) / bound - 1).clamp_min(0)


def is_rotation(x, start):
    return singular_values_are(1)(x, start) + (torch.linalg.det(x) < 0)[..., None]


def is_positive_definite(x, _):
    return (x - x.mH).abs().max() / x.abs().max() + (torch.linalg.eigvalsh(x) <= 0).any()


def on_hyperboloid(k):
    return lambda x, _: (k + x[..., 1:].square().sum(-1)).sqrt() / x[..., 0] - 1


def sums_to_one(x, _):
    return (x.sum(-1) - 1).abs()


def is_finite(x, _):
    return 0 * x.abs()


def is_positive(x, _):
    return (x <= 0) + 0 * x


def is_rigid_motion(x, start):
    last_row = (x[..., -1, :] - torch.eye(x.shape[-1])[-1]).abs().amax(-1, keepdim=True)
    return is_rotation(x[..., :-1, :-1], start) + last_row


def is_stochastic(*axes):
    return lambda x, _: sum((x.sum(axis) - 1).abs() for axis in axes) + (x <= 0).any()


def in_product(x, start):
    stiefel = singular_values_are(1)(x[..., :6].unflatten(-1, (3, 2)), start).amax(-1)
    return stiefel + on_hyperboloid(1)(x[..., 6:9], start).abs()


class Case(NamedTuple):
    manifold: geoopt.Manifold
    shape: tuple
    off: Callable
    is_complex: bool = False
    draw: Callable | None = None
    """Maps Gaussian noise to a tensor near the manifold, if the noise itself will not do."""

    def dtype(self, real):
        return real.to_complex() if self.is_complex else real

    def point(self, batch=(), real=F64):
        x = torch.randn(*batch, *self.shape, dtype=self.dtype(F64))
        x = mc.CautiousManifold(self.manifold).projx(self.draw(x) if self.draw else x)
        return x.to(self.dtype(real)).contiguous()

    def near(self, point, distance):
        m = mc.CautiousManifold(self.manifold)
        return m.retr(point, distance * m.proju(point, torch.randn_like(point)))

    def gap(self, x, target):
        """Return x − target, or on a quotient the same for what the two stand for."""
        if isinstance(self.manifold, StackedFactors):
            (a, b), (c, d) = map(self.manifold.unpack, (x, target))
            return a @ b.mH - c @ d.mH
        if not isinstance(self.manifold, mc.Grassmann):
            return x - target
        x, target = (a if a.shape[-2] > a.shape[-1] else a.mT for a in (x, target))
        return x @ x.mH - target @ target.mH

    def violation(self, x, start):
        wide = torch.promote_types(x.dtype, F64)
        return self.off(x.detach().to(wide), start.detach().to(wide)).abs().max()


def small(x):
    return x / 8


def exponential(x):
    return (x / 4).exp()


def matrix_exponential(x):
    return torch.linalg.matrix_exp((x + x.mH) / 4)


_PLANE = torch.tensor([[1.0, 1, 1, 1, 0, 0]], dtype=F64).T
_B = scipy.sparse.diags_array([-1.0, 3, -1], offsets=[-1, 0, 1], shape=(6, 6)).tocsr()
_DENSE = torch.tensor(_B.toarray())
_HERMITIAN = _DENSE + 0.3j * (_DENSE.triu(1) - _DENSE.tril(-1))
_LOW = torch.tensor([-1, 0, -torch.inf, 0.1, -0.5], dtype=F64)
_UNIT, _ORTHONORMAL = norm_is(1), singular_values_are(1)


def b_orthonormal(b):
    return singular_values_are(1, factor=torch.linalg.cholesky(b, upper=True))


def spectral_norm(x):
    return torch.linalg.svdvals(x)[..., 0]


OURS = {
    "euclidean": Case(mc.Euclidean(ndim=1), (5,), is_finite, True),
    "sphere": Case(mc.Sphere(), (6,), _UNIT),
    "sphere-radius": Case(mc.Sphere(2.5), (6,), norm_is(2.5)),
    "sphere-any-radius": Case(mc.Sphere(None), (6,), norm_is(None)),
    "sphere-frobenius": Case(mc.Sphere(ndim=2), (3, 4), norm_is(1, 2)),
    "sphere-complex": Case(mc.Sphere(), (5,), _UNIT, True),
    "spectral": Case(mc.SpectralSphere(1.5), (5, 3), singular_values_are(1.5, 1), draw=small),
    "spectral-wide": Case(mc.SpectralSphere(), (3, 5), singular_values_are(1, 1), draw=small),
    "spectral-any-radius": Case(mc.SpectralSphere(None), (4, 3), singular_values_are(None, 1)),
    "stiefel": Case(mc.Stiefel(), (6, 3), _ORTHONORMAL),
    "stiefel-wide": Case(mc.Stiefel(), (2, 5), _ORTHONORMAL),
    "stiefel-square": Case(mc.Stiefel(), (4, 4), _ORTHONORMAL),
    "stiefel-complex": Case(mc.Stiefel(), (5, 2), _ORTHONORMAL, True),
    "stiefel-complex-wide": Case(mc.Stiefel(), (2, 5), _ORTHONORMAL, True),
    "stiefel-radius": Case(mc.Stiefel(2.5), (5, 2), singular_values_are(2.5)),
    "stiefel-any-radius": Case(mc.Stiefel(None), (2, 5), singular_values_are(None)),
    "grassmann": Case(mc.Grassmann(), (6, 2), _ORTHONORMAL),
    "grassmann-wide": Case(mc.Grassmann(), (2, 6), _ORTHONORMAL),
    "grassmann-complex": Case(mc.Grassmann(), (5, 2), _ORTHONORMAL, True),
    "rotations": Case(mc.Rotations(), (4, 4), is_rotation),
    "rigid-motions": Case(mc.RigidMotions(), (4, 4), is_rigid_motion),
    "positive": Case(mc.Positive(), (5,), is_positive, draw=exponential),
    "probabilities": Case(mc.Probabilities(), (6,), is_stochastic(-1), draw=exponential),
    "doubly-stochastic": Case(
        mc.DoublyStochastic(), (4, 4), is_stochastic(-1, -2), draw=exponential
    ),
    "positive-definite": Case(
        mc.PositiveDefinite(), (3, 3), is_positive_definite, draw=matrix_exponential
    ),
    "positive-definite-complex": Case(
        mc.PositiveDefinite(), (3, 3), is_positive_definite, True, matrix_exponential
    ),
    "generalized": Case(mc.GeneralizedStiefel(_DENSE), (6, 2), b_orthonormal(_DENSE)),
    "generalized-sparse": Case(mc.GeneralizedStiefel(_B), (6, 2), b_orthonormal(_DENSE)),
    "generalized-complex-wide": Case(
        mc.GeneralizedStiefel(_HERMITIAN.to_sparse()), (2, 6), b_orthonormal(_HERMITIAN), True
    ),
    "ball": Case(mc.Ball(2.0), (5,), at_most(lambda x: x.norm(dim=-1), 2)),
    "ball-complex": Case(mc.Ball(2.0, 2), (2, 3), at_most(torch.linalg.matrix_norm, 2), True),
    "spectral-ball": Case(mc.SpectralBall(1.5), (5, 3), at_most(spectral_norm, 1.5)),
    "spectral-ball-complex": Case(mc.SpectralBall(1.5), (3, 4), at_most(spectral_norm, 1.5), True),
    "box": Case(mc.Box(_LOW, 0.5), (5,), lambda x, _: x - x.clamp(_LOW, 0 * x + 0.5)),
    "simplex": Case(
        mc.Simplex(), (6,), lambda x, _: sums_to_one(x, _) + (x < 0).any(-1), draw=lambda x: x / 3
    ),
}
ALL = OURS | {
    "geoopt-sphere": Case(geoopt.Sphere(), (6,), _UNIT),
    "geoopt-canonical-stiefel": Case(geoopt.Stiefel(), (6, 3), _ORTHONORMAL),
    "geoopt-euclidean-stiefel": Case(geoopt.EuclideanStiefel(), (6, 3), _ORTHONORMAL),
    "geoopt-euclidean": Case(geoopt.Euclidean(1), (6,), is_finite),
    "geoopt-scaled": Case(geoopt.Scaled(geoopt.Sphere(), 1.5), (6,), _UNIT),
    "geoopt-sphere-complement": Case(geoopt.Sphere(complement=_PLANE), (6,), _UNIT),
    "geoopt-sphere-intersection": Case(
        geoopt.Sphere(intersection=torch.eye(6, dtype=F64)[:, :4] + _PLANE), (6,), _UNIT
    ),
    "geoopt-poincare": Case(
        geoopt.PoincareBall(0.7), (4,), at_most(lambda x: x.norm(dim=-1), 0.7**-0.5), draw=small
    ),
    "geoopt-stereographic": Case(geoopt.Stereographic(0.5), (4,), is_finite, draw=small),
    "geoopt-lorentz": Case(geoopt.Lorentz(2.0), (4,), on_hyperboloid(2)),
    "geoopt-spd": Case(
        geoopt.SymmetricPositiveDefinite(), (3, 3), is_positive_definite, draw=matrix_exponential
    ),
    "geoopt-birkhoff": Case(
        geoopt.BirkhoffPolytope(), (3, 3), is_stochastic(-1, -2), draw=exponential
    ),
    "geoopt-product": Case(
        geoopt.ProductManifold(
            (geoopt.Stiefel(), (3, 2)), (geoopt.Lorentz(), 3), (geoopt.Euclidean(), 2)
        ),
        (11,),
        in_product,
        draw=small,
    ),
    "own": Case(Plane(), (5,), sums_to_one),
    "own-oblique": Case(
        Ellipsoid(1, 4, 2), (3,), lambda x, _: x.square() @ x.new_tensor([1, 4, 2]) - 1
    ),
    "own-framed": Case(FramedOrthant(), (5,), is_positive, draw=exponential),
    "own-geoopt": Case(Orthant(), (5,), is_positive, draw=exponential),
    "own-sheared": Case(Sheared(), (3,), is_finite),
}
"""One row for each manifold. A row runs it through the axioms, the theorems and every front."""

SOLVABLE = ALL | {
    "fixed-rank": Case(StackedFactors(5), (9, 2), is_finite),
    "fixed-rank-complex": Case(StackedFactors(3), (7, 2), is_finite, True),
}
"""With FixedRank, which no weight can be on, in the form that solvers give it."""


def descending_masks(name):
    framed = mc.CautiousManifold(SOLVABLE[name].manifold).has_householder_frame
    return ["tangent", "vector", *["householder"] * framed]


def is_smooth(manifold, x):
    kinks = mc.CautiousManifold(manifold).at(x).kinks()
    return kinks is None or not kinks.any()


def slope(g, d):
    """Return Re⟨g, d⟩."""
    return (g.conj() * d).real.sum()


def tensor(*values, dtype=F64):
    return torch.tensor(values, dtype=dtype)
