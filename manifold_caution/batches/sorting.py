"""Sort a group's weights into batches: those that a kernel takes, and stacks for the torch step."""

import os
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any, Literal, NamedTuple

import numpy as np
import torch

from .._arguments import choose
from ..caution import Mask
from ..kernels import plan
from ..manifolds.linalg import working_dtype
from ..manifolds.newton_schulz import is_accelerated
from ..weights import masters
from ..weights.layouts import Gathered, Layout, is_sharded, layout_by_rows, whole_layout
from ..weights.views import View, as_matrix
from ..weights.weight import Group, Weight
from .dealt import Dealt, dealers
from .fused import NUMBA, TRITON, Fused, backend
from .stack import Batch, Packed, Stack
from .targets import target_of

FusedChoice = bool | Literal["triton"] | None
"""False turns the kernels off. "triton" is for tests: see `_backend_for`."""

CHUNK, HOST_CHUNK = 2**24, 2**18
"""The most entries in a stack. An accelerator wants few launches, and a CPU its cache."""
MATRIX_CHUNK = 3 * 10**7
"""The same for a step by matrix products, which has many launches. It then needs under 1 GB."""
PACKED_SHARE, HOST_PACKED_SHARE = 4, 64
"""A plain weight is packed with those of other shapes if a chunk holds this many like it."""

without_triton: set[torch.device] = set()
"""The devices on which Triton has failed."""


class Method(NamedTuple):
    """What is known of how a group is stepped, as far as that decides its batches."""

    kernel_rule: int | None = None
    fused: FusedChoice = None
    stacks: bool = True
    """Whether its rule can take many weights, or a shard, as one tensor."""
    tests_invariance: bool = False
    keep_norm: bool = False
    takes_sparse_rows: bool = False
    takes_matrices: bool = False
    """Whether its rule needs whole matrices, though any number of them at once."""
    is_relative: bool = False
    """Whether the rate is a share of the radius, which no kernel knows."""

    def tests(self, weight: Weight) -> bool:
        """Whether this weight takes AdamP's test."""
        return self.tests_invariance and weight.is_flat and weight.param.ndim > 1

    def takes_rows_of(self, weight: Weight) -> bool:
        """Whether only the rows of this weight that have a gradient are stepped."""
        grad = weight.param.grad
        if not self.takes_sparse_rows or grad is None or not grad.is_sparse:
            return False
        return grad.sparse_dim() == 1 and weight.has_separate_rows and not weight.curvatures


def parse_fused(fused: Any) -> FusedChoice:
    if fused is None or isinstance(fused, bool | int | np.bool_):
        return fused if fused is None else bool(fused)
    choose("value of fused, besides True and False:", fused, ["triton"])
    return "triton"


def _backend_for(weight: Weight, fused: FusedChoice) -> str | None:
    """Return the name of the kernels that might step a weight.

    Under Triton's interpreter, "triton" sends a CPU's tensors to the kernels for CUDA.
    """
    device, dtype = weight.param.device, working_dtype(weight.param.dtype)
    is_interpreted = fused == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if fused is False:
        return None
    if device.type == "cuda" or (device.type == "cpu" and is_interpreted):
        return TRITON if dtype is torch.float32 and device not in without_triton else None
    is_real = dtype in (torch.float32, torch.float64)
    return NUMBA if device.type == "cpu" and is_real and not is_sharded(weight.param) else None


def _placement(weight: Weight, mask: Mask) -> tuple:
    param: Any = weight.param
    sharding = (param.device_mesh, param.placements) if is_sharded(param) else None
    return mask.choice, param.dtype, param.device, sharding


def make_batches(
    group: Group, masks: dict[Weight, Mask], method: Method, trial: Callable[[Weight, Any], None]
) -> list[Batch]:
    """Return the batches of the weights in `masks`.

    `trial(weight, target)` must raise an error unless Triton's kernel is right for such a weight.
    """
    # Tied weights that were assigned apart are two parameters on one memory. They must take turns.
    addresses = {w: _address(w) for w in masks}
    firsts = {address: weight for weight, address in reversed(addresses.items())}
    if later := {w: mask for w, mask in masks.items() if firsts[addresses[w]] is not w}:
        turns = {w: mask for w, mask in masks.items() if w not in later}, later
        return [batch for turn in turns for batch in make_batches(group, turn, method, trial)]
    found: dict[tuple, dict[Weight, plan.Target]] = defaultdict(dict)
    batches: list[Batch] = []
    name, device = None, None
    try:
        for weight, mask in masks.items() if method.kernel_rule is not None else ():
            name, device = _backend_for(weight, method.fused), weight.param.device
            if (
                name
                and (target := _target(weight, mask, method, name))
                and backend(name).takes(target)
            ):
                if name == TRITON:
                    trial(weight, target)
                alone = method.takes_rows_of(weight) and weight
                found[name, _placement(weight, mask), alone][weight] = target
        for (name, *_), targets in found.items():
            device = (weight := next(iter(targets))).param.device
            batches += _fused(group, masks[weight], targets, name, method)
    except Exception as error:
        if name != TRITON or device is None or isinstance(error, torch.OutOfMemoryError):
            raise
        if device not in without_triton:
            without_triton.add(device)
            warnings.warn(
                f"The Triton kernel cannot be used on {device}, so steps there run in torch, which "
                f"is slower. Pass fused=False to silence this. {type(error).__name__}: {error}",
                stacklevel=2,
            )
        return make_batches(group, masks, method, trial)
    taken = {weight for batch in batches for weight in batch.weights}
    left = {weight: mask for weight, mask in masks.items() if weight not in taken}
    return [*batches, *make_stacks(group, left, method)]


