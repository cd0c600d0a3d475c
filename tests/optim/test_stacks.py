"""Like weights step together, in few operators, and as each would alone."""

from functools import partial

import geoopt
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import manifold_caution as mc
from benchmarks.common import peak_bytes
from benchmarks.counting import count
from manifold_caution.batches import sorting
from manifold_caution.caution.parts import Tiles
from manifold_caution.manifolds.linalg import orthonormalize_without_waiting
from tests.optim.helpers import assert_identical
from tests.zoo import F64, OURS

MAKERS = {
    "AdamW": lambda p, **o: mc.AdamW(p, lr=0.02, amsgrad=True, fused=False, **o),
    "AdamP": lambda p, **o: mc.AdamP(p, lr=0.02, weight_decay=0.1, nesterov=True, fused=False, **o),
    "SGDP": lambda p, **o: mc.SGDP(p, lr=0.02, momentum=0.9, keep_norm=True, fused=False, **o),
    "Cautious": lambda p, **o: mc.Cautious(
        torch.optim.AdamW(p, 0.02, foreach=True), fused=False, **o
    ),
}


def together_and_alone(make, build):
    """Step some weights in one group, and their twins in a group each."""
    runs = []
    for grouped in (True, False):
        torch.manual_seed(0)
        params = [build() for _ in range(3)]
        optimizer = make(params if grouped else [{"params": [p]} for p in params])
        for step in range(3):
            for k, p in enumerate(params):
                grad = torch.randn_like(p)
                grad = mc.Sphere(None).proju(p.detach(), grad) if k == 2 else grad  # for AdamP
                p.grad = None if (k, step) == (1, 1) else grad
            optimizer.step()
        shares = [optimizer.kept_shares.get(p, 0.0) for p in params]
        runs.append(([p.detach().data for p in params], optimizer.state_dict()["state"], shares))
    assert all(x.isfinite().all() for x in runs[0][0])
    return runs


@pytest.mark.parametrize("name", ["AdamW", "Cautious"])
@pytest.mark.parametrize("manifold", OURS)
def test_a_stack_steps_as_its_weights_would_alone(manifold, name):
    case = OURS[manifold]
    assert_close(
        *together_and_alone(
            MAKERS[name], lambda: geoopt.ManifoldParameter(case.point((2,)), case.manifold)
        )
    )


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("mask", ["tangent", "householder", "vector", "ambient", None])
@pytest.mark.parametrize("kind", ["plain", "complex", "bfloat16", "stiefel"])
def test_under_every_mask_and_for_plain_weights(kind, mask, name):
    def build():
        if kind == "stiefel":
            return geoopt.ManifoldParameter(mc.Stiefel().random(5, 3, dtype=F64))
        dtype = {"plain": F64, "complex": torch.complex128, "bfloat16": torch.bfloat16}[kind]
        return nn.Parameter(torch.randn(5, 30, dtype=dtype))

    assert_close(*together_and_alone(lambda p: MAKERS[name](p, mask=mask), build))


def layers(depth, manifold, make, device="cpu", dtype=None, width=8):
    model = nn.Sequential(
        *(nn.Linear(width, width, device=device, dtype=dtype) for _ in range(depth))
    )
    if manifold is not None:
        mc.constrain(model, "*.weight", manifold())
    for p in model.parameters():
        p.grad = torch.ones_like(p)
    optimizer = make(model.parameters())
    count(optimizer.step, device)
    return optimizer


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("manifold", [None, mc.Sphere, mc.Stiefel])
def test_ten_times_the_layers_take_no_more_of_our_operators_and_none_waits(manifold, dtype, name):
    def make(params):  # torch's AdamW reads each of its counts of steps
        if name == "Cautious":
            return mc.Cautious(torch.optim.SGD(params, 0.1, 0.9, foreach=True))
        return MAKERS[name](params)

    few, many = (count(layers(n, manifold, make, "meta", dtype).step) for n in (4, 40))
    assert (many.operators, many.waits) == (few.operators, 0)


