"""Where the classes that older pickles name have moved to."""

from importlib import import_module

_MOVED = {
    "manifolds.stiefel.Grassmann": "manifolds.grassmann.Grassmann",
    "manifolds.foreign.Foreign": "manifolds.foreign.base.Foreign",
    "manifolds.foreign.Lorentz": "manifolds.foreign.lorentz.Lorentz",
    "manifolds.foreign.PositiveDefinite": "manifolds.positive_definite.PositiveDefinite",
    "manifolds.foreign.Product": "manifolds.foreign.product.Product",
    "manifolds.foreign.Stereographic": "manifolds.foreign.stereographic.Stereographic",
    "manifolds.foreign.SubspaceSphere": "manifolds.foreign.subspace_sphere.SubspaceSphere",
}


def restore_old_paths() -> None:
    """Make each old path lead to its class, since pickle looks a class up by its path."""
    for paths in _MOVED.items():
        (old_module, old_name), (module, name) = (f".{path}".rsplit(".", 1) for path in paths)
        moved = getattr(import_module(module, __package__), name)
        setattr(import_module(old_module, __package__), old_name, moved)
