"""Derivatives by finite differences, at points of the manifold only."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..manifolds.linalg import seeded_normal
from .point import Point, on_host
from .variables import Variables

Array = np.ndarray

SCHEMES = ("2-point", "3-point")
WIDEST = 1 / 32
"""The longest step, as a share of a coordinate's scale. Truncation errs by its square."""
FORWARD_ERROR = 1e-4
"""Forward differences give way to central ones, for good, once they err by this share of the
gradient. Gill, Murray and Wright (1981) advise such a switch near a solution."""
SMALLEST = 1e-24
"""The smallest unit that a flat variable is taken to have. Physical constants come near it."""
LEAST_UNITS = 256
"""The shortest step, in units of the last place of x."""
FAR_ORIGIN = 100
"""In an entry's own units."""
RETUNE = 8
"""Steps are chosen again once any is this many times off the best."""
RETUNINGS = 8
"""The most passes over the steps. Each takes the cube root of what a step is off by."""


class Limits(NamedTuple):
    """What is known of each coordinate, as shares of its scale, which if flat is max(|x|, 1)."""

    shortest: Array
    widest: Array
    first: Array
    """The step to try first."""
    least_length: Array
    """The least on which a function is taken to vary. A flat entry has none without a unit."""

    @classmethod
    def at(cls, point: Point, eps: float, units: Array | None = None) -> "Limits":
        """`units` are those of the flat entries, where they have been measured."""
        blocks, x = point.variables.blocks, abs(on_host(point.x))
        flags = [space.has_length_scale for space in point.spaces]
        is_scaled = np.repeat(flags, [block.length for block in blocks])
        is_scaled[point.variables.flat] = False
        scale = np.maximum(x, 1)
        size = np.where(is_scaled, 1, np.maximum(x, SMALLEST) / scale)
        reach = np.where(is_scaled, 1, np.maximum(x, 1 if units is None else units) / scale)
        known = 0 if units is None else np.minimum(units / scale, reach)
        first = eps ** (1 / 3) * np.where(x > 0, size, reach)
        return cls(
            LEAST_UNITS * eps * size, WIDEST * reach, first, np.where(is_scaled, 1, known / 100)
        )


class Stencil:
    """Where to evaluate around a point: for each coordinate, a `share` of its scale away."""

    def __init__(self, point: Point, share: Tensor) -> None:
        self.point, variables, steps, inward = point, point.variables, [], []
        for space, part in zip(self.point.spaces, variables.split(share), strict=True):
            step, shift = space.stencil(part.real)
            if not space.has_length_scale:  # a power of two is added to x without rounding
                exact = step.log2().floor().exp2() / step
                step, shift = space.stencil(part.real * exact.nan_to_num(1.0))
            steps.append(step * (1 + 1j) if space.x.is_complex() else step)
            inward.append(0 * space.x if shift is None else shift)
        self.steps, self.inward = variables.join(steps), variables.join(inward)
        self.one_sided = any(space.stencil(1.0)[1] is not None for space in self.point.spaces)

    def neighbour(self, v: Tensor) -> Tensor:
        return self.point.neighbour(v)

    def along(
        self,
        value: Callable[[Tensor], Any],
        centre: Any,
        v: Tensor,
        forward: bool,
        step_scale: float = 1,
    ) -> Any:
        """Return the first and the second difference along `v`, with the `base` still in them."""
        v = (v + self.inward) * step_scale
        near = value(self.neighbour(v)) - centre
        if forward:
            return np.array([near, 0 * near])
        far = value(self.neighbour(2 * v if self.one_sided else -v)) - centre
        if self.one_sided:
            return np.array([2 * near - far / 2, far - 2 * near])
        return np.array([(near - far) / 2, near + far])

    def base(self, value: Callable[[Tensor], Any], centre: Any, forward: bool) -> Any:
        """Return the part of each difference that is due to the shift inward."""
        return self.along(value, centre, 0 * self.inward, forward) if self.one_sided else 0.0

    def differences(self, value: Callable[[Tensor], Any], centre: Any, forward: bool) -> Any:
        """Return the first and the second differences, with the coordinates on a last axis."""
        base, columns = self.base(value, centre, forward), []
        for i in range(self.steps.shape[-1]):
            v = torch.zeros_like(self.steps)
            v[..., i] = self.steps[..., i]
            columns.append(self.along(value, centre, v, forward) - base)
        return np.stack(columns, -1)

    def gradient(self, rises: np.ndarray) -> Tensor:
        slopes = torch.from_numpy(rises).to(self.steps) / self.steps
        return self.point.pushforward(torch.where(self.steps > 0, slopes, 0))


