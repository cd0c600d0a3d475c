"""What wraps the cascade: Safe-Step's verdict and backoff, LookAhead and CheapSAM."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..caution import CautiousPoint
from .cascade import squared_length


def is_acceptable(before: Any, after: Any, tolerance: float) -> Any:
    """Return whether a loss has risen by no more than its share `tolerance`. NaN has."""
    return (after <= before + tolerance * abs(before)) & (abs(after) < torch.inf)


def next_backoff(backoff: Tensor, accepted: Tensor) -> Tensor:
    """Shrink the step after a rollback, or the same step would be tried again, and then recover."""
    return torch.where(accepted, backoff * 1.2, backoff * 0.5).clamp(1e-12, 1)


def look_ahead(fast: CautiousPoint, slow: Tensor, alpha: float) -> Tensor:
    """Return the point that is the share `alpha` of the way from `slow` to `fast`."""
    if fast.manifold.retraction == "decay":  # its norm is free, and is averaged too
        return slow.lerp(fast.x, alpha)
    return fast.retract(fast.project(fast.x - slow) * (alpha - 1))


def ascent(points: Sequence[CautiousPoint], momenta: Sequence[Tensor], rho: float) -> list[Tensor]:
    """Return the points at distance `rho` up the momentum, where CheapSAM takes its gradient.

    SAM climbs along a fresh gradient, which costs a backward pass more.
    """
    uphill = [-point.project(-m) for point, m in zip(points, momenta, strict=True)]
    length = sum(float(squared_length(p, v)) for p, v in zip(points, uphill, strict=True)) ** 0.5
    return [
        p.retract(v * (rho / length)) if length else p.x
        for p, v in zip(points, uphill, strict=True)
    ]
