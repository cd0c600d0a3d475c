# %% [markdown]
# # A transformer on spectral spheres
#
# Teach a small transformer to sort digits, with Muon on spectral spheres.
#
# Each hidden matrix keeps a largest singular value of 1, so none can amplify its input. Muon hands
# the embeddings, the biases and the normalisation to AdamW.

# %%
import matplotlib.pyplot as plt
import torch
from torch import Tensor, nn

import manifold_caution as mc

torch.manual_seed(0)

length, width, steps = 6, 32, 400


class Sorter(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.digits, self.places = nn.Embedding(10, width), nn.Embedding(length, width)
        layers = (nn.TransformerEncoderLayer(width, 4, 64, 0, batch_first=True) for _ in range(2))
        self.blocks, self.output = nn.Sequential(*layers), nn.Linear(width, 10)

    def forward(self, digits: Tensor) -> Tensor:
        return self.output(self.blocks(self.digits(digits) + self.places.weight))


model = Sorter()
mc.constrain(model, ["*.out_proj.weight", "*.linear?.weight"], mc.SpectralSphere())
mc.constrain(model, "*.in_proj_weight", mc.SpectralSphere(), view=lambda w: w.view(3, -1, width))
hidden = [model.get_parameter(name) for name in mc.constraints(model)]
optimizer = mc.Muon(model, lr=0.05, adamw_lr=0.01)
schedule, losses = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps), []
for _ in range(steps):
    digits = torch.randint(10, (64, length))
    loss = nn.functional.cross_entropy(model(digits).mT, digits.sort().values)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    schedule.step()
    losses.append(loss.item())

digits = torch.randint(10, (1000, length))
accuracy = (model(digits).argmax(2) == digits.sort().values).float().mean()
parts = [w.chunk(3) if len(w) == 3 * width else [w] for w in hidden]
spectra = torch.stack([torch.linalg.svdvals(w.detach()) for part in parts for w in part])
print(f"Digits in the right place: {accuracy:.1%}")
assert accuracy > 0.95
assert (spectra[:, 0] - 1).abs().max() < 1e-4

figure, (training, values) = plt.subplots(1, 2, figsize=(8, 3.2), layout="constrained")
training.semilogy(losses)
training.set(xlabel="step", ylabel="loss")
values.plot(range(1, width + 1), spectra.T, color="C0", linewidth=0.8)
values.set(xlabel="index", ylabel="singular value", title="The hidden matrices")
plt.show()
