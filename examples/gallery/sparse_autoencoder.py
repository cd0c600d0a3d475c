# %% [markdown]
# # A sparse autoencoder
#
# Find 48 hidden features in 24 dimensions, with a sparse autoencoder.
#
# Without a constraint, the penalty on the codes could be dodged by shrinking them and growing the
# decoder. So each column of the decoder, which is one feature, is held on the unit sphere.

# %%
import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

import manifold_caution as mc

torch.manual_seed(0)

features = nn.functional.normalize(torch.randn(48, 24), dim=1)
encoder, decoder = nn.Linear(24, 96), nn.Linear(96, 24, bias=False)
mc.constrain(decoder, "weight", mc.Sphere(), view=lambda w: w.T)


def matches() -> Tensor:
    """Return each hidden feature's cosine with the nearest column of the decoder."""
    return (features @ decoder.weight.detach()).amax(1).sort().values


before, steps = matches(), 1500
optimizer = mc.AdamW([*encoder.parameters(), decoder.weight], lr=1e-2, weight_decay=0)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
for _ in range(steps):
    x = (torch.rand(256, 48) * (torch.rand(256, 48) < 0.04)) @ features
    codes = encoder(x).relu()
    loss = (decoder(codes) - x).square().sum(1).mean() + 0.2 * codes.sum(1).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()

print(f"Median cosine with the nearest column: {matches().median():.3f}")
assert (matches() > 0.95).float().mean() > 0.9
assert torch.allclose(decoder.weight.norm(dim=0), torch.ones(96))

plt.figure(figsize=(6, 3.2), layout="constrained")
plt.plot(matches(), ".", label="trained")
plt.plot(before, ".", label="at the start")
plt.gca().set(xlabel="hidden feature, sorted", ylabel="cosine with the nearest column")
plt.legend()
plt.show()
