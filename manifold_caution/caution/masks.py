"""Masks: which coordinates of an update to keep, and the factor α that makes up for the rest."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .._arguments import choose
from ..manifolds import TangentSpace
from ..manifolds.linalg import dot, from_real_view, real_view, unit
from .parts import Parts

MaskFunction = Callable[[Tensor, Tensor], Tensor]
MaskChoice = str | MaskFunction | None
"""A mask as users give it: its name, a function (u⊥, g⊥) -> bool tensor, or None for no mask."""

MAX_ALPHA = 1000.0
"""The paper and timm clamp the share that is kept at 1e-3."""


class Proposal(NamedTuple):
    """An update that is to be masked, in the coordinates of `space`."""

    space: TangentSpace
    parts: Parts
    update: Tensor
    egrad: Tensor
    known_covector: Tensor | None

    @property
    def covector(self) -> Tensor:
        """g⊥."""
        known = self.known_covector
        return self.space.covector(self.egrad) if known is None else known


class Masked(NamedTuple):
    update: Tensor
    """M ⊙ u⊥."""
    counts: Tensor | None
    """The voters kept and all voters in each part, stacked. A voter is a coordinate where neither
    the update nor the gradient is zero."""


class Mask:
    """What a mask can do, and how it is applied."""

    choice: MaskChoice
    """How users and checkpoints spell it."""
    votes = True
    """Whether it drops anything."""
    compares_tangents = True
    """Whether it compares u⊥ with g⊥, and not u with g."""
    needs_frame = False
    """Whether it needs the manifold's Householder frame."""
    needs_points = False
    """Whether it must be told which entries make one point."""
    is_users = False
    """Whether it is a user's function, which is shown each weight alone and whole."""

    def is_entrywise(self, flat: bool) -> bool:
        """Whether it only compares signs entry by entry, in a `flat` space or a curved one."""
        return True

    def apply(self, proposal: Proposal) -> Masked:
        raise NotImplementedError

    def alpha(self, counts: Tensor) -> Tensor:
        """Return the factor that makes up for the voters that were dropped."""
        # A zero is no disagreement. Counted as one, it would send a lone embedding row too far.
        kept, voters = counts.clamp_min(1)
        return (voters / kept).clamp_max(MAX_ALPHA)

    def stays_tangent(self, space: TangentSpace) -> bool:
        """Whether what it keeps is tangent, so that it need not be projected again."""
        return False


class NoMask(Mask):
    choice, votes = None, False

    def apply(self, proposal: Proposal) -> Masked:
        return Masked(proposal.space.project(proposal.update), None)

    def stays_tangent(self, space: TangentSpace) -> bool:
        return True


class TangentMask(Mask):
    choice = "tangent"

    def apply(self, proposal: Proposal) -> Masked:
        u = proposal.space.project(proposal.update)
        return _by_sign(u, u, proposal.space.gradient_signs(u, proposal.covector), proposal.parts)


class AmbientMask(Mask):
    choice, compares_tangents = "ambient", False

    def apply(self, proposal: Proposal) -> Masked:
        space, parts, update, egrad, _ = proposal
        signs = space.gradient_signs(update, space.pullback(egrad))
        return _by_sign(space.project(update), update, signs, parts)


class HouseholderMask(Mask):
    choice, needs_frame, needs_points = "householder", True, True

    def is_entrywise(self, flat: bool) -> bool:
        return flat

    def apply(self, proposal: Proposal) -> Masked:
        space, parts, update, egrad, _ = proposal
        if space.frame_projects:
            u, g = update, space.pullback(egrad)
        else:
            u, g = space.project(update), proposal.covector
        frame = space.householder_frame
        coordinates = frame.enter(u)
        masked, counts = _by_sign(coordinates, coordinates, frame.enter(g), parts)
        return Masked(frame.leave(masked), counts)

    def stays_tangent(self, space: TangentSpace) -> bool:
        return space.frame_projects


