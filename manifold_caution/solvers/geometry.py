"""Serve the decisions' requests with the manifolds' own tangent spaces, a whole batch at a time."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..caution import CautiousStep, Parts
from ..problems.objective import Differentiable, PerProblem, Product
from ..problems.point import Point, on_host, wide
from .iteration import ROUNDING_UNITS
from .state import (
    AMBIENT_DESCENT,
    CORRECTION,
    DIFFERENCE,
    EGRAD,
    EGRAD_TRIAL,
    EVALUATIONS,
    G_TRIAL,
    HD,
    MASK,
    NOTHING,
    PAIRS,
    PERTURBATION,
    PRECONDITIONER,
    PRODUCT,
    PROJECTION,
    TRIAL,
    X_TRIAL,
    D,
    G,
    S,
    X,
    Y,
)

CLIPPED = 1e-2
"""A bound has cut a step short if it has changed the step by this share. Curvature changes a short
step by less, and a long one may as well be treated as bent."""


def _norm(v: Tensor) -> PerProblem:
    return torch.linalg.vector_norm(wide(v), dim=-1).numpy(force=True)


def _dot(a: Tensor, b: Tensor) -> PerProblem:
    return torch.linalg.vecdot(wide(a), wide(b)).numpy(force=True)


def _all(selected: PerProblem) -> bool:
    return bool(selected.all() if selected.ndim else selected)


def _column(values: PerProblem, like: Tensor) -> Tensor:
    dtype = torch.bool if values.dtype == bool else like.dtype
    return torch.tensor(np.asarray(values)[..., None], dtype=dtype, device=like.device)


class TorchGeometry:
    """The vectors of a batch, with the tangent spaces at its points and at its trial points."""

    def __init__(
        self, cost: Differentiable, states: Any, vectors: Tensor, preconditioner: Callable | None
    ) -> None:
        self.cost, self.variables, self.states = cost, cost.variables, states
        self._vectors, self._preconditioner = vectors, preconditioner
        same = (vectors.dtype, vectors.device) == (
            self.variables.dtype,
            torch.device(self.variables.device),
        )
        self._rows = (
            vectors[:, :PAIRS] if self.variables.batch_shape else vectors[0, :PAIRS]
        ).unbind(-2)
        self._in_place = same and len(states) == 1
        self._here: Point | None = None
        self._fields: dict[str, np.ndarray] = {}
        self._trial: Point | None = None
        self._product: tuple[Point, Product | None] | None = None
        self._steps: tuple[Point, list[CautiousStep]] | None = None

    def field(self, name: str) -> PerProblem:
        if name not in self._fields:
            self._fields[name] = self.states[name].reshape(self.variables.batch_shape)
        return self._fields[name]

    def asking(self, requests: int) -> PerProblem:
        return self.field("request") & requests > 0

    def read(self, row: int) -> Tensor:
        """Return a vector of every problem. It may be the decisions' own memory."""
        variables, v = self.variables, self._rows[row]
        return v if self._in_place else v.to(variables.dtype).to(variables.device).contiguous()

    def _write(self, row: int, v: Tensor, selected: PerProblem) -> None:
        if _all(selected):
            self._rows[row].copy_(v)
        else:
            chosen = torch.from_numpy(np.flatnonzero(selected))
            self._vectors[chosen, row] = v[chosen].to(self._vectors)

    def _report(self, selected: PerProblem, **fields: PerProblem) -> None:
        for name, values in fields.items():
            np.copyto(self.field(name), values, where=selected)

    def _only(self, selected: PerProblem, v: Tensor, otherwise: Tensor | float = 0.0) -> Tensor:
        return v if _all(selected) else torch.where(_column(selected, v), v, otherwise)

    def here(self) -> Point:
        x = self.read(X)
        for point in (self._here, self._trial):
            if point is not None and torch.equal(point.x, x):
                self._here = point
                return point
        self._here = Point(self.variables, x.clone())
        return self._here

    def cautious_steps(self) -> list[CautiousStep]:
        here, variables = self.here(), self.variables
        if self._steps is None or self._steps[0] is not here:
            pairs = zip(here.spaces, variables.blocks, strict=True)
            parts = Parts(variables.batch_dims)
            self._steps = here, [CautiousStep(s, b.mask, parts) for s, b in pairs]
        return self._steps[1]

    # Requests that need no evaluation.

    def direct(self, selected: PerProblem, d: Tensor, masked: bool = False) -> None:
        """Answer a request with the direction `d`."""
        self._write(D, d, selected)
        self._report(selected, length=self._length(d), request=NOTHING)
        counts = (
            [step.counts for step in self.cautious_steps() if step.counts is not None]
            if masked
            else []
        )
        if counts:
            kept, voters = on_host(torch.stack(counts).sum(0))
            self._report(selected, kept=np.where(voters > 0, kept / voters, 1.0))

    def _length(self, v: Tensor) -> PerProblem:
        return _norm(v) if self.variables.orthonormal else self.here().length(v)

    def _face(self, v: Tensor) -> Tensor:
        here = self.here()
        if not here.is_bounded:
            return here.each("project", v)
        v, holding = here.each("face", v, self.read(EGRAD)), self.field("holds_all")
        return self._only(holding, here.each("face", v), v) if holding.any() else v

    def project(self) -> None:
        selected = self.asking(PROJECTION)
        self.direct(selected, self._face(self._only(selected, self.read(D))))

    def perturb(self) -> None:
        selected, here = self.asking(PERTURBATION), self.here()
        self.direct(
            selected,
            self._face(here.each("coordinates", here.x * self._only(selected, self.read(D)))),
        )

    def descend_ambiently(self) -> None:
        selected, egrad = self.asking(AMBIENT_DESCENT), self.read(EGRAD)
        unit = egrad / egrad.abs().amax(-1, keepdim=True).clamp_min(torch.finfo(egrad.dtype).tiny)
        d = self._face(self.here().each("coordinates", self._only(selected, -unit)))
        self.direct(selected, d)

    def mask(self) -> None:
        selected, steps = self.asking(MASK), self.cautious_steps()
        update = -self._only(selected, self.read(D))
        masked = self.variables.each(CautiousStep.direction, steps, update, self.read(EGRAD))
        self.direct(selected, -masked, masked=True)

    def precondition(self) -> None:
        """Turn a covector into a vector, by the metric and then the user's preconditioner."""
        selected, here, variables = self.asking(PRECONDITIONER), self.here(), self.variables
        c = self._only(selected, self.read(D))
        if self.cost.precondition is not None:  # whose model has no normal directions
            v = self.cost.precondition(here, c, bool(self.field("shift") > 0))
        else:
            v = here.each("sharp", self._face(c))
        if self._preconditioner is not None:
            given = (variables.to_user(flat) for flat in (here.x, here.each("vector", v)))
            output = variables.from_user(
                self._preconditioner(*given), "The preconditioner's result"
            )
            v = here.each("coordinates", output)
        self._write(D, v, selected)
        self._report(selected, request=NOTHING)

    def multiply(self) -> None:
        """Put the exact Euclidean product in HD, or NaN if there is none."""
        selected, here = self.asking(PRODUCT), self.here()
        if self._product is None or self._product[0] is not here:
            self._product = here, self.cost.hessian(here.x, True)
        v = here.each("vector", self._only(selected, self.read(D)))
        product = None if self._product[1] is None else self._product[1](v)
        self._write(HD, v * torch.nan if product is None else product, selected)
        self._report(selected, request=CORRECTION)

    def correct(self) -> None:
        selected = self.asking(CORRECTION)
        product, d = (self._only(selected, self.read(row)) for row in (HD, D))
        image = self.here().each("hessian", self.read(EGRAD), product, d)
        self._write(HD, self._face(image) if self.field("holds_all").any() else image, selected)
        self._report(selected, request=NOTHING)

    def hessian(self, v: Tensor) -> Tensor:
        """Return the Riemannian Hessian along `v` for every problem, outside their decisions."""
        here, egrad = self.here(), self.read(EGRAD)
        exact = self.cost.hessian(here.x, True)
        product = None if exact is None else exact(here.each("vector", v))
        if product is None or not product.isfinite().all():
            width = np.sqrt(self.cost.eps * self.field("point_size") * self.field("length_scale"))
            t = _column(width / np.maximum(here.length(v), width), v)
            product = (self.cost.gradient(here.each("projected_step", t * v)) - egrad) / t
        return here.each("hessian", egrad, product, v)

    # Evaluations.

    def trial_points(self) -> Tensor:
        """Return the point at which each problem wants the cost, or its own if it wants none."""
        here = self.here()
        self._step = self._only(
            self.asking(EVALUATIONS), self.read(D) * _column(self.field("t"), here.x)
        )
        moving, x = self.asking(EVALUATIONS) & (self.field("t") != 0), here.x
        if moving.any():
            x = self._only(moving, here.each("retract", self._only(moving, self._step)), x)
        self._trial = here if x is here.x else Point(self.variables, x)
        return x

    def measure(self, cost: PerProblem, egrad: Tensor) -> None:
        """Take in the evaluation at the trial points."""
        here, there = self.here(), self._trial
        assert there is not None
        if (selected := self.asking(DIFFERENCE)).any():
            self._difference(selected, here, there, egrad)
        if not (selected := self.asking(TRIAL)).any():
            return
        g, s = there.each("stationarity", egrad), here.each("difference", there.x)
        y, pulled_back = g - self.read(G), there.each("pullback", egrad)
        clipped = np.zeros_like(selected)
        if here.is_bounded:
            rounding = ROUNDING_UNITS * self.cost.eps * _norm(here.x)
            clipped = _norm(s - self._step) > CLIPPED * _norm(self._step) + rounding
            # The jump in g⊥ where a bound comes or goes is neither curvature nor noise.
            y = self._only(clipped, there.each("face", y, egrad), y) if clipped.any() else y
        pairs = list(zip(here.spaces, there.spaces, strict=True))
        velocity = self.variables.each(lambda p, v: p[0].velocity(v, p[1]), pairs, self._step)
        norm, x_norm = np.sqrt(abs(_dot(g, there.each("sharp", g)))), _norm(there.x)
        sizes = np.array(there.sizes())
        scaled = np.array([space.has_length_scale for space in there.spaces])
        for row, v in ((X_TRIAL, there.x), (EGRAD_TRIAL, egrad), (G_TRIAL, g), (S, s), (Y, y)):
            self._write(row, v, selected)
        self._report(
            selected,
            trial_cost=np.where(np.isfinite(cost) & np.isfinite(norm), cost, np.nan),
            trial_grad_norm=norm,
            trial_slope=_dot(g, velocity) / self.field("t"),
            trial_egrad_norm=_norm(pulled_back),
            trial_term_size=_norm(egrad * there.x) * self.variables.length**0.5,
            trial_x_norm=x_norm,
            trial_size=np.linalg.norm(sizes, axis=0),
            trial_least_scale=sizes[scaled].min(0, initial=np.inf),
            trial_least_flat=sizes[~scaled].min(0, initial=np.inf),
            trial_step_length=self._length(s),
            clipped=clipped,
            request=NOTHING,
        )

    def _difference(self, selected: PerProblem, here: Point, there: Point, egrad: Tensor) -> None:
        base = self.read(EGRAD)
        if here.is_bounded:
            # Where a bound cut the step, the difference starts from a point further inside.
            lost = self._only(selected, here.each("difference", there.x) - self._step)
            if (_norm(lost) > np.sqrt(self.cost.eps) * _norm(self._step)).any():
                base = self.cost.gradient(here.each("projected_step", lost))
        self._write(HD, (egrad - base) / _column(self.field("t"), base), selected)
        self._report(selected, request=CORRECTION)
