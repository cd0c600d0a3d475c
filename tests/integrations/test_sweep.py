import pytest
import torch

from tests.optim.sweep import TABLE, check


@pytest.mark.parametrize("index", range(len(TABLE)), ids=["-".join(map(str, row)) for row in TABLE])
def test_every_manifold_optimizer_and_mask(index):
    torch.manual_seed(index)
    check(*TABLE[index], torch.float32 if index % 2 else torch.float64)
