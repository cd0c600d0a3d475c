"""Like weights, held so that they step together: as a stack for torch, or a table for a kernel."""

from .fused import Fused
from .sorting import FusedChoice, Method, make_batches, make_stacks, parse_fused
from .stack import Batch, Stack, Tensors

__all__ = [
    "Batch",
    "Fused",
    "FusedChoice",
    "Method",
    "Stack",
    "Tensors",
    "make_batches",
    "make_stacks",
    "parse_fused",
]
