"""How the CPU kernels are compiled."""

from collections.abc import Callable
from typing import Any

import numba

from .._private import NO_REFERENCE_COUNTS, cached_on_disk

# These flags let sums vectorise. The rest of fastmath would assume that there are no NaNs.
VECTORISED = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
# For loops and scalar code that is never passed as a C pointer. It takes a fifth off compiling.
LEAN = {"no_cfunc_wrapper": True, "no_rewrites": True}


def _compiler(**options: Any) -> Callable[[Callable], Any]:
    return lambda function: cached_on_disk(numba.njit(**options)(function))


jit = _compiler(**VECTORISED)
parallel = _compiler(parallel=True)
inlined = numba.njit(inline="always", **VECTORISED)
# For a function that allocates nothing. Threads would contend for each slice's reference count.
uncounted = _compiler(**NO_REFERENCE_COUNTS, **VECTORISED)
# For code that compares with NaN and infinity, or depends on the order of its sums.
cached = _compiler(error_model="numpy", **LEAN)
# For a function that only compiled code calls, and that is cached as part of its caller.
internal = numba.njit(no_cpython_wrapper=True, **LEAN, **VECTORISED)
