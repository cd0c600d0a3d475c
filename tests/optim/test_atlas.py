import copy
import gc
import math

import geoopt
import matplotlib.pyplot as plt
import numpy as np
import pytest
import torch
from torch import nn
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import manifold_caution as mc
from manifold_caution.atlas.probe import Probe
from manifold_caution.caution import NO_MASK, CautiousStep
from tests.optim.helpers import assert_identical, network, on, snapshot, through_a_file, train
from tests.zoo import ALL, F64


def closure_of(opt, cost):
    def closure():
        opt.zero_grad()
        loss = cost()
        loss.backward()
        return loss

    return closure


def run(opt, cost, steps):
    stats = []
    for _ in range(steps):
        opt.step(closure_of(opt, cost))
        stats.append(opt.stats)
    return stats


def transcription(thetas, gradients, trace, lr, decay, total):
    """The published formulas, with the guards, for a cost with a constant diagonal Hessian."""
    m, v, r, tau = ([0 * theta for theta in thetas] for _ in range(4))
    for t in range(1, total + 1):
        eta, raw = lr * (1 + math.cos(math.pi * (t - 1) / total)) / 2, []
        for i, (theta, g) in enumerate(zip(thetas, gradients(thetas), strict=True)):
            if g.size * g.mean() ** 2 <= (g**2).sum() / 2:
                g = g - g.mean()
            g = g * min(1, max(np.median(abs(theta)), 1e-3) * g.size**0.5 / np.linalg.norm(g))
            r[i] = 0.999 * r[i] + 0.001 * g**2
            if t / total < 0.2:
                v[i], m[i] = v[i] + g**2, 0.9 * m[i] + g
                raw.append(eta * m[i] / (v[i] ** 0.5 + 1e-8))
                continue
            m[i] = 0.9 * m[i] + 0.1 * g
            if t / total < 0.8:
                u = m[i] / ((r[i] / (1 - 0.999**t)) ** 0.5 + trace + 1e-8)
                ratio = np.linalg.norm(theta) / (np.linalg.norm(u) + 1e-8)
                tau[i] = 0.9 * tau[i] + 0.1 * ratio if np.any(tau[i]) else ratio
                tau[i] = min(tau[i], 3 * ratio)
                raw.append(eta * tau[i] * u)
            else:
                raw.append(eta * (0.9 * m[i] + g))
        clamp = min(1, trace**0.5 / (np.linalg.norm(np.concatenate(raw)) + 1e-8))
        thetas = [
            theta - clamp * step - eta * decay * theta
            for theta, step in zip(thetas, raw, strict=True)
        ]
        yield thetas, clamp


@pytest.mark.parametrize(("curvature", "pull"), [(0.004, 1), (3, 30)])
def test_each_phase_follows_the_formulas_step_by_step(curvature, pull):
    rng = np.random.default_rng(0)
    starts = [rng.normal(size=n) for n in (7, 3, 1)]
    pulls = [pull * rng.normal(size=n) for n in (7, 3, 1)]
    params = [nn.Parameter(torch.tensor(start)) for start in starts]
    opt = mc.Atlas(params, 0.1, 40, 0.02, mask=None, safe_step=False)

    def gradients(thetas):
        return [curvature * theta + b for theta, b in zip(thetas, pulls, strict=True)]

    def cost():
        return sum(
            curvature / 2 * p @ p + torch.tensor(b) @ p for p, b in zip(params, pulls, strict=True)
        )

    stats = []
    for expected, clamp in transcription(starts, gradients, 11 * curvature, 0.1, 0.02, 40):
        stats += run(opt, cost, 1)
        assert_close([p.detach().numpy() for p in params], expected, rtol=1e-10, atol=1e-10)
        assert opt.stats.clamp == pytest.approx(clamp)
    assert [s.phase for s in stats] == [1] * 7 + [2] * 24 + [3] * 9
    assert (min(s.clamp for s in stats) < 0.5) == (curvature < 1)


