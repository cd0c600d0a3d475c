# %% [markdown]
# # A registration layer
#
# Teach a network which matches to trust, through a registration that it cannot see into.
#
# Each problem has 30 matched points, of which a third are wrong. A match comes with four features,
# and two of them betray a wrong one. The network turns the features into weights, `least_squares`
# finds the motion, and the only loss is that motion's error.

# %%
import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

import manifold_caution as mc

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)


def problems(count: int) -> tuple[Tensor, ...]:
    truth = mc.RigidMotions().projx(torch.eye(4) + 0.3 * torch.randn(count, 4, 4))
    points = torch.cat([torch.randn(count, 30, 3), torch.ones(count, 30, 1)], 2)
    features = torch.randn(count, 30, 4)
    is_wrong = features[..., 0] + features[..., 1] > 0.6
    noise = torch.where(is_wrong, 1.0, 0.01)[..., None] * torch.randn(count, 30, 3)
    return truth, points, points @ truth[:, :3].mT + noise, features, is_wrong


def misfit(motion: Tensor, points: Tensor, seen: Tensor, weights: Tensor) -> Tensor:
    return weights * (points @ motion[:, :3].mT - seen)


network = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1), nn.Sigmoid())
optimizer, errors = mc.AdamW(network.parameters(), lr=0.05), []
for _ in range(60):
    truth, points, seen, features, is_wrong = problems(32)
    start, weights = torch.eye(4).expand(32, 4, 4), network(features)
    fit = mc.least_squares(
        misfit, start, mc.RigidMotions(), args=(points, seen, weights), batch=True
    )
    error = (fit.x - truth).norm(dim=(1, 2))[fit.success].mean()
    optimizer.zero_grad()
    error.log().backward()
    optimizer.step()
    errors.append(error.item())

print(f"The motions' error fell from {errors[0]:.3f} to {errors[-1]:.3f}")
assert errors[-1] < errors[0] / 10

figure, (training, learned) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
training.semilogy(errors)
training.set(xlabel="step", ylabel="error of the motion")
for label, chosen in (("right matches", ~is_wrong), ("wrong matches", is_wrong)):
    learned.hist(weights[chosen, 0].detach(), torch.linspace(0, 1, 21), alpha=0.7, label=label)
learned.set(xlabel="learned weight", ylabel="matches")
learned.legend()
plt.show()
