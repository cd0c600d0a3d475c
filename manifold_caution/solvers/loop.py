"""The one loop that every method runs in: advance the decisions, and serve what they ask for."""

import math
from collections.abc import Callable
from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._settings import clock
from ..problems.objective import Differentiable, Objective, PerProblem
from ..problems.variables import Variables
from . import decide
from .geometry import TorchGeometry
from .methods.line_search import WINDOW
from .options import Options
from .state import (
    AMBIENT_DESCENT,
    CASCADE,
    CORRECTION,
    EGRAD,
    EVALUATIONS,
    FINISHED,
    MASK,
    NOTHING,
    PAIRS,
    PERTURBATION,
    PRECONDITIONER,
    PRODUCT,
    PROJECTION,
    STARTED,
    STATE,
    TRIAL,
    X_BEST,
    X,
)
from .status import CONVERGED, RUNNING

LARGEST_COMPILED = 2**18
"""Beyond this many coordinates in a problem, or multiplications at a point, torch's threads win."""
FULL_MEMORY_DIMENSION, FULL_MEMORY_ENTRIES = 256, 2**23
"""Conjugate gradients remember every direction up to this dimension, at which that costs about as
much as a cheap gradient, and up to this many numbers in the whole batch."""
MAX_STEP_RATIO, MAX_STEP_RATIO_UNDER_METRIC = 4.0, 2.0
"""The longest step as a multiple of the point's size. Under a metric other than the ambient one, a
longer step can end at the manifold's edge, where the cost is flat and tells nothing."""

BLOCK = np.dtype(
    [(name, int) for name in ("kind", "start", "points", "rows", "columns")]
    + [("is_single", bool), ("keeps_norm", bool), ("radius", float)],
    align=True,
)
_KINDS = ("flat", "sphere", "stiefel", "grassmann")


class Outcome(NamedTuple):
    """Where a solve has left each problem."""

    x: Tensor
    cost: PerProblem
    grad_norm: PerProblem
    status: PerProblem
    egrad: Tensor | None = None
    """The gradient of the user's cost at `x`, if it is at hand."""


def compiled_blocks(variables: Variables) -> np.ndarray:
    """Describe the variables to the compiled geometry, or return no rows if it lacks any."""
    rows = []
    for block in variables.blocks:
        form = block.manifold.kernel_form()
        is_wide_enough = block.dtype.to_real() in (torch.float32, torch.float64)
        if form is None or form.kind not in _KINDS or not is_wide_enough:
            return np.zeros(0, BLOCK)
        height, width = 1, block.length // block.points
        if form.kind in ("stiefel", "grassmann"):
            height, width = block.shape[-2:]
            if block.is_complex or not width <= height <= LARGEST_COMPILED / width**2:
                return np.zeros(0, BLOCK)
        keeps_norm = form.radius is None
        single = block.dtype.to_real() == torch.float32
        shape = (block.span.start, block.points, height, width)
        rows.append((_KINDS.index(form.kind), *shape, single, keeps_norm, form.radius or 1.0))
    return np.array(rows, BLOCK)


@cache
def _compiled_advance() -> Callable | None:
    """Import on first use, since Numba is slow to load. Return None if it is turned off."""
    with clock.compiling:
        is_on = import_module("..kernels.jit", __package__).IS_ON
        return import_module(".compiled", __package__).advance if is_on else None


