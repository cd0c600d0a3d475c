"""These files were saved by a release. Never write them again: migrate on loading."""

import copy
from pathlib import Path

import geoopt
import pytest
import torch
from torch import nn
from torch.testing import assert_close

import manifold_caution as mc
from tests.optim import stored
from tests.optim.helpers import OPTIMIZERS, assert_identical, network, through_a_file, train

CHECKPOINTS = Path(__file__).parent / "checkpoints"


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_state_dicts_load_whole_and_carry_on(name):
    saved = torch.load(CHECKPOINTS / f"{name}.pt", weights_only=True)
    model = network(torch.float64, 1)
    opt = OPTIMIZERS[name](model.parameters())
    opt.param_groups[0]["lr"] = 123.0
    model.load_state_dict(saved["model"])
    opt.load_state_dict(copy.deepcopy(saved["optimizer"]))
    assert_identical(opt.state_dict()["state"], saved["optimizer"]["state"])
    train(model, opt, range(5, 10))
    assert_close(model.state_dict(), saved["five steps later"])


def from_state_dicts(name):
    saved = torch.load(CHECKPOINTS / "format-1" / f"{name}.pt", weights_only=True)
    model = stored.Model(seed=1)
    opt = stored.OPTIMIZERS[name](model.parameters())
    opt.load_state_dict(saved["optimizer"])  # before the weights, on which the frames depend
    model.load_state_dict(saved["model"])
    return model, opt, saved


@pytest.mark.parametrize("name", stored.OPTIMIZERS)
def test_a_whole_pickle_with_a_weight_on_each_manifold_trains_on(name):
    model, opt = torch.load(CHECKPOINTS / "format-1" / f"{name}.whole.pt", weights_only=False)
    twin, twin_opt, saved = from_state_dicts(name)
    assert_identical(model.state_dict(), saved["model"])
    assert set(mc.constraints(model)) == set(stored.manifolds())
    before = {key: loss.item() for key, loss in model.losses().items()}
    for pair in ((model, opt), (twin, twin_opt)):
        stored.fit(*pair, 5)
    assert_identical(model.state_dict(), twin.state_dict())
    # Atlas's one trace ties all the weights together.
    for key in before if name != "Atlas" else ():
        if not key.endswith(stored.UNDER_A_METRIC):
            assert_close(getattr(model, key).detach(), saved["five steps later"][key])
    stored.fit(model, opt, 25)
    assert all(loss < 0.97 * before[key] for key, loss in model.losses().items())
    assert max(mc.violations(model).values()) < 1e-5


@pytest.mark.parametrize("name", ["AdamW", "Cautious"])
def test_moments_under_a_metric_move_to_their_frame_once(name):
    model, opt, saved = from_state_dicts(name)
    old = {key: copy.deepcopy(opt.state[p]) for key, p in model.named_parameters()}
    for _ in range(2):
        opt.step()  # without gradients, so all that happens is the migration
        opt.load_state_dict(through_a_file(opt.state_dict()))
    conformal = 2 / (1 - model.ball.detach().square().sum(-1, keepdim=True))
    assert_close(opt.state[model.ball]["exp_avg"], conformal * old["ball"]["exp_avg"])
    assert_close(opt.state[model.ball]["exp_avg_sq"], conformal**2 * old["ball"]["exp_avg_sq"])
    values, vectors = torch.linalg.eigh(model.spd.detach())
    inverse_root = vectors / values.sqrt() @ vectors.T
    assert_close(
        opt.state[model.spd]["exp_avg"], inverse_root @ old["spd"]["exp_avg"] @ inverse_root
    )
    # The next step has about Adam's usual length: the rate times the root of the dimension.
    stored.fit(model, opt, 1)
    moved = geoopt.Lorentz().dist(model.lorentz.detach(), saved["model"]["lorentz"]) / 0.01
    assert 0.5 < moved.min() <= moved.max() < 2 * 3**0.5


def test_a_state_dict_from_before_constrain_saved_the_curvature_loads():
    layer = mc.constrain(nn.Embedding(3, 2), "weight", geoopt.PoincareBall(learnable=True))
    layer.load_state_dict({"weight": torch.full((3, 2), 0.1)})
    assert layer.weight_manifold.c.item() == pytest.approx(1)


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize("name", stored.VIEWED_OPTIMIZERS)
def test_format_2_loads_whole_and_carries_on(name, whole):
    saved = torch.load(CHECKPOINTS / "format-2" / f"{name}.pt", weights_only=True)
    if whole:
        model, opt = torch.load(CHECKPOINTS / "format-2" / f"{name}.whole.pt", weights_only=False)
    else:
        model = stored.Viewed(seed=1)
        opt = stored.VIEWED_OPTIMIZERS[name](model.parameters())
        model.load_state_dict(saved["model"])
        opt.load_state_dict(copy.deepcopy(saved["optimizer"]))
    assert_identical(opt.state_dict()["state"], saved["optimizer"]["state"])
    stored.fit(model, opt, 5)
    now, then, key = model.state_dict(), saved["five steps later"], "layers.contraction.weight"
    # That release stepped on the spectral ball's tangent cone, and not by the gradient mapping.
    assert_close(now.pop(key), then.pop(key), rtol=0, atol=0.05)
    assert_close(now, then)
    assert len(mc.constraints(model)) == 15
