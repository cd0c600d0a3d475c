"""Manifolds as JSON's values. Building one again can call only the classes that are listed here."""

import inspect
from typing import Any

import geoopt
import numpy as np
import torch
from torch import Tensor, nn

from .. import manifolds
from ..caution import CautiousManifold


def _classes_of(package: Any) -> dict[str, type]:
    classes = inspect.getmembers(package, inspect.isclass)
    return {name: kind for name, kind in classes if issubclass(kind, geoopt.Manifold)}


_OURS = _classes_of(manifolds) | {"CautiousManifold": CautiousManifold}
_CLASSES = _OURS | {f"geoopt.{name}": kind for name, kind in _classes_of(geoopt.manifolds).items()}
_NAMES = {kind: name for name, kind in _CLASSES.items()}


def _arguments(manifold: Any) -> tuple[list[Any], dict[str, Any]]:
    """Return what builds this manifold, but for the tensors that it has registered."""
    if isinstance(manifold, geoopt.ProductManifold):
        return list(zip(manifold.manifolds, manifold.shapes, strict=True)), {}
    if isinstance(manifold, geoopt.Scaled):
        return [manifold.base], {"learnable": manifold.log_scale.requires_grad}
    if isinstance(manifold, geoopt.SymmetricPositiveDefinite):
        return [manifold.default_metric.value], {}
    options = {
        name: getattr(manifold, name, None) for name in inspect.signature(type(manifold)).parameters
    }
    is_ours = type(manifold) in _OURS.values()
    return [], {k: v for k, v in options.items() if is_ours or isinstance(v, int | float)}


def describe(value: Any, held: dict[int, str]) -> Any:
    """Describe a manifold or one of its arguments. `held` names the model's submodules, by `id`."""
    if id(value) in held:
        return {"submodule": held[id(value)]}
    if type(value) in _NAMES:
        arguments, options = _arguments(value)
        tensors = dict(
            [*value.named_parameters(recurse=False), *value.named_buffers(recurse=False)]
        )
        return {
            "class": _NAMES[type(value)],
            "arguments": describe(arguments, held),
            "options": {name: describe(option, held) for name, option in options.items()},
            "tensors": {name: describe(tensor, held) for name, tensor in tensors.items()},
        }
    if isinstance(value, Tensor):
        array = value.detach().to("cpu", torch.promote_types(value.dtype, torch.float32)).numpy()
        # As text, since JSON has no infinite or complex numbers.
        found = {"dtype": array.dtype.name, "values": array.astype(str).tolist()}
        return found | ({"trained": value.requires_grad} if isinstance(value, nn.Parameter) else {})
    if isinstance(value, list | tuple):
        return [describe(item, held) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(f"it needs {getattr(value, '__name__', type(value).__name__)}.")


def build(described: Any, model: nn.Module) -> Any:
    """The inverse of `describe`."""
    if isinstance(described, list):
        return tuple(build(item, model) for item in described)
    if not isinstance(described, dict):
        return described
    if "submodule" in described:
        return model.get_submodule(described["submodule"])
    if "values" in described:
        tensor = torch.from_numpy(np.array(described["values"], described["dtype"]))
        return nn.Parameter(tensor, described["trained"]) if "trained" in described else tensor
    options = {name: build(option, model) for name, option in described["options"].items()}
    manifold = _CLASSES[described["class"]](*build(described["arguments"], model), **options)
    for name, tensor in described["tensors"].items():
        setattr(manifold, name, build(tensor, model))
    return manifold
