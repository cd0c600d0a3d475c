"""The step of `Cautious`, whose update is what the inner optimizer takes off the weights.

A batch is *lent* to that optimizer: its values are kept, the optimizer steps it in place, and the
cautious step then replaces the result.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._private import foreach
from ..caution import Rule, State
from ..kernels.plan import Rates
from ..manifolds import TangentSpace
from ..weights import masters
from ..weights.layouts import Layout, rows_view
from .checkpoints import SECOND_MOMENTS
from .fused import Fused
from .stack import Stack, Tensors
from .step import Step, Summing

States = dict[Tensor, State]


@dataclass
class Stepped(Rule):
    """Another optimizer's step, from `origin` to `end`. Its rate is in it already."""

    origin: Tensor
    end: Tensor
    second_moment: Tensor | None

    counts_steps = False

    def propose(self, space: TangentSpace, grad: Tensor, state: State) -> Tensor:
        update = self.origin - self.end
        return update if self.second_moment is None else space.adapted(update, self.second_moment)


class Loan:
    """Some weights, for as long as the inner optimizer has them.

    Args:
        decay: The decoupled weight decay, before the rate.
        coupled: The weight decay that is part of the gradient.

    Attributes:
        tensors: What the inner optimizer steps: the parameters, or their master copies.
    """

    tensors: Tensors

    def __init__(self, batch: Any, states: States, decay: float, coupled: float) -> None:
        self.batch, self.group, self.weights = batch, batch.group, batch.weights
        self._decay, self._coupled = decay, coupled
        lr = self.group.get("lr")
        # Even at a rate of zero the step is undone: Rprop, for one, takes its step from its state.
        self._moves = (isinstance(lr, Tensor) and not lr.is_cpu) or bool(lr != 0)
        self._begin(states)

    def _begin(self, states: States) -> None:
        raise NotImplementedError

    def _states(self, states: States) -> list[State]:
        # An entry in the optimizer's state would look like a started optimizer.
        return [states.get(weight.param, {}) for weight in self.weights]

    def _effective(self, grads: Tensors, values: Tensors) -> Tensors:
        """Return the gradients of what is to be minimized, with any coupled decay."""
        grads = foreach.neg(grads) if self.group.get("maximize") else grads
        return foreach.add(grads, values, alpha=self._coupled) if self._coupled else grads

    def gradients(self, copied: bool) -> Tensors:
        """Return the gradients to feed, which are `copied` if the optimizer may overwrite them."""
        raise NotImplementedError

    def _like_params(self, grads: Tensors, values: Tensors) -> Tensors:
        # Fused optimizers read a weight and its gradient in one order.
        return [
            weight.like_param(g if g.stride() == x.stride() else torch.empty_like(x).copy_(g))
            for weight, g, x in zip(self.weights, grads, values, strict=True)
        ]

    def move_to_origin(self, needs_size: bool) -> None:
        """Under a metric, replace the values by zeros, since updates are in other coordinates.

        Subtracted from the weight itself, an update could be lost in rounding. A rule that may
        scale its step by the weight's size gets the frame's own scale in place of zeros.
        """

    def settle(self, states: States) -> Summing[Any]:
        """Replace the inner optimizer's step by the cautious one, and return the masks' counts."""
        raise NotImplementedError

    def undo(self) -> None:
        raise NotImplementedError

    def finish(self, states: States) -> None:
        """Round master copies into their weights, and add to the state."""
        raise NotImplementedError

    def _add_to(self, states: States, extras: Sequence[State]) -> None:
        for weight, extra in zip(self.weights, extras, strict=True):
            if extra:
                states[weight.param].update(extra)


class StackLoan(Loan):
    batch: Stack

    def _begin(self, states: States) -> None:
        own = self._states(states)
        self.tensors = masters.values_of(self.weights, own)
        self._start(self.batch, own, self.tensors, masters.gradients_of(self.weights))

    def _start(self, stack: Stack, states: list[State], values: Tensors, grads: Tensors) -> None:
        values = stack.stored(values)
        # A stack of several is a copy already.
        self._step = step = Step(stack, states, values if stack.is_stacked else [values[0].clone()])
        step.values, self._grads = values, self._effective(stack.stored(grads), values)
        self._origin = step.space.x
        if not self.weights[0].is_flat:
            step.set_gradients(self._grads)

    def _fed(self, copied: bool) -> Tensors:
        step, is_flat = self._step, self.weights[0].is_flat
        grads = self._grads if is_flat else step.stack.split(step.riemannian_gradient)
        return foreach.copies(grads) if copied else grads

    def gradients(self, copied: bool) -> Tensors:
        return self._like_params(self._fed(copied), self._step.values)

    def move_to_origin(self, needs_size: bool) -> None:
        if self.weights[0].under_a_metric:
            sizes = self._step.space.magnitudes
            self._origin = sizes if needs_size else torch.zeros_like(sizes)
            self._write(self._origin)

    def _write(self, seen: Tensor) -> None:
        self._step.stack.write(self._step.values, seen)

    def undo(self) -> None:
        self._write(self._step.space.x)

    def settle(self, states: States) -> Summing[Any]:
        step = self._step
        if not self._moves:
            return self.undo()
        if self.weights[0].is_flat:
            step.set_gradients(self._grads)
        rule = Stepped(self._origin, step.stack.see(step.values), self._second_moment(states))
        displacement = yield from step.direction(step.propose(rule), -1.0)
        yield from step.move(displacement, self._decay and self._decay * float(self.group["lr"]))
        return step.counts

    def _second_moment(self, states: States) -> Tensor | None:
        """Return it for a metric that has no frame, under which a weight steps alone."""
        state = {} if self.batch.manifold.has_frame else self._states(states)[0]
        return next((self._seen(state[key]) for key in SECOND_MOMENTS if key in state), None)

    def _seen(self, tensor: Tensor) -> Tensor:
        return self.batch.see([tensor])

    def finish(self, states: States) -> None:
        step = self._step
        step.values, step.states = self.tensors, [{} for _ in self.weights]
        step.finish(self._moves)
        self._add_to(states, step.states)


