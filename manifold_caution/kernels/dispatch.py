"""Hand steps to the backend for their device, if the tensors are in a form that it takes."""

from collections.abc import Callable, Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from .._arguments import choose
from .plan import STEPPED, Plan, Rule

Fused = bool | Literal["triton"] | None
"""False turns the kernels off, and "triton" adds those for CUDA. True and None are the default."""

_PLAIN = (Tensor, torch.nn.Parameter)


def parse_fused(fused: Any) -> Fused:
    if fused is None or isinstance(fused, bool | int | np.bool_):
        return fused if fused is None else bool(fused)
    choose("value of fused, besides True and False:", fused, ["triton"])
    return "triton"


@cache
def backend(name: str) -> ModuleType:
    """Import on first use: Numba and Triton are slow to load."""
    return import_module(f".{name}", __package__)


def backend_for(device: torch.device, dtype: torch.dtype, fused: Fused) -> str | None:
    if fused is not False and device.type == "cpu" and dtype in (torch.float32, torch.float64):
        return "cpu"
    return (
        "cuda" if fused == "triton" and device.type == "cuda" and dtype == torch.float32 else None
    )


def fused_steps(
    name: str,
    rows: Sequence[tuple[Tensor, ...]],
    rule: Rule,
    plan: Plan,
    suits: Callable[[tuple], bool],
) -> tuple[list[int], Any]:
    """Step each (x, g, first, second) in place. Return the indices of those done, and their counts.

    `suits(strides)` says whether each point is in one piece in memory. Either all that another
    optimizer has stepped are done, or none.
    """
    ordered = {k: found for k, row in enumerate(rows) if (found := _in_one_order(row, suits))}
    if not ordered or (rule.kind == STEPPED and len(ordered) < len(rows)):
        return [], None
    if (counts := backend(name).step(list(ordered.values()), rule, plan)) is None:
        return [], None
    # The kernel wrote behind autograd's back, which must still notice a changed weight.
    written = 2 if rule.kind == STEPPED else 0
    torch.autograd.graph.increment_version([row[written] for row in ordered.values()])
    return list(ordered), counts


def _in_one_order(
    row: tuple[Tensor, ...], suits: Callable[[tuple], bool]
) -> tuple[Tensor, ...] | None:
    """Return the tensors if each fills a block of memory in one order, as a kernel assumes."""
    x, g, first, second = row
    shape, dtype, device = x.shape, x.dtype, x.get_device()
    for t in row:
        is_plain = type(t) in _PLAIN or type(t).__torch_dispatch__ is Tensor.__torch_dispatch__
        if not is_plain or t.dtype is not dtype or t.shape != shape or t.get_device() != device:
            return None
    strides = x.stride()
    if not x.numel() or not (x.is_contiguous() or _is_dense(shape, strides)) or not suits(strides):
        return None
    if not (x.data_ptr() and _same_order(first, x) and _same_order(second, x)):
        return None
    # Autograd may hand over a negation that it has put off, or zeros that have no memory.
    if _same_order(g, x) and g.data_ptr() and not g.is_neg():
        return row
    return x, torch.empty_like(x).copy_(g), first, second


def _same_order(a: Tensor, b: Tensor) -> bool:
    return (a.is_contiguous() and b.is_contiguous()) or a.stride() == b.stride()


def _is_dense(shape: tuple[int, ...], strides: tuple[int, ...]) -> bool:
    expected = 1
    for stride, length in sorted(zip(strides, shape, strict=True)):
        if length > 1 and stride != expected:
            return False
        expected *= length
    return True
