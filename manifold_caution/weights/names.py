"""Find the parameters that a name, a pattern or a list of them stands for."""

from collections.abc import Iterable, Iterator
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple

import geoopt
from torch import nn

from .._private import own_modules, own_parameters, uncompiled

Names = str | Iterable[str]


class Place(NamedTuple):
    """Where a parameter is: its `path`, the module that `owner`s it, and its `leaf` name there."""

    path: str
    owner: nn.Module
    leaf: str

    @property
    def param(self) -> nn.Parameter:
        return own_parameters(self.owner)[self.leaf]


def require_module(module: object) -> None:
    if not isinstance(module, nn.Module):
        raise TypeError(f"Expected a torch.nn.Module, got {type(module).__name__}. Pass the layer.")


def is_pattern(name: str) -> bool:
    return any(symbol in name for symbol in "*?[")


def listed(names: Names) -> list[str]:
    given = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else [names]
    if not given or not all(isinstance(name, str) for name in given):
        raise TypeError(
            'names must be a name such as "proj.weight", a pattern such as "blocks.*.weight", or a '
            "list of at least one of those."
        )
    return given


def places(module: nn.Module, prefix: str = "") -> Iterator[Place]:
    """Yield each parameter under each of its names, but not a manifold's own."""
    module = uncompiled(module)
    for leaf, param in own_parameters(module).items():
        if param is not None:
            yield Place(prefix + leaf, module, leaf)
    for name, child in own_modules(module).items():
        if child is not None and not isinstance(child, geoopt.Manifold):
            yield from places(child, f"{prefix}{name}.")


def place_of(module: nn.Module, name: str) -> Place | None:
    """Follow a dotted name to its module, which need not have the parameter."""
    path, _, leaf = name.rpartition(".")
    try:
        return Place(name, uncompiled(module.get_submodule(path)), leaf)
    except AttributeError:
        return None


def find(module: nn.Module, names: Names) -> list[Place]:
    """Return each parameter that matches, once. A name that matches none is an error."""
    require_module(module)
    found: dict[tuple[int, str], Place] = {}
    for name in listed(names):
        if is_pattern(name):
            matches = [place for place in places(module) if fnmatchcase(place.path, name)]
        else:
            place = place_of(module, name)
            exists = place is not None and own_parameters(place.owner).get(place.leaf) is not None
            matches = [place] if place and exists else []
        if not matches:
            offered = [place.path for place in places(module)]
            nearest = offered if len(offered) <= 8 else get_close_matches(name, offered, 8, 0)
            raise ValueError(
                f"{type(module).__name__} has no parameter {'that matches ' * is_pattern(name)}"
                f"{name!r}. It has {nearest}{', among others' * (len(nearest) < len(offered))}."
            )
        found |= {(id(place.owner), place.leaf): place for place in matches}
    return list(found.values())
