"""One weight during a step of Atlas, which may have to be undone."""

from torch import Tensor

from ..atlas import cascade
from ..caution import CautiousStep, Mask
from ..weights import masters
from ..weights.weight import Weight
from .base import Group
from .steps import Move, State


class Member:
    """One weight during a step. The model can be shown other values, until one is committed."""

    def __init__(
        self, states: dict[Tensor, State], group: Group, weight: Weight, mask: Mask
    ) -> None:
        self.group, self.weight, self._states = group, weight, states
        self._state, self.layout = states.get(weight.param, {}), weight.layout(mask)
        self._original = weight.param.detach().clone()
        value = masters.value_of(weight, self._state)
        self.before = self._original if value.dtype == self._original.dtype else value
        self._shown: Tensor | None = None
        self._fresh = {} if "exp_avg" in self._state else cascade.first_moments(self.before)
        if group["lookahead"] and "slow" not in self._state:
            self._fresh["slow"] = self.before.clone()
        self.move = Move(weight, self.layout, mask, [self._state], [self.before], [self.before])

    @property
    def step(self) -> CautiousStep:
        return self.move.step

    @property
    def value(self) -> Tensor:
        """What the model is shown, in the working dtype."""
        return self.before if self._shown is None else self._shown

    def moment(self, name: str) -> Tensor:
        value = self._fresh[name] if name in self._fresh else self._state[name]
        return self.layout.unwrap(value) if value.ndim else value

    def slot(self) -> cascade.Slot:
        grad = self.layout.unwrap(self.weight.gradient())
        moments = {name: self.moment(name) for name in cascade.MOMENTS}
        return cascade.Slot(self.step, grad, moments, float(self.group["lr"]))

    def show(self, value: Tensor | None) -> None:
        """Put a value in the parameter, or with None its original one."""
        if value is not None or self._shown is not None:
            shown = self._original if value is None else masters.rounded(self.weight, value)
            self.weight.param.detach().copy_(shown)
            self.weight.mark_checked()
        self._shown = value

    def advance(self, displacement: Tensor, share: float) -> None:
        if lr := float(self.group["lr"]):
            self.show(self.move.retracted(displacement, share * lr * self.group["weight_decay"])[0])

    def look_ahead(self, alpha: float) -> Tensor:
        """Move back towards the slow weights, and return the new ones."""
        fast = self.layout.unwrap(self.value)
        space, slow = (
            self.weight.manifold.at(fast, None, self.move.space.memory),
            self.moment("slow"),
        )
        if self.weight.manifold_parameters:
            slow = self.weight.manifold.projx(slow)  # the manifold may have changed since
        slow = self.move.keep_padding(space.towards(slow, 1 - alpha))
        self.show(self.layout.wrap(slow))
        return slow.clone()

    def commit(self, moments: cascade.Moments, moved: bool) -> None:
        """Keep the value that is shown and these moments, or else go back."""
        if not moved:
            self.show(None)
        state = self._states[self.weight.param]
        state.update(self._fresh)
        for name, value in moments.items():
            state[name] = self.layout.wrap(value) if value.ndim else value
        if moved or self._fresh:
            state.update(self.move.warm_starts()[0])
        masters.publish([self.weight], [self.value], [state], moved=False)
        self._shown = None
