import geoopt
import numpy as np
import pytest
import scipy.linalg
import torch
from torch.testing import assert_close

import manifold_caution as mc
from tests.zoo import F64, OURS, tensor

MASKS = ["tangent", "householder", "vector", "ambient", None]


def on_sphere(mask="auto", **options):
    return mc.CautiousManifold(mc.Sphere(), mask, **options)


def flat(mask="auto"):
    return mc.CautiousManifold(geoopt.Euclidean(), mask)


def masked(u, g):
    """The rule itself, for coordinates in which it needs no projection."""
    keep = u * g > 0
    return u * keep * (u * g != 0).sum() / keep.sum()


def test_tangent_mask_by_hand():
    w = tensor(1, 1, 1) / 3**0.5
    assert_close(
        on_sphere().direction(w, tensor(2, -1, -1), tensor(1, 1, -2)), tensor(2.5, -0.5, -2)
    )


def test_householder_mask_by_hand():
    w, u, g = tensor(0, 0.6, 0.8), tensor(1, 4, -3), tensor(7, 4, -3)
    assert_close(on_sphere("householder").direction(w, u, g), tensor(5.52, 5.888, -4.416))
    assert_close(on_sphere("tangent").direction(w, u, g), u)


@pytest.mark.parametrize(
    "w", [(1, 0, 0, 0), (-1, 0, 0, 0), (1, 1e-4, 0, 0), (1, 6e-5, -8e-5, 0), (1, 1e-30, 0, 0)]
)
def test_householder_is_accurate_at_and_near_the_poles(w):
    m, u, g = on_sphere("householder"), tensor(3, 1, -2, 1), tensor(-5, 2, -1, -1)
    exact = m.direction(mc.Sphere().projx(tensor(*w)), u, g)
    single = m.direction(tensor(*w).float(), u.float(), g.float())
    assert single.any()
    assert abs(single.double() @ tensor(*w)) < 1e-6
    assert_close(single.double(), exact, rtol=0, atol=1e-5)


def test_stiefel_householder_mask_matches_a_dense_frame():
    x, (u, g) = mc.Stiefel().random(7, 3, dtype=F64), torch.randn(2, 7, 3, dtype=F64)
    basis = torch.cat([x, torch.tensor(scipy.linalg.qr(x)[0][:, 3:])], 1)

    def coordinates(v):
        return torch.cat([(x.T @ v - v.T @ x).fill_diagonal_(0) / 2, basis[:, 3:].T @ v])

    expected = basis @ masked(coordinates(u), coordinates(g))
    assert_close(mc.CautiousManifold(mc.Stiefel(), "householder").direction(x, u, g), expected)


def test_spectral_projection_is_the_papers_equation_4():
    x, u = OURS["spectral"].point(), torch.randn(5, 3, dtype=F64)
    left, _, right = torch.linalg.svd(x)
    normal = torch.outer(left[:, 0], right[0])
    expected = u - (u * normal).sum() * normal
    assert_close(mc.CautiousManifold(mc.SpectralSphere(1.5), None).direction(x, u, u), expected)


@pytest.mark.parametrize(("dtype", "size"), [(torch.float16, 1e-4), (torch.float32, 1e-30)])
@pytest.mark.parametrize("mask", ["tangent", "vector"])
def test_tiny_agreeing_values_are_kept(dtype, size, mask):
    u = torch.full((3,), size, dtype=dtype)
    assert torch.equal(flat(mask).direction(torch.zeros_like(u), u, u), u)


@pytest.mark.parametrize("mask", MASKS[:-1])
@pytest.mark.parametrize("manifold", [mc.Sphere(), geoopt.Euclidean()])
def test_an_empty_mask_gives_a_zero_step(mask, manifold):
    m, x, g = mc.CautiousManifold(manifold, mask), mc.Sphere().random(5), torch.randn(5)
    assert not m.direction(x, -g, g).any()
    assert_close(m.step(x, -g, g, 1.0), x)


def test_alpha_ignores_zeros_and_stops_at_1000():
    assert_close(
        flat().direction(torch.zeros(4), [1.0, 1, 1, 0], [1.0, -1, 0, 1]),
        torch.tensor([2.0, 0, 0, 0]),
    )
    g = -torch.ones(5000)
    g[0] = 1
    assert flat().direction(torch.zeros(5000), torch.ones(5000), g)[0] == 1000


def test_vector_mask_keeps_or_drops_each_point_whole():
    x, u = torch.eye(3)[[0, 0]], torch.tensor([[9.0, 2, -1], [9, 1, -2]])
    assert_close(
        on_sphere("vector").direction(x, u, torch.ones(2, 3)),
        torch.tensor([[0.0, 2, -1], [0, 0, 0]]),
    )


def test_complex_parts_are_masked_apart():
    x, u, g = (
        torch.tensor(v, dtype=torch.complex128) for v in ([1, 0], [5 + 1j, 1 + 1j], [1j, -1 + 1j])
    )
    for mask in ("tangent", "householder"):
        # The real part of the first entry is normal. Of the other three parts, two agree.
        assert_close(on_sphere(mask).direction(x, u, g), torch.tensor([1.5j, 1.5j], dtype=x.dtype))


