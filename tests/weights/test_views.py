"""Views, patterns and `project`, against the same work done by hand."""

import copy

import geoopt
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from torch.testing import assert_close

import manifold_caution as mc
from manifold_caution.weights.views import traced_view
from tests.optim.helpers import OPTIMIZERS, assert_identical, through_a_file
from tests.zoo import F64

VIEWS = {
    "columns": ((6, 4), lambda w: w.T),
    "heads": ((12, 4), lambda w: w.view(3, 2, 2, 4)),
    "heads by column": ((4, 12), lambda w: w.view(4, 6, 2).transpose(0, 1)),
    "chunks": ((8, 3), lambda w: torch.stack(w.chunk(2))),
    "transposed convolution": ((4, 3, 2, 2), lambda w: w.transpose(0, 1).flatten(1)),
    "channels": ((4, 3, 2, 2), lambda w: w.permute(0, 2, 3, 1)),
    "as it is": ((4, 3, 3), lambda w: w),
}


def holding(tensor):
    return nn.ParameterDict({"w": nn.Parameter(tensor)})


def fit(param, optimizer, view, steps=4):
    for step in range(steps):
        seen = view(param)
        target = torch.randn(seen.shape, generator=torch.Generator().manual_seed(step), dtype=F64)

        def closure(target=target):
            optimizer.zero_grad()
            loss = (view(param) - target).pow(4).sum()
            loss.backward()
            return loss

        optimizer.step(closure)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(
    "manifold", [mc.Sphere(), mc.Stiefel(), geoopt.PoincareBall(0.01)], ids=str
)
@pytest.mark.parametrize("kind", VIEWS)
def test_a_viewed_weight_steps_as_a_parameter_of_that_shape_does(kind, manifold, name):
    shape, view = VIEWS[kind]
    start = torch.randn(shape, dtype=F64)
    start = start.contiguous(memory_format=torch.channels_last) if len(shape) == 4 else start
    module = mc.constrain(holding(start), "w", manifold, view=view)
    module = through_a_file(module, weights_only=False)
    plain = geoopt.ManifoldParameter(view(module.w.detach()).contiguous().clone(), manifold)
    fit(module.w, OPTIMIZERS[name]([module.w]), view)
    fit(plain, OPTIMIZERS[name]([plain]), lambda w: w)
    assert_close(view(module.w.detach()), plain.detach().data)
    assert module.w.stride() == start.stride()
    assert mc.violations(module)["w"] < 1e-7


@pytest.mark.parametrize(
    ("kind", "channels_last", "fused"),
    [
        ("heads", False, True),
        ("columns", False, False),
        ("channels", True, True),
        ("channels", False, False),
    ],
)
def test_a_kernel_steps_a_view_whose_points_are_whole_in_memory(
    kind, channels_last, fused, kernel_runs
):
    shape, view = VIEWS[kind]
    module = holding(torch.randn(shape, dtype=F64))
    module.to(memory_format=torch.channels_last if channels_last else torch.contiguous_format)
    mc.constrain(module, "w", mc.Sphere(), view=view)
    fit(module.w, mc.AdamW(module.parameters()), view, steps=1)
    assert bool(kernel_runs) == fused


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.randoms(), st.integers(0, 5))
def test_any_split_and_permutation_is_read_off(factors, random, cut):
    order = random.sample(range(len(factors)), len(factors))
    weight = torch.randn(factors).view(torch.Size(factors[:cut]).numel(), -1)

    def function(w):
        return w.reshape(factors).permute(order).flatten(min(cut, len(factors) - 1))

    view = traced_view(function, weight.shape, "w")
    assert_identical(view.apply(weight), function(weight))
    assert_identical(view.invert(function(weight)), weight)
    assert_identical(view.apply(torch.stack([weight, -weight]), stacked=True)[1], -function(weight))


@pytest.mark.parametrize(
    "view",
    [
        lambda w: w[:2],
        lambda w: 2 * w,
        lambda w: w.flip(0),
        lambda w: w[:1].expand(4, 4),
        lambda w: w.roll(1),
        lambda w: None,
    ],
)
def test_a_view_that_does_more_than_rearrange_is_refused(view):
    with pytest.raises(ValueError, match="each entry once"):
        mc.constrain(nn.Linear(4, 4), "weight", mc.Sphere(), view=view)


@pytest.mark.parametrize(
    "module",
    [holding(torch.eye(3).repeat(4, 1, 1)), nn.ConvTranspose2d(4, 3, 2, bias=False)],
    ids=str,
)
def test_three_axes_need_a_view_unless_they_are_a_convolution(module):
    with pytest.raises(ValueError, match=r"(?s)view=lambda w: w, .*w.flatten\(1\).*transpose"):
        mc.constrain(module, "*", mc.Stiefel())


def blocks():
    torch.manual_seed(0)
    return nn.ModuleDict(
        {
            "blocks": nn.Sequential(
                *(nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 3)) for _ in range(3))
            )
        }
    )


def test_names_patterns_and_lists():
    model = mc.constrain(
        blocks(), ["blocks.*.0.weight", "blocks.1.1.weight", "*.0.0.weight"], mc.Stiefel()
    )
    assert list(mc.constraints(model)) == [
        f"blocks.{k}.weight" for k in ("0.0", "1.0", "1.1", "2.0")
    ]
    assert list(mc.constraints(mc.unconstrain(model, "*.0.weight"))) == ["blocks.1.1.weight"]
    assert (
        len(mc.constraints(mc.constrain(torch.compile(blocks()), "blocks.*.weight", mc.Sphere())))
        == 6
    )


