# %% [markdown]
# # A pose graph
#
# A robot drives four laps of a figure of eight. At each step it measures how it has turned and
# moved, with some noise. Now and then it also recognises a place from the last lap, and measures
# its pose from there. Each measurement is an edge i → j of a graph whose nodes are the poses.

# %%
import matplotlib.pyplot as plt
import torch

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)


def rotations(angles: torch.Tensor) -> torch.Tensor:
    return torch.linalg.matrix_exp(angles[:, None, None] * torch.tensor([[0, -1], [1, 0]]))


n, lap = 400, 100
phase = torch.arange(n) * 2 * torch.pi / lap
path = torch.stack([2 * phase.sin(), (2 * phase).sin()], 1) * torch.linspace(4, 5, n)[:, None]
heading = torch.atan2((2 * phase).cos(), phase.cos())

i = torch.cat([torch.arange(n - 1), torch.arange(0, n - lap, 5)])
j = i + torch.where(torch.arange(len(i)) < n - 1, 1, lap)
turns = rotations(heading[j] - heading[i] + 0.02 * torch.randn(len(i)))
shifts = rotations(heading[i]).mT @ (path[j] - path[i])[..., None] + 0.02 * torch.randn(
    len(i), 2, 1
)

# %% [markdown]
# ## Solving it
#
# Chaining the steps gives a start, which drifts. The residuals say how far each edge is from its
# measurement, as seen from its first pose. Nothing declares which poses an edge joins, and no pose
# is fixed: the solver finds the first, and does not need the second.

# %%
r, t = [rotations(heading)[0]], [path[0, :, None]]
for k in range(n - 1):
    t.append(t[k] + r[k] @ shifts[k])
    r.append(r[k] @ turns[k])
start = torch.stack(r), torch.stack(t)


def residuals(poses: tuple) -> tuple:
    r, t = poses
    return r[i].mT @ r[j] - turns, r[i].mT @ (t[j] - t[i]) - shifts


result = mc.least_squares(residuals, start, (mc.Rotations(), mc.Euclidean()))
print(result)
assert result.success

# %% [markdown]
# ## A false loop closure
#
# Suppose that the robot mistakes three places for others. Squares let those edges fold the map.
# A robust loss lets them go.

# %%
j[[-10, -30, -50]] -= 30
folded = mc.least_squares(residuals, start, (mc.Rotations(), mc.Euclidean()))
robust = mc.least_squares(
    residuals, start, (mc.Rotations(), mc.Euclidean()), loss="arctan", f_scale=0.1
)

# %% [markdown]
# A map is known only up to a rigid motion, so each is drawn after the one that best fits the truth.

# %%
maps = {
    "The start": start[1],
    "Least squares": result.x[1],
    "With false closures": folded.x[1],
    "The same, with a robust loss": robust.x[1],
}
figure, panels = plt.subplots(
    1, 4, figsize=(12, 2.6), layout="constrained", sharex=True, sharey=True
)
errors = []
for panel, (title, positions) in zip(panels, maps.items(), strict=True):
    centred = positions[..., 0] - positions[..., 0].mean(0)
    fitted = centred @ mc.Rotations().projx(centred.T @ path) + path.mean(0)
    errors.append((fitted - path).norm(dim=1).mean())
    panel.plot(*path.T, color="0.8", linewidth=3, label="truth")
    panel.plot(*fitted.T, linewidth=1, label="map")
    panel.set(title=f"{title}\nmean error {errors[-1]:.2f}", aspect="equal")
figure.legend(*panel.get_legend_handles_labels(), loc="outside right center")
assert max(errors[1], errors[3]) < min(errors[0], errors[2]) / 3
plt.show()
