"""Gradients through a solve, by the implicit function theorem.

At the answer the Lagrangian's gradient g and the active constraints c are zero, whatever the user's
tensors are. So a change dg, dc that those make is undone by a move dx, which solves the symmetric
system of `Stationarity`. The backward pass solves that system once, and hands the result to the
graph of one evaluation of g and c. Nothing of the iterations is kept.
"""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._arguments import require
from .._private import pytree
from .._settings import step_settings
from ..problems.point import Point
from ..problems.tangents import Tangents
from .result import Answer, Result
from .symmetric import solve_densely, solve_iteratively

MOST_DENSE, MOST_DENSE_ENTRIES = 300, 2**26
"""The most coordinates and constraints in a dense system, and the most entries in a batch's."""
UNSOLVED = 1e-3
"""The share of the loss's gradient that may be left over, before the user is told."""


def is_wanted(differentiable: Any, x0: Any, *arguments: Any) -> bool:
    """Decide whether a result gets a graph. By default it does if an argument has one."""
    require(
        differentiable in (None, True, False), "differentiable", differentiable, "a bool or None"
    )
    has_tensors = any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves(x0))
    if differentiable and not has_tensors:
        raise TypeError("differentiable=True needs a tensor as x0, and a function of torch's.")
    if differentiable is None:
        leaves = pytree.tree_leaves(arguments)
        differentiable = has_tensors and any(
            isinstance(a, Tensor) and a.requires_grad for a in leaves
        )
    return bool(differentiable) and torch.is_grad_enabled()


