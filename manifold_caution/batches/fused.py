"""Weights that one kernel steps together, and the addresses of their tensors."""

from collections import defaultdict
from collections.abc import Sequence
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._private import foreach
from .._settings import is_capturing
from ..caution import Averages, Mask, Rule, State
from ..kernels import plan
from ..kernels.plan import Addresses, Outcome, Rates, Recipe, Target
from ..manifolds.linalg import working_dtype
from ..weights import masters
from ..weights.layouts import Summing, is_sharded, shards_of
from ..weights.weight import Group, Weight
from .stack import Batch, Stack, Tensors
from .targets import forms, have_forms, is_like

NUMBA, TRITON = "cpu", "cuda"


@cache
def backend(name: str) -> ModuleType:
    """Import on first use: Numba and Triton are slow to load."""
    return import_module(f"..kernels.{name}", __package__)


def _addresses(tensors: Tensors) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


class Fused(Batch):
    """Weights of one group, mask, dtype and device, and their kernel.

    Only the weights are held, so that a state or a gradient that is dropped frees its memory. Each
    step reads the addresses of the others again.
    """

    stacks: Sequence[Stack] = ()
    """For `Cautious`, those of the weights whose gradients it must project."""

    def __init__(
        self, group: Group, mask: Mask, targets: dict[Weight, Target], name: str, rule: int
    ) -> None:
        super().__init__(group, mask, list(targets), shards_of(next(iter(targets)).param))
        param, self.is_triton = self.params[0], name == TRITON
        self._layout = self.weights[0].layout(None)  # they all have its placements
        self._curved = [weight for weight in self.weights if not weight.is_flat]
        self._hyperbolic: dict[Any, list[int]] = defaultdict(list)
        for index, weight in enumerate(self.weights):
            if weight.under_a_metric:
                self._hyperbolic[weight.manifold.geometry.base].append(index)
        # Triton's kernel reads and writes half precision itself, unless another optimizer steps.
        is_narrow = all(p.grad is not None and p.grad.dtype is param.dtype for p in self.params)
        is_native = self.is_triton and rule != plan.STEPPED and is_narrow
        self._dtype = param.dtype if is_native else working_dtype(param.dtype)
        compares = plan.TANGENT if mask.compares_tangents else plan.AMBIENT
        recipe = Recipe(rule, compares if mask.votes else plan.UNMASKED, self._dtype, param.device)
        models = self.stored(self.params)
        self._forms = [(self._dtype, *form[1:]) for form in forms(models)]
        likely = Addresses(*[_addresses(models)] * len(Addresses._fields))
        self._targets, self._recipe = list(targets.values()), recipe
        self.kernel = backend(name).Kernel(self._targets, recipe, likely)
        self._checked: Any = None
        """The addresses and the identities of the state's tensors, when they were last checked."""

    def stored(self, tensors: Tensors) -> Tensors:
        return list(map(self._layout.stored, tensors)) if is_sharded(self.params[0]) else tensors

    def step(self, rule: Rule, states: list[State], rates: Rates) -> Summing[Outcome]:
        """Take the whole step."""
        averages, is_widened = rule.averages(), self._dtype != self.params[0].dtype
        assert averages is not None
        extras = ["step"] * rule.counts_steps + ["master"] * masters.has_master(self.weights[0])
        state = self._find_state([*rule.buffers, *extras], states)
        values = masters.values_of(self.weights, states) if is_widened else self.params
        grads = self.gradients()
        grads = foreach.neg(grads) if self.group.get("maximize") else grads
        shown = _addresses(self.stored(values))
        buffers = state[rule.buffers[0]], state[rule.buffers[-1]]
        addresses = Addresses(
            state.get("master", shown), _addresses(grads), *buffers, shown, state.get("step", shown)
        )
        for manifold, members in self._hyperbolic.items():
            self.kernel.set_curvature(tuple(members), manifold.k)
        outcome = yield from self._run(addresses, averages, rates, values)
        if is_widened:
            masters.write_back(self.weights, values, states, moved=True)
        return outcome

    def mask_step(
        self, before: Tensors, values: Tensors, grads: Tensors, rates: Rates
    ) -> Summing[Outcome]:
        """Make cautious the step that another optimizer has taken, from `before` to `values`."""
        x, stepped = _addresses(before), _addresses(self.stored(values))
        return self._run(
            Addresses(x, _addresses(grads), stepped, x, x, x), Averages(), rates, values
        )

    def mask_rows(
        self, before: Tensor, rows: Tensor, grad: Tensor, rates: Rates
    ) -> Summing[Outcome]:
        """Do as `mask_step`, for copies of some rows of the one weight, on a CPU."""
        (target,), size = self._targets, rows.numel()
        length = size if target.geometry == plan.FLAT else target.length
        x, g, stepped = (_addresses([tensor]) for tensor in (before, grad, rows))
        addresses = Addresses(x, g, stepped, x, x, x)
        target = target._replace(points=size // length, length=length)
        self.kernel = backend(NUMBA).Kernel([target], self._recipe, addresses)
        return self._run(addresses, Averages(), rates, [rows])

    def _run(
        self, addresses: Addresses, averages: Averages, rates: Rates, written: Tensors
    ) -> Summing[Outcome]:
        lr = rates.lr
        if not (isinstance(lr, Tensor) and self.is_triton and lr.device == written[0].device):
            rates = rates._replace(lr=float(lr))
        outcome = yield from self.kernel.run(addresses, averages, rates)
        # The kernel wrote behind autograd's back, which must still notice a changed weight.
        torch.autograd.graph.increment_version(written)
        for weight in self._curved:
            weight.mark_checked()
        return outcome if self.mask.votes else outcome._replace(counts=None)

    def gradients(self) -> Tensors:
        if self._dtype != self.params[0].dtype:
            return self.readable(super().gradients())
        grads: Any = [param.grad for param in self.params]
        return self.readable(self.stored(grads))

    def readable(self, tensors: Tensors) -> Tensors:
        if have_forms(tensors, self._forms):
            return tensors
        return [
            tensor
            if is_like(tensor, model, self._dtype)
            else torch.empty_like(model, dtype=self._dtype).copy_(tensor.to_dense())
            for tensor, model in zip(tensors, self.stored(self.params), strict=True)
        ]

    def _find_state(self, names: list[str], states: list[State]) -> dict[str, list[int]]:
        """Return the addresses of the state's tensors, which are checked whenever they change."""

        def read() -> tuple[dict[str, list[int]], list]:
            found = {name: [state[name] for state in states] for name in names}
            addresses = {name: _addresses(self.stored(tensors)) for name, tensors in found.items()}
            return addresses, [[*map(id, tensors)] for tensors in found.values()]

        try:
            if read() == self._checked:
                return self._checked[0]
        except (KeyError, TypeError):  # a first step, or a count that was saved as an integer
            pass
        if is_capturing(self.params[0].device):
            raise RuntimeError("The optimizer's state has changed. Take a step before the capture.")
        for name in names:
            tensors: Any = [state.get(name) for state in states]
            is_whole = self._dtype is working_dtype(self._dtype)
            if not (is_whole and name != "step" and have_forms(tensors, self._forms)):
                for weight, state, tensor in zip(self.weights, states, tensors, strict=True):
                    state[name] = self._conformed(name, tensor, weight)
        self._checked = read()
        return self._checked[0]

    def _conformed(self, name: str, tensor: Any, weight: Weight) -> Tensor:
        """Return an entry of a state as the kernel needs it. None stands for its first value."""
        param: Any = weight.param
        dtype, stored = working_dtype(param.dtype), self._layout.stored
        if name == "step":
            return torch.as_tensor(0 if tensor is None else tensor, device=param.device).float()
        if tensor is None and name == "master":
            return masters.first_master(weight)
        if tensor is None:
            return torch.zeros_like(param, dtype=dtype)
        is_placed = not is_sharded(param) or tensor.placements == param.placements
        if is_placed and is_like(stored(tensor), stored(param), dtype):
            return tensor
        return torch.empty_like(param, dtype=dtype).copy_(tensor)
