"""Atlas's cascade: condition the gradient, propose an update by phase, mask it and clamp it.

Nothing here changes its arguments, so a rollback only has to drop the result.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..caution import CautiousStep
from ..manifolds.linalg import dot, from_real_view, nonzero, real_view, total

Moments = dict[str, Tensor]

MOMENTS = ("exp_avg", "exp_avg_sq", "sum_sq", "trust_ratio")

EPS = 1e-8
"""Added to each divisor, as in Adam."""
SMALLEST_WEIGHT = 1e-3
"""Stands in for smaller weights in the clip and the trust ratio, or a zero start would freeze."""
MAX_LAG = 3.0
"""How far the running trust ratio may exceed the present one. Where the gradient passes close to
zero it soars, and would then throw a converged run away from its optimum."""


class Inputs(NamedTuple):
    """What the cascade needs to know of one tensor."""

    cautious: CautiousStep
    grad: Tensor
    moments: Mapping[str, Tensor]
    lr: float


class Proposal(NamedTuple):
    displacements: list[Tensor]
    """The tangent step of each tensor."""
    moments: list[Moments]
    clamp: Tensor
    """The factor, at most 1, by which the radius has shortened each problem's step."""


def phase(step: int, total_steps: int) -> int:
    """Return 1, 2 or 3 for a step that is counted from 1."""
    return 1 + (5 * step >= total_steps) + (5 * step >= 4 * total_steps)


def cosine(step: int, total_steps: int) -> float:
    """Return the share of the learning rate. The last step's holds from then on."""
    return (1 + math.cos(math.pi * (min(step, total_steps) - 1) / total_steps)) / 2


def first_moments(x: Tensor, batch_dims: int = 0) -> Moments:
    moments = {name: torch.zeros_like(x) for name in MOMENTS[:-1]}
    return moments | {"trust_ratio": x.real.new_zeros(x.shape[:batch_dims])}


def condition(g: Tensor, theta: Tensor, ndim: int, centre: bool = True) -> Tensor:
    """Centre the real gradient `g`, and clip it at the median of the weights (AGC2)."""
    n = g.shape[g.ndim - ndim :].numel()
    mean, energy = total(g, ndim) / n, dot(g, g, ndim)
    # Always centring would freeze each tensor's sum, and every scalar. So it is skipped when the
    # mean holds over half of the energy, which ordinary training never comes near.
    mean = mean * (mean.square() * (2 * n) <= energy) if centre else 0 * mean
    length = nonzero(energy - n * mean.square()).sqrt()
    weights = theta.abs().reshape(*g.shape[: g.ndim - ndim], n)
    median = weights.median(-1).values if weights.ndim > 1 else weights.median()
    limit = median.reshape(mean.shape).clamp_min(SMALLEST_WEIGHT) * math.sqrt(n)
    return (g - mean).mul_((limit / length).clamp_max(1))


def update_rule(
    stage: int, step: int, g: Tensor, theta: Tensor, old: Moments, trace: Tensor, ndim: int
) -> tuple[Tensor, Moments]:
    """Return a phase's update before its learning rate, and the new moments. All are real.

    The averages decay at Adam's usual rates, 0.9 and 0.999.
    """
    new = old | {"exp_avg_sq": (old["exp_avg_sq"] * 0.999).addcmul_(g, g, value=0.001)}
    if stage == 1:  # AdaGrad with momentum
        m, v = g.add(old["exp_avg"], alpha=0.9), old["sum_sq"].addcmul(g, g)
        return m / v.sqrt().add_(EPS), new | {"exp_avg": m, "sum_sq": v}
    m = new["exp_avg"] = old["exp_avg"].lerp(g, 0.1)
    if stage == 3:  # Nesterov
        return g.add(m, alpha=0.9), new
    # The rectified step, scaled by a running ratio to about the size of the weights.
    u = m / (new["exp_avg_sq"] / (1 - 0.999**step)).sqrt_().add_(trace + EPS)
    smallest = SMALLEST_WEIGHT * math.sqrt(g.shape[g.ndim - ndim :].numel())
    length = dot(u, u, ndim).sqrt()
    ratio = dot(theta, theta, ndim).sqrt().clamp_min(smallest) / (length + EPS)
    last = old["trust_ratio"].reshape(ratio.shape)
    tau = torch.where(last > 0, last.lerp(ratio, 0.1), ratio).clamp_max(MAX_LAG * ratio)
    tau = torch.where(length > 0, tau, last)  # a zero update would leave it at 1 / ε
    return u.mul_(tau), new | {"trust_ratio": tau.reshape(old["trust_ratio"].shape)}


