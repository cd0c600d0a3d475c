"""AdamW, AdamP and SGDP: each is a set of options and a rule for its update."""

from typing import Any

import torch

from .._arguments import require
from .._private import foreach as each
from ..caution import Mask
from ..kernels import Fused, Rule, plan
from .base import Group
from .fused import FusedOptimizer, with_caution
from .steps import State


class _Adam(FusedOptimizer):
    _buffer_names = ("exp_avg", "exp_avg_sq")

    def _parse_group(self, group: Group) -> None:
        super()._parse_group(group)
        betas = group["betas"]
        fits = len(betas) == 2 and all(0 <= beta < 1 for beta in betas)
        require(fits, "betas", betas, "two numbers in [0, 1)")

    def _count(self, states: list[State]) -> list[int]:
        for state in states:
            state["step"] = int(state.get("step", 0)) + 1
        return [state["step"] for state in states]

    def _rule(self, group: Group, count: int) -> tuple[Rule, float, float]:
        lr, (beta1, beta2) = float(group["lr"]), map(float, group["betas"])
        carry, direct = (beta1, 1 - beta1) if group.get("nesterov") else (1.0, 0.0)
        scale = (1 - beta2**count) ** -0.5
        rule = Rule(plan.ADAM, beta1, 1 - beta1, carry, direct, beta2, scale, float(group["eps"]))
        return rule, lr / (1 - beta1**count), lr * float(group["weight_decay"])


class AdamW(_Adam):
    """Cautious AdamW, fused: the same step as `Cautious(torch.optim.AdamW(...))`.

    On plain weights it is the paper's C-AdamW, and on `Sphere(radius=None)` with the "decay"
    retraction its SC-AdamW. It takes torch's arguments, and loads torch's state dicts.

    Args:
        mask: As for `CautiousManifold`, whose own mask wins. None gives plain AdamW.
        fused: False turns off the CPU kernels, and "triton" adds those for CUDA.
        foreach: Ignored. `capturable` and `differentiable` must be False.
    """

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: Fused = None,
        mask: Mask = "tangent",
    ) -> None:
        require(not capturable, "capturable", capturable, "False (steps are counted on the host)")
        require(not differentiable, "differentiable", differentiable, "False")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        options = {"amsgrad": amsgrad, "maximize": maximize, "fused": fused, "mask": mask}
        super().__init__(params, defaults | options)

    def _count(self, states: list[State]) -> list[int]:
        # torch's form, on the host so that reading it never waits for a device.
        for state in states:
            step = state.get("step", 0)
            if not (isinstance(step, torch.Tensor) and step.is_cpu and step.dtype is torch.float32):
                state["step"] = torch.tensor(float(step), dtype=torch.float32, device="cpu")
        if not (steps := [state["step"] for state in states]):
            return []
        each.add_(steps, torch.ones((), dtype=torch.float32, device="cpu"), alpha=1)
        return torch.stack(steps).long().tolist()


class AdamP(_Adam):
    """The paper's SC-AdamP: Adam with the cautious step on weights that are scale-invariant.

    Each step tests whether a weight's rows, or else the whole weight, are nearly orthogonal to the
    gradient, and if so treats them as spheres. Other plain weights get the ordinary cautious mask,
    and weights on manifolds get their manifold's. It takes timm's arguments, and loads timm's
    state dicts.

    Args:
        delta: The test passes if every cosine is below delta / √n, for n coordinates.
        wd_ratio: The share of `weight_decay` that scale-invariant weights get.
        caution: timm's flag. False is `mask=None`.
        mask: "tangent" is SC-AdamP (timm's "cadamp"), "ambient" is C-AdamP and None is AdamP.
            Any other mask of `CautiousManifold` works too.
        keep_norm: Restore the norm of scale-invariant weights after each step, in place of decay.
        fused: False turns off the CPU kernels, and "triton" adds those for CUDA.
    """

    _finds_invariance = True

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
        caution: bool | None = None,
        *,
        mask: Mask = "tangent",
        keep_norm: bool = False,
        fused: Fused = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        options = _projection_options(
            delta, wd_ratio, with_caution(mask, caution), keep_norm, fused
        )
        super().__init__(params, {**defaults, "nesterov": nesterov, **options})


class SGDP(FusedOptimizer):
    """SGD with momentum, and `AdamP`'s test for scale-invariant weights.

    It takes timm's arguments, and loads timm's state dicts. The others are as for `AdamP`.
    """

    _buffer_names = ("momentum",)
    _finds_invariance = True

    def __init__(
        self,
        params: Any,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        eps: float = 1e-8,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        caution: bool | None = None,
        *,
        mask: Mask = "tangent",
        keep_norm: bool = False,
        fused: Fused = None,
    ) -> None:
        defaults = {"lr": lr, "momentum": momentum, "dampening": dampening, "eps": eps}
        defaults |= {"weight_decay": weight_decay, "nesterov": nesterov}
        options = _projection_options(
            delta, wd_ratio, with_caution(mask, caution), keep_norm, fused
        )
        super().__init__(params, defaults | options)

    def _parse_group(self, group: Group) -> None:
        super()._parse_group(group)
        require(0 <= group["momentum"] < 1, "momentum", group["momentum"], "in [0, 1)")
        require(0 <= group["dampening"] <= 1, "dampening", group["dampening"], "in [0, 1]")

    def _rule(self, group: Group, count: int) -> tuple[Rule, float, float]:
        lr, momentum = float(group["lr"]), float(group["momentum"])
        carry, direct = (momentum, 1.0) if group["nesterov"] else (1.0, 0.0)
        rule = Rule(plan.MOMENTUM, momentum, 1.0 - group["dampening"], carry, direct)
        # Decay that went through the momentum would be 1 / (1 − momentum) times as strong.
        return rule, lr, lr * float(group["weight_decay"]) / (1 - momentum)


def _projection_options(
    delta: float, wd_ratio: float, mask: Mask, keep_norm: bool, fused: Fused
) -> Group:
    return {
        "delta": delta,
        "wd_ratio": wd_ratio,
        "mask": mask,
        "keep_norm": keep_norm,
        "fused": fused,
    }
