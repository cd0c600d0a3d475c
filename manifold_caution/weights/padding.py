"""An embedding's padding row, which must stay zero even where the manifold mixes rows."""

import torch
from torch import Tensor

from ..caution import CautiousManifold
from ..manifolds.linalg import seeded_normal
from .views import View


def padding_is_mixed(view: View, row: int | None, ndim: int) -> bool:
    """Whether there is a padding row that shares a point with other rows."""
    return row is not None and not view.rows_hold_points(ndim)


def padding_mask(view: View, row: int | None, ndim: int, like: Tensor) -> Tensor | None:
    """Return where the padding is in what the manifold sees, or None if it needs no care."""
    if not padding_is_mixed(view, row, ndim):
        return None
    mask = torch.zeros(view.shape, dtype=torch.bool, device=like.device)
    mask[row] = True
    return view.apply(mask)


def keep_padding(tensor: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
    """Put zeros in the padding of `tensor`, if that of the point `x` is zero."""
    return tensor if mask is None else tensor.masked_fill(mask & ~(x * mask).any(), 0)


def check_padding(manifold: CautiousManifold, x: Tensor, name: str, mask: Tensor | None) -> None:
    """Refuse a row of zeros that the frame mixes with others: holding it would leave the set."""
    if mask is None or manifold.has_ambient_coordinates or x[mask].any():
        return
    if manifold.at(x).vector(seeded_normal(x, seed=0).masked_fill(mask, 0))[mask].any():
        raise ValueError(
            f"{name} has a padding row, which cannot stay zero on {manifold.geometry!r}, because "
            "its metric mixes the rows. Leave out padding_idx, and mask the padded positions."
        )
