"""Run the steps of many weights in torch, in as few operators and messages as for one.

Each step is a generator. It yields what must be summed over the shards of its weights, is sent the
sums, and returns the masks' counts. So the sums of all the weights can travel together.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, TypeVar

from torch import Tensor

from .._private import foreach
from ..caution import Mask, masks
from ..manifolds.linalg import real_view
from ..weights.layouts import Layout, sum_over_shards
from ..weights.weight import Weight

State = dict[str, Any]
Tensors = Sequence[Tensor]
StepGenerator = Generator[Tensor, Tensor, Tensor | None]
Item = TypeVar("Item")

CHUNK = 2**22
"""The most entries that are stepped together, so that a temporary has 16 MB in float32."""


def chunks(items: Iterable[Item], sizes: Iterable[int]) -> Iterator[list[Item]]:
    """Split a list into runs of at most `CHUNK` entries, or of one item that is larger."""
    run: list[Item] = []
    total = 0
    for item, size in zip(items, sizes, strict=True):
        if run and total + size > CHUNK:
            yield run
            run, total = [], 0
        run.append(item)
        total += size
    if run:
        yield run


def run_steps(steps: Iterable[tuple[Any, Layout, StepGenerator]]) -> list[tuple[Any, Tensor]]:
    """Run each (owner, layout, step), and return the owners with their counts.

    A step of whole weights ends before the next begins. Those of shards go in lockstep.
    """
    found, waiting = [], defaultdict(list)

    def resume(owner: Any, groups: tuple, step: StepGenerator, sums: Any) -> None:
        try:
            sums = step.send(sums)
            while not groups:
                sums = step.send(sums)
            waiting[groups, sums.device].append((owner, step, sums))
        except StopIteration as end:
            if end.value is not None:
                found.append((owner, end.value))

    for owner, layout, step in steps:
        resume(owner, layout.groups, step, None)
    while waiting:
        groups, _ = key = next(iter(waiting))
        owners, paused, parts = zip(*waiting.pop(key), strict=True)
        for owner, step, sums in zip(
            owners, paused, sum_over_shards(list(parts), groups), strict=True
        ):
            resume(owner, groups, step, sums)
    return found


def real_views(tensors: Tensors) -> Tensors:
    return list(map(real_view, tensors)) if tensors[0].is_complex() else tensors


def takes_flat_step(weight: Weight, mask: Mask) -> bool:
    # Beyond a chunk, the norms that count the votes would lose their last digits.
    by_sign = mask in (None, "tangent", "ambient", "householder")
    return weight.is_flat and by_sign and weight.param.numel() <= CHUNK


def flat_step(
    values: Tensors, updates: Tensors, grads: Tensors, mask: Mask, step_size: float, decay: float
) -> StepGenerator:
    """Step plain tensors of any shapes in place, each with its own α."""
    values, updates, counts = real_views(values), real_views(updates), None
    if mask is not None:
        keeps, counts = masks.each_by_sign(updates, real_views(grads))
        counts = yield counts
        foreach.mul_(keeps, updates)
        foreach.mul_(keeps, masks.alpha(counts).unbind())
        updates = keeps
    if decay:
        foreach.add_(values, values, alpha=-decay)
    foreach.add_(values, updates, alpha=-step_size)
    return counts
