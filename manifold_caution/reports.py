"""`report`: the state of each weight during training, in numbers."""

import math
from typing import Any

import torch
from torch import nn

from ._arguments import require
from .manifolds.linalg import working_dtype
from .optim.base import ManifoldOptimizer
from .weights.constrain import constrained_weights, violation
from .weights.layouts import is_sharded

COLUMNS = "manifold", "moved", "violation", "step", "kept"


class Report(dict[str, dict[str, Any]]):
    """A dict of numbers for each weight's name, which prints as a table."""

    def __repr__(self) -> str:
        rows = [["weight", *COLUMNS]]
        rows += [[name, *(_cell(row[key]) for key in COLUMNS)] for name, row in self.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def _cell(value: str | float) -> str:
    return value if isinstance(value, str) else f"{value:.3g}"


def report(model: nn.Module, optimizer: ManifoldOptimizer | None = None) -> Report:
    """Describe each constrained weight, and each other weight that the last step took.

    This waits for the device, and gathers sharded weights, so every process must call it.

    Returns:
        For each name, a dict with these keys. A number that does not apply is NaN.

        - `manifold`: its `repr`.
        - `moved`: how far `constrain` moved the weight, over the norm that it had.
        - `violation`: as in `violations`.
        - `step`: how far the last step moved the weight, over the norm that it has. This and
          `moved` are in the Frobenius norm, on any manifold.
        - `kept`: the share of coordinates that the mask kept in that step.
    """
    fits = optimizer is None or isinstance(optimizer, ManifoldOptimizer)
    expected = "one of this package's, or another inside Cautious"
    require(fits, "optimizer", type(optimizer).__name__, expected)
    targets = {target.param: target for target in constrained_weights(model)}
    lengths, kept = (optimizer._step_lengths(), optimizer.kept_shares) if optimizer else ({}, {})
    found = Report()
    for name, param in model.named_parameters():
        if (target := targets.get(param)) or param in lengths:
            found[name] = {
                "manifold": repr(target.manifold) if target else "Euclidean()",
                "moved": target.moved if target else 0.0,
                "violation": violation(target) if target else 0.0,
                "step": float(lengths.get(param, math.nan) / _norm(param)),
                "kept": kept.get(param, math.nan),
            }
    return found


def _norm(param: Any) -> torch.Tensor:
    whole = param.detach().full_tensor() if is_sharded(param) else param.detach()
    return torch.linalg.vector_norm(whole, dtype=working_dtype(whole.dtype))
