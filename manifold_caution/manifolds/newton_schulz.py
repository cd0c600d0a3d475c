"""Functions of singular values from matrix products alone, with no wait for the device.

An accelerator multiplies a stack of matrices in float16 a hundred times as fast as it factorizes
them. Each iteration here is given an input that is bounded by construction, and has a margin far
above the rounding. bfloat16, whose rounding is eight times as coarse, would not leave one.
"""

import math
from functools import cache
from typing import Any

import torch
from torch import Tensor

from .linalg import is_wide, length, tall, working_dtype
from .space import EmbeddedSpace, with_length

LONGEST_STEP = 2.0
"""In radii and in the spectral norm. After it, a matrix has σ₁² − 1 ≤ 8."""
GREATEST_EXCESS = 8.5
"""That, with room for the manifolds' tolerances."""
RESOLUTION = 2e-4
"""The least eigenvalue whose sign is found, as a share of the bound. It is float16's rounding."""
STEEPEST = 1.6
"""The most by which Newton and Schulz's cubic is sped up. It then keeps the sign of any value up to
1.08, and is bounded by 1 up to 1.25."""
BOUND_SQUARINGS, NORM_SQUARINGS, VECTOR_SQUARINGS = 2, 5, 9
HELD_NORM = 128
"""A square then fits in float16, and the entries of a large matrix are far above its least."""
NORM_ERROR = 1.02
"""The most by which a step can be longer than it was measured, as a factor."""


def is_accelerated(x: Tensor) -> bool:
    return not x.is_cpu


def product_dtype(x: Tensor) -> torch.dtype:
    return torch.float16 if is_accelerated(x) and x.dtype == torch.float32 else x.dtype


def _add_product(
    c: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1, overwrites: bool = False
) -> Tensor:
    """Return β·c + α·a·b, with any leading axes. A copy is spared if `c` is not needed again."""
    stacks = (m.reshape(-1, *m.shape[-2:]) for m in (c, a, b))
    function: Any = Tensor.baddbmm_ if overwrites else torch.baddbmm
    return function(*stacks, beta=beta, alpha=alpha).view(c.shape)


def _gram(x: Tensor) -> Tensor:
    """Return the smaller of xᴴx and xxᴴ."""
    return x @ x.mH if is_wide(x) else x.mH @ x


def _norm(x: Tensor) -> Tensor:
    """Return Frobenius's. A CPU adds term by term, and would err by half on 10⁸ of them."""
    return length(length(x, 1), 2) if x.is_cpu else length(x, 2)


def _factors(x: Tensor, f: Tensor) -> tuple[Tensor, Tensor]:
    """Put a function `f` of that Gram matrix on its side of `x`."""
    return (f, x) if is_wide(x) else (x, f)


def _scaled_down(x: Tensor, eps: float = 0.0) -> tuple[Tensor, Tensor]:
    """Divide `x` by its Frobenius norm, or at least by `eps`. Also return that divisor."""
    peak = torch.linalg.vector_norm(x, torch.inf, (-2, -1), keepdim=True)
    peak.clamp_min_(max(eps, torch.finfo(x.dtype).tiny))
    scaled = torch.div(x, peak, out=torch.empty_like(x, dtype=product_dtype(x)))
    norm = _norm(scaled).clamp_min_(1)
    return scaled.div_(norm), peak * norm


def orthogonalized(
    x: Tensor, coefficients: tuple[float, float, float], steps: int, eps: float
) -> Tensor:
    """Bring the singular values near 1, by Muon's quintic. The result is in the products' dtype."""
    (a, b, c), (x, _) = coefficients, _scaled_down(x, eps)
    for _ in range(steps):
        gram = _gram(x)
        x = _add_product(x, *_factors(x, _add_product(gram, gram, gram, b, c)), beta=a)
    return x


def norm_bound(x: Tensor) -> Tensor:
    """Return Schatten's 16-norm: at least σ₁, and for a rank of 1024 at most 1.54 times it."""
    power, size = _scaled_down(x)
    power, norms = _gram(power), []
    for _ in range(BOUND_SQUARINGS):
        norms.append(_norm(power))
        power = _gram(power.div_(norms[-1]))
    share = _norm(power)
    for norm in reversed(norms):
        share = share.sqrt_().mul_(norm)
    return size * share.sqrt_().nan_to_num_(0)


def leading_vector(x: Tensor, squarings: int = VECTOR_SQUARINGS) -> Tensor:
    """Return a right singular vector of `tall(x)`, as a column, on which it has nearly its norm.

    This is the power method with 2^(squarings + 2) steps. It starts from the axis that has most of
    the result, so it cannot miss. By default the norm is within 1e-3, however the values lie.
    """
    power, zero = x, x.new_zeros((), dtype=product_dtype(x))
    for _ in range(squarings + 1):
        held = torch.empty_like(power, dtype=zero.dtype)
        power = _gram(torch.addcdiv(zero, power, _norm(power), value=HELD_NORM, out=held))
    power = (power.mT if is_wide(x) else power).to(working_dtype(x.dtype))
    best = power.diagonal(dim1=-2, dim2=-1).real.argmax(-1)[..., None, None]
    v = power @ (power @ (power @ power.gather(-1, best.expand(*power.shape[:-1], 1))))
    return (v / length(v, 2)).nan_to_num_(0)


