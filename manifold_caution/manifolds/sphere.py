"""The sphere of any radius, real or complex."""

from functools import cached_property

import torch
from torch import Tensor

from .base import (
    KernelForm,
    Manifold,
    PointMap,
    options_repr,
    parse_ndim,
    parse_radius,
    takes_no_size,
)
from .householder import HouseholderFrame, pole_reflector, reflect
from .linalg import dot, largest, length, nonzero, unit, widened
from .space import EmbeddedSpace, Memory, TangentSpace, with_length


class SphereSpace(EmbeddedSpace):
    has_householder_frame = frame_projects = True

    @cached_property
    def householder_frame(self) -> HouseholderFrame:
        """Reflect each point to the north pole, where the normal is the first axis."""
        shape, ndim = self.x.shape, self.ndim
        w = self.x.flatten(-ndim)
        w, phase = w if self.manifold.radius == 1 else unit(w, 1), None
        if w.is_complex():
            # A reflection reaches e₁ only from a point whose first entry is real.
            phase = torch.where(w[..., :1] == 0, 1, w[..., :1].sgn())
            w = w / phase
        reflector = pole_reflector(w)

        def enter(v: Tensor) -> Tensor:
            v = v.flatten(-ndim)
            coordinates = reflect(v if phase is None else v / phase, reflector)
            coordinates.real[..., 0] = 0
            return coordinates.reshape(shape)

        def leave(coordinates: Tensor) -> Tensor:
            v = reflect(coordinates.flatten(-ndim), reflector)
            return (v if phase is None else v * phase).reshape(shape)

        return HouseholderFrame(enter, leave)

    def resized(self, v: Tensor, share: float) -> Tensor:
        radius = self.manifold.radius or length(self.x, self.ndim)
        return with_length(v, length(v, self.ndim), share * radius)

    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        return -self.manifold.along(self.x, egrad) * v


class DriftingSphereSpace(SphereSpace):
    """The "decay" retraction: the norm is free, and weight decay pulls it back."""

    def decayed(self, point: Tensor, decay: float) -> Tensor:
        return point.add(self.x, alpha=-decay)

    def towards(self, y: Tensor, share: float) -> Tensor:
        return y.lerp(self.x, 1 - share)


