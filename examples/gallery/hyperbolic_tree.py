# %% [markdown]
# # A tree in hyperbolic space
#
# Embed a binary tree in the Poincaré disc, and in the flat plane for comparison.
#
# A tree has exponentially many nodes within a distance of its root. The hyperbolic plane has the
# room for them, and the flat one has not.

# %%
import geoopt
import matplotlib.pyplot as plt
import torch
from scipy.sparse.csgraph import shortest_path

import manifold_caution as mc

torch.set_default_dtype(torch.float64)

n, edge = 31, 1.2
nodes = torch.arange(n)
parents, depths = (nodes[1:] - 1) // 2, (nodes + 1).log2().floor()
adjacency = torch.zeros(n, n).index_put_((nodes[1:], parents), torch.tensor(edge))
i, j = torch.combinations(nodes).T
lengths = torch.tensor(shortest_path(adjacency.numpy(), directed=False))[i, j]

# Each level starts on a circle, in order, so that no branches cross. In the disc, a circle's
# length doubles with each log 2 ≈ 0.7 of its radius, as the number of nodes does with each level.
angles = 2 * torch.pi * (nodes + 1.5 - 2**depths) / 2**depths
layout = 0.7 * depths[:, None] * torch.stack([angles.cos(), angles.sin()], 1)


def embed(space: geoopt.Manifold) -> tuple[torch.Tensor, float]:
    """Return the points, and the root mean square of their distances' relative errors."""
    start = space.expmap(torch.zeros(n, 2), layout / 2)  # the disc's metric doubles its lengths
    result = mc.minimize(
        lambda x: (space.dist(x[i], x[j]) / lengths - 1).square().mean(), start, space
    )
    assert result.success
    return result.x, result.fun**0.5


found = {"Poincaré disc": embed(geoopt.PoincareBall()), "Plane": embed(geoopt.Euclidean(1))}
print({name: round(float(error), 3) for name, (_, error) in found.items()})
assert found["Poincaré disc"][1] < found["Plane"][1] / 2

figure, panels = plt.subplots(1, 2, figsize=(8, 4), layout="constrained")
for panel, (name, (x, error)) in zip(panels, found.items(), strict=True):
    panel.plot(*torch.stack([x[1:], x[parents]]).permute(2, 0, 1), ".-", color="C0", linewidth=0.8)
    panel.set(title=f"{name}: distances err by {error:.0%}", aspect="equal")
    panel.axis("off")
panels[0].add_patch(plt.Circle((0, 0), 1, fill=False, color="gray"))
panels[0].set(xlim=(-1.05, 1.05), ylim=(-1.05, 1.05))
plt.show()
