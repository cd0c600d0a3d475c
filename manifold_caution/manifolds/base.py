"""`Manifold`: geoopt's interface, the checks of a point, and the way to its tangent space."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Hashable
from functools import wraps
from numbers import Integral, Real
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, cast

import geoopt
import numpy as np
import torch
from geoopt.utils import size2shape
from torch import Tensor

from .._arguments import as_tensor, choose, require
from .axioms import check_axioms
from .linalg import all_finite, dot, is_transformed, largest, nonzero, widened, working_dtype
from .metric import FramedSpace, UnframedSpace
from .space import Memory, TangentSpace

PointMap = Callable[[Tensor, Tensor], Tensor]
"""A projection or a retraction: (point, vector) -> tensor."""

Initializer = TypeVar("Initializer", bound=Callable[..., None])


class KernelForm(NamedTuple):
    """A geometry, with its default retraction, in the terms that compiled kernels know."""

    kind: Literal["flat", "sphere", "stiefel", "grassmann", "ball", "lorentz"]
    radius: float | None = 1.0
    """None if each point keeps its own."""
    drifts: bool = False
    """Whether a step leaves the norm to weight decay."""


class Manifold(geoopt.Manifold):
    """A geoopt manifold that needs only `projx` and `proju`.

    To define a manifold, set `ndim` (the number of axes in one point; leading axes are a product
    of copies) and write those two methods. It then has the ambient metric, and a step goes
    to `projx(x + u)`. For another metric, write `to_frame` and `from_frame` too.
    """

    ndim = 1
    reversible = False
    allows_complex = True
    is_entrywise = False
    """Whether each entry has a set of its own, so that a weight is seen in its own shape."""
    takes_tuples = False
    """Whether one point is a tuple of tensors."""
    invariance = ""
    """On a quotient, what to tell a user whose cost differs between `equivalent` points."""
    tolerance = 1e-4
    """The `defect` above which a point in single or double precision is off the manifold."""
    defect_name = "relative distance"
    solver_retraction: str | None = None
    """The retraction that solvers use where none is named, if it is not the default."""

    is_described_by_repr = False
    """Whether any two with one `repr` are the same, and treat each leading axis exactly alike. Like
    weights then step as a stack. A subclass does not inherit this."""

    _space: ClassVar[type[TangentSpace]] = TangentSpace
    _in_closed_form: ClassVar[tuple[str, ...]] = ("proju", "inner", "to_frame")
    """The methods that `_space` assumes. A subclass that changes one gets a general space."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # The class that chose the space. A method may also come from a mixin, or from in between.
        chooser = next(kind for kind in cls.__mro__ if vars(kind).keys() & {"_space", "at"})
        assumed = {name: getattr(chooser, name, getattr(cls, name)) for name in cls._in_closed_form}
        if any(getattr(cls, name) is not method for name, method in assumed.items()):
            if cls.to_frame is not Manifold.to_frame:
                cls._space = FramedSpace
            else:
                cls._space = TangentSpace if cls.inner is Manifold.inner else UnframedSpace

    @property
    def name(self) -> str:
        return type(self).__name__

    def __repr__(self) -> str:
        return f"{self.name}({self.extra_repr()})"

    # What a manifold defines.

    @abstractmethod
    def projx(self, x: Tensor) -> Tensor:
        """Return a point of the manifold near `x`, and `x` itself if it is on the manifold."""

    @abstractmethod
    def proju(self, x: Tensor, u: Tensor) -> Tensor:
        """Project `u` on the tangent space at `x`. The projection need not be orthogonal."""

    def retr(self, x: Tensor, u: Tensor) -> Tensor:
        """Move from `x` along the tangent vector `u`, by the default retraction."""
        return self.projx(x + u)

    def retractions(self) -> dict[str, PointMap]:
        """Return the retractions by name, the default first."""
        return {"nearest": self.retr}

    def to_frame(self, x: Tensor, u: Tensor) -> Tensor:
        """Return coordinates of the tangent vector `u` in which the metric is the dot product."""
        return u if self._frame_is_plain else self._at(x).coordinates(u)

    def from_frame(self, x: Tensor, c: Tensor) -> Tensor:
        """Return the tangent vector with the coordinates `c`: the inverse of `to_frame`."""
        return c if self._frame_is_plain else self._at(x).vector(c)

    @property
    def _frame_is_plain(self) -> bool:
        # A `FramedSpace` gets its coordinates from those two methods, which may call `super()`.
        return self.has_ambient_coordinates or self._space is FramedSpace

    def expmap(self, x: Tensor, u: Tensor) -> Tensor:
        """Follow the geodesic from `x` with velocity `u` for unit time."""
        raise NotImplementedError(f"{self.name} has no exponential map. Use retr().")

    def logmap(self, x: Tensor, y: Tensor) -> Tensor:
        """Return the tangent vector that `expmap` takes from `x` to `y`."""
        raise NotImplementedError(
            f"{self.name} has no logarithm in closed form. Use proju(x, y - x), which agrees with "
            "it for nearby points."
        )

    def dist(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """Return the length of the shortest geodesic from `x` to `y`."""
        raise NotImplementedError(
            f"{self.name} has no distance in closed form. Use norm(x, proju(x, y - x)), which "
            "agrees with it for nearby points."
        )

    def dist2(self, x: Tensor, y: Tensor, *, keepdim: bool = False) -> Tensor:
        """Return the squared distance. Unlike `dist(x, y) ** 2`, it has a Hessian where x = y."""
        distance = self.dist(x, y, keepdim=True)
        same = (largest((y - x).detach(), self.ndim) == 0) | (distance.detach() == 0)
        # Under vmap, no branch can depend on a value.
        if not is_transformed(same) and not same.any():
            return self._per_point(distance**2, keepdim)
        # Only the smooth branch may meet the equal points, or the other's NaN would leak.
        x, y = torch.broadcast_tensors(x, y)
        apart = self.dist(
            torch.where(same, x.detach(), x), torch.where(same, y.detach(), y), keepdim=True
        )
        return self._per_point(
            torch.where(
                same, self.inner(x.detach(), self.proju(x.detach(), y - x), keepdim=True), apart**2
            ),
            keepdim,
        )

    def at(
        self, x: Tensor, retraction: str | None = None, memory: Memory | None = None
    ) -> TangentSpace:
        """Return the tangent space at `x`. It may keep warm starts for the next in `memory`."""
        return self._space(self, x, retraction, memory)

    def stepping_at(self, x: Tensor, retraction: str | None, memory: Memory) -> TangentSpace:
        """Return the space for an optimizer's step, which may give up digits for speed."""
        return self.at(x, retraction, memory)

    # What follows from that.

    @widened
    def transp(self, x: Tensor, y: Tensor, v: Tensor) -> Tensor:
        """Carry the tangent vector `v` from `x` to `y`. Under a metric it keeps its coordinates."""
        x, y, v = torch.broadcast_tensors(x, y, v)
        return self.proju(y, self._at(y).vector(self._at(x).coordinates(v)))

    @widened
    def egrad2rgrad(self, x: Tensor, u: Tensor) -> Tensor:
        """Return the Riemannian gradient for the Euclidean gradient `u`."""
        x, u = torch.broadcast_tensors(x, u)
        space = self._at(x)
        return space.vector(space.project(space.covector(u)))

    def inner(
        self, x: Tensor, u: Tensor, v: Tensor | None = None, *, keepdim: bool = False
    ) -> Tensor:
        """Return the inner product of tangent vectors, one for each point."""
        x, u, v = torch.broadcast_tensors(x, u, u if v is None else v)
        space = self._at(x)
        return self._per_point(dot(space.coordinates(u), space.coordinates(v), self.ndim), keepdim)

    def _at(self, x: Tensor) -> TangentSpace:
        return self.at(x, None, {})

    def random(self, *size: Any, dtype: torch.dtype | None = None, device: Any = None) -> Tensor:
        """Return random points, which are uniform on the bounded manifolds of this package."""
        shape, dtype = size2shape(*size), dtype or torch.get_default_dtype()
        self._assert_check_shape(shape, "size")
        if dtype.is_complex and not self.allows_complex:
            raise TypeError(f"{self!r} is real, and has no points of the dtype {dtype}.")
        points = self._sample(shape, working_dtype(dtype), device)
        return geoopt.ManifoldTensor(self.rounded(points, dtype).contiguous(), manifold=self)

    def placed(self, x: Tensor) -> Tensor:
        """Return where a weight with the values `x` starts: its nearest point, if it has one."""
        return self.projx(x)

    def rounded(self, x: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the point `x` in a lower precision.

        A manifold whose metric ends at an edge must keep rounding from taking a point over it.
        """
        return x.to(dtype)

    def _sample(self, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> Tensor:
        return self.projx(torch.randn(shape, dtype=dtype, device=device))

    # What optimizers and solvers ask before they have a point.

    @property
    def has_householder_frame(self) -> bool:
        """Whether the Householder mask is available."""
        return self._space.has_householder_frame

    @property
    def has_ambient_coordinates(self) -> bool:
        """Whether a tangent vector is its own coordinates."""
        return self._space.coordinates is TangentSpace.coordinates

    @property
    def has_frame(self) -> bool:
        """Whether the coordinates are orthonormal, so that `sharp` does nothing."""
        return self._space.sharp is TangentSpace.sharp

    @property
    def description(self) -> Hashable | None:
        """What is equal for equal manifolds, if their points may be stacked."""
        return repr(self) if vars(type(self)).get("is_described_by_repr") else None

    def fits(self, shape: tuple[int, ...]) -> bool:
        """Whether a tensor of this shape can hold points."""
        return self._check_shape(shape, "x")[0]

    def kernel_form(self, retraction: str | None = None) -> KernelForm | None:
        """Describe the geometry to the compiled kernels, or return None if it is beyond them."""
        return None

    def flat_entries(self, shape: tuple[int, ...]) -> np.ndarray:
        """Return whether each entry of a point moves freely and alone, as in flat space."""
        return np.zeros(shape, dtype=bool)

    def parse_retraction(self, name: object) -> str:
        """Return the proper name of one of the `retractions`."""
        return choose(f"retraction for {self!r}:", name, self.retractions())

    def bind(self, point: Any, name: str) -> tuple["Manifold", Tensor]:
        """Return a user's point as one tensor, and the manifold to which that tensor belongs."""
        return self, self.pack(point, name)

    def pack(self, value: Any, name: str) -> Tensor:
        """Return a point or a gradient, in the form that the user's functions have, as a tensor."""
        return as_tensor(value.toarray() if hasattr(value, "toarray") else value, name)

    def unpack(self, x: Any) -> Any:
        """The inverse of `pack`, for a tensor or an array."""
        return x

    def equivalent(self, x: Tensor) -> Tensor | None:
        """Return another tensor that stands for the same point, if the manifold is a quotient."""
        return None

    def learnable(self) -> list[torch.nn.Parameter]:
        """Return the trained parameters on which the set of points depends."""
        return [parameter for parameter in self.parameters() if parameter.requires_grad]

    def to_chart(self, x: Tensor) -> Tensor:
        """Return what is to stay the same about a point when the `learnable` parameters change."""
        return x

    def from_chart(self, chart: Tensor) -> Tensor:
        """The inverse of `to_chart`, differentiable in the `learnable` parameters."""
        return self.projx(chart)

    def keep_valid(self, before: list[Tensor]) -> None:
        """Pull back any of the `learnable` parameters that a step from `before` took too far."""

    # Checks.

    def defect(self, x: Tensor) -> Tensor:
        """Return how far each point is from the manifold, relative to its size."""
        nearest = self.projx(x)
        return largest(nearest - x, self.ndim) / nonzero(largest(nearest, self.ndim))

    def allowance(self, dtype: torch.dtype) -> float:
        """Return the largest `defect` of a point that counts as on the manifold."""
        return max(self.tolerance, 4 * torch.finfo(dtype).eps)

    def check_form(self, x: Tensor, name: str) -> None:
        """Raise an error unless `x` has a shape and a dtype that points can have."""
        fits, reason = self._check_shape(x.shape, name)
        if not fits:
            raise ValueError(f"{name} has shape {tuple(x.shape)}, unfit for {self!r}: {reason}")
        if x.is_complex() and not self.allows_complex:
            raise TypeError(f"{name} is complex, and {self!r} is real. Pass a real tensor.")
        kind = type(self)
        if self._space is UnframedSpace and kind.egrad2rgrad is Manifold.egrad2rgrad:
            raise TypeError(
                f"{self.name} has an inner product of its own, but no gradient to match it. Write "
                "to_frame and from_frame in its place, or else egrad2rgrad beside it."
            )
        if (kind.to_frame is Manifold.to_frame) != (kind.from_frame is Manifold.from_frame):
            raise TypeError(f"{self.name} has only one of to_frame and from_frame. Write both.")

    def check(self, x: Tensor, name: str, cure: str) -> None:
        """Raise an error that ends in `cure` unless `x` is on the manifold."""
        self.check_form(x, name)
        if x.is_meta or not x.numel():
            return
        if not all_finite(x):
            raise ValueError(f"{name} has NaN or infinite entries. Start from finite values.")
        defect = self._worst_defect(x)
        if not defect <= self.allowance(x.dtype):
            raise ValueError(
                f"{name} is not on {self!r} ({self.defect_name} = {defect:.3g}). {cure}"
            )

    def check_definition(self, x: Tensor, name: str) -> None:
        """Raise an error if this is a user's class, and its methods contradict each other."""
        if self.is_users:
            check_axioms(self, x, name)

    @property
    def is_users(self) -> bool:
        """Whether its class is from outside this package."""
        return type(self).__module__.partition(".")[0] != __name__.partition(".")[0]

    def check_start(self, x: Tensor, name: str, retraction: str | None = None) -> None:
        """Raise an error if a solver cannot start from the point that is nearest to `x`."""

    def _refuse_zero(self, x: Tensor, name: str) -> None:
        if (largest(x, self.ndim) == 0).any():
            raise ValueError(
                f"{name} has a point that is all zeros, which has no nearest point on {self!r}. "
                "Start from other values, such as manifold.random(...)."
            )

    @torch.no_grad()
    def _worst_defect(self, x: Tensor) -> float:
        return float(self.defect(x.detach().to(working_dtype(x.dtype))).max())

    def _per_point(self, value: Tensor, keepdim: bool) -> Tensor:
        return value if keepdim else value.reshape(value.shape[: value.ndim - self.ndim])

    def _check_shape(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        if len(shape) < self.ndim:
            cure = f"Reshape {name} to that many or more."
            if self.is_users:
                cure += " Or lower the class's ndim, which counts axes and not entries."
            return False, f"one point has {self.ndim} axes. {cure}"
        if 0 in shape[len(shape) - self.ndim :]:
            return False, f"its points are empty. Give {name} at least one coordinate."
        return True, None

    def _check_square(self, shape: tuple[int, ...], name: str) -> tuple[bool, str | None]:
        if len(shape) >= 2 and shape[-1] != shape[-2]:
            return False, f"its points are square. Give {name} two equal last axes."
        return Manifold._check_shape(self, shape, name)

    def _check_point_on_manifold(
        self, x: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> tuple[bool, str | None]:
        defect = self._worst_defect(x)
        if defect <= atol + rtol:
            return True, None
        return False, f"{self.defect_name} = {defect:.3g}"

    def _check_vector_on_tangent(
        self, x: Tensor, u: Tensor, *, atol: float = 1e-5, rtol: float = 1e-5
    ) -> tuple[bool, str | None]:
        normal = largest(u - self.proju(x, u), self.ndim)
        if (normal <= atol + rtol * largest(u, self.ndim)).all():
            return True, None
        return False, f"the normal part of `u` reaches {float(normal.detach().max()):.3g}"


def takes_no_size(initializer: Initializer) -> Initializer:
    """Make a manifold explain itself when it is given a size, or an option that it lacks."""
    signature = inspect.signature(initializer)
    options = list(signature.parameters)[1:]

    @wraps(initializer)
    def checked(self: Manifold, *args: Any, **kwargs: Any) -> None:
        name = type(self).__name__
        if args and isinstance(args[0], Integral):
            radius = f" For a radius, write {name}(radius={args[0]})." * ("radius" in options)
            raise TypeError(
                f"{name} takes no size, because the start gives it. Write {name}().{radius}"
            )
        if "retraction" in kwargs or "mask" in kwargs:
            given = ", ".join(f"{k}={kwargs[k]!r}" for k in ("mask", "retraction") if k in kwargs)
            raise TypeError(f"{name} is only a set. Write CautiousManifold({name}(), {given}).")
        try:
            signature.bind(self, *args, **kwargs)
        except TypeError as error:
            offered = f"It takes {', '.join(options)}." if options else f"Write {name}()."
            raise TypeError(f"{name}(): {error}. {offered}") from None
        initializer(self, *args, **kwargs)

    return cast(Initializer, checked)


def parse_radius(radius: Any, optional: bool = True) -> Any:
    """Return a radius as a float, or None where that is allowed."""
    if radius is None and optional:
        return None
    number = radius.item() if getattr(radius, "ndim", None) == 0 else radius
    fits = isinstance(number, Real) and 0 < float(number) < math.inf
    require(fits, "radius", radius, "positive or None" if optional else "positive")
    return float(number)


def parse_ndim(ndim: Any, least: int = 1) -> int:
    fits = isinstance(ndim, Integral) and int(ndim) >= least
    require(fits, "ndim", ndim, f"an integer of {least} or more")
    return int(ndim)


def options_repr(radius: float | None = 1.0, ndim: int = 1) -> str:
    return ", ".join([f"radius={radius}"] * (radius != 1) + [f"ndim={ndim}"] * (ndim != 1))
