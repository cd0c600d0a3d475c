"""The step of `Cautious`, whose update is what the inner optimizer takes off the weights.

A batch is *lent* to that optimizer: its values are kept, the optimizer steps it in place, and the
cautious step then replaces the result.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._private import foreach
from ..batches import Batch, Fused, Stack, Tensors
from ..caution import Rule, State
from ..kernels.plan import Outcome, Rates
from ..manifolds import TangentSpace
from ..weights import masters
from ..weights.layouts import Layout, Summing, rows_view
from .checkpoints import SECOND_MOMENTS
from .step import Step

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
    """A batch, for as long as the inner optimizer has it.

    Args:
        decay: The decoupled weight decay, before the rate.
        coupled: The weight decay that is part of the gradient.

    Attributes:
        tensors: What the inner optimizer steps: the parameters, or their master copies.
    """

    def __init__(self, batch: Batch, states: States, decay: float, coupled: float) -> None:
        self.group, self.weights = batch.group, batch.weights
        self._states, self._decay = states, decay
        self.batch, self.tensors, self._values, grads = self._gather(batch)
        grads = foreach.neg(grads) if self.group.get("maximize") else grads
        self._grads = foreach.add(grads, self._values, alpha=coupled) if coupled else grads
        self._before = self._keep(self._values)
        self._step: Step | None = None
        self._origin: Tensor | None = None
        self._lr = lr = 1.0 if self.group.get("lr") is None else self.group["lr"]
        # Even at a rate of zero the step is undone: Rprop, for one, takes its step from its state.
        self._moves = (isinstance(lr, Tensor) and not lr.is_cpu) or bool(lr != 0)

    def _own_states(self) -> list[State]:
        # An entry in the optimizer's state would look like a started optimizer.
        return [self._states.get(weight.param, {}) for weight in self.weights]

    def _gather(self, batch: Batch) -> tuple[Batch, Tensors, Tensors, Tensors]:
        """Return the batch, the tensors for the optimizer, and the stored values and gradients."""
        tensors = batch.params
        if masters.has_master(self.weights[0]):
            kept = batch.readable(batch.stored(masters.values_of(self.weights, self._own_states())))
            tensors = [w.like_param(x) for w, x in zip(self.weights, kept, strict=True)]
        return batch, tensors, batch.stored(tensors), batch.gradients()

    def _keep(self, values: Tensors) -> Tensors:
        return self.batch.copy_of(values)

    def _begin_step(self) -> Step:
        """Return the torch step of a stack, which is built when it is first needed."""
        if self._step is None:
            assert isinstance(self.batch, Stack)
            self._step = Step(self.batch, self._own_states(), self._before)
            self._step.set_gradients(self._grads)
        return self._step

    def _riemannian_gradients(self) -> Tensors:
        if not isinstance(self.batch, Fused):
            step = None if self.weights[0].is_flat else self._begin_step()
            return self._grads if step is None else step.stack.split(step.riemannian_gradient)
        if not self.batch.stacks:
            return self._grads
        fed = dict(zip(self.weights, self._grads, strict=True))
        values = dict(zip(self.weights, self._before, strict=True))
        for stack in self.batch.stacks:
            step = Step(stack, [{}], [values[weight] for weight in stack.weights])
            step.set_gradients([fed[weight] for weight in stack.weights])
            fed.update(zip(stack.weights, stack.split(step.riemannian_gradient), strict=True))
        return list(fed.values())

    def gradients(self, copied: bool) -> Tensors:
        """Return the gradients to feed, which are `copied` if the optimizer may overwrite them."""
        grads = self._riemannian_gradients()
        grads = foreach.copies(grads) if copied else grads
        if isinstance(self.batch, Fused) and grads is self._grads and self._values is self.tensors:
            return grads  # which are in the weights' memory order, and not sharded
        # Fused optimizers read a weight and its gradient in one order.
        return [
            weight.like_param(g if g.stride() == x.stride() else torch.empty_like(x).copy_(g))
            for weight, g, x in zip(self.weights, grads, self._values, strict=True)
        ]

    def move_to_origin(self, needs_size: bool) -> None:
        """Under a metric, replace the values by zeros, since updates are in other coordinates.

        Subtracted from the weight itself, an update could be lost in rounding. A rule that may
        scale its step by the weight's size gets the frame's own scale in place of zeros.
        """
        if self.weights[0].under_a_metric:
            step = self._begin_step()
            self._origin = step.space.magnitudes * float(needs_size)
            self._write(step.stack.split(self._origin))

    def _write(self, values: Tensors) -> None:
        foreach.copy_(self._values, values)

    def undo(self) -> None:
        self._write(self._before)

    def settle(self) -> Summing[Outcome]:
        """Replace the inner optimizer's step by the cautious one."""
        if not self._moves:
            self.undo()
            return Outcome()
        if isinstance(self.batch, Fused):
            rates = Rates(self._lr, self._decay)
            return (yield from self.batch.mask_step(self._before, self.tensors, self._grads, rates))
        step = self._begin_step()
        origin = step.space.x if self._origin is None else self._origin
        rule = Stepped(origin, step.stack.see(self._values), self._second_moment())
        step.values = self._values
        displacement = yield from step.direction(step.propose(rule), -1.0)
        yield from step.move(displacement, self._decay and self._decay * float(self._lr))
        return step.outcome

    def _second_moment(self) -> Tensor | None:
        """Return it for a metric that has no frame, under which a weight steps alone."""
        state = {} if self.weights[0].manifold.has_frame else self._own_states()[0]
        found = next((state[key] for key in SECOND_MOMENTS if key in state), None)
        return None if found is None else self._begin_step().stack.see([self._part_of(found)])

    def _part_of(self, tensor: Tensor) -> Tensor:
        return tensor

    def finish(self) -> None:
        """Round master copies into their weights, and add them and any warm starts to the state."""
        self.batch.release_copies()
        if isinstance(self.batch, Fused) and self._moves and self.tensors is self.batch.params:
            return
        extras: list[State] = [{} for _ in self.weights]
        if (step := self._step) is None:
            masters.write_back(self.weights, self.tensors, extras, self._moves)
        else:
            step.values, step.states = self.tensors, extras
            step.finish(self._moves)
        for weight, extra in zip(self.weights, extras, strict=True):
            if extra:
                self._states[weight.param].update(extra)


