"""Sequential quadratic programming on the tangent space (Obara, Okuno and Takeda, 2022).

The line search, the ℓ1 merit function and the second-order correction are those of Nocedal and
Wright, chapter 18. A quasi-Newton step that is negligible only prompts the test of success, which
measures the Hessian and asks the same of a Newton step.
"""

import numpy as np
import torch
from torch import Tensor

from ...problems.constraints import NOISE_MARGIN, ConstraintSet
from ...problems.objective import Objective
from ..loop import Outcome
from ..methods.line_search import C1
from ..run import Run
from ..status import Status
from . import subproblem
from .bfgs import DampedBFGS
from .model import Array, Model, Problem, Sample
from .second_order import Curvature, has_wrong_derivatives, rounding_neighbours
from .subproblem import Step
from .tolerance import Tolerance

SHORTEST_CUT, LONGEST_CUT = 0.1, 0.5
"""The range in which interpolation may shorten a step (Dennis and Schnabel, 6.3.2)."""
LONGEST_STEP = 10.0
"""The most that one step may multiply a flat variable by. On a curved one the limit is 1."""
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
RESTORATIONS = 12
"""Chord steps back to the constraints. From 1/4 away, each gains a factor of about 4."""


class SQP:
    """One run of the method, on a single problem."""

    def __init__(self, objective: Objective, rows: ConstraintSet, x: Tensor, run: Run) -> None:
        self.problem, self.run = Problem(objective, rows), run
        sample = Sample(self.problem, x)
        self._starts_finite = bool(np.isfinite(sample.cost))
        self.here = Model(sample)
        self.bfgs = DampedBFGS.guess(self.here.gradient)
        self.multipliers, self.weights = np.zeros((2, len(sample.values)))
        self.tolerance = Tolerance(self.here)
        self._measured_noise = 0.0
        self._stagnant_steps = self._failed_tests = 0

    def solve(self) -> tuple[Outcome, Tensor]:
        """Return the outcome and the constraints' multipliers."""
        self.run.start(self.here.sample.cost, self.here.grad_norm(self.multipliers))
        status = (
            self._iterate() if self._starts_finite and self.here.is_finite else Status.NOT_FINITE
        )
        if status in (Status.CONVERGED, Status.STALLED) and has_wrong_derivatives(self.here):
            status = Status.WRONG_GRADIENT
        multipliers = torch.from_numpy(self.multipliers[~self.problem.is_bound])
        return self._outcome(status), multipliers.to(self.here.x)

    def is_feasible(self) -> bool:
        return self.tolerance.holds(self.here.sample.values)

    def _iterate(self) -> Status:
        largest_scale = max(self.here.scales.max(initial=1), 1) / self.problem.eps**2
        for _ in range(ITERATIONS + ITERATIONS_PER_AXIS * len(self.here.scales)):
            self.run.last = self._outcome(Status.RUNNING)
            if self.run.halted is not None:
                return self.run.halted
            if self.here.scales.max(initial=1) > largest_scale:
                return Status.DIVERGED if self.is_feasible() else Status.INFEASIBLE
            status = self._take_step()
            if status != Status.RUNNING:
                return status
        return Status.STALLED

    def _take_step(self) -> Status:
        found = self._subproblem()
        if found is None:
            return self._take_elastic_step()
        self.multipliers = found.multipliers
        if self._is_small(found) or self._stagnant_steps >= PATIENCE:
            return self._test(found)
        if self._is_out_of_iterations():
            return Status.MAX_ITERATIONS
        if self._search(found):
            return Status.RUNNING
        return self._test(found) if self._is_near() else self._take_elastic_step()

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
        if (
            found is None
            or self.tolerance.is_negligible(found.step)
            or self._stagnant_steps >= PATIENCE
        ):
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
                return True
            if t == 1 and correction is None and not is_elastic:
                correction = self._correction(step, trial)
                if correction is not None:
                    continue
            cut = -slope * t / (2 * (rise - slope * t)) if np.isfinite(rise) else LONGEST_CUT
            t *= min(cut, LONGEST_CUT) if cut > SHORTEST_CUT else SHORTEST_CUT
            if self.tolerance.is_negligible(t * step) or (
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

    def _move(self, sample: Sample, step: Array) -> bool:
        """Make the sample the current point, unless its derivatives are not finite."""
        here, there = self.here, Model(sample)
        if not there.is_finite:
            return False
        if len(there.scales) == len(here.scales):
            transport = here.transport(there)
            before = np.linalg.solve(transport.T, here.lagrangian_gradient(self.multipliers))
            self.bfgs.update(transport, step, there.lagrangian_gradient(self.multipliers) - before)
        else:
            self.bfgs = DampedBFGS.guess(there.gradient)
        self.here, self.tolerance = there, Tolerance(there, self.tolerance)
        length = float(np.linalg.norm(here.scales * step))
        self.run.advance(there.x, sample.cost, there.grad_norm(self.multipliers), length, np.True_)
        return True

    def _note_gain(self, is_measurable: bool) -> None:
        self._stagnant_steps = 0 if is_measurable else self._stagnant_steps + 1
        if is_measurable:
            self._failed_tests, self._measured_noise = 0, 0.0

    # The test of success.

    def _test(self, estimate: Step) -> Status:
        """Measure the Hessian. Succeed if neither a Newton step nor negative curvature gains."""
        here, lengths = self.here, self.tolerance.lengths
        self._stagnant_steps = 0
        self._failed_tests += 1
        if self._failed_tests > PATIENCE:
            return Status.STALLED
        curvature = Curvature(here, estimate.multipliers, self._held(estimate), lengths)
        self.bfgs = DampedBFGS(curvature.convexified(self.bfgs.matrix), is_guess=False)
        measured, newton = self.bfgs.matrix, self._subproblem()
        if newton is None:
            return self._take_elastic_step()
        self.multipliers = newton.multipliers
        is_released = curvature.held & ~self._held(newton)
        if is_released.any() and self._is_small(newton):
            return self._test(newton)  # the curvature along the freed rows is still unknown
        if not (self._is_small(newton) or self._is_noise(newton, curvature, lengths)):
            if self._is_out_of_iterations():
                return Status.MAX_ITERATIONS
            return Status.RUNNING if self._search(newton) else Status.STALLED
        # At a kink, or with a regularized Hessian, the Newton step understates the distance.
        if curvature.has_kink or self.bfgs.matrix is not measured:
            return Status.STALLED
        self.weights = WEIGHT_MARGIN * abs(newton.multipliers)
        if (escape := self._escape(curvature)) is not None:
            if self._is_out_of_iterations():
                return Status.MAX_ITERATIONS
            if self._move(*escape):
                self.bfgs = DampedBFGS.guess(self.here.gradient)
                self._note_gain(True)
                return Status.RUNNING
        self._finish(newton)
        return Status.CONVERGED

    def _held(self, found: Step) -> Array:
        """Return the equalities, and the inequalities whose multipliers are clearly positive."""
        here = self.here
        forces = found.multipliers * here.units
        curvatures = np.einsum("ij,jk,ik->i", here.jacobian, self.bfgs.matrix, here.jacobian)
        # A multiplier counts as zero if a negligible step would cancel it, or rounding make it.
        cancelled = curvatures / here.units**2 * np.linalg.norm(self.tolerance.steps)
        rounding = self.problem.gradient_eps**0.5 * np.linalg.norm(here.gradient)
        strongest = np.linalg.norm(here.gradient) / 2
        return self.problem.is_equality | (forces > np.minimum(cancelled + rounding, strongest))

    def _is_noise(self, newton: Step, curvature: Curvature, lengths: Array) -> bool:
        """Return whether the step is negligible once the part that noise explains is removed."""
        here = self.here
        neighbours = rounding_neighbours(here, lengths)
        if not neighbours:
            return False
        costs = [abs(there.sample.cost - here.sample.cost) for there in neighbours]
        self._measured_noise = NOISE_MARGIN * max(costs)
        spread = abs(np.array([there.sample.values for there in neighbours]) - here.sample.values)
        spread = np.nan_to_num(spread.max(0)) * ~self.problem.is_bound
        here.noise = np.maximum(here.noise, spread)
        values, z = here.sample.values, curvature.face.null_space
        is_on_face = self.tolerance.holds(np.where(curvature.held, -abs(values), values))
        is_slack = (newton.multipliers != 0) & (values > self.tolerance.allowances)
        if not is_on_face or is_slack.any() or (curvature.held & ~self._held(newton)).any():
            return False
        curvatures, axes = np.linalg.eigh(z.T @ self.bfgs.matrix @ z)
        axes = z @ axes
        gradient = here.lagrangian_gradient(newton.multipliers)
        samples = [here.carried_gradient(there, newton.multipliers) for there in neighbours]
        noise = NOISE_MARGIN * abs((np.array(samples) - gradient) @ axes).max(0)
        noise += curvature.gradient_rounding @ abs(axes)
        slopes = gradient @ axes
        excess = np.where(abs(slopes) > noise, slopes, 0)
        if self.run.tol is not None:
            return bool(np.linalg.norm(axes @ excess / here.scales) <= self._tightened_tol())
        return self.tolerance.is_negligible(axes @ (excess / curvatures))

    def _escape(self, curvature: Curvature) -> tuple[Sample, Array] | None:
        """Look along each direction that is not convex for a measurably better feasible point."""
        here = self.here
        weakly_active = here.sample.values <= self.tolerance.allowances
        merit, noise = self._merit(here.sample), NOISE_MARGIN * self._merit_noise()
        for direction, eigenvalue in curvature.nonconvex_directions(
            weakly_active & ~curvature.held
        ):
            t = 1 / 4
            while True:
                restored = self._restore(t * direction, curvature.held)
                if restored is not None and -np.inf < self._merit(restored[0]) < merit - noise:
                    return restored
                t /= 4
                # A flat direction has no length of its own, and is given two tries.
                is_hidden = -eigenvalue * t * t / 2 <= noise if eigenvalue else t < 1 / 16
                if is_hidden or self.tolerance.is_negligible(t * direction):
                    break
        return None

    def _restore(self, step: Array, held: Array) -> tuple[Sample, Array] | None:
        """Bend a step so that it ends on the held rows and within the others."""
        here, problem = self.here, self.problem
        for _ in range(RESTORATIONS):
            sample = Sample(problem, here.retract(step))
            values = sample.values
            if np.isnan(values).any():
                return None
            if self.tolerance.holds(np.where(held, -abs(values), values)):
                return sample, step
            held = held | (values < 0)
            step = step + subproblem.Face(here, held).restoration(values)
            if not abs(step).max() <= 1:
                return None
        return None

    def _finish(self, newton: Step) -> None:
        """Take the last step, which doubles the digits and puts the active bounds in place."""
        here = self.here
        if self._is_out_of_iterations() or not self.tolerance.is_negligible(newton.step):
            return
        sample = Sample(self.problem, here.retract(newton.step))
        if torch.equal(sample.x, here.x):
            return
        is_better = self._merit(sample) <= self._merit(here.sample) + self._merit_noise()
        if is_better and self.tolerance.holds(sample.values):
            self._move(sample, newton.step)

    def _is_small(self, found: Step) -> bool:
        if self.run.tol is None:
            return self.tolerance.is_negligible(found.step)
        values = self.here.sample.values
        is_complementary = self.tolerance.holds(
            np.where(found.multipliers != 0, -abs(values), values)
        )
        return is_complementary and self.here.grad_norm(found.multipliers) <= self._tightened_tol()

    def _tightened_tol(self) -> float:
        """Return `tol`, tightened for a cost so flat that every point has a small gradient."""
        variation = max(self.bfgs.matrix.max(initial=0), np.linalg.norm(self.here.gradient))
        return self.run.tol * min(variation, 1.0)

    def _is_near(self) -> bool:
        """Return whether a failed search is more likely the Hessian's fault than the rows'."""
        return bool(self.here.distances(self.here.sample.values).max(initial=0) < 1)

    def _is_out_of_iterations(self) -> bool:
        return bool(self.run.nit >= self.run.maxiter)

    def _outcome(self, status: Status) -> Outcome:
        here = self.here
        return Outcome(
            here.x,
            here.sample.cost,
            here.grad_norm(self.multipliers),
            status,
            here.sample.known_egrad,
        )