@pytest.mark.parametrize(
    "name", ["sphere", "stiefel", "stiefel-complex", "geoopt-lorentz", "geoopt-spd"]
)
def test_the_probes_mean_is_the_trace_of_the_dense_riemannian_hessian(name):
    case = ALL[name]
    m, x = mc.CautiousManifold(case.manifold), case.point()
    a, b = torch.rand(x.shape, dtype=F64), 3 * torch.randn_like(x)

    def cost(y):
        return (a * y.abs() ** 2 + (b.conj() * y).real).sum()

    # Along the geodesics of an orthonormal basis, second differences add up to the trace.
    basis = []
    for _ in range(2 * x.numel()):
        v = m.proju(x, torch.randn_like(x))
        for e in basis:
            v = v - m.inner(x, e, v) * e
        basis += [v / m.norm(x, v)] * bool(v.norm() > 1e-6)
    trace = (
        sum(cost(m.expmap(x, 1e-3 * e)) - 2 * cost(x) + cost(m.expmap(x, -1e-3 * e)) for e in basis)
        / 1e-6
    )
    point, draws = CautiousStep(m.at(x), NO_MASK), []
    for step in range(3000):
        probe = Probe([point], 0, step)
        (v,) = probe.vectors
        draws.append(
            probe.estimate([point.space.hessian(2 * a * x + b, 2 * a * point.space.vector(v), v)])
        )
    draws = torch.stack(draws)
    error = draws.std() / len(draws) ** 0.5
    assert abs(draws.mean() - trace) < 4 * error < 0.3 * abs(trace)
    # The optimizer's first probe is the draw for step 1, with autograd's Hessian.
    p = geoopt.ManifoldParameter(x.clone(), case.manifold)
    assert run(mc.Atlas([p], total_steps=9), lambda: cost(p), 1)[0].trace == pytest.approx(
        abs(draws[1].item())
    )


def test_a_parameter_that_enters_linearly_adds_nothing_to_the_trace():
    a, b, unused, frozen = (nn.Parameter(torch.ones(n)) for n in (3, 1, 2, 2))
    opt = mc.Atlas([a, b, unused, frozen.requires_grad_(False)], total_steps=9, weight_decay=0.1)
    (stats,) = run(opt, lambda: a @ a + b.sum() + frozen.sum(), 1)
    assert (stats.trace, stats.radius) == (6, 6**0.5)
    assert unused.tolist() == frozen.tolist() == [1, 1]


def test_a_closure_that_accumulates_gives_the_trace_of_the_sum():
    a = nn.Parameter(torch.ones(3))
    opt = mc.Atlas([a], total_steps=9)

    def closure():
        opt.zero_grad()
        losses = [a @ a, 2 * a @ a]
        losses[0].backward()
        torch.autograd.backward(losses[1])
        return sum(losses)

    opt.step(closure)
    assert opt.stats.trace == 18
    assert a.grad.tolist() == [6, 6, 6]


@pytest.mark.parametrize("zero_start", [False, True])
@pytest.mark.parametrize("mask", ["tangent", None])
def test_a_noiseless_regression_is_solved_with_the_defaults(zero_start, mask):
    model, x = nn.Linear(5, 1), torch.randn(200, 5)
    y = x @ torch.arange(1.0, 6)[:, None] + 2
    for p in model.parameters() if zero_start else ():
        nn.init.zeros_(p)
    run(
        mc.Atlas(model.parameters(), total_steps=1000, mask=mask),
        lambda: (model(x) - y).square().mean(),
        1000,
    )
    assert (model(x) - y).square().mean() < 1e-6


@pytest.mark.parametrize("cost", [lambda p: (p - 3) ** 2, lambda p: (p - 3).abs()])
def test_a_scalar_reaches_its_minimum_even_without_curvature(cost):
    p = nn.Parameter(torch.tensor(0.0))
    run(mc.Atlas([p], total_steps=500), lambda: cost(p), 500)
    assert p.item() == pytest.approx(3, abs=1e-3)


@pytest.mark.parametrize("c", [[1.0, 2, -2], [1.0, 1, 1]])
def test_a_linear_cost_on_the_sphere_reaches_its_minimum(c):
    x, c = on(mc.Sphere(), 3), torch.tensor(c, dtype=F64)
    run(mc.Atlas([x], total_steps=1000), lambda: c @ x, 1000)
    assert (c @ x).item() == pytest.approx(-c.norm().item(), abs=1e-4)


@pytest.mark.parametrize("name", ALL)
def test_it_works_on_every_manifold(name):
    case, target = ALL[name], ALL[name].point()
    x = geoopt.ManifoldParameter(case.near(target, 0.1), case.manifold)
    stats = run(
        mc.Atlas([x], total_steps=120), lambda: case.gap(x, target).abs().square().sum(), 120
    )
    assert stats[-1].loss < 1e-3 * stats[0].loss


