"""Find the unit of each flat entry from the problem itself, whatever its scale and origin.

A unit is the move that changes a function by as much as it typically changes, or that the entry's
own slope calls for. It is no longer than the function's quadratic model holds.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...problems.objective import PerProblem
from ..arrays import host, namespace, norm, random, some, unit
from .products import Hessian

Array = np.ndarray

CLEAR, SLACK = 1e4, 1e2
"""A second difference is wanted at the first multiple of its noise, to within the second."""
GROWTH, ROUNDS = 1e4, 8
"""A step grows by at most this factor a round, which covers 10²⁴ and more."""
CUT, CUTS = 8, 10
"""A unit over which the model fails is divided by the first, up to the second many times."""
SPREAD = 1e3
"""Many entries keep the units that they have until their rows of the Hessian spread this far."""
PROBES, BALANCINGS = 6, 12
"""Each balancing halves the logarithm of the spread."""


class Lines(NamedTuple):
    """Some functions along each of a few lines through a point. Arrays end in (line, function)."""

    values: Callable[[int, PerProblem], Array]
    """Returns the functions after a move of t along line k."""
    centre: Array
    """The functions at the point. They are NaN for a problem that is not wanted."""
    noise: Array
    up: Array
    down: Array
    """How far each line may be followed either way."""
    eps: float

    def rises(self, moves: Array) -> Array:
        """Return the change in each function after each line's move."""
        found = np.zeros((*moves.shape, self.centre.shape[-1]))
        for k in np.flatnonzero(moves.reshape(-1, moves.shape[-1]).any(0)).tolist():
            found[..., k, :] = self.values(k, moves[..., k][()]) - self.centre[..., 0, :]
        return np.where(np.isfinite(self.centre), found, 0)


def measure_units(
    lines: Lines, size: Array, travelled: Array, least_scales: Array, known: Array | None
) -> Array:
    """Return a unit for each line.

    Args:
        size, travelled: How far the point is along each from zero, and from its start.
        least_scales: A change in each function that is known to be typical.
        known: The units as they were last measured, if they were.
    """
    eps, width = lines.eps, np.where(lines.up + lines.down > 0, lines.up + lines.down, np.inf)
    rough = np.minimum(np.where(size + travelled > 0, np.maximum(size, travelled), 1), width)
    # At a zero of a function that is also the origin, its noise is only that of underflow.
    is_origin = (lines.centre == 0) & (size == 0).all(-1)[..., None, None]
    lines = lines._replace(noise=lines.noise * ~is_origin)
    first = (CLEAR * eps) ** 0.5 * (rough if known is None else known)
    signed_slopes, signed_curvatures, step = _derivatives(lines, first, 64 * eps * size)
    slopes, curvatures = abs(signed_slopes), abs(signed_curvatures)
    # A function changes by what a typical entry could gain, or has gained on its way here.
    own = np.where(curvatures > 0, slopes / curvatures, 0)
    come = np.maximum(np.minimum(size, travelled), eps**0.25 * size * (travelled == 0))[..., None]
    # Along a straight line, only bounds and the functions' own sizes suggest a length.
    to_zero = _typical((least_scales[..., None, :] / slopes).mT)
    known_length = np.minimum(width, np.where(to_zero > 0, to_zero, np.inf))
    straight = np.where(
        known_length < np.inf, np.minimum(known_length, np.where(size > 0, size, np.inf)), 0
    )
    changes = np.where(
        curvatures > 0, curvatures * come**2, slopes * np.maximum(travelled, straight)[..., None]
    )
    resolved = lines.noise[..., 0, :] / eps**0.5
    scales = np.max([_typical(slopes * own), _typical(changes), least_scales], 0)
    scales = np.where(is_curved := (curvatures > 0).any(-2), np.maximum(scales, resolved), scales)
    spans = slopes * rough[..., None] + curvatures * rough[..., None] ** 2
    scales = np.maximum(np.where(scales > 0, scales, _typical(spans)), resolved)[..., None, :]
    reaches = np.maximum(np.fmin(scales / slopes, np.sqrt(scales / curvatures)), own)
    # A linear function holds at any length, and so only settles what the others leave open.
    units = np.where(np.expand_dims(is_curved, -2) & (reaches > 0), reaches, np.inf).min(-1)
    units = np.where(units < np.inf, units, 1 / _typical(1 / reaches.mT))
    units = np.minimum(np.where(units < np.inf, units, rough), width)
    pending = (slopes + curvatures > 0).any(-1)
    for cuts in range(CUTS):
        if not some(pending := pending & (units > CUT * step)):
            break
        excess = 0 * units
        for move in (np.minimum(units, lines.up), -np.minimum(units, lines.down)):
            t = (move * pending)[..., None]
            misfit = lines.rises(t[..., 0]) - t * (signed_slopes + t * signed_curvatures / 2)
            allowed = (
                abs(t) * (slopes + abs(t) * curvatures) + CLEAR * lines.noise + eps**0.5 * scales
            )
            excess = np.maximum(excess, np.where(misfit == 0, 0, 2 * abs(misfit) / allowed).max(-1))
        pending = pending & ~(excess <= 1)
        # A unit that is still too long by then may be so by any number of orders, as that of x⁴.
        cut = np.fmax(np.minimum(excess**0.25, np.sqrt(units / step)) * (cuts >= CUTS / 2), CUT)
        units = np.where(pending, units / cut, units)
    return power_of_two(np.maximum(units, 1024 * eps * size))


