# %% [markdown]
# # A network with orthogonal and unit-norm weights
#
# `constrain` puts a layer's weight on a manifold, and an optimizer of this package keeps it there.
# The model's code and the keys of its state dict do not change.

# %%
import io

import matplotlib.pyplot as plt
import torch
from sklearn.datasets import load_digits
from torch import nn

import manifold_caution as mc

images, labels = map(torch.as_tensor, load_digits(return_X_y=True))
images = images.float() / 16


def build(seed: int, constrained: bool = True) -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Linear(64, 48), nn.ReLU(), nn.Linear(48, 48), nn.ReLU(), nn.Linear(48, 10)
    )
    if constrained:
        mc.constrain(model[0], "weight", mc.Sphere())  # each row has norm 1
        mc.constrain(model[2], "weight", mc.Stiefel())  # an orthogonal matrix
    return model, mc.AdamW(model.parameters(), lr=1e-2)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: range) -> list[float]:
    losses = []
    for step in steps:
        rows = torch.randint(1500, (64,), generator=torch.Generator().manual_seed(step))
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(images[rows]), labels[rows])
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


# %% [markdown]
# A checkpoint is torch's usual pair of state dicts. We save one half-way, and carry on.

# %%
model, optimizer = build(seed=0)
losses, file = train(model, optimizer, range(150)), io.BytesIO()
torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, file)
losses += train(model, optimizer, range(150, 300))

accuracy = (model(images[1500:]).argmax(1) == labels[1500:]).float().mean()
print(f"accuracy {accuracy:.1%}, kept {optimizer.kept_share:.0%}, off by {mc.violations(model)}")
assert accuracy > 0.88
assert max(mc.violations(model).values()) < 1e-5

# %% [markdown]
# To resume, build the model with its constraints, which a state dict does not hold, and load. The
# run then repeats the first one bit for bit.

# %%
file.seek(0)
saved, (resumed, resumed_optimizer) = torch.load(file, weights_only=True), build(seed=1)
resumed.load_state_dict(saved["model"])
resumed_optimizer.load_state_dict(saved["optimizer"])
resumed_losses = train(resumed, resumed_optimizer, range(150, 300))
assert resumed_losses == losses[150:]

# %%
free, free_optimizer = build(seed=0, constrained=False)
train(free, free_optimizer, range(300))
figure, (curve, norms, spectrum) = plt.subplots(1, 3, figsize=(11, 3.2), layout="constrained")
curve.semilogy(losses, lw=2.5, label="one run")
curve.semilogy(range(150, 300), resumed_losses, lw=0.8, label="resumed at step 150")
curve.set(xlabel="step", title="Training loss")
for name, network in (("constrained", model), ("free", free)):
    norms.plot(network[0].weight.detach().norm(dim=1).sort(descending=True).values, ".", label=name)
    spectrum.plot(torch.linalg.svdvals(network[2].weight.detach()), ".", label=name)
norms.set(xlabel="row, sorted", title="Row norms of the first layer")
spectrum.set(xlabel="index", title="Singular values of the second")
for panel in (curve, norms, spectrum):
    panel.legend()
plt.show()
