"""`Rule`: what proposes the update that the cautious step masks."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, NamedTuple

from torch import Tensor

from ..manifolds import TangentSpace

State = dict[str, Any]


class Averages(NamedTuple):
    """A rule in the terms that kernels know.

    m ← β₁·m + gain·g, and u = carry·m + direct·g. With a second buffer, v ← β₂·v + (1 − β₂)·g²,
    and u is divided by √v + eps, with Adam's corrections for bias.
    """

    beta1: float = 0.0
    gain: float = 0.0
    carry: float = 1.0
    direct: float = 0.0
    beta2: float = 0.0
    eps: float = 0.0


class Rule(ABC):
    """An update rule, for `RuleOptimizer`. Write `propose`, and name the `buffers` that it needs.

    If the rule is a dataclass, its fields become options of each parameter group, where schedulers
    and checkpoints find them. Each step uses a copy of the rule, so keep what changes in `state`.
    """

    buffers: tuple[str, ...] = ()
    """The names of the state's tensors that have the weight's shape, and start at zero."""
    is_entrywise: ClassVar[bool] = False
    """Whether each entry's update depends on that entry alone. Many weights are then stepped as one
    tensor, and shards are not gathered."""

    scalars: ClassVar[tuple[str, ...]] = ()
    """The names of the state's single numbers, which start at zero."""
    counts_steps: ClassVar[bool] = True

    @abstractmethod
    def propose(self, space: TangentSpace, grad: Tensor, state: State) -> Tensor:
        """Return what to subtract from the weight, before the mask and the learning rate.

        Args:
            space: The tangent space. `space.x` is the weight, as its manifold sees it.
            grad: The Riemannian gradient, in the coordinates of `space`. Do not change it.
            state: The `buffers`, to change or replace, and "step", which counts from 1. Unless the
                rule `is_entrywise`, anything else that it puts here is kept too.
        """

    def check(self) -> None:  # noqa: B027
        """Raise an error if an option is out of its range."""

    @property
    def decay_gain(self) -> float:
        """The factor on decoupled weight decay."""
        return 1.0

    def averages(self) -> Averages | None:
        """Describe the rule to the kernels, or return None if it is beyond them."""
        return None
