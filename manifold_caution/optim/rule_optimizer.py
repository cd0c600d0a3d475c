"""`RuleOptimizer`: a `Rule` with the cautious step."""

import copy
import dataclasses
from collections import defaultdict
from collections.abc import Iterator
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .._arguments import require
from .._private import foreach
from ..batches import Batch, Fused, FusedChoice, Method, Stack, make_stacks, parse_fused
from ..batches.trial import LR
from ..caution import MaskChoice, Rule, State
from ..kernels import plan
from ..kernels.plan import Rates
from ..weights.layouts import Summing
from ..weights.weight import Group
from .base import ManifoldOptimizer
from .invariance import InvariantStep
from .step import MaskCounts, Step, run_steps

_RESERVED = ("params", "lr", "weight_decay", "mask", "maximize", "fused", "caution", "manifold")


class RuleOptimizer(ManifoldOptimizer):
    """The cautious step with an update rule of your own.

    Args:
        rule: A `Rule`. If it is a dataclass, each group has its fields as options, which start
            with the rule's values.
        weight_decay: Decoupled. It does nothing under a hard constraint.
        mask: As for `CautiousManifold`, whose own mask wins.
    """

    rule: Rule
    _tests_invariance = False
    """Whether plain weights get AdamP's test."""
    _kept_on_loading = ("fused",)

    def __init__(
        self,
        params: Any,
        rule: Rule,
        lr: float | Tensor = 1e-3,
        weight_decay: float = 0.0,
        *,
        mask: MaskChoice = "tangent",
    ) -> None:
        require(isinstance(rule, Rule), "rule", rule, "an instance of a subclass of Rule")
        self.rule, fields = rule, {name: getattr(rule, name) for name in _fields(type(rule))}
        fits = not isinstance(rule.buffers, str)
        require(fits, "buffers", rule.buffers, f"a tuple of names, such as ({rule.buffers!r},)")
        for name in fields.keys() & _RESERVED:
            raise ValueError(
                f"{type(rule).__name__} has a field {name!r}, which is an option of the optimizer "
                "itself. Give the field another name."
            )
        self._start(params, {"lr": lr, "weight_decay": weight_decay, "mask": mask} | fields)

    def _start(self, params: Any, defaults: Group, fused: FusedChoice = None) -> None:
        super().__init__(params, defaults | {"fused": fused})

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"rule": self.rule}

    def _parse_group(self, group: Group) -> None:
        group["mask"] = with_caution(group["mask"], group.pop("caution", None))
        super()._parse_group(group)
        group["fused"] = parse_fused(group["fused"])
        for name in ("lr", "weight_decay", *("eps", "delta", "wd_ratio") * self._tests_invariance):
            value = group[name]
            if not isinstance(value, Tensor) or value.is_cpu:  # reading any other would wait
                require(0 <= value < float("inf"), name, value, "zero or positive")
        self._rule(group).check()

    def _rule(self, group: Group) -> Rule:
        rule = copy.copy(self.rule)
        vars(rule).update((name, group[name]) for name in _fields(type(rule)) if name in group)
        return rule

    def _method(self, group: Group) -> Method:
        rule, keep_norm = self._rule(group), bool(group.get("keep_norm"))
        kind = (
            None if rule.averages() is None else plan.ADAM if rule.counts_steps else plan.MOMENTUM
        )
        return Method(kind, group["fused"], rule.is_entrywise, self._tests_invariance, keep_norm)

    def _twin(self, group: Group, param: Tensor, fused: bool) -> ManifoldOptimizer:
        twin = object.__new__(RuleOptimizer)
        twin.rule, twin._tests_invariance = self.rule, self._tests_invariance
        options = {key: v for key, v in group.items() if key not in ("params", "param_names")}
        options |= {"lr": LR, "weight_decay": 0.1, "eps": 1e-3, "delta": 0.1}
        twin._start([param], options, fused and group["fused"])
        return twin

    def _step_batches(self, batches: list[Batch]) -> list[MaskCounts]:
        return run_steps(step for batch in batches for step in self._steps(batch))

    def _steps(self, batch: Batch) -> Iterator[tuple[Batch, Summing[Any]]]:
        group, rule = batch.group, self._rule(batch.group)
        decay = self._decay(batch) * rule.decay_gain
        states = [self.state[param] for param in batch.params]
        if isinstance(batch, Fused):
            share = 0.0 if group.get("keep_norm") else group.get("wd_ratio", 0.0)
            test = map(float, (group.get("eps", 0), group.get("delta", 0), share))
            yield batch, batch.step(rule, states, Rates(group["lr"], decay, *test))
            return
        assert isinstance(batch, Stack)
        method = Method(stacks=rule.is_entrywise, tests_invariance=self._tests_invariance)
        kind = InvariantStep if method.tests(batch.weights[0]) else Step
        for stack in _by_count(batch, states, method) if rule.counts_steps else [batch]:
            grads = stack.gradients()
            grads = foreach.neg(grads) if group.get("maximize") else grads
            step = kind(
                stack, states if stack is batch else [self.state[w.param] for w in stack.weights]
            )
            yield stack, step.take(rule, grads, float(group["lr"]), decay)


@cache
def _fields(kind: Any) -> list[str]:
    fields = dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ()
    return [field.name for field in fields if field.init]


def _by_count(stack: Stack, states: list[State], method: Method) -> list[Stack]:
    """Count a step for each weight, and split the stack if some have missed one."""
    # torch's form, on the host so that reading it never waits for a device.
    for state in states:
        step = state.get("step", 0)
        if not (isinstance(step, Tensor) and step.is_cpu and step.dtype is torch.float32):
            state["step"] = torch.tensor(float(step), dtype=torch.float32, device="cpu")
    counts = [state["step"] for state in states]
    foreach.add_(counts, torch.ones_like(counts[0]), alpha=1)
    found: dict[float, dict] = defaultdict(dict)
    for weight, count in zip(stack.weights, map(Tensor.item, counts), strict=True):
        found[count][weight] = stack.mask
    if len(found) == 1:
        return [stack]
    return [part for masks in found.values() for part in make_stacks(stack.group, masks, method)]


def with_caution(mask: MaskChoice, caution: bool | None) -> MaskChoice:
    """Return the mask after timm's flag, which turns it on or off unless it is None."""
    if caution is None:
        return mask
    return (mask or "tangent") if caution else None
