"""What counts as a negligible step, and as a negligible violation."""

import numpy as np

from ...problems.constraints import NUDGE
from ...problems.point import on_host
from .model import Array, Model

DISTANCE = 1e-8
"""A step is negligible below this share of the variables' size: the documented accuracy."""


class Tolerance:
    """The tolerances at one point, in its model's units.

    A flat variable's own units are unknown. It is taken to matter on a length of 1, or on the
    largest norm that it has had if that is less. A large offset excuses only its own rounding.

    Attributes:
        lengths: The size of the variable along each axis.
        steps: The longest step along each axis that is negligible.
    """

    def __init__(self, model: Model, last: "Tolerance | None" = None) -> None:
        self.model, x, blocks = model, abs(on_host(model.x)), model.problem.variables.blocks
        norms = np.array([np.linalg.norm(x[block.span]) for block in blocks])
        self._peaks: Array = norms if last is None else np.maximum(norms, last._peaks)
        details = np.where(self._peaks > 0, np.minimum(self._peaks, 1), 1)
        detail = np.repeat(details, [block.length for block in blocks])

        def along_axes(lengths: Array) -> Array:
            return np.where(model.is_flat, lengths @ abs(model.basis) / model.scales, 1)

        self.lengths = along_axes(np.maximum(x, detail))
        rounding = NUDGE * model.problem.eps * self.lengths
        self.steps = np.maximum(DISTANCE * along_axes(detail), rounding)

    @property
    def allowances(self) -> Array:
        """The violation of each row that noise explains, or that a negligible step would mend."""
        return self.model.noise + abs(self.model.jacobian) @ self.steps

    def is_negligible(self, step: Array) -> bool:
        return bool((abs(step) <= self.steps).all())

    def holds(self, values: Array) -> bool:
        return bool((self.model.problem.violations(values) <= self.allowances).all())
