"""Nonlinear least squares."""

from .least_squares import least_squares
from .result import LeastSquaresResult

__all__ = ["LeastSquaresResult", "least_squares"]
