"""Functions of matrices whose derivatives stay finite where eigenvalues or singular values tie.

Autograd through `eigh` or `svd` divides by the gaps between values, and gives NaN at the identity.
The derivative of a matrix function needs only divided differences of the scalar function, which
have a limit at a tie (Daleckii and Krein; Higham, "Functions of Matrices", chapter 3).
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import scipy.linalg
import torch
from torch import Tensor
from torch.autograd import forward_ad

from .linalg import eigh, is_transformed, is_wide, largest, nonzero, skew, svd, sym

ScalarFunction = Callable[[Tensor], tuple[Tensor, Tensor]]
"""Maps the eigenvalues or singular values of each matrix to their new values and their slopes."""

NEAR_HALF_TURN = -0.95
"""Below this cosine, θ / sin θ would lose more than two digits of a rotation's logarithm."""


class Linearization(NamedTuple):
    """A matrix function near one argument."""

    value: Tensor
    derivative: Callable[[Tensor], Tensor]
    adjoint: Callable[[Tensor], Tensor]
    margin: Tensor
    """The distance over which the derivative changes, for each matrix."""


def hermitian_function(
    a: Tensor, function: ScalarFunction, scale: Callable[[Tensor], Tensor] = torch.ones_like
) -> Tensor:
    """Apply `function` to the eigenvalues of the Hermitian part of `a`.

    `scale` gives, for each eigenvalue, the distance over which the function's slope changes.
    """

    def linearize(a: Tensor) -> Linearization:
        values, vectors = eigh(a)
        images, slopes = function(values)
        scales = scale(values).expand_as(values)

        def derivative(e: Tensor) -> Tensor:
            quotients = _divided_differences(values, images, slopes, scales)
            return vectors @ (quotients * (vectors.mH @ e @ vectors)) @ vectors.mH

        value = vectors * images.unsqueeze(-2) @ vectors.mH
        return Linearization(value, derivative, derivative, scales.amin(-1)[..., None, None])

    return sym(_differentiable(linearize, sym(a)))


def singular_function(
    a: Tensor,
    function: ScalarFunction,
    proper: bool = False,
    scale: Callable[[Tensor], Tensor] = lambda s: s[..., :1],
) -> Tensor:
    """Apply `function` to the singular values of `a`.

    With `proper`, the square `a` is factored into rotations, and its last value may be negative.
    `scale` is as for `hermitian_function`, and is the largest singular value by default.
    """
    if is_wide(a):
        return singular_function(a.mT, function, scale=scale).mT

    def linearize(a: Tensor) -> Linearization:
        u, s, vh = svd(a)
        if proper:
            # In `det`, the product of a large matrix's pivots would underflow on its way to ±1.
            last = torch.linalg.slogdet(u @ vh).sign.unsqueeze(-1)
            signs = torch.cat([torch.ones_like(s[..., 1:]), last], -1)
            u, s = u * signs.unsqueeze(-2), s * signs
        images, slopes = function(s)
        scales = scale(s).expand_as(s)

        def derivative(e: Tensor) -> Tensor:
            across = e @ vh.mH
            core = u.mH @ across
            stretch = _divided_differences(s, images, slopes, scales)
            turn = _quotient(_pairs(images, 1), _pairs(s, 1), _pairs(slopes, 1) / 2)
            tilt = _quotient(images, s, slopes).unsqueeze(-2)
            return (u @ (stretch * sym(core) + turn * skew(core)) + (across - u @ core) * tilt) @ vh

        value = u * images.unsqueeze(-2) @ vh
        return Linearization(value, derivative, derivative, scales.amin(-1)[..., None, None])

    return _differentiable(linearize, a)


def polar(a: Tensor, proper: bool = False) -> Tensor:
    """Return the nearest matrix with orthonormal columns or rows, or with `proper` a rotation."""
    return singular_function(a, lambda s: (torch.ones_like(s) + 0 * s, 0 * s), proper)


def logarithm(a: Tensor) -> Tensor:
    """Return the logarithm of a positive definite matrix."""
    return hermitian_function(a, lambda values: (values.log(), values.reciprocal()), torch.abs)


