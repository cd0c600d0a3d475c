"""What a fused step is to do, in plain numbers that either backend can take.

Each has a `Kernel(targets, recipe, addresses)`. Its `run(addresses, averages, rates)` yields what
must be summed over the shards, and returns an `Outcome`.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

# How the update u comes from the gradient g and the buffers `first` and `second`.
ADAM = 0  # the buffers are Adam's moments
MOMENTUM = 1  # `first` is SGD's momentum
STEPPED = 2  # another optimizer has left x − u in `first`, and the new point goes there too

# The geometry.
FLAT = 0
SPHERE = 1
INVARIANT = 2  # AdamP's test picks a sphere for each point, one sphere, or flat space
BALL = 3  # Poincaré's
LORENTZ = 4

# The mask.
UNMASKED = 0
TANGENT = 1
AMBIENT = 2

# What becomes of each sphere's norm.
DRIFT = 0  # nothing, but for weight decay
KEEP = 1  # it is as before the step
RESTORE = 2  # it is the `radius`


class Target(NamedTuple):
    """One tensor that fills a block of memory, or this process's shard of one."""

    geometry: int
    points: int
    length: int
    """The entries of one point. A flat tensor is one point."""
    stride: int = 1
    """The distance between a point's entries, which is 1 for a row. That many points interleave."""
    norm_rule: int = DRIFT
    radius: float = 1.0
    whole_size: int = 0
    """The entries of all the shards together, for AdamP's test."""
    spans_shards: bool = False
    """Whether each point has entries in every shard."""


class Recipe(NamedTuple):
    """What all the targets of one kernel share."""

    rule: int
    mask: int
    dtype: torch.dtype
    """That of the gradients. In half precision, `shown` has it too, and all else is single."""
    device: torch.device


class Addresses(NamedTuple):
    """Where each target's tensors are, all in one memory order. An unused list may repeat `x`."""

    x: list[int]
    grad: list[int]
    first: list[int]
    second: list[int]
    shown: list[int]
    """The weight in half precision, of which `x` is the master copy."""
    step: list[int]
    """`ADAM`'s count of steps, in float32, which the kernel advances."""


class Rates(NamedTuple):
    """x ← (1 − lr·decay)·x − lr·α·(M ⊙ u⊥)⊥. A `STEPPED` update has its rate in it already."""

    lr: float | Tensor
    decay: float
    eps: float = 0.0
    """What AdamP's test adds to norms."""
    delta: float = 0.0
    """That test's threshold."""
    invariant_share: float = 0.0
    """The share of the decay that applies if the test finds spheres."""


class Outcome(NamedTuple):
    """What a step did to some tensors. It stays on the device until a user asks."""

    counts: Any = None
    """The voters that each mask kept, and all its voters: (2, tensors). None without a mask."""
    moves: Any = None
    """For each tensor, terms that add up to the square of its change. None if nothing moved."""
