"""SciPy's constraints, as rows c(x) = 0 and c(x) ≥ 0 that are functions of a flat vector."""

import math
import warnings
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from torch import Tensor

from .._arguments import as_tensor, choose, require
from ..manifolds.linalg import seeded_normal
from .bounds import VariableBounds, box_limits, check_limits
from .differences import jacobian, shares_of_units
from .objective import PerProblem, require_graph
from .point import on_host
from .variables import Block, Variables

Pullback = Callable[[Tensor], Tensor]
"""w -> the gradient of Σ wᵢ·cᵢ."""

PERTURBATION_UNITS = 4
"""How many units in the last place a point is moved by, to see what rounding does."""
NOISE_SAMPLES, NOISE_MARGIN = 4, 4
"""A normal error exceeds 4 times the largest of 4 differences from itself once in about 10⁴."""
MISMATCH = 1e-2
"""The relative error above which a derivative is wrong. A difference's own is about eps^(1/3)."""

_SCHEMES = ("2-point", "3-point", "cs")


class Function:
    """A user's vector function, with its Jacobian from `jac`, from autograd or by differences."""

    def __init__(
        self, fun: Any, jac: Any, args: Any, variables: Variables, name: str, jac_name: str
    ) -> None:
        if isinstance(jac, str) and jac in _SCHEMES:
            jac = None
        require(jac is None or callable(jac), jac_name, jac, "a function or None")
        self.fun, self.jac, self.variables = fun, jac, variables
        self.args = args if isinstance(args, tuple | list) else (args,)
        self.name, self.jac_name = name, jac_name
        self.is_differenced = jac is None and variables.numpy
        self.eps, self.units = variables.eps, torch.ones_like(variables.given)
        """The precision of the values, and the flat entries' units for any differences."""
        self.shape: tuple[int, ...] | None = None

    def values(self, x: Tensor) -> Tensor:
        with torch.enable_grad():  # for a constraint that takes derivatives of its own
            return self._call(self.variables.to_user(x)).detach()

    def with_graph(self, x: Tensor) -> Tensor:
        require_graph(values := self._call(self.variables.to_user(x)), self.name)
        return values

    def linearize(self, x: Tensor) -> tuple[Tensor, Pullback]:
        """Return the values, as one real vector for each problem, and their pullback."""
        variables = self.variables
        if self.jac is not None:
            return self.values(x), lambda w: self._pull_back(self._given(x), w)
        if self.is_differenced:

            def differenced(w: Tensor) -> Tensor:
                def weighted(y: Tensor) -> Tensor:
                    return torch.where(w == 0, 0, self.values(y) * w).sum(-1, keepdim=True)

                return jacobian(weighted, variables, x, self.eps, self.units).squeeze(-2)

            return self.values(x), differenced
        leaves = [leaf.requires_grad_() for leaf in variables.leaves(x)]
        with torch.enable_grad():
            values = self._call(variables.nest(leaves))
        if not values.requires_grad:
            raise TypeError(
                f'{self.name} has no autograd graph. Use torch operations, or add "jac".'
            )

        def derived(w: Tensor) -> Tensor:
            parts = torch.autograd.grad(
                values, leaves, w, retain_graph=True, materialize_grads=True
            )
            return variables.flatten(list(parts))

        return values.detach(), derived

    def jacobian(self, x: Tensor) -> Tensor:
        """Return the dense Jacobian of a single problem, which has at least one value."""
        if self.is_differenced:
            return jacobian(self.values, self.variables, x, self.eps, self.units)
        if self.jac is not None:
            parts = [_dense(part).to(x) for part in self._given(x)]
            return torch.cat(parts, -1)
        values, pullback = self.linearize(x)
        return torch.stack(
            [pullback(w) for w in torch.eye(len(values), device=values.device).to(values)]
        )

    def check_orientation(self, x: Tensor) -> None:
        """Refuse a transposed Jacobian whose shape does not give it away, as a square one's."""
        if self.jac is None:
            return
        parts = self._given(x)
        square = [part.shape[-2] == part.shape[-1] > 1 for part in parts]
        if not any(square):
            return
        transposed = [
            _transpose(part) if flag else part for part, flag in zip(parts, square, strict=True)
        ]
        y, values = (
            random_neighbour(self.variables, x, self.eps ** (1 / 3), self.units),
            self.values(x),
        )
        change = (self.values(y) - values).nan_to_num(0, 0, 0)
        w = seeded_normal(values, seed=1)
        actual = (w * change).sum(-1)
        error, other_error = (
            ((self._pull_back(reading, w) * (y - x)).sum(-1) - actual).norm()
            for reading in (parts, transposed)
        )
        if error > MISMATCH * change.norm() and other_error < MISMATCH * error:
            raise ValueError(
                f"{self.jac_name} is transposed. It needs a row for each constraint and a column "
                "for each coordinate."
            )

    def _call(self, x: Any) -> Tensor:
        output, batch_shape = self.fun(x, *self.args), self.variables.batch_shape
        if _has_bools(output):
            raise TypeError(
                f"{self.name} returned a bool, which has no gradient. Return a number: for "
                "a ≤ b, that is b − a, which must not be negative."
            )
        if isinstance(output, tuple | list) and output and all(map(torch.is_tensor, output)):
            output = torch.stack(list(output), len(batch_shape))
        values = as_tensor(output, self.name)
        if values.is_complex():
            raise TypeError(f"{self.name} must be real. Return its real and imaginary parts apart.")
        if values.shape[: len(batch_shape)] != batch_shape:
            raise ValueError(
                f"With batch=True, {self.name} must return a leading axis of {batch_shape[0]} "
                f"problems, but returned shape {tuple(values.shape)}."
            )
        if self.shape is None:
            self.shape = tuple(values.shape)
        elif values.numel() != math.prod(self.shape):
            raise ValueError(
                f"{self.name} returned shape {self.shape} and then {tuple(values.shape)}. It must "
                "return the same number of values at every point."
            )
        self.eps = max(self.eps, torch.finfo(values.dtype).eps)
        return values.to(self.variables.given).reshape(
            *batch_shape, values.shape[len(batch_shape) :].numel()
        )

    def _given(self, x: Tensor) -> list[Any]:
        """Return each variable's Jacobian, of shape (*batch_shape, values, real coordinates)."""
        with torch.enable_grad():
            output = self.jac(self.variables.to_user(x), *self.args)
        pairs = self.variables.pair(output, self.jac_name)
        return [self._matrix(block, part, x) for block, part in pairs]

    def _matrix(self, block: Block, part: Any, x: Tensor) -> Any:
        assert self.shape is not None
        batch_shape = self.variables.batch_shape
        if block.manifold.takes_tuples:
            part = block.manifold.pack(part, self.jac_name)
        sparse = scipy.sparse.issparse(part)
        part = part if sparse else as_tensor(part, self.jac_name).detach().to(x.device).to_dense()
        shape = tuple(part.shape)
        rows, columns = (
            math.prod(self.shape[len(batch_shape) :]),
            math.prod(block.shape[len(batch_shape) :]),
        )
        expected = (*batch_shape, rows, columns)
        # The axes of x come last, in any grouping. One flat vector is the rows end to end.
        tails = [math.prod(shape[axis:]) for axis in range(len(shape) + 1)]
        sized = math.prod(shape) == math.prod(expected)
        fits = shape == expected if sparse else sized and (columns in tails or len(shape) == 1)
        if not fits:
            cure = " It is transposed: each row is one constraint's gradient." * (
                sized and rows in tails
            )
            raise ValueError(f"{self.jac_name} has shape {shape}, and needs {expected}.{cure}")
        if sparse and not block.is_complex:
            return part
        part = _dense(part).reshape(expected)
        if block.is_complex:
            return torch.view_as_real(part.to(block.dtype).resolve_conj()).flatten(-2)
        if part.is_complex():
            raise TypeError(f"{self.jac_name} is complex, but {block.name} is real.")
        return part

    def _pull_back(self, parts: list[Any], w: Tensor) -> Tensor:
        return torch.cat([_left_multiply(w, part) for part in parts], -1)