def exponential(a: Tensor) -> Tensor:
    """Return the exponential of a Hermitian matrix. torch's own can be 1e-11 off in float64."""
    return hermitian_function(a, lambda values: (values.exp(), values.exp()))


def angle_over_sine(cosine: Tensor) -> tuple[Tensor, Tensor]:
    """Return θ / sin θ, and its derivative with respect to cos θ."""
    t = 1 - cosine
    value = 1 / torch.sinc(cosine.clamp(-1, 1).acos() / math.pi)
    slope = (cosine * value - 1) / (t * (1 + cosine))
    # The slope's formula has the error ε / t and the Taylor series t⁴, which are equal here.
    small = t < torch.finfo(t.dtype).eps ** (1 / 5)
    series = -(1 / 3 + t * (4 / 15 + t * (6 / 35 + t * 32 / 315)))
    return torch.where(t < 0, 1 + t / 3, value), torch.where(small, series, slope)


def rotation_logarithm(a: Tensor) -> Tensor:
    """Return the skew matrix of least norm whose exponential is the rotation `a`."""

    def linearize(a: Tensor) -> Linearization:
        value = _RotationLogarithm.apply(a)

        def apply(e: Tensor, sign: int) -> Tensor:
            angles, vectors = eigh(value * -1j)
            # The divided differences of the logarithm at the eigenvalues exp(iθ).
            chord = torch.sinc(_pairs(angles, -1) / (2 * math.pi))
            chord = chord.clamp_min(torch.finfo(a.dtype).eps ** 0.5)  # zero at a half turn
            quotients = (_pairs(angles, 1) * (-0.5j * sign)).exp() / chord
            return (
                vectors @ (quotients * (vectors.mH @ e.to(vectors) @ vectors)) @ vectors.mH
            ).real

        return Linearization(value, lambda e: apply(e, 1), lambda e: apply(e, -1), largest(a, 2))

    return skew(_differentiable(linearize, a))


class _RotationLogarithm(torch.autograd.Function):
    """The value alone. Inside a Function, `torch.func`'s tensors can be handed to SciPy."""

    @staticmethod
    def forward(a: Tensor) -> Tensor:
        cosines, vectors = eigh(sym(a))
        result = skew(a) @ (vectors * angle_over_sine(cosines)[0].unsqueeze(-2) @ vectors.mT)
        far = cosines[..., 0] < NEAR_HALF_TURN
        if far.any():
            exact = [_schur_logarithm(matrix) for matrix in a[far].cpu().double().numpy()]
            result[far] = torch.from_numpy(np.stack(exact)).to(result)
        return result

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.mark_non_differentiable(output)

    @staticmethod
    def vmap(info: Any, axes: tuple[int], a: Tensor) -> tuple[Tensor, int]:
        return _RotationLogarithm.apply(a.movedim(axes[0], 0)), 0


def _schur_logarithm(rotation: np.ndarray) -> np.ndarray:
    blocks, basis = scipy.linalg.schur(rotation)
    angles = np.zeros_like(blocks)
    planes = np.flatnonzero(np.diagonal(blocks, -1))
    angles[planes + 1, planes] = np.arctan2(blocks[planes + 1, planes], blocks[planes, planes])
    # An exact half turn shows as two eigenvalues −1, which need not be neighbours.
    flipped = np.setdiff1d(np.flatnonzero(blocks.diagonal() < 0), [*planes, *planes + 1])
    if len(flipped) % 2:
        return np.full_like(blocks, np.nan)  # a reflection has no real logarithm
    angles[flipped[1::2], flipped[::2]] = np.pi
    return basis @ (angles - angles.T) @ basis.T


def _pairs(values: Tensor, sign: int) -> Tensor:
    """Return the matrix of valuesᵢ + sign·valuesⱼ."""
    return values.unsqueeze(-1) + sign * values.unsqueeze(-2)


def _quotient(top: Tensor, bottom: Tensor, limit: Tensor) -> Tensor:
    return torch.where(bottom == 0, limit, top / bottom)


