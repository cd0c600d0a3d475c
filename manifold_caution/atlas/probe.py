"""Hutchinson's estimate of the Riemannian Hessian's trace, and the trust radius that it sets."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..caution import CautiousStep
from ..manifolds.linalg import dot, from_real_view, real_view

_SEED_SPACING = 1_000_003
"""Runs with different seeds share no draw in their first million steps."""


class Probe:
    """One Rademacher draw at some points. It depends on `seed` and `step` alone.

    So there is no generator to save in a checkpoint, and all processes draw the same signs.
    """

    def __init__(self, steps: Sequence[CautiousStep], seed: int, step: int) -> None:
        generator = torch.Generator().manual_seed(seed * _SEED_SPACING + step)
        self._steps, self.vectors = steps, list[Tensor]()
        """The coordinates of the tangent vectors whose product with the Hessian is wanted."""
        for cautious in steps:
            space = cautious.space
            real = real_view(space.used(space.x))
            bits = torch.randint(
                2,
                real.shape[cautious.parts.batch_dims :],
                generator=generator,
                dtype=torch.int8,
                device="cpu",
            )
            signs = (2 * bits - 1).to(real).expand_as(real)
            self.vectors.append(space.project(space.padded(from_real_view(signs, space.x))))

    def estimate(self, hessians: Sequence[Tensor]) -> Tensor:
        """Return the signed estimate for each problem, from the Riemannian Hessian's products."""
        terms = [
            cautious.parts.total(dot(v, cautious.space.sharp(image), 0))
            for cautious, v, image in zip(self._steps, self.vectors, hessians, strict=True)
        ]
        return total_on_host(terms)


def total_on_host(terms: Sequence[Tensor]) -> Tensor:
    """Add up like tensors in double precision, after one wait for their device."""
    return torch.stack([term.to(terms[0].device) for term in terms]).cpu().double().sum(0)


def is_due(step: int, probe_every: int | None) -> bool:
    return probe_every is not None and (step - 1) % probe_every == 0


def next_trace(estimate: Tensor, last: Tensor) -> Tensor:
    """Return the trace to go on with. One bad batch must not spoil the steps that follow."""
    return torch.where(estimate.isfinite(), estimate.abs(), last)


def trust_radius(trace: Tensor, probe_every: int | None, min_radius: float) -> Tensor:
    """Return √trace, with a floor so that a linear loss still moves. No probe means no limit."""
    return trace.sqrt().clamp_min(min_radius) if probe_every else torch.full_like(trace, torch.inf)
