"""Inputs that once went wrong under default settings, each with its kind."""

import math
import warnings

import geoopt
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as distributed
from torch.testing import assert_close

import manifold_caution as mc
from manifold_caution.manifolds import linalg
from tests.optim.helpers import OPTIMIZERS, assert_identical, descend, network, on, train
from tests.zoo import ALL, OURS


@pytest.mark.parametrize(
    "manifold",
    [mc.Stiefel(), mc.Grassmann(), mc.Rotations(), mc.SpectralBall(), mc.SpectralSphere()],
)
def test_a_large_weight_is_constrained_though_its_svd_has_three_digits(manifold, monkeypatch):
    def as_on_cuda(a, svd=torch.linalg.svd, **options):
        return tuple(factor + 2.5e-4 * torch.randn_like(factor) for factor in svd(a, **options))

    layer = nn.Linear(768, 768)
    nearest = manifold.projx(layer.weight.detach().double())
    monkeypatch.setattr(torch.linalg, "svd", as_on_cuda)
    mc.constrain(layer, "weight", manifold)
    assert manifold.defect(layer.weight.detach().double()) < 1e-5
    assert_close(layer.weight.double(), nearest, rtol=0, atol=3e-3)


@pytest.fixture(params=["on the host", "without waiting"])
def either_retraction(request, monkeypatch):
    if request.param == "without waiting":
        monkeypatch.setattr(
            "manifold_caution.manifolds.orthonormal.orthonormalize_step", linalg.cholesky_qr2
        )


@pytest.mark.usefixtures("either_retraction")
@pytest.mark.parametrize("retraction", ["qr", "polar", "cayley", "exp"])
@pytest.mark.parametrize("size", [1e3, 1e10, 1e25])
def test_a_huge_gradient_leaves_a_rotation(size, retraction):
    p = on(
        mc.CautiousManifold(mc.Rotations(), retraction=retraction), 20, 3, 3, dtype=torch.float32
    )
    p.grad = size * torch.randn_like(p)
    mc.Cautious(torch.optim.SGD([p], lr=0.01)).step()
    assert_close(p.mT @ p, torch.eye(3).expand_as(p))
    assert (p.det() > 0).all()


@pytest.mark.usefixtures("either_retraction")
@pytest.mark.parametrize("shape", [(768, 8), (200, 200), (3, 50)])
@pytest.mark.parametrize("size", [1e-3, 10, 1e4, 1e15])
def test_a_step_of_rank_one_and_any_length_leaves_an_orthonormal_matrix(size, shape):
    p = on(mc.Stiefel(), *shape, dtype=torch.float32)
    p.grad = size * torch.randn(shape[0], 1) * torch.randn(shape[1])
    mc.SGDP([p], lr=1, mask=None).step()
    assert mc.Stiefel().defect(p.double()) < 1e-5


@pytest.mark.parametrize("size", [1e10, 1e25])
@pytest.mark.parametrize("name", [*OURS, "geoopt-poincare", "geoopt-lorentz", "geoopt-product"])
def test_a_finite_gradient_leaves_a_point_of_every_manifold(name, size):
    case = ALL[name]
    start = case.point((20,), torch.float32)
    p = geoopt.ManifoldParameter(start.clone(), case.manifold)
    p.grad = size * torch.randn_like(p)
    mc.Cautious(torch.optim.SGD([p], lr=0.01)).step()
    assert p.isfinite().all()
    assert case.violation(p, start) < 1e-4


@pytest.mark.parametrize(
    "manifold",
    [geoopt.PoincareBall(4.0), geoopt.ProductManifold((geoopt.PoincareBall(4.0), 10))],
    ids=["alone", "in a product"],
)
def test_a_weight_outside_an_open_ball_shrinks_as_a_whole(manifold):
    table = nn.Embedding(1000, 10)
    before = table.weight.detach().clone()
    mc.constrain(table, "weight", manifold)
    assert_close(table.weight, before * 0.05 / before.norm(dim=1).max())


def test_one_point_that_is_rounded_onto_the_rim_moves_alone():
    table = nn.Embedding.from_pretrained(torch.tensor([[0.0, 1], [0.5, 0.5]]))
    mc.constrain(table, "weight", geoopt.PoincareBall())
    assert_close(table.weight, torch.tensor([[0, 0.996], [0.5, 0.5]]))


@pytest.mark.parametrize("manifold", [geoopt.PoincareBall, geoopt.Lorentz])
@pytest.mark.parametrize(
    "make",
    [
        lambda p: mc.AdamW(p, 0.05),
        lambda p: mc.SGDP(p, 0.05, weight_decay=0.1),
        lambda p: mc.Cautious(torch.optim.AdamW(p, 0.05)),
        lambda p: mc.Cautious(torch.optim.SGD(p, 0.05, weight_decay=0.1)),
        lambda p: mc.Atlas(p, 0.05, 30, 0.1, probe_every=None, safe_step=False),
    ],
)
def test_weight_decay_leaves_a_curvature_alone(make, manifold):
    table = mc.constrain(nn.Embedding(5, 3), "weight", manifold(4.0, learnable=True))
    (curvature,), table.plain = table.weight_manifold.parameters(), nn.Parameter(torch.ones(1))
    before = curvature.detach().clone()
    descend(make(table.parameters()), lambda: 0 * sum(p.sum() for p in table.parameters()), 30)
    assert_identical(curvature.detach(), before)
    assert table.plain < 0.99


