# %% [markdown]
# # Theorem 2: a short masked step never climbs
#
# ## Symbols
#
# As in [theorem 1](1_radial_noise.py), $w$ is a point of the unit sphere, $g$ the gradient of the
# cost $f$ there, $u$ any update, and $v^\perp = v - \langle w, v \rangle w$. The tangent mask has
# $M_i = 1$ where $u_i^\perp g_i^\perp > 0$, and 0 elsewhere. With $\odot$ for the product entry by
# entry, the cautious step at the rate $\eta$ is
#
# $$d = \alpha \, (M \odot u^\perp)^\perp, \qquad w_+ = R_w(-\eta d).$$
#
# The factor $\alpha$ is the number of coordinates over the number that are kept, or 1 if none is.
# $R$ is a *retraction*, such as $R_w(v) = (w + v) / \|w + v\|$: a smooth map from tangent vectors
# to the sphere, with $R_w(v) = w + v + O(\|v\|^2)$.
#
# ## The theorem
#
# **Theorem 2** (Yuan and Nie). Let $f$ be twice continuously differentiable. Whatever $u$ is, there
# is an $\eta_0 > 0$ such that
#
# $$f(w_+) \le f(w) \quad \text{for all } 0 < \eta < \eta_0.$$
#
# Equality holds if and only if the mask drops every coordinate, as it does at a critical point,
# where $g^\perp = 0$. With the ambient mask in place of $M$, the cost can rise at every small rate.
#
# **Proof.** If the mask drops everything, then $d = 0$ and $w_+ = w$. So suppose that it keeps
# something.
#
# 1. By Taylor's theorem for $f \circ R_w$, there is a constant $L > 0$ such that, for small $\eta$,
#
#    $$
#    {|f(w_+) - f(w) + \eta s|} \le \frac{L}{2} \eta^2 \|d\|^2, \qquad s = \langle g, d \rangle.
#    $$
#
# 2. The projection is symmetric, so it can be moved from one side of an inner product to the other:
#
#    $$
#    s = \alpha \langle g^\perp, M \odot u^\perp \rangle = \alpha \sum_i M_i u_i^\perp g_i^\perp.
#    $$
#
# 3. The mask keeps exactly the positive terms of this sum, and there is at least one. So $s > 0$,
#    and $f(w_+) < f(w)$ for every small $\eta$ under $2s / (L \|d\|^2)$.
#
# The ambient mask chooses by the signs of $u_i g_i$, and so it can keep negative terms of the same
# sum. The example below has $s = 1 - 6 - 6 < 0$, so the same bound gives $f(w_+) > f(w)$ for every
# small $\eta$. ∎
#
# ## In numbers
#
# The cost is $f(w) = \langle g, w \rangle$. The update has the gradient's sign in all three
# coordinates, so it looks safe. But both are mostly radial.

# %%
import matplotlib.pyplot as plt
import torch

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
sphere = mc.Sphere()
w, u, g = sphere.projx(torch.ones(3)), torch.tensor([5.0, 6, 1]), torch.tensor([5.0, 1, 6])
masks = {mask: mc.CautiousManifold(sphere, mask) for mask in ("ambient", "tangent")}

terms = sphere.proju(w, u) * sphere.proju(w, g)
print("The terms of the sum:", terms.numpy().round(2))
print("The ambient mask keeps", (u * g > 0).numpy(), "and the tangent mask", (terms > 0).numpy())

rates = torch.logspace(-4, -1, 13)
rises = {
    mask: torch.stack([g @ (m.step(w, u, g, lr) - w) for lr in rates]) for mask, m in masks.items()
}
assert (rises["ambient"] > 0).all()  # it climbs, however short the step
assert (rises["tangent"] < 0).all()
alpha = 3 / (terms > 0).sum()
assert abs(rises["tangent"][0] / rates[0] + alpha * terms.relu().sum()) < 0.05  # the slope is −s

# %% [markdown]
# Here is the case of equality. An update that opposes $g^\perp$ everywhere is dropped whole, and
# the point waits. [Theorem 3](3_waking_up.py) says for how long.

# %%
torch.testing.assert_close(masks["tangent"].step(w, -g, g, 0.1), w)

# %% [markdown]
# In three dimensions, the first example is not rare. Here are 2000 draws, with the radial parts
# that momentum and a constraint's pull give to updates and gradients. In a hundred dimensions such
# draws almost never climb, though the ambient mask still keeps wrong coordinates.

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
example.axhline(0, color="gray", lw=0.8)
example.legend()
draws.set(xlabel="change in cost / η (positive climbs)", ylabel="draws", title="2000 random draws")
plt.show()
