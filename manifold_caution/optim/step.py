"""The cautious step of a stack of weights, in torch. Kernels are copies of this.

A step is a generator. It yields what must be summed over the shards of its weights, and is sent the
sums. So the sums of all the weights can travel together.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from .._private import foreach, version
from ..batches import Batch, Stack, Tensors
from ..caution import CautiousStep, Rule, State
from ..kernels.plan import Outcome
from ..manifolds.linalg import dot, from_real_view, real_view
from ..weights import masters
from ..weights.layouts import Result, Summing
from ..weights.padding import keep_padding, padding_mask

Outcomes = list[tuple[Batch, Outcome]]

HEADROOM = 2.0**28
"""A matrix's gradient is cut to this far under the largest number, so that no product overflows."""
WARM_START = "warm_start."
"""What comes before a warm start's name in the optimizer's state."""
_UNPREFIXED = "singular_vector"  # its name in format 1, which distributed checkpoints look for


class Step:
    """One step of a stack, from the `values` of its weights or of their master copies."""

    grad: Tensor
    covector: Tensor | None

    def __init__(self, stack: Stack, states: Sequence[State], values: Tensors = ()) -> None:
        self.stack, self.states = stack, states
        self.values = values or masters.values_of(stack.weights, states)
        x = stack.see(self.values)
        self.space = stack.manifold.stepping_at(x, self._retraction(), self._warm_starts(x))
        self.counts: Tensor | None = None
        self._moves: Tensor | None = None
        self._is_delivered = False

    def take(
        self, rule: Rule, grads: Tensors, lr: float, decay: float, cautious_decay: bool = False
    ) -> Summing[Outcome]:
        """Take the whole step."""
        self.set_gradients(grads)
        update = self.propose(rule)
        decays = agrees(update, self.space.x) if cautious_decay and decay else None
        update = yield from self.direction(update, -lr)
        del self.grad, self.covector  # the retraction needs their memory
        if lr:
            yield from self.move(update, lr * decay, decays)
        self.finish(moved=bool(lr))
        return self.outcome

    @property
    def outcome(self) -> Outcome:
        return Outcome(self.counts, self._moves)

    def set_gradients(self, grads: Tensors) -> None:
        self.grad = self.stack.see(grads)
        if self._sums_gradients():
            parts, most = real_view(self.grad), torch.finfo(self.grad.dtype).max / HEADROOM
            # Zero times an infinite entry is NaN, so that one still shows in the weight.
            self.grad = from_real_view(parts.clamp(-most, most).add_(parts, alpha=0), self.grad)
        self.covector = self._covector()

    @property
    def riemannian_gradient(self) -> Tensor:
        """What a rule must be fed.

        Fed the Euclidean gradient, Adam scales each coordinate by a radial part that never goes to
        zero, and stalls short of the optimum.
        """
        assert self.covector is not None
        return self.space.sharp(self.covector)

    def propose(self, rule: Rule) -> Tensor:
        """Return the rule's update, and give each weight's state what the rule has changed."""
        stack, states = self.stack, self.states
        start_state(rule, self.values, states)
        given = {} if stack.is_stacked else dict(states[0])
        given |= {name: stack.see([own[name] for own in states]) for name in rule.buffers}
        given |= {name: stack.joined([own[name] for own in states]) for name in rule.scalars}
        given |= {"step": int(states[0]["step"])} if rule.counts_steps else {}
        state, versions = dict(given), {name: version(given[name]) for name in rule.buffers}
        update = rule.propose(self.space, self.riemannian_gradient, state)
        update = self._like_gradient(update, rule, "its update")
        for name, value in state.items():
            if name in given and value is given[name]:
                if name in versions and version(value) != versions[name]:
                    stack.write([own[name] for own in states], value)
            elif name in rule.buffers:
                self.replace_in_state(name, self._like_gradient(value, rule, repr(name)))
            elif name in rule.scalars:
                self._put(name, stack.separated(*stack.deliver(value)))
            elif rule.is_entrywise:
                raise ValueError(
                    f"{type(rule).__name__} is entrywise, so its state can hold only its buffers. "
                    f"Add {name!r} to them, or leave is_entrywise False."
                )
            else:  # it may be the gradient itself
                states[0][name] = value.clone() if isinstance(value, Tensor) else value
        return update

    def _like_gradient(self, value: Any, rule: Rule, role: str) -> Tensor:
        if not isinstance(value, Tensor) or value.shape != self.grad.shape:
            found = tuple(value.shape) if isinstance(value, Tensor) else value
            raise ValueError(
                f"For {self.stack.weights[0].name} {type(rule).__name__} must give {role} as a "
                f"tensor of the gradient's shape {tuple(self.grad.shape)}, but gave {found!r}."
            )
        return value if value.dtype == self.grad.dtype else value.to(self.grad.dtype)

    def direction(self, update: Tensor, length: float = 1.0) -> Summing[Tensor]:
        """Return α·(M ⊙ u⊥)⊥, times `length`."""
        cautious = yield from self._cautious(update)
        masked = cautious.masked(update, self.grad, self.covector)
        if cautious.counts is not None:
            self.counts = cautious.counts = yield from self._summed(cautious.counts, masked)
        return self.keep_padding(cautious.rescaled(masked, self.grad, length))

    def move(
        self, displacement: Tensor, decay: float, decays: Tensor | None = None
    ) -> Summing[None]:
        """Retract, decay all entries or those that `decays` picks, and write into `values`."""
        point = self.keep_padding(self.space.retract(displacement))
        if decays is not None:
            point = torch.where(decays, self.space.decayed(point.clone(), decay), point)
        elif decay:
            point = self.space.decayed(point, decay)
        point = yield from self._settled(point)
        squares = mse_loss(real_view(point), real_view(self.space.x), reduction="none")
        self._moves = self.stack.parts.total(squares).view(-1)
        self.stack.write(self.values, point)
        self._deliver()

    def _deliver(self) -> None:
        """Hand any other processes their results, with the warm starts and the outcome."""
        if not self._is_delivered:
            memory, counts = self.space.memory, None if self.counts is None else self.counts.t()
            *starts, counts, self._moves = self.stack.deliver(*memory.values(), counts, self._moves)
            memory.update(zip(list(memory), starts, strict=True))
            self.counts, self._is_delivered = None if counts is None else counts.t(), True

    def finish(self, moved: bool) -> None:
        """Keep the warm starts, and round any master copies into their weights."""
        self._deliver()
        for key, kept in self.space.memory.items():
            self._put(key if key == _UNPREFIXED else WARM_START + key, self.stack.separated(kept))
        masters.write_back(self.stack.weights, self.values, self.states, moved)

    # Muon's step changes these three, and AdamP's the next three.

    def _sums_gradients(self) -> bool:
        return self.stack.manifold.ndim >= 2 and not self.stack.weights[0].is_flat

    def _retraction(self) -> str | None:
        return None

    def _covector(self) -> Tensor:
        return self.space.covector(self.grad)

    def _cautious(self, update: Tensor) -> Summing[CautiousStep]:
        yield from ()
        return CautiousStep(self.space, self.stack.mask, self.stack.parts)

    def _summed(self, counts: Tensor, masked: Tensor) -> Summing[Tensor]:
        return (yield counts)

    def _settled(self, point: Tensor) -> Summing[Tensor]:
        yield from ()
        return point

    # State and padding.

    def replace_in_state(self, name: str, seen: Tensor) -> None:
        """Give each weight's state a new tensor, and leave any that it had as it was."""
        pairs = zip(self.stack.weights, foreach.copies(self.stack.split(seen)), strict=True)
        self._put(name, [weight.like_param(part) for weight, part in pairs])

    def _put(self, name: str, tensors: Tensors) -> None:
        for state, tensor in zip(self.states, tensors, strict=True):
            state[name] = tensor

    def _warm_starts(self, x: Tensor) -> dict[str, Tensor]:
        """Return those that every weight's state has."""
        keys = (k for k in self.states[0] if k.startswith(WARM_START) or k == _UNPREFIXED)
        return {
            key.removeprefix(WARM_START): self.stack.joined(
                [state[key] for state in self.states]
            ).to(x.device)
            for key in keys
            if all(key in state for state in self.states)
        }

    @cached_property
    def _padding(self) -> Tensor | None:
        stack = self.stack
        row = stack.weights[0].padding_row
        return padding_mask(stack.layout.view, row, stack.manifold.ndim, self.space.x)

    def keep_padding(self, tensor: Tensor) -> Tensor:
        return keep_padding(tensor, self.space.x, self._padding)


