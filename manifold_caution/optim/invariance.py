"""AdamP's geometry: a plain weight is on spheres for as long as its gradient is tangent to them."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from ..caution import CautiousStep, Mask
from ..manifolds import Euclidean, Manifold, Sphere
from ..manifolds.linalg import dot, nonzero
from ..manifolds.space import EmbeddedSpace
from .layout import layout_of
from .weight import Weight


class ScaleInvariance(Manifold):
    """The spheres along which the cost seems not to depend on a matrix's scale.

    Each row is a sphere if every row is nearly orthogonal to its gradient. Failing that, the whole
    matrix is tried as one sphere. Failing that too, the space is flat. The verdict stays on the
    device, so that a step never waits for it.

    Args:
        x: The matrix, or this process's rows of it.
        grad: Its gradient.
        size: The number of entries in the whole matrix.
        delta: "Nearly orthogonal" is a cosine below delta / √n, for n coordinates.
        eps: What is added to norms.
        pool: Sums a tensor over the processes that hold the other rows.
    """

    ndim = 2

    _space = EmbeddedSpace

    def __init__(
        self,
        x: Tensor,
        grad: Tensor,
        size: int,
        delta: float,
        eps: float,
        pool: Callable[[Tensor], Tensor] | None,
    ) -> None:
        super().__init__()
        self._pool = pool or (lambda sums: sums)

        def orthogonal(xx: Tensor, xg: Tensor, gg: Tensor, n: int) -> Tensor:
            cosine = xg.abs() / (xx.sqrt().clamp_min(eps) * gg.sqrt().clamp_min(eps))
            return cosine < delta / math.sqrt(n)

        rows = [dot(x, x, 1), dot(x, grad, 1), dot(grad, grad, 1)]
        failures = (~orthogonal(rows[0], rows[1], rows[2], x.shape[1])).to(rows[0].dtype)
        xx, xg, gg, failed = self._pool(torch.cat([*rows, failures], 1).sum(0))
        self.by_rows = failed == 0
        self.found = self.by_rows | orthogonal(xx, xg, gg, size)
        self._square = torch.where(self.by_rows, rows[0], xx)
        self._inverse = torch.where(self.found, nonzero((self._square.sqrt() + eps) ** 2) ** -1, 0)

    def _dot(self, a: Tensor, b: Tensor) -> Tensor:
        rows = dot(a, b, 1)
        return torch.where(self.by_rows, rows, self._pool(rows.sum()))

    def projx(self, x: Tensor) -> Tensor:
        """Give each sphere the norm that it had when it was found."""
        square = nonzero(self._dot(x, x))
        return x * torch.where(self.found, self._square.sqrt() * square.sqrt() / square, 1)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        along = torch.where(self.found, self._dot(x, u) * self._inverse, 0)
        return torch.addcmul(u, x, along, value=-1)

    def settled(self) -> Manifold:
        """Return the verdict as an ordinary manifold. This waits for the device."""
        return Sphere(None, 1 if self.by_rows else 2) if self.found else Euclidean()


def invariant_step(
    weight: Weight,
    mask: Mask,
    tensors: tuple[Tensor, Tensor, Tensor],
    step: float,
    decay: float,
    options: dict,
) -> Tensor | None:
    """Step the value in `tensors` = (value, gradient, update), and return the mask's counts."""
    needs_axes = mask in ("householder", "vector")
    layout = layout_of(weight.param, True, rows_apart=not (needs_axes or callable(mask)))
    x, grad, update = map(layout.unwrap, tensors)
    size = weight.param.numel()
    spheres = ScaleInvariance(x, grad, size, options["delta"], options["eps"], layout.pool)
    manifold = spheres.settled() if needs_axes else spheres
    cautious = CautiousStep(manifold.at(x), mask, pool=layout.pool)
    moved = x.add(cautious.direction(update, grad), alpha=-step)
    if decay:
        ratio = 0.0 if options["keep_norm"] else options["wd_ratio"]
        found = spheres.found.to(x.real.dtype)
        moved.addcmul_(x, found * ratio + (1 - found), value=-decay)
    tensors[0].copy_(layout.wrap(spheres.projx(moved) if options["keep_norm"] else moved))
    return cautious.counts
