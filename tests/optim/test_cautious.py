import copy

import geoopt
import pytest
import torch
from torch import nn, optim
from torch.testing import assert_close

import manifold_caution as mc
from benchmarks.common import timm_optimizer
from tests.optim.helpers import assert_identical, descend, network, on, snapshot, train
from tests.zoo import ALL, F64, tensor

BASES = {
    "SGD": (optim.SGD, {"lr": 0.02, "momentum": 0.9}),
    "Nesterov": (optim.SGD, {"lr": 0.02, "momentum": 0.9, "nesterov": True, "foreach": True}),
    "Adam": (optim.Adam, {"lr": 0.05}),
    "AdamW": (optim.AdamW, {"lr": 0.05}),
    "fused AdamW": (optim.AdamW, {"lr": 0.05, "fused": True}),
    "RMSprop": (optim.RMSprop, {"lr": 0.02, "momentum": 0.5}),
    "Adagrad": (optim.Adagrad, {"lr": 0.5}),
    "NAdam": (optim.NAdam, {"lr": 0.05}),
    "RAdam": (optim.RAdam, {"lr": 0.2}),
    "Adafactor": (optim.Adafactor, {"lr": 0.1}),
    "Muon": (optim.Muon, {"lr": 0.1, "weight_decay": 0}),
}
every_base = pytest.mark.parametrize("base", BASES)


def build(base, params, **options):
    kind, defaults = BASES[base]
    return kind(params, **defaults | options)


@pytest.mark.parametrize("fused", [True, False])
def test_momentum_by_hand(fused):
    p = nn.Parameter(torch.zeros(2))
    opt = mc.Cautious(optim.SGD([p], lr=1, momentum=0.9), fused=fused)
    for grad in ([1.0, 1.0], [1.0, -0.1]):
        before, p.grad = p.detach().clone(), torch.tensor(grad)
        opt.step()
    assert_close(p.detach() - before, torch.tensor([-3.8, 0]))
    assert_close(opt.state[p]["momentum_buffer"], torch.tensor([1.9, 0.8]))
    assert opt.kept_share == 0.5


@every_base
@pytest.mark.parametrize("maximize", [False, True])
def test_without_a_mask_plain_weights_follow_the_bare_optimizer(base, maximize):
    options = {"weight_decay": 0.1} | ({} if base == "Muon" else {"maximize": maximize})
    ours, theirs = (nn.Parameter(torch.linspace(-1, 1, 12, dtype=F64).view(4, 3)) for _ in range(2))
    optimizers = (
        mc.Cautious(build(base, [ours], **options), mask=None),
        build(base, [theirs], **options),
    )
    for _ in range(8):
        grad = torch.randn(4, 3, dtype=F64)
        ours.grad, theirs.grad = grad.clone(), grad.clone()
        for optimizer in optimizers:
            optimizer.step()
        assert torch.equal(ours.grad, grad)
    assert_close(ours, theirs)


@every_base
@pytest.mark.parametrize(
    "manifold", [mc.Sphere(), mc.Sphere(ndim=2), mc.Stiefel(), mc.SpectralSphere()]
)
def test_every_optimizer_finds_the_nearest_point(base, manifold):
    target, x = torch.randn(6, 4, dtype=F64), on(manifold, 6, 4)
    opt = mc.Cautious(build(base, [x]))
    descend(
        opt,
        lambda: (x - target).square().sum(),
        200,
        optim.lr_scheduler.CosineAnnealingLR(opt, 200),
    )
    best = (manifold.projx(target) - target).square().sum()
    assert (x - target).square().sum() <= 1.01 * best
    manifold.assert_check_point_on_manifold(x, atol=1e-12, rtol=0)


@pytest.mark.parametrize("name", ALL)
@pytest.mark.parametrize(
    "make",
    [lambda p: mc.Cautious(optim.Adam(p, lr=0.02)), lambda p: mc.AdamW(p, 0.02, weight_decay=0)],
)
def test_adam_works_on_every_manifold_beside_a_plain_parameter(name, make):
    case, target, bias = ALL[name], ALL[name].point(), nn.Parameter(torch.ones(2))
    x = geoopt.ManifoldParameter(case.near(target, 0.1), case.manifold)
    opt = make([x, bias])
    schedule = optim.lr_scheduler.CosineAnnealingLR(opt, 200)
    descend(opt, lambda: case.gap(x, target).abs().square().sum() + bias @ bias, 200, schedule)
    assert case.gap(x, target).abs().max() < 2e-3
    assert bias.abs().max() < 0.1


def test_adam_reaches_the_least_eigenvector_despite_a_large_radial_gradient():
    a = torch.randn(8, 8, dtype=F64)
    a, x = a + a.T, on(mc.Sphere(), 8)
    opt = mc.Cautious(optim.Adam([x], lr=0.02))
    descend(
        opt,
        lambda: x @ (a + 10 * torch.eye(8)) @ x,
        500,
        optim.lr_scheduler.CosineAnnealingLR(opt, 500),
    )
    assert abs(x @ torch.linalg.eigh(a)[1][:, 0]).item() == pytest.approx(1, abs=1e-12)


