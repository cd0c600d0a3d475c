"""The `WeightStep` of Atlas, which may have to be undone."""

from torch import Tensor

from ..atlas import cascade
from ..caution import Mask
from ..weights import masters
from ..weights.weight import Weight
from .base import Group
from .steps import State
from .weight_step import WeightStep


class AtlasStep(WeightStep):
    """One weight's step. The parameter takes trial values, until one of them is committed."""

    def __init__(
        self, states: dict[Tensor, State], group: Group, weight: Weight, mask: Mask
    ) -> None:
        self.group, self._all_states, self._state = group, states, states.get(weight.param, {})
        self._original = weight.param.detach().clone()
        value = masters.value_of(weight, self._state)
        before = self._original if value.dtype == self._original.dtype else value
        # There is no gradient until the closure has run.
        super().__init__([weight], weight.layout(mask), mask, [self._state], [before], grads=())
        self._space = self.space  # now, before a trial value changes a learnable curvature
        self._trial: Tensor | None = None
        self._fresh = {} if "exp_avg" in self._state else cascade.first_moments(before)
        """The state to add, if this is the weight's first step."""
        if group["lookahead"] and "slow" not in self._state:
            self._fresh["slow"] = before.clone()

    @property
    def value(self) -> Tensor:
        """The parameter's present value, in the working dtype."""
        return self.before[0] if self._trial is None else self._trial

    def moment(self, name: str) -> Tensor:
        value = self._fresh[name] if name in self._fresh else self._state[name]
        return self.layout.unwrap(value) if value.ndim else value

    def inputs(self) -> cascade.Inputs:
        grad = self.layout.unwrap(self.weight.gradient())
        moments = {name: self.moment(name) for name in cascade.MOMENTS}
        return cascade.Inputs(self.cautious, grad, moments, float(self.group["lr"]))

    def try_value(self, value: Tensor) -> None:
        self._write(masters.rounded(self.weight, value))
        self._trial = value

    def undo(self) -> None:
        if self._trial is not None:
            self._write(self._original)
        self._trial = None

    def _write(self, value: Tensor) -> None:
        self.weight.param.detach().copy_(value)
        self.weight.mark_checked()

    def advance(self, displacement: Tensor, share: float) -> None:
        if lr := float(self.group["lr"]):
            self.try_value(self.retracted(displacement, share * lr * self.group["weight_decay"])[0])

    def look_ahead(self, alpha: float) -> Tensor:
        """Move back towards the slow weights, and return the new ones."""
        fast = self.layout.unwrap(self.value)
        space, slow = self.weight.manifold.at(fast, None, self.space.memory), self.moment("slow")
        if self.weight.manifold_parameters:
            slow = self.weight.manifold.projx(slow)  # the manifold may have changed since
        slow = self.keep_padding(space.towards(slow, 1 - alpha))
        self.try_value(self.layout.wrap(slow))
        return slow.clone()

    def commit(self, moments: cascade.Moments, moved: bool) -> None:
        """Keep the trial value and these moments, or else go back."""
        if not moved:
            self.undo()
        state = self._all_states[self.weight.param]
        state.update(self._fresh)
        for name, value in moments.items():
            state[name] = self.layout.wrap(value) if value.ndim else value
        if moved or self._fresh:
            state.update(self.warm_starts()[0])
        masters.write_back([self.weight], [self.value], [state], moved=False)
        self._trial = None
