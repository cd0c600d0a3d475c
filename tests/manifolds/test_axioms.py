"""One table of axioms over every manifold, retraction, batch shape and precision."""

import geoopt
import pytest
import torch
from torch.testing import assert_close

import manifold_caution as mc
from tests.zoo import ALL, F64, FRAMED, slope

TABLE = [
    pytest.param(
        (name, retraction, batch, real), id=f"{name}-{retraction}-{len(batch)}-{real.itemsize}"
    )
    for name, case in ALL.items()
    for retraction in mc.CautiousManifold(case.manifold).retractions()
    for batch in ((), (3,), (2, 3))
    for real in (torch.float32, F64)
]


def off_manifold(manifold, x, start):
    """Measure feasibility by each manifold's defining equation, apart from the package's own."""
    x, start = x.to(torch.promote_types(x.dtype, F64)), start.to(torch.promote_types(x.dtype, F64))
    if isinstance(manifold, mc.Sphere):
        axes = tuple(range(-manifold.ndim, 0))
        return (x.norm(dim=axes) / (manifold.radius or start.norm(dim=axes)) - 1).abs().max()
    if isinstance(manifold, mc.SpectralSphere):
        return (torch.linalg.svdvals(x)[..., 0] / manifold.radius - 1).abs().max()
    if isinstance(manifold, mc.Stiefel | mc.Grassmann):
        return (torch.linalg.svdvals(x) - 1).abs().max()
    if isinstance(manifold, mc.Manifold):
        return (x.sum(-1) - 1).abs().max()
    if isinstance(manifold, geoopt.Lorentz | geoopt.ProductManifold):
        x = x.float()  # geoopt's check needs its curvature's dtype
    return 0 if manifold.check_point_on_manifold(x, atol=1e-4) else 1


@pytest.mark.parametrize("row", TABLE)
def test_axioms(row):
    name, retraction, batch, real = row
    case, eps = ALL[name], torch.finfo(real).eps
    m = mc.CautiousManifold(case.manifold, retraction=retraction)
    x = case.point(batch, real)
    u, g = torch.randn_like(x), torch.randn_like(x)

    def close(a, b):
        assert_close(a, b, rtol=0, atol=2000 * eps * max(1, float(b.abs().max())))

    # Projection: it is idempotent, and the gradient as a covector is its adjoint.
    v = m.proju(x, u)
    close(m.proju(x, v), v)
    close(slope(m.covector(x, g), u), slope(g, v))
    close(m.inner(x, m.egrad2rgrad(x, g), v).sum(), slope(g, v))

    # Retraction: R(0) = x, and R(t·v) − x − t·v is of second order.
    v = v / v.abs().max()
    close(m.retr(x, 0 * v), x)
    long, short = ((m.retr(x, t * v) - x - t * v).abs().max() for t in (2e-2, 5e-3))
    assert short <= long / 10 + 100 * eps * x.abs().max()

    for mask in ("tangent", "vector", *["householder"] * (name in FRAMED)):
        m = mc.CautiousManifold(case.manifold, mask, retraction=retraction)
        d = m.direction(x, u, g)
        assert (d.dtype, d.shape) == (x.dtype, x.shape)
        close(m.proju(x, d), d)  # tangency
        if d.any():  # descent, of the cost ⟨g, x⟩
            assert slope(g, d) > 0
            lr = 1e-3 * min(1, float(slope(g, d) / slope(d, d)))
            assert slope(g, m.step(x, u, g, lr) - x) < (0 if real == F64 else 100 * eps * g.numel())
        if retraction != "decay":  # feasibility, after a long step
            lr = 0.5 / max(1, float(d.abs().max()))
            assert off_manifold(case.manifold, m.step(x, u, g, lr), x) <= 100 * eps


@pytest.mark.parametrize("name", ALL)
def test_riemannian_hessian_is_the_second_derivative_along_geodesics(name):
    case = ALL[name]
    m, x = mc.CautiousManifold(case.manifold), case.point()
    a, g0 = torch.randn_like(x).real, torch.randn_like(x)
    v = m.proju(x, torch.randn_like(x))
    v = v / v.norm()
    gradient, product = g0 + 2 * a * x, 2 * a * v
    form = slope(m.covector(x, product + m.bend(x, gradient, v)), v)
    # The nearest-point retraction is of second order, so it stands in for a missing geodesic.
    curve = m.retractions().get("exp", m.retr)
    h = 1e-3
    f = [slope(g0, y) + slope(y, a * y) for y in (curve(x, t * v) for t in (-h, 0, h))]
    assert_close(form, (f[0] - 2 * f[1] + f[2]) / h**2, rtol=1e-3, atol=1e-4)
