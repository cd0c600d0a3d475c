"""Optimizers for networks."""

from .adam import AdamP, AdamW
from .atlas import Atlas, AtlasStats
from .cautious import Cautious
from .momentum import SGDP
from .muon import Muon
from .rule_optimizer import RuleOptimizer

__all__ = [
    "SGDP",
    "AdamP",
    "AdamW",
    "Atlas",
    "AtlasStats",
    "Cautious",
    "Muon",
    "RuleOptimizer",
]
