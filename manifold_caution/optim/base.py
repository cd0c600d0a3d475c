"""What every optimizer of this package shares: its weights, its masks and its checkpoints."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from .._private import hooks_set_aside
from .._settings import geometry_settings
from ..caution import Mask, parse_mask
from ..manifolds.linalg import working_dtype
from ..weights import masters
from ..weights.constrain import check_agreement
from ..weights.records import Constraint, registry
from ..weights.weight import Weight
from .curvature import Curvatures
from .migration import FRAMED, has_started, move_to_frame
from .weight_step import WARM_START, WeightStep

Group = dict[str, Any]
Closure = Callable[[], Any]
MaskCounts = tuple[list[Weight], Any]
"""Some weights, and for each the voters that its mask kept and all its voters: (2, weights)."""

_OWN_DTYPE = ("mu_product", "eta", "mu")  # scalars of NAdam and ASGD
_A_FUNCTION = "function"  # stands for a callable mask in a state dict, which holds no objects
_MANIFOLDS = "manifolds"  # the key, in a state dict, of the constrained parameters' manifolds


class Ready(NamedTuple):
    """A weight that is about to be stepped."""

    group: Group
    weight: Weight
    mask: Mask


class ManifoldOptimizer(torch.optim.Optimizer):
    """An optimizer that keeps its parameters on their manifolds."""

    _keeps_constraints = True
    _weights: dict[Tensor, Weight]
    _registry_version: int | None = None
    """The registry's version when the weights were looked up, or None if they must be again."""
    _mask_counts: Sequence[MaskCounts] = ()
    _kept_on_loading: tuple[str, ...] = ()
    """Options that say how to compute a step, and so stay as they are when a state is loaded."""
    _trained_constraints: tuple[Constraint, ...] = ()
    """The constraints whose manifolds have a parameter in this optimizer."""
    _frozen_followers: tuple[Weight, ...] = ()
    """The frozen weights that follow a curvature which this optimizer has, without having them."""

    def __init__(self, params: Any, defaults: Group) -> None:
        self._weights = {}
        super().__init__(params, defaults)

    @property
    def kept_share(self) -> float:
        """The share of coordinates that the masks kept in the last step, or NaN without any.

        Coordinates with a zero update or gradient are not counted. This waits for the device.
        """
        kept, voters = sum((counts for _, counts in self._counts()), np.zeros(2)).tolist()
        return kept / voters if voters else float("nan")

    @property
    def kept_shares(self) -> dict[Tensor, float]:
        """`kept_share` for each parameter that the last step masked, keyed as `state` is."""
        return {w.param: float(c[0] / c[1]) if c[1] else float("nan") for w, c in self._counts()}

    def _counts(self) -> Iterator[tuple[Weight, np.ndarray]]:
        for weights, counts in self._mask_counts:
            on_host = np.array(counts.tolist()).reshape(2, -1)
            yield from zip(weights, on_host.T, strict=True)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        self._register_last_group()

    def _register_last_group(self) -> None:
        try:
            self._parse_group(self.param_groups[-1])
            self._register_group(len(self.param_groups) - 1)
        except Exception:
            for param in self._remove_last_group()["params"]:
                self._weights.pop(param, None)
            raise

    def _remove_last_group(self) -> Group:
        return self.param_groups.pop()

    def _register_group(self, index: int) -> None:
        """Find and check the manifolds of one group's parameters."""
        group = self.param_groups[index]
        self._find_weights(index)
        with geometry_settings():
            for weight in map(self._weights.__getitem__, group["params"]):
                weight.check()
                _try_users_functions(weight, self._mask(group, weight))
        self._registry_version = None  # the group may hold the curvature of other weights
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
                move_to_frame(
                    state,
                    weight.manifold.at(layout.unwrap(masters.value_of(weight, state))),
                    layout,
                )

    def _parse_group(self, group: Group) -> None:
        """Check a group's options, and put them in their proper form."""
        # NumPy's scalars would keep a state dict from loading with weights_only=True.
        group.update({key: v.item() for key, v in group.items() if isinstance(v, np.generic)})
        if "manifold" in group:
            raise ValueError(
                'A parameter group takes no "manifold". Put the weight on it first, with '
                "manifold_caution.constrain(module, name, manifold)."
            )
        mask = parse_mask(group["mask"])
        group["mask"] = "tangent" if mask == "auto" else mask

    def _find_weights(self, index: int) -> None:
        group, constrained = self.param_groups[index], registry.by_tensor()
        ids = set(map(id, group["params"]))
        for orphan in (record for record in registry.records if record.tensor is None):
            module = orphan.module()
            if module is not None and ids & set(map(id, module.parameters())):
                raise orphan.missing_error()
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
            for other in constrained.get(id(param), [])[1:]:
                assert record is not None
                check_agreement(name, record.manifold, record.view(param), other, param)
            self._weights[param] = Weight(param, name, record)

    def _mask(self, group: Group, weight: Weight) -> Mask:
        try:
            return weight.manifold.resolve_mask(group["mask"])
        except ValueError as error:
            raise ValueError(f"{weight.name} cannot take this mask. {error}") from None

    def _ready(self, need_grad: bool = True) -> list[Ready]:
        """Return the weights to step. They and the options are checked before any step."""
        ready = []
        for index, group in enumerate(self.param_groups):
            self._parse_group(group)
            weights = [self._weights.get(param) for param in group["params"]]
            if self._registry_version != registry.version or None in weights:
                self._find_weights(index)
            for param in group["params"]:
                weight = self._weights[param]
                weight.check()
                # A frozen weight may still have to follow its curvature.
                may_move = param.requires_grad or weight.curvatures
                if param.grad is not None if need_grad else may_move:
                    ready.append(Ready(group, weight, self._mask(group, weight)))
        if self._registry_version != registry.version:
            self._trained_constraints = tuple(
                record
                for record in registry.records
                if any(param in self._weights for param in record.manifold.parameters())
            )
        self._registry_version = registry.version
        if self._trained_constraints or self._frozen_followers:
            self._frozen_followers = self._find_frozen_followers()
        for group in self.param_groups:
            if not group.get(FRAMED):
                self._migrate(group)
        return ready

    def _find_frozen_followers(self) -> tuple[Weight, ...]:
        found = {}
        for record in self._trained_constraints:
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
        return Curvatures(self._weights, self._frozen_followers)

    def _follow(self, curvatures: Curvatures) -> None:
        """After a step, move the points to their manifolds as these now are."""
        if not curvatures.followers:
            return
        values = {w: masters.value_of(w, self.state.get(w.param, {})) for w in curvatures.followers}
        followed = curvatures.follow(values.__getitem__)
        for (weight, value), moved in zip(values.items(), followed, strict=True):
            masters.write_back(
                [weight], [value.copy_(moved)], [self.state.get(weight.param, {})], True
            )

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
        with hooks_set_aside(self, "state_dict") as (before, after):
            for hook in before:
                hook(self)
            packed = self._pack_state()
            for group in packed["param_groups"]:
                if callable(group.get("mask")):
                    group["mask"] = _A_FUNCTION
            if manifolds := self._manifolds():
                packed[_MANIFOLDS] = manifolds
            for hook in after:
                packed = packed if (changed := hook(self, packed)) is None else changed
        return packed

    def _manifolds(self) -> dict[int, str]:
        """Describe the manifold of each parameter that has one, by its place among all of them."""
        records, found = registry.by_tensor(), {}
        for index, param in enumerate(p for group in self.param_groups for p in group["params"]):
            known = self._weights.get(param)
            # Between a forward and a backward pass, FSDP lends the module another tensor.
            record = known.constraint if known and known.constraint in registry.records else None
            owner = records.get(id(param), [record])[0] or param
            if (manifold := getattr(owner, "manifold", None)) is not None:
                found[index] = repr(manifold)
        return found

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Load a state dict. Options that it lacks, as torch's or timm's do, keep their values."""
        with hooks_set_aside(self, "load_state_dict") as (before, after):
            state_dict = state_dict.copy()
            for hook in before:
                state_dict = state_dict if (changed := hook(self, state_dict)) is None else changed
            self._load(state_dict)
            for hook in after:
                hook(self)

    def _load(self, state_dict: dict[str, Any]) -> None:
        saved_groups = state_dict["param_groups"]
        sizes = [[len(g["params"]) for g in groups] for groups in (saved_groups, self.param_groups)]
        if sizes[0] != sizes[1]:
            raise ValueError(
                f"The state dict has groups of {sizes[0]} parameters, and the optimizer has "
                f"{sizes[1]}. Build the optimizer with the groups that it was saved with."
            )
        present, params = self._manifolds(), [p for g in self.param_groups for p in g["params"]]
        for index, manifold in state_dict.get(_MANIFOLDS, {}).items():
            if int(index) not in present:
                raise ValueError(
                    f"{self._weights[params[int(index)]].name} was on {manifold} when the state "
                    "was saved, and is not constrained now. Call constrain() before loading, and "
                    "give the optimizer its parameters in the same order. To go "
                    f'on without the constraint, delete the state dict\'s key "{_MANIFOLDS}".'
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
            _match_memory_order(self.state.get(param, {}), param)

    def _merge_options(self, saved: Group, current: Group) -> Group:
        group = {key: value for key, value in current.items() if key != FRAMED} | saved
        group |= {key: current[key] for key in self._kept_on_loading}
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


def _match_memory_order(state: dict[str, Any], param: Tensor) -> None:
    """Fused steps, torch's too, read a weight and its state in one order."""
    for key, value in state.items():
        is_like = type(value) is Tensor and not value.is_sparse and value.shape == param.shape
        if is_like and value.stride() != param.stride() and not key.startswith(WARM_START):
            state[key] = torch.empty_like(param, dtype=value.dtype).copy_(value)


def _try_users_functions(weight: Weight, mask: Mask) -> None:
    """Call any mask, projection or retraction of the user's now, so that none fails in a step."""
    plugged = callable(mask) or weight.manifold.is_plugged
    if plugged and not (is_lazy(weight.param) or weight.param.is_meta):
        layout = weight.layout(mask)
        values = [layout.stored(masters.value_of(weight, {}))]
        step = WeightStep([weight], layout, mask, [{}], values, values)
        step.retracted(0 * step.direction(values), 0.0)
