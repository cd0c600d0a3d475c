"""The `WeightStep` of `Cautious`, whose update is what the inner optimizer takes off the weight."""

from typing import Any

import torch
from torch import Tensor

from .._private import foreach
from ..caution import Mask
from ..kernels import Fused, Rule, plan
from ..weights import masters
from ..weights.layouts import Layout, rows_view
from ..weights.weight import Weight
from .migration import SECOND_MOMENTS
from .plans import step_in_kernels
from .steps import State, StepGenerator, Tensors, flat_step, takes_flat_step
from .weight_step import WeightStep

Gathered = tuple[Layout, Tensors, Tensors, Tensors]
"""A layout, the tensors for the inner optimizer, and the stored values and gradients."""


class WrappedStep(WeightStep):
    """Keeps the values of some like weights, while the inner optimizer steps them in place.

    Args:
        decay: The decoupled weight decay, before the rate.
        coupled: The weight decay that is part of the gradient.

    Attributes:
        tensors: What the inner optimizer steps: the parameters, or their master copies.
    """

    def __init__(
        self,
        group: dict[str, Any],
        weights: list[Weight],
        mask: Mask,
        states: list[State],
        decay: float,
        coupled: float,
    ) -> None:
        layout, self.tensors, self._values, grads = self._gather(weights, mask, states)
        grads = foreach.neg(grads) if group.get("maximize") else grads
        grads = foreach.add(grads, self._values, alpha=coupled) if coupled else grads
        super().__init__(weights, layout, mask, states, foreach.copies(self._values), grads)
        self.group = group
        self._origins = self.before
        """The values from which the inner optimizer steps."""
        lr = group.get("lr")
        self._moves = isinstance(lr, Tensor) or lr != 0
        self._decay = decay and decay * float(group["lr"])

    def _gather(self, weights: list[Weight], mask: Mask, states: list[State]) -> Gathered:
        layout, tensors = weights[0].layout(mask), masters.values_of(weights, states)
        grads = list(map(layout.stored, masters.gradients_of(weights)))
        return layout, tensors, list(map(layout.stored, tensors)), grads

    def gradients(self, copied: bool) -> list[Tensor]:
        """Return the gradients to feed, which are `copied` if the optimizer may overwrite them."""
        grads = self.tangent_gradients()
        grads = foreach.copies(grads) if copied else grads
        fed = []
        for weight, value, grad in zip(self.weights, self._values, grads, strict=True):
            if grad.stride() != value.stride():  # fused optimizers read both in one order
                grad = torch.empty_like(value).copy_(grad)
            fed.append(weight.like_param(grad))
        return fed

    def move_to_origin(self, needs_size: bool) -> None:
        """Under a metric, replace the values by zeros, since updates are in other coordinates.

        Subtracted from the weight itself, an update could be lost in rounding. A rule that may
        scale its step by the weight's size gets the frame's own scale in place of zeros.
        """
        if self.weight.under_a_metric:
            sizes = self.space.magnitudes
            self._origins = self.stack.store(sizes if needs_size else torch.zeros_like(sizes))
            self._write(self._origins)

    def _write(self, values: Tensors) -> None:
        foreach.copy_(self._values, values)

    def undo(self) -> None:
        self._write(self.before)

    def finish(self, states: dict[Tensor, State], fused: Fused) -> StepGenerator:
        """Replace the inner optimizer's step by the cautious one."""
        if not self._moves:
            self.undo()  # even at a rate of zero: Rprop, for one, takes its step from its state
            return None
        first, values = self.weights[0], self._values
        rows = list(zip(self.before, self.grads, values, values, strict=True))
        rule = Rule(plan.STEPPED)
        done, counts = step_in_kernels(
            first, self.mask, rows, rule, 1.0, self._decay, fused, view=self.layout.view
        )
        if done:
            return None if self.mask is None else counts
        updates = foreach.sub(self._origins, values)
        if takes_flat_step(first, self.mask):
            foreach.copy_(values, self.before)
            return (yield from flat_step(values, updates, self.grads, self.mask, 1.0, self._decay))
        direction = self.direction(updates, self._second_moments(states.get(first.param, {})))
        return (yield from self.take(values, direction, 1.0, self._decay))

    def _second_moments(self, state: State) -> Tensors | None:
        """Return them for a metric that has no frame, under which a weight steps alone."""
        if self.weight.manifold.has_frame:
            return None
        return next(
            ([self.layout.stored(state[key])] for key in SECOND_MOMENTS if key in state), None
        )

    def write_back(self, states: dict[Tensor, State]) -> None:
        extras = self.warm_starts()
        masters.write_back(self.weights, list(self.tensors), extras, self._moves)
        for weight, extra in zip(self.weights, extras, strict=True):
            if extra:
                states[weight.param].update(extra)


class SparseStep(WrappedStep):
    """One table, of which only the rows that have a gradient are read or written."""

    @staticmethod
    def suits(weight: Weight) -> bool:
        grad = weight.param.grad
        by_rows = grad is not None and grad.is_sparse and grad.sparse_dim() == 1
        return by_rows and weight.has_separate_rows and not weight.curvatures

    def _gather(self, weights: list[Weight], mask: Mask, states: list[State]) -> Gathered:
        (weight,), (state,) = weights, states
        assert weight.param.grad is not None
        grad = weight.param.grad.coalesce()
        self._indices = grad.indices()
        self._rows = self._indices[0]
        self._table = masters.value_at(weight, state, self._rows)
        values = self._table.index_select(0, self._rows)
        view = rows_view(values.shape, weight.view.point(weight.manifold.ndim))
        return Layout(values, view), [self._table], [values], [grad.values().to(values.dtype)]

    def gradients(self, copied: bool) -> list[Tensor]:
        (rows,) = self.tangent_gradients() if len(self._rows) else self.grads
        settings: Any = {"is_coalesced": True, "check_invariants": False, "device": rows.device}
        return [
            torch.sparse_coo_tensor(
                self._indices, rows.clone() if copied else rows, self._table.shape, **settings
            )
        ]

    def _write(self, values: Tensors) -> None:
        self._table.index_copy_(0, self._rows, values[0])

    def finish(self, states: dict[Tensor, State], fused: Fused) -> StepGenerator:
        if not len(self._rows):
            return None
        self._values = [self._table.index_select(0, self._rows)]
        counts = yield from super().finish(states, fused)
        if self._moves:
            self._write(self._values)
        return counts

    def _second_moments(self, state: State) -> Tensors | None:
        whole = super()._second_moments(state)
        return whole and [whole[0][self._rows]]

    def write_back(self, states: dict[Tensor, State]) -> None:
        (weight,) = self.weights
        if masters.has_master(weight):
            states[weight.param]["master"] = self._table
            rows = masters.rounded_rows(weight, self._table[self._rows])
            weight.param.index_copy_(0, self._rows, rows)
        weight.mark_checked()
