"""One solve without constraints: a method takes steps, and the certificate judges where it ends."""

import numpy as np
from torch import Tensor

from ..problems.objective import Differentiable, Halted, PerProblem
from ..problems.point import Point
from .arrays import Vector, choose, dots, norm, random, scaled, some, unit, where
from .first_order import FirstOrder
from .first_order.state import ENDED
from .first_order.vectors import TorchVectors
from .landscape import Landscape, Site
from .result import Outcome
from .run import Run
from .second_order.certificate import (
    FEW_ITERATIONS,
    MOST_DENSE,
    RESTART_STEPS,
    Effort,
    Verdict,
    certify,
    needs_restarts,
    restarts,
)
from .second_order.chart import negligible_share
from .second_order.gradient_check import check_gradient
from .second_order.ladder import FALL, has_kink
from .second_order.noise import Noise, measure_noise
from .second_order.products import Hessian
from .second_order.survey import SiteChart, Survey
from .second_order.trust_regions import TrustRegions, try_step
from .status import Status

MAX_STEP_RATIO, MAX_STEP_RATIO_UNDER_METRIC = 4.0, 2.0
"""The longest step as a multiple of the point's size. Under a metric other than the ambient one, a
longer step can end at the manifold's edge, where the cost is flat and tells nothing."""
EARLIEST_HANDOVER, LATEST_HANDOVER = 30, 200
"""The least and the most iterations in which L-BFGS must cut the gradient tenfold, or hand over.
Between them it gets half the dimension: a Newton step takes about that many products."""
LONG_RUN = 45
"""A large problem that takes more iterations is too hard for a short search to bound its error."""
SYMMETRY_BREAKING = 1e-7
"""A large problem's start is moved by this many units. From a symmetric start, gradients alone
would never leave the symmetric points, and might end on a saddle too shallow for the search."""
UNEVEN_UNITS = 1e3
"""With flat entries whose units differ by more than this, trust regions take every step."""
PATIENCE = 15
"""The certificate is tried after this many iterations without a new least cost or gradient. That
exceeds the window of the non-monotone search, and it doubles each time."""
MOST_IDLE, MOST_REFUTED = 6, 30
"""A run ends after this many Newton steps in a row with no lower cost or shorter step, or once
real costs have refuted the model this often."""
CRAWL, CRAWL_STEPS = 1e-4, 10
"""After this many steps in a row of under this length, the cost is tested for a kink."""


