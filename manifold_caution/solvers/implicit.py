"""Gradients through a solve, by the implicit function theorem.

At the answer the Lagrangian's gradient g and the active constraints c are zero, whatever the user's
tensors are. So a change dg, dc that those make is undone by a move dx, which solves the symmetric
system of `Stationarity`. The backward pass solves that system once, and hands the result to the
graph of one evaluation of g and c. Nothing of the iterations is kept.
"""

import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._arguments import require
from .._private import pytree
from .._settings import step_settings
from ..problems.objective import matches_differences
from ..problems.point import Point
from ..problems.tangents import Tangents
from ..problems.variables import Variables
from .result import Answer, Result
from .symmetric import solve_densely, solve_iteratively

MOST_DENSE, MOST_DENSE_ENTRIES = 300, 2**26
"""The most coordinates and constraints in a dense system, and the most entries in a batch's."""
UNSOLVED = 1e-3
"""The share of the loss's gradient that may be left over, before the user is told."""
_UNDETERMINED = (
    "The loss depends on a direction that the cost does not determine, such as a free gauge. Fix "
    "the gauge, or make the loss ignore it."
)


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


def _with_stand_ins(answer: Answer, success: Tensor) -> tuple[Tensor, tuple]:
    """Return points and arguments at which the problems that have failed are finite, if any are.

    Their incoming gradient is zero, but zero times an infinite derivative is NaN. So they borrow
    the point of one that has succeeded, and if need be its rows of the arguments.
    """
    objective = answer.objective
    if success.all() or not success.any():
        return answer.x, objective.args
    good = int(success.nonzero()[0])

    def borrowed(a: Any) -> Any:
        if not isinstance(a, Tensor) or a.shape[:1] != success.shape:
            return a
        return a.where(success.to(a.device).view(-1, *[1] * (a.ndim - 1)), a[good].detach())

    x = borrowed(answer.x)
    with torch.enable_grad():
        others, costs = (
            pytree.tree_map(borrowed, objective.args),
            objective.with_graph(x, objective.args),
        )
        # A tensor that all problems share may also have as many rows as there are problems.
        helps = not costs.isfinite().all() and torch.equal(
            objective.with_graph(x, others)[success], costs[success]
        )
    return x, others if helps else objective.args


class Stationarity:
    """The conditions that hold at the answers, with a graph to the user's tensors.

    Its vectors are a step's coordinates, followed by a number for each row of the constraints.
    """

    def __init__(self, answer: Answer, success: Tensor) -> None:
        objective, rows = answer.objective, answer.rows
        self.variables = variables = objective.variables
        self._answer, self.success = answer, success
        x, args = _with_stand_ins(answer, success)
        self._x, multipliers = x.clone().requires_grad_(), x[..., :0].clone()
        self.is_active = multipliers > 0
        if rows is not None:
            self.is_active = (~rows.is_inequality | (answer.multipliers > 0)) & success[..., None]
            multipliers = answer.multipliers.where(self.is_active, 0)
        self._multipliers = multipliers.requires_grad_()
        self.values, self.lagrangian, self.gradient = self._evaluate(self._x, args)
        self.point, self._egrad = Point(variables, x), self.gradient.detach()
        self._is_smooth = objective.has_second_derivatives(x)
        if rows is not None or objective.jac or objective.hessp or objective.is_differenced:
            self._is_smooth &= self._has_whole_hessian(args)  # which the solver has not tested

    @torch.enable_grad()
    def _evaluate(self, x: Tensor, args: tuple) -> tuple[Tensor, Tensor, Tensor]:
        """Return the active rows, the Lagrangian and its gradient."""
        rows, cost = self._answer.rows, self._answer.objective.with_graph(x, args)
        values = (x[..., :0] if rows is None else rows.with_graph(x)).where(self.is_active, 0)
        lagrangian = cost - (self._multipliers * values).sum(-1)
        return values, lagrangian, torch.autograd.grad(lagrangian.sum(), x, create_graph=True)[0]

    def _has_whole_hessian(self, args: tuple) -> bool:
        def gradient(y: Tensor) -> Tensor:
            return self._evaluate(y.clone().requires_grad_(), args)[2].detach()

        def product(v: Tensor) -> Tensor | None:
            with suppress(RuntimeError):
                return torch.autograd.grad(self.gradient, self._x, v, True, materialize_grads=True)[
                    0
                ]
            return None

        return matches_differences(self.point, self._answer.objective.eps, gradient, product)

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
                "A gradient through a solve needs autograd's second derivatives of fun and the "
                "constraints. A compiled function, a custom operator and torch.cdist lack them."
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
            if (left > UNSOLVED).any():  # and the solution may be of any size
                raise RuntimeError(f"{_UNDETERMINED} Or else the problem needs float64.")
        if (left > UNSOLVED).any():
            warnings.warn(f"{_UNDETERMINED} The gradient leaves it out.", stacklevel=2)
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


def _pools(variables: Variables) -> np.ndarray:
    """Give each flat coordinate a number of its own, and all others of a point one."""
    pools = np.arange(variables.length)
    for block in variables.blocks:
        by_points = pools[block.span].reshape(block.points, -1)
        is_curved = ~block.flat_entries[: by_points.shape[1]]
        by_points[:, is_curved] = by_points[:, is_curved][:, :1]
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
            if not system.gradient.isfinite().all() and system.success.any():
                raise RuntimeError(
                    "A problem that has failed is not finite, and would make shared gradients NaN "
                    "though the loss leaves it out. Pass its data in args, or make them finite."
                )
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
        cost = torch.as_tensor(result[result._COST], dtype=torch.float64, device="cpu")
        with torch.enable_grad():
            conditions = system.gradient, system.values, system.lagrangian
            result._differentiate(
                *_Solved.apply(*conditions, system, result.status, answer.x, cost)
            )
