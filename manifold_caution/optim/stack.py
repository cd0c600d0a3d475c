"""Stacks: like weights that the torch step takes as one tensor, in as few operators as one."""

import itertools
from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from .._private import foreach
from ..caution import Mask, Parts
from ..weights.layouts import Layout
from ..weights.weight import Group, Weight, flat_space

Tensors = Sequence[Tensor]


class Stack:
    """Weights of one shape and manifold, along a new first axis if there are several."""

    def __init__(self, group: Group, mask: Mask, weights: list[Weight], layout: Layout) -> None:
        self.group, self.mask, self.weights, self.layout = group, mask, weights, layout
        self.manifold, self.shards = weights[0].manifold, layout.shards
        self.is_stacked = len(weights) > 1
        self.parts = Parts(int(self.is_stacked))

    def see(self, tensors: Tensors) -> Tensor:
        """Join tensors that are like the weights. One alone may keep its own memory."""
        layout = self.layout
        parts = [layout.collected(layout.stored(tensor)) for tensor in tensors]
        return layout.view.apply(self.joined(parts), self.is_stacked)

    def split(self, seen: Tensor) -> Tensors:
        """The inverse of `see`. Of a sharded weight, it returns this process's shard."""
        whole = self.layout.view.invert(seen, self.is_stacked)
        parts = whole.contiguous().unbind() if self.is_stacked else [whole]
        return list(map(self.layout.own_part, parts))

    def write(self, tensors: Tensors, seen: Tensor) -> None:
        """Copy what the manifold sees into tensors that are like the weights."""
        if seen is not tensors[0]:
            foreach.copy_(self.stored(tensors), self.split(seen))

    def stored(self, tensors: Tensors) -> Tensors:
        return list(map(self.layout.stored, tensors))

    def joined(self, tensors: Tensors) -> Tensor:
        """Join one tensor for each weight, of any one shape."""
        return torch.stack(list(tensors)) if self.is_stacked else tensors[0]

    def separated(self, joined: Tensor) -> Tensors:
        """The inverse of `joined`. Each tensor has its own memory."""
        return foreach.copies(joined.unbind()) if self.is_stacked else [joined]


class Packed(Stack):
    """Plain weights of any shapes, each cut into tiles, which are the rows of one matrix."""

    parts: "Tiles"

    def __init__(self, group: Group, mask: Mask, weights: list[Weight], layout: Layout) -> None:
        super().__init__(group, mask, weights, layout)
        self.manifold = flat_space()
        self._stored = [weight.layout(mask).stored for weight in weights]
        # Each weight's entries stay in the order that they have in memory.
        forms = [
            torch.empty_like(tensor, device="meta")
            for tensor in self.stored([weight.param for weight in weights])
        ]
        self.parts = Tiles([form.numel() for form in forms], weights[0].param.device)
        self._orders = [None if form.is_contiguous() else form.dim_order() for form in forms]
        pairs = zip(forms, self.parts.starts, strict=True)
        self._places = [(form.shape, form.stride(), start) for form, start in pairs]
        self._paddings: Tensors = ()

    def see(self, tensors: Tensors) -> Tensor:
        if not self._paddings:
            zeros = self.stored(tensors)[0].new_zeros(self.parts.width)
            self._paddings = [zeros[: -size % len(zeros)] for size in self.parts.sizes]
        pairs = zip(self.stored(tensors), self._orders, strict=True)
        runs = (
            t.reshape(-1) if order is None else t.permute(order).reshape(-1) for t, order in pairs
        )
        pieces = [piece for pair in zip(runs, self._paddings, strict=True) for piece in pair]
        return torch.cat(pieces).view(-1, self.parts.width)

    def split(self, seen: Tensor) -> Tensors:
        whole = seen.contiguous()
        offset = whole.storage_offset()
        return [whole.as_strided(*place[:2], offset + place[2]) for place in self._places]

    def stored(self, tensors: Tensors) -> Tensors:
        if self.shards is None:
            return tensors
        return [stored(tensor) for stored, tensor in zip(self._stored, tensors, strict=True)]


class Tiles(Parts):
    """Parts of these `sizes`, each of which fills some rows of a matrix. The last has padding."""

    def __init__(self, sizes: list[int], device: torch.device) -> None:
        super().__init__(1)
        # Near the root of the greatest size, a part has as little padding as it has rows.
        self.sizes, self.width, self._device = sizes, 2 ** (max(sizes).bit_length() // 2), device
        heights = [-(-size // self.width) for size in sizes]
        tops = [0, *itertools.accumulate(heights)]
        self.starts = [top * self.width for top in tops[:-1]]
        size, height, top = torch.tensor([sizes, heights, tops[:-1]], device="cpu")
        owner, rank = torch.repeat_interleave(height), torch.arange(max(heights), device="cpu")
        filled = size[owner] - (torch.arange(tops[-1], device="cpu") - top[owner]) * self.width
        # Each part's rows, and then one past the last.
        rows = torch.where(rank < height[:, None], top[:, None] + rank, tops[-1])
        middles = top * self.width + (size - 1) // 2
        self._size, self._owner, self._filled, self._rows, self._middles = (
            table.to(device) for table in (size, owner.int(), filled[:, None], rows, middles)
        )

    @cached_property
    def _columns(self) -> Tensor:
        return torch.arange(self.width, device=self._device)

    def total(self, a: Tensor) -> Tensor:
        by_row = a.where(self._columns < self._filled, 0).sum(-1)
        return torch.nn.functional.pad(by_row, (0, 1))[self._rows].sum(-1)

    def size(self, a: Tensor) -> Tensor:
        return self._size.to(a.dtype)

    def median(self, a: Tensor) -> Tensor:
        if a.is_cpu:
            spans = zip(self.starts, self.sizes, strict=True)
            return torch.stack([a.view(-1)[start : start + n].median() for start, n in spans])
        return self.sorted_median(a)

    def sorted_median(self, a: Tensor) -> Tensor:
        """Find all the medians by two sorts, which a GPU does sooner than a selection for each."""
        values, places = a.where(self._columns < self._filled, torch.inf).view(-1).sort()
        by_part = self._owner[places // self.width].argsort(stable=True)
        return values[by_part[self._middles]]

    def spread(self, values: Tensor, like: Tensor) -> Tensor:
        return super().spread(values[self._owner] if values.ndim else values, like)
