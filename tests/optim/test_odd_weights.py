"""Gradients, views and copies that a fast path might take for the usual kind."""

import copy

import geoopt
import pytest
import torch
from torch import nn
from torch.optim import SGD, Muon
from torch.testing import assert_close

import manifold_caution as mc

MAKERS = [
    lambda p, **o: mc.SGDP(p, lr=0.1, **o),
    lambda p, **o: mc.Cautious(SGD(p, lr=0.1), **o),
]


@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize("make", MAKERS)
def test_a_gradient_of_zeros_that_has_no_memory(make, fused):
    param = nn.Parameter(torch.ones(3, 3))
    param.sgn().sum().backward()
    make([param], fused=fused).step()
    assert torch.equal(param, torch.ones(3, 3))


@pytest.mark.parametrize("make", MAKERS)
def test_a_huge_gradient_on_spheres_that_span_several_segments(make):
    layer = mc.constrain(nn.Linear(20000, 10, bias=False), "weight", mc.Sphere())
    layer.weight.grad = 1e25 * torch.randn(10, 20000)
    make(layer.parameters()).step()
    assert_close(layer.weight.norm(dim=1), torch.ones(10))


@pytest.mark.parametrize("make", MAKERS)
def test_a_padding_row_inside_one_sphere_stays_zero(make):
    table = mc.constrain(nn.Embedding(5, 4, padding_idx=0), "weight", mc.Sphere(ndim=2))
    table.weight.grad = torch.randn(5, 4)
    make(table.parameters()).step()
    assert not table.weight[0].any()


@pytest.mark.parametrize("view", [None, lambda w: w.view(2, 2, 8)])
def test_a_copied_optimizer_sees_a_constraint_that_was_replaced(view):
    first = mc.Stiefel() if view else mc.Sphere()
    layer = mc.constrain(nn.Linear(8, 4, bias=False), "weight", first, view=view)
    optimizer = mc.AdamW(layer.parameters(), lr=0.1)
    optimizer.step()
    mc.constrain(layer, "weight", first if view else mc.Stiefel())
    layer, optimizer = copy.deepcopy((layer, optimizer))
    layer.weight.grad = torch.randn(4, 8)
    optimizer.step()
    assert_close(layer.weight @ layer.weight.T, torch.eye(4))


@pytest.mark.parametrize(
    ("manifold", "view", "dtype"),
    [
        (mc.Box(-torch.arange(1.0, 5), torch.arange(1.0, 5)), lambda w: w.T, torch.float32),
        (geoopt.PoincareBall(), lambda w: w.view(4, 2, 2), torch.bfloat16),
        (mc.SpectralSphere(), lambda w: w.view(4, 2, 2), torch.float32),
        (mc.SpectralBall(), lambda w: w.view(4, 2, 2), torch.float32),
    ],
)
def test_sparse_rows_go_through_the_view_and_may_be_none(manifold, view, dtype):
    found = []
    for sparse in (True, False):
        torch.manual_seed(0)
        table = nn.Embedding(4, 4, sparse=sparse).to(dtype)
        mc.constrain(table, "weight", manifold, view=view)
        lr = 10 if isinstance(manifold, mc.Box) else 0.01
        optimizer = mc.Cautious(SGD(table.parameters(), lr=lr))
        for rows in [[0, 1], []] + [[0, 1, 2, 3]] * 10:
            optimizer.zero_grad()
            chosen = table(torch.tensor(rows, dtype=torch.long))
            (chosen * torch.randn_like(chosen)).sum().backward()
            optimizer.step()
        found.append(optimizer.state[table.weight].get("master", table.weight))
    assert_close(*found, rtol=0, atol=1e-4)


def test_a_group_cannot_repeat_a_parameter_of_another_optimizer():
    a, b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    optimizer = mc.Cautious([SGD([a]), SGD([b])])
    with pytest.raises(ValueError, match="same parameter"):
        optimizer.add_param_group({"params": [a]})
    assert len(optimizer.param_groups) == 2


def muon(layer):
    inner = Muon([{"params": []}], lr=0.01, weight_decay=0)
    inner.add_param_group({"params": [layer.weight]})
    return mc.Cautious(inner)


def test_muon_does_not_guess_what_three_axes_mean():
    with pytest.raises(ValueError, match="stack of matrices or a convolution"):
        muon(nn.Conv1d(4, 4, 3))


def test_muon_sees_a_convolution_in_a_box_as_one_matrix():
    plain = nn.Conv2d(3, 4, 3)
    boxed = mc.constrain(copy.deepcopy(plain), "weight", mc.Box(-9.0, 9.0))
    plain.weight.grad = boxed.weight.grad = torch.randn_like(plain.weight)
    muon(plain).step()
    muon(boxed).step()
    assert_close(boxed.weight, plain.weight)


def test_a_fused_torch_optimizer_resumes_in_another_memory_order():
    def stepped(layer, state=None):
        optimizer = mc.Cautious(torch.optim.AdamW([layer.weight], lr=0.01, fused=True))
        if state:
            optimizer.load_state_dict(copy.deepcopy(state))
        layer.weight.grad = torch.arange(108.0).sin().view(4, 3, 3, 3)
        optimizer.step()
        return optimizer.state_dict()

    layer = nn.Conv2d(3, 4, 3)
    state = stepped(layer)
    other = copy.deepcopy(layer).to(memory_format=torch.channels_last)
    stepped(layer, state)
    stepped(other, state)
    assert_close(other.weight, layer.weight)


def test_a_view_that_drops_signs_is_refused():
    with pytest.raises(ValueError, match="split, permute and join"):
        mc.constrain(nn.Linear(3, 3), "weight", mc.Sphere(), view=lambda w: w.abs())


def test_a_tied_weight_refuses_a_manifold_that_differs_in_a_private_setting():
    class Tagged(geoopt.Sphere):
        def __init__(self, tag):
            super().__init__()
            self._tag = tag

    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    mc.constrain(first, "weight", Tagged(1))
    with pytest.raises(ValueError, match="unconstrain"):
        mc.constrain(second, "weight", Tagged(4))
