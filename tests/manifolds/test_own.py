"""Manifolds that users write, and the errors that ours give."""

import geoopt
import numpy as np
import pytest
import scipy.sparse
import torch
from torch import nn
from torch.testing import assert_close

import manifold_caution as mc
from tests.manifolds.test_metrics import every_optimizer, run
from tests.optim.helpers import through_a_file
from tests.zoo import F64, METHODS, Ellipsoid, Plane, tensor


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("start", [(1, 0), (1, 1), (0.3, -2)])
def test_an_oblique_projection_gives_the_true_minimum(method, start):
    r = mc.minimize(lambda x: x.sum(), tensor(*start), Ellipsoid(1, 4), method=method)
    assert r.success
    assert r.fun == pytest.approx(-(1.25**0.5), abs=1e-12)


class ThroughNumPy(mc.Manifold):
    def __init__(self, b):
        super().__init__()
        self.b = np.array(b)

    def projx(self, x):
        return x / (x.numpy() ** 2 @ self.b) ** 0.5

    def proju(self, x, u):
        return u - x * float(x.numpy() * self.b @ u.numpy())


class PartlyDetached(ThroughNumPy):
    def proju(self, x, u):
        return u - x * (x @ u).item()


@pytest.mark.parametrize("kind", [ThroughNumPy, PartlyDetached])
def test_an_orthogonal_projection_need_not_be_differentiable(kind):
    assert mc.minimize(lambda x: x.sum(), tensor(1, 0), kind([1, 1])).fun == pytest.approx(
        -(2**0.5)
    )


def test_an_oblique_one_must_be():
    with pytest.raises(TypeError, match="differentiable torch operations"):
        mc.minimize(lambda x: x.sum(), tensor(1, 1), ThroughNumPy([1, 4]))


class Counting(Plane):
    def __init__(self):
        super().__init__()
        self.handed = []

    def at(self, x, retraction, memory):
        return CountingSpace(self, x, retraction, memory)


class CountingSpace(mc.TangentSpace):
    def retract(self, v):
        count = self.memory.get("step", torch.tensor(0))
        self.manifold.handed.append(count)
        self.memory["step"] = count + 1
        return super().retract(v)


@every_optimizer
@pytest.mark.parametrize("packed", [False, True])
def test_a_warm_start_is_handed_back_and_saved(make, packed):
    own = Counting()
    manifold = geoopt.ProductManifold((own, 4)) if packed else own
    x = geoopt.ManifoldParameter(torch.full((4,), 0.25), manifold)
    optimizer = make([x])
    run(optimizer, lambda: x[0], 3)
    resumed = make([x])
    resumed.load_state_dict(through_a_file(optimizer.state_dict()))
    last, own.handed = own.handed[-1], []
    run(resumed, lambda: x[0], 1)
    assert last >= 2
    assert (own.handed[0], own.handed[0].dtype) == (last + 1, torch.int64)


def test_a_solver_hands_a_warm_start_back_too():
    own = Counting()
    r = mc.minimize(lambda x: (x**4).sum(), tensor(1, 2, 3), own)
    assert max(own.handed) >= r.nit > 1


def test_a_subclass_with_its_own_projection_loses_the_closed_forms_of_ours():
    class Equator(mc.Sphere):
        def projx(self, x):
            return super().projx(x * tensor(1, 1, 0))

        def proju(self, x, u):
            return super().proju(x, u * tensor(1, 1, 0))

    assert mc.minimize(lambda x: x.sum(), tensor(1, 0, 1), Equator()).fun == pytest.approx(
        -(2**0.5)
    )
    with pytest.raises(ValueError, match="no Householder frame"):
        mc.CautiousManifold(Equator(), "householder")


def test_spheres_of_a_radius_stand():
    assert [m.radius for m in (mc.Sphere(5.0), mc.Sphere(None), mc.Sphere(radius=5))] == [
        5,
        None,
        5,
    ]


