"""Walk away from a point in geometric steps, and let real costs refute what the model says."""

from typing import NamedTuple

import numpy as np

from ...problems.objective import PerProblem, value_or_nan
from ..arrays import Vector, choose, namespace, norm, random, scaled, some, unit, where
from .chart import Chart
from .noise import Noise

RATIO = 8
"""Each rung is this many times as far out as the last."""
FINE_RATIO = 1.07
FAR, FAR_RATIO = 1e3, 1e3
"""Beyond the first length, the rungs grow by the second."""
FALL, RISE = 10, 100
"""A cost has clearly fallen, or risen, by these multiples of its noise."""
ABRUPT = RATIO**8
"""At a minimum the cost rises as a low power. It rises by more in a rung at a plateau's edge."""


class Climb(NamedTuple):
    """What a ladder found on one side of the point."""

    fall: PerProblem
    """The greatest clear fall in cost, or zero."""
    best: PerProblem
    """The length at which that was."""
    reach: PerProblem
    """The length at which the ladder ended."""
    rose: PerProblem
    """Whether that was because the cost had risen."""
    is_abrupt: PerProblem


def rise_along(chart: Chart, t: PerProblem, d: Vector, wanted: PerProblem) -> PerProblem:
    rise = value_or_nan(chart.value, choose(wanted, scaled(t, d))) - chart.cost
    return where(rise > -np.inf, rise, np.nan)


def climb(
    chart: Chart, d: Vector, t: PerProblem, limit: PerProblem, noise: PerProblem, wanted: PerProblem
) -> Climb:
    """Walk along `d` from the length `t`, until the cost clearly rises or stops falling."""
    zero = np.zeros(np.shape(chart.cost))[()]
    fall, best, reach, rose, is_abrupt, is_first = zero, zero, zero, zero > 0, zero > 0, True
    while some(wanted := wanted & (reach < limit)):
        reach = where(wanted, np.minimum(t, limit), reach)
        rise = rise_along(chart, reach, d, wanted)
        falls = wanted & (-rise > np.maximum(fall, FALL * noise))
        rises = wanted & (rise > RISE * noise)
        fall, best, rose = where(falls, -rise, fall), where(falls, reach, best), rose | rises
        is_abrupt = is_abrupt | rises & (rise > ABRUPT * RISE * noise) & (not is_first)
        wanted, is_first = wanted & (rise <= RISE * noise) & (falls | (fall == 0)), False
        t = t * where(t < FAR, RATIO, FAR_RATIO)
    return Climb(fall, best, reach, rose, is_abrupt)


def comb(
    chart: Chart, d: Vector, noise: PerProblem, wanted: PerProblem
) -> tuple[PerProblem, Vector, PerProblem]:
    """Walk both ways in small rungs. Return the first clear fall, its step, and any variation."""
    t = 0 * noise + 1024 * chart.eps
    fall, best, varies = 0 * t, 0 * t, wanted & False
    while some(wanted := wanted & (t < FAR) & (fall == 0)):
        for length in (t, -t):
            rise = rise_along(chart, length, d, wanted)
            falls = wanted & (-rise > np.maximum(fall, FALL * noise))
            fall, best = where(falls, -rise, fall), where(falls, length, best)
            varies = varies | (wanted & (rise > RISE * noise))
        t = t * FINE_RATIO
    return fall, scaled(best, d), varies


def has_kink(
    chart: Chart,
    noise: Noise,
    curvature: PerProblem,
    wanted: PerProblem,
    is_nearby: PerProblem,
    line: Vector | None = None,
) -> PerProblem:
    """Whether the second difference along a line has a part that grows as t, and not as t².

    By default the line crosses any kink that the point is on. If one `is_nearby`, the growth may
    begin as t², so the ladder goes on to longer steps.
    """
    # At a kink the gradient's noise is its jump, which points straight across.
    d = (
        unit(noise.gradients.sum(-2)) + unit(random(11, chart.gradient)) / 2
        if line is None
        else unit(line)
    )
    if chart.is_bounded and (entries := chart.entries) is not None:
        # A bound that cut the line would be a kink of our own making.
        d[..., entries.index] *= namespace(d).minimum(*entries.room).clip(max=1)
    d = unit(chart.face(d, holds_all=True))
    t = np.fmin(np.sqrt(4 * RISE * noise.cost / curvature), chart.eps**0.25)
    t = np.maximum(t, np.maximum(RATIO * noise.resolution, chart.eps))
    last, linear, is_kinked, wanted = (
        t * np.nan,
        0 * t,
        wanted & False,
        wanted & (not chart.is_bounded or norm(d) > 0),
    )
    while some(wanted := wanted & (t < 1 / RATIO) & ~is_kinked):
        second = rise_along(chart, t, d, wanted) + rise_along(chart, -t, d, wanted)
        # The part of the last rung's difference that is in proportion to t.
        part = (RATIO**2 * last - second) / (RATIO**2 - RATIO) * np.sign(last)
        part = where((part > FALL * noise.cost) & (part > abs(last) / 4), part, 0.0)
        is_kinked = is_kinked | (wanted & (RATIO / 2 * linear < part) & (part < 2 * RATIO * linear))
        is_smooth = (last > RISE * noise.cost) & (part == 0)
        wanted = wanted & np.isfinite(second) & (is_nearby | ~is_smooth)
        last, linear, t = second, part, RATIO * t
    return is_kinked
