"""Deterministic solvers."""

from .hessian import hessian
from .minimize import minimize
from .result import Result
from .status import Status

__all__ = ["Result", "Status", "hessian", "minimize"]