class Linear:
    """The function x -> A·x of the flat vector, with A dense or sparse."""

    is_differenced = False

    def __init__(self, matrix: Any, shape: tuple[int, ...], variables: Variables) -> None:
        self.matrix, self.shape, self.eps = matrix, shape, variables.eps

    def values(self, x: Tensor) -> Tensor:
        return _left_multiply(x, self.matrix.T)

    def with_graph(self, x: Tensor) -> Tensor:
        if not scipy.sparse.issparse(self.matrix):
            return self.values(x)
        entries = scipy.sparse.coo_array(self.matrix)
        rows, columns = (torch.from_numpy(k).to(x.device, torch.int64) for k in entries.coords)
        terms = x[..., columns] * torch.from_numpy(entries.data).to(x)
        return x.new_zeros(*x.shape[:-1], entries.shape[0]).index_add(-1, rows, terms)

    def linearize(self, x: Tensor) -> tuple[Tensor, Pullback]:
        return self.values(x), lambda w: _left_multiply(w, self.matrix)

    def jacobian(self, x: Tensor) -> Tensor:
        return _dense(self.matrix).to(x)


class Rows(NamedTuple):
    """Row i is sign[i]·(fun(x)[entry[i]] − limit[i]). It must be zero, or not negative."""

    entry: Tensor
    sign: Tensor
    limit: Tensor
    is_inequality: Tensor


