"""`save_constraints` and `load_constraints`, and a function in place of a manifold."""

import copy
import json

import geoopt
import pytest
import torch
from torch import nn

import manifold_caution as mc
from manifold_caution.manifolds.equality import same_manifold
from tests.optim.helpers import assert_identical, descend

MANIFOLDS = [
    mc.Sphere(None, 2),
    mc.Sphere(radius=3),
    mc.Euclidean(ndim=1),
    mc.Stiefel(0.5),
    mc.Grassmann(),
    mc.Rotations(),
    mc.PositiveDefinite(),
    mc.SpectralSphere(2.0),
    mc.SpectralBall(0.1),
    mc.Ball(0.3, 2),
    mc.Box(0.0),
    mc.Box(torch.linspace(-1, 0, 4), 0.1),
    mc.Simplex(),
    mc.GeneralizedStiefel(torch.eye(4) + 0.1),
    mc.CautiousManifold(mc.SpectralSphere(), "householder", retraction="rescale"),
    geoopt.PoincareBall(0.3),
    geoopt.Lorentz(2.0),
    geoopt.Stereographic(0.5),
    geoopt.Stiefel(),
    geoopt.Sphere(intersection=torch.eye(4)[:, :3]),
    geoopt.SymmetricPositiveDefinite(),
    geoopt.Scaled(geoopt.Sphere(), 2.0),
    geoopt.ProductManifold((geoopt.Sphere(), 2), (geoopt.Euclidean(1), 2)),
]


def layers():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    for part in model:
        part.weight.data = part.weight.data @ part.weight.data.T + torch.eye(4) / 10
    return model


def train(model, steps=3):
    x = torch.linspace(-1, 1, 12).view(3, 4)
    descend(mc.AdamW(model.parameters(), 0.01), lambda: model(x).square().sum(), steps)


@pytest.mark.parametrize("manifold", MANIFOLDS, ids=lambda m: repr(m)[:40])
def test_a_loaded_model_keeps_its_bits_and_trains_as_the_saved_one(manifold, tmp_path):
    model = mc.constrain(layers(), "*.weight", manifold, view=lambda w: w.T)
    train(model)
    mc.save_constraints(model, tmp_path := tmp_path / "new-v1.5")
    json.loads((tmp_path / "manifold_constraints.json").read_text(), parse_constant=pytest.fail)
    (loaded := layers()).load_state_dict(model.state_dict())
    mc.load_constraints(loaded, str(tmp_path))
    assert_identical(loaded.state_dict(), model.state_dict())
    assert type(mc.constraints(loaded)["1.weight"]) is type(manifold)
    train(model), train(loaded)
    assert_identical(loaded.state_dict(), model.state_dict())


@pytest.mark.parametrize("is_held", [False, True])
def test_a_learned_curvature_is_restored_and_shared(is_held, tmp_path):
    def build():
        model = layers()
        if is_held:
            model[1].ball = geoopt.PoincareBall(learnable=True)
        return model

    model, loaded = build(), build()
    ball = model[1].ball if is_held else geoopt.PoincareBall(learnable=True)
    train(mc.constrain(model, "*.weight", ball))
    mc.save_constraints(model, tmp_path / "c.json")
    loaded.load_state_dict(model.state_dict(), strict=False)
    first, second = mc.constraints(mc.load_constraints(loaded, tmp_path / "c.json")).values()
    assert first is second
    assert first.isp_c.requires_grad
    assert_identical(loaded.state_dict(), model.state_dict())


def test_a_manifold_with_a_users_function_is_refused_and_no_file_is_written(tmp_path):
    manifold = mc.CautiousManifold(mc.Sphere(), mask=lambda u, g: u * g > 0)
    with pytest.raises(TypeError, match=r"1\.weight cannot be saved without code"):
        mc.save_constraints(mc.constrain(layers(), "1.weight", manifold), tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"Sphere"', '"os.system"', "os.system"),
        ('"1.weight"', '"2.weight"', "no parameter '2.weight'"),
        ('"shape": [4, 4]', '"shape": [2, 8]', "was saved as"),
        ('"order": [0]', '"order": [1]', "not a rearrangement"),
        ('"format": 1', '"format": 7', "format is 7"),
        ("{", "", "JSONDecodeError"),
    ],
)
def test_a_file_that_does_not_fit_is_refused_and_changes_nothing(old, new, message, tmp_path):
    file, model = tmp_path / "c.json", layers()
    mc.save_constraints(mc.constrain(layers(), "*.weight", mc.Sphere()), file)
    file.write_text(file.read_text().replace(old, new))
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(ValueError, match=message):
        mc.load_constraints(model, file)
    assert not mc.constraints(model)
    assert_identical(model.state_dict(), before)


def test_a_function_gives_each_weight_its_manifold():
    model = nn.Sequential(nn.Linear(2, 8), nn.Linear(8, 2))
    mc.constrain(model, "*.weight", lambda w: mc.SpectralSphere((w.shape[0] / w.shape[1]) ** 0.5))
    assert same_manifold([*mc.constraints(model).values()], [*map(mc.SpectralSphere, (2.0, 0.5))])
    mc.constrain(mc.unconstrain(model), "*", lambda w: mc.Sphere() if w.ndim == 2 else None)
    assert list(mc.constraints(model)) == ["0.weight", "1.weight"]
    with pytest.raises(ValueError, match=r"The result for 0\.bias must be a manifold"):
        mc.constrain(model, "0.bias", lambda w: 2.0)
