"""Adam's rule, `AdamW` and `AdamP`."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .._arguments import require
from ..batches import FusedChoice
from ..caution import Averages, MaskChoice, Rule, State
from ..manifolds import TangentSpace
from ..manifolds.linalg import from_real_view, real_view
from .rule_optimizer import RuleOptimizer, if_set, with_caution


@dataclass
class Adam(Rule):
    betas: tuple[float, float] = (0.9, 0.999)
    eps: float = 1e-8
    nesterov: bool = False
    amsgrad: bool = False

    is_entrywise = True

    def check(self) -> None:
        require(0 <= self.eps < math.inf, "eps", self.eps, "zero or positive")
        fits = len(self.betas) == 2 and 0 <= self.betas[0] < 1 and 0 <= self.betas[1] < 1
        require(fits, "betas", self.betas, "two numbers in [0, 1)")

    @property
    def buffers(self) -> tuple[str, ...]:  # type: ignore[override]
        return "exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * bool(self.amsgrad)

    def propose(self, space: TangentSpace, grad: Tensor, state: State) -> Tensor:
        beta1, beta2 = map(float, self.betas)
        mean = state["exp_avg"].lerp_(grad, 1 - beta1)
        mean = grad.lerp(mean, beta1) if self.nesterov else mean
        # As in torch, real and imaginary parts have second moments of their own.
        g, square = real_view(grad), real_view(state["exp_avg_sq"])
        square.mul_(beta2).addcmul_(g, g, value=1 - beta2)
        if self.amsgrad:
            square = real_view(state["max_exp_avg_sq"]).clamp_min_(square)
        bias1, bias2, root = 1 - beta1 ** state["step"], 1 - beta2 ** state["step"], square.sqrt()
        torch.add(bias1 * self.eps, root, alpha=bias1 / math.sqrt(bias2), out=root)
        update = from_real_view(torch.div(real_view(mean), root, out=root), grad)
        return space.adapted(update, state[self.buffers[-1]])

    def averages(self) -> Averages | None:
        beta1, beta2 = map(float, self.betas)
        carry, direct = (beta1, 1 - beta1) if self.nesterov else (1.0, 0.0)
        averages = Averages(beta1, 1 - beta1, carry, direct, beta2, float(self.eps))
        return None if self.amsgrad else averages


class AdamW(RuleOptimizer):
    """Cautious AdamW, fused: the same step as `Cautious(torch.optim.AdamW(...))`.

    On plain weights it is the paper's C-AdamW, and on `Sphere(radius=None)` with the "decay"
    retraction its SC-AdamW. It takes torch's arguments, and loads torch's state dicts.

    Args:
        mask: As for `CautiousManifold`, whose own mask wins. None gives plain AdamW.
        relative: On a set with a radius, make `lr` the step's length as a share of that radius,
            as in `Muon`. Other weights are stepped as usual.
        cautious_decay: Decay only the entries where the update and the weight have one sign.
        fused: False turns off the kernels.
        foreach: Ignored, as is `capturable`: a step that the Triton kernel takes can always be
            captured, with a tensor as its rate. `differentiable` must be False.
    """

    rule = Adam()

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: FusedChoice = None,
        mask: MaskChoice = "tangent",
        relative: bool = False,
        cautious_decay: bool = False,
    ) -> None:
        require(not differentiable, "differentiable", differentiable, "False")
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        options = {"amsgrad": amsgrad, "maximize": maximize, "mask": mask}
        options |= if_set(relative=relative, cautious_decay=cautious_decay)
        self._start(params, defaults | options, fused)


class AdamP(RuleOptimizer):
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
        fused: False turns off the kernels.
    """

    rule = Adam()
    _tests_invariance = True

    def __init__(
        self,
        params: Any,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        delta: float = 0.1,
        wd_ratio: float = 0.1,
        nesterov: bool = False,
        caution: bool | None = None,
        *,
        mask: MaskChoice = "tangent",
        keep_norm: bool = False,
        fused: FusedChoice = None,
    ) -> None:
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        test = {"delta": delta, "wd_ratio": wd_ratio, "keep_norm": keep_norm}
        options = {"nesterov": nesterov, "mask": with_caution(mask, caution)}
        self._start(params, defaults | options | test, fused)

    def _pack_state(self) -> dict[str, Any]:
        """timm's form has integers for the counts of steps."""
        packed = super()._pack_state()
        for key, state in packed["state"].items():
            if "step" in state:
                packed["state"][key] = state | {"step": int(state["step"])}
        return packed
