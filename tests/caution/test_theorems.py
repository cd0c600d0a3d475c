"""The paper's three theorems, over the manifolds and masks that they cover."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close

import manifold_caution as mc
from tests.zoo import ALL, F64, FRAMED, slope, tensor

SEEDS = st.integers(0, 2**31)
COVERED = [(name, mask) for name in ALL for mask in ("tangent", "vector")]
COVERED += [(name, "householder") for name in FRAMED]


def draw(name, mask, seed):
    torch.manual_seed(seed)
    x = ALL[name].point()
    return (
        mc.CautiousManifold(ALL[name].manifold, mask),
        x,
        torch.randn_like(x),
        torch.randn_like(x),
    )


@pytest.mark.parametrize(("name", "mask"), COVERED)
@given(seed=SEEDS, a=st.floats(-100, 100), b=st.floats(-100, 100))
def test_theorem_1_normal_noise_changes_nothing(name, mask, seed, a, b):
    m, x, u, g = draw(name, mask, seed)
    noise = torch.randn_like(x)
    noisy = m.direction(
        x, u + a * (noise - m.proju(x, noise)), g + b * (noise - m.covector(x, noise))
    )
    assert_close(noisy, m.direction(x, u, g), rtol=1e-8, atol=1e-8)


def test_theorem_1_radial_noise_flips_the_ambient_mask():
    m, w, u = mc.CautiousManifold(mc.Sphere(), "ambient"), tensor(0.6, 0.8), tensor(0.8, -0.6)
    assert_close(m.direction(w, u, u), u)
    assert not m.direction(w, u + 10 * w, u - 10 * w).any()


@pytest.mark.parametrize(("name", "mask"), COVERED)
@given(seed=SEEDS)
def test_theorem_2_a_short_step_descends_unless_all_is_masked(name, mask, seed):
    m, x, u, centre = draw(name, mask, seed)
    x.requires_grad_()

    def cost(y):
        return (y - centre).abs().pow(3).sum()

    (g,), x = torch.autograd.grad(cost(x), x), x.detach()
    d = m.direction(x, u, g)
    if d.any():
        lr = 1e-5 * min(1, float(slope(g, d) / slope(d, d)))
        assert lr > 0
        assert cost(m.step(x, u, g, lr)) < cost(x)
    else:
        assert_close(m.step(x, u, g, 1.0), x)


def test_theorem_2_fails_for_the_ambient_mask():
    w, u, g = tensor(0.6, 0.8), tensor(6.8, 7.4), tensor(5.2, 8.6)
    ambient, tangent = (mc.CautiousManifold(mc.Sphere(), mask) for mask in ("ambient", "tangent"))
    assert_close(ambient.direction(w, u, g), tensor(0.8, -0.6))
    assert all(g @ ambient.step(w, u, g, lr) > g @ w for lr in (1e-1, 1e-3, 1e-6))
    assert not tangent.direction(w, u, g).any()


@pytest.mark.parametrize("mask", ["tangent", "householder", "vector"])
@pytest.mark.parametrize("values", [(1, 1, 1), (1, 1, 0.4), (1, 0.9995, 0.4), (1, 1, 0.9995)])
@pytest.mark.parametrize("rows", [3, 5])
def test_no_step_climbs_at_tied_singular_values(mask, values, rows):
    m = mc.CautiousManifold(mc.SpectralSphere(), mask)
    left = mc.Stiefel().random(1000, rows, 3, dtype=F64)
    right = mc.Stiefel().random(1000, 3, 3, dtype=F64)
    x, (u, g) = left * tensor(*values) @ right, torch.randn(2, 1000, rows, 3, dtype=F64)
    change = (g * (m.step(x, u, g, 1e-7) - x)).sum((1, 2)) / 1e-7
    assert change.max() < 1e-5
    assert change.median() < -0.01 or mask == "vector"
    assert change.mean() < -0.1


@pytest.mark.parametrize(
    ("name", "mask"), [(n, m) for n, m in COVERED if m != "vector" or n == "sphere"]
)
@given(seed=SEEDS, beta=st.floats(0.5, 0.9), opposed=st.floats(1.1, 20))
def test_theorem_3_an_empty_mask_wakes_up_when_the_closed_form_says(
    name, mask, seed, beta, opposed
):
    m, x, _, g = draw(name, mask, seed)
    if not m.ambient_metric:
        # There the theorem's m → g gives way to m → the Riemannian gradient, which may disagree
        # with g⊥ in some coordinates, but not in all.
        assert slope(g, m.direction(x, m.egrad2rgrad(x, g), g)) > 0
        return
    # From m₀ = −c·g, momentum is (1 − (1 + c)·βᵏ)·g.
    crossing = math.log(1 + opposed) / -math.log(beta)
    momentum, steps = -opposed * g, 0
    while not m.direction(x, momentum, g).any():
        momentum, steps = beta * momentum + (1 - beta) * g, steps + 1
    assert crossing - 1e-6 <= steps <= crossing + 1 + 1e-6
