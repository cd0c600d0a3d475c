"""Hold a model's findings against real costs: look for a lower one, and for a plateau."""

import numpy as np

from ...problems.objective import PerProblem
from ..arrays import (
    Vector,
    choose,
    dot,
    host,
    like,
    namespace,
    norm,
    random,
    scaled,
    some,
    unit,
    where,
)
from .chart import Chart, accepted_share
from .examination import FEW, MOST_DENSE, Findings
from .ladder import FALL, RISE, Climb, climb, comb, rise_along
from .products import Hessian

ABRUPT_LENGTH = 1e-3
"""A sudden rise marks a plateau if it is further away than this share of the entry's size."""
LONGEST_LADDER = 1e24
"""In units. An entry without effect has no unit of its own, and physical constants come near it."""


def audit(
    hessian: Hessian, found: Findings, level: PerProblem, wanted: PerProblem, had_effect: np.ndarray
) -> tuple[PerProblem, Vector, np.ndarray]:
    """Return the greatest clear fall in cost, the step to it, and which entries are level."""
    chart, entries = hessian.chart, hessian.chart.entries
    fall, better = 0 * level, namespace(chart.gradient).zeros_like(chart.gradient)
    shortest = np.maximum(4 * hessian.noise.resolution, chart.eps)

    def walk(
        d: Vector,
        curvature: PerProblem,
        limits: tuple,
        chosen: PerProblem,
        first: PerProblem = np.inf,
    ) -> list[Climb]:
        nonlocal fall, better
        # Where the model is right, the cost has risen at the first rung.
        t = np.sqrt(4 * RISE * level / np.maximum(abs(curvature), chart.eps**0.5 * hessian.norm))
        t = np.maximum(np.fmin(t, accepted_share(chart.eps) ** 0.5), shortest)
        t = where(curvature > chart.eps**0.5 * hessian.norm, t, np.minimum(t, first))
        sides = [
            climb(chart, s * d, t, end, level, chosen)
            for s, end in zip((1, -1), limits, strict=True)
        ]
        for sign, side in zip((1, -1), sides, strict=True):
            if some(is_best := side.fall > fall):
                step = scaled(sign * side.best, d)
                is_best = is_best & ~chart.is_negligible(step, is_final=True)
                fall, better = where(is_best, side.fall, fall), choose(is_best, step, better)
        return sides

    for d, curvature, doubted in found.doubts:
        if some(chosen := wanted & doubted & (fall == 0)):
            size = (
                1.0 if entries is None else np.maximum(norm(entries.size), norm(entries.travelled))
            )
            far = where(found.is_concave, LONGEST_LADDER, size)
            far = far if chart.curved is None else np.minimum(far, 1 / norm(d * chart.curved))
            walk(d, curvature, (np.maximum(far, 1),) * 2, chosen)
    plateau = np.zeros(had_effect.shape, bool)
    if entries is None or not some(wanted := wanted & (fall == 0)):
        return fall, better, plateau
    longest = np.maximum(LONGEST_LADDER, host(entries.travelled))
    rooms = [np.minimum(host(room), longest) for room in entries.room]
    lengths = np.maximum(host(entries.size), host(entries.travelled))
    # The unit of an entry without effect is a guess, so its ladder starts from its own rounding.
    lengths = np.where(lengths > 0, lengths, 1)
    is_level, finest = plateau.copy(), 64 * chart.eps * lengths
    for k, curvature, doubted in _doubted_entries(hessian, found, wanted):
        axis = _axis(better, entries.index[k])
        is_free = doubted & chart.is_free(axis)
        # A slope that presses a bound may be so slight that the cost falls just inside it.
        is_boxed = (rooms[0][..., k] == 0) | (rooms[1][..., k] == 0)
        is_boxed = is_boxed & (
            abs(host(chart.whole_gradient[..., entries.index[k]]))
            < RISE * level / accepted_share(chart.eps) ** 0.5
        )
        up, down = walk(
            axis,
            curvature,
            (rooms[0][..., k][()], rooms[1][..., k][()]),
            doubted & (is_free | is_boxed),
            finest[..., k],
        )
        is_level[..., k] = is_free & ~up.rose & ~down.rose
        is_flat = is_free & _is_on_plateau(up, down, lengths[..., k], had_effect[..., k])
        if some(is_shown := is_flat & found.is_stationary & found.is_convex):
            is_flat = is_flat & ~(is_shown & _curves_both_ways(hessian, axis, is_shown))
        plateau[..., k] = is_flat
    if len(entries.index) <= MOST_DENSE and some(unused := is_level & ~plateau & wanted[..., None]):
        # Long rungs may have stepped over all that these entries do.
        d = namespace(better).zeros_like(better)
        d[..., entries.index] = like(unused * lengths, d)
        deepest, step, varies = comb(chart, d, level, unused.any(-1) & (fall == 0))
        fall, better = where(deepest > 0, deepest, fall), choose(deepest > 0, step, better)
        plateau |= unused & varies[..., None]
    if (
        chart.curved is None and not chart.is_bounded
    ):  # a cost with no effect at all has underflowed
        plateau |= is_level.all(-1, keepdims=True)
    return fall, better, plateau & np.asarray(wanted)[..., None]


