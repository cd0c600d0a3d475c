"""The problem to first order at one point, in a basis of the tangent space.

All of it is dense, in NumPy and in double precision. The basis is scaled so that a step of length
1 would change the point altogether.
"""

from functools import cached_property
from typing import Any

import numpy as np
import scipy.linalg
import torch
from torch import Tensor

from ...manifolds import TangentSpace
from ...manifolds.linalg import from_real_view, real_view
from ...problems.constraints import NOISE_MARGIN, PERTURBATION_UNITS, ConstraintSet, rounding_scales
from ...problems.objective import Objective
from ...problems.point import Point, on_host
from ...problems.variables import Block
from ..second_order.chart import AIM
from .units import flat_units

Array = np.ndarray


class Problem:
    """A cost and its rows: first the constraints', and then one for each bound of a `Box`."""

    def __init__(self, objective: Objective, constraints: ConstraintSet, start: Tensor) -> None:
        self.objective, self.constraints = objective, constraints
        self.variables, self.start = objective.variables, on_host(start)
        self.low, self.high = on_host(constraints.low), on_host(constraints.high)
        self.is_free = self.low < self.high
        lower, upper = (
            np.flatnonzero(np.isfinite(b) & self.is_free) for b in (self.low, self.high)
        )
        self.bounded = np.r_[lower, upper]
        self.bound_signs = np.r_[np.ones(len(lower)), -np.ones(len(upper))]
        self.limits = np.r_[self.low[lower], self.high[upper]]
        self.is_bound = np.arange(constraints.count + len(self.bounded)) >= constraints.count
        self.is_equality = np.zeros_like(self.is_bound)
        self.is_equality[~self.is_bound] = ~constraints.is_inequality.numpy(force=True)
        self.is_differenced = constraints.is_differenced or objective.differences is not None
        self.flat = self.variables.flat[self.is_free[self.variables.flat]]
        """The coordinates of the flat entries that can move, which are axes of every model."""
        self.units: Any = None
        self.measure_units(start)

    def measure_units(self, x: Tensor) -> None:
        start = torch.from_numpy(self.start).to(x)
        self.units = flat_units(self.objective, self.constraints, x, start, self.units)
        self.objective.learn_units(self.units)
        self.constraints.learn_units(self.units)

    @property
    def eps(self) -> float:
        return max(self.objective.eps, self.constraints.eps)

    @property
    def gradient_eps(self) -> float:
        """The relative error of a gradient. A central difference keeps 2/3 of the digits."""
        return self.eps ** (2 / 3) if self.is_differenced else self.eps

    def values(self, x: Tensor) -> Array:
        slack = self.bound_signs * (on_host(x)[self.bounded] - self.limits)
        return np.r_[on_host(self.constraints.values(x)), slack]

    def violations(self, values: Array) -> Array:
        return abs(np.where(self.is_equality, values, np.minimum(values, 0)))


class Sample:
    """The cost and the rows at a point, without derivatives until they are asked for."""

    def __init__(self, problem: Problem, x: Tensor, values: Array | None = None) -> None:
        self.problem, self.x = problem, x
        self.values = problem.values(x) if values is None else values
        self.known_egrad: Tensor | None = None

    @cached_property
    def cost(self) -> float:
        objective = self.problem.objective
        if not (callable(objective.jac) or objective.differences):
            cost, self.known_egrad = objective.value_and_gradient(self.x)  # one call gives both
            return float(cost)
        return float(objective.value(self.x))

    @cached_property
    def jacobian(self) -> Array:
        return on_host(self.problem.constraints.jacobian(self.x))

    def egrad(self) -> Array:
        if self.known_egrad is None:
            self.known_egrad = self.problem.objective.gradient(self.x)
        return on_host(self.known_egrad)


