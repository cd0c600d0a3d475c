"""Whatever the process has set or lacks, a step is right, and leaves the process as it was."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import manifold_caution as mc
from tests.optim.helpers import OPTIMIZERS, assert_identical, network, on, train

aten = torch.ops.aten


class TensorFloat(TorchDispatchMode):
    """Rounds the factors of each product to 10 bits while TF32 is allowed, as a GPU does."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        is_product = func.overloadpacket in (
            aten.mm,
            aten.bmm,
            aten.addmm,
            aten.baddbmm,
            aten.matmul,
        )
        if is_product and torch.backends.cuda.matmul.fp32_precision == "tf32":
            rounded = [(a.contiguous().view(torch.int32) & -8192).view(a.dtype) for a in args[-2:]]
            args = (*args[:-2], *rounded)
        return func(*args, **kwargs or {})


@contextmanager
def tensor_float(old_setting):
    backend = torch.backends.cuda.matmul
    if old_setting:
        torch.set_float32_matmul_precision("high")
    backend.fp32_precision = "tf32"
    try:
        with TensorFloat():
            yield
        assert backend.fp32_precision == "tf32"
        assert not old_setting or torch.get_float32_matmul_precision() == "high"
    finally:
        torch.set_float32_matmul_precision("highest")


SETTINGS = {
    "TF32": lambda: tensor_float(True),
    "TF32, newly set": lambda: tensor_float(False),
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "another default device": lambda: torch.device("meta"),
}


@pytest.mark.parametrize("setting", SETTINGS)
def test_geometry_is_the_same_under_any_setting(setting):
    if setting == "another default device" and torch.__version__ < "2.13":
        pytest.skip("torch's own Adam counts its steps on the default device")
    layer, a = (
        nn.Sequential(nn.Linear(8, 12), nn.Linear(8, 12), nn.Linear(8, 12)),
        torch.randn(6, 6),
    )
    grads = [torch.randn_like(p) for p in layer.parameters()]

    def work(model):
        mc.constrain(model, "[01].weight", mc.Stiefel(), view=lambda w: w.T)
        mc.constrain(model, "2.weight", mc.SpectralSphere())
        for p, grad in zip(model.parameters(), grads, strict=True):
            p.grad = grad
        for name in ("AdamW", "AdamP", "Cautious"):
            OPTIMIZERS[name](model.parameters()).step()
        mc.Atlas(model.parameters(), total_steps=9, probe_every=None, safe_step=False).step()
        solved = mc.minimize(lambda x: (a @ x - a[:, :2]).square().sum(), a[:, 2:4], mc.Stiefel())
        fitted = mc.least_squares(lambda x: a @ x - a[:, :2], a[:, 2:4], mc.Stiefel())
        return (
            mc.project(model).state_dict(),
            mc.violations(model),
            solved.x,
            fitted.x,
            mc.Stiefel().projx(a),
        )

    expected, model = work(copy.deepcopy(layer)), copy.deepcopy(layer)
    with SETTINGS[setting]():
        found = work(model)
        assert (
            "TF32" not in setting
            or ((a @ a).double() - a.double().mul(1)[:, :, None].mul(a.double()).sum(1)).abs().max()
            > 1e-4
        )
    assert_close(found, expected, rtol=0, atol=2e-6)


