"""Describe a batch's step to the fused kernels, and hand it over."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..caution import Mask
from ..kernels import Fused, Plan, Rule, fused_steps, plan
from ..manifolds import KernelForm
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
    step_size: float,
    decay: float,
    fused: Fused,
    invariance: dict[str, Any] | None = None,
    view: View | None = None,
) -> tuple[list[int], Any]:
    """Step each (x, g, first, second) of the weights that are like `weight`, if a kernel can.

    `invariance` holds AdamP's options, if they get its test. `view` replaces the weight's, for some
    of its rows. Return the indices of those that were stepped, and their masks' counts.
    """
    mask = "tangent" if mask == "householder" and weight.is_flat and invariance is None else mask
    if (backend := weight.backend(fused)) is None or callable(mask) or mask not in KERNEL_MASKS:
        return [], None
    if padding_is_mixed(weight.view, weight.padding_row, weight.manifold.ndim):
        return [], None
    view = view or weight.view
    described = Plan(plan.FLAT, 1, KERNEL_MASKS[mask], step_size, decay)
    if invariance is not None:
        view, keep = as_matrix(view.shape), invariance["keep_norm"]
        described = described._replace(
            geometry=plan.INVARIANT,
            length=view.seen[1],
            norm_rule=plan.KEEP if keep else plan.DRIFT,
            eps=float(invariance["eps"]),
            delta=float(invariance["delta"]),
            invariant_decay=0.0 if keep else decay * invariance["wd_ratio"],
        )
    elif (sphere := weight.sphere) is not None:
        described = described._replace(
            geometry=plan.SPHERE,
            length=view.point(weight.manifold.ndim).numel(),
            decay=decay if sphere.drifts else 0.0,
            norm_rule=_norm_rule(sphere),
            radius=sphere.radius or 1.0,
            feed_tangent=True,
        )

    def suits(strides: tuple[int, ...]) -> bool:
        return described.geometry == plan.FLAT or view.keeps_runs(strides, described.length)

    return fused_steps(backend, rows, rule, described, suits)


def _norm_rule(sphere: KernelForm) -> int:
    if sphere.drifts:
        return plan.DRIFT
    return plan.KEEP if sphere.radius is None else plan.RESTORE
