"""Compare every manifold × optimizer × solver on CUDA with the CPU, at tiny sizes and real ones.

`--device cpu` rehearses: Triton's interpreter and the solver's torch path stand in for the GPU.
"""

import copy
import multiprocessing
import os
import sys
import tempfile
import time
import traceback
import warnings
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

import geoopt
import torch
from torch import Tensor, nn

import manifold_caution as mc
from manifold_caution.manifolds.linalg import seeded_normal
from tests.zoo import ALL, METHODS, SOLVABLE

from .common import machine, parser, table

# "triton" changes nothing on a GPU.
OPTIMIZERS: dict[str, Callable[[Any, Any], Any]] = {
    "AdamW": lambda p, fused: mc.AdamW(p, 3e-3, fused=fused),
    "AdamP": lambda p, fused: mc.AdamP(p, 3e-3, weight_decay=0.1, fused=fused),
    "SGDP": lambda p, fused: mc.SGDP(p, 3e-3, momentum=0.9, fused=fused),
    "Muon": lambda p, fused: mc.Muon(p, 3e-3),
    "Cautious": lambda p, fused: mc.Cautious(torch.optim.AdamW(p, 3e-3), fused=fused),
    "Atlas": lambda p, fused: mc.Atlas(p, 3e-3, 4, probe_every=2, safe_step=False),
}
STEP_GAP = 0.05
"""As a share of the distance moved. Rounding tips a few coordinates over the edge of the mask."""
SOLVER_GAP = 1e-5