def test_atlas_probes_again_after_a_first_batch_of_nan():
    def stats(first_batches):
        p = nn.Parameter(torch.ones(3))
        optimizer = mc.Atlas([p], total_steps=100, probe_every=50)
        for factor in (*first_batches, 1):

            def closure(factor=factor):
                optimizer.zero_grad()
                (loss := factor * p @ p).backward()
                return loss

            optimizer.step(closure)
        return optimizer.stats

    assert stats([math.nan, math.inf]).radius == stats([]).radius == 6**0.5


def test_a_warning_in_atlass_closure_is_shown_once():
    model = network()
    model.register_forward_hook(lambda *_: warnings.warn("in the closure", stacklevel=1))
    optimizer = OPTIMIZERS["Atlas"](model.parameters())
    with warnings.catch_warnings(record=True, action="default") as shown:
        before = list(warnings.filters)
        train(model, optimizer, range(5))
        assert warnings.filters == before
    assert [str(warning.message) for warning in shown] == ["in the closure"]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("flatten", [False, True])
def test_adagrad_beside_adamw_resumes_from_a_distributed_checkpoint(flatten, tmp_path):
    options = distributed.StateDictOptions(flatten_optimizer_state_dict=flatten)

    def start(seed):
        params = list((model := network(seed=seed)).parameters())
        inner = torch.optim.Adagrad(params[:3], initial_accumulator_value=0.1)
        return model, mc.Cautious([inner, torch.optim.AdamW(params[3:], lr=0.01)])

    def state(model, optimizer):
        parts = distributed.get_state_dict(model, optimizer, options=options)
        return dict(zip(("model_state_dict", "optim_state_dict"), parts, strict=True))

    straight, resumed = start(0), start(1)
    train(*straight, range(4))
    dcp.save(state(*straight), checkpoint_id=tmp_path)
    dcp.load(loaded := state(*resumed), checkpoint_id=tmp_path)
    distributed.set_state_dict(*resumed, **loaded, options=options)
    for pair in (straight, resumed):
        train(*pair, range(4, 8))
    assert_identical(resumed[0].state_dict(), straight[0].state_dict())


@pytest.mark.parametrize("name", ["AdamW", "AdamP", "SGDP", "Atlas"])
def test_a_model_that_is_cast_between_two_steps_trains_on(name):
    model = network()
    optimizer = OPTIMIZERS[name](model.parameters())
    first = train(model, optimizer, [0] * 25)[0]
    assert train(model.double(), optimizer, [0] * 5)[-1] < first / 2


def test_project_moves_only_the_rows_that_are_outside_the_ball():
    table = nn.Embedding.from_pretrained(torch.tensor([[0.0, 0.9], [0.5, 0.5]]))
    mc.constrain(table, "weight", geoopt.PoincareBall()).weight[0] *= 3
    assert_close(mc.project(table).weight, torch.tensor([[0, 0.996], [0.5, 0.5]]))


def test_a_large_svd_under_vmap():
    x = torch.randn(2, 40, 40, dtype=torch.float64)
    assert_close(torch.vmap(mc.Stiefel().projx)(x), mc.Stiefel().projx(x))


@pytest.mark.parametrize("fused", [None, False])
def test_two_parameters_on_one_memory_each_take_their_step(fused):
    params = [nn.Parameter(x) for x in [torch.zeros(3)] * 2]
    params[0].grad, params[1].grad = torch.tensor([[1.0] * 3, [2] * 3])
    mc.SGDP(params, lr=1, fused=fused).step()
    assert params[0].tolist() == [-3] * 3


@pytest.mark.parametrize("name", ["AdamW", "Cautious"])
def test_a_step_in_inference_mode_and_a_state_in_another_order(name):
    def run(is_odd):
        model = network()
        optimizer = OPTIMIZERS[name](model.parameters())
        model(torch.ones(6)).backward()
        with torch.inference_mode(is_odd):
            optimizer.step()
        state = optimizer.state[model[5].weight]
        state["exp_avg"] = state["exp_avg"].T.contiguous().T if is_odd else state["exp_avg"]
        train(model, optimizer, [0])
        return model.state_dict()

    assert_close(run(is_odd=True), run(is_odd=False))


@pytest.mark.parametrize("in_silence", [False, True])
def test_an_svd_that_lapack_fails_is_found_another_way(in_silence, monkeypatch):
    x = torch.randn(2, 40, 30) / 6
    u, s, vh = torch.linalg.svd(x, full_matrices=False)

    def failing(a, **options):
        if not in_silence:
            raise torch.linalg.LinAlgError("failed to converge")
        return u.index_fill(-1, torch.tensor(3), torch.nan), s, vh

    monkeypatch.setattr(torch.linalg, "svd", failing)
    assert_close(mc.SpectralSphere().projx(x), u * s.clamp_max(1).unsqueeze(-2) @ vh)
