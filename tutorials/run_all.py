"""Run every tutorial or example of a folder. Each asserts its own claims and draws a picture."""

import argparse
import runpy
import time
import warnings
from pathlib import Path

import jupytext
import matplotlib.pyplot as plt
import torch

HERE = Path(__file__).resolve().parent


def main() -> None:
    arguments = argparse.ArgumentParser(description=__doc__)
    arguments.add_argument("scripts", type=Path, nargs="?", default=HERE)
    arguments.add_argument("--out", type=Path, help="by default, the scripts' folder of pictures")
    options = arguments.parse_args()
    folder = options.out or options.scripts / "pictures"
    folder.mkdir(parents=True, exist_ok=True)
    plt.switch_backend("agg")
    warnings.filterwarnings("error", module="manifold_caution")
    warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
    for script in sorted(set(options.scripts.resolve().glob("*.py")) - {HERE / "run_all.py"}):
        if script.parent == HERE:
            assert jupytext.read(script).cells[0].cell_type == "markdown", "it must be a notebook"
        torch.set_default_dtype(torch.float32)
        start = time.perf_counter()
        runpy.run_path(str(script))
        plt.savefig(folder / f"{script.stem}.png", dpi=90)
        plt.close("all")
        print(f"{script.name} passed in {time.perf_counter() - start:.0f} s\n")


if __name__ == "__main__":
    main()
