"""Trust regions (Absil, Baker and Gallivan, 2007), in the units of a `Survey`.

A rejected step is shortened along its own line, which costs one evaluation where solving the model
again would cost many (Nocedal and Yuan, 1998).

In a narrow valley that curves, or that runs into a bound, every useful step ends up the valley's
wall. So a step that raises the cost and the gradient is first followed by a few more, and is
dropped only if they do not get below its start: the watchdog of Chamberlain and others (1982).
"""

from typing import NamedTuple

import numpy as np

from ...problems.objective import PerProblem
from ..arrays import Vector, choose, dots, host, norm, scaled, some, where
from ..landscape import Site
from .conjugate_gradients import Step, truncated_cg
from .examination import NOISE_MARGIN, PRODUCT_ERROR
from .noise import SIGNIFICANT, Noise, measure_noise
from .products import Hessian
from .spectrum import decompose
from .survey import SiteChart, Survey

ACCEPTABLE, POOR, GOOD = 0.1, 0.25, 0.75
"""Ratios of actual to predicted decrease, at which a step is taken and the radius shrinks or grows
(Nocedal and Wright, algorithm 4.1)."""
FIRST_RADIUS = 1 / 8
"""Manopt's choice, as a share of the point's size."""
FORCING, PRECONDITIONED_FORCING = 0.1, 1e-2
"""The model is solved until its residual has fallen by this factor: Absil et al.'s κ."""
WATCHDOG_STEPS = 8
"""That many steps, each solved to a hundredth, bring a gradient down from 1 / ε."""
BISECTIONS = 24
SURVEY_EVERY = 6
"""The units are measured again after this many iterations."""
LONG_RUN = 60
"""In this many iterations, Newton's method brings even x⁴ ten digits nearer to zero."""
DENSE_AT_ONCE, MOST_DENSE, MOST_DENSE_ENTRIES = 32, 400, 2**23
"""The Hessian is dense up to the first number of coordinates. Up to the second, it is made so once
conjugate gradients have taken as many products. A batch's must fit in the third."""


class Trial(NamedTuple):
    site: Site
    decrease: PerProblem
    is_clipped: PerProblem


class Move(NamedTuple):
    """What one iteration did."""

    site: Site
    has_moved: PerProblem
    is_done: PerProblem
    """Whether the model sees nothing more to gain."""
    has_gained: PerProblem
    """Whether the cost has fallen beyond its noise."""
    length: PerProblem


def try_step(chart: SiteChart, noise: Noise, v: Vector, wanted: PerProblem) -> Trial:
    """Evaluate a step. Within the noise, the trapezoid rule gives its decrease."""
    here = chart.site
    there = here.landscape.site(choose(wanted, chart.reach(choose(wanted, v)), here.x))
    taken = here.point.difference(there.x)
    first, last, square = dots((here.gradient, taken), (there.gradient, taken), (taken, taken))
    decrease = here.cost - there.cost
    decrease = where(abs(decrease) <= NOISE_MARGIN * noise.cost, -(first + last) / 2, decrease)
    decrease = where(there.is_finite & (square > 0), decrease, np.nan)
    return Trial(there, decrease, wanted & chart.is_clipped(v))


def _to_first_bound(chart: SiteChart, v: Vector, t: PerProblem, wanted: PerProblem) -> PerProblem:
    """Shorten a step that crosses bounds until it just meets the first, if that is over `t` / 4."""
    low, high = t / 4, t
    wanted = wanted & ~chart.is_clipped(scaled(low, v))
    for _ in range(BISECTIONS if some(wanted) else 0):
        is_clipped = chart.is_clipped(scaled(middle := (low + high) / 2, v))
        low, high = where(is_clipped, low, middle), where(is_clipped, middle, high)
    return where(wanted & (high < 0.99 * t), high, t / 4)


