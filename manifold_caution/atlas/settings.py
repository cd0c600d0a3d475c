"""The options that the optimizer and the solver share."""

import math
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from .._arguments import require

_COUNTS = ("total_steps", "probe_every", "lookahead_steps")
_AMOUNTS = ("lr", "weight_decay", "tolerance", "min_radius", "sam_rho")


def check_settings(settings: Mapping[str, Any]) -> None:
    for name, value in settings.items():
        if name in _COUNTS and not (name == "probe_every" and value is None):
            require(
                isinstance(value, Integral) and int(value) >= 1, name, value, "a positive integer"
            )
        elif name in _AMOUNTS:
            require(0 <= value < math.inf, name, value, "zero or positive")
        elif name == "lookahead_alpha":
            require(0 < value <= 1, name, value, "in (0, 1]")
