"""Problems with independently known answers. `__main__` has the rule and the runner."""

from . import constrained, fits, flat, manifolds
from .common import FAMILIES, SEEDS, Family, Problem, problem

__all__ = [
    "FAMILIES",
    "SEEDS",
    "Family",
    "Problem",
    "constrained",
    "fits",
    "flat",
    "manifolds",
    "problem",
]
