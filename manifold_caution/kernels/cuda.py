"""The fused step on CUDA: the tables that `tiles.py` reads, and its launches.

One table holds every tensor's addresses and sizes, so the number of launches does not depend on the
number of tensors. It is uploaded again only when an address changes.
"""

import math
from collections import defaultdict
from collections.abc import Generator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from .._settings import is_capturing
from ..caution import Averages
from . import plan, tiles
from .plan import Addresses, Outcome, Rates, Recipe, Target

TILE = 2048
"""The entries of a tile, unless one row is longer."""
LONGEST_ROW, LONGEST_COLUMN = 8192, 256
"""A longer point does not fit in registers, and is split into pieces. Columns come 16 to a tile,
so that each read fills whole sectors of memory."""
ALIGNMENT = 16
"""The bytes in one vector load."""

_ROW, _BLOCK = tiles.ROW.value, 128
_STAGES = tiles.MEASURE, tiles.PROPOSE, tiles.VOTE, tiles.APPLY
_MEASURE, _PROPOSE, _VOTE, _APPLY = (stage.value for stage in _STAGES)
_OPTIONS = {"enable_fp_fusion": True}  # Triton warns unless it is told, since its default changes
_DTYPES = {torch.float32: tl.float32, torch.bfloat16: tl.bfloat16, torch.float16: tl.float16}


def takes(target: Target) -> bool:
    """Whether the kernel can step this. A hyperbolic point must fit in one tile."""
    is_by_columns = target.spans_shards or target.length * target.stride == target.whole_size
    fits = target.geometry not in (plan.BALL, plan.LORENTZ) or not is_split(target)
    return fits and (target.stride == 1 or is_by_columns)


def is_split(target: Target) -> bool:
    """Whether a tile holds only a piece of each point."""
    longest = LONGEST_ROW if target.stride == 1 else LONGEST_COLUMN
    return target.geometry == plan.FLAT or target.spans_shards or target.length > longest


class Tiling(NamedTuple):
    """What the tensors of one launch share."""

    geometry: int
    norm_rule: int
    axis: int
    split: bool
    tile: int
    vector: int

    def stages(self, mask: int) -> tuple[int, ...]:
        if self.geometry == plan.INVARIANT:
            return _PROPOSE, _VOTE, _APPLY
        if self.geometry == plan.SPHERE and self.split:
            return _MEASURE, _PROPOSE, _VOTE, _APPLY
        return (_APPLY,) if mask == plan.UNMASKED else (_VOTE, _APPLY)


def _tiling(target: Target, vector: int) -> tuple[Tiling, int]:
    """Return how a target is cut into tiles, and the width of each point or piece in them."""
    split, width = is_split(target), triton.next_power_of_2(max(target.length, 1))
    if target.stride == 1:
        width = TILE if split else width
        axis, tile, run = 1, max(TILE, width), target.length
    else:
        width = LONGEST_COLUMN if split else width
        axis, tile, run = 0, 16 * LONGEST_COLUMN, target.stride
    vector = 1 if run % vector else vector
    return Tiling(target.geometry, target.norm_rule, axis, split, tile, vector), width


class Launch(NamedTuple):
    tiling: Tiling
    members: list[int]
    owners: Tensor
    widths: int


