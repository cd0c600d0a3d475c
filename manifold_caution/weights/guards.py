"""Two hooks that keep a constraint from being lost in silence. They exist only while one does."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch
from geoopt import ManifoldParameter
from geoopt.optim.mixin import OptimMixin
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._private import flattened_modules, is_flattened, not_compiled, own_parameters
from .layouts import is_dense, is_sharded
from .records import ATTRIBUTE, Constraint, anchored, registry

_FLAT_COPY = (
    "A flat copy cannot keep a constraint. Give the optimizer the weight itself, as "
    "DistributedDataParallel and FSDP2's fully_shard do."
)


def _record_tie(module: nn.Module, name: str, param: Tensor | None) -> None:
    """Record its constraint on a module that is given a constrained weight."""
    own = vars(module).get(ATTRIBUTE, {}).get(name)
    if param is None:
        return
    record = anchored(param)
    if record is None and own is None and own_parameters(module).get(name) is not None:
        record = registry.by_tensor().get(id(param), [None])[0]  # `to_empty` drops the anchors
    if record is None:
        if own is not None:
            own.anchor_to(param)
    elif own is None or (own is not record and not own.is_named):
        record.extend_to(module, name, param)


@not_compiled
def _refuse_bare_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    # A wrapper, such as ZeroRedundancyOptimizer, leaves the step to an optimizer that it holds.
    held = (v for v in vars(optimizer).values() if isinstance(v, torch.optim.Optimizer))
    if any(getattr(each, "_keeps_constraints", False) for each in (optimizer, *held)):
        return
    params = [param for group in optimizer.param_groups for param in group["params"]]
    constrained = registry.by_tensor()
    moving = [param for param in params if param.requires_grad or param.grad is not None]
    # geoopt's optimizers read a ManifoldParameter's own manifold.
    is_geoopts = isinstance(optimizer, OptimMixin)
    unseen = (p for p in moving if not (is_geoopts and isinstance(p, ManifoldParameter)))
    for record in (constrained[id(param)][0] for param in unseen if id(param) in constrained):
        cure = "Wrap the optimizer, as in manifold_caution.Cautious(optimizer), or use"
        if is_geoopts or isinstance(optimizer, torch.optim.LBFGS):  # which Cautious refuses
            cure = "Use manifold_caution.Cautious(torch.optim.Adam(params)), or"
        raise RuntimeError(
            f"{record} is constrained to {record.manifold!r}, and {type(optimizer).__name__} would "
            f"take it off. {cure} manifold_caution.AdamW."
        )
    refuse_hidden_weights(moving, constrained)


def refuse_hidden_weights(
    params: Iterable[Tensor], constrained: dict[int, list[Constraint]]
) -> None:
    """Raise an error if stepping one of `params` would move a constrained weight that it hides."""
    spans = defaultdict(list)
    for first, *_ in constrained.values():
        if span := _memory_of(first.tensor):
            spans[span[0]].append((span[1], first))
    for param in params if constrained or registry.records else ():
        hidden = [
            vars(module).get(ATTRIBUTE, {}).get(name) for module, name in flattened_modules(param)
        ]
        if id(param) in constrained:
            hidden += constrained[id(param)] * is_flattened(param)
        elif (span := _memory_of(param)) and param.requires_grad:
            own = span[1]
            hidden += [
                r for s, r in spans.get(span[0], ()) if s.start < own.stop and own.start < s.stop
            ]
        for record in filter(None, hidden):
            raise RuntimeError(
                f"{record} is constrained to {record.manifold!r}, but the optimizer would step it "
                f"through another tensor, of shape {tuple(param.shape)}. {_FLAT_COPY}"
            )


def swapped_error(name: str, manifold: Any) -> RuntimeError:
    return RuntimeError(
        f"{name} is on {manifold!r}, and another tensor has taken its place in the optimizer's "
        f"param_groups. {_FLAT_COPY}"
    )


def _memory_of(tensor: Tensor | None) -> tuple[Any, range] | None:
    """Return which storage a dense tensor is in, and the bytes that it fills there."""
    if tensor is None or is_lazy(tensor) or is_sharded(tensor) or tensor.layout != torch.strided:
        return None
    if tensor.is_meta or not (tensor.numel() and tensor.data_ptr() and is_dense(tensor)):
        return None
    start = int(tensor.storage_offset()) * tensor.itemsize
    return (tensor.device, tensor.data_ptr() - start), range(start, start + tensor.nbytes)


registry.guards += [
    lambda: register_module_parameter_registration_hook(_record_tie),
    lambda: register_optimizer_step_pre_hook(_refuse_bare_optimizer),
]
