"""Cautious Riemannian optimization on torch and geoopt."""

from .caution import CautiousManifold
from .checks import Check, check_gradient, check_hessian, check_retraction
from .manifolds import Grassmann, Manifold, SpectralSphere, Sphere, Stiefel
from .optim import (
    SGDP,
    AdamP,
    AdamW,
    Atlas,
    AtlasStats,
    Cautious,
    constrain,
    constraints,
    unconstrain,
    violations,
)
from .solvers import Result, Status, minimize

__version__ = "0.1.0"

__all__ = [
    "SGDP",
    "AdamP",
    "AdamW",
    "Atlas",
    "AtlasStats",
    "Cautious",
    "CautiousManifold",
    "Check",
    "Grassmann",
    "Manifold",
    "Result",
    "SpectralSphere",
    "Sphere",
    "Status",
    "Stiefel",
    "check_gradient",
    "check_hessian",
    "check_retraction",
    "constrain",
    "constraints",
    "minimize",
    "unconstrain",
    "violations",
]
