"""Put a module's weights on manifolds.

A tag on a Parameter does not survive copying, sharding or `load_state_dict(assign=True)`, so the
record lives on the module. Optimizers are handed bare tensors, so every record in the process is
also listed here, weakly, and a tensor is looked up by identity.
"""

import weakref
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import geoopt
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..caution import CautiousManifold, as_cautious
from ..manifolds.linalg import all_finite, seeded_normal, working_dtype
from .layout import layout_of

Module = TypeVar("Module", bound=nn.Module)

_ATTRIBUTE = "_manifold_constraints"
_MANIFOLD = "_manifold"
"""After a weight's name, the name of its manifold as a submodule, if that is trained."""


@dataclass(eq=False)
class Anchor:
    """Hangs on a tensor, and keeps its record alive if tracing or exporting drops the module."""

    record: "Constraint"
    tensor_id: int

    def __reduce__(self) -> tuple:
        return OrderedDict, ()  # a tensor that is saved alone must load with weights_only=True


class Constraint:
    """The record that a module's parameter lies on a manifold."""

    def __init__(self, module: nn.Module, name: str, manifold: geoopt.Manifold) -> None:
        state = {"module": module, "name": name, "manifold": manifold}
        self.__setstate__(state | {"tensor": module._parameters[name]})

    def __getstate__(self) -> dict[str, Any]:
        return {
            "module": self.module(),
            "name": self.name,
            "manifold": self.manifold,
            "tensor": self.tensor,
        }

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A strong reference would be a cycle, and keep a deleted model's memory until collected.
        module, tensor = state["module"], state["tensor"]
        self.module = (lambda: None) if module is None else weakref.ref(module)
        self.name: str = state["name"]
        self.manifold: geoopt.Manifold = state["manifold"]
        anchor = Anchor(self, id(tensor))
        self._anchor = weakref.ref(anchor)
        if tensor is not None:
            tensor._constraint_anchor = anchor
        registry.add(self)

    @property
    def tensor_id(self) -> int | None:
        """The `id` of the constrained tensor, which may have outlived its module."""
        if self.module() is not None:
            return None if self.tensor is None else id(self.tensor)
        anchor = self._anchor()
        return None if anchor is None else anchor.tensor_id

    def __str__(self) -> str:
        return self.name if self.module() is None else f"{type(self.module()).__name__}.{self.name}"

    @property
    def tensor(self) -> Tensor | None:
        """The module's parameter as it is now."""
        module = self.module()
        return None if module is None else module._parameters.get(self.name)

    @property
    def padding_row(self) -> int | None:
        return getattr(self.module(), "padding_idx", None) if self.name == "weight" else None

    def lost(self) -> RuntimeError:
        return RuntimeError(
            f"{self} is constrained to {self.manifold!r}, but is no longer a parameter of its "
            "module: was it pruned or parametrized? Call unconstrain() on it first."
        )


class Registry:
    """Every live constraint."""

    def __init__(self) -> None:
        self.records: weakref.WeakSet[Constraint] = weakref.WeakSet()
        self.version = 0
        """Counts changes, so that an optimizer can tell when to look again."""

    def add(self, record: Constraint) -> None:
        if not self.version:
            register_optimizer_step_pre_hook(_refuse_bare_optimizer)
        self.records.add(record)
        self.version += 1

    def remove(self, record: Constraint) -> None:
        self.records.discard(record)
        self.version += 1

    def by_tensor(self) -> dict[int, list[Constraint]]:
        """Return the records under the `id` of each constrained tensor."""
        found: dict[int, list[Constraint]] = {}
        for record in self.records:
            if (key := record.tensor_id) is not None:
                found.setdefault(key, []).append(record)
        return found


registry = Registry()


@torch._disable_dynamo
def _refuse_bare_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not registry.records or getattr(optimizer, "_keeps_constraints", False):
        return
    constrained = registry.by_tensor()
    for group in optimizer.param_groups:
        for param in group["params"]:
            if id(param) in constrained and (param.requires_grad or param.grad is not None):
                record, kind = constrained[id(param)][0], type(optimizer).__name__
                raise RuntimeError(
                    f"{record} is constrained to {record.manifold!r}, and {kind} would take it "
                    "off. Wrap the optimizer, as in manifold_caution.Cautious(optimizer), or use "
                    "manifold_caution.AdamW."
                )


