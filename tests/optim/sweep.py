"""Every manifold × optimizer × mask, on the problem of recovering a point."""

import geoopt
import torch

import manifold_caution as mc
from tests.zoo import ALL, descending_masks

STEPS = 160
ATLAS_STEPS = 200
"""It spends about one step in six on a rollback."""
UNPROVEN_STEPS = 10
"""Masks that need not descend are only checked for staying on the manifold."""
OPTIMIZERS = {
    "AdamW": lambda p, mask: mc.AdamW(p, 0.1, (0.9, 0.99), weight_decay=0, mask=mask),
    "AdamP": lambda p, mask: mc.AdamP(p, 0.1, (0.9, 0.99), mask=mask),
    "SGDP": lambda p, mask: mc.SGDP(p, 0.02, momentum=0.9, mask=mask),
    "Cautious": lambda p, mask: mc.Cautious(torch.optim.Adam(p, 0.1, (0.9, 0.99)), mask),
    "Atlas": lambda p, mask: mc.Atlas(p, 0.1, ATLAS_STEPS, mask=mask),
}
TABLE = [
    (name, optimizer, mask)
    for name in ALL
    for optimizer in OPTIMIZERS
    for mask in (*descending_masks(name), "ambient", None)
]


def stepped(manifold, point, length):
    """Take a step of this length in the metric, in a random direction."""
    space = manifold.at(point)
    update = torch.zeros_like(point)
    while not update.any():  # at a corner, a direction may be wholly blocked
        update = space.project(torch.randn_like(point))
    return space.retract(update * -length / space.squared_norm(update).sum().sqrt())


def check(name, optimizer, mask, real):
    """Start one copy near the answer and one far from it."""
    case, m = ALL[name], mc.CautiousManifold(ALL[name].manifold)
    target = case.point()
    far = target
    for _ in range(4):  # by steps, to stay in the answer's component and at its own radius
        far = stepped(m, far, 0.7)
    start = torch.stack([stepped(m, target, 0.1), far]).to(case.dtype(real))
    x, target = geoopt.ManifoldParameter(start.clone(), case.manifold), target.to(start.dtype)
    opt = OPTIMIZERS[optimizer]([x], mask)
    # Measured in the metric at the answer, the gap is as well conditioned as the frame allows.
    at_target = m.at(torch.stack([target, target]))

    def closure():
        opt.zero_grad()
        gaps = at_target.coordinates(case.gap(x, target))
        squares = at_target.squared_norm(gaps).flatten(1).sum(1)
        # Growing no faster than the distance, the cost suits one rate of SGD on every manifold.
        loss = ((1 + squares).sqrt() - 1 + squares.log1p() / 2).sum()
        loss.backward()
        return loss

    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, STEPS)
    descends = mask in descending_masks(name)
    steps = ATLAS_STEPS if optimizer == "Atlas" else STEPS
    for _ in range(steps if descends else UNPROVEN_STEPS):
        opt.step(closure)
        if optimizer != "Atlas":  # it has a schedule of its own
            schedule.step()
    assert x.isfinite().all()
    assert case.violation(x, start) <= 200 * torch.finfo(real).eps
    assert m.check_point_on_manifold(x.detach())
    if descends:
        error = float(case.gap(x.detach(), target).abs().max())
        assert error < 5e-3, error
