"""Families whose answers are eigenvectors."""

from functools import partial
from typing import Any

import numpy as np

import manifold_caution as mc

from .draws import Array, Draw, Instance, inner
from .references import flat_error, refined_eigenvectors, up_to_basis, up_to_phases


def sphere(draw: Draw, complex_: bool = False) -> Instance:
    """Rayleigh's quotient, on a sphere of some radius."""
    n, radius = max(3, draw.size // (1 + complex_)), draw.pick(1.0, 1.0, 0.125, 5.0)
    matrix = draw.hermitian(draw.gapped(n, 1), draw.axes(n, complex_))
    vectors, lapack = refined_eigenvectors(draw, matrix, 1)
    start = draw.orthonormal(n, 1, complex_)
    if draw.origin != "random":
        start = vectors[:, draw.columns(n, 1)]
    a = draw.put(matrix)
    return Instance(
        mc.Sphere(radius),
        lambda x: inner(x, a @ x),
        lambda x: 2 * (a @ x),
        radius * start[:, 0],
        radius * vectors[:, 0],
        up_to_phases,
        radius * lapack[:, 0],
        draw.origin,
    )


def sphere_rows(draw: Draw) -> Instance:
    """A Rayleigh quotient for each row. At a saddle, one row is wrong and the others are right."""
    n, rows = draw.tall(draw.size)
    matrices = np.stack([draw.hermitian(draw.gapped(n, 1), draw.axes(n)) for _ in range(rows)])
    solved = [refined_eigenvectors(draw, matrix, 1) for matrix in matrices]
    vectors, lapack = (np.stack(part) for part in zip(*solved, strict=True))
    start = {
        "random": draw.orthonormal(n, rows).T,
        "saddle": np.r_[vectors[:1, :, 1], vectors[1:, :, 0]],
        "maximum": vectors[:, :, -1],
    }[draw.origin]
    a = draw.put(matrices)
    return Instance(
        mc.Sphere(),
        lambda x: inner(x, (a @ x[..., None])[..., 0]),
        lambda x: 2 * (a @ x[..., None])[..., 0],
        start,
        vectors[:, :, 0],
        partial(up_to_phases, axis=1),
        lapack[:, :, 0],
        draw.origin,
    )


def _brockett(
    draw: Draw,
    manifold: Any,
    matrix: Array,
    p: int,
    radius: float = 1.0,
    b: Array | None = None,
) -> Instance:
    """tr(XᴴAXN), where N's falling weights order the eigenvectors. On Grassmann, N = I."""
    n, subspace = len(matrix), isinstance(manifold, mc.Grassmann)
    vectors, lapack = refined_eigenvectors(draw, matrix, p, b)
    start = vectors @ draw.orthonormal(n, p, np.iscomplexobj(matrix))
    if draw.origin != "random":
        start = vectors[:, draw.columns(n, p)]
    a, weights = draw.put(matrix), draw.put(np.ones(p) if subspace else np.arange(p, 0.0, -1))
    return Instance(
        manifold,
        lambda x: inner(x, a @ x * weights),
        lambda x: 2 * (a @ x * weights),
        radius * start,
        radius * vectors[:, :p],
        up_to_basis if subspace else up_to_phases,
        radius * lapack,
        draw.origin,
    )


def stiefel(draw: Draw) -> Instance:
    """The least eigenvectors in order, real or complex, at some radius."""
    complex_, radius = draw.pick(False, False, False, True), draw.pick(1.0, 1.0, 0.125, 5.0)
    n, p = draw.tall(draw.size // (1 + complex_))
    matrix = draw.hermitian(draw.gapped(n, p), draw.axes(n, complex_))
    return _brockett(draw, mc.Stiefel(radius), matrix, p, radius)


def grassmann(draw: Draw) -> Instance:
    """The least invariant subspace, real or complex."""
    complex_ = draw.pick(False, False, False, True)
    n, p = draw.tall(draw.size // (1 + complex_))
    matrix = draw.hermitian(draw.gapped(n, p), draw.axes(n, complex_))
    return _brockett(draw, mc.Grassmann(), matrix, p)


def generalized_stiefel(draw: Draw) -> Instance:
    """The least eigenvectors of A·x = λB·x. B has the fourth root of the condition number."""
    n, p = draw.tall(draw.size)
    values, axes = draw.spectrum(n, 1 / 4), draw.axes(n)
    b = draw.hermitian(values, axes)
    matrix = draw.hermitian(draw.gapped(n, p, 3 / 4), axes * np.sqrt(values) @ draw.axes(n))
    return _brockett(draw, mc.GeneralizedStiefel(draw.put(b)), matrix, p, b=b)


def product(draw: Draw) -> Instance:
    """Rayleigh's quotient in x, plus a quadratic in y − M(x∘x) that ties a flat y to it."""
    n, m = max(3, draw.size // 2), max(2, draw.size // 2)
    matrix, mixing = draw.hermitian(draw.gapped(n, 1), draw.axes(n)), draw.round(draw.normal(m, n))
    vectors, lapack = refined_eigenvectors(draw, matrix, 1)
    a, c = draw.put(matrix), draw.put(mixing)
    h = draw.put(draw.hermitian(draw.spectrum(m, 1 / 4), draw.axes(m)))

    def fun(z: Any) -> Any:
        x, y = z
        return inner(x, a @ x) + inner(y - c @ x**2, h @ (y - c @ x**2)) / 2

    def jac(z: Any) -> tuple[Array, Array]:
        x, y = z
        pull = h @ (y - c @ x**2)
        return 2 * (a @ x - x * (c.T @ pull)), pull

    def pair(x: Array) -> tuple[Array, Array]:
        return x, mixing @ x**2

    def distance(z: Any, answer: Any) -> float:
        return max(up_to_phases(z[0], answer[0]), flat_error(z[1], answer[1]))

    origin = "random" if draw.origin == "random" else "saddle"
    start = draw.orthonormal(n, 1)[:, 0], draw.normal(m)
    return Instance(
        (mc.Sphere(), mc.Euclidean()),
        fun,
        jac,
        start if origin == "random" else pair(vectors[:, 1]),
        pair(vectors[:, 0]),
        distance,
        pair(lapack[:, 0]),
        origin,
    )
