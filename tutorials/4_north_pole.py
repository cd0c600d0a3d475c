# %% [markdown]
# # The north pole: masks in a Householder frame
#
# Dropping coordinates of a tangent vector takes it off the tangent space, except where that space
# is a set of axes. On a sphere that happens at the pole e₁, where the tangent vectors are those
# with a zero first entry. So reflect the point to the pole, mask there, and reflect back.
#
# **Proof for the sphere.** For v = w − e₁, the reflection H = I − 2vvᵀ/‖v‖² swaps w and e₁. So
# ⟨e₁, Hu⟩ = ⟨w, u⟩, which is zero for a tangent u and stays zero under any mask. H keeps inner
# products, so the slope is α·Σ Mᵢ·(Hu)ᵢ·(Hg)ᵢ, a sum of positive terms.

# %%
import matplotlib.pyplot as plt
import torch
from torch import Tensor

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(3)
frames = {}


def reflection(w: Tensor) -> Tensor:
    """The dense matrix, for this page. The package applies it without forming it."""
    v = w - torch.eye(len(w))[0]
    return torch.eye(len(w)) - 2 * torch.outer(v, v) / (v @ v)


def check(manifold: mc.Manifold, x: Tensor, enter, leave) -> None:
    """Mask by hand in a frame. The result is tangent, descends, and is the package's."""
    u, g = (manifold.proju(x, torch.randn_like(x)) for _ in range(2))
    product = enter(u) * enter(g)
    keep = product > 1e-20  # the normal coordinates are zero, but for rounding
    masked = enter(u) * keep * (product.abs() > 1e-20).sum() / keep.sum()
    direction = leave(masked)
    torch.testing.assert_close(manifold.proju(x, direction), direction)
    assert (g * direction).sum() > 0
    ours = mc.CautiousManifold(manifold, "householder").direction(x, u, g)
    torch.testing.assert_close(ours, direction)
    frames[manifold.name] = u, enter(u), masked


w = mc.Sphere().random(8)
h = reflection(w)
check(mc.Sphere(), w, lambda v: h @ v, lambda v: h @ v)

# %% [markdown]
# ## Stiefel
#
# The p reflections of X's QR factorisation make an orthogonal Q = [X, X⊥], with QᵀX = [I; 0].
#
# **Proof.** U is tangent when Ω = XᵀU is skew, so QᵀU = [Ω; K] with K free. Entries (i, j) and
# (j, i) of Ω change sign together, in the update and in the gradient alike. Their products are
# equal, so the mask keeps both or neither, and Ω stays skew. Q keeps inner products, which gives
# descent as before. On Grassmann, Ω is zero and only K is left.

# %%
x = mc.Stiefel().random(8, 4)
q = torch.cat([x, torch.linalg.qr(x, mode="complete").Q[:, 4:]], 1)
check(mc.Stiefel(), x, lambda v: q.T @ v, lambda v: q @ v)

# %% [markdown]
# ## The spectral sphere
#
# Where σ₁ is simple, the one normal direction is q₁v₁ᵀ, from the leading singular vectors.
#
# **Proof.** Reflect q₁ to e₁ on the left and v₁ to e₁ on the right. Entry (1, 1) of the result is
# q₁ᵀUv₁, which is zero for a tangent U, and every other entry is free.

# %%
x = mc.SpectralSphere().projx(torch.randn(8, 4) / 6)
left, _, right = torch.linalg.svd(x)
sign = -left[0, 0].sign()  # the pair's sign is free; the package takes the one far from the pole
h_left, h_right = reflection(sign * left[:, 0]), reflection(sign * right[0])
check(mc.SpectralSphere(), x, lambda v: h_left @ v @ h_right, lambda v: h_left @ v @ h_right)

# %%
figure = plt.figure(figsize=(11, 3.2), layout="constrained")
panels = figure.subfigures(1, 3, width_ratios=[2, 3, 3], wspace=0.08)
for panel, (name, stages) in zip(panels, frames.items(), strict=True):
    panel.suptitle(name)
    for axis, stage, title in zip(
        panel.subplots(1, 3), stages, ("u⊥", "in frame", "masked"), strict=True
    ):
        entries = stage.reshape(8, -1)
        axis.imshow(entries, cmap="RdBu", vmin=-3, vmax=3)
        axis.plot(*(entries.abs() < 1e-12).nonzero().T.flip(0), "k.")
        axis.set(xticks=[], yticks=[], xlabel=title)
figure.supxlabel(
    "Dots mark zeros: first those that the frame makes, then those of the mask.", size=10
)
plt.show()
