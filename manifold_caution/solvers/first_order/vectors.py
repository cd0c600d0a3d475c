"""Serve a first-order run's requests in torch, with one wait for the device in each."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...caution import CautiousStep, Parts
from ...problems.objective import PerProblem
from ...problems.point import Point, on_host, wide
from ..arrays import choose, dot, like, norm, scaled
from ..landscape import Site
from .state import G_TRIAL, LBFGS, MOMENTUM, PAIRS, PRECONDITIONED, SUM, G, S, Y

CLIPPED = 1e-2
"""A bound has cut a step short if it has changed the step by this share. Curvature changes a short
step by less, and a long one may as well be treated as bent."""
ROUNDING_UNITS = 32
"""A retraction's own rounding can reach this many times ε."""


class TorchVectors:
    """The stored vectors of a batch, with its present and trial points."""

    def __init__(self, here: Site, states: Any, grams: np.ndarray, weights: np.ndarray) -> None:
        self.landscape, self.variables = here.landscape, here.landscape.variables
        self.point, self.egrad, self.best = here.point, here.egrad, here.x
        self._trial, self._trial_egrad = self.point, self.egrad
        shape, rows = self.variables.batch_shape, weights.shape[-1]
        self.states = states.reshape(shape)
        self._grams, self._weights = grams.reshape(*shape, rows, rows), weights.reshape(*shape, -1)
        self._gradient = self._trial_gradient = here.gradient
        self._stored = wide(here.x.new_zeros(0)).new_zeros(*shape, rows, self.variables.length)
        self._stored[..., G, :] = wide(here.gradient)
        self._direction = torch.zeros_like(here.x)

    @property
    def x(self) -> Tensor:
        return self.point.x

    @cached_property
    def cautious_steps(self) -> list[CautiousStep]:
        pairs = zip(self.point.spaces, self.variables.blocks, strict=True)
        parts = Parts(self.variables.batch_dims)
        return [CautiousStep(space, block.mask, parts) for space, block in pairs]

    def _report(self, chosen: PerProblem, **fields: PerProblem) -> None:
        for name, values in fields.items():
            np.copyto(self.states[name], values, where=chosen)

    def _in_use(self) -> Tensor:
        pairs = np.minimum(self.states["pairs"], self.states["memory"]).max()
        return self._stored[..., : PAIRS + 2 * pairs, :]

    def _combination(self, chosen: PerProblem) -> Tensor:
        stored = self._in_use()[..., G:, :]
        weights = self._weights[..., None, G : G + stored.shape[-2]]
        weights = like(np.where(chosen[..., None, None], weights, 0), stored)
        return (weights @ stored).squeeze(-2).to(self.x)

    def _store(self, chosen: PerProblem, row: int, v: Tensor) -> None:
        target = self._stored[..., row, :]
        target.copy_(choose(chosen, v.to(target), target))

    def follow(self, served: PerProblem) -> None:
        """Move, and keep the pairs, as the decisions have just asked."""
        states, stored = self.states, self._stored
        if (leaving := served & states["leaves_best"]).any():
            self.best = choose(leaving, self.x, self.best)
        if not (moving := served & states["moves"]).any():
            return
        x = choose(moving, self._trial.x, self.x)
        self.point = self._trial if x is self._trial.x else Point(self.variables, x)
        self.egrad = choose(moving, self._trial_egrad, self.egrad)
        self._gradient = choose(moving, self._trial_gradient, self._gradient)
        vars(self).pop("cautious_steps", None)
        self._store(moving, G, stored[..., G_TRIAL, :])
        slots = states["slot"] * moving
        if slots.ndim and len(problems := np.flatnonzero(slots)):
            places = np.stack([problems, slots[problems], slots[problems] + 1], 1)
            index = torch.from_numpy(places).to(stored.device, non_blocking=True)
            stored[index[:, :1], index[:, 1:]] = stored[index[:, 0], S : Y + 1]
        elif not slots.ndim and slots:
            stored[slots : slots + 2] = stored[S : Y + 1]

    def precondition(self, chosen: PerProblem, given: Callable[[Point, Tensor], Tensor]) -> None:
        v = given(self.point, self.point.face(self._combination(chosen), self.egrad))
        self._store(chosen, PRECONDITIONED, v.nan_to_num(0, 0, 0))
        stored = self._in_use()
        products = on_host(stored @ stored[..., PRECONDITIONED, :, None])[..., 0]
        row, column = self._grams[..., PRECONDITIONED, :], self._grams[..., PRECONDITIONED]
        for line in (row, column):
            np.copyto(line[..., : stored.shape[-2]], products, where=chosen[..., None])

    def combine(self, chosen: PerProblem) -> None:
        """Make the combination the direction, through the masks unless it is the steepest."""
        v, steepest = self._combination(chosen), self.states["is_steepest"][()]
        if (self.states["method"] == MOMENTUM).any():
            self._store(chosen, SUM, v)
        if not self.variables.is_masked or (steepest | ~chosen).all():
            d = self.point.face(v, self.egrad)
            return None if self._foresee(chosen, d) else self.direct(chosen, d, masked=np.False_)
        d = -self.variables.each(CautiousStep.direction, self.cautious_steps, -v, self.egrad)
        if (chosen & steepest).any():
            d = choose(steepest, self.point.face(v, self.egrad), d)
        return self.direct(chosen, d, masked=~steepest)

    def _foresee(self, chosen: PerProblem, d: Tensor) -> bool:
        """Report on L-BFGS's direction from the products at hand, if they suffice, without waiting.

        A projection keeps the slope, and only shortens a step that is within its limit already.
        """
        states, weights, grams = self.states, self._weights[..., G:], self._grams[..., G:, G:]
        is_plain = self.variables.orthonormal and not self.point.is_bounded
        products = np.matvec(grams, weights)
        length = np.sqrt(np.vecdot(weights, products))
        is_short = (
            (states["t"] == 1) & (length < states["point_size"] / 4) & ~states["preconditioned"]
        )
        if is_foreseen := bool(
            is_plain and (is_short & (states["method"] == LBFGS) | ~chosen).all()
        ):
            self._direction = choose(chosen, d, self._direction)
            self._report(chosen, slope=products[..., 0], length=length, kept=1.0)
        return is_foreseen

    def direct(self, chosen: PerProblem, d: Tensor, masked: PerProblem) -> None:
        self._direction = choose(chosen, d, self._direction)
        slope, square = dot(torch.stack([self._gradient, d]), d)
        length = np.sqrt(square) if self.variables.orthonormal else self.point.length(d)
        self._report(chosen, slope=slope, length=length, kept=1.0)
        steps = self.cautious_steps if masked.any() else []
        if counts := [step.counts for step in steps if step.counts is not None]:
            kept, voters = on_host(torch.stack(counts).sum(0))
            self._report(chosen & masked, kept=np.where(voters > 0, kept / voters, 1.0))

    def try_steps(self, chosen: PerProblem) -> None:
        here, t = self.point, self.states["t"][()]
        step = choose(chosen, scaled(t, self._direction))
        site = self.landscape.site(choose(chosen, here.retract(step), here.x))
        there, g, s = site.point, site.gradient, here.difference(site.x)
        self._trial, self._trial_egrad, self._trial_gradient = there, site.egrad, g
        y, clipped = g - self._gradient, np.False_
        if here.is_bounded:
            # The jump in g⊥ where a bound comes or goes is neither curvature nor noise.
            lost, whole, size = norm(torch.stack([s - step, step, here.x]))
            clipped = lost > CLIPPED * whole + ROUNDING_UNITS * self.landscape.cost.eps * size
            y = choose(clipped, there.face(y, site.egrad), y) if clipped.any() else y
        stored = self._in_use()
        trial = stored[..., :G, :].copy_(torch.stack([g, s, y], -2))
        others = here.velocity(step, there), there.pullback(site.egrad), there.magnitudes
        rest = wide(torch.stack([g, *others, site.egrad * there.x], -2))
        products = [(trial @ stored.mT).flatten(-2), (rest @ rest.mT).flatten(-2)]
        found, batch_shape = on_host(torch.cat(products, -1)), self.variables.batch_shape
        gram, of_rest = found[..., :-25].reshape(*batch_shape, G, -1), found[..., -25:]
        self._grams[..., :G, : gram.shape[-1]] = gram
        gradient_norm, length = np.sqrt(gram[..., G_TRIAL, G_TRIAL]), np.sqrt(gram[..., S, S])
        if not self.variables.orthonormal:
            gradient_norm, length = site.gradient_norm, here.length(s)
        egrad_norm, size, terms = np.sqrt(np.moveaxis(of_rest[..., 12::6], -1, 0))
        self._report(
            chosen,
            trial_cost=np.where(np.isfinite(site.cost + gradient_norm), site.cost, np.nan),
            trial_norm=gradient_norm,
            trial_slope=of_rest[..., 1] / t,
            trial_egrad_norm=egrad_norm,
            trial_terms=terms * self.variables.length**0.5,
            trial_size=size,
            trial_length=length,
            linear_change=gram[..., S, G],
            clipped=clipped,
        )
