"""The user's variables, which may be a tuple or dict of arrays or tensors, as one flat vector."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._arguments import require
from .._private import pytree
from ..caution import NO_MASK, CautiousManifold, Mask, as_cautious
from ..manifolds import Box, TangentSpace
from ..manifolds.linalg import all_finite, real_view, working_dtype

MOST_NAMED = 6


class Block:
    """One variable: its manifold, its form, and its span of the flat vector."""

    def __init__(
        self, name: str, value: Tensor, manifold: CautiousManifold, batch_dims: int, start: int
    ) -> None:
        self.name, self.manifold = name, manifold
        self.shape = tuple(value.shape)
        self.dtype = value.dtype
        self.is_complex = value.is_complex()
        self.length = value.shape[batch_dims:].numel() * (1 + self.is_complex)
        self.span = slice(start, start + self.length)
        self.points = value.shape[batch_dims : value.ndim - manifold.ndim].numel()
        self.memory: dict[str, Tensor] = {}
        self.mask: Mask = NO_MASK

    @property
    def is_flat(self) -> bool:
        form = self.manifold.kernel_form()
        return form is not None and form.kind == "flat"

    @property
    def is_box(self) -> bool:
        return type(self.manifold.geometry) is Box and not self.manifold.is_plugged

    @cached_property
    def is_entrywise(self) -> bool:
        """Whether each real entry moves on its own, and so may have a unit of its own."""
        return self.is_flat or self.is_box

    @cached_property
    def flat_entries(self) -> np.ndarray:
        """The same for each entry alone. The shift of a rigid motion is flat, and its turn not."""
        if self.is_entrywise or self.is_complex or self.manifold.is_plugged:
            return np.full(self.length, self.is_entrywise)
        point = self.shape[len(self.shape) - self.manifold.ndim :]
        return np.tile(self.manifold.geometry.flat_entries(point).ravel(), self.points)


class Variables:
    """Maps between what the user's functions see and the real vectors that solvers work on."""

    keeps_oblique = True
    """Whether their tangent spaces `keep_oblique`."""

    def __init__(self, x0: Any, manifold: Any, batch: bool, name: str = "x0") -> None:
        self._template = _spread(manifold, x0)
        self._structure = pytree.tree_structure(self._template)
        given = _leaves(self._template, x0, name)
        if not given:
            raise ValueError(f"{name} has no variables.")
        values = [
            v
            for *_, value in given
            for v in (value if isinstance(value, tuple | list) else (value,))
        ]
        self.numpy = not any(isinstance(value, Tensor) for value in values)
        bound = [as_cautious(on).bind(value, label) for label, on, value in given]
        tensors = [tensor.detach() for _, tensor in bound]
        self.batch_dims, self.batch_shape = int(batch), tuple(tensors[0].shape[: int(batch)])
        self.blocks: list[Block] = []
        self.length = 0
        for (label, *_), (cautious, _), tensor in zip(given, bound, tensors, strict=True):
            self._check(label, tensor, cautious)
            self.blocks.append(Block(label, tensor, cautious, self.batch_dims, self.length))
            self.length += self.blocks[-1].length
        reals = [tensor.real.dtype for tensor in tensors]
        self.eps = max(torch.finfo(dtype).eps for dtype in reals)
        self.dtype = max(map(working_dtype, reals), key=lambda dtype: dtype.itemsize)
        self.device = next((v.device for v in values if isinstance(v, Tensor)), "cpu")
        self.orthonormal = all(block.manifold.has_frame for block in self.blocks)
        """Whether the metric is the dot product of coordinates."""
        self._single = not isinstance(self._template, dict | tuple | list)
        # One real variable, the usual case, takes shortcuts. This is its shape.
        self._sole_shape = (
            self.blocks[0].shape if self._single and not tensors[0].is_complex() else None
        )
        plain = self._sole_shape is not None and not self.blocks[0].manifold.takes_tuples
        self.array_shape = self._sole_shape if plain else None
        """The shape in which the user's functions take a flat real vector, if there is one."""
        self._flat_already = self._sole_shape == (*self.batch_shape, self.length)
        self.given = self.flatten(tensors)
        """The starting point as it was given, which may be off the manifold."""

    @property
    def is_masked(self) -> bool:
        return any(block.mask.votes for block in self.blocks)

    @cached_property
    def flat(self) -> np.ndarray:
        """The coordinates of the `flat_entries`."""
        return np.flatnonzero(np.concatenate([block.flat_entries for block in self.blocks]))

    def _check(self, name: str, value: Tensor, manifold: CautiousManifold) -> None:
        manifold.check_form(value, name)
        if not value.numel():
            raise ValueError(f"{name} has shape {tuple(value.shape)}, with no entries.")
        if not all_finite(value):
            raise ValueError(f"{name} has NaN or infinite entries. Start from finite values.")
        if self.batch_dims and (value.ndim <= manifold.ndim or value.shape[:1] != self.batch_shape):
            raise ValueError(
                f"With batch=True, every variable needs one leading axis of problems, before the "
                f"{manifold.ndim} of {manifold!r}. But {name} has shape {tuple(value.shape)}."
            )

    def names(self, coordinates: np.ndarray) -> str:
        """Name the entries at these coordinates of the flat vector, or the first few."""
        names = []
        for coordinate in coordinates[:MOST_NAMED]:
            block = next(block for block in self.blocks if coordinate < block.span.stop)
            entry = (coordinate - block.span.start) // (1 + block.is_complex)
            index = ", ".join(map(str, np.unravel_index(entry, block.shape[self.batch_dims :])))
            names.append(block.name.replace("x0", "x", 1) + f"[{index}]" * bool(index))
        return ", ".join(dict.fromkeys(names)) + " and others" * (len(coordinates) > MOST_NAMED)

    def positions(self, key: Any, name: str) -> list[int]:
        """Return the blocks of the variable that has this key or position."""
        template = [self._template] if self._single else self._template
        keys = list(template) if isinstance(template, dict) else list(range(len(template)))
        is_position = (
            isinstance(key, Integral) and key not in keys and -len(keys) <= int(key) < len(keys)
        )
        key = keys[key] if is_position else key
        require(key in keys, name, key, f"the key or position of a variable, one of {keys}")
        counts = [len(pytree.tree_leaves(template[own])) for own in keys]
        first = sum(counts[: keys.index(key)])
        return list(range(first, first + counts[keys.index(key)]))

    def entries(self, variable: Any, points: Any) -> np.ndarray:
        """Return the coordinates of one variable or all, at some indices of their first axis."""
        positions = (
            range(len(self.blocks)) if variable is None else self.positions(variable, "variable")
        )
        found = []
        for block in (self.blocks[k] for k in positions):
            own = np.arange(block.span.start, block.span.stop)
            if points is not None:
                shape = block.shape[self.batch_dims :] or (1,)
                index = points.numpy(force=True) if isinstance(points, Tensor) else points
                try:
                    own = own.reshape(shape[0], -1)[
                        index if isinstance(index, slice) else np.asarray(index)
                    ].ravel()
                except IndexError as error:
                    raise ValueError(
                        f"points does not index {block.name}, of shape {shape}: {error}"
                    ) from None
            found.append(own)
        return np.concatenate(found)

    def start(self) -> Tensor:
        """Return the point of the manifold that is nearest to the given one."""
        points = []
        for block, x in zip(self.blocks, self.split(self.given), strict=True):
            manifold = block.manifold
            manifold.check_start(x, block.name)
            manifold.check_definition(x, block.name)
            points.append(manifold.projx(x))
            manifold.check(points[-1], block.name, "Start from manifold.random(...).")
        return self.flatten(points)

    def spaces(self, x: Tensor) -> list[TangentSpace]:
        """Return each variable's tangent space."""
        pairs = zip(self.blocks, self.split(x), strict=True)
        spaces = [b.manifold.at(part, b.manifold.solver_retraction, b.memory) for b, part in pairs]
        for space in spaces if self.keeps_oblique else ():
            space.keep_oblique()
        return spaces

    def split(self, flat: Tensor) -> list[Tensor]:
        """Return each variable's part of a flat vector, in its shape."""
        if self._sole_shape is not None:
            return [flat if self._flat_already else flat.view(self._sole_shape)]
        parts = []
        for block in self.blocks:
            part = flat[..., block.span]
            if block.is_complex:
                part = torch.view_as_complex(part.clone().reshape(*block.shape, 2).contiguous())
            parts.append(part.reshape(block.shape))
        return parts

    def join(self, parts: list[Tensor]) -> Tensor:
        """The inverse of `split`."""
        if self._sole_shape is not None and parts[0].ndim > self.batch_dims:
            return parts[0].flatten(self.batch_dims).contiguous()
        return torch.cat([real_view(part).reshape(*self.batch_shape, -1) for part in parts], -1)

    def flatten(self, parts: list[Tensor]) -> Tensor:
        """Join tensors of any dtype and device into a new flat vector."""
        dtypes = self.dtype, torch.complex128 if self.dtype == torch.float64 else torch.complex64
        pairs = zip(parts, self.blocks, strict=True)
        return self.join(
            [part.to(self.device, dtypes[b.is_complex], copy=True) for part, b in pairs]
        )

    def leaves(self, flat: Tensor) -> list[Tensor]:
        """Return copies of the variables, each in the user's dtype."""
        pairs = zip(self.split(flat), self.blocks, strict=True)
        return [part.to(block.dtype, copy=True) for part, block in pairs]

    def nest(self, leaves: list[Any]) -> Any:
        """Put one value for each variable in the user's structure."""
        leaves = [b.manifold.unpack(leaf) for b, leaf in zip(self.blocks, leaves, strict=True)]
        return leaves[0] if self._single else pytree.tree_unflatten(leaves, self._structure)

    def to_user(self, flat: Tensor) -> Any:
        """Return a copy in the user's own form, which their functions are free to overwrite."""
        if self.numpy and self._sole_shape is not None:
            return self.nest([flat.numpy().reshape(self._sole_shape).copy()])
        leaves = self.leaves(flat)
        return self.nest([leaf.numpy() for leaf in leaves] if self.numpy else leaves)

    def is_nested(self, value: Any) -> bool:
        """Whether `value` holds a part for each variable, in the user's structure."""
        return isinstance(value, Mapping if isinstance(self._template, dict) else tuple)

    def pair(self, value: Any, name: str) -> Iterator[tuple[Block, Any]]:
        """Match each variable with its part of something in the user's structure."""
        return zip(
            self.blocks, [leaf for *_, leaf in _leaves(self._template, value, name)], strict=True
        )

    def from_user(self, value: Any, name: str) -> Tensor:
        """Flatten a vector that one of the user's functions has returned."""
        if (
            type(value) is np.ndarray
            and value.shape == self._sole_shape
            and value.dtype.char == "d"
        ):
            flat = torch.from_numpy(
                np.array(value, np.float64, order="C").reshape(*self.batch_shape, -1)
            )
            return flat if self.numpy and self.dtype == torch.float64 else flat.to(self.given)
        parts = []
        for block, leaf in self.pair(value, name):
            label = name if self._single else f"{name} for {block.name}"
            part = block.manifold.pack(leaf, label)
            if part.shape != block.shape:
                raise ValueError(
                    f"{label} has shape {tuple(part.shape)}, but must have the shape of "
                    f"{block.name}, {block.shape}."
                )
            if part.is_complex() and not block.is_complex:
                raise TypeError(
                    f"{label} is complex, but {block.name} is real. Make it complex too."
                )
            parts.append(part.detach().to_dense())
        return self.flatten(parts)

    def each(self, function: Callable[..., Tensor], owners: list[Any], *flats: Tensor) -> Tensor:
        """Call `function(owner, *parts)` for each variable, and join the results."""
        if self._sole_shape is not None:
            if self._flat_already:
                return function(owners[0], *flats)
            return self.join(
                [function(owners[0], *[flat.view(self._sole_shape) for flat in flats])]
            )
        return self.join(
            [function(*row) for row in zip(owners, *map(self.split, flats), strict=True)]
        )


