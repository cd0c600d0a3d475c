"""Charts of a `Landscape`, in units that are measured again as the run goes on."""

from collections.abc import Callable
from functools import cached_property

import numpy as np

from ...problems.bounds import box_limits
from ...problems.differences import RETUNE
from ...problems.objective import PerProblem, value_or_nan
from ...problems.point import Point
from ..arrays import Vector, choose, host, like, namespace, norm, random, scaled, some, unit, where
from ..first_order.vectors import CLIPPED
from ..landscape import Site
from .chart import Chart, Entries, accepted_share, vanishing_share
from .examination import MOST_DENSE
from .noise import Noise, measure_noise
from .products import Hessian
from .units import BALANCINGS, SPREAD, Lines, imbalance, measure_units, power_of_two

Preconditioner = Callable[[Point, Vector, bool], Vector]
"""(point, covector, whether the Hessian is shifted) -> vector."""


class SiteChart(Chart):
    """The chart of a site. The problems that are `holding` keep every active bound."""

    def __init__(self, survey: "Survey", site: Site, holding: PerProblem = np.False_) -> None:
        self.site, self.units, self._survey, self._holding = site, survey.units, survey, holding
        self.cost, self.eps, self.curved = site.cost, site.landscape.cost.eps, survey.curved
        self.is_bounded = site.point.is_bounded
        self.is_preconditioned = survey.preconditioner is not None
        self.gradient = self._held(site.gradient) * self.units
        if (differences := site.landscape.cost.differences) is not None:
            self.cost_error = differences.noise
            self.gradient_errors = like(differences.errors, site.x) * self.units

    @cached_property
    def whole_gradient(self) -> Vector:
        return self.site.point.pullback(self.site.egrad) * self.units

    @cached_property
    def entries(self) -> Entries | None:  # type: ignore[override]
        if not len(index := self._survey.flat):
            return None
        size, heading, *room = (v / self.units[..., index] for v in self._survey.lengths(self.site))
        zero = self._survey.zero() / self.units[..., index]
        return Entries(index, size, heading, zero, (room[0], room[1]), 1 / self.units[..., index])

    def _held(self, v: Vector) -> Vector:
        return choose(self._holding, self.site.point.face(v), v) if some(self._holding) else v

    def face(self, v: Vector, holds_all: bool = False) -> Vector:
        point = self.site.point
        return point.face(v) if holds_all else self._held(point.face(v, self.site.egrad))

    def cone(self, v: Vector) -> Vector:
        return -self.site.point.project(-self.face(v))

    def nudge(self, shares: Vector) -> Vector:
        return self.face(self.site.point.coordinates(self.site.x * shares)) / self.units

    def reach(self, v: Vector) -> Vector:
        """Return the point that a step reaches."""
        point = self.site.point
        return (point.projected_step if self.is_bounded else point.retract)(v * self.units)

    def is_clipped(self, v: Vector) -> PerProblem:
        """Whether a step meets a bound. A boundary's own curvature takes it off the face only."""
        if not self.is_bounded:
            return np.False_
        lost, length = norm(self.face(self._lost(v))), norm(v)
        bend = 0.0 if self.curved is None else np.minimum(length * length, CLIPPED) * length
        return lost > bend + 4 * self.eps * (norm(self.site.x / self.units) + length)

    def _lost(self, v: Vector, x: Vector | None = None) -> Vector:
        return self.site.point.difference(self.reach(v) if x is None else x) / self.units - v

    def value(self, v: Vector) -> PerProblem:
        if self.curved is not None and not self.is_bounded:
            v = self.face(v)
        return self.site.landscape.value(self.reach(v))

    def _covector(self, product: Vector, v: Vector) -> Vector:
        return (
            self._held(self.site.point.hessian(self.site.egrad, product, v * self.units))
            * self.units
        )

    def sample(self, v: Vector) -> tuple[PerProblem, Vector]:
        there = self.site.landscape.site(self.reach(v))
        return there.cost, self._covector(there.egrad - self.site.egrad, v)

    def change(self, v: Vector) -> Vector:
        site, x, base = self.site, self.reach(v), self.site.egrad
        if self.is_bounded:
            # Where a bound cut the step, the difference starts from a point further inside.
            lost = self._lost(v, x)
            rounding = 4 * self.eps * norm(site.x / self.units)
            if some(is_cut := norm(lost) > self.eps**0.5 * norm(v) + rounding):
                base = site.landscape.egrad(self.reach(choose(is_cut, lost))) + 0
        return self._covector(site.landscape.egrad(x) - base, v)

    def exact_product(self, v: Vector) -> Vector | None:
        landscape, exact = self.site.landscape, self.site.exact_products
        landscape.check()
        product = exact and exact(landscape.tensor(self.site.point.vector(v * self.units)))
        return None if product is None else self._covector(landscape.vector(product), v)

    def precondition(self, covector: Vector, is_shifted: bool) -> Vector:
        if (given := self._survey.preconditioner) is None:
            return covector
        v = given(self.site.point, covector / self.units, is_shifted) / self.units
        # A preconditioner may be singular at this point.
        return choose(((length := norm(v)) > 0) & (length < np.inf), v, covector)