def test_complex_householder_mask_does_not_depend_on_the_phase():
    x, m, phase = OURS["sphere-complex"].point(), on_sphere("householder"), np.exp(0.7j)
    u, g = torch.randn_like(x), torch.randn_like(x)
    assert_close(m.direction(phase * x, phase * u, phase * g), phase * m.direction(x, u, g))


def test_a_users_mask_projection_and_retraction_reproduce_the_sphere():
    own = mc.CautiousManifold(
        geoopt.Euclidean(1),
        mask=lambda u, g: u * g > 0,
        projection=lambda x, v: v - (x * v).sum(-1, keepdim=True) * x,
        retraction=lambda x, v: torch.nn.functional.normalize(x + v, dim=-1),
    )
    x, (u, g) = mc.Sphere().random(4, 6), torch.randn(2, 4, 6)
    assert_close(own.step(x, u, g, 0.1), on_sphere().step(x, u, g, 0.1))


def test_an_oblique_projection_still_descends():
    shear = tensor(1, 5, -3)
    m = mc.CautiousManifold(geoopt.Euclidean(1), projection=lambda x, v: v - v[..., :1] * shear)
    u, g = torch.randn(2, 500, 3, dtype=F64)
    assert ((m.direction(0 * u, u, g) * g).sum(-1) >= 0).all()


def test_input_as_users_bring_it_gives_the_clean_result():
    x, (u, g) = mc.Stiefel().random(5, 3, dtype=F64), torch.randint(-9, 9, (2, 5, 3))
    clean = mc.CautiousManifold(mc.Stiefel(), "householder", retraction="qr").step(
        x, u.double(), g.double(), 0.1
    )
    m = mc.CautiousManifold(mc.Stiefel(), "HouseHolder", retraction="QR")
    frozen = np.asfortranarray(x.numpy())
    frozen.flags.writeable = False
    assert_close(m.step(frozen, u.tolist(), g.numpy()[::-1].copy()[::-1], 0.1), clean)
    assert_close(m.step(x.T.contiguous().T, u, g.float(), 0.1), clean)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("name", ["sphere", "spectral", "stiefel"])
def test_half_precision_is_stepped_in_float32(dtype, name):
    m, x = mc.CautiousManifold(OURS[name].manifold), OURS[name].point()
    g = torch.randn_like(x)
    step = m.step(x.to(dtype), g.to(dtype), g.to(dtype), 0.1)
    assert step.dtype == dtype
    assert_close(step.double(), m.step(x, g, g, 0.1), rtol=0, atol=4 * torch.finfo(dtype).eps)


@pytest.mark.parametrize("mask", MASKS)
def test_arguments_are_left_as_they_were(mask):
    manifold = geoopt.Lorentz()
    given = [geoopt.Lorentz().projx(torch.randn(4)), torch.randn(4), torch.randn(4)]
    copies = [t.clone() for t in given]
    mc.CautiousManifold(manifold, mask).direction(*given).zero_()
    mc.CautiousManifold(manifold, mask).step(*given, 0.1)
    assert_close(given, copies, rtol=0, atol=0)


E1 = torch.eye(3)[0]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: on_sphere("housholder"), "Unknown mask 'housholder'. Did you mean 'householder'"),
        (lambda: on_sphere(retraction="qr"), "'qr'. Choose from 'normalize', 'exp'"),
        (lambda: on_sphere(retraction="decay"), r"Use Sphere\(radius=None\)"),
        (
            lambda: mc.CautiousManifold(mc.Simplex(), "householder"),
            'Simplex.*no Householder.*mask="tangent"',
        ),
        (lambda: mc.CautiousManifold(mc.Sphere), "Call it"),
        (lambda: mc.Sphere(-1.0), "radius must be positive"),
        (
            lambda: on_sphere().direction(2 * E1, E1, E1),
            r"x is not on Sphere\(\) \(.* = 1\).*projx",
        ),
        (lambda: on_sphere().direction(0 * E1, E1, E1), "not on Sphere"),
        (
            lambda: on_sphere().direction(E1, E1[:2], E1),
            r"update has shape \(2,\), but x has shape \(3,\)",
        ),
        (lambda: on_sphere().direction(E1, E1, E1 / 0), "grad has NaN"),
        (lambda: on_sphere().direction(E1[:, None], E1, E1), "one number.*ndim=2"),
        (lambda: on_sphere().step(E1, E1, E1, -1), "lr must be"),
        (lambda: mc.CautiousManifold(mc.Stiefel()).direction(E1, E1, E1), "2 axes. Reshape"),
        (
            lambda: mc.CautiousManifold(mc.SpectralSphere()).direction(*[1j * E1[None]] * 3),
            "is complex",
        ),
        (lambda: on_sphere(lambda u, g: u * g).direction(E1, E1, E1), "bool tensor"),
        (lambda: on_sphere(lambda u, g: u[:2] > 0).direction(E1, E1, E1), "broadcasts"),
        (
            lambda: on_sphere(projection=lambda x, v: v[:2]).direction(E1, E1, E1),
            "projection must return",
        ),
    ],
)
def test_errors_name_the_cause_and_the_cure(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
