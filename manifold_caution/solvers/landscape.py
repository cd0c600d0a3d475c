"""A cost over its manifold, on NumPy arrays where the geometry is compiled and else on tensors."""

from collections.abc import Callable
from functools import cache, cached_property
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._settings import clock
from ..problems.objective import DOMAIN_ERRORS, Differentiable, PerProblem
from ..problems.point import Point
from ..problems.variables import Variables
from .arrays import Vector, choose, norm, where

LARGEST_COMPILED = 2**18
"""Beyond this many coordinates in a problem, or multiplications at a point, torch's threads win."""

BLOCK = np.dtype(
    [(name, int) for name in ("kind", "start", "points", "rows", "columns")]
    + [("is_single", bool), ("keeps_norm", bool), ("radius", float)],
    align=True,
)
NO_BLOCKS = np.zeros(0, BLOCK)
_KINDS = ("flat", "sphere", "stiefel", "grassmann")


@cache
def compiled(module: str) -> Any:
    """Import compiled code on first use, as Numba is slow to load. Return None if it is off."""
    with clock.compiling:
        is_on = import_module("..kernels.jit", __package__).IS_ON
        return import_module(module, __package__) if is_on else None


def _compiled_blocks(variables: Variables) -> np.ndarray:
    """Describe the variables to the compiled geometry, or return no rows if it lacks any."""
    rows = []
    for block in variables.blocks:
        form = block.manifold.kernel_form()
        is_wide_enough = block.dtype.to_real() in (torch.float32, torch.float64)
        if form is None or form.kind not in _KINDS or not is_wide_enough:
            return NO_BLOCKS
        height, width = 1, block.length // block.points
        if _KINDS.index(form.kind) > 1:
            height, width = block.shape[-2:]
            if block.is_complex or not width <= height <= LARGEST_COMPILED / width**2:
                return NO_BLOCKS
        single = block.dtype.to_real() == torch.float32
        shape = (block.span.start, block.points, height, width)
        rows.append(
            (_KINDS.index(form.kind), *shape, single, form.radius is None, form.radius or 1.0)
        )
    return np.array(rows, BLOCK)


class CompiledPoint:
    """What the solvers ask of a `Point`, on arrays in double precision."""

    is_bounded = False

    def __init__(self, variables: Variables, blocks: np.ndarray, x: np.ndarray) -> None:
        self.variables, self._blocks, self._kernels = (
            variables,
            blocks,
            compiled("..kernels.geometry"),
        )
        self.x = self.magnitudes = x
        self._flat = x.ravel()

    def _apply(self, task: int, start: Vector, egrad: Vector, v: Vector) -> np.ndarray:
        out = start.copy()
        self._kernels.apply(task, out.ravel(), self._flat, egrad.ravel(), v.ravel(), self._blocks)
        return out

    def face(self, v: Vector, *_: Vector) -> np.ndarray:
        return self._apply(self._kernels.PROJECT, v, self.x, self.x)

    stationarity = face

    def hessian(self, egrad: Vector, product: Vector, v: Vector) -> np.ndarray:
        return self._apply(self._kernels.CORRECT, product, egrad, v)

    def retract(self, v: Vector) -> np.ndarray:
        return self._apply(self._kernels.RETRACT, self.x, self.x, v)

    def difference(self, y: Vector) -> np.ndarray:
        return y - self.x

    def vector(self, c: Vector) -> np.ndarray:
        return c

    coordinates = pullback = vector

    def gradient_norm(self, egrad: Vector) -> PerProblem:
        return norm(self.face(egrad))

    def length(self, v: Vector) -> PerProblem:
        return norm(v)

    def sizes(self) -> list[PerProblem]:
        return [norm(self.x[..., block.span]) for block in self.variables.blocks]


class Landscape:
    """Evaluates a cost. Before each evaluation it calls `check`, which may end the run."""

    def __init__(
        self, cost: Differentiable, may_compile: bool, check: Callable[[], None] = lambda: None
    ) -> None:
        self.cost, self.variables, self.check = cost, cost.variables, check
        variables, self.blocks = cost.variables, NO_BLOCKS
        suits = may_compile and variables.given.is_cpu and variables.length <= LARGEST_COMPILED
        if suits and len(blocks := _compiled_blocks(variables)) and compiled("..kernels.geometry"):
            self.blocks = blocks
        self.is_compiled = len(self.blocks) > 0

    def tensor(self, v: Vector) -> Tensor:
        return torch.from_numpy(v).to(self.variables.dtype) if self.is_compiled else v

    def vector(self, v: Tensor) -> Vector:
        return np.array(v.numpy(), np.float64) if self.is_compiled else v

    def point(self, x: Vector) -> Any:
        if self.is_compiled:
            return CompiledPoint(self.variables, self.blocks, x)
        return Point(self.variables, x)

    def has_length_scale(self, site: "Site") -> bool:
        """Whether every variable that is not flat has a size of its own, as a sphere does."""
        return self.is_compiled or all(space.has_length_scale for space in site.point.spaces)

    def value(self, x: Vector) -> PerProblem:
        self.check()
        return self.cost.value_on_arrays(x) if self.is_compiled else self.cost.value(x)

    def egrad(self, x: Vector) -> Vector:
        """Return the gradient at a probe, or NaN. The next evaluation may overwrite it."""
        self.check()
        try:
            return self.cost.on_arrays(x, None) if self.is_compiled else self.cost.gradient(x)
        except DOMAIN_ERRORS:
            return x * np.nan

    def site(self, x: Vector) -> "Site":
        self.check()
        if self.is_compiled:
            costs = np.empty(self.variables.batch_shape)
            egrad = self.cost.on_arrays(x, costs).copy()
            return Site(self, self.point(x), costs[()], egrad)
        return Site(self, self.point(x), *self.cost.value_and_gradient(x))


class Site:
    """A batch of points, with their costs and gradients."""

    def __init__(self, landscape: Landscape, point: Any, cost: PerProblem, egrad: Vector) -> None:
        self.landscape, self.point, self.cost, self.egrad = landscape, point, cost, egrad
        self.x: Vector = point.x

    @cached_property
    def gradient(self) -> Vector:
        """A covector that is zero exactly where no step descends."""
        return self.point.stationarity(self.egrad)

    @cached_property
    def gradient_norm(self) -> PerProblem:
        if self.landscape.variables.orthonormal:
            return norm(self.gradient)
        return self.point.gradient_norm(self.egrad)

    @cached_property
    def is_finite(self) -> PerProblem:
        return np.isfinite(self.cost) & np.isfinite(self.gradient_norm)

    @cached_property
    def exact_products(self) -> Callable[[Tensor], Tensor | None] | None:
        return self.landscape.cost.hessian(self.landscape.tensor(self.x))

    def replaced(self, chosen: PerProblem, other: "Site") -> "Site":
        """Return the site in which the chosen problems are at the other one."""
        if chosen.all() or not chosen.any():
            return other if chosen.all() else self
        x, egrad = choose(chosen, other.x, self.x), choose(chosen, other.egrad, self.egrad)
        cost = where(chosen, other.cost, self.cost)
        return Site(self.landscape, self.landscape.point(x), cost, egrad)