class Constraint:
    """The constraint low ≤ function(x) ≤ high, with a row for each limit that is finite."""

    def __init__(
        self, function: Function | Linear, low: Any, high: Any, variables: Variables, name: str
    ) -> None:
        self.function, self.variables, self.name = function, variables, name
        self._low, self._high = np.asarray(low, dtype=float), np.asarray(high, dtype=float)
        check_limits(self._low, self._high, name)

    @cached_property
    def rows(self) -> Rows:
        """The rows, which are known once the function has been evaluated."""
        batch_shape, shape = self.variables.batch_shape, self.function.shape
        assert shape is not None
        low, high = (self._limit(side, shape) for side in (self._low, self._high))
        kinds = np.stack(
            [low == high, (low > -np.inf) & (low < high), (high < np.inf) & (low < high)]
        )
        # An infinite limit in some problems of a batch gives them a row that always holds.
        equal, above, below = (kind.any(axis=0) if batch_shape else kind for kind in kinds)
        if (equal & (above | below)).any() or (kinds[0] != equal).any():
            raise ValueError(
                f"{self.name} must have its equalities in the same places in every problem."
            )
        first, second = np.flatnonzero(equal | above), np.flatnonzero(below)
        like = self.variables.given
        return Rows(
            torch.tensor(np.r_[first, second], device=like.device),
            torch.from_numpy(np.r_[np.ones(len(first)), -np.ones(len(second))]).to(like),
            torch.from_numpy(np.concatenate([low[..., first], high[..., second]], -1)).to(like),
            torch.tensor(~equal[np.r_[first, second]], device=like.device),
        )

    def _limit(self, side: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        batch_shape = self.variables.batch_shape
        flat = (*batch_shape, math.prod(shape[len(batch_shape) :]))
        for target in (shape, flat):
            try:
                return np.broadcast_to(side, target).reshape(flat)
            except ValueError:
                continue
        raise ValueError(
            f"{self.name} has limits of shape {side.shape}, but values of shape {shape}."
        )

    def to_rows(self, values: Tensor) -> Tensor:
        return self.rows.sign * (values[..., self.rows.entry] - self.rows.limit)

    def _from_rows(self, w: Tensor) -> Tensor:
        batch_shape = self.variables.batch_shape
        assert self.function.shape is not None
        total = w.new_zeros(*batch_shape, math.prod(self.function.shape[len(batch_shape) :]))
        return total.index_add(-1, self.rows.entry, self.rows.sign * w)

    def values(self, x: Tensor) -> Tensor:
        return self.to_rows(self.function.values(x))

    def linearize(self, x: Tensor) -> tuple[Tensor, Pullback]:
        values, pullback = self.function.linearize(x)
        return self.to_rows(values), lambda w: pullback(self._from_rows(w))

    def jacobian(self, x: Tensor) -> Tensor:
        if not len(self.rows.entry):
            return x.new_zeros(0, len(x))
        return self.rows.sign[:, None] * self.function.jacobian(x)[self.rows.entry]

    def multipliers(self, of_rows: Tensor) -> Any:
        """Return one multiplier for each of the function's values, in the user's form."""
        assert self.function.shape is not None
        multipliers = self._from_rows(of_rows).reshape(self.function.shape)
        return multipliers.numpy() if self.variables.numpy else multipliers


class ConstraintSet:
    """The rows of all the constraints, side by side. It checks them at the start `x`."""

    def __init__(self, constraints: list[Constraint], x: Tensor) -> None:
        self.constraints, self.variables = constraints, constraints[0].variables
        values = [constraint.values(x) for constraint in constraints]
        for constraint, value in zip(constraints, values, strict=True):
            unusable = value.isnan() | (value == -torch.inf)
            unusable |= value.isinf() & ~constraint.rows.is_inequality
            if not self.variables.batch_shape and unusable.any():
                kind = "NaN" if value.isnan().any() else "infinite"
                raise ValueError(f"{constraint.name} is {kind} at x0. Start inside its domain.")
            if isinstance(constraint.function, Function):
                constraint.function.check_orientation(x)
        self.counts = [value.shape[-1] for value in values]
        self.count = sum(self.counts)
        self.is_inequality = torch.cat([c.rows.is_inequality for c in constraints])
        self.is_differenced = any(c.function.is_differenced for c in constraints)
        self.eps = max(c.function.eps for c in constraints)
        self.low, self.high = box_limits(self.variables)

    def values(self, x: Tensor) -> Tensor:
        return torch.cat([constraint.values(x) for constraint in self.constraints], -1)

    def with_graph(self, x: Tensor) -> Tensor:
        """Return the values, with a graph to `x` and to all else that the functions use."""
        return torch.cat([c.to_rows(c.function.with_graph(x)) for c in self.constraints], -1)

    def linearize(self, x: Tensor) -> tuple[Tensor, Pullback]:
        values, pullbacks = zip(*(c.linearize(x) for c in self.constraints), strict=True)

        def pullback(w: Tensor) -> Tensor:
            parts = zip(pullbacks, w.split(self.counts, -1), strict=True)
            return sum((pull(part) for pull, part in parts if part.any()), torch.zeros_like(x))

        return torch.cat(values, -1), pullback

    def jacobian(self, x: Tensor) -> Tensor:
        return torch.cat([constraint.jacobian(x) for constraint in self.constraints])

    def learn_units(self, units: np.ndarray) -> None:
        """Take note of each coordinate's unit, for the steps of any differences."""
        for constraint in self.constraints:
            if isinstance(function := constraint.function, Function):
                function.units = torch.from_numpy(units).to(self.low)

    def violations(self, values: Tensor) -> Tensor:
        return torch.where(self.is_inequality, values.clamp_max(0), values).abs()

    def largest_violation(self, values: Tensor) -> PerProblem:
        """Return each problem's largest violation, in the constraints' own units."""
        return on_host(torch.nn.functional.pad(self.violations(values), (0, 1)).amax(-1))

    def noise(self, x: Tensor, values: Tensor) -> Tensor:
        return self.spread(self.values, x, values)

    def spread(self, function: Callable[[Tensor], Tensor], x: Tensor, values: Any) -> Tensor:
        """Measure how far each of a function's `values` moves when the last few bits of `x` change.

        The points are off the manifold by as much as rounding puts any point. So a row that the
        manifold holds constant, as xᵀx on the sphere, still shows the size of its terms.
        """
        values = torch.as_tensor(values, dtype=x.dtype, device=x.device)
        noise = self.eps * values.abs()
        inward = -PERTURBATION_UNITS * self.eps * x.sign() * rounding_scales(self.variables, x)
        subsets = [seeded_normal(x, seed=20 + i) > 0 for i in range(NOISE_SAMPLES)]
        for moved in (torch.ones_like(x), *subsets):
            nudged = (x + inward * moved).clamp(self.low, self.high)
            noise = torch.maximum(noise, (function(nudged) - values).abs())
        return noise.nan_to_num(0, 0, 0)

    def multipliers(self, of_rows: Tensor) -> list[Any]:
        parts = zip(self.constraints, of_rows.split(self.counts, -1), strict=True)
        return [constraint.multipliers(part) for constraint, part in parts]


def parse_constraints(given: Any, variables: Variables) -> list[Constraint]:
    """Read a dict, a `LinearConstraint`, a `NonlinearConstraint`, or a list of them."""
    if given is None:
        return []
    several = isinstance(given, list | tuple) and not isinstance(given, VariableBounds)
    specs = given if several else [given]
    return [_parse(spec, f"constraints[{i}]", variables) for i, spec in enumerate(specs)]


def _parse(spec: Any, name: str, variables: Variables) -> Constraint:
    if isinstance(spec, VariableBounds):
        block = variables.blocks[spec.position]
        picks = scipy.sparse.eye_array(block.length, variables.length, k=block.span.start).tocsr()
        picked = Linear(picks, block.shape, variables)
        return Constraint(picked, spec.low, spec.high, variables, f"The bounds of {block.name}")
    if isinstance(spec, Mapping):
        keys = ("type", "fun", "jac", "args")
        spec = {choose(f"key of {name}:", key, keys): value for key, value in spec.items()}
        kind = choose(f"type of {name}:", spec.get("type"), ("eq", "ineq"))
        fun, jac, args = spec.get("fun"), spec.get("jac"), spec.get("args", ())
        require(callable(fun), f'{name}["fun"]', fun, "a function")
        function = Function(fun, jac, args, variables, name, f'{name}["jac"]')
        return Constraint(function, 0, 0 if kind == "eq" else np.inf, variables, name)
    known = hasattr(spec, "lb") and (hasattr(spec, "A") or hasattr(spec, "fun"))
    cure = ". Pass Bounds as bounds=" * hasattr(spec, "lb")
    expected = 'a dict with the keys "type" and "fun", a LinearConstraint or a NonlinearConstraint'
    if not known:
        raise ValueError(f"{name} must be {expected}, but is {spec!r}{cure}.")
    if np.any(spec.keep_feasible):
        warnings.warn(
            f"keep_feasible of {name} is ignored. Only the manifold, and bounds on a flat "
            "variable, hold at every point that is evaluated.",
            stacklevel=2,
        )
    if hasattr(spec, "A"):
        return Constraint(_linear(spec.A, name, variables), spec.lb, spec.ub, variables, name)
    require(callable(spec.fun), f"{name}.fun", spec.fun, "a function")
    function = Function(spec.fun, spec.jac, (), variables, name, f"{name}.jac")
    return Constraint(function, spec.lb, spec.ub, variables, name)


def _linear(matrix: Any, name: str, variables: Variables) -> Linear:
    if any(block.is_complex or block.manifold.takes_tuples for block in variables.blocks):
        raise TypeError(f"{name} needs variables that are real arrays. Write it as a function.")
    if matrix.shape[1] != variables.length:
        raise ValueError(
            f"{name}.A has shape {matrix.shape}, and needs a column for each of the "
            f"{variables.length} entries of x."
        )
    if not scipy.sparse.issparse(matrix):
        matrix = as_tensor(matrix, f"{name}.A").to(variables.given)
    return Linear(matrix, (*variables.batch_shape, matrix.shape[0]), variables)


def rounding_scales(variables: Variables, x: Tensor) -> Tensor:
    """Return the size to which each entry's rounding error is proportional.

    That is the entry itself, or the largest of its point where a retraction mixes them all.
    """
    scales = []
    for block, space in zip(variables.blocks, variables.spaces(x), strict=True):
        mixes = space.has_length_scale and block.manifold.has_ambient_coordinates
        entries = x[..., block.span].abs().reshape(*variables.batch_shape, block.points, -1)
        if mixes and space.kinks() is None:
            entries = entries.amax(-1, keepdim=True).expand_as(entries)
        scales.append(entries.flatten(-2))
    return torch.cat(scales, -1)


def random_neighbour(variables: Variables, x: Tensor, share: float, units: Tensor) -> Tensor:
    """Return a point of the manifold that is about this share of each coordinate's scale away."""

    def move(space: Any, noise: Tensor) -> Tensor:
        return space.projected_step(space.stencil(share)[0] * noise)

    return variables.each(
        move, variables.spaces(x), seeded_normal(x, 0) * shares_of_units(variables, x, units)
    )


def _has_bools(output: Any) -> bool:
    if isinstance(output, tuple | list):
        return any(map(_has_bools, output))
    return isinstance(output, bool) or getattr(output, "dtype", None) in (
        torch.bool,
        np.dtype(bool),
    )


def _dense(matrix: Any) -> Tensor:
    return as_tensor(matrix.toarray(), "jac") if scipy.sparse.issparse(matrix) else matrix


def _transpose(matrix: Any) -> Any:
    return matrix.T if scipy.sparse.issparse(matrix) else matrix.mT


def _left_multiply(w: Tensor, matrix: Any) -> Tensor:
    """Return wᵀ·matrix for each problem. A sparse matrix is shared by them all."""
    if scipy.sparse.issparse(matrix):
        return torch.from_numpy(np.ascontiguousarray(w.numpy(force=True) @ matrix)).to(w)
    return (w.unsqueeze(-2) @ matrix.to(w)).squeeze(-2)
