"""A user's update rule, against the optimizer that it is written from."""

from dataclasses import dataclass

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import manifold_caution as mc
from benchmarks.common import timm_optimizer
from tests.optim.helpers import assert_identical, network, on, through_a_file, train
from tests.zoo import F64


@dataclass
class Lion(mc.Rule):
    betas: tuple = (0.9, 0.99)

    buffers = ("exp_avg",)
    is_entrywise = True

    def propose(self, space, grad, state):
        update = state["exp_avg"].lerp(grad, 1 - self.betas[0]).sign()
        state["exp_avg"].lerp_(grad, 1 - self.betas[1])
        return update


class Normalized(mc.Rule):
    """It needs the whole weight, replaces its buffer, and reads the count of steps."""

    buffers = ("last",)

    def propose(self, space, grad, state):
        update, state["last"] = grad + state["last"], grad
        return update / update.norm() / state["step"]


@pytest.mark.parametrize("mask", ["tangent", "householder", None])
def test_an_entrywise_rule_is_the_wrapped_optimizer(mask):
    ours, theirs = network(F64), network(F64)
    rule = mc.RuleOptimizer(ours.parameters(), Lion((0.8, 0.9)), 0.01, 0.1, mask=mask)
    lion = timm_optimizer("lion").Lion(theirs.parameters(), 0.01, (0.8, 0.9), 0.1)
    train(ours, rule, range(10))
    train(theirs, mc.Cautious(lion, mask, decoupled_weight_decay=True), range(10))
    assert_close(ours.state_dict(), theirs.state_dict())


def test_any_other_rule_sees_each_weight_alone_and_may_keep_its_gradient():
    params = [nn.Parameter(torch.zeros(2)) for _ in range(2)]
    optimizer = mc.RuleOptimizer(params, Normalized(), lr=1, mask=None)
    params[0].grad, params[1].grad = torch.tensor([[3.0, 0], [0, 7]])
    optimizer.step()
    params[0].grad.copy_(torch.tensor([0.0, 4]))
    optimizer.step()
    assert_close(torch.stack(params), torch.tensor([[-1.3, -0.4], [0, -1.5]]))


def test_a_rules_fields_are_options_of_each_group_and_are_saved():
    def start(betas):
        torch.manual_seed(0)
        params = [on(mc.Stiefel(), 4, 2, dtype=torch.bfloat16), nn.Parameter(torch.ones(3))]
        groups = [{"params": params[:1]}, {"params": params[1:], "betas": betas}]
        for p in params:
            p.grad = torch.ones_like(p)
        return params, mc.RuleOptimizer(groups, Lion())

    params, optimizer = start((0.5, 0.75))
    optimizer.step()
    assert optimizer.state[params[1]]["exp_avg"].tolist() == [0.25] * 3
    for resumed in (start((0.0, 0.0))[1], through_a_file(optimizer, weights_only=False)):
        resumed.load_state_dict(through_a_file(optimizer.state_dict()))
        assert [group["betas"] for group in resumed.param_groups] == [(0.9, 0.99), (0.5, 0.75)]
        assert_identical(resumed.state_dict()["state"], optimizer.state_dict()["state"])


def test_a_class_in_place_of_a_rule_is_named():
    with pytest.raises(ValueError, match="rule must be an instance"):
        mc.RuleOptimizer(nn.Linear(2, 2).parameters(), Lion)


class Factored(mc.Rule):
    """It makes its own state, of other shapes than the weight's."""

    def propose(self, space, grad, state):
        state["rows"] = state.get("rows", 0) + grad.square().sum(1, keepdim=True)
        return (grad / state["rows"].sqrt()).bfloat16()


def test_a_rule_keeps_a_state_of_any_shape_and_may_return_any_dtype():
    layer = mc.constrain(nn.Linear(4, 2, bias=False), "weight", mc.Stiefel(), view=lambda w: w.T)
    optimizer, layer.weight.grad = mc.RuleOptimizer([layer.weight], Factored()), torch.ones(2, 4)
    tangent = mc.Stiefel().proju(layer.weight.detach(), layer.weight.grad)
    optimizer.param_groups[0]["lr"] = 0
    for _ in range(3):
        optimizer.step()
        optimizer.load_state_dict(through_a_file(optimizer.state_dict()))
    assert_close(optimizer.state[layer.weight]["rows"][:, 0], 3 * tangent.square().sum(0))


def test_what_a_subclass_adds_to_a_rule_is_kept():
    class Scaled(Lion):
        def __init__(self, scale):
            self.scale = scale

        def propose(self, space, grad, state):
            return self.scale * super().propose(space, grad, state)

    p = nn.Parameter(torch.zeros(1))
    p.grad = torch.ones(1)
    mc.RuleOptimizer([p], Scaled(3), lr=1).step()
    assert p.item() == -3


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"propose": lambda *_: None}, "Mistaken must give its update.*but gave None"),
        ({"propose": lambda _, __, grad, state: grad.mean(0)}, r"shape \(2, 3\), but gave \(3,\)"),
        ({"propose": lambda _, __, grad, state: state.setdefault("m", grad)}, "Add 'm' to them"),
        ({"buffers": "m"}, r"a tuple of names, such as \('m',\)"),
        ({"__annotations__": {"lr": float}, "lr": 0.5}, "field 'lr', which is an option"),
    ],
)
def test_a_mistake_in_a_rule_is_named_and_moves_no_weight(members, message):
    p = nn.Parameter(torch.zeros(2, 3))
    p.grad = torch.ones(2, 3)
    with pytest.raises(ValueError, match=message):
        mc.RuleOptimizer([p], dataclass(type("Mistaken", (Lion,), members))()).step()
    assert not p.any()
