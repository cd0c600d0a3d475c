"""Atlas as a deterministic solver. The cascade runs in torch, and Safe-Step is a decision."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...atlas import cascade, probe, safeguards
from ...atlas.settings import check_settings
from ...caution import CautiousStep, Parts
from ...caution import State as Moments
from ..iteration import actual_decrease
from ..state import ACCEPT, CASCADE_TRIAL, CHOOSE_NEXT, EGRAD, D, G, State, Vectors, try_step
from ..vectors import dot

CURVATURE = 100.0
"""The cost is measured in units that give it about this curvature. The third phase's rate, from
0.1·lr downwards, is then a useful one, and no phase depends on the user's units."""


def try_cascade(s: State, w: Vectors) -> None:
    s.uphill = dot(w, G, D) >= 0
    try_step(s, 1.0, CASCADE_TRIAL)


def safe_step(s: State, w: Vectors) -> None:
    allowed = np.inf if s.averaging else s.rise_tolerance * abs(s.cost)
    s.accepted = actual_decrease(s, w) >= -allowed
    if s.averaging:  # it is part of the iteration before, whose row it replaces
        s.nit, s.next_row = s.nit - 1, s.nit
    if s.accepted:
        s.stage = ACCEPT
    else:
        s.nit, s.stagnant_steps, s.step_length, s.stage = (
            s.nit + 1,
            s.stagnant_steps + 1,
            0.0,
            CHOOSE_NEXT,
        )


class Cascade:
    """The cascade over `total_steps` iterations. The options are those of the `Atlas` optimizer.

    Without noise in the cost, any rise is a real one, so `tolerance` is zero by default. The
    problems of a batch share the schedule, and so take their steps together.
    """

    def __init__(
        self,
        total_steps: int,
        lr: float = 0.03,
        probe_every: int | None = 10,
        min_radius: float = 0.1,
        tolerance: float = 0.0,
        lookahead: bool = False,
        lookahead_steps: int = 6,
        lookahead_alpha: float = 0.5,
    ) -> None:
        self.options: dict[str, Any] = {k: v for k, v in locals().items() if k != "self"}
        check_settings(self.options)
        self._step, self._averaged = 0, 0
        self._proposed: list[Moments] | None = None

    def propose(self, geometry: Any, active: Any) -> Tensor:
        """Return the next step of every problem. `geometry` is the run's `TorchGeometry`."""
        options, variables, field = self.options, geometry.variables, geometry.field
        here, steps = geometry.here(), geometry.cautious_steps()
        if not self._step:
            curvature = np.maximum(
                field("greatest_curvature"), field("grad_norm") / field("point_size")
            )
            self._unit = torch.as_tensor(
                np.where(curvature > 0, curvature / CURVATURE, 1.0), device="cpu"
            )
            self._trace, self._backoff = torch.zeros_like(self._unit), torch.ones_like(self._unit)
            self._moments = [_first_moments(s.space.x, variables.batch_dims) for s in steps]
            self._parts = Parts(variables.batch_dims)
            self._slow = here.x
        self._commit(field, torch.as_tensor(active, device="cpu"))
        due = options["lookahead"] and self._step % options["lookahead_steps"] == 0
        geometry.states["averaging"] = averaging = due and self._averaged < self._step
        if averaging:
            self._averaged = self._step
            return here.each("project", -here.each("difference", self._slow)) * (
                options["lookahead_alpha"] - 1
            )
        if due:
            self._slow = here.x
        self._step += 1
        if probe.is_due(self._step, options["probe_every"]):
            hutchinson = probe.Probe(steps, 0, self._step)
            images = variables.split(geometry.hessian(variables.join(hutchinson.vectors)))
            self._trace = probe.next_trace(hutchinson.estimate(images) / self._unit, self._trace)
        return variables.join(self._displacements(steps, variables.split(geometry.read(EGRAD))))

    def _displacements(self, steps: list[CautiousStep], egrads: list[Tensor]) -> list[Tensor]:
        """Return the masked step of each variable, within the radius."""
        options, parts = self.options, self._parts
        rule = cascade.Cascade(self._step, options["total_steps"], self._trace, parts)
        self._proposed, directions, squares = [dict(moments) for moments in self._moments], [], []
        for cautious, egrad, moments in zip(steps, egrads, self._proposed, strict=True):
            space, egrad = cautious.space, egrad / parts.spread(self._unit, egrad)
            covector = space.covector(egrad)
            update = rule.propose(space, space.sharp(covector), moments)
            directions.append(cautious.direction(update, egrad, covector))
            squares.append(parts.total(space.squared_norm(directions[-1])))
        rate = options["lr"] * cascade.cosine(self._step, options["total_steps"]) * self._backoff
        radius = probe.trust_radius(self._trace, options["probe_every"], options["min_radius"])
        rate = rate * cascade.clamp(rate * probe.total_on_host(squares).sqrt(), radius)
        return [direction * parts.spread(-rate, direction) for direction in directions]

    def _commit(self, field: Any, active: Tensor) -> None:
        """Keep or drop the moments of the last step, as Safe-Step decided."""
        if self._proposed is None:
            return
        # No backoff can save an uphill step. Its moments are kept, so that the momentum turns.
        kept = torch.as_tensor(field("accepted") | field("uphill"), device="cpu") & active
        following = safeguards.next_backoff(self._backoff, kept)
        self._backoff = torch.where(active, following, self._backoff)
        for moments, new in zip(self._moments, self._proposed, strict=True):
            for name, old in moments.items():
                moments[name] = torch.where(self._parts.spread(kept, old).bool(), new[name], old)
        self._proposed = None


def _first_moments(x: Tensor, batch_dims: int) -> Moments:
    moments = {name: torch.zeros_like(x) for name in cascade.Cascade.buffers}
    return moments | {"trust_ratio": x.real.new_zeros(x.shape[:batch_dims])}
