"""Sequential quadratic programming on the tangent space (Obara, Okuno and Takeda, 2022).

The line search, the ℓ1 merit function and the second-order correction are those of Nocedal and
Wright, chapter 18. A quasi-Newton step that is negligible only prompts the certificate, which
measures the Hessian and asks the same of a Newton step.
"""

from contextlib import suppress

import numpy as np
import torch
from torch import Tensor

from ...problems.constraints import NOISE_MARGIN
from ...problems.objective import DOMAIN_ERRORS, Halted
from ..first_order.line_search import C1
from ..result import Outcome
from ..run import Run
from ..second_order.certificate import (
    FEW_ITERATIONS,
    RESTART_STEPS,
    Verdict,
    certify,
    needs_restarts,
    restarts,
    tightened,
)
from ..second_order.examination import Effort
from ..second_order.ladder import FALL
from ..second_order.noise import measure_noise
from ..second_order.products import Hessian
from ..status import Status
from . import subproblem
from .bfgs import DampedBFGS
from .feasible_set import FeasibleChart, has_wrong_derivatives
from .model import Array, Model, Problem, Sample
from .subproblem import Step

SHORTEST_CUT, LONGEST_CUT = 0.1, 0.5
"""The range in which interpolation may shorten a step (Dennis and Schnabel, 6.3.2)."""
LONGEST_STEP = 10.0
"""The longest step of a flat entry, in its units. On a curved one the limit is 1."""
WEIGHT_MARGIN = 1.5
"""A merit weight over its multiplier. Above 1, the merit function is exact (theorem 17.3)."""
ELASTIC_PRICE = 100.0
"""The price of a violation over the cost's own slope, so that feasibility comes first."""
PATIENCE = 5
"""How many tests may fail, with no measurable gain in between, before the method gives up."""
ITERATIONS, ITERATIONS_PER_AXIS = 200, 20
"""When to give way to the Lagrangian. BFGS needs a few iterations to learn each direction."""
RIDGE = 1e-4
"""A ridge this high bounds the condition number near eps^(-1/4), which any subproblem survives."""
SURVEY_EVERY = 20
"""The units are measured again after this many iterations, or after a step that was too long."""


