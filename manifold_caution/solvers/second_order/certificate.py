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
    like,
    namespace,
    norm,
    random,
    scaled,
    some,
    unit,
    where,
)
from ..first_order.iteration import RESOLVED
from ..status import Status
from .chart import Chart, accepted_share
from .conjugate_gradients import truncated_cg
from .ladder import FALL, RISE, Climb, climb, comb, has_kink, rise_along
from .noise import SIGNIFICANT
from .products import WIDEST, Hessian
from .spectrum import Spectrum, decompose, least_on_cone

FEW, MOST_DENSE = 8, 64
"""The Hessian is made dense at once up to the first number of coordinates, and up to the second if
conjugate gradients do not settle the matter."""
MISS_CHANCE = 1e-3
"""The residual at which the search for curvature ends. Each eigenvector starts with about 1."""
NEWTON_RADIUS = 1 / 32
"""Far above the tolerance, and short enough for the quadratic model to hold."""
NOISE_MARGIN = 10
"""A gradient within this many times its noise may be all noise. Steps seldom land nearer."""
CONDITION = 1e10
"""A large Newton equation is solved until no direction can hide an error, up to this condition."""
TOL_CONDITION = 1e-3
"""Under `tol`, a fall in cost is excused if this share of the greatest curvature explains it."""
PRODUCT_ERROR = 1e-6
"""The share of the first residual that errors in the products can leave."""
UNCERTAINTY = 1e-3
"""There is no success if noise leaves the minimum uncertain by this share of the point's size,
even along the direction of greatest curvature."""
WEAKEST_AXES, SYMMETRY_GAP = 8, 100
LONGEST_LADDER = 1e24
"""In units. An entry without effect has no unit of its own, and physical constants come near it."""
RESTARTS, RESTART_DISTANCE, RESTART_STEPS = 6, 0.03, 25
FEW_ITERATIONS = 3
"""Descent seldom ends on a saddle, but a user may well start on one."""


class Effort(NamedTuple):
    """How far the examination may go."""

    is_dense: bool
    search_steps: int
    """The most products in the search for negative curvature. With 0 there is none."""
    newton_steps: int


class Findings(NamedTuple):
    """What the model says."""

    step: Vector
    """Newton's."""
    is_stationary: PerProblem
    is_convex: PerProblem
    """Whether every curvature was shown to be positive."""
    is_searched: PerProblem
    """Whether the search for negative curvature was finished."""
    is_concave: PerProblem
    doubts: list[tuple[Vector, PerProblem, PerProblem]]
    """Directions to walk along, each with its curvature and the problems that doubt it."""
    spectrum: Spectrum | None = None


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
    found = _examine(hessian, effort, wanted, meets_tol, is_final)
    is_stationary = (found.is_stationary & ~hessian.failed) | meets_tol
    # The model itself expects the cost to fall by this much, within the tolerance.
    level = noise.cost + abs(dot(chart.gradient, found.step)) * is_stationary
    if some(meets_tol):  # and by this much, within the user's
        size = chart.gradient_norm
        level = level + meets_tol * size * np.fmin(size / (TOL_CONDITION * hessian.norm), 1)
    audited = wanted & (is_stationary | is_final)
    fall, better, plateau = _audit(hessian, found, level, audited, had_effect)
    is_refuted = fall > 0
    is_suspect = ~is_stationary | (is_refuted & ~found.is_concave & (fall < RISE**3 * level))
    is_kinked = has_kink(
        chart, noise, hessian.norm, audited & (is_suspect | ~is_refuted), is_suspect
    )
    is_stationary = is_stationary & ~_is_hidden(hessian, found.is_convex)
    plateau = plateau | _has_run_off(chart, level, audited & ~is_refuted)
    is_flat = plateau.any(-1) & ~meets_tol
    status = np.select(
        [is_kinked, is_refuted | ~audited, is_flat, is_stationary],
        [Status.NOT_SMOOTH, Status.RUNNING, Status.FLAT, Status.CONVERGED],
        Status.STALLED,
    )[()]
    step = choose(is_refuted, better, found.step)
    return Verdict(status, step, is_refuted, found, plateau, level)


