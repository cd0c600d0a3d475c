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
from ..weights import masters
from ..weights.layouts import Summing
from ..weights.weight import Group
from .base import ManifoldOptimizer
from .invariance import InvariantStep
from .step import Outcomes, RelativeStep, Step, run_steps, start_state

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
        method = Method(kind, group["fused"], rule.is_entrywise, self._tests_invariance, keep_norm)
        if group.get("cautious_decay") and group["weight_decay"]:
            method = method._replace(kernel_rule=None)
        return method._replace(is_relative=bool(group.get("relative")))

    def _step_kind(self, group: Group, stack: Stack) -> type[Step]:
        if Method(tests_invariance=self._tests_invariance).tests(stack.weights[0]):
            return InvariantStep
        return RelativeStep if group.get("relative") else Step

    def _twin(self, group: Group, param: Tensor, fused: bool) -> ManifoldOptimizer:
        twin = object.__new__(RuleOptimizer)
        twin.rule, twin._tests_invariance = self._rule(group), self._tests_invariance
        options = {key: v for key, v in group.items() if key not in ("params", "param_names")}
        options |= {name: getattr(twin.rule, name) for name in _fields(type(twin.rule))}
        options |= {"lr": LR, "weight_decay": 0.1, "eps": 1e-3, "delta": 0.1}
        twin._start([param], options, fused and group["fused"])
        return twin

    def _step_batches(self, batches: list[Batch]) -> Outcomes:
        return run_steps(step for batch in batches for step in self._steps(batch))

    def _steps(self, batch: Batch) -> Iterator[tuple[Batch, Summing[Any]]]:
        group = self._options(batch.group, batch.weights[0])
        decay = self._decay(batch) * (rule := self._rule(group)).decay_gain
        states = [self.state[param] for param in batch.params]
        if isinstance(batch, Fused):
            share = 0.0 if group.get("keep_norm") else group.get("wd_ratio", 0.0)
            test = map(float, (group.get("eps", 0), group.get("delta", 0), share))
            yield batch, batch.step(rule, states, Rates(group["lr"], decay, *test))
            return
        assert isinstance(batch, Stack)
        for stack in (
            _by_count(batch, states, self._method(group)) if rule.counts_steps else [batch]
        ):
            own = states if stack is batch else [self.state[w.param] for w in stack.weights]
            values, grads = masters.values_of(stack.weights, own), stack.gradients()
            grads = foreach.neg(grads) if group.get("maximize") else grads
            start_state(rule, values, own)
            stack.fetch(values, grads, *([state[name] for state in own] for name in rule.buffers))
            step = self._step_kind(group, stack)(stack, own, values)
            cautious_decay = bool(group.get("cautious_decay"))
            yield stack, step.take(rule, grads, float(group["lr"]), decay, cautious_decay)
            del step, grads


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


def if_set(**flags: bool) -> Group:
    """Return the options that are on. A distributed checkpoint must have every key of a group."""
    return {name: True for name, value in flags.items() if value}


def with_caution(mask: MaskChoice, caution: bool | None) -> MaskChoice:
    """Return the mask after timm's flag, which turns it on or off unless it is None."""
    if caution is None:
        return mask
    return (mask or "tangent") if caution else None
