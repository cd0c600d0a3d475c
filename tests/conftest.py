import os
from pathlib import Path

import matplotlib
import pytest
import torch
from hypothesis import settings

matplotlib.use("agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the suite runs one process on each core


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def data():
    if "MANIFOLD_CAUTION_DATA" not in os.environ:
        pytest.skip("needs outside data: see docs/benchmarks.md")
    return Path(os.environ["MANIFOLD_CAUTION_DATA"])
