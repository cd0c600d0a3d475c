"""One solve without constraints: a method takes steps, and the certificate judges where it ends."""

from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from ..problems.objective import Differentiable, Halted, PerProblem
from ..problems.point import Point
from .arrays import Vector, choose, norm, scaled, some, unit, where
from .first_order import FirstOrder
from .first_order.state import CONFIRM, ENDED
from .first_order.vectors import TorchVectors
from .handover import limits, scales
from .landscape import Landscape, Site
from .result import Outcome
from .run import Run
from .second_order.certificate import (
    FEW_ITERATIONS,
    Verdict,
    certify,
    needs_restarts,
    tightened,
)
from .second_order.escapes import break_symmetry, leave_edge, restart
from .second_order.examination import FEW, MOST_DENSE, Effort
from .second_order.gradient_check import check_gradient
from .second_order.ladder import FALL, has_kink
from .second_order.noise import Noise, measure_noise
from .second_order.products import Hessian
from .second_order.progress import Progress
from .second_order.survey import SiteChart, Survey
from .second_order.trust_regions import TrustRegions, try_step
from .status import Status

MAX_STEP_RATIO, MAX_STEP_RATIO_UNDER_METRIC = 4.0, 2.0
"""The longest step as a multiple of the point's size. Under a metric other than the ambient one, a
longer step can end at the manifold's edge, where the cost is flat and tells nothing."""
UNEVEN_UNITS = 1e3
"""With flat entries whose units differ by more than this, trust regions take every step."""
PATIENCE = 15
"""The certificate is tried after this many iterations without a new least cost or gradient. That
exceeds the window of the non-monotone search, and it doubles each time."""
MOST_REFUTED = 30
"""A run ends once real costs have refuted the model this often."""
WARM_START = 1e-4
"""A start is left as it is if its gradient is under this share of the curvature."""


