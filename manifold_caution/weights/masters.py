"""Master copies: a weight in half precision is stepped in single, or small steps would be lost."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._private import foreach
from ..caution import State
from ..manifolds.linalg import working_dtype
from .layouts import is_sharded, rows_view
from .weight import Weight


def has_master(weight: Weight) -> bool:
    return working_dtype(weight.param.dtype) != weight.param.dtype


def values_of(weights: list[Weight], states: Sequence[State]) -> list[Tensor]:
    """Return the tensors to step: like parameters themselves, or else their master copies."""
    params, dtype = [weight.param for weight in weights], working_dtype(weights[0].param.dtype)
    if dtype == params[0].dtype:
        return params
    masters = [
        state["master"] if "master" in state else first_master(weight)
        for weight, state in zip(weights, states, strict=True)
    ]
    # Where the parameter is not the rounded copy, someone has set it since the last step.
    if len(weights) == 1 or weights[0].under_a_metric or is_sharded(params[0]):
        for weight, master in zip(weights, masters, strict=True):
            kept = rounded(weight, master) == weight.param
            master.copy_(torch.where(kept, master, weight.param.to(dtype)))
        return masters
    for indices in _by_shape(masters):
        like = [masters[k] for k in indices]
        master, param = torch.stack(like), torch.stack([params[k] for k in indices])
        foreach.copy_(like, torch.where(master.to(param) == param, master, param).unbind())
    return masters


def value_of(weight: Weight, state: State) -> Tensor:
    return values_of([weight], [state])[0].detach()


def value_at(weight: Weight, state: State, rows: Tensor) -> Tensor:
    """Return the tensor to step, of which only these `rows` need be up to date."""
    if "master" not in state or not has_master(weight):
        return values_of([weight], [state])[0]
    master, shown = state["master"], weight.param[rows]
    kept = rounded_rows(weight, master[rows]) == shown
    return master.index_copy_(0, rows, torch.where(kept, master[rows], shown))


def gradients_of(weights: list[Weight]) -> list[Tensor]:
    """Return like weights' gradients, as `Weight.gradient` does, but widened all at once."""
    grads: Any = [weight.param.grad for weight in weights]
    is_plain = has_master(weights[0]) and all(type(g) is Tensor and not g.is_sparse for g in grads)
    if len(grads) == 1 or not is_plain or any(w.indirect_gradient is not None for w in weights):
        return [weight.gradient() for weight in weights]
    dtype = working_dtype(weights[0].param.dtype)
    for indices in _by_shape(grads):
        widened = torch.stack([grads[k] for k in indices]).to(dtype)
        for k, grad in zip(indices, widened.unbind(), strict=True):
            grads[k] = grad
    return grads


def _by_shape(tensors: list[Tensor]) -> list[list[int]]:
    found = defaultdict(list)
    for k, tensor in enumerate(tensors):
        found[tensor.shape].append(k)
    return list(found.values())


def first_master(weight: Weight) -> Tensor:
    param, layout = weight.param.detach(), weight.layout(None)
    master = torch.empty_like(param, dtype=working_dtype(param.dtype))
    return master.copy_(layout.wrap(weight.manifold.widen(layout.unwrap(param))))


def rounded(weight: Weight, value: Tensor) -> Tensor:
    """Return a value in the parameter's dtype."""
    if value.dtype == weight.param.dtype or not weight.under_a_metric:
        return value.to(weight.param.dtype)
    layout = weight.layout(None)
    return layout.wrap(weight.manifold.rounded(layout.unwrap(value), weight.param.dtype))


def rounded_rows(weight: Weight, rows: Tensor) -> Tensor:
    """Do as `rounded`, for some of a table's rows."""
    view = rows_view(rows.shape, weight.view.point(weight.manifold.ndim))
    return view.invert(weight.manifold.rounded(view.apply(rows), weight.param.dtype))


def write_back(
    weights: list[Weight], values: Sequence[Tensor], states: Sequence[State], moved: bool
) -> None:
    """Finish a step that has changed the `values` of like weights in place."""
    if values[0].dtype != weights[0].param.dtype:
        for state, value in zip(states, values, strict=True):
            state["master"] = value
        if moved:
            shown = list(map(rounded, weights, values)) if weights[0].under_a_metric else values
            stored = weights[0].layout(None).stored
            foreach.copy_([stored(weight.param) for weight in weights], list(map(stored, shown)))
    for weight in weights:
        weight.mark_checked()
