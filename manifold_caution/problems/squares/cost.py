"""A sum of squares as a cost, for one problem or for a batch."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._arguments import choose, require
from ..differences import SCHEMES
from ..objective import Objective, PerProblem
from ..point import on_host, wide
from ..variables import Variables
from .losses import Loss
from .residuals import ResidualForm


class SquaresCost(Objective):
    """The cost of `least_squares`. A subclass adds the Jacobian."""

    def __init__(
        self, fun: Callable, variables: Variables, args: Any, jac: Any, losses: tuple[Any, Any, Any]
    ) -> None:
        fits = jac is None or isinstance(jac, str) or callable(jac)
        require(fits, "jac", jac, 'a function, "2-point", "3-point" or None')
        self.is_derived = jac is None and not variables.numpy
        super().__init__(fun, variables, args, jac=not self.is_derived)
        if isinstance(jac, str):
            choose("jac", jac, SCHEMES)
        self.jac = jac if callable(jac) else None
        self.is_differenced = not (self.is_derived or self.jac)
        self.start = variables.start()
        output = self._call(variables.to_user(self.start))
        self.form = ResidualForm(output, variables)
        self.loss, self.eps = Loss(self.form, *losses), max(self.eps, self.form.eps)
        self._last = self.start, self.form.flatten(output).detach()

    def residuals(self, x: Tensor) -> Tensor:
        if not (x.is_cpu and torch.equal(x, self._last[0])):  # elsewhere, comparing would wait
            self._last = x.clone(), self.evaluate(x)
        return self._last[1]

    def evaluate(self, x: Tensor) -> Tensor:
        return self.form.flatten(self._call(self.variables.to_user(x))).detach()

    def cost_of(self, output: Any) -> Tensor:
        return self.total(self.form.flatten(output))

    def total(self, residuals: Tensor) -> Tensor:
        cost = self.loss.cost(wide(residuals))
        if self.loss.is_linear:
            return cost
        return cost.where(~residuals.isinf().any(-1), torch.inf)  # which a loss may hide

    def value(self, x: Tensor) -> PerProblem:
        return on_host(self.total(self.residuals(x)))

    def _differentiate(
        self, output: Any, leaves: list[Tensor], create_graph: bool, reads: bool = True
    ) -> tuple[PerProblem, list[Tensor]]:
        with torch.enable_grad():
            return super()._differentiate(self.cost_of(output), leaves, create_graph, reads)

    def value_and_gradient(self, x: Tensor) -> tuple[PerProblem, Tensor]:
        if self.is_derived:
            return super().value_and_gradient(x)
        if not np.isfinite(cost := self.value(x)).any():
            return cost, torch.zeros_like(x)
        return cost, self.linearize(x).egrad

    def gradient(self, x: Tensor, cost: PerProblem | None = None) -> Tensor:
        return super().gradient(x) if self.is_derived else self.value_and_gradient(x)[1]

    def linearize(self, x: Tensor) -> Any:
        raise NotImplementedError

    def at_answer(self, x: Tensor) -> Any:
        """Return the linearization from which to find the covariance."""
        return self.linearize(x)

    def jacobian_for_user(self, x: Tensor) -> Any:
        return self.linearize(x).ambient_jacobian()

    def sparsity(self) -> Any:
        return None

    def on_arrays(self, points: np.ndarray, costs: np.ndarray | None) -> np.ndarray:
        return super(Objective, self).on_arrays(points, costs)

    def value_on_arrays(self, points: np.ndarray) -> PerProblem:
        return super(Objective, self).value_on_arrays(points)
