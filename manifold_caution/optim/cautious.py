"""`Cautious`: the cautious step around any torch optimizer."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from geoopt.optim.mixin import OptimMixin
from torch import Tensor
from torch.optim import Optimizer

from ..caution import Mask, parse_mask
from ..kernels import Counts, Fused, Rule, fused_step, plan
from .base import Closure, Group, ManifoldOptimizer
from .layout import is_sharded
from .migration import SECOND_MOMENTS
from .weight import Move, State, Weight

_DECOUPLED = (torch.optim.AdamW, torch.optim.Adafactor, torch.optim.Muon)
_SHARED_HOOKS = [
    f"_optimizer_{action}_{moment}_hooks"
    for action in ("state_dict", "load_state_dict")
    for moment in ("pre", "post")
]


def _onto_base(name: str) -> Any:
    """A property, because loading a state dict replaces these and an alias would go stale."""
    return property(
        lambda self: getattr(self.base, name), lambda self, value: setattr(self.base, name, value)
    )


class Cautious(ManifoldOptimizer):
    """Make any torch optimizer cautious, and keep its parameters on their manifolds.

    The optimizer is fed tangent gradients. The update that it proposes is masked, rescaled and
    retracted. Plain parameters get the ordinary cautious mask. `.grad` is left as it was.
    Decoupled weight decay stays outside the mask, and does nothing under a hard constraint;
    coupled decay is part of the gradient.

    Args:
        optimizer: The optimizer that proposes updates. Its groups and state are shared.
        mask: As for `CautiousManifold`, whose own mask wins. A group may have its own "mask".
        decoupled_weight_decay: Whether the optimizer shrinks weights (True) or adds their decay
            to the gradient (False). Needed only for one from outside torch that has a decay.
        fused: False turns off the CPU kernels, and "triton" adds those for CUDA.
    """

    param_groups = _onto_base("param_groups")
    state = _onto_base("state")
    defaults = _onto_base("defaults")

    def __init__(
        self,
        optimizer: Optimizer,
        mask: Mask = "tangent",
        *,
        decoupled_weight_decay: bool | None = None,
        fused: Fused = None,
    ) -> None:
        _check_wrappable(optimizer)
        self.base, self.fused, self._weights = optimizer, fused, {}
        self._decoupled, mask = decoupled_weight_decay, parse_mask(mask)
        before = [dict(group) for group in self.param_groups]
        try:
            for index, group in enumerate(self.param_groups):
                if group.get("mask", mask) is self.defaults.get("mask", mask):
                    group["mask"] = mask  # unless the group chose one of its own
                self._parse_group(group)
                self._admit(index)
        except Exception:
            for group, options in zip(self.param_groups, before, strict=True):
                group.clear()
                group.update(options)
            raise
        self.defaults["mask"] = mask
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {key: self.__dict__[key] for key in ("base", "fused", "_decoupled", "_weights")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self.__dict__.update({name: getattr(self.base, name) for name in _SHARED_HOOKS})

    def __repr__(self) -> str:
        return f"Cautious({self.base!r})"

    def add_param_group(self, param_group: Group) -> None:
        self.base.add_param_group(param_group)
        self._admit_last_group()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.base.zero_grad(set_to_none)

    def _pack_state(self) -> dict[str, Any]:
        return self.base.state_dict()

    def _unpack_state(self, state_dict: dict[str, Any]) -> None:
        self.base.load_state_dict(state_dict)

    def _parse_group(self, group: Group) -> None:
        super()._parse_group(group)
        if group.get("differentiable"):
            raise ValueError("A masked step has no useful derivative. Pass differentiable=False.")
        if group.get("weight_decay"):
            self._decouples(group)

    def _admit(self, index: int) -> None:
        couples_rows = isinstance(self.base, torch.optim.Muon | torch.optim.Adafactor)
        if couples_rows and any(map(is_sharded, self.param_groups[index]["params"])):
            raise TypeError(
                f"{type(self.base).__name__} does not work under FSDP2 inside Cautious: its "
                "update mixes the shards. Use DistributedDataParallel, or an elementwise optimizer."
            )
        super()._admit(index)

    def _decouples(self, group: Group) -> bool:
        if self._decoupled is not None:
            return self._decoupled
        if "decoupled_weight_decay" in group or isinstance(self.base, _DECOUPLED):
            return group.get("decoupled_weight_decay", True)
        if any(_is_torch_rule(kind) for kind in type(self.base).__mro__):
            return False
        raise ValueError(
            f"{type(self.base).__name__} has a weight decay, and may apply it in either way. "
            "Pass decoupled_weight_decay=True if it shrinks the weights, as AdamW does, or "
            "False if it adds to the gradient, as SGD does."
        )

    @torch._disable_dynamo
    def step(self, closure: Closure | None = None) -> Any:
        """Take one step, after calling `closure` if there is one, and return its loss."""
        loss = self._evaluate(closure)
        with self._full_precision():
            ready, curvatures = self._ready(), self._curvatures()
            curvatures.complete_gradients()
            trials = [self._trial(*entry) for entry in ready]
            try:
                with self._lent_to_base(trials):
                    self.base.step()
                found = [trial.finish(self.state, self.fused) for trial in trials]
            except BaseException:
                for trial in trials:
                    trial.undo()
                raise
            for trial in trials:
                trial.publish(self.state)
            self._follow(curvatures)
            self._counts = tuple(counts for counts in found if counts is not None)
        return loss

    def _trial(self, group: Group, weight: Weight, mask: Mask) -> "Trial":
        state = self.state.get(weight.param, {})  # an entry would look like a started optimizer
        value, grad = weight.value(state), weight.gradient()
        decay = float(group.get("weight_decay") or 0)
        if group.get("maximize"):
            grad = -grad
        if decay and not self._decouples(group):
            grad, decay = grad.add(value, alpha=decay), 0.0
        return Trial(weight, mask, state, value, grad, group.get("lr"), decay)

    @contextmanager
    def _lent_to_base(self, trials: list["Trial"]) -> Iterator[None]:
        """Show the base optimizer the trials' tensors and gradients, and no decay of its own."""
        keys = ("params", "weight_decay", "maximize")
        options = [{key: g[key] for key in keys if key in g} for g in self.param_groups]
        grads = [trial.weight.param.grad for trial in trials]
        masters = {t.weight.param: t.value for t in trials if t.value.dtype != t.weight.param.dtype}
        # Foreach Nesterov SGD overwrites the gradient, and an unknown optimizer may.
        nesterov = any(group.get("nesterov") for group in self.param_groups)
        overwrites = nesterov or not _is_torch_rule(type(self.base))
        needs_size = isinstance(self.base, torch.optim.Adafactor)
        needs_size |= not _is_torch_rule(type(self.base))
        try:
            self.base._keeps_constraints = True  # type: ignore[attr-defined]
            for group, saved in zip(self.param_groups, options, strict=True):
                group.update(
                    {key: False if key == "maximize" else 0.0 for key in saved if key != "params"}
                )
                if masters:
                    group["params"] = [masters.get(param, param) for param in saved["params"]]
            for trial in trials:
                fed = trial.tangent_gradient()
                trial.show_stand_in(needs_size)
                if isinstance(self.base, torch.optim.SparseAdam):
                    fed = fed.to_sparse(1)
                stepped = masters.get(trial.weight.param, trial.weight.param)
                stepped.grad = fed.clone() if overwrites else fed
            _rekey(self.state, masters)
            yield
        finally:
            del self.base._keeps_constraints  # type: ignore[attr-defined]
            _rekey(self.state, {master: param for param, master in masters.items()}, widen=False)
            for group, saved in zip(self.param_groups, options, strict=True):
                group.update(saved)
            for trial, grad in zip(trials, grads, strict=True):
                trial.value.grad, trial.weight.param.grad = None, grad


