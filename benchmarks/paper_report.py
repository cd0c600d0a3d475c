"""Tables of the runs of `benchmarks.paper`, beside the paper's own figures."""

from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import scipy.stats

from .common import mean_and_error, table

RATES = {
    "text": (0.005, 0.01, 0.02, 0.04),
    "images": (0.003, 0.01, 0.03),
    "spectral": (0.01, 0.03, 0.1),
}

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


class Results:
    def __init__(self, rows: list[dict[str, Any]]) -> None:
        self.rows = sorted(rows, key=lambda row: row["seed"])

    def at(self, setting: Setting, lr: float, measure: str) -> np.ndarray:
        """Return a measure for each seed."""
        key = (*setting, lr)
        return np.array(
            [
                r[measure]
                for r in self.rows
                if (r["task"], r["optimizer"], r["variant"], r["lr"]) == key
            ]
        )

    def rate(self, setting: Setting) -> float:
        return min(RATES[setting[0]], key=lambda lr: self.at(setting, lr, "validation loss").mean())

    def tuned(self, setting: Setting, measure: str = "test loss") -> np.ndarray:
        return self.at(setting, self.rate(setting), measure)

    def contrast(self, first: Setting, second: Setting) -> list[str]:
        """Compare two tuned settings seed by seed, by a two-sided t-test at 5%."""
        difference = self.tuned(first) - self.tuned(second)
        clear = scipy.stats.ttest_1samp(difference, 0).pvalue < 0.05
        verdict = ("lower" if difference.mean() < 0 else "higher") if clear else "within noise"
        names = (", ".join(filter(None, setting[1:])) for setting in (first, second))
        return [first[0], *names, mean_and_error(difference, "+.4f"), verdict]


def report(rows: list[dict[str, Any]], picture: Path) -> None:
    results = Results(rows)
    table(
        [
            "test loss on text",
            *(f"lr {lr}" for lr in RATES["text"]),
            "the paper, at its four rates",
        ],
        (
            [
                name,
                *(
                    mean_and_error(results.at(("text", name, ""), lr, "test loss"), ".3f")
                    for lr in RATES["text"]
                ),
                ", ".join(f"{loss:.2f}" for loss in theirs),
            ]
            for name, theirs in TABLE_1.items()
        ),
    )

    def scores(setting: Setting) -> list[str]:
        accuracy, loss = results.tuned(setting, "test accuracy"), results.tuned(setting)
        return [
            f"{results.rate(setting)}",
            mean_and_error(loss, ".4f"),
            mean_and_error(accuracy, ".2f"),
        ]

    table(
        ["images", "decay", "tuned lr", "test loss", "accuracy, %", "the paper's accuracy"],
        (
            [name, "yes" if decay else "no", *scores(("images", name, decay)), f"{accuracy:.2f}"]
            for name, theirs in TABLE_2.items()
            for decay, accuracy in zip(("", "decay"), theirs, strict=True)
        ),
    )
    others = [("images", "SC-AdamP", "keep_norm")]
    others += [(task, "SC-AdamP", "householder") for task in ("images", "text")]
    others += [("spectral", name, "") for name in ("Muon", "SC-Muon")]
    table(
        ["task", "optimizer", "variant", "tuned lr", "test loss", "accuracy, %"],
        ([*s, *scores(s)] for s in others),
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
        (results.contrast(*pair) for pair in pairs),
    )
    draw_norms(results, picture)


def draw_norms(results: Results, path: Path) -> None:
    figure, axes = plt.subplots(1, 3, figsize=(10, 3), sharey=True, layout="constrained")
    for panel, lr in zip(axes, RATES["images"], strict=True):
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
