"""Test problems, each as NumPy code with derivatives by hand and as a torch cost for autograd."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io
import scipy.sparse
import torch
from scipy.spatial.distance import pdist, squareform

from .common import gset_laplacian


@dataclass
class Problem:
    name: str
    kind: str  # "sphere", "spheres" (unit rows), "stiefel" or "grassmann"
    x0: np.ndarray
    fun: Callable
    jac: Callable
    hessp: Callable
    torch_fun: Callable


def start(kind: str, shape: tuple[int, ...], seed: int) -> np.ndarray:
    x = np.random.default_rng(seed).standard_normal(shape)
    if kind in ("sphere", "spheres"):
        return x / np.linalg.norm(x, axis=-1, keepdims=True)
    return np.ascontiguousarray(np.linalg.qr(x)[0])


def quadratic(
    name: str, kind: str, a: Any, columns: int | None, seed: int, weights: Any = 1.0
) -> Problem:
    """Minimize tr(XᵀAX·diag(weights))."""
    x0 = start(kind, (a.shape[0],) if columns is None else (a.shape[0], columns), seed)
    twice = 2 * weights

    def jac(x: np.ndarray) -> np.ndarray:
        return (a @ x) * twice

    times, scale = _torch_product(a), torch.tensor(weights, dtype=torch.float64)
    functions = (lambda x: np.vdot(x, jac(x)) / 2, jac, lambda x, v: jac(v))
    return Problem(name, kind, x0, *functions, lambda x: (x * times(x) * scale).sum())


def _torch_product(a: Any) -> Callable[[torch.Tensor], torch.Tensor]:
    """Return x -> Ax for a symmetric A, with SciPy's product if A is sparse."""
    if not scipy.sparse.issparse(a):
        return torch.from_numpy(a).matmul

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, x: torch.Tensor) -> torch.Tensor:
            return torch.from_numpy(a @ x.detach().numpy())

        @staticmethod
        def backward(ctx: Any, grad: torch.Tensor) -> torch.Tensor:
            return Product.apply(grad)

    return Product.apply


def symmetric(n: int, seed: int) -> np.ndarray:
    a = np.random.default_rng(seed).standard_normal((n, n))
    return (a + a.T) / 2


def max_cut(data: Path, graph: str, seed: int) -> Problem:
    cost = -gset_laplacian(data / "gset" / f"{graph}.txt") / 4
    return quadratic(f"max-cut {graph}, {cost.shape[0]}×24", "spheres", cost, 24, seed)


def thomson(count: int, seed: int) -> Problem:
    """Minimize the energy of charges on the sphere in R³."""

    def jac(x: np.ndarray) -> np.ndarray:
        w = squareform(pdist(x) ** -3)
        return w @ x - w.sum(1, keepdims=True) * x

    def hessp(x: np.ndarray, v: np.ndarray) -> np.ndarray:
        inverse, cross = squareform(1 / pdist(x)), x @ v.T
        along = np.add.outer(cross.diagonal(), cross.diagonal()) - cross - cross.T
        w = inverse * inverse * inverse
        dw = -3 * w * inverse * inverse * along
        return w @ v - w.sum(1, keepdims=True) * v + dw @ x - dw.sum(1, keepdims=True) * x

    i, j = torch.triu_indices(count, count, 1)
    functions = (
        lambda x: (1 / pdist(x)).sum(),
        jac,
        hessp,
        lambda x: (2 - 2 * (x @ x.T)[i, j]).rsqrt().sum(),
    )
    return Problem(f"Thomson, {count}×3", "spheres", start("spheres", (count, 3), seed), *functions)


def procrustes(n: int, p: int, seed: int) -> Problem:
    """Minimize ‖AX − B‖² over tall X, which has no closed form."""
    rng = np.random.default_rng(0)
    a = rng.standard_normal((2 * n, n))
    b = a @ start("stiefel", (n, p), 99) + rng.standard_normal((2 * n, p))
    return Problem(
        f"Procrustes, {n}×{p}",
        "stiefel",
        start("stiefel", (n, p), seed),
        lambda x: np.square(a @ x - b).sum(),
        lambda x: 2 * (a.T @ (a @ x - b)),
        lambda x, v: 2 * (a.T @ (a @ v)),
        lambda x: (torch.from_numpy(a) @ x - torch.from_numpy(b)).square().sum(),
    )


def nearest(name: str, kind: str, shape: tuple[int, ...], seed: int) -> Problem:
    """Minimize ‖X − B‖², whose Hessian is nearly a multiple of the identity."""
    b = np.random.default_rng(0).standard_normal(shape)
    functions = (lambda x: np.square(x - b).sum(), lambda x: 2 * (x - b), lambda x, v: 2 * v)
    return Problem(
        name,
        kind,
        start(kind, shape, seed),
        *functions,
        lambda x: (x - torch.from_numpy(b)).square().sum(),
    )


def spiked(n: int, rank: int) -> np.ndarray:
    """Return a symmetric matrix whose least `rank` eigenvalues are far below the rest."""
    spikes = start("stiefel", (n, rank), 98)
    return symmetric(n, 0) / n**0.5 - spikes * np.linspace(12, 8, rank) @ spikes.T


def easy(seed: int) -> Iterator[Problem]:
    """Problems that any method solves in a few dozen steps."""
    yield nearest("nearest frame, 200×10", "stiefel", (200, 10), seed)
    yield nearest("nearest unit rows, 500×20", "spheres", (500, 20), seed)
    yield quadratic("wide gap, 100×3", "grassmann", spiked(100, 3), 3, seed)
    yield quadratic("wide gap, 500", "sphere", spiked(500, 1), None, seed)
    yield quadratic(
        "ordered wide gap, 200×4", "stiefel", spiked(200, 4), 4, seed, np.arange(4.0, 0, -1)
    )


def suite(data: Path, seed: int) -> Iterator[Problem]:
    bus, mesh = (
        scipy.io.mmread(data / "matrices" / f"{n}.mtx").tocsr() for n in ("494_bus", "jagmesh7")
    )
    mesh_laplacian = scipy.sparse.csgraph.laplacian(mesh).tocsr()
    yield quadratic("Rayleigh, 100", "sphere", symmetric(100, 0), None, seed)
    yield quadratic("Rayleigh, 1000", "sphere", symmetric(1000, 0), None, seed)
    yield quadratic("Rayleigh 494_bus", "sphere", bus, None, seed)
    yield max_cut(data, "G1", seed)
    yield max_cut(data, "G43", seed)
    yield thomson(100, seed)
    yield quadratic(
        "ordered PCA, 300×5", "stiefel", symmetric(300, 0), 5, seed, np.arange(5.0, 0, -1)
    )
    yield procrustes(200, 10, seed)
    yield quadratic("subspace, 500×10", "grassmann", symmetric(500, 0), 10, seed)
    yield quadratic("subspace jagmesh7, 1138×4", "grassmann", mesh_laplacian, 4, seed)
    yield from easy(seed)