def needs_restarts(chart: Chart, found: Findings, is_short_run: PerProblem) -> PerProblem:
    """Whether a point is so degenerate that a way down may show in no one direction."""
    if found.spectrum is None:
        return found.is_concave
    return found.is_concave | (~found.is_convex & (is_short_run | _has_weak_bounds(chart)))


def _has_weak_bounds(chart: Chart) -> PerProblem:
    """Whether a bound is active, though the gradient does not press it."""
    if not chart.is_bounded:
        return np.False_
    v = random(15, chart.gradient)
    return norm(chart.face(v) - chart.face(v, holds_all=True)) > 1e-3


def restarts(chart: Chart) -> list[Vector]:
    """Return steps to points nearby, from which to solve again where the model cannot tell."""
    steps = [random(20 + k // 2, chart.gradient) * (-1) ** k for k in range(RESTARTS)]
    steps[0] = abs(steps[0])  # away from all the lower bounds at once
    steps[1] = -steps[0]
    if chart.curved is not None:
        shrinking = chart.curved / chart.gradient.shape[-1] ** 0.5 + (1 - chart.curved)
        steps = [step * shrinking for step in steps]
    return [RESTART_DISTANCE * step for step in steps]


# The model.


def _examine(
    hessian: Hessian,
    effort: Effort,
    wanted: PerProblem,
    meets_tol: PerProblem,
    is_final: PerProblem,
) -> Findings:
    chart, count = hessian.chart, hessian.chart.gradient.shape[-1]
    if effort.is_dense or count <= FEW:
        return _examine_densely(hessian, effort, wanted, is_final)
    found, least = _search(hessian, effort.search_steps, wanted)
    # On an easy problem that is all: the error is at most ‖g‖ / λ.
    bound = (chart.gradient_norm + hessian.noise.size) / least
    is_near = found.is_convex & (bound <= SIGNIFICANT * chart.least_tolerance)
    # Or else the gradient is so small that a Newton step could add no digits.
    if count > MOST_DENSE and not chart.is_preconditioned:
        is_resolved = chart.gradient_norm + hessian.noise.size <= RESOLVED * hessian.norm
        is_near = is_near | (is_resolved & (bound <= accepted_share(chart.eps) ** 1.5))
    if not some(open_ := wanted & ~is_near & ~meets_tol):
        return found._replace(is_stationary=is_near)
    if count <= MOST_DENSE and not (found.is_convex | ~open_).all():
        return _examine_densely(hessian, effort, wanted, is_final)
    step, is_stationary = _solve_newton(hessian, effort, open_, least * found.is_convex)
    return found._replace(step=step, is_stationary=is_near | is_stationary)


def _search(hessian: Hessian, steps: int, wanted: PerProblem) -> tuple[Findings, PerProblem]:
    """Bound the least curvature by conjugate gradients on a random vector.

    They meet a direction of negative curvature just when Lanczos's method would. If they converge
    instead there is none, but for a small chance (Royer, O'Neill and Wright, 2020).
    """
    chart, noise = hessian.chart, hessian.noise
    # The shift hides negative curvature that is not real. Noise makes some, over the widest
    # difference. So does a symmetry, up to ‖g‖, where g is not quite zero.
    shift = SIGNIFICANT * noise.size / WIDEST + 2 * chart.gradient_norm
    vector = chart.face(random(10, chart.gradient))
    solution = truncated_cg(hessian, vector, wanted, MISS_CHANCE, np.inf, steps, shift)
    least, is_searched = solution.least_curvature, solution.residual <= MISS_CHANCE
    is_positive = least > shift + chart.eps**0.5 * hessian.norm
    is_convex = is_searched & is_positive
    doubt = solution.direction, least, wanted & ~is_positive & (least < np.inf)
    zero = namespace(vector).zeros_like(vector)
    return Findings(zero, ~wanted, is_convex, is_searched, least < -shift, [doubt]), least


def _solve_newton(
    hessian: Hessian, effort: Effort, wanted: PerProblem, least: PerProblem
) -> tuple[Vector, PerProblem]:
    """Return the Newton step, and whether it shows that the point is stationary."""
    chart, noise, size = hessian.chart, hessian.noise, hessian.chart.gradient_norm
    resolved = np.fmax(least, hessian.norm / CONDITION) * chart.least_tolerance
    may_be_noise = size <= NOISE_MARGIN * noise.size
    # A model as the preconditioner finds an error of low curvature in its first step.
    target = np.maximum(noise.size / (1 if chart.is_preconditioned else 16), resolved)
    error = np.maximum(noise.size, PRODUCT_ERROR * size) * ~may_be_noise
    solution = truncated_cg(
        hessian, chart.gradient, wanted, target, NEWTON_RADIUS, effort.newton_steps, error=error
    )
    step = solution.step.vector
    is_solved = solution.step.is_inside & (
        solution.residual <= np.maximum(np.maximum(noise.size, error), target)
    )
    # In many dimensions, nearly flat directions make the step drift by more than is negligible.
    is_short = is_solved & _is_short(hessian, step, wanted & is_solved, np.True_)
    # The step also undoes the rounding of x, which no step can. Those slopes add up.
    allowed = SIGNIFICANT * noise.of_slope(step) + size * noise.resolution / 4
    return step, is_short | (may_be_noise & (abs(dot(chart.gradient, step)) <= allowed))


def _is_short(
    hessian: Hessian, step: Vector, doubted: PerProblem, is_final: PerProblem
) -> PerProblem:
    """Whether a Newton step is negligible, and does to the gradient what the model said.

    At a kink of the cost, or with a wrong Hessian, it does not.
    """
    chart = hessian.chart
    is_short = chart.is_negligible(step) | (is_final & chart.is_negligible(step, is_final=True))
    doubted = doubted & is_short & (chart.gradient_norm > NOISE_MARGIN * hessian.noise.size)
    doubted = doubted & (chart.gradient_norm > RISE * hessian.noise.cost)
    doubted = doubted & (norm(step) > 4 * np.maximum(hessian.noise.resolution, chart.eps))
    if some(doubted):
        after = norm(chart.gradient + chart.change(choose(doubted, step)))
        is_short = is_short & ~(doubted & ~(after <= chart.gradient_norm / 2))
    return is_short


def _examine_densely(
    hessian: Hessian, effort: Effort, wanted: PerProblem, is_final: PerProblem
) -> Findings:
    chart = hessian.chart
    if (spectrum := decompose(hessian, wanted)) is None:
        zero = namespace(chart.gradient).zeros_like(chart.gradient)
        return Findings(zero, wanted, wanted, wanted, ~wanted, [])
    radius = np.maximum(
        NEWTON_RADIUS, 0 * chart.cost if chart.entries is None else norm(chart.tolerances)
    )
    step = spectrum.step(chart, radius, where(is_final, NOISE_MARGIN, SIGNIFICANT))
    is_stationary = step.is_inside & _is_short(hessian, step.vector, wanted, is_final)
    curvatures, errors = host(spectrum.curvatures), host(spectrum.errors)
    # Along a symmetry, the cancelling parts of the gradient leave this much in a difference.
    truncation = np.asarray(4 * chart.eps**0.5 * norm(chart.whole_gradient))[..., None]
    # Products that are far above the noise, and yet disagree, are of no smooth function.
    greatest = abs(curvatures).max(-1)
    is_rough = (errors.max(-1) > greatest / 4) & (
        greatest * hessian.width > RISE * hessian.noise.size
    )
    margins = SIGNIFICANT * errors + 2 * np.asarray(chart.gradient_norm)[..., None]
    is_rough = is_rough & (greatest > RISE * truncation[..., 0])
    is_stationary = is_stationary & ~is_rough & ~_is_blurred(chart, curvatures, errors)
    is_doubted = (curvatures <= margins) & (effort.search_steps > 0)
    doubts = [
        (spectrum.axes[..., i, :], curvatures[..., i][()], wanted & (is_doubted[..., i] | (i == 0)))
        for i in range(min(curvatures.shape[-1], WEAKEST_AXES) * (effort.search_steps > 0))
    ]
    is_convex, is_concave = (
        (curvatures > margins).all(-1),
        (is_doubted & (curvatures < -margins - truncation)).any(-1),
    )
    if some(is_cornered := wanted & is_concave & _has_weak_bounds(chart)):
        direction, least = least_on_cone(chart, spectrum, is_cornered)
        doubts.append((direction, least, least < 0))
    # Where every curvature is known, a step that may be noise can do no harm.
    if some(is_settled := is_stationary & is_convex):
        step = step._replace(
            vector=choose(is_settled, spectrum.step(chart, radius, 0.0).vector, step.vector)
        )
    is_searched = wanted & (is_convex | (effort.search_steps > 0))
    return Findings(
        step.vector, is_stationary, is_convex, is_searched, is_concave, doubts, spectrum
    )


def _is_blurred(chart: Chart, curvatures: np.ndarray, errors: np.ndarray) -> PerProblem:
    """Whether differenced curvatures fade into their errors, without the gap of a symmetry."""
    if chart.gradient_errors is None or chart.curved is not None:
        return np.False_
    is_known = abs(curvatures) > NOISE_MARGIN * errors
    least = np.where(is_known, abs(curvatures), np.inf).min(-1)
    floor = np.maximum(
        SYMMETRY_GAP * (errors * ~is_known).max(-1), chart.eps**0.5 * curvatures.max(-1)
    )
    return ~is_known.all(-1) & (least < floor)


def _is_hidden(hessian: Hessian, is_convex: PerProblem) -> PerProblem:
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
    explained = hessian.norm * size + norm(chart.whole_gradient)
    # A direction of unknown curvature is the less certain.
    allowed = UNCERTAINTY * explained / where(is_convex, 1, 4)
    allowed = allowed + 2 * is_convex * hessian.norm * noise.resolution  # x can be no nearer
    return is_unplaced | ((error > allowed) & (explained > 0))


# The real costs.


def _audit(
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
    rooms = [np.minimum(host(room), LONGEST_LADDER) for room in entries.room]
    lengths = np.maximum(host(entries.size), host(entries.travelled))
    # The unit of an entry without effect is a guess, so its ladder starts from its own rounding.
    lengths = np.where(lengths > 0, lengths, 1)
    is_level, finest = plateau.copy(), 64 * chart.eps * lengths
    for k, curvature in _doubted_entries(hessian, found, wanted):
        axis = _axis(better, entries.index[k])
        is_free = wanted & chart.is_free(axis)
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
            wanted & (is_free | is_boxed),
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


def _has_run_off(chart: Chart, level: PerProblem, wanted: PerProblem) -> np.ndarray:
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


def _axis(v: Vector, index: int) -> Vector:
    axis = namespace(v).zeros_like(v)
    axis[..., index] = 1
    return axis


def _doubted_entries(
    hessian: Hessian, found: Findings, wanted: PerProblem
) -> list[tuple[int, PerProblem]]:
    """Return the flat entries to walk along, with their curvatures.

    That is all of a few. Of many it is none if the model is convex, and else a fixed number of
    those whose slopes change least.
    """
    chart, entries = hessian.chart, hessian.chart.entries
    assert entries is not None
    if (spectrum := found.spectrum) is not None and len(entries.index) <= MOST_DENSE:
        diagonal = host(
            (spectrum.curvatures[..., None, :] @ spectrum.axes**2)[..., 0, entries.index]
        )
        return [(k, diagonal[..., k][()]) for k in range(len(entries.index))]
    if len(entries.index) <= MOST_DENSE:
        return [(k, hessian.norm) for k in range(len(entries.index))]
    if (found.is_convex & found.is_stationary | ~wanted).all():
        return []
    changes = abs(hessian.times(unit(chart.face(random(12, chart.gradient))), wanted))
    changes = host((changes + abs(chart.whole_gradient))[..., entries.index])
    least = (
        np.where(np.asarray(wanted)[..., None], changes, np.inf)
        .reshape(-1, changes.shape[-1])
        .min(0)
    )
    return [(int(k), hessian.norm) for k in np.argsort(least)[:FEW]]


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
        is_level = is_level | is_one_sided | (side.is_abrupt & (side.reach > UNCERTAINTY * length))
    return is_level