class Trial:
    """One weight while the base optimizer steps it: the update is what that takes off `value`."""

    def __init__(
        self,
        weight: Weight,
        mask: Mask,
        state: State,
        value: Tensor,
        grad: Tensor,
        lr: Any,
        decay: float,
    ) -> None:
        self.weight, self.mask, self.state, self.value, self.grad = weight, mask, state, value, grad
        self.before = self._shown = value.clone()
        self.moves = isinstance(lr, Tensor) or lr != 0
        self.decay = decay and decay * float(lr)
        self._move: Move | None = None

    @property
    def move(self) -> Move:
        if self._move is None:
            self._move = Move(self.weight, self.mask, self.state, self.before, self.grad)
        return self._move

    def tangent_gradient(self) -> Tensor:
        if self.weight.is_flat:
            return self.grad
        fed = self.move.tangent_gradient()
        # Fused optimizers read a gradient in the parameter's memory order.
        same = fed.stride() == self.value.stride()
        return fed if same else torch.empty_like(self.value).copy_(fed)

    def show_stand_in(self, needs_size: bool) -> None:
        """Under a metric, let the base optimizer step zeros, in whose rounding no update is lost.

        A rule that may scale its step by the weight's size is shown the frame's own scale.
        """
        if self.weight.under_a_metric:
            if needs_size:
                self._shown = self.move.layout.wrap(self.move.space.magnitudes)
            else:
                self._shown = torch.zeros_like(self.value)
            self.value.copy_(self._shown)

    def finish(self, states: dict[Tensor, State], fused: Fused) -> Counts | None:
        """Replace the base optimizer's step by the cautious one, and return the mask's counts."""
        if not self.moves:
            self.undo()  # Rprop, for one, takes its step from its state
            return None
        described = self.weight.plan(self.mask, 1.0, self.decay)
        if described is not None:
            tensors = [self.before, self.grad, self.value, self.value]
            counts = fused_step(tensors, Rule(plan.STEPPED), described, fused)
            if counts is not None:
                return None if self.mask is None else counts
        state = states.get(self.weight.param, {})
        second_moment = next((state[key] for key in SECOND_MOMENTS if key in state), None)
        direction = self.move.direction(self._shown - self.value, second_moment)
        self.value.copy_(self.move.arrival(-direction, self.decay))
        return self.move.step.counts

    def undo(self) -> None:
        self.value.copy_(self.before)

    def publish(self, states: dict[Tensor, State]) -> None:
        extras = {} if self._move is None else self._move.warm_starts
        self.weight.publish(self.value, extras, self.moves)
        if extras:
            states[self.weight.param].update(extras)


