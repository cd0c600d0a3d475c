"""What must hold for each optimizer of the package."""

import copy
import math

import geoopt
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import manifold_caution as mc
from tests.optim.helpers import (
    OPTIMIZERS,
    assert_identical,
    batch,
    descend,
    network,
    on,
    snapshot,
    through_a_file,
    train,
    wrapped,
)

PLAIN_LOOP = {name: make for name, make in OPTIMIZERS.items() if name != "Atlas"}

every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
in_a_plain_loop = pytest.mark.parametrize("make", PLAIN_LOOP.values(), ids=PLAIN_LOOP)
adams = pytest.mark.parametrize(
    "make", [wrapped(torch.optim.Adam), mc.AdamP, lambda p: mc.AdamW(p, weight_decay=0)]
)


@every_optimizer
def test_it_trains_and_keeps_weights_on_their_manifolds(make):
    model = network()
    opt = make(model.parameters())
    losses = train(model, opt, range(100))
    assert sum(losses[-10:]) < sum(losses[:10]) / 2
    assert max(mc.violations(model).values()) < 1e-5
    assert 0.3 < opt.kept_share < 1


@every_optimizer
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_a_resumed_run_is_bit_equal(make, dtype):
    def start(seed):
        model = network(dtype, seed)
        rescaled = mc.CautiousManifold(mc.SpectralSphere(), retraction="rescale")
        model.extend(
            [
                nn.Linear(1, 130, dtype=dtype),
                nn.Linear(130, 130, dtype=dtype),
                nn.Linear(130, 1, dtype=dtype),
            ]
        )
        return mc.constrain(model, "9.weight", rescaled), make(model.parameters())

    model, opt = start(0)
    train(model, opt, range(5))
    saved = through_a_file((model.state_dict(), opt.state_dict()))
    train(model, opt, range(5, 10))
    resumed, resumed_opt = start(1)
    resumed.load_state_dict(saved[0])
    resumed_opt.load_state_dict(saved[1])
    train(resumed, resumed_opt, range(5, 10))
    assert_identical(snapshot(resumed, resumed_opt), snapshot(model, opt))


@every_optimizer
def test_a_copy_of_model_and_optimizer_goes_on_alone(make):
    model = network()
    opt = make(model.parameters())
    train(model, opt, range(3))
    copies = [copy.deepcopy((model, opt)), through_a_file((model, opt), weights_only=False)]
    for pair in [(model, opt), *copies]:
        train(*pair, range(3, 6))
    for pair in copies:
        assert_identical(snapshot(*pair), snapshot(model, opt))


def test_a_function_as_mask_stays_out_of_the_state_dict():
    params = [nn.Parameter(torch.ones(2))]
    opt = mc.AdamW(params, mask=torch.lt)
    saved = through_a_file(opt.state_dict())
    opt.load_state_dict(saved)
    assert opt.param_groups[0]["mask"] is torch.lt
    with pytest.raises(ValueError, match="function as its mask"):
        mc.AdamW(params).load_state_dict(saved)


@every_optimizer
def test_a_checkpoint_of_another_model_is_refused_whole(make):
    models = nn.Linear(6, 1), nn.Sequential(nn.Linear(6, 2))
    first, second = (make(model.parameters()) for model in models)
    train(models[0], first, range(2))
    with pytest.raises(ValueError, match=r"shape \(1, 6\).*shape \(2, 6\)"):
        second.load_state_dict(first.state_dict())
    assert not second.state


@adams
def test_a_lone_embedding_row_moves_by_the_learning_rate(make):
    table = nn.Embedding(1000, 8)
    before = table.weight.detach().clone()
    descend(make(table.parameters()), lambda: table(torch.tensor([3])).square().sum(), 1)
    expected = torch.zeros(1000, 8)
    expected[3] = 1e-3
    assert_close((table.weight - before).abs().detach(), expected, rtol=0, atol=1e-6)


@pytest.mark.parametrize(
    "make", [*PLAIN_LOOP.values(), wrapped(torch.optim.SparseAdam), wrapped(torch.optim.Adagrad)]
)
@pytest.mark.parametrize(
    "manifold", [mc.Sphere(), mc.Stiefel(), mc.CautiousManifold(mc.SpectralSphere(), "householder")]
)
def test_a_padding_row_stays_zero_and_sparse_gradients_equal_dense_ones(make, manifold):
    ends = []
    for sparse in (False, True):
        torch.manual_seed(0)
        table = mc.constrain(nn.Embedding(4, 3, padding_idx=0, sparse=sparse), "weight", manifold)
        opt, target = make(table.parameters()), torch.randn(5, 3)
        start = table.weight.detach().clone()
        descend(
            opt, lambda t=table, y=target: (t(torch.tensor([0, 1, 3, 3, 2])) - y).square().sum(), 5
        )
        assert table.weight.grad.is_sparse == sparse
        assert not table.weight[0].any()
        assert not torch.allclose(table.weight, start)
        assert mc.violations(table)["weight"] < 1e-5
        ends.append(table.weight)
    assert_close(*ends)


