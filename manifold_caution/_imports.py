"""Import geoopt before anything else does, without its warnings about `torch.jit.script`."""

import warnings

# These add warning filters of their own, which the block below would otherwise drop.
import scipy.optimize  # noqa: F401
import torch  # noqa: F401

with warnings.catch_warnings():
    warnings.filterwarnings("ignore", ".*torch.jit.script")
    import geoopt  # noqa: F401
