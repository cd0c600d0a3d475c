"""Catch the mistakes in a user's manifold that would otherwise give a wrong answer in silence.

Only identities that hold exactly are tested here, with wide margins. Those that hold to first order
are left to `check_retraction`.
"""

from typing import Any

import torch
from torch import Tensor

from .linalg import all_finite, largest, nonzero, seeded_normal

SLACK = 1e-2
"""The relative error that counts as a mistake. It is far above rounding, and far below the error
of a wrong formula."""
STEP = 0.1
"""The share of a point's size by which it is moved. Curvature then shows as 5e-3, which is well
above a manifold's `tolerance`."""


def check_axioms(manifold: Any, x: Tensor, name: str) -> None:
    """Raise an error that names the method at fault, if one fails near the finite `x`."""

    def call(method: str, *arguments: Tensor) -> Tensor:
        result = getattr(manifold, method)(*(a.clone() for a in arguments))
        if not isinstance(result, Tensor) or result.shape != x.shape:
            got = f"the shape {tuple(result.shape)}" if isinstance(result, Tensor) else repr(result)
            raise fault(method, f"must return a tensor of shape {tuple(x.shape)}, not {got}.")
        return result.to(x.dtype)

    def fault(method: str, complaint: str) -> TypeError:
        return TypeError(f"{manifold.name}.{method} {complaint}")

    point, noise = call("projx", x), seeded_normal(x, seed=0)
    if not all_finite(point):
        raise ValueError(
            f"{manifold.name}.projx gives NaN or infinite entries at {name}. Start elsewhere."
        )
    again = call("projx", point)
    scale = point.abs() + x.abs() * torch.finfo(x.dtype).eps ** 0.5
    if _differ(again, point, scale=scale):
        raise fault(
            "projx", "moves its own result. It must leave a point of the manifold as it is."
        )
    tangent = call("proju", point, noise)
    if _differ(call("proju", point, tangent), tangent):
        raise fault("proju", "is not a projection: applied twice, it gives another vector.")
    if _differ(call("from_frame", point, call("to_frame", point, tangent)), tangent):
        raise fault("from_frame", "is not the inverse of to_frame.")

    if (copies := x.shape[: x.ndim - manifold.ndim]).numel() > 1:
        first = torch.zeros(copies.numel(), dtype=torch.bool, device=x.device)
        first[0] = True
        first = first.view(*copies, *[1] * manifold.ndim)
        moved = point + first * noise * (STEP * largest(point, manifold.ndim))
        changes = {
            "projx": (call("projx", moved), again),
            "proju": (call("proju", point, noise * (1 + first)), tangent),
        }
        # An iteration that stops for all points at once couples them, within its tolerance.
        slack = max(torch.finfo(x.dtype).eps ** 0.5, 10 * manifold.allowance(x.dtype))
        for method, (after, before) in changes.items():
            if _differ(after * ~first, before * ~first, slack):
                raise fault(
                    method,
                    f"mixes the points of {name}, which has ndim={manifold.ndim} axes in each. Sum "
                    "over those last axes alone, or set ndim to take in more.",
                )

    step = tangent * (
        STEP * largest(point, manifold.ndim) / nonzero(largest(tangent, manifold.ndim))
    )
    # A missing projection shows on both sides, and grows with the square of the step. A step over
    # the edge of an open set does neither.
    ahead, behind, half = (manifold.defect(call("retr", point, t * step)) for t in (1, -1, 0.5))
    is_second_order = ((ahead - behind).abs() < ahead / 2) & ((ahead - 4 * half).abs() < ahead / 4)
    if (is_second_order & (ahead > manifold.allowance(x.dtype))).any():
        raise fault("retr", "leaves the manifold: projx moves its result. End it with projx.")


def _differ(a: Tensor, b: Tensor, slack: float = SLACK, scale: Tensor | None = None) -> bool:
    return bool((a - b).abs().max() > slack * (b if scale is None else scale).abs().max())
