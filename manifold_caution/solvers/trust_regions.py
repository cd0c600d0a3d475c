"""Trust regions with truncated conjugate gradients (Absil, Baker and Gallivan)."""

from numbers import Integral

import numpy as np
import torch
from torch import Tensor

from .._arguments import require
from .lanes import Lanes, dot, larger, norm, pick, plus, smaller, some, where
from .problem import Iterate, Secant
from .scales import Scales


class TrustRegions:
    def __init__(self, max_inner: int = 1000) -> None:
        fits = isinstance(max_inner, Integral) and max_inner >= 1
        require(fits, "max_inner", max_inner, "a positive integer")
        self._max_inner = max_inner
        self._radius: Lanes = np.float64("nan")
        self._steepest: Lanes = 0.0

    def step(self, here: Iterate, active: Lanes, scales: Scales) -> tuple[Iterate, Lanes]:
        if some(np.isnan(self._radius)):
            # The radius is in the preconditioner's norm, whose units are the user's.
            units = np.sqrt(dot(here.covector, here.uphill)) / here.length(here.uphill)
            self._radius = where(np.isnan(self._radius), units * scales.size / 8, self._radius)
        self._steepest = larger(here.grad_norm, self._steepest)
        step, promised, reach, at_boundary = self._solve_model(here, active, scales)
        trial = here.along(step, where(active, 1.0, 0.0))
        gained = here.cost - trial.cost
        # Near the optimum both parts of the ratio are rounding, which must not shrink the radius.
        cushion = 1e3 * scales.eps * abs(here.cost)
        blind = (abs(gained) <= scales.noise) | (abs(gained) + promised <= cushion)
        gained = where(blind, -here.rise_by_slopes(trial, step), gained)
        ratio = where(gained > 0, (gained + cushion) / (promised + cushion), 0.0)
        grown = where((ratio > 0.75) & at_boundary, 2 * self._radius, self._radius)
        self._radius = where(active, where(ratio >= 0.25, grown, reach / 4), self._radius)
        accepted = active & (ratio > 0.1)
        stuck = active & ~(norm(trial.x - here.x) > 2 * scales.eps * here.x_norm)
        return here.merged(accepted, trial), stuck

    def _solve_model(
        self, here: Iterate, active: Lanes, scales: Scales
    ) -> tuple[Tensor, Lanes, Lanes, Lanes]:
        """Return a step, the decrease that it promises, its norm, and if that is the radius."""
        hessian, radius2 = here.hessian(scales.difference_step(1 / 2)), self._radius * self._radius
        step, residual, d = torch.zeros_like(here.x), here.covector, -here.uphill
        rz = -dot(residual, d)
        # Superlinear convergence needs a residual that falls faster than the gradient.
        accuracy = smaller(np.sqrt(here.grad_norm / self._steepest), 0.1)
        enough = smaller(larger(scales.goal / 2, scales.gradient_noise) / here.grad_norm, 0.5)
        target = rz * larger(accuracy, enough) ** 2
        # ⟨step, step⟩, ⟨step, d⟩ and ⟨d, d⟩ in the preconditioner's norm.
        ss, sd, dd = 0 * rz, 0 * rz, rz
        running, at_boundary, promised = active & (rz > 0), np.False_, 0 * rz
        for _ in range(self._max_inner):
            d = pick(running, d, torch.zeros_like(d)) if some(~running) else d
            image = hessian(d)
            curvature = dot(d, image)
            t = rz / curvature
            leaves = running & ~((curvature > 0) & (ss + 2 * t * sd + t * t * dd < radius2))
            t = where(leaves, (np.sqrt(sd * sd + dd * (radius2 - ss)) - sd) / dd, t)
            t = where(running & (abs(t) < np.inf), t, 0.0)
            step, ss = plus(step, t, d), where(running, ss + 2 * t * sd + t * t * dd, ss)
            promised = promised + t * (rz - t * where(curvature == curvature, curvature, 0.0) / 2)
            at_boundary, running = at_boundary | leaves, running & ~leaves
            if not some(running):
                break
            residual = pick(running, plus(residual, t, image), residual)
            z = here.precondition(residual)
            rz, previous = dot(residual, z), rz
            running = running & (rz > target)
            if not some(running):
                break
            beta = where(running, rz / previous, 0.0)
            # Rounding leaves the tangent space, and the Hessian means nothing outside it.
            d = here.project(plus(-z, beta, d))
            sd, dd = beta * (sd + t * dd), rz + beta * beta * dd
        return step, promised, np.sqrt(ss), at_boundary

    def learn(self, secant: Secant) -> None:
        pass

    def forget(self, lanes: Lanes) -> None:
        self._radius = where(lanes, np.float64("nan"), self._radius)
