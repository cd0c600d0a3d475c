"""Numba copies of the vector arithmetic in a solver's iteration.

Up to some 10⁵ coordinates, an iteration in torch spends its time between operations. Here the
arrays are flat and in float64, with the problems of a batch one after another. A `Shape` is
(manifold, problems, points in each, rows of a point, its columns); a sphere's point is one row.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .jit import jit

Array = NDArray[Any]
Shape = tuple[int, int, int, int, int]

SPHERE, STIEFEL, GRASSMANN = range(3)
_CHUNK = 512  # of a vector, which stays in cache while a history's rows pass by


@jit
def _dot(a: Array, b: Array) -> float:
    total = 0.0
    for i in range(a.size):
        total += a[i] * b[i]
    return total


@jit
def _add(out: Array, factor: float, v: Array) -> None:
    for i in range(out.size):
        out[i] += factor * v[i]


@jit
def _remove(out: Array, v: Array, x: Array, g: Array, shape: Shape, skew: bool) -> None:
    """Subtract v·(xᵀg) at each point, with xᵀg made symmetric unless `skew` parts count too."""
    kind, problems, points, rows, columns = shape
    if kind == SPHERE:
        for low in range(0, x.size, columns):
            xs, gs, vs, outs = x[low : low + columns], g[low:], v[low:], out[low:]
            xx = xg = 0.0
            for i in range(xs.size):
                xx, xg = xx + xs[i] * xs[i], xg + xs[i] * gs[i]
            along = xg / xx
            for i in range(xs.size):
                outs[i] -= along * vs[i]
        return
    form = (problems * points, rows, columns)
    outs3, vs3, xs3, gs3 = out.reshape(form), v.reshape(form), x.reshape(form), g.reshape(form)
    for k in range(form[0]):
        overlap = np.dot(xs3[k].T, gs3[k])
        for i in range(0 if skew else columns):
            for j in range(i):
                overlap[i, j] = overlap[j, i] = (overlap[i, j] + overlap[j, i]) / 2
        _add(outs3[k].ravel(), -1.0, np.dot(vs3[k], overlap).ravel())


@jit
def project(x: Array, v: Array, shape: Shape) -> Array:
    out = v.copy()
    _remove(out, x, x, v, shape, shape[0] == GRASSMANN)
    return out


@jit
def hessian(x: Array, g: Array, product: Array, v: Array, shape: Shape) -> Array:
    bent = product.copy()
    _remove(bent, v, x, g, shape, np.bool_(False))
    return project(x, bent, shape)


@jit
def _norms(
    vectors: tuple[Array, Array, Array], others: tuple[Array, Array, Array], problems: int
) -> Array:
    """Return three dot products for each problem."""
    n, sums = vectors[0].size // problems, np.empty((3, problems))
    for row in range(3):
        for k in range(problems):
            sums[row, k] = _dot(vectors[row][k * n : (k + 1) * n], others[row][k * n :])
    return sums


@jit
def settle(x: Array, g: Array, shape: Shape) -> tuple[Array, Array]:
    """Return g⊥, and the squared norms of g⊥, x and g."""
    covector = project(x, g, shape)
    return covector, _norms((covector, x, g), (covector, x, g), shape[1])


@jit
def secant(x0: Array, g0: Array, x1: Array, g1: Array, problems: int) -> tuple[Array, Array, Array]:
    """Return s and y, with ⟨s, s⟩, ⟨s, y⟩ and ⟨y, y⟩."""
    s, y = np.empty(x0.size), np.empty(x0.size)
    for i in range(s.size):
        s[i], y[i] = x1[i] - x0[i], g1[i] - g0[i]
    return s, y, _norms((s, s, y), (s, y, y), problems)


@jit
def _inverse_cholesky(gram: Array) -> Array:
    """Return R⁻¹ for gram = RᵀR, by Gram–Schmidt on the columns of I in that inner product."""
    p = len(gram)
    basis, image = np.zeros((p, p)), np.zeros((p, p))
    for j in range(p):
        basis[j, j] = 1
        _add(image[j], 1.0, gram[j])
        for i in range(j):
            overlap = _dot(basis[i], image[j])
            _add(basis[j], -overlap, basis[i])
            _add(image[j], -overlap, image[i])
        scale = 1 / math.sqrt(_dot(basis[j], image[j]))
        for i in range(p):
            basis[j, i], image[j, i] = basis[j, i] * scale, image[j, i] * scale
    return basis.T


@jit
def retract(x: Array, v: Array, t: Array, radius: float, shape: Shape) -> Array:
    """Return the default retraction along t·v, which must be tangent and of moderate length."""
    kind, problems, points, rows, columns = shape
    out, size = x.copy(), rows * columns
    for point in range(problems * points):
        step, y = t[point // points], out[point * size : (point + 1) * size]
        if step == 0:
            continue
        vs, square = v[point * size :], 0.0
        for i in range(y.size):
            y[i] += step * vs[i]
            square += y[i] * y[i]
        if kind == SPHERE:
            scale = radius * math.sqrt(square) / square
            for i in range(y.size):
                y[i] *= scale
            continue
        # Cholesky QR loses a factor cond(YᵀY) ≤ 1 + ‖t·v‖². A second pass wins that back.
        for _ in range(1 if square < columns + 1 else 2):
            matrix = y.reshape((rows, columns))
            q = np.dot(matrix, _inverse_cholesky(np.dot(matrix.T, matrix))).ravel()
            for i in range(y.size):
                y[i] = q[i]
    return out


@jit
def remember(rows: Array, inverse: Array, slot: int, s: Array, y: Array, weights: Array) -> None:
    """Store a pair for L-BFGS: `rows` is (S, Y), each of shape (problems, memory, n)."""
    _, problems, memory, n = rows.shape
    for k in range(problems):
        weight, new_s, new_y = weights[k], rows[0, k, slot], rows[1, k, slot]
        ss, ys = s[k * n :], y[k * n :]
        for i in range(n):
            new_s[i], new_y[i] = (weight * ss[i], weight * ys[i]) if weight else (0.0, 0.0)
        products = np.zeros(memory)
        for j in range(memory):
            products[j], inverse[k, slot, j] = _dot(new_y, rows[0, k, j]), 0
        for j in range(memory):
            inverse[k, j, slot] = -_dot(inverse[k, j], products)
        inverse[k, slot, slot] = 1


@jit
def two_loops(rows: Array, inverse: Array, scales: Array, g: Array) -> Array:
    """Apply L-BFGS's inverse Hessian to `g`."""
    _, problems, memory, n = rows.shape
    out = g.copy()
    for k in range(problems):
        s, y, r = rows[0, k], rows[1, k], out[k * n : (k + 1) * n]
        products, a, b = np.zeros(memory), np.zeros(memory), np.zeros(memory)
        for j in range(memory):
            products[j] = _dot(r, s[j])
        for j in range(memory):
            a[j] = _dot(inverse[k, j], products)
        for j in range(memory):
            products[j] = -a[j]
        for low in range(0, n, _CHUNK):
            chunk = r[low : low + _CHUNK]
            for j in range(memory):
                _add(chunk, -a[j], y[j, low:])
            for i in range(chunk.size):
                chunk[i] *= scales[k]
            for j in range(memory):
                products[j] += _dot(chunk, y[j, low:])
        for j in range(memory):
            _add(b, products[j], inverse[k, j])
        for low in range(0, n, _CHUNK):
            for j in range(memory):
                _add(r[low : low + _CHUNK], -b[j], s[j, low:])
    return out