class Kernel:
    """The step of some tensors, with all that does not change between steps worked out."""

    def __init__(self, targets: list[Target], recipe: Recipe, addresses: Addresses) -> None:
        self._recipe, self._addresses = recipe, addresses
        self._vector = ALIGNMENT // recipe.dtype.itemsize
        self._rows = np.zeros((len(targets), _ROW), np.int64)
        self._captured: list[Any] = []
        """What CUDA graphs read when they are replayed."""
        aligned = self._are_aligned(addresses)[0]
        tilings = [
            _tiling(t, self._vector if a else 1) for t, a in zip(targets, aligned, strict=True)
        ]
        widths = np.array([width for _, width in tilings])
        points, lengths, strides = np.array([(t.points, t.length, t.stride) for t in targets]).T
        self._rows.T[tiles.POINTS.value : tiles.WIDTH.value + 1] = points, lengths, strides, widths
        pieces = -(-lengths // widths)
        programs = -(-points // ([tiling.tile for tiling, _ in tilings] // widths)) * pieces
        self._launches = self._plan_launches([tiling for tiling, _ in tilings], programs)
        self._plan_records(targets, pieces, programs)
        scalars = np.zeros((len(targets), _ROW), np.float32)
        scalars[:, :3] = [(t.radius, t.length**0.5, t.whole_size**0.5) for t in targets]
        self._scalars = self._upload(scalars)
        self._indices: dict[tuple[int, ...], Tensor] = {}
        self._spare: Tensor | None = None
        self._set_addresses(addresses)
        with self._on_device():  # so that a failure to compile comes before any change
            for work in self._work.values():
                for launch, constants in work:
                    tiles.stage.warmup(*self._arguments(launch), **constants, grid=(1,))

    def _plan_launches(self, tilings: list[Tiling], programs: np.ndarray) -> list[Launch]:
        found, launches = defaultdict(list), []
        for tensor, tiling in enumerate(tilings):
            found[tiling].append(tensor)
        for tiling, members in found.items():
            counts = programs[members]
            self._rows[members, tiles.FIRST_PROGRAM.value] = counts.cumsum() - counts
            owners = self._upload(np.repeat(np.array(members, np.int32), counts))
            widths = int(np.bitwise_or.reduce(self._rows[members, tiles.WIDTH.value]))
            launches.append(Launch(tiling, members, owners, widths))
        return launches

    def _plan_records(
        self, targets: list[Target], pieces: np.ndarray, programs: np.ndarray
    ) -> None:
        """Lay out the records: those of tiles and pieces, of split points, and of tensors.

        The points that span shards come last of theirs, so that one message holds all that the
        shards must add up.
        """
        points, index = self._rows[:, tiles.POINTS.value], np.arange(len(targets))
        pooled = np.array([t.geometry != plan.FLAT and is_split(t) for t in targets])
        shared = np.array([t.spans_shards for t in targets])
        own = np.where(pooled, points * pieces, programs)
        sizes = np.stack([own, points * (pooled & ~shared), points * shared, np.ones_like(own)])
        starts = sizes.cumsum().reshape(sizes.shape) - sizes
        first_point = np.where(shared, starts[2], starts[1])
        self._rows.T[tiles.OWN_RECORDS.value : tiles.TENSOR_RECORD.value + 1] = (
            starts[0], first_point, starts[3]
        )  # fmt: skip
        self._records = torch.zeros(
            int(sizes.sum()), _ROW, dtype=torch.float32, device=self._recipe.device
        )
        self._shared = self._records[starts[2, 0] :]
        self._outcome = Outcome(
            self._records[starts[3, 0] :, tiles.KEPT.value : tiles.VOTERS.value + 1].T,
            self._records[: starts[1, 0], tiles.MOVE.value].split(own.tolist()),
        )

        tensor = np.repeat(index, points * pooled)
        point = np.arange(len(tensor)) - np.searchsorted(tensor, tensor)
        of_points = starts[0, tensor] + point * pieces[tensor], pieces[tensor]
        of_tensors = np.where(pooled, first_point, starts[0]), np.where(pooled, points, own)
        self._pools = [
            (self._upload(np.stack(segments, 1)), _chunk(segments[1]))
            for segments in (
                (*of_points, first_point[tensor] + point, tensor),
                (*of_tensors, starts[3], np.full_like(index, -1)),
            )
            if len(segments[0])
        ]

    def _upload(self, array: np.ndarray) -> Tensor:
        """Copy an array to the device without waiting for the work that is queued there."""
        if self._recipe.device.type == "cpu":
            return torch.from_numpy(array.copy())
        return torch.from_numpy(array).pin_memory().to(self._recipe.device, non_blocking=True)

    def _on_device(self) -> AbstractContextManager:
        device = self._recipe.device
        return nullcontext() if device.type == "cpu" else torch.cuda.device(device)

    @staticmethod
    def _are_aligned(addresses: Addresses) -> tuple[np.ndarray, np.ndarray]:
        """Return whether each weight and its state are aligned, and whether its gradient is."""
        x, grad, first, second, shown, _ = np.array(addresses, np.int64) % ALIGNMENT == 0
        return x & first & second & shown, grad

    def _set_addresses(self, addresses: Addresses) -> None:
        self._addresses, self._rows.T[: len(addresses)] = addresses, addresses
        if is_capturing(self._recipe.device):
            # A graph copies from the same host memory at each replay, and no such memory can be
            # allocated now.
            assert self._spare is not None
            self._spare.numpy()[:] = self._rows
            self._table = self._spare.to(self._recipe.device, non_blocking=True, copy=True)
            self._captured, self._spare = [*self._captured, (self._spare, self._table)], None
        else:
            self._table = self._upload(self._rows)
        self._choose_variants(addresses)

    def _choose_variants(self, addresses: Addresses) -> None:
        """Give each stage its launches, with the constants that these addresses allow."""
        aligned, grad_aligned = self._are_aligned(addresses)
        rule, mask, dtype, _ = self._recipe
        self._work: dict[int, list[tuple[Launch, dict[str, Any]]]] = {}
        for stage in (_MEASURE, _PROPOSE, _VOTE, _APPLY):
            for launch in (each for each in self._launches if stage in each.tiling.stages(mask)):
                geometry, norm_rule, axis, split, tile, vector = launch.tiling
                vector = vector if aligned[launch.members].all() else 1
                constants = {
                    "STAGE": stage, "RULE": rule, "MASK": mask, "DTYPE": _DTYPES[dtype],
                    "GEOMETRY": geometry, "NORM_RULE": norm_rule, "AXIS": axis, "SPLIT": split,
                    "TILE": tile, "WIDTHS": launch.widths, "VECTOR": vector,
                    "GRAD_VECTOR": vector if grad_aligned[launch.members].all() else 1,
                    "num_warps": _warps(tile, vector), **_OPTIONS,
                }  # fmt: skip
                self._work.setdefault(stage, []).append((launch, constants))

    def _arguments(self, launch: Launch) -> tuple[Tensor, ...]:
        return self._table, launch.owners, self._scalars, self._records

    def set_curvature(self, targets: tuple[int, ...], k: Tensor) -> None:
        """Give some hyperbolic targets geoopt's `k` for their radius, without a wait."""
        if targets not in self._indices:
            self._indices[targets] = self._upload(np.array(targets))
        radii, index = self._scalars[:, tiles.RADIUS.value], self._indices[targets]
        if k.device == radii.device:
            radii.index_put_((index,), k.to(radii.dtype).reshape(()))
        else:
            radii.index_fill_(0, index, float(k))

    @property
    def can_be_captured(self) -> bool:
        """Whether a step has run since the last capture, and left room for this one's table."""
        return self._spare is not None

    def run(
        self, addresses: Addresses, averages: Averages, rates: Rates
    ) -> Generator[Tensor, Tensor, Outcome]:
        device = self._recipe.device
        if is_capturing(device):
            self._set_addresses(addresses)
        elif self._spare is None or addresses != self._addresses:
            self._set_addresses(addresses)  # a captured table is filled only by a replay
            if self._spare is None:
                spare = torch.from_numpy(self._rows.copy())
                self._spare = spare if device.type == "cpu" else spare.pin_memory()
        tensors, logs = len(self._rows), map(_log, (averages.beta1, averages.beta2))
        with self._on_device():
            tiles.prepare[(triton.cdiv(tensors, _BLOCK),)](
                self._table, self._scalars, tensors, *rates, *averages, 1 - averages.beta2, *logs,
                RULE=self._recipe.rule, LR_IS_TENSOR=isinstance(rates.lr, Tensor), BLOCK=_BLOCK,
                **_OPTIONS,
            )  # fmt: skip
        for stage, work in self._work.items():
            with self._on_device():
                for launch, constants in work:
                    if programs := len(launch.owners):  # a shard may be empty
                        tiles.stage[(programs,)](*self._arguments(launch), **constants)
                for segments, chunk in self._pools if stage != _APPLY else ():
                    tiles.pool[(len(segments),)](
                        segments, self._scalars, self._records, CHUNK=chunk, **_OPTIONS
                    )
            if stage != _APPLY and (sums := (yield self._shared)) is not self._shared:
                self._shared.copy_(sums)
        return self._outcome


def _warps(tile: int, vector: int) -> int:
    """Give each thread 16 entries, or 8 if each needs an address and a mask of its own."""
    return min(tile // (32 * (16 if vector > 1 else 8)), 16)


def _chunk(counts: np.ndarray) -> int:
    """Return how many records `pool` is to read at once."""
    return 8 if counts.max(initial=0) <= 32 else 512


def _log(beta: float) -> float:
    return math.log(max(beta, 1e-300))
