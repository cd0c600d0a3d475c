"""Fused steps: faster copies of the cautious step, which the tests hold equal to it."""

from .dispatch import Fused, backend, backend_for, fused_steps, parse_fused
from .plan import Plan, Rule

__all__ = ["Fused", "Plan", "Rule", "backend", "backend_for", "fused_steps", "parse_fused"]
