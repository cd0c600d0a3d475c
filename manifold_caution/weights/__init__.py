"""What a user has constrained: the records, views, master copies and shards of weights."""

from . import guards as guards
from .constrain import constrain, constraints, project, unconstrain, violations

__all__ = ["constrain", "constraints", "project", "unconstrain", "violations"]
