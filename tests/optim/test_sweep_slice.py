"""A quick slice of the sweep, which tests/integrations runs in full."""

import pytest
import torch

from tests.optim.sweep import TABLE, check

STRIDE = 47
"""A prime, so that the slice does not keep to one optimizer, mask or precision."""
ROWS = range(0, len(TABLE), STRIDE)


@pytest.mark.parametrize("index", ROWS, ids=["-".join(map(str, TABLE[index])) for index in ROWS])
def test_a_slice_of_every_manifold_optimizer_and_mask(index):
    torch.manual_seed(index)
    check(*TABLE[index], torch.float32 if index % 2 else torch.float64)


def test_atlas_does_not_stall_on_a_centred_gradient_under_a_metric_with_no_frame():
    torch.manual_seed(1)  # a start from which it overshoots to where the metric is far from round
    check("own-geoopt", "Atlas", "tangent", torch.float64)
