"""The orthogonal projection on the range of a user's projection P, which may be oblique.

P itself can lengthen a vector without bound, as the hyperboloid's usual one does far from the pole.
An optimizer's step would then be far longer than its rate says, and a Hessian would have the wrong
eigenvalues.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .linalg import adjoint, dot, largest, nonzero, seeded_normal

Projection = Callable[[Tensor], Tensor]

ROUNDING_UNITS = 16
"""A few sums and products leave errors of up to this many times ε."""
MOST_STEPS = 100
"""Conjugate gradients need a step for each angle between P's null space and the normal space, and
one more. That is two on a hypersurface. A solve that is cut short still descends."""


def is_orthogonal(projection: Projection, like: Tensor, ndim: int) -> bool:
    """Whether Pa ⊥ a − Pa at every point, for a random a."""
    if like.is_meta:
        return True
    a = seeded_normal(like, seed=6)
    image = projection(a.clone())
    slack = ROUNDING_UNITS * torch.finfo(like.dtype).eps * dot(a, a, ndim)
    return not (dot(image, a - image, ndim).abs() > slack).any()


def project_orthogonally(projection: Projection, u: Tensor, ndim: int) -> Tensor:
    """Return the Pz that is nearest to `u` at each point, by conjugate gradients (CGLS)."""
    scale = nonzero(largest(u, ndim))
    residual = u / scale
    first_square = dot(residual, residual, ndim)
    result, eps = torch.zeros_like(u), torch.finfo(u.dtype).eps
    direction = adjoint(projection, residual)
    square = dot(direction, direction, ndim)
    going, greatest_gain = square > 0, torch.ones_like(square)
    for _ in range(MOST_STEPS):
        image = projection(direction.clone())
        image_square = dot(image, image, ndim)
        step = torch.where(going, square / nonzero(image_square), 0) * image
        result, residual = result + step, residual - step
        gradient, last = adjoint(projection, residual), square
        square = dot(gradient, gradient, ndim)
        # Pᵀ·residual has the rounding error ε·‖P‖·‖u‖, and the products so far estimate ‖P‖².
        gain = image_square / nonzero(dot(direction, direction, ndim))
        greatest_gain = torch.maximum(greatest_gain, gain)
        noise = eps**2 * greatest_gain * first_square
        going = going & (square > ROUNDING_UNITS * noise)
        if not going.any():
            break
        direction = torch.where(going, gradient + square / nonzero(last) * direction, 0)
    return result * scale + 0 * u  # which keeps a NaN
