"""Solve inside a simplex whose boundary the cost repels, as an entropy or a likelihood does.

The slope there is infinite, and the answer may have entries of any smallness. Under Fisher's
metric such a cost is well conditioned.
"""

import numpy as np
import torch
from torch import Tensor

from ..caution import as_cautious
from ..manifolds import Probabilities, Simplex
from .objective import Objective, value_or_nan

RATIO = 16
"""Of the distances from the boundary at which slopes are compared."""


def open_repelling_simplices(objective: Objective, x: Tensor) -> Tensor:
    """Change the geometry of each simplex on whose boundary the cost has an infinite slope.

    Return the start, which must then be moved off any face.
    """
    for block in objective.variables.blocks:
        is_plain = type(block.manifold.geometry) is Simplex and not block.manifold.is_plugged
        if is_plain and not block.mask.votes:
            inside, vertices, count = x.clone(), x.clone(), block.shape[-1]
            points = x[..., block.span].unflatten(-1, (-1, count))
            inside[..., block.span] = Probabilities().projx(points).flatten(-2)
            vertices[..., block.span] = (
                torch.arange(block.length, device=x.device) % count == 0
            ).to(x)
            if _repels(objective, vertices, inside):
                block.manifold, x = as_cautious(Probabilities()), inside
    return x


def _repels(objective: Objective, vertex: Tensor, inside: Tensor) -> bool:
    """Whether the slope keeps changing as much, ever nearer to the vertex."""
    shares = objective.eps**0.25 / RATIO ** np.arange(3.0) * (1 if objective.eps < 1e-10 else RATIO)
    costs = [value_or_nan(objective.value, vertex.lerp(inside, share)) for share in (0, *shares)]
    if (~np.isfinite(costs[0]) & np.isfinite(costs[1])).any():
        return True
    slopes = [(cost - costs[0]) / share for cost, share in zip(costs[1:], shares, strict=True)]
    far, near = slopes[0] - slopes[1], slopes[1] - slopes[2]
    noise = 8 * objective.eps * (abs(costs[0]) + abs(slopes[0])) / shares[2]
    return bool(((near > far / 2) & (far > noise) & (near < RATIO * far / 2)).any())
