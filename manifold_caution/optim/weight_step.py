"""`WeightStep`: the cautious step of one weight, which every optimizer takes off the kernels."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor

from .._private import foreach
from ..caution import CautiousStep, Mask, masks
from ..manifolds import Memory, TangentSpace
from ..weights.layouts import Layout
from ..weights.padding import keep_padding, padding_mask
from ..weights.weight import Weight
from .steps import State, StepGenerator, Tensors

WARM_START = "warm_start."
"""What comes before a warm start's name in the optimizer's state."""
_UNPREFIXED = "singular_vector"  # its name in format 1, which distributed checkpoints look for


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


class WeightStep:
    """The step of one weight, or of a stack of like weights, from the values `before`.

    Tensors come and go as they are stored, except for directions, which stay as the manifold sees
    them. Gradients and updates are in the tangent space's coordinates. The tangent space is built
    when it is first needed, which for a step that a kernel takes may be never.
    """

    def __init__(
        self,
        weights: list[Weight],
        layout: Layout,
        mask: Mask,
        states: Sequence[State],
        before: Tensors,
        grads: Tensors,
    ) -> None:
        self.weights, self.weight, self.layout, self.mask = weights, weights[0], layout, mask
        self.states, self.before, self.grads = states, before, grads
        self.stack = Stack(layout, len(before))
        self._space: TangentSpace | None = None

    @property
    def space(self) -> TangentSpace:
        if self._space is None:
            self._space = self.weight.manifold.at(self.stack.see(self.before), None, self._memory())
        return self._space

    def _memory(self) -> Memory:
        """Return the warm starts that every weight's state has."""
        memory = {}
        for key in self.states[0]:
            is_warm_start = key.startswith(WARM_START) or key == _UNPREFIXED
            if is_warm_start and all(key in state for state in self.states):
                parts = [state[key] for state in self.states]
                name = key.removeprefix(WARM_START)
                memory[name] = torch.stack(parts) if self.stack.is_stacked else parts[0]
        return memory

    def warm_starts(self) -> list[State]:
        """Return what to add to each weight's state after the step."""
        states: list[State] = [{} for _ in self.weights]
        for key, kept in () if self._space is None else self._space.memory.items():
            parts = foreach.copies(kept.unbind()) if self.stack.is_stacked else [kept]
            for state, part in zip(states, parts, strict=True):
                state[key if key == _UNPREFIXED else WARM_START + key] = part
        return states

    @cached_property
    def cautious(self) -> CautiousStep:
        batch_dims = int(self.stack.is_stacked)
        return CautiousStep(self.space, self.mask, batch_dims, rescales=not self.layout.groups)

    @cached_property
    def grad(self) -> Tensor:
        return self.stack.see(self.grads)

    @cached_property
    def covector(self) -> Tensor:
        return self.space.covector(self.grad)

    def tangent_gradients(self) -> Tensors:
        """Return the Riemannian gradients, which are what an update rule must be fed.

        Fed the Euclidean one, Adam scales each coordinate by a radial part that never goes to
        zero, and stalls short of the optimum.
        """
        if self.weight.is_flat:
            return self.grads
        return self.stack.store(self.space.sharp(self.covector))

    def direction(self, updates: Tensors, second_moments: Tensors | None = None) -> Tensor:
        """Return the masked update. Pass the `second_moments` by whose roots it was divided."""
        update = self.stack.see(updates)
        if second_moments is not None and not self.weight.manifold.has_frame:
            update = self.space.adapted(update, self.stack.see(second_moments))
        return self.keep_padding(self.cautious.direction(update, self.grad, self.covector))

    def retracted(self, displacement: Tensor, decay: float) -> list[Tensor]:
        """Return the new values, after a tangent displacement and decoupled weight decay."""
        point = self.keep_padding(self.space.retract(displacement))
        return self.stack.store(self.space.decayed(point, decay) if decay else point)

    @cached_property
    def _padding(self) -> Tensor | None:
        weight = self.weight
        return padding_mask(
            self.layout.view, weight.padding_row, weight.manifold.ndim, self.space.x
        )

    def keep_padding(self, tensor: Tensor) -> Tensor:
        return keep_padding(tensor, self.space.x, self._padding)

    def take(
        self, values: Tensors, direction: Tensor, step_size: float, decay: float
    ) -> StepGenerator:
        """Go against a `direction`, and write the result into `values`."""
        counts = self.cautious.counts
        if counts is not None and not self.cautious.rescales:
            counts = yield counts  # of this shard, in return for those of all
            if self.mask != "vector":
                trailing = [1] * (direction.ndim - counts.ndim + 1)
                direction = direction * masks.alpha(counts).view(*counts.shape[1:], *trailing)
        foreach.copy_(values, self.retracted(direction * -step_size, decay))
        return counts
