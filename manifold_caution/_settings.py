"""Change torch's settings for a while, and put them back even if threads overlap."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch

from ._private import any_autocast_is_on, matmul_precision


class Shared:
    """A change to the whole process. The first to enter makes it, and the last undoes it."""

    def __init__(self, change: Callable[[], AbstractContextManager]) -> None:
        self._change, self._lock, self._stack = change, threading.Lock(), ExitStack()
        self.users = 0

    def __enter__(self) -> None:
        with self._lock:
            if not self.users:
                self._stack.enter_context(self._change())
            self.users += 1

    def __exit__(self, *_: Any) -> None:
        with self._lock:
            self.users -= 1
            if not self.users:
                self._stack.close()


def _products_are_rounded() -> bool:
    return not {matmul_precision("cuda"), matmul_precision("mkldnn")} <= {"none", "ieee"}


@Shared
@contextmanager
def _exact_products() -> Iterator[None]:
    """Turn off TF32, and its like on a CPU. torch has an old and a new setting for that."""
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.mkldnn.matmul]  # type: ignore[attr-defined]
    old, new = "highest", [backend.fp32_precision for backend in backends]
    with suppress(RuntimeError):  # the old one cannot be read if only the new one was set
        old = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(old)
        for backend, value in zip(backends, new, strict=True):
            backend.fp32_precision = "none"  # which inherits, as it may have done before
            if backend.fp32_precision != value:
                backend.fp32_precision = value


def is_full_precision() -> bool:
    return not (any_autocast_is_on() or _exact_products.users or _products_are_rounded())


def full_precision() -> AbstractContextManager:
    """Turn off autocast and TF32, with which a matrix would be orthonormal only to three digits."""
    if is_full_precision():
        return nullcontext()
    stack, accelerator = ExitStack(), torch.accelerator.current_accelerator()
    for device in ("cpu", *([accelerator.type] if accelerator else [])):
        if torch.is_autocast_enabled(device):
            stack.enter_context(torch.autocast(device, enabled=False))
    if _exact_products.users or _products_are_rounded():
        stack.enter_context(_exact_products)
    return stack


@contextmanager
def geometry_settings() -> Iterator[None]:
    """The settings under which weights are moved: full precision, and no autograd."""
    with torch.no_grad(), full_precision():
        yield


def is_capturing(device: torch.device) -> bool:
    """Whether work for this device is being recorded in a CUDA graph, and not run."""
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


@Shared
@contextmanager
def exact_convolutions() -> Iterator[None]:
    """Turn off TF32 in cuDNN, which has it by default. Its old setting must agree with its new."""
    cudnn: Any = torch.backends.cudnn
    old, new = True, [cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision]
    with suppress(RuntimeError):  # the old one cannot be read if only the new one was set
        old = cudnn.allow_tf32
    cudnn.allow_tf32 = False
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
    try:
        yield
    finally:
        cudnn.allow_tf32 = old
        cudnn.conv.fp32_precision, cudnn.rnn.fp32_precision = new


class _OneThread:
    """Holds torch to one thread. A thread has its own count, and a new one takes the last set."""

    def __init__(self) -> None:
        self._noted, self._usual = Shared(self._note), 1

    def _note(self) -> AbstractContextManager:
        self._usual = torch.get_num_threads()
        return nullcontext()

    @contextmanager
    def __call__(self) -> Iterator[None]:
        with self._noted:
            torch.set_num_threads(1)
            try:
                yield
            finally:
                torch.set_num_threads(self._usual)


one_thread = _OneThread()


class _Clock:
    """Tells the time in seconds, and stands still while code is `compiling`."""

    def __init__(self) -> None:
        self.compiling, self._lost = Shared(self._stopped), 0.0

    @contextmanager
    def _stopped(self) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self._lost += time.perf_counter() - start

    def __call__(self) -> float:
        return time.perf_counter() - self._lost


clock = _Clock()


@contextmanager
def step_settings() -> Iterator[None]:
    """`geometry_settings` for an optimizer or a solver, whose tensors outlast inference mode."""
    with torch.inference_mode(False), torch.no_grad(), full_precision():
        yield
