"""Sets with a boundary, on which a point has a cone of directions in place of a tangent space.

One mechanism serves them all. An update is projected on the cone. After the mask it is projected
on the *critical cone*, where the bounds that the gradient presses stay active (Nocedal and Wright,
section 12.5). There the slope is that of g⊥, with which the mask agreed, so the step descends. The
retraction goes to the nearest point, which puts an entry exactly on the bound that it crosses.
"""

import torch
from torch import Tensor

from .base import Manifold
from .euclidean import StraightLines
from .linalg import widened
from .space import EmbeddedSpace


class ConeSpace(EmbeddedSpace):
    """A subclass writes `project`, `hold`, `kinks` and `hessian_correction`."""

    has_length_scale = False

    def hold(self, v: Tensor, egrad: Tensor | None) -> Tensor:
        """Project `v` so that it keeps the bounds that `egrad` presses, or all that are active."""
        raise NotImplementedError

    def face(self, v: Tensor, egrad: Tensor | None = None) -> Tensor:
        return self.hold(v, egrad)

    def descent(self, masked: Tensor, egrad: Tensor) -> Tensor:
        return self.project(self.hold(masked, egrad))

    def projected_step(self, v: Tensor) -> Tensor:
        return self.manifold.projx(self.x + v)

    def hessian(self, egrad: Tensor, product: Tensor, v: Tensor) -> Tensor:
        return self.hold(product + self.hessian_correction(egrad, v), egrad)


class ClosedSet(Manifold):
    """A set whose tangent space is a `ConeSpace`, which does the geometry."""

    _space = ConeSpace

    def _cone(self, x: Tensor) -> ConeSpace:
        space = self._at(x)
        assert isinstance(space, ConeSpace)
        return space

    @widened
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """Project `u` on the cone of directions along which `x` stays in the set."""
        x, u = torch.broadcast_tensors(x, u)
        return -self._cone(x).project(-u)

    @widened
    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Keep the part of `v` along which `y` can move both ways.

        What is carried may be a velocity or a momentum, which have opposite signs.
        """
        y, v = torch.broadcast_tensors(y, v)
        return self._cone(y).hold(v, None)


class ConvexSet(ClosedSet, StraightLines):
    """A convex set, in which the geodesics are straight lines."""

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """Return x + u, or the nearest point if that is outside."""
        return self.retr(x, u)
