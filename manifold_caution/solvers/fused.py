"""The commonest problems on compiled kernels: one real float64 variable on a CPU.

The loop, the searches and the tests are the usual ones. Only the vector arithmetic is replaced.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..kernels import backend
from ..problems.objective import Differentiable
from .lanes import Lanes, dot, norm
from .problem import Iterate, Problem, Secant

LARGEST = 2**18
"""Beyond this many coordinates, or multiplications at one point, torch and its threads win."""


def make_problem(
    objective: Differentiable, preconditioner: Callable | None, fused: bool
) -> Problem:
    """Return the problem, on the kernels if they cover it."""
    variables = objective.variables
    block, manifold = variables.blocks[0], variables.blocks[0].manifold
    form, shape = manifold.kernel_form(), block.shape[len(block.shape) - manifold.ndim :]
    suits = len(variables.blocks) == 1 and block.dtype == torch.float64 and variables.given.is_cpu
    if not (fused and form and suits and preconditioner is None and block.length <= LARGEST):
        return Problem(objective, preconditioner)
    if form.kind == "sphere" and form.radius is not None:
        return FusedProblem(objective, form.kind, 1, int(np.prod(shape)), form.radius)
    if form.kind in ("stiefel", "grassmann") and shape[1] <= shape[0] <= LARGEST / shape[1] ** 2:
        return FusedProblem(objective, form.kind, shape[0], shape[1], 1.0)
    return Problem(objective, preconditioner)


class FusedProblem(Problem):
    def __init__(
        self, objective: Differentiable, kind: str, rows: int, columns: int, radius: float
    ) -> None:
        super().__init__(objective)
        self.kernels, self.radius, lanes = backend("solver"), radius, self.variables.lanes
        points = self.variables.blocks[0].points
        code = getattr(self.kernels, kind.upper())
        self.shape = (code, lanes[0] if lanes else 1, points, rows, columns)

    def iterate(self, x: Tensor, cost: Lanes, egrad: Tensor) -> Iterate:
        return FusedIterate(self, x, cost, egrad)

    def tensor(self, flat: np.ndarray) -> Tensor:
        return torch.from_numpy(flat.reshape(self.shape[1], -1) if self.variables.lanes else flat)

    def per_lane(self, sums: np.ndarray) -> np.ndarray:
        return sums if self.variables.lanes else sums[:, 0]

    def array(self, values: Lanes) -> np.ndarray:
        return (
            values if isinstance(values, np.ndarray) else np.array([values] * self.shape[1], float)
        )


def flat(v: Tensor) -> np.ndarray:
    return v.numpy().ravel()


class FusedIterate(Iterate):
    problem: FusedProblem

    def _settle(self) -> None:
        problem = self.problem
        self._x, self._egrad = flat(self.x), flat(self.egrad)
        self._covector, squares = problem.kernels.settle(self._x, self._egrad, problem.shape)
        self.covector = self.gradient = problem.tensor(self._covector)
        norms = problem.per_lane(np.sqrt(squares))
        self.grad_norm, self.x_norm, self.egrad_norm = norms[0], norms[1], norms[2]

    def project(self, v: Tensor) -> Tensor:
        problem = self.problem
        return problem.tensor(problem.kernels.project(self._x, flat(v), problem.shape))

    kinks = None

    def face(self, v: Tensor) -> Tensor:
        return self.project(v)

    def sharp(self, c: Tensor) -> Tensor:
        return c

    def length(self, v: Tensor) -> Lanes:
        return norm(v)

    def magnitudes(self) -> list[tuple[Lanes, bool]]:
        return [(self.x_norm, True)]

    def pull_norm(self) -> Lanes:
        return self.egrad_norm

    def slope_at(self, there: Iterate, d: Tensor, t: Lanes) -> Lanes:
        return dot(there.covector, d)

    def restrict(self, c: Tensor) -> Tensor:
        return self.project(c)

    def retract(self, v: Tensor, t: Lanes = 1.0) -> Tensor:
        problem = self.problem
        point = problem.kernels.retract(
            self._x, flat(v), problem.array(t), problem.radius, problem.shape
        )
        return problem.tensor(point)

    def _bent(self, product: Tensor, v: Tensor) -> Tensor:
        problem = self.problem
        return problem.tensor(
            problem.kernels.hessian(self._x, self._egrad, flat(product), flat(v), problem.shape)
        )

    def since(self, before: Any) -> Secant:
        problem = self.problem
        s, y, sums = problem.kernels.secant(
            before._x, before._covector, self._x, self._covector, problem.shape[1]
        )
        sums = problem.per_lane(sums)
        return Secant(
            before, self, problem.tensor(s), problem.tensor(y), np.sqrt(sums[0]), sums[1], sums[2]
        )
