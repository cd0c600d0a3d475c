"""What every optimizer of this package shares: its weights, its masks and its checkpoints."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ..caution import Mask, parse_mask
from ..kernels import Counts
from ..manifolds.linalg import working_dtype
from .constraints import Constraint, registry
from .curvature import Curvatures
from .migration import FRAMED, has_started, move_to_frame
from .weight import WARM_START, Weight

Group = dict[str, Any]
Closure = Callable[[], Any]

_OWN_DTYPE = ("mu_product", "eta", "mu")  # scalars of NAdam and ASGD
_A_FUNCTION = "function"  # stands for a callable mask in a state dict, which holds no objects


class ManifoldOptimizer(torch.optim.Optimizer):
    """An optimizer that keeps its parameters on their manifolds."""

    _keeps_constraints = True
    _weights: dict[Tensor, Weight]
    _registry_version = -1
    _counts: tuple[Counts, ...] = ()
    _sharing: tuple[Constraint, ...] = ()
    """The constraints whose manifolds have a parameter in this optimizer."""
    _outsiders: tuple[Weight, ...] = ()
    """The weights that follow one of this optimizer's curvatures, though it does not have them."""

    def __init__(self, params: Any, defaults: Group) -> None:
        self._weights = {}
        super().__init__(params, defaults)

    @property
    def kept_share(self) -> float:
        """The share of coordinates that the masks kept in the last step, or NaN without any.

        Coordinates with a zero update or gradient are not counted. This waits for the device.
        """
        kept, voters = (sum(float(counts[i]) for counts in self._counts) for i in (0, 1))
        return kept / voters if voters else float("nan")

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._admit_last_group()

    def _admit_last_group(self) -> None:
        try:
            self._parse_group(self.param_groups[-1])
            self._admit(len(self.param_groups) - 1)
        except Exception:
            for param in self.param_groups.pop()["params"]:
                self._weights.pop(param, None)
            raise

    def _admit(self, index: int) -> None:
        """Find and check the manifolds of one group's parameters."""
        group = self.param_groups[index]
        self._find_weights(index)
        for param in group["params"]:
            self._weights[param].check()
            self._weights[param].rehearse(self._mask(group, self._weights[param]))
        self._registry_version = -1  # the group may hold the curvature of other weights
        states = (self.state.get(param, {}) for param in group["params"])
        if self._under_a_metric(group) and not any(map(has_started, states)):
            group[FRAMED] = True

    def _under_a_metric(self, group: Group) -> list[Weight]:
        weights = (self._weights[param] for param in group["params"])
        return [w for w in weights if w.under_a_metric]

    def _migrate(self, group: Group) -> None:
        """Move a loaded state's moments to their frames, which needs the loaded weights."""
        for weight in self._under_a_metric(group):
            group[FRAMED] = True
            if has_started(state := self.state.get(weight.param, {})):
                layout = weight.layout(None)
                move_to_frame(state, weight.manifold.at(layout.unwrap(weight.value(state))), layout)

    def _parse_group(self, group: Group) -> None:
        """Check a group's options, and put them in their proper form."""
        # NumPy's scalars would keep a state dict from loading with weights_only=True.
        group.update({key: v.item() for key, v in group.items() if isinstance(v, np.generic)})
        mask = parse_mask(group["mask"])
        group["mask"] = "tangent" if mask == "auto" else mask

    def _find_weights(self, index: int) -> None:
        group, constrained = self.param_groups[index], registry.by_tensor()
        ids = set(map(id, group["params"]))
        for orphan in (record for record in registry.records if record.tensor is None):
            module = orphan.module()
            if module is not None and ids & set(map(id, module.parameters())):
                raise orphan.lost()
        for position, param in enumerate(group["params"]):
            known = self._weights.get(param)
            record = constrained[id(param)][0] if id(param) in constrained else None
            if known and known.constraint in registry.records:
                record = known.constraint  # if it has another tensor now, `check` will say so
            if known and known.is_under(record):
                continue
            if "param_names" in group:
                name = group["param_names"][position]
            else:
                name = f"Parameter {position} of group {index}" if record is None else str(record)
                name += "" if is_lazy(param) else f", of shape {tuple(param.shape)},"
            self._weights[param] = Weight(param, name, record)

    def _mask(self, group: Group, weight: Weight) -> Mask:
        try:
            return weight.manifold.resolve_mask(group["mask"])
        except ValueError as error:
            raise ValueError(f"{weight.name} cannot take this mask. {error}") from None

    def _ready(self, need_grad: bool = True) -> list[tuple[Group, Weight, Mask]]:
        """Return the weights to step. Any error comes now, before anything has changed."""
        ready = []
        for index, group in enumerate(self.param_groups):
            self._parse_group(group)
            weights = [self._weights.get(param) for param in group["params"]]
            if self._registry_version != registry.version or None in weights:
                self._find_weights(index)
            for param in group["params"]:
                weight = self._weights[param]
                weight.check()
                trained = param.requires_grad or bool(weight.curvatures)  # a frozen one may follow
                if param.grad is not None if need_grad else trained:
                    ready.append((group, weight, self._mask(group, weight)))
        if self._registry_version != registry.version:
            self._sharing = tuple(
                record
                for record in registry.records
                if any(param in self._weights for param in record.manifold.parameters())
            )
        self._registry_version = registry.version
        if self._sharing or self._outsiders:
            self._outsiders = self._find_outsiders()
        for group in self.param_groups:
            if not group.get(FRAMED):
                self._migrate(group)
        return ready

    def _find_outsiders(self) -> tuple[Weight, ...]:
        found = {}
        for record in self._sharing:
            param = record.tensor
            if param is None or param in self._weights:
                continue
            weight = Weight(param, str(record), record)
            if not any(curvature in self._weights for curvature in weight.curvatures):
                continue
            if param.requires_grad:
                raise RuntimeError(
                    f"This optimizer trains the curvature under {record}, but does not have that "
                    "weight. Give the curvature to the optimizer that has the weight, or freeze "
                    "the weight with requires_grad_(False)."
                )
            found[param] = weight
        return tuple(found.values())

    def _curvatures(self) -> Curvatures:
        """Prepare a step of any manifolds that are being trained."""
        return Curvatures(self._weights, self._outsiders)

    def _follow(self, curvatures: Curvatures) -> None:
        """After a step, move the points to their manifolds as these now are."""
        if not curvatures.followers:
            return
        values = {w: w.value(self.state.get(w.param, {})) for w in curvatures.followers}
        followed = curvatures.follow(values.__getitem__)
        for (weight, value), moved in zip(values.items(), followed, strict=True):
            weight.publish(value.copy_(moved), self.state.get(weight.param, {}), moved=True)

    @staticmethod
    @contextmanager
    def _full_precision() -> Iterator[None]:
        """Turn off autograd, and autocast, which would do the geometry in half precision."""
        accelerator = torch.accelerator.current_accelerator()
        with torch.no_grad(), ExitStack() as stack:
            for device in ("cpu", *([accelerator.type] if accelerator else [])):
                if torch.is_autocast_enabled(device):
                    stack.enter_context(torch.autocast(device, enabled=False))
            yield

    @staticmethod
    def _evaluate(closure: Closure | None) -> Any:
        with torch.enable_grad():
            return None if closure is None else closure()

    def _pack_state(self) -> dict[str, Any]:
        return super().state_dict()

    def _unpack_state(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)

    def state_dict(self) -> dict[str, Any]:
        """Return torch's usual state dict. It loads with `weights_only=True`."""
        packed = self._pack_state()
        for group in packed["param_groups"]:
            if callable(group.get("mask")):
                group["mask"] = _A_FUNCTION
        return packed

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict. Options that it lacks, as torch's or timm's do, keep their values."""
        saved_groups = state_dict["param_groups"]
        sizes = [[len(g["params"]) for g in groups] for groups in (saved_groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"The state dict has groups of {sizes[0]} parameters, and the optimizer has "
                f"{sizes[1]}. Build the optimizer with the groups that it was saved with."
            )
        groups, states = [], {}
        for saved, current in zip(saved_groups, self.param_groups, strict=True):
            groups.append(self._merge_options(saved, current))
            for key, param in zip(saved["params"], current["params"], strict=True):
                states[param] = state_dict["state"].get(key, {})
                self._check_state(states[param], param)
        self._unpack_state({**state_dict, "param_groups": groups})
        # torch has just cast all state to its parameter's dtype, which a resumed run would feel.
        for param, state in states.items():
            for key, value in state.items():
                if isinstance(value, Tensor) and key.startswith(WARM_START):
                    self.state[param][key] = value.to(param.device, copy=True)
                    continue
                if key == "step" or not isinstance(value, Tensor) or not value.is_floating_point():
                    continue
                dtype = working_dtype(value.dtype if key in _OWN_DTYPE else param.dtype)
                if param.is_floating_point() and dtype != param.dtype:
                    self.state[param][key] = value.to(param.device, dtype, copy=True)

    def _merge_options(self, saved: Group, current: Group) -> Group:
        group = {key: value for key, value in current.items() if key != FRAMED} | saved
        if group["mask"] == _A_FUNCTION:
            if not callable(current["mask"]):
                raise ValueError(
                    "The state dict was saved with a function as its mask, which it cannot hold. "
                    "Build the optimizer with that function, then load."
                )
            group["mask"] = current["mask"]
        self._parse_group(group)
        return group

    def _check_state(self, state: dict[str, Any], param: Tensor) -> None:
        for key in ("master", "exp_avg", "exp_avg_sq", "momentum", "momentum_buffer"):
            value = state.get(key)
            if isinstance(value, Tensor) and value.shape != param.shape:
                raise ValueError(
                    f"The state dict's {key} has shape {tuple(value.shape)}, but its parameter "
                    f"has shape {tuple(param.shape)}. Was it saved for another model?"
                )

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_weights": self._weights}
