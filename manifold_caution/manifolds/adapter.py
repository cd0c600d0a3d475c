"""The one place that decides which geometry a geoopt manifold gets."""

import geoopt
from geoopt import manifolds as theirs

from . import foreign
from .base import Manifold
from .euclidean import Euclidean
from .sphere import Sphere
from .stiefel import Stiefel

# Matched by exact type: a user's subclass may have changed the geometry.
_SPHERES = (theirs.Sphere, theirs.SphereExact)
_STIEFELS = (theirs.CanonicalStiefel, theirs.EuclideanStiefel, theirs.EuclideanStiefelExact)
_PRODUCTS = (theirs.ProductManifold, theirs.StereographicProductManifold)
_CLOSED_FORMS = {
    theirs.Lorentz: foreign.Lorentz,
    theirs.SymmetricPositiveDefinite: foreign.PositiveDefinite,
    theirs.PoincareBall: foreign.Stereographic,
    theirs.PoincareBallExact: foreign.Stereographic,
    theirs.SphereProjection: foreign.Stereographic,
    theirs.SphereProjectionExact: foreign.Stereographic,
    theirs.Stereographic: foreign.Stereographic,
    theirs.StereographicExact: foreign.Stereographic,
}
_REFUSED = (theirs.BirkhoffPolytope, theirs.UpperHalf, theirs.BoundedDomain)


def adapt(manifold: geoopt.Manifold) -> tuple[Manifold, str | None]:
    """Return the geometry for `manifold`, and the retraction that it asks for, if any."""
    kind = type(manifold)
    if isinstance(manifold, Manifold):
        return manifold, None
    if not isinstance(manifold, geoopt.Manifold):
        cure = (
            "Call it to make one." if isinstance(manifold, type) else "Pass one such as Sphere()."
        )
        raise TypeError(f"Expected a manifold_caution or geoopt manifold, got {manifold!r}. {cure}")
    if isinstance(manifold, _REFUSED):
        raise TypeError(
            f"geoopt's {kind.__name__} is not supported: its proju is not a projection, so a "
            "masked step could climb. Use geoopt's own optimizers for it."
        )
    if kind is theirs.Scaled:
        # Scaling changes distances but not the set of points, so the steps are the base's.
        return adapt(manifold.base)
    if kind is theirs.Euclidean:
        return Euclidean(manifold.ndim), None
    if kind in _SPHERES:
        sphere = Sphere() if manifold.projector is None else foreign.SubspaceSphere(manifold)
        return sphere, "exp" if kind is theirs.SphereExact else None
    if kind in _STIEFELS:
        # The canonical Stiefel's proju is not a projection, and its retr forms n × n matrices.
        return Stiefel(), "exp" if kind is theirs.EuclideanStiefelExact else None
    if kind in _PRODUCTS:
        return foreign.Product(manifold, [_factor(m) for m in manifold.manifolds]), None
    return _CLOSED_FORMS.get(kind, foreign.Foreign)(manifold), None


def _factor(manifold: geoopt.Manifold) -> Manifold:
    factor, _ = adapt(manifold)
    if factor.kinked or getattr(factor, "mask", "auto") != "auto":
        raise TypeError(
            f"{factor!r} cannot be a factor of a ProductManifold, which has one mask and no kinks. "
            "Give it a parameter of its own, or pass minimize() a tuple of manifolds."
        )
    return factor
