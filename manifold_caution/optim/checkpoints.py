"""State dicts: saving them, loading them, and upgrading those of an earlier format."""

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .._private import hooks_set_aside
from ..caution import State
from ..manifolds import TangentSpace
from ..manifolds.linalg import (
    dot,
    from_real_view,
    nonzero,
    real_view,
    seeded_normal,
    total,
    working_dtype,
)
from ..weights import masters
from ..weights.layouts import Layout
from ..weights.records import registry
from ..weights.weight import Group, Weight
from .step import WARM_START

_OWN_DTYPE = ("mu_product", "eta", "mu")  # scalars of NAdam and ASGD
_A_FUNCTION = "function"  # stands for a callable mask in a state dict, which holds no objects
_MANIFOLDS = "manifolds"  # the key, in a state dict, of the constrained parameters' manifolds
_FRAMED = "moments_in_frames"  # the key, in a group, that says that it needs no upgrade

_FIRST_MOMENTS = ("exp_avg", "momentum", "momentum_buffer", "grad_avg", "prev")
SECOND_MOMENTS = ("max_exp_avg_sq", "exp_avg_sq", "sum_sq", "sum", "square_avg", "variance")
"""The names under which torch's optimizers and ours keep squared gradients."""


class Checkpointed(torch.optim.Optimizer):
    """The state dicts of this package's optimizers."""

    _weights: dict[Tensor, Weight]
    _kept_on_loading: tuple[str, ...] = ()
    """Options that say how to compute a step, and so stay as they are when a state is loaded."""

    def _parse_group(self, group: Group) -> None:
        """Check a group's options, and put them in their proper form."""
        raise NotImplementedError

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
        self._check_manifolds(state_dict.get(_MANIFOLDS, {}))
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

    def _check_manifolds(self, saved: dict[Any, str]) -> None:
        present, params = self._manifolds(), [p for g in self.param_groups for p in g["params"]]
        for index, manifold in saved.items():
            now = present.get(int(index))
            if now is None or _kind(now) != _kind(manifold):
                raise ValueError(
                    f"{self._weights[params[int(index)]].name} was on {manifold} when the state "
                    f"was saved, and is {f'on {now}' if now else 'not constrained'} now. Call "
                    "constrain() as before, and give the optimizer its parameters in the same "
                    f'order. To go on anyway, delete the state dict\'s key "{_MANIFOLDS}".'
                )

    def _merge_options(self, saved: Group, current: Group) -> Group:
        group = {key: value for key, value in current.items() if key != _FRAMED} | saved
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


def _kind(description: str) -> str:
    """Return the first word of a manifold's `repr`. A mask, a retraction or a radius may change."""
    return re.split(r"\W", re.sub(r"^(CautiousManifold\()+", "", description))[0]


def _match_memory_order(state: dict[str, Any], param: Tensor) -> None:
    """Fused steps, torch's too, read a weight and its state in one order."""
    for key, value in state.items():
        is_like = type(value) is Tensor and not value.is_sparse and value.shape == param.shape
        if is_like and value.stride() != param.stride() and not key.startswith(WARM_START):
            state[key] = torch.empty_like(param, dtype=value.dtype).copy_(value)


def mark_if_fresh(group: Group, weights: list[Weight], states: Mapping[Tensor, State]) -> None:
    """Note that a group which has taken no step needs no upgrade."""
    is_fresh = not any(has_started(states.get(weight.param, {})) for weight in weights)
    if is_fresh and any(weight.under_a_metric for weight in weights):
        group[_FRAMED] = True


def upgrade(group: Group, weights: list[Weight], states: Mapping[Tensor, State]) -> None:
    """Upgrade a state of format 1, whose moments under a metric were in ambient coordinates.

    The frames depend on the weights, which may be loaded after the optimizer. So this is called
    when the first step after that is planned.
    """
    for weight in () if group.get(_FRAMED) else (w for w in weights if w.under_a_metric):
        group[_FRAMED] = True
        if has_started(state := states.get(weight.param, {})):
            layout = weight.layout(None)
            x = layout.unwrap(masters.value_of(weight, state))
            _move_to_frame(state, weight.manifold.at(x), layout)


def has_started(state: dict[str, Any]) -> bool:
    """Whether a weight's state comes from steps. Adagrad fills in its own when it is built."""
    return bool(state) and bool(state.get("step", True))


def _move_to_frame(state: dict[str, Any], space: TangentSpace, layout: Layout) -> None:
    """Express one weight's moments in the coordinates of `space`."""

    def stored(keys: tuple[str, ...]) -> dict[str, Tensor]:
        found = {key: state[key] for key in keys if isinstance(state.get(key), Tensor)}
        return {key: layout.unwrap(value).to(space.x) for key, value in found.items()}

    # A second moment has no correlations, so it transforms exactly only where the frame scales
    # each coordinate by itself. Elsewhere a point's mean is scaled as its first moment is.
    noise, first = seeded_normal(space.x, seed=0), stored(_FIRST_MOMENTS)
    diagonal = space.coordinates(torch.ones_like(noise))
    separate = torch.isclose(space.coordinates(noise), diagonal * noise, rtol=1e-4, atol=0)
    typical = space.vector(space.project(noise))
    for moment in list(first.values())[:1]:
        typical = torch.where(dot(moment, moment, space.ndim) > 0, moment, typical)
    image = space.coordinates(typical)
    gain = dot(image, image, space.ndim) / nonzero(dot(typical, typical, space.ndim))
    count = total(space.padded(torch.ones_like(space.used(noise.real))), space.ndim)

    def second(moment: Tensor) -> Tensor:
        return torch.where(
            separate, moment * diagonal.abs() ** 2, total(moment, space.ndim) * gain / count
        )

    moved = {key: space.coordinates(value) for key, value in first.items()}
    moved |= {key: second(value) for key, value in stored(SECOND_MOMENTS).items()}
    for key, root in stored(("exp_inf",)).items():  # Adamax's
        moved[key] = from_real_view(real_view(second(root * root)).sqrt(), root)
    for key, value in moved.items():
        state[key] = layout.wrap(value).to(state[key].dtype).contiguous()
    if "trust_ratio" in state:  # Atlas starts it afresh
        state["trust_ratio"] = torch.zeros_like(state["trust_ratio"])
