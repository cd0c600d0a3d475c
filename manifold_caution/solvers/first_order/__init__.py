"""The methods that use only gradients: the hot loop, whose decisions are compiled."""

from .loop import FirstOrder

__all__ = ["FirstOrder"]
