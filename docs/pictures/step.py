"""The step of theorem 2's example, from the package's own numbers."""

import matplotlib.pyplot as plt
import numpy as np
import torch

import manifold_caution as mc

sphere = mc.Sphere()
x, u, g = sphere.projx(torch.ones(3)), torch.tensor([5.0, 6, 1]), torch.tensor([5.0, 1, 6])
u_tangent, g_tangent = sphere.proju(x, u), sphere.proju(x, g)

*bars, costs = plt.figure(figsize=(11, 3.2), layout="constrained").subplots(1, 3)
stages = {
    "All signs agree,\nso the ambient mask keeps everything": {"update u": u, "gradient g": g},
    "In the tangent space two disagree,\nand our mask drops them": {
        "u⊥": u_tangent,
        "g⊥": g_tangent,
    },
}
for panel, (title, vectors) in zip(bars, stages.items(), strict=True):
    for offset, color, (name, v) in zip((-0.18, 0.18), ("C1", "0.4"), vectors.items(), strict=True):
        panel.bar(np.arange(3) + offset, v, 0.36, color=color, label=name)
    for dropped in (torch.mul(*vectors.values()) < 0).nonzero().flatten().tolist():
        panel.axvspan(dropped - 0.5, dropped + 0.5, color="C3", alpha=0.1, lw=0)
    panel.axhline(0, color="black", lw=0.8)
    panel.set(
        title=title,
        xlim=(-0.5, 2.5),
        ylim=(-3.5, 8),
        xticks=range(3),
        xticklabels=["x₁", "x₂", "x₃"],
    )
    panel.legend(frameon=False, ncols=2, loc="upper left")

rates = torch.linspace(0, 0.05, 20)
for mask, color in (("ambient", "C3"), ("tangent", "C0")):
    path = torch.stack([mc.CautiousManifold(sphere, mask).step(x, u, g, lr) for lr in rates])
    costs.plot(rates, (path - x) @ g, color=color, label=f"{mask} mask")
costs.axhline(0, color="black", lw=0.8)
costs.set(
    title="On the sphere, the first step climbs\nand ours descends",
    xlabel="rate",
    ylabel="change in cost",
)
costs.legend(frameon=False)
