"""The loop of the optimizers whose update rule a fused kernel can run."""

from typing import Any

import torch
from torch import Tensor

from .._arguments import require
from ..caution import Mask
from ..kernels import Counts, Rule, fused_step, plan
from ..manifolds.linalg import from_real_view, real_view
from .base import Closure, Group, ManifoldOptimizer
from .invariance import invariant_step
from .weight import Move, State, Weight


class FusedOptimizer(ManifoldOptimizer):
    """A `Rule` for the update, run by a kernel where one fits and by plain torch elsewhere."""

    _buffer_names: tuple[str, ...]
    _finds_invariance = False
    """Whether plain weights get AdamP's test."""

    def _advance(self, group: Group, state: State) -> tuple[Rule, float, float]:
        """Count a step, and return its rule, its length and its share of decay."""
        raise NotImplementedError

    def _parse_group(self, group: Group) -> None:
        caution = group.pop("caution", None)  # timm's flag
        if caution is not None:
            group["mask"] = (group["mask"] or "tangent") if caution else None
        super()._parse_group(group)
        for name in ("lr", "eps", "weight_decay", "delta", "wd_ratio"):
            value = group.get(name, 0)
            require(0 <= value < float("inf"), name, value, "zero or positive")

    @torch._disable_dynamo
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, after calling `closure` if there is one, and return its loss."""
        loss = self._evaluate(closure)
        with self._full_precision():
            ready, curvatures = self._ready(), self._curvatures()
            if curvatures.trained:
                curvatures.complete_gradients()
                ready.sort(key=lambda entry: entry[1].param in curvatures)  # after their points
            found = [self._step_weight(*entry) for entry in ready]
            self._follow(curvatures)
        self._counts = tuple(counts for counts in found if counts is not None)
        return loss

    def _step_weight(self, group: Group, weight: Weight, mask: Mask) -> Counts | None:
        state = self.state[weight.param]
        value, grad = weight.value(state), weight.gradient()
        if group.get("maximize"):
            grad = -grad
        names = self._buffer_names + ("max_exp_avg_sq",) * bool(group.get("amsgrad"))
        for name in names:
            if name not in state:
                state[name] = torch.zeros_like(value)
            elif state[name].dtype != value.dtype:
                state[name] = state[name].to(value)  # the model was cast between two steps
        buffers = [state[name] for name in names]
        rule, step, decay = self._advance(group, state)
        tested = self._finds_invariance and weight.is_flat and value.ndim > 1 and value.numel() > 0
        counts = None
        described = _describe(group, weight, mask, step, decay, tested)
        if described is not None and step and len(buffers) <= 2:
            tensors = [value, grad, buffers[0], buffers[-1]]
            counts = fused_step(tensors, rule, described, group["fused"])
        if counts is None and tested:
            update = propose(rule, grad, *buffers)
            if step:
                counts = invariant_step(weight, mask, (value, grad, update), step, decay, group)
        elif counts is None:
            move = Move(weight, mask, state, value, grad)
            update = propose(rule, grad if weight.is_flat else move.tangent_gradient(), *buffers)
            if step:
                direction = move.direction(update, buffers[-1] if len(buffers) > 1 else None)
                value.copy_(move.arrival(direction * -step, decay))
            state.update(move.warm_starts)
            counts = move.step.counts
        weight.publish(value, state, moved=bool(step))
        return None if mask is None else counts


def _describe(
    group: Group, weight: Weight, mask: Mask, step: float, decay: float, tested: bool
) -> plan.Plan | None:
    described = weight.plan(mask, step, decay)
    if described is None or not tested:
        return described
    if mask == "householder":
        return None
    keep = group["keep_norm"]
    return described._replace(
        geometry=plan.INVARIANT,
        length=weight.param.shape[1:].numel(),
        norm=plan.KEEP if keep else plan.DRIFT,
        eps=float(group["eps"]),
        delta=float(group["delta"]),
        invariant_decay=0.0 if keep else decay * group["wd_ratio"],
    )


def propose(
    rule: Rule,
    grad: Tensor,
    first: Tensor,
    second: Tensor | None = None,
    peak: Tensor | None = None,
) -> Tensor:
    """Feed `grad` to the buffers and return the update. `peak` is AMSGrad's running maximum."""
    first.mul_(rule.beta1).add_(grad, alpha=rule.gain)
    update = (first * rule.carry).add_(grad, alpha=rule.direct) if rule.direct else first
    if second is None:
        return update
    # As in torch, real and imaginary parts have second moments of their own.
    g, square = real_view(grad), real_view(second)
    square.mul_(rule.beta2).addcmul_(g, g, value=1 - rule.beta2)
    if peak is not None:
        square = real_view(peak).copy_(torch.maximum(real_view(peak), square))
    ratio = real_view(update) / square.sqrt().mul_(rule.scale).add_(rule.eps)
    return from_real_view(ratio, grad)
