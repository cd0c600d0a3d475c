"""Manifolds that are written against geoopt's interface, served through that interface alone."""

from typing import Any

import geoopt
import torch
from torch import Tensor

from ..base import Manifold, PointMap
from ..linalg import seeded_normal
from ..metric import UnframedSpace


class Adapter(Manifold):
    """Our geometry for the geoopt manifold `base`, whose parameters it shares."""

    def __init__(self, base: geoopt.Manifold) -> None:
        super().__init__()
        self.base, self.ndim = base, base.ndim

    @property
    def name(self) -> str:
        return type(self.base).__name__

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        fits, reason = super()._check_shape(shape, name)
        return self.base._check_shape(shape, name) if fits else (fits, reason)


class Foreign(Adapter):
    _space = UnframedSpace

    def projx(self, x: Tensor) -> Tensor:
        return self.base.projx(x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self.base.proju(x, u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.base.retr(x, u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self.base.expmap(x, u)

    def retractions(self) -> dict[str, PointMap]:
        return {"retr": self.retr, "exp": self.expmap}

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        return self.base.logmap(x, y)

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        return self.base.dist(x, y, keepdim=keepdim)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        try:
            return self.base.transp(x, y, v)
        except NotImplementedError:
            return self.proju(y, v)

    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        return self.base.egrad2rgrad(x, u.clone())  # some overwrite their argument

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        return self.base.inner(x, u, u if v is None else v, keepdim=keepdim)

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        return self.projx(self.base.random(*shape).to(device=device, dtype=dtype))

    def check_form(self, x: Tensor, name: str) -> None:
        super().check_form(x, name)
        if x.is_meta or not x.numel():
            return
        # Descent rests on `proju` being a projection, and not every manifold's is one.
        point = self.projx(x.detach().to(torch.promote_types(x.dtype, torch.float32)))
        once = self.proju(point, seeded_normal(point, seed=0))
        if (self.proju(point, once) - once).abs().max() > 1e-2 * once.abs().max():
            raise TypeError(
                f"{self.name}.proju is not a projection: applied twice, it gives another vector. "
                "Correct it, or write the manifold as a subclass of manifold_caution.Manifold."
            )
