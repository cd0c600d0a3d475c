"""The fused step on CUDA, in Triton, for float32.

One program takes one row, and each stage is a launch. Between two stages, one reduction totals
the rows' sums, on the device. Each stage computes the update again, in place of storing it.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..caution import masks
from . import plan as plans
from .plan import Plan, Rule

LONGEST_ROW = 2**16
"""One program loops over a whole row, so a few longer ones would leave most of the device idle."""
PIECE = 4096
"""A tensor that is flat, or one point, is cut into rows of this length."""

MEASURE, PROPOSE, VOTE, APPLY = map(tl.constexpr, range(4))
# The sums kept for each row. M is the masked update; FAILED counts rows that fail AdamP's test.
XX, XG, GG, XU, FAILED, XM, MM, KEPT, VOTERS, SUMS = map(tl.constexpr, range(10))
ADAM, STEPPED = tl.constexpr(plans.ADAM), tl.constexpr(plans.STEPPED)
FLAT, INVARIANT = tl.constexpr(plans.FLAT), tl.constexpr(plans.INVARIANT)
UNMASKED, AMBIENT = tl.constexpr(plans.UNMASKED), tl.constexpr(plans.AMBIENT)
DRIFT, RESTORE = tl.constexpr(plans.DRIFT), tl.constexpr(plans.RESTORE)
MAX_ALPHA = tl.constexpr(masks.MAX_ALPHA)


@triton.jit
def _is_orthogonal(xx, xg, gg, eps, threshold):
    """AdamP's test: whether the gradient is nearly orthogonal to a point."""
    norms = tl.maximum(tl.sqrt_rn(xx), eps) * tl.maximum(tl.sqrt_rn(gg), eps)
    return tl.abs(xg) / norms < threshold


