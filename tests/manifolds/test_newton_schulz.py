"""The iterations by matrix products stay inside their intervals, under the worst rounding."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

import manifold_caution as mc
from benchmarks.counting import Accelerator
from manifold_caution.manifolds import newton_schulz
from manifold_caution.optim.muon import QUINTIC

SHAPES = [(2, 2, 2), (2, 2, 1), (2, 3, 2), (3, 2, 1), (3, 3, 3), (3, 3, 2), (4, 3, 1), (2, 6, 2)]
"""Rows, columns and rank."""
COUNT = 1_000_000 // len(SHAPES)


def product_by_terms(a, b):
    return sum(a[..., :, k, None] * b[..., k, None, :] for k in range(a.shape[-1]))


class EachTermRounded(TorchFunctionMode):
    """A GPU adds a product's terms up in float32. This rounds each term, and each partial sum."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (torch.matmul, torch.Tensor.matmul, torch.Tensor.__matmul__):
            return product_by_terms(*args)
        if func in (torch.baddbmm, torch.Tensor.baddbmm_):
            product = kwargs["alpha"] * product_by_terms(*args[1:])
            return kwargs["beta"] * args[0] + product if kwargs["beta"] else product
        return func(*args, **(kwargs or {}))


def random_matrices(rows, columns, rank):
    left = torch.randn(COUNT, rows, rank) * 10 ** (-3 * torch.rand(COUNT, 1, rank) ** 3)
    return left @ torch.randn(COUNT, rank, columns)


def has_norm_under(x, bound):
    room = bound**2 * torch.eye(x.shape[-1]) - x.float().mT @ x.float()
    return bool(x.isfinite().all() and not torch.linalg.cholesky_ex(room).info.any())


@pytest.fixture
def squared(monkeypatch):
    """List the float16 matrices that are squared, which are the iterations' inputs."""
    inputs, gram = [], newton_schulz._gram

    def listing(x):
        inputs.extend([x.clone()] * (x.dtype == torch.float16))
        return gram(x)

    monkeypatch.setattr(newton_schulz, "_gram", listing)
    return inputs


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_quintic_stays_where_it_cannot_diverge(shape, squared):
    x = random_matrices(*shape) * 10 ** torch.empty(COUNT, 1, 1).uniform_(-30, 30)
    with Accelerator(), EachTermRounded():
        result = newton_schulz.orthogonalized(x, QUINTIC, 5, 0.0)
    assert len(squared) == 5
    assert all(has_norm_under(matrix, 1.25) for matrix in (*squared, result))
    assert result.float().norm(dim=(1, 2)).min() > 0.6


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_clip_keeps_signs_after_a_step_of_any_length(shape, squared):
    x = mc.SpectralBall().projx(3 * torch.randn(COUNT, *shape[:2]))
    v = random_matrices(*shape) * 10 ** torch.empty(COUNT, 1, 1).uniform_(-4, 4)
    space = newton_schulz.Shortening(mc.SpectralBall(), x)
    space.radius = 1.0
    with Accelerator(), EachTermRounded():
        y, step = space.end_of(v)
        squared.clear()
        result = newton_schulz.clipped(y.clone(), step)
    assert has_norm_under(y, (1 + newton_schulz.GREATEST_EXCESS) ** 0.5)
    assert len(squared) > 5
    assert all(has_norm_under(matrix, 1.08) for matrix in squared)
    assert has_norm_under(result, 1.02)  # which the retraction then divides out


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_the_polar_factor_is_orthonormal_after_a_step_of_any_length(shape):
    x = mc.Stiefel().random(COUNT, *shape[:2], dtype=torch.float32).data
    v = random_matrices(*shape) * 10 ** torch.empty(COUNT, 1, 1).uniform_(-4, 4)
    with Accelerator(), EachTermRounded():
        space = mc.Stiefel().stepping_at(x, "polar", {})
        result = space.retract(space.project(v))
    assert mc.Stiefel().defect(result).max() < mc.Stiefel().tolerance