def propose(
    inputs: Sequence[Inputs],
    step: int,
    total_steps: int,
    trace: Tensor,
    radius: Tensor,
    backoff: Tensor,
) -> Proposal:
    """Return one step for all the tensors. `trace`, `radius` and `backoff` are for each problem."""
    directions, moments, square = [], [], torch.zeros_like(trace)
    stage, share = phase(step, total_steps), cosine(step, total_steps)
    for cautious, grad, old, lr in inputs:
        space, covector = cautious.space, cautious.space.covector(grad)
        update, new = _propose_in(cautious, covector, old, stage, step, trace)
        moments.append(new)
        # The mask compares with the true gradient: the centred one can point uphill.
        directions.append(cautious.direction(update, grad, covector))
        length = per_problem(space.squared_norm(directions[-1]), cautious.batch_dims)
        square = square + (lr * share) ** 2 * length.to(square.device).to(square.dtype)
    # The clamp comes after the mask, whose α can lengthen a step a thousandfold.
    clamp = (radius / (backoff * square.sqrt() + EPS)).clamp_max(1)
    factor = clamp * backoff * -share
    steps = [d * spread(factor * given.lr, d) for d, given in zip(directions, inputs, strict=True)]
    return Proposal(steps, moments, clamp)


def _propose_in(
    cautious: CautiousStep,
    covector: Tensor,
    old: Mapping[str, Tensor],
    stage: int,
    step: int,
    trace: Tensor,
) -> tuple[Tensor, Moments]:
    """Run the update rule on the real coordinates that a tangent space uses."""
    space = cautious.space

    def real(c: Tensor) -> Tensor:
        return real_view(space.used(c))

    def whole(c: Tensor) -> Tensor:
        return space.padded(from_real_view(c, covector))

    g, theta = real(space.sharp(covector)), real(space.magnitudes)
    ndim = g.ndim - cautious.batch_dims
    tensors = {name: real(old[name]) for name in MOMENTS[:-1]} | {"trust_ratio": old["trust_ratio"]}
    # Without a frame the centred gradient can point uphill, and the mask would stop it for good.
    g = condition(g, theta, ndim, centre=space.manifold.has_frame)
    update, new = update_rule(stage, step, g, theta, tensors, spread(trace, g), ndim)
    moments = {name: whole(new[name]) for name in MOMENTS[:-1]} | {
        "trust_ratio": new["trust_ratio"]
    }
    if stage == 3:
        return whole(update), moments
    return space.adapted(whole(update), moments["sum_sq" if stage == 1 else "exp_avg_sq"]), moments


def per_problem(terms: Tensor, batch_dims: int) -> Tensor:
    """Sum over all but the problems' axes."""
    return total(terms, terms.ndim - batch_dims).reshape(terms.shape[:batch_dims])


def spread(values: Tensor, like: Tensor) -> Tensor:
    """Shape one number for each problem so that it broadcasts against `like`."""
    values = values.to(like.real.dtype)
    if not values.ndim:
        return values  # which torch takes as a plain number, on any device
    return values.to(like.device).reshape(*values.shape, *[1] * (like.ndim - values.ndim))
