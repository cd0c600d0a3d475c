"""Tables of the runs of `benchmarks.paper`, beside the paper's own figures."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import scipy.stats

from .common import mean_and_error, table

TUNING_SEEDS = range(3)
FINAL_SEEDS = range(3, 8)

# Yuan and Nie's test losses at their four rates, and their accuracies without and with decay.
TABLE_1 = {
    "AdamP": (5.9773, 6.2591, 6.4625, 6.6477),
    "AdamW": (6.1111, 6.3701, 6.6487, 6.7954),
    "C-AdamP": (6.0897, 6.5053, 6.5983, 6.6416),
    "C-AdamW": (6.0236, 6.3890, 6.5091, 6.5991),
    "SC-AdamW": (6.0178, 6.3045, 6.5184, 6.6619),
    "SC-AdamP": (5.9398, 6.1153, 6.2230, 6.2934),
}
TABLE_2 = {
    "AdamP": (93.33, 93.47),
    "AdamW": (92.90, 92.99),
    "C-AdamP": (93.37, 93.68),
    "C-AdamW": (93.25, 93.14),
    "SC-AdamP": (93.82, 93.77),
}

Setting = tuple[str, str, str]
"""A task, an optimizer and a variant."""

SCORES = ["rates tried", "tuned rate", "test loss", "accuracy, %"]


class Results:
    def __init__(self, rows: list[dict[str, Any]], rates: dict[Setting, float]) -> None:
        self.rates = rates
        self.rows = {
            ((row["task"], row["optimizer"], row["variant"]), row["lr"], row["seed"]): row
            for row in rows
        }

    def grid(self, setting: Setting) -> list[float]:
        return sorted({lr for other, lr, _ in self.rows if other == setting})

    def at(
        self, setting: Setting, lr: float, measure: str, seeds: range = TUNING_SEEDS
    ) -> np.ndarray:
        """Return a measure for each seed."""
        return np.array([self.rows[setting, lr, seed][measure] for seed in seeds])

    def tuned(self, setting: Setting, measure: str = "test loss") -> np.ndarray:
        return self.at(setting, self.rates[setting], measure, FINAL_SEEDS)

    def scores(self, setting: Setting) -> list[str]:
        """Return the cells under `SCORES`."""
        grid = self.grid(setting)
        return [
            f"{grid[0]:g} to {grid[-1]:g}",
            f"{self.rates[setting]:g}",
            mean_and_error(self.tuned(setting), ".4f"),
            mean_and_error(self.tuned(setting, "test accuracy"), ".2f"),
        ]

    def contrasts(self, pairs: list[tuple[Setting, Setting]]) -> Iterator[list[str]]:
        """Compare tuned settings seed by seed, by two-sided t-tests with Holm's correction."""
        differences = [self.tuned(first) - self.tuned(second) for first, second in pairs]
        if not np.isfinite(differences).all():
            raise RuntimeError("A run at a tuned rate diverged, so its loss cannot be compared.")
        raw = scipy.stats.ttest_1samp(differences, 0, axis=1).pvalue
        order, adjusted = np.argsort(raw), np.empty_like(raw)
        adjusted[order] = np.maximum.accumulate(raw[order] * np.arange(len(raw), 0, -1))
        for pair, difference, p, corrected in zip(pairs, differences, raw, adjusted, strict=True):
            side = "lower" if difference.mean() < 0 else "higher"
            verdict = (
                side if corrected < 0.05 else f"perhaps {side}" if p < 0.05 else "within noise"
            )
            names = (", ".join(filter(None, setting[1:])) for setting in pair)
            yield [pair[0][0], *names, mean_and_error(difference, "+.4f"), verdict]


def report(rows: list[dict[str, Any]], rates: dict[Setting, float], picture: Path) -> None:
    results = Results(rows, rates)
    text = {name: ("text", name, "") for name in TABLE_1}
    table(
        ["text", *SCORES, "the paper's least loss"],
        ([name, *results.scores(s), f"{min(TABLE_1[name]):.2f}"] for name, s in text.items()),
    )
    shared = sorted(set.intersection(*(set(results.grid(s)) for s in text.values())))
    table(
        ["test loss on text", *(f"lr {lr:g}" for lr in shared), "the paper, at the last four"],
        (
            [
                name,
                *(mean_and_error(results.at(s, lr, "test loss"), ".3f") for lr in shared),
                ", ".join(f"{loss:.2f}" for loss in TABLE_1[name]),
            ]
            for name, s in text.items()
        ),
    )
    table(
        ["images", "decay", *SCORES, "the paper's accuracy"],
        (
            [
                name,
                "yes" if decay else "no",
                *results.scores(("images", name, decay)),
                f"{accuracy:.2f}",
            ]
            for name, theirs in TABLE_2.items()
            for decay, accuracy in zip(("", "decay"), theirs, strict=True)
        ),
    )
    others = [("images", "SC-AdamP", "keep_norm")]
    others += [(task, "SC-AdamP", "householder") for task in ("images", "text")]
    others += [("spectral", name, "") for name in ("Muon", "SC-Muon")]
    table(
        ["task", "optimizer", "variant", *SCORES],
        ([*s, *results.scores(s)] for s in others),
    )

    pairs = [(("text", "SC-AdamP", ""), ("text", name, "")) for name in list(TABLE_1)[:-1]]
    pairs += [(("text", "SC-AdamW", ""), ("text", name, "")) for name in ("AdamW", "C-AdamW")]
    pairs += [
        (("images", "SC-AdamP", d), ("images", name, d))
        for d in ("", "decay")
        for name in list(TABLE_2)[:-1]
    ]
    pairs += [(others[0], ("images", "SC-AdamP", "decay"))]
    pairs += [(setting, (*setting[:2], "")) for setting in others[1:3]] + [(others[4], others[3])]
    table(
        ["task", "this", "against", "difference in test loss", "verdict"],
        results.contrasts(pairs),
    )
    draw_norms(results, picture)


def draw_norms(results: Results, path: Path) -> None:
    figure, axes = plt.subplots(1, 3, figsize=(10, 3), sharey=True, layout="constrained")
    for panel, lr in zip(axes, (0.0025, 0.01, 0.04), strict=True):
        for variant, label, line in (
            ("", "no decay", "-"),
            ("decay", "decay 0.01", "--"),
            ("keep_norm", "keep_norm", "-"),
        ):
            norms = results.at(("images", "SC-AdamP", variant), lr, "norms").mean(0)
            panel.plot(10 * np.arange(len(norms)), norms, line, label=label)
        panel.set(title=f"SC-AdamP, lr {lr}", xlabel="step")
        panel.grid(alpha=0.3)
    axes[0].set_ylabel("mean norm of a filter")
    axes[0].legend()
    figure.savefig(path, dpi=100)
    print(f"\nSaved {path}")
