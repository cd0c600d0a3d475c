"""Compiled tangent spaces of flat space, spheres, Stiefel and Grassmann, and their products.

A vector is flat and in float64. Each record of `blocks` describes one variable: its `kind`, the
index at which it `start`s, and its number of `points`, each of `rows` × `columns`. A sphere's point
is one row. It gets the norm `radius`, unless it `keeps_norm`. The user's variable is in single
precision if `is_single`.

A flag is passed as `np.bool_`, since for each literal Numba would compile its callee once more.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .jit import cached, inlined, internal, internal_uncounted

Array = NDArray[Any]

FLAT, SPHERE, STIEFEL, GRASSMANN = range(4)
PROJECT, CORRECT, RETRACT = range(3)


@internal
def _product(a: Array, b: Array, rows: int, columns: int, transposed: bool) -> Array:
    """Return aᵀb for two flat tall matrices, or ab for a tall and a square one. It is flat too."""
    left = a.reshape((rows, columns))
    if transposed:
        return np.dot(left.T, b.reshape((rows, columns))).reshape(columns * columns)
    return np.dot(left, b.reshape((columns, columns))).reshape(rows * columns)


@internal_uncounted
def _remove_on_spheres(out: Array, v: Array, x: Array, g: Array, block: Any) -> None:
    size = np.uint64(block.columns)  # an unsigned index needs no test for wrapping around
    for point in range(np.uint64(block.points)):
        low, xx, xg = np.uint64(block.start) + point * size, 0.0, 0.0
        for i in range(low, low + size):
            xx, xg = xx + x[i] * x[i], xg + x[i] * g[i]
        along = xg / xx
        for i in range(low, low + size):
            out[i] -= along * v[i]


@internal_uncounted
def _normalize(y: Array, x: Array, block: Any) -> None:
    size = np.uint64(block.columns)
    for point in range(np.uint64(block.points)):
        low, before, square = np.uint64(block.start) + point * size, 0.0, 0.0
        for i in range(low, low + size):
            before, square = before + x[i] * x[i], square + y[i] * y[i]
        radius = math.sqrt(before) if block.keeps_norm else block.radius
        scale = radius * math.sqrt(square) / square  # NaN, and not zero, on an overflow
        for i in range(low, low + size):
            y[i] *= scale


@internal
def _remove(out: Array, v: Array, x: Array, g: Array, blocks: Array, projecting: bool) -> None:
    """Subtract v·(xᵀg) at each point. xᵀg is made symmetric, but in Grassmann's projection."""
    for block in blocks:
        size, p = block.rows * block.columns, block.columns
        if block.kind == SPHERE:
            _remove_on_spheres(out, v, x, g, block)
        for point in range(block.points if block.kind > SPHERE else 0):
            low = block.start + point * size
            xs, gs = x[low : low + size], g[low : low + size]
            outs, vs = out[low : low + size], v[low : low + size]
            overlap = _product(xs, gs, block.rows, p, np.bool_(True))
            for i in range(0 if projecting and block.kind == GRASSMANN else p):
                for j in range(i):
                    mean = (overlap[i * p + j] + overlap[j * p + i]) / 2
                    overlap[i * p + j] = overlap[j * p + i] = mean
            normal = _product(vs, overlap, block.rows, p, np.bool_(False))
            for i in range(size):
                outs[i] -= normal[i]


@inlined
def project(v: Array, x: Array, blocks: Array) -> None:
    _remove(v, x, x, v, blocks, np.bool_(True))


@internal
def _invert_cholesky(a: Array, p: int) -> None:
    """Replace the flat a = RᵀR by R⁻¹."""
    for i in range(p):
        for j in range(i, p):
            total = a[i * p + j]
            for k in range(i):
                total -= a[k * p + i] * a[k * p + j]
            a[i * p + j] = math.sqrt(total) if i == j else total / a[i * p + i]
            if i < j:
                a[j * p + i] = 0
    for j in range(p):
        a[j * p + j] = 1 / a[j * p + j]
        for i in range(j):
            total = 0.0
            for k in range(i, j):
                total += a[i * p + k] * a[k * p + j]
            a[i * p + j] = -total * a[j * p + j]


@internal
def retract(out: Array, x: Array, v: Array, t: float, blocks: Array) -> None:
    """Write the default retraction along t·v, which must be tangent and of moderate length."""
    for i in range(len(x)):
        out[i] = x[i] + t * v[i]
    for block in blocks:
        size, p = block.rows * block.columns, block.columns
        if block.kind == SPHERE:
            _normalize(out, x, block)
        for point in range(block.points if block.kind > SPHERE else 0):
            low = block.start + point * size
            y, square = out[low : low + size], 0.0
            for i in range(size):
                square += y[i] * y[i]
            # Cholesky QR loses a factor cond(YᵀY) ≤ 1 + ‖t·v‖². A second pass wins that back.
            for _ in range(1 if square < p + 1 else 2):
                factor = _product(y, y, block.rows, p, np.bool_(True))
                _invert_cholesky(factor, p)
                q = _product(y, factor, block.rows, p, np.bool_(False))
                for i in range(size):
                    y[i] = q[i]
        if block.is_single:  # the decisions must see the point that the cost does
            for i in range(block.start, block.start + block.points * size):
                out[i] = np.float32(out[i])


@cached
def apply(task: int, out: Array, x: Array, egrad: Array, v: Array, blocks: Array) -> None:
    """Do one task for a batch, whose problems lie end to end. `out` starts as what is mapped."""
    last = blocks[-1]
    length = last.start + last.points * last.rows * last.columns
    for low in range(0, len(x), length):
        part, point, step = out[low : low + length], x[low : low + length], v[low : low + length]
        if task == RETRACT:
            retract(part, point, step, np.float64(1), blocks)
            continue
        if task == CORRECT:  # turn the Euclidean Hessian's product with v into the Riemannian one's
            _remove(part, step, point, egrad[low : low + length], blocks, np.bool_(False))
        project(part, point, blocks)