class SQP:
    """One run of the method, on a single problem. A scout's is unseen, and has no certificate."""

    def __init__(self, problem: Problem, x: Tensor, run: Run, is_scout: bool = False) -> None:
        self.problem, self.run, self._is_scout = problem, run, is_scout
        sample = Sample(problem, x)
        is_finite = bool(np.isfinite(sample.cost))
        self.here = Model(sample)
        self.is_finite = is_finite and self.here.is_finite
        self.bfgs = DampedBFGS.guess(self.here.gradient)
        self.multipliers, self.weights = np.zeros((2, len(sample.values)))
        self._measured_noise, self._had_effect = 0.0, self.here.egrad != 0
        self._stagnant_steps = self._failed_tests = 0
        self._has_outgrown_units = False

    def solve(self) -> tuple[Outcome, Tensor]:
        """Return the outcome and the constraints' multipliers."""
        self.run.start(self.here.sample.cost, self.here.grad_norm(self.multipliers))
        most = ITERATIONS + ITERATIONS_PER_AXIS * len(self.here.scales)
        try:
            status = self._iterate(most) if self.is_finite else Status.NOT_FINITE
            is_judged = status in (Status.CONVERGED, Status.STALLED, Status.NOT_SMOOTH)
            if is_judged and has_wrong_derivatives(self.here):
                status = Status.WRONG_GRADIENT
        except Halted as halt:
            status = halt.status
        multipliers = torch.from_numpy(self.multipliers[~self.problem.is_bound])
        return self._outcome(status), multipliers.to(self.here.x)

    def is_feasible(self) -> bool:
        return self.here.holds(self.here.sample.values)

    def _iterate(self, most: int) -> Status:
        size = max(float(self.here.x.abs().max()), self.problem.units.max(), 1)
        for count in range(1, most + 1):
            if not self._is_scout:
                self.run.last = self._outcome(Status.RUNNING)
            if (halted := self.run.halt()) is not None:
                raise Halted(halted)
            if self.here.x.abs().max() > size / self.problem.eps**2:
                return Status.DIVERGED if self.is_feasible() else Status.INFEASIBLE
            if not self._is_scout and (count % SURVEY_EVERY == 0 or self._has_outgrown_units):
                self._measure_units()
            self._has_outgrown_units = False
            if (status := self._take_step()) != Status.RUNNING:
                return status
        return Status.STALLED

    def _take_step(self) -> Status:
        found = self._subproblem()
        if found is None:
            return self._test() if self.is_feasible() else self._take_elastic_step()
        self.multipliers = found.multipliers
        if self._is_small(found) or self._stagnant_steps >= PATIENCE:
            return self._test()
        if self._is_out_of_iterations():
            return Status.MAX_ITERATIONS
        if self._search(found):
            return Status.RUNNING
        return self._test() if self._is_near() else self._take_elastic_step()

    def _subproblem(self) -> Step | None:
        """Return the step, or None if no step within reach meets the linearized constraints."""
        here = self.here
        found = subproblem.solve(here, self.bfgs.matrix, here.gradient, here.sample.values)
        if found is None and self.is_feasible():
            # What is left of the violations is below the tolerance, and yet inconsistent.
            values = np.where(self.problem.is_equality, 0, np.maximum(here.sample.values, 0))
            found = subproblem.solve(here, self.bfgs.matrix, here.gradient, values)
            if found is None:  # now a zero step meets the rows, so the matrix is at fault
                ridge = RIDGE * self.bfgs.matrix.max(initial=0) * np.eye(len(here.gradient))
                self.bfgs.matrix = self.bfgs.matrix + ridge
                found = subproblem.solve(here, self.bfgs.matrix, here.gradient, values)
        return found

    def _take_elastic_step(self) -> Status:
        here = self.here
        if self.is_feasible():
            return Status.STALLED
        if self._is_out_of_iterations():
            return Status.MAX_ITERATIONS
        self.bfgs = DampedBFGS.guess(here.gradient)
        price = ELASTIC_PRICE * self.bfgs.matrix.max(initial=0)
        # A row with a vanishing gradient is priced as though it were one unit step away.
        row_sizes = np.maximum(here.units, self.problem.violations(here.sample.values))
        prices = np.where(row_sizes > 0, price / row_sizes, 0)
        found = subproblem.solve_elastic(here, self.bfgs.matrix, here.sample.values, prices)
        if found is None or self.here.is_negligible(found.step) or self._stagnant_steps >= PATIENCE:
            return Status.INFEASIBLE
        self.weights = np.maximum(prices, abs(found.multipliers))
        self.multipliers = found.multipliers
        return Status.RUNNING if self._search(found, is_elastic=True) else Status.INFEASIBLE

    # The line search.

    def _merit(self, sample: Sample) -> float:
        return sample.cost + self.weights @ self.problem.violations(sample.values)

    def _merit_noise(self) -> float:
        here = self.here
        active = self.problem.is_equality | (here.sample.values <= here.noise)
        return max(here.cost_noise, self._measured_noise) + self.weights @ (here.noise * active)

    def _search(self, found: Step, is_elastic: bool = False) -> bool:
        """Move along the step until the merit function falls. Return whether it did."""
        here, problem, step = self.here, self.problem, found.step
        values = here.sample.values
        if not is_elastic:
            # Powell's rule lets a weight fall again after one bad estimate of its multiplier.
            needed = WEIGHT_MARGIN * abs(found.multipliers)
            self.weights = np.maximum(needed, (self.weights + needed) / 2)
        violation_decrease = problem.violations(values) - problem.violations(
            values + here.jacobian @ step
        )
        slope = min(here.gradient @ step - self.weights @ violation_decrease, 0)
        merit, noise = self._merit(here.sample), self._merit_noise()
        # An inactive row has no weight, so a ceiling on the violations stops a runaway cost.
        row_sizes = np.maximum(here.units, abs(values))
        ceiling = np.where(row_sizes > here.noise, 2 * row_sizes, np.inf)
        limits = np.where(here.is_flat, LONGEST_STEP, 1)
        t, correction = 1 / max((abs(step) / limits).max(initial=0), 1), None
        while True:
            move = t * step if correction is None else t * step + t * t * correction
            trial = Sample(problem, here.retract(move))
            if torch.equal(trial.x, here.x):
                return False
            is_allowed = (problem.violations(trial.values) <= ceiling).all()
            rise = self._merit(trial) - merit if is_allowed else np.inf
            if -np.inf < rise <= C1 * t * slope + noise and self._move(trial, move):
                self._note_gain(-rise > noise)
                self._has_outgrown_units = abs(move).max() > LONGEST_STEP / 2
                return True
            if t == 1 and correction is None and not is_elastic:
                correction = self._correction(step, trial)
                if correction is not None:
                    continue
            cut = -slope * t / (2 * (rise - slope * t)) if np.isfinite(rise) else LONGEST_CUT
            t *= min(cut, LONGEST_CUT) if cut > SHORTEST_CUT else SHORTEST_CUT
            if self.here.is_negligible(t * step) or (
                is_allowed and -slope * t < noise and t < SHORTEST_CUT
            ):
                return False

    def _correction(self, step: Array, trial: Sample) -> Array | None:
        """Return what to add to a full step to make up for the constraints' curvature."""
        here = self.here
        if np.isnan(trial.values).any() or not here.distances(trial.values).any():
            return None
        shifted = trial.values - here.jacobian @ step
        found = subproblem.solve(here, self.bfgs.matrix, here.gradient, shifted)
        if found is None or np.linalg.norm(found.step - step) > np.linalg.norm(step):
            return None
        return found.step - step

    def _move(self, sample: Sample, step: Array | None) -> bool:
        """Make the sample the current point, unless its derivatives are not finite."""
        here, there = self.here, Model(sample)
        if not there.is_finite:
            return False
        if step is not None and len(there.scales) == len(here.scales):
            transport = here.transport(there)
            before = np.linalg.solve(transport.T, here.lagrangian_gradient(self.multipliers))
            self.bfgs.update(transport, step, there.lagrangian_gradient(self.multipliers) - before)
        else:
            self.bfgs = DampedBFGS.guess(there.gradient)
        self.here = there
        if not self._is_scout:
            length = (
                here.point.length(here.point.difference(there.x))
                if step is None
                else np.linalg.norm(here.scales * step)
            )
            self.run.advance(
                there.x, sample.cost, there.grad_norm(self.multipliers), length, np.True_
            )
        return True

    def _note_gain(self, is_measurable: bool) -> None:
        self._stagnant_steps = 0 if is_measurable else self._stagnant_steps + 1
        if is_measurable:
            self._failed_tests, self._measured_noise = 0, 0.0

    # The certificate.

    def _test(self) -> Status:
        """Ask the certificate. If it is not satisfied, go on with the Hessian that it measured."""
        if self._is_scout:
            return Status.CONVERGED
        self._measure_units()
        here, run, is_final = self.here, self.run, np.bool_(self._failed_tests >= PATIENCE)
        self._stagnant_steps, self._failed_tests = 0, self._failed_tests + 1
        chart, flat = FeasibleChart(here), self.problem.flat
        noise, restoration = measure_noise(chart, np.True_), chart.restoration()
        self._measured_noise, self.multipliers = NOISE_MARGIN * noise.cost, chart.multipliers
        hessian = Hessian(chart, noise, self.bfgs.matrix.max(initial=0), is_exact=False)
        effort = Effort(True, run.options.screen_steps, run.options.max_inner)
        meets_tol = (
            run.tol is not None and here.grad_norm(chart.multipliers) <= self._tightened_tol()
        )
        is_on_face = self.is_feasible() and chart.is_negligible(restoration, bool(is_final))
        verdict = certify(
            hessian, effort, np.True_, np.bool_(meets_tol), is_final, self._had_effect[flat]
        )
        self.bfgs = DampedBFGS.measured(verdict.findings.spectrum, self.bfgs.matrix)
        better = chart.restore(verdict.step) if verdict.is_refuted else None
        is_over = verdict.status != Status.RUNNING and (is_on_face or is_final)
        if is_on_face and verdict.status in (Status.CONVERGED, Status.STALLED):
            better = self._restart(chart, verdict)
        if better is not None and verdict.status != Status.NOT_SMOOTH:
            return self._jump(better)
        if is_over:
            run.explain(verdict, np.True_, flat)
            if verdict.status == Status.CONVERGED and is_on_face:
                self._finish(verdict.step + restoration)
            return Status(verdict.status) if is_on_face else Status.STALLED
        if self._is_out_of_iterations():
            return Status.MAX_ITERATIONS
        if (newton := self._subproblem()) is None and not self.is_feasible():
            return self._take_elastic_step()
        if newton is None or not self._search(newton):
            self._failed_tests = max(self._failed_tests, PATIENCE)
        return Status.STALLED if is_final else Status.RUNNING

    def _measure_units(self) -> None:
        """Measure the flat entries' units and the rows' noise here, and carry the Hessian over."""
        old = self.here
        self.problem.measure_units(old.x)
        self.here = old.rescaled()
        ratios = self.here.scales / old.scales
        self.bfgs.matrix = self.bfgs.matrix * ratios * ratios[:, None]
        self._had_effect |= old.egrad != 0

    def _restart(self, chart: FeasibleChart, verdict: Verdict) -> Sample | None:
        """From a degenerate point, solve again nearby. Return the first end that is lower."""
        is_short = self.run.nit <= FEW_ITERATIONS
        if not (
            self.run.options.screen_steps and needs_restarts(chart, verdict.findings, is_short)
        ):
            return None
        for step in restarts(chart):
            with suppress(*DOMAIN_ERRORS):
                scout = SQP(self.problem, self.here.retract(step), self.run, is_scout=True)
                if not scout.is_finite:
                    continue
                scout._iterate(RESTART_STEPS)
                there = scout.here
                excused = (abs(scout.multipliers) + abs(self.multipliers)) @ there.allowances
                lower = self.here.sample.cost - FALL * verdict.noise - excused
                if scout.is_feasible() and there.sample.cost < lower:
                    return there.sample
        return None

    def _jump(self, better: Sample) -> Status:
        if self._is_out_of_iterations():
            return Status.MAX_ITERATIONS
        if not self._move(better, None):
            return Status.STALLED
        self._measure_units()
        self.bfgs = DampedBFGS.guess(self.here.gradient)
        self._note_gain(True)
        return Status.RUNNING

    def _finish(self, step: Array) -> None:
        """Take the last step, which doubles the digits and puts the active bounds in place."""
        here, self.weights = self.here, WEIGHT_MARGIN * abs(self.multipliers)
        sample = Sample(self.problem, here.retract(step))
        if self._is_out_of_iterations() or torch.equal(sample.x, here.x):
            return
        is_better = self._merit(sample) <= self._merit(here.sample) + self._merit_noise()
        if is_better and here.holds(sample.values):
            self._move(sample, step)

    def _is_small(self, found: Step) -> bool:
        if self.run.tol is None:
            return self.here.is_negligible(found.step)
        values = self.here.sample.values
        is_complementary = self.here.holds(np.where(found.multipliers != 0, -abs(values), values))
        return is_complementary and self.here.grad_norm(found.multipliers) <= self._tightened_tol()

    def _tightened_tol(self) -> float:
        variation = max(self.bfgs.matrix.max(initial=0), np.linalg.norm(self.here.gradient))
        return tightened(self.run.tol, variation, self.here.scales.max(initial=0))

    def _is_near(self) -> bool:
        """Return whether a failed search is more likely the Hessian's fault than the rows'."""
        return bool(self.here.distances(self.here.sample.values).max(initial=0) < 1)

    def _is_out_of_iterations(self) -> bool:
        return not self._is_scout and bool(self.run.nit >= self.run.maxiter)

    def _outcome(self, status: Status) -> Outcome:
        here = self.here
        return Outcome(
            here.x,
            here.sample.cost,
            here.grad_norm(self.multipliers),
            status,
            here.sample.known_egrad,
        )
