"""The record of each constraint, and the list of them all.

A tag on a Parameter does not survive pickling, sharding or `load_state_dict(assign=True)`, so the
record lives on each module that holds the weight. Optimizers are handed bare tensors, so every
record in the process is also listed here, weakly, and a tensor is looked up by identity.
"""

import gc
import math
import sys
import weakref
from collections import OrderedDict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import geoopt
import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from .._private import is_only_hook, own_parameters
from ..caution import as_cautious
from .views import View, as_matrix

ATTRIBUTE = "_manifold_constraints"
"""A module's dict of the records of its own parameters."""


@dataclass(eq=False)
class Anchor:
    """Hangs on a tensor, and keeps its record alive if tracing or exporting drops the module."""

    record: "Constraint"
    tensor_id: int

    def __reduce__(self) -> tuple:
        return OrderedDict, ()  # a tensor that is saved alone must load with weights_only=True


class Constraint:
    """The record that a module's parameter lies on a manifold.

    Attributes:
        module: Returns the module that has the parameter, or None if it is gone.
        name: The parameter's name in that module.
        path: The name by which the user knows it.
        manifold: The manifold.
        is_named: Whether the user named it to `constrain`. If not, it is tied to one that they did.
        moved: How far `constrain` moved the parameter, as a share of the norm that it had.
    """

    def __init__(self, **state: Any) -> None:
        self.__setstate__(state)

    def __getstate__(self) -> dict[str, Any]:
        # The view is plain data, so that its class may move.
        view = None if self._view is None else tuple(self._view)
        state = {"module": self.module(), "name": self.name, "path": self.path, "view": view}
        state["moved"] = self.moved
        return state | {"manifold": self.manifold, "tensor": self.tensor, "is_named": self.is_named}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A strong reference would be a cycle, and keep a deleted model's memory until collected.
        module, tensor, view = state["module"], state["tensor"], state.get("view")
        self.module = (lambda: None) if module is None else weakref.ref(module)
        self.name: str = state["name"]
        self.path: str = state.get("path", self.name)
        self.manifold: geoopt.Manifold = state["manifold"]
        self._view = view and View(*view)  # format 1 has none
        self.is_named: bool = state.get("is_named", True)
        self.moved: float = state.get("moved", math.nan)
        self._anchor: Callable[[], Anchor | None] = lambda: None
        if tensor is not None:
            self.anchor_to(tensor)
        registry.add(self)

    @classmethod
    def put(cls, module: nn.Module, name: str, **state: Any) -> "Constraint":
        """Record a constraint. An earlier record is changed, so that optimizers see the new one."""
        records = vars(module).setdefault(ATTRIBUTE, {})
        state = {"module": module, "name": name, **state}
        if name in records:
            records[name].__setstate__(state)
        else:
            records[name] = cls(**state)
        return records[name]

    def extend_to(self, module: nn.Module, name: str, tensor: Tensor) -> None:
        """Record this constraint on another module that holds the same `tensor`."""
        state = {"manifold": self.manifold, "view": self._view, "tensor": tensor}
        self.put(module, name, **state, is_named=False, moved=self.moved)

    def anchor_to(self, tensor: Any) -> None:
        present = getattr(getattr(tensor, "_constraint_anchor", None), "record", self)
        if self.is_named or present is self or present not in registry.records:
            anchor = tensor._constraint_anchor = Anchor(self, id(tensor))
            self._anchor = weakref.ref(anchor)

    def view(self, tensor: Tensor) -> View:
        """Return the view of the parameter `tensor`, which may have been resized since."""
        shape, known = tuple(tensor.shape), self._view
        if known is not None and known.shape == shape:
            return known
        if known is None and not as_cautious(self.manifold).is_entrywise:
            return as_matrix(shape)
        if known is None or known == View.reshaping(known.shape, known.shape):
            return View.reshaping(shape, shape)
        if known == as_matrix(known.shape):
            return as_matrix(shape)
        raise RuntimeError(
            f"{self} has shape {shape}, but its view was made for {known.shape}. Call constrain() "
            "on it again."
        )

    @property
    def tensor_id(self) -> int | None:
        """The `id` of the constrained tensor, which may have outlived its module."""
        if self.module() is not None:
            return None if self.tensor is None else id(self.tensor)
        anchor = self._anchor()
        return None if anchor is None else anchor.tensor_id

    def __str__(self) -> str:
        alone = self.module() is not None and "." not in self.path
        return f"{type(self.module()).__name__}.{self.path}" if alone else self.path

    @property
    def tensor(self) -> Tensor | None:
        """The module's parameter as it is now."""
        module = self.module()
        return None if module is None else own_parameters(module).get(self.name)

    @property
    def padding_row(self) -> int | None:
        return getattr(self.module(), "padding_idx", None) if self.name == "weight" else None

    @property
    def is_orphan(self) -> bool:
        """Whether its module has lost the parameter. A tied name that was deleted is no loss."""
        module = self.module()
        is_gone = module is not None and self.tensor is None
        return is_gone and (self.is_named or hasattr(module, self.name))

    def missing_error(self) -> RuntimeError:
        return RuntimeError(
            f"{self} is constrained to {self.manifold!r}, but is no longer a parameter of its "
            "module: was it pruned or parametrized? Call unconstrain() on it first."
        )


