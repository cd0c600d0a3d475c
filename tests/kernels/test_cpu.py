import multiprocessing
import subprocess
import sys
import tracemalloc

import pytest
import torch
from torch.testing import assert_close

import manifold_caution as mc
from tests.kernels.cases import KINDS, TABLE, run
from tests.optim.helpers import assert_identical, on


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize(("kind", "geometry", "mask"), TABLE)
# Small; too large to store the whole update; and with rows of more than one segment.
@pytest.mark.parametrize("shape", [(7, 13), (700, 200), (4, 35_000)])
def test_the_fused_step_equals_the_plain_one(kind, geometry, mask, shape, kernel_runs):
    plain = run(kind, geometry, mask, shape, fused=False)
    assert not kernel_runs
    assert_close(
        run(kind, geometry, mask, shape, fused=None), plain, rtol=1e-9, atol=1e-11, equal_nan=True
    )
    assert len(kernel_runs) == 3


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("geometry", ["flat", "sphere", "invariant rows"])
def test_float32_agrees_too(kind, geometry):
    fused, plain = (
        run(kind, geometry, "tangent", (30, 50), on, torch.float32) for on in (True, False)
    )
    assert_close(fused, plain)


@pytest.mark.parametrize("geometry", ["invariant rows", "invariant but for one row", "sphere"])
def test_the_result_does_not_depend_on_the_number_of_threads(geometry, request):
    alone = run("AdamP", geometry, "tangent", (700, 200), True, torch.float32)
    request.getfixturevalue("two_threads")
    assert_identical(run("AdamP", geometry, "tangent", (700, 200), True, torch.float32), alone)


@pytest.mark.parametrize("make", [mc.AdamW, mc.AdamP, mc.SGDP])
def test_extra_memory_is_at_most_one_copy_of_the_largest_tensor(make):
    params = [on(mc.Sphere(), 2000, 256), torch.nn.Parameter(torch.randn(1000, 256))]
    opt = make(params)
    for p in params:
        p.grad = torch.randn_like(p)
    opt.step()
    tracemalloc.start()
    opt.step()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak <= params[0].nbytes + 10_000  # Python's own objects


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_child_can_step(two_threads):
    p = torch.nn.Parameter(torch.ones(100_000))
    p.grad, opt = torch.ones(100_000), mc.AdamW([p])
    opt.step()
    child = multiprocessing.get_context("fork").Process(target=opt.step, daemon=True)
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_numba_is_imported_late_and_leaves_torchs_threads_alone():
    program = """
import sys, torch, manifold_caution as mc
assert not {"numba", "matplotlib", "triton"} & set(sys.modules)
torch.set_num_threads(1)
p = torch.nn.Parameter(torch.ones(100_000))
p.grad = torch.ones(100_000)
mc.AdamW([p]).step()
assert "numba" in sys.modules and torch.get_num_threads() == 1
"""
    finished = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert (finished.returncode, finished.stderr) == (0, "")
