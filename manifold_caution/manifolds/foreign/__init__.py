"""geoopt's manifolds, and those that users write against its interface, as ours."""

from .adapter import adapt

__all__ = ["adapt"]