@triton.jit
def stage_kernel(
    x_ptr, g_ptr, first_ptr, second_ptr, sums_ptr, totals_ptr, size, length,
    beta1, gain, carry, direct, beta2, gain2, scale, rule_eps,
    step_size, decay, radius, eps, row_threshold, whole_threshold, invariant_decay,
    STAGE: tl.constexpr, KIND: tl.constexpr, GEOMETRY: tl.constexpr, MASK: tl.constexpr,
    NORM_RULE: tl.constexpr, WHOLE: tl.constexpr, FEED_TANGENT: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    sums = sums_ptr + row * SUMS

    # What the earlier stages found: whether this row is on a sphere, and that sphere's sums.
    by_rows, spherical = tl.full((), not WHOLE, tl.int1), tl.full((), GEOMETRY != FLAT, tl.int1)
    if GEOMETRY == INVARIANT and STAGE > PROPOSE:
        by_rows = tl.load(totals_ptr + FAILED) == 0
        whole = _is_orthogonal(
            tl.load(totals_ptr + XX),
            tl.load(totals_ptr + XG),
            tl.load(totals_ptr + GG),
            eps,
            whole_threshold,
        )
        spherical = by_rows | whole
        decay = tl.where(spherical, invariant_decay, decay)
    xx = tl.where(by_rows, tl.load(sums + XX), tl.load(totals_ptr + XX))
    xg = tl.where(by_rows, tl.load(sums + XG), tl.load(totals_ptr + XG))
    xu = tl.where(by_rows, tl.load(sums + XU), tl.load(totals_ptr + XU))
    root = tl.sqrt_rn(xx)
    radial = spherical & (xx != 0)
    inverse = 1 / tl.where(radial, (root + eps) * (root + eps), 1.0)
    g_radial, u_radial = tl.where(radial, xg * inverse, 0.0), tl.where(radial, xu * inverse, 0.0)

    # The new point is x + shrink·x + move·M ⊙ u⊥.
    shrink, move = -decay, -step_size
    if STAGE == APPLY:
        xm = tl.where(by_rows, tl.load(sums + XM), tl.load(totals_ptr + XM))
        mm = tl.where(by_rows, tl.load(sums + MM), tl.load(totals_ptr + MM))
        if MASK != UNMASKED:
            kept, voters = tl.load(totals_ptr + KEPT), tl.load(totals_ptr + VOTERS)
            move *= tl.minimum(tl.maximum(voters, 1.0) / tl.maximum(kept, 1.0), MAX_ALPHA)
            shrink -= tl.where(radial, move * xm * inverse, 0.0)  # the projection after the mask
        if NORM_RULE != DRIFT:
            square = (1 + shrink) * ((1 + shrink) * xx + 2 * move * xm) + move * move * mm
            restores = spherical & (square != 0)
            square = tl.where(restores, square, 1.0)
            # Written so that a square that overflows gives NaN, and not zero.
            factor = (radius if NORM_RULE == RESTORE else root) * tl.sqrt_rn(square) / square
            shrink = tl.where(restores, (1 + shrink) * factor - 1, shrink)
            move = tl.where(restores, move * factor, move)

    a = tl.zeros((BLOCK,), tl.float32)
    b = tl.zeros((BLOCK,), tl.float32)
    c = tl.zeros((BLOCK,), tl.float32)
    d = tl.zeros((BLOCK,), tl.float32)
    for start in range(0, length, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        at = row * length + columns
        inside = (columns < length) & (at < size)
        x, g = tl.load(x_ptr + at, inside, 0.0), tl.load(g_ptr + at, inside, 0.0)
        u = tl.zeros((BLOCK,), tl.float32)
        if STAGE != MEASURE:
            fed = g - g_radial * x if FEED_TANGENT else g
            first = tl.load(first_ptr + at, inside, 0.0)
            if KIND == STEPPED:
                u = x - first
            else:
                if STAGE == PROPOSE:
                    first = beta1 * first + gain * fed
                    tl.store(first_ptr + at, first, inside)
                u = carry * first + direct * fed
            if KIND == ADAM:
                second = tl.load(second_ptr + at, inside, 1.0)
                if STAGE == PROPOSE:
                    second = beta2 * second + gain2 * fed * fed
                    tl.store(second_ptr + at, second, inside)
                u = u / (tl.sqrt_rn(second) * scale + rule_eps)
        if STAGE <= PROPOSE:
            a, b, c, d = a + x * x, b + x * g, c + g * g, d + x * u
        else:
            masked = u - u_radial * x
            proposed = u if MASK == AMBIENT else masked
            gradient = g if MASK == AMBIENT else g - g_radial * x
            votes = inside & (proposed != 0) & (gradient != 0)
            agrees = (votes & ((proposed > 0) == (gradient > 0))).to(tl.float32)
            if MASK != UNMASKED:
                masked *= agrees  # which keeps a NaN, where a selection would not
            if STAGE == VOTE:
                a = a + x * masked
                b = b + masked * masked
                c = c + agrees
                d = d + votes.to(tl.float32)
            else:
                tl.store(
                    (first_ptr if KIND == STEPPED else x_ptr) + at,
                    x + (shrink * x + move * masked),
                    inside,
                )

    if STAGE == VOTE:
        tl.store(sums + XM, tl.sum(a))
        tl.store(sums + MM, tl.sum(b))
        tl.store(sums + KEPT, tl.sum(c))
        tl.store(sums + VOTERS, tl.sum(d))
    elif STAGE <= PROPOSE:
        tl.store(sums + XU, tl.sum(d))
        # After a measurement these stay as they are, so that every stage feeds the same g⊥.
        if STAGE == MEASURE or not FEED_TANGENT:
            tl.store(sums + XX, tl.sum(a))
            tl.store(sums + XG, tl.sum(b))
            tl.store(sums + GG, tl.sum(c))
        if GEOMETRY == INVARIANT:
            passes = _is_orthogonal(tl.sum(a), tl.sum(b), tl.sum(c), eps, row_threshold)
            tl.store(sums + FAILED, tl.where(passes, 0.0, 1.0))


def launches(size: int, rule: Rule, plan: Plan) -> tuple[int, list[Any], list[dict[str, Any]]]:
    """Return the number of rows, the kernel's scalar arguments, and each launch's constants."""
    whole = plan.geometry != plans.INVARIANT and plan.length == size
    length = PIECE if whole else plan.length
    thresholds = plan.delta / plan.length**0.5, plan.delta / size**0.5
    scalars = [size, length, *rule[1:6], 1 - rule.beta2, rule.scale, rule.eps]
    scalars += [plan.step_size, plan.decay, plan.radius, plan.eps]
    scalars += [*thresholds, plan.invariant_decay]
    feed_tangent = plan.feed_tangent and rule.kind != plans.STEPPED
    shared = {
        "KIND": rule.kind,
        "GEOMETRY": plan.geometry,
        "MASK": plan.mask,
        "NORM_RULE": plan.norm_rule,
        "WHOLE": whole,
        "FEED_TANGENT": feed_tangent,
    }
    shared["BLOCK"] = min(triton.next_power_of_2(length), 1024)
    return (
        -(-size // length),
        scalars,
        [{"STAGE": stage, **shared} for stage in range(int(not feed_tangent), 4)],
    )


def step(batch: list[tuple[Tensor, ...]], rule: Rule, plan: Plan) -> Tensor | None:
    """Take the step on each (x, g, first, second), which share one order. Return the counts."""
    if plan.length > LONGEST_ROW and plan.length != batch[0][0].numel():
        return None
    flat = ([t.detach().as_strided((t.numel(),), (1,)) for t in tensors] for tensors in batch)
    return torch.stack([_step(tensors, rule, plan) for tensors in flat], 1)


def _step(tensors: list[Tensor], rule: Rule, plan: Plan) -> Tensor:
    x = tensors[0]
    if plan.geometry == plans.FLAT:
        plan = plan._replace(length=x.numel())
    rows, scalars, stages = launches(x.numel(), rule, plan)
    sums = x.new_zeros(rows, SUMS.value)
    with torch.cuda.device_of(x):
        for constants in stages:
            totals = sums.sum(0)
            stage_kernel[(rows,)](*tensors, sums, totals, *scalars, **constants)
    return totals[KEPT.value :]
