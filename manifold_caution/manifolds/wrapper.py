"""A manifold and a tangent space that stand for others, for subclasses to change in part."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .base import Manifold
from .space import TangentSpace


def _forward(name: str, target: str) -> Any:
    return property(lambda self: getattr(getattr(self, target), name))


def _forwarding(target: str, *names: str) -> Callable[[type], Any]:
    """Give a class these attributes of its attribute `target`."""

    def decorate(kind: type) -> type:
        for name in names:
            setattr(kind, name, _forward(name, target))
        return kind

    return decorate


@_forwarding(
    "inner",
    *(name for name in vars(TangentSpace) if not name.startswith("_") and name != "nearby"),
)
class WrappedSpace(TangentSpace):
    """Does whatever `inner` does."""

    def __init__(self, manifold: Any, inner: TangentSpace) -> None:
        super().__init__(manifold, inner.x, inner.retraction, inner.memory)
        self.inner = inner


@_forwarding(
    "geometry",
    *("ndim", "allows_complex", "takes_tuples", "is_entrywise", "pack", "unpack", "rounded"),
    *("has_householder_frame", "has_ambient_coordinates", "has_frame"),
    *("retractions", "solver_retraction", "parse_retraction", "invariance", "equivalent"),
    *("learnable", "to_chart", "from_chart", "keep_valid"),
    *("tolerance", "defect_name", "check_form", "check_start", "_check_shape"),
    "check_definition",
)
class WrappedManifold(Manifold):
    """Has the points and the maps of `geometry`."""

    geometry: Manifold

    def wrap(self, geometry: Manifold) -> None:
        # Not a submodule, or a learnable curvature would appear twice in a state dict.
        self.__dict__["geometry"] = geometry

    def projx(self, x: Tensor) -> Tensor:
        return self.geometry.projx(x)

    def placed(self, x: Tensor) -> Tensor:
        return self.geometry.placed(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self.geometry.proju(x, u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.geometry.retr(x, u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self.geometry.expmap(x, u)

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self.geometry.logmap(x, y)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self.geometry.dist(x, y, keepdim=keepdim)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self.geometry.dist2(x, y, keepdim=keepdim)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self.geometry.transp(x, y, v)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.geometry.egrad2rgrad(x, u)

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        return self.geometry.inner(x, u, v, keepdim=keepdim)

    def defect(self, x: Tensor) -> Tensor:
        return self.geometry.defect(x)

    def _sample(self, shape: tuple[int, ...], dtype: Any, device: Any) -> Tensor:
        return self.geometry._sample(shape, dtype, device)
