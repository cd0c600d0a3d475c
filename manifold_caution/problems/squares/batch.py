"""A batch of small sums of squares, with a dense Jacobian for each on the problems' own device."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..._arguments import as_tensor
from ...manifolds.linalg import seeded_normal
from ..differences import Differences, jacobian
from ..objective import Objective, PerProblem
from ..point import Point
from ..tangents import Tangents
from ..variables import Variables
from .cost import SquaresCost

Derivatives = tuple[Tensor, Tensor, Tensor, Callable[[Tensor, int], Tensor]]
"""The residuals, their weights, the gradient, and Jv for a `v` that moves one given variable."""


@dataclass
class DenseLinearization:
    """The residuals and their slopes at a point. Each tensor starts with the axis of problems.

    Attributes:
        rows: (problems, unknowns, coordinates): the move of each unknown.
        slopes: (problems, unknowns, residuals): the transposed Jacobian.
        pools: As in `Tangents`.
    """

    point: Point
    residuals: Tensor
    weights: Tensor
    egrad: Tensor
    rows: Tensor
    slopes: Tensor
    pools: Any


class BatchOfSquares(SquaresCost):
    def __init__(
        self, fun: Callable, variables: Variables, args: Any, jac: Any, losses: tuple[Any, Any, Any]
    ) -> None:
        super().__init__(fun, variables, args, jac, losses)
        self._has_products: bool | None = None if self.is_derived else False
        self._units = torch.where(self.start == 0, 1, self.start.abs())
        if self.is_differenced:  # whose errors the certificate must know
            self.differences = Differences(variables, "3-point")

    @cached_property
    def tangents(self) -> Tangents:
        return Tangents(Point(self.variables, self.start))

    def value_and_gradient(self, x: Tensor) -> tuple[PerProblem, Tensor]:
        if not self.is_differenced:
            return super().value_and_gradient(x)
        return (cost := self.value(x)), Objective.gradient(self, x, cost)

    def learn_units(self, units: Any) -> None:
        super().learn_units(units)
        self._units = torch.from_numpy(units).to(self.start)

    def linearize(self, x: Tensor, holds_boxes: bool = True) -> DenseLinearization:
        """A bound that the gradient presses gives its unknown a row of zeros."""
        self.njev += 1
        point = Point(self.variables, x)
        derived = None if self._has_products is False else self._derive(x)  # which tests them
        residuals, weights, egrad, product = (
            derived if derived and self._has_products else self._from_matrix(x)
        )
        rows = self.tangents.rows_on_face(point, egrad, holds_boxes)
        slopes = residuals.new_empty(len(x), len(rows), residuals.shape[1])
        for k, owner in enumerate(self.tangents.owners.tolist()):
            slopes[:, k] = product(point.vector(rows[k]), owner)
        rows, pools = rows.transpose(0, 1), self.tangents.pools
        return DenseLinearization(point, residuals, weights, egrad, rows, slopes, pools)

    def at_answer(self, x: Tensor) -> DenseLinearization:
        return self.linearize(x, holds_boxes=False)

    def jacobian_for_user(self, x: Tensor) -> Any:
        here = self.at_answer(x)
        duals = torch.stack([here.point.pushforward(row) for row in here.rows.unbind(1)], 1)
        matrices = here.slopes.mT @ duals
        return matrices.numpy() if self.variables.numpy else matrices

    def has_second_derivatives(self, x: Tensor) -> bool:
        if self._has_products is None:
            self._derive(x)
        return bool(self._has_products) or not self.is_derived

    def _from_matrix(self, x: Tensor) -> Derivatives:
        residuals, matrix = self.residuals(x), self.ambient_jacobian(x)
        weights = self.loss.weights(residuals)
        egrad = ((weights * residuals)[:, None] @ matrix)[:, 0]
        return residuals, weights, egrad, lambda v, _: (matrix @ v[..., None])[..., 0]

    def _derive(self, x: Tensor) -> Derivatives:
        """Take Jv as the backward pass's own backward pass."""
        variables = self.variables
        leaves = [leaf.requires_grad_() for leaf in variables.leaves(x)]
        with torch.enable_grad():
            residuals = self.form.flatten(output := self._call(variables.nest(leaves)))
            if self._has_products is None:
                self._differentiate(output, leaves, create_graph=False)  # for its errors
            weights = self.loss.weights(residuals.detach()).detach()
            u = (weights * residuals.detach()).requires_grad_()
            pulled = torch.autograd.grad(residuals, leaves, u, True, True, materialize_grads=True)
        egrad = variables.flatten([part.detach().to_dense() for part in pulled])

        def product(v: Tensor, owner: int) -> Tensor:
            if not pulled[owner].requires_grad:
                return torch.zeros_like(u)
            part = variables.split(v)[owner].to(leaves[owner].dtype)
            return torch.autograd.grad(pulled[owner], u, part, True, materialize_grads=True)[0]

        if self._has_products is None:
            self._has_products = self._are_right(product, u.detach(), egrad)
        return residuals.detach(), weights, egrad, product

    def _are_right(
        self, product: Callable[[Tensor, int], Tensor], u: Tensor, egrad: Tensor
    ) -> bool:
        """Whether ⟨u, Jz⟩ = ⟨Jᵀu, z⟩. A backward pass may have no derivative, or a partial one."""
        z = seeded_normal(egrad, seed=0)
        try:
            terms = u * sum(product(z, owner) for owner in range(len(self.variables.blocks)))
        except RuntimeError:
            return False
        slack = self.eps ** (2 / 3) * (terms.norm(dim=1) + (egrad * z).norm(dim=1))
        return not ((terms.sum(1) - (egrad * z).sum(1)).abs() > slack).any()

    def ambient_jacobian(self, x: Tensor) -> Tensor:
        """Return (problems, residuals, entries of x), from `jac` or by differences."""
        variables = self.variables
        if self.jac is None:
            return jacobian(self.evaluate, variables, x, self.eps, self._units)
        if (
            any(block.is_complex for block in variables.blocks)
            or self.form.count < self.form.length
        ):
            raise TypeError("In a batch, a complex problem takes no jac. Leave it out.")
        with torch.enable_grad():
            output = self.jac(variables.to_user(x), *self.args)
        is_split = len(variables.blocks) > 1 and variables.is_nested(output)
        parts = (
            [part for _, part in variables.pair(output, "jac's result")] if is_split else [output]
        )
        widths = [block.length for block in variables.blocks] if is_split else [variables.length]
        matrices = []
        for part, width in zip(parts, widths, strict=True):
            matrix, shape = (
                as_tensor(part, "jac's result").detach(),
                (len(x), self.form.length, width),
            )
            if matrix.numel() != len(x) * shape[1] * width or (
                matrix.ndim == 3 and matrix.shape[1:] == shape[:0:-1] != shape[1:]
            ):
                raise ValueError(
                    f"jac's result has shape {tuple(matrix.shape)}, but needs a matrix for each "
                    f"problem, with a row for each residual and a column for each entry: {shape}."
                )
            matrices.append(matrix.to(x).reshape(shape))
        return torch.cat(matrices, -1)
