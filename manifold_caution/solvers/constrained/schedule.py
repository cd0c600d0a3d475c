"""What one problem does after each round of the augmented Lagrangian.

The rules are those of Birgin and Martínez (Practical Augmented Lagrangian Methods, 2014, algorithm
4.1). A round that runs away from the constraints is thrown away.

While the penalty is low, the cost can lead the point to a local minimum of the violation, which no
later penalty escapes. So a problem that is stuck there starts once more, with a first round in
which the constraints come first.
"""

import math
from typing import NamedTuple

from ..status import Status

GROWTH, CONTRACTION = 10.0, 0.25
"""The penalty grows by the first, unless the error falls to the second (Bertsekas, Nonlinear
Programming)."""
MAX_PENALTY_RATIO = 1e12
"""How far the penalty may grow. By then the cost has four digits left in double precision."""
BLOW_UP = 10.0
"""A round is rejected if its violation is beyond the variables' size and has grown this much."""
FORCING = 1e-2
"""An early round may leave this share of the last error, as an inexact Newton method does."""
STAGNATION = 0.9
"""A short round that leaves more of the error than this may be on a saddle of the violation."""
RESTART_PENALTY = 1e3
"""The factor on the penalty in the first round of a restart. The cost then pulls the point beyond a
constraint by 1e-4 of its size, which single precision still resolves."""
STILL_ROUNDS = 3
"""If this many rounds in a row cannot move a point that is nearly feasible, a hundredfold penalty
has not helped. Then rounding is the limit, since its noise grows with the penalty too."""


class Round(NamedTuple):
    """How a round ended. Lengths are distances in the variables' own units."""

    status: Status
    violation: float
    error: float
    """The violation, or more where a row that is not active still has a multiplier."""
    comparable_error: float
    """The same in the units of the last round's error, since the rows' slopes have changed."""
    step_length: float
    """How far the point moved."""

    @property
    def meets_tolerance(self) -> bool:
        """Whether every error is negligible, or within its noise."""
        return self.error == 0


class Schedule:
    """The penalty and the inner tolerance of one problem.

    Args:
        gradient_size: The norm of the cost's gradient, near the start.
        violation: The start's distance from the constraints.
        eps: The precision of the cost.
    """

    def __init__(self, gradient_size: float, violation: float, eps: float) -> None:
        self.eps = eps
        # The cost then pulls the first answer beyond a constraint by a tenth of a unit.
        self.penalty = self._first_penalty = 10 * gradient_size
        self.status = Status.RUNNING
        self.solves_in_full = False
        """Whether the next round is solved in full, with the final checks."""
        self.restarts = False
        """Whether the next round begins at the start again, with no multipliers."""
        self._first_violation, self._violation, self._error = violation, violation, math.inf
        self._has_stalled = self._has_restarted = False
        self._still_rounds = 0

    @property
    def goal(self) -> float:
        """The gradient norm at which an early round may stop."""
        return FORCING * self._first_penalty * min(self._error, 0.1)

    def accepts(self, ended: Round) -> bool:
        """Take in a round, and return whether to keep its point and its multipliers."""
        was_restart, self.restarts = self.restarts, False
        ran_away = not ended.violation <= max(BLOW_UP * self._violation, 1)
        if ended.status == Status.DIVERGED or (ran_away and self._goes_on(ended)):
            if ended.status == Status.DIVERGED and ended.meets_tolerance:
                self.status = Status.DIVERGED
                return True
            self._raise_penalty(
                Status.DIVERGED if ended.status == Status.DIVERGED else Status.INFEASIBLE
            )
            return False
        is_close = ended.error <= self.eps**0.5
        self._still_rounds = self._still_rounds + 1 if is_close and not ended.step_length else 0
        if not self._goes_on(ended):
            self.status = ended.status
        elif ended.meets_tolerance and self.solves_in_full:
            # A stalled round may still have improved the multipliers, so it is given one more.
            if ended.status == Status.CONVERGED or self._has_stalled:
                self.status = ended.status
            self._has_stalled = True
        elif self.solves_in_full and self._still_rounds >= STILL_ROUNDS:
            self.status = Status.STALLED
        elif was_restart:
            # The multipliers are now good estimates, and a high penalty would only slow the rounds.
            self.penalty = GROWTH * self._first_penalty
        elif not ended.meets_tolerance and ended.comparable_error > CONTRACTION * self._error:
            if self._has_greatest_penalty() and not self._has_restarted:
                self._restart()
                return False
            self._raise_penalty(Status.INFEASIBLE)
        is_stuck = (
            ended.comparable_error > STAGNATION * self._error and ended.step_length < ended.error
        )
        self.solves_in_full = is_close or is_stuck
        self._violation, self._error = ended.violation, ended.error
        return True

    def _restart(self) -> None:
        self.restarts = self._has_restarted = True
        self.penalty, self.solves_in_full = RESTART_PENALTY * self._first_penalty, False
        self._violation, self._error = self._first_violation, math.inf

    def _goes_on(self, ended: Round) -> bool:
        return ended.status in (Status.CONVERGED, Status.STALLED)

    def _has_greatest_penalty(self) -> bool:
        return self.penalty >= MAX_PENALTY_RATIO * self._first_penalty

    def _raise_penalty(self, at_the_limit: Status) -> None:
        if self._has_greatest_penalty():
            self.status = at_the_limit
        else:
            self.penalty *= GROWTH