@pytest.mark.parametrize("name", ["AdamW", "Cautious"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_hooks_run_once_and_have_the_last_word(name, dtype):
    model, calls = network(dtype), []
    optimizer = OPTIMIZERS[name](model.parameters())
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    with register_optimizer_step_post_hook(lambda *_: calls.append("after")):
        train(model, optimizer, range(1))
    assert calls == ["before", "after"]
    saved, last = optimizer.state_dict(), list(model.parameters())[-1]
    unfit = {**saved, "param_groups": []}
    optimizer.register_load_state_dict_pre_hook(
        lambda _, state: {**state, "param_groups": [saved["param_groups"][0] | {"lr": 0.5}]}
    )
    optimizer.register_load_state_dict_post_hook(lambda o: o.state[last]["exp_avg"].fill_(7))
    optimizer.load_state_dict(copy.deepcopy(unfit))
    assert optimizer.param_groups[0]["lr"] == 0.5
    assert_identical(optimizer.state[last]["exp_avg"], torch.full((1,), 7.0))


def test_options_that_would_be_ignored_are_errors_and_a_checkpoint_keeps_fused():
    params = [nn.Parameter(torch.ones(2))]
    with pytest.raises(ValueError, match="constrain"):
        mc.AdamW([{"params": params, "manifold": mc.Sphere()}])
    for make in (mc.AdamW, lambda p, fused: mc.Cautious(torch.optim.SGD(p), fused=fused)):
        with pytest.raises(ValueError, match="Did you mean 'triton'"):
            make(params, fused="trition")
    ours = mc.AdamW(params, fused=False)
    ours.load_state_dict(torch.optim.AdamW(params).state_dict())
    assert ours.param_groups[0]["fused"] is False


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_constrained_runs_state_is_refused_for_an_unconstrained_model(name):
    model, free = network(), mc.unconstrain(network(), "2.weight")
    optimizer, other = (OPTIMIZERS[name](m.named_parameters()) for m in (model, free))
    train(model, optimizer, range(1))
    with pytest.raises(ValueError, match=r"2\.weight was on Sphere\(\).*constrain\(\)"):
        other.load_state_dict(optimizer.state_dict())
    assert not other.state


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("length", [5, 40_000])
@pytest.mark.parametrize(
    "make",
    [
        lambda p, f: mc.Cautious(torch.optim.SGD(p, 0.1), fused=f),
        lambda p, f: mc.SGDP(p, 0.1, fused=f),
    ],
)
def test_a_huge_gradient_leads_a_quarter_turn_on_the_sphere(make, length, fused):
    p = on(mc.Sphere(), 3, length, dtype=torch.float32)
    direction = mc.Sphere().projx(mc.Sphere().proju(p.data, torch.randn(3, length)))
    p.grad = 1e25 * direction
    make([p], fused).step()
    assert_close(p.data, -direction)


def atlas_run(closure_of, model=None, steps=3):
    torch.manual_seed(0)
    model = model or nn.Linear(4, 1)
    optimizer, x = mc.Atlas(model.parameters(), total_steps=20), torch.randn(8, 4)

    def closure():
        optimizer.zero_grad()
        return closure_of(model, x)

    for _ in range(steps):
        optimizer.step(closure)
    return model, optimizer


def backward(loss):
    loss.backward()
    return loss


def test_atlas_takes_a_closure_that_counts_in_place():
    def counting(model, x):
        return backward(model(x).square().sum() / torch.tensor(0).add_(1).add_(7))

    counted, plain = (
        atlas_run(counting),
        atlas_run(lambda model, x: backward(model(x).square().mean())),
    )
    assert counted[1].stats.rollbacks == 0
    assert_close(counted[0].state_dict(), plain[0].state_dict())


def test_atlas_rolls_back_the_statistics_of_a_nan_batch():
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    before = copy.deepcopy(model.state_dict())
    atlas_run(lambda model, x: backward(model(x * torch.nan).square().mean()), model, 2)
    assert_identical(model.state_dict(), before)


def test_atlas_refuses_a_grad_scaler():
    def scaled(model, x):
        torch.amp.GradScaler("cpu").scale(loss := model(x).square().mean()).backward()
        return loss

    with pytest.raises(RuntimeError, match="GradScaler"):
        atlas_run(scaled)


def test_atlas_in_overlapping_threads_leaves_torchs_settings_as_they_were():
    inside, done = [threading.Event(), threading.Event()], threading.Event()

    def first(model, x):
        inside[0].set()
        assert inside[1].wait(20)
        return backward(model(x).square().mean())

    def second(model, x):
        inside[1].set()
        assert done.wait(20)
        return backward(model(x).square().mean())

    thread = threading.Thread(target=lambda: (atlas_run(first, steps=1), done.set()))
    thread.start()
    assert inside[0].wait(20)
    atlas_run(second, steps=1)
    thread.join()
    assert torch.backends.cuda.flash_sdp_enabled()
    assert torch.backends.cudnn.enabled
    assert torch.compile(lambda x: x + torch.compiler.is_compiling(), backend="eager")(
        torch.zeros(())
    )


def test_atlas_takes_a_group_after_a_load():
    _, optimizer = atlas_run(lambda model, x: backward(model(x).square().mean()))
    optimizer.load_state_dict(optimizer.state_dict())
    optimizer.add_param_group({"params": [nn.Parameter(torch.ones(2))]})
    assert optimizer.param_groups[1]["step"] == 3


def test_atlas_probe_spares_buffers_when_backward_runs_in_another_thread(monkeypatch):
    def checkpointed(model, x):
        return backward(checkpoint(model, x, use_reentrant=False).pow(4).mean())

    def run():
        return atlas_run(
            checkpointed, nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3), nn.Tanh()), 1
        )[0][1]

    def elsewhere(*args, grad=torch.autograd.grad, **kwargs):  # as it does for a device
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(grad, *args, **kwargs).result()

    expected = run().num_batches_tracked
    monkeypatch.setattr(torch.autograd, "grad", elsewhere)
    assert run().num_batches_tracked == expected == 2  # the forward pass and its one repeat


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_no_state_is_in_float64_which_some_devices_lack(name):
    model = network()
    optimizer = OPTIMIZERS[name](model.parameters())
    train(model, optimizer, range(2))
    tensors = [
        v for state in optimizer.state.values() for v in state.values() if torch.is_tensor(v)
    ]
    assert {tensor.dtype for tensor in tensors} == {torch.float32}


@pytest.mark.parametrize(
    "settings",
    [
        {"method": "atlas", "maxiter": 20},
        {"method": "momentum"},
        {"jac": "3-point"},
        {"constraints": {"type": "ineq", "fun": lambda x: x[0] - 0.5}},
        {"method": "lbfgs", "constraints": {"type": "eq", "fun": lambda x: x[0] - 0.5}},
    ],
)
def test_solvers_ignore_the_default_device(settings):
    c = torch.arange(3.0, 0, -1, dtype=torch.float64)
    expected = mc.minimize(lambda x: x @ c, c, mc.Sphere(), **settings)
    with torch.device("meta"):
        assert_identical(mc.minimize(lambda x: x @ c, c, mc.Sphere(), **settings).x, expected.x)
