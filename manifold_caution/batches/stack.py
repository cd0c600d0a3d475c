"""Batches, and stacks: the batches that the torch step takes as one tensor."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._private import foreach
from ..caution import Mask, Parts
from ..caution.parts import Tiles
from ..weights import masters
from ..weights.layouts import Layout, Shards, is_sharded
from ..weights.weight import Group, Weight, flat_space

Tensors = Sequence[Tensor]


class Batch:
    """Weights of one group and mask that are stepped together, with sums over their `shards`."""

    def __init__(
        self, group: Group, mask: Mask, weights: list[Weight], shards: Shards | None
    ) -> None:
        self.group, self.mask, self.weights, self.shards = group, mask, weights, shards
        self.params: Tensors = [weight.param for weight in weights]
        self._copies: Tensors = ()

    def stored(self, tensors: Tensors) -> Tensors:
        """Return this process's part of tensors that are like the weights."""
        raise NotImplementedError

    def gradients(self) -> Tensors:
        """Return the stored gradients, in the form that the step reads."""
        return self.stored(masters.gradients_of(self.weights))

    def readable(self, tensors: Tensors) -> Tensors:
        """Return stored tensors that are like the weights, or copies where the step needs them."""
        return tensors

    def copy_of(self, values: Tensors) -> Tensors:
        """Copy the weights' stored values into one block of memory, which lasts between steps."""
        if not self._copies:
            # Each starts on a multiple of four entries, for a kernel's vector loads.
            starts = [0, *itertools.accumulate(-(-x.numel() // 4) * 4 for x in values)]
            block = values[0].new_empty(starts[-1])
            like = (torch.empty_like(x, device="meta") for x in values)
            self._storage, self._bytes = block.untyped_storage(), block.nbytes
            self._copies = [
                block.as_strided(x.shape, x.stride(), k) for x, k in zip(like, starts, strict=False)
            ]
        if self._storage.size() != self._bytes:
            self._storage.resize_(self._bytes)
        foreach.copy_(self._copies, values)
        return self._copies

    def release_copies(self) -> None:
        # CUDA's allocator keeps the memory at hand, for the next forward pass to use. A CPU's would
        # give it back to the system, and every step would then fault its pages in.
        if self._storage.device.type == "cuda":
            self._storage.resize_(0)
        elif self._storage.device.type != "cpu":
            self._copies, self._storage = (), torch.UntypedStorage(device="cpu")


class Stack(Batch):
    """Weights of one shape and manifold, along a new first axis if there are several."""

    def __init__(self, group: Group, mask: Mask, weights: list[Weight], layout: Layout) -> None:
        super().__init__(group, mask, weights, layout.shards)
        self.layout, self.manifold = layout, weights[0].manifold
        self.is_stacked = len(weights) > 1
        self.parts = Parts(int(self.is_stacked))

    def fetch(self, *lists: Tensors) -> None:
        """Announce the lists that will be seen next, so that any shards of them travel together."""

    def deliver(self, *joined: Tensor | None) -> Sequence[Any]:
        """Finish any writing to other processes. Return what was `joined`, for all the weights."""
        return joined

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

    parts: Tiles

    def __init__(self, group: Group, mask: Mask, weights: list[Weight], layout: Layout) -> None:
        super().__init__(group, mask, weights, layout)
        self.manifold = flat_space()
        self._stored = [weight.layout(mask).stored for weight in weights]
        # Each weight's entries stay in the order that they have in memory.
        forms = [torch.empty_like(tensor, device="meta") for tensor in self.stored(self.params)]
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
        runs = ((t if order is None else t.permute(order)).flatten() for t, order in pairs)
        pieces = [piece for pair in zip(runs, self._paddings, strict=True) for piece in pair]
        return torch.cat(pieces).view(-1, self.parts.width)

    def split(self, seen: Tensor) -> Tensors:
        whole = seen.contiguous()
        offset = whole.storage_offset()
        return [whole.as_strided(*place[:2], offset + place[2]) for place in self._places]

    def stored(self, tensors: Tensors) -> Tensors:
        if not is_sharded(self.params[0]):
            return tensors
        return [stored(tensor) for stored, tensor in zip(self._stored, tensors, strict=True)]