class Shortening(EmbeddedSpace):
    """A space of matrices that measures steps in the spectral norm, and cuts long ones."""

    radius: Any
    _known_length = math.inf

    def resized(self, v: Tensor, share: float) -> Tensor:
        size = length(tall(v) @ leading_vector(v, NORM_SQUARINGS), 2)
        self._known_length = abs(share) * NORM_ERROR
        return with_length(v, size, share * self.radius)

    def end_of(self, v: Tensor) -> tuple[Tensor, Tensor | float]:
        """Return x + v in radii, with `v` cut to the `LONGEST_STEP`, and a bound on its length."""
        if self._known_length <= LONGEST_STEP:
            return (self.x + v).div_(self.radius), self._known_length
        bound = norm_bound(v)
        divisor = (bound / LONGEST_STEP).clamp_min(self.radius)
        return (self.x / self.radius).addcdiv_(v, divisor), bound / divisor


@cache
def _speedups(least: float) -> list[float]:
    """Return Chen and Chow's (2014) factors, with which the cubic takes [least, 1] to 1."""
    factors = []
    while least < 1 - RESOLUTION:
        factors.append(min((3 / (1 + least + least * least)) ** 0.5, STEEPEST))
        least = min((3 - t * t) * t / 2 for t in (factors[-1] * least, factors[-1]))
    return factors


def _sign(a: Tensor) -> Tensor:
    """Return the sign of a Hermitian matrix whose norm is at most 1."""
    for factor in _speedups(RESOLUTION):
        a = _add_product(a, a, _gram(a), 3 * factor / 2, -(factor**3) / 2)
    return a


@cache
def _rates(greatest: float) -> list[float]:
    """Return each c for which (1 + r)·(1 − c·r)² − 1 is least on [0, greatest] and not negative."""
    rates = []
    while greatest > RESOLUTION:
        rates.append(rate := (1 - (1 + greatest) ** -0.5) / greatest)
        peak = (1 - 2 * rate) / (3 * rate)
        greatest = (1 + peak) * (1 - rate * peak) ** 2 - 1
    return rates


def _whitened(y: Tensor, excess: Tensor, greatest: float) -> Tensor:
    """Return y·(I + excess)^(−½), for eigenvalues from about zero to `greatest`.

    Only differences from I are held, so that the rounding is in proportion to the change.
    """
    first, *rest = _rates(greatest)
    change, last = excess * -first, first
    for rate in rest:
        inner = _add_product(excess, excess, excess, last * last - 2 * last, last * last)
        excess, last = _add_product(excess, excess, inner, 1 - 2 * last), rate
        change = _add_product(
            change.add(excess, alpha=-rate), change, excess, 1, -rate, overwrites=True
        )
    # `change` is a polynomial in a Hermitian matrix, so it may go on either side.
    return y.add_(torch.matmul(*_factors(y.to(change.dtype), change)))


def _excess(y: Tensor) -> Tensor:
    """Return the Gram matrix less I. This one product needs every digit."""
    gram = _gram(y)
    gram.diagonal(dim1=-2, dim2=-1).sub_(1)
    return gram


def polar_factor(y: Tensor) -> Tensor:
    """Orthonormalize, in place, an orthonormal matrix plus a tangent step from `end_of`."""
    for greatest in (GREATEST_EXCESS, 2 * RESOLUTION):  # the second pass squares the first's error
        y = _whitened(y, _excess(y).to(product_dtype(y)), greatest)
    return y


def clipped(y: Tensor, step: Tensor | float) -> Tensor:
    """Cut singular values to 1, in place, after a step of at most this norm from under 1."""
    exact = _excess(y)
    excess = exact.to(product_dtype(y))
    remainder = torch.sub(exact, excess, out=torch.empty_like(excess))
    del exact
    bound = (1.01 + step) ** 2 - 1
    real = excess.dtype.to_real()
    bound = bound.clamp_min(1).to(real) if isinstance(bound, Tensor) else max(bound, 1)
    above = _sign(excess / bound).mul_(0.5)
    above.diagonal(dim1=-2, dim2=-1).add_(0.5)
    # With the projection on both sides, its error barely touches the values under 1.
    # Their rounding would blur the tied values, were it not for the remainder.
    excess = _add_product(above.mH @ remainder, above.mH, excess, overwrites=True) @ above
    return _whitened(y, excess, GREATEST_EXCESS)
