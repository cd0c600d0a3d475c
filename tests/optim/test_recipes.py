"""AdamW, AdamP and SGDP against timm, torch and the paper's formulas."""

import copy
import re
import sys
from pathlib import Path
from types import SimpleNamespace

import geoopt
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import manifold_caution as mc
from benchmarks.common import timm_optimizer
from tests.optim.helpers import network, train
from tests.zoo import F64

# Invariant by rows, invariant as a whole, not invariant, a vector and a scalar.
SHAPES = [((6, 4, 3, 3), 3), ((5, 30), 2), ((7, 9), 0), ((11,), 0), ((), 0)]
both_paths = pytest.mark.parametrize("fused", [True, False])


def weights(dtype=F64):
    torch.manual_seed(0)
    return [nn.Parameter(torch.randn(shape, dtype=dtype)) for shape, _ in SHAPES]


def run(optimizer, steps):
    params = optimizer.param_groups[0]["params"]
    for step in steps:
        torch.manual_seed(step + 1)
        for p, (_, ndim) in zip(params, SHAPES, strict=True):
            grad = torch.randn_like(p)
            # Not quite tangent, as in training.
            p.grad = (
                mc.Sphere(None, ndim).proju(p.detach(), grad) + 1e-3 * p.detach() if ndim else grad
            )
        optimizer.step()
    return params


@both_paths
@pytest.mark.parametrize("caution", [True, False])
@pytest.mark.parametrize("nesterov", [True, False])
@pytest.mark.parametrize(
    ("name", "extra"), [("AdamP", {}), ("SGDP", {"momentum": 0.9, "dampening": 0.1})]
)
@pytest.mark.parametrize(("dtype", "atol"), [(F64, 1e-12), (torch.float32, 1e-5)])
def test_they_follow_timm_to_rounding(fused, caution, nesterov, name, extra, dtype, atol):
    options = {"lr": 0.01, "weight_decay": 0.1, "nesterov": nesterov, "caution": caution, **extra}
    theirs = getattr(timm_optimizer(name.lower()), name)(weights(dtype), **options)
    ours = getattr(mc, name)(weights(dtype), **options, fused=fused)
    assert_close(run(ours, range(20)), run(theirs, range(20)), rtol=0, atol=atol)
    assert_close(ours.state_dict()["state"], theirs.state_dict()["state"], rtol=0, atol=atol)


@pytest.mark.parametrize("name", ["adamp", "cadamp", "sgdp", "csgdp"])
def test_the_manuals_match_for_each_of_timms_names(name, monkeypatch):
    # timm's factory imports its models, which need torchvision, for a function that is not used.
    monkeypatch.setitem(sys.modules, "timm.models", SimpleNamespace(group_parameters=None))
    theirs = timm_optimizer("_optim_factory").create_optimizer_v2(
        weights(), name, lr=0.01, weight_decay=0.1
    )
    manual = (Path(__file__).parents[2] / "docs/migrating.md").read_text()
    call = re.search(rf'\| `"{name}"` \| `(.*?)`', manual)[1].replace("params", "params, 0.01")
    ours = eval(call[:-1] + ", weight_decay=0.1)", {"mc": mc, "params": weights()})
    assert_close(run(ours, range(10)), run(theirs, range(10)), rtol=0, atol=1e-12)


@pytest.mark.parametrize("caution", [True, False])
def test_adamp_resumes_from_timms_checkpoint(caution):
    theirs = timm_optimizer("adamp").AdamP(weights(), lr=0.01, caution=caution)
    ours = mc.AdamP(copy.deepcopy(run(theirs, range(5))))
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert_close(run(ours, range(5, 10)), run(theirs, range(5, 10)))


@both_paths
def test_the_ambient_mask_is_the_papers_c_adamp(fused):
    p = nn.Parameter(torch.randn(1, 40, dtype=F64))
    opt = mc.AdamP([p], lr=0.1, mask="ambient", fused=fused)
    sphere = mc.Sphere(None)
    moments = [0, 0]
    for step in (1, 2, 3):
        x = p.detach().clone()
        g = p.grad = sphere.proju(x, torch.randn_like(x))
        opt.step()
        moments = 0.9 * moments[0] + 0.1 * g, 0.999 * moments[1] + 0.001 * g * g
        u = moments[0] / (1 - 0.9**step) / ((moments[1] / (1 - 0.999**step)).sqrt() + 1e-8)
        keep = (u * g > 0).double()
        assert_close(p.detach(), x - 0.1 * sphere.proju(x, sphere.proju(x, u) * keep / keep.mean()))


@both_paths
@pytest.mark.parametrize("kind", [mc.AdamP, mc.SGDP])
@pytest.mark.parametrize("mask", ["tangent", "householder", "vector"])
def test_keep_norm_holds_the_norms_of_invariant_weights_alone(fused, kind, mask):
    start = weights()
    end = run(
        kind(weights(), lr=0.05, weight_decay=0.5, keep_norm=True, mask=mask, fused=fused),
        range(10),
    )
    assert_close(end[0].flatten(1).norm(dim=1), start[0].flatten(1).norm(dim=1))
    assert_close(end[1].norm(), start[1].norm())
    assert not torch.allclose(end[1].norm(dim=1), start[1].norm(dim=1))
    assert end[2].norm() < 0.9 * start[2].norm()


@both_paths
@pytest.mark.parametrize("options", [{}, {"amsgrad": True}, {"maximize": True}])
def test_adamw_equals_the_wrapper_around_torchs(fused, options):
    ours, theirs = network(F64), network(F64)
    train(ours, mc.AdamW(ours.parameters(), lr=0.01, fused=fused, **options), range(15))
    train(
        theirs, mc.Cautious(torch.optim.AdamW(theirs.parameters(), lr=0.01, **options)), range(15)
    )
    assert_close(ours.state_dict(), theirs.state_dict(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("dtype", [F64, torch.complex128])
def test_adamw_without_a_mask_resumes_from_torchs_checkpoint(dtype):
    theirs = torch.optim.AdamW(weights(dtype), lr=0.01)
    ours = mc.AdamW(copy.deepcopy(run(theirs, range(5))), mask=None)
    ours.load_state_dict(copy.deepcopy(theirs.state_dict()))
    assert_close(run(ours, range(5, 10)), run(theirs, range(5, 10)))


@both_paths
def test_the_decay_retraction_is_the_papers_sc_adamw(fused):
    manifold = mc.CautiousManifold(mc.Sphere(None), retraction="decay")
    x, g = torch.randn(2, 3, 8, dtype=F64)
    p = geoopt.ManifoldParameter(x.clone(), manifold)
    p.grad = g
    mc.AdamW([p], lr=0.1, weight_decay=0.2, eps=0, fused=fused).step()
    update = manifold.proju(x, g).sign()  # Adam's first
    assert_close(p.detach(), x - 0.1 * manifold.direction(x, update, g) - 0.1 * 0.2 * x)


@pytest.mark.parametrize(
    ("kind", "options", "message"),
    [
        (mc.AdamW, {"lr": -1}, "lr must be zero or positive, but is -1"),
        (mc.AdamP, {"betas": (0.9, 1)}, "betas must be"),
        (mc.SGDP, {"momentum": 1}, "momentum must be"),
        (mc.AdamP, {"mask": "spherical"}, "Unknown mask"),
        (mc.AdamW, {"differentiable": True}, "differentiable must be False"),
    ],
)
def test_bad_options_are_named(kind, options, message):
    with pytest.raises(ValueError, match=message):
        kind(weights(), **options)
