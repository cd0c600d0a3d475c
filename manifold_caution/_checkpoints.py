"""Where the classes that older pickles name have moved to."""

import sys
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType

_MOVED = {
    "manifolds.stiefel.Grassmann": "manifolds.grassmann.Grassmann",
    "manifolds.foreign.Foreign": "manifolds.foreign.base.Foreign",
    "manifolds.foreign.Lorentz": "manifolds.foreign.lorentz.Lorentz",
    "manifolds.foreign.PositiveDefinite": "manifolds.positive_definite.PositiveDefinite",
    "manifolds.foreign.Product": "manifolds.foreign.product.Product",
    "manifolds.foreign.Stereographic": "manifolds.foreign.stereographic.Stereographic",
    "manifolds.foreign.SubspaceSphere": "manifolds.foreign.subspace_sphere.SubspaceSphere",
    "optim.constraints.Constraint": "weights.records.Constraint",
    "optim.recipes.AdamP": "optim.adam.AdamP",
    "optim.recipes.AdamW": "optim.adam.AdamW",
    "optim.recipes.SGDP": "optim.momentum.SGDP",
    "optim.weight.Weight": "weights.weight.Weight",
}


def restore_old_paths() -> None:
    """Make each old path lead to its class, since pickle looks a class up by its path."""
    for paths in _MOVED.items():
        (old_module, old_name), (module, name) = (
            f"{__package__}.{p}".rsplit(".", 1) for p in paths
        )
        if old_module not in sys.modules and find_spec(old_module) is None:
            sys.modules[old_module] = ModuleType(old_module)
        setattr(import_module(old_module), old_name, getattr(import_module(module), name))
