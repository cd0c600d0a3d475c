"""The record of each constraint, and the list of them all.

A tag on a Parameter does not survive pickling, sharding or `load_state_dict(assign=True)`, so the
record lives on the module. Optimizers are handed bare tensors, so every record in the process is
also listed here, weakly, and a tensor is looked up by identity.
"""

import copy
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import geoopt
import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_pre_hook

from .._private import after_parameters_are_copied, not_compiled, own_parameters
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
    """

    def __init__(self, **state: Any) -> None:
        self.__setstate__(state)

    def __getstate__(self) -> dict[str, Any]:
        # The view is plain data, so that its class may move.
        view = None if self._view is None else tuple(self._view)
        state = {"module": self.module(), "name": self.name, "path": self.path, "view": view}
        return state | {"manifold": self.manifold, "tensor": self.tensor}

    def __setstate__(self, state: dict[str, Any]) -> None:
        # A strong reference would be a cycle, and keep a deleted model's memory until collected.
        module, tensor, view = state["module"], state["tensor"], state.get("view")
        self.module = (lambda: None) if module is None else weakref.ref(module)
        self.name: str = state["name"]
        self.path: str = state.get("path", self.name)
        self.manifold: geoopt.Manifold = state["manifold"]
        self._view = view and View(*view)  # format 1 has none
        anchor = Anchor(self, id(tensor))
        self._anchor = weakref.ref(anchor)
        if tensor is not None:
            tensor._constraint_anchor = anchor
        registry.add(self)

    def replace(self, manifold: geoopt.Manifold, view: View, path: str) -> None:
        """Change the constraint in place, so that optimizers which hold the record see it."""
        self.manifold, self._view, self.path = manifold, view, path
        registry.add(self)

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

    def missing_error(self) -> RuntimeError:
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
            after_parameters_are_copied(_copy_constraint)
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


def anchored(tensor: Tensor) -> Constraint | None:
    """Return the record that hangs on a tensor. One that has been sharded or assigned has none."""
    record = getattr(getattr(tensor, "_constraint_anchor", None), "record", None)
    return (
        record if record and record in registry.records and record.tensor_id == id(tensor) else None
    )


def records_in(module: nn.Module) -> Iterator[Constraint]:
    for submodule in module.modules():
        yield from vars(submodule).get(ATTRIBUTE, {}).values()


def _copy_constraint(original: Tensor, copied: Tensor, memo: dict) -> None:
    """Keep the constraint on a tied weight that is copied without the module of its record."""
    record = anchored(original)
    if record is not None and id(record.module()) not in memo and anchored(copied) is None:
        state = record.__getstate__() | {"module": None, "tensor": copied, "path": str(record)}
        Constraint(**state | {"manifold": copy.deepcopy(record.manifold, memo)})


def keeps_constraints(optimizer: torch.optim.Optimizer) -> bool:
    # ZeroRedundancyOptimizer leaves each step to an optimizer of the class that it was given.
    return any(
        getattr(o, "_keeps_constraints", False) for o in (optimizer, vars(optimizer).get("optim"))
    )


@not_compiled
def _refuse_bare_optimizer(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if not registry.records or keeps_constraints(optimizer):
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
