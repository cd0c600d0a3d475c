# %% [markdown]
# # Sparse PCA
#
# Find a sparse principal component, by splitting the kink of its ℓ1 penalty.
#
# The cost −xᵀAx + λ‖x‖₁ has a kink wherever an entry is zero, which is where its minimum lies. With
# x = p − n and p, n ≥ 0, the penalty is λ·Σ(p + n). That is smooth, and the zeros are exact.

# %%
import matplotlib.pyplot as plt
import torch
from torch import Tensor

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)

truth = torch.zeros(60)
truth[5:60:10] = torch.tensor([1.0, -1, 1, 1, -1, 1]) / 6**0.5
samples = torch.randn(80, 60) + 2 * torch.randn(80, 1) * truth
a, penalty = samples.T.cov(), 1.2
plain = torch.linalg.eigh(a).eigenvectors[:, -1]
plain *= (plain @ truth).sign()


def cost(parts: Tensor) -> Tensor:
    x = parts[0] - parts[1]
    return penalty * parts.sum() - x @ a @ x


unit_norm = {"type": "eq", "fun": lambda parts: (parts[0] - parts[1]).square().sum() - 1}
result = mc.minimize(cost, torch.stack([plain, -plain]).relu(), mc.Box(0), constraints=unit_norm)
sparse = result.x[0] - result.x[1]

errors = (plain - truth).norm(), (sparse - truth).norm()
print(f"{sparse.count_nonzero()} entries are not zero.")
print(f"The error falls from {errors[0]:.2f} to {errors[1]:.2f}.")
assert result.success
assert sparse.count_nonzero() < 15
assert errors[1] < errors[0] / 1.5

plt.figure(figsize=(7, 3.2), layout="constrained")
plt.bar(range(60), truth, color="0.85", label="truth")
plt.plot(plain, "x", markersize=4, label="ordinary PCA")
plt.plot(sparse, ".", label="sparse PCA")
plt.gca().set(xlabel="entry", ylabel="loading")
plt.legend(loc="upper center", bbox_to_anchor=(0.5, 1.15), ncols=3, frameon=False)
plt.show()
