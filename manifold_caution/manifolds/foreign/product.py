"""geoopt's ProductManifold, which packs its factors' points along one axis."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import geoopt
import torch
from torch import Tensor

from ..base import Manifold, PointMap
from ..householder import HouseholderFrame
from ..linalg import length
from ..space import Memory, TangentSpace
from .base import Adapter


def _by_factor(name: str) -> Any:
    """Return a method that calls each factor's on its part of every tensor."""

    def method(self: Any, *packed: Tensor) -> Tensor:
        return self.each([getattr(factor, name) for factor in self.factors], *packed)

    return method


class ProductSpace(TangentSpace):
    manifold: "Product"

    def __init__(
        self, manifold: Any, x: Tensor, retraction: str | None = None, memory: Memory | None = None
    ) -> None:
        super().__init__(manifold, x, retraction, memory)
        self.each, self.factors = manifold.each, list[TangentSpace]()
        for index, (factor, part) in enumerate(
            zip(manifold.factors, manifold.split(x), strict=True)
        ):
            own = {
                key.removeprefix(f"{index}."): value
                for key, value in self.memory.items()
                if key.startswith(f"{index}.")
            }
            self.factors.append(factor.at(part, "exp" if retraction == "exp" else None, own))
        self.has_length_scale = all(factor.has_length_scale for factor in self.factors)

    coordinates, vector = _by_factor("coordinates"), _by_factor("vector")
    pullback, pushforward = _by_factor("pullback"), _by_factor("pushforward")
    project, restrict = _by_factor("project"), _by_factor("restrict")
    covector, stationarity = _by_factor("covector"), _by_factor("stationarity")
    descent, face, sharp = _by_factor("descent"), _by_factor("face"), _by_factor("sharp")
    gradient_signs, adapted = _by_factor("gradient_signs"), _by_factor("adapted")
    projected_step, neighbour = _by_factor("projected_step"), _by_factor("neighbour")
    difference, hessian = _by_factor("difference"), _by_factor("hessian")

    @cached_property
    def householder_frame(self) -> HouseholderFrame:
        enters, leaves = zip(*(factor.householder_frame for factor in self.factors), strict=True)
        return HouseholderFrame(lambda v: self.each(enters, v), lambda c: self.each(leaves, c))

    def keep_oblique(self) -> None:
        super().keep_oblique()
        for factor in self.factors:
            factor.keep_oblique()

    def squared_norm(self, v: Tensor) -> Tensor:
        pairs = zip(self.factors, self.manifold.split(v), strict=True)
        return self.manifold.join([f.squared_norm(part) for f, part in pairs]).sum(-1, keepdim=True)

    def retract(self, v: Tensor) -> Tensor:
        point = self.each([factor.retract for factor in self.factors], v)
        for index, factor in enumerate(self.factors):
            self.memory.update({f"{index}.{key}": value for key, value in factor.memory.items()})
        return point

    def velocity(self, v: Tensor, there: TangentSpace) -> Tensor:
        parts = zip(self.factors, *map(self.manifold.split, (v, there.x)), strict=True)
        return self.manifold.join([f.velocity(part, f.nearby(y)) for f, part, y in parts])

    @property
    def magnitudes(self) -> Tensor:
        return self.manifold.join([factor.magnitudes for factor in self.factors])

    def kinks(self) -> Tensor | None:
        found = [kinks for factor in self.factors if (kinks := factor.kinks()) is not None]
        rows = [kinks.reshape(*self.x.shape[:-1], -1) for kinks in found]
        return torch.cat(rows, -1).any(-1, keepdim=True) if rows else None

    def stencil(self, share: Tensor | float) -> tuple[Tensor, Tensor | None]:
        pairs = zip(
            self.factors, self.manifold.split(share * torch.ones_like(self.x.real)), strict=True
        )
        steps, inward = zip(*(factor.stencil(part) for factor, part in pairs), strict=True)
        if all(part is None for part in inward):
            return self.manifold.join(steps), None
        parts = [0 * step if w is None else w for step, w in zip(steps, inward, strict=True)]
        return self.manifold.join(steps), self.manifold.join(parts)


