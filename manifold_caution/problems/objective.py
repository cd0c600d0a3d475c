"""The user's cost and its Euclidean derivatives, as functions of a flat vector."""

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from .._arguments import require
from .variables import Variables

Lanes = Any
"""A NumPy scalar, or an array with one entry for each problem of a batch."""
Product = Callable[[Tensor], Tensor | None]
"""v -> ∇²f·v, or None where that cannot be had exactly."""


class Differentiable(Protocol):
    variables: Variables
    nfev: int
    eps: float

    def value_and_gradient(self, x: Tensor) -> tuple[Lanes, Tensor]: ...

    def gradient(self, x: Tensor) -> Tensor: ...

    def hessian(self, x: Tensor, autograd: bool) -> Product | None: ...


class Objective:
    """A cost with `jac` and `hessp` as in SciPy, and autograd or differences in their absence."""

    def __init__(
        self,
        fun: Callable,
        variables: Variables,
        args: Any = (),
        jac: Any = None,
        hessp: Any = None,
    ) -> None:
        require(callable(fun), "fun", fun, "a function")
        require(callable(jac) or jac in (None, True, False), "jac", jac, "a function, True or None")
        require(hessp is None or callable(hessp), "hessp", hessp, "a function (x, v) or None")
        self.fun, self.jac, self.hessp, self.variables = fun, jac, hessp, variables
        self.args = args if isinstance(args, tuple) else (args,)
        self.nfev = 0
        self.eps = variables.eps
        """The precision of the cost: the variables', or that of its result if coarser."""
        self._twice_differentiable = not (jac or variables.numpy)

    def value(self, x: Tensor) -> Lanes:
        output = self._call(self.variables.to_user(x))
        return self._cost(output[0] if self.jac is True else output)

    def value_and_gradient(self, x: Tensor) -> tuple[Lanes, Tensor]:
        variables = self.variables
        if self.jac is True:
            output = self._call(variables.to_user(x))
            if not isinstance(output, tuple | list) or len(output) != 2:
                raise TypeError("With jac=True, fun must return a pair (cost, gradient).")
            return self._cost(output[0]), variables.from_user(output[1], "The gradient")
        if self.jac or variables.numpy:
            cost = self.value(x)
            return cost, self.gradient(x) if np.isfinite(cost).any() else torch.zeros_like(x)
        cost, _, gradients = self._autograd(x, create_graph=False)
        return cost, variables.flatten(gradients)

    def gradient(self, x: Tensor) -> Tensor:
        if callable(self.jac):
            with torch.enable_grad():
                output = self.jac(self.variables.to_user(x), *self.args)
            return self.variables.from_user(output, "jac's result")
        if self.variables.numpy and not self.jac:
            return differenced_gradient(self.value, self.variables, x, self.eps)
        return self.value_and_gradient(x)[1]

    def hessian(self, x: Tensor, autograd: bool) -> Product | None:
        """Return exact Hessian products at `x`: the user's, or autograd's if that is allowed."""
        variables = self.variables
        if self.hessp is not None:

            def given(v: Tensor) -> Tensor:
                with torch.enable_grad():
                    output = self.hessp(variables.to_user(x), variables.to_user(v), *self.args)
                return variables.from_user(output, "hessp's result")

            return given
        if not (autograd and self._twice_differentiable):
            return None
        _, leaves, gradients = self._autograd(x, create_graph=True)

        def derived(v: Tensor) -> Tensor | None:
            pairs = [
                pair
                for pair in zip(gradients, variables.leaves(v), strict=True)
                if pair[0].requires_grad
            ]
            if not pairs:
                return torch.zeros_like(v)  # the cost is linear
            outputs, vectors = zip(*pairs, strict=True)
            try:
                products = torch.autograd.grad(
                    outputs, leaves, vectors, retain_graph=True, materialize_grads=True
                )
            except RuntimeError as error:
                if not any(
                    words in str(error) for words in ("not implemented", "differentiate twice")
                ):
                    raise
                self._twice_differentiable = False  # torch.cdist, for one
                return None
            return variables.flatten(list(products))

        return derived

    def _call(self, x: Any) -> Any:
        self.nfev += 1
        if self.variables.numpy:
            return self.fun(x, *self.args)
        with torch.enable_grad():
            return self.fun(x, *self.args)

    def _autograd(self, x: Tensor, create_graph: bool) -> tuple[Lanes, list[Tensor], list[Tensor]]:
        leaves = [leaf.requires_grad_() for leaf in self.variables.leaves(x)]
        output = self._call(self.variables.nest(leaves))
        cost = self._cost(output)
        if not isinstance(output, Tensor) or not output.requires_grad:
            if np.isfinite(cost).any():
                raise TypeError(
                    "fun's result has no autograd graph. Compute it from x with torch operations, "
                    "without item(), detach() or NumPy, or else pass jac."
                )
            return cost, leaves, [torch.zeros_like(leaf) for leaf in leaves]
        # The graph is kept for any part of it that the user built once, outside `fun`.
        gradients = torch.autograd.grad(
            output, leaves, torch.ones_like(output), True, create_graph, materialize_grads=True
        )
        return cost, leaves, list(gradients)

    def _cost(self, output: Any) -> Lanes:
        lanes = self.variables.lanes
        if isinstance(output, float) and not lanes:
            return np.float64(output)
        if isinstance(output, Tensor):
            if output.is_floating_point() and output.dtype != torch.float64:
                self.eps = max(self.eps, torch.finfo(output.dtype).eps)
                output = output.detach().float()
            output = output.numpy(force=True)
        if isinstance(output, tuple) or (cost := np.asarray(output)).dtype.kind not in "fciu":
            cure = " Pass jac=True if it returns the gradient too." * isinstance(output, tuple)
            raise TypeError(f"fun must return a number, not {type(output).__name__}.{cure}")
        if cost.size != np.prod(lanes, dtype=int):
            expected = f"one cost for each of the {lanes[0]} problems" if lanes else "one number"
            cure = "Sum over all but the first axis." if lanes else "Sum it, or pass batch=True."
            raise ValueError(f"fun must return {expected}, but returned shape {cost.shape}. {cure}")
        if cost.dtype.kind == "c" and (abs(cost.imag) > self.eps**0.5 * (abs(cost) + 1)).any():
            raise TypeError(
                f"fun must return a real cost, but returned {cost}. Take its real part."
            )
        if cost.dtype.kind == "f":
            self.eps = max(self.eps, float(np.finfo(cost.dtype).eps))
        return cost.real.astype(np.float64).reshape(lanes)[()]


