"""Under a metric, a run does not depend on where it is, on the model or on the scale."""

import copy
import math

import geoopt
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import manifold_caution as mc
from tests.optim.helpers import assert_identical, through_a_file, wrapped
from tests.zoo import F64, METHODS, Orthant, Sheared, tensor

OPTIMIZERS = {
    "AdamW": lambda p, **o: mc.AdamW(p, 0.02, weight_decay=0, **o),
    "AdamP": lambda p, **o: mc.AdamP(p, 0.02, nesterov=True, **o),
    "SGDP": lambda p, **o: mc.SGDP(p, 0.01, momentum=0.9, **o),
    "Cautious": lambda p, **o: mc.Cautious(torch.optim.Adam(p, 0.02), **o),
    "Atlas": lambda p, **o: mc.Atlas(p, 0.02, 30, probe_every=4, lookahead=True, **o),
}
every_optimizer = pytest.mark.parametrize("make", OPTIMIZERS.values(), ids=OPTIMIZERS)
every_mask = pytest.mark.parametrize("mask", ["tangent", "householder", "vector", "ambient", None])


def run(optimizer, cost, steps):
    def closure():
        optimizer.zero_grad()
        loss = cost()
        loss.backward()
        return loss

    return [optimizer.step(closure).item() for _ in range(steps)]


def exact_ball(**options):
    return geoopt.PoincareBall(tensor(1.0)[0], **options)


def on_hyperboloid(distance, direction):
    direction = direction / direction.norm(dim=-1, keepdim=True)
    distance = torch.as_tensor(distance, dtype=F64).expand_as(direction[..., :1])
    return torch.cat([distance.cosh(), distance.sinh() * direction], -1)


def in_ball(x):
    return x[..., 1:] / (1 + x[..., :1])


def from_ball(y):
    square = y.square().sum(-1, keepdim=True)
    return torch.cat([1 + square, 2 * y], -1) / (1 - square)


def cosh_of_distance(x, y):
    return x[..., 0] * y[..., 0] - (x[..., 1:] * y[..., 1:]).sum(-1)


def test_a_step_of_sgd_far_out_on_lorentz_goes_down_the_geodesic():
    lorentz = geoopt.Lorentz()
    x = geoopt.ManifoldParameter(on_hyperboloid(5, tensor(1, 2, -2)), lorentz)
    run(wrapped(torch.optim.SGD, lr=1e-3)([x]), lambda: x[0].acosh() ** 2, 1)
    assert x[0].acosh().item() == pytest.approx(4.99, abs=1e-10)


@pytest.mark.parametrize("distance", [0.1, 1, 5, 8])
@pytest.mark.parametrize("model", ["lorentz", "ball"])
@pytest.mark.parametrize("make", [mc.AdamW, lambda p, lr: mc.Cautious(torch.optim.AdamW(p, lr))])
def test_adams_first_step_has_one_geodesic_length_everywhere(distance, model, make):
    start = on_hyperboloid(distance, torch.randn(6, 3, dtype=F64))
    target = on_hyperboloid(distance + 1, torch.randn(6, 3, dtype=F64))
    if model == "lorentz":
        x, lifted = geoopt.ManifoldParameter(start.clone(), geoopt.Lorentz()), lambda x: x
    else:
        x, lifted = geoopt.ManifoldParameter(in_ball(start), exact_ball()), from_ball
    run(make([x], 0.01), lambda: cosh_of_distance(lifted(x), target).acosh().sum(), 1)
    moved = cosh_of_distance(lifted(x.detach()), start).acosh()
    assert_close(moved, torch.full_like(moved, 0.01 * 3**0.5), rtol=1e-4, atol=0)


