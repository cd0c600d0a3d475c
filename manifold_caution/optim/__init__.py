"""Optimizers for networks, and constraints on their weights."""

from .atlas import Atlas, AtlasStats
from .cautious import Cautious
from .constraints import constrain, constraints, unconstrain, violations
from .recipes import SGDP, AdamP, AdamW

__all__ = [
    "SGDP",
    "AdamP",
    "AdamW",
    "Atlas",
    "AtlasStats",
    "Cautious",
    "constrain",
    "constraints",
    "unconstrain",
    "violations",
]
