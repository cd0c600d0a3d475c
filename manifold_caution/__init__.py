"""Cautious Riemannian optimization on torch and geoopt."""

from . import _imports as _imports
from ._checkpoints import restore_old_paths
from .caution import CautiousManifold, Rule
from .checks import Check, check_gradient, check_hessian, check_retraction
from .manifolds import (
    Ball,
    Box,
    DoublyStochastic,
    Euclidean,
    FixedRank,
    GeneralizedStiefel,
    Grassmann,
    Manifold,
    Positive,
    PositiveDefinite,
    Probabilities,
    RigidMotions,
    Rotations,
    Simplex,
    SpectralBall,
    SpectralSphere,
    Sphere,
    Stiefel,
    TangentSpace,
)
from .optim import (
    SGDP,
    AdamP,
    AdamW,
    Atlas,
    AtlasStats,
    Cautious,
    Muon,
    RuleOptimizer,
)
from .reports import report
from .solvers import LeastSquaresResult, Result, Status, hessian, least_squares, minimize
from .weights import (
    constrain,
    constraints,
    load_constraints,
    project,
    save_constraints,
    unconstrain,
    violations,
)

restore_old_paths()
del restore_old_paths

__version__ = "0.1.0"

__all__ = [
    "SGDP",
    "AdamP",
    "AdamW",
    "Atlas",
    "AtlasStats",
    "Ball",
    "Box",
    "Cautious",
    "CautiousManifold",
    "Check",
    "DoublyStochastic",
    "Euclidean",
    "FixedRank",
    "GeneralizedStiefel",
    "Grassmann",
    "LeastSquaresResult",
    "Manifold",
    "Muon",
    "Positive",
    "PositiveDefinite",
    "Probabilities",
    "Result",
    "RigidMotions",
    "Rotations",
    "Rule",
    "RuleOptimizer",
    "Simplex",
    "SpectralBall",
    "SpectralSphere",
    "Sphere",
    "Status",
    "Stiefel",
    "TangentSpace",
    "check_gradient",
    "check_hessian",
    "check_retraction",
    "constrain",
    "constraints",
    "hessian",
    "least_squares",
    "load_constraints",
    "minimize",
    "project",
    "report",
    "save_constraints",
    "unconstrain",
    "violations",
]
