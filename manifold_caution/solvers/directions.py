"""Directions for line-search methods. Each proposes an update, which a step subtracts."""

import numpy as np
import torch
from torch import Tensor

from .._arguments import require
from .lanes import Lanes, dot, larger, pick, plus, smaller, some, where
from .problem import Iterate, Secant

NO_GUESS = np.float64("nan")


class Steepest:
    """The preconditioned gradient."""

    def propose(self, here: Iterate) -> tuple[Tensor, Lanes]:
        """Return an update, and the step that suits it or NaN."""
        return here.uphill, NO_GUESS

    def learn(self, secant: Secant) -> None:
        """Take in the step that was taken."""

    def forget(self, lanes: Lanes) -> None:
        """Start afresh in some problems."""


class Momentum(Steepest):
    """The heavy ball: a decaying sum of gradients, in ambient coordinates."""

    def __init__(self, momentum: float = 0.9) -> None:
        require(0 <= momentum < 1, "momentum", momentum, "in [0, 1)")
        self._decay, self._sum = momentum, torch.zeros(())

    def propose(self, here: Iterate) -> tuple[Tensor, Lanes]:
        self._sum = here.uphill.add(self._sum, alpha=self._decay)
        return self._sum, NO_GUESS

    def forget(self, lanes: Lanes) -> None:
        if self._sum.ndim:
            self._sum = pick(lanes, torch.zeros_like(self._sum), self._sum)


class ConjugateGradient(Steepest):
    """The hybrid of Hestenes–Stiefel and Dai–Yuan, built on the step that was taken."""

    def __init__(self) -> None:
        self._secant: Secant | None = None
        self._usable: Lanes = np.False_

    def propose(self, here: Iterate) -> tuple[Tensor, Lanes]:
        if self._secant is None or not some(self._usable):
            return here.uphill, NO_GUESS
        s, y, sy = self._secant.s, self._secant.y, self._secant.sy
        beta = larger(smaller(dot(here.uphill, y), dot(here.uphill, here.covector)) / sy, 0.0)
        return plus(here.uphill, where(self._usable, -beta, 0.0), s), NO_GUESS

    def learn(self, secant: Secant) -> None:
        self._secant, self._usable = secant, secant.sy > 0

    def forget(self, lanes: Lanes) -> None:
        self._usable = self._usable & ~lanes


class BarzilaiBorwein(Steepest):
    """The gradient, with the long step where the two agree and a recent short one elsewhere.

    This is the ABBmin rule of Frassoldati, Zanghirati and Zanni.
    """

    def __init__(self) -> None:
        self._step: Lanes = NO_GUESS
        self._short: list[Lanes] = []

    def propose(self, here: Iterate) -> tuple[Tensor, Lanes]:
        return here.uphill, self._step

    def learn(self, secant: Secant) -> None:
        short = secant.inverse_curvature
        # The long step needs the preconditioner's inverse, which we do not have.
        long = short if secant.after.problem.preconditioner else 1 / secant.curvature
        self.choose(long, short, secant.sy > 0)

    def choose(self, long: Lanes, short: Lanes, convex: Lanes) -> Lanes:
        self._short = [*self._short[-4:], where(convex, short, np.inf)]
        self._step = where(
            convex, where(short < 0.8 * long, np.min(self._short, 0), long), NO_GUESS
        )
        return self._step

    def forget(self, lanes: Lanes) -> None:
        self._step = where(lanes, NO_GUESS, self._step)