def constrain(module: Module, name: str, manifold: geoopt.Manifold) -> Module:
    """Move a module's parameter to the nearest point of `manifold`, and keep it there.

    The manifold sees a weight as the matrix (first axis, everything else), except that a `Box`
    sees it in its own shape. `forward` does not change, and nor do the keys of `state_dict`, except
    that a learnable curvature which the module lacks is added to it. Train the module with an
    optimizer of this package, or with any other inside `Cautious`: a bare one raises an error.

    Args:
        module: The module, which is changed in place and returned.
        name: The parameter's name, such as "weight" or "encoder.proj.weight".
        manifold: Any manifold. It replaces an earlier constraint on this parameter.
    """
    owner, leaf = _owner(module, name)
    param = owner._parameters.get(leaf)
    if param is None:
        offered = [key for key, _ in module.named_parameters()]
        raise ValueError(f"{type(module).__name__} has no parameter {name!r}. It has {offered}.")
    if isinstance(param, geoopt.ManifoldParameter):
        raise TypeError(f"{name} is a ManifoldParameter on {param.manifold!r} already.")
    if nn.parameter.is_lazy(param):
        raise ValueError(f"{name} has no shape yet. Run the lazy module once, then constrain it.")
    for other in registry.by_tensor().get(id(param), []):
        if (other.module(), other.name) != (owner, leaf) and repr(other.manifold) != repr(manifold):
            raise ValueError(
                f"{name} is tied to {other}, which is on {other.manifold!r}, so it cannot be on "
                f"{manifold!r} too. Call unconstrain() on it first."
            )
    padding = getattr(owner, "padding_idx", None) if leaf == "weight" else None
    _move_onto(as_cautious(manifold), param, name, padding)
    records = owner.__dict__.setdefault(_ATTRIBUTE, {})
    if leaf in records:
        records[leaf].manifold = manifold  # optimizers that hold the record must see the change
        registry.add(records[leaf])
    else:
        records[leaf] = Constraint(owner, leaf, manifold)
    released = _release_curvature(owner, leaf)
    _hold_curvature(module, records[leaf])
    _hand_over(released, module)
    return module


def _hold_curvature(module: nn.Module, record: Constraint) -> None:
    """Add a learnable manifold to its weight's owner, unless `module` has its parameters."""
    owner, manifold, known = record.module(), record.manifold, set(module.parameters())
    if owner is not None and any(p.requires_grad and p not in known for p in manifold.parameters()):
        # As a submodule, its curvature is among the model's parameters and in its state dict.
        owner.add_module(record.name + _MANIFOLD, manifold)
        if _default_to_present not in (
            h.hook for h in manifold._load_state_dict_pre_hooks.values()
        ):
            manifold.register_load_state_dict_pre_hook(_default_to_present)


def _release_curvature(owner: nn.Module | None, leaf: str) -> set[Tensor]:
    """Undo `_hold_curvature`, and return the parameters that the owner has lost."""
    held = None if owner is None else owner._modules.get(leaf + _MANIFOLD)
    if owner is None or not isinstance(held, geoopt.Manifold):
        return set()
    del owner._modules[leaf + _MANIFOLD]
    return set(held.parameters())


def _hand_over(released: set[Tensor], module: nn.Module) -> None:
    """Give released curvatures to the weights that still lie on them, in `module` if it has any."""
    for record in list(_records(module)) if released else ():
        if released.intersection(record.manifold.parameters()):
            _hold_curvature(module, record)
    lost = released.difference(module.parameters())
    for record in sorted(registry.records, key=lambda record: record.name) if lost else ():
        owner = record.module()
        if owner is not None and lost.intersection(record.manifold.parameters()):
            _hold_curvature(owner, record)


