"""Weights that one kernel steps together: which can be, and the addresses of their tensors."""

from collections.abc import Callable, Sequence
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from .._private import local_shard
from .._settings import is_capturing
from ..caution import Averages, Mask, Rule, State
from ..kernels import plan
from ..kernels.plan import Addresses, Rates, Recipe, Target
from ..manifolds.linalg import working_dtype
from ..weights import masters
from ..weights.layouts import is_sharded, is_split_by_rows, shards_of
from ..weights.padding import padding_is_mixed
from ..weights.views import as_matrix
from ..weights.weight import Group, Weight
from .stack import Stack, Tensors
from .step import Summing

_GEOMETRIES = {"sphere": plan.SPHERE, "ball": plan.BALL, "lorentz": plan.LORENTZ}


def backend(name: str) -> ModuleType:
    """Import on first use: Numba and Triton are slow to load."""
    return import_module(f"..kernels.{name}", __package__)


def forms(tensors: Tensors) -> list[tuple]:
    """Return all that must be known of each tensor before its memory is read by address."""
    return [(t.dtype, t.shape, t.stride(), t.get_device()) for t in tensors]


def target_of(weight: Weight, tests_invariance: bool, keep_norm: bool) -> Target | None:
    """Describe a weight to the kernels, or return None if it is beyond them."""
    param, form = weight.param, weight.kernel_form
    stored = local_shard(param) if is_sharded(param) else param
    if form is None or not _is_ordinary(stored) or not _is_dense(stored):
        return None
    if weight.is_flat and not tests_invariance:
        return Target(plan.FLAT, 1, stored.numel(), whole_size=param.numel())
    view, ndim = (
        (as_matrix(param.shape), 1) if weight.is_flat else (weight.view, weight.manifold.ndim)
    )
    length, row, size = view.point(ndim).numel(), param.shape[1:].numel(), stored.numel()
    stride = view.stride_of_points(param.stride(), length)
    if stride is None or padding_is_mixed(view, weight.padding_row, ndim):
        return None
    target = Target(plan.INVARIANT, size // length, length, stride, whole_size=param.numel())
    if is_sharded(param) and not (is_split_by_rows(param) and param.is_contiguous()):
        return None
    if is_sharded(param) and row % (length * stride):
        if length * stride != param.numel() or row % stride:
            return None
        target = target._replace(points=stride, length=size // stride, spans_shards=True)
    if weight.is_flat:
        return target._replace(norm_rule=plan.KEEP if keep_norm else plan.DRIFT)
    if form.kind not in _GEOMETRIES:
        return None
    target = target._replace(geometry=_GEOMETRIES[form.kind])
    if form.curvature is None:
        held = plan.KEEP if form.radius is None else plan.RESTORE
        return target._replace(
            norm_rule=plan.DRIFT if form.drifts else held, radius=form.radius or 1.0
        )
    if weight.curvatures or masters.has_master(weight):
        return None
    k = float(form.curvature())
    return target._replace(radius=k) if k < 0 or target.geometry == plan.LORENTZ else None


def _is_ordinary(tensor: Tensor) -> bool:
    """Whether a tensor's memory holds its values. A negation may wait, and zeros have none."""
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return False
    is_strided = tensor.layout is torch.strided and not tensor.is_neg()
    return is_strided and bool(tensor.data_ptr() or not tensor.numel())


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.permute(tensor.dim_order()).is_contiguous()


def _is_like(tensor: Tensor, model: Tensor, dtype: torch.dtype) -> bool:
    if not _is_ordinary(tensor) or forms([tensor])[0][::3] != (dtype, model.get_device()):
        return False
    both_contiguous = tensor.is_contiguous() and model.is_contiguous()
    return tensor.shape == model.shape and (both_contiguous or tensor.stride() == model.stride())


def _addresses(tensors: Tensors) -> list[int]:
    return list(map(Tensor.data_ptr, tensors))


class Fused:
    """Weights of one group, mask, dtype and device, and their kernel.

    Only the weights are held, so that a state or a gradient that is dropped frees its memory. Each
    step reads the addresses of the others again.
    """

    stacks: Sequence[Stack] = ()
    """For `Cautious`, those of the weights whose gradients it must project."""

    def __init__(
        self,
        group: Group,
        mask: Mask,
        weights: list[Weight],
        targets: list[Target],
        name: str,
        rule: int,
    ) -> None:
        self.group, self.mask, self.weights = group, mask, weights
        self.params: Tensors = [weight.param for weight in weights]
        param = self.params[0]
        self.shards = shards_of(param)
        self._curved = [weight for weight in weights if not weight.is_flat]
        self.stored: Callable[[Tensors], Tensors] = lambda tensors: tensors
        if is_sharded(param):
            stored = weights[0].layout(None).stored  # they all have its placements
            self.stored = lambda tensors: list(map(stored, tensors))
        self.is_triton = name == "cuda"
        self._keeps_masters = (
            masters.has_master(weights[0]) and self.is_triton and rule != plan.STEPPED
        )
        """Whether the kernel reads and writes half precision itself."""
        self._dtype = param.dtype if self._keeps_masters else working_dtype(param.dtype)
        compares = plan.TANGENT if mask.compares_tangents else plan.AMBIENT
        recipe = Recipe(rule, compares if mask.votes else plan.UNMASKED, self._dtype, param.device)
        models = self.stored(self.params)
        self._forms = [(self._dtype, *form[1:]) for form in forms(models)]
        self.kernel = backend(name).Kernel(targets, recipe, Addresses(*[_addresses(models)] * 6))
        self._state_addresses: dict[str, list[int]] = {}
        self.copies: Tensors = ()
        """For `Cautious`, where the weights are kept while the inner optimizer steps them."""

    def step(self, rule: Rule, states: list[State], rates: Rates) -> Summing[Any]:
        """Take the whole step, and return the masks' counts."""
        averages, is_widened = rule.averages(), self._dtype != self.params[0].dtype
        assert averages is not None
        names = [
            *rule.buffers,
            *["step"] * rule.counts_steps,
            *["master"] * masters.has_master(self.weights[0]),
        ]
        state = self._find_state(names, states)
        values = masters.values_of(self.weights, states) if is_widened else self.params
        grads = self.gradients()
        grads = [-grad for grad in grads] if self.group.get("maximize") else grads
        shown = _addresses(self.stored(values))
        buffers = state[rule.buffers[0]], state[rule.buffers[-1]]
        addresses = Addresses(
            state.get("master", shown), _addresses(grads), *buffers, shown, state.get("step", shown)
        )
        counts = yield from self._run(addresses, averages, rates, values)
        if is_widened:
            masters.write_back(self.weights, values, states, moved=True)
        return counts

    def mask_step(self, values: Tensors, grads: Tensors, rates: Rates) -> Summing[Any]:
        """Make cautious the step that another optimizer has taken, from `copies` to `values`."""
        x, stepped = _addresses(self.copies), _addresses(self.stored(values))
        addresses = Addresses(x, _addresses(grads), stepped, x, x, x)
        return self._run(addresses, Averages(), rates, values)

    def _run(
        self, addresses: Addresses, averages: Averages, rates: Rates, written: Tensors
    ) -> Summing[Any]:
        lr = rates.lr
        if not (isinstance(lr, Tensor) and self.is_triton and lr.device == written[0].device):
            rates = rates._replace(lr=float(lr))
        counts = yield from self.kernel.run(addresses, averages, rates)
        # The kernel wrote behind autograd's back, which must still notice a changed weight.
        torch.autograd.graph.increment_version(written)
        for weight in self._curved:
            weight.mark_checked()
        return counts if self.mask.votes else None

    def gradients(self) -> Tensors:
        """Return the stored gradients, in the form that the kernel reads."""
        grads: Any = [param.grad for param in self.params]
        if self._dtype != self.params[0].dtype:
            grads = masters.gradients_of(self.weights)
        return self.readable(self.stored(grads))

    def readable(self, grads: Tensors) -> Tensors:
        """Return stored tensors that are like the weights, or copies where a kernel needs them."""
        # Autograd may hand over a sparse tensor, a negation put off, or zeros with no memory.
        if all(type(g) is Tensor and g.layout is torch.strided for g in grads):  # noqa: SIM102
            if (
                forms(grads) == self._forms
                and all(_addresses(grads))
                and not any(map(Tensor.is_neg, grads))
            ):
                return grads
        return [
            grad
            if _is_like(grad, model, self._dtype)
            else torch.empty_like(model, dtype=self._dtype).copy_(grad.to_dense())
            for grad, model in zip(grads, self.stored(self.params), strict=True)
        ]

    def _find_state(self, names: list[str], states: list[State]) -> dict[str, list[int]]:
        """Return the addresses of the state's tensors, which are checked whenever they change."""

        def read() -> dict[str, list[int]]:
            found = {name: [state[name] for state in states] for name in names}
            return {name: _addresses(self.stored(tensors)) for name, tensors in found.items()}

        try:
            if (addresses := read()) == self._state_addresses:
                return addresses
        except (KeyError, TypeError):  # a first step, or a count that was saved as an integer
            pass
        if is_capturing(self.params[0].device):
            raise RuntimeError("The optimizer's state has changed. Take a step before the capture.")
        for weight, state in zip(self.weights, states, strict=True):
            for name in names:
                state[name] = _conformed(name, state.get(name), weight)
        self._state_addresses = read()
        return self._state_addresses


def _conformed(name: str, tensor: Any, weight: Weight) -> Tensor:
    """Return an entry of a weight's state as a kernel needs it. None stands for its first value."""
    param = weight.param
    if name == "step":
        count = torch.as_tensor(0 if tensor is None else tensor, device=param.device)
        return count.to(torch.float32)
    dtype, stored = working_dtype(param.dtype), weight.layout(None).stored
    if tensor is None:
        return (
            masters.first_master(weight)
            if name == "master"
            else torch.zeros_like(param, dtype=dtype)
        )
    is_placed = not is_sharded(param) or tensor.placements == param.placements  # type: ignore[attr-defined]
    if is_placed and _is_like(stored(tensor), stored(param), dtype):
        return tensor
    return torch.empty_like(param, dtype=dtype).copy_(tensor)
