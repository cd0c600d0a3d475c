"""The cautious step: masks, Householder frames and `CautiousManifold`."""

from .manifold import CautiousManifold, as_cautious
from .masks import Mask, parse_mask
from .point import CautiousPoint

__all__ = ["CautiousManifold", "CautiousPoint", "Mask", "as_cautious", "parse_mask"]
