"""Give the optimizer inside `Cautious` other tensors and options, for the length of its step."""

import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from ..caution import State
from ..weights.views import Convolution, View, as_matrix
from ..weights.weight import Weight
from .wrapped import Loan

_PARTICULAR = (torch.optim.Muon, torch.optim.SparseAdam)
"""These take only matrices, or only sparse gradients."""


def is_torch_rule(kind: type) -> bool:
    return kind is not Optimizer and kind.__module__.startswith("torch.optim")


@contextmanager
def prepared(optimizer: Optimizer, loans: list[Loan]) -> Iterator[None]:
    """Give an optimizer the loans' tensors and tangent gradients, and no decay of its own."""
    is_known, states = is_torch_rule(type(optimizer)), optimizer.state
    needs_size = isinstance(optimizer, torch.optim.Adafactor) or not is_known
    replacements: dict[int, list[Tensor]] = {}
    with ExitStack() as stack:
        vars(optimizer)["_keeps_constraints"] = True
        stack.callback(vars(optimizer).pop, "_keeps_constraints")
        for loan in loans:
            # Foreach Nesterov SGD overwrites the gradient, and an unknown optimizer may.
            fed = loan.gradients(copied=bool(loan.group.get("nesterov")) or not is_known)
            loan.move_to_origin(needs_size)
            given = [weight.param.grad for weight in loan.weights]
            if all(map(operator.is_, fed, given)) and not isinstance(optimizer, _PARTICULAR):
                continue
            stack.callback(_set_gradients, loan.weights, given)
            for weight, tensor, grad in zip(loan.weights, loan.tensors, fed, strict=True):
                if isinstance(optimizer, torch.optim.SparseAdam) and not grad.is_sparse:
                    grad = grad.to_sparse(1)
                tensor.grad = grad
                if tensor is not weight.param:
                    replacements[id(weight.param)] = [tensor]
                    stack.enter_context(_under_master(states, weight.param, tensor))
                if isinstance(optimizer, torch.optim.Muon) and (view := _matrices(weight)):
                    replacements[id(weight.param)] = stack.enter_context(
                        _as_matrices(states, tensor, view)
                    )
        for group in optimizer.param_groups:
            changes: dict[str, Any] = {"weight_decay": 0.0, "maximize": False}
            if replacements:
                changes["params"] = [
                    t for p in group["params"] for t in replacements.get(id(p), [p])
                ]
            saved = {key: group[key] for key in changes if key in group}
            stack.callback(group.update, saved)
            group.update({key: changes[key] for key in saved})
        yield


def _set_gradients(weights: list[Weight], grads: list[Tensor | None]) -> None:
    for weight, grad in zip(weights, grads, strict=True):
        weight.param.grad = grad


@contextmanager
def _under_master(states: dict[Tensor, State], param: Tensor, master: Tensor) -> Iterator[None]:
    """File a parameter's state under its master copy."""
    if param in states:
        state = states[master] = states.pop(param)
        # Adagrad makes its state when it is built, and so in half precision.
        for key, value in state.items():
            if isinstance(value, Tensor) and value.dtype == param.dtype:
                state[key] = value.to(master.dtype)
    try:
        yield
    finally:
        master.grad = None
        if master in states:
            states[param] = states.pop(master)


def _matrices(weight: Weight) -> View | None:
    """Return the view in which Muon is to see a weight, unless that is the weight as it is."""
    view, record = weight.view, weight.constraint
    in_convolution = record is not None and isinstance(record.module(), Convolution)
    if (record is None and weight.is_flat) or (
        in_convolution and view.is_identity and weight.manifold.is_entrywise
    ):
        view = as_matrix(view.shape)
    is_itself = view.is_identity and len(view.shape) == 2
    return None if is_itself or len(view.seen) < 2 else view


@contextmanager
def _as_matrices(states: dict[Tensor, State], tensor: Tensor, view: View) -> Iterator[list[Tensor]]:
    """Yield zeros for Muon to step in place of each matrix of the view, and apply those steps."""

    def stacked(whole: Tensor) -> Tensor:
        return view.apply(whole).reshape(-1, *view.seen[-2:]).contiguous()

    assert tensor.grad is not None
    buffer = states[tensor].setdefault("momentum_buffer", torch.zeros_like(tensor))
    momenta = stacked(buffer)
    steps = torch.zeros_like(momenta)
    matrices = list(steps.unbind())
    for matrix, grad, momentum in zip(matrices, stacked(tensor.grad), momenta, strict=True):
        matrix.grad, states[matrix] = grad, {"momentum_buffer": momentum}
    try:
        yield matrices
    finally:
        for matrix in matrices:
            del states[matrix]
    buffer.copy_(view.invert(momenta.view(view.seen)))
    tensor.add_(view.invert(steps.view(view.seen)))
