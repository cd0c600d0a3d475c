"""What a user has constrained: the records, views, master copies and shards of weights."""

from .constrain import constrain, constraints, project, unconstrain, violations

__all__ = ["constrain", "constraints", "project", "unconstrain", "violations"]
