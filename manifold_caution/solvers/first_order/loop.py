"""Advance a batch's decisions, and serve what they ask for."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from ...problems.objective import PerProblem
from ..arrays import Vector, choose, where
from ..landscape import NO_BLOCKS, Site, compiled
from . import iteration
from .atlas import Cascade
from .line_search import WINDOW
from .state import BEGIN, COST, DIRECTION, ENDED, PAIRS, PRECONDITION, SCALE, STATE, TRIAL, G
from .vectors import TorchVectors

_NO_VECTORS = NO_BLOCKS, *[np.zeros((0, 0, 0))] * 2, np.zeros((0, 0)), np.zeros(0), np.zeros((0, 0))
MISMATCH = 100
"""An estimate is wrong if it is off by this many times the rounding that was expected."""


class FirstOrder:
    """One run of a method from `here`, in which only the `wanted` problems move.

    Args:
        settings: Fields of the `State`.
        fused: Whether to compile the decisions.
        preconditioner: A map from a point and a covector to a vector, if the state asks for one.
    """

    def __init__(
        self,
        here: Site,
        wanted: PerProblem,
        settings: dict[str, Any],
        fused: bool,
        preconditioner: Callable,
        cascade: Cascade | None,
    ) -> None:
        self.landscape, self._shape = here.landscape, here.landscape.variables.batch_shape
        self._preconditioner, self._cascade = preconditioner, cascade
        count, rows = math.prod(self._shape), PAIRS + 2 * settings["memory"]
        states = self._states = np.zeros(count, STATE)
        for name, value in settings.items():
            states[name] = value
        states["cost"] = states["best_cost"] = here.cost
        states["norm"] = states["least_norm"] = states["milestone"] = here.gradient_norm
        states["request"], states["is_served"] = np.where(wanted, BEGIN, ENDED), True
        states["milestone_nit"], states["kept"] = states["nit"], 1.0
        grams, weights = np.zeros((count, rows, rows)), np.zeros((count, rows))
        grams[:, G, G] = here.gradient_norm**2
        self._arrays = states, grams, weights, np.zeros((count, 3, max(rows, WINDOW)))
        self._compiled: Any = compiled(".first_order.compiled") if fused else None
        self._share_errors()
        if not self.landscape.is_compiled:
            self._vectors = TorchVectors(here, states, grams, weights)
            return
        n = here.x.shape[-1]
        held: Any = self._compiled
        self._stored, self._held = np.zeros((count, rows, n)), np.zeros((count, 4, n))
        self._stored[:, G], self._held[:, held.X] = here.gradient, here.x
        self._held[:, held.EGRAD] = here.egrad
        self._points, self._costs = self._held[:, held.X].copy(), np.zeros(count)
        self._egrads = self._points

    def __getitem__(self, field: str) -> PerProblem:
        return self._states[field].reshape(self._shape).copy()[()]

    def decide(self, history: np.ndarray, now: float) -> int:
        """Run the decisions that have their answers, and return all the requests."""
        if self.landscape.is_compiled:
            vectors = self._stored, self._held, self._points, self._costs, self._egrads
            return self._compiled.advance(
                *self._arrays, history, now, self.landscape.blocks, *vectors
            )
        states = self._states
        served = states["is_served"] & (states["request"] != ENDED)
        if self._compiled is not None:
            self._compiled.advance(*self._arrays, history, now, *_NO_VECTORS)
        else:
            records = states.view(np.recarray)
            for i in np.flatnonzero(served):
                gram, weights, table = (array[i] for array in self._arrays[1:])
                iteration.resume(records[i], gram, weights, table, history[i], now)
        self._vectors.follow(served.reshape(self._shape)[()])
        return int(np.bitwise_or.reduce(states["request"]))

    def serve(self, pending: int) -> None:
        """Serve one kind of request. Trials come last, so that each serves all the problems."""
        if self.landscape.is_compiled:
            self.landscape.check()
            self._egrads = self.landscape.cost.on_arrays(
                self._points, self._costs if pending & COST else None
            )
            return self._share_errors()
        kind = next(kind for kind in (SCALE | PRECONDITION, DIRECTION, TRIAL) if pending & kind)
        vectors, self._states["is_served"] = self._vectors, self._states["request"] & kind
        chosen = self["is_served"]
        if kind == TRIAL:
            vectors.try_steps(chosen)
        elif kind != DIRECTION:
            vectors.precondition(chosen, self._preconditioner)
        elif self._cascade is None:
            vectors.combine(chosen)
        else:
            vectors.direct(chosen, self._cascade.propose(vectors, chosen), masked=np.True_)
        return self._share_errors()

    def _share_errors(self) -> None:
        if (differences := self.landscape.cost.differences) is not None:
            self._states["cost_error"] = differences.noise
            self._states["gradient_error"] = np.linalg.norm(differences.errors, axis=-1)

    def has_estimated_cost(self) -> PerProblem:
        """Whether the last cost came from the slopes, as it could not differ beyond rounding."""
        return self.landscape.is_compiled & ~self["needs_cost"] & (self["step_length"] > 0)

    def confirm(self, costs: PerProblem, corrects: bool) -> bool:
        """Return whether the estimated costs are the real `costs`. If it `corrects`, take those."""
        states = self._states
        errors = np.where(states["drift"] > 0, costs - states["cost"], 0)
        is_right = bool((abs(errors) <= MISMATCH * states["drift"]).all())
        if corrects:
            states["drift"] = 0
            for name in ("cost", "best_cost", "reference"):
                states[name] += errors
        return is_right

    def _held_vector(self, row: int) -> Vector:
        return self._held[:, row].reshape(*self._shape, -1).copy()

    def site(self) -> Site:
        if self.landscape.is_compiled:
            x, egrad = map(self._held_vector, (self._compiled.X, self._compiled.EGRAD))
            point = self.landscape.point(x)
        else:
            point, egrad = self._vectors.point, self._vectors.egrad
        site = Site(self.landscape, point, self["cost"], egrad)
        site.gradient_norm = self["norm"]
        return site

    def best(self) -> tuple[Vector, PerProblem]:
        """Return the best points so far, and their costs. Not every method is monotone."""
        is_compiled, is_past = self.landscape.is_compiled, self["cost"] > self["best_cost"]
        best = self._held_vector(self._compiled.X_BEST) if is_compiled else self._vectors.best
        return choose(is_past, best, self.site().x), where(is_past, self["best_cost"], self["cost"])
