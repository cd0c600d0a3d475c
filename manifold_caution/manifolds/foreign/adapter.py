"""The one place that decides which geometry a geoopt manifold gets."""

from collections.abc import Callable
from typing import Any

import geoopt
from geoopt import manifolds as theirs

from ..base import Manifold
from ..doubly_stochastic import DoublyStochastic
from ..euclidean import Euclidean
from ..positive_definite import PositiveDefinite
from ..sphere import Sphere
from ..stiefel import Stiefel
from .base import Foreign
from .lorentz import Lorentz
from .product import Product
from .scaled import Scaled
from .stereographic import Stereographic
from .subspace_sphere import SubspaceSphere

Adapted = tuple[Manifold, str | None]
"""A geometry, and the retraction that the manifold asks for, if any."""


def _sphere(manifold: geoopt.Sphere) -> Manifold:
    return Sphere() if manifold.projector is None else SubspaceSphere(manifold)


def _scaled(manifold: geoopt.Scaled) -> Adapted:
    geometry, retraction = adapt(manifold.base)
    return Scaled(manifold, geometry), retraction


def _product(manifold: geoopt.ProductManifold) -> Adapted:
    for factor in manifold.manifolds:
        if getattr(factor, "mask", "auto") != "auto":
            raise TypeError(
                f"{factor!r} cannot be a factor of a ProductManifold, which has one mask. Give it "
                "a parameter of its own, or pass minimize() a tuple of manifolds."
            )
    return Product(manifold, [adapt(factor)[0] for factor in manifold.manifolds]), None


_KNOWN: dict[type, Callable[[Any], Adapted]] = {
    theirs.Euclidean: lambda m: (Euclidean(ndim=m.ndim), None),
    theirs.Sphere: lambda m: (_sphere(m), None),
    theirs.SphereExact: lambda m: (_sphere(m), "exp"),
    # The canonical Stiefel's proju is not a projection, and its retr forms n × n matrices.
    theirs.CanonicalStiefel: lambda m: (Stiefel(), None),
    theirs.EuclideanStiefel: lambda m: (Stiefel(), None),
    theirs.EuclideanStiefelExact: lambda m: (Stiefel(), "exp"),
    theirs.SymmetricPositiveDefinite: lambda m: (PositiveDefinite(), None),
    theirs.BirkhoffPolytope: lambda m: (DoublyStochastic(), None),
    theirs.Lorentz: lambda m: (Lorentz(m), None),
    theirs.Stereographic: lambda m: (Stereographic(m), None),
    theirs.StereographicExact: lambda m: (Stereographic(m), None),
    theirs.ProductManifold: _product,
    theirs.Scaled: _scaled,
}
_REFUSED = (theirs.UpperHalf, theirs.BoundedDomain)
_GEOMETRY = ("projx", "proju", "inner", "egrad2rgrad", "retr", "expmap")


def adapt(manifold: geoopt.Manifold) -> Adapted:
    """Return the geometry for `manifold`, and the retraction that it asks for, if any."""
    if isinstance(manifold, geoopt.Manifold) and "training" not in vars(manifold):
        raise TypeError(f"{type(manifold).__name__}.__init__ must call super().__init__() first.")
    if isinstance(manifold, Manifold):
        return manifold, None
    if not isinstance(manifold, geoopt.Manifold):
        cure = (
            "Call it to make one." if isinstance(manifold, type) else "Pass one such as Sphere()."
        )
        raise TypeError(f"Expected a manifold_caution or geoopt manifold, got {manifold!r}. {cure}")
    if isinstance(manifold, _REFUSED):
        raise TypeError(
            f"geoopt's {type(manifold).__name__} is not supported: its proju is not a projection, "
            "so a masked step could climb. Use geoopt's own optimizers for it."
        )
    for kind in type(manifold).__mro__:
        if kind in _KNOWN:
            return _KNOWN[kind](manifold)
        if any(name in vars(kind) for name in _GEOMETRY):  # a subclass with a geometry of its own
            break
    return Foreign(manifold), None
