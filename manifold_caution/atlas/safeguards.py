"""What wraps the cascade: Safe-Step's test and backoff, and CheapSAM."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..manifolds import TangentSpace


def is_acceptable(before: Any, after: Any, tolerance: float) -> Any:
    """Return whether a loss has risen by no more than its share `tolerance`. NaN fails."""
    return (after <= before + tolerance * abs(before)) & (abs(after) < torch.inf)


def next_backoff(backoff: Tensor, accepted: Tensor) -> Tensor:
    """Shrink the step after a rollback, or the same step would be tried again, and then recover.

    Recovery is the slower, or a rate that is too high would be rolled back every other step. The
    floor keeps it to about 150 steps.
    """
    return torch.where(accepted, backoff * 1.2, backoff * 0.5).clamp(1e-12, 1)


def ascent(spaces: Sequence[TangentSpace], momenta: Sequence[Tensor], rho: float) -> list[Tensor]:
    """Return the points at distance `rho` up the momentum, where CheapSAM takes its gradient.

    SAM climbs along a fresh gradient, which costs a backward pass more.
    """
    uphill = [(space, -space.project(-m)) for space, m in zip(spaces, momenta, strict=True)]
    length = sum(float(space.squared_norm(v).sum()) for space, v in uphill) ** 0.5
    return [space.retract(v * (rho / length)) if length else space.x for space, v in uphill]
