"""How the CPU kernels are compiled."""

import numba

# These flags let sums vectorise. The rest of fastmath would assume that there are no NaNs.
VECTORISED = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
_OPTIONS = VECTORISED | {"cache": True}
# For loops and scalar code that is never passed as a C pointer. It takes a fifth off compiling.
LEAN = {"no_cfunc_wrapper": True, "no_rewrites": True}

jit = numba.njit(**_OPTIONS)
inlined = numba.njit(inline="always", **_OPTIONS)
# For a function that allocates nothing. Threads would contend for each slice's reference count.
uncounted = numba.njit(_nrt=False, **_OPTIONS)
# For code that compares with NaN and infinity, or depends on the order of its sums.
cached = numba.njit(error_model="numpy", cache=True, **LEAN)
# For a function that only compiled code calls, and that is cached as part of its caller.
internal = numba.njit(no_cpython_wrapper=True, **LEAN, **VECTORISED)