class Differences:
    """Gradients of a function, with steps that suit its noise and each coordinate's scale.

    Attributes:
        noise: The function's noise, as last measured.
        units: Those of the flat entries, once a solver has measured them.
        errors: What this leaves in each coordinate of the last gradient.
    """

    def __init__(self, variables: Variables, scheme: str = "3-point") -> None:
        self._variables, self._forward = variables, scheme == "2-point"
        self._share: np.ndarray | None = None
        self._curvature: Any = 0.0
        self.units: np.ndarray | None = None
        self._measured_at: Any = np.nan
        self.noise: Any = np.zeros(variables.batch_shape)
        self.errors = np.zeros((*variables.batch_shape, variables.length))

    def gradient(
        self, value: Callable[[Tensor], Any], x: Tensor, eps: float, centre: Any = None
    ) -> Tensor:
        """Return a Euclidean gradient of `value` at `x`, where its value is `centre`."""
        centre = value(x) if centre is None else centre
        ratio = abs(centre / self._measured_at)
        stale = not np.all((ratio > 1e-2) & (ratio < 1e2) | (centre == self._measured_at))
        if stale:
            self.noise = measure_noise(value, Point(self._variables, x), eps, centre, self.noise)
            self._measured_at = centre
        noise = np.maximum(self.noise, eps * abs(centre))[..., None]
        if self._share is None:
            self._share = Limits.at(Point(self._variables, x), eps).first
        if stale or not self._forward:
            stencil, rises = self._central(value, x, eps, centre, noise)
        if self._forward:
            # Here the error is 2·noise / h + curvature·h / 2.
            share = np.clip(
                2 * np.sqrt(noise / self._curvature), eps**0.5 * self._share, self._share
            )
            stencil = self._stencil(x, np.where(share > 0, share, self._share))
            rises, noise = stencil.differences(value, centre, forward=True)[0], 4 * noise
        steps = on_host(stencil.steps)
        errors = np.where(steps > 0, noise / steps, 0) * (4 if stencil.one_sided else 1)
        self.errors = np.nan_to_num(errors)
        if self._forward:
            slope = np.linalg.norm(np.where(steps > 0, rises / steps, 0), axis=-1)
            if np.any(np.linalg.norm(self.errors, axis=-1) > FORWARD_ERROR * slope):
                self._forward = False
                return self.gradient(value, x, eps, centre)
        return stencil.gradient(rises)

    def _stencil(self, x: Tensor, share: np.ndarray) -> Stencil:
        return Stencil(Point(self._variables, x), torch.from_numpy(share).to(x))

    def _central(
        self, value: Callable, x: Tensor, eps: float, centre: Any, noise: np.ndarray
    ) -> tuple[Stencil, np.ndarray]:
        point = Point(self._variables, x)
        limits = Limits.at(point, eps, self.units)
        for _ in range(RETUNINGS):
            share = self._share
            assert share is not None
            stencil = self._stencil(x, share)
            rises, seconds = stencil.differences(value, centre, forward=False)
            best, self._curvature = retuned(share, limits, rises, seconds, noise, eps)
            self._share = np.where(np.isfinite(centre)[..., None], best, share)
            if (self._share == share).all():
                break
        return stencil, rises