class RowsLoan(StackLoan):
    """One table, of which only the rows that have a sparse gradient are read or written."""

    def _begin(self, states: States) -> None:
        (weight,), (state,) = self.weights, self._states(states)
        grad = weight.param.grad.coalesce()
        self._indices = grad.indices()
        self._rows = self._indices[0]
        self.tensors = (table,) = [masters.value_at(weight, state, self._rows)]
        values = table.index_select(0, self._rows)
        self._grads = [grad.values().to(values.dtype)]
        if len(values):
            view = rows_view(values.shape, weight.view.point(weight.manifold.ndim))
            stack = Stack(self.group, self.batch.mask, self.weights, Layout(values, view))
            self._start(stack, [{}], [values], self._grads)

    def gradients(self, copied: bool) -> Tensors:
        (rows,) = self._fed(copied) if len(self._rows) else self._grads
        settings: Any = {"is_coalesced": True, "check_invariants": False, "device": rows.device}
        return [torch.sparse_coo_tensor(self._indices, rows, self.tensors[0].shape, **settings)]

    def move_to_origin(self, needs_size: bool) -> None:
        if len(self._rows):
            super().move_to_origin(needs_size)

    def _write(self, seen: Tensor) -> None:
        self.tensors[0].index_copy_(0, self._rows, self._step.stack.split(seen)[0])

    def undo(self) -> None:
        if len(self._rows):
            super().undo()

    def settle(self, states: States) -> Summing[Any]:
        if not len(self._rows):
            return None
        (rows,) = self._step.values = [self.tensors[0].index_select(0, self._rows)]
        counts = yield from super().settle(states)
        if self._moves:
            self.tensors[0].index_copy_(0, self._rows, rows)
        return counts

    def _seen(self, tensor: Tensor) -> Tensor:
        return self._step.stack.see([tensor[self._rows]])

    def finish(self, states: States) -> None:
        (weight,), (table,) = self.weights, self.tensors
        if masters.has_master(weight):
            states[weight.param]["master"] = table
            rows = masters.rounded_rows(weight, table[self._rows])
            weight.param.index_copy_(0, self._rows, rows)
        weight.mark_checked()


class FusedLoan(Loan):
    batch: Fused

    def _begin(self, states: States) -> None:
        batch, self._has_masters = self.batch, masters.has_master(self.weights[0])
        self.tensors = batch.params
        if self._has_masters:
            kept = batch.readable(
                batch.stored(masters.values_of(self.weights, self._states(states)))
            )
            self.tensors = [w.like_param(x) for w, x in zip(self.weights, kept, strict=True)]
        self._values = batch.stored(self.tensors)
        self._grads = self._effective(batch.gradients(), self._values)
        if not batch.copies:
            batch.copies = _buffers_like(self._values)
        self._storage, last = batch.copies[0].untyped_storage(), batch.copies[-1]
        if not self._storage.size():
            self._storage.resize_((int(last.storage_offset()) + last.numel()) * last.itemsize)
        foreach.copy_(batch.copies, self._values)

    def gradients(self, copied: bool) -> Tensors:
        grads = self._grads
        if self.batch.stacks:
            fed = dict(zip(self.weights, grads, strict=True))
            values = dict(zip(self.weights, self._values, strict=True))
            for stack in self.batch.stacks:
                step = Step(stack, [{}], [values[weight] for weight in stack.weights])
                step.set_gradients([fed[weight] for weight in stack.weights])
                fed.update(zip(stack.weights, stack.split(step.riemannian_gradient), strict=True))
            grads = list(fed.values())
        grads = foreach.copies(grads) if copied else grads
        if grads is self._grads and self._values is self.tensors:
            return grads  # which are in the weights' memory order, and not sharded
        return self._like_params(grads, self._values)

    def undo(self) -> None:
        foreach.copy_(self._values, self.batch.copies)

    def settle(self, states: States) -> Summing[Any]:
        if not self._moves:
            return self.undo()
        lr = self.group.get("lr")
        rates = Rates(1.0 if lr is None else lr, self._decay)
        return (yield from self.batch.mask_step(self.tensors, self._grads, rates))

    def finish(self, states: States) -> None:
        if self._has_masters or not self._moves:
            extras: list[State] = [{} for _ in self.weights]
            masters.write_back(self.weights, self.tensors, extras, self._moves)
            self._add_to(states, extras)
        # An accelerator's allocator keeps the memory at hand, for the next forward pass to use. A
        # CPU's would give it back to the system, and every step would then fault its pages in.
        if self._storage.device.type != "cpu":
            self._storage.resize_(0)


def _buffers_like(tensors: Tensors) -> Tensors:
    """Return empty tensors in one block of memory, each aligned for a kernel's vector loads."""
    starts = [0, *itertools.accumulate(-(-tensor.numel() // 4) * 4 for tensor in tensors)]
    block = tensors[0].new_empty(starts[-1])
    return [block.as_strided(t.shape, t.stride(), k) for t, k in zip(tensors, starts, strict=False)]