class Stationarity:
    """The conditions that hold at the answers, with a graph to the user's tensors.

    Its vectors are a step's coordinates, followed by a number for each row of the constraints.
    """

    def __init__(self, answer: Answer, success: Tensor) -> None:
        objective, rows = answer.objective, answer.rows
        self.variables = variables = objective.variables
        self._answer, self.success = answer, success
        # Where a solve has failed, the derivatives may be infinite, and zero times them NaN.
        x = answer.x.where(success[..., None], answer.start)
        self._x, multipliers = x.clone().requires_grad_(), x[..., :0].clone()
        self.is_active = multipliers > 0
        if rows is not None:
            self.is_active = (~rows.is_inequality | (answer.multipliers > 0)) & success[..., None]
            multipliers = answer.multipliers.where(self.is_active, 0)
        self._multipliers = multipliers.requires_grad_()
        with torch.enable_grad():
            self.cost = objective.with_graph(self._x)
            self.values = self._x[..., :0] if rows is None else rows.with_graph(self._x)
            self.values = self.values.where(self.is_active, 0)
            self.lagrangian = self.cost - (multipliers * self.values).sum(-1)
            (self.gradient,) = torch.autograd.grad(
                self.lagrangian.sum(), self._x, create_graph=True
            )
        self.point, self._egrad = Point(variables, x), self.gradient.detach()
        self._is_smooth = objective.has_second_derivatives(x)

    def restricted(self, z: Tensor) -> Tensor:
        """Keep the tangent moves that hold the pressed bounds, and the active rows."""
        v, w = self.split(z)
        return torch.cat([self.point.face(v, self._egrad), w * self.is_active], -1)

    def split(self, z: Tensor) -> tuple[Tensor, ...]:
        return z.tensor_split([self.variables.length], -1)

    def times(self, z: Tensor) -> Tensor:
        """Apply [H, Aᵀ; A, 0], for the Lagrangian's Riemannian Hessian and the rows' Jacobian."""
        v, w = self.split(z)
        pairs = (self.gradient, self.point.vector(v)), (self.values, w)
        outputs, vectors = zip(*(pair for pair in pairs if pair[0].requires_grad), strict=True)
        product, slopes = torch.autograd.grad(
            outputs, (self._x, self._multipliers), vectors, True, materialize_grads=True
        )
        image = self.point.hessian(self._egrad, product, v)
        return torch.cat([image, -slopes], -1).where(self.success[..., None], 0)

    def solve(self, x_gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Return the loss's gradients with respect to g and c, given that with respect to x."""
        if not self._is_smooth:
            raise RuntimeError(
                "A gradient through a solve needs autograd's second derivatives of fun, which a "
                "compiled function, a custom operator and torch.cdist lack. Write it without them."
            )
        point, count = self.point, self.is_active.shape[-1]
        pulled = point.pullback(x_gradient)
        pulled = point.face(pulled, self._egrad) if point.is_bounded else point.covector(x_gradient)
        b = torch.cat([pulled, pulled.new_zeros(self.is_active.shape)], -1)
        b = b.where(self.success[..., None], 0)
        if b.shape[-1] <= MOST_DENSE and b.numel() * b.shape[-1] <= MOST_DENSE_ENTRIES:
            z, left = solve_densely(self.times, b, *self._basis(count))
        else:
            pools = np.r_[_pools(self.variables), self.variables.length + np.arange(count)]
            z, left = solve_iteratively(
                self.times, b, self.restricted, pools, self._preconditioner()
            )
        if (left > UNSOLVED).any():
            warnings.warn(
                "The loss depends on a direction that the cost does not determine, such as a free "
                "gauge, and its gradient leaves that out. Fix the gauge, or ignore it in the loss.",
                stacklevel=2,
            )
        v, w = self.split(z)
        return -point.vector(v), -w

    def _basis(self, count: int) -> tuple[Tensor, np.ndarray]:
        tangents = Tangents(self.point)
        rows = nn.functional.pad(tangents.rows(self.point), (0, count))
        axes = rows.new_zeros(count, *rows.shape[1:])
        axes[..., self.variables.length :].diagonal(dim1=0, dim2=-1).fill_(1)
        rows = torch.cat([rows, axes])
        if count or self.point.is_bounded:
            rows = torch.stack([self.restricted(row) for row in rows])
        return rows, np.r_[tangents.pools, len(tangents) + np.arange(count)]

    def _preconditioner(self) -> Callable[[Tensor], Tensor] | None:
        if self._answer.model is None:
            return None
        point, model = self.point, self._answer.model()
        return lambda c: point.coordinates(model.precondition(point.pushforward(c), False))


def _pools(variables: Any) -> np.ndarray:
    """Give each flat coordinate a number of its own, and all others of a variable one."""
    pools = np.arange(variables.length)
    for block in variables.blocks:
        curved = pools[block.span][~block.flat_entries]
        pools[curved] = curved[:1]
    return pools


class _Solved(torch.autograd.Function):
    """(g, c, the Lagrangian) -> (x, the cost)."""

    @staticmethod
    def forward(ctx: Any, g: Tensor, c: Tensor, lagrangian: Tensor, *rest: Any) -> Any:
        ctx.system, ctx.statuses, x, cost = rest
        return x.clone(), cost.to(lagrangian).clone()

    @staticmethod
    def backward(ctx: Any, x_gradient: Tensor, cost_gradient: Tensor) -> Any:
        system, builds_graph = ctx.system, torch.is_grad_enabled()
        with step_settings():
            moves = (x_gradient != 0).any(-1)
            _refuse_failures((moves | (cost_gradient != 0)) & ~system.success, ctx.statuses)
            # By the envelope theorem, the cost changes as the Lagrangian does at a fixed x.
            found = [*(system.solve(x_gradient) if moves.any() else (None, None)), cost_gradient]
        if builds_graph:
            sources = system.gradient, x_gradient, cost_gradient
            found = [None if part is None else _Final.apply(part, *sources) for part in found]
        return *found, None, None, None, None


class _Final(torch.autograd.Function):
    """A first derivative whose own is an error, and not silently a part of the truth."""

    @staticmethod
    def forward(ctx: Any, value: Tensor, *sources: Tensor) -> Tensor:
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *_: Any) -> Any:
        raise RuntimeError(
            "A solve has first derivatives only, and cannot be differentiated twice."
        )


def _refuse_failures(is_refused: Tensor, statuses: Any) -> None:
    if not is_refused.any():
        return
    if not is_refused.ndim:
        raise RuntimeError(
            f"The solve ended as {statuses.name}, so its result has no gradient. {statuses.message}"
        )
    failed = is_refused.nonzero()[:, 0].tolist()
    named = ", ".join(f"{k} ({statuses[k].name})" for k in failed[:8])
    raise RuntimeError(
        f"{len(failed)} of the batch's problems did not succeed, and so have no gradient: "
        f"{named}{', and more' * (len(failed) > 8)}. Leave them out of the loss, as with "
        "losses[result.success]."
    )


def attach(result: Result) -> None:
    """Give a result's point and cost a graph to every tensor that the user's functions use."""
    answer = result._answer
    assert answer is not None
    with step_settings():
        success = torch.as_tensor(result.success, device=answer.x.device)
        system = Stationarity(answer, success)
        cost = torch.as_tensor(result[result._COST], dtype=torch.float64)
        with torch.enable_grad():
            conditions = system.gradient, system.values, system.lagrangian
            result._differentiate(
                *_Solved.apply(*conditions, system, result.status, answer.x, cost)
            )
