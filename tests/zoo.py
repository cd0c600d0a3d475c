"""Every kind of manifold, with a point shape, for the tests that run over all of them."""

from typing import NamedTuple

import geoopt
import torch

import manifold_caution as mc

F64 = torch.float64
METHODS = ["gradient-descent", "momentum", "cg", "bb", "lbfgs", "trust-regions"]


class Simplex(mc.Manifold):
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


class Case(NamedTuple):
    manifold: geoopt.Manifold
    shape: tuple
    is_complex: bool = False

    def dtype(self, real):
        return real.to_complex() if self.is_complex else real

    def point(self, batch=(), real=F64):
        x = torch.randn(*batch, *self.shape, dtype=self.dtype(F64))
        base = getattr(self.manifold, "base", self.manifold)
        if isinstance(base, geoopt.SymmetricPositiveDefinite):
            x = torch.linalg.matrix_exp((x + x.mT) / 4)
        elif isinstance(base, Orthant):
            x = (x / 2).exp()
        elif isinstance(base, geoopt.Stereographic | geoopt.ProductManifold | mc.SpectralSphere):
            x = x / 8
        return mc.CautiousManifold(self.manifold).projx(x).to(self.dtype(real)).contiguous()

    def near(self, point, distance):
        m = mc.CautiousManifold(self.manifold)
        return m.retr(point, distance * m.proju(point, torch.randn_like(point)))

    def gap(self, x, target):
        """Return x − target, or on Grassmann the same for their projectors."""
        if not isinstance(self.manifold, mc.Grassmann):
            return x - target
        x, target = (a if len(a) > len(a.T) else a.T for a in (x, target))
        return x @ x.mH - target @ target.mH


_PLANE = torch.tensor([[1.0, 1, 1, 1, 0, 0]], dtype=F64).T

OURS = {
    "sphere": Case(mc.Sphere(), (6,)),
    "sphere-radius": Case(mc.Sphere(2.5), (6,)),
    "sphere-any-radius": Case(mc.Sphere(None), (6,)),
    "sphere-frobenius": Case(mc.Sphere(ndim=2), (3, 4)),
    "sphere-complex": Case(mc.Sphere(), (5,), True),
    "spectral": Case(mc.SpectralSphere(1.5), (5, 3)),
    "spectral-wide": Case(mc.SpectralSphere(), (3, 5)),
    "stiefel": Case(mc.Stiefel(), (6, 3)),
    "stiefel-wide": Case(mc.Stiefel(), (2, 5)),
    "stiefel-square": Case(mc.Stiefel(), (4, 4)),
    "stiefel-complex": Case(mc.Stiefel(), (5, 2), True),
    "stiefel-complex-wide": Case(mc.Stiefel(), (2, 5), True),
    "grassmann": Case(mc.Grassmann(), (6, 2)),
    "grassmann-wide": Case(mc.Grassmann(), (2, 6)),
    "grassmann-complex": Case(mc.Grassmann(), (5, 2), True),
}
FRAMED = OURS | {
    "geoopt-sphere": Case(geoopt.Sphere(), (6,)),
    "geoopt-canonical-stiefel": Case(geoopt.Stiefel(), (6, 3)),
    "geoopt-euclidean-stiefel": Case(geoopt.EuclideanStiefel(), (6, 3)),
    "geoopt-euclidean": Case(geoopt.Euclidean(1), (6,)),
    "geoopt-scaled": Case(geoopt.Scaled(geoopt.Sphere(), 3.0), (6,)),
}
ALL = FRAMED | {
    "geoopt-sphere-complement": Case(geoopt.Sphere(complement=_PLANE), (6,)),
    "geoopt-sphere-intersection": Case(
        geoopt.Sphere(intersection=torch.eye(6, dtype=F64)[:, :4] + _PLANE), (6,)
    ),
    "geoopt-poincare": Case(geoopt.PoincareBall(0.7), (4,)),
    "geoopt-stereographic": Case(geoopt.Stereographic(0.5), (4,)),
    "geoopt-lorentz": Case(geoopt.Lorentz(2.0), (4,)),
    "geoopt-spd": Case(geoopt.SymmetricPositiveDefinite(), (3, 3)),
    "geoopt-product": Case(
        geoopt.ProductManifold(
            (geoopt.Stiefel(), (3, 2)), (geoopt.Lorentz(), 3), (geoopt.Euclidean(), 2)
        ),
        (11,),
    ),
    "own": Case(Simplex(), (5,)),
    "own-geoopt": Case(Orthant(), (5,)),
}


def slope(g, d):
    """Return Re⟨g, d⟩."""
    return (g.conj() * d).real.sum()


def tensor(*values, dtype=F64):
    return torch.tensor(values, dtype=dtype)
