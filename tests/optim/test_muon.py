"""`Muon`, relative steps and cautious decay, against torch and against their formulas."""

import copy

import geoopt
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import manifold_caution as mc
from tests.optim.helpers import assert_identical, network, through_a_file, train
from tests.zoo import ALL, F64


def matrices(*shapes, dtype=torch.float32):
    return nn.ParameterList(torch.randn(shape, dtype=dtype) for shape in shapes)


def step_all(*pairs, seed):
    """Give each (parameters, optimizer) the same gradients, and step."""
    for params, optimizer in pairs:
        torch.manual_seed(seed)
        for p in params:
            p.grad = torch.randn_like(p)
        optimizer.step()


def quintic(m):
    u, s, vh = torch.linalg.svd(m / m.norm(), full_matrices=False)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return u * s @ vh


@pytest.mark.parametrize(
    "options",
    [{}, {"nesterov": False, "momentum": 0.5}, {"adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}],
    ids=str,
)
def test_on_plain_weights_it_goes_on_from_the_state_of_torchs_muon(options):
    theirs = matrices((12, 30), (30, 12), (12, 30))
    peer = torch.optim.Muon(theirs, lr=0.05, **options)
    for seed in range(3):
        step_all((theirs, peer), seed=seed)
    ours, start = copy.deepcopy(theirs), copy.deepcopy(theirs)
    optimizer = mc.Muon(ours)
    optimizer.load_state_dict(through_a_file(peer.state_dict()))
    for seed in range(3, 6):
        step_all((theirs, peer), (ours, optimizer), seed=seed)
    for a, b, x in zip(ours, theirs, start, strict=True):
        assert (a - b).norm() < 0.02 * (b - x).norm()  # torch's products are in bfloat16
        assert_close(optimizer.state[a]["momentum_buffer"], peer.state[b]["momentum_buffer"])


def test_hyperball_equals_its_formula():
    model = mc.constrain(nn.Linear(9, 14, bias=False, dtype=F64), "weight", mc.Sphere(None, 2))
    optimizer = mc.Muon(model, lr=0.1)
    w, m, radius = model.weight.detach().clone(), 0, model.weight.norm().item()

    def tangent(a):
        return a - w * (w * a).sum() / radius**2

    for seed in range(5):
        step_all(([model.weight], optimizer), seed=seed)
        g = tangent(model.weight.grad)
        m = 0.95 * m + 0.05 * g
        u = tangent(quintic(0.95 * m + 0.05 * g))
        w = w - 0.1 * radius * u / u.norm()
        w = radius * w / w.norm()
        assert_close(model.weight.data, w, rtol=0, atol=1e-12)


@pytest.mark.parametrize("mask", [None, "tangent", "householder"])
@pytest.mark.parametrize("shape", [(20, 8), (8, 20)], ids=str)
@pytest.mark.parametrize(
    ("manifold", "norm"),
    [
        (mc.Sphere(3.0, 2), "fro"),
        (mc.SpectralSphere(3.0), 2),
        (mc.CautiousManifold(mc.SpectralSphere(3.0), retraction="rescale"), 2),
        (mc.Stiefel(3.0), 2),
    ],
    ids=str,
)
def test_the_rate_is_the_steps_share_of_the_radius(manifold, norm, shape, mask):
    model = mc.constrain(nn.Linear(*shape, bias=False, dtype=F64), "weight", manifold)
    optimizer = mc.Muon(model, lr=1e-5, mask=mask)
    for seed in range(3):
        before = model.weight.detach().clone()
        step_all(([model.weight], optimizer), seed=seed)
        length = torch.linalg.matrix_norm(model.weight.data - before, norm)
        assert length / 3 == pytest.approx(1e-5, rel=0.02 if norm == 2 else 1e-6)
    assert mask is None or optimizer.kept_share < 0.95


@pytest.mark.parametrize("radius", [None, 5.0])
def test_relative_adamw_turns_each_row_by_the_rate_and_steps_plain_weights_as_usual(radius):
    model = mc.constrain(nn.Linear(9, 6, dtype=F64), "weight", mc.Sphere(radius))
    twin = copy.deepcopy(model)
    pairs = [
        (list(m.parameters()), mc.AdamW(m.parameters(), 0.1, relative=m is model))
        for m in (model, twin)
    ]
    for seed in range(3):
        before = model.weight.detach().clone()
        step_all(*pairs, seed=seed)
        angles = torch.cosine_similarity(before, model.weight.data).acos()
        assert_close(angles.tan(), torch.full_like(angles, 0.1))
    assert_close(model.bias, twin.bias)


@pytest.mark.parametrize("kind", [mc.AdamW, mc.Muon])
def test_cautious_decay_acts_only_where_the_update_has_the_weights_sign(kind):
    start = matrices((7, 5), dtype=F64)
    runs = [copy.deepcopy(start) for _ in range(2)]
    for params, decay in zip(runs, (0.0, 0.5), strict=True):
        options = {"weight_decay": decay, "cautious_decay": True, "mask": None}
        step_all((params, kind(list(params), 0.1, **options)), seed=1)
    x, undecayed, decayed = (params[0].data for params in (start, *runs))
    agrees = (x - undecayed) * x > 0
    assert 5 < agrees.sum() < 30
    assert_close(decayed, undecayed - 0.05 * x * agrees)


def test_a_whole_model_gives_vectors_and_embeddings_to_adamw_and_flattens_convolutions():
    model = nn.ModuleList([nn.Embedding(9, 4), nn.Conv2d(3, 5, 2), nn.LayerNorm(4)]).double()
    twin = copy.deepcopy(model)
    optimizer = mc.Muon(model, lr=0.1, adamw_lr=0.01)
    others = [p for p in twin.parameters() if p.ndim < 4]
    adamw = mc.AdamW(others, 0.01, (0.9, 0.95), weight_decay=0.1)
    schedules = [torch.optim.lr_scheduler.ExponentialLR(o, 0.5) for o in (optimizer, adamw)]
    for seed in range(3):
        step_all((model.parameters(), optimizer), (twin.parameters(), adamw), seed=seed)
        if not seed:
            kernel = twin[1].weight
            update = quintic(kernel.grad.flatten(1)).view_as(kernel)
            assert_close(model[1].weight, 0.99 * kernel - 0.1 * update)
        for schedule in schedules:
            schedule.step()
    assert_close([p for p in model.parameters() if p.ndim < 4], others)


def test_each_matrix_of_a_view_is_orthogonalized_alone():
    model = nn.Linear(6, 12, bias=False, dtype=F64)
    mc.constrain(model, "weight", mc.Euclidean(), view=lambda w: w.view(3, 4, 6))
    before = model.weight.detach().clone()
    step_all(([model.weight], mc.Muon(model, lr=1.0, weight_decay=0.0)), seed=0)
    assert_close(before - model.weight, torch.cat([*map(quintic, model.weight.grad.split(4))]))


@pytest.mark.parametrize("name", ALL)
def test_on_every_manifold_it_descends_and_a_stack_steps_as_its_weights_would_alone(name):
    case = ALL[name]
    starts, pulls = ([case.point((3,)) for _ in range(2)] for _ in range(2))
    ends = []
    for grouped in (True, False):
        params = [geoopt.ManifoldParameter(x.clone(), case.manifold) for x in starts]
        optimizer = mc.Muon(params if grouped else [{"params": [p]} for p in params], 1e-3, 0.0)
        for _ in range(3):
            for p, pull in zip(params, pulls, strict=True):
                p.grad = p.data - pull
            optimizer.step()
        ends.append(torch.stack(params).data)
    assert_close(*ends)
    assert (ends[0] - torch.stack(pulls)).norm() < (torch.stack(starts) - torch.stack(pulls)).norm()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_it_resumes_bit_for_bit(dtype):
    model, resumed = network(dtype), network(dtype, seed=1)
    optimizer, again = mc.Muon(model), mc.Muon(resumed, lr=0.5)
    train(model, optimizer, range(3))
    resumed.load_state_dict(model.state_dict())
    again.load_state_dict(through_a_file(optimizer.state_dict()))
    train(model, optimizer, range(3, 6))
    train(resumed, again, range(3, 6))
    assert_identical(resumed.state_dict(), model.state_dict())


@pytest.mark.parametrize(
    "options",
    [{"momentum": 1.0}, {"ns_coefficients": (9, 1, 1)}, {"adjust_lr_fn": "rms"}, {"adamw_lr": -1}],
    ids=str,
)
def test_a_bad_option_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        mc.Muon(nn.Linear(3, 3), **options)


@pytest.mark.parametrize("first", [0.0, 1e-6, 0.02])
def test_adamws_rate_follows_a_rate_that_is_set_by_hand_and_never_exceeds_its_own(first):
    model = nn.ModuleList([nn.Embedding(3, 4), nn.LayerNorm((2, 4)), nn.Linear(4, 1)]).double()
    optimizer = mc.Muon(model, lr=first, weight_decay=0.0, adamw_lr=1e-3)
    for lr, expected in ((0.02, 1e-3), (0.002, 1e-4)):
        optimizer.param_groups[0]["lr"], before = lr, copy.deepcopy(model)
        step_all((model.parameters(), optimizer), seed=1)
        for old, new in zip(before.parameters(), model.parameters(), strict=True):
            assert_close((new - old).abs(), torch.full_like(old, expected), rtol=1e-4, atol=0)


def test_another_optimizers_state_is_refused():
    model = nn.Linear(3, 3)
    with pytest.raises(ValueError, match="not Muon's"):
        mc.Muon(model).load_state_dict(torch.optim.AdamW(model.parameters()).state_dict())


def test_a_weight_comes_to_rest_when_its_gradients_do():
    model = mc.constrain(nn.Linear(5, 4, bias=False), "weight", mc.Sphere(ndim=2))
    step_all(([model.weight], optimizer := mc.Muon(model, momentum=0.5)), seed=1)
    model.weight.grad.zero_()
    for _ in range(60):
        optimizer.step()
    assert mc.report(model, optimizer)["weight"]["step"] < 1e-5
