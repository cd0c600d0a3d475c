"""A dense, positive definite estimate of the Lagrangian's Hessian."""

import numpy as np

from ..second_order.spectrum import Spectrum
from .model import Array
from .subproblem import EPS

DAMPING = 0.2
"""The share of the old curvature that an update must keep (Nocedal and Wright, equation 18.15)."""


class DampedBFGS:
    """Powell's damped BFGS update, carried between tangent spaces."""

    def __init__(self, matrix: Array, is_guess: bool) -> None:
        self.matrix, self.is_guess = matrix, is_guess

    @classmethod
    def guess(cls, gradient: Array) -> "DampedBFGS":
        """Start from the multiple of the identity whose unconstrained step has length 1."""
        return cls(np.eye(len(gradient)) * (np.linalg.norm(gradient) or 1.0), is_guess=True)

    @classmethod
    def measured(cls, spectrum: Spectrum | None, estimate: Array) -> "DampedBFGS":
        """Take the measured curvature on its face, made positive, and the greatest across it."""
        if spectrum is None:
            return cls(estimate, is_guess=False)
        axes, values = spectrum.axes, np.maximum(abs(spectrum.curvatures), spectrum.errors)
        largest = values.max() or estimate.diagonal().max()
        values = np.maximum(values, len(estimate) * EPS * largest)
        across = np.eye(len(estimate)) - axes.T @ axes
        return cls(definite(axes.T * values @ axes + largest * across), is_guess=False)

    def update(self, transport: Array, s: Array, y: Array) -> None:
        """Take in a step `s` from the old space, and a change of gradient `y` in the new one."""
        back = np.linalg.inv(transport)
        matrix, s = back.T @ self.matrix @ back, transport @ s
        if self.is_guess and s @ y > 0:
            matrix, self.is_guess = np.eye(len(s)) * (s @ y) / (s @ s), False
        product = matrix @ s
        curvature = s @ product
        if s @ y < DAMPING * curvature:
            share = (1 - DAMPING) * curvature / (curvature - s @ y)
            y = share * y + (1 - share) * product
        updated = matrix - np.outer(product, product / curvature) + np.outer(y, y / (s @ y))
        self.matrix = definite(updated if np.isfinite(updated).all() else matrix)


def definite(matrix: Array) -> Array:
    """Return a symmetric matrix with its diagonal raised by what a factorization rounds away."""
    return (matrix + matrix.T) / 2 + np.diag(len(matrix) * EPS * abs(matrix.diagonal()))
