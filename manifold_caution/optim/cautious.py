"""`Cautious`: the cautious step around any torch optimizer."""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import torch
from geoopt.optim.mixin import OptimMixin
from torch import Tensor
from torch.optim import Optimizer

from .._private import has_hooks, share_hooks, step_without_hooks
from ..batches import Batch, FusedChoice, Method, parse_fused
from ..batches.trial import LR
from ..caution import TANGENT, MaskChoice, parse_mask
from ..kernels import plan
from ..weights.layouts import is_sharded
from ..weights.weight import Group
from .base import ManifoldOptimizer
from .combined import Combined
from .inner import is_torch_rule, prepared
from .step import Outcomes, run_steps
from .wrapped import Loan, RowsLoan

_DECOUPLED = (torch.optim.AdamW, torch.optim.Adafactor, torch.optim.Muon)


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
        optimizer: The optimizer that proposes updates. Its groups and state are shared. A list
            of them becomes one optimizer, with all their groups in order.
        mask: As for `CautiousManifold`, whose own mask wins. A group may have its own "mask".
        decoupled_weight_decay: Whether the optimizer shrinks weights (True) or adds their decay
            to the gradient (False). Needed only for one from outside torch that has a decay.
        fused: False turns off the kernels.
    """

    param_groups = _onto_base("param_groups")
    state = _onto_base("state")
    defaults = _onto_base("defaults")

    def __init__(
        self,
        optimizer: Optimizer | Sequence[Optimizer],
        mask: MaskChoice = "tangent",
        *,
        decoupled_weight_decay: bool | None = None,
        fused: FusedChoice = None,
    ) -> None:
        members: Any = optimizer if isinstance(optimizer, list | tuple) else [optimizer]
        if not members:
            raise ValueError("The list of optimizers is empty.")
        for member in members:
            _check_wrappable(member)
        self.fused, self._weights = parse_fused(fused), {}
        self.base: Optimizer = members[0] if len(members) == 1 else Combined(members)
        self._decoupled, mask = decoupled_weight_decay, (parse_mask(mask) or TANGENT).choice
        before = [dict(group) for group in self.param_groups]
        try:
            for index, group in enumerate(self.param_groups):
                if group.get("mask", mask) is self._owner(group).defaults.get("mask", mask):
                    group["mask"] = mask  # unless the group chose one of its own
                self._parse_group(group)
                self._register_group(index)
        except Exception:
            for group, options in zip(self.param_groups, before, strict=True):
                group.clear()
                group.update(options)
            raise
        for member in (self.base, *members):
            member.defaults["mask"] = mask
        self.__setstate__({})

    def __getstate__(self) -> dict[str, Any]:
        return {key: self.__dict__[key] for key in ("base", "fused", "_decoupled", "_weights")}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        share_hooks(self.base, self)

    def __repr__(self) -> str:
        return f"Cautious({self.base!r})"

    @property
    def _members(self) -> list[Optimizer]:
        return self.base.members if isinstance(self.base, Combined) else [self.base]

    def _owner(self, group: Group) -> Optimizer:
        """Return the optimizer that has this group's parameters."""
        found = (m for m in self._members for g in m.param_groups if g["params"] is group["params"])
        return next(found, self._members[-1])

    def _remove_last_group(self) -> Group:
        return self._members[-1].param_groups.pop()

    def add_param_group(self, param_group: Group) -> None:
        """Add a group. If there are several optimizers, it goes to the last."""
        self.base.add_param_group(param_group)
        self._register_last_group()

    def zero_grad(self, set_to_none: bool = True) -> None:
        self.base.zero_grad(set_to_none)

    def _pack_state(self) -> dict[str, Any]:
        return self.base.state_dict()

    def _unpack_state(self, state_dict: dict[str, Any]) -> None:
        self.base.load_state_dict(state_dict)

    def _merge_options(self, saved: Group, current: Group) -> Group:
        # With the present parameters in it, the group's optimizer can be found.
        merged = super()._merge_options(saved | {"params": current["params"]}, current)
        return merged | {"params": saved["params"]}

    def _parse_group(self, group: Group) -> None:
        super()._parse_group(group)
        if group.get("differentiable"):
            raise ValueError("A masked step has no useful derivative. Pass differentiable=False.")
        if group.get("weight_decay"):
            self._decouples(group)

    def _register_group(self, index: int) -> None:
        group = self.param_groups[index]
        owner = self._owner(group)
        couples_rows = isinstance(owner, torch.optim.Muon | torch.optim.Adafactor)
        if couples_rows and any(map(is_sharded, group["params"])):
            raise TypeError(
                f"{type(owner).__name__} does not work under FSDP2 inside Cautious: its "
                "update mixes the shards. Use DistributedDataParallel, or an elementwise optimizer."
            )
        super()._register_group(index)
        if isinstance(owner, torch.optim.Muon):
            for weight in map(self._weights.__getitem__, group["params"]):
                if weight.param.ndim == 3 and weight.is_flat and weight.constraint is None:
                    raise ValueError(
                        f"{weight.name} may be a stack of matrices or a convolution, which Muon "
                        "steps differently. Say which, with constrain(module, name, Euclidean(), "
                        "view=...) and either lambda w: w or lambda w: w.flatten(1)."
                    )

    def _decouples(self, group: Group) -> bool:
        # Among several optimizers, the flag is for those that cannot speak for themselves.
        is_known = len(self._members) > 1 and is_torch_rule(type(self._owner(group)))
        if self._decoupled is not None and not is_known:
            return self._decoupled
        owner = self._owner(group)
        if "decoupled_weight_decay" in group or isinstance(owner, _DECOUPLED):
            return group.get("decoupled_weight_decay", True)
        if any(is_torch_rule(kind) for kind in type(owner).__mro__):
            return False
        raise ValueError(
            f"{type(owner).__name__} has a weight decay, and may apply it in either way. "
            "Pass decoupled_weight_decay=True if it shrinks the weights, as AdamW does, or "
            "False if it adds to the gradient, as SGD does."
        )

    def _method(self, group: Group) -> Method:
        # Under these, a row with no gradient stays as it is, state and all.
        kind = type(self._owner(group))
        is_plain_sgd = kind is torch.optim.SGD and not (group["momentum"] or group.get("fused"))
        by_rows = (is_plain_sgd or kind is torch.optim.SparseAdam) and not group.get("weight_decay")
        return Method(plan.STEPPED, self.fused, takes_sparse_rows=by_rows)

    def _twin(self, group: Group, param: Tensor, fused: bool) -> ManifoldOptimizer:
        inner = torch.optim.AdamW([param], LR, eps=1e-3, weight_decay=0.1)
        return Cautious(inner, group["mask"], fused=fused and self.fused)

    def _step_batches(self, batches: list[Batch]) -> Outcomes:
        loans = list(map(self._lend, batches))
        try:
            with ExitStack() as stack:
                for member in self._members:
                    own = {id(group) for group in member.param_groups}
                    stack.enter_context(prepared(member, [x for x in loans if id(x.group) in own]))
                step_without_hooks(self.base)
            outcomes = run_steps((loan.batch, loan.settle()) for loan in loans)
        except BaseException:
            for loan in loans:
                loan.undo()
            raise
        for loan in loans:
            loan.finish()
        return outcomes

    def _lend(self, batch: Batch) -> Loan:
        group, decay = batch.group, self._decay(batch)
        decays = (0.0, decay) if decay and not self._decouples(group) else (decay, 0.0)
        by_rows = self._method(group).takes_rows_of(batch.weights[0])
        return (RowsLoan if by_rows else Loan)(batch, self.state, *decays)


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
    if not has_hooks(optimizer):
        raise TypeError(
            f"{kind} only wraps another optimizer. Put Cautious inside it, as in "
            f"{kind}(Cautious(optimizer)). If it moves constrained weights itself, call "
            "manifold_caution.project(model) after each step."
        )
