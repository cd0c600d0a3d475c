"""What a step would cost a GPU, counted without one: operators, launches, waits and memory."""

import math
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

FREE = ("empty", "new_empty", "_unsafe_view", "lift_fresh", "_record_function", "_linalg_check")
FACTORIZATIONS = ("linalg_", "_linalg_", "geqrf", "ormqr")
SORT = 12
"""A radix sort of 32-bit keys takes four passes, a histogram, and some fills and copies."""
LIST_CHUNK, LIST_BLOCKS, LIST_TENSORS = 65536, 320, 48
"""One launch of a foreach operator takes this many chunks of this size, or this many tensors."""
CAT_TENSORS = 64


class Counter(TorchDispatchMode):
    """Counts the operators that touch a device, other than views and allocations.

    On the meta device, a value that is read counts as a wait, and is 1.
    """

    def __init__(self, device: str) -> None:
        super().__init__()
        self.device, self.operators, self.launches, self.waits = device, 0, 0, 0
        self.factorizations = self.peak = self._held = 0
        """The SVDs and eigendecompositions, and the most bytes that new tensors held at once."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, func.overloadpacket.__name__
        source = args[0].device.type if args and isinstance(args[0], Tensor) else None
        goal = torch.device(kwargs.get("device") or source or "cpu").type
        if name == "_local_scalar_dense" and source == self.device:
            self.waits += 1
            return 1.0 if source == "meta" else func(*args, **kwargs)
        if name == "_to_copy" and source != goal and not kwargs.get("non_blocking"):
            self.waits += 1
            if source == "meta":
                return torch.ones(args[0].shape, dtype=kwargs.get("dtype") or args[0].dtype)
        result = func(*args, **kwargs)
        tensors = [t for t in tree_leaves((args, result)) if isinstance(t, Tensor)]
        if any(t.device.type == self.device for t in tensors):
            if not (func.is_view or name.startswith(FREE)):
                self.operators += 1
                self.launches += _launches(name, args)
                self.factorizations += "svd" in name or "eig" in name
            self._note_memory(tree_leaves((args, kwargs)), tree_leaves(result))
        return result

    def _note_memory(self, given: list[Any], made: list[Any]) -> None:
        old = [t.untyped_storage() for t in given if isinstance(t, Tensor) and not t.is_sparse]
        for storage in (
            t.untyped_storage() for t in made if isinstance(t, Tensor) and not t.is_sparse
        ):
            if not any(storage is known for known in old):
                self._hold(storage.nbytes())
                weakref.finalize(storage, self._hold, -storage.nbytes())

    def _hold(self, size: int) -> None:
        self._held += size
        self.peak = max(self.peak, self._held)


def _launches(name: str, args: Any) -> int:
    if name.startswith("_foreach"):
        lists = [a for a in args if isinstance(a, list | tuple) and isinstance(a[0], Tensor)]
        forms = [[(t.shape, t.stride()) for t in tensors] for tensors in lists]
        if any(form != forms[0] for form in forms):  # torch then loops over the tensors
            return len(args[0])
        chunks = sum(math.ceil(t.numel() / LIST_CHUNK) for t in args[0])
        return math.ceil(chunks / LIST_BLOCKS) + (len(args[0]) - 1) // LIST_TENSORS
    if name in ("cat", "stack"):
        return math.ceil(len(args[0]) / CAT_TENSORS)
    if name.startswith(FACTORIZATIONS) and "norm" not in name:  # CUDA may loop over a batch
        return args[0].shape[:-2].numel()
    if name == "baddbmm":
        return 2  # it first copies its addend into the result
    return SORT if name in ("sort", "median") else 1


class Accelerator(TorchFunctionMode):
    """Every tensor denies that it is on a CPU, so that real numbers take an accelerator's path."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return False if func == Tensor.is_cpu.__get__ else func(*args, **(kwargs or {}))


def count(run: Callable[[], Any], device: str = "meta") -> Counter:
    with Counter(device) as counter:
        run()
    return counter
