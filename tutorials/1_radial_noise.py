# %% [markdown]
# # Theorem 1: radial noise flips the ambient mask, and leaves the tangent one alone
#
# A cautious optimizer keeps a coordinate of its update `u` only if the gradient `g` has the same
# sign there. On a sphere, the part of `u` along the point `w` moves nothing, since the projection
# removes it. But it does change the signs of `u`'s coordinates, and so it can decide the mask.
#
# We add δ·w to one update, for δ from −3 to 3, and watch where each mask sends the step.

# %%
import matplotlib.pyplot as plt
import numpy as np
import torch

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
sphere = mc.Sphere()
w = sphere.projx(torch.tensor([1.0, 0.8, 1.2]))
u = sphere.proju(w, torch.tensor([1.0, -0.9, 0.4]))
g = sphere.proju(w, torch.tensor([0.9, -0.3, -0.6]))
noise = torch.linspace(-3, 3, 121)

directions = {
    mask: torch.stack([mc.CautiousManifold(sphere, mask).direction(w, u + d * w, g) for d in noise])
    for mask in ("ambient", "tangent")
}

# %% [markdown]
# The tangent mask compares u⊥ with g⊥. Projection is linear and sends `w` to zero, so
# (u + δ·w)⊥ = u⊥ for every δ, and nothing after it can depend on δ. That is the whole proof.

# %%
distinct = {mask: found.round(decimals=9).unique(dim=0) for mask, found in directions.items()}
for mask, found in distinct.items():
    print(f"{mask} mask: {len(found)} different directions")
assert len(distinct["tangent"]) == 1
assert len(distinct["ambient"]) >= 3

# %%
figure = plt.figure(figsize=(10, 4), layout="constrained")
globe, slopes = figure.add_subplot(1, 2, 1, projection="3d"), figure.add_subplot(1, 2, 2)
a, b = np.meshgrid(np.linspace(0, 2 * np.pi, 25), np.linspace(0, np.pi, 13))
globe.plot_wireframe(np.cos(a) * np.sin(b), np.sin(a) * np.sin(b), np.cos(b), color="0.85", lw=0.5)
globe.plot(*torch.stack([0.3 * w, 1.7 * w]).T, ":", color="gray", label="radial noise")
globe.quiver(*w, *(-0.7 * g), color="black", label="steepest descent")
for mask, color, width in (("tangent", "C0", 4), ("ambient", "C3", 1.2)):
    for index, direction in enumerate(distinct[mask]):
        label = f"steps of the {mask} mask" if index == 0 else None
        globe.quiver(*w, *(-0.45 * direction), color=color, lw=width, label=label)
    slopes.plot(noise, directions[mask] @ g, color=color, lw=width, label=f"{mask} mask")
globe.view_init(30, 15)
globe.set_box_aspect((1, 1, 1), zoom=1.5)
globe.set(xlim=(-1.1, 1.1), ylim=(-1.1, 1.1), zlim=(-1.1, 1.1))
globe.axis("off")
figure.legend(*globe.get_legend_handles_labels(), loc="outside left center")
slopes.set(xlabel="radial noise δ", ylabel="rate of descent ⟨g, direction⟩")
slopes.legend()
plt.show()
