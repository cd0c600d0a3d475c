"""The Triton kernels equal the plain step: on a GPU if there is one, or else in the interpreter."""

import math
import os
import subprocess
import sys

import pytest
import torch
import triton
from torch.testing import assert_close
from triton.backends.compiler import GPUTarget

import manifold_caution as mc
from manifold_caution.kernels import Plan, Rule, cuda, dispatch, plan
from manifold_caution.weights import weight
from tests.kernels.cases import TABLE, run
from tests.optim.helpers import on

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


@pytest.fixture
def launched(monkeypatch):
    """Send fused steps to Triton, and list them."""
    if DEVICE == "cpu":
        monkeypatch.setattr(weight, "backend_for", lambda _, __, fused: "cuda" if fused else None)
    steps = []
    monkeypatch.setattr(dispatch, "backend", lambda name: steps.append(name) or cuda)
    return steps


@pytest.mark.parametrize(("kind", "geometry", "mask"), TABLE)
@pytest.mark.parametrize("shape", [(5, 13), (4, 1100)])
def test_the_triton_step_equals_the_plain_one(kind, geometry, mask, shape, launched):
    fused, plain = (
        run(kind, geometry, mask, shape, on, torch.float32, DEVICE, 2) for on in ("triton", False)
    )
    assert launched == ["cuda"] * 2
    # In float32 a coordinate at the edge of the mask may fall either way, and that moves α.
    assert_close(fused, plain, rtol=1e-3, atol=2e-5, equal_nan=True)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy
@pytest.mark.parametrize("kind", [mc.AdamW, mc.AdamP])
def test_a_nan_gradient_shows_in_the_weight(kind, launched):
    params = [on(mc.Sphere(), 3, 5, dtype=torch.float32), torch.nn.Parameter(torch.ones(3, 5))]
    for p in params:
        p.data = p.data.to(DEVICE)
        p.grad = torch.ones_like(p)
        p.grad[1, 2] = math.nan
    kind(params, fused="triton").step()
    assert len(launched) == 2
    assert all(p[1, 2].isnan() for p in params)


def compile_for_sm_90():
    for kind, geometry, length, mask in [
        (plan.ADAM, plan.FLAT, 2**20, plan.TANGENT),
        (plan.ADAM, plan.SPHERE, 256, plan.TANGENT),
        (plan.ADAM, plan.INVARIANT, 4096, plan.TANGENT),
        (plan.MOMENTUM, plan.INVARIANT, 64, plan.AMBIENT),
        (plan.STEPPED, plan.SPHERE, 2**20, plan.UNMASKED),
    ]:
        described = Plan(geometry, length, mask, 0.1, 0.0, feed_tangent=geometry == plan.SPHERE)
        described = described._replace(norm_rule=[plan.DRIFT, plan.RESTORE, plan.KEEP][geometry])
        _, scalars, stages = cuda.launches(2**20, Rule(kind), described)
        for constants in stages:
            types = ["*fp32"] * 6 + ["i32" if isinstance(s, int) else "fp32" for s in scalars]
            types += ["constexpr"] * len(constants)
            signature = dict(zip(cuda.stage_kernel.arg_names, types, strict=True))
            source = triton.compiler.ASTSource(cuda.stage_kernel, signature, constants)
            compiled = triton.compile(source, GPUTarget("cuda", 90, 32))
            print(
                ".target sm_90" in compiled.asm["ptx"] and compiled.asm["cubin"][:4] == b"\x7fELF"
            )


def test_every_stage_compiles_for_sm_90(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.integrations.test_triton"]
    printed = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, text=True, check=True
    )
    assert printed.stdout.split() == ["True"] * 16


if __name__ == "__main__":
    compile_for_sm_90()
