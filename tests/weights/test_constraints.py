import copy
import gc
import weakref

import geoopt
import pytest
import scipy.linalg
import torch
from torch import nn
from torch.nn.utils import parametrizations
from torch.testing import assert_close

import manifold_caution as mc
from tests.optim.helpers import assert_identical, network, through_a_file, train


@pytest.mark.parametrize("make", [lambda: nn.Linear(64, 10), lambda: nn.Conv2d(8, 16, 3)])
def test_a_weight_moves_to_the_nearest_matrix_with_orthonormal_rows(make):
    layer = make()
    keys, weight = list(layer.state_dict()), layer.weight
    nearest = scipy.linalg.polar(weight.detach().flatten(1).double())[0]
    assert mc.constrain(layer, "weight", mc.Stiefel()) is layer
    assert (list(layer.state_dict()), layer.weight) == (keys, weight)
    assert_close(weight.detach().flatten(1), torch.tensor(nearest).float())


def test_a_weight_that_is_orthogonal_already_is_unchanged():
    layer = nn.Linear(64, 100)
    before = nn.init.orthogonal_(layer.weight).detach().clone()
    assert torch.equal(mc.constrain(layer, "weight", mc.Stiefel()).weight, before)


def assigned(model):
    model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    return model


def rebuilt(model):
    saved = copy.deepcopy(model.state_dict())
    model.to("meta").to_empty(device="cpu").load_state_dict(saved)
    return model


@pytest.mark.parametrize(
    "change",
    [
        copy.deepcopy,
        lambda m: through_a_file(m, weights_only=False),
        assigned,
        rebuilt,
        lambda m: m.double(),
        lambda m: torch.compile(m, backend="aot_eager"),
    ],
)
def test_a_constraint_survives(change):
    model = change(network())
    gc.collect()
    train(model, mc.AdamW(model.parameters(), lr=0.1), range(3))
    assert len(mc.constraints(model)) == 3
    assert max(mc.violations(model).values()) < 1e-5


@pytest.mark.parametrize(
    ("bare", "advice"),
    [(torch.optim.Adam, "optimizer"), (geoopt.optim.RiemannianAdam, "torch.optim.Adam")],
)
def test_a_bare_optimizer_is_told_what_cautious_can_wrap(bare, advice):
    model = network()
    before, opt = copy.deepcopy(model.state_dict()), bare(model.parameters())
    with pytest.raises(
        RuntimeError, match=rf"Linear\.weight is constrained to Stiefel.*Cautious\({advice}"
    ):
        train(model, opt, [0])
    assert_identical(model.state_dict(), before)
    model[0].requires_grad_(False), model[2].requires_grad_(False), model[4].requires_grad_(False)
    train(model, opt, [0])  # frozen weights are safe from it
    assert not torch.equal(model[5].weight, before["5.weight"])


def test_a_tensor_replaced_after_the_optimizer_was_built_is_an_error():
    model = network()
    opt = mc.AdamW(model.parameters())
    with pytest.raises(
        RuntimeError, match=r"was replaced in its module.*Build the optimizer after"
    ):
        train(assigned(model), opt, [0])


def test_a_weight_parametrized_away_is_an_error():
    model = network()
    parametrizations.weight_norm(model[0])
    with pytest.raises(RuntimeError, match=r"no longer a parameter.*unconstrain"):
        mc.AdamW(model.parameters())
    assert list(mc.constraints(mc.unconstrain(model, "0.weight"))) == ["2.weight", "4.weight"]


def test_an_optimizer_follows_constraints_that_come_and_go():
    model = network()
    opt = mc.AdamW(model.parameters(), lr=0.1)
    train(model, opt, [0])
    mc.constrain(model, "5.weight", mc.Stiefel())
    mc.constrain(model, "2.weight", mc.Sphere(3.0))
    mc.unconstrain(model[0], "weight")
    train(model, opt, range(3))
    assert list(mc.violations(model)) == ["2.weight", "4.weight", "5.weight"]
    assert max(mc.violations(model).values()) < 1e-5
    assert not mc.Stiefel().check_point_on_manifold(model[0].weight, atol=0.01)
    assert not mc.constraints(mc.unconstrain(model))


def test_tied_weights_share_one_constraint():
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    model[1].weight = model[0].weight
    mc.constrain(model[1], "weight", mc.Sphere())
    with pytest.raises(ValueError, match=r"tied to Linear\.weight, which is on Sphere"):
        mc.constrain(model[0], "weight", mc.Stiefel())
    model(torch.arange(7)).square().sum().backward()
    mc.AdamW(model.parameters(), lr=0.1).step()
    assert_close(model[0].weight.norm(dim=1), torch.ones(7))
    assert not mc.constraints(mc.unconstrain(model, "0.weight"))


