"""Optimizers for networks, and constraints on their weights."""

from .cautious import Cautious
from .constraints import constrain, constraints, unconstrain, violations
from .recipes import SGDP, AdamP, AdamW

__all__ = [
    "SGDP",
    "AdamP",
    "AdamW",
    "Cautious",
    "constrain",
    "constraints",
    "unconstrain",
    "violations",
]
