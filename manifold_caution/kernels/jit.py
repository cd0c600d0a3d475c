"""How the CPU kernels are compiled."""

import hashlib
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numba

from .._private import NO_REFERENCE_COUNTS, cached_on_disk
from .._settings import clock

IS_ON = not numba.config.DISABLE_JIT
"""If not, torch takes over from the kernels that read raw memory or NumPy's records."""

# These flags let sums vectorise. The rest of fastmath would assume that there are no NaNs.
VECTORISED = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
# For loops and scalar code that is never passed as a C pointer. It takes a fifth off compiling.
LEAN = {"no_cfunc_wrapper": True, "no_rewrites": True}


def _digest_of_sources() -> str:
    """Numba watches only a function's own file, though it compiles in constants from others."""
    package = Path(__file__).parent.parent
    above = ("weights", "batches", "optim")  # nothing that is compiled imports from these
    files = (f for f in sorted(package.rglob("*.py")) if f.parent.name not in above)
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()


_SOURCES = _digest_of_sources()


def _compiler(**options: Any) -> Callable[[Callable], Any]:
    def decorate(function: Callable) -> Any:
        dispatcher = cached_on_disk(numba.njit(**options)(function), _SOURCES)
        if IS_ON:
            dispatcher.compile = partial(_off_the_clock, dispatcher.compile)
        return dispatcher

    return decorate


def _off_the_clock(compile_for: Callable, signature: Any) -> Any:
    with clock.compiling:
        return compile_for(signature)


parallel = _compiler(parallel=True)
inlined = numba.njit(inline="always", **VECTORISED)
# For a function that allocates nothing. Threads would contend for each slice's reference count.
uncounted = _compiler(**NO_REFERENCE_COUNTS, **VECTORISED)
# For code that compares with NaN and infinity, or depends on the order of its sums.
cached = _compiler(error_model="numpy", **LEAN)
# For a function that only compiled code calls, and that is cached as part of its caller. Unless it
# is inlined, a cold process calls its first copy and a warm one the caller's, whose sums differ.
_INTERNAL = {"no_cpython_wrapper": True, "forceinline": True} | LEAN | VECTORISED
internal = numba.njit(**_INTERNAL)
internal_uncounted = numba.njit(**_INTERNAL, **NO_REFERENCE_COUNTS)
