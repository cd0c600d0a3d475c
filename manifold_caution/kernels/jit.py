"""How the CPU kernels are compiled."""

import numba

# These flags let sums vectorise. The rest of fastmath would assume that there are no NaNs.
_OPTIONS = {"fastmath": {"reassoc", "contract"}, "error_model": "numpy", "cache": True}

jit = numba.njit(**_OPTIONS)
inlined = numba.njit(inline="always", **_OPTIONS)
# For a function that allocates nothing. Threads would contend for each slice's reference count.
uncounted = numba.njit(_nrt=False, **_OPTIONS)
