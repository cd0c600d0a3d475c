# %% [markdown]
# # Joint diagonalisation
#
# Separate mixed signals, by the rotation that makes all their lagged covariances diagonal.
#
# This is second-order blind identification (Belouchrani et al., 1997). Independent sources are
# uncorrelated at every lag. Once the mixtures are whitened, only a rotation remains to be found.

# %%
import matplotlib.pyplot as plt
import torch

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)

t = torch.linspace(0, 40, 4000)
sources = torch.stack([(7 * t).sin(), (2.9 * t).sin().sign(), 1.7 * t % 1 * 2 - 1])
mixtures = torch.randn(3, 3) @ sources

centred = mixtures - mixtures.mean(1, keepdim=True)
white = torch.linalg.solve(torch.linalg.cholesky(mixtures.cov()), centred)
lagged = torch.stack([white[:, lag:] @ white[:, :-lag].T / len(t) for lag in range(1, 60, 4)])
lagged, off_diagonal = lagged + lagged.mT, 1 - torch.eye(3)

result = mc.least_squares(lambda q: q.T @ lagged @ q * off_diagonal, torch.eye(3), mc.Rotations())

# The sources come back in any order, and with any sign and scale.
separated = result.x.T @ white
correlations = torch.cat([sources, separated]).corrcoef()[:3, 3:].abs().amax(1)
print(f"Least correlation with a source: {correlations.min():.4f}")
assert result.success
assert correlations.min() > 0.999

figure, panels = plt.subplots(3, 2, figsize=(8, 3.2), layout="constrained", sharex=True)
for column, title, signals in zip(
    panels.T, ("Mixed", "Separated"), (mixtures, separated), strict=True
):
    column[0].set_title(title)
    column[-1].set_xlabel("time")
    for panel, signal in zip(column, signals, strict=True):
        panel.plot(t[:600], signal[:600])
        panel.set_yticks([])
plt.show()
