"""Optimizers for networks."""

from .atlas import Atlas, AtlasStats
from .cautious import Cautious
from .recipes import SGDP, AdamP, AdamW

__all__ = [
    "SGDP",
    "AdamP",
    "AdamW",
    "Atlas",
    "AtlasStats",
    "Cautious",
]
