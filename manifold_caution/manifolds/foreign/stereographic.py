"""geoopt's Poincaré ball and other stereographic models: curvature k, and the metric λ(x)²·I."""

from functools import cached_property

import geoopt
import torch
from torch import Tensor

from ..base import KernelForm, PointMap
from ..linalg import dot, nonzero, widened
from .constant_curvature import ConstantCurvature, ConstantCurvatureSpace, over_root, shortened

MARGINS = {torch.float32: 4e-3, torch.float64: 1e-5}
"""geoopt keeps points this share of the radius inside the ball, since its distance fails nearer to
the edge. So a step goes no further out: 6.2 / √−k in single precision, and 12.2 / √−k in double."""


SHRUNK_TO = 0.1
"""The share of the radius that a weight reaches, once it has been shrunk into the ball."""
ROUNDED_OUT = 1.01
"""No rounding, even to bfloat16, takes a point further out than this share of the radius."""


def _tan_ratio(z: Tensor) -> Tensor:
    return over_root(z, lambda root: torch.where(z > 0, root.tan(), root.tanh()), 1 / 3)


def _inside(y: Tensor, k: Tensor, reached: Tensor | None = None) -> Tensor:
    """Pull `y` back to geoopt's margin, or to the norm already `reached` if that is more."""
    limit = (1 - MARGINS[y.dtype]) * torch.where(k < 0, -k, 1).rsqrt()
    limit = limit if reached is None else torch.maximum(limit, reached)
    return torch.where(k < 0, shortened(y, limit), y)


class StereographicSpace(ConstantCurvatureSpace):
    """The coordinates of u are λ·u."""

    @cached_property
    def _square(self) -> Tensor:
        return dot(self.x, self.x, 1)

    @cached_property
    def _conformal_factor(self) -> Tensor:
        return 2 / (1 + self.k * self._square)

    def project(self, u: Tensor) -> Tensor:
        return u

    def coordinates(self, u: Tensor) -> Tensor:
        return u * self._conformal_factor

    def vector(self, c: Tensor) -> Tensor:
        return c / self._conformal_factor

    pullback, pushforward = vector, coordinates  # type: ignore[assignment]

    def retract(self, v: Tensor) -> Tensor:
        x, k, reached = self.x, self.k, self._square.detach().sqrt()
        if self.retraction == "retr":
            return _inside(x + self.vector(v), k, reached)
        # The Möbius sum x ⊕ w, as x plus a change, which keeps a short step accurate.
        w = v / 2 * _tan_ratio(k * dot(v, v, 1) / 4)
        square = dot(w, w, 1)
        divisor = nonzero(1 - 2 * k * dot(x, w, 1) + k * k * self._square * square)
        return _inside(x + 2 * self.vector(w - k * square * x) / divisor, k, reached)

    def difference(self, y: Tensor) -> Tensor:
        x, k, chord = self.x, self.k, y - self.x
        here, square = 1 + k * self._square, dot(chord, chord, 1)
        both = here * (1 + k * dot(y, y, 1))
        # The direction is that of (−x) ⊕ y. Half the distance has the sine ‖y − x‖ / √both.
        direction = (here * chord + k * square * x) * nonzero(both * (both - k * square)).rsqrt()
        z = k * square / both

        def arcsine(root: Tensor) -> Tensor:
            return torch.where(z > 0, torch.where(z > 0, root, 0).clamp_max(1).asin(), root.asinh())

        return 2 * over_root(z, arcsine, 1 / 6) * direction

    def hessian_correction(self, egrad: Tensor, v: Tensor) -> Tensor:
        g, slope = self.pullback(egrad), -self.k * self.x  # the gradient of log λ, in coordinates
        return dot(g, slope, 1) * v - dot(v, slope, 1) * g - dot(g, v, 1) * slope


class Stereographic(ConstantCurvature):
    _space = StereographicSpace

    @widened
    def projx(self, x: Tensor) -> Tensor:
        return torch.where(self.defect(x) > 0, _inside(x, self.base.k.to(x)), x)

    def placed(self, x: Tensor) -> Tensor:
        """Shrink a weight as a whole if it does not fit. The ball is open, with no nearest point.

        On the rim, points would start far from each other and from any answer.
        """
        reach = self.defect(x).max()
        return self.projx(x * torch.where(reach > ROUNDED_OUT, SHRUNK_TO / reach, 1))

    def kernel_form(self, retraction: str | None = None) -> KernelForm | None:
        is_ball = isinstance(self.base, geoopt.PoincareBall) and self.base.isp_c.numel() == 1
        return KernelForm("ball") if is_ball and retraction != "retr" else None

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u

    @widened
    def _add(self, x: Tensor, u: Tensor) -> Tensor:
        space = self.at(x, "retr")
        return space.retract(space.coordinates(u))

    def retractions(self) -> dict[str, PointMap]:
        return {"exp": self.expmap, "retr": self._add}

    def to_chart(self, x: Tensor) -> Tensor:
        z = self.base.k.to(x) * dot(x, x, 1)
        return 2 * x * over_root(z, lambda r: torch.where(z > 0, r.atan(), r.atanh()), -1 / 3)

    def from_chart(self, chart: Tensor) -> Tensor:
        k = self.base.k.to(chart)
        return _inside(chart / 2 * _tan_ratio(k * dot(chart, chart, 1) / 4), k)

    def rounded(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        # Rounding changes the norm by ε / 2 at most.
        outside = self.defect(x.to(dtype).to(x.dtype)) > 0
        return torch.where(outside, x * (1 - torch.finfo(dtype).eps), x).to(dtype)

    def defect(self, x: Tensor) -> Tensor:
        square = -self.base.k.to(x) * dot(x, x, 1)
        return torch.where(square < 1, 0, square.sqrt())
