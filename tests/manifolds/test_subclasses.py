"""A subclass changes what it overrides, and keeps the rest of its parent's geometry."""

import pytest
import torch
from torch.testing import assert_close

import manifold_caution as mc
from tests.zoo import F64, tensor


def test_another_retraction_keeps_the_affine_invariant_metric():
    class SecondOrder(mc.PositiveDefinite):
        def retr(self, x, u):
            return x + u + u @ torch.linalg.solve(x, u) / 2

    m, x = mc.CautiousManifold(SecondOrder()), 100 * torch.eye(2, dtype=F64)
    assert m.inner(x, x) == pytest.approx(2)
    assert_close(m.at(x).retract(x / 100), 2.5 * x)


@pytest.mark.parametrize("calls_parent", [False, True])
def test_another_retraction_keeps_the_metric_of_b(calls_parent):
    class Own(mc.GeneralizedStiefel):
        def retr(self, x, u):
            return -(super().retr(x, u) if calls_parent else self.projx(x + u))

    m, x, u = Own(tensor(1, 4).diag()), tensor([1], [0]), tensor([0], [0.5])
    assert m.inner(x, u) == pytest.approx(1)
    assert_close(m.at(x).retract(m.at(x).coordinates(u)), -(x + u) / 2**0.5)


def test_a_frame_may_come_from_a_mixin():
    class Relative:
        def to_frame(self, x, u):
            return u / x

        def from_frame(self, x, c):
            return c * x

    class Positive(Relative, mc.Manifold):
        def projx(self, x):
            return x.abs()

        def proju(self, x, u):
            return u

    assert Positive().inner(tensor(100), tensor(300)) == pytest.approx(9)
