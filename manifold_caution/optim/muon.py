"""Muon's rule (Jordan and others, 2024), and `Muon`, which takes a whole model."""

import math
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._arguments import choose, require
from ..batches import Method, Stack
from ..caution import MaskChoice, Rule, State
from ..manifolds import TangentSpace
from ..manifolds.newton_schulz import orthogonalized
from ..manifolds.orthonormal import Orthonormal
from ..manifolds.spectral_steps import BallSteps
from ..weights.weight import Group, Weight
from .adam import Adam
from .rule_optimizer import RuleOptimizer, if_set
from .step import RelativeStep, Step

QUINTIC = 3.4445, -4.7750, 2.0315
"""Jordan's coefficients. They keep [0, 1.2] within itself, and diverge only beyond 1.26."""
ADAMW_BETAS, ADAMW_EPS = (0.9, 0.95), 1e-8
_GAINS = {
    "original": lambda rows, columns: math.sqrt(max(1, rows / columns)),
    "match_rms_adamw": lambda rows, columns: 0.2 * math.sqrt(max(rows, columns)),
}


@dataclass
class Orthogonalized(Rule):
    """Momentum, with its singular values brought near 1."""

    momentum: float = 0.95
    nesterov: bool = True
    ns_coefficients: tuple[float, float, float] = QUINTIC
    eps: float = 1e-7
    ns_steps: int = 5
    adjust_lr_fn: str | None = None

    buffers = ("momentum_buffer",)
    counts_steps = False

    def check(self) -> None:
        require(0 <= self.momentum < 1, "momentum", self.momentum, "in [0, 1)")
        require(0 <= self.eps < math.inf, "eps", self.eps, "zero or positive")
        require(self.ns_steps in range(100), "ns_steps", self.ns_steps, "a count under 100")
        fits = _stays_bounded(tuple(self.ns_coefficients), int(self.ns_steps))
        expected = "three numbers whose quintic does not diverge on [0, 1]"
        require(fits, "ns_coefficients", self.ns_coefficients, expected)
        self._gain(1, 1)

    def _gain(self, rows: int, columns: int) -> float:
        return _GAINS[choose("adjust_lr_fn", self.adjust_lr_fn or "original", _GAINS)](
            rows, columns
        )

    def propose(self, space: TangentSpace, grad: Tensor, state: State) -> Tensor:
        update = state["momentum_buffer"].lerp_(grad, 1 - self.momentum)
        update = grad.lerp(update, self.momentum) if self.nesterov else update
        update = orthogonalized(update, self.ns_coefficients, int(self.ns_steps), self.eps)
        return torch.mul(update, self._gain(*grad.shape[-2:]), out=torch.empty_like(grad))


@cache
def _stays_bounded(coefficients: tuple[float, ...], steps: int) -> bool:
    if len(coefficients) != 3:
        return False
    (a, b, c), s = coefficients, np.linspace(0, 1, 1000)
    return all(abs(s := s * (a + s * s * (b + s * s * c))).max() < 10 for _ in range(steps))


class MuonStep(RelativeStep):
    def _sums_gradients(self) -> bool:
        return True

    def _retraction(self) -> str | None:
        """The polar one treats all columns alike, as the update does, and is made of products."""
        geometry = self.stack.manifold.geometry
        return "polar" if isinstance(geometry, Orthonormal) and not geometry.is_users else None

    def _covector(self) -> Tensor:
        """Orthogonal updates find a minimum at a tie without the costly gradient mapping."""
        space = self.space
        maps = isinstance(space, BallSteps) and space.retraction != "rescale"
        return space.project(self.grad) if maps else super()._covector()


