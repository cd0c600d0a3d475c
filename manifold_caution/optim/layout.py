"""How a parameter's tensors are shown to its manifold: reshaped, and gathered if sharded."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    """Whether this is a DTensor, without the cost of importing that class."""
    return hasattr(tensor, "device_mesh")


class Layout:
    """A parameter that this process holds whole.

    Args:
        param: The parameter.
        as_matrix: Whether the manifold sees it as (first axis, everything else).
    """

    pool: Callable[[Tensor], Tensor] | None = None
    """Sums a tensor over the shards, if the manifold sees only one of them."""

    def __init__(self, param: Any, as_matrix: bool) -> None:
        self.param, self.as_matrix = param, as_matrix and param.ndim > 2

    def unwrap(self, tensor: Tensor) -> Tensor:
        """Turn a tensor that is like the parameter into what the manifold works on."""
        return tensor.flatten(1) if self.as_matrix else tensor

    def wrap(self, tensor: Tensor) -> Tensor:
        """The inverse of `unwrap`."""
        return tensor.unflatten(1, self.param.shape[1:]) if self.as_matrix else tensor


class Gathered(Layout):
    """A sharded parameter on which every process takes the whole step, and keeps its share."""

    def unwrap(self, tensor: Any) -> Tensor:
        return super().unwrap(tensor.full_tensor())

    def wrap(self, tensor: Tensor) -> Tensor:
        from torch.distributed.tensor import distribute_tensor

        mesh, placements = self.param.device_mesh, self.param.placements
        return distribute_tensor(super().wrap(tensor), mesh, placements, src_data_rank=None)


class Sharded(Layout):
    """A sharded parameter whose shards, which may be uneven or empty, are stepped apart."""

    def unwrap(self, tensor: Any) -> Tensor:
        return super().unwrap(tensor.redistribute(placements=self.param.placements).to_local())

    def wrap(self, tensor: Tensor) -> Tensor:
        p = self.param
        return type(p.detach()).from_local(
            super().wrap(tensor), p.device_mesh, p.placements, shape=p.shape, stride=p.stride()
        )

    def pool(self, tensor: Tensor) -> Tensor:
        tensor = tensor.clone()
        for axis, placement in enumerate(self.param.placements):
            if not placement.is_replicate():
                torch.distributed.all_reduce(tensor, group=self.param.device_mesh.get_group(axis))
        return tensor


def layout_of(param: Any, as_matrix: bool, rows_apart: bool) -> Layout:
    """Choose a layout. `rows_apart` says that the step needs only sums over the first axis."""
    if not is_sharded(param):
        return Layout(param, as_matrix)
    by_rows = all(p.is_replicate() or p.is_shard(0) for p in param.placements)
    return (Sharded if rows_apart and by_rows else Gathered)(param, as_matrix)
