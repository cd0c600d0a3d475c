"""Steps on spectral sets and Stiefel: by factorization, and by an accelerator's products."""

from contextlib import ExitStack
from functools import partial

import pytest
import torch
from torch import nn

import manifold_caution as mc
from benchmarks import steps
from benchmarks.counting import Accelerator, count
from manifold_caution.manifolds import spectral_steps
from tests.optim.helpers import descend

RESCALED = mc.CautiousManifold(mc.SpectralSphere(), retraction="rescale")
SPECTRAL = {"clip": mc.SpectralSphere(), "rescale": RESCALED, "ball": mc.SpectralBall()}
MANIFOLDS = SPECTRAL | {
    "own σ₁": mc.SpectralSphere(None),
    "Stiefel": mc.Stiefel(),
    "Frobenius": mc.Sphere(ndim=2),
}
MAKERS = {
    "Muon": mc.Muon,
    "AdamW": partial(mc.AdamW, fused=False),
    "Cautious(SGD)": lambda p, lr: mc.Cautious(torch.optim.SGD(p, lr), fused=False),
}


@pytest.fixture(params=["factorized", "products"])
def way(request, monkeypatch):
    with ExitStack() as stack:
        if request.param == "products":
            monkeypatch.setattr(spectral_steps, "LARGEST_FACTORIZED", 1)
            stack.enter_context(Accelerator())
        yield request.param


def layer(manifold, rows=24, columns=18):
    return mc.constrain(nn.Linear(columns, rows, bias=False), "weight", manifold)


@pytest.mark.parametrize("name", ["clip", "ball"])
@pytest.mark.parametrize(("kind", "lr"), [("AdamW", 0.01), ("Muon", 0.05)])
def test_the_nearest_matrix_is_reached_though_a_third_of_the_values_tie(kind, lr, name, way):
    values = torch.linspace(0.1, 1.45, 18)
    target = mc.Stiefel().random(24, 18).data * values @ mc.Stiefel().random(18, 18).data
    model = layer(MANIFOLDS[name])
    optimizer = MAKERS[kind](model.parameters(), lr=lr)

    def cost():
        return (model.weight - target).square().sum()

    descend(optimizer, cost, 600, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 600))
    assert mc.violations(model)["weight"] < 1e-4
    mc.project(model)
    assert (values > 1).sum() == 6
    assert abs(cost() - (values - 1).clamp_min(0).square().sum()) < 1e-4


@pytest.mark.parametrize("name", MANIFOLDS)
@pytest.mark.parametrize("kind", MAKERS)
@pytest.mark.parametrize("lr", [1e-3, 1.0])
def test_any_finite_gradient_leaves_a_point_of_the_manifold(lr, kind, name, way):
    model = layer(MANIFOLDS[name])
    optimizer, x = MAKERS[kind](model.parameters(), lr=lr), model.weight
    for size in (0.0, 1e-42, 1e-20, 1.0, 1e10, 1e20, 3e38, 1.0):
        spike = torch.zeros_like(x).index_put_((torch.tensor(2), torch.tensor(3)), torch.ones(()))
        rank_one = torch.randn(24, 1) * torch.randn(18)
        for grad in (torch.randn_like(x), x.data.clone(), -x.data, spike, rank_one, x.data.sign()):
            x.grad = grad / grad.abs().max() * size
            optimizer.step()
            assert mc.violations(model)["weight"] <= MANIFOLDS[name].tolerance, size


@pytest.mark.parametrize("name", SPECTRAL)
@pytest.mark.parametrize("kind", [*MAKERS, "AdamP", "Atlas"])
def test_no_optimizer_factorizes_a_large_matrix_or_waits_for_an_accelerator(kind, name):
    atlas = partial(mc.Atlas, total_steps=9, probe_every=None, safe_step=False)
    make = (MAKERS | {"AdamP": mc.AdamP, "Atlas": atlas})[kind]
    step = make(steps.weights([(129, 200)] * 2, SPECTRAL[name], "meta"), lr=0.01).step
    found = [count(step) for _ in range(2)][-1]
    assert (found.factorizations, found.waits) == (0, kind == "Atlas")  # for its radius


@pytest.mark.parametrize(
    ("name", "most"),
    [(None, 300), ("Frobenius", 300), ("rescale", 600), ("clip", 900), ("Stiefel", 900)],
)
def test_muon_takes_few_launches_on_gpt2_and_no_more_memory_on_a_deeper_model(name, most):
    def counted(shapes):
        step = mc.Muon(steps.weights(shapes, MANIFOLDS.get(name), "meta")).step
        return [count(step) for _ in range(2)][-1]

    found, deep = counted(hidden := steps.gpt2()[0]), counted(4 * hidden)
    assert (found.waits, found.factorizations) == (0, 0)
    assert found.launches <= most
    assert 1e8 < deep.peak < 1e9


@pytest.mark.parametrize("third", [0.0, 0.1, 0.98])
def test_rescale_notices_a_singular_value_that_overtakes_the_largest(third):
    values = torch.cat([torch.tensor([1.0, 0.99]), torch.linspace(third, 0, 198)])
    for _ in range(50):
        frame = torch.linalg.qr(torch.randn(200, 200)).Q
        memory = {"singular_vector": frame[:, 0]}
        space = mc.SpectralSphere().at(frame * values @ frame.T, "rescale", memory)
        y = space.retract(0.015 * frame[:, 1].outer(frame[:, 1]))
        assert abs(torch.linalg.matrix_norm(y, 2) - 1) < 1e-4


def test_under_rescale_constrain_keeps_the_shape_of_the_spectrum():
    model = nn.Linear(6, 5)
    before = 10 * model.weight.data
    model.weight.data.copy_(before)
    mc.constrain(model, "weight", RESCALED)
    torch.testing.assert_close(model.weight.data, before / torch.linalg.matrix_norm(before, 2))
