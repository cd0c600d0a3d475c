# %% [markdown]
# # The north pole of hyperbolic space
#
# On a sphere, the Householder mask carries a tangent vector to the north pole, where the tangent
# space is spanned by coordinate axes, and masks it there. On the hyperboloid that is not a choice
# but a need.
#
# The hyperboloid is the set $\langle x, x \rangle = -1$, under the product
#
# $$\langle a, b \rangle = -a_0 b_0 + a_1 b_1 + \ldots + a_n b_n.$$
#
# Its pole is $(1, 0, \ldots, 0)$. At a distance $r$ from the pole, a tangent vector of length 1 has
# coordinates as large as $\cosh r$, which nearly cancel in that product. Drop one, and they do not.

# %%
import geoopt
import matplotlib.pyplot as plt
import torch

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
lorentz, n, samples = geoopt.Lorentz(), 8, 200
signs = torch.tensor([-1.0] + [1.0] * n)


def product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return (signs * a * b).sum(-1, keepdim=True)


def at_the_pole(count: int) -> torch.Tensor:
    """Return random tangent vectors of length 1, whose first coordinate is therefore zero."""
    return torch.nn.functional.pad(mc.Sphere().projx(torch.randn(count, n)), (1, 0))


def carried(v: torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """Move `v` from the pole to `x` by parallel transport, which keeps lengths and angles."""
    return v + product(x, v) / (1 + x[:, :1]) * (x + pole)


pole = torch.eye(n + 1)[0]
headings, updates, gradients = (at_the_pole(samples) for _ in range(3))

# %% [markdown]
# ## Two masks
#
# The first is the ordinary cautious mask. It compares the signs of the update and the gradient in
# the ambient coordinates at x, and projects what is left back to the tangent space. The second is
# this package's. It compares them at the pole, where the metric is the ordinary one, so dropping a
# coordinate can only shorten the step. Both then scale the step by the inverse of the share kept.

# %%
cautious = mc.CautiousManifold(lorentz)
distances = torch.linspace(0, 8, 17)
lengths: dict[str, list[torch.Tensor]] = {"in ambient coordinates": [], "at the pole": []}
for r in distances:
    x = r.cosh() * pole + r.sinh() * headings
    # The Euclidean gradient is the Riemannian one with its first sign turned round.
    u, g = carried(updates, x), signs * carried(gradients, x)
    keep = u * g > 0
    masked = u * keep * (u * g != 0).sum(1, keepdim=True) / keep.sum(1, keepdim=True).clamp_min(1)
    ambient = masked + product(x, masked) * x
    framed = torch.stack([cautious.direction(*row) for row in zip(x, u, g, strict=True)])
    for found, step in zip(lengths.values(), (ambient, framed), strict=True):
        found.append(product(step, step).sqrt().flatten())

ambient, framed = map(torch.stack, lengths.values())
print(f"Median length at r = 8: {ambient[-1].median():.0e}, against {framed[-1].median():.2f}")
assert torch.allclose(ambient[0], framed[0])  # at the pole they are one mask
assert torch.allclose(framed, framed[0])  # and the second is the same everywhere
assert ambient[-1].median() > 1e4

# %% [markdown]
# A step of length l multiplies the coordinates by about exp(l), so a few of the first kind
# overflow. That is why every mask here works in an orthonormal frame, `"ambient"` included.

# %%
plt.figure(figsize=(6, 3.6), layout="constrained")
for label, found in zip(lengths, (ambient, framed), strict=True):
    low, middle, high = found.quantile(torch.tensor([0.25, 0.5, 0.75]), dim=1)
    plt.semilogy(distances, middle, label=f"masked {label}")
    plt.fill_between(distances, low, high, alpha=0.2)
plt.gca().set(xlabel="distance from the pole", ylabel="length of a masked unit step")
plt.legend()
plt.show()
