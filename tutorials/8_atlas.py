# %% [markdown]
# # Atlas's cascade
#
# Atlas splits a run of known length in three. AdaGrad with momentum takes the first fifth, a
# rectified step scaled to the size of the weights the next three, and Nesterov the last.
#
# Every ten steps, one Hessian product estimates the trace of the curvature, and its square root
# limits the length of a step. After each step the loss is computed again on the same batch. If it
# has risen by over 5%, the step is undone and the rate backs off. Both need a closure.

# %%
import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

import manifold_caution as mc

torch.manual_seed(0)
images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
model = nn.Sequential(nn.Linear(64, 32), nn.Tanh(), nn.Linear(32, 10))
mc.constrain(model[0], "weight", mc.Stiefel())
optimizer = mc.Atlas(model.parameters(), total_steps=300)

# %% [markdown]
# To see a rollback, we give step 150 a rate 300 times too large.

# %%
stats, rate = [], optimizer.param_groups[0]["lr"]
for step, rows in enumerate(torch.randint(len(images), (300, 256)), start=1):

    def closure(rows: torch.Tensor = rows) -> torch.Tensor:
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[rows].float() / 16), labels[rows])
        loss.backward()
        return loss

    optimizer.param_groups[0]["lr"] = 300 * rate if step == 150 else rate
    before = model[0].weight.detach().clone()
    optimizer.step(closure)
    stats.append(optimizer.stats)
    if step == 150:
        print(optimizer.stats)
        assert optimizer.stats.clamp < 1  # the radius shortened the step
        assert optimizer.stats.rolled_back  # it was still too long
        assert torch.equal(model[0].weight, before)

assert [stats[step - 1].phase for step in (59, 60, 239, 240)] == [1, 2, 2, 3]
assert stats[-1].loss < stats[0].loss / 20
assert mc.violations(model)["0.weight"] < 1e-5

# %%
optimizer.plot(stats)
plt.show()
