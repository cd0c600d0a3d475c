"""Redraw the step, and the preview of each tutorial and example, which is its first figure."""

import runpy
import warnings
from pathlib import Path

import matplotlib.pyplot as plt
import torch

ROOT = Path(__file__).resolve().parents[2]

plt.switch_backend("agg")
warnings.filterwarnings("ignore", "FigureCanvasAgg is non-interactive")
scripts = [*ROOT.glob("tutorials/*.py"), *ROOT.glob("examples/gallery/*.py")]
pictures = {script: script.parent / "pictures" / f"{script.stem}.png" for script in scripts}
pictures[ROOT / "docs/pictures/step.py"] = ROOT / "docs/pictures/step.png"
for script, picture in sorted(pictures.items()):
    torch.set_default_dtype(torch.float32)
    runpy.run_path(str(script))
    plt.figure(plt.get_fignums()[0]).savefig(picture, dpi=90, bbox_inches="tight")
    plt.close("all")
