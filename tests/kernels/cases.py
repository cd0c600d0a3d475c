"""The steps on which every backend must equal the plain torch one."""

import itertools

import geoopt
import torch

import manifold_caution as mc

KINDS = {
    "AdamW": lambda p, **o: mc.AdamW(p, lr=0.01, weight_decay=0.1, **o),
    "AdamP": lambda p, **o: mc.AdamP(p, lr=0.01, weight_decay=0.1, nesterov=True, **o),
    "SGDP": lambda p, **o: mc.SGDP(p, lr=0.01, momentum=0.9, weight_decay=0.1, keep_norm=True, **o),
    "Cautious": lambda p, **o: mc.Cautious(torch.optim.AdamW(p, lr=0.01, weight_decay=0.1), **o),
}
GEOMETRIES = {
    "flat": None,
    "invariant rows": None,
    "invariant but for one row": None,
    "invariant whole": None,
    "sphere": mc.Sphere(2.0),
    "own radius": mc.Sphere(None),
    "frobenius": mc.Sphere(ndim=2),
    "decay": mc.CautiousManifold(mc.Sphere(None), retraction="decay"),
}
TABLE = [
    (kind, geometry, mask)
    for kind, geometry, mask in itertools.product(KINDS, GEOMETRIES, ("tangent", "ambient", None))
    if kind in ("AdamP", "SGDP") or not geometry.startswith("invariant")
]


def run(kind, geometry, mask, shape, fused, dtype=torch.float64, device="cpu", steps=3):
    """Return the weight, the optimizer's state and the share kept, after a few steps."""
    torch.manual_seed(0)
    x, manifold = torch.randn(shape, dtype=dtype).to(device), GEOMETRIES[geometry]
    p = geoopt.ManifoldParameter(manifold.projx(x), manifold) if manifold else torch.nn.Parameter(x)
    opt = KINDS[kind]([p], mask=mask, fused=fused)
    for _ in range(steps):
        grad = torch.randn(shape, dtype=dtype).to(device)
        grad[1] = 0
        if geometry.startswith("invariant"):
            grad = mc.Sphere(None, 2 if geometry.endswith("whole") else 1).proju(p.detach(), grad)
        if geometry.endswith("one row"):
            grad[-1] += p.detach()[-1]
        p.grad = grad
        opt.step()
    return p.detach(), opt.state_dict()["state"], opt.kept_share
