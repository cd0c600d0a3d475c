"""A constraint is never lost in silence, and the process is left as it was."""

import copy
import gc
import subprocess
import sys

import geoopt
import pytest
import torch
from torch import nn
from torch.nn.utils import prune
from torch.testing import assert_close

import manifold_caution as mc
from benchmarks.common import timm_optimizer
from tests.optim.helpers import descend, network, through_a_file, train


def tied(named, when):
    """Return an embedding and a head that share a weight, which is constrained by one name."""
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, 7, bias=False))
    if when == "before":
        model[1].weight = model[0].weight
    {"model": mc.constrain, "layer": lambda m, _, on: mc.constrain(m[0], "weight", on)}[named](
        model, "0.weight", mc.Sphere()
    )
    if when == "after":
        model[1].weight = model[0].weight
    return model


def assigned(model, shared=True):
    state = copy.deepcopy(model.state_dict())
    model.load_state_dict(
        state if shared else {k: v.clone() for k, v in state.items()}, assign=True
    )
    return model


CHANGES = {
    "assigned": assigned,
    "assigned apart": lambda model: assigned(model, shared=False),
    "the head copied": lambda model: copy.deepcopy(model[1]),
    "the head pickled": lambda model: through_a_file(model[1], weights_only=False),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("named", ["model", "layer"])
def test_every_holder_of_a_tied_weight_keeps_the_constraint(named, when, change):
    model = CHANGES[change](tied(named, when))
    gc.collect()
    optimizer = mc.AdamW(model.parameters(), lr=0.05)
    descend(optimizer, lambda: sum((p - 1).square().sum() for p in model.parameters()), 50)
    for p in model.parameters():
        assert_close(p.norm(dim=1), torch.ones(7))


def test_one_name_replaces_or_removes_the_constraint_of_every_holder():
    model = mc.constrain(tied("layer", "before"), "0.weight", mc.Sphere(2.0))
    assert mc.constraints(copy.deepcopy(model[1]))["weight"].radius == 2
    assert not mc.constraints(copy.deepcopy(mc.unconstrain(model, "0.weight")[1]))


def test_a_pruned_weight_is_free_once_it_is_unconstrained():
    layer = mc.constrain(nn.Linear(3, 3), "weight", mc.Sphere())
    prune.identity(layer, "weight")
    assert not mc.constraints(mc.unconstrain(layer, "weight"))


def test_the_hooks_exist_only_while_a_constraint_does():
    program = """
import copy, torch
from torch.nn.modules.module import _global_parameter_registration_hooks as on_parameters
from torch.optim.optimizer import _global_optimizer_pre_hooks as on_steps
plain = torch.nn.Parameter.__deepcopy__
import manifold_caution as mc
def hooks():
    return len(on_parameters) + len(on_steps)
counts = [hooks()]
layer = mc.constrain(torch.nn.Linear(2, 2), "weight", mc.Sphere())
twin = copy.deepcopy(layer)
mc.unconstrain(layer)
counts.append(hooks())
del twin
counts.append(hooks())
counts.append(mc.constrain(layer, "weight", mc.Sphere()) and hooks())
counts.append(mc.unconstrain(layer) and hooks())
print(counts, torch.nn.Parameter.__deepcopy__ is plain)
"""
    printed = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert printed == "[0, 2, 0, 2, 0] True\n"


def test_constrain_adopts_a_manifold_parameter_so_that_it_survives_assignment():
    model = nn.ParameterDict(
        {"heads": geoopt.ManifoldParameter(mc.Stiefel().random(2, 5, 3).data, geoopt.Stiefel())}
    )
    model = assigned(mc.constrain(model))
    assert type(model.heads) is nn.Parameter
    descend(mc.AdamW(model.parameters(), lr=0.1), model.heads.sum, 3)
    assert_close(model.heads.mT @ model.heads, torch.eye(3).expand(2, 3, 3))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("point", mc.Stiefel()), "ManifoldParameter on Sphere.*leave the manifold out"),
        (("plain",), "plain is not a ManifoldParameter"),
    ],
)
def test_adoption_needs_a_manifold_parameter_and_no_other_manifold(arguments, message):
    point = geoopt.ManifoldParameter(torch.eye(2), mc.Sphere())
    with pytest.raises(TypeError, match=message):
        mc.constrain(nn.ParameterDict({"point": point, "plain": torch.ones(2)}), *arguments)


def flattened(params):
    """Make the parameters views of one flat parameter, and return it."""
    params = list(params)
    flat = nn.Parameter(torch.cat([p.detach().flatten() for p in params]))
    for p, part in zip(params, flat.detach().split([p.numel() for p in params]), strict=True):
        p.data = part.view_as(p)
    flat.grad = torch.ones_like(flat)
    return flat


