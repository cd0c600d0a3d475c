"""AdamP's geometry: a plain weight is on spheres for as long as its gradient is tangent to them.

Each row is a sphere if every row is nearly orthogonal to its gradient. Failing that, the whole
matrix is tried as one sphere. Failing that too, the space is flat. The result stays on the device,
so that a step never waits for it.
"""

import math

import torch
from torch import Tensor

from .._private import foreach
from ..caution import CautiousStep, Mask, masks
from ..manifolds import Euclidean, Sphere
from ..manifolds.linalg import dot, nonzero, real_view
from ..weights.layouts import Layout, layout_by_rows, whole_layout
from ..weights.views import as_matrix
from ..weights.weight import Weight
from .steps import StepGenerator, Tensors
from .weight_step import Stack

_NEED_AXES = ("householder", "vector")


def invariant_layout(weight: Weight, mask: Mask) -> Layout:
    view = as_matrix(weight.param.shape)
    if mask in _NEED_AXES or callable(mask):
        return whole_layout(weight.param, view)
    return layout_by_rows(weight.param, view, 1)


def invariant_step(
    layout: Layout,
    mask: Mask,
    values: Tensors,
    updates: Tensors,
    grads: Tensors,
    step_size: float,
    decay: float,
    options: dict,
) -> StepGenerator:
    """Step a stack of matrices in place. A sum over a whole matrix is yielded to be completed."""
    stack, eps = Stack(layout, len(values)), options["eps"]
    x, u, g = map(stack.see, (values, updates, grads))

    def is_orthogonal(xx: Tensor, xg: Tensor, gg: Tensor, n: int) -> Tensor:
        cosine = xg.abs() / (xx.sqrt().clamp_min(eps) * gg.sqrt().clamp_min(eps))
        return cosine < options["delta"] / math.sqrt(n)

    def over_rows(terms: Tensor) -> Tensor:
        return terms.sum(-2, keepdim=True)

    rows = torch.stack([dot(x, x, 1), dot(x, g, 1), dot(g, g, 1), dot(x, u, 1)])
    failures = ~is_orthogonal(rows[0], rows[1], rows[2], x.shape[-1])
    whole = yield over_rows(torch.cat([rows, failures[None].to(rows.dtype)]))
    by_rows = whole[4] == 0
    found = by_rows | is_orthogonal(whole[0], whole[1], whole[2], layout.param.numel())
    xx, xg, _, xu = torch.where(by_rows, rows, whole[:4])
    inverse = nonzero((xx.sqrt() + eps) ** 2) ** -1

    def tangent(v: Tensor, xv: Tensor) -> Tensor:
        return torch.addcmul(v, x, torch.where(found, xv * inverse, 0), value=-1)

    if mask in _NEED_AXES:  # whose axes depend on the test's result, so this waits for the device
        manifold = Sphere(None, 1 if by_rows else 2) if found else Euclidean()
        cautious = CautiousStep(manifold.at(x), mask)
        direction, counts = cautious.direction(u, g), cautious.counts
    elif mask is None:
        direction, counts = tangent(u, xu), None
    else:
        direction = tangent(u, xu)
        a, b = (u, g) if mask == "ambient" else (direction, tangent(g, xg))
        vote = masks.by_choice(mask, real_view(a), real_view(b), int(stack.is_stacked))
        direction = masks.weighted(direction, vote.keep)
        along = dot(x, direction, 1)
        sums = yield torch.cat([vote.counts.reshape(2, *found.shape), over_rows(along)[None]])
        counts = sums[:2]
        direction = tangent(direction, torch.where(by_rows, along, sums[2])) * masks.alpha(counts)
    moved = x.add(direction, alpha=-step_size)
    if decay:
        ratio, share = 0.0 if options["keep_norm"] else options["wd_ratio"], found.to(xx.dtype)
        moved.addcmul_(x, share * ratio + (1 - share), value=-decay)
    if options["keep_norm"]:
        squares = dot(moved, moved, 1)
        squares = nonzero(torch.where(by_rows, squares, (yield over_rows(squares))))
        # Written so that a square that overflows gives NaN, and not zero.
        moved *= torch.where(found, xx.sqrt() * squares.sqrt() / squares, 1)
    foreach.copy_(values, stack.store(moved))
    return counts
