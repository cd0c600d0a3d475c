"""The time and memory of one optimizer step, each beside its peers in the same run."""

from collections.abc import Callable
from typing import Any

import geoopt
import torch
from torch import Tensor

import manifold_caution as mc

from .common import machine, parser, peak_bytes, race, table, timm_optimizer

Build = Callable[[list[Tensor]], torch.optim.Optimizer]


def resnet18_shapes() -> list[tuple[int, ...]]:
    convolutions = [(64, 3, 7, 7)] + [(64, 64, 3, 3)] * 4
    for width in (128, 256, 512):
        convolutions += [(width, width // 2, 3, 3), (width, width // 2, 1, 1)]
        convolutions += [(width, width, 3, 3)] * 3
    with_norms = [shape for conv in convolutions for shape in (conv, conv[:1], conv[:1])]
    return [*with_norms, (1000, 512), (1000,)]


def stepper(build: Build, shapes: list[tuple[int, ...]], device: str, manifold: Any = None) -> Any:
    """Return an optimizer's `step`, with gradients in place. Convolutions are scale-invariant."""
    torch.manual_seed(0)
    params = []
    for shape in shapes:
        x, grad = 0.05 * torch.randn(shape, device=device), torch.randn(shape, device=device)
        if len(shape) == 4:
            grad = mc.Sphere(None, 3).proju(x, grad)
        if manifold is None:
            params.append(torch.nn.Parameter(x))
        else:
            params.append(geoopt.ManifoldParameter(manifold.projx(x), manifold=manifold))
        params[-1].grad = grad
    # A tiny rate keeps the fixed gradients tangent, as fresh ones would be.
    optimizer = build(params)
    optimizer.param_groups[0]["lr"] = 1e-3 if manifold is not None else 1e-9

    def step() -> None:
        optimizer.step()
        if device != "cpu":
            torch.accelerator.synchronize()

    step.optimizer = optimizer
    return step


def sparse_stepper(build: Build, device: str) -> Callable[[], None]:
    """Return a step on 512 rows of a table, with a gradient as an embedding gives it."""
    torch.manual_seed(0)
    table = geoopt.ManifoldParameter(geoopt.Sphere().random(300_000, 16, device=device))
    rows = torch.randint(len(table), (512,), device=device)
    (
        torch.nn.functional.embedding(rows, table, sparse=True)
        * torch.randn(512, 16, device=device)
    ).sum().backward()
    optimizer = build([table])

    def step() -> None:
        optimizer.step()
        if device != "cpu":
            torch.accelerator.synchronize()

    return step


def state_bytes(step: Any) -> int:
    values = [value for state in step.optimizer.state.values() for value in state.values()]
    return sum(value.nbytes for value in values if isinstance(value, Tensor) and value.ndim)


def rescaling(device: str) -> tuple[dict[str, Callable], list[float]]:
    """Fit a 1024 × 1024 weight to y = 2x, which crowds its singular values against the radius."""
    torch.manual_seed(0)
    manifold = mc.CautiousManifold(mc.SpectralSphere(), retraction="rescale")
    layer = mc.constrain(torch.nn.Linear(1024, 1024, bias=False, device=device), "weight", manifold)
    optimizer, errors = mc.AdamW(layer.parameters(), lr=1e-3), []
    for _ in range(100):
        x = torch.randn(256, 1024, device=device)
        optimizer.zero_grad()
        (layer(x) - 2 * x).square().mean().backward()
        optimizer.step()
        errors.append(mc.violations(layer)["weight"])
    weight = layer.weight.detach()
    return {
        "ours": optimizer.step,
        "an SVD": lambda: torch.linalg.svd(weight)[1].sum().item(),
    }, errors


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--device", default="cpu")
    arguments.add_argument("--rounds", type=int, default=15)
    options = arguments.parse_args()
    device, resnet, rows, memory = options.device, resnet18_shapes(), [], []
    timm_adamp = timm_optimizer("adamp").AdamP
    adamw = torch.optim.AdamW
    radam = geoopt.optim.RiemannianAdam
    machine()

    def compare(work: str, runners: dict[str, Callable], rounds: int = options.rounds) -> None:
        seconds = race(runners, rounds)
        ours = seconds.pop("ours")
        for peer, theirs in seconds.items():
            ratio = (
                f"{theirs / ours:.1f}× faster"
                if theirs > ours
                else f"{ours / theirs:.2f}× its time"
            )
            rows.append([work, f"{1e3 * ours:.1f}", peer, f"{1e3 * theirs:.1f}", ratio])

    def fused_adamw(params: list[Tensor]) -> torch.optim.Optimizer:
        return adamw(params, fused=True)

    def record_memory(work: str, runners: dict[str, Any], largest: int) -> None:
        state = state_bytes(runners["ours"]) / state_bytes(runners["torch's fused AdamW"])
        memory.append([work, f"{state:.3f}", f"{peak_bytes(runners['ours']) / (4 * largest):.3f}"])

    work = "`AdamP`, ResNet-18's shapes"
    runners = {
        "ours": stepper(mc.AdamP, resnet, device),
        "timm's `cadamp`": stepper(lambda p: timm_adamp(p, caution=True), resnet, device),
        "torch's fused AdamW": stepper(fused_adamw, resnet, device),
    }
    compare(work, runners)
    record_memory(work, runners, 512 * 512 * 9)

    work, shapes = "`AdamW`, 50000×256 on the Sphere", [(50_000, 256)]
    runners = {
        "ours": stepper(mc.AdamW, shapes, device, mc.Sphere()),
        "geoopt's RiemannianAdam": stepper(radam, shapes, device, geoopt.Sphere()),
        "torch's fused AdamW": stepper(fused_adamw, shapes, device),
    }
    compare(work, runners)
    record_memory(work, runners, 50_000 * 256)

    work, shapes = "`AdamW`, 4096×128 on Stiefel", [(4096, 128)]
    ours = stepper(mc.AdamW, shapes, device, mc.Stiefel())
    peer = stepper(radam, shapes, device, geoopt.EuclideanStiefel())
    compare(work, {"ours": ours, "geoopt's, with EuclideanStiefel": peer})
    peer = stepper(radam, shapes, device, geoopt.Stiefel())
    compare(work, {"ours": ours, "geoopt's, with its default Stiefel": peer}, rounds=3)

    wrapped = stepper(lambda p: mc.Cautious(adamw(p)), resnet, device)
    runners = {"ours": wrapped, "the bare optimizer": stepper(adamw, resnet, device)}
    compare("`Cautious(torch AdamW)`, ResNet-18's shapes", runners)

    runners, errors = rescaling(device)
    compare('`AdamW`, 1024×1024 on the SpectralSphere, `"rescale"`', runners, rounds=7)

    shapes = [(64, 64)] * 1000
    runners = {
        "ours": stepper(mc.AdamW, shapes, device),
        "torch's fused AdamW": stepper(fused_adamw, shapes, device),
    }
    compare("`AdamW`, 1000 tensors of 64×64", runners)

    shapes = [(768, 8)] * 192
    runners = {
        "ours": stepper(mc.AdamW, shapes, device, mc.Stiefel()),
        "geoopt's, with EuclideanStiefel": stepper(
            radam, shapes, device, geoopt.EuclideanStiefel()
        ),
    }
    compare("`AdamW`, 192 matrices of 768×8 on Stiefel", runners)

    runners = {
        "ours": sparse_stepper(lambda p: mc.Cautious(torch.optim.SparseAdam(p)), device),
        "geoopt's SparseRiemannianAdam": sparse_stepper(geoopt.optim.SparseRiemannianAdam, device),
    }
    compare(
        "`Cautious(SparseAdam)`, 512 rows of 300000×16 on the Sphere", runners, 20 * options.rounds
    )

    table(["step", "ms", "peer", "its ms", "ours is"], rows)
    table(["step", "state / AdamW's", "peak extra host memory / largest tensor"], memory)
    print(
        f'\nOver 100 steps of "rescale", the true σ₁ was at most {max(errors):.1e} from the radius.'
    )


if __name__ == "__main__":
    main()
