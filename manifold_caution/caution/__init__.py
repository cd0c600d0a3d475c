"""The cautious step: rules, masks, the step at one point, and `CautiousManifold`."""

from .manifold import CautiousManifold, as_cautious
from .masks import HOUSEHOLDER, NO_MASK, TANGENT, Mask, MaskChoice, parse_mask
from .parts import WHOLE, Parts
from .rule import Averages, Rule, State
from .step import CautiousStep

__all__ = [
    "HOUSEHOLDER",
    "NO_MASK",
    "TANGENT",
    "WHOLE",
    "Averages",
    "CautiousManifold",
    "CautiousStep",
    "Mask",
    "MaskChoice",
    "Parts",
    "Rule",
    "State",
    "as_cautious",
    "parse_mask",
]
