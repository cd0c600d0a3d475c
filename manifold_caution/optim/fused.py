"""The loop of the optimizers whose update rule a fused kernel can run."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from .._arguments import require
from .._private import foreach, not_compiled
from .._settings import geometry_settings
from ..caution import Mask
from ..kernels import Rule, parse_fused
from ..manifolds.linalg import from_real_view
from ..weights import masters
from ..weights.layouts import Layout
from ..weights.weight import Weight
from .base import Closure, Group, ManifoldOptimizer, MaskCounts, Ready
from .invariance import invariant_layout, invariant_step
from .plans import step_in_kernels
from .steps import (
    State,
    StepGenerator,
    Tensors,
    chunks,
    flat_step,
    real_views,
    run_steps,
    takes_flat_step,
)
from .weight_step import WeightStep


class Batch(NamedTuple):
    """Weights that have one group, one geometry and one count of steps."""

    group: Group
    mask: Mask
    weights: list[Weight]
    states: list[State]
    rule: Rule
    step_size: float
    decay: float
    tests_invariance: bool
    """Whether each step tests them for scale invariance, as AdamP's does."""

    def part(self, indices: list[int]) -> "Batch":
        return self._replace(
            weights=[self.weights[k] for k in indices], states=[self.states[k] for k in indices]
        )


def with_caution(mask: Mask, caution: bool | None) -> Mask:
    """Return the mask after timm's flag, which turns it on or off unless it is None."""
    if caution is None:
        return mask
    return (mask or "tangent") if caution else None


