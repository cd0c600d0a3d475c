"""The geometry of manifolds that are written against geoopt's interface.

`Foreign` serves any of them through that interface alone. Its subclasses give geoopt's own
manifolds their metric and connection in closed form, and replace the methods that are inexact.
"""

import geoopt
import torch
from torch import Tensor

from .base import Manifold, PointMap
from .linalg import adjoint, dot, eigh, largest, nonzero, seeded_normal, sym, unit
from .sphere import Sphere


class Foreign(Manifold):
    ambient_metric = False

    def __init__(self, base: geoopt.Manifold) -> None:
        super().__init__()
        self.base, self.ndim = base, base.ndim

    @property
    def name(self) -> str:
        return type(self.base).__name__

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

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        try:
            return self.base.transp(x, y, v)
        except NotImplementedError:
            return self.proju(y, v)

    def covector(self, x: Tensor, g: Tensor) -> Tensor:
        return adjoint(lambda v: self.proju(x, v), g)

    def sharp(self, x: Tensor, c: Tensor) -> Tensor:
        return self.base.egrad2rgrad(x, c.clone())  # some overwrite their argument

    def flat(self, x: Tensor, v: Tensor) -> Tensor:
        with torch.enable_grad():
            w = torch.zeros_like(v, requires_grad=True)
            return torch.autograd.grad(self.base.inner(x, v, self.proju(x, w)).real.sum(), w)[0]

    def check_form(self, x: Tensor, name: str) -> None:
        super().check_form(x, name)
        if type(self) is not Foreign or x.is_meta:
            return
        # Descent rests on `proju` being a projection, and not every manifold's is one.
        point = self.projx(x.detach().to(torch.promote_types(x.dtype, torch.float32)))
        once = self.proju(point, seeded_normal(point, seed=0))
        if (self.proju(point, once) - once).abs().max() > 1e-2 * once.abs().max():
            raise TypeError(
                f"{self.name}.proju is not a projection: applied twice, it gives another vector. "
                "Correct it, or write the manifold as a subclass of manifold_caution.Manifold."
            )

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        fits, reason = super()._check_shape(shape, name)
        return self.base._check_shape(shape, name) if fits else (fits, reason)


