import numpy as np
import pytest
import torch

import manifold_caution as mc
from manifold_caution.solvers.first_order.vectors import TorchVectors
from tests.zoo import F64


@pytest.mark.parametrize("method", ["momentum", "cg", "lbfgs", "trust-regions"])
@pytest.mark.parametrize("batch", [False, True])
@pytest.mark.parametrize(
    ("manifold", "shape"),
    [
        (mc.Sphere(), (700,)),
        (mc.Sphere(2.0, 2), (2, 9, 3)),
        (mc.Stiefel(), (2, 9, 3)),
        (mc.Grassmann(), (9, 3)),
        (mc.Rotations(), (2, 3, 3)),
        (mc.Sphere(None), (2, 5)),
    ],
)
def test_fused_iterations_equal_the_plain_ones(method, batch, manifold, shape, monkeypatch):
    x0 = torch.randn(2, *shape, dtype=F64) if batch else torch.randn(shape, dtype=F64)
    weights = torch.rand(
        x0.shape[:-1] if isinstance(manifold, mc.Grassmann) else x0.shape, dtype=F64
    )

    def fun(x):
        squares = (x * x).sum(-1) if isinstance(manifold, mc.Grassmann) else x * x
        return (weights * squares).flatten(int(batch)).sum(-1)

    options = {"memory": 3} if method == "lbfgs" else {}
    settings = {"method": method, "batch": batch, "maxiter": 6, "mask": None}
    plain = mc.minimize(fun, x0, manifold, options=options | {"fused": False}, **settings)
    monkeypatch.delattr(TorchVectors, "try_steps")  # so that torch cannot stand in
    fused = mc.minimize(fun, x0, manifold, options=options, **settings)
    np.testing.assert_allclose(fused.x, plain.x, atol=1e-8)
    np.testing.assert_allclose(fused.history.cost, plain.history.cost, rtol=1e-9, atol=1e-15)


@pytest.mark.parametrize("dtype", [F64, torch.float32])
def test_a_product_with_flat_and_complex_variables_is_compiled(dtype, monkeypatch):
    monkeypatch.delattr(TorchVectors, "try_steps")
    target = mc.Rotations().random(3, 3, dtype=dtype).data
    x0 = (
        torch.eye(3, dtype=dtype),
        torch.zeros(2, dtype=dtype),
        torch.ones(2, dtype=dtype.to_complex()),
    )

    def fun(z):
        return (z[0] - target).square().sum() + (z[1] - 3).square().sum() + z[2][0].imag

    r = mc.minimize(fun, x0, (mc.Rotations(), mc.Euclidean(), mc.Sphere()))
    assert r.success
    torch.testing.assert_close(r.x, (target, x0[1] + 3, torch.tensor([-1j, 0]).to(x0[2])))