def _address(weight: Weight) -> Hashable:
    param = weight.param
    has_one = param.layout is torch.strided and not (is_sharded(param) or param.is_meta)
    return (param.device, param.data_ptr()) if has_one and param.data_ptr() else weight


def _target(weight: Weight, mask: Mask, method: Method, name: str) -> plan.Target | None:
    tests = method.tests(weight)
    # Under a metric, another optimizer steps from an origin of its own.
    is_elsewhere = method.kernel_rule == plan.STEPPED and weight.under_a_metric
    # Only the CPU's kernel is cheap enough to build for each step's rows.
    if (
        is_elsewhere
        or (method.is_relative and not weight.is_flat)
        or (method.takes_rows_of(weight) and name != NUMBA)
    ):
        return None
    is_entrywise = mask.is_entrywise(weight.is_flat and not tests)
    return target_of(weight, tests, method.keep_norm) if is_entrywise else None


def _fused(
    group: Group, mask: Mask, targets: dict[Weight, plan.Target], name: str, method: Method
) -> Iterator[Fused]:
    weights, rule = list(targets), method.kernel_rule
    assert rule is not None
    # A gradient that must be widened takes memory.
    is_widened = masters.has_master(weights[0]) and name == NUMBA
    for part in _chunks(weights, CHUNK // 4) if is_widened else [weights]:
        fused = Fused(group, mask, {weight: targets[weight] for weight in part}, name, rule)
        if rule == plan.STEPPED:
            fused.stacks = make_stacks(group, {w: mask for w in part if not w.is_flat}, method)
        yield fused


def make_stacks(group: Group, masks: dict[Weight, Mask], method: Method) -> list[Stack]:
    found, stacks = defaultdict(list), []
    for weight, mask in masks.items():
        found[_placement(weight, mask), _likeness(weight, mask, method)].append(weight)
    for (_, likeness), weights in found.items():
        first, mask = weights[0], masks[weights[0]]
        kind: type[Stack] = Packed if likeness is Packed else Stack
        by_products = method.takes_matrices or (first.manifold.ndim >= 2 and not first.is_flat)
        limit = HOST_CHUNK if first.param.is_cpu else MATRIX_CHUNK if by_products else CHUNK
        if type(_layout(first, mask, method)) is Gathered and (processes := dealers(first.param)):
            # The parcels that come and go take as much memory as the step.
            kind, limit = Dealt, max(limit // 2, first.param.numel()) * processes.size()
            limit -= limit % (first.param.numel() * processes.size())
        for part in _chunks(weights, limit):
            layout = _layout(part[0], mask, method)
            stacks.append((kind if len(part) > 1 else Stack)(group, mask, part, layout))
    return stacks


def _likeness(weight: Weight, mask: Mask, method: Method) -> Hashable:
    """Return what weights must share in order to be in one stack."""
    param, tests = weight.param, method.tests(weight)
    # With a mask that needs points, AdamP reads the result of each weight's test on the host.
    is_special = mask.is_users or (tests and mask.needs_points) or method.takes_rows_of(weight)
    if is_special or not method.stacks:
        return weight
    limit = HOST_CHUNK // HOST_PACKED_SHARE if param.is_cpu else CHUNK // PACKED_SHARE
    is_plain = (
        weight.is_flat and not (tests or method.takes_matrices) and mask.is_entrywise(flat=True)
    )
    if is_plain and param.numel() <= limit and not param.is_complex():
        return Packed
    # Lanczos's method would run for as long as the slowest matrix of a stack needs.
    iterates = weight.manifold.retraction == "rescale" and not is_accelerated(param)
    if weight.description is None or weight.padding_row is not None or iterates:
        return weight
    return weight.description, _view(weight, method)


def _view(weight: Weight, method: Method) -> View:
    is_unviewed = weight.is_flat and weight.constraint is None
    return as_matrix(weight.param.shape) if method.takes_matrices and is_unviewed else weight.view


def _layout(weight: Weight, mask: Mask, method: Method) -> Layout:
    if method.tests(weight):
        view = as_matrix(weight.param.shape)
        is_local = mask.is_entrywise(flat=False)
        return (
            layout_by_rows(weight.param, view, 1) if is_local else whole_layout(weight.param, view)
        )
    if method.takes_matrices or not method.stacks:
        return whole_layout(weight.param, _view(weight, method))
    return weight.layout(mask)


def _chunks(weights: list[Weight], limit: int) -> Iterator[list[Weight]]:
    """Split a list into runs of at most `limit` entries, or of one weight that is larger."""
    run: list[Weight] = []
    total = 0
    for weight in weights:
        if run and total + weight.param.numel() > limit:
            yield run
            run, total = [], 0
        run.append(weight)
        total += weight.param.numel()
    yield run
