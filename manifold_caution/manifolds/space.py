"""The tangent space at a point: all that masks, optimizers and solvers know of geometry."""

from collections.abc import MutableMapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .householder import HouseholderFrame
from .linalg import adjoint, dot, largest, nonzero
from .oblique import is_orthogonal, project_orthogonally

Memory = MutableMapping[str, Tensor]
"""Warm starts that one point leaves for the next."""
SHORTEST_UPDATE = 1e-3
"""Adam's and Muon's updates are about 1 long. One under this is rounding, or is damped by `eps`."""


def with_length(update: Tensor, length: Tensor, wanted: Tensor | float) -> Tensor:
    return update * torch.div(wanted, length.clamp_min(SHORTEST_UPDATE))


class TangentSpace:
    """A manifold seen from one point. It holds what is costly to find there.

    Tangent vectors are handled in *coordinates*: tensors of the point's shape, in which the metric
    is the plain dot product. Under the ambient metric a vector is its own coordinates. An argument
    named `egrad` is a Euclidean gradient, as autograd gives it.

    Subclass this, and return it from your manifold's `at`, to share work between the parts of a
    step or to keep a warm start.

    Attributes:
        manifold: The manifold.
        x: The point. Leading axes are a product of copies.
        retraction: The name of the retraction to use, or None for the default.
        memory: A dict of tensors that the next point's space will be handed. Optimizers save it
            with their state.
    """

    has_householder_frame = False
    frame_projects = False
    """Whether entering that frame does all that `project` does, which can then be skipped."""
    has_length_scale = False
    """Whether `magnitudes` are a true scale. In flat space a point may pass through zero."""
    keeps_oblique = False
    """Whether `project` is the user's `proju` as it stands, even if that is not orthogonal."""

    def __init__(
        self, manifold: Any, x: Tensor, retraction: str | None = None, memory: Memory | None = None
    ) -> None:
        self.manifold, self.x, self.retraction = manifold, x, retraction
        self.memory: Memory = {} if memory is None else memory
        self.ndim: int = manifold.ndim

    # Coordinates.

    def coordinates(self, u: Tensor) -> Tensor:
        """Return the coordinates of the ambient vector `u`."""
        return u

    def vector(self, c: Tensor) -> Tensor:
        """Return the ambient vector that has the coordinates `c`."""
        return c

    def pullback(self, egrad: Tensor) -> Tensor:
        """Apply the adjoint of `vector`: return the gradient with respect to the coordinates."""
        return egrad

    def pushforward(self, covector: Tensor) -> Tensor:
        """Apply the adjoint of `coordinates`: return a Euclidean gradient with this covector."""
        return covector

    def used(self, c: Tensor) -> Tensor:
        """Return the coordinates without any that are zero in every tangent vector."""
        return c

    def padded(self, used: Tensor) -> Tensor:
        """The inverse of `used`."""
        return used

    # Projections.

    def project(self, u: Tensor) -> Tensor:
        """Return u⊥ for an update. A step subtracts it, which matters on a tangent cone."""
        if self._is_oblique:
            return project_orthogonally(self._given_projection, u, self.ndim)
        return self._given_projection(u)

    def _given_projection(self, u: Tensor) -> Tensor:
        """Apply the manifold's `proju`, in coordinates."""
        return self.manifold.proju(self.x, u)

    @cached_property
    def _is_oblique(self) -> bool:
        return not (self.keeps_oblique or is_orthogonal(self._given_projection, self.x, self.ndim))

    def keep_oblique(self) -> None:
        """Use `proju` as it stands, which is exact where the orthogonal projection is iterated.

        A solver does, since it searches for the length of each step, and needs every digit.
        """
        self.keeps_oblique = True

    def restrict(self, c: Tensor) -> Tensor:
        """Apply the adjoint of `project`: drop what is orthogonal to every tangent vector."""
        if type(self).project is TangentSpace.project and self._is_oblique:
            return self.project(c)
        return adjoint(self.project, c)

    def covector(self, egrad: Tensor) -> Tensor:
        """Return g⊥, whose dot product with a tangent vector is the slope along that vector."""
        return self.restrict(self.pullback(egrad))

    def descent(self, masked: Tensor, egrad: Tensor) -> Tensor:
        """Make a masked update tangent again, in a way that keeps it from climbing."""
        return self.project(masked)

    def face(self, v: Tensor, egrad: Tensor | None = None) -> Tensor:
        """Project `v` on the moves that keep the bounds which `egrad` presses, or else all."""
        return self.project(v)

    @cached_property
    def householder_frame(self) -> HouseholderFrame:
        """The frame of the Householder mask, if the space `has_householder_frame`.

        This default is for a space whose coordinates need no reflection.
        """
        return HouseholderFrame(self.project, lambda c: c)

    # The metric. The coordinates make it trivial, except for a user's that comes with no frame.

    def sharp(self, covector: Tensor) -> Tensor:
        """Return the Riemannian gradient for g⊥."""
        return covector

    def squared_norm(self, v: Tensor) -> Tensor:
        """Return terms that add up to ‖v‖², with as many axes as `v`."""
        return dot(v, v, self.ndim)

    def gradient_signs(self, u: Tensor, covector: Tensor) -> Tensor:
        """Return the tensor with whose signs a mask compares those of `u`."""
        return covector

    def adapted(self, update: Tensor, second_moment: Tensor) -> Tensor:
        """Return the form in which to take an update that was divided by √second_moment."""
        return update

    # Moving.

    def resized(self, v: Tensor, share: float) -> Tensor:
        """Scale the next step to this share of the radius, or without a radius by this factor."""
        return v * share

    def retract(self, v: Tensor) -> Tensor:
        """Return the point that is reached along the tangent vector with the coordinates `v`."""
        if self.retraction is None:
            return self.manifold.retr(self.x, self.vector(v))
        return self.manifold.retractions()[self.retraction](self.x, self.vector(v))

    def projected_step(self, v: Tensor) -> Tensor:
        """Return the point of the manifold that is near x + v, for any `v`."""
        return self.retract(self.project(v))

    def decayed(self, point: Tensor, decay: float) -> Tensor:
        """Apply decoupled weight decay to the end of a step. A constraint cancels it."""
        return point

    def difference(self, y: Tensor) -> Tensor:
        """Return the coordinates of a step from here to `y`, to first order at least."""
        return self.coordinates(y - self.x)

    def towards(self, y: Tensor, share: float) -> Tensor:
        """Return a point that is about this share of the way to `y`."""
        return self.retract(self.project(-self.difference(y)) * -share)

    def velocity(self, v: Tensor, there: "TangentSpace") -> Tensor:
        """Return the velocity of t -> retract(t·v) at t = 1, in the coordinates `there`."""
        return v

    def nearby(self, y: Tensor) -> "TangentSpace":
        """Return the tangent space at another point, without disturbing the warm starts."""
        space = self.manifold.at(y, self.retraction, dict(self.memory))
        if self.keeps_oblique:
            space.keep_oblique()
        return space

    # Second order.

    def hessian(self, egrad: Tensor, product: Tensor, v: Tensor) -> Tensor:
        """Return the Riemannian Hessian along `v`, as a covector. `product` is ∇²f·vector(v)."""
        return self.restrict(self.pullback(product) + self.hessian_correction(egrad, v))

    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        """Return what curvature adds to the Euclidean Hessian's product with `v`.

        This default takes central differences of the Riemannian gradient, with `egrad` held fixed.
        """
        size = largest(self.magnitudes, self.ndim)
        h = torch.finfo(self.x.dtype).eps ** (1 / 3) * torch.where(size > 0, size, 1)
        speed = nonzero(largest(v, self.ndim))
        ahead, behind = (
            self.carried_gradient(self.nearby(self.retract(v / speed * t)), egrad) for t in (h, -h)
        )
        return (ahead - behind) * (speed / (2 * h))

    def carried_gradient(self, there: "TangentSpace", egrad: Tensor) -> Tensor:
        """Return the covector of `egrad` at a nearby point, carried to this one."""
        return there.covector(egrad)

    # What a solver asks.

    @property
    def magnitudes(self) -> Tensor:
        """The coordinates of a step that would change the point altogether.

        An update rule that scales its step by the size of the weights is shown these.
        """
        return self.x

    def stationarity(self, egrad: Tensor) -> Tensor:
        """Return a covector that is zero exactly where no tangent step descends."""
        return self.covector(egrad)

    def kinks(self) -> Tensor | None:
        """Return whether each point has a tangent cone, or None if the manifold is smooth."""
        return None

    def stencil(self, share: Tensor | float) -> tuple[Tensor, Tensor | None]:
        """Return each coordinate's step for a finite difference, as a `share` of its scale.

        Where a step both ways could leave the set, also return a vector to add to every step, so
        that it and its double stay inside.
        """
        if self.has_length_scale:
            return share * largest(self.magnitudes, self.ndim).expand(self.x.shape), None
        return share * self.magnitudes.abs().clamp_min(1), None

    def neighbour(self, v: Tensor) -> Tensor:
        """Return the point at which a finite difference along `v` evaluates the cost."""
        return self.projected_step(v)

    def remembered(self, key: str, measured: Tensor, error: float = 0.0) -> Tensor:
        """Return the last point's value of a quantity that steps keep, unless it was changed since.

        Measured afresh at each point, it would drift by rounding or by its `error` at each step.
        """
        last = self.memory.get(key)
        if last is not None and last.shape == measured.shape:
            error = error or torch.finfo(measured.dtype).eps ** 0.5
            same = (measured - last).abs() <= error * measured
            measured = torch.where(same, last.to(measured), measured)
        self.memory[key] = measured.detach()
        return measured


class EmbeddedSpace(TangentSpace):
    """A space with the ambient metric, whose projection is known to be orthogonal."""

    has_length_scale = True
    _is_oblique = False

    def restrict(self, c: Tensor) -> Tensor:
        return self.project(c)
