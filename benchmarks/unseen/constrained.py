"""`minimize` with bounds and constraints. Most answers are built from the KKT conditions."""

import numpy as np
import torch
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint
from torch import Tensor

from .common import EPS, Array, Problem, Rng, family


@family()
def order_quantities(rng: Rng, seed: int) -> Problem:
    """Lot sizes within limits, beside a fixed cost of up to 1e11. The gradient is exact."""
    n, fixed = 6 + seed, 10 ** (6.5 + seed / 2)
    setup, holding = 10 ** rng.uniform(3, 7, n), 10 ** rng.uniform(-2, 2, n)
    answer = np.clip(np.sqrt(setup / holding), 20, 5000)
    return Problem(
        lambda q: fixed + (setup / q + holding * q).sum(),
        np.full(n, 100.0),
        answer,
        answer,
        kwargs={"jac": lambda q: holding - setup / q**2, "bounds": [(20, 5000)] * n},
    )


@family()
def gas_equilibrium(rng: Rng, seed: int) -> Problem:
    """Gibbs energy under element balances, with traces down to 1e-8. Errors are relative."""
    n = 7 + seed
    atoms = np.c_[2 * np.eye(3), rng.multinomial(3, np.ones(3) / 3, n - 3).T]
    answer = np.r_[rng.uniform(0.5, 2, 3), np.logspace(-1, -3.5 - seed / 2, n - 3)]
    standard = atoms.T @ rng.uniform(-12, -3, 3) - np.log(answer / answer.sum())

    def potential(x: Array) -> Array:
        return 8.314 * 1500 * (standard + np.log(x / x.sum()))

    balance = LinearConstraint(atoms, atoms @ answer, atoms @ answer)
    kwargs = {"jac": potential, "bounds": [(1e-20, None)] * n, "constraints": balance}
    return Problem(lambda x: x @ potential(x), np.full(n, 0.3), answer, answer, kwargs=kwargs)


@family()
def sector_portfolio(rng: Rng, seed: int) -> Problem:
    """Long-only mean and variance of daily returns, with redundant budgets and weak bounds."""
    n = 9 + 6 * seed
    factors = rng.normal(0.005, 0.005, (n, 3))
    risk = factors @ factors.T + np.diag(10 ** rng.uniform(-7, -4, n))
    held = (np.arange(n) < 3) | (rng.random(n) < 0.5)
    answer = held * rng.uniform(0.1, 1, n)
    answer /= answer.sum()
    sums = np.vstack([np.arange(n) % 3 == np.arange(3)[:, None], np.ones(n)])
    slack = ~held * rng.choice([0, 1e-6, 1e-4], n)
    mean = risk @ answer + sums.T @ rng.uniform(0, 2e-4, 4) - slack
    kwargs = {
        "jac": lambda w: risk @ w - mean,
        "bounds": Bounds(np.zeros(n), np.ones(n)),
        "constraints": LinearConstraint(sums, sums @ answer, sums @ answer),
    }
    return Problem(lambda w: w @ risk @ w / 2 - mean @ w, np.ones(n) / n, answer, kwargs=kwargs)


@family()
def stepped_cantilever(rng: Rng, seed: int) -> Problem:
    """The lightest square sections for a limit on deflection, in SI units with no gradients."""
    n, force, limit = 3 + seed, 10 ** rng.uniform(2, 5), 10 ** rng.uniform(-5, -2)
    give = 4 * force / 2.1e11 * np.diff(np.linspace(0, 2, n + 1) ** 3)
    answer = give ** (1 / 6) * ((give ** (1 / 3)).sum() / limit) ** 0.25
    kwargs = {
        "bounds": [(1e-3, 2)] * n,
        "constraints": {"type": "ineq", "fun": lambda x: limit - (give / x**4).sum()},
    }
    return Problem(lambda x: 7850 * 2 / n * x @ x, np.full(n, 0.1), answer, answer, kwargs=kwargs)


@family(smooth=False)
def touching_ranges(rng: Rng, seed: int) -> Problem:
    """The only feasible point is where two balls touch, and has no multipliers. Floor: √eps."""
    axis = rng.permutation([2.0, 3, 6]) * rng.choice([-1, 1], 3)
    touch, k = 1.0 * rng.integers(-9, 10, 3), 1 + seed % 3
    centres = torch.tensor(np.array([touch + axis, touch - k * axis]))
    target, x0 = torch.tensor(touch + rng.normal(0, 7, (2, 3)))
    within = NonlinearConstraint(lambda x: (x - centres).square().sum(1), -np.inf, [49, 49 * k * k])
    kwargs = {"constraints": within}
    return Problem(
        lambda x: (x - target).square().sum(), x0, touch, 7 * k, kwargs=kwargs, floor=EPS**0.5
    )


@family(smooth=False)
def overloaded_grid(rng: Rng, seed: int) -> Problem:
    """No minimum: demand in watts exceeds what the plants can deliver, by a share down to 1e-5."""
    n = 4 + seed
    top, price = rng.uniform(5e7, 8e8, n), rng.uniform(2e-5, 9e-5, n)
    loss = rng.uniform(0.01, 0.05, n) / top
    demand = (top - loss * top**2).sum() * (1 + 10 ** (-2 - seed / 3))
    balance = {
        "type": "eq",
        "fun": lambda p: (p - loss * p**2).sum() - demand,
        "jac": lambda p: (1 - 2 * loss * p)[None],
    }
    kwargs = {"jac": lambda _: price.copy(), "bounds": Bounds(top / 5, top), "constraints": balance}
    return Problem(lambda p: price @ p, top / 2, None, kwargs=kwargs)


@family()
def ion_thruster(rng: Rng, seed: int) -> Problem:
    """The least energy to a given place and speed, in up to 300 saturating steps, in SI units."""
    n, dt, mass, most = 30 + 30 * seed, 600.0, 450.0, 0.02
    left = np.arange(n)[::-1] + 0.5
    effect = np.array([dt * dt * left, np.full(n, dt)]) / mass
    answer = most * np.clip(rng.uniform(2, 5) * (left / n - rng.uniform(0.3, 0.7)), -1, 1)
    kwargs = {
        "jac": lambda u: 2 * dt * u,
        "bounds": [(-most, most)] * n,
        "constraints": LinearConstraint(effect, effect @ answer, effect @ answer),
    }
    return Problem(lambda u: dt * u @ u, np.zeros(n), answer, most, kwargs=kwargs)


@family()
def hanging_lamps(rng: Rng, seed: int) -> Problem:
    """Unequal masses on cords of half a metre, from a straight line. The problem is convex."""
    n = 3 + 2 * seed
    weight = 9.81 * 10 ** rng.uniform(-2, 1, n)
    lift = np.r_[0, weight.cumsum()] - weight.sum() * rng.uniform(0.3, 0.7)
    tension = np.c_[np.full(n + 1, weight.sum() * rng.uniform(0.1, 1)), lift]
    nodes = (0.5 * tension / np.linalg.norm(tension, axis=1, keepdims=True)).cumsum(0)
    end, load = torch.tensor(nodes[-1:]), torch.tensor(weight)

    def slack(x: Tensor) -> Tensor:
        return 0.25 - torch.cat([0 * end, x, end]).diff(dim=0).square().sum(1)

    x0 = end * torch.arange(1, n + 1)[:, None] / (n + 1)
    kwargs = {"constraints": {"type": "ineq", "fun": slack}}
    return Problem(lambda x: load @ x[:, 1], x0, nodes[:-1], 0.5, kwargs=kwargs)
