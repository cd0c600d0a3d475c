"""`least_squares`. Noise that is orthogonal to the Jacobian leaves the true values stationary."""

from functools import partial

import numpy as np
import torch
from scipy.spatial.transform import Rotation

import manifold_caution as mc

from .common import EPS, EPS32, Array, Problem, Rng, family, largest

fit = partial(Problem, solver="least_squares")


def noise(rng: Rng, size: float, *columns: Array) -> Array:
    """Draw noise that is orthogonal to each of the columns."""
    q = np.linalg.qr(np.column_stack(columns))[0]
    e = rng.normal(0, size, len(q))
    return e - q @ (q.T @ e)


@family()
def arrhenius_rates(rng: Rng, seed: int) -> Problem:
    """A prefactor near 1e12 and an energy, with no Jacobian. Their units are itself and RT."""
    rt = 8.314 * np.linspace(300, 320 + 8 * seed, 15)
    answer = np.array([10 ** rng.uniform(11, 13), rng.uniform(9e4, 1.2e5)])
    rate = answer[0] * np.exp(-answer[1] / rt)
    seen = rate + noise(rng, 0.01 * rate.mean(), rate, rate / rt)
    unit = np.array([answer[0], rt[0]])
    return fit(lambda x: x[0] * np.exp(-x[1] / rt) - seen, np.array([1e11, 9e4]), answer, unit)


@family()
def twin_lifetimes(rng: Rng, seed: int) -> Problem:
    """Two equal populations that decay in nanoseconds, from equal rates, which lead to a saddle."""
    t = np.linspace(0, 2e-8, 100)
    answer = np.array([5e3, 2e8, 2e8 * (1.5 + seed / 2)]) * rng.uniform(0.9, 1.1, 3)
    slow, fast = np.exp(-answer[1:, None] * t)
    seen = torch.tensor(answer[0] * (slow + fast) + noise(rng, 5, slow + fast, t * slow, t * fast))
    times = torch.tensor(t)
    return fit(
        lambda x: x[0] * (-x[1:, None] * times).exp().sum(0) - seen,
        torch.tensor([4e3, 3e8, 3e8], dtype=torch.float64),
        answer,
        distance=lambda x: largest(np.r_[x[0], np.sort(x[1:])] / answer - 1),
    )


@family()
def calendar_trend(rng: Rng, seed: int) -> Problem:
    """A cubic or quartic in the raw year. The error is the curve's, over the data's spread.

    Floor: eps times the sum of the terms' magnitudes, in the same unit.
    """
    year, degree = np.arange(1980.0 + seed, 2025), 3 + seed % 2
    y = 380 + np.polyval(rng.normal(0, 10, degree + 1), (year - 2005) / 20)
    y += rng.normal(size=len(year))
    curve, powers = np.polynomial.Polynomial.fit(year, y, degree), np.vander(year, degree + 1)
    answer = curve.convert().coef[::-1]
    return fit(
        lambda c: powers @ c - y,
        np.zeros(degree + 1),
        answer,
        distance=lambda c: largest(powers @ c - curve(year)) / y.std(),
        kwargs={"jac": lambda _: powers.copy()},
        floor=EPS * largest(powers @ np.abs(answer)) / y.std(),
    )


@family()
def survey_registration(rng: Rng, seed: int) -> Problem:
    """A rigid motion of a site up to 3,000 km from the origin. The shift's unit is its size."""
    local = rng.normal(0, [30, 20, 5], (25, 3))
    points = local + 10 ** (2 + seed / 2) * np.array([0.1, 1, 0])
    seen = Rotation.from_rotvec(rng.normal(0, 0.5, 3)).apply(local) + rng.normal(0, 0.02, (25, 3))
    centre, target = points.mean(0), seen.mean(0)
    turn = Rotation.align_vectors(seen - target, points - centre)[0].as_matrix()
    p, q = torch.tensor(points), torch.tensor(seen)
    return fit(
        lambda x: p @ x[0].T + x[1] - q,
        (torch.eye(3).double(), torch.zeros(3).double()),
        (turn, target - turn @ centre),
        distance=lambda x: largest(x[0] - turn, (x[0] @ centre + x[1] - target) / 30),
        manifold=(mc.Rotations(), mc.Euclidean()),
    )


@family()
def single_cooling(rng: Rng, seed: int) -> Problem:
    """A cooling curve in kelvins and float32. Floor: eps times 300 K through the pseudoinverse."""
    t, drop, rate = np.arange(0.0, 3600, 60), 40 / 1.4**seed, rng.uniform(5e-4, 2e-3)
    answer, decay = np.array([rng.uniform(285, 300), drop, rate]), np.exp(-rate * t)
    columns = drop * np.array([np.ones(60), decay, -rate * t * decay])
    seen = torch.tensor(answer[0] + drop * decay + noise(rng, 0.02, *columns)).float()
    times = torch.tensor(t).float()
    return fit(
        lambda x: x[0] + x[1] * (-x[2] * times).exp() - seen,
        torch.tensor([293, 10, 1e-3]),
        answer,
        np.array([drop, drop, rate]),
        single=True,
        floor=EPS32 * 300 * np.linalg.norm(np.linalg.pinv(columns), 2),
    )


@family(smooth=False)
def unsaturated_enzyme(rng: Rng, seed: int) -> Problem:
    """No minimum: a saturating law for rates that curve upward, so both constants run away."""
    s = np.linspace(0.1, 2, 8 + seed)
    rate = rng.uniform(1, 10) * s * (1 + rng.uniform(0.01, 0.1) * s)
    return fit(lambda x: x[0] * s / (x[1] + s) - rate, np.ones(2), None, manifold=mc.Box(0.0, None))