class Model:
    """The gradients of the cost and of every row at a `Sample`.

    Attributes:
        basis: Orthonormal columns, in the coordinates of the variables' spaces.
        scales: The length of a unit step along each column.
        is_flat: Which columns are entries of a flat or `Box` variable.
        gradient, jacobian: The slopes of the cost and of the rows along those unit steps.
        units: The norm of each row's gradient, or 0 if that is lost in rounding.
        noise: What rounding could add to each row's value.
    """

    def __init__(self, sample: Sample) -> None:
        self.sample, self.problem, self.x = sample, sample.problem, sample.x
        problem = self.problem
        rounding = on_host(rounding_scales(problem.variables, self.x))
        self.point = Point(problem.variables, self.x)
        frames = [
            _frame(block, space, problem.is_free[block.span], problem.units[block.span])
            for block, space in zip(problem.variables.blocks, self.point.spaces, strict=True)
        ]
        bases, vectors, scales, flags = zip(*frames, strict=True)
        self.basis, self.scales = scipy.linalg.block_diag(*bases), np.concatenate(scales)
        self.is_flat = np.concatenate(flags)
        self.directions = scipy.linalg.block_diag(*vectors) * self.scales
        self.egrad, differences = sample.egrad(), problem.objective.differences
        errors = 0 * self.egrad if differences is None else differences.errors
        self.gradient_errors = errors @ abs(self.basis) * self.scales
        sizes = abs(on_host(self.x)) @ abs(self.basis) / self.scales
        self.magnitudes = np.where(self.is_flat, sizes, 1)
        rows = sample.jacobian
        rows[np.isinf(sample.values[~problem.is_bound])] = 0
        self.gradient = self.egrad @ self.directions
        bounds = problem.bound_signs[:, None] * self.directions[problem.bounded]
        self.jacobian = np.r_[rows @ self.directions, bounds]
        self.is_finite = bool(np.isfinite(self.gradient).all() and np.isfinite(self.jacobian).all())
        # Rounding x alone moves a row by eps·|∇c|ᵀ|x|. A differenced ∇c lacks its normal part.
        noise = PERTURBATION_UNITS * problem.eps * (abs(rows) @ rounding)
        if problem.constraints.is_differenced:
            values = torch.from_numpy(sample.values[~problem.is_bound]).to(self.x)
            noise = np.maximum(noise, on_host(problem.constraints.noise(self.x, values)))
        self.noise = np.r_[noise, np.zeros(len(bounds))]
        self.units = np.linalg.norm(self.jacobian, axis=1)
        amplified = problem.eps ** (-1 / 3) if problem.constraints.is_differenced else 1
        # Rounding x leaves a value uncertain in proportion to x's size, but not a slope.
        size = self.magnitudes.max(initial=1) ** (1 / 3 if amplified > 1 else 1)
        self.slope_noise = amplified * self.noise / size
        self.gradient_noise = len(self.scales) ** 0.5 * self.slope_noise
        self.units[self.units <= NOISE_MARGIN * self.gradient_noise] = 0
        self.jacobian[self.units == 0] = 0
        self._terms = float(abs(self.egrad) @ rounding)

    def rescaled(self) -> "Model":
        """Return the model in the problem's present units, with its rows' noise measured."""
        problem, sample = self.problem, self.sample
        model = Model(Sample(problem, self.x, sample.values) if problem.is_differenced else sample)
        values = torch.from_numpy(sample.values[~problem.is_bound]).to(self.x)
        measured = on_host(problem.constraints.noise(self.x, values))
        model.noise[: len(measured)] = np.maximum(model.noise[: len(measured)], measured)
        return model

    @property
    def cost_noise(self) -> float:
        """What the rounding of x and of the result could add to the cost."""
        return PERTURBATION_UNITS * self.problem.eps * (abs(self.sample.cost) + self._terms)

    @cached_property
    def negligible_steps(self) -> Array:
        """The longest step along each axis that calls for the certificate."""
        come = abs(on_host(self.x) - self.problem.start) @ abs(self.basis) / self.scales
        lengths = np.where(self.is_flat, np.minimum(np.maximum(self.magnitudes, come), 1), 1)
        rounding = PERTURBATION_UNITS * self.problem.eps * np.maximum(self.magnitudes, 1)
        return np.maximum(AIM * lengths, rounding)

    @property
    def allowances(self) -> Array:
        """The violation of each row that noise explains, or that a negligible step would mend."""
        return self.noise + abs(self.jacobian) @ self.negligible_steps

    def is_negligible(self, step: Array) -> bool:
        return bool((abs(step) <= self.negligible_steps).all())

    def holds(self, values: Array) -> bool:
        return bool((self.problem.violations(values) <= self.allowances).all())

    def lagrangian_gradient(self, multipliers: Array) -> Array:
        return self.gradient - multipliers @ self.jacobian

    def grad_norm(self, multipliers: Array) -> float:
        return float(np.linalg.norm(self.lagrangian_gradient(multipliers) / self.scales))

    def distances(self, values: Array) -> Array:
        """Return each row's violation beyond its noise, over the norm of its gradient."""
        excess = np.maximum(self.problem.violations(values) - self.noise, 0)
        return np.where(excess == 0, 0, excess / self.units)

    def retract(self, step: Array) -> Tensor:
        """Return the point that a step reaches. An entry that reaches a bound is exactly on it."""
        problem, change = self.problem, self.basis @ (self.scales * step)
        y = self.point.retract(torch.from_numpy(change).to(self.x))
        # The step's own rounding is in proportion to the longest of its parts, in their units.
        sizes = abs(on_host(self.x)) + abs(change) + abs(step).max(initial=0) * problem.units
        slack = PERTURBATION_UNITS * problem.variables.eps * sizes
        for limit in (problem.constraints.low, problem.constraints.high):
            lands = (abs(on_host(y - limit)) <= slack) & (change != 0)
            y = torch.where(torch.from_numpy(lands).to(y.device), limit, y)
        return y

    def transport(self, there: "Model") -> Array:
        """Return the matrix that carries a step to another point, and keeps its true length."""
        overlap = there.basis.T @ self.basis
        if not self.is_flat.all():
            left, _, right = np.linalg.svd(overlap, full_matrices=False)
            overlap = left @ right
        return overlap * self.scales / there.scales[:, None]