class Survey:
    """The units of a run that began at `start`.

    Attributes:
        flat: The coordinates that are entries of flat variables or boxes.
        curved: As in a `Chart`.
        units: The length of each coordinate's unit. All those of a curved variable have its size.
        had_effect: Whether the cost has had a slope along each flat entry.
        curvature: The greatest that has been seen lately, in these units.
        is_singular: Whether a long run has left the Hessian singular to the working precision.
    """

    def __init__(self, site: Site, start: Vector, preconditioner: Preconditioner | None) -> None:
        self.start, self.preconditioner = start, preconditioner
        self._landscape, variables = site.landscape, site.landscape.variables
        self.flat, is_flat = variables.flat, np.zeros(variables.length, bool)
        is_flat[self.flat] = True
        self.has_few_entries = 0 < len(self.flat) <= MOST_DENSE
        self.curved = (
            None if is_flat.all() else like(1.0 - is_flat, start) if some(is_flat) else 1.0
        )
        self.had_effect = np.zeros((*variables.batch_shape, len(self.flat)), bool)
        self._flat_units, self._is_measured = np.ones(self.had_effect.shape), False
        self._first_units = self._flat_units
        self.curvature = np.zeros(variables.batch_shape)[()]
        self.is_singular = self.curvature > 0
        if len(self.flat):
            self.farthest = abs(site.x - start)[..., self.flat]
            self._limits = [site.landscape.vector(b)[..., self.flat] for b in box_limits(variables)]
        self._set_units(site, self._flat_units)

    def lengths(self, site: Site) -> tuple[Vector, Vector, Vector, Vector]:
        """Return each flat entry's size, its way from the start, and its room up and down."""
        x, (low, high) = site.x[..., self.flat], self._limits
        heading = x - self.start[..., self.flat]
        self.farthest = namespace(x).maximum(self.farthest, abs(heading))
        return abs(x), heading, high - x, x - low

    def zero(self) -> Vector:
        """Return the size under which each flat entry counts as zero."""
        eps, farthest = self._landscape.cost.eps, self.farthest
        if not some(self.is_singular):
            return vanishing_share(eps) * farthest
        # More digits of a degenerate minimum at zero would take for ever.
        reach = namespace(farthest).maximum(farthest, like(self._first_units, farthest))
        return choose(
            self.is_singular, accepted_share(eps) * reach, vanishing_share(eps) * farthest
        )

    def _set_units(self, site: Site, flat_units: np.ndarray) -> None:
        self._flat_units = flat_units
        variables, xp = self._landscape.variables, namespace(site.x)
        self.units, found = xp.ones_like(site.x), [self._flat_units]
        for i, (block, size) in enumerate(zip(variables.blocks, site.point.sizes(), strict=True)):
            if block.is_entrywise:
                continue
            if not (self._landscape.is_compiled or site.point.spaces[i].has_length_scale):
                size = np.maximum(size, norm(self.start[..., block.span]))  # it may pass through 0
            found.append(np.asarray(power_of_two(size))[..., None])
            self.units[..., block.span] = like(found[-1], site.x)
        if len(self.flat):
            self.units[..., self.flat] = like(self._flat_units, site.x)
        every = np.concatenate(found, -1)
        self._extremes = every.min(-1), every.max(-1)

    def least_unit(self) -> PerProblem:
        return self._extremes[0]

    def greatest_unit(self) -> PerProblem:
        return self._extremes[1]

    def unevenness(self) -> PerProblem:
        return self._flat_units.max(-1) / self._flat_units.min(-1)

    def chart(self, site: Site, holding: PerProblem = np.False_) -> SiteChart:
        return SiteChart(self, site, holding)

    def guess(self, site: Site) -> SiteChart:
        """Take the flat entries' units from their sizes: one for all, unless those spread far."""
        if len(self.flat):
            sizes = abs(host(site.x[..., self.flat]))
            units = np.linalg.norm(sizes, axis=-1, keepdims=True) + 0 * sizes
            ranked, count = (
                np.sort(np.where(sizes > 0, sizes, np.inf)),
                (sizes > 0).sum(-1, keepdims=True),
            )
            low, high = (np.take_along_axis(ranked, (count - 1) * k // 4, -1) for k in (1, 3))
            units = np.where((high > SPREAD * low) & (sizes > 0), sizes, units)
            self._set_units(site, power_of_two(units))
        return self.chart(site)

    def measure(
        self, site: Site, wanted: PerProblem, balances: bool = True
    ) -> tuple[SiteChart, Noise]:
        """Measure the units and the noise at a site.

        Each of a few flat entries is measured on its own. Many are measured together, after their
        ratios have been found, unless it is too early to pay for that.
        """
        self._set_units(site, self._flat_units)
        chart = self.chart(site) if self._is_measured or not len(self.flat) else self.guess(site)
        noise = measure_noise(chart, wanted)
        if not len(self.flat):
            return chart, noise
        self.had_effect |= host(site.egrad[..., self.flat]) != 0
        diagonal = self._landscape.cost.diagonal
        if not (self.has_few_entries or self._is_measured or diagonal is None):
            known = diagonal[self.flat]
            self._set_units(site, power_of_two(np.where(known > 0, known, known.max()) ** -0.5))
        if not self.has_few_entries and balances:
            self._balance(chart, noise, wanted)
        self._walk(site, noise.rescaled(self.units / chart.units), wanted)
        if self._landscape.cost.differences is not None:
            self._landscape.cost.learn_units(host(self.units))
            if some(abs(np.log(host(self.units / chart.units))) > np.log(RETUNE)):
                chart = self.chart(self._landscape.site(site.x))  # with steps that suit the units
                return chart, measure_noise(chart, wanted)
        return self.chart(site), noise.rescaled(self.units / chart.units)

    def _walk(self, site: Site, noise: Noise, wanted: PerProblem) -> None:
        chart, least, old = self.chart(site), 0 * noise.cost, self._flat_units
        if self.curved is not None:  # a flat unit matters as much as a curved one
            d = unit(chart.face(random(13, site.x) * self.curved))
            least = norm(
                Hessian(chart, noise, self.curvature, False).times(d, wanted) * self.curved
            )
        lengths = [abs(host(v)) for v in self.lengths(site)]
        if self.has_few_entries:
            lines = [like(np.arange(site.x.shape[-1]) == k, site.x) + 0 * site.x for k in self.flat]
        else:
            flat = 1 - (0.0 if self.curved is None else self.curved)
            lines = [unit(chart.face(random(13, site.x) * flat, holds_all=True)) * self.units]
            size, come = (np.linalg.norm(v / old, axis=-1, keepdims=True) for v in lengths[:2])
            lengths = [size, come, size + np.inf, size + np.inf]

        def values(k: int, t: PerProblem) -> np.ndarray:
            x = site.x + scaled(t, lines[k])
            if chart.is_bounded:
                x[..., self.flat] = x[..., self.flat].clip(*self._limits)
            return np.asarray(value_or_nan(self._landscape.value, x) + 0 * t)[..., None]

        cost = where(wanted, site.cost, np.nan)
        centre, error = (np.asarray(v)[..., None, None] for v in (cost, noise.cost))
        along = Lines(values, centre, error, lengths[2], lengths[3], chart.eps)
        known = (old if self.has_few_entries else 1 + 0 * size) if self._is_measured else None
        units = measure_units(along, lengths[0], lengths[1], np.asarray(least)[..., None], known)
        units = units if self.has_few_entries else units * old
        self._set_units(site, np.where(np.asarray(wanted)[..., None], units, old))
        self._first_units = self._first_units if self._is_measured else self._flat_units
        self._is_measured = True

    def _balance(self, first: SiteChart, noise: Noise, wanted: PerProblem) -> None:
        for number in range(BALANCINGS):
            chart = self.chart(first.site)
            hessian = Hessian(
                chart, noise.rescaled(self.units / first.units), self.curvature, False
            )
            if (factors := imbalance(hessian, self.flat, wanted, not number)) is None:
                return
            self._set_units(first.site, power_of_two(self._flat_units * factors))
