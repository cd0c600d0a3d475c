"""The units in which the augmented Lagrangian weighs its rows, and judges their violations."""

import numpy as np
import torch
from torch import Tensor

from ...manifolds.linalg import seeded_normal
from ...problems.constraints import PERTURBATION_UNITS, ConstraintSet
from ...problems.objective import Objective, PerProblem
from ...problems.point import Point, on_host, wide
from ..second_order.chart import AIM
from .units import flat_units

SLOPE_SAMPLES = 6
"""Random steps that estimate a gradient's norm: within a factor of 2, 19 times in 20."""


class Scaling:
    """The units of the variables and of the rows, at one point after another.

    Attributes:
        lengths: Each coordinate's unit, a step of which would change its point altogether.
        size: The point's own size in those units, or 1 if that is less.
        units: An estimate of the norm of each row's gradient, so that c / unit is a distance.
        tolerances: The violation of each row that is negligible, or that rounding explains.
    """

    _flat_units: np.ndarray
    _measured_at: Tensor

    def __init__(
        self,
        objective: Objective,
        rows: ConstraintSet,
        x: Tensor,
        start: Tensor,
        last: "Scaling | None" = None,
    ) -> None:
        variables, self.rows, self.point = rows.variables, rows, Point(rows.variables, x)
        self._objective, self._start = objective, start
        # Units are measured again once the point has moved by a good part of one.
        if last is not None and last.norm(x - last._measured_at).max() < 1 / 4:
            self._flat_units, self._measured_at = last._flat_units, last._measured_at
        else:
            known = None if last is None else last._flat_units
            self._flat_units, self._measured_at = flat_units(objective, rows, x, start, known), x
            rows.learn_units(self._flat_units)
        self.lengths = lengths = torch.from_numpy(self._flat_units.copy()).to(x)
        for block, size in zip(variables.blocks, self.point.sizes(), strict=True):
            if not block.is_entrywise:
                curved = block.span.start + np.flatnonzero(~block.flat_entries)
                lengths[..., curved] = self.column(np.where(size > 0, size / block.points**0.5, 1))
        self.values = rows.values(x)
        noise = rows.noise(x, self.values)
        # Short against a unit, and long against the rounding of a large offset.
        self.size = np.maximum(self.norm(self.point.magnitudes), 1)
        h = np.maximum(1 / 100, rows.eps**0.5 * self.size)
        slopes = own_slopes = self._slopes(h, 1.0)
        if len(flat := variables.flat):
            # An entry counts for no more than its size, or the distance that it has come.
            shares = torch.ones_like(x)
            shares[..., flat] = (x.abs().maximum((x - start).abs()) / lengths)[..., flat]
            own_slopes = self._slopes(h, shares.clamp_max(1))
        # A tenth, because the slopes are rough. No round resolves less than the point's rounding.
        share = max(AIM / 10, PERTURBATION_UNITS * rows.eps)
        self.tolerances = torch.maximum(share * own_slopes, noise)
        # A row that the manifold holds constant is measured against the size of its terms.
        is_constant = slopes * self.column(h / variables.length**0.5) <= noise
        slopes = torch.where(is_constant, noise / rows.eps / self.column(self.size), slopes)
        # A violated row that is flat here is still no further away than one unit.
        units = torch.maximum(slopes, rows.violations(self.values))
        self.units = torch.where((units > 0) & units.isfinite(), units, 1)

    def at(self, x: Tensor) -> "Scaling":
        return Scaling(self._objective, self.rows, x, self._start, self)

    def column(self, values: PerProblem) -> Tensor:
        return torch.from_numpy(np.array(values)).to(self.point.x)[..., None]

    def norm(self, v: Tensor) -> PerProblem:
        return on_host(wide(v / self.lengths).norm(dim=-1))

    def gradient_size(self, x: Tensor, egrad: Tensor) -> PerProblem:
        gradient = Point(self.rows.variables, x).stationarity(egrad)
        return on_host(wide(gradient * self.lengths).norm(dim=-1))

    def random_step(self, length: PerProblem, seed: int, shares: Tensor | float = 1.0) -> Tensor:
        noise = seeded_normal(self.point.x, 10 + seed)
        step = noise * self.column(length) / noise.norm(dim=-1, keepdim=True)
        return self.point.projected_step(step * self.lengths * shares)

    def _slopes(self, h: PerProblem, shares: Tensor | float) -> Tensor:
        ends = (self.random_step(h, seed, shares) for seed in range(SLOPE_SAMPLES))
        changes = torch.stack([self.rows.values(y) - self.values for y in ends])
        typical = wide(changes.nan_to_num(0, 0, 0)).norm(dim=0).to(self.values) / SLOPE_SAMPLES**0.5
        return typical * self.column(self.rows.variables.length**0.5 / h)

    def distance(self, errors: Tensor) -> PerProblem:
        """Return the largest error as a distance, counting only what is beyond its tolerance."""
        distances = torch.where(errors.abs() <= self.tolerances, 0, errors.abs() / self.units)
        return on_host(torch.nn.functional.pad(distances, (0, 1)).amax(-1))
