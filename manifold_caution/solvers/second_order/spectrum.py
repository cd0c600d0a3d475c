"""The dense Hessian of a small problem, as its eigenvectors, and the model's exact minimizer."""

from typing import NamedTuple

import numpy as np

from ...problems.objective import PerProblem
from ..arrays import Vector, choose, dot, host, like, namespace, scaled, some, unit, where
from .chart import Chart
from .conjugate_gradients import FLAT_SHARE, Step
from .products import Hessian

WEAK = 1e3
"""A curvature under this many times its error is measured again, along its own eigenvector. The
difference can then be wider, and the noise of the stiff directions is not in it."""
PASSES, POWER_STEPS = 3, 50
SECULAR_STEPS = 5
"""Newton's method finds the multiplier of the radius in this many steps (Moré and Sorensen)."""


class Spectrum(NamedTuple):
    """Orthonormal axes of the face, as rows, by rising curvature. Any to spare are zero."""

    axes: Vector
    curvatures: Vector
    errors: Vector
    """Of the curvatures."""
    slopes: Vector
    slope_noise: Vector

    def step(self, chart: Chart, radius: PerProblem, significant: PerProblem) -> Step:
        """Minimize the model within the radius. A slope under this many times its noise is zero."""
        xp, curvatures = namespace(self.axes), self.curvatures
        slopes = xp.where(
            abs(self.slopes) > scaled(significant, self.slope_noise), self.slopes, 0.0
        )
        # A symmetry has a curvature of the order of ‖g‖, and a slope that is only error.
        size = xp.linalg.vector_norm(slopes, axis=-1, keepdims=True)
        convex = xp.maximum(curvatures, self.errors)
        limit, negligible = (
            like(np.asarray(v)[..., None], size) for v in (radius, chart.least_tolerance)
        )
        is_postponed = (abs(slopes) < FLAT_SHARE * size) & (abs(curvatures) < size)
        is_postponed = is_postponed & (abs(slopes) > convex * negligible / 4)
        slopes = xp.where(is_postponed, 0.0, slopes)
        shift = xp.amax(abs(slopes) / limit - convex, -1)[..., None].clip(min=0)
        for _ in range(SECULAR_STEPS + 1):
            divisors = xp.where(slopes == 0, 1.0, convex + shift)
            moves = -slopes / divisors
            square = (moves * moves).sum(-1)[..., None]
            if (host(square)[..., 0] <= 1.1 * radius * radius).all():
                break
            growth = (
                (square**0.5 / limit - 1) * square / (moves * moves / divisors).sum(-1)[..., None]
            )
            shift = shift + xp.where(square > 1.1 * limit * limit, growth, 0.0)
        vector = chart.face((moves[..., None, :] @ self.axes)[..., 0, :])
        curvature = host((curvatures * moves * moves).sum(-1))
        return Step(vector, curvature, host(shift[..., 0] + is_postponed.sum(-1))[()] == 0)


def least_on_cone(
    chart: Chart, spectrum: Spectrum, wanted: PerProblem
) -> tuple[Vector, PerProblem]:
    """Look for a direction of negative curvature that crosses no bound. Return it, and that.

    The problem is NP-hard. This is the projected power method, from each coordinate's axis.
    """
    xp, axes, curvatures = namespace(spectrum.axes), spectrum.axes, spectrum.curvatures
    matrix = axes.mT * curvatures[..., None, :] @ axes
    rate, margin = 1 / host(abs(curvatures)).max(-1), host(spectrum.errors).max(-1)
    best, least = xp.zeros_like(chart.gradient), np.zeros(np.shape(wanted))[()]
    identity = like(np.eye(best.shape[-1]), best)
    for start in (*identity, *-identity):
        v, last = unit(chart.cone(0 * best + start)), np.inf
        for _ in range(POWER_STEPS):
            curvature = dot(v, image := (matrix @ v[..., None])[..., 0])
            if not some(wanted & (curvature < last - abs(curvature) / 100)):
                break
            v, last = unit(chart.cone(v - scaled(rate, image))), curvature
        is_found = wanted & (curvature < -margin)
        best, least = choose(is_found, v, best), where(is_found, curvature, least)
        if not some(wanted := wanted & ~is_found):
            break
    return best, least


