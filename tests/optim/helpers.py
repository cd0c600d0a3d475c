import copy
import io

import geoopt
import torch
from torch import nn

import manifold_caution as mc


def wrapped(kind, **options):
    return lambda params: mc.Cautious(kind(params, **options))


OPTIMIZERS = {
    "AdamW": lambda params: mc.AdamW(params, lr=1e-2),
    "AdamP": lambda params: mc.AdamP(params, lr=1e-2, weight_decay=0.1, nesterov=True),
    "SGDP": lambda params: mc.SGDP(params, lr=1e-2, momentum=0.9, keep_norm=True),
    "Cautious": wrapped(torch.optim.AdamW, lr=1e-2),
    "Atlas": lambda params: mc.Atlas(params, total_steps=100, probe_every=3, lookahead=True),
}


def muon_and_adamw(params):
    params = list(params)
    matrices, others = ([p for p in params if (p.ndim == 2) == wanted] for wanted in (True, False))
    return mc.Cautious([torch.optim.Muon(matrices, lr=1e-2), torch.optim.AdamW(others, lr=1e-2)])


def on(manifold, *shape, dtype=torch.float64):
    return geoopt.ManifoldParameter(manifold.random(*shape, dtype=dtype))


def network(dtype=torch.float32, seed=0):
    """A model with a weight on each main manifold, a scale-invariant one, and plain ones."""
    torch.manual_seed(seed)
    model = nn.Sequential(
        *(nn.Linear(6, 7), nn.Tanh(), nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 5)),
        *(nn.Linear(5, 9, bias=False), nn.LayerNorm(9), nn.Linear(9, 1)),
    ).to(dtype)
    for index, manifold in ((0, mc.Stiefel()), (2, mc.Sphere()), (4, mc.SpectralSphere())):
        mc.constrain(model[index], "weight", manifold)
    return model


def batch(step, size=8, dtype=torch.float32):
    x = torch.randn(size, 6, generator=torch.Generator().manual_seed(step))
    return x.to(dtype), (x[:, :1] - x[:, 1:2]).tanh().to(dtype)


def train(model, optimizer, steps, rows=slice(None)):
    """Take one step on the batch of each number in `steps`, and return the losses."""
    dtype, losses = next(model.parameters()).dtype, []
    for step in steps:
        x, y = batch(step, dtype=dtype)

        def closure(x=x, y=y):
            optimizer.zero_grad()
            loss = (model(x[rows]) - y[rows]).square().mean()
            loss.backward()
            return loss

        losses.append(optimizer.step(closure).item())
    return losses


def descend(optimizer, cost, steps, schedule=None):
    for _ in range(steps):
        optimizer.zero_grad()
        cost().backward()
        optimizer.step()
        if schedule:
            schedule.step()


def through_a_file(value, weights_only=True):
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return torch.load(buffer, weights_only=weights_only)


def snapshot(model, optimizer):
    return copy.deepcopy((model.state_dict(), optimizer.state_dict()["state"]))


def assert_identical(a, b):
    torch.testing.assert_close(a, b, rtol=0, atol=0)
