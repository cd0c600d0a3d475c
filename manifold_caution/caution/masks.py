"""Masks: which coordinates of an update to keep, and the factor α that makes up for the rest."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._arguments import choose
from .._private import foreach
from ..manifolds.linalg import dot, from_real_view, real_view, total, unit

MaskFunction = Callable[[Tensor, Tensor], Tensor]
Mask = str | MaskFunction | None
"""The name of a mask, a function (u⊥, g⊥) -> bool tensor, or None for no mask."""

MASKS = ("tangent", "householder", "vector", "ambient", "none", "auto")
MAX_ALPHA = 1000.0
"""The paper and timm clamp the share that is kept at 1e-3."""


def parse_mask(mask: Mask) -> Mask:
    """Return a mask under its proper name, with None for "none"."""
    if mask is None or callable(mask):
        return mask
    name = choose("mask", mask, MASKS)
    return None if name == "none" else name


class Vote(NamedTuple):
    """The outcome of comparing an update with a gradient."""

    keep: Tensor
    """1 where the update is kept and 0 where it is dropped."""
    counts: Tensor
    """The voters kept and all voters in each problem, stacked. A voter is a coordinate where
    neither the update nor the gradient is zero."""


def alpha(counts: Tensor) -> Tensor:
    """Return the factor that makes up for the voters that were dropped."""
    # A zero is no disagreement. Counted as one, it would send a lone embedding row too far.
    kept, voters = counts.clamp_min(1)
    return (voters / kept).clamp_max(MAX_ALPHA)


def _agreement(u: Tensor, g: Tensor) -> Tensor:
    """Return 1, −1 or 0 for each coordinate. The product u·g itself could underflow."""
    return u.sign().mul_(g.sign())


def by_sign(u: Tensor, g: Tensor, batch_dims: int) -> Vote:
    """Keep the coordinates where the real tensors `u` and `g` have one sign."""
    agreement = _agreement(u, g)
    margin = total(agreement, u.ndim - batch_dims)
    keep = agreement.clamp_min_(0)
    kept = total(keep, u.ndim - batch_dims)
    return Vote(keep, torch.stack([kept, 2 * kept - margin]))


def each_by_sign(us: Sequence[Tensor], gs: Sequence[Tensor]) -> tuple[Sequence[Tensor], Tensor]:
    """Do as `by_sign` for lists of tensors. Return what each keeps, and the stacked counts."""
    keeps = foreach.sign(us)
    foreach.mul_(keeps, foreach.sign(gs))
    voters = torch.stack(foreach.norm(keeps, 1))
    foreach.clamp_min_(keeps, 0)
    return keeps, torch.stack([torch.stack(foreach.norm(keeps, 1)), voters])


def by_choice(mask: Mask, u: Tensor, g: Tensor, batch_dims: int) -> Vote:
    """Vote by the user's function if the mask is one, and otherwise by sign."""
    return by_function(mask, u, g, batch_dims) if callable(mask) else by_sign(u, g, batch_dims)


def by_function(function: MaskFunction, u: Tensor, g: Tensor, batch_dims: int) -> Vote:
    """Keep the coordinates that the user's function picks."""
    picked = torch.as_tensor(function(u, g), device=u.device)
    if picked.dtype != torch.bool:
        raise TypeError(f"A mask must return a bool tensor, but returned {picked.dtype}.")
    try:
        keep = picked.expand(u.shape).to(u.dtype)
    except RuntimeError:
        raise ValueError(
            f"A mask must return a tensor that broadcasts to the update's shape {tuple(u.shape)}, "
            f"but returned shape {tuple(picked.shape)}."
        ) from None
    return _tally(keep, u, g, batch_dims)


def by_point(u: Tensor, g: Tensor, ndim: int, batch_dims: int) -> Vote:
    """Keep or drop each point of `ndim` axes whole, by the sign of ⟨u, g⟩."""
    keep = (dot(unit(u, ndim), unit(g, ndim), ndim) > 0).to(u.dtype)
    return _tally(keep, u, g, batch_dims)


def _tally(keep: Tensor, u: Tensor, g: Tensor, batch_dims: int) -> Vote:
    votes, ndim = _agreement(u, g).abs_(), u.ndim - batch_dims
    return Vote(keep, torch.stack([total(keep * votes, ndim), total(votes, ndim)]))


def weighted(u: Tensor, weights: Tensor) -> Tensor:
    """Multiply the real coordinates of `u` by `weights`. A NaN stays one, even if dropped."""
    return from_real_view(real_view(u) * weights, u)
