"""The README's example runs from an installed copy, in a new environment outside the checkout."""

import os
import subprocess
import sys
import venv

import pytest

from tests.test_project import ROOT, examples


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_readmes_example(source, tmp_path):
    def run(*command):
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return done

    venv.create(tmp_path / "env", with_pip=True)
    python, package = tmp_path / "env/bin/python", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        run("git", "clone", ROOT, "clone")
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "./clone")
        (package,) = tmp_path.glob("*.whl")
    # Without the pin, pip would fetch a CUDA build of several gigabytes.
    run(python, "-m", "pip", "install", "--no-compile", "torch==2.13.0", package)
    program = examples(ROOT / "README.md") + "\nprint(mc.__file__)"
    finished = run(python, "-c", program)
    assert finished.stderr == ""
    installed = finished.stdout.splitlines()[-1]
    assert installed.startswith(str(tmp_path / "env"))
    assert os.path.exists(installed.replace("__init__.py", "py.typed"))


def test_the_torchrun_example_trains_and_goes_on_at_another_world_size(tmp_path):
    def first_loss(processes):
        launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
        loopback = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
        command = [*launcher, *loopback, ROOT / "examples/distributed.py", tmp_path]
        environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
        printed = subprocess.run(
            command, stdout=subprocess.PIPE, text=True, check=True, env=environment, timeout=200
        )
        return float(printed.stdout.split()[3].rstrip(","))

    assert first_loss(2) > 5 * first_loss(1)
