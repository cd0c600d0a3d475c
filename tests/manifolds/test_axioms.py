"""One table of axioms over every manifold, retraction, batch shape and precision."""

import pytest
import torch
from torch.testing import assert_close

import manifold_caution as mc
from tests.zoo import F64, SOLVABLE, descending_masks, is_smooth, slope

WITHOUT_CLOSED_FORMS = (
    *(
        "doubly",
        "geoopt-birkhoff",
        "spectral-wide",
        "spectral-any",
        "stiefel",
        "generalized",
        "fixed-rank",
        "own",
    ),
    *("geoopt-canonical-stiefel", "geoopt-euclidean-stiefel", "geoopt-product"),
)
TABLE = [
    pytest.param(
        (name, retraction, batch, real), id=f"{name}-{retraction}-{len(batch)}-{real.itemsize}"
    )
    for name, case in SOLVABLE.items()
    for retraction in mc.CautiousManifold(case.manifold).retractions()
    for batch in ((), (2, 3))
    for real in (torch.float32, F64)
]


@pytest.mark.parametrize("row", TABLE)
def test_axioms(row):
    name, retraction, batch, real = row
    case, eps = SOLVABLE[name], torch.finfo(real).eps
    m = mc.CautiousManifold(case.manifold, retraction=retraction)
    x = case.point(batch, real)
    pair = m.unpack  # FixedRank's step takes and returns pairs
    u, g = torch.randn_like(x), torch.randn_like(x)

    def close(a, b):
        assert_close(a, b, rtol=0, atol=2000 * eps * max(1, float(b.abs().max())))

    # Projection: it is idempotent, and the gradient as a covector is its adjoint.
    v, space = m.proju(x, u), m.at(x)
    close(m.proju(x, v), v)
    if is_smooth(m, x):
        # The covector of an oblique projection is that of the orthogonal one with its range.
        given = v if name == "own-oblique" else u
        close(slope(space.covector(g), space.coordinates(given)), slope(g, v))
        close(m.inner(x, m.egrad2rgrad(x, g), v).sum(), slope(g, v))

    # Coordinates: they lose nothing, and measure as the metric does.
    c = space.coordinates(v)
    close(space.vector(c), v)
    close(space.squared_norm(c).sum(), m.inner(x, v).sum())
    close(space.retract(c / 50), m.retr(x, v / 50))

    # Retraction: R(0) = x, and R(t·v) − x − t·v is of second order.
    v = v / v.abs().max()
    close(m.retr(x, 0 * v), x)
    steps = (2e-2, 5e-3) if space.kinks() is None else (4e-4, 1e-4)  # short of the next bound
    long, short = ((m.retr(x, t * v) - x - t * v).abs().max() for t in steps)
    assert short <= long / 10 + 100 * eps * x.abs().max()

    for mask in descending_masks(name):
        m = mc.CautiousManifold(case.manifold, mask, retraction=retraction)
        d = m.pack(m.direction(pair(x), pair(u), pair(g)), "")
        assert (d.dtype, d.shape) == (x.dtype, x.shape)
        close(m.proju(x, -d), -d)  # tangency
        if d.abs().max() > 100 * eps:  # descent, of the cost ⟨g, x⟩
            assert slope(g, d) > 0
            lr = 1e-3 * min(1, float(slope(g, d) / slope(d, d)))
            assert slope(g, m.pack(m.step(pair(x), pair(u), pair(g), lr), "") - x) < (
                0 if real == F64 else 100 * eps * g.numel()
            )
        if retraction != "decay":  # feasibility, after a long step
            lr = 0.5 / max(1, float(d.abs().max()))
            assert case.violation(m.pack(m.step(pair(x), pair(u), pair(g), lr), ""), x) <= 100 * eps


@pytest.mark.parametrize("name", [name for name in SOLVABLE if name != "own-oblique"])
def test_riemannian_hessian_is_the_second_derivative_along_geodesics(name):
    case = SOLVABLE[name]
    m, x = mc.CautiousManifold(case.manifold), case.point()
    space, a, gradient = m.at(x), torch.randn_like(x).real, torch.randn_like(x)
    if name.startswith("fixed-rank"):
        gradient = space.pushforward(space.covector(gradient))
    if not is_smooth(m, x):
        # Press every active bound, so that the curve stays on one face.
        gradient = space.hold(gradient, None) - outward(m, x)
    c = space.face(space.coordinates(torch.randn_like(x)), gradient)
    v = space.vector(c := c / c.norm())
    form = slope(space.hessian(gradient, 2 * a * v, c), c)
    # The nearest-point retraction is of second order, so it stands in for a missing geodesic.
    curve = m.retractions().get("exp", m.retr)
    if name.startswith("fixed-rank"):
        curve = geodesic_of(m)
    h = 1e-4
    steps = [curve(x, t * v) - x for t in (-h, h)]
    rise = sum(slope(gradient, step) + slope(step, a * step) for step in steps)
    assert_close(form, rise / h**2, rtol=1e-3, atol=1e-4)


def outward(m, x):
    """Return a vector in the interior of the normal cone: what projecting takes off a far point."""
    noise = torch.randn(200, *x.shape, dtype=x.dtype)
    return (noise - m.proju(x, noise)).mean(0)


def geodesic_of(m):
    """Return a curve with no acceleration in the metric of FixedRank, by Lagrange's equations."""

    def energy(x, v):
        (left, right), (u, w) = m.unpack(x), m.unpack(v)
        return (slope(u @ right.mH, u @ right.mH) + slope(left @ w.mH, left @ w.mH)) / 2

    def curve(x, v):
        momentum = torch.func.grad(energy, 1)
        force = (
            torch.func.grad(energy)(x, v) - torch.func.jvp(lambda y: momentum(y, v), (x,), (v,))[1]
        )
        (left, right), (f, g) = m.unpack(x), m.unpack(force)
        acceleration = [f @ (right.mH @ right).inverse(), g @ (left.mH @ left).inverse()]
        return x + v + torch.cat(acceleration) / 2

    return curve


@pytest.mark.parametrize("name", SOLVABLE)
@pytest.mark.parametrize("real", [torch.float32, F64])
def test_logarithm_inverts_exponential_or_says_what_to_use(name, real):
    case = SOLVABLE[name]
    m, x = mc.CautiousManifold(case.manifold), case.point((3,), real)
    v = m.proju(x, 0.1 * torch.randn_like(x))
    if m.at(x).kinks() is not None:
        v = m.retr(x, v) - x
    try:
        y = m.expmap(x, v)
        logarithm, distance = m.logmap(x, y), m.dist(x, y)
    except NotImplementedError as error:
        assert "Use " in str(error) or name in ("own-geoopt", "own-sheared")  # noqa: PT017
        assert name.startswith(WITHOUT_CLOSED_FORMS) or name == "spectral"
        return
    tolerance = 100 * torch.finfo(real).eps
    assert_close(logarithm, v, rtol=0, atol=tolerance)
    assert_close(distance, m.norm(x, v), rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    "name", [name for name in SOLVABLE if not name.startswith(("own", "fixed"))]
)
@pytest.mark.parametrize("real", [torch.float32, F64])
def test_random_points_are_on_the_manifold(name, real):
    case = SOLVABLE[name]
    x = mc.CautiousManifold(case.manifold).random(2, 3, *case.shape, dtype=case.dtype(real))
    assert (x.shape, x.dtype) == ((2, 3, *case.shape), case.dtype(real))
    assert case.violation(x, x) <= 100 * torch.finfo(real).eps
    assert not torch.equal(x[0], x[1])
