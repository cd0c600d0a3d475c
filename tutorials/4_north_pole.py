# %% [markdown]
# # The north pole: masks in a Householder frame
#
# Dropping coordinates of a tangent vector takes it off the tangent space, except where that space
# is a set of axes. On the unit sphere that happens at the pole $e_1 = (1, 0, \ldots, 0)$, where the
# tangent vectors are those with a zero first entry. So reflect the point to the pole, mask there,
# and reflect back.
#
# ## The reflection
#
# At $w = e_1$ no reflection is needed. For any other point, let $v = w - e_1$. Householder's
# reflection, in the mirror that is perpendicular to $v$, is
#
# $$H = I - \frac{2 v v^\top}{\|v\|^2}.$$
#
# **Lemma.** $H$ is symmetric, $H^2 = I$, and $H$ swaps $w$ and $e_1$.
#
# **Proof.** The matrix $P = v v^\top / \|v\|^2$ is symmetric, and $P^2 = P$. So $H = I - 2P$ is
# symmetric, and $H^2 = I - 4P + 4P^2 = I$. Both $w$ and $e_1$ have length 1, so
#
# $$\|v\|^2 = 2 - 2 w_1, \qquad \langle v, w \rangle = 1 - w_1 = \frac{\|v\|^2}{2}.$$
#
# Hence $Hw = w - v = e_1$. Applying $H$ again gives $He_1 = w$. ∎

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


# %% [markdown]
# Here it is in three dimensions. The mirror takes the point, with its tangent plane, to the pole.

# %%
w, pole = mc.Sphere().projx(torch.tensor([0.1, 1.0, 0.0])), torch.eye(3)[0]
h, u = reflection(w), mc.Sphere().proju(w, torch.tensor([-0.6, 0.0, -0.25]))
torch.testing.assert_close(h @ w, pole)


def upright(points: Tensor) -> Tensor:
    """Return coordinates for the plot, in which the first axis points up."""
    return points.roll(-1, -1).movedim(-1, 0)


globe = plt.figure(figsize=(5.5, 5), layout="constrained").add_subplot(
    projection="3d", computed_zorder=False
)
a, b = torch.meshgrid(
    torch.linspace(0, 2 * torch.pi, 25), torch.linspace(0, torch.pi, 13), indexing="ij"
)
globe.plot_wireframe(a.cos() * b.sin(), a.sin() * b.sin(), b.cos(), color="0.85", lw=0.5)
square = torch.tensor([[[-1.0, -1], [-1, 1]], [[1, -1], [1, 1]]])
mirror = square @ torch.stack([(w + pole) / (w + pole).norm(), torch.eye(3)[2]])
globe.plot_surface(*upright(1.25 * mirror), color="C2", alpha=0.2, shade=False, label="the mirror")
at_pole = pole + 0.6 * square @ torch.eye(3)[1:]
for point, plane, arrow, color, names in (
    (w, at_pole @ h, u, "C0", ("w", "u⊥")),
    (pole, at_pole, h @ u, "C1", ("e₁ = Hw", "Hu⊥")),
):
    globe.plot_surface(
        *upright(plane), color=color, alpha=0.25, shade=False, label=f"tangent plane at {names[0]}"
    )
    globe.quiver(*upright(point), *upright(arrow), color=color, arrow_length_ratio=0.2)
    globe.text(*upright(1.08 * point), names[0])
    globe.text(*upright(point + 1.3 * arrow), names[1], ha="center")
globe.plot(*upright(torch.stack([w, pole])), "k:o", markersize=4, label="v = w − e₁")
globe.view_init(14, -72)
globe.set(xlim=(-1.2, 1.2), ylim=(-1.2, 1.2), zlim=(-1.2, 1.2))
globe.set_box_aspect((1, 1, 1), zoom=1.3)
globe.axis("off")
globe.figure.legend(loc="outside lower center", ncols=2, frameon=False)
plt.show()

# %% [markdown]
# ## The mask
#
# For the tangent parts $u^\perp$ and $g^\perp$ of an update and a gradient, let $a = Hu^\perp$ and
# $b = Hg^\perp$. Set $M_i = 1$ where $a_i b_i > 0$, and step along $-d$, for
# $d = \alpha H (M \odot a)$ with $\alpha > 0$.
#
# **Proposition.** $d$ is tangent, with no further projection. It descends unless the mask is empty.
#
# **Proof.** By the lemma, $a_1 = \langle e_1, Hu^\perp \rangle = \langle w, u^\perp \rangle = 0$,
# and no mask changes a zero. So $\langle w, d \rangle = \alpha \langle e_1, M \odot a \rangle = 0$.
# The slope is $\langle g^\perp, d \rangle = \alpha \sum_i M_i a_i b_i$, a sum of positive terms,
# and [theorem 2](2_descent.py) goes on as before. ∎

# %%
w = mc.Sphere().random(8)
h = reflection(w)
check(mc.Sphere(), w, lambda v: h @ v, lambda v: h @ v)

# %% [markdown]
# ## Stiefel
#
# A point is an $n \times p$ matrix $X$ with $X^\top X = I$. The $p$ reflections of its QR
# factorization make an orthogonal $Q$ whose first columns are $X$, up to signs that change no
# product.
#
# **Proposition.** For a tangent update $U$ and a tangent gradient $G$, keep the entries of
# $Q^\top U$ that have the sign of those of $Q^\top G$. Then $Q$ times the result is tangent, and
# descends unless it is zero.
#
# **Proof.** $U$ is tangent when $\Omega = X^\top U$ is skew. So $Q^\top U$
# has $\Omega$ on top, and below it a block that is free. Entries $(i, j)$ and $(j, i)$ of $\Omega$
# change sign together, in the update and in the gradient alike. Their products are equal, so the
# mask keeps both or neither, and $\Omega$ stays skew. $Q$ keeps inner products, which gives descent
# as before. On Grassmann, $\Omega$ is zero. ∎

# %%
x = mc.Stiefel().random(8, 4)
q = torch.cat([x, torch.linalg.qr(x, mode="complete").Q[:, 4:]], 1)
check(mc.Stiefel(), x, lambda v: q.T @ v, lambda v: q @ v)

# %% [markdown]
# ## The spectral sphere
#
# Where the largest singular value is simple, the one normal direction is $a b^\top$, from its left
# and right singular vectors. Let $H_a$ swap $a$ with $e_1$, and $H_b$ swap $b$ with $e_1$.
#
# **Proposition.** Mask $H_a U H_b$ by the signs of $H_a G H_b$, and reflect back. The result is
# tangent, and descends unless it is zero.
#
# **Proof.** Entry $(1, 1)$ of $H_a U H_b$ is $a^\top U b$, which is zero exactly when $U$ is
# tangent. A mask leaves it zero. The reflections keep inner products, which gives descent. ∎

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
