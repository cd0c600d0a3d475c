"""Atlas as a deterministic solver. The cascade runs in torch, and Safe-Step is a decision."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...atlas import cascade, probe, safeguards
from ...caution import CautiousStep, Parts
from ...caution import State as Moments
from ...problems.objective import PerProblem
from .vectors import TorchVectors

CURVATURE = 100.0
"""The cost is measured in units that give it about this curvature. The third phase's rate, from
0.1·lr downwards, is then a useful one, and no phase depends on the user's units."""


class Cascade:
    """The cascade over `total_steps` iterations. The options are those of the `Atlas` optimizer.

    Without noise in the cost, any rise is a real one, so `tolerance` is zero by default. The
    problems of a batch share the schedule, and so take their steps together. `hessian(vectors, v)`
    is the Riemannian Hessian's product.
    """

    def __init__(
        self,
        total_steps: int,
        hessian: Callable[[TorchVectors, Tensor], Tensor],
        lr: float = 0.03,
        probe_every: int | None = 10,
        min_radius: float = 0.1,
        tolerance: float = 0.0,
        lookahead: bool = False,
        lookahead_steps: int = 6,
        lookahead_alpha: float = 0.5,
    ) -> None:
        self.options: dict[str, Any] = {k: v for k, v in locals().items() if k != "self"}
        self._hessian = self.options.pop("hessian")
        self._step, self._averaged = 0, 0
        self._proposed: list[Moments] | None = None

    def propose(self, vectors: TorchVectors, active: PerProblem) -> Tensor:
        """Return the next step of every problem."""
        options, variables, states = self.options, vectors.variables, vectors.states
        here, steps = vectors.point, vectors.cautious_steps
        if not self._step:
            curvature = np.maximum(
                states["greatest_curvature"], states["norm"] / states["point_size"]
            )
            self._unit = torch.as_tensor(
                np.where(curvature > 0, curvature / CURVATURE, 1.0), device="cpu"
            )
            self._trace, self._backoff = torch.zeros_like(self._unit), torch.ones_like(self._unit)
            self._moments = [_first_moments(s.space.x, variables.batch_dims) for s in steps]
            self._parts = Parts(variables.batch_dims)
            self._slow = here.x
        self._commit(states, torch.as_tensor(active, device="cpu"))
        due = options["lookahead"] and self._step % options["lookahead_steps"] == 0
        states["averaging"] = averaging = due and self._averaged < self._step
        if averaging:
            self._averaged = self._step
            return here.project(-here.difference(self._slow)) * (options["lookahead_alpha"] - 1)
        if due:
            self._slow = here.x
        self._step += 1
        if probe.is_due(self._step, options["probe_every"]):
            hutchinson = probe.Probe(steps, 0, self._step)
            images = variables.split(self._hessian(vectors, variables.join(hutchinson.vectors)))
            self._trace = probe.next_trace(hutchinson.estimate(images) / self._unit, self._trace)
        return variables.join(self._displacements(steps, variables.split(vectors.egrad)))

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

    def _commit(self, states: Any, active: Tensor) -> None:
        """Keep or drop the moments of the last step, as Safe-Step decided."""
        if self._proposed is None:
            return
        # No backoff can save an uphill step. Its moments are kept, so that the momentum turns.
        kept = (
            torch.as_tensor((states["step_length"] > 0) | (states["slope"] >= 0), device="cpu")
            & active
        )
        following = safeguards.next_backoff(self._backoff, kept)
        self._backoff = torch.where(active, following, self._backoff)
        for moments, new in zip(self._moments, self._proposed, strict=True):
            for name, old in moments.items():
                moments[name] = torch.where(self._parts.spread(kept, old).bool(), new[name], old)
        self._proposed = None


def _first_moments(x: Tensor, batch_dims: int) -> Moments:
    moments = {name: torch.zeros_like(x) for name in cascade.Cascade.buffers}
    return moments | {"trust_ratio": x.real.new_zeros(x.shape[:batch_dims])}