class SubspaceSphere(Foreign):
    """geoopt's Sphere with an `intersection` or a `complement`."""

    ambient_metric = True
    allows_complex = False
    covector = Manifold.covector
    flat = Manifold.flat
    sharp = Manifold.sharp
    transp = Manifold.transp

    def __init__(self, base: geoopt.Sphere) -> None:
        super().__init__(base)
        self.sphere = Sphere()

    def extra_repr(self) -> str:
        return "in a subspace"

    def _within(self, v: Tensor) -> Tensor:
        return v @ self.base.projector.to(v).mT

    def projx(self, x: Tensor) -> Tensor:
        return unit(self._within(x), 1)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self.sphere.proju(x, self._within(u))

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self.projx(x + u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self.projx(self.sphere.expmap(x, u))

    def retractions(self) -> dict[str, PointMap]:
        return {"normalize": self.retr, "exp": self.expmap}

    def bend(self, x: Tensor, g: Tensor, v: Tensor) -> Tensor:
        return self.sphere.bend(x, g, v)

    def defect(self, x: Tensor) -> Tensor:
        return torch.maximum((dot(x, x, 1).sqrt() - 1).abs(), largest(x - self._within(x), 1))


class Stereographic(Foreign):
    """The Poincaré ball and the other stereographic models, with the metric λ(x)²·I."""

    allows_complex = False
    covector = Manifold.covector

    def _conformal_factor(self, x: Tensor) -> Tensor:
        return 2 / (1 + self.base.k * dot(x, x, 1))

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u

    def flat(self, x: Tensor, v: Tensor) -> Tensor:
        return v * self._conformal_factor(x) ** 2

    def sharp(self, x: Tensor, c: Tensor) -> Tensor:
        return c / self._conformal_factor(x) ** 2

    def bend(self, x: Tensor, g: Tensor, v: Tensor) -> Tensor:
        slope = -self.base.k * self._conformal_factor(x) * x  # ∇ log λ
        return dot(g, slope, 1) * v - dot(v, slope, 1) * g - dot(g, v, 1) * slope

    def defect(self, x: Tensor) -> Tensor:
        # Any point inside the ball is on the manifold, those that `projx` would pull in too.
        square = -self.base.k * dot(x, x, 1)
        return torch.where(square < 1, 0, square.sqrt())


class Lorentz(Foreign):
    """The hyperboloid ⟨x, x⟩ = −k in Minkowski space."""

    allows_complex = False

    @staticmethod
    def _flip(v: Tensor) -> Tensor:
        return torch.cat([-v[..., :1], v[..., 1:]], -1)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return u + dot(self._flip(x), u, 1) / self.base.k * x

    def covector(self, x: Tensor, g: Tensor) -> Tensor:
        return g + dot(x, g, 1) / self.base.k * self._flip(x)

    def flat(self, x: Tensor, v: Tensor) -> Tensor:
        return self._flip(v)

    def sharp(self, x: Tensor, c: Tensor) -> Tensor:
        return self._flip(c)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        # geoopt floors ‖u‖ at 1e-4, so that even a zero step moves x.
        angle = nonzero(dot(self._flip(u), u, 1) / self.base.k).sqrt()
        return self.projx(angle.cosh() * x + angle.sinh() / angle * u)

    retr = expmap

    def retractions(self) -> dict[str, PointMap]:
        return {"exp": self.expmap}

    def bend(self, x: Tensor, g: Tensor, v: Tensor) -> Tensor:
        return dot(x, g, 1) / self.base.k * self._flip(v)


class PositiveDefinite(Foreign):
    """Symmetric positive definite matrices, with the affine-invariant metric."""

    allows_complex = False
    covector = Manifold.covector
    defect_name = "relative asymmetry, or inf for an eigenvalue ≤ 0"

    @staticmethod
    def _solve(x: Tensor, v: Tensor) -> Tensor:
        x, v = torch.broadcast_tensors(x, v)  # or a batch of matrices could be read as vectors
        return torch.linalg.solve_ex(x, v).result

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return sym(u)

    def flat(self, x: Tensor, v: Tensor) -> Tensor:
        return sym(self._solve(x, self._solve(x, v).mT))

    def sharp(self, x: Tensor, c: Tensor) -> Tensor:
        return sym(x @ c @ x)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return sym(x + u + 0.5 * u @ self._solve(x, u))

    def bend(self, x: Tensor, g: Tensor, v: Tensor) -> Tensor:
        return self._solve(x, v) @ sym(g)

    def defect(self, x: Tensor) -> Tensor:
        positive = eigh(sym(x))[0][..., :1, None] > 0
        return torch.where(positive, largest(x - x.mT, 2) / largest(x, 2), torch.inf)

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        if len(shape) >= 2 and shape[-1] != shape[-2]:
            return False, f"its points are square. Give {name} two equal last axes."
        return super()._check_shape(shape, name)


class Product(Foreign):
    """geoopt's ProductManifold, which packs its factors' points along one axis."""

    def __init__(self, base: geoopt.ProductManifold, factors: list[Manifold]) -> None:
        super().__init__(base)
        self.factors = factors
        self.ambient_metric = all(factor.ambient_metric for factor in factors)
        self.allows_complex = all(factor.allows_complex for factor in factors)

    def _each(self, method: str, *packed: Tensor) -> Tensor:
        parts = zip(*map(self.base.unpack_tensor, packed), strict=True)
        results = [getattr(m, method)(*args) for m, args in zip(self.factors, parts, strict=True)]
        return self.base.pack_point(*results)

    def projx(self, x: Tensor) -> Tensor:
        return self._each("projx", x)

    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        return self._each("proju", x, u)

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        return self._each("retr", x, u)

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        return self._each("expmap", x, u)

    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        return self._each("transp", x, y, v)

    def covector(self, x: Tensor, g: Tensor) -> Tensor:
        return self._each("covector", x, g)

    def flat(self, x: Tensor, v: Tensor) -> Tensor:
        return self._each("flat", x, v)

    def sharp(self, x: Tensor, c: Tensor) -> Tensor:
        return self._each("sharp", x, c)

    def bend(self, x: Tensor, g: Tensor, v: Tensor) -> Tensor:
        return self._each("bend", x, g, v)

    def defect(self, x: Tensor) -> Tensor:
        parts = zip(self.factors, self.base.unpack_tensor(x), strict=True)
        return torch.stack([factor.defect(part).max() for factor, part in parts]).max()

    def check_form(self, x: Tensor, name: str) -> None:
        super().check_form(x, name)
        for factor, part in zip(self.factors, self.base.unpack_tensor(x), strict=True):
            factor.check_form(part, f"a factor of {name}")
