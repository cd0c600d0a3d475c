"""Levenberg and Marquardt's method, with the damping set by a trust radius (Moré, 1978)."""

import numpy as np
from torch import Tensor

from ...problems.point import on_host
from ...problems.squares.objective import Linearization, SumOfSquares
from ...problems.squares.products import NOISE_MARGIN
from ..result import Outcome
from ..run import Run
from ..second_order.chart import ROUNDING_UNITS
from ..second_order.trust_regions import GOOD, POOR, WATCHDOG_STEPS
from ..status import Status
from .model import Array, Model, Workspace

LEAST_SHARE = 1e-4
"""The share of the predicted decrease that a step must achieve, as in MINPACK."""
WATCHDOG_SHARE = 0.9
"""The same for steps that first went uphill. With less, they may have found another valley."""
SHORTEST, LONGEST = 0.5, 1.25
"""A damped step is taken once its length is between these multiples of the radius. Each further λ
would cost a factorization."""
MOST_DAMPINGS = 10
"""The most values of λ to try for one step. Newton's method seldom needs three."""
NEAR, NEGLIGIBLE = 1e-2, 1e-7
"""Newton's method takes over when the predicted decrease is this share of the cost. The first is
for an undamped step, if autograd makes Newton's steps the cheaper ones
and they have not failed yet."""


