"""`Cautious` around several optimizers, around Muon with a view, and on sparse rows."""

import copy

import geoopt
import pytest
import torch
from torch import nn
from torch.optim import SGD, AdamW, Muon, SparseAdam
from torch.testing import assert_close

import manifold_caution as mc
from benchmarks.common import peak_bytes
from tests.optim.helpers import assert_identical, muon_and_adamw, network, through_a_file, train


def test_several_optimizers_step_as_each_would_and_share_one_schedule():
    model, twin = network(), network()
    combined = muon_and_adamw(model.parameters())
    apart = [
        mc.Cautious(kind(g["params"], lr=1e-2))
        for kind, g in zip(
            (Muon, AdamW), muon_and_adamw(twin.parameters()).param_groups, strict=True
        )
    ]
    schedules = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (combined, *apart)]
    for step in range(3):
        train(model, combined, [step])
        twin.zero_grad()
        train(twin, apart[0], [step])
        apart[1].step()
        for schedule in schedules:
            schedule.step()
    assert_identical(model.state_dict(), twin.state_dict())
    assert [group["lr"] for group in combined.param_groups] == [1e-2 / 8] * 2


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_several_optimizers_resume_from_one_state_dict_or_a_copy(dtype):
    model, resumed = network(dtype), network(dtype, seed=1)
    optimizer, again = (muon_and_adamw(m.parameters()) for m in (model, resumed))
    train(model, optimizer, range(3))
    resumed.load_state_dict(model.state_dict())
    again.load_state_dict(through_a_file(optimizer.state_dict()))
    runs = (model, optimizer), (resumed, again), copy.deepcopy((model, optimizer))
    for run in runs:
        train(*run, range(3, 6))
    assert_identical([run[0].state_dict() for run in runs], [model.state_dict()] * 3)
    assert len(again.state) == len(list(model.parameters()))


def test_groups_come_and_are_refused_whole_among_several_optimizers():
    optimizer, extra = muon_and_adamw(network().parameters()), nn.Parameter(torch.ones(2))
    with pytest.raises(ValueError, match="Unknown mask"):
        optimizer.add_param_group({"params": [extra], "mask": "tangnet"})
    optimizer.add_param_group({"params": [extra]})
    assert ["betas" in group for group in optimizer.param_groups] == [False, True, True]
    with pytest.raises(ValueError, match="same parameter"):
        mc.Cautious([SGD([extra]), AdamW([extra])])


def feed(params, optimizer, shape, steps=3):
    for step in range(steps):
        grads = torch.randn(shape, generator=torch.Generator().manual_seed(step))
        for p, grad in zip(params, grads.chunk(len(params)), strict=True):
            p.grad = grad.reshape(p.shape)
        optimizer.step()
    return torch.cat([p.detach().flatten() for p in params])


def test_muon_steps_a_stack_of_heads_as_it_would_each_head():
    layer = mc.constrain(nn.Linear(8, 6), "weight", mc.Stiefel(), view=lambda w: w.view(3, 2, 8))
    heads = [
        geoopt.ManifoldParameter(h.clone(), mc.Stiefel()) for h in layer.weight.detach().chunk(3)
    ]
    ours, apart = (mc.Cautious(Muon(p, lr=0.05), mask=None) for p in ([layer.weight], heads))
    assert_close(
        feed([layer.weight], ours, (6, 8)), feed(heads, apart, (6, 8)).data, rtol=0, atol=1e-3
    )
    assert ours.state[layer.weight]["momentum_buffer"].shape == (6, 8)


@pytest.mark.parametrize("constrained", [True, False])
def test_muon_steps_a_convolution_as_a_matrix(constrained):
    conv, linear = nn.Conv2d(2, 4, 3).to(memory_format=torch.channels_last), nn.Linear(18, 4)
    linear.weight.data.copy_(conv.weight.flatten(1))
    for layer in (conv, linear) if constrained else ():
        mc.constrain(layer, "weight", mc.SpectralSphere())
    ours, plain = (
        mc.Cautious(Muon([{"params": []}], lr=0.05)),
        mc.Cautious(Muon([linear.weight], lr=0.05)),
    )
    ours.add_param_group({"params": [conv.weight]})
    assert_close(feed([conv.weight], ours, (4, 18)), feed([linear.weight], plain, (4, 18)))


def test_sparse_rows_on_spheres_go_through_the_kernel(kernel_runs):
    table = mc.constrain(nn.Embedding(100, 4, sparse=True), "weight", mc.Sphere())
    table(torch.tensor([1, 7])).sum().backward()
    mc.Cautious(SparseAdam(table.parameters())).step()
    assert len(kernel_runs) == 1


@pytest.mark.parametrize("base", [SparseAdam, SGD])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "manifold",
    [
        None,
        mc.Sphere(),
        mc.Ball(),
        mc.Simplex(),
        mc.Box(-0.2, torch.ones(4)),
        geoopt.PoincareBall(0.01),
        geoopt.Lorentz(),
    ],
    ids=str,
)
def test_a_sparse_step_touches_only_its_rows_and_equals_the_dense_one(manifold, dtype, base):
    def run(sparse):
        torch.manual_seed(0)
        table = nn.Embedding(20_000, 4, sparse=sparse, dtype=dtype)
        table = mc.constrain(table, "weight", manifold) if manifold else table
        start, optimizer = (
            table.weight.detach().clone(),
            mc.Cautious(base(table.parameters(), lr=0.05)),
        )
        for step, rows in enumerate([[1, 7, 7], [7, 20], [], [1, 20, 3]]):
            optimizer.zero_grad()
            (table(torch.tensor(rows, dtype=int)).float() * torch.arange(-1.0, 3)).sum().backward()
            if sparse and step == 3:
                assert peak_bytes(optimizer.step) < 20_000  # a byte for each row
            else:
                optimizer.step()
        return table.weight.detach(), start

    (sparse, start), (dense, _) = run(True), run(False)
    assert_close(sparse[[1, 3, 7, 20]], dense[[1, 3, 7, 20]])
    assert set((sparse != start).any(1).nonzero()[:, 0].tolist()) <= {1, 3, 7, 20}