def _divided_differences(values: Tensor, images: Tensor, slopes: Tensor, scales: Tensor) -> Tensor:
    # A quotient has the error ε / gap and the mean slope gap², which are equal at ε^(1/3).
    gaps = _pairs(values, -1)
    tied = gaps.abs() <= torch.finfo(values.dtype).eps ** (1 / 3) * _pairs(scales, 1) / 2
    return torch.where(tied, _pairs(slopes, 1) / 2, _pairs(images, -1) / gaps)


def _differentiable(linearize: Callable[[Tensor], Linearization], a: Tensor) -> Tensor:
    """Return the function's value, plus terms that are zero and carry its first two derivatives."""
    local = linearize(a.detach())
    # Inside nested transforms, a tensor shows only whether the innermost one follows it.
    transformed = is_transformed(a)
    if not (a.requires_grad or transformed or forward_ad.unpack_dual(a).tangent is not None):
        return local.value
    return local.value + local.derivative(a - a.detach()) + _SecondOrder.apply(a, linearize)


class _SecondOrder(torch.autograd.Function):
    """The Taylor term of second order. It costs nothing until a gradient is differentiated."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, linearize: Callable) -> Tensor:
        return torch.zeros_like(a)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(inputs[0])
        ctx.save_for_forward(inputs[0])
        ctx.linearize = inputs[1]

    @staticmethod
    def backward(ctx: Any, g: Tensor) -> tuple[Tensor, None]:
        # Even with autograd off, forward mode may be differentiating this gradient.
        return _SecondOrderGradient.apply(ctx.saved_tensors[0], g.detach(), ctx.linearize), None

    @staticmethod
    def jvp(ctx: Any, e: Tensor, _: None) -> Tensor:
        return _SecondOrderSlope.apply(ctx.saved_tensors[0], e.detach(), ctx.linearize)


def _change(
    linearize: Callable[[Tensor], Linearization],
    a: Tensor,
    e: Tensor,
    measure: Callable[[Linearization], Tensor],
) -> Tensor:
    """Return the rate at which an exact first derivative changes along `e`, by differences."""
    margin = linearize(a).margin
    margin = torch.where(margin > 0, margin, 1)
    rounding = torch.finfo(a.dtype).eps * torch.maximum(largest(a, 2), margin)
    # This step balances the rounding error ε‖a‖ / h against the truncation (h / margin)².
    h = margin * (rounding / margin) ** (1 / 3)
    speed = nonzero(largest(e, 2))
    ahead, behind = (measure(linearize(a + e / speed * t)) for t in (h, -h))
    return (ahead - behind) * (speed / (2 * h))


class _SecondOrderGradient(torch.autograd.Function):
    """That term's gradient, which is zero and has a derivative."""

    generate_vmap_rule = True

    @staticmethod
    def forward(a: Tensor, g: Tensor, linearize: Callable) -> Tensor:
        return torch.zeros_like(a + g)  # under vmap, either may have the batch axis

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Tensor) -> None:
        ctx.save_for_backward(*inputs[:2])
        ctx.save_for_forward(*inputs[:2])
        ctx.linearize = inputs[2]

    @staticmethod
    def jvp(ctx: Any, e: Tensor, *_: Any) -> Tensor:
        a, g = (saved.detach() for saved in ctx.saved_tensors)
        return _change(ctx.linearize, a, e, lambda local: local.adjoint(g))

    @staticmethod
    def backward(ctx: Any, e: Tensor) -> tuple[Tensor, None, None]:
        return _SecondOrderGradient.jvp(ctx, e), None, None  # a second derivative is symmetric


class _SecondOrderSlope(_SecondOrderGradient):
    """The same for forward mode: that term's slope along a direction."""

    @staticmethod
    def jvp(ctx: Any, e: Tensor, *_: Any) -> Tensor:
        a, direction = (saved.detach() for saved in ctx.saved_tensors)
        return _change(ctx.linearize, a, e, lambda local: local.derivative(direction))

    @staticmethod
    def backward(ctx: Any, e: Tensor) -> tuple[Tensor, None, None]:
        a, direction = (saved.detach() for saved in ctx.saved_tensors)
        return _change(ctx.linearize, a, direction, lambda local: local.adjoint(e)), None, None
