"""Draw step.png, from the package's own numbers. Run it from this folder."""

import matplotlib.pyplot as plt
import numpy as np
import torch

import manifold_caution as mc

sphere, cautious = mc.Sphere(), mc.CautiousManifold(mc.Sphere())
x = sphere.projx(torch.tensor([1.0, 1, 1.3]))
u, g = torch.tensor([0.9, -0.25, -0.1]), torch.tensor([0.6, 0.55, -0.3])
u_tangent, g_tangent = sphere.proju(x, u), sphere.proju(x, g)
keep, direction = u_tangent * g_tangent > 0, cautious.direction(x, u, g)
masked = u_tangent * keep / keep.float().mean()

figure = plt.figure(figsize=(11, 3), layout="constrained")
stages = [
    ("The update and the gradient", {"u": u, "g": g}),
    ("1. Project", {"u⊥": u_tangent, "g⊥": g_tangent}),
    ("2. Mask where signs differ", {"α·M ⊙ u⊥": masked, "g⊥": g_tangent}),
]
for index, (title, vectors) in enumerate(stages, start=1):
    panel = figure.add_subplot(1, 4, index)
    for offset, color, (name, v) in zip((-0.18, 0.18), ("C0", "0.4"), vectors.items(), strict=True):
        panel.bar(np.arange(3) + offset, v, 0.36, color=color, label=name)
    for dropped in (~keep).nonzero().flatten().tolist() if index > 1 else ():
        panel.axvspan(dropped - 0.5, dropped + 0.5, color="C3", alpha=0.1, lw=0)
    panel.axhline(0, color="black", lw=0.8)
    panel.set(
        title=title, ylim=(-0.7, 1.3), yticks=[], xticks=range(3), xticklabels=["x₁", "x₂", "x₃"]
    )
    panel.legend(frameon=False)

globe = figure.add_subplot(1, 4, 4, projection="3d", title="3. Project again, 4. retract")
a, b = np.meshgrid(np.linspace(0, 2 * np.pi, 25), np.linspace(0, np.pi, 13))
globe.plot_wireframe(np.cos(a) * np.sin(b), np.sin(a) * np.sin(b), np.cos(b), color="0.85", lw=0.5)
path = torch.stack([cautious.step(x, u, g, lr) for lr in torch.linspace(0, 0.9, 20)])
globe.quiver(*x, *(-0.9 * direction), color="C0", arrow_length_ratio=0.12)
globe.plot(*path.T, color="C1", marker="o", markevery=[0, -1])
globe.plot(*torch.stack([x - 0.9 * direction, path[-1]]).T, ":", color="gray")
globe.text(*(x + torch.tensor([0, 0, -0.3])), "x")
globe.view_init(10, 35)
globe.set(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), zlim=(-1.1, 1.1))
globe.set_box_aspect((1, 1, 1), zoom=1.35)
globe.axis("off")
figure.savefig("step.png", dpi=100)
