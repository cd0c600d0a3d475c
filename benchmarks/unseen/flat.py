"""`minimize` on flat space."""

import zlib

import numpy as np
import torch
from scipy import linalg, optimize, special
from scipy.spatial.distance import pdist
from torch import Tensor

from .common import EPS, Array, Problem, Rng, family, largest, orthogonal


def logistic_fit(a: Array, y: Array, ridge: float = 0.0) -> Array:
    """Fit a well-scaled logistic regression by Newton's method."""
    w = np.zeros(a.shape[1])
    for _ in range(30):
        p = special.expit(a @ w)
        hessian = (a.T * p * (1 - p)) @ a + ridge * np.eye(len(w))
        w -= np.linalg.solve(hessian, a.T @ (p - y) + ridge * w)
    return w


def logistic(a: Array, y: Array, answer: Array | None, unit: Array | float = 1.0) -> Problem:
    """Pose a logistic regression from zero, with its gradient."""
    sign = 1 - 2 * y
    return Problem(
        lambda w: np.logaddexp(0, sign * (a @ w)).mean(),
        np.zeros(a.shape[1]),
        answer,
        unit,
        kwargs={"jac": lambda w: a.T @ (sign * special.expit(sign * (a @ w))) / len(y)},
    )


@family()
def credit_scoring(rng: Rng, seed: int) -> Problem:
    """Logistic regression on raw columns of sizes 1e-4 to 1e6. A unit moves the logit by one."""
    n = 5 + seed
    z = np.c_[np.ones(400), rng.normal(size=(400, n))]
    y = 1.0 * (rng.random(400) < special.expit(z @ rng.normal(0, 0.4, n + 1)))
    z[:, 1:] += rng.uniform(0, 5, n)
    size = np.r_[1, rng.permutation(np.logspace(-4, 6, n))]
    return logistic(z * size, y, logistic_fit(z, y) / size, 1 / size)


@family(smooth=False)
def separated_trial(rng: Rng, seed: int) -> Problem:
    """No minimum: the outcomes are separable, wholly or in one small group that all recover."""
    a = np.c_[np.ones(120), rng.normal(size=(120, 3 + seed // 2))]
    logit = a @ rng.normal(0, 0.5, a.shape[1])
    if seed % 2:
        return logistic(a, 1.0 * (logit > np.median(logit)), None)
    group = np.arange(120) < 6
    return logistic(np.c_[a, group], 1.0 * (group | (rng.random(120) < special.expit(logit))), None)


@family()
def single_classifier(rng: Rng, seed: int) -> Problem:
    """Logistic regression with weight decay in float32, on up to 290 correlated features."""
    n = 20 + 30 * seed
    a = np.float32(rng.normal(size=(600, n)) * np.logspace(0, -1, n) @ orthogonal(rng, n))
    y = np.float32(rng.random(600) < special.expit(a @ rng.normal(0, 3 / n**0.5, n)))
    at, yt = torch.tensor(a), torch.tensor(y)

    def fun(w: Tensor) -> Tensor:
        return torch.nn.functional.binary_cross_entropy_with_logits(at @ w, yt) + 5e-4 * w @ w

    return Problem(fun, torch.zeros(n), logistic_fit(a.astype(float), y, 0.6), single=True)


@family()
def arrival_times(rng: Rng, seed: int) -> Problem:
    """A Gumbel likelihood of Unix times, with no gradient. Floor: eps times time over spread."""
    epoch, spread = 1.7e9, 30 * 2.0**seed
    t = epoch + rng.gumbel(0, spread, 200)
    d = (t - epoch) / spread
    b = optimize.brentq(lambda b: b - d.mean() + d @ special.softmax(-d / b), 0.1, 10, xtol=1e-15)
    answer = np.array([epoch - spread * b * np.log(np.exp(-d / b).mean()), np.log(spread * b)])

    def fun(x: Array) -> float:
        z = (t - x[0]) / np.exp(x[1])
        return (x[1] + z + np.exp(-z)).sum()

    x0 = np.array([t.mean(), np.log(t.std())])
    return Problem(fun, x0, answer, np.array([spread, 1]), floor=EPS * epoch / spread)


@family()
def argon_cluster(rng: Rng, seed: int) -> Problem:
    """Four Lennard-Jones atoms in metres and joules. Odd seeds start in a plane, with a saddle."""
    bond, depth = 3.82e-10, 1.65e-21
    i, j = torch.triu_indices(4, 4, 1)

    def fun(x: Tensor) -> Tensor:
        s = (bond**2 / (x[i] - x[j]).square().sum(1)) ** 3
        return depth * (s * s - 2 * s).sum()

    x0 = np.array([[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0]]) + rng.normal(0, 0.08, (4, 3))
    x0[:, 2] *= 1 - seed % 2
    answer = bond * np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]]) / 8**0.5
    x0 = torch.tensor(1.1 * bond * x0)
    return Problem(fun, x0, answer, distance=lambda x: largest(pdist(x) / bond - 1))


