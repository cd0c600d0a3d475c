"""A stack of sharded weights whose step needs them whole: each process steps its share of them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._private import foreach
from ..caution import Mask
from ..weights.layouts import Layout, is_split_by_rows, shards_of
from ..weights.weight import Group, Weight
from .stack import Stack, Tensors


def dealers(param: Any) -> Any:
    """Return the one group of processes among which a parameter's rows are split, or None."""
    shards = shards_of(param)
    return (
        shards.groups[0] if shards and len(shards.groups) == 1 and is_split_by_rows(param) else None
    )


class Dealt(Stack):
    """One all-to-all turns each process's rows of all the weights into all the rows of some.

    Every process gets as many. Where they do not divide, the first are dealt again, and the second
    result is dropped.
    """

    def __init__(self, group: Group, mask: Mask, weights: list[Weight], layout: Layout) -> None:
        super().__init__(group, mask, weights, layout)
        self._processes = dealers(param := layout.param)
        self._size = self._processes.size()
        self._each, self._height = (-(-count // self._size) for count in (len(weights), len(param)))
        self._order = [k % len(weights) for k in range(self._size * self._each)]
        self._fetched: dict[int, Tensor] = {}
        self._written: list[tuple[Tensors, Tensor]] = []

    def _exchange(self, parcels: Tensor) -> Tensor:
        """Send each row to the process of that rank, and return the rows that came."""
        # A shard that is offloaded is on the CPU, whose tensors NCCL does not take.
        parcels = parcels.to(self.layout.param.device_mesh.device_type).contiguous()
        arrived = torch.empty_like(parcels)
        torch.distributed.all_to_all_single(arrived, parcels, group=self._processes)
        return arrived

    def fetch(self, *lists: Tensors) -> None:
        self._written = []  # of a step that failed
        self._bring(*lists)

    def _bring(self, *lists: Tensors) -> None:
        shards = [self.layout.stored(tensors[k]) for k in self._order for tensors in lists]
        parcels = _padded(torch.stack(shards), self._height)
        arrived = self._exchange(parcels).unflatten(0, (self._size, self._each, len(lists)))
        rows = len(self.layout.param)
        self._fetched = {
            id(tensors[0]): arrived[:, :, k].transpose(0, 1).flatten(1, 2)[:, :rows].contiguous()
            for k, tensors in enumerate(lists)
        }

    def see(self, tensors: Tensors) -> Tensor:
        if id(tensors[0]) not in self._fetched:
            self._bring(tensors)
        return self.layout.view.apply(self._fetched.pop(id(tensors[0])), stacked=True)

    def joined(self, tensors: Tensors) -> Tensor:
        first = self._processes.rank() * self._each
        return torch.stack([tensors[k] for k in self._order[first : first + self._each]])

    def write(self, tensors: Tensors, seen: Tensor) -> None:
        self._written.append((tensors, seen))

    def split(self, seen: Tensor) -> Tensors:
        return self._send_back([seen], [])[0][0]

    def deliver(self, *joined: Tensor | None) -> Sequence[Any]:
        written, self._written, given = self._written, [], [t for t in joined if t is not None]
        if not (written or given):
            return joined
        shards, gathered = self._send_back([seen for _, seen in written], given)
        for (tensors, _), own in zip(written, shards, strict=True):
            foreach.copy_(self.stored(tensors), own)
        found = iter(gathered)
        return [None if t is None else next(found) for t in joined]

    def _send_back(self, seen: Tensors, joined: Tensors) -> tuple[list[Tensors], Tensors]:
        """Return every weight's shard of what was `seen`, and all its part of what was `joined`."""
        size, count, own = self._size, len(self.weights), self.layout.stored(self.layout.param)
        wholes = (_padded(self.layout.view.invert(t, True), size * self._height) for t in seen)
        parcels = [whole.unflatten(1, (size, -1)).transpose(0, 1) for whole in wholes]
        parcels += [t.expand(size, *t.shape) for t in joined]
        arrived = self._exchange(torch.cat([parcel.reshape(size, -1) for parcel in parcels], 1))
        pieces = arrived.split([parcel[0].numel() for parcel in parcels], 1)
        found = [
            (piece if sent.is_complex() else piece.real).reshape(-1, *sent.shape[2:])[:count]
            for piece, sent in zip(pieces, parcels, strict=True)
        ]
        shards = [t[:, : len(own)].to(own.device).unbind() for t in found[: len(seen)]]
        return list(shards), found[len(seen) :]


def _padded(stack: Tensor, rows: int) -> Tensor:
    """Give each tensor of a stack this many rows, as the last shards may have fewer."""
    missing = rows - stack.shape[1]
    return (
        torch.nn.functional.pad(stack, (0, 0) * (stack.ndim - 2) + (0, missing))
        if missing
        else stack
    )
