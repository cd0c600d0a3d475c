"""Figures from plain arrays. matplotlib is imported only when one is drawn."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[np.float64]


def _panels(rows: int, columns: int, size: tuple[float, float], **options: Any) -> tuple[Any, Any]:
    try:
        import matplotlib.pyplot as plt
    except ImportError:
        raise ImportError("Plots need matplotlib. Run: pip install matplotlib") from None
    figure, axes = plt.subplots(
        rows, columns, figsize=size, layout="constrained", squeeze=False, **options
    )
    for panel in axes.flat:
        panel.grid(alpha=0.3)
    return figure, axes.ravel()


def _log_plot(panel: Any, *series: Array, **style: Any) -> None:
    """Draw on a log scale, with gaps where a value is zero."""
    *x, y = series
    panel.plot(*x, np.where(y > 0, y, np.nan), **style)
    if (y > 0).any():
        panel.set_yscale("log")


def convergence(cost: Array, grad_norm: Array, step: Array, kept: Array, title: str) -> Any:
    """Draw a solver's history. Each array has a row for each iteration."""
    masked = bool((kept < 1).any())
    figure, axes = _panels(1, 3 + masked, (3.2 * (3 + masked), 3), sharex=True)
    style = {"color": "C0", "linewidth": 1.2, "alpha": 1 if cost.ndim == 1 else 0.4}
    curves = {
        "|cost − final cost|": abs(cost - cost[-1]),
        "gradient norm": grad_norm,
        "step length": step,
    }
    for panel, (label, values) in zip(axes, curves.items(), strict=False):
        _log_plot(panel, values, **style)
        panel.set(title=label, xlabel="iteration")
    if masked:
        axes[3].plot(kept, **style)
        axes[3].set(title="share of coordinates kept", xlabel="iteration", ylim=(0, 1.05))
    axes[0].xaxis.get_major_locator().set_params(integer=True)
    figure.suptitle(title)
    return figure


def slope(steps: Array, errors: Array, order: int, fitted: slice, title: str) -> Any:
    """Draw a model's error against the step, beside the slope that a right model has."""
    figure, (panel,) = _panels(1, 1, (5, 3.8))
    _log_plot(panel, steps, errors, color="C0", marker=".", label="error")
    if errors[fitted].size:
        panel.plot(
            steps[fitted], errors[fitted], color="C1", linewidth=4, alpha=0.6, label="fitted"
        )
        anchor, limits = fitted.stop - 1, panel.get_ylim()
        guide = errors[anchor] * (steps / steps[anchor]) ** order
        panel.plot(steps, guide, "--", color="gray", label=f"slope {order}")
        panel.set_ylim(limits)
    panel.set(xscale="log", xlabel="step length", ylabel="error of the model", title=title)
    panel.legend()
    return figure


def cascade(
    step: Array,
    phase: Array,
    loss: Array,
    trace: Array,
    radius: Array,
    clamp: Array,
    lr: Array,
    rolled_back: NDArray[np.bool_],
) -> Any:
    """Draw a run of Atlas. Each array has an entry for each step."""
    figure, (top, middle, bottom) = _panels(3, 1, (8, 6.5), sharex=True)
    if (loss > 0).all():
        top.set_yscale("log")
    top.plot(step, loss, linewidth=1, label="loss")
    top.plot(step[rolled_back], loss[rolled_back], "x", color="C3", label="rolled back")
    _log_plot(middle, step, trace, label="Hessian trace")
    _log_plot(middle, step, radius, label="trust radius")
    _log_plot(bottom, step, lr, label="rate, with backoff")
    _log_plot(bottom, step, clamp, label="clamp")
    names = {1: "AdaGrad", 2: "rectified", 3: "Nesterov"}
    for number in np.unique(phase):
        first, last = step[phase == number][[0, -1]]
        for panel in (top, middle, bottom):
            panel.axvspan(
                first - 0.5, last + 0.5, color="gray", alpha=0.12 * (number % 2), linewidth=0
            )
        top.text(
            (first + last) / 2,
            1.03,
            names[number],
            ha="center",
            transform=top.get_xaxis_transform(),
        )
    for panel in (top, middle, bottom):
        panel.legend(loc="best")
    bottom.set_xlabel("step")
    return figure
