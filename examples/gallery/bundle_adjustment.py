# %% [markdown]
# # Bundle adjustment, with error ellipses
#
# Find cameras and points from their pixels, and draw how well each point is known.
#
# The cameras stand close together, so a point's depth is far less certain than its bearing. Priors
# on the first and the last camera fix the frame and the scale, which pixels alone leave free.

# %%
import matplotlib.pyplot as plt
import torch
from torch import Tensor

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)

motions, focal = mc.RigidMotions(), 200.0
cameras = torch.eye(4).repeat(6, 1, 1)
cameras[:, 0, 3] = torch.linspace(-1.5, 1.5, 6)
truth = torch.tensor([-6.0, -2, 5]) + torch.tensor([12.0, 4, 10]) * torch.rand(40, 3)


def pixels(cameras: Tensor, points: Tensor) -> Tensor:
    rays = (points - cameras[:, None, :3, 3]) @ cameras[:, :3, :3]
    return focal * rays[..., :2] / rays[..., 2:]


seen = pixels(cameras, truth) + torch.randn(6, 40, 2)


def residuals(x: dict[str, Tensor]) -> tuple[Tensor, Tensor]:
    """Each is over its standard deviation: a pixel, and 1e-4 for the two known cameras."""
    return pixels(x["cameras"], x["points"]) - seen, 1e4 * (x["cameras"] - cameras)[[0, -1]]


start = {"cameras": cameras + 0.02 * torch.randn(6, 4, 4), "points": truth + torch.randn(40, 3)}
fit = mc.least_squares(residuals, start, {"cameras": motions, "points": mc.Euclidean()})
covariances = torch.stack([fit.covariance("points", k, scaled=False) for k in range(40)])

misses = (fit.x["points"] - truth)[..., None]
distances = (misses.mT @ torch.linalg.solve(covariances, misses)).flatten()
print(f"The 95% ellipsoids hold {(distances < 7.81).sum()} of the 40 true points")
assert fit.success
assert (distances < 7.81).sum() >= 34

plt.figure(figsize=(6, 6), layout="constrained")
angles = torch.linspace(0, 2 * torch.pi, 60)
circle = 5.99**0.5 * torch.stack([angles.cos(), angles.sin()])
ellipses = fit.x["points"][:, ::2, None] + torch.linalg.cholesky(covariances[:, ::2, ::2]) @ circle
lines = plt.plot(ellipses[:, 0].T, ellipses[:, 1].T, color="C0", linewidth=0.8)
lines[0].set_label("95% ellipses")
plt.plot(*truth[:, ::2].T, ".", color="C3", markersize=3, label="true points")
plt.plot(*fit.x["cameras"][:, ::2, 3].T, "^", color="k", label="cameras")
plt.gca().set(xlabel="across", ylabel="depth", aspect="equal")
plt.legend(loc="lower right")
plt.show()