class Solve:
    """One unconstrained solve of a batch, from `x`. Only the `wanted` problems move."""

    def __init__(
        self, cost: Differentiable, x: Tensor, wanted: PerProblem, options: Options, settings: dict
    ) -> None:
        self.cost, self.variables = cost, cost.variables
        variables, count, n = (
            cost.variables,
            math.prod(cost.variables.batch_shape),
            cost.variables.length,
        )
        small = n <= FULL_MEMORY_DIMENSION and count * n * n <= FULL_MEMORY_ENTRIES
        states = self.states = np.zeros(count, STATE)
        settings = options.settings(variables, cost) | settings
        settings |= {"dimension": n, "cg_memory": max(n, 2) if small else 1, "eps": cost.eps}
        ambient = all(block.manifold.has_ambient_coordinates for block in variables.blocks)
        settings |= {
            "max_step_ratio": MAX_STEP_RATIO if ambient else MAX_STEP_RATIO_UNDER_METRIC,
            "has_edge_at_infinity": not ambient,
            "has_full_memory": small,
            "next_row": settings["nit"] + 1,
        }
        for name, value in settings.items():
            states[name] = value
        states["request"] = np.where(wanted, NOTHING, FINISHED)
        states["status"] = np.where(wanted, RUNNING, CONVERGED)
        pairs = max(settings["memory"], settings["cg_memory"])
        self._tables = np.zeros((count, 4, max(pairs, WINDOW)))
        # On a device, only a batch's vectors are worth bringing to the host.
        suits = options.fused and n <= LARGEST_COMPILED and (x.is_cpu or count > 1)
        self._advance = _compiled_advance() if suits else None
        self._blocks = np.zeros(0, BLOCK)
        if self._advance is not None:
            self._array = np.zeros((count, PAIRS + 2 * pairs, n))
            vectors = torch.from_numpy(self._array)
            self._blocks = compiled_blocks(variables) if x.is_cpu else self._blocks
        else:
            vectors = x.new_empty(count, PAIRS + 2 * pairs, n)
            vectors[:, :PAIRS] = 0
        vectors[:, X] = x
        self._vectors = vectors
        self._points = self._array[:, X].copy() if len(self._blocks) else np.zeros((0, 0))
        self._costs, self._egrads = np.zeros(count), np.zeros((0, 0))
        self.geometry = TorchGeometry(cost, states, vectors, options.preconditioner)
        self._cascade, self._eps = options.cascade(), cost.eps

    @property
    def has_started(self) -> bool:
        """Whether the start has been evaluated."""
        return bool(
            (self.states["stage"] > STARTED).any() or self.states["status"].max() > CONVERGED
        )

    def advance(self, history: np.ndarray, evaluated: bool, now: float) -> int:
        """Run every problem's decisions, and return their requests."""
        if self._advance is not None:
            arrays = self.states, self._array, self._tables, history, self._blocks, self._points
            return self._advance(*arrays, self._costs, self._egrads, evaluated, now)
        for s, w, table, rows in zip(
            self.states.view(np.recarray), self._vectors, self._tables, history, strict=True
        ):
            s.nfev += evaluated and s.request != FINISHED
            while s.request == NOTHING:
                decide.decide(s, w, table)
                decide.record(s, rows, now)
        return int(np.bitwise_or.reduce(self.states["request"]))

    def serve(self, pending: int) -> bool:
        """Serve one kind of request, and return whether that was an evaluation.

        Those come after the cheaper kinds, so that each serves as many problems as it can.
        """
        if pending & ~(EVALUATIONS | CASCADE | FINISHED):
            for request, method in _GEOMETRY.items():
                if pending & request:
                    method(self.geometry)
            return False
        if pending & EVALUATIONS:
            self._evaluate(gradient_only=not pending & TRIAL)
            return True
        assert self._cascade is not None
        selected = self.geometry.asking(CASCADE)
        self.geometry.direct(selected, self._cascade.propose(self.geometry, selected), masked=True)
        return False

    def _evaluate(self, gradient_only: bool) -> None:
        cost = self.cost
        if len(self._blocks):
            self._egrads = cost.on_arrays(self._points, None if gradient_only else self._costs)
        else:
            x = self.geometry.trial_points()
            found = (np.nan, cost.gradient(x)) if gradient_only else cost.value_and_gradient(x)
        if cost.eps != self._eps:  # the cost's result may be coarser than the variables
            self.states["eps"] = self._eps = cost.eps
        if cost.differences is not None:
            self.states["cost_error"] = cost.differences.noise
            self.states["gradient_error"] = cost.differences.error
        if not len(self._blocks):
            self.geometry.measure(*found)

    def outcome(self, halted: int | None = None, best: bool = False) -> Outcome:
        """Return where each problem is, or with `best` the best point that it has been at."""
        field, x = self.geometry.field, self.geometry.read(X).clone()
        cost, norm, status = (field(name).copy() for name in ("cost", "grad_norm", "status"))
        running = status == RUNNING
        if best and (worse := running & (cost > field("best_cost"))).any():
            x = torch.where(
                torch.as_tensor(worse, device=x.device)[..., None], self.geometry.read(X_BEST), x
            )
            cost, norm = (
                np.where(worse, field("best_cost"), cost),
                np.where(worse, field("best_grad_norm"), norm),
            )
        status = np.where(running, RUNNING if halted is None else halted, status)
        known = isinstance(self.cost, Objective) and not best
        egrad = self.geometry.read(EGRAD).clone() if known else None
        return Outcome(x, cost[()], norm[()], status[()], egrad)


_GEOMETRY: dict[int, Callable[[TorchGeometry], Any]] = {
    PROJECTION: TorchGeometry.project,
    PERTURBATION: TorchGeometry.perturb,
    AMBIENT_DESCENT: TorchGeometry.descend_ambiently,
    MASK: TorchGeometry.mask,
    PRECONDITIONER: TorchGeometry.precondition,
    PRODUCT: TorchGeometry.multiply,
    CORRECTION: TorchGeometry.correct,
}
