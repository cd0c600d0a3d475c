"""How a parameter's tensors are shown to its manifold: through its view, whole or as a shard."""

import math
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from .._private import local_shard, with_shard
from .views import View

Result = TypeVar("Result")
Summing = Generator[Tensor, Tensor, Result]
"""Work that yields each tensor that must be summed over the shards, and is sent the sum."""


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor, without the cost of importing that class."""
    return type(tensor) is not torch.nn.Parameter and hasattr(tensor, "device_mesh")


def is_dense(tensor: Tensor) -> bool:
    """Whether a tensor fills a block of memory, in any order of its axes."""
    return tensor.is_contiguous() or tensor.permute(tensor.dim_order()).is_contiguous()


class Shards(NamedTuple):
    """The groups of processes among which a parameter is split, and the device that they use."""

    groups: tuple[Any, ...]
    device_type: str

    def sum(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        """Sum some tensors over the processes, in one message to each group."""
        # A shard that is offloaded is on the CPU, whose tensors NCCL does not take.
        flat = torch.cat([tensor.reshape(-1) for tensor in tensors]).to(self.device_type)
        for group in self.groups:
            torch.distributed.all_reduce(flat, group=group)
        parts = flat.to(tensors[0].device).split([tensor.numel() for tensor in tensors])
        return [part.view(t.shape).to(t.dtype) for part, t in zip(parts, tensors, strict=True)]


def shards_of(param: Any) -> Shards | None:
    if not is_sharded(param):
        return None
    mesh = param.device_mesh
    split = [k for k, p in enumerate(param.placements) if not p.is_replicate()]
    return Shards(tuple(map(mesh.get_group, split)), mesh.device_type) if split else None


def is_split_by_rows(param: Any) -> bool:
    return all(p.is_replicate() or p.is_shard(0) for p in param.placements)


class Layout:
    """A parameter that this process holds whole.

    A tensor that is like the parameter has a `stored` part, which is a plain tensor. The manifold
    sees the `view` of what is `collected` from that.

    Attributes:
        shards: The processes over which a sum must be taken, if the manifold sees only one shard.
    """

    shards: Shards | None = None

    def __init__(self, param: Any, view: View) -> None:
        self.param, self.view = param, view

    def stored(self, tensor: Tensor) -> Tensor:
        return tensor

    def like_param(self, stored: Tensor) -> Tensor:
        """The inverse of `stored`."""
        return stored

    def collected(self, stored: Tensor) -> Tensor:
        return stored

    def own_part(self, collected: Tensor) -> Tensor:
        """The inverse of `collected`."""
        return collected

    def unwrap(self, tensor: Tensor) -> Tensor:
        """Turn a tensor that is like the parameter into what the manifold works on."""
        return self.view.apply(self.collected(self.stored(tensor)))

    def wrap(self, seen: Tensor) -> Tensor:
        """The inverse of `unwrap`."""
        return self.like_param(self.own_part(self.view.invert(seen)))


class Distributed(Layout):
    """A parameter of which this process stores a shard, which may be uneven or empty."""

    def stored(self, tensor: Any) -> Tensor:
        if not is_sharded(tensor):
            return tensor
        if tensor.placements != self.param.placements:
            tensor = tensor.redistribute(placements=self.param.placements)
        return local_shard(tensor)

    def like_param(self, stored: Tensor) -> Any:
        return with_shard(self.param, stored)


class Gathered(Distributed):
    """Every process takes the whole step, and keeps its share."""

    def collected(self, stored: Tensor) -> Tensor:
        return self.like_param(stored.to(self.param.device_mesh.device_type)).full_tensor()

    def own_part(self, collected: Tensor) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = self.param.device_mesh, self.param.placements
        shard = local_shard(distribute_tensor(collected, mesh, placements, src_data_rank=None))
        return shard.to(local_shard(self.param).device)


class Sharded(Distributed):
    """Each process steps its own rows, which hold whole points of the shape `point`."""

    def __init__(self, param: Any, point: tuple[int, ...]) -> None:
        super().__init__(param, rows_view(local_shard(param).shape, point))
        self.shards = shards_of(param)


def rows_view(shape: tuple[int, ...], point: tuple[int, ...]) -> View:
    """Return the view of some of a weight's rows as a list of points."""
    return View.reshaping(shape, (math.prod(shape) // math.prod(point), *point) if point else shape)


def whole_layout(param: Tensor, view: View) -> Layout:
    return (Gathered if is_sharded(param) else Layout)(param, view)


def layout_by_rows(param: Any, view: View, ndim: int) -> Layout:
    """Return a layout for a step that needs only sums over the points, which have `ndim` axes."""
    # Single entries may be split along any axis.
    if is_sharded(param) and view.rows_hold_points(ndim) and (is_split_by_rows(param) or not ndim):
        return Sharded(param, view.point(ndim))
    return whole_layout(param, view)