class HalfAMetric(Plane):
    def inner(self, x, u, v=None, *, keepdim=False):
        return 2 * super().inner(x, u, v, keepdim=keepdim)


def start_on(manifold, x0):
    return lambda: mc.minimize(lambda x: 0.0, x0, manifold)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: mc.Sphere(5), r"no size, because the start gives it.*Sphere\(radius=5\)"),
        (lambda: mc.Sphere(5, 2), "no size"),
        (lambda: mc.Stiefel(np.int64(5), 2), r"no size.*Write Stiefel\(\)"),
        (lambda: mc.Euclidean(3), "no size"),
        (lambda: mc.FixedRank(9, 8, 2), "no size"),
        (lambda: mc.Rotations(3), "no size"),
        (
            lambda: mc.Stiefel(retraction="cayley"),
            r"CautiousManifold\(Stiefel\(\), retraction='cay",
        ),
        (lambda: mc.Grassmann(nonsense=1), r"'nonsense'. Write Grassmann\(\)"),
        (lambda: mc.Stiefel(n=3), "It takes radius"),
        (lambda: mc.Ball(None), "radius must be positive"),
        (lambda: mc.Box(1, 0), "is empty"),
        (lambda: mc.Box([0, 0], [1, 1, 1]), "must broadcast"),
        (start_on(mc.Box([0, 0], 1), np.ones(3)), r"bounds have shape \(2,\)"),
        (lambda: mc.GeneralizedStiefel(np.ones((2, 3))), "square"),
        (lambda: mc.GeneralizedStiefel([[1, 1], [0, 1]]), "symmetric"),
        (lambda: mc.GeneralizedStiefel([[1, 2], [2, 1]]), "positive definite"),
        (lambda: mc.GeneralizedStiefel(scipy.sparse.csr_array([[1, 2], [2, 1]])), "positive def"),
        (lambda: mc.GeneralizedStiefel(scipy.sparse.csr_array([[0, 1], [1, 0]])), "positive def"),
        (start_on(mc.GeneralizedStiefel(np.eye(3)), np.eye(4, 2)), "b's order, 3"),
        (start_on(mc.Rotations(), np.eye(3, 2)), "square"),
        (start_on(mc.PositiveDefinite(), np.zeros((2, 2))), "all zeros"),
        (start_on(mc.FixedRank(), np.eye(3)), r"pair \(L, R\)"),
        (start_on(mc.FixedRank(), (np.eye(3, 2), np.eye(2, 4))), r"shapes \(m, r\) and \(n, r\)"),
        (start_on(mc.FixedRank(), (np.ones((3, 2)), np.eye(4, 2))), "rank deficiency = 1"),
        (start_on(HalfAMetric(), np.ones(3)), "to_frame and from_frame"),
        (lambda: mc.constrain(nn.Linear(3, 3), "weight", mc.FixedRank()), "two Linear layers"),
    ],
)
def test_errors_name_the_cause_and_the_cure(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_transport_to_a_tie_gives_a_tangent_vector():
    m, x = mc.SpectralSphere(), tensor(1, 0.9, 0.3).diag()
    y = m.retr(x, tensor(0, 0.2, 0).diag())
    for v in m.proju(x, torch.randn(20, 3, 3, dtype=F64)):
        m.assert_check_vector_on_tangent(y, m.transp(x, y, v))


@pytest.mark.parametrize(
    "manifold",
    [
        mc.Stiefel(None),
        mc.SpectralSphere(None),
        mc.CautiousManifold(mc.SpectralSphere(None), retraction="rescale"),
    ],
)
def test_a_weight_keeps_its_own_scale_in_float32(manifold):
    layer = mc.constrain(nn.Linear(12, 8, bias=False), "weight", manifold)
    before = torch.linalg.svdvals(layer.weight.detach())[0]
    run(mc.AdamW(layer.parameters(), 0.02), lambda: (layer(torch.randn(12)) - 1).abs().sum(), 400)
    assert_close(torch.linalg.svdvals(layer.weight.detach())[0], before, rtol=2e-6, atol=0)


class Fisher(mc.Manifold):
    """The open simplex with Fisher's metric."""

    def projx(self, x):
        return x.abs() / x.abs().sum(-1, True)

    def proju(self, x, u):
        return u - x * u.sum(-1, True)

    def to_frame(self, x, u):
        return u / x.sqrt()

    def from_frame(self, x, c):
        return c * x.sqrt()


MISTAKES = [
    ("projx", lambda self, x: None, "projx must return a tensor"),
    ("projx", lambda self, x: x.softmax(-1), "projx moves its own result"),
    ("projx", lambda self, x: x / x.sum() * len(x), "projx mixes the points"),
    ("proju", lambda self, x, u: u - u.sum(-1, True), "proju is not a projection"),
    ("proju", lambda self, x, u: u - x * u.sum() / len(x), "proju mixes the points"),
    ("to_frame", lambda self, x, u: u[..., 1:], "to_frame must return a tensor of shape"),
    ("from_frame", lambda self, x, c: c * x, "from_frame is not the inverse"),
    ("retr", lambda self, x, u: x * (u / x).exp(), "retr leaves the manifold"),
    ("__init__", lambda self: None, r"must call super\(\).__init__"),
]


@pytest.mark.parametrize(("method", "mistake", "complaint"), MISTAKES)
def test_a_mistake_in_a_method_is_named_before_anything_moves(method, mistake, complaint):
    manifold, layer = type("Mine", (Fisher,), {method: mistake})(), torch.nn.Linear(4, 3)
    x0 = torch.tensor([[1.0, 2, 3, 4], [4, 1, 2, 3], [7, 1, 1, 1]]) / 10
    layer.weight.data = x0.clone()
    with pytest.raises(TypeError, match=complaint):
        mc.minimize(lambda x: -x.log().sum(), x0, manifold)
    with pytest.raises(TypeError, match=complaint):
        mc.constrain(layer, "weight", manifold)
    assert torch.equal(layer.weight, x0)
    assert not mc.constraints(layer)


@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize("smallest", [1, 1e-6])
def test_a_manifold_with_a_constraint_and_a_metric(dtype, smallest):
    counts = torch.tensor([[1.0, 2, 3, 4], [5, 1, 1, 1]], dtype=dtype)
    x0 = torch.tensor([smallest, 1, 1, 1], dtype=dtype).expand(2, 4)
    r = mc.minimize(lambda x: -(counts * x.log()).sum(), x0, Fisher())
    assert r.success
    assert torch.allclose(r.x, counts / counts.sum(-1, True), atol=1e-4)


class ByNewton(mc.Manifold):
    """A sphere whose points all iterate until the last is close, and so affect each other."""

    def projx(self, x):
        while (excess := (x * x).sum(-1, True) - 1).abs().max() > 1e-6:
            x = x - excess * x / (2 * (x * x).sum(-1, True))
        return x

    def proju(self, x, u):
        return u - x * (x * u).sum(-1, True)


def test_an_iterative_projection_is_no_mistake():
    for _ in range(20):
        layer = torch.nn.Linear(3, 3, dtype=F64)
        torch.nn.init.normal_(layer.weight)
        mc.constrain(layer, "weight", ByNewton())
        assert (layer.weight.norm(dim=1) - 1).abs().max() < 1e-6


@pytest.mark.parametrize("n", [3, 1000])
def test_a_missing_projection_is_found_at_an_axis(n):
    manifold = type("Mine", (ByNewton,), {"retr": lambda self, x, u: x + u})()
    with pytest.raises(TypeError, match="retr leaves"):
        mc.minimize(lambda x: x.sum(), torch.eye(n, dtype=F64)[0], manifold)


class Hyperboloid(mc.Manifold):
    """The ambient metric, with Minkowski's projection, whose norm is about 2·x₀²."""

    def projx(self, x):
        return torch.cat([(1 + x[..., 1:].square().sum(-1, True)).sqrt(), x[..., 1:]], -1)

    def proju(self, x, u):
        return u + ((x * u)[..., 1:].sum(-1, True) - (x * u)[..., :1]) * x


class FramedHyperboloid(Hyperboloid):
    def to_frame(self, x, u):
        return u * torch.arange(1, 5)

    def from_frame(self, x, c):
        return c / torch.arange(1, 5)


@pytest.mark.parametrize("manifold", [Hyperboloid(), FramedHyperboloid()])
@pytest.mark.parametrize("dtype", [torch.float32, F64])
@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_an_oblique_projection_does_not_lengthen_a_step(manifold, dtype, kind):
    model = torch.nn.Module()
    model.w = torch.nn.Parameter(torch.tensor([[0, 3, 1.5, -1], [0, 0.1, 0, 0.2]], dtype=dtype))
    optimizer = mc.Cautious(kind(mc.constrain(model, "w", manifold).parameters(), lr=0.1))
    for _ in range(30):
        before = model.w.detach().clone()
        optimizer.zero_grad()
        model.w[:, 0].sum().backward()
        optimizer.step()
        assert (model.w - before).norm() < 0.5
    assert model.w[0, 0] < 3.6


def test_an_oblique_projection_gives_the_true_gradient_and_hessian():
    x, g = Hyperboloid().projx(tensor(0, 3, 1.5, -1)), tensor(1, -2, 0.5, 3)
    normal = torch.nn.functional.normalize(x * tensor(-1, 1, 1, 1), dim=0)
    assert torch.allclose(Hyperboloid().egrad2rgrad(x, g), g - normal * (normal @ g), atol=1e-12)
    # The squared distance to a point of the surface has the Hessian 2·I on the tangent space.
    hessian = mc.hessian(lambda y: (y - x).square().sum(), x, Hyperboloid())
    assert np.allclose(np.linalg.eigvalsh(hessian @ np.eye(4)), [0, 2, 2, 2], atol=1e-8)


class SpecialLinear(mc.Manifold):
    """3 × 3 matrices of determinant 1, in a frame that turns as they move."""

    ndim = 2

    def projx(self, x):
        return x / torch.linalg.det(x)[..., None, None] ** (1 / 3)

    def proju(self, x, u):
        return u - x * self.to_frame(x, u).diagonal(0, -2, -1).mean(-1)[..., None, None]

    def to_frame(self, x, u):
        return torch.linalg.solve(x, u)

    def from_frame(self, x, c):
        return x @ c

    def retr(self, x, u):
        return self.projx(x @ torch.matrix_exp(self.to_frame(x, u)))


@pytest.mark.parametrize("dtype", [torch.float32, F64])
def test_a_run_does_not_wander_along_a_family_of_minima(dtype):
    a = torch.tensor([[1.0], [2], [3]], dtype=dtype)
    for _ in range(3):
        x0 = (torch.eye(3) + 0.2 * torch.randn(3, 3)).to(dtype)
        r = mc.minimize(lambda x: (a * x * x).sum(), x0, SpecialLinear(), maxiter=50)
        assert r.success
        assert r.fun == pytest.approx(3 * 6 ** (1 / 3), rel=1e-5)


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (F64, 1e-12)])
def test_a_solver_loses_no_digits_to_a_very_oblique_projection(dtype, tolerance):
    b = torch.logspace(-6, 6, 4, dtype=dtype)
    g = torch.randn(4, dtype=dtype)
    r = mc.minimize(
        lambda x: (g * b.sqrt()) @ x, torch.randn(4, dtype=dtype), Ellipsoid(*b.tolist())
    )
    assert r.success or dtype is not F64  # in single precision, its Hessian is all noise
    assert r.fun == pytest.approx(-g.norm().item(), rel=tolerance)
