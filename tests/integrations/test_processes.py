"""What only a new process shows: the import, Numba's cache, and its pool of threads."""

import os
import shutil
import subprocess
import sys

from tests.test_project import ROOT

STEP = """
import torch, manifold_caution as mc
def step(size):
    p = torch.nn.Parameter(torch.ones(size))
    p.grad = torch.ones(size)
    mc.AdamW([p], lr=0.5, weight_decay=0).step()
    assert torch.allclose(p, torch.tensor(0.5))
"""


def run(code, *flags, cwd=ROOT, **environment):
    command = [sys.executable, *flags, "-c", code]
    done = subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


def test_the_import_is_silent_and_leaves_the_filters():
    code = "import warnings, scipy.optimize, torch; before = warnings.filters[:]\n"
    run(code + "import manifold_caution; assert warnings.filters == before", "-W", "error")


def test_a_damaged_cache_is_written_again(tmp_path):
    code = "import numpy as np\n"
    code += "from manifold_caution.problems.squares.graphs import fill_is_within as f\n"
    code += "assert f(np.arange(2), np.arange(1), 1.0, 1.0)\n"
    run(code, NUMBA_CACHE_DIR=str(tmp_path))
    for pattern in ("*.nbc", "*.nbi"):
        (file,) = tmp_path.rglob(pattern)
        file.write_bytes(file.read_bytes()[:50])
        run(code, NUMBA_CACHE_DIR=str(tmp_path))
        run(code + "assert f.stats.cache_hits", NUMBA_CACHE_DIR=str(tmp_path))


def test_everything_runs_with_no_folder_for_a_cache():
    read_only = """
import numba.core.caching as caching
def refuse(self):
    raise PermissionError
caching._CacheLocator.ensure_cache_path = refuse
"""
    run(read_only + STEP + "step(3); assert mc.minimize(sum, [1, 2], mc.Sphere()).success")


def test_a_small_step_starts_no_pool_and_none_fixes_how_processes_start():
    code = """
import multiprocessing, os, numba, numpy as np
torch.set_num_threads(2)
step(3)
if not (child := os.fork()):
    @numba.njit(parallel=True)
    def total(a):
        return (2 * a).sum()
    os._exit(int(total(np.ones(1000)) != 2000))
assert os.waitpid(child, 0)[1] == 0
step(100_000)
assert torch.get_num_threads() == 2
multiprocessing.set_start_method("spawn")
"""
    run(STEP + code)


def test_a_warm_cache_gives_the_bits_of_a_cold_one_until_a_constant_changes(tmp_path):
    shutil.copytree(ROOT / "manifold_caution", tmp_path / "manifold_caution")
    code = """
import numpy as np, torch, manifold_caution as mc
torch.manual_seed(0)
p, a = torch.nn.Parameter(torch.randn(700, 200)), np.random.default_rng(0).random((40, 5))
optimizer = mc.AdamP([p])
for threads in (1, 2):
    torch.set_num_threads(threads)
    p.grad = mc.Sphere(None).proju(p.detach(), torch.randn_like(p))
    optimizer.step()
print(p.double().square().sum().item())
"""
    solve = "print(mc.minimize(lambda x: (a * (x - 1) ** 4).sum(), a, mc.Stiefel()).x.tobytes())"
    settings = {"cwd": tmp_path, "NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    cold, warm = (run(code + solve, **settings) for _ in range(2))
    assert cold == warm
    masks = tmp_path / "manifold_caution/caution/masks.py"
    masks.write_text(masks.read_text().replace("MAX_ALPHA = 1000.0", "MAX_ALPHA = 1.0000"))
    assert run(code, **settings).split()[0] != cold.split()[0]


def test_everything_runs_with_numba_turned_off():
    solve = "assert mc.minimize(sum, [1, 2], mc.Sphere()).success\n"
    solve += "assert mc.minimize(lambda x: x[0] @ x[1], np.eye(3, 2) + 1, mc.Stiefel()).success\n"
    solve += "assert mc.least_squares(lambda x: x.diff() - 1, torch.zeros(200)).success"
    run(f"import numpy as np{STEP}step(3); step(100_000)\n{solve}", NUMBA_DISABLE_JIT="1")


def test_compiling_does_not_use_up_max_time(tmp_path):
    code = "import manifold_caution as mc\n"
    code += "assert mc.minimize(sum, [1, 2], mc.Sphere(), options={'max_time': 4}).success"
    run(code, NUMBA_CACHE_DIR=str(tmp_path))
