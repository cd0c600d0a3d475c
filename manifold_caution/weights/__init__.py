"""What a user has constrained: the records, views, master copies and shards of weights."""

from . import guards as guards
from .constrain import constrain, constraints, project, unconstrain, violations
from .files import load_constraints, save_constraints

__all__ = [
    "constrain",
    "constraints",
    "load_constraints",
    "project",
    "save_constraints",
    "unconstrain",
    "violations",
]
