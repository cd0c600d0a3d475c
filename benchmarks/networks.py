"""Two small training tasks: characters of Tiny Shakespeare, and the MNIST subset."""

import itertools
import math
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

Batch = tuple[Tensor, Tensor]


class InvariantLinear(nn.Linear):
    """A layer that uses only the directions of its weight's rows, and a gain for each."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__(inputs, outputs, bias=False)
        self.gain = nn.Parameter(torch.full((outputs,), 3**-0.5))  # the rows' first norm

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, F.normalize(self.weight, dim=1) * self.gain[:, None])


class Block(nn.Module):
    def __init__(self, width: int, linear: Callable[[int, int], nn.Module]) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(width), linear(width, 3 * width))
        self.mix = linear(width, width)
        self.mlp = nn.Sequential(
            nn.LayerNorm(width), linear(width, 4 * width), nn.GELU(), linear(4 * width, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.mix(
            F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        return x + self.mlp(x)


class Transformer(nn.Module):
    def __init__(
        self, symbols: int, context: int, width: int, invariant: bool, depth: int = 2
    ) -> None:
        super().__init__()
        linear = InvariantLinear if invariant else lambda i, o: nn.Linear(i, o, bias=False)
        self.symbols, self.positions = nn.Embedding(symbols, width), nn.Embedding(context, width)
        for table in (self.symbols, self.positions):
            nn.init.normal_(table.weight, std=0.1)
        self.blocks = nn.Sequential(*(Block(width, linear) for _ in range(depth)))
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, symbols))

    def forward(self, text: Tensor) -> Tensor:
        return self.head(self.blocks(self.symbols(text) + self.positions.weight))


class Task:
    """Data, and a model to go with it. `size` multiplies the width and the number of steps."""

    steps: int
    splits: dict[str, Batch]

    def model(self) -> nn.Module:
        raise NotImplementedError

    def batch(self) -> Batch:
        raise NotImplementedError

    def train(
        self,
        model: nn.Module,
        optimizers: list[torch.optim.Optimizer],
        schedule: bool = True,
        observe: Callable[[int], None] | None = None,
    ) -> dict[str, float]:
        """Train under a cosine schedule, and return the loss and accuracy on each split."""
        schedulers = [
            torch.optim.lr_scheduler.CosineAnnealingLR(o, self.steps)
            for o in optimizers
            if schedule
        ]
        for step in range(self.steps):
            optimizers[0].step(self.closure(model))
            for other in (*optimizers[1:], *schedulers):
                other.step()
            if observe:
                observe(step)
        scores = {}
        with torch.no_grad():
            for name, (x, y) in self.splits.items():
                logits = model.eval()(x)
                loss = F.cross_entropy(logits.flatten(0, -2), y.flatten()).item()
                scores[f"{name} loss"] = loss if math.isfinite(loss) else math.inf
                scores[f"{name} accuracy"] = 100 * (logits.argmax(-1) == y).float().mean().item()
        return scores

    def closure(self, model: nn.Module) -> Callable[[], Tensor]:
        x, y = self.batch()

        def closure() -> Tensor:
            model.zero_grad()
            loss = F.cross_entropy(model(x).flatten(0, -2), y.flatten())
            loss.backward()
            return loss

        return closure


@cache
class Shakespeare(Task):
    """Two layers of width 64 with four heads; 500 steps of 16 windows of 48 characters."""

    CONTEXT = 48

    def __init__(self, data: Path, size: int, device: str) -> None:
        codes = np.frombuffer((data / "text" / "tinyshakespeare.txt").read_bytes(), np.uint8)
        alphabet, text = np.unique(codes, return_inverse=True)
        parts = torch.tensor(text, device=device).tensor_split(
            [int(share * len(text)) for share in (0.9, 0.95)]
        )
        self._text = parts[0]
        self._symbols = len(alphabet)
        self._width = 64 * size
        self.steps = 500 * size
        self.splits = {
            name: self._windows(part, torch.linspace(0, len(part) - self.CONTEXT - 2, 400).long())
            for name, part in zip(("train", "validation", "test"), parts, strict=True)
        }

    def _windows(self, text: Tensor, starts: Tensor) -> Batch:
        windows = text[starts[:, None] + torch.arange(self.CONTEXT + 1)]
        return windows[:, :-1], windows[:, 1:]

    def model(self, invariant: bool = True) -> nn.Module:
        return Transformer(self._symbols, self.CONTEXT, self._width, invariant).to(
            self._text.device
        )

    def batch(self) -> Batch:
        return self._windows(self._text, torch.randint(len(self._text) - self.CONTEXT - 1, (16,)))


@cache
class Mnist(Task):
    """Three BatchNorm convolutions; 400 steps of 64 from 3000 digits. Other splits have 1000."""

    batch_size = 64

    def __init__(self, data: Path, size: int, device: str) -> None:
        rows = np.random.default_rng(0).permutation(
            np.loadtxt(data / "images" / "mnist_5k.csv.gz", delimiter=",")
        )
        x = torch.tensor(rows[:, :-1] / 255, dtype=torch.float32, device=device).view(-1, 1, 28, 28)
        y = torch.tensor(rows[:, -1], dtype=torch.long, device=device)
        parts = zip(x.tensor_split([3000, 4000]), y.tensor_split([3000, 4000]), strict=True)
        self.splits = dict(zip(("train", "validation", "test"), parts, strict=True))
        self._width, self.steps = 16 * size, 400 * size

    def model(self) -> nn.Module:
        widths, layers = (1, self._width, 2 * self._width, 2 * self._width), []
        for inputs, outputs in itertools.pairwise(widths):
            layers += [
                nn.Conv2d(inputs, outputs, 3, 2, 1, bias=False),
                nn.BatchNorm2d(outputs),
                nn.ReLU(),
            ]
        return nn.Sequential(*layers, nn.Flatten(), nn.Linear(16 * widths[-1], 10)).to(
            self.splits["test"][0].device
        )

    def batch(self) -> Batch:
        x, y = self.splits["train"]
        rows = torch.randint(len(x), (self.batch_size,))
        return x[rows], y[rows]
