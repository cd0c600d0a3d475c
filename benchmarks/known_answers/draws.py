"""A problem's random settings, and helpers for arrays and tensors alike."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
import torch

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
        return in_double(self.working(a))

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


def for_each(function: Callable[[Any], Any], x: Any) -> Any:
    return tuple(map(function, x)) if isinstance(x, tuple | list) else function(x)


def in_double(x: Any) -> Array:
    x = x.numpy(force=True) if isinstance(x, torch.Tensor) else np.asarray(x)
    return x.astype(complex if np.iscomplexobj(x) else float)


def real_entries(x: Any) -> Array:
    """Return a point's real coordinates."""
    parts = x if isinstance(x, tuple) else (x,)
    return np.concatenate([part.ravel().view(float) for part in parts])


def divide(a: Any, b: Any) -> Any:
    """Return a⁻¹b. A trial point that is singular gives NaN, as in any cost that overflows."""
    if isinstance(a, torch.Tensor):
        return torch.linalg.solve_ex(a, b).result
    *_, x, info = scipy.linalg.get_lapack_funcs("gesv", (a, b))(a, b)
    return x * math.nan if info else x


def inner(a: Any, b: Any) -> Any:
    return (a.conj() * b).sum().real


def multiplier(draw: Draw) -> float:
    """Return a power of two within the Hessian's spectrum, which scales data without rounding."""
    return 2.0 ** math.floor(draw.rng.uniform(0, math.log2(draw.condition)))
