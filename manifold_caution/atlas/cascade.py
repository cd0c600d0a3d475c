"""Atlas's cascade: condition the gradient, propose an update by phase, and clamp the step."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from ..caution import Parts, Rule, State
from ..manifolds import TangentSpace
from ..manifolds.linalg import from_real_view, nonzero, real_view

EPS = 1e-8
"""Added to each divisor, as in Adam."""
SMALLEST_WEIGHT = 1e-3
"""Stands in for smaller weights in the clip and the trust ratio, or a zero start would freeze."""
MAX_LAG = 3.0
"""How far the running trust ratio may exceed the present one. Where the gradient passes close to
zero it soars, and would then throw a converged run away from its optimum."""


def phase(step: int, total_steps: int) -> int:
    """Return 1, 2 or 3 for a step that is counted from 1."""
    return 1 + (5 * step >= total_steps) + (5 * step >= 4 * total_steps)


def cosine(step: int, total_steps: int) -> float:
    """Return the share of the learning rate. The last step's holds from then on."""
    return (1 + math.cos(math.pi * (min(step, total_steps) - 1) / total_steps)) / 2


def clamp(length: Tensor, radius: Tensor) -> Tensor:
    """Return the factor, at most 1, that shortens a step to the radius.

    It comes after the mask, whose α can lengthen a step a thousandfold.
    """
    return (radius / (length + EPS)).clamp_max(1)


@dataclass
class Cascade(Rule):
    """The rule of one step. It replaces the state's tensors, so a rollback only has to drop them.

    The averages decay at Adam's usual rates, 0.9 and 0.999. The mask is to compare the update with
    the true gradient, since the centred one can point uphill.
    """

    step: int
    total_steps: int
    trace: Tensor
    parts: Parts

    buffers = ("exp_avg", "exp_avg_sq", "sum_sq")
    scalars = ("trust_ratio",)
    counts_steps = False

    def propose(self, space: TangentSpace, grad: Tensor, state: State) -> Tensor:
        def real(c: Tensor) -> Tensor:
            return real_view(space.used(c))

        def whole(c: Tensor) -> Tensor:
            return space.padded(from_real_view(c, grad))

        theta, stage = real(space.magnitudes), phase(self.step, self.total_steps)
        # Without a frame the centred gradient can climb, and the mask would stop it for good.
        g = self._conditioned(real(grad), theta, centre=space.manifold.has_frame)
        m, r = real(state["exp_avg"]), real(state["exp_avg_sq"])
        r = (r * 0.999).addcmul_(g, g, value=0.001)
        m = g.add(m, alpha=0.9) if stage == 1 else m.lerp(g, 0.1)
        state["exp_avg"], state["exp_avg_sq"] = whole(m), whole(r)
        if stage == 1:  # AdaGrad with momentum
            v = real(state["sum_sq"]).addcmul(g, g)
            state["sum_sq"] = whole(v)
            return space.adapted(whole(m / v.sqrt().add_(EPS)), state["sum_sq"])
        if stage == 2:
            return space.adapted(whole(self._rectified(m, r, theta, state)), state["exp_avg_sq"])
        return whole(g.add(m, alpha=0.9))  # Nesterov

    def _conditioned(self, g: Tensor, theta: Tensor, centre: bool) -> Tensor:
        """Centre the real gradient `g`, and clip it at the median of the weights (AGC2)."""
        parts = self.parts
        n = parts.size(g)
        mean, energy = parts.total(g) / n, parts.total(g * g)
        # Always centring would freeze each tensor's sum, and every scalar. So it is skipped when
        # the mean holds over half of the energy, which ordinary training never comes near.
        mean = mean * (mean.square() * (2 * n) <= energy) if centre else 0 * mean
        length = nonzero(energy - n * mean.square()).sqrt()
        limit = parts.median(theta.abs()).clamp_min(SMALLEST_WEIGHT) * n**0.5
        return (g - parts.spread(mean, g)).mul_(parts.spread((limit / length).clamp_max(1), g))

    def _rectified(self, m: Tensor, r: Tensor, theta: Tensor, state: State) -> Tensor:
        """Return the rectified step, scaled by a running ratio to about the size of the weights."""
        parts, last = self.parts, state["trust_ratio"]
        u = m / (r / (1 - 0.999**self.step)).sqrt_().add_(parts.spread(self.trace + EPS, m))
        length, smallest = parts.total(u * u).sqrt(), SMALLEST_WEIGHT * parts.size(u) ** 0.5
        ratio = parts.total(theta * theta).sqrt().clamp_min(smallest) / (length + EPS)
        tau = torch.where(last > 0, last.lerp(ratio, 0.1), ratio).clamp_max(MAX_LAG * ratio)
        # A zero update would leave it at 1 / ε.
        tau = state["trust_ratio"] = torch.where(length > 0, tau, last)
        return u.mul_(parts.spread(tau, u))
