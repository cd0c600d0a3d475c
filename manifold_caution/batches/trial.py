"""Try Triton's kernel against the torch step, on a small weight, before it gets a real one."""

from collections.abc import Callable, Hashable
from typing import Any

import geoopt
import torch
from torch import Tensor

from ..kernels import plan
from ..manifolds import Sphere
from ..manifolds.linalg import seeded_normal
from ..weights.weight import Weight
from .fused import TRITON, backend

LR, TOLERANCE = 0.05, 1e-4
"""A wrong kernel moves an entry by about the rate, and a right one is off by about 1e-7."""

_tried: set[Hashable] = set()


def try_kernel(
    weight: Weight, target: plan.Target, kind: Hashable, build: Callable[[Tensor, bool], Any]
) -> None:
    """Raise an error unless the kernel is right for a weight like this. Each `kind` is tried once.

    `build(param, fused)` must return an optimizer at the rate `LR`.
    """
    param, by_columns = weight.param, target.stride > 1
    triton = backend(TRITON)
    is_split = target.geometry != plan.FLAT and triton.is_split(target)
    key = kind, param.device, param.dtype, target.geometry, target.norm_rule, by_columns, is_split
    if key in _tried:
        return
    _tried.add(key)  # now, since the trial's own optimizer asks too
    longest = triton.LONGEST_COLUMN if by_columns else triton.LONGEST_ROW
    shape = (8 if by_columns else 2, *[1] * (weight.manifold.ndim - 1), longest * is_split + 16)
    # Drawn on the host, so that no device meets a coordinate at the very edge of the mask.
    x, *grads = seeded_normal(torch.empty(3, *shape, dtype=torch.float32, device="cpu"), seed=0)
    ends = []
    try:
        for fused in (True, False):
            start = weight.manifold.placed(x.to(param.device) / 4).to(param.dtype, copy=True)
            start = start.movedim(0, -1).contiguous().movedim(-1, 0) if by_columns else start
            twin = geoopt.ManifoldParameter(start, weight.manifold.manifold)
            optimizer = build(twin, fused)
            for grad in (grad.to(param.device) for grad in grads):
                if target.geometry == plan.INVARIANT:
                    grad = Sphere(None).proju(twin.detach().float(), grad)
                twin.grad = torch.empty_like(twin).copy_(grad)
                optimizer.take_step()
            ends.append(optimizer.state[twin].get("master", twin))
        if not (gap := float((ends[0] - ends[1]).abs().max())) <= TOLERANCE * ends[1].abs().max():
            raise ArithmeticError(f"its step is {gap:.2g} from torch's.")
    except BaseException:
        _tried.discard(key)
        raise