class RelativeStep(Step):
    """A step whose length, on a set that has a radius, is the rate's share of it."""

    def direction(self, update: Tensor, length: float = 1.0) -> Summing[Tensor]:
        return self.space.resized((yield from super().direction(update)), length)


def agrees(a: Tensor, b: Tensor) -> Tensor:
    """Whether two tensors have one sign, or if complex an acute angle, in each entry."""
    return dot(a.sgn(), b.sgn(), 0) > 0


def start_state(rule: Rule, values: Tensors, states: Sequence[State]) -> None:
    """Give each state the zeros that it lacks, in the dtype of the value that is stepped."""
    for name in (*rule.buffers, *rule.scalars):
        for state, value in zip(states, values, strict=True):
            dtype = value.dtype if name in rule.buffers else value.dtype.to_real()
            if name not in state and name in rule.buffers:
                state[name] = torch.zeros_like(value)
            elif name not in state:
                state[name] = value.new_zeros((), dtype=dtype)
            elif state[name].dtype is not dtype:  # the model was cast between two steps
                state[name] = state[name].to(value.device, dtype)


def completed(step: Summing[Result]) -> Result:
    """Run a step of weights that are not sharded."""
    sums: Any = None
    try:
        while True:
            sums = step.send(sums)
    except StopIteration as end:
        return end.value


def run_steps(steps: Iterable[tuple[Batch, Summing[Outcome]]]) -> Outcomes:
    """Run each (batch, step).

    A step of whole weights ends before the next begins. Those of shards go in lockstep.
    """
    found = []
    waiting: dict[Any, list] = defaultdict(list)

    def resume(batch: Batch, step: Summing[Any], sums: Any) -> None:
        try:
            sums = step.send(sums)
            waiting[batch.shards, sums.device].append((batch, step, sums))
        except StopIteration as end:
            found.append((batch, end.value))

    for batch, step in steps:
        if batch.shards is None:
            found.append((batch, completed(step)))
        else:
            resume(batch, step, None)
    while waiting:
        shards, _ = key = next(iter(waiting))
        batches, paused, parts = zip(*waiting.pop(key), strict=True)
        for resumed in zip(batches, paused, shards.sum(parts), strict=True):
            resume(*resumed)
    return found
