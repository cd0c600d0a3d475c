"""Whether two manifold objects are the same geometry."""

from typing import Any

import numpy as np
import scipy.sparse
import torch
from torch import Tensor, nn

_BOOKKEEPING = set(vars(nn.Module()))


def same_manifold(a: Any, b: Any) -> bool:
    """Compare types and settings, which a `repr` may leave out. What is trained must be shared."""
    if a is b:
        return True
    if type(a) is not type(b):
        return False
    if isinstance(a, Tensor):
        alike = a.shape == b.shape and not (a.requires_grad or b.requires_grad)
        return alike and torch.equal(a.to_dense(), b.to_dense().to(a))
    if isinstance(a, np.ndarray) or scipy.sparse.issparse(a):
        return a.shape == b.shape and not (a != b).sum()
    if isinstance(a, nn.Module):
        return same_manifold(_settings(a), _settings(b))
    if isinstance(a, dict):
        return a.keys() == b.keys() and all(same_manifold(a[key], b[key]) for key in a)
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(same_manifold, a, b))
    if hasattr(a, "__dict__") and not callable(a):
        return same_manifold(_attributes(a), _attributes(b))
    return bool(a == b)


def _attributes(value: Any) -> dict[str, Any]:
    """Return the attributes that are not known to be caches."""
    is_known = type(value).__module__.partition(".")[0] in ("manifold_caution", "geoopt")
    found = {key: v for key, v in vars(value).items() if key not in _BOOKKEEPING}
    return {key: v for key, v in found.items() if not (is_known and key[0] == "_")}


def _settings(module: nn.Module) -> dict[str, Any]:
    parts = module.named_parameters(recurse=False), module.named_buffers(recurse=False)
    return _attributes(module) | dict(parts[0]) | dict(parts[1]) | dict(module.named_children())
