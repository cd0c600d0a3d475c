"""Families on convex sets, built backwards from the KKT conditions."""

import math

import numpy as np

import manifold_caution as mc

from .draws import Array, Draw, Instance, in_double, multiplier
from .references import _residual, centred_form, flat_error, quadratic_form, refined_solve


def ball(draw: Draw) -> Instance:
    """A convex quadratic whose answer is on the boundary, or now and then inside."""
    answer = draw.round(draw.normal(n := draw.size) * draw.pick(0.5, 4) / math.sqrt(n))
    inside = draw.pick(False, False, False, True)
    radius = float(np.linalg.norm(answer)) * (1.25 if inside else 1)
    return Instance(
        mc.Ball(radius),
        *centred_form(draw, draw.hessian(n), answer, answer * (0 if inside else -multiplier(draw))),
        draw.orthonormal(n, 1)[:, 0] * radius * draw.rng.random(),
        answer,
        flat_error,
    )


def _free(draw: Draw) -> Array:
    """Return which entries are off their bounds: two at least."""
    return draw.rng.permutation(draw.size) < draw.rng.integers(2, draw.size, endpoint=True)


def box(draw: Draw) -> Instance:
    """½xᵀHx − bᵀx on [−1, 1]ⁿ. LAPACK solves for the free entries."""
    h, free = draw.hessian(n := draw.size), _free(draw)
    bound = draw.rng.choice([-1.0, 1.0], n) * ~free
    slope = -bound * multiplier(draw) * draw.rng.uniform(1, 2, n)
    b = draw.round(h @ (bound + free * draw.rng.uniform(-0.8, 0.8, n)) - slope)
    answer = refined_solve(draw, np.where(free[:, None], h, np.eye(n)), np.where(free, b, bound))[0]
    assert (abs(answer[free]) < 1).all()
    assert (_residual(h, answer, b) * bound < 0)[~free].all()
    # LAPACK gets the reduced system, since pivoting would mix the bounds' rows with H's.
    reduced = draw.working(b[free]) - draw.working(h[free]) @ draw.working(bound)
    answer, lapack = np.where(free, answer, bound), bound.copy()
    lapack[free] = refined_solve(draw, h[np.ix_(free, free)], in_double(reduced))[1]
    start = draw.rng.uniform(-1, 1, n)
    return Instance(mc.Box(-1, 1), *quadratic_form(draw, h, b), start, answer, flat_error, lapack)


def simplex(draw: Draw) -> Instance:
    """½xᵀHx − bᵀx on the simplex. LAPACK solves the KKT system of the free entries."""
    h, free = draw.hessian(n := draw.size), _free(draw)
    point = free * draw.rng.uniform(1, 2, n)
    slope = draw.normal(1) + multiplier(draw) * ~free * draw.rng.uniform(1, 2, n)
    b = draw.round(h @ point / point.sum() - slope)
    weight = 2.0 ** math.frexp(draw.condition)[1]  # balances the rows, which LU needs
    ones = np.full((free.sum(), 1), weight)
    kkt = np.block([[h[np.ix_(free, free)], ones], [ones.T, np.zeros((1, 1))]])
    exact, rough = refined_solve(draw, kkt, np.r_[b[free], weight])
    answer, lapack = np.zeros(n), np.zeros(n)
    answer[free], lapack[free] = exact[:-1], rough[:-1]
    assert (answer[free] > 0).all()
    assert (_residual(h, answer, b) + weight * exact[-1] > 0)[~free].all()
    start = draw.rng.dirichlet(np.ones(n))
    return Instance(mc.Simplex(), *quadratic_form(draw, h, b), start, answer, flat_error, lapack)
