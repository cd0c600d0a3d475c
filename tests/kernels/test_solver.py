import numpy as np
import pytest
import torch

import manifold_caution as mc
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
    ],
)
def test_fused_iterations_equal_the_plain_ones(method, batch, manifold, shape):
    x0 = torch.randn(2, *shape, dtype=F64) if batch else torch.randn(shape, dtype=F64)
    weights = torch.rand(
        x0.shape[:-1] if isinstance(manifold, mc.Grassmann) else x0.shape, dtype=F64
    )

    def fun(x):
        squares = (x * x).sum(-1) if isinstance(manifold, mc.Grassmann) else x * x
        return (weights * squares).flatten(int(batch)).sum(-1)

    fused, plain = (
        mc.minimize(
            fun,
            x0,
            manifold,
            method=method,
            batch=batch,
            maxiter=9,
            options={"fused": on} | ({"memory": 3} if method == "lbfgs" else {}),
        )
        for on in (True, False)
    )
    np.testing.assert_allclose(fused.x, plain.x, atol=1e-8)
    np.testing.assert_allclose(fused.history.cost, plain.history.cost, rtol=1e-9)