@pytest.mark.parametrize(
    ("names", "manifold", "words"),
    [
        (["blocks.0.0.weight", "block.*"], mc.Stiefel(), "no parameter that matches 'block.\\*'"),
        ("blocks.*", mc.Stiefel(), "blocks.0.0.bias has shape"),
        ("*.weight", mc.Stiefel(), "blocks.2.1.weight has a point that is all zeros"),
        ("*.weight", mc.SpectralSphere(), "blocks.2.1.weight has a point that is all zeros"),
        ("*.weight", mc.Sphere(), "blocks.2.1.weight is not on Sphere"),
    ],
)
def test_a_call_that_fails_changes_nothing(names, manifold, words):
    model = blocks()
    nn.init.zeros_(model.blocks[2][1].weight)
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=words):
        mc.constrain(model, names, manifold)
    assert_identical(model.state_dict(), before)
    assert not mc.constraints(model)


def test_project_restores_an_average_and_the_error_names_it_and_the_path():
    model = mc.constrain(blocks(), "*.weight", mc.Stiefel(), view=lambda w: w.T)
    average = torch.optim.swa_utils.AveragedModel(model)
    for _ in range(2):
        average.update_parameters(mc.constrain(model.apply(reset), "*.weight", mc.Stiefel()))
    with pytest.raises(ValueError, match=r"blocks\.0\.0\.weight.* is not on Stiefel.*project\("):
        mc.AdamW(average.parameters())
    u, _, vh = torch.linalg.svd(average.module.blocks[1][1].weight.detach(), full_matrices=False)
    assert max(mc.violations(mc.project(average)).values()) < 1e-5
    assert_close(average.module.blocks[1][1].weight.detach(), u @ vh)


def reset(module):
    getattr(module, "reset_parameters", lambda: None)()


@pytest.mark.parametrize("tie_first", [True, False])
def test_a_copy_of_one_holder_of_a_tied_weight_keeps_the_constraint(tie_first):
    table, head = nn.Embedding(5, 3), nn.Linear(3, 5)
    head.weight = table.weight if tie_first else head.weight
    head.weight = mc.constrain(table, "weight", mc.Sphere()).weight
    copied = copy.deepcopy(head)
    optimizer = mc.AdamW(copied.parameters(), lr=0.5)
    copied(torch.ones(3)).sum().backward()
    optimizer.step()
    assert_close(copied.weight.norm(dim=1), torch.ones(5))
    assert not mc.constraints(mc.unconstrain(copied))
    assert mc.constraints(head)


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (geoopt.PoincareBall(1), geoopt.PoincareBall(4)),
        (mc.GeneralizedStiefel(torch.eye(9)), mc.GeneralizedStiefel(2 * torch.eye(9))),
        (mc.Box(-torch.ones(9, 3), 1), mc.Box(torch.zeros(9, 3), 1)),
    ],
    ids=str,
)
def test_a_tied_weight_takes_an_equal_manifold_and_no_other(first, second):
    table, head = nn.Embedding(9, 3), nn.Linear(3, 9)
    head.weight = mc.constrain(table, "weight", first).weight
    with pytest.raises(ValueError, match="is tied to"):
        mc.constrain(head, "weight", second)
    mc.AdamW(mc.constrain(head, "weight", copy.deepcopy(first)).parameters())


def test_constraining_a_layer_does_not_look_at_the_others(monkeypatch):
    model = nn.Sequential(*(nn.Linear(2, 2) for _ in range(3)))
    monkeypatch.delattr("manifold_caution.weights.records.Registry.by_tensor")
    monkeypatch.setattr(model, "named_parameters", None)
    for index in range(3):
        mc.constrain(model, f"{index}.weight", mc.Sphere())
    assert_close(model[2].weight.norm(dim=1), torch.ones(2))


def test_a_padding_row_stays_zero_through_a_view():
    table = mc.constrain(
        nn.Embedding(6, 3, padding_idx=1), "weight", mc.Stiefel(), view=lambda w: w.T
    )
    fit(table.weight, mc.AdamW(table.parameters(), lr=0.1), lambda w: w)
    assert not table.weight[1].any()
    assert_close(table.weight.T @ table.weight, torch.eye(3))


@given(st.lists(st.integers(1, 4), min_size=1, max_size=5), st.randoms(), st.integers(0, 5))
@settings(max_examples=300)
def test_the_stride_of_a_views_points_is_that_of_their_addresses(factors, random, cut):
    order = random.sample(range(len(factors)), len(factors))
    shape = (torch.Size(factors[:cut]).numel(), torch.Size(factors[cut:]).numel())
    addresses = torch.arange(shape[0] * shape[1])
    addresses = addresses.view(shape) if random.random() < 0.5 else addresses.view(shape[::-1]).T
    view = traced_view(lambda w: w.reshape(factors).permute(order), shape, "w")
    length = view.point(random.randint(1, len(factors))).numel()
    gaps = view.apply(addresses).reshape(-1, length).sort().values.diff().unique().tolist() or [1]
    assert view.stride_of_points(addresses.stride(), length) == (
        gaps[0] if len(gaps) == 1 else None
    )
