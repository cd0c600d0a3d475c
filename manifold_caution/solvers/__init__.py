"""Deterministic solvers."""

from .minimize import minimize
from .result import Result, Status

__all__ = ["Result", "Status", "minimize"]
