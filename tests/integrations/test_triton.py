"""The Triton kernel equals the torch step: on a GPU if there is one, or else in the interpreter."""

import itertools
import math
import sys
from contextlib import contextmanager

import geoopt
import pytest
import torch
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

import manifold_caution as mc
from benchmarks import launches
from benchmarks.common import peak_bytes
from manifold_caution.batches import sorting, trial
from manifold_caution.kernels import cuda, tiles
from tests.kernels.cases import HYPERBOLIC, KINDS, TABLE, gradient, run, weight
from tests.optim.helpers import assert_identical, through_a_file

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
F32 = torch.float32

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")  # the interpreter's NumPy
interpreted = pytest.mark.skipif(DEVICE != "cpu", reason="it looks inside the interpreter")


@pytest.fixture
def runs(monkeypatch):
    """List the number of entries in each step that Triton takes, but for its trials."""
    sizes, plain = [], cuda.Kernel.run

    def counting(kernel, *args):
        sizes.append(int(kernel._rows[:, 6:8].prod(1).sum()))
        return plain(kernel, *args)

    def uncounted(*args):
        before = len(sizes)
        trial.try_kernel(*args)
        del sizes[before:]

    monkeypatch.setattr("manifold_caution.optim.base.try_kernel", uncounted)
    monkeypatch.setattr(cuda.Kernel, "run", counting)
    return sizes


def assert_same_step(runs, kind, geometry, mask, shape, dtype=F32, **placement):
    fused, plain = (
        run(kind, geometry, mask, shape, on, dtype, 2, device=DEVICE, **placement)
        for on in ("triton", False)
    )
    assert runs == [math.prod(shape)] * 2
    # A coordinate at the edge of the mask may fall either way, and that moves α.
    assert_close(fused[0], plain[0], rtol=max(2e-5, torch.finfo(dtype).eps), atol=5e-6)
    assert_close(fused[1:], plain[1:], rtol=2e-5, atol=5e-6, equal_nan=True, check_device=False)


@pytest.mark.parametrize(("kind", "geometry", "mask"), TABLE)
def test_every_rule_geometry_and_mask(kind, geometry, mask, runs):
    assert_same_step(runs, kind, geometry, mask, (5, 13))


@pytest.mark.parametrize(("kind", "geometry"), [row[:2] for row in TABLE if row[2] == "tangent"])
@pytest.mark.parametrize(
    ("shape", "by_columns"),
    [
        ((70, 40), False),
        ((3, 2500), False),
        ((2, 8200), False),
        ((36, 12), True),
        ((20, 300), True),
    ],
    ids=["several tiles", "a wide tile", "split rows", "columns", "split columns"],
)
def test_every_tiling(kind, geometry, shape, by_columns, runs):
    assert_same_step(runs, kind, geometry, "tangent", shape, by_columns=by_columns)


@pytest.mark.parametrize(
    ("kind", "geometry"),
    [*itertools.product(KINDS, ["flat", "sphere"]), ("AdamP", "invariant rows")],
)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(kind, geometry, dtype, runs):
    assert_same_step(runs, kind, geometry, "tangent", (9, 24), dtype)


@pytest.mark.parametrize("geometry", HYPERBOLIC)
@pytest.mark.parametrize("kind", ["AdamW", "SGDP"])
@pytest.mark.parametrize("mask", ["tangent", None])
@pytest.mark.parametrize("by_columns", [False, True])
def test_the_hyperbolic_models(geometry, kind, mask, by_columns, runs):
    assert_same_step(runs, kind, geometry, mask, (150, 10), by_columns=by_columns)


