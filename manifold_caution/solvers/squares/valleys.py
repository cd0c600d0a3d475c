"""Tell a valley whose floor is nearly level from a free gauge, and go down it.

A polynomial in a timestamp has one. Its floor falls by less than the normal equations, differences
or a Hessian can show, and its minimum is many powers of ten away. But the residuals are straight
along it, so a long secant shows their slope to the working precision.
"""

import numpy as np
import torch
from torch import Tensor

from ...manifolds.linalg import svd
from ...problems.bounds import box_limits
from ...problems.point import wide
from ...problems.squares.cost import SquaresCost
from ...problems.squares.objective import FEW_UNKNOWNS

MOST_STEPS = 4
ROUNDING = 4
"""A singular value under this many times ε is a gauge's."""
LEAST_GAIN = 1e-3
"""As a share of the cost."""


def descend_valleys(objective: SquaresCost, x: Tensor) -> Tensor:
    """Return a lower point, by undamped steps of the flat entries, or else `x` itself."""
    if len(objective.variables.flat) > 1 and objective.variables.length <= FEW_UNKNOWNS:
        for _ in range(MOST_STEPS):
            if (lower := _step(objective, x)) is None:
                break
            x = lower
    return x


def _step(objective: SquaresCost, x: Tensor) -> Tensor | None:
    flat, eps = objective.variables.flat, objective.eps
    limits = [limit.to(x) for limit in box_limits(objective.variables)]
    residuals = wide(objective.evaluate(x))
    roots = objective.loss.weights(residuals).sqrt()
    weighted = roots * residuals
    jacobian = objective.jacobian_for_user(x)
    if not isinstance(jacobian, Tensor):  # it may be sparse
        jacobian = torch.from_numpy(jacobian @ np.eye(x.shape[-1])).to(x.device)
    columns = (wide(jacobian[..., flat]) * roots[..., None]).nan_to_num(0, 0, 0)
    norms = columns.norm(dim=-2)
    norms = norms.where(norms > 0, 1)
    left, values, axes = svd(columns / norms[..., None, :])
    error = eps ** (2 / 3) if objective.is_differenced else eps
    is_weak = values < error**0.5
    if not is_weak.any():
        return None

    def moved(z: Tensor) -> Tensor:
        y = x.clone()
        y[..., flat] += (z / norms).to(x)
        return y.clamp(*limits)

    def size(y: Tensor) -> Tensor:
        """That of the residuals' terms, whose rounding is ε times as much."""
        return (y[..., flat] * norms).norm(dim=-1, keepdim=True) + weighted.norm(dim=-1)[..., None]

    images = left * values[..., None, :]
    for k in range(values.shape[-1]):
        if objective.is_differenced and is_weak[..., k].any():
            length = size(x) * is_weak[..., k, None]
            change = objective.evaluate(moved(length * axes[..., k, :])) - residuals
            secant = (roots * change / length).nan_to_num(0, 0, 0)
            images[..., k] = secant.where(is_weak[..., k, None], images[..., k])
    inverse = torch.linalg.pinv(images, rtol=ROUNDING * eps)
    y = moved(-(axes.mT @ inverse @ weighted[..., None])[..., 0])
    before, after = objective.total(residuals), objective.total(objective.evaluate(y))
    noise = eps * size(y)[..., 0]
    is_lower = after + noise * (noise + 2 * after.sqrt()) < (1 - LEAST_GAIN) * before
    is_lower &= is_weak.any(-1)
    return y.where(is_lower[..., None], x) if is_lower.any() else None
