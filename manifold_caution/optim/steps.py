"""The plain torch step of a batch of like weights, in as few operators as for one.

Each step is a generator. It yields what must be summed over the shards of its weights, is sent the
sums, and returns the masks' counts. So the sums of all the weights can travel together.
"""

from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor

from .._private import foreach
from ..caution import CautiousStep, Mask, masks
from ..manifolds.linalg import real_view
from ..weights.layouts import Layout, sum_over_shards
from ..weights.padding import keep_padding, padding_mask
from ..weights.weight import Weight

State = dict[str, Any]
Tensors = Sequence[Tensor]
Step = Generator[Tensor, Tensor, Tensor | None]
Item = TypeVar("Item")

CHUNK = 2**22
"""The most entries that are stepped together, so that a temporary has 16 MB in float32."""

WARM_START = "warm_start."
"""What comes before a warm start's name in the optimizer's state."""
_UNPREFIXED = "singular_vector"  # its name in format 1, which distributed checkpoints look for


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


def run_steps(steps: Iterable[tuple[Any, Layout, Step]]) -> list[tuple[Any, Tensor]]:
    """Run each (owner, layout, step), and return the owners with their counts.

    A step of whole weights ends before the next begins. Those of shards go in lockstep.
    """
    found, waiting = [], defaultdict(list)

    def resume(owner: Any, groups: tuple, step: Step, sums: Any) -> None:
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
    values: Tensors, updates: Tensors, grads: Tensors, mask: Mask, step: float, decay: float
) -> Step:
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
    foreach.add_(values, updates, alpha=-step)
    return counts


class Stack:
    """Shows like weights' stored tensors to their manifold, along a new first axis if many."""

    def __init__(self, layout: Layout, count: int) -> None:
        self.layout, self.is_stacked = layout, count > 1

    def see(self, stored: Tensors) -> Tensor:
        parts = [self.layout.collected(tensor) for tensor in stored]
        return self.layout.view.apply(
            torch.stack(parts) if self.is_stacked else parts[0], self.is_stacked
        )

    def store(self, seen: Tensor) -> list[Tensor]:
        whole = self.layout.view.invert(seen, self.is_stacked)
        parts = whole.contiguous().unbind() if self.is_stacked else [whole]
        return [self.layout.own_part(part) for part in parts]


class Move:
    """The step of one weight, or of a stack of like weights, from `values` with `grads`.

    Tensors come and go as they are stored, except for directions, which stay as the manifold sees
    them. Gradients and updates are in the tangent space's coordinates.
    """

    def __init__(
        self,
        weight: Weight,
        layout: Layout,
        mask: Mask,
        states: Sequence[State],
        values: Tensors,
        grads: Tensors,
    ) -> None:
        self.weight, self.stack, self._count = weight, Stack(layout, len(values)), len(values)
        self.grad, x = self.stack.see(grads), self.stack.see(values)
        memory = {
            key.removeprefix(WARM_START): torch.stack([s[key] for s in states])
            if self.stack.is_stacked
            else kept
            for key, kept in states[0].items()
            if key.startswith(WARM_START) or key == _UNPREFIXED
            if all(key in state for state in states)
        }
        self.space = weight.manifold.at(x, None, memory)
        self.step = CautiousStep(
            self.space, mask, int(self.stack.is_stacked), rescales=not layout.groups
        )
        self._padding = padding_mask(layout.view, weight.padding_row, weight.manifold.ndim, x)

    def warm_starts(self) -> list[State]:
        """Return what to add to each weight's state after the step."""
        states: list[State] = [{} for _ in range(self._count)]
        for key, kept in self.space.memory.items():
            parts = foreach.mul(kept.unbind(), 1) if self.stack.is_stacked else [kept]
            for state, part in zip(states, parts, strict=True):
                state[key if key == _UNPREFIXED else WARM_START + key] = part
        return states

    @cached_property
    def covector(self) -> Tensor:
        return self.space.covector(self.grad)

    def tangent_gradients(self) -> list[Tensor]:
        """Return the Riemannian gradients, which are what an update rule must be fed.

        Fed the Euclidean one, Adam scales each coordinate by a radial part that never goes to
        zero, and stalls short of the optimum.
        """
        return self.stack.store(self.space.sharp(self.covector))

    def direction(self, updates: Tensors, second_moments: Tensors | None = None) -> Tensor:
        """Return the masked update. Pass the `second_moments` by whose roots it was divided."""
        update = self.stack.see(updates)
        if second_moments is not None and not self.weight.manifold.has_frame:
            update = self.space.adapted(update, self.stack.see(second_moments))
        return self.keep_padding(self.step.direction(update, self.grad, self.covector))

    def retracted(self, displacement: Tensor, decay: float) -> list[Tensor]:
        """Return the new values, after a tangent displacement and decoupled weight decay."""
        point = self.keep_padding(self.space.retract(displacement))
        return self.stack.store(self.space.decayed(point, decay) if decay else point)

    def keep_padding(self, tensor: Tensor) -> Tensor:
        return keep_padding(tensor, self.space.x, self._padding)

    def take(self, values: Tensors, direction: Tensor, step: float, decay: float) -> Step:
        """Go this far against a `direction`, and write the result into `values`."""
        counts = self.step.counts
        if counts is not None and not self.step.rescales:
            counts = yield counts
            if self.step.mask != "vector":
                direction = direction * masks.alpha(counts).view(
                    *counts.shape[1:], *[1] * (direction.ndim - counts.ndim + 1)
                )
        foreach.copy_(values, self.retracted(direction * -step, decay))
        return counts
