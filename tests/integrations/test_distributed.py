"""Two processes, on gloo over loopback, give the result of one."""

import os
import subprocess
import sys
from datetime import timedelta
from functools import partial
from unittest.mock import patch

import geoopt
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.tensor import DTensor, Shard
from torch.testing import assert_close

import manifold_caution as mc
from manifold_caution.optim.step import Step
from tests.kernels.cases import KINDS
from tests.optim.helpers import OPTIMIZERS, assert_identical, network, train, wrapped

pytestmark = pytest.mark.filterwarnings("ignore")  # torch's advice on loading in one process

F64 = torch.float64
VARIANTS = OPTIMIZERS | {
    "Muon": mc.Muon,
    "Muon, masked": lambda p: mc.Muon(p, mask="tangent", cautious_decay=True),
    "AdamW, relative": lambda p: mc.AdamW(p, 1e-2, relative=True),
    "AdamP, householder": lambda p: mc.AdamP(p, 1e-2, mask="householder"),
    "AdamW, vector": lambda p: mc.AdamW(p, 1e-2, mask="vector"),
    "Cautious(SGD)": wrapped(torch.optim.SGD, lr=1e-2, momentum=0.9, weight_decay=0.1),
    "Cautious(RMSprop)": wrapped(torch.optim.RMSprop, lr=1e-3),
    "Cautious(Adagrad)": wrapped(torch.optim.Adagrad),
    "Cautious(NAdam)": wrapped(torch.optim.NAdam),
    "Cautious(RAdam)": wrapped(torch.optim.RAdam),
    "Atlas, rolling back": lambda p: mc.Atlas(p, 0.5, 20, probe_every=2, sam=True),
}
SHARDED = [name for name in VARIANTS if not name.startswith("Atlas")]


def model_to_train(seed=0):
    """Its weights have 7, 5, 9 and 1 rows, so shards are uneven or empty."""
    model = network(F64, seed)
    model[5].register_forward_hook(lambda layer, _, y: y / layer.weight.norm(dim=1))  # for AdamP
    return model


def sharded(model, **options):
    mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
    fully_shard(model[0], mesh=mesh, **options)
    return fully_shard(model, mesh=mesh, **options)


def whole(model):
    return {
        k: v.full_tensor() if isinstance(v, DTensor) else v for k, v in model.state_dict().items()
    }


def checkpoint(model, optimizer):
    return dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))


def restore(model, optimizer, folder):
    state = checkpoint(model, optimizer)
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )


def error_of(call):
    try:
        call()
    except (RuntimeError, TypeError, ValueError) as error:
        return str(error)
    return ""


def viewed_model():
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.Linear(6, 6) for _ in range(6)), nn.Linear(6, 1)).double()
    mc.constrain(model, "[01].weight", mc.Sphere(), view=lambda w: w.T)
    mc.constrain(model, "[23].weight", mc.Stiefel(), view=lambda w: w.view(3, 2, 6))
    return mc.constrain(model, "[45].weight", mc.Sphere(), view=lambda w: w.view(6, 2, 3))


def partly_plain_model():
    return mc.unconstrain(viewed_model(), "[024].weight")


def count_messages(name, depth, rows):
    """Return the number of sums over the processes in one step of layers that differ in size."""
    layers = [nn.Linear(6 + k, 7 + k) for k in range(depth)]
    model = sharded(mc.constrain(nn.Sequential(*layers), "[024].weight", mc.Sphere()))
    optimizer = VARIANTS[name](model.parameters())
    train(model, optimizer, range(1), rows)
    with patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
        optimizer.step()
    return all_reduce.call_count


def kernel_model():
    """Spheres by rows, by columns and whole, and a matrix that is scale-invariant as a whole."""
    torch.manual_seed(0)
    model = nn.Sequential(*map(nn.Linear, (6, 7, 5, 9, 5, 3), (7, 5, 9, 5, 3, 1)))
    model[3].register_forward_hook(lambda m, _, y: (y - m.bias) / m.weight.norm() + m.bias)
    model[4].register_forward_hook(lambda m, _, y: (y - m.bias) / m.weight.norm(dim=1) + m.bias)
    mc.constrain(model, "0.weight", mc.Sphere())
    mc.constrain(model, "1.weight", mc.Sphere(), view=lambda w: w.T)
    return mc.constrain(model, "[25].weight", mc.Sphere(2.0, ndim=2))


