# %% [markdown]
# # Max-cut, with a certificate
#
# Solve the semidefinite relaxation of max-cut at the least rank that can be certified.
#
# The relaxation maximises ⟨L, X⟩ / 4 over X ⪰ 0 with a unit diagonal, where L is the Laplacian.
# Burer and Monteiro write X = YYᵀ, with unit rows in Y. With y = diag(LX), any feasible matrix has
# a value of at most (Σy − n·λ) / 4, where λ ≤ 0 is the least eigenvalue of Diag(y) − L. So λ = 0
# proves that X is optimal. Otherwise its eigenvector, as a new column, is a direction of ascent.

# %%
import matplotlib.pyplot as plt
import torch

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)

n = 100
edges = (torch.rand(n, n) < 0.1).triu(1).double()
laplacian = torch.diag((edges + edges.T).sum(1)) - edges - edges.T


def cut(y: torch.Tensor) -> torch.Tensor:
    return (y * (laplacian @ y)).sum((-2, -1)) / 4


y, values, bounds = torch.randn(n, 2), [], []
while True:
    result = mc.minimize(lambda y: -cut(y), y, mc.Sphere())
    assert result.success
    y = result.x
    eigenvalues, vectors = torch.linalg.eigh(torch.diag((y * (laplacian @ y)).sum(1)) - laplacian)
    values.append(cut(y))
    bounds.append(cut(y) - n * eigenvalues[0] / 4)
    if eigenvalues[0] > -1e-6:
        break
    y = torch.cat([y, 0.1 * vectors[:, :1]], 1)

# Goemans and Williamson cut the vectors by a random hyperplane, which keeps 0.878 on average.
cuts = cut((y @ torch.randn(500, y.shape[1], 1)).sign())
print(f"Certified at rank {y.shape[1]}: {values[-1]:.3f}. The best cut found is {cuts.max():.0f}.")
assert 0.878 * values[-1] < cuts.mean() < cuts.max() <= min(bounds)

plt.figure(figsize=(6, 3.2), layout="constrained")
ranks = range(2, y.shape[1] + 1)
plt.plot(ranks, bounds, "o-", label="the certificate's upper bound")
plt.plot(ranks, values, "o-", label="the value reached")
plt.axhline(cuts.max(), color="gray", linestyle=":", label="the best cut found")
plt.gca().set(xlabel="rank", ylabel="edges cut", xticks=ranks)
plt.legend()
plt.show()