class Descent:
    """The minimization of `cost` in the `wanted` problems of a batch.

    With a `goal`, it ends at that norm of the gradient, without the certificate.
    """

    def __init__(
        self,
        run: Run,
        cost: Differentiable,
        wanted: PerProblem,
        goal: PerProblem | None = None,
        maxiter: int | None = None,
    ) -> None:
        self.run, self.cost, self.options, self.goal = run, cost, run.options, goal
        options, variables = run.options, cost.variables
        is_plain = not (variables.is_masked or options.preconditioner or options.cascade)
        self.landscape = Landscape(cost, options.fused and is_plain, run.check)
        self._has_edge = not all(b.manifold.has_ambient_coordinates for b in variables.blocks)
        self._longest = MAX_STEP_RATIO_UNDER_METRIC if self._has_edge else MAX_STEP_RATIO
        self._is_preconditioned = bool(
            options.preconditioner or cost.precondition or not variables.orthonormal
        )
        self._adapts = options.adapts and not variables.is_masked
        self._cascade = options.cascade and options.cascade(self._product_for_atlas)
        self.status = where(wanted, Status.RUNNING, Status.CONVERGED)
        self.uses_regions = wanted & (options.method.code is None)
        self._maxiter = run.nit * 0 + (options.maxiter if maxiter is None else maxiter)
        self._idle, self._refuted, self._patience = 0 * run.nit, 0 * run.nit, PATIENCE
        self._crawling, self._path = 0 * run.nit, 0.0 * run.nit
        self._lengths = np.array([self._path + np.inf, self._path])
        self._first_order: FirstOrder | None = None
        self._is_judged = False

    def solve(self, x: Tensor) -> Outcome:
        run = self.run
        self.here = self.landscape.site(self.landscape.vector(x))
        run.start(self.cost.shown(x, self.here.cost), self.here.gradient_norm)
        try:
            self._begin()
            while some(running := self.status == Status.RUNNING):
                self._judge(self._approach(running))
        except Halted as halt:
            run.halted = halt.status
            return self._best(halt.status)
        except KeyboardInterrupt:
            if self.cost.is_users:
                run.last = self._best(Status.INTERRUPTED)
            raise
        return self._outcome(self.here, self.status)

    def _outcome(self, site: Site, status: PerProblem) -> Outcome:
        tensor = self.landscape.tensor
        egrad = tensor(site.egrad) if self.cost.is_users else None
        return Outcome(tensor(site.x), site.cost, site.gradient_norm, status, egrad)

    def _best(self, reason: Status) -> Outcome:
        """Return the outcome of a run that is cut short, without any more evaluations."""
        status = where(self.status == Status.RUNNING, reason, self.status)
        if (method := self._first_order) is None:
            return self._outcome(self.here, status)
        self.run.nit, found = method["nit"], self._outcome(method.site(), status)
        x, cost = method.best()
        if reason == Status.CALLBACK or (cost == found.cost).all() or found.egrad is None:
            return found
        grad_norm = self.run.norm_at_least_cost()
        self.run.write(status == reason, cost=cost, grad_norm=grad_norm)
        return Outcome(self.landscape.tensor(x), cost, grad_norm, status)

    def _end(self, chosen: PerProblem, status: PerProblem) -> None:
        if some(chosen := chosen & (self.status == Status.RUNNING)):
            self.status = where(chosen, status, self.status)
            self.run.count_evaluations(chosen)

    def _precondition(self, point: Point, covector: Vector, is_shifted: bool = False) -> Vector:
        """Turn a covector into a vector, by the cost's model or the metric, and the user's map."""
        variables, given = self.cost.variables, self.options.preconditioner
        if self.cost.precondition is not None:
            return self.cost.precondition(point, covector, is_shifted)
        v = point.sharp(covector)
        if given is None:
            return v
        output = given(variables.to_user(point.x), variables.to_user(point.vector(v)))
        return point.coordinates(variables.from_user(output, "The preconditioner's result"))

    def _survey(self, site: Site) -> Survey:
        start = self.landscape.vector(self.run.x0)
        return Survey(site, start, self._precondition if self._is_preconditioned else None)

    def _regions(self, survey: Survey) -> TrustRegions:
        options = self.options
        return TrustRegions(survey, options.max_inner, self._longest, options.method.monotone)

    def _begin(self) -> None:
        """Find the first units, and test the gradient."""
        self._end(~self.here.is_finite, Status.NOT_FINITE)
        self.survey, running = self._survey(self.here), self.status == Status.RUNNING
        self.regions, survey = self._regions(self.survey), self.survey
        if len(survey.flat) and some(running):
            chart = survey.measure(self.here, running, balances=False)[0]
            self.here = chart.site
            self._hand_over(running & (survey.unevenness() > UNEVEN_UNITS))
        else:
            chart = survey.guess(self.here)
        is_wrong, survey.curvature = check_gradient(chart, running)
        self._end(is_wrong, Status.WRONG_GRADIENT)
        is_far = (
            running & (chart.gradient_norm > CRAWL * survey.curvature) & (self.options.tol is None)
        )
        if (
            self._adapts
            and self.cost.is_users
            and chart.gradient.shape[-1] > MOST_DENSE
            and some(is_far)
        ):
            d = unit(
                chart.face(random(16, chart.gradient) * (self.here.egrad != 0), holds_all=True)
            )
            there = self.landscape.site(chart.reach(choose(is_far, SYMMETRY_BREAKING * d)))
            self.here = self.here.replaced(is_far & there.is_finite, there)
        self._greatest_size, self._first_cost = np.inf, abs(self.here.cost) + chart.gradient_norm
        if self._has_edge or len(survey.flat) or not self.landscape.has_length_scale(self.here):
            size = np.maximum(np.maximum(norm(self.here.x), survey.greatest_unit()), 1)
            self._greatest_size = size / self.cost.eps**2

    def _hand_over(self, chosen: PerProblem) -> None:
        if self._adapts:
            limit = np.minimum(self._maxiter, self.run.nit + self.options.handover_maxiter)
            self._maxiter = where(chosen & ~self.uses_regions, limit, self._maxiter)
            self.uses_regions = self.uses_regions | chosen

    def _tolerance(self) -> PerProblem:
        """Return `tol`, tightened for a cost so flat that every point has a small gradient."""
        if self.goal is not None or self.options.tol is None:
            return np.nan if self.goal is None else self.goal
        return self.options.tol * np.minimum(self.survey.curvature / self.survey.greatest_unit(), 1)

    # The methods.

    def _approach(self, running: PerProblem) -> PerProblem:
        """Take steps until the certificate may pass. Return whether no more can be gained."""
        is_spent = running & False
        if some(chosen := running & ~self.uses_regions & (self._idle < MOST_IDLE)):
            is_slow = chosen & self._use_gradients(chosen)
            self._hand_over(is_slow & (self.goal is None))
            is_spent = is_slow & (self.run.nit >= self._maxiter)
        if some(chosen := running & self.uses_regions & ~is_spent):
            is_spent = is_spent | self._use_regions(chosen)
        self._end(self._is_too_far(), Status.DIVERGED)
        if self.goal is not None:
            self._end(self.here.gradient_norm <= self.goal, Status.CONVERGED)
        self._end(is_spent, Status.MAX_ITERATIONS)
        return self._idle >= MOST_IDLE

    def _is_too_far(self) -> PerProblem:
        if self._greatest_size is np.inf:
            return np.False_
        return ~(norm(self.here.x) < self._greatest_size)

    def _use_gradients(self, chosen: PerProblem) -> PerProblem:
        """Run the first-order method, and return whether it ended for want of progress."""
        run, options, here, survey = self.run, self.options, self.here, self.survey
        count, least, greatest = here.x.shape[-1], survey.least_unit(), survey.greatest_unit()
        has_flat, come = len(survey.flat) > 0, here.x - survey.start
        vectors = here.point.magnitudes, come, here.point.pullback(here.egrad), here.egrad * here.x
        size, travelled, egrad_norm, terms = np.sqrt(dots(*((v, v) for v in vectors)))
        curvature, share = survey.curvature / least**2, negligible_share(self.cost.eps)
        # A penalty on inequalities has no second derivative, so gradients do all that they can.
        allowance = min(max(count // 2, EARLIEST_HANDOVER), LATEST_HANDOVER)
        settings = options.first_order | {
            "preconditioned": self._is_preconditioned,
            "nit": run.nit,
            "maxiter": self._maxiter,
            "allowance": allowance
            if self._adapts and self.cost.is_users
            else np.iinfo(np.int32).max,
            "patience": max(self._patience, allowance * (self._adapts and count > MOST_DENSE)),
            "tol": self._tolerance(),
            "share": share / (1 if survey.has_few_entries else 10 * count**0.5)
            if has_flat
            else share * np.fmin(least / size, 1),
            "long_run": run.nit + LONG_RUN
            if count > MOST_DENSE and self.cost.eps < 1e-10
            else self._maxiter,
            "has_flat": has_flat,
            "point_size": np.maximum(size, greatest),
            "least_size": greatest,
            "greatest_size": self._greatest_size,
            "travelled": travelled,
            "max_step_ratio": self._longest,
            "eps": self.cost.eps,
            "egrad_norm": egrad_norm,
            "terms": terms * count**0.5,
            "curvature": np.nan if survey.curved is not None else curvature,
            "least_curvature": curvature,
            "greatest_curvature": curvature,
        }
        method = self._first_order = FirstOrder(
            here, chosen, settings, options.fused, self._precondition, self._cascade
        )
        run.method = options.name
        is_watched = run.is_watched or not self.cost.is_users
        room, check = 0, run.check
        while True:
            if not room:  # a decision counts at most one iteration
                room, history = 100, run.reserve(method["nit"], 100)
            pending, room = method.decide(history, run.elapsed()), room - 1
            if is_watched and some(has_moved := method["nit"] > run.nit):
                run.nit = method["nit"]
                self._show(method.site(), has_moved)
                check()
            if pending == ENDED:
                break
            method.serve(pending)
        self.here, run.nit, self._first_order = method.site(), method["nit"], None
        if (
            estimated := self.landscape.is_compiled
            & ~method["needs_cost"]
            & chosen
            & (run.nit > settings["nit"])
        ).any():
            self.here.cost = self.landscape.value(self.here.x)  # the slopes had stood in for it
            run.write(estimated & self.cost.is_users, cost=self.here.cost)
        seen = method["greatest_curvature"] * least**2
        survey.curvature = where(chosen & (seen < np.inf), seen, survey.curvature)
        self._patience = min(2 * self._patience, options.maxiter + 1)
        self._path = self._path + method["travelled"] - travelled
        return method["is_slow"]

    def _show(self, site: Site, chosen: PerProblem) -> None:
        x = self.landscape.tensor(site.x)
        self.run.show(Outcome(x, self.cost.shown(x, site.cost), site.gradient_norm), chosen)

    def _product_for_atlas(self, vectors: TorchVectors, v: Tensor) -> Tensor:
        chart = self.survey.chart(Site(self.landscape, vectors.point, np.nan, vectors.egrad))
        noise, v = Noise.expected(chart, self.survey.curvature), v / chart.units
        hessian = Hessian(chart, noise, self.survey.curvature, is_exact=True)
        return scaled(norm(v), hessian.times(unit(v), self.status == Status.RUNNING)) / chart.units

    def _use_regions(self, chosen: PerProblem, once: bool = False) -> PerProblem:
        """Run trust regions, and return whether they ran out of iterations."""
        run, going = self.run, chosen
        while some(going := going & (self.status == Status.RUNNING) & (self._idle < MOST_IDLE)):
            tol, size = self._tolerance(), self.here.gradient_norm
            going = going & ~(size <= tol) & ~self._is_too_far()
            if not some(active := going & (run.nit < self._maxiter)):
                break
            move = self.regions.iterate(
                self.here, active, np.nan_to_num(np.fmin(tol / size, 1)) * (tol > 0)
            )
            run.method = run.method if once else self.options.second_order_name
            self._note_progress(active, move.has_gained, move.length)
            self._idle = where(active & ~move.has_moved & ~move.is_done, MOST_IDLE, self._idle)
            self._move(move.site, move.has_moved)
            going = going & ~(active & (move.is_done | once))
        return going & (run.nit >= self._maxiter)

    def _note_progress(
        self, chosen: PerProblem, has_gained: PerProblem, length: PerProblem
    ) -> None:
        """Count the steps that are idle, and look for a kink if they have long been tiny."""
        # Below the cost's noise, steps still shrink towards a minimum, or grow along a valley.
        shortest, longest = self._lengths
        is_progress = has_gained | (length < 0.9 * shortest) | (length > 1.5 * longest)
        self._idle = where(chosen, (self._idle + 1) * ~is_progress, self._idle)
        extremes = np.where(
            has_gained, length, [np.fmin(length, shortest), np.fmax(length, longest)]
        )
        self._lengths = np.where(chosen, extremes, self._lengths)
        self._crawling = where(chosen, (self._crawling + 1) * (length < CRAWL), self._crawling)
        if some(is_suspect := chosen & (self._crawling >= CRAWL_STEPS)):
            chart, self._crawling = self.survey.chart(self.here), self._crawling * ~is_suspect
            noise = measure_noise(chart, is_suspect)
            self._end(check_gradient(chart, is_suspect)[0], Status.WRONG_GRADIENT)
            is_kinked = has_kink(chart, noise, self.survey.curvature, is_suspect, is_suspect)
            self._end(is_kinked, Status.NOT_SMOOTH)

    def _move(self, there: Site, chosen: PerProblem) -> None:
        """Count the step of the chosen problems as an iteration."""
        if some(chosen):
            length = self.here.point.length(self.here.point.difference(there.x))
            here = self.here = self.here.replaced(chosen, there)
            self._path = self._path + where(chosen, length, 0.0)
            x = self.landscape.tensor(here.x)
            self.run.advance(x, self.cost.shown(x, here.cost), here.gradient_norm, length, chosen)

    def _jump(self, there: Site, chosen: PerProblem) -> None:
        """Go on from a better point that the method had not seen."""
        self._end(chosen & (self.run.nit >= self._maxiter), Status.MAX_ITERATIONS)
        if some(is_stuck := chosen & (~there.is_finite | (self._refuted >= MOST_REFUTED))):
            self._end(is_stuck, where(self._has_run_off(), Status.DIVERGED, Status.STALLED))
        chosen = chosen & (self.status == Status.RUNNING)
        self._move(there, chosen)
        self.regions.restart(chosen)
        self._refuted, self._idle = self._refuted + chosen, self._idle * ~chosen
        self._lengths[0] = where(chosen, np.inf, self._lengths[0])

    # The verdict.

    def _judge(self, is_final: PerProblem) -> None:
        if not some(wanted := self.status == Status.RUNNING):
            return None
        if self.goal is not None:
            return self._end(wanted, Status.STALLED)
        tol, errors = self._tolerance(), self.cost.differences and self.cost.differences.errors
        meets_tol = self.here.gradient_norm <= tol
        if errors is not None:
            meets_tol = meets_tol & (np.linalg.norm(errors, axis=-1) <= tol)
        # The certificate does not trust a user's Hessian, which may be Gauss and Newton's.
        is_exact = self.regions.is_exact and some(self.uses_regions) and self.cost.hessp is None
        # Where all has gone well, the noise is only measured if rounding alone does not explain it.
        is_plain = errors is None and not (
            len(self.survey.flat) or self._has_edge or self._is_judged or some(self.uses_regions)
        )
        for measures in (False, True)[not is_plain :]:
            if measures:
                chart, noise = self.survey.measure(self.here, wanted)
            else:
                chart = self.survey.chart(self.here)
                noise = Noise.expected(chart, self.survey.curvature)
            hessian = Hessian(chart, noise, self.survey.curvature, bool(is_exact))
            verdict = certify(
                hessian,
                self._effort(wanted, measures),
                wanted,
                meets_tol,
                is_final,
                self.survey.had_effect,
            )
            if not some(wanted & (verdict.status != Status.CONVERGED)):
                break
        self.here, self._is_judged = chart.site, True
        self.survey.curvature = where(hessian.norm > 0, hessian.norm, self.survey.curvature)
        is_open = verdict.status == Status.RUNNING
        if some(refuted := wanted & is_open & verdict.is_refuted):
            self._jump(self.landscape.site(chart.reach(choose(refuted, verdict.step))), refuted)
        if some(ending := wanted & ~is_open):
            self._conclude(chart, noise, verdict, ending, ending & ~meets_tol)
        if some(unfinished := wanted & is_open & ~refuted):
            self._end(unfinished & (self.run.nit >= self._maxiter), Status.MAX_ITERATIONS)
            self._go_on(chart, noise, verdict.step, unfinished & (self.status == Status.RUNNING))
        return None

    def _effort(self, wanted: PerProblem, is_measured: bool) -> Effort:
        options, steps, count = self.options, self.options.screen_steps, self.here.x.shape[-1]
        is_short = some(wanted & (self.run.nit <= FEW_ITERATIONS))
        if steps and is_short and (self.cost.precondition is None or not self.run.nit):
            steps = max(steps, min(2 * count, options.max_inner))
        is_dense = self.regions.is_dense and bool(some(self.uses_regions))
        return Effort(is_dense, steps, options.max_inner * is_measured)

    def _go_on(self, chart: SiteChart, noise: Noise, step: Vector, chosen: PerProblem) -> None:
        """Take the certificate's Newton step if it gains, and else one within a trust region."""
        trial = try_step(chart, noise, step, chosen)
        gains = chosen & (trial.decrease > 0)
        gains = gains & ~(self.options.method.monotone & (trial.site.cost > chart.cost))
        self._note_progress(chosen, gains & (trial.decrease > FALL * noise.cost), norm(step))
        self._move(trial.site, gains)
        self._hand_over(chosen)
        if some(unmoved := chosen & ~gains & ~self.uses_regions):
            self._use_regions(unmoved, once=True)

    def _conclude(
        self,
        chart: SiteChart,
        noise: Noise,
        verdict: Verdict,
        ending: PerProblem,
        polishes: PerProblem,
    ) -> None:
        """End with the verdict, unless one of the last checks finds a way on."""
        run, found, status = self.run, verdict.findings, verdict.status
        self._end(check_gradient(chart, ending)[0], Status.WRONG_GRADIENT)
        is_stalled = ending & (status == Status.STALLED)
        if some(is_stalled) and self.regions.is_exact and self.cost.has_hessian:
            self.regions.is_exact = False  # the products may be wrong
            self._idle, ending = self._idle * ~is_stalled, ending & ~is_stalled
        is_doubted = needs_restarts(chart, found, run.nit <= FEW_ITERATIONS) & (
            self.options.screen_steps > 0
        )
        is_smooth = ending & ((status == Status.CONVERGED) | is_stalled)
        for way_out, chosen in (
            (self._leave_edge, ending & self._has_edge),
            (self._restart, is_smooth & is_doubted),
        ):
            if some(chosen := chosen & ending & (self.status == Status.RUNNING)):
                there, is_better = way_out(chart, verdict.noise, chosen)
                self._jump(there, is_better)
                ending = ending & ~is_better
        polishes = polishes & ending & (status == Status.CONVERGED) & (run.nit < self._maxiter)
        if some(polishes := polishes & (norm(verdict.step) > 0)):
            there = try_step(chart, noise, verdict.step, polishes).site
            is_better = norm(there.gradient * chart.units) < np.maximum(
                chart.gradient_norm / 2, noise.size
            )
            allowed = 0 if self.options.method.monotone else FALL * noise.cost
            self._move(there, polishes & is_better & (there.cost <= chart.cost + allowed))
        if some(is_failure := ending & (status != Status.CONVERGED)):
            status = where(is_failure & self._has_run_off(), Status.DIVERGED, status)
        run.explain(verdict, ending, self.survey.flat)
        self._end(ending, status)

    def _has_run_off(self) -> PerProblem:
        """Whether the cost has fallen beyond all measure, or x has lost its digits at an edge."""
        eps, noise = self.cost.eps, Noise.expected(self.survey.chart(self.here), 0.0)
        # Under a metric, a distance of log(1 / ε) changes x by a factor of 1 / ε.
        is_far = (self._path > -np.log(eps) * self.survey.least_unit()) | (
            noise.resolution > eps**0.5
        )
        return (self.here.cost < -np.maximum(self._first_cost, 1) / eps**2) | (
            self._has_edge & is_far
        )

    def _leave_edge(
        self, chart: SiteChart, noise: PerProblem, chosen: PerProblem
    ) -> tuple[Site, PerProblem]:
        """Take one long step along the Euclidean gradient. Return where the way down steepens.

        A metric such as that of positive definite matrices puts the edge infinitely far away. Near
        it any ordinary cost is flat, to below the noise of the other directions.
        """
        here = chart.site
        d = unit(chart.face(here.point.coordinates(-unit(here.egrad))) / chart.units)
        chosen = chosen & (norm(d) > 1 / 2)
        there = self.landscape.site(chart.reach(choose(chosen, d)))
        step = here.point.difference(there.x)
        first, last = dots((here.gradient, step), (there.gradient, step))
        allowed = 0 if self.options.method.monotone else FALL * noise
        return there, chosen & (there.cost <= here.cost + allowed) & (last < 2 * first) & (
            first < 0
        )

    def _restart(
        self, chart: SiteChart, noise: PerProblem, chosen: PerProblem
    ) -> tuple[Site, PerProblem]:
        """Solve again from a few points nearby. Return the first that ends clearly lower."""
        best, target = chart.site, chart.cost - FALL * noise
        for step in restarts(chart):
            if not some(pending := chosen & ~(best.cost < target)):
                break
            site = self.landscape.site(
                chart.reach(choose(pending, step if chart.is_bounded else chart.face(step)))
            )
            regions = self._regions(self._survey(site))
            for _ in range(RESTART_STEPS):
                if not some(pending := pending & site.is_finite & ~(site.cost < target)):
                    break
                site, has_moved, is_done, *_ = regions.iterate(site, pending, 0.0)
                pending = pending & has_moved & ~is_done
            best = best.replaced(chosen & site.is_finite & (site.cost < target), site)
        return best, chosen & (best.cost < target)