def power_of_two(values: Array) -> Array:
    return np.exp2(np.round(np.log2(np.where((values > 0) & (values < np.inf), values, 1))))


def _typical(values: Array) -> Array:
    """Return the lower median over the lines of those values that are positive, or else zero."""
    is_usable = (values > 0) & (values < np.inf)
    ranked = np.sort(np.where(is_usable, values, np.inf), -2)
    middle = np.maximum(is_usable.sum(-2, keepdims=True) - 1, 0) // 2
    median = np.take_along_axis(ranked, middle, -2)[..., 0, :]
    return np.where(median < np.inf, median, 0)


def _derivatives(lines: Lines, t: Array, shortest: Array) -> tuple[Array, Array, Array]:
    """Return each slope and curvature, or zero where noise hides it, and the step that told."""
    eps, noise, steps = lines.eps, lines.noise, t
    slopes, curvatures = np.zeros((2, *t.shape, noise.shape[-1]))
    longest, clear = (lines.up + lines.down) / 4, min(CLEAR, eps**-0.35)
    pending = (longest > 0) & np.isfinite(lines.centre).any(-1)
    for _ in range(ROUNDS):
        t = np.minimum(power_of_two(np.maximum(t, shortest)), longest)
        # Beside a bound, the three points lie to one side.
        shifts = np.where(lines.up < t, -1, np.where(lines.down < t, 1, 0))
        ends = np.array([lines.rises((shifts + i) * t * pending) for i in (-1, 0, 1)])
        bend = ends[0] + ends[2] - 2 * ends[1]
        rise = (ends[2] - ends[0]) / 2 - shifts[..., None] * bend
        error = np.maximum(noise, eps * abs(ends).max(0))
        is_finite, ratio = np.isfinite(bend).all(-1), np.nan_to_num(abs(bend) / error).max(-1)
        is_kept = (pending & is_finite)[..., None]
        # What a longer step showed and this one belies was rounding, or the end of a plateau.
        span = t[..., None]
        is_belied = is_kept & (
            abs(ends).max(0) < abs(slopes * span + curvatures * span**2) / SLACK - error
        )
        is_belied &= noise > 0  # a cost that has rounded to zero hides its noise
        slopes, curvatures = slopes * ~is_belied, curvatures * ~is_belied
        slopes = np.where(is_kept & (abs(rise) > 10 * error), rise / t[..., None], slopes)
        is_kept = is_kept & (abs(bend) > 10 * error)
        agrees = (abs(bend - curvatures * t[..., None] ** 2) <= abs(bend) / 10 + 10 * error).all(-1)
        curvatures = np.where(is_kept, bend / t[..., None] ** 2, curvatures)
        steps = np.where(is_kept.any(-1), t, steps)
        # A step is too long if it bends a function far beyond its noise, and beside its slope.
        is_long = ~is_finite | ((ratio > clear * SLACK) & (abs(bend) > abs(rise) / SLACK).any(-1))
        is_long &= ~(is_finite & agrees)
        is_straight = (abs(rise) * eps**0.75 > noise) & (noise > 0)
        is_linear = is_straight.any(-1) & (is_straight | (rise == 0)).all(-1)
        is_short = is_finite & (ratio <= 10) & ~is_linear
        longest = np.where(pending & is_long, t / 2, longest)
        pending = pending & ((is_long & (t > 2 * shortest)) | (is_short & (2 * t <= longest)))
        if not some(pending):
            break
        factor = np.clip(np.sqrt(clear / np.where(ratio > 10, ratio, 0)), 1 / GROWTH, GROWTH)
        t = t * np.where(is_finite, factor, 1 / GROWTH)
    return slopes, curvatures, steps


def imbalance(
    hessian: Hessian, index: np.ndarray, wanted: PerProblem, is_first: bool
) -> Array | None:
    """Return factors that level the Hessian's rows for many entries, or None if they are level.

    This is one round of Ruiz's equilibration, with each row's norm estimated from random products
    (Bradley and Murray, 2011).
    """
    chart, squares = hessian.chart, 0 * hessian.chart.gradient
    xp, probes = namespace(chart.gradient), 2 if is_first else PROBES
    for k in range(probes):
        d = unit(chart.face(random(30 + k, chart.gradient)))
        squares = xp.hypot(squares, hessian.times(d, wanted))
    rows, is_free = host(squares[..., index]), host(d[..., index]) != 0
    rows = np.where(is_free, np.hypot(rows, host(chart.gradient[..., index])), np.nan)
    typical = np.fmax.reduce(rows, -1, keepdims=True)
    if chart.curved is not None:  # whose units are fixed
        others = norm(squares * chart.curved) / (d.shape[-1] - len(index)) ** 0.5
        typical = np.where(others[..., None] > 0, others[..., None], typical)
    factors = np.sqrt(typical / rows)
    # By chance, the least of n estimates from k probes is too small by about n^(1/k).
    spread = SPREAD if is_first else max(10, 4 * len(index) ** (1 / PROBES))
    if not some(abs(np.log(factors[rows > 0])) > np.log(spread) / 2):
        return None
    return np.where(np.isfinite(factors), factors, 1.0)