class FusedOptimizer(ManifoldOptimizer):
    """A `Rule` for the update, run by a kernel where one fits and by plain torch elsewhere."""

    _buffer_names: tuple[str, ...]
    _finds_invariance = False
    """Whether plain weights get AdamP's test."""
    _kept_on_loading = ("fused",)

    def _count(self, states: list[State]) -> list[int]:
        """Count a step for each weight, and return the counts, if the rule depends on them."""
        return [0] * len(states)

    def _rule(self, group: Group, count: int) -> tuple[Rule, float, float]:
        """Return a step's rule, its length and its share of decay."""
        raise NotImplementedError

    def _parse_group(self, group: Group) -> None:
        group["mask"] = with_caution(group["mask"], group.pop("caution", None))
        super()._parse_group(group)
        group["fused"] = parse_fused(group["fused"])
        for name in ("lr", "eps", "weight_decay", "delta", "wd_ratio"):
            value = group.get(name, 0)
            require(0 <= value < float("inf"), name, value, "zero or positive")

    @not_compiled
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, after calling `closure` if there is one, and return its loss."""
        loss = self._evaluate(closure)
        with geometry_settings():
            ready, curvatures = self._ready(), self._curvatures()
            rounds = [ready]
            if curvatures.trained:  # which are stepped after their points
                curvatures.complete_gradients()
                points = [entry for entry in ready if entry.weight.param not in curvatures]
                rounds = [points, [entry for entry in ready if entry.weight.param in curvatures]]
            mask_counts: list[MaskCounts] = []
            for entries in rounds:
                left = [part for b in self._batches(entries) for part in self._fuse(b, mask_counts)]
                mask_counts += run_steps(map(self._torch_step, left))
            self._follow(curvatures)
        self._mask_counts = mask_counts
        return loss

    def _batches(self, entries: list[Ready]) -> Iterator[Batch]:
        states = [self.state[entry.weight.param] for entry in entries]
        found = defaultdict(list)
        for (group, weight, mask), state, count in zip(
            entries, states, self._count(states), strict=True
        ):
            param = weight.param
            is_matrix = param.ndim > 1 and param.numel() > 0
            tests_invariance = self._finds_invariance and weight.is_flat and is_matrix
            any_shape = not tests_invariance and takes_flat_step(weight, mask)
            key = id(group), count, tests_invariance, weight.batch_key(mask, any_shape)
            found[key].append((group, weight, mask, state))
        for (_, count, tests_invariance, _), members in found.items():
            groups, weights, chosen, states = map(list, zip(*members, strict=True))
            yield Batch(
                groups[0],
                chosen[0],
                weights,
                states,
                *self._rule(groups[0], count),
                tests_invariance,
            )

    def _tensors(self, batch: Batch) -> list[Tensors]:
        """Return the values, the gradients and each kind of buffer."""
        values = masters.values_of(batch.weights, batch.states)
        grads = masters.gradients_of(batch.weights)
        columns: list[Tensors] = [
            values,
            foreach.neg(grads) if batch.group.get("maximize") else grads,
        ]
        maxima = ["max_exp_avg_sq"] if batch.group.get("amsgrad") else []
        for name in (*self._buffer_names, *maxima):
            for state, value in zip(batch.states, values, strict=True):
                if name not in state:
                    state[name] = torch.zeros_like(value)
                elif state[name].dtype is not value.dtype:
                    state[name] = state[name].to(value)  # the model was cast between two steps
            columns.append([state[name] for state in batch.states])
        return columns

    def _fuse(self, batch: Batch, mask_counts: list[MaskCounts]) -> Iterator[Batch]:
        """Step what the kernels can, and yield the rest in chunks."""
        group, first, left = batch.group, batch.weights[0], []
        invariance = group if batch.tests_invariance else None
        fusable = batch.step_size and not group.get("amsgrad") and first.backend(group["fused"])
        # A half-precision weight's gradient is widened, which takes memory.
        at_once = fusable and not masters.has_master(first) and not group.get("maximize")
        sizes = (0 if at_once else weight.param.numel() for weight in batch.weights)
        for part in map(batch.part, chunks(range(len(batch.weights)), sizes)):
            if not fusable:
                yield part
                continue
            values, grads, *buffers = self._tensors(part)
            rows = list(zip(values, grads, buffers[0], buffers[-1], strict=True))
            done, counts = step_in_kernels(
                first,
                batch.mask,
                rows,
                batch.rule,
                batch.step_size,
                batch.decay,
                group["fused"],
                invariance,
            )
            if done:
                stepped = part.part(done)
                masters.write_back(stepped.weights, [values[k] for k in done], stepped.states, True)
                if batch.mask is not None:
                    mask_counts.append((stepped.weights, counts))
            left = sorted(set(range(len(rows))).difference(done))
            yield from map(part.part, chunks(left, (values[k].numel() for k in left)))

    def _torch_step(self, batch: Batch) -> tuple[list[Weight], Layout, StepGenerator]:
        first = batch.weights[0]
        layout = (
            invariant_layout(first, batch.mask)
            if batch.tests_invariance
            else first.layout(batch.mask)
        )
        return batch.weights, layout, self._take(batch, layout)

    def _take(self, batch: Batch, layout: Layout) -> StepGenerator:
        group, mask, weights, states, rule, step_size, decay, tests_invariance = batch
        columns = self._tensors(batch)
        values, grads, *buffers = ([layout.stored(t) for t in column] for column in columns)
        counts, first = None, weights[0]
        if tests_invariance or takes_flat_step(first, mask):
            updates = propose(rule, grads, *buffers)
            if step_size and tests_invariance:
                counts = yield from invariant_step(
                    layout, mask, values, updates, grads, step_size, decay, group
                )
            elif step_size:
                counts = yield from flat_step(values, updates, grads, mask, step_size, decay)
        else:
            step = WeightStep(weights, layout, mask, states, values, grads)
            updates = propose(rule, step.tangent_gradients(), *buffers)
            if step_size:
                direction = step.direction(updates, buffers[-1] if len(buffers) > 1 else None)
                counts = yield from step.take(values, direction, step_size, decay)
            for state, kept in zip(states, step.warm_starts(), strict=True):
                state.update(kept)
        masters.write_back(weights, list(columns[0]), states, moved=bool(step_size))
        return counts


def propose(
    rule: Rule, grads: Tensors, firsts: Tensors, seconds: Tensors = (), maxima: Tensors = ()
) -> Tensors:
    """Feed `grads` to the buffers and return the updates. `maxima` are AMSGrad's running maxima."""
    foreach.mul_(firsts, rule.beta1)
    foreach.add_(firsts, grads, alpha=rule.gain)
    updates = firsts
    if rule.direct:
        updates = foreach.mul(firsts, rule.carry)
        foreach.add_(updates, grads, alpha=rule.direct)
    if not seconds:
        return updates
    # As in torch, real and imaginary parts have second moments of their own.
    real_grads, squares = real_views(grads), real_views(seconds)
    foreach.mul_(squares, rule.beta2)
    foreach.addcmul_(squares, real_grads, real_grads, value=1 - rule.beta2)
    if maxima:
        foreach.maximum_(real_views(maxima), squares)
    roots = foreach.sqrt(real_views(maxima) if maxima else squares)
    foreach.mul_(roots, rule.scale)
    foreach.add_(roots, rule.eps)
    return list(map(from_real_view, foreach.div(real_views(updates), roots), grads))