def _precondition(
    cost: Differentiable, given: Any, point: Point, covector: Vector, is_shifted: bool = False
) -> Vector:
    """Turn a covector into a vector, by the cost's model or the metric, and the user's map."""
    variables = cost.variables
    if cost.precondition is not None:
        return cost.precondition(point, covector, is_shifted)
    v = point.sharp(covector)
    if given is None:
        return v
    output = given(variables.to_user(point.x), variables.to_user(point.vector(v)))
    return point.coordinates(variables.from_user(output, "The preconditioner's result"))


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
        self._precondition = partial(_precondition, cost, options.preconditioner)
        self._adapts = options.adapts and not variables.is_masked
        self._cascade = options.cascade and options.cascade(self._product_for_atlas)
        self.status = where(wanted, Status.RUNNING, Status.CONVERGED)
        self.uses_regions = wanted & (options.method.code is None)
        self._maxiter = run.nit * 0 + (options.maxiter if maxiter is None else maxiter)
        self._refuted, self._path, self._patience = 0 * run.nit, 0.0 * run.nit, PATIENCE
        self._progress = Progress(variables.batch_shape)
        self._first_order: FirstOrder | None = None
        self._is_judged, self._estimates = False, cost.has_separate_value

    def solve(self, x: Tensor, is_solved: bool = False) -> Outcome:
        """If another method says that it `is_solved`, the certificate is asked first."""
        run = self.run
        self.here = self.landscape.site(self.landscape.vector(x))
        run.start(self.cost.shown(x, self.here.cost), self.here.gradient_norm)
        try:
            self._begin()
            if is_solved:
                self._judge(self._progress.is_over)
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
        """Return the outcome of a run that is cut short. It may confirm one estimated cost."""
        status = where(self.status == Status.RUNNING, reason, self.status)
        method = self._first_order
        if method is None or (some(method["drift"] > 0) and not self._catch_up(method, True)):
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

    def _regions(self, site: Site) -> TrustRegions:
        start, options = self.landscape.vector(self.run.x0), self.options
        survey = Survey(site, start, self._precondition if self._is_preconditioned else None)
        return TrustRegions(survey, options.max_inner, self._longest, options.method.monotone)

    def _begin(self) -> None:
        """Find the first units, and test the gradient."""
        self._end(~self.here.is_finite, Status.NOT_FINITE)
        self.regions, running = self._regions(self.here), self.status == Status.RUNNING
        self.survey = survey = self.regions.survey
        if len(survey.flat) and some(running):
            chart = survey.measure(self.here, running, balances=False)[0]
            self._hand_over(running & (survey.unevenness() > UNEVEN_UNITS))
        else:
            chart = survey.guess(self.here)
        is_wrong, survey.curvature = check_gradient(chart, running)
        self._end(is_wrong, Status.WRONG_GRADIENT)
        self.here, is_far = (
            chart.site,
            running & (chart.gradient_norm > WARM_START * survey.curvature),
        )
        is_default = self._adapts and self.cost.is_users and self.options.tol is None
        if is_default and self.here.x.shape[-1] > MOST_DENSE and some(is_far):
            self.here = break_symmetry(chart, is_far)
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
        if self.goal is not None or self.options.tol is None:
            return np.nan if self.goal is None else self.goal
        return tightened(self.options.tol, self.survey.curvature, self.survey.greatest_unit())

    # The methods.

    def _approach(self, running: PerProblem) -> PerProblem:
        """Take steps until the certificate may pass. Return whether no more can be gained."""
        is_spent = running & False
        if some(chosen := running & ~self.uses_regions & ~self._progress.is_over):
            is_slow = chosen & self._use_gradients(chosen)
            self._hand_over(is_slow & (self.goal is None or self.cost.is_smooth))
            is_spent = is_slow & (self.run.nit >= self._maxiter)
        if some(chosen := running & self.uses_regions & ~is_spent):
            is_spent = is_spent | self._use_regions(chosen)
        self._end(self._is_too_far(), Status.DIVERGED)
        if self.goal is not None:
            self._end(self.here.gradient_norm <= self.goal, Status.CONVERGED)
        self._end(is_spent, Status.MAX_ITERATIONS)
        return self._progress.is_over

    def _is_too_far(self) -> PerProblem:
        if self._greatest_size is np.inf:
            return np.False_
        return ~(norm(self.here.x) < self._greatest_size)

    def _use_gradients(self, chosen: PerProblem) -> PerProblem:
        """Run the first-order method, and return whether it ended for want of progress."""
        run, options, survey = self.run, self.options, self.survey
        settings = limits(self.here, run.nit, self._patience, self._adapts and self.cost.is_smooth)
        settings |= options.first_order | scales(self.here, survey)
        settings |= {
            "preconditioned": self._is_preconditioned,
            "maxiter": self._maxiter,
            "tol": self._tolerance(),
            "greatest_size": self._greatest_size,
            "max_step_ratio": self._longest,
            "exact_length": 0.0 if self._estimates else np.nan,
        }
        method = FirstOrder(
            self.here, chosen, settings, options.fused, self._precondition, self._cascade
        )
        self._first_order, run.method = method, options.name
        is_right, self._first_order = self._iterate(method), None
        if not is_right:  # the cost is quadratic only in pieces. Go back to where it was known
            self._estimates = False
            return self._use_gradients(chosen)
        seen = method["greatest_curvature"] * survey.least_unit() ** 2
        survey.curvature = where(chosen & (seen < np.inf), seen, survey.curvature)
        self._patience = min(2 * self._patience, options.maxiter + 1)
        self._path = self._path + method["travelled"] - settings["travelled"]
        return method["is_slow"]

    def _iterate(self, method: FirstOrder) -> bool:
        """Run a method until it ends. Return False as soon as an estimated cost proves wrong."""
        run, room = self.run, 0
        is_watched = run.is_watched or not self.cost.is_users or self.options.max_time < np.inf
        while True:
            if not room:  # a decision counts at most one iteration
                room, history = 100, run.reserve(method["nit"], 100)
            pending, room = method.decide(history, run.elapsed()), room - 1
            is_due = pending == ENDED or pending & CONFIRM > 0
            if (is_due or is_watched) and not self._catch_up(method, is_due):
                return False
            if pending == ENDED:
                return True
            if is_watched:
                run.check()
            method.serve(pending & ~CONFIRM)

    def _catch_up(self, method: FirstOrder, is_due: bool) -> bool:
        """Take over the method's point and show it, unless its estimated cost proves wrong."""
        run, has_moved = self.run, method["nit"] > self.run.nit
        if not (is_due or some(has_moved)):
            return True
        site = method.site()
        if some(method["drift"] > 0) or (is_due and some(method.has_estimated_cost())):
            site.cost = self.cost.value_on_arrays(site.x)
            if not method.confirm(site.cost, is_due):
                return False
        self.here, run.nit, x = site, method["nit"], self.landscape.tensor(site.x)
        if some(has_moved):
            run.show(Outcome(x, self.cost.shown(x, site.cost), site.gradient_norm), has_moved)
        elif self.cost.is_users:
            run.write(method.has_estimated_cost(), cost=site.cost)
        return True

    def _product_for_atlas(self, vectors: TorchVectors, v: Tensor) -> Tensor:
        chart = self.survey.chart(Site(self.landscape, vectors.point, np.nan, vectors.egrad))
        noise, v = Noise.expected(chart, self.survey.curvature), v / chart.units
        hessian = Hessian(chart, noise, self.survey.curvature, is_exact=True)
        return scaled(norm(v), hessian.times(unit(v), self.status == Status.RUNNING)) / chart.units

    def _use_regions(self, chosen: PerProblem, once: bool = False) -> PerProblem:
        """Run trust regions, and return whether they ran out of iterations."""
        run, going = self.run, chosen
        while some(going := going & (self.status == Status.RUNNING) & ~self._progress.is_over):
            tol, size = self._tolerance(), self.here.gradient_norm
            going = going & ~(size <= tol) & ~self._is_too_far()
            if not some(active := going & (run.nit < self._maxiter)):
                break
            enough = where(tol < size, tol / size, 0.0)
            move = self.regions.iterate(self.here, active, enough)
            run.method = run.method if once else self.options.second_order_name
            self._note_progress(active, move.has_gained, move.length)
            self._progress.end(active & ~move.has_moved & ~move.is_done)
            self._move(move.site, move.has_moved)
            going = going & ~(active & (move.is_done | once))
        return going & (run.nit >= self._maxiter)

    def _note_progress(
        self, chosen: PerProblem, has_gained: PerProblem, length: PerProblem
    ) -> None:
        """Take in a Newton step. Steps that stay tiny come of a wrong gradient, or a kink."""
        if some(is_suspect := self._progress.note(chosen, has_gained, length)):
            chart = self.survey.chart(self.here)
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
        self._progress.renew(chosen)
        self._refuted = self._refuted + chosen

    # The verdict.

    def _judge(self, is_final: PerProblem) -> None:
        """Ask the certificate, and end each problem or set it on its way."""
        wanted = self.status == Status.RUNNING
        if self.goal is not None or not some(wanted):
            self._end(wanted, Status.STALLED)
            return
        tol, differences = self._tolerance(), self.cost.differences
        meets_tol = self.here.gradient_norm <= tol
        if differences is not None:
            meets_tol = meets_tol & (np.linalg.norm(differences.errors, axis=-1) <= tol)
        chart, noise, verdict = self._certify(wanted, meets_tol, is_final)
        self.here, self._is_judged, is_open = chart.site, True, verdict.status == Status.RUNNING
        if some(refuted := wanted & is_open & verdict.is_refuted):
            self._jump(self.landscape.site(chart.reach(choose(refuted, verdict.step))), refuted)
        if some(ending := wanted & ~is_open):
            ending = self._last_checks(chart, verdict, ending)
            self._polish(
                chart,
                noise,
                verdict.step,
                ending & ~meets_tol & (verdict.status == Status.CONVERGED),
            )
            self.run.explain(verdict, ending, self.survey.flat)
            if some(is_failure := ending & (verdict.status != Status.CONVERGED)):
                self._end(is_failure & self._has_run_off(), Status.DIVERGED)
            self._end(ending, verdict.status)
        if some(unfinished := wanted & is_open & ~refuted):
            self._end(unfinished & (self.run.nit >= self._maxiter), Status.MAX_ITERATIONS)
            self._go_on(chart, noise, verdict.step, unfinished & (self.status == Status.RUNNING))

    def _certify(
        self, wanted: PerProblem, meets_tol: PerProblem, is_final: PerProblem
    ) -> tuple[SiteChart, Noise, Verdict]:
        survey, uses_regions = self.survey, bool(some(self.uses_regions))
        # The certificate does not trust a user's Hessian, which may be Gauss and Newton's.
        is_exact = uses_regions and self.regions.is_exact and self.cost.hessp is None
        effort = Effort(
            uses_regions and self.regions.is_dense,
            self._search_steps(wanted),
            self.options.max_inner,
        )

        def judged(
            chart: SiteChart, noise: Noise, effort: Effort
        ) -> tuple[SiteChart, Noise, Verdict]:
            hessian = Hessian(chart, noise, survey.curvature, is_exact)
            verdict = certify(hessian, effort, wanted, meets_tol, is_final, survey.had_effect)
            survey.curvature = where(hessian.norm > 0, hessian.norm, survey.curvature)
            return chart, noise, verdict

        # Where all has gone well, a bound on the curvature may settle it, whatever the noise.
        is_plain = not (len(survey.flat) or self._has_edge or self._is_judged or uses_regions)
        if is_plain and self.cost.differences is None and self.here.x.shape[-1] > FEW:
            chart = survey.chart(self.here)
            found = judged(
                chart, Noise.expected(chart, survey.curvature), effort._replace(newton_steps=0)
            )
            if not some(wanted & (found[2].status != Status.CONVERGED)):
                return found
        return judged(*survey.measure(self.here, wanted), effort)

    def _search_steps(self, wanted: PerProblem) -> int:
        """Return the most steps in the search for a saddle, on which a short run may have begun."""
        steps, is_short = self.options.screen_steps, some(wanted & (self.run.nit <= FEW_ITERATIONS))
        if steps and is_short and (self.cost.precondition is None or not self.run.nit):
            return max(steps, min(2 * self.here.x.shape[-1], self.options.max_inner))
        return steps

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

    def _last_checks(self, chart: SiteChart, verdict: Verdict, ending: PerProblem) -> PerProblem:
        """Look for a way on that the certificate cannot see. Return the problems that have none."""
        self._end(check_gradient(chart, ending)[0], Status.WRONG_GRADIENT)
        ending = ending & (self.status == Status.RUNNING)
        is_stalled = ending & (verdict.status == Status.STALLED)
        if some(is_stalled) and self.regions.is_exact and self.cost.has_hessian:
            self.regions.is_exact, ending = False, ending & ~is_stalled  # the products may be wrong
            self._progress.renew(is_stalled)
        if self._has_edge and some(ending):
            there, is_better = leave_edge(chart, self._ceiling(chart, verdict.noise), ending)
            self._jump(there, is_better)
            ending = ending & ~is_better
        is_doubted = needs_restarts(chart, verdict.findings, self.run.nit <= FEW_ITERATIONS)
        is_doubted = is_doubted & ending & ((verdict.status == Status.CONVERGED) | is_stalled)
        if self.options.screen_steps and some(is_doubted):
            there, is_better = restart(
                chart, chart.cost - FALL * verdict.noise, is_doubted, self._regions
            )
            self._jump(there, is_better)
            ending = ending & ~is_better
        return ending

    def _ceiling(self, chart: SiteChart, noise: PerProblem) -> PerProblem:
        """Return the highest cost that counts as no rise."""
        return chart.cost + (0 if self.options.method.monotone else FALL * noise)

    def _polish(self, chart: SiteChart, noise: Noise, step: Vector, chosen: PerProblem) -> None:
        """Take the certificate's Newton step, which doubles the digits."""
        if some(chosen := chosen & (self.run.nit < self._maxiter) & (norm(step) > 0)):
            there = try_step(chart, noise, step, chosen).site
            enough = np.maximum(chart.gradient_norm / 2, noise.size)
            is_better = norm(there.gradient * chart.units) < enough
            self._move(there, chosen & is_better & (there.cost <= self._ceiling(chart, noise.cost)))

    def _has_run_off(self) -> PerProblem:
        """Whether the cost has fallen beyond all measure, or x has lost its digits at an edge."""
        eps, noise = self.cost.eps, Noise.expected(self.survey.chart(self.here), 0.0)
        # Under a metric, a distance of log(1 / ε) changes x by a factor of 1 / ε.
        is_far = self._path > -np.log(eps) * self.survey.least_unit()
        is_at_edge = self._has_edge & (is_far | (noise.resolution > eps**0.5))
        return is_at_edge | (self.here.cost < -np.maximum(self._first_cost, 1) / eps**2)
