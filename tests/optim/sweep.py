"""Every manifold × optimizer × mask, on the problem of recovering a point."""

import geoopt
import torch

import manifold_caution as mc
from tests.zoo import ALL, descending_masks, slope

STEPS = 250
OPTIMIZERS = {
    "AdamW": lambda p, mask: mc.AdamW(p, 0.1, (0.9, 0.99), weight_decay=0, mask=mask),
    "AdamP": lambda p, mask: mc.AdamP(p, 0.1, (0.9, 0.99), mask=mask),
    "SGDP": lambda p, mask: mc.SGDP(p, 0.02, momentum=0.9, mask=mask),
    "Cautious": lambda p, mask: mc.Cautious(torch.optim.Adam(p, 0.1, (0.9, 0.99)), mask),
    "Atlas": lambda p, mask: mc.Atlas(p, 0.1, STEPS, mask=mask),
}
TABLE = [
    (name, optimizer, mask)
    for name in ALL
    for optimizer in OPTIMIZERS
    for mask in (*descending_masks(name), "ambient", None)
]


def check(name, optimizer, mask, real):
    """Start one copy near the answer and one far from it."""
    case, m = ALL[name], mc.CautiousManifold(ALL[name].manifold)
    target = case.point()
    far = target
    for _ in range(4):  # by steps, to stay in the answer's component and at its own radius
        far = case.near(far, 0.35)
    start = torch.stack([case.near(target, 0.05), far]).to(case.dtype(real))
    x, target = geoopt.ManifoldParameter(start.clone(), case.manifold), target.to(start.dtype)
    opt = OPTIMIZERS[optimizer]([x], mask)

    def closure():
        opt.zero_grad()
        gaps = [case.gap(copy, target) for copy in x]
        # Growing no faster than the distance, the cost suits one rate of SGD on every manifold.
        loss = sum((1 + slope(gap, gap)).sqrt() - 1 + slope(gap, gap).log1p() / 2 for gap in gaps)
        loss.backward()
        return loss

    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(opt, STEPS)
    descends = mask in descending_masks(name)
    for _ in range(STEPS if descends else STEPS // 5):
        opt.step(closure)
        if optimizer != "Atlas":  # it has a schedule of its own
            schedule.step()
    assert x.isfinite().all()
    assert case.violation(x, start) <= 200 * torch.finfo(real).eps
    assert m.check_point_on_manifold(x.detach())
    if descends:
        assert max(case.gap(copy, target).abs().max() for copy in x) < 5e-3