class VectorMask(Mask):
    """Keeps or drops each point whole, by the sign of ⟨u⊥, g⊥⟩."""

    choice, needs_points = "vector", True

    def is_entrywise(self, flat: bool) -> bool:
        return False

    def apply(self, proposal: Proposal) -> Masked:
        space, parts = proposal.space, proposal.parts
        u = space.project(proposal.update)
        # Flat space has no points of its own, so there the whole tensor is one.
        ndim = (space.ndim or u.ndim - parts.batch_dims) + u.is_complex()
        a, b = _real(u), _real(proposal.covector)
        return _tallied(u, dot(unit(a, ndim), unit(b, ndim), ndim) > 0, _agreement(a, b), parts)

    def alpha(self, counts: Tensor) -> Tensor:
        return torch.ones_like(counts[0])


@dataclass(frozen=True, eq=False)
class FunctionMask(Mask):
    """Keeps the coordinates that the user's function picks."""

    choice: MaskFunction
    is_users = True

    def is_entrywise(self, flat: bool) -> bool:
        return False

    def apply(self, proposal: Proposal) -> Masked:
        u = proposal.space.project(proposal.update)
        a, b = _real(u), _real(proposal.covector)
        picked = torch.as_tensor(self.choice(a, b), device=u.device)
        if picked.dtype != torch.bool:
            raise TypeError(f"A mask must return a bool tensor, but returned {picked.dtype}.")
        try:
            picked = picked.expand(a.shape)
        except RuntimeError:
            raise ValueError(
                "A mask must return a tensor that broadcasts to the update's shape "
                f"{tuple(a.shape)}, but returned shape {tuple(picked.shape)}."
            ) from None
        return _tallied(u, picked, _agreement(a, b), proposal.parts)


NO_MASK, TANGENT, HOUSEHOLDER = NoMask(), TangentMask(), HouseholderMask()
AUTO = "auto"
"""The choice that leaves the mask to an optimizer or a solver."""
_NAMED = {
    str(mask.choice).lower(): mask
    for mask in (TANGENT, HOUSEHOLDER, VectorMask(), AmbientMask(), NO_MASK)
}


def parse_mask(choice: MaskChoice) -> Mask | None:
    """Return the mask that a user has chosen, or None if they leave the choice to us."""
    if choice is None or callable(choice):
        return NO_MASK if choice is None else FunctionMask(choice)
    is_proper = isinstance(choice, str) and choice in _NAMED
    return _NAMED.get(choice if is_proper else choose("mask", choice, [*_NAMED, AUTO]))


def _real(a: Tensor) -> Tensor:
    return real_view(a.detach() if a.requires_grad else a)


def _agreement(u: Tensor, g: Tensor) -> Tensor:
    """Return 1, −1 or 0 for each coordinate. The product u·g itself could underflow."""
    return u.sign().mul_(g.sign())


def _by_sign(u: Tensor, proposed: Tensor, g: Tensor, parts: Parts) -> Masked:
    """Keep the coordinates of `u` where `proposed` and `g` have one sign."""
    agreement = _agreement(_real(proposed), _real(g))
    margin = parts.total(agreement)
    keep = agreement.clamp_min_(0)
    kept = parts.total(keep)
    voters = margin.lerp_(kept, 2)  # 2·kept − margin
    is_plain = not (u.is_complex() or u.requires_grad)
    return Masked(keep.mul_(u) if is_plain else _weighted(u, keep), torch.stack([kept, voters]))


def _tallied(u: Tensor, keep: Tensor, agreement: Tensor, parts: Parts) -> Masked:
    votes = agreement.abs_()
    return Masked(_weighted(u, keep), torch.stack([parts.total(keep * votes), parts.total(votes)]))


def _weighted(u: Tensor, weights: Tensor) -> Tensor:
    """Multiply the real coordinates of `u` by `weights`. A NaN stays one, even if dropped."""
    return from_real_view(real_view(u) * weights, u)
