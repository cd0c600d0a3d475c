# %% [markdown]
# # A Karcher mean
#
# Average covariance matrices, by the least sum of squared geodesic distances.
#
# The arithmetic mean of thin ellipses swells. The determinant of the Karcher mean is the geometric
# mean of theirs, and inverting them all inverts it.

# %%
import matplotlib.pyplot as plt
import torch

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)

positive = mc.PositiveDefinite()
angles = 0.6 + 0.5 * torch.randn(8, 1, 1)
turns = torch.linalg.matrix_exp(angles * torch.tensor([[0, -1], [1, 0]]))
data = turns * (torch.tensor([4, 0.1]) * (0.3 * torch.randn(8, 1, 2)).exp()) @ turns.mT


def karcher_mean(matrices: torch.Tensor) -> torch.Tensor:
    result = mc.minimize(lambda x: positive.dist2(x, matrices).sum(), matrices[0], positive)
    assert result.success
    return result.x


mean = karcher_mean(data)
print(f"Determinants: Karcher {mean.det():.2f}, arithmetic {data.mean(0).det():.2f}")
assert torch.isclose(mean.logdet(), data.logdet().mean())
assert torch.allclose(karcher_mean(data.inverse()), mean.inverse())

plt.figure(figsize=(6, 3.6), layout="constrained")
phase = torch.linspace(0, 2 * torch.pi, 200)
circle = torch.stack([phase.cos(), phase.sin()])
for matrix in data:
    plt.plot(*torch.linalg.cholesky(matrix) @ circle, color="0.8")
for label, matrix in (("Karcher mean", mean), ("arithmetic mean", data.mean(0))):
    plt.plot(*torch.linalg.cholesky(matrix) @ circle, linewidth=2.5, label=label)
plt.gca().set_aspect("equal")
plt.gcf().legend(loc="outside right center")
plt.show()
