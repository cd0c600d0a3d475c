"""The cautious step: masks, the step at one point, and `CautiousManifold`."""

from .manifold import CautiousManifold, as_cautious
from .masks import Mask, parse_mask
from .step import CautiousStep

__all__ = ["CautiousManifold", "CautiousStep", "Mask", "as_cautious", "parse_mask"]
