"""The model behind the stored whole-model checkpoints. Its class paths are in those files."""

import geoopt
import torch
from torch import nn

import manifold_caution as mc

F64 = torch.float64


class Plane(mc.Manifold):
    def projx(self, x):
        return x + (1 - x.sum(-1, keepdim=True)) / x.shape[-1]

    def proju(self, x, u):
        return u - u.mean(-1, keepdim=True)


class Positive(geoopt.Manifold):
    name, ndim = "Positive", 1

    def projx(self, x):
        return x.abs()

    def proju(self, x, u):
        return u

    def inner(self, x, u, v=None, *, keepdim=False):
        return (u * (u if v is None else v) / x**2).sum(-1, keepdim=keepdim)

    def egrad2rgrad(self, x, u):
        return u * x**2

    def expmap(self, x, u):
        return x * (u / x).exp()

    retr = expmap

    def _check_point_on_manifold(self, x, **_):
        return bool((x > 0).all()), None

    def _check_vector_on_tangent(self, x, u, **_):
        return True, None


def centred(x, v):
    return v - v.mean(-1, keepdim=True)


def added(x, v):
    return x + v


def manifolds():
    product = geoopt.ProductManifold((geoopt.Sphere(), 3), (geoopt.Lorentz(), 3))
    return {
        "sphere": (mc.Sphere(2.0), (3, 4)),
        "decay": (mc.CautiousManifold(mc.Sphere(None), retraction="decay"), (3, 4)),
        "stiefel": (mc.CautiousManifold(mc.Stiefel(), "householder", retraction="cayley"), (4, 2)),
        "grassmann": (mc.Grassmann(), (4, 2)),
        "spectral": (mc.SpectralSphere(), (4, 3)),
        "rescaled": (mc.CautiousManifold(mc.SpectralSphere(), retraction="rescale"), (4, 3)),
        "plugged": (mc.CautiousManifold(geoopt.Euclidean(1), "auto", centred, added), (2, 4)),
        "plane": (Plane(), (2, 4)),
        "canonical": (geoopt.Stiefel(), (4, 2)),
        "subspace": (geoopt.Sphere(complement=torch.ones(4, 1, dtype=F64)), (2, 4)),
        "ball": (geoopt.PoincareBall(), (5, 3)),
        "lorentz": (geoopt.Lorentz(), (5, 4)),
        "spd": (geoopt.SymmetricPositiveDefinite(), (3, 3)),
        "wrapped_ball": (mc.CautiousManifold(geoopt.PoincareBall(2.0)), (5, 3)),
        "wrapped_lorentz": (mc.CautiousManifold(geoopt.Lorentz(2.0), "vector"), (5, 4)),
        "wrapped_spd": (mc.CautiousManifold(geoopt.SymmetricPositiveDefinite()), (3, 3)),
        "scaled": (mc.CautiousManifold(geoopt.Scaled(geoopt.Sphere(), 3.0)), (2, 4)),
        "product": (mc.CautiousManifold(product), (2, 6)),
        "positive": (mc.CautiousManifold(Positive()), (2, 4)),
    }


UNDER_A_METRIC = ("ball", "lorentz", "spd", "scaled", "product", "positive")
OPTIMIZERS = {
    "AdamW": lambda params: mc.AdamW(params, lr=0.01, amsgrad=True),
    "AdamP": lambda params: mc.AdamP(params, lr=0.01),
    "SGDP": lambda params: mc.SGDP(params, lr=0.003, momentum=0.9),
    "Cautious": lambda params: mc.Cautious(torch.optim.Adam(params, lr=0.01)),
    "Atlas": lambda params: mc.Atlas(params, total_steps=60, probe_every=3, lookahead=True),
}


