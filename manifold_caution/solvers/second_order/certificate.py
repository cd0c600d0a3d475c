"""The certificate, which alone grants success. It returns a verdict, or a better point.

1. A model of the cost, from its measured Hessian, must put the minimum within the tolerance or
   within the measured noise.
2. Real costs must bear the model out: they must not fall along any direction that it doubts,
   stay level along an entry, or have a kink.
"""

from typing import NamedTuple

import numpy as np

from ...problems.objective import PerProblem
from ..arrays import (
    Vector,
    choose,
    dot,
    host,
    norm,
    random,
    some,
    where,
)
from ..status import Status
from .audit import audit, has_run_off, is_lost_in_valley
from .chart import Chart
from .examination import NEWTON_RADIUS, NOISE_MARGIN, Effort, Findings, examine, has_weak_bounds
from .ladder import RISE, has_kink
from .products import Hessian

TOL_CONDITION = 1e-3
"""Under `tol`, a fall in cost is excused if this share of the greatest curvature explains it."""
UNCERTAINTY = 1e-3
"""There is no success if noise leaves the minimum uncertain by this share of the point's size,
even along the direction of greatest curvature."""
RESTARTS, RESTART_DISTANCE, RESTART_STEPS = 6, 0.03, 25
FEW_ITERATIONS = 3
"""Descent seldom ends on a saddle, but a user may well start on one."""


class Verdict(NamedTuple):
    status: PerProblem
    """RUNNING if the run is to go on."""
    step: Vector
    """To a better point if one was found, and else Newton's."""
    is_refuted: PerProblem
    """Whether a better point was found."""
    findings: Findings
    plateau: np.ndarray
    """Whether the cost has ceased to depend on each flat entry."""
    noise: PerProblem
    """A change in cost that the certificate takes no notice of."""


def certify(
    hessian: Hessian,
    effort: Effort,
    wanted: PerProblem,
    meets_tol: PerProblem,
    is_final: PerProblem,
    had_effect: np.ndarray,
) -> Verdict:
    """Judge a point.

    Args:
        meets_tol: Whether the gradient is under the user's own tolerance, which is then enough.
        is_final: Whether the method can gain no more, so that the verdict must not be RUNNING
            unless there is a better point.
        had_effect: Whether the cost has ever depended on each flat entry.
    """
    chart, noise = hessian.chart, hessian.noise
    found = examine(hessian, effort, wanted, meets_tol, is_final)
    is_stationary = (found.is_stationary & ~hessian.failed) | meets_tol
    # The model itself expects the cost to fall by this much, within the tolerance.
    expected = abs(dot(chart.gradient, found.step)) * is_stationary
    if some(expected > 0):
        expected = expected * (meets_tol | chart.is_negligible(found.step, is_final=True))
    level = noise.cost + expected
    if some(meets_tol):  # and by this much, within the user's
        size = chart.gradient_norm
        level = level + meets_tol * size * np.fmin(size / (TOL_CONDITION * hessian.norm), 1)
    audited = wanted & (is_stationary | is_final)
    fall, better, plateau = audit(hessian, found, level, audited, had_effect)
    is_refuted = fall > 0
    is_suspect = ~is_stationary | (is_refuted & ~found.is_concave & (fall < RISE**3 * level))
    is_kinked = has_kink(
        chart, noise, hessian.norm, audited & (is_suspect | ~is_refuted), is_suspect
    )
    step = choose(is_refuted, better, found.step)
    # A kinked entry's unit shrinks until others outweigh it. Steps that fail point across it.
    if some(is_open := audited & is_suspect & ~is_kinked):
        is_kinked = is_kinked | has_kink(chart, noise, hessian.norm, is_open, is_open, step)
    is_stationary = is_stationary & ~_is_hidden(hessian, found)
    plateau = plateau | has_run_off(chart, level, audited & ~is_refuted)
    plateau = plateau | is_lost_in_valley(hessian, found, audited & ~is_refuted)
    is_flat = plateau.any(-1) & ~meets_tol
    status = np.select(
        [is_kinked, is_refuted | ~audited, is_flat, is_stationary],
        [Status.NOT_SMOOTH, Status.RUNNING, Status.FLAT, Status.CONVERGED],
        Status.STALLED,
    )[()]
    return Verdict(status, step, is_refuted, found, plateau, level)


def tightened(tol: float, variation: PerProblem, unit: PerProblem) -> PerProblem:
    """Tighten `tol` for a cost that varies so little over a unit that every gradient is small."""
    return tol * np.fmin(variation / unit, 1)


def needs_restarts(chart: Chart, found: Findings, is_short_run: PerProblem) -> PerProblem:
    """Whether a point is so degenerate that a way down may show in no one direction."""
    if found.spectrum is None:
        return found.is_concave
    is_doubted = found.is_concave | (~found.is_convex & (is_short_run | has_weak_bounds(chart)))
    if (entries := chart.entries) is None:
        return is_doubted
    # An entry that is free, and yet has never moved, may have been held by a symmetry.
    is_free = chart.face(random(15, chart.gradient))[..., entries.index] != 0
    return is_doubted | (host((is_free & (entries.heading == 0)).sum(-1)) > 0)


def restarts(chart: Chart) -> list[Vector]:
    """Return steps to points nearby, from which to solve again where the model cannot tell."""
    steps = [random(20 + k // 2, chart.gradient) * (-1) ** k for k in range(RESTARTS)]
    steps[0] = abs(steps[0])  # away from all the lower bounds at once
    steps[1] = -steps[0]
    if chart.curved is not None:
        shrinking = chart.curved / chart.gradient.shape[-1] ** 0.5 + (1 - chart.curved)
        steps = [step * shrinking for step in steps]
    return [RESTART_DISTANCE * step for step in steps]


def _is_hidden(hessian: Hessian, found: Findings) -> PerProblem:
    """Whether the noise is so large that it may hide the minimum."""
    chart, noise = hessian.chart, hessian.noise
    size, is_unplaced = np.float64(chart.curved is not None), np.False_
    if chart.curved is not None:
        is_unplaced = norm(noise.nudge * chart.curved) > NEWTON_RADIUS
    if (entries := chart.entries) is not None:
        size = np.maximum(
            size, np.maximum(np.minimum(norm(entries.size), 1), norm(entries.travelled))
        )
        size = where(size > 0, size, norm(entries.one))
    error = (
        noise.size
        if chart.gradient_errors is None
        else np.maximum(noise.size, norm(chart.gradient_errors))
    )
    curvature, is_convex = hessian.norm, found.is_convex
    if (spectrum := found.spectrum) is not None:  # products that are all error are no evidence
        greatest = abs(host(spectrum.curvatures)).max(-1)
        curvature = curvature * (greatest > NOISE_MARGIN * host(spectrum.errors).max(-1))
    explained = curvature * size + norm(chart.whole_gradient)
    # A direction of unknown curvature is the less certain.
    allowed = UNCERTAINTY * explained / where(is_convex, 1, 4)
    allowed = allowed + 2 * is_convex * hessian.norm * noise.resolution  # x can be no nearer
    return is_unplaced | ((error > allowed) & (explained > 0))