def has_run_off(chart: Chart, level: PerProblem, wanted: PerProblem) -> np.ndarray:
    """Return the entries that have come down a slope which does not rise again beyond the point."""
    if (entries := chart.entries) is None:
        return np.zeros(0, bool)
    xp, heading = namespace(entries.heading), entries.heading
    has_room = xp.where(heading > 0, *entries.room) > entries.travelled
    d = xp.zeros_like(chart.gradient)
    d[..., entries.index] = heading * has_room
    d = chart.face(d, holds_all=True)
    if some(wanted):
        wanted = wanted & (rise_along(chart, np.float64(1), d, wanted) <= RISE * level)
    if some(wanted):
        wanted = wanted & (rise_along(chart, np.float64(-1), d, wanted) > RISE**2 * level)
    lengths = abs(host(d[..., entries.index]))
    return np.asarray(wanted)[..., None] & (lengths > lengths.max(-1, keepdims=True) / 10)


def is_lost_in_valley(hessian: Hessian, found: Findings, wanted: PerProblem) -> np.ndarray:
    """Return the entries that have grown along a level floor until x has lost its digits.

    A valley that falls for ever and curves, as Beale's does, ends so. It looks like a symmetry.
    """
    chart, entries = hessian.chart, hessian.chart.entries
    wanted = wanted & ~found.is_convex & (hessian.noise.resolution > chart.eps**0.75)
    if entries is None or found.spectrum is None or not some(wanted):
        return np.zeros(0 if entries is None else len(entries.index), bool)
    is_along = abs(found.spectrum.axes[..., 0, entries.index]) > 1 / 10
    # Along such a valley, an entry's unit keeps up with its size.
    size = entries.size
    has_grown = (abs(entries.travelled - size) < size / 100) & (size > 1 / 16) & (size < 16)
    return np.asarray(wanted)[..., None] & (host(is_along & has_grown) > 0)


def _axis(v: Vector, index: int) -> Vector:
    axis = namespace(v).zeros_like(v)
    axis[..., index] = 1
    return axis


def _doubted_entries(
    hessian: Hessian, found: Findings, wanted: PerProblem
) -> list[tuple[int, PerProblem, PerProblem]]:
    """Return the flat entries to walk along, each with its curvature and who doubts it.

    That is all of a few. Of many it is none if the model is convex, and else a fixed number of
    those whose slopes change least.
    """
    chart, entries = hessian.chart, hessian.chart.entries
    assert entries is not None
    if (spectrum := found.spectrum) is not None and len(entries.index) <= MOST_DENSE:
        diagonal = host(
            (spectrum.curvatures[..., None, :] @ spectrum.axes**2)[..., 0, entries.index]
        )
        return [(k, diagonal[..., k][()], wanted) for k in range(len(entries.index))]
    if len(entries.index) <= MOST_DENSE:
        return [(k, hessian.norm, wanted) for k in range(len(entries.index))]
    if not some(wanted := wanted & ~(found.is_convex & found.is_stationary)):
        return []
    changes = abs(hessian.times(unit(chart.face(random(12, chart.gradient))), wanted))
    changes = host((changes + abs(chart.whole_gradient))[..., entries.index])
    is_least = (changes.argsort().argsort() < FEW) & np.asarray(wanted)[..., None]
    chosen = np.flatnonzero(is_least.reshape(-1, changes.shape[-1]).any(0))
    return [(k, hessian.norm, is_least[..., k][()]) for k in chosen.tolist()]


def _curves_both_ways(hessian: Hessian, axis: Vector, wanted: PerProblem) -> PerProblem:
    """Whether the slope shows a curvature that the cost is too large to show, on either side."""
    up, down = (dot(hessian.times(side, wanted), side) for side in (axis, -axis))
    return (up > down / 2) & (down > up / 2)


def _is_on_plateau(
    up: Climb, down: Climb, length: PerProblem, had_effect: PerProblem
) -> PerProblem:
    """Whether the cost is level along an entry, though it depends on it elsewhere."""
    is_level = ~up.rose & ~down.rose & had_effect
    for side, other in ((up, down), (down, up)):
        is_one_sided = (
            ~side.rose & other.rose & (side.reach > np.maximum(FALL * other.reach, length))
        )
        is_level = (
            is_level | is_one_sided | (side.is_abrupt & (side.reach > ABRUPT_LENGTH * length))
        )
    return is_level