class Product(Adapter):
    _space = ProductSpace

    def __init__(self, base: geoopt.ProductManifold, factors: list[Manifold]) -> None:
        super().__init__(base)
        self.factors = factors
        self.allows_complex = all(factor.allows_complex for factor in factors)

    @property
    def has_householder_frame(self) -> bool:
        return all(factor.has_householder_frame for factor in self.factors)

    @property
    def has_ambient_coordinates(self) -> bool:
        return all(factor.has_ambient_coordinates for factor in self.factors)

    @property
    def has_frame(self) -> bool:
        return all(factor.has_frame for factor in self.factors)

    def split(self, packed: Tensor) -> list[Tensor]:
        parts = zip(self.base.slices, self.base.shapes, strict=True)
        return [packed[..., span].reshape((*packed.shape[:-1], *shape)) for span, shape in parts]

    def join(self, parts: Sequence[Tensor]) -> Tensor:
        pairs = zip(parts, self.base.shapes, strict=True)
        return torch.cat([p.reshape(*p.shape[: p.ndim - len(shape)], -1) for p, shape in pairs], -1)

    def each(self, functions: Sequence[Any], *packed: Tensor) -> Tensor:
        rows = zip(functions, *map(self.split, packed), strict=True)
        return self.join([function(*parts) for function, *parts in rows])

    projx, proju, retr = _by_factor("projx"), _by_factor("proju"), _by_factor("retr")
    expmap, logmap, transp = _by_factor("expmap"), _by_factor("logmap"), _by_factor("transp")
    to_chart, from_chart = _by_factor("to_chart"), _by_factor("from_chart")
    egrad2rgrad, placed = _by_factor("egrad2rgrad"), _by_factor("placed")

    def retractions(self) -> dict[str, PointMap]:
        has_exp = all("exp" in factor.retractions() for factor in self.factors)
        return {"retr": self.retr} | ({"exp": self.expmap} if has_exp else {})

    def _measured(self, name: str, *packed: Tensor) -> Tensor:
        """Return a measure of each factor's points, side by side."""
        rows = zip(self.factors, *map(self.split, packed), strict=True)
        return self.join([getattr(factor, name)(*parts, keepdim=True) for factor, *parts in rows])

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        return self._measured("inner", x, u, u if v is None else v).sum(-1, keepdim=keepdim)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._per_point(length(self._measured("dist", x, y), 1), keepdim)

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self._measured("dist2", x, y).sum(-1, keepdim=keepdim)

    def rounded(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        parts = zip(self.factors, self.split(x), strict=True)
        return self.join([factor.rounded(part, dtype) for factor, part in parts])

    def learnable(self) -> list[torch.nn.Parameter]:
        return [parameter for factor in self.factors for parameter in factor.learnable()]

    def keep_valid(self, before: list[Tensor]) -> None:
        values = iter(before)
        for factor in self.factors:
            if own := [next(values) for _ in factor.learnable()]:
                factor.keep_valid(own)

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        pairs = zip(self.factors, self.base.shapes, strict=True)
        return self.join([f._sample((*shape[:-1], *own), dtype, device) for f, own in pairs])

    def defect(self, x: Tensor) -> Tensor:
        parts = zip(self.factors, self.split(x), strict=True)
        return torch.stack([factor.defect(part).max() for factor, part in parts]).max()

    def check_form(self, x: Tensor, name: str) -> None:
        super().check_form(x, name)
        for factor, part in zip(self.factors, self.split(x), strict=True):
            factor.check_form(part, f"a factor of {name}")

    def check_start(self, x: Tensor, name: str, retraction: str | None = None) -> None:
        for factor, part in zip(self.factors, self.split(x), strict=True):
            factor.check_start(part, f"A factor of {name}")
