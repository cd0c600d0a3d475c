"""One optimizer step on the shapes of real models: timed on a GPU, and counted without one."""

import os
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import geoopt
import torch
from torch import Tensor

import manifold_caution as mc

from . import launches
from .common import machine, parser, race, table
from .counting import count

Shapes = list[tuple[int, ...]]
Build = Callable[[list[Tensor]], Any]


def gpt2(w: int = 768, words: int = 50304) -> tuple[Shapes, Shapes]:
    """Return the shapes of GPT-2's hidden matrices, and of its other weights."""
    hidden = [(3 * w, w), (w, w), (4 * w, w), (w, 4 * w)] * 12
    vectors = [(3 * w,), (4 * w,), *[(w,)] * 6] * 12
    return hidden, [(words, w), (1024, w), (w,), (w,), *vectors]


def resnet50(base: int = 64) -> Shapes:
    convolutions, inputs = [(base, 3, 7, 7)], base
    for w, blocks in zip((base, 2 * base, 4 * base, 8 * base), (3, 4, 6, 3), strict=True):
        convolutions.append((4 * w, inputs, 1, 1))
        for _ in range(blocks):
            convolutions += [(w, inputs, 1, 1), (w, w, 3, 3), (4 * w, w, 1, 1)]
            inputs = 4 * w
    return [
        *(s for conv in convolutions for s in (conv, conv[:1], conv[:1])),
        (1000, inputs),
        (1000,),
    ]


def weights(shapes: Shapes, manifold: Any, device: str, dtype: Any = torch.float32) -> list[Tensor]:
    """Return weights with gradients. A convolution's is tangent to its rows, as before a norm."""
    made, params = {}, []
    for shape in shapes:
        if shape not in made:
            x, grad = 0.02 * torch.randn(shape, device=device), torch.randn(shape, device=device)
            x = x if manifold is None else mc.CautiousManifold(manifold).placed(x)
            made[shape] = x, mc.Sphere(None, 3).proju(x, grad) if len(shape) == 4 else grad
        x, grad = (
            t.to(dtype, memory_format=torch.contiguous_format, copy=True) for t in made[shape]
        )
        params.append(geoopt.ManifoldParameter(x, manifold) if manifold else torch.nn.Parameter(x))
        params[-1].grad = grad
    return params


class Case(NamedTuple):
    name: str
    build: Build
    parts: list[tuple[Shapes, Any]]
    """Some shapes, each with their manifold."""
    peer: str = "fused AdamW"
    dtype: torch.dtype = torch.float32
    in_kernel: bool = True

    def params(self, device: str) -> list[Tensor]:
        return [p for shapes, on in self.parts for p in weights(shapes, on, device, self.dtype)]

    def peers_step(self, device: str) -> Callable[[], Any]:
        if self.peer == "geoopt":
            ((shapes, manifold),) = self.parts
            if isinstance(manifold, mc.Stiefel):  # geoopt's takes only tall matrices
                shapes, manifold = [(max(s), min(s)) for s in shapes], geoopt.EuclideanStiefel()
            return geoopt.optim.RiemannianAdam(weights(shapes, manifold, device)).step
        plain = self._replace(parts=[(shapes, None) for shapes, _ in self.parts])
        if self.peer == "torch's Muon":
            return torch.optim.Muon(plain.params(device)).step
        return torch.optim.AdamW(plain.params(device), fused=True).step