def test_violations_are_relative_distances():
    model = network()
    model.extra = geoopt.ManifoldParameter(torch.tensor([0.0, 4]), mc.Sphere(2.0))
    with torch.no_grad():
        for layer in model[:5:2]:
            layer.weight *= 1.5
    expected = {"extra": 1, "0.weight": 1.25, "2.weight": 0.5, "4.weight": 0.5}
    assert mc.violations(model) == pytest.approx(expected, rel=1e-5)


def test_a_deleted_model_is_freed_at_once():
    reference = weakref.ref(network()[0])
    assert reference() is None


def zeroed():
    layer = nn.Linear(3, 3)
    nn.init.zeros_(layer.weight)
    return layer


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (
            lambda: mc.constrain(nn.Linear(3, 3), "weights", mc.Sphere()),
            r"no parameter 'weights'. It has \['weight', 'bias'\]",
        ),
        (lambda: mc.constrain(nn.Linear(3, 3), "bias", mc.Stiefel()), r"bias has shape \(3,\)"),
        (lambda: mc.constrain(nn.Linear(3, 3).weight, "weight", mc.Sphere()), "Pass the layer"),
        (lambda: mc.constrain(zeroed(), "weight", mc.Sphere()), "no nearest point"),
        (lambda: mc.constrain(nn.LazyLinear(3), "weight", mc.Sphere()), "no shape yet"),
        (lambda: mc.unconstrain(network(), "5.weight"), "not constrained"),
    ],
)
def test_errors_name_the_cause_and_the_cure(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


@pytest.mark.parametrize("extract", [torch.fx.symbolic_trace, copy.copy])
def test_a_constraint_outlives_its_module(extract):
    model = extract(copy.deepcopy(mc.constrain(nn.Linear(6, 1), "weight", mc.Stiefel())))
    gc.collect()
    train(model, mc.AdamW(model.parameters(), lr=0.1), range(5))
    assert model.weight.norm().item() == pytest.approx(1)
    assert torch.equal(through_a_file(model.weight), model.weight)
    assert not mc.constraints(mc.unconstrain(model))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_model_cast_up_from_half_precision_is_still_constrained(dtype):
    model = network().to(dtype).float()
    train(model, mc.AdamW(model.parameters()), [0])
    assert max(mc.violations(model).values()) < 1e-5


def test_the_decay_retraction_decays_under_a_plugged_projection():
    sphere, layer = mc.Sphere(None), nn.Linear(2, 1, bias=False)
    mc.constrain(
        layer, "weight", mc.CautiousManifold(sphere, "auto", sphere.proju, retraction="decay")
    )
    expected, layer.weight.grad = 0.9 * layer.weight.detach(), torch.zeros(1, 2)
    mc.AdamW(layer.parameters(), lr=0.1, weight_decay=1).step()
    torch.testing.assert_close(layer.weight, expected)


def test_a_padding_row_is_held_under_a_diagonal_b_and_refused_where_b_mixes_it():
    table, b = nn.Embedding(6, 2, padding_idx=0), torch.arange(1.0, 7).diag()
    with pytest.raises(ValueError, match="Leave out padding_idx"):
        mc.constrain(table, "weight", mc.GeneralizedStiefel(b + 1))
    mc.constrain(table, "weight", mc.GeneralizedStiefel(b))
    table(torch.arange(6)).sum().backward()
    mc.AdamW(table.parameters(), lr=0.1).step()
    assert not table.weight[0].any()
    torch.testing.assert_close(table.weight.T @ b @ table.weight, torch.eye(2))


def test_a_box_has_its_bounds_in_the_shape_of_the_weight():
    conv = nn.Conv2d(2, 3, 3)
    low = conv.weight.detach() - 0.1
    mc.constrain(conv, "weight", mc.Box(low, torch.ones(3, 1, 1, 1)))
    conv.weight.sum().backward()
    mc.AdamW([conv.weight], lr=1).step()
    assert torch.equal(conv.weight, low)
    assert mc.violations(conv) == {"weight": 0}


@pytest.mark.parametrize(
    "release",
    [
        lambda model: mc.unconstrain(model, "0.weight"),
        lambda model: mc.unconstrain(model[0]),
        lambda model: mc.constrain(model, "0.weight", mc.Sphere()),
    ],
)
def test_a_shared_curvature_stays_in_the_model_until_its_last_weight_is_released(release):
    model = nn.Sequential(nn.Embedding(4, 3), nn.Embedding(4, 3))
    ball = geoopt.PoincareBall(learnable=True)
    for name in ("0.weight", "1.weight"):
        mc.constrain(model, name, ball)
    release(model)
    assert list(model.state_dict()) == ["0.weight", "1.weight", "1.weight_manifold.isp_c"]
    assert list(mc.unconstrain(model).state_dict()) == ["0.weight", "1.weight"]
