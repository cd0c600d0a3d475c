"""What a fused step is to do to one tensor, in plain numbers that any backend can take."""

from typing import NamedTuple

# How the update u comes from the gradient g and the buffers `first` and `second`.
ADAM = 0  # the buffers are Adam's moments
MOMENTUM = 1  # `first` is SGD's momentum
STEPPED = 2  # another optimizer has left x − u in `first`, and the new point goes there too

# The geometry.
FLAT = 0
SPHERE = 1  # each run of `length` coordinates is a point
INVARIANT = 2  # AdamP's test picks spheres of `length` coordinates, one sphere, or flat space


# The mask.
UNMASKED = 0
TANGENT = 1
AMBIENT = 2

# What becomes of each sphere's norm.
DRIFT = 0  # nothing, but for weight decay
KEEP = 1  # it is as before the step
RESTORE = 2  # it is the `radius`


class Rule(NamedTuple):
    """first ← β₁·first + gain·g, and u = (carry·first + direct·g) / (√second·scale + eps).

    Only `ADAM` has `second`, and the division.
    """

    kind: int
    beta1: float = 0.0
    gain: float = 0.0
    carry: float = 1.0
    direct: float = 0.0
    beta2: float = 0.0
    scale: float = 1.0
    eps: float = 0.0


class Plan(NamedTuple):
    """x ← (1 − decay)·x − step_size·α·M ⊙ u⊥, and then each sphere's `norm_rule`."""

    geometry: int
    length: int  # of one point. `FLAT` has none, and takes tensors of any sizes
    mask: int
    step_size: float
    decay: float
    norm_rule: int = DRIFT
    radius: float = 1.0
    feed_tangent: bool = False  # whether the buffers are fed g⊥ in place of g
    eps: float = 0.0  # `INVARIANT`: what it adds to norms
    delta: float = 0.0  # `INVARIANT`: the test's threshold
    invariant_decay: float = 0.0  # `INVARIANT`: the decay if the test finds spheres
