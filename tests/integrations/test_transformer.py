"""Muon on a small transformer, by an accelerator's products."""

import math

import pytest

from benchmarks.matrices import MANIFOLDS, ours, torchs, train


def test_it_trains_as_well_as_torchs():
    loss, theirs = train(ours, None, 200, products=True)[0], train(torchs, None, 200)[0]
    assert loss < 1.25 * theirs < 0.1


@pytest.mark.parametrize("name", [name for name in MANIFOLDS if MANIFOLDS[name]])
def test_huge_gradients_leave_it_finite_and_on_its_manifold(name):
    loss, violation = train(ours, MANIFOLDS[name], 160, spikes=True, products=True)
    assert math.isfinite(loss)
    assert violation < MANIFOLDS[name].tolerance