def in_kernels(name, rows):
    """Train in Triton's interpreter, with no gather. Return the weights and the share kept."""
    model = sharded(kernel_model())
    optimizer = KINDS[name](model.parameters(), fused="triton")
    train(model, optimizer, range(1), rows)
    # Cautious projects the gradients that it feeds in torch, which gathers columns.
    forbidden = (Step, "move") if name == "Cautious" else (DTensor, "full_tensor")
    with patch.object(*forbidden, side_effect=AssertionError(forbidden)):
        train(model, optimizer, range(1, 3), rows)
    return whole(model), optimizer.kept_share


def under_fsdp1(use_orig_params):
    model = mc.constrain(nn.Sequential(nn.Linear(6, 1)), "0.weight", mc.Sphere(None))
    options = {"use_orig_params": use_orig_params, "device_id": torch.device("cpu")}
    return error_of(lambda: mc.AdamW(FullyShardedDataParallel(model, **options).parameters()))


def step_lengths(model, optimizer):
    return [row["step"] for row in mc.report(model, optimizer).values()]


DEALT = {
    "Muon, plain": (mc.Muon, None),
    "Muon, Hyperball": (mc.Muon, mc.Sphere(None, 2)),
    "Muon, clip": (partial(mc.Muon, mask="tangent"), mc.SpectralSphere(None)),
    "Muon, Stiefel": (mc.Muon, mc.Stiefel()),
    "AdamW, Stiefel": (VARIANTS["AdamW"], mc.Stiefel()),
    "SGDP, ball": (VARIANTS["SGDP"], mc.SpectralBall(0.5)),
    "Cautious, clip": (VARIANTS["Cautious"], mc.SpectralSphere()),
}


def deep_model(name, seed=0):
    """Seven like matrices of seven rows, so that neither divides between two processes."""
    torch.manual_seed(seed)
    model = nn.Sequential(*(nn.Linear(7 if k else 6, 7) for k in range(8)), nn.Linear(7, 1))
    make, manifold = DEALT[name]
    model = mc.constrain(model.double(), "[1-7].weight", manifold or mc.Euclidean())
    return model, make


def dealt_steps(name, rows, folder):
    """Return the weights, the steps' lengths, and one step's messages and whole matrices."""
    model, make = deep_model(name)
    optimizer = make(sharded(model).parameters())
    train(model, optimizer, range(3), rows)
    dcp.save(checkpoint(model, optimizer), checkpoint_id=f"{folder}/dealt {name}")
    with (
        patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange,
        patch.object(Step, "propose", autospec=True, side_effect=Step.propose) as propose,
    ):
        train(model, optimizer, [3], rows)
    shapes = [call.args[0].space.x.shape for call in propose.call_args_list]
    matrices = sum(shape[:-2].numel() for shape in shapes if shape[-2:] == (7, 7))
    return whole(model), step_lengths(model, optimizer), exchange.call_count, matrices