def test_the_applied_step_never_exceeds_the_radius():
    params = [nn.Parameter(torch.randn(200, dtype=F64)), on(mc.Sphere(), 200)]
    opt, clamps = mc.Atlas(params, 1.0, 40, safe_step=False), []
    for _ in range(40):
        before = torch.cat(params).detach()
        pull = torch.randn(400, dtype=F64)  # so that the mask drops much, and α is large
        run(opt, lambda pull=pull: 1e-3 * torch.cat(params) @ pull, 1)
        assert (torch.cat(params) - before).norm() <= opt.stats.radius * (1 + 1e-12)
        clamps.append(opt.stats.clamp)
    assert np.median(clamps) < 0.5


@pytest.mark.parametrize("spike", [100.0, math.nan, math.inf])
@pytest.mark.parametrize("at", [6, 30, 91])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_bad_step_is_undone_exactly_and_training_goes_on(spike, at, dtype):
    model, x = network(dtype), torch.randn(16, 6, dtype=dtype)
    opt = mc.Atlas(model.parameters(), total_steps=100, lookahead=True)

    def cost():
        return (model(x).float() - x[:, :1].tanh()).square().mean()

    first = run(opt, cost, at - 1)[0]
    before = snapshot(model, opt)
    rollbacks = opt.stats.rollbacks
    rate = opt.stats.lr
    calls = iter([0, spike])
    run(opt, lambda: cost() + next(calls), 1)
    assert_identical(snapshot(model, opt), before)
    assert (opt.stats.step, opt.stats.rolled_back, opt.stats.rollbacks) == (at, True, rollbacks + 1)
    later = run(opt, cost, 100 - at)
    assert later[0].lr < 0.61 * rate
    assert later[-1].loss < first.loss / 20


def test_a_batch_with_a_nan_leaves_no_trace_even_on_a_probe_step():
    p = nn.Parameter(torch.ones(3))
    opt = mc.Atlas([p], 0.03, total_steps=200, probe_every=2)
    run(opt, lambda: p @ p, 2)
    before = p.detach().clone()
    (stats,) = run(opt, lambda: p @ p * math.nan, 1)
    assert (stats.rolled_back, stats.trace) == (True, 6)
    assert torch.equal(p, before)
    assert run(opt, lambda: p @ p, 197)[-1].loss < 0.01


def test_attention_is_probed_and_leaves_no_graph_on_the_gradients():
    layer, x = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), torch.randn(4, 5, 16)
    stats = run(
        mc.Atlas(layer.parameters(), total_steps=20),
        lambda: (layer(x) - x.flip(1)).square().mean(),
        11,
    )
    assert 0 < stats[0].trace != stats[10].trace
    assert all(p.grad is not None and not p.grad.requires_grad for p in layer.parameters())


@pytest.mark.parametrize("sam", [False, True])
@pytest.mark.parametrize("compiled", [False, True])
def test_batch_norm_counts_each_batch_once(sam, compiled):
    norm, x = nn.BatchNorm1d(1), torch.tensor([[1.0], [3.0]])
    model = torch.compile(norm, backend="aot_eager") if compiled else norm
    opt = mc.Atlas(norm.parameters(), total_steps=20, sam=sam)
    for count, mean in enumerate([0.2, 0.38, 0.542], 1):
        run(opt, lambda: (model(x) - x).square().mean(), 1)
        assert (norm.running_mean.item(), norm.num_batches_tracked) == (pytest.approx(mean), count)


def test_the_second_pass_sees_the_same_dropout_and_disturbs_nothing():
    model = nn.Sequential(nn.Linear(4, 50), nn.Dropout())
    other = nn.Parameter(torch.ones(()))
    masks = []
    opt = mc.Atlas(model.parameters(), total_steps=20)

    def closure():
        model.zero_grad(set_to_none=False)
        other.grad = None
        output = model(torch.ones(4))
        masks.append(output == 0)
        loss = other * output.square().sum()
        loss.backward()
        return loss

    torch.manual_seed(1)
    loss = [opt.step(closure) for _ in range(2)][-1]
    after = torch.rand(3)
    torch.manual_seed(1)
    expected = [nn.functional.dropout(torch.ones(50)) == 0 for _ in range(2)]
    assert_identical(
        [*masks, after], [expected[0], expected[0], expected[1], expected[1], torch.rand(3)]
    )
    assert other.grad == loss
    assert model[0].weight.grad.any()