def retuned(
    share: Array, limits: Limits, rises: Array, seconds: Array, noise: Array, eps: float
) -> tuple[Array, Array]:
    """Return better steps where those that gave these differences are far off, and the curvature.

    All are in units of each coordinate's scale.
    """
    seen = np.maximum(noise, eps * (abs(rises) + abs(seconds)))
    slope, curvature = abs(rises) / share, np.maximum(abs(seconds), seen) / share**2
    # The curvature is taken to change over the length in which it would change the slope, or the
    # function, altogether.
    length = np.fmax(slope / curvature, np.sqrt(seen / eps / curvature))
    length = np.clip(length, limits.least_length, limits.widest / WIDEST)
    # The error noise / h + third·h² / 6 is least at this step.
    best = np.cbrt(3 * seen / np.maximum(curvature / length, slope))
    # Near a cost of zero the noise is less at the centre than beside it, and would allow any step.
    best = np.maximum(best, eps**0.4 * length)
    best = np.where(np.isfinite(rises), np.where(best > 0, best, share), share / 1e3)
    best = np.clip(best, limits.shortest, limits.widest)
    return np.where(abs(np.log(best / share)) > np.log(RETUNE), best, share), curvature


def measure_noise(
    value: Callable, point: Point, eps: float, centre: Any, known: Any, is_vector: bool = False
) -> Any:
    """Read each value's noise off a table of differences along a line (Moré and Wild, 2011).

    Where the table shows nothing, the noise that was `known` is returned. Longer lines are tried
    until it shows something: for each value, or for half of those of a vector that are not zero.
    The others may be flat up to a kink, which a long line would take for noise.
    """
    x, least = point.x, Limits.at(point, eps).shortest
    # Such fractions are exact, and seldom so alike that two coordinates move in step.
    draw = seeded_normal(x, seed=4)
    direction = draw.sign() * (16 + (1e3 * draw.abs()).floor() % 16) / 32
    unknown, growth = np.isfinite(centre), 1.0
    spared = (centre != 0).sum() / 2 if is_vector else 0
    while growth == 1 or (unknown.sum() > spared and growth * least.min() < WIDEST):
        stencil = Stencil(point, torch.from_numpy(np.minimum(growth * least, WIDEST)).to(x))
        v = stencil.steps * (direction.abs() if stencil.one_sided else direction) + stencil.inward
        values = np.array([centre, *(value(stencil.neighbour(k * v)) for k in range(1, 7))])
        # Values that are mostly equal say that the points are too close to show the noise.
        varies = unknown & ((np.diff(values, axis=0) != 0).sum(0) > 3)
        # A fourth difference has 70 times the variance of one value.
        found = np.hypot.reduce(np.diff(values, 4, axis=0)) / np.sqrt(3 * 70)
        known = np.where(unknown & (varies | (found > 0)) & np.isfinite(found), found, known)
        unknown, growth = unknown & ~varies & ((centre != 0) | (not is_vector)), growth * 100
    return known


def shares_of_units(variables: Variables, x: Tensor, units: Tensor) -> Tensor:
    """Return the share of each coordinate's scale on which to base a difference.

    A flat entry far from its origin is placed less finely, and so needs a step of more units.
    """
    shares, flat = torch.ones_like(x), variables.flat
    size, unit = x[..., flat].abs(), units[..., flat]
    shares[..., flat] = unit * (size / unit).clamp_min(1) ** (1 / 3) / size.clamp_min(1)
    return shares


def jacobian(
    values: Callable[[Tensor], Tensor], variables: Variables, x: Tensor, eps: float, units: Tensor
) -> Tensor:
    """Return the Euclidean gradients of a vector function's entries, of shape (..., m, n)."""
    shares, centre = eps ** (1 / 3) * shares_of_units(variables, x, units), on_host(values(x))

    def differenced(shares: Tensor) -> Tensor:
        stencil = Stencil(Point(variables, x), shares)
        rises = stencil.differences(lambda y: on_host(values(y)), centre, forward=False)[0]
        rows = [stencil.gradient(rises[..., i, :]) for i in range(rises.shape[-2])]
        return torch.stack(rows, -2) if rows else x.new_zeros(rises.shape)

    if not (x.abs() > FAR_ORIGIN * units)[..., variables.flat].any():
        return differenced(shares)
    # The steps are then so long that truncation matters, and Richardson's extrapolation removes it.
    return (4 * differenced(shares) - differenced(2 * shares)) / 3