class LevenbergMarquardt:
    """One run of the method. `descend` may be called again after `move`."""

    def __init__(
        self, objective: SumOfSquares, run: Run, here: Linearization, workspace: Workspace
    ) -> None:
        self.objective, self.run, self.here = objective, run, here
        self._workspace, self.hands_over_early = workspace, objective.has_hessian
        self.model, self._damping = Model(here, self._workspace, 0.0), 0.0
        self._radius = self._size() or np.sqrt(2 * here.cost)
        self._norm = here.basis.point.gradient_norm(here.egrad)
        run.start(here.cost, self._norm)

    def outcome(self, status: int) -> Outcome:
        return Outcome(self.here.basis.point.x, self.here.cost, self._norm, status, self.here.egrad)

    def _size(self) -> float:
        return float(np.linalg.norm(self.model.scales * self.here.basis.magnitudes()))

    def move(self, there: Linearization, afresh: bool = False) -> None:
        greatest_norms = 0.0 if afresh else self.model.greatest_norms
        self.here, self.model = there, Model(there, self._workspace, greatest_norms)
        self._norm = there.basis.point.gradient_norm(there.egrad)
        if afresh:
            self._radius = self._size() or np.sqrt(2 * there.cost)

    def descend(self) -> None:
        """Iterate until the run is halted or spent, or there is little left to gain."""
        run = self.run
        while True:
            run.last = self.outcome(Status.RUNNING)
            if run.halt() is not None or run.nit >= run.maxiter or self._norm <= (run.tol or 0.0):
                return
            y = self._damped_step()
            is_slow = (
                self._damping == self.model.least_damping
                and self.model.decrease(y) < self.here.cost / 2
            )
            if (is_slow or not self._is_worthwhile(y)) and self._try_undamped_step():
                continue
            if not self._is_worthwhile(y):
                return
            self._try(y)

    def _is_worthwhile(self, y: Array) -> bool:
        is_near = self.hands_over_early and self._damping == self.model.least_damping
        if not self.model.decrease(y) > (NEAR if is_near else NEGLIGIBLE) * self.here.cost:
            return False
        sizes = self.model.scales * self.here.basis.magnitudes()
        return bool(np.linalg.norm(y) > ROUNDING_UNITS * self.objective.eps * np.linalg.norm(sizes))

    def _try_undamped_step(self) -> bool:
        """Where the cost is so small that the least damping could hide all of it, try without."""
        model, here = self.model, self.here
        hidden = (model.least_damping + model.shift) * max(self._size(), self._radius) ** 2
        if not here.cost < hidden:
            return False
        above_noise = abs(here.residuals) > NOISE_MARGIN * self.objective.noise(here)
        if not above_noise.any() or (y := model.undamped_step()) is None:
            return False
        x, cost, _ = self._trial(model, y)
        return cost < (1 - LEAST_SHARE) * here.cost and self.go_to(x)

    def go_to(self, x: Tensor, afresh: bool = False) -> bool:
        """Move to `x` as an iteration, unless its derivatives are not finite."""
        if not (there := self.objective.linearize(x)).is_finite:
            return False
        point = self.here.basis.point
        self.move(there, afresh)
        self.run.last = self.outcome(Status.RUNNING)
        self.run.advance(x, there.cost, self._norm, point.length(point.difference(x)), np.True_)
        return True

    def _damped_step(self) -> Array:
        """Return the undamped step if it is within the radius, or else one about that long."""
        model, radius = self.model, self._radius
        low, high = model.least_damping, np.linalg.norm(model.gradient) / radius
        damping = max(min(self._damping, high), low)
        for _ in range(MOST_DAMPINGS):
            self._damping, y = damping, model.step(damping)
            length = np.linalg.norm(y)
            if length > LONGEST * radius:
                low = damping
            elif length < SHORTEST * radius and damping > model.least_damping:
                high = damping
            else:
                return y
            # Newton's method on 1 / ‖y(λ)‖, which is nearly linear in λ (Hebden, 1973).
            damping += (length / radius - 1) * length**2 / (y @ model.solve(y, damping))
            if not low < damping < high:
                untried = low == model.least_damping and length < radius
                damping = low if untried else max(np.sqrt(low * high), high / 1000)
        return y * min(radius / length, 1.0)

    def _try(self, y: Array) -> None:
        """Take the step if it achieves enough of its predicted decrease, and adjust the radius."""
        here, length = self.here, np.linalg.norm(y)
        x, cost, predicted = self._trial(self.model, y)
        if here.cost < cost < np.inf and self._damping == self.model.least_damping:
            x, cost = self._watchdog(x, cost, here.cost - WATCHDOG_SHARE * predicted)
        ratio = (here.cost - cost) / predicted if predicted > 0 else np.nan
        ratio = ratio if ratio > LEAST_SHARE and self.go_to(x) else 0.0
        if ratio < POOR:
            self._radius = length / 4
        elif ratio > GOOD:
            self._radius, self._damping = max(self._radius, 2 * length), self._damping / 10

    def _trial(self, model: Model, y: Array) -> tuple[Tensor, float, float]:
        """Return the point that a step reaches, its cost, and the predicted decrease."""
        basis, unknowns = model.here.basis, self.objective.unknowns
        x = basis.point.projected_step(basis.step(y / model.scales))
        if basis.point.is_bounded:  # a bound may have cut the step short
            taken = on_host(x - basis.point.x)[unknowns.slots] * model.scales
            y = np.where(unknowns.is_bounded, taken, y)
        return x, self.objective.value(x) if x.isfinite().all() else np.nan, model.decrease(y)

    def _watchdog(self, x: Tensor, cost: float, target: float) -> tuple[Tensor, float]:
        """From an undamped step that went uphill, take more of them while each halves the cost.

        In a narrow valley that curves, such as a long chain's, a few reach the `target`,
        where damped steps would need hundreds. This is the watchdog of `minimize`'s trust regions.
        If they do not, the cost is returned as NaN.
        """
        for _ in range(WATCHDOG_STEPS):
            if not (there := self.objective.linearize(x)).is_finite or self.run.halt():
                break
            model, before = Model(there, self._workspace, 0.0), cost
            y = model.step(model.least_damping)
            if not np.linalg.norm(y / model.scales * self.model.scales) <= self._radius:
                break
            x, cost, _ = self._trial(model, y)
            if cost < target:
                return x, cost
            if not cost < before / 2:
                break
        return x, np.nan
