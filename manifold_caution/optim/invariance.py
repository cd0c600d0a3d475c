"""AdamP's geometry: a plain weight is on spheres for as long as its gradient is tangent to them.

Each row is a sphere if every row is nearly orthogonal to its gradient. Failing that, the whole
matrix is tried as one sphere. Failing that too, the space is flat. The result stays on the device,
so that a step never waits for it.
"""

import math

import torch
from torch import Tensor

from ..caution import CautiousStep
from ..manifolds import Euclidean, Sphere
from ..manifolds.linalg import dot, nonzero
from ..manifolds.space import EmbeddedSpace
from ..weights.layouts import Summing
from ..weights.weight import Group
from .step import Step


def _over_rows(terms: Tensor) -> Tensor:
    return terms.sum(-2, keepdim=True)


class InvariantSpace(EmbeddedSpace):
    """The tangent space that the test chooses for each matrix of a stack.

    A matrix may span several shards. So a vector's product with x is summed by a generator, before
    the vector is projected.
    """

    def choose(self, grad: Tensor, update: Tensor, options: Group, size: int) -> Summing[None]:
        """Take the test on matrices of `size` entries, and prepare to project the two vectors."""
        x, eps = self.x, options["eps"]

        def is_orthogonal(sums: Tensor, n: int) -> Tensor:
            norms = sums[0].sqrt().clamp_min(eps) * sums[2].sqrt().clamp_min(eps)
            return sums[1].abs() / norms < options["delta"] / math.sqrt(n)

        rows = torch.stack([dot(x, x, 1), dot(x, grad, 1), dot(grad, grad, 1), dot(x, update, 1)])
        failures = ~is_orthogonal(rows, x.shape[-1])
        whole = yield _over_rows(torch.cat([rows, failures[None].to(rows.dtype)]))
        self.by_rows = whole[4] == 0
        self.is_round = self.by_rows | is_orthogonal(whole, size)
        self.square, xg, _, xu = torch.where(self.by_rows, rows, whole[:4])
        self._inverse = nonzero((self.square.sqrt() + eps) ** 2) ** -1
        self._products = [(grad, xg), (update, xu)]
        self._decay_share = 0.0 if options["keep_norm"] else options["wd_ratio"]

    def prepare(self, v: Tensor, counts: Tensor) -> Summing[Tensor]:
        """Prepare to project `v`, and sum the mask's `counts` in the same message."""
        rows = dot(self.x, v, 1)
        sums = yield torch.cat([counts.reshape(2, *self.by_rows.shape), _over_rows(rows)[None]])
        self._products.append((v, torch.where(self.by_rows, rows, sums[2])))
        return sums[:2].reshape(counts.shape)

    def project(self, u: Tensor) -> Tensor:
        product = next(product for vector, product in self._products if vector is u)
        along = torch.where(self.is_round, product * self._inverse, 0)
        return torch.addcmul(u, self.x, along, value=-1)

    def decayed(self, point: Tensor, decay: float) -> Tensor:
        share = self.is_round.to(self.square.dtype) * (self._decay_share - 1) + 1
        return point.addcmul_(self.x, share, value=-decay)


class InvariantStep(Step):
    space: InvariantSpace

    def _cautious(self, update: Tensor) -> Summing[CautiousStep]:
        stack, x = self.stack, self.space.x
        self.space, self.covector = InvariantSpace(stack.manifold, x), None
        yield from self.space.choose(self.grad, update, stack.group, stack.layout.param.numel())
        if not stack.mask.needs_points:
            return CautiousStep(self.space, stack.mask, stack.parts)
        # Their axes depend on the test's result, so this waits for the device.
        chosen = (
            Sphere(None, 1 if self.space.by_rows else 2) if self.space.is_round else Euclidean()
        )
        return CautiousStep(chosen.at(x), stack.mask)

    def _summed(self, counts: Tensor, masked: Tensor) -> Summing[Tensor]:
        return self.space.prepare(masked, counts)

    def _settled(self, point: Tensor) -> Summing[Tensor]:
        if not self.stack.group["keep_norm"]:
            return point
        space, squares = self.space, dot(point, point, 1)
        squares = nonzero(torch.where(space.by_rows, squares, (yield _over_rows(squares))))
        # Written so that a square that overflows gives NaN, and not zero.
        factor = space.square.sqrt() * squares.sqrt() / squares
        return point.mul_(torch.where(space.is_round, factor, 1))