class Registry:
    """Every live constraint.

    Attributes:
        version: Counts changes, so that an optimizer can tell when to look again.
        guards: Functions that each register a hook with torch, for as long as a constraint exists.
    """

    def __init__(self) -> None:
        self.records: weakref.WeakSet[Constraint] = weakref.WeakSet()
        self.version = 0
        self.guards: list[Callable[[], RemovableHandle]] = []
        self._handles: dict[Callable, RemovableHandle] = {}

    def add(self, record: Constraint) -> None:
        if record not in self.records:
            self.records.add(record)
            weakref.finalize(record, self._remove_guards, collecting=True).atexit = False
        self._handles = {guard: self._handles.get(guard) or guard() for guard in self.guards}
        self.version += 1

    def remove(self, record: Constraint) -> None:
        self.records.discard(record)
        self.version += 1
        self._remove_guards(collecting=False)

    def _remove_guards(self, collecting: bool) -> None:
        if next(iter(self.records), None) is None:
            for guard, handle in list(self._handles.items()):
                # The collector may run while torch loops over its hooks, which would then fail at
                # the next one.
                if not collecting or is_only_hook(handle):
                    self._handles.pop(guard, handle).remove()

    def by_tensor(self) -> dict[int, list[Constraint]]:
        """Return the records under the `id` of each constrained tensor, the named ones first."""
        found: dict[int, list[Constraint]] = {}
        for record in sorted(self.records, key=lambda record: not record.is_named):
            if (key := record.tensor_id) is not None:
                found.setdefault(key, []).append(record)
        return found


registry = Registry()


def anchored(tensor: Tensor) -> Constraint | None:
    """Return the record that hangs on a tensor. One that has been sharded or assigned has none."""
    record = getattr(getattr(tensor, "_constraint_anchor", None), "record", None)
    return (
        record if record and record in registry.records and record.tensor_id == id(tensor) else None
    )


def records_in(module: nn.Module) -> Iterator[Constraint]:
    for submodule in module.modules():
        yield from vars(submodule).get(ATTRIBUTE, {}).values()


def shared_with(places: list[tuple[nn.Module, str]]) -> list[tuple[nn.Module, str]]:
    """Return every module and name in the process that holds one of the parameters at `places`.

    A tensor does not know its holders, so all modules are searched. That takes tens of
    milliseconds, and is skipped if nothing but its own module refers to each parameter.
    """
    lone = {"weight": nn.Parameter(torch.empty(0, device="cpu"))}
    usual = sys.getrefcount(lone["weight"])
    if all(sys.getrefcount(own_parameters(module)[name]) <= usual for module, name in places):
        return places
    ids = {id(own_parameters(module)[name]) for module, name in places}
    modules = (found for found in gc.get_objects() if issubclass(type(found), nn.Module))
    return [(m, name) for m in modules for name, p in own_parameters(m).items() if id(p) in ids]