def work(rank, folder):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{folder}/store", timedelta(seconds=60), 2, rank)
    rows, found = slice(4 * rank, 4 * rank + 4), {}
    for name, make in VARIANTS.items():
        for way, wrap in (("ddp", nn.parallel.DistributedDataParallel), ("fsdp", sharded)):
            if way == "fsdp" and name not in SHARDED:
                continue
            model, resumed = model_to_train(), model_to_train(seed=1)
            parallel, again = wrap(model), wrap(resumed)
            opt, resumed_opt = make(model.parameters()), make(resumed.parameters())
            train(parallel, opt, range(4), rows)
            dcp.save(checkpoint(parallel, opt), checkpoint_id=f"{folder}/{way} {name}")
            train(parallel, opt, range(4, 8), rows)
            restore(again, resumed_opt, f"{folder}/{way} {name}")
            train(again, resumed_opt, range(4, 8), rows)
            found[way, name] = whole(model), whole(resumed), opt.kept_share
            found[way, name, "steps"] = step_lengths(model, opt)

    for name in ("Adafactor", "Muon"):
        model = sharded(
            nn.Sequential(mc.constrain(nn.Linear(6, 1, bias=False), "weight", mc.Sphere()))
        )
        found[name] = error_of(
            lambda m=model, n=name: mc.Cautious(getattr(torch.optim, n)(m.parameters()))
        )
    model = sharded(model_to_train())
    found["Atlas"] = error_of(lambda: VARIANTS["Atlas"](model.parameters()))
    if rank == 1:
        model[2].weight.to_local().detach().mul_(2)
    found["one bad shard"] = error_of(lambda: mc.AdamW(model.named_parameters()))

    model = mc.constrain(
        sharded(nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 1))), "0.weight", mc.Sphere()
    )
    with patch.object(DTensor, "full_tensor", side_effect=AssertionError("gathered")):
        for name in ("AdamW", "AdamP", "Cautious"):
            train(model, VARIANTS[name](model.parameters()), range(2), rows)
    found["row spheres"] = mc.violations(model)
    for name in ("AdamW", "AdamP", "SGDP", "Cautious"):
        model = sharded(viewed_model())
        train(model, VARIANTS[name](model.parameters()), range(4), rows)
        found["views", name] = whole(model)
        model = sharded(partly_plain_model(), shard_placement_fn=lambda p: Shard(p.ndim - 1))
        train(model, VARIANTS[name](model.parameters()), range(4), rows)
        found["columns", name] = whole(model)
        found["messages", name] = [count_messages(name, depth, rows) for depth in (2, 6)]
        found["kernels", name] = in_kernels(name, rows)
    for name in DEALT:
        found["dealt", name] = dealt_steps(name, rows, folder)
    model = sharded(nn.Sequential(nn.Linear(6, 5)))
    found["radius"] = mc.report(mc.constrain(model, "0.weight", lambda w: mc.Sphere(w.norm(), 2)))[
        "0.weight"
    ]
    found["FSDP1"] = [under_fsdp1(use_orig_params) for use_orig_params in (False, True)]
    model = nn.Sequential(nn.Linear(6, 1))
    model[0].weight = geoopt.ManifoldParameter(mc.Sphere().random(1, 6).data, mc.Sphere())
    model = sharded(mc.constrain(model))
    train(model, mc.AdamW(model.parameters(), lr=0.1), range(3), rows)
    found["adopted"] = whole(model)["0.weight"]
    from torch.distributed.optim import ZeroRedundancyOptimizer  # whose import warns

    model = model_to_train()
    parallel = nn.parallel.DistributedDataParallel(model)
    train(parallel, ZeroRedundancyOptimizer(model.parameters(), mc.AdamW, lr=1e-2), range(4), rows)
    found["zero"] = model.state_dict()
    torch.save(found, f"{folder}/{rank}.pt")
    dist.barrier()
    dist.destroy_process_group()
    os._exit(0)  # for the reason in examples/distributed.py


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    path = tmp_path_factory.mktemp("distributed")
    command = [
        sys.executable,
        "-W",
        "ignore",
        "-m",
        "tests.integrations.test_distributed",
        str(path),
    ]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    environment["TRITON_INTERPRET"] = "1"
    workers = [subprocess.Popen([*command, str(rank)], env=environment) for rank in range(2)]
    try:
        assert [worker.wait(300) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    return path


@pytest.fixture(scope="module")
def ranks(folder):
    return [torch.load(folder / f"{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(
    ("way", "name"), [("ddp", n) for n in VARIANTS] + [("fsdp", n) for n in SHARDED]
)
def test_two_processes_equal_one_and_resume_at_either_world_size(way, name, ranks, folder):
    alone, resumed = model_to_train(), model_to_train(seed=2)
    opt, resumed_opt = (VARIANTS[name](model.parameters()) for model in (alone, resumed))
    train(alone, opt, range(8))
    straight, from_checkpoint, kept_share = ranks[0][way, name]
    assert_close(straight, alone.state_dict(), rtol=0, atol=1e-9)
    assert kept_share == pytest.approx(opt.kept_share)
    assert ranks[1][way, name, "steps"] == pytest.approx(step_lengths(alone, opt))
    assert_identical(ranks[1][way, name][0], straight)
    assert_identical(from_checkpoint, straight)
    restore(resumed, resumed_opt, folder / f"{way} {name}")
    train(resumed, resumed_opt, range(4, 8))
    assert_close(resumed.state_dict(), straight, rtol=0, atol=1e-9)
    assert "rolling" not in name or opt.stats.rollbacks > 0


@pytest.mark.parametrize(
    ("name", "messages"), [("AdamW", 1), ("Cautious", 1), ("AdamP", 2), ("SGDP", 3)]
)
def test_views_are_sharded_and_the_sums_of_all_weights_travel_together(name, messages, ranks):
    alone = viewed_model()
    train(alone, VARIANTS[name](alone.parameters()), range(4))
    assert_close(ranks[0]["views", name], alone.state_dict(), rtol=0, atol=1e-9)
    assert ranks[0]["messages", name] == [messages, messages]


@pytest.mark.parametrize("name", ["AdamW", "AdamP", "SGDP", "Cautious"])
def test_weights_that_are_split_by_columns_step_as_in_one_process(name, ranks):
    alone = partly_plain_model()
    train(alone, VARIANTS[name](alone.parameters()), range(4))
    assert_close(ranks[0]["columns", name], alone.state_dict(), rtol=0, atol=1e-9)


@pytest.mark.parametrize("name", KINDS)
def test_the_triton_kernel_steps_uneven_and_empty_shards(name, ranks):
    alone = kernel_model()
    train(alone, optimizer := KINDS[name](alone.parameters(), fused=False), range(3))
    expected = alone.state_dict(), optimizer.kept_share
    assert_close(ranks[0]["kernels", name], expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("name", DEALT)
def test_each_process_steps_half_of_the_whole_matrices_and_one_can_resume(name, ranks, folder):
    (alone, make), (resumed, _) = deep_model(name), deep_model(name, seed=1)
    train(alone, optimizer := make(alone.parameters()), range(4))
    restore(resumed, again := make(resumed.parameters()), folder / f"dealt {name}")
    train(resumed, again, [3])
    assert_close(resumed.state_dict(), alone.state_dict(), rtol=0, atol=1e-9)
    for weights, lengths, exchanges, matrices in (found["dealt", name] for found in ranks):
        assert_close(weights, alone.state_dict(), rtol=0, atol=1e-9)
        assert lengths == pytest.approx(step_lengths(alone, optimizer))
        # Cautious also sends the gradients that it feeds, and the inner optimizer's result.
        assert (exchanges, matrices) == (5 if name.startswith("Cautious") else 2, 4)


def test_a_function_that_chooses_the_manifold_sees_the_whole_weight(ranks):
    assert [found["radius"]["moved"] for found in ranks] == [0, 0]


def test_a_flat_parameter_of_fsdp1_is_refused_with_the_weights_name(ranks):
    assert all("0.weight is constrained" in error for error in ranks[0]["FSDP1"])


def test_an_adopted_manifold_parameter_survives_sharding(ranks):
    assert ranks[0]["adopted"].norm() == pytest.approx(1)


def test_a_zero_redundancy_optimizer_equals_one_process(ranks):
    alone = model_to_train()
    train(alone, mc.AdamW(alone.parameters(), lr=1e-2), range(4))
    assert_close([found["zero"] for found in ranks], [alone.state_dict()] * 2, rtol=0, atol=1e-9)


def test_row_spheres_gather_no_weights(ranks):
    assert ranks[0]["row spheres"]["0.weight"] < 1e-6


@pytest.mark.parametrize("name", ["Atlas", "Adafactor", "Muon"])
def test_what_cannot_be_sharded_is_refused_by_name(name, ranks):
    assert f"{name} does not work under FSDP2" in ranks[0][name]


def test_one_bad_shard_is_an_error_in_every_process(ranks):
    assert all("2.weight is not on Sphere" in found["one bad shard"] for found in ranks)


if __name__ == "__main__":
    work(int(sys.argv[2]), sys.argv[1])
