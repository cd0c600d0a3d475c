"""A seeded sweep of problems whose answers are known without our solver.

`problem(index)` builds one, for an index in `range(COUNT)`. Consecutive indices cycle through the
families, whose number is prime, so that any stride but its multiples is a fair slice.

Each problem has one local minimiser, up to the symmetry that its distance removes. The answer is
that of the data as rounded to the problem's precision. It is either exact by construction, or
LAPACK's in float64, refined with accurate residuals where the conditioning calls for it.

Some costs are written in x − answer. LAPACK's subproblem then has a zero right-hand side, so its
distance counts as 0. `benchmarks.success` has the rule that judges a result.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import geoopt
import numpy as np
import scipy.linalg
import torch

import manifold_caution as mc

Array = np.ndarray
SEED = 0


@dataclass(frozen=True)
class Instance:
    """What a family builds. Its points are in double precision, and its cost is not yet scaled."""

    manifold: Any
    fun: Callable[[Any], Any]
    jac: Callable[[Any], Any]
    start: Any
    answer: Any
    distance: Callable[[Any, Any], float]
    lapack: Any = None  # LAPACK's solution in the problem's precision
    origin: str = "random"  # or "saddle" or "maximum"


@dataclass(frozen=True)
class Problem:
    """The arguments of `minimize(fun, x0, manifold, jac=jac)`, and what judges its result."""

    index: int
    family: str
    description: str
    precision: str
    fun: Callable[[Any], Any]
    x0: Any
    manifold: Any
    jac: Callable[[Any], Any] | None
    answer: Any
    distance: Callable[[Any], float]
    lapack_distance: float


class Draw:
    """One problem's random settings, and the random data that follow them."""

    def __init__(self, index: int) -> None:
        self.rng = rng = np.random.default_rng([SEED, index])
        self.single = single = rng.random() < 1 / 3
        self.precision = "float32" if single else "float64"
        self.gradient = self.pick(*["jac"] * 5, *["autograd"] * 4, "differenced")
        self.rotated = self.pick(True, True, False)
        self.clustered = self.pick(True, False)
        self.scale = self.pick(1.0, 1.0, 1e12, 1e-12)
        self.origin = self.pick("random", "random", "saddle", "maximum")
        if self.gradient == "differenced":
            sizes, decades, offsets = (2, 12), 1 if single else 2, (0, 0) if single else (1e3, -1e3)
        else:
            sizes, decades = ((300, 1000), 4) if rng.random() < 0.03 else ((2, 40), 11)
            decades, offsets = (4, (1e2, -1e3)) if single else (decades, (1e3, -1e6))
        self.offset = self.pick(0, 0, 0, *offsets)
        self.size = int(rng.integers(*sizes, endpoint=True))  # real coordinates, roughly
        self.condition = float(10 ** (decades * np.clip(rng.uniform(-0.1, 1.1), 0, 1)))

    def pick(self, *choices: Any) -> Any:
        return choices[self.rng.integers(len(choices))]

    def working(self, a: Array) -> Array:
        """Return a copy in the problem's precision."""
        complex_type = np.complex64 if self.single else np.complex128
        return a.astype(complex_type if np.iscomplexobj(a) else self.precision, order="C")

    def round(self, a: Array) -> Array:
        """Round to the problem's precision, and hold the result in double precision."""
        return _double(self.working(a))

    def put(self, a: Array) -> Any:
        """Return a copy as the cost takes it: an array or a tensor, in the problem's precision."""
        return torch.from_numpy(self.working(a)) if self.gradient == "autograd" else self.working(a)

    def normal(self, *shape: int, complex_: bool = False) -> Array:
        a = self.rng.standard_normal(shape)
        return a + 1j * self.rng.standard_normal(shape) if complex_ else a

    def orthonormal(self, n: int, p: int, complex_: bool = False) -> Array:
        q, r = np.linalg.qr(self.normal(n, p, complex_=complex_))
        return q * np.sign(r.diagonal())

    def axes(self, n: int, complex_: bool = False) -> Array:
        """Return a random orthogonal matrix if the problem is rotated, or else a permutation."""
        if self.rotated:
            return self.orthonormal(n, n, complex_)
        return np.eye(n, dtype=complex if complex_ else float)[self.rng.permutation(n)]

    def exact_axes(self, n: int) -> Array:
        """Return an orthogonal matrix whose entries are eighths, so that nothing rounds them."""
        q = np.eye(n)[self.rng.permutation(n)]
        for _ in range(3 if self.rotated and n >= 4 else 0):
            v = np.zeros(n)
            v[self.rng.choice(n, 4, replace=False)] = self.rng.choice([-1, 1], 4)
            q -= np.outer(v, v @ q) / 2
        return q

    def spectrum(self, n: int, power: float = 1) -> Array:
        """Return ascending values from 1 to a power of the condition number."""
        top = self.condition**power
        if not self.clustered or n == 1:
            return np.geomspace(1, top, n)
        low, width = int(self.rng.integers(1, n)), min(2, math.sqrt(top))
        return np.r_[np.linspace(1, width, low), top / np.linspace(1, width, n - low)[::-1]]

    def gapped(self, n: int, p: int, power: float = 1) -> Array:
        """Return the eigenvalues 1 to p, and others whose gaps above p are a `spectrum`."""
        return np.r_[np.arange(1.0, p + 1), p + self.spectrum(n - p, power)]

    def hermitian(self, values: Array, axes: Array) -> Array:
        a = (axes * values) @ axes.conj().T
        return self.round((a + a.conj().T) / 2)

    def hessian(self, n: int) -> Array:
        return self.hermitian(self.spectrum(n), self.axes(n))

    def tall(self, size: int) -> tuple[int, int]:
        """Return a shape n × p of about this size, with n ≥ p + 2 and p ≥ 2."""
        p = int(self.rng.integers(2, max(2, min(5, math.isqrt(size) - 1)), endpoint=True))
        return max(p + 2, size // p), p

    def columns(self, n: int, p: int) -> Array:
        """Return which of n vectors, sorted from the best, span a saddle or the maximum."""
        if self.origin == "maximum":
            return np.arange(n - 1, n - p - 1, -1)
        return np.r_[np.arange(p - 1), p]


def _each(function: Callable[[Any], Any], x: Any) -> Any:
    return tuple(map(function, x)) if isinstance(x, tuple | list) else function(x)


def _double(x: Any) -> Array:
    x = x.numpy(force=True) if isinstance(x, torch.Tensor) else np.asarray(x)
    return x.astype(complex if np.iscomplexobj(x) else float)


def _entries(x: Any) -> Array:
    """Return a point's real coordinates."""
    parts = x if isinstance(x, tuple) else (x,)
    return np.concatenate([part.ravel().view(float) for part in parts])


def _divide(a: Any, b: Any) -> Any:
    """Return a⁻¹b. A trial point that is singular gives NaN, as in any cost that overflows."""
    if isinstance(a, torch.Tensor):
        return torch.linalg.solve_ex(a, b).result
    *_, x, info = scipy.linalg.get_lapack_funcs("gesv", (a, b))(a, b)
    return x * math.nan if info else x


def _dot(a: Any, b: Any) -> Any:
    return (a.conj() * b).sum().real


# Distances


def _relative(x: Array, answer: Array) -> float:
    return float(np.linalg.norm(x - answer) / np.linalg.norm(answer))


def _flat(x: Array, answer: Array) -> float:
    return float(np.linalg.norm(x - answer) / max(1.0, float(np.linalg.norm(answer))))


def _up_to_phases(x: Array, answer: Array, axis: int = 0) -> float:
    overlap = (answer.conj() * x).sum(axis, keepdims=True)
    return _relative(x, answer * np.exp(1j * np.angle(overlap)))


def _up_to_basis(x: Array, answer: Array) -> float:
    u, _, vh = np.linalg.svd(answer.conj().T @ x)
    return _relative(x, answer @ u @ vh)


def _of_product(x: tuple[Array, Array], answer: tuple[Array, Array]) -> float:
    return _relative(x[0] @ x[1].T, answer[0] @ answer[1].T)


# References


def _residual(a: Array, x: Array, b: Array) -> Array:
    """Return a·x − b with about 20 more bits than float64 gives.

    The product of the leading 20 bits of each factor is exact, and the rest is small.
    """

    def leading(m: Array) -> Array:
        unit = 2.0 ** (math.frexp(np.abs(m).max())[1] - 20)
        return np.round(m / unit) * unit

    a1, x1 = leading(a), leading(x)
    return (a1 @ x1 - b) + (a1 @ (x - x1) + (a - a1) @ x)


def _solve(draw: Draw, a: Array, b: Array) -> tuple[Array, Array]:
    """Return the solution of a·x = b, and LAPACK's in the problem's precision."""
    factor = scipy.linalg.lu_factor(a)
    x = scipy.linalg.lu_solve(factor, b)
    for _ in range(3):
        x -= scipy.linalg.lu_solve(factor, _residual(a, x, b))
    return x, scipy.linalg.lu_solve(scipy.linalg.lu_factor(draw.working(a)), draw.working(b))


def _eigenvectors(draw: Draw, a: Array, p: int, b: Array | None = None) -> tuple[Array, Array]:
    """Return all eigenvectors with the least p refined, and LAPACK's p in the problem's precision.

    Each refinement is first-order perturbation theory on an accurate residual.
    """
    values, vectors = scipy.linalg.eigh(a, b)
    lapack = vectors
    if draw.single:
        lapack = scipy.linalg.eigh(draw.working(a), b if b is None else draw.working(b))[1]
    x, least = vectors[:, :p], values[:p]
    for _ in range(3):
        parts = vectors.conj().T @ _residual(a, x, (x if b is None else b @ x) * least)
        gaps = least - values[:, None]
        np.fill_diagonal(gaps, np.inf)
        x, least = x + vectors @ (parts / gaps), least + parts.diagonal().real
    x = x / np.sqrt((x.conj() * (x if b is None else b @ x)).sum(0).real)
    return np.c_[x, vectors[:, p:]], lapack[:, :p]


def _quadratic(draw: Draw, h: Array, b: Array) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return ½xᵀHx − bᵀx and its gradient."""
    h, b = draw.put(h), draw.put(b)
    return lambda x: _dot(x, h @ x / 2 - b), lambda x: h @ x - b


def _centred(
    draw: Draw, h: Array, answer: Array, slope: Array
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    """Return the quadratic with Hessian H and this slope at the answer, and its gradient."""
    h, a, g = draw.put(h), draw.put(answer), draw.put(slope)
    return lambda x: _dot(x - a, h @ (x - a) / 2 + g), lambda x: h @ (x - a) + g


# Flat space


def quadratic(draw: Draw) -> Instance:
    """A linear system, as ½xᵀHx − bᵀx."""
    h = draw.hessian(n := draw.size)
    b = draw.round(h @ draw.normal(n))
    answer, lapack = _solve(draw, h, b)
    return Instance(mc.Euclidean(), *_quadratic(draw, h, b), draw.normal(n), answer, _flat, lapack)


def soft_absolute(draw: Draw) -> Instance:
    """Σ wᵢ(√(1 + yᵢ²) − 1) with y = Q(x − answer): convex, and nearly linear far away."""
    answer = draw.round(draw.normal(n := draw.size))
    q, w, a = draw.put(draw.axes(n)), draw.put(draw.spectrum(n)), draw.put(answer)

    def fun(x: Any) -> Any:
        squares = (q @ (x - a)) ** 2
        return _dot(w, squares / (1 + (1 + squares) ** 0.5))

    def jac(x: Array) -> Array:
        y = q @ (x - a)
        return q.T @ (w * y / np.sqrt(1 + y * y))

    return Instance(mc.Euclidean(), fun, jac, draw.normal(n), answer, _flat)


def double_well(draw: Draw) -> Instance:
    """½xᵀAx + ¼‖x‖⁴, where A has one negative eigenvalue λ. The answer is ±√−λ·v; 0 is a saddle."""
    n = max(3, draw.size)
    matrix = draw.hermitian(np.r_[-2, draw.spectrum(n - 1)], draw.axes(n))
    vectors, lapack = _eigenvectors(draw, matrix, 1)
    v, a = vectors[:, 0], draw.put(matrix)
    answer = v * math.sqrt(-v @ _residual(matrix, v, 0 * v))
    least = scipy.linalg.eigvalsh(draw.working(matrix))[0]
    origin = "random" if draw.origin == "random" else "saddle"
    return Instance(
        mc.Euclidean(),
        lambda x: _dot(x, a @ x) / 2 + _dot(x, x) ** 2 / 4,
        lambda x: a @ x + _dot(x, x) * x,
        draw.normal(n) if origin == "random" else np.zeros(n),
        answer,
        _up_to_phases,
        lapack[:, 0] * math.sqrt(-least),
        origin,
    )


# Eigenvectors


def sphere(draw: Draw, complex_: bool = False) -> Instance:
    """Rayleigh's quotient, on a sphere of some radius."""
    n, radius = max(3, draw.size // (1 + complex_)), draw.pick(1.0, 1.0, 0.125, 5.0)
    matrix = draw.hermitian(draw.gapped(n, 1), draw.axes(n, complex_))
    vectors, lapack = _eigenvectors(draw, matrix, 1)
    start = draw.orthonormal(n, 1, complex_)
    if draw.origin != "random":
        start = vectors[:, draw.columns(n, 1)]
    a = draw.put(matrix)
    return Instance(
        mc.Sphere(radius),
        lambda x: _dot(x, a @ x),
        lambda x: 2 * (a @ x),
        radius * start[:, 0],
        radius * vectors[:, 0],
        _up_to_phases,
        radius * lapack[:, 0],
        draw.origin,
    )


def sphere_rows(draw: Draw) -> Instance:
    """A Rayleigh quotient for each row. At a saddle, one row is wrong and the others are right."""
    n, rows = draw.tall(draw.size)
    matrices = np.stack([draw.hermitian(draw.gapped(n, 1), draw.axes(n)) for _ in range(rows)])
    solved = [_eigenvectors(draw, matrix, 1) for matrix in matrices]
    vectors, lapack = (np.stack(part) for part in zip(*solved, strict=True))
    start = {
        "random": draw.orthonormal(n, rows).T,
        "saddle": np.r_[vectors[:1, :, 1], vectors[1:, :, 0]],
        "maximum": vectors[:, :, -1],
    }[draw.origin]
    a = draw.put(matrices)
    return Instance(
        mc.Sphere(),
        lambda x: _dot(x, (a @ x[..., None])[..., 0]),
        lambda x: 2 * (a @ x[..., None])[..., 0],
        start,
        vectors[:, :, 0],
        partial(_up_to_phases, axis=1),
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
    vectors, lapack = _eigenvectors(draw, matrix, p, b)
    start = vectors @ draw.orthonormal(n, p, np.iscomplexobj(matrix))
    if draw.origin != "random":
        start = vectors[:, draw.columns(n, p)]
    a, weights = draw.put(matrix), draw.put(np.ones(p) if subspace else np.arange(p, 0.0, -1))
    return Instance(
        manifold,
        lambda x: _dot(x, a @ x * weights),
        lambda x: 2 * (a @ x * weights),
        radius * start,
        radius * vectors[:, :p],
        _up_to_basis if subspace else _up_to_phases,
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
    vectors, lapack = _eigenvectors(draw, matrix, 1)
    a, c = draw.put(matrix), draw.put(mixing)
    h = draw.put(draw.hermitian(draw.spectrum(m, 1 / 4), draw.axes(m)))

    def fun(z: Any) -> Any:
        x, y = z
        return _dot(x, a @ x) + _dot(y - c @ x**2, h @ (y - c @ x**2)) / 2

    def jac(z: Any) -> tuple[Array, Array]:
        x, y = z
        pull = h @ (y - c @ x**2)
        return 2 * (a @ x - x * (c.T @ pull)), pull

    def pair(x: Array) -> tuple[Array, Array]:
        return x, mixing @ x**2

    def distance(z: Any, answer: Any) -> float:
        return max(_up_to_phases(z[0], answer[0]), _flat(z[1], answer[1]))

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


# Other matrices


def rotations(draw: Draw) -> Instance:
    """Procrustes' problem, −⟨HA, X⟩ with H positive definite. The answer is the rotation A."""
    n = max(3, math.isqrt(draw.size))

    def proper(q: Array) -> Array:
        return q * np.r_[np.sign(np.linalg.det(q)), np.ones(n - 1)]

    # H gives up its last bits, so that its product with eighths is exact.
    unit = 16 * 2.0 ** math.frexp(draw.condition)[1] * float(np.finfo(draw.precision).eps)
    h, answer = np.round(draw.hessian(n) / unit) * unit, proper(draw.exact_axes(n))
    start = proper(draw.orthonormal(n, n))
    if draw.origin != "random":
        flipped = np.linalg.eigh(h)[1][:, slice(2) if draw.origin == "saddle" else slice(n % 2, n)]
        start = answer - 2 * flipped @ flipped.T @ answer
    u, _, vh = scipy.linalg.svd(draw.working(h @ answer))
    m = draw.put(h @ answer)
    return Instance(
        mc.Rotations(),
        lambda x: -_dot(m, x),
        lambda x: -m,
        start,
        answer,
        _relative,
        u @ vh,
        draw.origin,
    )


def _mild_positive(draw: Draw, n: int) -> Array:
    return draw.hermitian(draw.rng.uniform(0.5, 2, n), draw.orthonormal(n, n))


def likelihood(draw: Draw) -> Instance:
    """A Gaussian's tr(SX) − log det X, whose answer is S⁻¹."""
    n = max(2, math.isqrt(draw.size))
    matrix = draw.hermitian(draw.spectrum(n) / math.sqrt(draw.condition), draw.axes(n))
    answer, lapack = _solve(draw, matrix, np.eye(n))
    s, slogdet = draw.put(matrix), (torch if draw.gradient == "autograd" else np).linalg.slogdet
    return Instance(
        mc.PositiveDefinite(),
        lambda x: _dot(s, x) - slogdet(x)[1],
        lambda x: s - _divide(x, np.eye(n, dtype=x.dtype)).T,
        _mild_positive(draw, n),
        answer,
        _relative,
        lapack,
    )


def riccati(draw: Draw) -> Instance:
    """tr(H(X − A)X⁻¹(X − A)), which is geodesically convex, and zero at A."""
    n = max(2, math.isqrt(draw.size))
    answer = _mild_positive(draw, n)
    h, a = draw.put(draw.hessian(n)), draw.put(answer)

    def jac(x: Array) -> Array:
        e = _divide(x, x - a)
        return 2 * e @ h - e @ h @ e.T

    return Instance(
        mc.PositiveDefinite(),
        lambda x: _dot((x - a) @ h, _divide(x, x - a)),
        jac,
        _mild_positive(draw, n),
        answer,
        _relative,
    )


def _singular(draw: Draw, n: int, values: Array) -> Array:
    """Return a matrix of n rows with these singular values."""
    return draw.round(draw.axes(n)[:, : len(values)] * values @ draw.axes(len(values)))


def fixed_rank(draw: Draw) -> Instance:
    """The nearest matrix of a rank. Those singular values, squared, span the condition number."""
    n, rank = draw.tall(draw.size // 2)
    m = min(n, rank + 4)
    values = np.r_[draw.spectrum(rank, 1 / 2)[::-1], np.linspace(0.5, 0.1, m - rank)]
    target = _singular(draw, n, values)

    def factors(matrix: Array, kept: Array) -> tuple[Array, Array]:
        u, s, vh = scipy.linalg.svd(matrix, full_matrices=False)
        return u[:, kept] * np.sqrt(s[kept]), vh[kept].T * np.sqrt(s[kept])

    origin = "random" if draw.origin == "random" else "saddle"
    start = draw.normal(n, rank), draw.normal(m, rank)
    b = draw.put(target)
    return Instance(
        mc.FixedRank(),
        lambda x: ((x[0] @ x[1].T - b) ** 2).sum() / 2,
        lambda x: ((x[0] @ x[1].T - b) @ x[1], (x[0] @ x[1].T - b).T @ x[0]),
        start if origin == "random" else factors(target, draw.columns(m, rank)),
        factors(target, np.arange(rank)),
        _of_product,
        factors(draw.working(target), np.arange(rank)),
        origin,
    )


def weighted_rank(draw: Draw) -> Instance:
    """½‖H^½(LRᵀ − A)‖², where A has the rank exactly. In H^½L, it is an unweighted fit."""
    n, rank = draw.tall(draw.size // 2)
    left = draw.exact_axes(n)[:, :rank] * draw.rng.integers(4, 16, rank) / 4
    right = draw.exact_axes(n)[:, :rank]
    fun, jac = _centred(draw, draw.hessian(n), left @ right.T, np.zeros((n, n)))
    return Instance(
        mc.FixedRank(),
        lambda x: fun(x[0] @ x[1].T),
        lambda x: (jac(x[0] @ x[1].T) @ x[1], jac(x[0] @ x[1].T).T @ x[0]),
        (draw.normal(n, rank), draw.normal(n, rank)),
        (left, right),
        _of_product,
    )


def _spectral_start(draw: Draw, n: int, p: int, radius: float) -> Array:
    start = draw.normal(n, p)
    return start * (radius / np.linalg.norm(start, 2))


def spectral_sphere(draw: Draw) -> Instance:
    """The nearest point to a matrix with one singular value beyond the radius, so at no kink.

    Turning the singular vectors meets a curvature that grows with that value.
    """
    (n, p), radius = draw.tall(draw.size), draw.pick(1.0, 2.0)
    values = np.r_[1 + math.sqrt(draw.condition), np.linspace(0.7, 0.2, p - 1)]
    target = _singular(draw, n, radius * values)

    def clipped(matrix: Array) -> Array:
        u, s, vh = scipy.linalg.svd(matrix, full_matrices=False)
        return u * np.minimum(s, radius) @ vh

    return Instance(
        mc.SpectralSphere(radius),
        *_centred(draw, np.eye(n), target, 0 * target),
        _spectral_start(draw, n, p, radius),
        clipped(target),
        _relative,
        clipped(draw.working(target)),
    )


def spectral_kink(draw: Draw, ball: bool = False) -> Instance:
    """A convex quadratic whose slope at the answer presses some singular values to the radius.

    On the sphere, two or more are pressed. Any other stationary point would differ by rank one
    from the free minimiser, which has two singular values beyond the radius, so there is none.
    """
    (n, p), radius = draw.tall(draw.size), draw.pick(1.0, 2.0)
    pressed = int(draw.rng.integers(0 if ball else 2, p, endpoint=True))
    u, v = draw.exact_axes(n)[:, :p], draw.exact_axes(p)
    values = np.r_[np.ones(pressed), draw.rng.integers(2, 13, p - pressed) / 16]
    answer = radius * (u * values @ v.T)
    slope = -_multiplier(draw) * u[:, :pressed] @ v[:, :pressed].T
    return Instance(
        mc.SpectralBall(radius) if ball else mc.SpectralSphere(radius),
        *_centred(draw, draw.hessian(n), answer, slope),
        _spectral_start(draw, n, p, radius / 2 if ball else radius),
        answer,
        _flat if ball else _relative,
    )


# Convex sets, built backwards from the KKT conditions


def _multiplier(draw: Draw) -> float:
    """Return a power of two within the Hessian's spectrum, which scales data without rounding."""
    return 2.0 ** math.floor(draw.rng.uniform(0, math.log2(draw.condition)))


def ball(draw: Draw) -> Instance:
    """A convex quadratic whose answer is on the boundary, or now and then inside."""
    answer = draw.round(draw.normal(n := draw.size) * draw.pick(0.5, 4) / math.sqrt(n))
    inside = draw.pick(False, False, False, True)
    radius = float(np.linalg.norm(answer)) * (1.25 if inside else 1)
    return Instance(
        mc.Ball(radius),
        *_centred(draw, draw.hessian(n), answer, answer * (0 if inside else -_multiplier(draw))),
        draw.orthonormal(n, 1)[:, 0] * radius * draw.rng.random(),
        answer,
        _flat,
    )


def _free(draw: Draw) -> Array:
    """Return which entries are off their bounds: two at least."""
    return draw.rng.permutation(draw.size) < draw.rng.integers(2, draw.size, endpoint=True)


def box(draw: Draw) -> Instance:
    """½xᵀHx − bᵀx on [−1, 1]ⁿ. LAPACK solves for the free entries."""
    h, free = draw.hessian(n := draw.size), _free(draw)
    bound = draw.rng.choice([-1.0, 1.0], n) * ~free
    slope = -bound * _multiplier(draw) * draw.rng.uniform(1, 2, n)
    b = draw.round(h @ (bound + free * draw.rng.uniform(-0.8, 0.8, n)) - slope)
    answer = _solve(draw, np.where(free[:, None], h, np.eye(n)), np.where(free, b, bound))[0]
    assert (abs(answer[free]) < 1).all()
    assert (_residual(h, answer, b) * bound < 0)[~free].all()
    # LAPACK gets the reduced system, since pivoting would mix the bounds' rows with H's.
    reduced = draw.working(b[free]) - draw.working(h[free]) @ draw.working(bound)
    answer, lapack = np.where(free, answer, bound), bound.copy()
    lapack[free] = _solve(draw, h[np.ix_(free, free)], _double(reduced))[1]
    start = draw.rng.uniform(-1, 1, n)
    return Instance(mc.Box(-1, 1), *_quadratic(draw, h, b), start, answer, _flat, lapack)


def simplex(draw: Draw) -> Instance:
    """½xᵀHx − bᵀx on the simplex. LAPACK solves the KKT system of the free entries."""
    h, free = draw.hessian(n := draw.size), _free(draw)
    point = free * draw.rng.uniform(1, 2, n)
    slope = draw.normal(1) + _multiplier(draw) * ~free * draw.rng.uniform(1, 2, n)
    b = draw.round(h @ point / point.sum() - slope)
    weight = 2.0 ** math.frexp(draw.condition)[1]  # balances the rows, which LU needs
    ones = np.full((free.sum(), 1), weight)
    kkt = np.block([[h[np.ix_(free, free)], ones], [ones.T, np.zeros((1, 1))]])
    exact, rough = _solve(draw, kkt, np.r_[b[free], weight])
    answer, lapack = np.zeros(n), np.zeros(n)
    answer[free], lapack[free] = exact[:-1], rough[:-1]
    assert (answer[free] > 0).all()
    assert (_residual(h, answer, b) + weight * exact[-1] > 0)[~free].all()
    start = draw.rng.dirichlet(np.ones(n))
    return Instance(mc.Simplex(), *_quadratic(draw, h, b), start, answer, _flat, lapack)


# Hyperbolic space


def hyperbolic(draw: Draw, poincare: bool = False) -> Instance:
    """A convex quadratic in the hyperboloid's spatial coordinates, which are a global chart."""
    n = draw.size
    centre, start = (draw.orthonormal(n, 1)[:, 0] * draw.rng.uniform(0.5, 3) for _ in range(2))
    centre = draw.round(centre)
    fun, jac = _centred(draw, draw.hessian(n), centre, np.zeros(n))
    dtype = getattr(torch, draw.precision)

    def point(y: Array) -> Array:
        time = math.sqrt(1 + y @ y)
        return y / (1 + time) if poincare else np.r_[time, y]

    def chart(x: Any) -> Any:
        return 2 * x / (1 - _dot(x, x)) if poincare else x[1:]

    def gradient(x: Array) -> Array:
        g = jac(chart(x))
        if not poincare:
            return np.insert(g, 0, 0)
        return 2 * (g + chart(x) * _dot(x, g)) / (1 - _dot(x, x))

    model = geoopt.PoincareBall if poincare else geoopt.Lorentz
    manifold = model(torch.tensor(1.0, dtype=dtype))
    return Instance(
        manifold, lambda x: fun(chart(x)), gradient, point(start), point(centre), _relative
    )


FAMILIES: dict[str, Callable[[Draw], Instance]] = {
    "quadratic": quadratic,
    "soft-absolute": soft_absolute,
    "double-well": double_well,
    "sphere": sphere,
    "complex-sphere": partial(sphere, complex_=True),
    "sphere-rows": sphere_rows,
    "stiefel": stiefel,
    "grassmann": grassmann,
    "generalized-stiefel": generalized_stiefel,
    "product": product,
    "rotations": rotations,
    "positive-likelihood": likelihood,
    "positive-riccati": riccati,
    "fixed-rank": fixed_rank,
    "weighted-rank": weighted_rank,
    "spectral-sphere": spectral_sphere,
    "spectral-kink": spectral_kink,
    "spectral-ball": partial(spectral_kink, ball=True),
    "ball": ball,
    "box": box,
    "simplex": simplex,
    "lorentz": hyperbolic,
    "poincare": partial(hyperbolic, poincare=True),
}
COUNT = 90 * len(FAMILIES)


def family(index: int) -> str:
    return list(FAMILIES)[index % len(FAMILIES)]


def problem(index: int) -> Problem:
    """Build one problem of the sweep, from its index alone."""
    if not 0 <= index < COUNT:
        raise IndexError(f"The problems are numbered from 0 to {COUNT - 1}, not {index}.")
    draw = Draw(index)
    built = FAMILIES[family(index)](draw)

    def fun(x: Any) -> Any:
        return draw.scale * (built.fun(x) + draw.offset)

    def jac(x: Any) -> Any:
        return _each(lambda part: draw.scale * part, built.jac(x))

    def distance(x: Any) -> float:
        x = _each(_double, x)
        return built.distance(x, built.answer) if np.isfinite(_entries(x)).all() else math.inf

    description = (
        f"{family(index)}, {draw.precision}, {_entries(built.start).size} coordinates, "
        f"κ {draw.condition:.0e} {'clustered' if draw.clustered else 'spread'} "
        f"{'rotated' if draw.rotated else 'aligned'}, scale {draw.scale:g}, "
        f"offset {draw.offset:g}, {built.origin} start, {draw.gradient}"
    )
    return Problem(
        index,
        family(index),
        description,
        draw.precision,
        fun,
        _each(draw.put, built.start),
        built.manifold,
        jac if draw.gradient == "jac" else None,
        built.answer,
        distance,
        0.0 if built.lapack is None else distance(built.lapack),
    )