def test_the_second_pass_sees_the_new_weights_under_autocast():
    model, outputs = nn.Linear(4, 1), []
    opt = mc.Atlas(model.parameters(), 0.1, 20, tolerance=100)
    with torch.autocast("cpu"):
        run(
            opt,
            lambda: (
                outputs.append(model(torch.ones(4)).float()) or (outputs[-1] - 5).square().sum()
            ),
            2,
        )
    assert outputs[0] != outputs[1] == outputs[2] != outputs[3]


def test_groups_have_their_own_rate_and_decay_but_share_the_rest():
    a, b, c = (nn.Parameter(torch.ones(1)) for _ in range(3))
    opt = mc.Atlas([{"params": [a]}, {"params": [b], "lr": 0.01, "weight_decay": 1}], 0.1, 100)
    run(opt, lambda: (a * a + b * b).sum(), 1)
    assert (a.item(), b.item()) == pytest.approx((0.9, 0.98))
    opt.add_param_group({"params": [c]})
    assert run(opt, lambda: (a * a + b * b + c * c).sum(), 1)[0].step == 2
    with pytest.raises(ValueError, match="total_steps is the same for all"):
        opt.add_param_group({"params": [nn.Parameter(torch.ones(1))], "total_steps": 5})


@pytest.mark.parametrize(
    "options", [{"lookahead": True}, {"sam": True}, {"sam": True, "lookahead": True}]
)
def test_lookahead_and_sam_stay_on_the_manifolds(options):
    model, worst, losses = network(), [], []
    model.register_forward_pre_hook(lambda *_: worst.append(max(mc.violations(model).values())))
    opt = mc.Atlas(model.parameters(), total_steps=60, **options)
    losses = train(model, opt, range(60))
    assert max(*worst, *mc.violations(model).values()) < 1e-5
    assert sum(losses[-10:]) < sum(losses[:10]) / 2


def test_lookahead_goes_half_way_and_sam_looks_up_the_momentum():
    def path(**options):
        p, seen = nn.Parameter(torch.tensor([1.0, -2], dtype=F64)), []
        opt = mc.Atlas([p], total_steps=100, safe_step=False, **options)
        run(opt, lambda: seen.append(p.detach().clone()) or p @ p, 7)
        return seen

    plain = path()
    assert_close(path(lookahead=True)[6], (plain[0] + plain[6]) / 2)
    assert_close(path(sam=True)[1], plain[1] + 0.05 * torch.tensor([1, -1], dtype=F64) / 2**0.5)


@pytest.mark.parametrize("at", [3, 15, 44])
def test_a_run_resumed_between_two_probes_is_bit_equal_in_each_phase(at):
    def start(seed):
        model = network(seed=seed)
        return model, mc.Atlas(
            model.parameters(), total_steps=50, sam=True, lookahead=True, seed=seed
        )

    model, opt = start(0)
    train(model, opt, range(at))
    saved = through_a_file((model.state_dict(), opt.state_dict()))
    resumed, resumed_opt = start(1)
    resumed.load_state_dict(saved[0])
    resumed_opt.load_state_dict(saved[1])
    for pair in ((model, opt), (resumed, resumed_opt)):
        train(*pair, range(at, 50))
    assert_identical(snapshot(resumed, resumed_opt), snapshot(model, opt))
    assert resumed_opt.stats == opt.stats


def test_a_step_without_a_closure_must_be_asked_for():
    p = nn.Parameter(torch.ones(2))
    p.grad = torch.ones(2)
    with pytest.raises(TypeError, match="probe_every=None, safe_step=False"):
        mc.Atlas([p], total_steps=9).step()
    opt = mc.Atlas([p], total_steps=9, probe_every=None, safe_step=False)
    opt.step()
    assert p.tolist() == pytest.approx([0.99, 0.99])
    assert opt.stats.radius == math.inf


def test_steps_past_the_end_warn_once_and_keep_the_last_rate():
    p = nn.Parameter(torch.ones(2))
    opt = mc.Atlas([p], total_steps=5)
    last = run(opt, lambda: p @ p, 5)[-1]
    with pytest.warns(UserWarning, match="past total_steps=5") as caught:
        later = run(opt, lambda: p @ p, 3)[-1]
    assert (len(caught), later.phase, later.lr) == (1, 3, last.lr)


