"""What counts as a negligible step, and as a negligible violation."""

import numpy as np

from ...problems.constraints import PERTURBATION_UNITS
from ...problems.point import on_host
from ..iteration import DISTANCE
from .model import Array, Model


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
        self._greatest_norms: Array = (
            norms if last is None else np.maximum(norms, last._greatest_norms)
        )
        length_scales = np.where(self._greatest_norms > 0, np.minimum(self._greatest_norms, 1), 1)
        length_scale = np.repeat(length_scales, [block.length for block in blocks])

        def along_axes(lengths: Array) -> Array:
            return np.where(model.is_flat, lengths @ abs(model.basis) / model.scales, 1)

        self.lengths = along_axes(np.maximum(x, length_scale))
        rounding = PERTURBATION_UNITS * model.problem.eps * self.lengths
        self.steps = np.maximum(DISTANCE * along_axes(length_scale), rounding)

    @property
    def allowances(self) -> Array:
        """The violation of each row that noise explains, or that a negligible step would mend."""
        return self.model.noise + abs(self.model.jacobian) @ self.steps

    def is_negligible(self, step: Array) -> bool:
        return bool((abs(step) <= self.steps).all())

    def holds(self, values: Array) -> bool:
        return bool((self.model.problem.violations(values) <= self.allowances).all())