def _basis(chart: Chart) -> Vector:
    """Return orthonormal rows that span each problem's face, and then any rows of zeros."""
    zero = namespace(chart.gradient).zeros_like(chart.gradient)
    xp, count = namespace(zero), zero.shape[-1]
    identity = like(np.eye(count), zero)
    if chart.curved is None and not chart.is_bounded:
        return zero[..., None, :] + identity
    projected = xp.nan_to_num(xp.stack([chart.face(zero + row) for row in identity], -2))
    values, vectors = xp.linalg.eigh(-projected.mT @ projected)
    is_tangent = values < -1 / 4  # a projection's singular values are zero, or else at least 1
    dimension = int(host(is_tangent.sum(-1)).max())
    return (vectors.mT * is_tangent[..., None])[..., :dimension, :]


def decompose(hessian: Hessian, wanted: PerProblem) -> Spectrum | None:
    """Measure the Hessian along every axis of the face. Return None if the face is one point."""
    chart, noise, axes = hessian.chart, hessian.noise, _basis(hessian.chart)
    if not axes.shape[-2]:
        return None
    xp, identity = namespace(axes), like(np.eye(axes.shape[-2]), axes)
    images, widths = 0 * axes, np.ones(axes.shape[:-1])
    is_real = host((axes * axes).sum(-1)) > 1 / 2
    is_weak = is_real & np.asarray(wanted)[..., None]
    for number in range(PASSES):
        for i in np.flatnonzero(is_weak.reshape(-1, is_weak.shape[-1]).any(0)):
            chosen = is_weak[..., i][()]
            image = hessian.times(axes[..., i, :], chosen, is_central=number > 0)
            images[..., i, :] = xp.where(
                like(is_weak[..., i, None], axes), image, images[..., i, :]
            )
            widths[..., i] = np.where(chosen, hessian.width, widths[..., i])
        # Of two entries that should be equal, the weaker axis's product gives the better one.
        matrix = (
            images @ axes.mT
            + identity
            * like(
                (~is_real * (4 * hessian.norm + (hessian.norm == 0))[..., None] * len(identity)),
                axes,
            )[..., None]
        )
        asymmetry = abs(matrix - matrix.mT) * like(is_weak[..., None] & is_weak[..., None, :], axes)
        # One problem's overflow would fail the whole batch.
        hessian.failed = hessian.failed | (host((~xp.isfinite(matrix)).sum((-2, -1))) > 0)
        curvatures, rotation = xp.linalg.eigh(xp.where(xp.isfinite(matrix), matrix, 0.0), UPLO="U")
        axes, images, shares = rotation.mT @ axes, rotation.mT @ images, rotation * rotation
        widths = (like(1 / widths**2, axes)[..., None, :] @ shares)[..., 0, :] ** -0.5
        slope_noise = noise.along(axes)
        errors = (asymmetry.sum(-1)[..., None, :] @ shares)[..., 0, :] / len(identity) ** 0.5
        rounding = like((chart.eps * hessian.norm)[..., None], axes)
        errors = errors + (
            xp.minimum(slope_noise, rounding) if hessian.is_exact else slope_noise / widths
        )
        widths, was_weak = np.array(host(widths)), is_weak
        is_weak = host(abs(curvatures) - WEAK * errors) < 0
        is_weak &= is_real & np.asarray(wanted)[..., None]
        if not some(is_weak) or (number and (is_weak.sum(-1) >= was_weak.sum(-1)).all()):
            break
    slopes = (axes @ xp.nan_to_num(chart.gradient)[..., None])[..., 0]
    return Spectrum(axes, curvatures, errors, slopes, slope_noise)