@family()
def noisy_simulator(rng: Rng, seed: int) -> Problem:
    """A process cost with repeatable noise, and no gradient.

    The least curvature is 1, so the floor is that of central differences: noise ** (2/3).
    """
    n, noise = 3 + seed // 2, 10 ** (-11 + 0.4 * seed)
    unit = 10 ** rng.uniform(-1, 2, n)
    best, a = unit * rng.uniform(1, 4, n), orthogonal(rng, n) * np.linspace(1, 3, n)

    def fun(x: Array) -> float:
        z = a @ ((x - best) / unit)
        return np.sqrt(1 + z @ z) + noise * (zlib.crc32(x.tobytes()) / 2**31 - 1)

    return Problem(fun, best + unit * rng.normal(size=n), best, unit, floor=noise ** (2 / 3))


@family()
def loaded_beam(rng: Rng, seed: int) -> Problem:
    """A steel beam's energy at up to 200 nodes, of condition n⁴. The unit is the tip's drop."""
    n = 20 + 20 * seed
    stiffness, load = 2.1e11 * 8e-6 * (n / 3) ** 3, rng.uniform(0, 2e3, n) / n

    def bend(w: Array) -> Array:
        return np.diff(np.r_[0, 0, w], 2)

    answer = load[::-1].cumsum().cumsum()[::-1].cumsum().cumsum() / stiffness
    return Problem(
        lambda w: stiffness / 2 * bend(w) @ bend(w) - load @ w,
        np.zeros(n),
        answer,
        answer[-1],
        kwargs={"jac": lambda w: stiffness * np.diff(np.r_[bend(w), 0, 0], 2) - load},
    )


@family()
def regulator_gain(rng: Rng, seed: int) -> Problem:
    """A feedback gain with no gradient. The cost is infinite where the loop is unstable."""
    n = 3 + seed % 4
    a, b = rng.normal(size=(n, n)), rng.normal(size=(n, 2))
    a *= (1 - 10 ** (-1 - seed / 4)) / largest(np.linalg.eigvals(a))
    p = linalg.solve_discrete_are(a, b, np.eye(n), np.eye(2))
    gain = np.linalg.solve(np.eye(2) + b.T @ p @ b, b.T @ p @ a)

    def fun(k: Array) -> float:
        loop = a - b @ k
        if not np.isfinite(loop).all() or largest(np.linalg.eigvals(loop)) >= 1 - 1e-10:
            return np.inf
        return np.trace(linalg.solve_discrete_lyapunov(loop.T, np.eye(n) + k.T @ k))

    return Problem(fun, np.zeros((2, n)), gain, np.linalg.norm(gain))


@family(smooth=False)
def median_regression(rng: Rng, seed: int) -> Problem:
    """Least absolute deviations. The answer is the vertex that the simplex method finds."""
    n = 2 + seed
    a = np.c_[np.ones(81), rng.normal(size=(81, n - 1))]
    y = a @ rng.normal(size=n) + rng.standard_t(2, 81)
    dual = optimize.linprog(-y, A_eq=a.T, b_eq=np.zeros(n), bounds=(-1, 1), method="highs-ds").x
    exact = np.argsort(np.abs(dual))[:n]
    at, yt = torch.tensor(a), torch.tensor(y)
    x0 = torch.zeros(n, dtype=torch.float64)
    return Problem(lambda w: (at @ w - yt).abs().sum(), x0, np.linalg.solve(a[exact], y[exact]))


@family(smooth=False)
def depot_site(rng: Rng, seed: int) -> Problem:
    """Weber's problem in map metres, from one town. The answer is the kink at another."""
    towns = np.array([4.5e5, 5.4e6]) + rng.normal(0, 1e4, (6 + seed, 2))
    away, demand = towns[1:] - towns[0], rng.uniform(1, 5, len(towns))
    pull = np.linalg.norm((demand[1:] / np.linalg.norm(away, axis=1)) @ away)
    demand[0] = pull * rng.uniform(1.05, 2)
    return Problem(
        lambda x: demand @ np.linalg.norm(towns - x, axis=1), towns[1].copy(), towns[0], 1e4
    )
