import os
import zlib
from collections import Counter
from pathlib import Path

import matplotlib
import pytest
import torch
from hypothesis import settings

matplotlib.use("agg")
settings.register_profile("quick", derandomize=True, deadline=None, max_examples=20, database=None)
settings.load_profile("quick")
torch.set_num_threads(1)  # the suite runs one process on each core

SWEEP, STRIDE = 8, 5
"""Of a test with at least so many cases, the quick part takes about one in so many."""


def pytest_addoption(parser):
    parser.addoption(
        "--part", choices=("quick", "rest"), help="a sample of each sweep, or the rest"
    )


def pytest_collection_modifyitems(config, items):
    def is_quick(item):
        return cases[item.function] < SWEEP or zlib.crc32(item.name.encode()) % STRIDE == 0

    if part := config.getoption("--part"):
        cases = Counter(item.function for item in items)
        items[:] = [item for item in items if is_quick(item) == (part == "quick")]


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def kernel_runs(monkeypatch):
    """List the steps that the CPU's kernel takes."""
    from manifold_caution.kernels.cpu import Kernel

    calls, run = [], Kernel.run
    monkeypatch.setattr(Kernel, "run", lambda *args: calls.append(None) or run(*args))
    return calls


@pytest.fixture
def data():
    if "MANIFOLD_CAUTION_DATA" not in os.environ:
        pytest.skip("needs outside data: see docs/benchmarks.md")
    return Path(os.environ["MANIFOLD_CAUTION_DATA"])
