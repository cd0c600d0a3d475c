"""`report`, against what a user can measure around a step."""

import copy
import math

import pytest
import torch
from torch import nn

import manifold_caution as mc
from tests.optim.helpers import OPTIMIZERS, network, train, wrapped

MAKERS = OPTIMIZERS | {
    "Muon": mc.Muon,
    "AdamW in torch": lambda p: mc.AdamW(p, fused=False),
    "Cautious(SGD)": wrapped(torch.optim.SGD, lr=0.1),
}


@pytest.mark.parametrize("name", MAKERS)
def test_the_last_steps_length_and_the_share_kept_are_those_of_each_weight(name):
    model = network(torch.float64)
    train(model, optimizer := MAKERS[name](model.parameters()), range(2))
    before = copy.deepcopy(model.state_dict())
    train(model, optimizer, [2])
    optimizer.zero_grad()
    found = mc.report(model, optimizer)
    assert list(found) == list(before)
    for key, p in model.named_parameters():
        assert found[key]["step"] == pytest.approx(((p - before[key]).norm() / p.norm()).item())
        assert found[key]["step"] > 0
    assert found["2.bias"]["kept"] == optimizer.kept_shares[model[2].bias]


def test_it_says_how_far_constrain_moved_a_weight_and_how_far_off_it_is_now():
    model = nn.ParameterDict({name: torch.full((2, 4), 2.0) for name in "abc"})
    mc.constrain(model, "a", mc.Sphere())
    mc.constrain(model, "b", mc.Sphere(None))
    model["a"].data *= 1.5
    found = mc.report(copy.deepcopy(model))
    assert [(row["moved"], row["violation"]) for row in found.values()] == [(0.75, 0.5), (0, 0)]
    assert math.isnan(found["a"]["step"])
    assert str(found).splitlines()[1].split() == ["a", "Sphere()", "0.75", "0.5", "nan", "nan"]


def test_another_packages_optimizer_is_refused():
    model = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="inside Cautious"):
        mc.report(model, torch.optim.SGD(model.parameters()))
