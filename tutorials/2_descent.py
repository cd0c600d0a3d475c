# %% [markdown]
# # Theorem 2: a short masked step never climbs
#
# We follow the proof with numbers, on the unit circle and the cost f(w) = ⟨g, w⟩. The update `u`
# has the gradient's signs in both coordinates, so it looks safe.

# %%
import matplotlib.pyplot as plt
import torch

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
sphere = mc.Sphere()
w, u, g = torch.tensor([0.6, 0.8]), torch.tensor([6.8, 7.4]), torch.tensor([5.2, 8.6])
masks = {mask: mc.CautiousManifold(sphere, mask) for mask in ("ambient", "tangent")}

# %% [markdown]
# **Step 1.** A retraction is right to first order, so a step of −η·d changes the cost by
# −η·⟨g⊥, d⟩ + O(η²). Only the tangent parts matter, and here they are opposite.

# %%
u_tangent, g_tangent = sphere.proju(w, u), sphere.proju(w, g)
print("u⊥ =", u_tangent.numpy(), " g⊥ =", g_tangent.numpy())

# %% [markdown]
# **Step 2.** With d = α·M ⊙ u⊥, that slope is α·Σ Mᵢ·u⊥ᵢ·g⊥ᵢ. The tangent mask keeps exactly the
# positive terms. The ambient mask chooses by u·g, and may keep negative ones.

# %%
terms = u_tangent * g_tangent
print(
    "terms", terms.numpy(), " tangent keeps", (terms > 0).numpy(), " ambient", (u * g > 0).numpy()
)
rates = torch.logspace(-4, -1, 13)
rises = {
    mask: torch.stack([g @ (m.step(w, u, g, lr) - w) for lr in rates]) for mask, m in masks.items()
}
assert (rises["ambient"] > 0).all()  # it climbs, however short the step
assert rises["tangent"].abs().max() < 1e-14  # it waits

# %% [markdown]
# **Step 3.** Projecting d again does not change the slope, because ⟨g⊥, d⊥⟩ = ⟨g⊥, d⟩. So the
# first-order term is never positive, and a short enough step descends unless all is masked.
#
# The example is not rare. Here are 2000 draws in three dimensions, with the radial parts that
# momentum and a constraint's pull give to updates and gradients.

# %%
torch.manual_seed(0)
points = sphere.random(2000, 3)
updates, grads = torch.randn(2, 2000, 3) + 3 * points
changes = {
    mask: torch.stack(
        [
            g @ (m.step(w, u, g, 1e-7) - w) / 1e-7
            for w, u, g in zip(points, updates, grads, strict=True)
        ]
    )
    for mask, m in masks.items()
}
climbing = {mask: (change > 1e-5).double().mean() for mask, change in changes.items()}
print({mask: f"{share:.0%} of steps climb" for mask, share in climbing.items()})
assert climbing["tangent"] == 0
assert climbing["ambient"] > 0.2

# %%
figure, (example, draws) = plt.subplots(1, 2, figsize=(10, 3.4), layout="constrained")
for mask, color in (("ambient", "C3"), ("tangent", "C0")):
    example.plot(rates, rises[mask] / rates, ".-", color=color, label=f"{mask} mask")
    draws.hist(changes[mask], torch.linspace(-8, 8, 65) + 1e-4, color=color, alpha=0.6, log=True)
example.set(xscale="log", xlabel="step size η", ylabel="change in cost / η", title="The example")
example.legend()
draws.set(xlabel="change in cost / η (positive climbs)", ylabel="draws", title="2000 random draws")
plt.show()
