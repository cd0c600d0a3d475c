"""Optimizer states of format 1, whose moments under a metric were in ambient coordinates."""

from typing import Any

import torch
from torch import Tensor

from ..manifolds import TangentSpace
from ..manifolds.linalg import dot, from_real_view, nonzero, real_view, seeded_normal, total
from ..weights.layouts import Layout

FRAMED = "moments_in_frames"
"""The key, in a parameter group, that says that its moments need no migration."""

_FIRST_MOMENTS = ("exp_avg", "momentum", "momentum_buffer", "grad_avg", "prev")
SECOND_MOMENTS = ("max_exp_avg_sq", "exp_avg_sq", "sum_sq", "sum", "square_avg", "variance")
"""The names under which torch's optimizers and ours keep squared gradients."""


def has_started(state: dict[str, Any]) -> bool:
    """Whether a weight's state comes from steps. Adagrad fills in its own when it is built."""
    return bool(state) and bool(state.get("step", True))


def move_to_frame(state: dict[str, Any], space: TangentSpace, layout: Layout) -> None:
    """Express one weight's moments in the coordinates of `space`."""

    def stored(keys: tuple[str, ...]) -> dict[str, Tensor]:
        found = {key: state[key] for key in keys if isinstance(state.get(key), Tensor)}
        return {key: layout.unwrap(value).to(space.x) for key, value in found.items()}

    # A second moment has no correlations, so it transforms exactly only where the frame scales
    # each coordinate by itself. Elsewhere a point's mean is scaled as its first moment is.
    noise, first = seeded_normal(space.x, seed=0), stored(_FIRST_MOMENTS)
    diagonal = space.coordinates(torch.ones_like(noise))
    separate = torch.isclose(space.coordinates(noise), diagonal * noise, rtol=1e-4, atol=0)
    typical = space.vector(space.project(noise))
    for moment in list(first.values())[:1]:
        typical = torch.where(dot(moment, moment, space.ndim) > 0, moment, typical)
    image = space.coordinates(typical)
    gain = dot(image, image, space.ndim) / nonzero(dot(typical, typical, space.ndim))
    count = total(space.padded(torch.ones_like(space.used(noise.real))), space.ndim)

    def second(moment: Tensor) -> Tensor:
        return torch.where(
            separate, moment * diagonal.abs() ** 2, total(moment, space.ndim) * gain / count
        )

    moved = {key: space.coordinates(value) for key, value in first.items()}
    moved |= {key: second(value) for key, value in stored(SECOND_MOMENTS).items()}
    for key, root in stored(("exp_inf",)).items():  # Adamax's
        moved[key] = from_real_view(real_view(second(root * root)).sqrt(), root)
    for key, value in moved.items():
        state[key] = layout.wrap(value).to(state[key].dtype).contiguous()
    if "trust_ratio" in state:  # Atlas starts it afresh
        state["trust_ratio"] = torch.zeros_like(state["trust_ratio"])
