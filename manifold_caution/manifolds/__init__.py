"""Manifolds, and the adapter that takes geoopt's own."""

from .adapter import adapt
from .base import Manifold, PointMap, TangentSpace
from .euclidean import Euclidean
from .spectral import SpectralSphere
from .sphere import Sphere
from .stiefel import Grassmann, Stiefel

__all__ = [
    "Euclidean",
    "Grassmann",
    "Manifold",
    "PointMap",
    "SpectralSphere",
    "Sphere",
    "Stiefel",
    "TangentSpace",
    "adapt",
]
