"""Methods that pair a direction with a line search, and the projected one for kinks."""

from typing import Protocol

import numpy as np
from torch import Tensor

from ..manifolds import TangentSpace
from .directions import NO_GUESS, BarzilaiBorwein, Steepest
from .lanes import Lanes, dot, norm, pick, scaled, smaller, some, where
from .problem import Iterate, Secant
from .scales import Scales
from .search import SUFFICIENT, TRIALS, Search


class Method(Protocol):
    """All that the loop asks of a solver."""

    def step(self, here: Iterate, active: Lanes, scales: Scales) -> tuple[Iterate, Lanes]:
        """Move the active problems. Return the new point, and those that can move no more."""

    def learn(self, secant: Secant) -> None:
        """Take in the step that was taken."""

    def forget(self, lanes: Lanes) -> None:
        """Start afresh in some problems."""


class Descent:
    """A direction, masked and then searched along."""

    def __init__(self, direction: Steepest, search: Search) -> None:
        self.direction, self.search = direction, search
        self.learn, self.forget = direction.learn, direction.forget

    def step(self, here: Iterate, active: Lanes, scales: Scales) -> tuple[Iterate, Lanes]:
        update, t = self.direction.propose(here)
        d = -here.cautious(update)
        slope = dot(here.covector, d)  # after masking: that is the line that is searched
        failed = active & ~(slope < 0)
        if some(active & ~failed):
            here, stuck = self.search(here, d, slope, t, active & ~failed, scales)
            failed = failed | stuck
        if not some(failed):
            return here, failed
        # An empty mask or a stale memory says nothing about the point. The gradient does.
        self.forget(failed)
        slope = -here.grad_norm * here.grad_norm
        return self.search(here, -here.gradient, slope, NO_GUESS, failed, scales)


class ProjectedGradient:
    """Barzilai–Borwein steps along the arc t -> nearest(x − t·∇f), which follows kinks."""

    def __init__(self, search: Search) -> None:
        self._search, self._rule = search, BarzilaiBorwein()
        self._step: Lanes = NO_GUESS

    def step(self, here: Iterate, active: Lanes, scales: Scales) -> tuple[Iterate, Lanes]:
        pull = _pull(here)
        d = here.sharp(pull)
        length, reference = here.length(d), self._search.reference(here)
        # A step far longer than the point still lands on the manifold, and suits a concave cost.
        t = smaller(self._step, 1e3 * scales.size / length)
        t = where(self._step > 0, t, scales.size / length)
        slack, pending = 0.0 if self._search.strict else scales.noise, active
        for _ in range(2 * TRIALS):
            x = here.each("projected_step", scaled(where(active, -t, 0.0), d))
            trial = here.problem.at(pick(active & (t > 0), x, here.x))
            promised = smaller(dot(pull, here.each("difference", trial.x)), 0.0)
            pending = pending & ~(trial.cost <= reference + SUFFICIENT * promised + slack)
            if not some(pending):
                break
            t = where(pending, where(t * length > scales.eps * scales.size, t / 4, 0.0), t)
        return trial.merged(pending, here), active & (
            pending | (t == 0) | (norm(trial.x - here.x) == 0)
        )

    def learn(self, secant: Secant) -> None:
        # The projection takes care of the manifold's curvature, so only the cost's is wanted.
        y = _pull(secant.after) - _pull(secant.before)
        sy = dot(secant.s, y)
        step = self._rule.choose(secant.length**2 / sy, sy / dot(y, secant.after.sharp(y)), sy > 0)
        self._step = where(secant.moved, where(sy > 0, step, np.inf), self._step)

    def forget(self, lanes: Lanes) -> None:
        self._step = where(lanes, NO_GUESS, self._step)


class AcrossKinks:
    """Run a method where the manifold is smooth, and take projected steps at its kinks."""

    def __init__(self, smooth: Method, projected: ProjectedGradient) -> None:
        self._smooth, self._projected = smooth, projected

    def step(self, here: Iterate, active: Lanes, scales: Scales) -> tuple[Iterate, Lanes]:
        if here.kinks is None:
            return self._smooth.step(here, active, scales)
        projected = active & here.kinks
        if some(active & ~projected):
            here, failed = self._smooth.step(here, active & ~projected, scales)
            projected = projected | failed
        if not some(projected):
            return here, projected
        self._smooth.forget(projected)
        return self._projected.step(here, projected, scales)

    def learn(self, secant: Secant) -> None:
        self._smooth.learn(secant)
        if secant.after.kinks is not None:
            self._projected.learn(secant)

    def forget(self, lanes: Lanes) -> None:
        self._smooth.forget(lanes)
        self._projected.forget(lanes)


def _pull(here: Iterate) -> Tensor:
    """Return the Euclidean gradient for variables with kinks, and g⊥ for the others."""

    def choose(space: TangentSpace, whole: Tensor, tangent: Tensor) -> Tensor:
        return tangent if space.kinks() is None else whole

    return here.variables.each(choose, here.spaces, here.pull, here.covector)
