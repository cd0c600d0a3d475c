# %% [markdown]
# # Rotation synchronisation
#
# Recover rotations Rᵢ from noisy measurements of RᵢᵀRⱼ, by least squares.
#
# Turning them all together changes no measurement, so the answer is aligned before it is compared.

# %%
import matplotlib.pyplot as plt
import torch

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)

count, noise, rotations = 60, 0.1, mc.Rotations()
truth = rotations.random(count, 3, 3).data
pairs = torch.combinations(torch.arange(count))
i, j = pairs[torch.rand(len(pairs)) < 0.25].T
measured = rotations.projx(truth[i].mT @ truth[j] + noise * torch.randn(len(i), 3, 3))

start = torch.eye(3).repeat(count, 1, 1)
result = mc.least_squares(lambda r: r[i].mT @ r[j] - measured, start, rotations)


def degrees(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """Return the angle of each rotation aᵀb, whose trace is 1 + 2·cos(angle)."""
    return (((a * b).sum((1, 2)) - 1) / 2).clamp(-1, 1).acos().rad2deg()


aligned = rotations.projx((truth @ result.x.mT).sum(0)) @ result.x
errors, noises = degrees(aligned, truth), degrees(measured, truth[i].mT @ truth[j])
print(f"Mean error: {errors.mean():.1f}°, from measurements that err by {noises.mean():.1f}°")
assert result.success
assert errors.mean() < noises.mean() / 3  # each has about 15 measurements, and √15 is nearly 4

plt.figure(figsize=(6, 3.2), layout="constrained")
for label, angles in (("measurements", noises), ("recovered rotations", errors)):
    plt.hist(angles, torch.arange(0, 18, 0.5), density=True, alpha=0.7, label=label)
plt.gca().set(xlabel="error in degrees", ylabel="density")
plt.legend()
plt.show()
