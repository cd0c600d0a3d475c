"""Embed WordNet's mammals in five hyperbolic dimensions: AdamW beside geoopt's RiemannianAdam.

The loss is Nickel and Kiela's: a softmax over minus the distances from a noun to one of its
hypernyms and to some nouns that are none. The score is their mean average precision (MAP) of
reconstruction. All runs are in float64, and share the start, the batches, the negatives and the
schedule, which rises linearly over the first half of the steps and then falls linearly to zero.

Ours has a second moment for each coordinate and geoopt's has one for each point, so at one rate
ours moves about √5 times as far. Its three rates are lower by about that factor. Both run with
their default momentum and with none. A second table runs ours at its middle rate without the mask,
to show what the mask does here.
"""

import csv
import math
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path

import geoopt
import torch
from torch import Tensor

import manifold_caution as mc

from .common import machine, parser, table

DIMENSIONS = 5
NEGATIVES = 10
BATCH = 256
PUBLISHED = 0.927
FIRST_BETAS = (0.9, 0.0)
MODELS = {"Poincaré ball": geoopt.PoincareBall, "Lorentz": geoopt.Lorentz}
OPTIMIZERS = {
    "ours": (partial(mc.AdamW, weight_decay=0), (0.01, 0.02, 0.04)),
    "geoopt": (geoopt.optim.RiemannianAdam, (0.025, 0.05, 0.1)),
}


def read_closure(path: Path) -> Tensor:
    """Return the matrix whose entry (u, v) says whether v is a hypernym of u."""
    with path.open(newline="") as file:
        pairs = [(row["id1"], row["id2"]) for row in csv.DictReader(file)]
    names = sorted({name for pair in pairs for name in pair})
    index = {name: i for i, name in enumerate(names)}
    related = torch.zeros(len(names), len(names), dtype=torch.bool)
    related[[index[u] for u, _ in pairs], [index[v] for _, v in pairs]] = True
    return related


def batches(related: Tensor, epochs: int, generator: torch.Generator) -> Iterator[Tensor]:
    """Yield rows of a noun, one of its hypernyms, and other nouns that are not its hypernyms."""
    edges = related.nonzero()
    barred = related | torch.eye(len(related), dtype=torch.bool)
    allowed, counts = barred.argsort(dim=1, stable=True), (~barred).sum(1)
    for _ in range(epochs):
        shuffled = edges[torch.randperm(len(edges), generator=generator)]
        nouns = shuffled[:, :1]
        draws = torch.rand(len(edges), NEGATIVES, generator=generator, dtype=torch.float64)
        negatives = allowed[nouns, (draws * counts[nouns]).long()]
        yield from torch.cat([shuffled, negatives], 1).split(BATCH)


def start(manifold: geoopt.Manifold, count: int, generator: torch.Generator) -> Tensor:
    """Return points near the origin, which are the same hyperbolic points in either model."""
    x = torch.empty(count, DIMENSIONS, dtype=torch.float64)
    x.uniform_(-1e-3, 1e-3, generator=generator)
    if isinstance(manifold, geoopt.PoincareBall):
        return x
    square = x.square().sum(1, keepdim=True)
    return torch.cat([1 + square, 2 * x], 1) / (1 - square)


def ranking_loss(manifold: geoopt.Manifold, points: Tensor, batch: Tensor) -> Tensor:
    rows = points.index_select(0, batch.flatten()).unflatten(0, batch.shape)
    distances = manifold.dist(rows[:, :1], rows[:, 1:])
    return -(-distances).log_softmax(1)[:, 0].mean()


def mean_average_precision(manifold: geoopt.Manifold, points: Tensor, related: Tensor) -> float:
    """Rank all other nouns by their distance from each noun that has a hypernym.

    Ties count against the embedding. The result is NaN if any distance is.
    """
    precisions = []
    for noun in related.any(1).nonzero()[:, 0]:
        distances = manifold.dist(points[noun], points)
        if not distances.isfinite().all():
            return math.nan
        distances[noun] = math.inf
        as_near = distances <= distances[related[noun], None]
        precisions.append(((as_near & related[noun]).sum(1) / as_near.sum(1)).mean())
    return float(torch.stack(precisions).mean())


def embed(
    related: Tensor, model: Callable, build: Callable, rate: float, epochs: int, seed: int
) -> float:
    """Train one embedding, and return its MAP, or NaN if it ends in NaN."""
    manifold, generator = model().double(), torch.Generator().manual_seed(seed)
    points = geoopt.ManifoldParameter(start(manifold, len(related), generator), manifold=manifold)
    optimizer = build([points], lr=rate)
    steps = epochs * math.ceil(int(related.sum()) / BATCH)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: 2 * min(step + 1, steps - step) / steps,
    )
    for batch in batches(related, epochs, generator):
        optimizer.zero_grad()
        loss = ranking_loss(manifold, points, batch)
        if not loss.isfinite():
            return math.nan
        loss.backward()
        optimizer.step()
        schedule.step()
    return mean_average_precision(manifold, points.detach(), related)


def shown(score: float) -> str:
    return "NaN" if math.isnan(score) else f"{score:.3f}"


def main() -> None:
    arguments = parser(__doc__, data=True)
    arguments.add_argument("--epochs", type=int, default=300)
    arguments.add_argument("--seed", type=int, default=0)
    options = arguments.parse_args()
    torch.set_num_threads(1)
    machine()
    related = read_closure(options.data / "graphs" / "mammal_closure.csv")
    print(f"{len(related)} nouns, {int(related.sum())} edges, {options.epochs} epochs")
    rows, budget = [], (options.epochs, options.seed)
    for model_name, model in MODELS.items():
        for (name, (kind, rates)), beta in product(OPTIMIZERS.items(), FIRST_BETAS):
            build = partial(kind, betas=(beta, 0.999))
            scores = [embed(related, model, build, rate, *budget) for rate in rates]
            best = max((score for score in scores if not math.isnan(score)), default=math.nan)
            cells = [f"{shown(s)} at {r:g}" for s, r in zip(scores, rates, strict=True)]
            rows.append([model_name, name, beta, *cells, shown(best), PUBLISHED])
    rates_header = ["low rate", "middle rate", "high rate"]
    table(["model", "optimizer", "β₁", *rates_header, "best MAP", "published"], rows)
    build, (_, rate, _) = OPTIMIZERS["ours"]
    unmasked = partial(build, mask=None)
    rows = [
        [name, f"{shown(embed(related, model, unmasked, rate, *budget))} at {rate:g}"]
        for name, model in MODELS.items()
    ]
    table(["model", "ours with mask=None"], rows)


if __name__ == "__main__":
    main()
