"""The one source of the Hessian's products: exact ones, or else differences of gradients."""

import numpy as np

from ...problems.objective import PerProblem
from ..arrays import Vector, choose, norm, scaled, some, where
from .chart import Chart
from .noise import Noise

WIDEST = 0.1
"""The widest difference, in the chart's units. Truncation errs by about this share."""
NARROWEST = 16
"""The narrowest, in nudges."""
WIDTH_SLACK = 30
"""A difference is taken again if its width was this many times off the best, which costs it more
than a digit."""
ATTEMPTS = 5


class Hessian:
    """The Hessian in a chart, on its face.

    Args:
        guess: Its norm, as far as that is known.
        is_exact: Whether to use the chart's exact products, where it has them.

    Attributes:
        norm: The greatest norm of any product so far.
        width: That of the last difference, or 1 after an exact product.
        failed: Whether any product was not finite, and was returned as zero.
    """

    def __init__(self, chart: Chart, noise: Noise, guess: PerProblem, is_exact: bool) -> None:
        self.chart, self.noise, self.is_exact = chart, noise, is_exact
        self.norm, self._last = np.zeros(np.shape(chart.cost))[()], guess
        self.width, self.failed = self.norm + 1, self.norm > 0
        typical_nudge = noise.resolution / noise.nudge.shape[-1] ** 0.5
        self._narrowest = np.maximum(NARROWEST * typical_nudge, chart.eps**0.75)

    def times(self, d: Vector, wanted: PerProblem, is_central: bool = False) -> Vector:
        """Return the product with a vector of length 1, or zero where it is not wanted."""
        d = choose(wanted, d)
        # Second derivatives of norms can be NaN where the cost is smooth.
        image = self.chart.exact_product(d) if self.is_exact else None
        self.is_exact = image is not None and bool(
            (((size := norm(image)) < np.inf) | ~wanted).all()
        )
        if not self.is_exact:
            image, size = self._difference(d, wanted, is_central)
        is_finite = wanted & (size < np.inf)
        self._last = where(is_finite, size, self._last)
        self.norm, self.failed = (
            where(is_finite & (size > self.norm), size, self.norm),
            self.failed | wanted & ~is_finite,
        )
        return choose(is_finite, image)

    def _best_width(self, size: PerProblem) -> PerProblem:
        """Balance noise / width against ‖Hd‖·width (Moré and Wild, 2012)."""
        width = (self.noise.size / size) ** 0.5
        width = where(width < WIDEST, width, WIDEST)
        return where(width > self._narrowest, width, self._narrowest)

    def _difference(
        self, d: Vector, wanted: PerProblem, is_central: bool
    ) -> tuple[Vector, PerProblem]:
        t, longest = self._best_width(self._last), np.inf
        for attempt in range(ATTEMPTS):
            step = scaled(t, d)
            change = self.chart.change(step)
            change = (change - self.chart.change(-step)) / 2 if is_central else change
            self.width, size = abs(t), norm(change) / abs(t)
            best = (
                np.minimum(self._best_width(size), longest) if attempt else self._best_width(size)
            )
            suits = (size < np.inf) & (best < WIDTH_SLACK * abs(t)) & (abs(t) < WIDTH_SLACK * best)
            if not some(wanted & ~suits) or attempt == ATTEMPTS - 1:
                break
            # A domain can end: try the other way, and then both ways over a shorter width.
            longest = where(size < np.inf, longest, abs(t) / (1 if t.min() > 0 else 100))
            t = where(suits, t, where(size < np.inf, best, -np.sign(t) * longest))
        return scaled(1 / t, change), size