def _rekey(states: dict[Tensor, State], new_keys: dict[Tensor, Tensor], widen: bool = True) -> None:
    for old, new in new_keys.items():
        if old in states:
            state = states[new] = states.pop(old)
            # Adagrad makes its state when it is built, in the parameter's precision.
            for key, value in state.items() if widen else ():
                if isinstance(value, Tensor) and value.dtype == old.dtype:
                    state[key] = value.to(new.dtype)


def _is_torch_rule(kind: type) -> bool:
    return kind is not Optimizer and kind.__module__.startswith("torch.optim")


def _check_wrappable(optimizer: Any) -> None:
    kind = type(optimizer).__name__
    if not isinstance(optimizer, Optimizer):
        raise TypeError(
            f"Cautious takes an optimizer that is already built, not a {kind}. "
            "Write Cautious(torch.optim.Adam(model.parameters()))."
        )
    if isinstance(optimizer, torch.optim.LBFGS):
        raise TypeError(
            "LBFGS runs a search of its own, so its step cannot be masked. "
            'Use manifold_caution.minimize(..., method="lbfgs").'
        )
    if isinstance(optimizer, OptimMixin):
        raise TypeError(
            f"geoopt's {kind} retracts by itself. Wrap the torch optimizer that it is based on, "
            "as in Cautious(torch.optim.Adam(params)): that takes ManifoldParameters too."
        )
    if isinstance(optimizer, ManifoldOptimizer):
        raise TypeError(f"{kind} is cautious already. Use it as it is, and pass it the mask.")