def cases(device: str, shrink: int = 1) -> list[Case]:
    hidden, rest = gpt2(768 // shrink, 50304 // shrink)
    resnet, rows = [(resnet50(max(64 // shrink, 1)), None)], 82115 // shrink
    # "triton" changes nothing on a GPU. A tiny rate keeps AdamP's fixed gradients tangent.
    adamw, adamp = partial(mc.AdamW, fused="triton"), partial(mc.AdamP, lr=1e-9, fused="triton")
    plain, stiefel = [(hidden + rest, None)], mc.Stiefel()
    ball, lorentz = (
        m.to("cpu" if device == "meta" else device)
        for m in (geoopt.PoincareBall(), geoopt.Lorentz())
    )

    def wrapped(params: list[Tensor]) -> Any:
        return mc.Cautious(torch.optim.AdamW(params, fused=True), fused="triton")

    def atlas(params: list[Tensor]) -> Any:
        return mc.Atlas(params, total_steps=5, probe_every=None, safe_step=False)

    def muon(name: str, manifold: Any) -> Case:
        return Case(name, mc.Muon, [(hidden, manifold)], "torch's Muon", in_kernel=False)

    rescaled = mc.CautiousManifold(mc.SpectralSphere(), retraction="rescale")
    on_stiefel = partial(Case, build=adamw, peer="geoopt", in_kernel=False)
    return [
        Case("`AdamW`, GPT-2", adamw, plain),
        Case("the same in bfloat16", adamw, plain, dtype=torch.bfloat16),
        Case(
            "the same with rows on spheres",
            adamw,
            [(hidden + rest[:1], mc.Sphere()), (rest[1:], None)],
        ),
        Case("`AdamP`, ResNet-50", adamp, resnet),
        Case("`Cautious(fused AdamW)`, GPT-2", wrapped, plain),
        Case("`AdamW`, 82115 × 10 on the ball", adamw, [([(rows, 10)], ball)], "geoopt"),
        Case("`AdamW`, 82115 × 10 on Lorentz", adamw, [([(rows, 10)], lorentz)], "geoopt"),
        on_stiefel(
            "`AdamW`, 4096 × 128 on Stiefel", parts=[([(4096 // shrink, 128 // shrink)], stiefel)]
        ),
        on_stiefel("`AdamW`, GPT-2's hidden matrices on Stiefel", parts=[(hidden, stiefel)]),
        Case("`Atlas` without a closure, ResNet-50", atlas, resnet, in_kernel=False),
        muon("`Muon`, GPT-2's hidden matrices", None),
        muon("the same on Frobenius spheres", mc.Sphere(ndim=2)),
        muon('the same on spectral spheres, `"rescale"`', rescaled),
        muon("the same on spectral spheres", mc.SpectralSphere()),
        muon("the same on spectral balls", mc.SpectralBall()),
        muon("the same on Stiefel", stiefel),
        muon("`AdamW`, the same on spectral spheres", mc.SpectralSphere())._replace(build=adamw),
    ]


def _stepper(case: Case, device: str) -> Callable[[], Any]:
    optimizer = case.build(case.params(device))
    if isinstance(optimizer, mc.Atlas):  # in its second phase, which is the longest and the dearest
        optimizer.param_groups[0].update(step=10**4, total_steps=4 * 10**4)
    return optimizer.step


def timed(case: Case, device: str, rounds: int) -> list[Any]:
    """Time each step from the host's call until the device is idle."""
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    steps = {"ours": _stepper(case, device), "peer": case.peers_step(device)}
    seconds = race(
        {name: lambda step=step: (step(), wait()) for name, step in steps.items()}, rounds
    )
    launched: Any = ""
    if device == "cuda":
        with warnings.catch_warnings(action="ignore"), torch.profiler.profile() as profile:
            steps["ours"](), wait()
        launched = sum(e.device_type.name == "CUDA" and "#" not in e.name for e in profile.events())
    ours, theirs = (f"{1e3 * s:.2f}" for s in seconds.values())
    return [
        case.name,
        ours,
        launched,
        case.peer,
        theirs,
        f"{seconds['ours'] / seconds['peer']:.2f}×",
    ]


def counted_in_kernel(case: Case, small: Case) -> list[Any]:
    """Count our launches and time the host with them stubbed. The bytes are the `small` case's."""
    found: list[launches.Launch] = []
    with patch("manifold_caution.optim.cautious.step_without_hooks"):
        with launches.stubbed(found.append):
            (step := _stepper(small, "cpu"))()
        size = sum(torch.Size(shape).numel() for shapes, _ in small.parts for shape in shapes)
        moved = launches.bytes_moved(step) / size
        with launches.stubbed(found.append):
            (step := _stepper(case, "cpu"))()
            found.clear()
            others, ours = count(step, "cpu"), list(found)
            with patch.object(torch, "_foreach_copy_", lambda *_: None):
                host = race({"host": step}, 200)["host"]
    tensors = sum(len(shapes) for shapes, _ in case.parts)
    stages = launches.compiled([launch for launch in ours if launch.kernel == "stage"])
    wide = f"{sum(code.vector_accesses > 0 for code in stages)} of {len(stages)}"
    each = f"{1e6 * host / tensors:.1f}" if tensors > 1 else ""
    return [case.name, len(ours) + others.launches, others.waits, f"{moved:.1f}", wide, each]


def counted_in_torch(case: Case) -> list[Any]:
    """Count on the meta device, which takes the path that a GPU does."""
    step = _stepper(case, "meta")
    ours = [count(step) for _ in range(2)][-1]
    row = [case.name, ours.operators, ours.launches, ours.waits, round(ours.peak / 1e6), "", ""]
    if case.peer != "fused AdamW":
        step = case.peers_step("meta")
        row[-2:] = case.peer, [count(step) for _ in range(2)][-1].launches
    return row


def main() -> None:
    arguments = parser(__doc__)
    arguments.add_argument("--device", choices=("cuda", "cpu"), help="time on it, and do not count")
    arguments.add_argument("--shrink", type=int, default=1, help="divide each side by this")
    arguments.add_argument("--rounds", type=int, default=15)
    options = arguments.parse_args()
    machine()
    if options.device:
        print(torch.cuda.get_device_name() if options.device == "cuda" else "A rehearsal on a CPU.")
        found = cases(options.device, options.shrink)
        rows = [timed(case, options.device, options.rounds) for case in found]
        table(["step", "ms", "launches", "peer", "its ms", "ours / its"], rows)
        return
    os.environ["TRITON_INTERPRET"] = "1"
    pairs = zip(cases("cpu", options.shrink), cases("cpu", 16 * options.shrink), strict=True)
    rows = [counted_in_kernel(case, small) for case, small in pairs if case.in_kernel]
    header = ["in the kernel", "launches", "waits", "bytes an entry", "stages with 16-byte loads"]
    table([*header, "host µs a tensor"], rows)
    rows = [counted_in_torch(case) for case in cases("meta", options.shrink) if not case.in_kernel]
    table(["in torch", "operators", "launches", "waits", "extra MB", "peer", "its launches"], rows)


if __name__ == "__main__":
    main()
