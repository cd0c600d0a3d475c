"""`minimize` on manifolds."""

import numpy as np
import torch
from scipy.linalg import eigh_tridiagonal
from scipy.spatial.transform import Rotation
from torch import Tensor

import manifold_caution as mc

from .common import EPS, EPS32, Array, Problem, Rng, family, largest, orthogonal


def unsigned(x: Array, answer: Array) -> float:
    """Return the largest distance between matching columns, whatever their signs."""
    return largest(np.minimum(*(np.linalg.norm(x + s * answer, axis=0) for s in (1, -1))))


@family()
def quantum_well(rng: Rng, seed: int) -> Problem:
    """An electron's ground state in joules. Odd seeds start with odd parity, above a saddle."""
    n = 40 + 20 * seed
    z = (np.arange(n) - (n - 1) / 2) / (n / 2)
    hop = 6.1e-39 / (1e-8 / n) ** 2
    diagonal = 2 * hop + 1.6e-19 * (rng.uniform(0.1, 1) * z**2 + rng.uniform(0, 1) * (z * z) ** 2)
    ground = eigh_tridiagonal(diagonal / hop, -np.ones(n - 1))[1][:, 0]

    def energy(x: Array) -> Array:
        return diagonal * x - hop * (np.r_[x[1:], 0] + np.r_[0, x[:-1]])

    return Problem(
        lambda x: x @ energy(x),
        z / np.linalg.norm(z) if seed % 2 else np.full(n, n**-0.5),
        ground,
        distance=lambda x: unsigned(x, ground),
        manifold=mc.Sphere(),
        kwargs={"jac": lambda x: 2 * energy(x)},
    )


@family()
def single_components(rng: Rng, seed: int) -> Problem:
    """Three ordered principal axes in float32. Floor: eps times the weighted variance over gap."""
    n, basis = 5 + 4 * seed, orthogonal(rng, 5 + 4 * seed)
    c = torch.tensor(basis * (250 * rng.uniform(0.5, 0.9) ** np.arange(n)) @ basis.T).float()
    values, vectors = np.linalg.eigh((c.double() + c.double().T).numpy() / 2)
    answer, weights = vectors[:, :-4:-1], torch.tensor([3.0, 2, 1])
    return Problem(
        lambda x: -(x * (c @ x) * weights).sum(),
        torch.eye(n, 3),
        answer,
        distance=lambda x: unsigned(x, answer),
        manifold=mc.Stiefel(),
        single=True,
        floor=EPS32 * 3 * values[-1] / np.diff(values[-4:]).min(),
    )


@family()
def jammed_subspace(rng: Rng, seed: int) -> Problem:
    """Two weak sources beside a jammer of up to 85 dB. Floor: eps times its power over the gap."""
    n, power = 6 + 2 * seed, 10 ** (4 + seed / 2)
    basis = orthogonal(rng, n)
    c = torch.tensor(basis * np.r_[power, 3, 2, rng.uniform(0.5, 1, n - 3)] @ basis.T)
    answer = basis[:, :3]
    return Problem(
        lambda x: -(x * (c @ x)).sum(),
        torch.eye(n, 3, dtype=torch.float64),
        answer,
        distance=lambda x: largest(x @ x.T - answer @ answer.T),
        manifold=mc.Grassmann(),
        floor=EPS * power,
    )


@family()
def flipped_attitude(rng: Rng, seed: int) -> Problem:
    """Wahba's problem with no gradient, from half a turn away: exactly a saddle for odd seeds."""
    stars = rng.normal([0, 0, 1], 0.2, (5 + seed, 3))
    stars /= np.linalg.norm(stars, axis=1, keepdims=True)
    seen = Rotation.from_quat(rng.normal(size=4)).apply(stars) + rng.normal(0, 1e-4, stars.shape)
    answer = Rotation.align_vectors(seen, stars)[0].as_matrix()
    axis = np.linalg.svd(seen.T @ stars)[2][seed % 3] + (1 - seed % 2) * rng.normal(0, 1e-3, 3)
    x0 = answer @ (2 * np.outer(axis, axis) / (axis @ axis) - np.eye(3))
    return Problem(lambda r: ((stars @ r.T - seen) ** 2).sum(), x0, answer, manifold=mc.Rotations())


@family()
def sensor_covariance(rng: Rng, seed: int) -> Problem:
    """A Gaussian likelihood of channels in unlike units. Errors are taken after whitening."""
    n = 2 + seed // 2
    data = rng.normal(size=(80, n)) @ (orthogonal(rng, n) + 0.5 * np.eye(n))
    data = (data + rng.uniform(0, 20, n)) * np.logspace(-1 - seed / 9, 1 + seed / 4.5, n)
    answer = {"mean": data.mean(0), "cov": np.cov(data.T, bias=True)}
    white, samples = np.linalg.inv(np.linalg.cholesky(answer["cov"])), torch.tensor(data)

    def fun(x: dict[str, Tensor]) -> Tensor:
        d = samples - x["mean"]
        return 40 * x["cov"].logdet() + (d @ torch.linalg.inv_ex(x["cov"])[0] * d).sum() / 2

    def distance(x: dict[str, Array]) -> float:
        return largest(white @ (x["mean"] - answer["mean"]), white @ x["cov"] @ white.T - np.eye(n))

    x0 = {"mean": torch.zeros(n).double(), "cov": torch.eye(n).double()}
    manifold = {"mean": mc.Euclidean(), "cov": mc.PositiveDefinite()}
    return Problem(fun, x0, answer, distance=distance, manifold=manifold)


@family()
def strain_mixture(rng: Rng, seed: int) -> Problem:
    """The proportions of similar strains from a million reads. Some are rare, and some absent."""
    n = 5 + seed
    profiles = (0.9 * rng.dirichlet(np.full(60, 5)) + 0.1 * rng.dirichlet(np.ones(60), n)).T
    answer = np.r_[np.logspace(0, -4, n - 2), 0, 0]
    answer /= answer.sum()
    tilt = np.linalg.lstsq(profiles.T, -np.eye(n)[-1], rcond=None)[0]
    counts = 1e6 * (profiles @ answer) * (1 + 0.02 * tilt / largest(tilt))
    return Problem(
        lambda w: -counts @ np.log(profiles @ w),
        np.ones(n) / n,
        answer,
        manifold=mc.Simplex(),
        kwargs={"jac": lambda w: -profiles.T @ (counts / (profiles @ w))},
    )