@pytest.mark.parametrize("manifold", [None, mc.Stiefel])
def test_chunks_bound_the_extra_memory(manifold, monkeypatch):
    monkeypatch.setattr(sorting, "HOST_CHUNK", 2**14)
    few, many = (peak_bytes(layers(n, manifold, MAKERS["AdamW"], width=64).step) for n in (8, 64))
    assert many < 2 * few


@pytest.mark.parametrize("dtype", [torch.float32, F64, torch.complex64])
@pytest.mark.parametrize("length", [1e-3, 1, 1e3, 1e6, 1e25])
def test_the_retraction_that_never_waits_is_qr(length, dtype):
    x = mc.Stiefel().random(4, 50, 6, dtype=dtype).data
    v = mc.Stiefel().proju(x, torch.randn_like(x))
    if length < 1e10:
        v[0] = mc.Stiefel().proju(x[0], torch.randn(50, 1, dtype=dtype) @ v[0, :1])  # of low rank
    q, eps = orthonormalize_without_waiting(x + length * v), torch.finfo(dtype).eps
    assert (q.mH @ q - torch.eye(6)).abs().max() < 100 * eps
    assert_close(q[1:], mc.Stiefel().retr(x, length * v)[1:], rtol=0, atol=100 * eps)


@pytest.mark.parametrize("length", [1e6, 1e10, 1e25])
def test_the_retraction_that_never_waits_gives_nan_and_never_a_point_off_the_manifold(length):
    x = torch.eye(768, 8)
    q = orthonormalize_without_waiting(x + mc.Stiefel().proju(x, torch.full_like(x, length)))
    assert q.isnan().all() or (q.T @ q - torch.eye(8)).abs().max() < 4e-4


def test_each_weight_has_its_own_share():
    params = [nn.Parameter(torch.zeros(4)) for _ in range(3)]
    optimizer = mc.SGDP(params, momentum=0.9)
    for grads in (torch.ones(2, 4), torch.tensor([[-0.1, 1, 1, 0], [1, 1, 1, 1]])):
        params[0].grad, params[1].grad = grads
        optimizer.step()
    assert_identical(list(optimizer.kept_shares.values()), [2 / 3, 1.0])
    assert list(map(id, optimizer.kept_shares)) == list(map(id, params[:2]))
    assert optimizer.kept_share == 6 / 7


@pytest.mark.parametrize("sizes", [[1, 1], [7, 300, 64, 1], [5000, 2, 129]])
def test_packed_tiles_have_each_parts_own_sum_and_median(sizes):
    tiles, parts = Tiles(sizes, torch.device("cpu")), [torch.randn(n, dtype=F64) for n in sizes]
    padded = [nn.functional.pad(x, (0, -len(x) % tiles.width), value=torch.nan) for x in parts]
    packed = torch.cat(padded).view(-1, tiles.width)
    assert_close(tiles.total(packed), torch.stack([x.sum() for x in parts]))
    for median in (tiles.median, tiles.sorted_median):
        assert torch.equal(median(packed), torch.stack([x.median() for x in parts]))


@pytest.mark.parametrize("manifold", [None, mc.Sphere, mc.Stiefel])
def test_atlas_stacks_its_weights_and_waits_once(manifold):
    make = partial(mc.Atlas, total_steps=5, probe_every=None, safe_step=False)
    few, many = (count(layers(n, manifold, make, "meta").step) for n in (4, 40))
    assert (many.operators, many.waits) == (few.operators, 1)


def test_atlas_leaves_a_frozen_weight_that_still_has_a_gradient():
    params = [nn.Parameter(torch.ones(2), requires_grad=trained) for trained in (True, False)]
    params[0].grad, params[1].grad = torch.ones(2, 2)
    mc.Atlas(params, total_steps=5, probe_every=None, safe_step=False).step()
    assert [bool((p < 1).all()) for p in params] == [True, False]
