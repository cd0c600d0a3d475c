"""Atlas as a deterministic solver."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..atlas import cascade, probe, safeguards
from ..atlas.settings import check_settings
from .lanes import Lanes, dot, larger, pick, some, where
from .problem import Iterate, Secant
from .scales import Scales

CURVATURE = 100.0
"""The cost is measured in units that give it about this curvature. The third phase's rate, from
0.1·lr downwards, is then a useful one, and no phase depends on the user's units."""


class AtlasMethod:
    """The cascade over `total_steps` iterations. The options are those of the `Atlas` optimizer.

    Without noise in the cost, any rise is a real one, so `tolerance` is zero by default.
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
        self._options: dict[str, Any] = {k: v for k, v in locals().items() if k != "self"}
        check_settings(self._options)
        self._step = 0

    def _start(self, here: Iterate, scales: Scales) -> None:
        strength = larger(scales.stiff, here.grad_norm / scales.size)
        self._unit = torch.as_tensor(where(strength > 0, strength / CURVATURE, 1.0))
        self._trace, self._backoff = torch.zeros_like(self._unit), torch.ones_like(self._unit)
        self._moments = [cascade.first_moments(s.space.x, s.batch_dims) for s in here.steps]
        self._slow = here.x

    def step(self, here: Iterate, active: Lanes, scales: Scales) -> tuple[Iterate, Lanes]:
        if not self._step:
            self._start(here, scales)
        self._step += 1
        options, variables, step = self._options, here.variables, self._step
        if probe.is_due(step, options["probe_every"]):
            draw = probe.Probe(here.steps, 0, step)
            images = variables.split(
                here.hessian(scales.difference_step(1 / 2))(variables.join(draw.vectors))
            )
            self._trace = probe.next_trace(draw.estimate(images) / self._unit, self._trace)
        slots = [
            cascade.Slot(cautious, g / cascade.spread(self._unit, g), moments, options["lr"])
            for cautious, g, moments in zip(
                here.steps, variables.split(here.egrad), self._moments, strict=True
            )
        ]
        radius = probe.trust_radius(self._trace, options["probe_every"], options["min_radius"])
        proposal = cascade.propose(
            slots, step, options["total_steps"], self._trace, radius, self._backoff
        )
        v = variables.join(proposal.displacements)
        trial = here.along(v, where(active, 1.0, 0.0))
        by_slopes = (here.rise_by_slopes(trial, v) <= 0) | (options["tolerance"] > 0)
        by_cost = safeguards.is_acceptable(here.cost, trial.cost, options["tolerance"])
        accepted = active & where(abs(trial.cost - here.cost) <= scales.noise, by_slopes, by_cost)
        # No backoff can save an uphill step. Its moments are kept, so that the momentum turns.
        kept = accepted | (active & (dot(here.covector, v) >= 0))
        self._commit(torch.as_tensor(kept), torch.as_tensor(active), proposal.moments)
        there = here.merged(accepted, trial)
        if options["lookahead"] and step % options["lookahead_steps"] == 0 and some(accepted):
            x = variables.each(
                lambda space, slow: space.towards(slow, 1 - options["lookahead_alpha"]),
                there.spaces,
                self._slow,
            )
            averaged = there.problem.at(pick(accepted, x, there.x))
            there = there.merged(~np.isnan(averaged.cost), averaged)
            self._slow = pick(accepted, there.x, self._slow)
        return there, active & np.False_

    def _commit(self, accepted: Tensor, active: Tensor, proposed: list[cascade.Moments]) -> None:
        self._backoff = torch.where(
            active, safeguards.next_backoff(self._backoff, accepted), self._backoff
        )
        for moments, new in zip(self._moments, proposed, strict=True):
            for name, old in moments.items():
                moments[name] = torch.where(cascade.spread(accepted, old).bool(), new[name], old)

    def learn(self, secant: Secant) -> None:
        pass

    def forget(self, lanes: Lanes) -> None:
        if self._step:
            self._backoff = torch.where(torch.as_tensor(lanes), 1.0, self._backoff)