@every_optimizer
@every_mask
def test_lorentz_and_poincare_give_one_run(make, mask):
    start, target = (on_hyperboloid(d, torch.randn(5, 3, dtype=F64)) for d in (3, 1.5))
    x = geoopt.ManifoldParameter(start.clone(), geoopt.Lorentz())
    y = geoopt.ManifoldParameter(in_ball(start), exact_ball())
    losses = run(
        make([x], mask=mask), lambda: cosh_of_distance(x, target).acosh().square().sum(), 30
    )
    run(
        make([y], mask=mask),
        lambda: cosh_of_distance(from_ball(y), target).acosh().square().sum(),
        30,
    )
    assert losses[-1] < 0.9 * losses[0]
    assert_close(in_ball(x.detach()), y.detach(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("method", METHODS)
def test_solvers_take_one_path_in_both_models(method):
    start, targets = (
        on_hyperboloid(3, tensor(1, 2, 2)),
        on_hyperboloid(2, torch.randn(4, 3).double()),
    )

    def cost(x):
        return cosh_of_distance(x, targets).acosh().square().sum()

    options = {"method": method, "maxiter": 4}
    a = mc.minimize(cost, start, geoopt.Lorentz(), **options)
    b = mc.minimize(lambda y: cost(from_ball(y)), in_ball(start), exact_ball(), **options)
    assert a.fun < cost(start)
    assert_close(in_ball(a.x), b.x, rtol=0, atol=1e-6)


@every_optimizer
@pytest.mark.parametrize("manifold", [mc.PositiveDefinite(), geoopt.SymmetricPositiveDefinite()])
def test_a_run_on_positive_definite_matrices_is_the_same_at_every_scale(make, manifold):
    start, target = mc.PositiveDefinite().random(2, 3, 3, dtype=F64).data
    ends = []
    for scale in (1, 1e-4, 100, 1e12):
        x = geoopt.ManifoldParameter(scale * start, manifold)
        losses = run(make([x]), lambda x=x, s=scale: (x / s - target).square().sum(), 30)
        assert losses[-1] < 0.8 * losses[0]
        ends.append(x.detach() / scale)
        assert_close(ends[-1], ends[0], rtol=0, atol=1e-9)


@every_optimizer
def test_a_users_metric_without_a_frame_is_the_same_at_every_scale(make):
    start, target, ends = torch.rand(2, 4, dtype=F64) + 0.5, tensor(1, 2, 0.5, 1), []
    for scale in (1, 1e-10, 1e10):
        x = geoopt.ManifoldParameter(scale * start, Orthant())
        run(make([x]), lambda x=x, s=scale: (x / s - target).square().sum(), 30)
        ends.append(x.detach() / scale)
        assert_close(ends[-1], ends[0], rtol=0, atol=1e-8)


@pytest.mark.parametrize("name", ["AdamW", "Cautious"])
def test_without_a_frame_adam_steps_along_the_gradient_by_its_usual_length(name):
    m, g = Sheared(), tensor(1, -0.9, 0.01)
    x = geoopt.ManifoldParameter(torch.zeros(3, dtype=F64), m)
    run(OPTIMIZERS[name]([x]), lambda: g @ x, 1)
    gradient = m.egrad2rgrad(x, g)
    assert_close(x.detach(), -0.02 * 3**0.5 * gradient / m.norm(x, gradient), rtol=1e-6, atol=0)


@pytest.mark.parametrize("jac", ["autograd", "given", "differenced"])
@pytest.mark.parametrize("method", [None, *METHODS[2:]])
@pytest.mark.parametrize("start", [(10, 0.01), (1e-4, 1e-4), (1e3, 1)])
def test_a_cost_never_sees_a_matrix_that_is_not_positive_definite(jac, method, start):
    target, x0 = tensor([2, 1], [1, 2]), tensor(*start).diag()
    if jac != "autograd":
        target, x0 = target.numpy(), x0.numpy()

    def cost(x):
        matrix = np.array(x.tolist())
        assert (matrix == matrix.T).all()
        assert np.linalg.eigvalsh(matrix).min() > 0
        return ((x - target) ** 2).sum()

    given = (lambda x: 2 * (x - target)) if jac == "given" else None
    r = mc.minimize(cost, x0, mc.PositiveDefinite(), jac=given, method=method)
    # Atlas's schedule may end before it has come so far.
    is_cut_short = method == "atlas" and r.status == mc.Status.MAX_ITERATIONS
    assert is_cut_short or (r.success and np.allclose(r.x, target, rtol=0, atol=1e-6))


@pytest.mark.parametrize("manifold", [geoopt.Lorentz(), geoopt.PoincareBall()])
@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize("lr", [1, 1e4])
def test_points_that_are_driven_outwards_stay_where_geoopts_distance_works(manifold, dtype, lr):
    x = geoopt.ManifoldParameter(
        mc.CautiousManifold(manifold).random(50, 4, dtype=dtype).data, manifold
    )
    i, j = torch.randint(50, (2, 300))
    losses = run(mc.AdamW([x], lr), lambda: -manifold.dist(x[i], x[j]).mean(), 40)
    assert all(map(math.isfinite, losses))
    assert losses[-1] < -9


CURVED = {
    "ball": lambda c: geoopt.PoincareBall(tensor(c)[0], learnable=True),
    "lorentz": lambda c: geoopt.Lorentz(tensor(1 / c)[0], learnable=True),
    "stereographic": lambda c: geoopt.Stereographic(tensor(-c)[0], learnable=True),
}


class Embedding(nn.Module):
    """Points that should have the distances of some in a space of curvature −2.5."""

    def __init__(self, model, held, seed=0):
        super().__init__()
        torch.manual_seed(0)
        chart, self.pairs = torch.randn(8, 2, dtype=F64), torch.triu_indices(8, 8, 1)
        truth = on_hyperboloid(2.5**0.5 * chart.norm(dim=-1, keepdim=True), chart)
        self.distances = cosh_of_distance(*truth[self.pairs]).acosh() / 2.5**0.5
        start = on_hyperboloid((1 + seed) * chart.norm(dim=-1, keepdim=True), chart)
        start, manifold = start if model == "lorentz" else in_ball(start), CURVED[model](1.0)
        self.__dict__["geometry"] = manifold
        if held:
            self.manifold, self.points = manifold, geoopt.ManifoldParameter(start, manifold)
        else:
            self.points = nn.Parameter(start)
            mc.constrain(self, "points", manifold)

    def forward(self):
        return (self.geometry.dist(*self.points[self.pairs]) - self.distances).square().mean()


@pytest.mark.parametrize("model", CURVED)
@pytest.mark.parametrize("name", ["AdamW", "Cautious"])
def test_a_learnable_curvature_finds_the_true_one(model, name):
    embedding = Embedding(model, held=False)
    optimizer = OPTIMIZERS[name](embedding.parameters())
    assert run(optimizer, embedding, 400)[-1] < 1e-4
    k = embedding.geometry.k.item()
    assert (1 / k if model == "lorentz" else -k) == pytest.approx(2.5, rel=0.1)


@every_optimizer
@pytest.mark.parametrize("model", ["ball", "lorentz"])
@pytest.mark.parametrize("held", [True, False])
def test_a_learnable_curvature_is_saved_and_resumes_with_its_points_on_it(make, model, held):
    embedding, resumed = Embedding(model, held), Embedding(model, held, seed=1)
    optimizer, resumed_optimizer = make(embedding.parameters()), make(resumed.parameters())
    embedding.register_forward_pre_hook(lambda m, _: check(m))

    def check(module):
        assert mc.violations(module)["points"] < 1e-12

    run(optimizer, embedding, 10)
    assert abs(abs(embedding.geometry.k.item()) - 1) > 1e-3
    saved = through_a_file((embedding.state_dict(), optimizer.state_dict()))
    resumed.load_state_dict(saved[0])
    resumed_optimizer.load_state_dict(saved[1])
    copied, copied_optimizer = copy.deepcopy((embedding, optimizer))
    for pair in ((optimizer, embedding), (resumed_optimizer, resumed), (copied_optimizer, copied)):
        run(*pair, 5)
        assert_identical(pair[1].state_dict(), embedding.state_dict())


def test_the_curvatures_gradient_is_that_of_the_loss_as_the_points_follow():
    def loss_at(k):
        embedding = Embedding("lorentz", held=True)
        spatial = embedding.points.detach()[:, 1:]
        distance = spatial.norm(dim=-1, keepdim=True).asinh()
        embedding.points.data = k**0.5 * on_hyperboloid(distance / k**0.5, spatial)
        embedding.geometry.k.data.fill_(k)
        return embedding().item()

    embedding = Embedding("lorentz", held=True)
    run(mc.SGDP(embedding.parameters(), lr=0.01), embedding, 1)
    slope = (loss_at(1 + 1e-6) - loss_at(1 - 1e-6)) / 2e-6
    assert embedding.geometry.k.item() == pytest.approx(1 - 0.01 * slope, abs=1e-9)


def test_a_curvature_in_another_optimizer_is_an_error_with_the_cure():
    embedding = Embedding("lorentz", held=True)
    ours, other = mc.AdamW([embedding.points]), torch.optim.SGD([embedding.geometry.k], 0.1)
    run(ours, embedding, 1)
    other.step()
    with pytest.raises(RuntimeError, match="Give the curvature to the optimizer that has the"):
        run(ours, embedding, 1)


@pytest.mark.parametrize("base", [geoopt.Sphere(), exact_ball()])
def test_scaled_is_one_geometry(base):
    scaled = geoopt.Scaled(base, 3.0)
    m = mc.CautiousManifold(scaled, retraction="exp")
    x = m.random(4, dtype=F64).data
    v = m.proju(x, 0.1 * torch.randn_like(x))
    y = m.expmap(x, v)
    assert_close(m.retr(x, v), y)
    assert_close(m.logmap(x, y), v)
    assert_close([m.dist(x, y), m.norm(x, v)], [scaled.dist(x, y)] * 2)


@every_optimizer
@pytest.mark.parametrize("model", ["ball", "lorentz"])
def test_a_frozen_weight_outside_the_optimizer_follows_the_curvature(make, model):
    embedding, frozen = Embedding(model, held=False), nn.Module()
    frozen.points = nn.Parameter(embedding.points.detach().clone(), requires_grad=False)
    mc.constrain(frozen, "points", embedding.geometry)
    before, optimizer = embedding.geometry.dist0(frozen.points), make(embedding.parameters())
    run(optimizer, embedding, 5)
    assert abs(abs(embedding.geometry.k.item()) - 1) > 1e-3
    assert_close(embedding.geometry.dist0(frozen.points), before)
    assert len(optimizer.state_dict()["state"]) == 2
    frozen.points.requires_grad_(True)
    with pytest.raises(RuntimeError, match="or freeze the weight"):
        run(optimizer, embedding, 1)


@every_optimizer
@pytest.mark.parametrize("model", [geoopt.Lorentz, geoopt.PoincareBall])
def test_a_learnable_scale_trains_over_a_base_that_another_weight_shares(make, model):
    base = model().double()
    scaled = geoopt.Scaled(base, learnable=True)
    points = mc.CautiousManifold(base).random(2, 4, 3, dtype=F64).data
    x, y = map(geoopt.ManifoldParameter, points, (scaled, base))
    run(make([x, y, scaled.log_scale]), lambda: scaled.dist(x, y).sum(), 3)
    assert scaled.scale < 1


def test_a_fixed_curvature_may_be_annealed_while_the_points_stay_on_the_manifold():
    ball = geoopt.PoincareBall()
    x = geoopt.ManifoldParameter(torch.full((2,), 0.5), ball)
    optimizer = mc.AdamW([x])
    ball.isp_c.mul_(0.99)
    run(optimizer, x.sum, 1)
    ball.isp_c.fill_(10)
    with pytest.raises(ValueError, match="is not on"):
        run(optimizer, x.sum, 1)


@pytest.mark.parametrize("scale", [1e-4, 100])
def test_adagrads_initial_sum_is_in_the_frame(scale):
    x = geoopt.ManifoldParameter(scale * torch.eye(2, dtype=F64), mc.PositiveDefinite())
    adagrad = torch.optim.Adagrad([x], lr=0.1, initial_accumulator_value=0.1)
    run(mc.Cautious(adagrad, mask=None), x.logdet, 1)
    assert x[0, 0].item() == pytest.approx(scale * math.exp(-0.1 / 1.1**0.5))


def test_cautious_keeps_an_update_that_is_below_the_rounding_of_one():
    x = geoopt.ManifoldParameter(torch.zeros(2), geoopt.PoincareBall())
    run(mc.Cautious(torch.optim.SGD([x], lr=1e-9), mask=None), x.sum, 1)
    assert x[0].item() * 1e9 == pytest.approx(-1 / 4)


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_a_huge_step_on_positive_definite_matrices_does_not_overflow(dtype):
    x, u = torch.eye(2, dtype=dtype), tensor(1e4, -5e3, dtype=dtype).diag()
    eps = torch.finfo(dtype).eps
    expected = tensor(eps**-0.5, eps**0.25, dtype=dtype)
    assert_close(mc.PositiveDefinite().retr(x, u).diagonal(), expected, rtol=1e-5, atol=0)


@pytest.mark.parametrize("name", ["AdamW", "Cautious", "Atlas"])
def test_a_bfloat16_weight_stays_positive_definite_and_resumes(name):
    model, v = nn.Linear(4, 4, bias=False).bfloat16(), torch.tensor([1.0, 2, -3, 4])
    nn.init.eye_(model.weight)
    mc.constrain(model, "weight", mc.PositiveDefinite())
    optimizer = OPTIMIZERS[name](model.parameters())
    optimizer.param_groups[0]["lr"] = 0.3
    for _ in range(30):
        run(optimizer, lambda: v @ model.weight.float() @ v, 1)
        assert torch.linalg.eigvalsh(model.weight.double())[0] > 0
        model.load_state_dict(copy.deepcopy(model.state_dict()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_rounding_takes_no_point_over_an_edge(dtype):
    v = nn.functional.normalize(torch.randn(100, 6), dim=1)
    x = v[:, :, None] * v[:, None] + 1e-5 * torch.eye(6)
    rounded = mc.PositiveDefinite().rounded(x, dtype).double()
    assert torch.linalg.eigvalsh(x.to(dtype).double()).min() < 0
    assert torch.linalg.eigvalsh(rounded).min() > 0
    assert (rounded - x).abs().max() < 2 * torch.finfo(dtype).eps
    ball = mc.CautiousManifold(geoopt.PoincareBall())
    assert ball.rounded(0.99999 * v, dtype).double().norm(dim=1).max() < 1
