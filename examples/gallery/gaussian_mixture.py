# %% [markdown]
# # A Gaussian mixture
#
# Fit a mixture of Gaussians by maximum likelihood, on a product of three geometries.
#
# The weights are the squares of a unit vector's entries, so they are positive and sum to 1. The
# answer is checked against expectation–maximisation, which has the same fixed points.

# %%
import matplotlib.pyplot as plt
import torch
from sklearn.mixture import GaussianMixture

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)

centres = torch.tensor([[-3.0, 0], [0, 2], [3, -1]])
shapes = torch.tensor([[[1.0, 0.8], [0, 0.5]], [[1.2, 0], [0, 0.4]], [[0.5, -0.6], [0, 1]]])
labels = torch.multinomial(torch.tensor([0.5, 0.3, 0.2]), 900, replacement=True)
points = centres[labels] + (torch.randn(900, 1, 2) @ shapes[labels])[:, 0]


def densities(x: dict) -> torch.Tensor:
    """Return each component's weight times its density, at each point."""
    offsets = points[:, None] - x["means"]
    squares = torch.einsum("nka,kab,nkb->nk", offsets, x["covariances"].inverse(), offsets)
    return x["roots"] ** 2 * (-squares / 2).exp() / (2 * torch.pi * x["covariances"].det().sqrt())


manifolds = {"roots": mc.Sphere(), "means": mc.Euclidean(), "covariances": mc.PositiveDefinite()}
start = {
    "roots": torch.ones(3) / 3**0.5,
    "means": torch.tensor([[-2.0, 0], [0, 0], [2, 0]]),
    "covariances": torch.eye(2).repeat(3, 1, 1),
}
result = mc.minimize(lambda x: -densities(x).sum(1).log().mean(), start, manifolds)

peer = GaussianMixture(3, tol=1e-12, reg_covar=0, max_iter=1000, means_init=start["means"].numpy())
best = peer.set_params(random_state=0).fit(points.numpy()).score(points.numpy())
print(f"Mean log-likelihood: {-result.fun:.9f}, and {best:.9f} by expectation–maximisation")
assert result.success
assert abs(result.fun + best) < 1e-8

plt.figure(figsize=(6, 3.6), layout="constrained")
plt.scatter(*points.T, s=5, c=[f"C{k}" for k in densities(result.x).argmax(1)])
phase = torch.linspace(0, 2 * torch.pi, 200)
circle = torch.stack([phase.cos(), phase.sin()])
for mean, covariance in zip(result.x["means"], result.x["covariances"], strict=True):
    plt.plot(*mean[:, None] + 2 * torch.linalg.cholesky(covariance) @ circle, color="black")
plt.gca().set(aspect="equal", title="The components, at two standard deviations")
plt.show()
