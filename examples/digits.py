"""Solve an ordered PCA on Stiefel, and train a network with and without the spherical mask."""

import argparse
import statistics
import time

import matplotlib.pyplot as plt
import numpy as np
import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import Tensor, nn

import manifold_caution as mc

AXES, SEEDS, EPOCHS = 6, 5, 12
OPTIMIZERS = {
    "AdamP (no mask)": None,
    "C-AdamP (ambient mask)": "ambient",
    "SC-AdamP (spherical mask)": "tangent",
}


def ordered_pca(images: Tensor) -> dict[str, mc.Result]:
    """Maximise Σ wᵢ·xᵢᵀCxᵢ. Unequal weights make the columns the principal axes, in order."""
    covariance, weights = torch.cov(images.T), torch.arange(AXES, 0, -1)
    values, vectors = (part.flip(-1)[..., :AXES] for part in torch.linalg.eigh(covariance))
    x0, results = mc.Stiefel().random(64, AXES, dtype=torch.float64), {}

    def cost(x: Tensor) -> Tensor:
        return -(x * (covariance @ x) * weights).sum()

    print(f"Ordered PCA of the digits on Stiefel(64, {AXES}), against LAPACK")
    print(f"{'method':10}{'status':>11}{'iterations':>12}{'cost error':>12}{'axis error':>12}")
    for method in ("lbfgs", "momentum"):
        result = results[method] = mc.minimize(cost, x0, mc.Stiefel(), method=method)
        cost_error = abs(result.fun / -(values * weights).sum() - 1)
        axis_error = (result.x * (result.x * vectors).sum(0).sign() - vectors).abs().max()
        print(
            f"{method:10}{result.status.name:>11}{result.nit:12}{cost_error:12.1e}{axis_error:12.1e}"
        )
    return results


def train(mask: str | None, seed: int, split: list[Tensor]) -> tuple[list[float], float, float]:
    """Return the test loss after each epoch, the last accuracy, and the last share kept."""
    x, x_test, y, y_test = split
    torch.manual_seed(seed)
    # BatchNorm makes the weights before it scale-invariant, which AdamP finds by itself.
    model = nn.Sequential(
        *(nn.Linear(64, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU()),
        *(nn.Linear(128, 128, bias=False), nn.BatchNorm1d(128), nn.ReLU()),
        nn.Linear(128, 10),
    )
    optimizer = mc.AdamP(model.parameters(), lr=3e-3, mask=mask)
    schedule, losses = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS), []
    for _ in range(EPOCHS):
        for batch in torch.randperm(len(x)).tensor_split(len(x) // 64):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model.train()(x[batch]), y[batch]).backward()
            optimizer.step()
        schedule.step()
        with torch.no_grad():
            scores = model.eval()(x_test)
        losses.append(nn.functional.cross_entropy(scores, y_test).item())
    return losses, (scores.argmax(1) == y_test).float().mean().item(), optimizer.kept_share


def compare_masks(images: Tensor, labels: Tensor) -> dict[str, np.ndarray]:
    split, curves = train_test_split(images.float(), labels, test_size=0.25, random_state=0), {}
    print(f"\nA BatchNorm network on the digits: mean ± standard error of {SEEDS} seeds")
    print(f"{'optimizer':27}{'test loss':>17}{'accuracy':>10}{'kept':>7}")
    for name, mask in OPTIMIZERS.items():
        losses, accuracy, kept = zip(
            *(train(mask, seed, split) for seed in range(SEEDS)), strict=True
        )
        curves[name] = np.array(losses)
        final = curves[name][:, -1]
        loss = f"{final.mean():.4f} ± {final.std(ddof=1) / SEEDS**0.5:.4f}"
        share = f"{statistics.fmean(kept):.0%}" if mask else "all"
        print(f"{name:27}{loss:>17}{statistics.fmean(accuracy):10.1%}{share:>7}")
    return curves


def draw(results: dict[str, mc.Result], curves: dict[str, np.ndarray], path: str) -> None:
    figure, (solvers, axes, training) = plt.subplots(1, 3, figsize=(12, 3.4), layout="constrained")
    for method, result in results.items():
        solvers.semilogy(result.history.grad_norm, label=method)
    solvers.set(title="Ordered PCA on Stiefel", xlabel="iteration", ylabel="gradient norm")
    tiles = np.pad(
        results["lbfgs"].x.T.reshape(2, 3, 8, 8),
        [(0, 0)] * 2 + [(1, 0)] * 2,
        constant_values=np.nan,
    )
    axes.imshow(np.block([list(row) for row in tiles]), cmap="RdBu", vmin=-0.4, vmax=0.4)
    axes.set_title("The six principal axes found")
    axes.axis("off")
    epochs = np.arange(1, EPOCHS + 1)
    for name, losses in curves.items():
        mean, error = losses.mean(0), losses.std(0, ddof=1) / SEEDS**0.5
        training.semilogy(epochs, mean, label=name)
        training.fill_between(epochs, mean - error, mean + error, alpha=0.2)
    training.set(title="A BatchNorm network", xlabel="epoch", ylabel="test loss")
    for panel in (solvers, training):
        panel.legend()
        panel.grid(alpha=0.3)
    figure.savefig(path, dpi=110)


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--plot", default="digits.png", help="where to save the plot")
    path, start = arguments.parse_args().plot, time.perf_counter()
    torch.manual_seed(0)
    images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
    draw(ordered_pca(images / 16), compare_masks(images / 16, labels), path)
    print(f"\nSaved {path} after {time.perf_counter() - start:.0f} s.")


if __name__ == "__main__":
    main()
