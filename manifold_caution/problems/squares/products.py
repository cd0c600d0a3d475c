"""A Jacobian's products with vectors at one point, by autograd or by finite differences."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..differences import RETUNINGS, WIDEST, Limits, Stencil, measure_noise, retuned
from ..point import on_host
from .basis import Basis
from .sparsity import Compression

Array = np.ndarray

NOISE_MARGIN = 40
"""Noise is measured from few samples, and among many residuals some exceed it by far."""
KINK = 1e-3
"""A second difference above this share of the first is a kink, whose error excuses nothing."""


def column_norms(matrix: Any, weights: Array | None = None) -> Array:
    """Return the norms of a dense or sparse matrix's columns, with each row's square weighted."""
    weights = np.ones(matrix.shape[0]) if weights is None else weights
    return np.sqrt(weights @ matrix**2)


def signed_uniform(count: int) -> Array:
    """Return random numbers between ½ and 1 in magnitude, the same on every call."""
    numbers = np.random.default_rng(0).uniform(-0.5, 0.5, count)
    return numbers + np.copysign(0.5, numbers)


class AutogradProducts:
    """Products by autograd.

    The backward pass u ↦ Jᵀu is linear, and its own backward pass is v ↦ Jv. So `fun` runs once
    for all the products, and may do anything that ordinary autograd allows.
    """

    def __init__(self, basis: Basis, leaves: list[Tensor], residuals: Tensor, u: Tensor) -> None:
        self._basis, self._variables = basis, basis.point.variables
        self._leaves, self._residuals, self._u = leaves, residuals, u.requires_grad_()
        self._pulled = self._backward(self._u, create_graph=True)
        self.egrad = self._variables.flatten([part.detach().to_dense() for part in self._pulled])

    def _backward(self, u: Tensor, create_graph: bool = False) -> tuple[Tensor, ...]:
        with torch.enable_grad():
            return torch.autograd.grad(
                self._residuals, self._leaves, u, True, create_graph, materialize_grads=True
            )

    def _forward(self, flat: Array) -> Array:
        variables, outputs, tangents = self._variables, [], []
        parts = variables.split(self._basis.tensor(flat))
        for block, pulled, part in zip(variables.blocks, self._pulled, parts, strict=True):
            if pulled.requires_grad and flat[block.span].any():  # else that work is skipped
                outputs.append(pulled)
                tangents.append(part.to(block.dtype))
        if not outputs:
            return np.zeros(len(self._u))
        product = torch.autograd.grad(outputs, self._u, tangents, True, materialize_grads=True)
        return product[0].numpy(force=True)

    def product(self, z: Array) -> Array:
        return self._forward(self._basis.vectors @ z)

    def adjoint(self, u: Array) -> Array:
        parts = [part.to_dense() for part in self._backward(self._basis.tensor(u))]
        return on_host(self._variables.flatten(parts)) @ self._basis.vectors

    def is_differentiable_twice(self, eps: float) -> bool:
        """Whether ⟨u, Jz⟩ = ⟨Jᵀu, z⟩. A backward pass may have no derivative, or a partial one."""
        u, z = signed_uniform(len(self._u)), signed_uniform(self._basis.unknowns.count)[::-1]
        try:
            terms, others = u * self.product(z), self.adjoint(u) * z
        except RuntimeError:
            return False
        slack = eps ** (2 / 3) * (np.linalg.norm(terms) + np.linalg.norm(others))
        return bool(abs(terms.sum() - others.sum()) <= slack)

    def dependence_test(self, is_first: bool) -> Callable[[Array], Array]:
        """A NaN tangent reaches what depends on it, even where the derivative is now zero."""
        entries = self._basis.unknowns.entry_group
        return lambda groups: np.isnan(self._forward(np.where(groups[entries], np.nan, 0.0)))

    def matrix(self, compression: Compression) -> Any:
        return compression.recover(
            self.product(chosen * 1.0) for chosen in compression.selections()
        )

    def missed(self, matrix: Any, eps: float) -> Array:
        """Return whether each row of `matrix` lacks an entry, as a random product shows."""
        sizes = column_norms(matrix)
        z = signed_uniform(len(sizes)) / np.where(sizes > 0, sizes, 1)
        # Rows whose terms cancel keep the rounding of an ordinary row.
        terms = abs(matrix) @ abs(z)
        return abs(self.product(z) - matrix @ z) > eps**0.5 * (terms + terms.mean())


class Steps:
    """What differences keep from one point to the next.

    Attributes:
        shares: Each unknown's step, as a share of its scale.
        units: Those of the flat entries, once a solver has measured them.
        noise: Each residual's noise.
        measured_at: The residuals' norm when that was measured.
    """

    def __init__(self) -> None:
        self.shares: Any = None
        self.units: Array | None = None
        self.noise, self.measured_at = np.zeros(1), np.nan


class DifferenceProducts:
    """Products by second-order differences, with steps that suit the noise and each unknown."""

    def __init__(
        self,
        basis: Basis,
        values: Callable[[Tensor], Array],
        centre: Array,
        steps: Steps,
        eps: float,
    ) -> None:
        self._basis, self._values, self._centre = basis, values, centre
        self._steps, self._eps = steps, eps
        slots = basis.unknowns.slots
        self._limits = Limits(*(part[slots] for part in Limits.at(basis.chart, eps, steps.units)))
        if steps.shares is None:
            steps.shares = self._limits.first
        size = float(np.linalg.norm(centre))
        if not steps.measured_at / 10 <= size <= steps.measured_at * 10:
            steps.noise = measure_noise(
                values, basis.chart, eps, centre, steps.noise, is_vector=True
            )
            steps.measured_at = size
        self.noise = np.maximum(steps.noise, eps * abs(centre))
        self._place()

    def _shares(self) -> Array:
        shares = np.full(len(self._basis.point.x), self._eps ** (1 / 3))
        shares[self._basis.unknowns.slots] = self._steps.shares
        return shares

    def _place(self) -> None:
        basis = self._basis
        self._stencil = Stencil(basis.chart, basis.tensor(self._shares()))
        self.widths = on_host(self._stencil.steps)[basis.unknowns.slots]
        """Each unknown's step. It is zero for one that two equal bounds hold."""
        self._inverse_widths = np.where(self.widths > 0, 1 / self.widths, 0)
        self._base = self._stencil.base(self._values, self._centre, forward=False)

    def _differences(self, z: Array) -> Array:
        """Return the first and the second difference along `z`, in units of the `widths`."""
        return self._stencil.along(self._values, self._centre, self._move(z), False) - self._base

    def _move(self, z: Array) -> Tensor:
        return self._basis.tensor(self._basis.coordinates @ (z * self.widths))

    def _direction(self) -> Array:
        z = signed_uniform(len(self.widths))
        return abs(z) if self._stencil.one_sided else z

    def _error(self) -> Array:
        """Return the noise in each residual's first difference."""
        return self.noise * (4 if self._stencil.one_sided else 1)

    def dependence_test(self, is_first: bool) -> Callable[[Array], Array]:
        """Return a function that says which residuals change when some groups move.

        A start often hides a dependence, as zeros do in a product. So the first search takes long
        steps from a random point nearby, and only later ones take short steps from here.
        """
        basis, z, stencil = self._basis, self._direction(), self._stencil
        origin: Any = 0.0
        if is_first:
            stencil = Stencil(basis.chart, torch.full_like(basis.point.x, WIDEST / 4))
            z = z * on_host(stencil.steps)[basis.unknowns.slots]
            origin = z / 3
        else:
            z = z * self.widths

        def values(move: Array) -> Array:
            return self._values(
                stencil.neighbour(basis.tensor(basis.coordinates @ move) + stencil.inward)
            )

        base = values(origin + 0 * z)
        if is_first and not np.isfinite(base).all():
            return self.dependence_test(is_first=False)
        return lambda groups: values(origin + groups[basis.unknowns.group_of] * z) != base

    def errors(self, matrix: Any, u: Array) -> Array:
        """Return the error that noise and truncation leave in each entry of `u` @ `matrix`."""
        noise = column_norms(matrix != 0, (self._error() * u) ** 2)
        # A column of zeros may be one whose change was lost in the rounding.
        noise = np.where(column_norms(matrix) > 0, noise, abs(self._error() * u).max())
        noise = noise * self._inverse_widths
        return noise + self._truncation * column_norms(matrix, u * u)

    def matrix(self, compression: Compression) -> Any:
        longest = np.full(len(self.widths), np.inf)  # for steps that have left the domain
        for remaining in reversed(range(2 * RETUNINGS)):
            pairs = [self._differences(chosen * 1.0) for chosen in compression.selections()]
            rises, seconds = (compression.recover(pair[k] for pair in pairs) for k in (0, 1))
            noise = column_norms(rises != 0, self.noise**2)
            noise = np.where(noise > 0, noise, self.noise.max())
            norms, before = (column_norms(rises), column_norms(seconds)), self._steps.shares
            shares = retuned(before, self._limits, *norms, noise, self._eps)[0]
            longest = np.where(np.isfinite(norms[0]), longest, shares)
            shares = np.minimum(shares, longest)
            if not remaining or (shares == before).all():
                break
            self._steps.shares = shares
            self._place()
        # The third difference is taken to be to the second as that is to the first.
        self._truncation = np.where(norms[1] < KINK * norms[0], (norms[1] / norms[0]) ** 2, 0)
        shares = (self._truncation + noise / norms[0])[norms[0] > 0]
        self.relative_error = float(np.median(shares)) if len(shares) else 0.0
        """The share by which a typical column errs."""
        return scaled_columns(rises, self._inverse_widths)

    def missed(self, matrix: Any, eps: float) -> Array:
        """Return whether each row of `matrix` is at odds with a difference in a random direction.

        A wrong entry errs in proportion to the step. Noise, higher orders and kinks do not, or else
        they show in the second difference too.
        """
        x, move = self._basis.point.x, self._move(self._direction())

        def misfit(y: Tensor) -> Array:  # a bound may have moved y from where it was aimed
            return self._values(y) - matrix @ (on_host(y - x) @ self._basis.duals)

        terms, noise = abs(matrix) @ self.widths, NOISE_MARGIN * self._error()

        def excess(step_scale: float) -> tuple[Array, Array]:
            error, second = self._stencil.along(misfit, self._centre, move, False, step_scale)
            return error / step_scale, abs(error) > eps**0.25 * terms * step_scale + abs(
                second
            ) + noise

        (error, wrong), (short, _) = excess(1), excess(1 / 4)
        wrong &= abs(error - short) < abs(error) / 4
        # A step may be so long that it skips all that the residual does. Then a shorter one agrees.
        for step_scale in 64.0 ** -np.arange(1, 5):
            if not (testable := wrong & (abs(error) * step_scale > 4 * noise)).any():
                break
            wrong &= ~testable | excess(step_scale)[1]
        return wrong


def scaled_columns(matrix: Any, factors: Array) -> Any:
    """Multiply each column of a dense matrix, or of a sparse one without changing its pattern."""
    if isinstance(matrix, np.ndarray):
        return matrix * factors
    parts = matrix.data * factors[matrix.indices], matrix.indices, matrix.indptr
    return type(matrix)(parts, matrix.shape)
