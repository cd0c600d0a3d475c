# %% [markdown]
# # Matrix completion
#
# Fill in a matrix of rank 3 from 15% of its entries.

# %%
import matplotlib.pyplot as plt
import torch

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)

rows, columns, rank, share = 120, 160, 3, 0.15
left, right = (torch.randn(n, rank).cumsum(0) for n in (rows, columns))
truth = torch.linalg.qr(left).Q @ torch.linalg.qr(right).Q.T
seen = torch.rand(rows, columns) < share
i, j = seen.nonzero().T
values = truth[i, j]


def cost(factors: tuple) -> torch.Tensor:
    left, right = factors
    return ((left[i] * right[j]).sum(1) - values).square().sum()


# With zeros for the rest and scaled up, the entries seen have the true matrix as their mean.
u, s, vh = torch.linalg.svd(truth * seen / share)
result = mc.minimize(cost, (u[:, :rank] * s[:rank], vh[:rank].T), mc.FixedRank())

completed = result.x[0] @ result.x[1].T
error = (completed - truth)[~seen].norm() / truth[~seen].norm()
print(f"Relative error of the hidden entries: {error:.0e}")
assert result.success
assert error < 1e-6

figure, panels = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
images = {"The entries seen": truth.where(seen, torch.nan), "Completed": completed}
for panel, (title, image) in zip(panels, images.items(), strict=True):
    panel.imshow(image, cmap="viridis", vmin=truth.min(), vmax=truth.max(), interpolation="none")
    panel.set(title=title, xticks=[], yticks=[])
plt.show()