def differenced_gradient(
    value: Callable[[Tensor], Lanes], variables: Variables, x: Tensor, eps: float
) -> Tensor:
    """Estimate a gradient from 2n evaluations, all of them on the manifold."""
    spaces = variables.spaces(x)
    stencils = [space.stencil(eps ** (1 / 3)) for space in spaces]
    steps = variables.join(
        [
            h * (1 + 1j) if s.x.is_complex() else h
            for s, (h, _) in zip(spaces, stencils, strict=True)
        ]
    )
    inward = variables.join(
        [0 * s.x if w is None else w for s, (_, w) in zip(spaces, stencils, strict=True)]
    )

    def at(v: Tensor) -> Lanes:
        return value(variables.each(lambda space, v: space.neighbour(v), spaces, v))

    one_sided, slopes = any(w is not None for _, w in stencils), 0 * x
    base = 4 * at(inward) - at(2 * inward) if one_sided else None
    for i in range(x.shape[-1]):
        v = torch.zeros_like(x)
        v[..., i] = steps[..., i]
        rise = at(v) - at(-v) if base is None else 4 * at(inward + v) - at(2 * (inward + v)) - base
        slopes[..., i] = torch.as_tensor(rise)
    slopes = torch.where(steps > 0, slopes / (2 * steps), 0)
    return variables.each(lambda space, c: space.pushforward(c), spaces, slopes)
