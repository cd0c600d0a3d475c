"""Fused steps: faster copies of the cautious step, which the tests hold equal to it."""

from .dispatch import Counts, Fused, backend, fused_step
from .plan import Plan, Rule

__all__ = ["Counts", "Fused", "Plan", "Rule", "backend", "fused_step"]