def _frame(
    block: Block, space: TangentSpace, is_free: Array, units: Array
) -> tuple[Array, Array, Array, Array]:
    """Return a variable's basis, the same as ambient vectors, its scales, and which are flat."""
    magnitudes = abs(on_host(real_view(space.magnitudes))).ravel()
    if block.is_entrywise:
        basis = np.eye(block.length)[:, is_free]
        return basis, basis, units[is_free], np.full(basis.shape[1], True)
    # The points of a variable are independent, so one projection serves an axis of each.
    size, like = block.length // block.points, real_view(space.x)
    is_flat = block.flat_entries  # which keep their own axes
    axes = torch.from_numpy(np.diag(~is_flat[:size])).to(like)[:, None].expand(-1, block.points, -1)
    projected = [
        space.project(from_real_view(axis.reshape(like.shape).contiguous(), space.x))
        for axis in axes
    ]
    projection, vectors = (
        on_host(real_view(torch.stack(columns)))
        .reshape(size, block.points, size)
        .transpose(1, 2, 0)
        for columns in (projected, [space.vector(column) for column in projected])
    )
    # A projection's singular values are zero, or else at least 1.
    left, singular, _ = np.linalg.svd(projection)
    is_tangent, points = (singular > 1 / 2).ravel(), np.arange(block.points)
    whole = np.zeros((2, block.points, size, block.points, size))
    whole[0, points, :, points], whole[1, points, :, points] = left, vectors @ left
    basis, vectors = whole.reshape(2, block.length, -1)[..., is_tangent]
    scale = max(magnitudes[~is_flat].max(), not space.has_length_scale)
    scales, flat = (
        np.r_[np.full(basis.shape[1], scale or 1.0), units[is_flat]],
        np.eye(block.length)[:, is_flat],
    )
    return (
        np.c_[basis, flat],
        np.c_[vectors, flat],
        scales,
        np.arange(len(scales)) >= basis.shape[1],
    )