class Sphere(Manifold):
    """Tensors whose last `ndim` axes have Euclidean norm `radius`.

    Args:
        radius: The norm of each point. With None, each point keeps the norm that it has. An
            integer must be named, as in `Sphere(radius=5)`, or it would look like a size.
        ndim: The number of axes in one point: 1 for rows, 2 for the Frobenius sphere.

    The retractions are "normalize" (the default) and "exp". With `radius=None` there is also
    "decay", the implicit sphere: x + v, with an optimizer's weight decay as the only pull back.
    """

    is_described_by_repr = True

    defect_name = "|‖x‖ / radius − 1|"
    _space = SphereSpace

    @takes_no_size
    def __init__(self, radius: float | None = 1.0, ndim: int = 1) -> None:
        super().__init__()
        self.radius: float | None = parse_radius(radius)
        self.ndim = parse_ndim(ndim)

    def extra_repr(self) -> str:
        return options_repr(self.radius, self.ndim)

    def _radius(self, x: Tensor) -> Tensor | float:
        return nonzero(dot(x, x, self.ndim)).sqrt() if self.radius is None else self.radius

    def along(self, x: Tensor, u: Tensor) -> Tensor:
        """Return ⟨x, u⟩ / ‖x‖²."""
        along = dot(x, u, self.ndim)
        if self.radius is None:
            return along / nonzero(dot(x, x, self.ndim))
        return along if self.radius == 1 else along / self.radius**2

    @widened
    def projx(self, x: Tensor) -> Tensor:
        return x if self.radius is None else unit(x, self.ndim) * self.radius

    @widened
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return torch.addcmul(u, x, self.along(x, u), value=-1)

    @widened
    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        y = unit(x + u, self.ndim)
        return y if self.radius == 1 else y * self._radius(x)

    @widened
    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        square = dot(u, u, self.ndim) / self._radius(x) ** 2
        short = square < torch.finfo(square.dtype).eps ** 0.5
        # The length has no second derivative at zero, where the series take over.
        angle = length(torch.where(short, 1, u), self.ndim) / self._radius(x)
        cosine = torch.where(short, 1 - square / 2, angle.cos())
        y = cosine * x + torch.where(short, 1 - square / 6, angle.sin() / angle) * u
        # Normalising stops rounding errors from adding up over many steps.
        return unit(y, self.ndim) * self._radius(x)

    def retractions(self) -> dict[str, PointMap]:
        hard: dict[str, PointMap] = {"normalize": self.retr, "exp": self.expmap}
        return hard if self.radius is not None else {**hard, "decay": torch.add}

    @widened
    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """Return the length of the shortest arc from `x` to `y`."""
        # The arc cosine of ⟨x, y⟩ would lose half the digits at small angles.
        angle = 2 * torch.atan2(length(x - y, self.ndim), length(x + y, self.ndim))
        return self._per_point(angle * self._radius(x), keepdim)

    @widened
    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the tangent vector that `expmap` takes from `x` to `y`, or one of them."""
        radius = self._radius(x)
        square = dot(y - x, y - x, self.ndim) / radius**2
        near, beyond_equator = square < torch.finfo(square.dtype).eps ** 0.5, square > 2
        # The distance has no second derivative at zero, where the series takes over.
        x_far, y_far = (torch.where(near, point.detach(), point) for point in (x, y))
        distance = self.dist(x_far, y_far, keepdim=True)
        # The shorter of the chords from x and from −x loses no digits when it is projected.
        heading = self.proju(x, y - torch.where(beyond_equator, -x, x))
        # Every direction leads to the antipode, where a heading is zero or only rounding.
        size = length(heading.detach(), self.ndim)
        opposite = beyond_equator & (size <= 4 * torch.finfo(square.dtype).eps * radius)
        heading = torch.where(opposite, self._some_tangent(x), heading)
        sine = length(torch.where(near, 1, heading), self.ndim)
        return heading * torch.where(near, 1 + square / 6, distance / sine)

    def _some_tangent(self, x: Tensor) -> Tensor:
        """Return a tangent vector that is far from zero: that of the axis least aligned with x."""
        if x.is_complex():
            return 1j * x
        flat = x.detach().flatten(-self.ndim)
        axes = torch.arange(flat.shape[-1], device=x.device)
        return self.proju(
            x, (axes == flat.abs().argmin(-1, keepdim=True)).to(x.dtype).reshape(x.shape)
        )

    def parse_retraction(self, name: object) -> str:
        if str(name).lower() == "decay" and self.radius is not None:
            raise ValueError(
                f'The "decay" retraction lets the norm drift, so it cannot hold {self!r}. '
                "Use Sphere(radius=None)."
            )
        return super().parse_retraction(name)

    def at(
        self, x: Tensor, retraction: str | None = None, memory: Memory | None = None
    ) -> TangentSpace:
        kind = DriftingSphereSpace if retraction == "decay" else self._space
        return kind(self, x, retraction, memory)

    def kernel_form(self, retraction: str | None = None) -> KernelForm | None:
        if type(self) is not Sphere or retraction == "exp":
            return None
        return KernelForm("sphere", self.radius, drifts=retraction == "decay")

    def check_start(self, x: Tensor, name: str, retraction: str | None = None) -> None:
        if retraction == "decay":
            raise ValueError(
                'The "decay" retraction leaves the sphere, and only an optimizer\'s weight decay '
                'pulls it back. Use "normalize" or "exp" here.'
            )
        self._refuse_zero(x, name)

    def defect(self, x: Tensor) -> Tensor:
        zero = largest(x, self.ndim) == 0
        defect = (dot(x, x, self.ndim).sqrt() / self._radius(x) - 1).abs()
        # A zero among other points is padding, which stays zero for as long as its update is.
        return torch.where(zero & ~zero.all(), 0, defect)

    def check_form(self, x: Tensor, name: str) -> None:
        super().check_form(x, name)
        if not x.is_complex() and x.shape[-self.ndim :].numel() == 1:
            raise ValueError(
                f"{name} has shape {tuple(x.shape)}, so each of its points on {self!r} is one "
                "number and cannot move. For a column vector, drop the last axis or use ndim=2."
            )
