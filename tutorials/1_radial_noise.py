# %% [markdown]
# # Theorem 1: radial noise cannot flip the tangent mask
#
# ## Symbols
#
# A point $w$ lies on the unit sphere in $\mathbb{R}^n$. There the cost has the gradient $g$, and an
# optimizer proposes to subtract the update $u$. Any vector $v$ has a *radial* part
# $\langle w, v \rangle w$, and a *tangent* part
#
# $$v^\perp = v - \langle w, v \rangle w.$$
#
# Only the tangent part moves the point. A *mask* is a vector of zeros and ones that says which
# coordinates of the update to keep. The ordinary cautious mask $M^{\mathrm{amb}}$ and the tangent
# mask $M$ keep coordinate $i$ in these cases:
#
# $$M^{\mathrm{amb}}_i = 1 \Leftrightarrow u_i g_i > 0, \qquad
# M_i = 1 \Leftrightarrow u_i^\perp g_i^\perp > 0.$$
#
# ## The theorem
#
# **Theorem 1** (Yuan and Nie). Add any multiple $\delta w$ of the point to $u$, or to $g$. The
# tangent mask does not change. The ambient mask can: if $w_i \ne 0$ and $g_i \ne 0$, then some
# $\delta$ in the update keeps coordinate $i$, and another drops it.
#
# **Proof.** Projection is linear, and $w^\perp = w - \langle w, w \rangle w = 0$. So
# $(u + \delta w)^\perp = u^\perp$, and likewise for $g$. The tangent mask sees nothing else. The
# ambient mask sees the sign of $(u_i + \delta w_i) g_i$. That is a straight line in $\delta$ whose
# slope $w_i g_i$ is not zero, so it changes sign at $\delta = -u_i / w_i$. ∎
#
# ## In numbers
#
# We add $\delta w$ to one update, for $\delta$ from −3 to 3, and count the directions in which each
# mask sends the step.

# %%
import matplotlib.pyplot as plt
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

distinct = {mask: found.round(decimals=9).unique(dim=0) for mask, found in directions.items()}
for mask, found in distinct.items():
    print(f"Directions under the {mask} mask: {len(found)}")
assert len(distinct["tangent"]) == 1
assert len(distinct["ambient"]) >= 3

# %% [markdown]
# On the left is the tangent plane, seen from above the point. Each arrow is a step.

# %%
figure, (plane, slopes) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
axes = torch.stack([-g, torch.linalg.cross(g, w)]) / g.norm()  # the first points downhill
arrows = [("steepest descent", "black", g[None])]
arrows += [(f"{m} mask", color, distinct[m]) for m, color in (("ambient", "C3"), ("tangent", "C0"))]
for label, color, steps in arrows:
    ends = -steps @ axes.T
    style = {"width": 0.012, "zorder": 0} if color == "C0" else {"width": 0.004}
    plane.quiver(
        *0 * ends.T,
        *ends.T,
        color=color,
        angles="xy",
        scale_units="xy",
        scale=1,
        label=label,
        **style,
    )
    plane.update_datalim(ends)
plane.set(aspect="equal", xlabel="downhill", ylabel="across")
plane.margins(0.15)
plane.autoscale()
figure.legend(loc="outside upper center", ncols=3, frameon=False)
for mask, color, width in (("tangent", "C0", 4), ("ambient", "C3", 1.2)):
    slopes.plot(noise, directions[mask] @ g, color=color, lw=width)
slopes.set(xlabel="radial noise δ", ylabel="rate of descent")
plt.show()
