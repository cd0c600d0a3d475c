"""The user's cost and its Euclidean derivatives, as functions of a flat vector."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arguments import choose, require
from ..manifolds.linalg import seeded_normal
from .differences import SCHEMES, Differences
from .point import Point
from .variables import Variables

PerProblem = Any
"""A NumPy scalar, or an array with one entry for each problem of a batch."""
Product = Callable[[Tensor], Tensor | None]
"""v -> ∇²f·v, or None where that cannot be had exactly."""


MOST_DIFFERENCED = 10_000
"""Beyond this many coordinates, differencing a whole run takes hours, so it must be asked for."""
MOST_MENDED = 1000
"""Up to this many coordinates, differences stand in for a gradient that autograd cannot give."""
MISSING_SHARE = 1e-3
"""Newton's method still gains three digits a step with a Hessian that lacks this share."""
DOMAIN_ERRORS = ArithmeticError, ValueError, torch.linalg.LinAlgError
"""What a cost may raise outside its domain."""


class Halted(Exception):
    """The run's budget is spent, or its callback has stopped it."""

    def __init__(self, status: Any) -> None:
        self.status = status


def value_or_nan(value: Callable[[Any], PerProblem], v: Any) -> PerProblem:
    """Evaluate a cost at a point that no method chose, and that may be outside its domain."""
    try:
        return value(v)
    except DOMAIN_ERRORS:
        return np.nan


def matches_differences(
    point: Point, eps: float, gradient: Callable[[Tensor], Tensor], product: Product
) -> bool:
    """Whether autograd's Hessian is whole. It skips a `once_differentiable` part in silence.

    A missing term errs in proportion to the step. Noise and higher orders do not.
    """
    x, egrad, errors = point.x, gradient(point.x), []
    direction = point.project(seeded_normal(x, seed=6) * (float(x.abs().max()) or 1.0))
    for share in (eps ** (1 / 3), eps ** (1 / 3) / 4):
        y = point.projected_step(direction * share)
        if (predicted := product(y - x)) is None:
            return False
        change = gradient(y) - egrad
        errors.append((change - predicted) / share)
    size = errors[-1].norm()
    is_linear = (errors[0] - errors[1]).norm() < size / 4
    return not (is_linear and size > MISSING_SHARE * change.norm() / share)


def require_graph(output: Any, name: str) -> None:
    if not (isinstance(output, Tensor) and output.requires_grad):
        raise TypeError(
            f"A gradient through the solve needs {name} to be made of torch operations on x. "
            "Write it so, or pass differentiable=False."
        )


class Differentiable:
    """A cost as solvers see it. A subclass writes `value_and_gradient`, and may add the rest."""

    variables: Variables
    eps: float
    """The precision of the cost: the variables', or that of its result if coarser."""
    differences: Any = None
    """If the gradient is differenced, what knows the cost's `noise` and the gradient's `errors`."""
    diagonal: np.ndarray | None = None
    """The Hessian's diagonal, roughly, if the cost has a model."""
    precondition: Callable[[Point, Tensor, bool], Tensor] | None = None
    """A stand-in for the inverse Hessian, from covectors to vectors, if the cost has one. It is
    told whether the Hessian is shifted, as in the search for a saddle."""
    hessp: Callable | None = None
    has_hessian = has_separate_value = False
    is_smooth = True
    """Whether it has second derivatives. A penalty on inequalities has none."""
    is_users = True
    """Whether this is the user's own cost, with nothing added."""

    def value_and_gradient(self, x: Tensor) -> tuple[PerProblem, Tensor]:
        raise NotImplementedError

    def value(self, x: Tensor) -> PerProblem:
        return self.value_and_gradient(x)[0]

    def gradient(self, x: Tensor) -> Tensor:
        return self.value_and_gradient(x)[1]

    def learn_units(self, units: np.ndarray) -> None:
        """Take note of each coordinate's unit, for the steps of any differences."""
        if self.differences is not None:
            self.differences.units = units

    def shown(self, x: Tensor, cost: PerProblem) -> PerProblem:
        """Return the user's own cost at a point where this one is `cost`."""
        return cost

    def hessian(self, x: Tensor) -> Product | None:
        """Return exact Hessian products at `x`: the user's, or autograd's."""
        return None

    def on_arrays(self, points: np.ndarray, costs: np.ndarray | None) -> np.ndarray:
        """Return the gradients at the rows of a float64 array, and fill `costs` if it is given."""
        x = self._tensor(points)
        if costs is None:
            gradient = self.gradient(x)
        else:
            costs[...], gradient = self.value_and_gradient(x)
        return gradient.double().contiguous().numpy().reshape(points.shape)

    def value_on_arrays(self, points: np.ndarray) -> PerProblem:
        return self.value(self._tensor(points))

    def _tensor(self, points: np.ndarray) -> Tensor:
        flat = points.reshape(*self.variables.batch_shape, -1)
        return torch.from_numpy(flat).to(self.variables.dtype, copy=True)


