"""The rule of SGD with momentum, and `SGDP`."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from .._arguments import require
from ..batches import FusedChoice
from ..caution import Averages, MaskChoice, Rule, State
from ..manifolds import TangentSpace
from .rule_optimizer import RuleOptimizer, with_caution


@dataclass
class Momentum(Rule):
    momentum: float = 0.0
    dampening: float = 0.0
    nesterov: bool = False

    buffers = ("momentum",)
    is_entrywise, counts_steps = True, False

    def check(self) -> None:
        require(0 <= self.momentum < 1, "momentum", self.momentum, "in [0, 1)")
        require(0 <= self.dampening <= 1, "dampening", self.dampening, "in [0, 1]")

    def propose(self, space: TangentSpace, grad: Tensor, state: State) -> Tensor:
        velocity = state["momentum"].mul_(self.momentum).add_(grad, alpha=1 - self.dampening)
        return grad.add(velocity, alpha=self.momentum) if self.nesterov else velocity

    @property
    def decay_gain(self) -> float:
        """As in timm, the decay is as strong as one that goes through the momentum."""
        return 1 / (1 - float(self.momentum))

    def averages(self) -> Averages:
        momentum = float(self.momentum)
        carry, direct = (momentum, 1.0) if self.nesterov else (1.0, 0.0)
        return Averages(momentum, 1.0 - self.dampening, carry, direct)


class SGDP(RuleOptimizer):
    """SGD with momentum, and `AdamP`'s test for scale-invariant weights.

    It takes timm's arguments, and loads timm's state dicts. The others are as for `AdamP`.
    """

    rule = Momentum()
    _tests_invariance = True

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        eps: float = 1e-8,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        caution: bool | None = None,
        *,
        mask: MaskChoice = "tangent",
        keep_norm: bool = False,
        fused: FusedChoice = None,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "eps": eps}
        defaults |= {"weight_decay": weight_decay, "nesterov": nesterov}
        test = {"delta": delta, "wd_ratio": wd_ratio, "keep_norm": keep_norm}
        self._start(params, defaults | test | {"mask": with_caution(mask, caution)}, fused)
