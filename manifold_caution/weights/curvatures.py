"""Keep a manifold that is being trained among the parameters of the model that lies on it."""

from typing import Any

import geoopt
from torch import Tensor, nn

from .._private import load_pre_hooks, own_modules
from .records import Constraint, records_in, registry

_MANIFOLD = "_manifold"
"""After a weight's name, the name of its manifold as a submodule, if that is trained."""


def attach(module: nn.Module, record: Constraint) -> None:
    """Add a learnable manifold to its weight's owner, unless `module` has its parameters."""
    owner, manifold = record.module(), record.manifold
    trained = {param for param in manifold.parameters() if param.requires_grad}
    if owner is not None and trained and trained.difference(module.parameters()):
        # As a submodule, its curvature is among the model's parameters and in its state dict.
        owner.add_module(record.name + _MANIFOLD, manifold)
        if _default_to_present not in load_pre_hooks(manifold):
            manifold.register_load_state_dict_pre_hook(_default_to_present)


def is_attached(path: str) -> bool:
    """Whether a submodule is there only because of `attach`."""
    return any(name.endswith(_MANIFOLD) for name in path.split("."))


def detach(owner: nn.Module | None, leaf: str) -> set[Tensor]:
    """Undo `attach`, and return the parameters that the owner has lost."""
    held = None if owner is None else own_modules(owner).get(leaf + _MANIFOLD)
    if owner is None or not isinstance(held, geoopt.Manifold):
        return set()
    del own_modules(owner)[leaf + _MANIFOLD]
    return set(held.parameters())


def reattach(detached: set[Tensor], module: nn.Module) -> None:
    """Give detached curvatures to the weights that still lie on them, in `module` if it has any."""
    for record in list(records_in(module)) if detached else ():
        if detached.intersection(record.manifold.parameters()):
            attach(module, record)
    lost = detached and detached.difference(module.parameters())
    for record in sorted(registry.records, key=lambda record: record.name) if lost else ():
        owner = record.module()
        if owner is not None and lost.intersection(record.manifold.parameters()):
            attach(owner, record)


def _default_to_present(manifold: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    """Let a state dict of format 1 load, in which `constrain` had not put the curvature."""
    if prefix.endswith(_MANIFOLD + "."):
        for key, value in manifold.state_dict(keep_vars=True).items():
            state.setdefault(prefix + key, value)
