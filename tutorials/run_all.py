"""Run every tutorial, each of which asserts its own claims, and save its picture."""

import argparse
import runpy
import time
import warnings
from pathlib import Path

import jupytext
import matplotlib.pyplot as plt
import torch

HERE = Path(__file__).parent


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("--out", type=Path, default=HERE / "pictures")
    folder = arguments.parse_args().out
    folder.mkdir(parents=True, exist_ok=True)
    plt.switch_backend("agg")
    warnings.filterwarnings("error", module="manifold_caution")
    warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
    for script in sorted(HERE.glob("[0-9]_*.py")):
        assert jupytext.read(script).cells[0].cell_type == "markdown", "it must open as a notebook"
        torch.set_default_dtype(torch.float32)
        start = time.perf_counter()
        runpy.run_path(str(script))
        plt.savefig(folder / f"{script.stem}.png", dpi=90)
        plt.close("all")
        print(f"{script.name} passed in {time.perf_counter() - start:.0f} s\n")


if __name__ == "__main__":
    main()