class NoSecondDerivative(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: 2 * x)
    backward = staticmethod(torch.autograd.function.once_differentiable(lambda ctx, grad: 2 * grad))


def test_failures_are_explained_and_change_nothing():
    model = network()
    opt, x = mc.Atlas(model.parameters(), total_steps=9, sam=True), torch.randn(4, 6)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(RuntimeError, match=r"(?s)differentiate the loss twice.*probe_every=None"):
        run(opt, lambda: NoSecondDerivative.apply(model(x)).sum(), 1)
    with pytest.raises(TypeError, match="must return the loss"):
        opt.step(lambda: model(x).sum().backward())
    with pytest.raises(RuntimeError, match="did not call backward"):
        opt.step(lambda: model(x).sum())
    with pytest.raises(ValueError, match="total_steps must be a positive integer"):
        mc.Atlas(model.parameters())
    assert_identical(model.state_dict(), before)
    assert (opt.state, opt.param_groups[0]["step"]) == ({}, 0)


def test_no_tensors_pile_up_and_the_run_can_be_plotted():
    model, x, counts, stats = nn.Linear(3, 1), torch.randn(9, 3), [], []
    opt = mc.Atlas(model.parameters(), total_steps=60)
    for _ in range(3):
        stats += run(opt, lambda: (model(x) - 1).square().mean(), 20)
        gc.collect()
        counts.append(sum(type(o) is torch.Tensor for o in gc.get_objects()))
    assert counts[0] >= counts[1] >= counts[2]
    figure = opt.plot(stats)
    assert figure.axes[1].lines[1].get_ydata().tolist() == [s.radius for s in stats]
    plt.close(figure)


def test_a_rollback_keeps_a_nan_out_of_the_models_buffers():
    model, x = nn.utils.parametrizations.spectral_norm(nn.Linear(3, 3)), torch.randn(4, 3)
    opt = mc.Atlas(model.parameters(), total_steps=9)
    assert run(opt, lambda: (model(x) * 0).abs().sqrt().sum(), 1)[0].rolled_back
    assert model(x).isfinite().all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_a_scalar_keeps_its_precision(dtype):
    p = nn.Parameter(torch.ones((), dtype=dtype))
    opt = mc.Atlas([p], total_steps=np.int64(10), lookahead=True, seed=np.int64(1))
    run(opt, lambda: (p - 3) ** 2, 10)
    state = through_a_file(opt.state_dict())["state"][0]
    assert {value.dtype for value in state.values()} == {torch.float32}


def test_a_graph_that_hides_curvature_is_an_error_and_checkpointing_does_not():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x)
            return x @ x

        @staticmethod
        @torch.autograd.function.once_differentiable
        def backward(ctx, grad):
            return 2 * grad * ctx.saved_tensors[0]

    norm, x = nn.BatchNorm1d(1), torch.tensor([[1.0], [3.0]], requires_grad=True)
    opt = mc.Atlas(norm.parameters(), total_steps=9)

    def checkpointed(reentrant):
        return checkpoint(norm, x, use_reentrant=reentrant).square().sum()

    with pytest.raises(RuntimeError, match="once_differentiable"):
        run(opt, lambda: Square.apply(norm.weight), 1)
    with pytest.raises(RuntimeError, match="use_reentrant"):
        run(opt, lambda: checkpointed(True), 1)
    norm.reset_running_stats()
    assert run(opt, lambda: checkpointed(False), 1)[0].trace == pytest.approx(8, abs=1e-3)
    assert norm.num_batches_tracked == 2  # as under any optimizer: the backward pass runs it again


def test_a_closure_may_edit_gradients_but_must_be_repeatable():
    p, noise = nn.Parameter(torch.ones(3)), torch.Generator().manual_seed(0)
    opt = mc.Atlas([p], total_steps=100)

    def closure():
        loss = closure_of(opt, lambda: p @ p + 10 * torch.rand((), generator=noise))()
        p.grad[0] = 0
        return loss

    with pytest.warns(UserWarning, match="for the same weights"):
        [opt.step(closure) for _ in range(100)]
    assert p[0] == 1 > p[1]


def test_a_compiled_model_is_compiled_once_for_each_of_the_two_passes():
    torch.compiler.reset()
    model, graphs = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Dropout()), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)
    x = torch.randn(8, 4)
    run(mc.Atlas(model.parameters(), total_steps=30), lambda: compiled(x).square().mean(), 13)
    assert len(graphs) == 2
