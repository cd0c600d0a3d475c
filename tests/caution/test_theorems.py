"""The paper's three theorems, over the manifolds and masks that they cover."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

import manifold_caution as mc
from tests.zoo import F64, SOLVABLE, descending_masks, slope, tensor

SEEDS = st.integers(0, 2**31)
COVERED = [(name, mask) for name in SOLVABLE for mask in descending_masks(name)]
# Theorems 1 and 3 are about a linear tangent space.
LINEAR = [
    (n, m) for n, m in COVERED if not n.startswith(("ball", "spectral-ball", "box", "simplex"))
]


class Stepper:
    """A manifold's step on plain tensors, even where its points are pairs."""

    def __init__(self, name, mask):
        self.m = mc.CautiousManifold(SOLVABLE[name].manifold, mask)

    def direction(self, *tensors):
        return self.m.pack(self.m.direction(*map(self.m.unpack, tensors)), "")

    def step(self, x, u, g, lr):
        return self.m.pack(self.m.step(*map(self.m.unpack, (x, u, g)), lr), "")


def draw(name, mask, seed, real=F64):
    torch.manual_seed(seed)
    x = SOLVABLE[name].point(real=real)
    return Stepper(name, mask), x, torch.randn_like(x), torch.randn_like(x)


@pytest.mark.parametrize(("name", "mask"), LINEAR)
@settings(max_examples=6)
@given(seed=SEEDS, a=st.floats(-100, 100), b=st.floats(-100, 100))
def test_theorem_1_normal_noise_changes_nothing(name, mask, seed, a, b):
    m, x, u, g = draw(name, mask, seed)
    noise, space = torch.randn_like(x), m.m.at(x)
    unseen = noise - space.pushforward(space.covector(noise))
    normal = unseen if name == "own-oblique" else noise - m.m.proju(x, noise)
    noisy = m.direction(x, u + a * normal, g + b * unseen)
    assert_close(noisy, m.direction(x, u, g), rtol=1e-8, atol=1e-8)


def test_theorem_1_radial_noise_flips_the_ambient_mask():
    m, w, u = mc.CautiousManifold(mc.Sphere(), "ambient"), tensor(0.6, 0.8), tensor(0.8, -0.6)
    assert_close(m.direction(w, u, u), u)
    assert not m.direction(w, u + 10 * w, u - 10 * w).any()


@pytest.mark.parametrize(("name", "mask"), COVERED)
@pytest.mark.parametrize("real", [F64, torch.float32])
@settings(max_examples=8)
@given(seed=SEEDS)
def test_theorem_2_a_short_step_descends_unless_all_is_masked(name, mask, real, seed):
    m, x, u, centre = draw(name, mask, seed, real)
    eps = torch.finfo(real).eps
    x.requires_grad_()

    def cost(y):
        return (y - centre.to(torch.promote_types(y.dtype, F64))).abs().pow(3).sum()

    (g,), x = torch.autograd.grad(cost(x), x), x.detach()
    d = m.direction(x, u, g)
    if d.abs().max() > 100 * eps:
        lr = eps ** (1 / 3) * min(1, float(slope(g, d) / slope(d, d)))
        assert lr > 0
        rounding = 0 if real == F64 else 8 * eps * g.norm() * x.norm()
        assert cost(m.step(x, u, g, lr)) < cost(x) + rounding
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
    ("name", "mask"), [(n, m) for n, m in LINEAR if m != "vector" or n == "sphere"]
)
@settings(max_examples=3)
@given(seed=SEEDS, beta=st.floats(0.5, 0.9), opposed=st.floats(1.1, 20))
def test_theorem_3_an_empty_mask_wakes_up_when_the_closed_form_says(
    name, mask, seed, beta, opposed
):
    m, x, _, g = draw(name, mask, seed)
    gradient = m.m.egrad2rgrad(x, g)
    if (
        name == "own-oblique"
    ):  # its gradient may disagree with g⊥ in some coordinates, but not in all
        assert slope(g, m.direction(x, gradient, g)) > 0
        return
    # From m₀ = −c·g, momentum is (1 − (1 + c)·βᵏ)·g.
    crossing = math.log(1 + opposed) / -math.log(beta)
    momentum, steps = -opposed * gradient, 0
    while not m.direction(x, momentum, g).any():
        momentum, steps = beta * momentum + (1 - beta) * gradient, steps + 1
    assert crossing - 1e-6 <= steps <= crossing + 1 + 1e-6
