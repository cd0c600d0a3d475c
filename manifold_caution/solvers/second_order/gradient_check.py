"""Test the gradient against the cost, along one short step."""

import numpy as np

from ...problems.objective import PerProblem
from ..arrays import choose, dots, random, scaled, some, unit, where
from .chart import underflow
from .survey import SiteChart

SLACK = 0.05
"""The share of the slopes by which a change in cost may differ from them, for higher orders."""
DOUBLINGS = 3
"""A mismatch must grow with the step this many times in a row, which noise seldom does."""
RETREATS = 2


def check_gradient(chart: SiteChart, wanted: PerProblem) -> tuple[PerProblem, PerProblem]:
    """Return whether the gradient is wrong, and the curvature that the step met.

    A wrong slope's error grows in proportion to the step. Noise does not grow, and the higher
    orders of a right gradient grow faster.
    """
    here = chart.site
    # Part random and part downhill, the direction has a slope to check.
    d = chart.face(unit(chart.face(random(14, here.x))) - unit(chart.gradient) / 2)
    sizes = here.point.magnitudes / chart.units
    square, terms = dots((sizes, sizes), (abs(here.egrad), abs(here.x)))
    t = (chart.eps * np.maximum(square, 1) ** 0.5) ** (1 / 3)
    noise = 16 * chart.eps * (abs(here.cost) + terms) + underflow(chart.eps)
    curvature, excess, doublings, retreats = 0 * t, 0 * t, 0 * t, 0
    while some(wanted := wanted & (doublings <= DOUBLINGS)):
        there = here.landscape.site(chart.reach(choose(wanted, scaled(t, d))))
        is_outside = wanted & ~np.isfinite(there.cost) & (doublings == 0)
        if some(is_outside) and retreats < RETREATS:  # the cost's domain ends nearby
            t, retreats = where(is_outside, t / 100, t), retreats + 1
            continue
        chord, change = there.x - here.x, chart.face(there.gradient - here.gradient) * chart.units
        first, last, square = dots((here.egrad, chord), (there.egrad, chord), (change, change))
        curvature = where((doublings == 0) & (square < np.inf), np.sqrt(square) / t, curvature)
        rise, slack = there.cost - here.cost, SLACK * (abs(first) + abs(last)) + noise
        allowed = np.clip(rise, np.minimum(first, last) - slack, np.maximum(first, last) + slack)
        growth, excess = (rise - allowed) / excess, rise - allowed
        grows = (doublings == 0) | ((growth > 1.5) & (growth < 8))
        wanted = wanted & (abs(excess) > 0) & (rise != 0) & grows & (chart.gradient_errors is None)
        doublings, t = doublings + wanted, 2 * t
    return doublings > DOUBLINGS, curvature