class Muon(RuleOptimizer):
    """Muon for the matrices of a model, on their manifolds, and AdamW for the rest.

    It takes torch's arguments, and loads torch's state dicts. On a plain weight it is torch's Muon,
    which sees a convolution as one matrix. On a sphere, a ball, a spectral one or Stiefel, the
    direction is tangent and `lr` is the step's length as a share of the radius.

    Args:
        params: Parameters or groups, as usual, or a module, whose embeddings, gains and vectors
            then get AdamW. So does any weight of under two axes, and any group with
            `"use_muon": False`.
        lr: The rate. On a plain weight, `adjust_lr_fn` scales it.
        weight_decay: Decoupled, as in AdamW. It does not act on a manifold.
        ns_coefficients: Those of the quintic that each of the `ns_steps` applies to the singular
            values.
        adjust_lr_fn: "original" or None for √max(1, rows / columns), or "match_rms_adamw" for
            0.2·√max(rows, columns).
        mask: As for `CautiousManifold`, whose own mask wins. AdamW's weights get "tangent" in
            place of None, unless their group has `"use_muon": False` and a mask of its own.
        adamw_lr: AdamW's rate at the greatest `lr` so far, this one included. It follows `lr` in
            proportion. A group with `"use_muon": False` has it as an "lr" of its own.
        cautious_decay: Decay only the entries where the update and the weight have one sign.
    """

    rule = Orthogonalized()

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 0.02,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        ns_coefficients: tuple[float, float, float] = QUINTIC,
        eps: float = 1e-7,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        *,
        mask: MaskChoice = None,
        adamw_lr: float = 3e-4,
        cautious_decay: bool = False,
    ) -> None:
        require(0 <= adamw_lr < math.inf, "adamw_lr", adamw_lr, "zero or positive")
        defaults: Group = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "eps": eps}
        defaults |= {"nesterov": nesterov, "ns_coefficients": ns_coefficients, "ns_steps": ns_steps}
        defaults |= {"adjust_lr_fn": adjust_lr_fn, "mask": mask, "adamw_lr": adamw_lr}
        self._non_matrices = (
            _non_matrices(params) if isinstance(params, nn.Module) else set[Tensor]()
        )
        groups = params.named_parameters() if isinstance(params, nn.Module) else params
        self._start(groups, defaults | {"use_muon": True} | if_set(cautious_decay=cautious_decay))

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"_non_matrices": self._non_matrices}

    def add_param_group(self, param_group: Group) -> None:
        given = self.defaults | param_group
        if not given["use_muon"]:
            own = {"lr": given["adamw_lr"], "eps": ADAMW_EPS, "mask": given["mask"] or "tangent"}
            param_group.update(own | param_group)
        super().add_param_group(param_group)

    def _parse_group(self, group: Group) -> None:
        super()._parse_group(group)
        group["peak_lr"] = max(group.get("peak_lr", 0.0), float(group["lr"]))

    def _merge_options(self, saved: Group, current: Group) -> Group:
        if "ns_steps" not in saved:
            raise ValueError("The state dict is not Muon's, so its rates and moments do not apply.")
        return super()._merge_options({"peak_lr": saved.get("initial_lr", 0.0)} | saved, current)

    def _options(self, group: Group, weight: Weight) -> Group:
        is_matrix = len(weight.view.seen) >= 2 and weight.param not in self._non_matrices
        if is_matrix or not group["use_muon"]:
            return group
        lr = group["adamw_lr"] * (float(group["lr"]) / group["peak_lr"] if group["peak_lr"] else 1)
        return group | {
            "use_muon": False,
            "lr": lr,
            "eps": ADAMW_EPS,
            "mask": group["mask"] or "tangent",
        }

    def _rule(self, group: Group) -> Rule:
        if group["use_muon"]:
            return super()._rule(group)
        return Adam(group.get("betas", ADAMW_BETAS), group["eps"])

    def _method(self, group: Group) -> Method:
        if group["use_muon"]:
            return Method(takes_matrices=True)
        return super()._method(group)

    def _step_kind(self, group: Group, stack: Stack) -> type[Step]:
        return MuonStep if group["use_muon"] else super()._step_kind(group, stack)


def _non_matrices(model: nn.Module) -> set[Tensor]:
    """Return the tables whose rows are looked up, the gains, and the vectors of any shape."""
    kinds = nn.Embedding, nn.EmbeddingBag, nn.LayerNorm, nn.RMSNorm
    found = {p for m in model.modules() if isinstance(m, kinds) for p in m.parameters(False)}
    shaped = (p for p in model.parameters() if not nn.parameter.is_lazy(p))
    return found | {p for p in shaped if sum(side > 1 for side in p.shape) < 2}