class TrustRegions:
    """The state that one iteration hands to the next."""

    def __init__(self, survey: Survey, max_inner: int, longest: float, is_monotone: bool) -> None:
        self.survey, self._max_inner, self._is_monotone = survey, max_inner, is_monotone
        self._longest = np.inf if survey.curved is None else longest
        count, problems = survey.units.shape[-1], np.size(survey.curvature)
        self._may_be_dense = count <= MOST_DENSE and problems * count**2 <= MOST_DENSE_ENTRIES
        self.is_dense = self._may_be_dense and count <= DENSE_AT_ONCE and not survey.preconditioner
        self.is_exact = True
        self._radius = self._greatest_norm = 0 * survey.curvature
        self._holding, self._age = self._radius > 0, 0
        self._noise: Noise

    def restart(self, chosen: PerProblem) -> None:
        """Forget the radius and the units, as after a jump to another point."""
        self._radius, self._holding = where(chosen, 0.0, self._radius), self._holding & ~chosen
        self._age = 0

    def iterate(self, here: Site, wanted: PerProblem, enough: PerProblem) -> Move:
        """Take one step. The model need not bring the gradient below the share `enough`."""
        chart, noise = self._chart(here, wanted)
        radius = self._radius = where(self._radius > 0, self._radius, FIRST_RADIUS)
        step = self._solve(chart, noise, wanted, radius, FORCING, enough)
        is_done = step.is_inside & chart.is_negligible(step.vector)
        is_done = is_done | (chart.gradient_norm <= noise.size) & (not self.is_dense)
        there, is_clipped, t, ratio = self._search(chart, noise, step, wanted, is_done, radius)
        has_moved, length = ratio > 0, norm(step.vector)
        # A bound, or the end of the cost's domain, is no fault of the model's.
        grows = (t == 1) & (length > radius / 2) & (ratio > GOOD)
        radius = where(ratio < POOR, t * length / 2, where(t < 1, t * length, radius * (1 + grows)))
        radius = where(has_moved & (ratio < np.inf), radius, where(grows, 2, 1) * self._radius)
        # Bounds that a step has met are held until the model has been solved among them.
        releases = self._holding & (is_done | ~has_moved)
        holding = is_clipped | (self._holding & ~step.is_inside)
        self._holding = where(has_moved, holding, self._holding) & ~releases
        self._radius = np.minimum(radius, self._longest)
        if some(again := wanted & releases & ~has_moved) and not some(has_moved):
            return self.iterate(here, wanted, enough)
        has_gained = here.cost - there.cost > NOISE_MARGIN * noise.cost
        return Move(there, has_moved | again, is_done & ~releases, has_gained, t * length)

    def _search(
        self,
        chart: SiteChart,
        noise: Noise,
        step: Step,
        wanted: PerProblem,
        is_done: PerProblem,
        radius: PerProblem,
    ) -> tuple[Site, PerProblem, PerProblem, PerProblem]:
        """Shorten a step until it gains.

        Return its end, whether that is on a new bound, the share of the step that is left, and the
        ratio of its gain to the model's. That is zero if nothing gains, and infinite if
        the model could not have foreseen why.
        """
        here, v = chart.site, step.vector
        slope, square = dots((chart.gradient, v), (v, v))
        found, clipped, t, ratios = here, wanted & False, 1 + 0 * square, np.zeros_like(square)[()]
        rounding = np.fmax(
            norm(noise.nudge * v) / square**0.5, chart.eps * (chart.curved is not None)
        )
        shortest, is_excused = np.fmax(rounding / square**0.5, chart.eps), clipped
        # Rounding the step's end changes the cost by this much, whatever the model says.
        pending, slack = wanted & (slope < 0), noise.size * noise.resolution
        while some(pending):
            trial = try_step(chart, noise, scaled(t, v), pending)
            predicted = -t * (slope + t * step.curvature / 2)
            ratio, site = (trial.decrease + slack) / (predicted + slack), trial.site
            is_good = pending & (ratio > ACCEPTABLE * ~trial.is_clipped)
            is_good = is_good & ~(self._is_monotone & (site.cost > here.cost))
            climbs = pending & site.is_finite & ~is_done & (t == 1) & (ratio < GOOD)
            climbs = climbs & (predicted > noise.cost)
            steepens = norm(site.gradient * chart.units) > 4 * chart.gradient_norm
            if some(climbs := climbs & (steepens | (trial.is_clipped & ~is_good))):
                target = np.fmin(here.cost - ACCEPTABLE * predicted * ~trial.is_clipped, site.cost)
                further, arrives = self._watchdog(trial, noise, climbs, radius, target - noise.cost)
                site, is_good = site.replaced(arrives, further), is_good | arrives
                ratio = where(arrives, 1.0, ratio)
            found, clipped = found.replaced(is_good, site), clipped | (is_good & trial.is_clipped)
            ratios = where(is_good, where(trial.is_clipped | is_excused, np.inf, ratio), ratios)
            is_excused, pending = trial.is_clipped | ~site.is_finite, pending & ~is_good & ~is_done
            if some(pending):
                t = where(pending, _to_first_bound(chart, v, t, pending & trial.is_clipped), t)
                pending = pending & (t > shortest)
        return found, clipped, t, ratios

    def _chart(self, here: Site, wanted: PerProblem) -> tuple[SiteChart, Noise]:
        survey, is_due = self.survey, self._age % SURVEY_EVERY == 0
        if is_due:
            before = survey.units
            chart, self._noise = survey.measure(here, wanted)
            here = chart.site
            ratios = before / survey.units
            self._radius = self._radius * norm(ratios) / ratios.shape[-1] ** 0.5
        chart, self._age = survey.chart(here, self._holding), self._age + 1
        may_matter = some(wanted & (chart.gradient_norm < NOISE_MARGIN**2 * self._noise.size))
        if not is_due and (self.is_dense or may_matter):
            self._noise = measure_noise(survey.chart(here), wanted)
        return chart, self._noise

    def _solve(
        self,
        chart: SiteChart,
        noise: Noise,
        wanted: PerProblem,
        radius: PerProblem,
        forcing: float,
        enough: PerProblem = 0.0,
    ) -> Step:
        """Minimize the quadratic model within the radius."""
        hessian, size = (
            Hessian(chart, noise, self.survey.curvature, self.is_exact),
            chart.gradient_norm,
        )
        if self.is_dense:
            spectrum = decompose(hessian, wanted)
            if spectrum and self._age > LONG_RUN:
                least = host(spectrum.curvatures)[..., 0]
                self.survey.is_singular |= wanted & (least < 100 * chart.eps * hessian.norm)
            step = (
                spectrum.step(chart, radius, SIGNIFICANT)
                if spectrum
                else Step(0 * chart.gradient, 0 * size, wanted)
            )
        else:
            # Superlinear convergence needs a residual that falls faster than the gradient.
            self._greatest_norm = np.fmax(self._greatest_norm, size)
            forcing = min(forcing, PRECONDITIONED_FORCING) if chart.is_preconditioned else forcing
            share = np.minimum(np.sqrt(size / self._greatest_norm), forcing)
            # Below its own error, the residual would lead along the cost's symmetries.
            share = np.maximum(np.maximum(share, enough / 2), 10 * PRODUCT_ERROR)
            target = np.maximum(share * size, np.minimum(noise.size, size / 2))
            count = chart.gradient.shape[-1]
            limit = min(self._max_inner, count) if self._may_be_dense else self._max_inner
            solution = truncated_cg(hessian, chart.gradient, wanted, target, radius, limit)
            step, self.is_dense = solution.step, self._may_be_dense and solution.products >= count
        self.survey.curvature = where(hessian.norm > 0, hessian.norm, self.survey.curvature)
        return step

    def _watchdog(
        self, trial: Trial, noise: Noise, wanted: PerProblem, radius: PerProblem, target: PerProblem
    ) -> tuple[Site, PerProblem]:
        """Go on from a step that went uphill. Return where to, and whether it is on `target`."""
        site, holding, arrives = trial.site, trial.is_clipped, wanted & False
        for _ in range(WATCHDOG_STEPS):
            chart = self.survey.chart(site, holding)
            step = self._solve(chart, noise, wanted, radius, FORCING**2)
            trial = try_step(chart, noise, step.vector, wanted)
            is_quick = trial.decrease > (trial.site.cost - target) / 4
            wanted = wanted & (is_quick | (trial.is_clipped & trial.site.is_finite))
            site, holding = site.replaced(wanted, trial.site), holding | trial.is_clipped
            arrives = arrives | (wanted & (site.cost < target))
            if not some(wanted := wanted & ~arrives):
                break
        return site, arrives
