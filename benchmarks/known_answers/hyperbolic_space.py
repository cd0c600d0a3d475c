"""Families in hyperbolic space."""

import math
from typing import Any

import geoopt
import numpy as np
import torch

from .draws import Array, Draw, Instance, inner
from .references import centred_form, relative_error


def hyperbolic(draw: Draw, poincare: bool = False) -> Instance:
    """A convex quadratic in the hyperboloid's spatial coordinates, which are a global chart."""
    n = draw.size
    centre, start = (draw.orthonormal(n, 1)[:, 0] * draw.rng.uniform(0.5, 3) for _ in range(2))
    centre = draw.round(centre)
    fun, jac = centred_form(draw, draw.hessian(n), centre, np.zeros(n))
    dtype = getattr(torch, draw.precision)

    def point(y: Array) -> Array:
        time = math.sqrt(1 + y @ y)
        return y / (1 + time) if poincare else np.r_[time, y]

    def chart(x: Any) -> Any:
        return 2 * x / (1 - inner(x, x)) if poincare else x[1:]

    def gradient(x: Array) -> Array:
        g = jac(chart(x))
        if not poincare:
            return np.insert(g, 0, 0)
        return 2 * (g + chart(x) * inner(x, g)) / (1 - inner(x, x))

    model = geoopt.PoincareBall if poincare else geoopt.Lorentz
    manifold = model(torch.tensor(1.0, dtype=dtype))
    return Instance(
        manifold, lambda x: fun(chart(x)), gradient, point(start), point(centre), relative_error
    )
