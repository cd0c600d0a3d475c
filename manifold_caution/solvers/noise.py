"""Measure the noise in the cost and the gradient, after Moré and Wild (2011).

It is their spread over a few points that differ from x in the last digits. So it takes in both the
rounding inside the cost, and the fact that x itself cannot be placed more finely.
"""

import numpy as np

from .state import NOISE_DIRECTION, PERTURBATION, D, P, State, Vectors, Y, ask
from .vectors import dot, randomize

SAMPLES = 4
"""Four give a root mean square to within about a third, which the stopping test's margins cover."""
PERTURBATION_UNITS = 4
"""Each entry of x is changed by up to this many times ε, so that most round to another number."""


def begin_noise(s: State, w: Vectors, return_stage: int) -> None:
    """Measure `slope_noise` too: that of the slope along P."""
    s.cost_noise, s.gradient_noise, s.slope_noise, s.resolution = 0.0, 0.0, 0.0, 0.0
    s.samples, s.return_stage = 0, return_stage
    _perturb(s, w)


def _perturb(s: State, w: Vectors) -> None:
    randomize(w, D, 10 + s.samples)
    ask(s, PERTURBATION, NOISE_DIRECTION)


def add_sample(s: State, w: Vectors) -> None:
    if not np.isnan(s.trial_cost):
        # Each is a root mean square.
        share = 1 / np.sqrt(SAMPLES)
        s.cost_noise = np.hypot(s.cost_noise, share * (s.trial_cost - s.cost))
        s.gradient_noise = np.hypot(s.gradient_noise, share * np.sqrt(dot(w, Y, Y)))
        s.slope_noise = np.hypot(s.slope_noise, share * dot(w, Y, P))
    s.resolution = max(s.resolution, s.trial_step_length)
    s.samples += 1
    if s.samples < SAMPLES:
        _perturb(s, w)
        return
    # Two errors may not vary over so small a change: that of finite differences, and the rounding
    # that is left when the projection subtracts the gradient's normal part.
    s.gradient_noise = max(s.gradient_noise, s.gradient_error, s.eps * s.egrad_norm)
    s.slope_noise = max(s.slope_noise, s.gradient_error * np.sqrt(dot(w, P, P) / s.dimension))
    s.stage = s.return_stage
