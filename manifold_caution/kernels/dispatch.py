"""Hand a step to the backend for its device, if the tensors are in a form that it takes."""

from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor

from .plan import STEPPED, Plan, Rule

Counts = Tensor | tuple[float, float]
"""The voters kept by a mask, and all voters."""

_CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


@cache
def backend(name: str) -> ModuleType:
    """Import on first use: Numba and Triton are slow to load."""
    return import_module(f".{name}", __package__)


Fused = bool | Literal["triton"] | None
"""False turns the kernels off, and "triton" adds those for CUDA. True and None are the default."""


def backend_for(x: Tensor, fused: Fused) -> str | None:
    if fused is not False and x.is_cpu and x.dtype in (torch.float32, torch.float64):
        return "cpu"
    return "cuda" if fused == "triton" and x.is_cuda and x.dtype == torch.float32 else None


def fused_step(tensors: list[Tensor], rule: Rule, plan: Plan, fused: Fused) -> Counts | None:
    """Step the detached (x, g, first, second) in place. Return None if no kernel covers them."""
    x = tensors[0]
    name = backend_for(x, fused)
    ordered = _in_memory_order(tensors, plan) if name and x.numel() else None
    counts = None if ordered is None else backend(name).step(ordered, rule, plan)
    if counts is not None:
        # The kernel wrote behind autograd's back, which must still notice a changed weight.
        torch.autograd.graph.increment_version(tensors[2] if rule.kind == STEPPED else x)
    return counts


def _in_memory_order(tensors: list[Tensor], plan: Plan) -> list[Tensor] | None:
    """Return contiguous views that share one order and keep each point in one piece."""
    x, g, *buffers = tensors
    shape, dtype, device = x.shape, x.dtype, x.get_device()
    for t in tensors:
        if (
            type(t) is not Tensor
            or t.dtype is not dtype
            or t.shape != shape
            or t.get_device() != device
        ):
            return None
    if not x.is_contiguous():
        layout = _CHANNELS_LAST.get(x.ndim)
        if layout is None or plan.length % x[0].numel():
            return None
        x, g, *buffers = (t.movedim(1, -1) for t in tensors)
    if not x.is_contiguous() or not (buffers[0].is_contiguous() and buffers[1].is_contiguous()):
        return None
    return [x, g.contiguous(), *buffers]
