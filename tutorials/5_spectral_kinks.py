# %% [markdown]
# # The spectral sphere and its kinks
#
# The spectral sphere holds the matrices whose largest singular value is 1. Its diagonal 2 × 2
# matrices form a square, and a square has corners: the points where σ₁ = σ₂. A corner has no
# tangent space, only a cone of directions that stay on the set.
#
# Optima like corners. The nearest point to a matrix cuts all its singular values above 1 down to
# 1, which ties them. We look for such a point in two ways.
#
# - `"rescale"` removes the one normal q₁v₁ᵀ, steps, and divides by σ₁. At a corner the step raises
#   σ₂, so the division shrinks the whole matrix, and undoes the progress of the small values.
# - `"clip"`, the default, goes to the nearest point, and so can slide along a corner's edge.

# %%
import geoopt
import matplotlib.pyplot as plt
import torch

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
sphere, values = mc.SpectralSphere(), torch.tensor([3, 2.5, 2, 1.5, 0.8, 0.5])
target = mc.Stiefel().random(8, 6) * values @ mc.Stiefel().random(6, 6)
start, best = sphere.projx(torch.randn(8, 6) / 8), (values - 1).clamp_min(0).square().sum()


def cost(w: torch.Tensor) -> torch.Tensor:
    return (w - target).square().sum()


spectra, excess = {}, {}
for retraction in ("rescale", "clip"):
    w = geoopt.ManifoldParameter(start.clone(), mc.CautiousManifold(sphere, retraction=retraction))
    optimizer, spectra[retraction] = mc.Cautious(torch.optim.Adam([w], lr=0.01)), []
    for _ in range(400):
        optimizer.zero_grad()
        cost(w).backward()
        optimizer.step()
        spectra[retraction].append(torch.linalg.svdvals(w.detach()))
    excess[retraction] = (cost(w) / best - 1).item()
    print(f"Adam with {retraction!r} ends {excess[retraction]:.2%} above the optimum.")
assert excess["clip"] < 0.01
assert excess["rescale"] > 5 * excess["clip"]

# %% [markdown]
# So use `"rescale"` only where the default step costs too much. `minimize` takes projected
# steps at kinks, and lands on the tie exactly.

# %%
result = mc.minimize(cost, start, sphere)
print(result)
assert result.success
torch.testing.assert_close(torch.linalg.svdvals(result.x), values.clamp_max(1))

# %%
figure, (square, *runs) = plt.subplots(1, 3, figsize=(11, 3.4), layout="constrained")
square.plot([1, 1, -1, -1, 1], [-1, 1, 1, -1, -1], "k")
square.fill([1, 2.2, 2.2, 1], [1, 1, 2.2, 2.2], color="C1", alpha=0.2, lw=0)
for point in ((1.9, 1.4), (1.3, 2.0), (1.8, 0.2), (-0.4, 1.7), (0.5, -0.2)):
    nearest = sphere.projx(torch.tensor(point).diag()).diag()
    square.annotate("", nearest, point, arrowprops={"arrowstyle": "->", "color": "C0"})
square.set(aspect="equal", xlabel="W₁₁", ylabel="W₂₂", title="A whole region lands on the corner")
for panel, (retraction, spectrum) in zip(runs, spectra.items(), strict=True):
    panel.plot(torch.stack(spectrum), color="C0", lw=1)
    panel.hlines(values.clamp_max(1), 0, 400, color="gray", ls=":")
    panel.set(xlabel="step", ylabel="singular values", ylim=(0, 1.05))
    panel.set_title(f'"{retraction}": {excess[retraction]:.1%} above the optimum')
plt.show()
