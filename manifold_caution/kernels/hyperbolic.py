"""Triton's copies of the Poincaré ball's and the Lorentz model's tangent spaces, in float32.

A tile's points lie along its AXIS, and `k` is geoopt's. The formulas are derived in
`manifolds/foreign/`.
"""

import math

import torch
import triton
import triton.language as tl

from ..manifolds.foreign import lorentz, stereographic

_FLOAT32 = torch.finfo(torch.float32)
TINY = tl.constexpr(_FLOAT32.tiny)
BALL_EDGE = tl.constexpr(1 - stereographic.MARGINS[torch.float32])
LORENTZ_EDGE = tl.constexpr((lorentz.ROUNDING * _FLOAT32.eps) ** -0.5)
LORENTZ_DIAMETER = tl.constexpr(2 * math.asinh(LORENTZ_EDGE.value))


@triton.jit
def _dot(a, b, AXIS: tl.constexpr):
    return tl.sum(a * b, AXIS, keep_dims=True)


@triton.jit
def _shortened(v, limit, AXIS: tl.constexpr):
    norm = tl.sqrt_rn(_dot(v, v, AXIS))
    return tl.where(norm > limit, v * (limit / tl.maximum(norm, limit)), v)


@triton.jit
def _sinh_ratio(z):
    """Return sinh(√z) / √z. Below 1, the series is exact to rounding, and exp() is not."""
    root = tl.sqrt_rn(tl.maximum(z, 1.0))
    series = 1 + z / 6 * (1 + z / 20 * (1 + z / 42 * (1 + z / 72)))
    return tl.where(z < 1, series, (tl.exp(root) - tl.exp(-root)) / (2 * root))


@triton.jit
def _tanh_ratio(z):
    """Return tanh(√z) / √z."""
    small, root = tl.minimum(z, 1.0), tl.sqrt_rn(tl.maximum(z, 1.0))
    ratio, decayed = _sinh_ratio(small), tl.exp(-2 * root)
    near = ratio / tl.sqrt_rn(1 + small * ratio * ratio)
    return tl.where(z < 1, near, (1 - decayed) / (1 + decayed) / root)


@triton.jit
def ball_gradient(x, g, k, AXIS: tl.constexpr):
    return g * (1 + k * _dot(x, x, AXIS)) / 2


@triton.jit
def ball_step(x, v, k, AXIS: tl.constexpr):
    w = v / 2 * _tanh_ratio(-k * _dot(v, v, AXIS) / 4)
    xx, ww = _dot(x, x, AXIS), _dot(w, w, AXIS)
    divisor = tl.maximum(1 - 2 * k * _dot(x, w, AXIS) + k * k * xx * ww, TINY)
    y = x + (w - k * ww * x) * (1 + k * xx) / divisor
    return _shortened(y, tl.maximum(BALL_EDGE / tl.sqrt_rn(-k), tl.sqrt_rn(xx)), AXIS)


@triton.jit
def lorentz_gradient(x, u, k, is_time, AXIS: tl.constexpr):
    """Return the spatial part of `u` after the boost from the origin to x."""
    spatial, radius = tl.where(is_time, 0.0, x), tl.sqrt_rn(k)
    time = tl.sum(tl.where(is_time, x, 0.0), AXIS, keep_dims=True)
    along = _dot(spatial, u, AXIS) / (time + radius)
    along += tl.sum(tl.where(is_time, u, 0.0), AXIS, keep_dims=True)
    return tl.where(is_time, 0.0, u + spatial * (along / radius))


@triton.jit
def lorentz_step(x, v, k, is_time, AXIS: tl.constexpr):
    spatial, radius = tl.where(is_time, 0.0, x), tl.sqrt_rn(k)
    limit = tl.maximum(LORENTZ_EDGE * radius, tl.sqrt_rn(_dot(spatial, spatial, AXIS)))
    v = _shortened(v, LORENTZ_DIAMETER * radius, AXIS)
    square = _dot(v, v, AXIS) / k
    half = _sinh_ratio(square / 4)
    moved = (1 + square / 2 * half * half) * spatial
    moved += _sinh_ratio(square) * lorentz_gradient(x, v, k, is_time, AXIS)
    moved = _shortened(moved, limit, AXIS)
    return tl.where(is_time, tl.sqrt_rn(k + _dot(moved, moved, AXIS)), moved)