class Objective(Differentiable):
    """A cost with `jac` and `hessp` as in SciPy, and autograd or differences in their absence."""

    def __init__(
        self,
        fun: Callable,
        variables: Variables,
        args: Any = (),
        jac: Any = None,
        hessp: Any = None,
        riemannian: bool = False,
    ) -> None:
        require(callable(fun), "fun", fun, "a function")
        named = isinstance(jac, str)
        fits = named or callable(jac) or jac in (None, True, False)
        require(fits, "jac", jac, 'a function, True, "2-point", "3-point" or None')
        require(hessp is None or callable(hessp), "hessp", hessp, "a function (x, v) or None")
        if named or (variables.numpy and not jac):
            if not named and variables.length > MOST_DIFFERENCED:
                raise ValueError(
                    f"Without jac, each gradient would take {2 * variables.length} evaluations of "
                    "fun. Pass jac, or a tensor start and a torch cost. To difference it all the "
                    'same, pass jac="3-point".'
                )
            self.differences = Differences(variables, choose("jac", jac or "3-point", SCHEMES))
            jac = None
        self.fun, self.jac, self.hessp, self.variables = fun, jac, hessp, variables
        self.args = args if isinstance(args, tuple) else (args,)
        self.riemannian, self.eps, self.has_separate_value = (
            riemannian,
            variables.eps,
            callable(jac),
        )
        self.nfev = self.njev = 0
        self.is_differenced = self.differences is not None
        self.check: Callable[[], None] = lambda: None
        """Called before each evaluation of a difference. It may raise `Halted`."""
        self._twice_differentiable = not (jac or self.differences)
        self._is_checked = False
        # Elsewhere, looking for NaN would wait for the device.
        self._mends = variables.given.is_cpu and variables.length <= MOST_MENDED
        self._spare: Differences | None = None
        self.has_hessian = hessp is not None or self._twice_differentiable
        dtype = variables.blocks[0].dtype
        direct = variables.array_shape is not None and dtype in (torch.float32, torch.float64)
        self._array_dtype = (
            (np.float64 if dtype == torch.float64 else np.float32) if direct else None
        )

    def on_arrays(self, points: np.ndarray, costs: np.ndarray | None) -> np.ndarray:
        # With one real variable, the usual case, nothing needs flattening or joining.
        shape, dtype, numpy = self.variables.array_shape, self._array_dtype, self.variables.numpy
        if dtype is None or self.differences or (self.jac and not numpy) or self.riemannian:
            return super().on_arrays(points, costs)
        x, cost = points.reshape(shape or ()), None
        self.njev += 1
        if not numpy:
            leaf = torch.from_numpy(x.astype(dtype)).requires_grad_()
            cost, (derived,) = self._differentiate(self._call(leaf), [leaf], create_graph=False)
            gradient = derived.to_dense().numpy()
            if self._mends and not np.isfinite(gradient).all():
                gradient = (
                    self._mended(self._tensor(points), cost, self._tensor(gradient))
                    .numpy()
                    .reshape(x.shape)
                )
        elif self.jac is True:
            cost, gradient = self._pair(self._call(x.astype(dtype)))
        else:
            cost = None if costs is None else self._cost(self._call(x.astype(dtype)))
            gradient = self.jac(x.astype(dtype), *self.args)
        if costs is not None:
            costs[...] = cost
        if type(gradient) is not np.ndarray or gradient.shape != shape or gradient.dtype != dtype:
            gradient = self.variables.from_user(gradient, "jac's result").numpy()
        if dtype is not np.float64 or not gradient.flags.carray:
            gradient = np.array(gradient, np.float64, order="C")
        return gradient.reshape(points.shape)

    def value_on_arrays(self, points: np.ndarray) -> PerProblem:
        if self._array_dtype is None or not self.variables.numpy:
            return super().value_on_arrays(points)
        return self._value(
            points.reshape(self.variables.array_shape or ()).astype(self._array_dtype)
        )

    def value(self, x: Tensor) -> PerProblem:
        return self._value(self.variables.to_user(x))

    def _value(self, x: Any) -> PerProblem:
        return self._cost(self.cost_of(self._call(x)))

    def _value_in_time(self, x: Tensor) -> PerProblem:
        self.check()
        return self.value(x)

    def _pair(self, output: Any) -> tuple[PerProblem, Any]:
        if not isinstance(output, tuple | list) or len(output) != 2:
            raise TypeError("With jac=True, fun must return a pair (cost, gradient).")
        return self._cost(output[0]), output[1]

    def value_and_gradient(self, x: Tensor) -> tuple[PerProblem, Tensor]:
        variables = self.variables
        if callable(self.jac) or self.differences:
            cost = self.value(x)
            return cost, self.gradient(x, cost) if np.isfinite(cost).any() else torch.zeros_like(x)
        self.njev += 1
        if self.jac is True:
            cost, gradient = self._pair(self._call(variables.to_user(x)))
            return cost, self._euclidean(x, variables.from_user(gradient, "The gradient"))
        cost, _, gradients = self._autograd(x, create_graph=False)
        return cost, self._mended(x, cost, variables.flatten(gradients))

    def _mended(self, x: Tensor, cost: PerProblem, gradient: Tensor) -> Tensor:
        """Put differences where autograd has given NaN for a finite cost, as it does for 0·∞."""
        if not self._mends or not (gradient.isnan().any(-1).numpy() & np.isfinite(cost)).any():
            return gradient
        self._spare = self._spare or Differences(self.variables)
        differenced = self._spare.gradient(self._value_in_time, x, self.eps, cost)
        return torch.where(gradient.isnan(), differenced, gradient)

    def gradient(self, x: Tensor, cost: PerProblem | None = None) -> Tensor:
        if self.differences:
            self.njev += 1
            return self.differences.gradient(self._value_in_time, x, self.eps, cost)
        if self.jac is True or (not self.jac and self._mends):
            return self.value_and_gradient(x)[1]
        if not self.jac:  # reading the cost would wait for the device
            self.njev += 1
            return self.variables.flatten(self._autograd(x, create_graph=False, reads=False)[2])
        self.njev += 1
        with torch.enable_grad():
            output = self.jac(self.variables.to_user(x), *self.args)
        return self._euclidean(x, self.variables.from_user(output, "jac's result"))

    def _euclidean(self, x: Tensor, given: Tensor) -> Tensor:
        """Return a Euclidean gradient for the user's, which may be Riemannian."""
        return Point(self.variables, x).lowered(given) if self.riemannian else given

    def final_gradient(self, x: Tensor, egrad: Tensor | None) -> Tensor:
        """Find all that a result at `x` needs of the user's functions, and return the gradient."""
        return self.gradient(x) if egrad is None else egrad

    @torch.no_grad()
    def as_jac(self, x: Tensor, egrad: Tensor | None) -> Any:
        """Return the gradient at `x` as the user's `jac` would."""
        egrad = self.gradient(x) if egrad is None else egrad
        if self.riemannian:
            point = Point(self.variables, x)
            egrad = point.vector(point.sharp(point.covector(egrad)))
        return self.variables.to_user(egrad)

    def cost_of(self, output: Any) -> Any:
        """Return the cost in what `fun` has returned."""
        return output[0] if self.jac is True else output

    def with_graph(self, x: Tensor, args: tuple) -> Tensor:
        """Return the costs, with a graph to `x` and to all else that `fun` uses."""
        cost = self.cost_of(self.fun(self.variables.to_user(x), *args))
        require_graph(cost, "fun")
        return cost.real.reshape(self.variables.batch_shape)

    def has_second_derivatives(self, x: Tensor) -> bool:
        """Whether autograd has them, as far as a solve would know."""
        return bool(self.jac or self.differences or self.hessp or self.hessian(x))

    def check_invariance(self, x: Tensor) -> None:
        """Raise an error if the cost tells apart two tensors that stand for one point."""
        variables = self.variables
        for index, (block, part) in enumerate(
            zip(variables.blocks, variables.split(x), strict=True)
        ):
            if (other := block.manifold.equivalent(part)) is None:
                continue
            parts = variables.split(x)
            parts[index] = other
            cost = self.value(x)
            change = abs(self.value(variables.join(parts)) - cost)
            if not (change > np.sqrt(self.eps) * abs(cost)).any():
                continue
            # At a cost of zero, rounding is all there is. A short step shows how much it varies.
            point = Point(variables, x)
            step = point.project(seeded_normal(x, seed=5) * self.eps**0.25 * x.abs().max())
            variation = abs(self.value(point.projected_step(step)) - cost)
            if (change > np.sqrt(self.eps) * abs(cost) + variation).any():
                raise ValueError(
                    f"The cost changes when {block.name} is replaced by another tensor for the "
                    f"same point of {block.manifold.geometry!r}. {block.manifold.invariance}"
                )

    def hessian(self, x: Tensor) -> Product | None:
        variables = self.variables
        if (hessp := self.hessp) is not None:
            point = Point(variables, x)
            egrad = self.gradient(x) if self.riemannian else x

            def given(v: Tensor) -> Tensor:
                with torch.enable_grad():
                    output = hessp(variables.to_user(x), variables.to_user(v), *self.args)
                product = variables.from_user(output, "hessp's result")
                if not self.riemannian:
                    return product
                # Take out the correction that the tangent space will add.
                added = point.hessian(egrad, 0 * v, point.coordinates(v))
                return point.lowered(product) - point.pushforward(added)

            return given
        if not self._twice_differentiable:
            return None
        derived = self._derived_hessian(x)
        if derived is not None and not self._is_checked:
            self._twice_differentiable = matches_differences(
                Point(variables, x), self.eps, self.gradient, derived
            )
            self._is_checked = True
        return derived if self._twice_differentiable else None

    def _derived_hessian(self, x: Tensor) -> Product | None:
        """Return autograd's products. After any failure, differences take over for good."""
        variables = self.variables
        with self._giving_up_on_failure():
            _, leaves, gradients = self._autograd(x, create_graph=True)

        def derived(v: Tensor) -> Tensor | None:
            pairs = zip(gradients, variables.leaves(v), strict=True)
            if not (curved := [pair for pair in pairs if pair[0].requires_grad]):
                return torch.zeros_like(v)  # the cost is linear
            outputs, vectors = zip(*curved, strict=True)
            with self._giving_up_on_failure():
                products = torch.autograd.grad(
                    outputs, leaves, vectors, retain_graph=True, materialize_grads=True
                )
                return variables.flatten(list(products))
            return None

        return derived if self._twice_differentiable else None

    @contextmanager
    def _giving_up_on_failure(self) -> Iterator[None]:
        """A compiled function, a custom operator and `torch.cdist` have no second derivative."""
        try:
            yield
        except RuntimeError:
            self._twice_differentiable = False

    def _call(self, x: Any) -> Any:
        self.nfev += 1
        if self.variables.numpy:
            return self.fun(x, *self.args)
        with torch.enable_grad():
            return self.fun(x, *self.args)

    def _autograd(
        self, x: Tensor, create_graph: bool, reads: bool = True
    ) -> tuple[PerProblem, list[Tensor], list[Tensor]]:
        leaves = [leaf.requires_grad_() for leaf in self.variables.leaves(x)]
        with torch.enable_grad():
            output = self._call(self.variables.nest(leaves))
        cost, gradients = self._differentiate(output, leaves, create_graph, reads)
        return cost, leaves, gradients

    def _differentiate(
        self, output: Any, leaves: list[Tensor], create_graph: bool, reads: bool = True
    ) -> tuple[PerProblem, list[Tensor]]:
        has_graph = isinstance(output, Tensor) and output.requires_grad
        cost = self._cost(output) if reads or not has_graph else np.nan
        if not has_graph:
            if np.isfinite(cost).any():
                raise TypeError(
                    "fun's result has no autograd graph. Compute it from x with torch operations, "
                    "without item(), detach() or NumPy, or else pass jac."
                )
            return cost, [torch.zeros_like(leaf) for leaf in leaves]
        # The graph is kept for any part of it that the user built once, outside `fun`.
        seed = torch.ones_like(output) if output.ndim or output.is_complex() else None
        found = torch.autograd.grad(output, leaves, seed, True, create_graph, allow_unused=True)
        if self.njev <= 1 and all(gradient is None for gradient in found):
            raise TypeError(
                "fun's result does not depend on its argument. If it uses a module's own weight, "
                "hand it x: torch.func.functional_call(module, {'weight': x}, inputs)."
            )
        pairs = zip(found, leaves, strict=True)
        return cost, [torch.zeros_like(leaf) if g is None else g for g, leaf in pairs]

    def _cost(self, output: Any) -> PerProblem:
        batch_shape = self.variables.batch_shape
        if isinstance(output, float) and not batch_shape:
            return np.float64(output)
        if isinstance(output, Tensor):
            if output.dtype == torch.float64 and not output.ndim and not batch_shape:
                return np.float64(output.item())
            if output.is_floating_point() and output.dtype != torch.float64:
                self.eps = max(self.eps, torch.finfo(output.dtype).eps)
                output = output.detach().float()
            output = output.numpy(force=True)
        if (
            type(output) is np.ndarray
            and output.shape == batch_shape
            and output.dtype == np.float64
        ):
            return output.copy()[()]
        if isinstance(output, tuple) or (cost := np.asarray(output)).dtype.kind not in "fciu":
            cure = " Pass jac=True if it returns the gradient too." * isinstance(output, tuple)
            raise TypeError(f"fun must return a number, not {type(output).__name__}.{cure}")
        if cost.size != np.prod(batch_shape, dtype=int):
            expected = (
                f"one cost for each of the {batch_shape[0]} problems"
                if batch_shape
                else "one number"
            )
            cure = (
                "Sum over all but the first axis." if batch_shape else "Sum it, or pass batch=True."
            )
            raise ValueError(f"fun must return {expected}, but returned shape {cost.shape}. {cure}")
        if cost.dtype.kind == "c" and (abs(cost.imag) > self.eps**0.5 * (abs(cost) + 1)).any():
            raise TypeError(
                f"fun must return a real cost, but returned {cost}. Take its real part."
            )
        if cost.dtype.kind == "f":
            self.eps = max(self.eps, float(np.finfo(cost.dtype).eps))
        return cost.real.astype(np.float64).reshape(batch_shape)[()]
