"""The units of a constrained problem's flat entries, from its cost and its rows together."""

import numpy as np
import torch
from torch import Tensor

from ...problems.constraints import ConstraintSet
from ...problems.objective import Objective, PerProblem, value_or_nan
from ...problems.point import on_host
from ..second_order.examination import MOST_DENSE
from ..second_order.units import Lines, measure_units, power_of_two


def flat_units(
    objective: Objective, rows: ConstraintSet, x: Tensor, start: Tensor, known: np.ndarray | None
) -> np.ndarray:
    """Return a unit for each entry that is flat, and 1 for the others."""
    flat, units = rows.variables.flat, np.ones(x.shape)
    size, travelled, up, down = (
        abs(on_host(v))[..., flat] for v in (x, x - start, rows.high - x, x - rows.low)
    )
    if not 0 < len(flat) <= MOST_DENSE:
        units[..., flat] = power_of_two(
            np.maximum(size, travelled).max(-1, keepdims=True, initial=0)
        )
        return units

    def functions(y: Tensor) -> np.ndarray:
        return np.concatenate(
            [np.asarray(objective.value(y))[..., None], on_host(rows.values(y))], -1
        )

    def values(k: int, t: PerProblem) -> np.ndarray:
        y = x.clone()
        y[..., flat[k]] += torch.as_tensor(t, dtype=y.dtype, device=y.device)
        return value_or_nan(functions, y.clamp(rows.low, rows.high)) + 0 * centre

    centre, eps = functions(x), max(objective.eps, rows.eps)
    noise = np.nan_to_num(
        rows.spread(lambda y: torch.from_numpy(functions(y)).to(x), x, centre).numpy(force=True)
    )
    lines = Lines(values, centre[..., None, :], noise[..., None, :], up, down, eps)
    # A row's own size is a change that matters, unless it is met already or will never bind.
    least = np.where(np.isfinite(centre), abs(centre), 0)
    least[..., 0] = 0
    units[..., flat] = measure_units(
        lines, size, travelled, least, None if known is None else known[..., flat]
    )
    return units