def real_sizes(shrink: int) -> dict[str, tuple[Any, tuple[int, int], dict[str, Any]]]:
    """Return each manifold, with a weight's shape and any view or dtype."""
    n, words = 768 // shrink, 82115 // shrink**2
    rescaled = mc.CautiousManifold(mc.SpectralSphere(), retraction="rescale")
    return {
        "plain": (mc.Euclidean(), (4 * n, n + 1), {}),
        "plain bfloat16": (mc.Euclidean(), (4 * n, n), {"dtype": torch.bfloat16}),
        "rows": (mc.Sphere(), (n, 4 * n), {}),
        "rows in float16": (mc.Sphere(), (n, 4 * n), {"dtype": torch.float16}),
        "columns": (mc.Sphere(), (n, 4 * n), {"view": lambda w: w.T}),
        "whole sphere": (mc.Sphere(None, 2), (4 * n, n), {}),
        "Stiefel": (mc.Stiefel(), (4 * n, n), {}),
        "square Stiefel": (mc.Stiefel(), (n, n), {}),
        "Grassmann": (mc.Grassmann(), (n, 4 * n), {}),
        "Rotations": (mc.Rotations(), (n, n), {}),
        "GeneralizedStiefel": (mc.GeneralizedStiefel(torch.eye(n) + 1 / n), (n, n // 4), {}),
        "SpectralSphere": (mc.SpectralSphere(2.0), (n, n), {}),
        "rescaled SpectralSphere": (rescaled, (n, n), {}),
        "SpectralBall": (mc.SpectralBall(), (n, n), {}),
        "PositiveDefinite": (mc.PositiveDefinite(), (n // 3, n // 3), {}),
        "Ball": (mc.Ball(0.5), (4 * n, n), {}),
        "Box": (mc.Box(-0.01, 0.02), (4 * n, n), {}),
        "Simplex": (mc.Simplex(), (4 * n, n), {}),
        "PoincareBall": (geoopt.PoincareBall(), (words, 10), {}),
        "Lorentz": (geoopt.Lorentz(), (words, 10), {}),
    }


def _gap_of_steps(start: Tensor, build: Callable[[Tensor], Tensor], device: str) -> float:
    """Train the weight that `build` makes of a copy of `start`, here and on the device."""
    gaps = []
    for make in OPTIMIZERS.values():
        ends = []
        for where, fused in (("cpu", False), (device, "triton")):
            param = build(start.to(where, copy=True))
            optimizer = make([param], fused)
            for step in range(3):
                pull = seeded_normal(start, step).to(where)

                def closure(param: Tensor = param, pull: Tensor = pull) -> Tensor:
                    param.grad = None
                    gap = param.to(torch.promote_types(param.dtype, torch.float32)) - pull
                    (loss := (gap.conj() * gap).real.sum()).backward()
                    return loss

                optimizer.step(closure)
            ends.append(optimizer.state[param].get("master", param).detach().cpu())
        gaps.append((ends[1] - ends[0]).norm() / (ends[0] - start).norm().clamp_min(1e-4))
    return float(torch.stack(gaps).max())


def tiny_steps(name: str, device: str, shrink: int) -> float:
    case = ALL[name]

    def build(x: Tensor) -> Tensor:
        return geoopt.ManifoldParameter(x, case.manifold)

    return _gap_of_steps(case.point((3,), torch.float32), build, device) / STEP_GAP


def real_steps(name: str, device: str, shrink: int) -> float:
    manifold, shape, options = real_sizes(shrink)[name]
    x, layers = torch.randn(shape) / (3 * shape[1]) ** 0.5, []
    x = x @ x.T + torch.eye(len(x)) if isinstance(manifold, mc.PositiveDefinite) else x

    def build(x: Tensor) -> Tensor:
        layers.append(nn.ParameterDict({"weight": x}))
        return mc.constrain(layers[-1], "weight", manifold, view=options.get("view")).weight

    start = build(x.to(device, options.get("dtype", torch.float32))).detach().cpu()
    gap = _gap_of_steps(start, build, device) / STEP_GAP
    allowed = max(2e-3 if "Spectral" in name else 2e-5, torch.finfo(start.dtype).eps)
    return max(gap, *(mc.violations(layer)["weight"] / allowed for layer in layers[::2]))


def _gap_of_solves(manifold: Any, x0: Tensor, gap_to: Callable, device: str) -> float:
    """Compare five iterations of each method, and the answers of the two default solvers."""
    found = []
    for where, fused in (("cpu", True), (device, False)):
        start, gap = mc.CautiousManifold(manifold).unpack(x0.to(where)), gap_to(where)

        def residuals(x: Any, gap: Callable = gap) -> Tensor:
            return gap(torch.cat(x) if isinstance(x, tuple) else x)  # FixedRank has two factors

        def cost(x: Tensor, residuals: Callable = residuals) -> Tensor:
            return ((gap := residuals(x)).conj() * gap).real.sum()

        solve = partial(mc.minimize, cost, start, manifold, options={"fused": fused})
        results = [solve(), *(solve(method=method, maxiter=5) for method in METHODS)]
        results += [mc.least_squares(residuals, start, manifold)] * (x0.numel() < 100)
        if not results[0].success:
            raise AssertionError(f"On {where}: {results[0].message}")
        found.append(torch.stack([residuals(r.x).detach().cpu() for r in results]))
    return float((found[1] - found[0]).abs().max()) / SOLVER_GAP


def tiny_solves(name: str, device: str, shrink: int) -> float:
    case, target = SOLVABLE[name], SOLVABLE[name].point()
    x0 = case.near(target, 0.1)
    return _gap_of_solves(
        case.manifold, x0, lambda on: partial(case.gap, target=target.to(on)), device
    )


def real_solves(name: str, device: str, shrink: int) -> float:
    n = 768 // shrink
    manifold, shape = {"Sphere": (mc.Sphere(), (n, n)), "Stiefel": (mc.Stiefel(), (4 * n, n // 8))}[
        name
    ]
    x0, target = (manifold.random(shape, dtype=torch.float64).data for _ in range(2))
    return _gap_of_solves(manifold, x0, lambda on: partial(torch.sub, other=target.to(on)), device)


def _network(device: str) -> nn.Module:
    model = nn.Sequential(nn.Linear(16, 32), nn.Tanh(), nn.Linear(32, 8)).to(device)
    return mc.constrain(model, "0.weight", mc.Sphere())


def _gap_of_models(a: nn.Module, b: nn.Module) -> float:
    moved = [q.detach().to(a[0].bias.device) for q in b.parameters()]
    whole = [q.full_tensor() if hasattr(q, "full_tensor") else q for q in moved]
    pairs = zip(a.parameters(), whole, strict=True)
    return max(float((p.detach() - q).abs().max()) for p, q in pairs)


def replayed_graph(name: str, device: str, shrink: int) -> float:
    """Capture a whole training step, and replay it under a schedule."""
    models, x = (
        [model := _network(device), copy.deepcopy(model)],
        torch.randn(64, 16, device=device),
    )
    for model, is_captured in zip(models, (False, True), strict=True):
        lr, params = torch.tensor(1e-2, device=device), list(model.parameters())
        if name == "Cautious":
            optimizer = mc.Cautious(torch.optim.AdamW(params, lr, fused=True, capturable=True))
        else:
            optimizer = getattr(mc, name)(params, lr)

        def step(model: nn.Module = model, optimizer: Any = optimizer) -> None:
            optimizer.zero_grad()
            (model(x) - x[:, :8]).square().mean().backward()
            optimizer.step()

        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            step()
        torch.cuda.synchronize()
        if is_captured:
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                step()
        for _ in range(200):
            graph.replay() if is_captured else step()
            lr.mul_(0.99)
    return _gap_of_models(*models) / 1e-4


def sharded(name: str, device: str, shrink: int) -> float:
    """Train under FSDP2 in one process, whose messages still go through the backend."""
    from torch.distributed import fsdp

    model = mc.constrain(_network(device), "2.weight", mc.Stiefel())
    models, x = [model, copy.deepcopy(model)], torch.randn(64, 16, device=device)
    policy = (
        fsdp.CPUOffloadPolicy(device == "cuda") if name == "offloaded" else fsdp.OffloadPolicy()
    )
    loopback = "lo" if sys.platform == "linux" else "lo0"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    with tempfile.TemporaryDirectory() as folder:
        backend = "nccl" if device == "cuda" else "gloo"
        torch.distributed.init_process_group(
            backend, f"file://{folder}/store", rank=0, world_size=1
        )
        try:
            mesh = torch.distributed.device_mesh.init_device_mesh(device, (1,))
            fsdp.fully_shard(models[1], mesh=mesh, offload_policy=policy)
            for model in models:
                for kind in ("AdamW", "AdamP", "Cautious"):
                    optimizer = OPTIMIZERS[kind](model.parameters(), "triton")
                    for _ in range(2):
                        optimizer.zero_grad()
                        (model(x) - x[:, :8]).square().mean().backward()
                        optimizer.step()
            return _gap_of_models(*models) / 1e-4
        finally:
            torch.distributed.destroy_process_group()


def _run(job: tuple[Callable, str], device: str, shrink: int) -> tuple[float, str]:
    """Return a check's gap as a share of what is allowed, and any error."""
    torch.manual_seed(0)
    torch.set_num_threads(2 if device == "cuda" else 1)
    warnings.filterwarnings("error", "The Triton kernel cannot be used")
    try:
        return job[0](job[1], device, shrink), ""
    except Exception:
        return float("nan"), traceback.format_exc(limit=-4)


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    arguments.add_argument("--shrink", type=int, default=1, help="divide each real side by this")
    options, began = arguments.parse_args(), time.perf_counter()
    if options.device == "cuda" and not torch.cuda.is_available():
        sys.exit("torch finds no GPU. To rehearse on the CPU, run: make gpu DEVICE=cpu")
    os.environ["TRITON_INTERPRET"] = str(int(options.device == "cpu"))
    machine()
    checks = {
        real_steps: real_sizes(options.shrink),
        real_solves: ["Sphere", "Stiefel"],
        tiny_steps: ALL,
        tiny_solves: SOLVABLE,
        sharded: ["on the device", "offloaded"],
        replayed_graph: ["AdamW", "AdamP", "SGDP", "Cautious"] * (options.device == "cuda"),
    }
    jobs = [(check, name) for check, names in checks.items() for name in names]
    found = defaultdict(list)
    with ProcessPoolExecutor(
        min(os.cpu_count() or 1, 8), multiprocessing.get_context("spawn")
    ) as pool:
        results = pool.map(partial(_run, device=options.device, shrink=options.shrink), jobs)
        for (check, name), (gap, error) in zip(jobs, results, strict=True):
            found[check.__name__].append(gap)
            if not gap <= 1:
                cause = error or f"{gap:.3g} times the gap that is allowed."
                print(f"FAILED: {check.__name__}, {name}. {cause}")
    rows = [
        [k, len(gaps), sum(g <= 1 for g in gaps), f"{max(gaps):.2g}"] for k, gaps in found.items()
    ]
    table(["check", "cases", "agree", "largest gap / allowed"], rows)
    print(f"\n{time.perf_counter() - began:.0f} s")
    sys.exit(any(row[1] != row[2] for row in rows))


if __name__ == "__main__":
    main()
