"""Ways on from points at which neither gradients nor curvature show one."""

from collections.abc import Callable
from contextlib import suppress

from ...problems.objective import DOMAIN_ERRORS, PerProblem
from ..arrays import choose, dots, norm, random, some, unit
from ..landscape import Site
from .certificate import RESTART_STEPS, restarts
from .survey import SiteChart
from .trust_regions import TrustRegions

SYMMETRY_BREAKING = 1e-7
"""A negligible step, in units, that is still far above the rounding."""


def break_symmetry(chart: SiteChart, chosen: PerProblem) -> Site:
    """Move a start at random, in the coordinates that have a slope.

    Gradients alone never leave the symmetric points, and may end on a saddle among them that is
    too shallow for a short search.
    """
    here = chart.site
    d = unit(chart.face(random(16, here.x) * (here.egrad != 0), holds_all=True))
    there = here.landscape.site(chart.reach(choose(chosen, SYMMETRY_BREAKING * d)))
    return here.replaced(chosen & there.is_finite, there)


def leave_edge(
    chart: SiteChart, ceiling: PerProblem, chosen: PerProblem
) -> tuple[Site, PerProblem]:
    """Take one long step along the Euclidean gradient. Return it, and if the way down steepens.

    A metric such as that of positive definite matrices puts the edge infinitely far away. Near it
    any ordinary cost is flat, to below the noise of the other directions.
    """
    here = chart.site
    d = unit(chart.face(here.point.coordinates(-unit(here.egrad))) / chart.units)
    chosen = chosen & (norm(d) > 1 / 2)
    there = here.landscape.site(chart.reach(choose(chosen, d)))
    step = here.point.difference(there.x)
    first, last = dots((here.gradient, step), (there.gradient, step))
    return there, chosen & (there.cost <= ceiling) & (last < 2 * first) & (first < 0)


def restart(
    chart: SiteChart, target: PerProblem, chosen: PerProblem, method: Callable[[Site], TrustRegions]
) -> tuple[Site, PerProblem]:
    """Solve again from a few points nearby. Return the first end below `target`, and if any was."""
    best = chart.site
    for step in restarts(chart):
        if not some(pending := chosen & ~(best.cost < target)):
            break
        step = step if chart.is_bounded else chart.face(step)
        with suppress(*DOMAIN_ERRORS):
            site = best.landscape.site(chart.reach(choose(pending, step)))
            regions = method(site)
            for _ in range(RESTART_STEPS):
                if not some(pending := pending & site.is_finite & ~(site.cost < target)):
                    break
                move = regions.iterate(site, pending, 0.0)
                site, pending = move.site, pending & move.has_moved & ~move.is_done
            best = best.replaced(chosen & site.is_finite & (site.cost < target), site)
    return best, chosen & (best.cost < target)