def _spread(manifold: Any, x0: Any) -> Any:
    """Give one manifold to every variable of a dict, or of a tuple of arrays."""
    if isinstance(manifold, Mapping):
        return {key: _plain(inner) for key, inner in manifold.items()}
    if isinstance(manifold, tuple | list):
        return tuple(map(_plain, manifold))
    if isinstance(x0, Mapping):
        return dict.fromkeys(x0, manifold)
    several = isinstance(x0, tuple) and x0 and all(getattr(x, "ndim", 0) for x in x0)
    if several and not as_cautious(manifold).takes_tuples:
        return (manifold,) * len(x0)
    return manifold


def _plain(manifold: Any) -> Any:
    return _spread(manifold, None)


def _leaves(template: Any, value: Any, name: str) -> list[tuple[str, Any, Any]]:
    """Return (name, manifold, value) for each variable. A value may be a tuple or a list itself."""
    found = []
    for path, manifold in pytree.tree_flatten_with_path(template)[0]:
        part, level = value, template
        for depth, key in enumerate(path):
            _check_level(level, part, name + pytree.keystr(path[:depth]))
            part, level = key.get(part), key.get(level)
        found.append((name + pytree.keystr(path), manifold, part))
    return found


def _check_level(manifolds: Any, values: Any, name: str) -> None:
    if isinstance(manifolds, dict):
        if not isinstance(values, Mapping) or set(values) != set(manifolds):
            raise ValueError(f"{name} must be a dict with the manifolds' keys, {list(manifolds)}.")
    elif not isinstance(values, tuple | list) or len(values) != len(manifolds):
        raise ValueError(f"{name} must be a tuple of {len(manifolds)}, one for each manifold.")
