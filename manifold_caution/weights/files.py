"""A model's constraints in a JSON file, for formats that hold only tensors."""

import json
import math
import os
from pathlib import Path
from typing import Any

import geoopt
from torch import nn

from .constrain import Module, constrained_weights, put_on
from .curvatures import is_attached
from .descriptions import build, describe
from .names import find, places
from .records import shared_with
from .views import View

FORMAT, FILE_NAME = 1, "manifold_constraints.json"


def _file(path: str | os.PathLike) -> Path:
    return Path(path) if Path(path).suffix.lower() == ".json" else Path(path, FILE_NAME)


def save_constraints(module: nn.Module, path: str | os.PathLike) -> None:
    """Write each constraint's name, manifold and view, which a `state_dict` does not hold.

    Args:
        path: A file that ends in ".json", or a folder such as `save_pretrained`'s, in which it is
            named "manifold_constraints.json".

    A manifold that is a submodule of the model is saved as its name there. Any other must be this
    package's or geoopt's, and have no function of yours in it.
    """
    targets = list(constrained_weights(module))
    names = {id(place.param): place.path for place in reversed(list(places(module)))}
    held = {id(part): name for name, part in module.named_modules() if not is_attached(name)}
    positions: dict[int, int] = {}  # weights that share a curvature must share it again
    manifolds: list[Any] = []
    weights = {}
    for target in targets:
        name, manifold = names[id(target.param)], target.manifold
        if id(manifold) not in positions:
            positions[id(manifold)] = len(manifolds)
            try:
                manifolds.append(describe(manifold, held))
            except TypeError as error:
                raise TypeError(
                    f"The manifold of {name} cannot be saved without code: {error} Make it an "
                    "attribute of the model, or call constrain() again after loading."
                ) from None
        weights[name] = {"manifold": positions[id(manifold)], "view": target.view._asdict()}
    saved = {"format": FORMAT, "manifolds": manifolds, "weights": weights}
    _file(path).parent.mkdir(parents=True, exist_ok=True)
    _file(path).write_text(json.dumps(saved, allow_nan=False))


def load_constraints(module: Module, path: str | os.PathLike) -> Module:
    """Constrain a module as `save_constraints` recorded. The file can run no code.

    A weight that is on its manifold, within the tolerance, keeps every bit. Any other is moved as
    by `constrain`. If this call fails, it changes nothing.
    """
    try:
        saved = json.loads(_file(path).read_text())
        if saved["format"] != FORMAT:
            raise ValueError(f"its format is {saved['format']!r}, and not {FORMAT}")
        manifolds = [build(entry, module) for entry in saved["manifolds"]]
        choices = {
            name: (manifolds[entry["manifold"]], _view(**entry["view"]))
            for name, entry in saved["weights"].items()
        }
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ValueError(
            f"{_file(path)} does not describe this model's constraints: {error!r}"
        ) from None
    found = [place for name in choices for place in find(module, name)]
    holders = shared_with([(place.owner, place.leaf) for place in found])
    for place, (manifold, view) in zip(found, list(choices.values()), strict=True):
        if view.shape != place.param.shape:
            raise ValueError(
                f"{place.path} has shape {tuple(place.param.shape)}, but was saved as {view.shape}."
            )
        if isinstance(place.param, geoopt.ManifoldParameter):
            choices[place.path] = place.param.manifold, view
        else:
            manifold.to(place.param.device)
    put_on(module, found, holders, list(choices.values()), "resume")
    return module


def _view(shape: list[int], factors: list[int], order: list[int], seen: list[int]) -> View:
    is_whole = math.prod(shape) == math.prod(factors) == math.prod(seen)
    if not is_whole or sorted(order) != list(range(len(factors))):
        raise ValueError(f"a view of the shape {shape} is not a rearrangement")
    return View(*map(tuple, (shape, factors, order, seen)))
