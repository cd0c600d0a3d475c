"""What the measured Hessian says of a point: how far the minimum is, and what is in doubt."""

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
    some,
    unit,
    where,
)
from ..first_order.iteration import RESOLVED
from .chart import Chart, accepted_share
from .conjugate_gradients import truncated_cg
from .ladder import RISE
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
PRODUCT_ERROR = 1e-6
"""The share of the first residual that errors in the products can leave."""
WEAKEST_AXES, SYMMETRY_GAP = 8, 100


class Effort(NamedTuple):
    """How far the examination may go."""

    is_dense: bool
    search_steps: int
    """The most products in the search for negative curvature. With 0 there is none."""
    newton_steps: int
    """The most products in solving for the Newton step. With 0, only the bound is tried."""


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


def has_weak_bounds(chart: Chart) -> PerProblem:
    """Whether a bound is active, though the gradient does not press it."""
    if not chart.is_bounded:
        return np.False_
    v = random(15, chart.gradient)
    return norm(chart.face(v) - chart.face(v, holds_all=True)) > 1e-3


def examine(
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
    if not (some(open_ := wanted & ~is_near & ~meets_tol) and effort.newton_steps):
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
    if some(is_degenerate := wanted & (is_doubted.sum(-1) > 1)):
        # A cubic term may vanish along every axis, as x·y·z does.
        weights = like(is_doubted * random(17, curvatures), spectrum.axes)
        mixed = unit((weights[..., None, :] @ spectrum.axes)[..., 0, :])
        doubts.append((mixed, curvatures[..., 0][()], is_degenerate))
    is_convex, is_concave = (
        (curvatures > margins).all(-1),
        (is_doubted & (curvatures < -margins - truncation)).any(-1),
    )
    if some(is_cornered := wanted & is_concave & has_weak_bounds(chart)):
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
    errors = errors + np.finfo(errors.dtype).eps * curvatures.max(-1, keepdims=True)  # eigh's own
    is_known = abs(curvatures) > NOISE_MARGIN * errors
    least = np.where(is_known, abs(curvatures), np.inf).min(-1)
    floor = np.maximum(
        SYMMETRY_GAP * (errors * ~is_known).max(-1), chart.eps**0.5 * curvatures.max(-1)
    )
    return ~is_known.all(-1) & (least < floor)