def _default_to_present(manifold: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let a state dict of format 1 load, in which `constrain` had not put the curvature."""
    if prefix.endswith(_MANIFOLD + "."):
        for key, value in manifold.state_dict(keep_vars=True).items():
            state.setdefault(prefix + key, value)


@torch.no_grad()
def _move_onto(manifold: CautiousManifold, param: Tensor, name: str, padding: int | None) -> None:
    layout = layout_of(param, as_matrix=not manifold.is_entrywise, rows_apart=False)
    x = layout.unwrap(param.detach()).to(working_dtype(param.dtype))
    manifold.check_form(x, name)
    if x.is_meta or not x.numel():
        return
    if not all_finite(x):
        raise ValueError(f"{name} has NaN or infinite entries. Initialise it, then constrain it.")
    if manifold.defect(x).max() <= max(
        8 * torch.finfo(x.dtype).eps, torch.finfo(param.dtype).eps / 2
    ):
        _check_padding(manifold, x, name, padding)
        return
    nearest = manifold.projx(x)
    if padding is not None and nearest[padding].abs().max() < 1e-4 and not x[padding].any():
        nearest[padding] = 0  # rounding noise, which Adam would blow up
    manifold.check(nearest, name, "It has no nearest point there: initialise it to other values.")
    _check_padding(manifold, nearest, name, padding)
    param.copy_(layout.wrap(manifold.rounded(nearest, param.dtype)))


def _check_padding(manifold: CautiousManifold, x: Tensor, name: str, row: int | None) -> None:
    """Refuse a row of zeros that the frame mixes with others: holding it would leave the set."""
    if row is None or manifold.ndim < 2 or manifold.has_ambient_coordinates or x[row].any():
        return
    coordinates = seeded_normal(x, seed=0).clone()
    coordinates[row] = 0
    if manifold.at(x).vector(coordinates)[row].any():
        raise ValueError(
            f"{name} has a padding row, which cannot stay zero on {manifold.geometry!r}, because "
            "its metric mixes the rows. Leave out padding_idx, and mask the padded positions."
        )


def unconstrain(module: Module, name: str | None = None) -> Module:
    """Remove the constraint on a parameter, or all of a module's. The values stay as they are."""
    by_tensor = registry.by_tensor()
    if name is None:
        chosen = list(_records(module))
        chosen += [r for p in module.parameters() for r in by_tensor.get(id(p), [])]
    else:
        owner, leaf = _owner(module, name)
        own = owner.__dict__.get(_ATTRIBUTE, {}).get(leaf)
        chosen = [own] if own else by_tensor.get(id(owner._parameters.get(leaf)), [])
        if not chosen:
            raise ValueError(
                f"{name!r} is not constrained. These are: {list(constraints(module))}."
            )
    tied = [other for record in chosen for other in by_tensor.get(id(record.tensor), [])]
    released = set()
    for record in {*chosen, *tied}:
        getattr(record.module(), _ATTRIBUTE, {}).pop(record.name, None)
        released |= _release_curvature(record.module(), record.name)
        registry.remove(record)
    _hand_over(released, module)
    return module


def constraints(module: nn.Module) -> dict[str, geoopt.Manifold]:
    """Return the manifold of each constrained parameter and `ManifoldParameter`, by name."""
    return {name: manifold for name, _, manifold, _ in _constrained(module)}


@torch.no_grad()
def violations(module: nn.Module) -> dict[str, float]:
    """Return how far each parameter in `constraints(module)` is from its manifold.

    The figure is relative: `|‖x‖ / radius − 1|` for the worst point on a Sphere, the same for σ₁ on
    a SpectralSphere, and the largest entry of `|XᵀX − I|` on Stiefel and Grassmann.
    """
    report = {}
    for name, param, manifold, as_matrix in _constrained(module):
        x = layout_of(param, as_matrix, rows_apart=False).unwrap(param.detach())
        report[name] = float("nan")
        if all_finite(x):
            report[name] = float(as_cautious(manifold).defect(x.to(working_dtype(x.dtype))).max())
    return report


def _constrained(module: nn.Module) -> Iterator[tuple[str, Tensor, geoopt.Manifold, bool]]:
    for record in _records(module):
        if record.tensor_id is None:
            raise record.lost()
    by_tensor = registry.by_tensor()
    for name, param in module.named_parameters():
        if id(param) in by_tensor:
            manifold = by_tensor[id(param)][0].manifold
            yield name, param, manifold, not as_cautious(manifold).is_entrywise
        elif isinstance(param, geoopt.ManifoldParameter):
            yield name, param, param.manifold, False


def _records(module: nn.Module) -> Iterator[Constraint]:
    for submodule in module.modules():
        yield from submodule.__dict__.get(_ATTRIBUTE, {}).values()


def _owner(module: nn.Module, name: str) -> tuple[nn.Module, str]:
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, got {type(module).__name__}. Pass the layer.")
    path, _, leaf = name.rpartition(".")
    owner = module.get_submodule(path)
    # A compiled module only forwards to the one that it wraps.
    return getattr(owner, "_orig_mod", owner), leaf