@pytest.mark.parametrize("make", [mc.AdamW, torch.optim.AdamW])
def test_a_flat_parameter_that_hides_a_constrained_weight_is_refused(make):
    model = mc.constrain(nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), "1.weight", mc.Sphere())
    with pytest.raises(RuntimeError, match=r"1\.weight is constrained.*another tensor"):
        make([flattened(model.parameters())]).step()
    make([model[0].bias, model[1].bias]).step()  # its neighbours in memory are free


@pytest.mark.parametrize("make", [mc.AdamW, lambda p: mc.Cautious(torch.optim.AdamW(p))])
def test_a_weight_swapped_out_of_its_group_for_a_flat_copy_is_an_error(make):
    model = network()
    optimizer = make(model.named_parameters())
    flat = nn.Parameter(nn.utils.parameters_to_vector(model.parameters()).detach())
    optimizer.param_groups[0]["params"], flat.grad = [flat], torch.ones_like(flat)
    with pytest.raises(RuntimeError, match=r"0\.weight is on Stiefel.*taken its place"):
        optimizer.step()


@pytest.mark.parametrize(
    ("saved_on", "loaded_on", "dtype"),
    [
        (mc.Stiefel(), mc.Sphere(None), torch.float32),
        (mc.Sphere(), geoopt.PoincareBall(), torch.bfloat16),
    ],
)
def test_a_state_from_another_manifold_is_refused(saved_on, loaded_on, dtype):
    saved, other, rescaled = (
        mc.AdamW(mc.constrain(nn.Linear(6, 1, dtype=dtype), "weight", on).named_parameters())
        for on in (saved_on, loaded_on, mc.CautiousManifold(type(saved_on)(2.0), "vector"))
    )
    with pytest.raises(ValueError, match=rf"weight was on {type(saved_on).__name__}.*is on \w+"):
        other.load_state_dict(saved.state_dict())
    rescaled.load_state_dict(saved.state_dict())  # another radius or mask is the same kind


def test_the_advice_on_lookahead_works():
    lookahead, model = timm_optimizer("lookahead").Lookahead, network()
    with pytest.raises(TypeError, match=r"Lookahead\(Cautious\(optimizer\)\).*project\(model\)"):
        mc.Cautious(lookahead(torch.optim.Adam(model.parameters())))
    optimizer, losses = lookahead(mc.Cautious(torch.optim.Adam(model.parameters(), 0.02)), k=3), []
    for _ in range(30):
        losses += train(model, optimizer, [0])
        mc.project(model)
    assert losses[-1] < losses[0] / 2
    assert max(mc.violations(model).values()) < 1e-5


def test_a_second_name_that_is_deleted_again_leaves_the_constraint_as_it_was():
    layer = mc.constrain(nn.Linear(6, 1), "weight", mc.Sphere())
    prune.remove(prune.l1_unstructured(layer, "weight", 0.3), "weight")  # by way of "weight_orig"
    train(mc.project(layer), mc.AdamW(layer.parameters(), lr=0.1), range(2))
    assert mc.violations(layer) == {"weight": pytest.approx(0, abs=1e-6)}


def test_geoopts_optimizer_still_takes_a_manifold_parameter_that_was_adopted():
    point = geoopt.ManifoldParameter(torch.tensor([1.0, 0]), geoopt.Sphere())
    model = mc.constrain(nn.ParameterDict({"point": point}))
    descend(geoopt.optim.RiemannianSGD(model.parameters(), 0.1), point.sum, 1)
    assert (point[1] < 0, point.norm().item()) == (True, pytest.approx(1))


@pytest.mark.parametrize("way", ["after to_empty", "to the other's weight"])
def test_a_late_tie_is_recorded_on_both(way):
    model = tied("layer", when=None)
    if way == "after to_empty":
        model.to("meta").to_empty(device="cpu")
        model[1].weight = model[0].weight
        nn.init.normal_(model[0].weight)
    else:
        model[0].weight = model[1].weight
        mc.project(model)
    assert list(mc.constraints(copy.deepcopy(model[1]))) == ["weight"]


def test_an_alias_of_a_weight_in_another_memory_order_is_refused():
    conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    with pytest.raises(RuntimeError, match="another tensor"):
        mc.AdamW([nn.Parameter(mc.constrain(conv, "weight", mc.Sphere()).weight.detach())])


def test_a_table_may_grow_if_its_optimizer_gets_the_new_one():
    table = mc.constrain(nn.Embedding(3, 4), "weight", mc.Sphere())
    optimizer = mc.AdamW(table.parameters(), lr=0.1)
    for _ in range(2):
        descend(optimizer, table.weight.sum, 1)
        table.weight = nn.Parameter(table.weight.detach().repeat(2, 1))
        optimizer.param_groups[0]["params"] = [table.weight]
    assert_close(table.weight.norm(dim=1), torch.ones(12))