@pytest.mark.parametrize("mask", ["tangent", "householder"])
@pytest.mark.parametrize("orthogonal_start", [False, True])
def test_adam_ends_within_one_percent_of_an_optimum_with_tied_singular_values(
    mask, orthogonal_start
):
    target = torch.randn(16, 12)
    start = (
        mc.Stiefel().random(16, 12).data
        if orthogonal_start
        else mc.SpectralSphere().projx(torch.randn(16, 12) / 9)
    )
    x = geoopt.ManifoldParameter(start, mc.SpectralSphere())
    descend(mc.Cautious(optim.Adam([x], lr=1e-2), mask), lambda: (x - target).square().sum(), 600)
    values = torch.linalg.svdvals(target)
    assert (values > 1).sum() >= 9  # all of these are tied in the answer
    assert (x - target).square().sum() <= 1.01 * (values - 1).clamp_min(0).square().sum()


@pytest.mark.parametrize("retraction", ["clip", "rescale"])
@pytest.mark.parametrize("size", [128, 192])
def test_the_largest_singular_value_is_held_at_every_step(retraction, size):
    manifold = mc.CautiousManifold(mc.SpectralSphere(), retraction=retraction)
    layer = mc.constrain(nn.Linear(size, size, bias=False), "weight", manifold)
    opt = mc.Cautious(optim.Adam(layer.parameters(), lr=1e-2))
    for x in torch.randn(100, 64, size):
        descend(opt, lambda x=x: (layer(x) - 2 * x).square().mean(), 1)
        assert torch.linalg.matrix_norm(layer.weight.detach(), 2).item() == pytest.approx(
            1, abs=1e-3
        )
    assert layer.weight.trace() > 0.3 * size


def test_decoupled_decay_is_outside_the_mask_and_coupled_decay_inside():
    def stepped(kind, grad):
        p = nn.Parameter(torch.ones(2, dtype=F64))
        p.grad = tensor(*grad)
        mc.Cautious(kind([p], lr=0.1, weight_decay=0.5)).step()
        return p.detach()

    assert_close(stepped(optim.AdamW, [0, -1]), tensor(0.95, 1.05))
    assert_close(stepped(optim.SGD, [-0.1, -1]), tensor(0.96, 1.05))


def test_an_optimizer_from_outside_torch_must_say_how_it_decays():
    lion, p = timm_optimizer("lion").Lion, nn.Parameter(torch.ones(2))
    with pytest.raises(ValueError, match=r"Lion has a weight decay.*decoupled_weight_decay=True"):
        mc.Cautious(lion([p], weight_decay=0.5))
    p.grad = torch.tensor([0.0, -1])
    mc.Cautious(lion([p], lr=0.1, weight_decay=0.5), decoupled_weight_decay=True).step()
    assert_close(p.detach(), torch.tensor([0.95, 1.05]))


def test_a_manifolds_mask_wins_over_a_groups_which_wins_over_the_optimizers():
    def end(manifold_mask, group, optimizer_mask):
        torch.manual_seed(0)
        x = on(mc.CautiousManifold(mc.Sphere(), manifold_mask), 9)
        opt = mc.Cautious(
            optim.SGD([{"params": [x], **group}], lr=0.1, momentum=0.9), optimizer_mask
        )
        descend(opt, lambda: x @ torch.randn(9, dtype=F64), 5)
        return x.detach()

    expected = end("auto", {}, "householder")
    assert not torch.allclose(end("auto", {}, "tangent"), expected)
    assert torch.equal(end("auto", {"mask": "Householder"}, "tangent"), expected)
    assert torch.equal(end("householder", {"mask": None}, "tangent"), expected)


def test_the_wrapper_and_its_base_share_their_groups_even_after_a_load():
    model = network()
    opt = mc.Cautious(optim.Adam(model.parameters()))
    train(model, opt, range(2))
    opt.load_state_dict(copy.deepcopy(opt.state_dict()))
    opt.param_groups[0]["lr"] = 0.5
    opt.add_param_group({"params": [on(mc.Stiefel(), 3, 2)]})
    assert [group["lr"] for group in opt.base.param_groups] == [0.5, 1e-3]
    assert opt.state is opt.base.state


def test_a_failing_base_leaves_the_weights_and_gradients_as_they_were():
    class Failing(optim.SGD):
        def step(self):
            super().step()
            raise RuntimeError("out of memory")

    model = network()
    opt = mc.Cautious(Failing(model.parameters(), lr=0.1, weight_decay=0.1))
    before = snapshot(model, opt)
    model(torch.ones(6)).backward()
    grads = [p.grad for p in model.parameters()]
    with pytest.raises(RuntimeError, match="out of memory"):
        opt.step()
    assert_identical(snapshot(model, opt), before)
    assert all(p.grad is grad for p, grad in zip(model.parameters(), grads, strict=True))
    assert opt.param_groups[0]["weight_decay"] == 0.1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (optim.LBFGS, 'method="lbfgs"'),
        (geoopt.optim.RiemannianAdam, "retracts by itself.*torch.optim.Adam"),
        (mc.AdamW, "cautious already"),
        (list, "already built"),
    ],
)
def test_what_cannot_be_wrapped_is_refused_with_the_alternative(make, message):
    with pytest.raises(TypeError, match=message):
        mc.Cautious(make([nn.Parameter(torch.ones(2))]))
