"""Numba's thread pool, used as torch's settings allow. Work for one thread does not start it."""

import multiprocessing
import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import numba
import torch

SMALLEST_THREADED = 32768
"""torch's own grain size, below which waking threads costs more than they save."""


class _Pool:
    def __init__(self) -> None:
        # Numba's fallback pool aborts the process if two threads enter it at once.
        self.lock = threading.Lock()
        self.size = numba.config.NUMBA_NUM_THREADS
        self._has_started = False
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forked)

    def _forked(self) -> None:
        self.size = 1  # OpenMP's threads do not survive a fork

    def _start(self) -> None:
        """Start the pool, and undo what that does to torch's threads and to multiprocessing."""
        wanted, method = torch.get_num_threads(), multiprocessing.get_start_method(allow_none=True)
        numba.get_num_threads()
        if torch.get_num_threads() != wanted:
            torch.set_num_threads(wanted)
        multiprocessing.set_start_method(method, force=True)
        self._has_started = True

    @contextmanager
    def using(self, threads: int) -> Iterator[int]:
        with self.lock:
            if not self._has_started:
                self._start()
            before = numba.get_num_threads()
            if before != threads:
                numba.set_num_threads(threads)
            try:
                yield threads
            finally:
                if before != threads:
                    numba.set_num_threads(before)


_pool = _Pool()


def numba_threads(elements: int) -> AbstractContextManager[int]:
    """Reserve as many threads as torch would use on that many elements, and say how many."""
    threads = min(torch.get_num_threads(), _pool.size) if elements >= SMALLEST_THREADED else 1
    return nullcontext(1) if threads == 1 else _pool.using(threads)
