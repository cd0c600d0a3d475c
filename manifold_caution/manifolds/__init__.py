"""Manifolds and their tangent spaces. No other part of the package asks which one it has."""

from .ball import Ball
from .base import KernelForm, Manifold, PointMap
from .box import Box
from .doubly_stochastic import DoublyStochastic
from .euclidean import Euclidean
from .fixed_rank import FixedRank
from .generalized_stiefel import GeneralizedStiefel
from .grassmann import Grassmann
from .plugged import Plugged
from .positive import Positive
from .positive_definite import PositiveDefinite
from .probabilities import Probabilities
from .rigid_motions import RigidMotions
from .rotations import Rotations
from .simplex import Simplex
from .space import Memory, TangentSpace
from .spectral import SpectralSphere
from .spectral_ball import SpectralBall
from .sphere import Sphere
from .stiefel import Stiefel

__all__ = [
    "Ball",
    "Box",
    "DoublyStochastic",
    "Euclidean",
    "FixedRank",
    "GeneralizedStiefel",
    "Grassmann",
    "KernelForm",
    "Manifold",
    "Memory",
    "Plugged",
    "PointMap",
    "Positive",
    "PositiveDefinite",
    "Probabilities",
    "RigidMotions",
    "Rotations",
    "Simplex",
    "SpectralBall",
    "SpectralSphere",
    "Sphere",
    "Stiefel",
    "TangentSpace",
]
