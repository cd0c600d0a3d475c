"""Tests of a point that looks stationary: is the gradient the cost's, and is it a minimum?"""

import numpy as np
import torch
from torch import Tensor

from ..manifolds.linalg import Lanczos
from .lanes import Lanes, dot, larger, norm, pick, plus, scaled, smaller, some, to_host, where
from .problem import Iterate
from .scales import Scales


def telling_direction(here: Iterate) -> Tensor:
    """Return a tangent that is part random and part downhill, so that it has a slope to check."""
    downhill = where(here.grad_norm > 0, -0.5 / here.grad_norm, 0.0)
    return plus(-here.random_tangent(seed=1), downhill, here.gradient)


def probe(here: Iterate, lanes: Lanes, scales: Scales) -> tuple[Lanes, Lanes]:
    """Take a short step. Return the curvature met, and where the gradient contradicts the cost."""
    v = telling_direction(here)
    h = where(lanes, scales.difference_step(1 / 3), 0.0)
    trial = here.along(v, h)
    for _ in range(2):
        outside = lanes & np.isnan(trial.cost)
        if some(outside):  # the cost's domain ends nearby
            h = where(outside, h / 100, h)
            trial = here.along(v, h)
    secant = trial.since(here)
    excess = _contradiction(here, trial, scales)
    wrong = lanes & (abs(excess) > 0)
    if some(wrong):
        # A wrong slope's error grows with the step, over three lengths in a row. Noise does not.
        third, triple, ninefold = (
            _contradiction(here, here.along(v, where(wrong, factor * h, 0.0)), scales)
            for factor in (1 / 3, 3, 9)
        )
        shrinks = (third / excess > 0) & (third / excess < 0.5)
        wrong = wrong & (triple / excess > 2) & (shrinks | (ninefold / triple > 2))
    return np.sqrt(secant.yy) / secant.length, wrong


def _contradiction(here: Iterate, there: Iterate, scales: Scales) -> Lanes:
    """Return how far the change in cost lies outside what the slopes at the two ends allow."""
    chord, rise = there.x - here.x, there.cost - here.cost
    first, last = dot(here.egrad, chord), dot(there.egrad, chord)
    slack = 0.05 * (abs(first) + abs(last)) + 4 * scales.worst_noise
    above, below = rise - larger(first, last) - slack, rise - smaller(first, last) + slack
    return where(rise != 0, where(above > 0, above, smaller(below, 0.0)), np.float64(0))


def escape(here: Iterate, lanes: Lanes, scales: Scales, steps: int) -> tuple[Iterate, Lanes]:
    """Look for negative curvature, and leave along it. Return the point, and who has left."""
    found = _least_curvature(here, lanes, scales, steps)
    if found is None:
        return here, lanes & False
    bent, v = found
    length = here.length(v)
    v, bent = scaled(1 / length, v), bent / (length * length)
    v = scaled(where(dot(here.covector, v) > 0, -1.0, 1.0), v)
    # On a bound that the gradient does not press, only one way may be open.
    forward, backward = -here.project(-v), -here.project(v)
    v = pick(norm(backward) > 1.01 * norm(forward), backward, forward)
    pending = lanes & (bent < -_resolution(scales) * scales.stiff)
    left, t = pending, scales.size / 2
    for _ in range(8):
        if not some(pending):
            break
        trial = here.along(v, where(left, t, 0.0))
        rise = trial.cost - here.cost
        by_slopes = t * here.rise_by_slopes(trial, v)
        promised = bent * t * t / 2
        # Only a real decrease counts, so a wrong estimate of the curvature does no harm.
        seen = where((rise <= 0) & (rise >= -scales.noise), by_slopes, rise)
        rounding = t * (scales.gradient_noise + scales.eps * scales.stiff * scales.size)
        pending = pending & ~((seen <= promised / 4) & (-promised > 10 * rounding))
        t = where(pending, t / 4, t)
    left = left & ~pending
    return here.merged(left, trial) if some(left) else here, left


def _resolution(scales: Scales) -> float:
    """Return the least relative curvature that differences can tell from a symmetry's zero."""
    return 4 * scales.eps**0.5


def _least_curvature(
    here: Iterate, lanes: Lanes, scales: Scales, steps: int
) -> tuple[Lanes, Tensor] | None:
    """Return the least curvature seen, per unit Euclidean norm, and where. None if not negative."""
    hessian = here.hessian(scales.difference_step(1 / 2), autograd=False)
    unit = where(scales.stiff > 0, scales.stiff, np.float64(1))

    def operator(v: Tensor) -> Tensor:
        image = scaled(1 / unit, hessian(here.face(v)))
        return pick(lanes, image, torch.zeros_like(image)) if some(~lanes) else image

    lanczos = Lanczos(operator, here.random_tangent(seed=2))
    steps = min(steps, 2 * here.variables.length)  # rounding makes n steps too few
    while len(lanczos) < steps:
        lanczos.extend(min(40, steps - len(lanczos)))
        shifted = lanczos.projected()
        shifted.diagonal(dim1=-2, dim2=-1).add_(_resolution(scales))
        indefinite = torch.linalg.cholesky_ex(shifted).info.any()
        if indefinite and not here.variables.lanes:
            break
    if not indefinite:
        return None
    value, vector, _ = lanczos.ritz(0)
    return to_host(value) * unit, here.face(vector)