@pytest.mark.parametrize("geometry", ["sphere", "own radius", *HYPERBOLIC])
@pytest.mark.parametrize("size", [3, 1e3, 1e25])
def test_long_steps(geometry, size, runs):
    ends = []
    for fused in ("triton", False):
        torch.manual_seed(0)
        p = weight(geometry, (4, 9), F32, DEVICE)
        p.grad = min(size, 1e3 if geometry in HYPERBOLIC else size) * gradient(geometry, p)
        mc.SGDP([p], lr=1, fused=fused).step()
        ends.append(p.detach())
    assert runs == [36]
    assert_close(*ends, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("model", [geoopt.PoincareBall, geoopt.Lorentz])
def test_the_kernel_follows_a_curvature_that_is_learnt(model, runs):
    def train(fused):
        torch.manual_seed(0)
        table = nn.Embedding(20, 5, device=DEVICE)
        mc.constrain(table, "weight", manifold := model(0.5, learnable=True).to(DEVICE))
        optimizer = mc.AdamW(table.parameters(), lr=0.05, fused=fused)
        for _ in range(4):
            optimizer.zero_grad()
            (manifold.dist(table.weight[:10], table.weight[10:]) - 3).square().sum().backward()
            optimizer.step()
        return table.state_dict()

    assert_close(train("triton"), train(False), rtol=1e-4, atol=1e-5)
    assert runs == [100] * 4


def mixed_model(fused, kind, offset=0):
    """Weights of many sizes and geometries in one group, at any alignment."""
    torch.manual_seed(0)
    geometries = ["flat", "invariant rows", "sphere", "own radius", "frobenius", "invariant whole"]
    shapes = [(3, 4), (6, 64), (17, 33), (5, 1028)]
    params = [(g, weight(g, shape, F32, DEVICE)) for g in geometries for shape in shapes]
    for _, p in params:
        p.data = shifted(p.data, offset)
    return params, KINDS[kind]([p for _, p in params], fused=fused)


def shifted(tensor, offset):
    return tensor.new_empty(tensor.numel() + offset)[offset:].view(tensor.shape).copy_(tensor)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("offset", [0, 1])
def test_one_table_for_many_weights_that_miss_steps_and_move_in_memory(kind, offset, runs):
    found = []
    for fused in ("triton", False):
        params, optimizer = mixed_model(fused, kind, offset)
        for step in range(3):
            for k, (geometry, p) in enumerate(params):
                p.grad = None if (k % 5, step) == (1, 1) else shifted(gradient(geometry, p), step)
            optimizer.step()
            optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
        found.append(
            ([p.detach() for _, p in params], [optimizer.kept_shares[p] for _, p in params])
        )
    assert len(runs) == 3
    assert_close(*found, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("dtype", [F32, torch.bfloat16])
def test_a_weight_that_is_set_between_steps_and_a_rate_of_zero(dtype, runs):
    p = nn.Parameter(torch.randn(50, dtype=dtype, device=DEVICE))
    optimizer, p.grad = mc.AdamW([p], lr=0.25, weight_decay=0, fused="triton"), torch.ones_like(p)
    optimizer.step()
    p.data.fill_(1)
    optimizer.step()
    optimizer.param_groups[0]["lr"] = torch.zeros((), device=DEVICE)
    optimizer.step()
    assert_close(p.detach(), torch.full_like(p, 0.75))
    assert (len(runs), optimizer.state[p]["step"]) == (3, 3)


@pytest.mark.parametrize("kind", ["AdamW", "AdamP"])
@pytest.mark.parametrize("dtype", [F32, torch.bfloat16])
def test_a_nan_gradient_shows_in_the_weight(kind, dtype, runs):
    params = [weight(geometry, (3, 5), dtype, DEVICE) for geometry in ("flat", "sphere")]
    for p in params:
        p.grad = torch.ones_like(p)
        p.grad[1, 2] = math.nan
    KINDS[kind](params, fused="triton").step()
    assert runs == [30]
    assert all(p[1, 2].isnan() for p in params)


def test_a_gradient_that_is_wider_than_its_weight_keeps_its_range(runs):
    p = nn.Parameter(torch.ones(2, dtype=torch.float16, device=DEVICE))
    p.grad_dtype, optimizer = F32, mc.AdamW([p], lr=0.25, eps=0, weight_decay=0, fused="triton")
    p.grad = torch.tensor([1e5, 1e-8], device=DEVICE)
    with torch.inference_mode():
        optimizer.step()
    assert (p.tolist(), runs) == ([0.75, 0.75], [2])


def test_two_parameters_on_one_memory_take_turns(runs):
    params = [nn.Parameter(x) for x in [torch.zeros(3, device=DEVICE)] * 2]
    params[0].grad, params[1].grad = torch.ones(2, 3, device=DEVICE)
    mc.SGDP(params, lr=1, fused="triton").step()
    assert (params[0].tolist(), runs) == ([-2] * 3, [3, 3])


def test_a_kept_norm_does_not_drift(runs):
    p = weight("own radius", (16, 100), F32, DEVICE)
    optimizer, start = mc.AdamW([p], fused="triton"), p.detach().double().norm(dim=1)
    for _ in range(100):
        p.grad = torch.randn_like(p)
        optimizer.step()
    assert (p.detach().double().norm(dim=1) / start - 1).abs().max() < 3e-7


# When the kernel cannot be used.


def fail_to_compile(*args, **constants):
    raise RuntimeError("no C compiler")


FAULTS = {
    "ModuleNotFoundError": lambda patch: (
        patch.setitem(sys.modules, "triton", None),
        patch.delitem(sys.modules, cuda.__name__),
    ),
    "no C compiler": lambda patch: patch.setattr(tiles.stage, "warmup", fail_to_compile),
    "from torch's": lambda patch: patch.setattr(cuda, "_log", lambda beta: -1.0),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_torch_step_stands_in_with_one_warning_that_says_why(fault, monkeypatch):
    monkeypatch.setattr(sorting, "without_triton", set())
    monkeypatch.setattr(trial, "_tried", set())
    FAULTS[fault](monkeypatch)
    case = "AdamW", "sphere", "tangent", (5, 13)
    with pytest.warns(UserWarning, match=f"Triton kernel cannot be used.*{fault}") as caught:
        found = [run(*case, "triton", F32, device=DEVICE) for _ in range(2)]
    assert len(caught) == 1
    assert_identical(found, [run(*case, False, F32, device=DEVICE)] * 2)


def test_the_trial_leaves_the_generator_and_runs_no_hook(monkeypatch):
    monkeypatch.setattr(trial, "_tried", set())
    p, calls = weight("sphere", (5, 13), F32, DEVICE), []
    p.grad, before = torch.ones_like(p), torch.get_rng_state()
    with register_optimizer_step_post_hook(lambda *_: calls.append(None)):
        KINDS["Cautious"]([p], fused="triton").step()
    assert trial._tried
    assert (len(calls), torch.equal(torch.get_rng_state(), before)) == (1, True)


# CUDA graphs.


class Graph(TorchDispatchMode):
    """Stands for a CUDA graph on a CPU: it records work with its arguments, and runs none."""

    def __init__(self):
        super().__init__()
        self.work = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if func.is_view or name.startswith(("empty", "new_empty", "_record", "_local_scalar")):
            return func(*args, **kwargs or {})
        if name.endswith("_"):
            self.work.append(lambda: func(*args, **kwargs or {}))
            return None if name.startswith(("_foreach", "_fused")) else args[0]
        result = func(*args, **kwargs or {})
        result = result.zero_() if name == "_to_copy" else result  # an upload comes at a replay
        self.work.append(lambda: result.copy_(func(*args, **kwargs or {})))
        return result

    def launch(self, x):
        self.work.append(lambda: getattr(tiles, x.kernel)[x.grid](*x.args, **x.constants))

    @torch.no_grad()
    def replay(self):
        for work in self.work:
            work()


@contextmanager
def captured():
    if DEVICE == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            yield graph
        return
    with pytest.MonkeyPatch.context() as patch, Graph() as graph, launches.stubbed(graph.launch):
        for module in ("kernels.cuda", "optim.base", "batches.fused"):
            patch.setattr(f"manifold_caution.{module}.is_capturing", lambda device: True)
        yield graph


CAPTURABLE = {
    "AdamW": lambda p, lr: mc.AdamW(p, lr, fused="triton", capturable=True),
    "AdamP": lambda p, lr: mc.AdamP(p, lr, fused="triton"),
    "SGDP": lambda p, lr: mc.SGDP(p, lr, momentum=0.9, fused="triton"),
    "Cautious": lambda p, lr: mc.Cautious(
        torch.optim.AdamW(p, lr, fused=True, capturable=DEVICE == "cuda"), fused="triton"
    ),
}


@pytest.mark.parametrize("name", CAPTURABLE)
def test_a_replayed_graph_is_the_eager_run_under_a_schedule(name):
    def train(replayed):
        torch.manual_seed(0)
        params = [weight(geometry, (6, 8), F32, DEVICE) for geometry in ("flat", "sphere")]
        optimizer = CAPTURABLE[name](params, torch.tensor(0.01, device=DEVICE))
        schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.99)
        for p in params:
            p.grad = torch.ones_like(p)
        optimizer.step()
        warm_up = [p.grad for p in params]  # held, so that the next have other addresses
        for p, grad in zip(params, warm_up, strict=True):
            p.grad = grad.clone()
        if replayed:
            with captured() as graph:
                optimizer.step()
        for step in range(200 if name == "AdamW" else 10):
            for p in params:
                p.grad.copy_(p.detach() - 2 + torch.randn(6, 8).to(DEVICE))
            graph.replay() if replayed and step != 5 else optimizer.step()
            schedule.step()
        return [p.detach() for p in params], optimizer.kept_share

    assert_identical(train(replayed=True), train(replayed=False))


@pytest.mark.parametrize(
    ("manifold", "lr", "warm", "message"),
    [
        (mc.Sphere(), 0.01, True, "rate would be frozen"),
        (mc.Sphere(), None, False, "Take a step outside"),
        (mc.Stiefel(), None, True, "not stepped by the Triton kernel"),
    ],
)
def test_a_capture_that_would_be_wrong_is_refused(manifold, lr, warm, message):
    p = geoopt.ManifoldParameter(manifold.random(6, 3, device=DEVICE), manifold)
    optimizer = mc.AdamW([p], lr or torch.tensor(0.01, device=DEVICE), fused="triton")
    p.grad = torch.ones_like(p)
    if warm:
        optimizer.step()
    with pytest.raises(RuntimeError, match=message), captured():
        optimizer.step()


# What it costs.


@interpreted
@pytest.mark.parametrize(
    ("geometry", "dtype", "expected"),
    [("flat", F32, 36), ("flat", torch.bfloat16, 36), ("sphere", F32, 44)],
)
def test_the_bytes_that_a_step_moves_and_the_memory_that_it_takes(geometry, dtype, expected):
    p = weight(geometry, (256, 512), dtype)
    p.grad, optimizer = torch.randn_like(p), mc.AdamW([p], fused="triton")
    optimizer.step()
    assert expected <= launches.bytes_moved(optimizer.step) / p.numel() < expected + 0.3
    with launches.stubbed(lambda launch: None):
        assert peak_bytes(optimizer.step) < p.nbytes / 20


def launches_of(kind, geometry, shape, dtype=F32, mask="tangent", **placement):
    p, found = weight(geometry, shape, dtype, DEVICE, **placement), []
    p.grad = torch.zeros_like(p)
    with launches.stubbed(found.append):
        KINDS[kind]([p], mask=mask, fused="triton").step()
    return found


def test_every_kind_of_launch_compiles_for_an_h100_with_vector_loads_and_no_spills():
    aligned = [
        *launches_of("AdamW", "flat", (64, 64)),
        *launches_of("AdamW", "flat", (64, 64), torch.bfloat16),
        *launches_of("AdamW", "sphere", (64, 768), torch.float16),
        *launches_of("AdamW", "frobenius", (64, 768)),
        *launches_of("AdamW", "sphere", (64, 768), by_columns=True),
        *launches_of("AdamP", "flat", (8, 4608)),
        *launches_of("SGDP", "flat", (8, 9000), mask="ambient"),
        *launches_of("Cautious", "own radius", (64, 64), mask=None),
    ]
    unaligned = [x for name in HYPERBOLIC for x in launches_of("AdamW", name, (64, 10))]
    code = launches.compiled(aligned + unaligned)
    assert [x.spilled_bytes for x in code] == [0] * len(code)
    for launch, found in zip(aligned, code, strict=False):
        assert launch.kernel != "stage" or found.vector_accesses >= 4, launch.constants