class Model(nn.Module):
    """A weight on each manifold, with a target for it. Two are geoopt's ManifoldParameters."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.plain = nn.Parameter(torch.randn(3, dtype=F64))
        for name, (manifold, shape) in manifolds().items():
            start, target = (self._point(name, manifold, shape) for _ in range(2))
            self.register_buffer(f"{name}_target", target)
            if name in ("grassmann", "lorentz"):
                self.register_parameter(name, geoopt.ManifoldParameter(start, manifold))
            else:
                self.register_parameter(name, nn.Parameter(start))
                mc.constrain(self, name, manifold)

    @staticmethod
    def _point(name, manifold, shape):
        x = torch.randn(shape, dtype=F64)
        x = torch.linalg.matrix_exp((x + x.T) / 4) if "spd" in name else x
        return mc.CautiousManifold(manifold).projx(x / 5 if "ball" in name else x).detach()

    def losses(self):
        gaps = {
            name: weight - getattr(self, f"{name}_target", 0)
            for name, weight in self.named_parameters()
        }
        return {name: gap.square().sum() for name, gap in gaps.items()}


def fit(model, optimizer, steps):
    def closure():
        optimizer.zero_grad()
        loss = sum(model.losses().values())
        loss.backward()
        return loss

    for _ in range(steps):
        optimizer.step(closure)


class Viewed(nn.Module):
    """Format 2's model: views, frames, sets, a tie, a learnable curvature and half precision."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        b = torch.eye(5, dtype=F64) + 0.1
        rescaled = mc.CautiousManifold(mc.SpectralSphere(None), retraction="rescale")
        self.layers = nn.ModuleDict()
        for name, manifold, shape, view in [
            ("plain", None, (4, 6), None),
            ("columns", mc.Sphere(), (4, 6), lambda w: w.T),
            ("heads", mc.Stiefel(None), (6, 4), lambda w: w.view(3, 2, 4)),
            ("more_heads", mc.Stiefel(None), (6, 4), lambda w: w.view(3, 2, 4)),
            ("whole", mc.Sphere(2.0, 2), (4, 6), None),
            ("rescaled", rescaled, (4, 3), None),
            ("rotation", mc.Rotations(), (3, 3), None),
            ("positive", mc.PositiveDefinite(), (3, 3), None),
            ("generalized", mc.GeneralizedStiefel(b), (5, 2), None),
            ("lorentz", geoopt.Lorentz(), (4, 6), lambda w: w.T),
            ("ball", geoopt.PoincareBall(0.1, learnable=True), (4, 3), None),
            ("box", mc.Box(-0.2, 0.3), (4, 3), None),
            ("simplex", mc.Simplex(), (4, 3), None),
            ("contraction", mc.SpectralBall(0.5), (4, 3), None),
            ("narrow", mc.Sphere(), (4, 6), None),
        ]:
            dtype = torch.bfloat16 if name == "narrow" else F64
            layer = self.layers[name] = nn.Linear(*shape[::-1], bias=not manifold, dtype=dtype)
            if name == "positive":
                layer.weight.data = layer.weight.data @ layer.weight.data.T + torch.eye(3)
            if manifold is not None:
                mc.constrain(layer, "weight", manifold, view=view)
        self.table, self.head = nn.Embedding(5, 3, 0, dtype=F64), nn.Linear(3, 5, bias=False)
        self.head.weight = self.table.weight
        mc.constrain(self, "table.weight", mc.Sphere())

    def losses(self):
        def target(weight):
            return torch.arange(weight.numel(), dtype=F64).sin().view(weight.shape) / 2

        weights = {name: w for name, w in self.named_parameters() if w.ndim}
        weights["table.weight"] = self.table(torch.arange(5))
        return {name: (w - target(w)).square().sum() for name, w in weights.items()}


def several(params):
    params = list(params)
    momentum = torch.optim.SGD(params[1::2], lr=0.003, momentum=0.9)
    return mc.Cautious([torch.optim.Adagrad(params[::2]), momentum])


VIEWED_OPTIMIZERS = OPTIMIZERS | {
    "AdamW": lambda params: mc.AdamW(params, lr=0.01, weight_decay=0, fused="triton"),
    "Several": several,
}
