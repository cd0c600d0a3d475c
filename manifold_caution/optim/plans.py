"""Describe a batch's step to the fused kernels, and hand it over."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..caution import Mask
from ..kernels import Fused, Plan, Rule, fused_steps, plan
from ..weights.padding import padding_is_mixed
from ..weights.views import View, as_matrix
from ..weights.weight import Weight

KERNEL_MASKS: dict[Mask, int] = {
    None: plan.UNMASKED,
    "tangent": plan.TANGENT,
    "ambient": plan.AMBIENT,
}


def step_in_kernels(
    weight: Weight,
    mask: Mask,
    rows: Sequence[tuple[Tensor, ...]],
    rule: Rule,
    step: float,
    decay: float,
    fused: Fused,
    tested: dict[str, Any] | None = None,
    view: View | None = None,
) -> tuple[list[int], Any]:
    """Step each (x, g, first, second) of the weights that are like `weight`, if a kernel can.

    `tested` holds AdamP's options, if they get its test. `view` replaces the weight's, for some of
    its rows. Return the indices of those that were stepped, and their masks' counts.
    """
    mask = "tangent" if mask == "householder" and weight.is_flat and tested is None else mask
    if (backend := weight.backend(fused)) is None or callable(mask) or mask not in KERNEL_MASKS:
        return [], None
    if padding_is_mixed(weight.view, weight.padding_row, weight.manifold.ndim):
        return [], None
    view, flat = view or weight.view, Plan(plan.FLAT, plan.WHOLE, KERNEL_MASKS[mask], step, decay)
    if tested is not None:
        view, keep = as_matrix(view.shape), tested["keep_norm"]
        described = flat._replace(
            geometry=plan.INVARIANT,
            length=view.seen[1],
            norm=plan.KEEP if keep else plan.DRIFT,
            eps=float(tested["eps"]),
            delta=float(tested["delta"]),
            invariant_decay=0.0 if keep else decay * tested["wd_ratio"],
        )
    elif (sphere := weight.sphere) is not None:
        described = flat._replace(
            geometry=plan.SPHERE,
            length=view.point(weight.manifold.ndim).numel(),
            decay=decay if sphere.drifts else 0.0,
            norm=plan.DRIFT if sphere.drifts else sphere.radius or plan.KEEP,
            feed_tangent=True,
        )
    else:
        return fused_steps(backend, rows, rule, flat, lambda stride: True)
    return fused_steps(
        backend, rows, rule, described, lambda s: view.keeps_runs(s, described.length)
    )