@pytest.mark.parametrize(
    "make",
    [
        wrapped(torch.optim.AdamW, lr=1e-4),
        lambda p: mc.AdamW(p, 1e-4),
        lambda p: mc.AdamP(p, 1e-4),
        wrapped(torch.optim.Adagrad, lr=4e-4),
    ],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_weights_track_the_float32_run(make, dtype):
    start, grads = (0.02 * torch.randn(8, 8)).to(dtype), (1 + torch.randn(100, 8, 8)).to(dtype)
    half, full = nn.Parameter(start.clone()), nn.Parameter(start.float())
    optimizers = make([half]), make([full])
    for grad in grads:
        half.grad, full.grad = grad, grad.float()
        for opt in optimizers:
            opt.step()
    assert (full - start).abs().mean() > 2e-3
    assert_identical(half.detach(), full.detach().to(dtype))
    half.data.fill_(1)  # a change from outside must reach the master copy
    optimizers[0].step()
    assert_close(half.detach(), torch.ones_like(half), rtol=0, atol=0.01)


@every_optimizer
def test_a_parameter_off_its_manifold_is_named_with_the_cure(make):
    bad = geoopt.ManifoldParameter(torch.randn(20, 10), mc.Stiefel())
    with pytest.raises(ValueError, match=r"encoder\.proj is not on Stiefel\(\) \(max.*project"):
        make([("encoder.proj", bad)])
    with pytest.raises(ValueError, match=r"Parameter 1 of group 0, of shape \(20, 10\), is not on"):
        make([nn.Parameter(torch.ones(1)), bad])


@every_optimizer
def test_a_weight_set_off_its_manifold_later_stops_the_step_before_any_change(make):
    model = network()
    opt = make(model.named_parameters())
    train(model, opt, range(2))
    nn.init.normal_(model[4].weight)
    before = snapshot(model, opt)
    with pytest.raises(ValueError, match=r"4\.weight is not on SpectralSphere.*project\("):
        train(model, opt, [2])
    assert_identical(snapshot(model, opt), before)


def test_a_mask_that_a_manifold_cannot_take_is_refused_when_the_optimizer_is_built():
    x = geoopt.ManifoldParameter(torch.zeros(3), mc.Ball())
    with pytest.raises(ValueError, match=r'no Householder frame.*mask="tangent"'):
        mc.AdamW([x], mask="householder")


@in_a_plain_loop
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.parametrize(
    "manifold",
    [
        geoopt.Euclidean(),
        mc.Sphere(),
        mc.Stiefel(),
        mc.SpectralSphere(),
        mc.CautiousManifold(mc.SpectralSphere(), retraction="rescale"),
        mc.CautiousManifold(mc.Sphere(), "vector"),
        mc.CautiousManifold(mc.Stiefel(), "householder"),
    ],
)
def test_a_gradient_that_is_not_finite_shows_in_the_weight(make, poison, manifold):
    x = on(manifold, 5, 3, dtype=torch.float32)
    x.grad = torch.randn(5, 3)
    x.grad[2, 1] = poison
    make([x]).step()
    assert not x[2, 1].isfinite()


@every_optimizer
def test_a_zero_rate_changes_no_weight(make):
    model = network()
    opt, before = make(model.parameters()), copy.deepcopy(model.state_dict())
    opt.param_groups[0]["lr"] = 0.0
    train(model, opt, range(2))
    assert_identical(model.state_dict(), before)


@every_optimizer
def test_autograd_notices_a_step_between_forward_and_backward(make):
    model = nn.Sequential(nn.Linear(6, 4), nn.Linear(4, 1))
    stale = model(torch.ones(6))
    train(model, make(model.parameters()), [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()


@in_a_plain_loop
def test_autocast_does_not_reach_the_geometry(make):
    model = network()
    opt = make(model.parameters())
    with torch.autocast("cpu"):
        train(model, opt, range(3))
    assert max(mc.violations(model).values()) < 1e-5


@in_a_plain_loop
@pytest.mark.parametrize("schedule", ["OneCycleLR", "CosineAnnealingLR"])
def test_schedulers_drive_the_rate(make, schedule):
    scheduled, by_hand = network(), network()
    opt, other = make(scheduled.parameters()), make(by_hand.parameters())
    arguments = {"OneCycleLR": (0.05, 10), "CosineAnnealingLR": (10,)}[schedule]
    scheduler, rates = getattr(torch.optim.lr_scheduler, schedule)(opt, *arguments), set()
    for step in range(9):
        group = opt.param_groups[0]
        other.param_groups[0].update(
            {k: group[k] for k in ("lr", "betas", "momentum") if k in group}
        )
        rates.add(group["lr"])
        train(scheduled, opt, [step])
        train(by_hand, other, [step])
        scheduler.step()
    assert len(rates) == 9
    assert_identical(scheduled.state_dict(), by_hand.state_dict())


@pytest.mark.parametrize("make", [*PLAIN_LOOP.values(), wrapped(torch.optim.AdamW, fused=True)])
def test_grad_scaler_with_accumulation_clipping_and_an_overflow(make):
    scaled, plain = network(), network()
    opt, plain_opt = make(scaled.parameters()), make(plain.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=1024)
    for step in range(6):
        x, y = batch(step)
        opt.zero_grad()
        for rows in (slice(0, 4), slice(4, 8)):
            loss = (scaled(x[rows]) - y[rows]).square().mean() / 2
            scaler.scale(loss * (1e38 if step == 2 else 1)).backward()
        scaler.unscale_(opt)
        nn.utils.clip_grad_norm_(scaled.parameters(), 0.5)
        scaler.step(opt)
        scaler.update()
        if step != 2:
            plain_opt.zero_grad()
            (plain(x) - y).square().mean().backward()
            nn.utils.clip_grad_norm_(plain.parameters(), 0.5)
            plain_opt.step()
    assert scaler.get_scale() == 512
    assert_close(scaled.state_dict(), plain.state_dict(), rtol=0, atol=1e-4)


@every_optimizer
@pytest.mark.parametrize("manifold", [None, mc.Sphere(), mc.Stiefel()])
def test_channels_last_gives_the_same_weights_and_is_kept(make, manifold):
    ends = []
    for layout in (torch.contiguous_format, torch.channels_last):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Conv2d(3, 4, 3, bias=False), nn.BatchNorm2d(4), nn.Tanh()).double()
        model = (mc.constrain(model, "0.weight", manifold) if manifold else model).to(
            memory_format=layout
        )
        opt, x = make(model.parameters()), torch.randn(6, 3, 5, 5, dtype=torch.float64)

        def closure(model=model, opt=opt, x=x):
            opt.zero_grad()
            loss = (model(x) - x[:, :1, :3, :3]).square().mean()
            loss.backward()
            return loss

        for _ in range(4):
            opt.step(closure)
        assert model[0].weight.is_contiguous(memory_format=layout)
        ends.append(model[0].weight)
    assert_close(*ends)


@pytest.mark.parametrize(
    "make", [*PLAIN_LOOP.values(), lambda p: mc.AdamP(p, mask="ambient", keep_norm=True)]
)
def test_spheres_and_plain_weights_never_wait_for_the_device(make):
    # A meta tensor has no values, so any attempt to read one on the host is an error.
    with torch.device("meta"):
        model = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.Linear(3, 3), nn.Linear(3, 3, dtype=torch.bfloat16)
        )
    mc.constrain(model, "1.weight", mc.Sphere())
    mc.constrain(
        model, "2.weight", mc.CautiousManifold(mc.Sphere(None, 2), "householder", retraction="exp")
    )
    opt = make(model.parameters())
    for _ in range(2):
        for p in model.parameters():
            p.grad = torch.empty_like(p)
        opt.step()
    assert len(opt.state) == 6


def test_a_users_function_that_fails_does_so_before_any_step():
    with pytest.raises(IndexError):
        mc.AdamW(nn.Linear(3, 3).parameters(), mask=lambda u, g: (u * g > 0).any(1, keepdim=True))


@in_a_plain_loop
def test_a_lazy_module_can_be_trained(make):
    model = nn.LazyLinear(1)
    losses = train(model, make(model.parameters()), [0] * 5)
    assert losses[-1] < losses[0]


def test_an_optimizer_that_ignores_a_zero_rate_cannot_leave_the_manifold():
    model = network()
    opt = mc.Cautious(torch.optim.Rprop(model.parameters()))
    train(model, opt, range(2))
    opt.param_groups[0]["lr"] = 0.0
    train(model, opt, range(2))
    assert max(mc.violations(model).values()) < 1e-5
