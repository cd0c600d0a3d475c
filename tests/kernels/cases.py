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
HYPERBOLIC = {"ball": geoopt.PoincareBall(0.3), "lorentz": geoopt.Lorentz(2.0)}
"""Only Triton's kernel takes these."""
ALL = GEOMETRIES | HYPERBOLIC
TABLE = [
    (kind, geometry, mask)
    for kind, geometry, mask in itertools.product(KINDS, GEOMETRIES, ("tangent", "ambient", None))
    if kind in ("AdamP", "SGDP") or not geometry.startswith("invariant")
]


def weight(geometry, shape, dtype, device="cpu", by_columns=False):
    x, manifold = torch.randn(shape, dtype=torch.promote_types(dtype, torch.float32)), ALL[geometry]
    x = (
        mc.CautiousManifold(manifold).placed(x / shape[-1] ** 0.5 if geometry in HYPERBOLIC else x)
        if manifold
        else x
    )
    x = (x.mT.contiguous().mT if by_columns else x).to(device, dtype)
    return geoopt.ManifoldParameter(x, manifold) if manifold else torch.nn.Parameter(x)


def gradient(geometry, p):
    grad = torch.randn(p.shape, dtype=torch.promote_types(p.dtype, torch.float32)).to(p.device)
    grad[1] = 0
    if geometry.startswith("invariant"):
        sphere = mc.Sphere(None, 2 if geometry.endswith("whole") else 1)
        grad = sphere.proju(p.detach().to(grad.dtype), grad)
    if geometry.endswith("one row"):
        grad[-1] += p.detach()[-1]
    return torch.empty_like(p).copy_(grad)


def run(kind, geometry, mask, shape, fused, dtype=torch.float64, steps=3, **placement):
    """Return the weight, the optimizer's state, the share kept and the last step's length."""
    torch.manual_seed(0)
    p = weight(geometry, shape, dtype, **placement)
    opt = KINDS[kind]([p], mask=mask, fused=fused)
    for _ in range(steps):
        p.grad = gradient(geometry, p)
        opt.step()
    return p.detach(), opt.state_dict()["state"], opt.kept_share, opt._step_lengths()[p]
