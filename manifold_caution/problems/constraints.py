"""SciPy's constraint dicts, as functions of a flat vector."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arguments import as_tensor, choose, require
from .objective import differenced_gradient
from .point import on_host
from .variables import Variables

Pullback = Callable[[Tensor], Tensor]
"""w -> the gradient of Σ wᵢ·cᵢ."""


class Constraint:
    """One of SciPy's constraint dicts: fun(x) = 0 for "eq", and fun(x) ≥ 0 for "ineq"."""

    def __init__(self, given: Any, name: str, variables: Variables) -> None:
        require(isinstance(given, Mapping), name, given, 'a dict with the keys "type" and "fun"')
        keys = ("type", "fun", "jac", "args")
        spec: Any = {choose(f"key of {name}:", key, keys): value for key, value in given.items()}
        self.is_inequality = choose(f"type of {name}:", spec.get("type"), ("eq", "ineq")) == "ineq"
        self.fun, self.jac, self.args = spec.get("fun"), spec.get("jac"), spec.get("args", ())
        require(callable(self.fun), f'{name}["fun"]', self.fun, "a function")
        self.args = self.args if isinstance(self.args, tuple | list) else (self.args,)
        self.name, self.variables = name, variables

    def __call__(self, x: Tensor) -> tuple[Tensor, Pullback]:
        """Return the values, as one real vector for each problem, and their pullback."""
        variables = self.variables
        if self.jac is not None:
            return self._values(variables.to_user(x)), lambda w: self._by_jacobian(x, w)
        if variables.numpy:

            def differenced(w: Tensor) -> Tensor:
                weighted = lambda y: on_host((self._values(variables.to_user(y)) * w).sum(-1))  # noqa: E731
                return differenced_gradient(weighted, variables, x, variables.eps)

            return self._values(variables.to_user(x)), differenced
        leaves = [leaf.requires_grad_() for leaf in variables.leaves(x)]
        with torch.enable_grad():
            values = self._values(variables.nest(leaves))
        if not values.requires_grad:
            raise TypeError(
                f'{self.name} has no autograd graph. Use torch operations, or add "jac".'
            )

        def derived(w: Tensor) -> Tensor:
            parts = torch.autograd.grad(
                values, leaves, w, retain_graph=True, materialize_grads=True
            )
            return variables.flatten(list(parts))

        return values.detach(), derived

    def _values(self, x: Any) -> Tensor:
        values, lanes = as_tensor(self.fun(x, *self.args), self.name), self.variables.lanes
        if values.is_complex():
            raise TypeError(f"{self.name} must be real. Return its real and imaginary parts apart.")
        if values.shape[: len(lanes)] != lanes:
            raise ValueError(
                f"With batch=True, {self.name} must return a leading axis of {lanes[0]} problems, "
                f"but returned shape {tuple(values.shape)}."
            )
        self.shape = values.shape
        return values.to(self.variables.given).reshape(*lanes, values.shape[len(lanes) :].numel())

    def _by_jacobian(self, x: Tensor, w: Tensor) -> Tensor:
        """Apply a Jacobian of shape (constraints, *x.shape), which may be flat or SciPy-sparse."""
        variables, label = self.variables, f'{self.name}["jac"]'
        parts = []
        for block, jacobian in variables.pair(self.jac(variables.to_user(x), *self.args), label):
            if block.manifold.takes_tuples:
                jacobian = block.manifold.pack(jacobian, label)
            sparse = hasattr(jacobian, "toarray")
            jacobian = jacobian if sparse else as_tensor(jacobian, label).detach().to(x.device)
            expected = (*w.shape, int(np.prod(block.shape[w.ndim - 1 :])))
            if np.prod(jacobian.shape) != np.prod(expected) or (
                sparse and jacobian.shape != expected
            ):
                raise ValueError(
                    f"{label} has shape {tuple(jacobian.shape)}, and needs {expected}."
                )
            if sparse:
                part = torch.from_numpy(jacobian.T @ w.numpy(force=True))
            else:
                part = w.to(jacobian.dtype).unsqueeze(-2) @ jacobian.reshape(expected)
            parts.append(part.reshape(block.shape))
        return variables.flatten(parts)

    def values(self, x: Tensor) -> Tensor:
        with torch.enable_grad():  # for a constraint that takes derivatives of its own
            return self._values(self.variables.to_user(x)).detach()
