"""Deterministic solvers."""

from .hessian import hessian
from .minimize import minimize
from .result import Result
from .squares import LeastSquaresResult, least_squares
from .status import Status

__all__ = ["LeastSquaresResult", "Result", "Status", "hessian", "least_squares", "minimize"]