class RowsLoan(Loan):
    """One table, of which only the rows that have a sparse gradient are read or written."""

    def _gather(self, batch: Batch) -> tuple[Batch, Tensors, Tensors, Tensors]:
        (weight,), (state,) = self.weights, self._own_states()
        assert weight.param.grad is not None
        grad = weight.param.grad.coalesce()
        self._indices = grad.indices()
        self._rows = self._indices[0]
        table = masters.value_at(weight, state, self._rows)
        values = table.index_select(0, self._rows)
        layout = Layout(values, rows_view(values.shape, weight.view.point(weight.manifold.ndim)))
        self._whole, rows = batch, Stack(batch.group, batch.mask, self.weights, layout)
        return rows, [table], [values], [grad.values().to(values.dtype).contiguous()]

    def _keep(self, values: Tensors) -> Tensors:
        return values  # which were copied out of the table

    def gradients(self, copied: bool) -> Tensors:
        (rows,) = self._riemannian_gradients() if len(self._rows) else self._grads
        settings: Any = {"is_coalesced": True, "check_invariants": False, "device": rows.device}
        rows = rows.clone() if copied else rows
        return [torch.sparse_coo_tensor(self._indices, rows, self.tensors[0].shape, **settings)]

    def _write(self, values: Tensors) -> None:
        self.tensors[0].index_copy_(0, self._rows, values[0])

    def settle(self) -> Summing[Outcome]:
        if not len(self._rows):
            return Outcome()
        self._values = [self._part_of(self.tensors[0])]
        if isinstance(self._whole, Fused) and self._moves:
            tensors = self._before[0], self._values[0], self._grads[0]
            outcome = yield from self._whole.mask_rows(*tensors, Rates(self._lr, self._decay))
        else:
            outcome = yield from super().settle()
        if self._moves:
            self._write(self._values)
        return outcome

    def _part_of(self, tensor: Tensor) -> Tensor:
        return tensor.index_select(0, self._rows)

    def finish(self) -> None:
        (weight,), (table,) = self.weights, self.tensors
        if masters.has_master(weight):
            self._states[weight.param]["master"] = table
            rows = masters.rounded_rows(weight, self._part_of(table))
            weight.param.index_copy_(0, self._rows, rows)
        weight.mark_checked()
