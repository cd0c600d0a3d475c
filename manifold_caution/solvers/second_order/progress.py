"""Tell from a run's Newton steps whether it is still getting anywhere."""

import numpy as np

from ...problems.objective import PerProblem
from ..arrays import where

MOST_IDLE = 6
"""A run can gain no more after this many steps in a row with no lower cost, nor a new length."""
CRAWL, CRAWL_STEPS = 1e-4, 10
"""After this many steps in a row of under this length, the cost and its gradient are suspect."""


class Progress:
    def __init__(self, batch_shape: tuple[int, ...]) -> None:
        self._idle = self._crawling = np.zeros(batch_shape, int)[()]
        self._shortest, self._longest = self._idle + np.inf, self._idle + 0.0

    @property
    def is_over(self) -> PerProblem:
        return self._idle >= MOST_IDLE

    def note(self, chosen: PerProblem, has_gained: PerProblem, length: PerProblem) -> PerProblem:
        """Take in a step, and return whether the steps have long been tiny."""
        # Below the cost's noise, steps still shrink towards a minimum, or grow along a valley.
        is_new = (length < 0.9 * self._shortest) | (length > 1.5 * self._longest)
        self._idle = where(chosen, (self._idle + 1) * ~(has_gained | is_new), self._idle)
        gains = chosen & has_gained
        self._shortest = where(gains | (chosen & (length < self._shortest)), length, self._shortest)
        self._longest = where(gains | (chosen & (length > self._longest)), length, self._longest)
        crawling = where(chosen, (self._crawling + 1) * (length < CRAWL), self._crawling)
        self._crawling = crawling % CRAWL_STEPS
        return crawling >= CRAWL_STEPS

    def end(self, chosen: PerProblem) -> None:
        self._idle = where(chosen, MOST_IDLE, self._idle)

    def renew(self, chosen: PerProblem) -> None:
        self._idle, self._shortest = self._idle * ~chosen, where(chosen, np.inf, self._shortest)
