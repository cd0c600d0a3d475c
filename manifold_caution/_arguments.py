"""Turn arguments as users bring them into the clean forms that the package works on."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

import numpy as np
import torch
from torch import Tensor


def choose(kind: str, name: object, choices: Iterable[str]) -> str:
    """Return the choice that `name` spells, whatever its letter case, hyphens or underscores."""
    known = {_letters(choice): choice for choice in choices}
    spelled = _letters(str(name))
    if isinstance(name, str) and spelled in known:
        return known[spelled]
    close = get_close_matches(spelled, known, n=1)
    hint = f" Did you mean {known[close[0]]!r}?" if close else ""
    offered = ", ".join(map(repr, known.values()))
    raise ValueError(f"Unknown {kind} {name!r}.{hint} Choose from {offered}.")


def _letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def as_tensor(value: Any, name: str) -> Tensor:
    """Return a tensor, array or nested list as a tensor. Integers become float64."""
    if not isinstance(value, Tensor):
        if np.ma.is_masked(value):
            raise TypeError(f"{name} has masked entries. Fill them, as with filled(0).")
        try:
            array = np.asarray(value)
            # The copy takes care of negative strides, read-only memory and byte order.
            value = torch.from_numpy(array.astype(array.dtype.newbyteorder("="), order="C"))
        except (TypeError, ValueError, RuntimeError) as error:
            raise TypeError(
                f"{name} must be a tensor, an array or a rectangular list of numbers, but is "
                f"{type(value).__name__} ({error})"
            ) from None
    return value if value.is_floating_point() or value.is_complex() else value.double()


def require(holds: object, name: str, value: object, expected: str) -> None:
    """Raise an error that names an argument, its value and its range, unless `holds`."""
    if not holds:
        raise ValueError(f"{name} must be {expected}, but is {value!r}.")
