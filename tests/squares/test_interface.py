"""What `least_squares` takes and returns, and how it meets bad input."""

import pickle
import time

import matplotlib.pyplot as plt
import numpy as np
import pytest
import scipy.sparse
import torch
from torch.testing import assert_close

import manifold_caution as mc
from tests.squares.test_jacobians import BAND, N, broyden, broyden_jac
from tests.zoo import F64, tensor

START = [-1.2, 1]


def valley(x):
    return [10 * (x[1] - x[0] ** 2), 1 - x[0]]


def valley_jac(x):
    return [[-20 * x[0], 10], [-1, 0]]


@pytest.mark.parametrize(
    "start", [START, tuple(START), np.array([1, -1])[::-1], tensor(*START), torch.tensor([-1, 1])]
)
def test_starts_and_residuals_as_users_bring_them(start):
    r = mc.least_squares(valley, start, loss="Soft-L1", f_scale=np.float32(2))
    assert r.success
    assert type(r.x) is type(r.fun) is (torch.Tensor if torch.is_tensor(start) else np.ndarray)
    assert np.allclose(r.x, 1)
    assert r.fun.shape == (2,)


def test_a_number_for_the_start_and_for_the_residual():
    assert mc.least_squares(lambda x, a: x**2 - a, 1, args=2).x == pytest.approx(2**0.5)


def test_the_result_has_scipys_fields():
    a, b = np.array([[1.0, 2], [3, 4], [5, 7]]), np.array([1.0, 0, 2])
    r = mc.least_squares(lambda x: a @ x - b, [0, 0])
    for copy in (r, pickle.loads(pickle.dumps(r))):
        assert np.allclose(copy["x"], np.linalg.lstsq(a, b)[0])
        assert np.allclose(copy.fun, a @ r.x - b)
        assert copy.cost == pytest.approx(r.fun @ r.fun / 2) == copy.history[-1].cost
        assert np.allclose(copy["jac"], a)
        assert np.allclose(copy["grad"], 0, atol=1e-7)
    assert isinstance(r, mc.Result)
    assert len(r.history) == r.nit + 1
    assert f"cost: {r.cost:.12g}" in repr(r)
    plt.close(r.plot())


@pytest.mark.parametrize("numpy", [False, True])
def test_a_dict_of_manifolds_and_a_tuple_of_residuals(numpy):
    points, turn = torch.randn(9, 3, dtype=F64), mc.Rotations().random(3, 3, dtype=F64).data
    start = {"turn": torch.eye(3, dtype=F64), "shift": torch.zeros(3, dtype=F64)}
    moved = points @ turn + 5
    if numpy:
        points, moved, start = (
            points.numpy(),
            moved.numpy(),
            {k: v.numpy() for k, v in start.items()},
        )

    def fun(z):
        assert abs(np.linalg.det(z["turn"].tolist()) - 1) < 1e-13
        return points @ z["turn"] + z["shift"] - moved, z["shift"][0] - 5

    r = mc.least_squares(fun, start, {"turn": mc.Rotations(), "shift": mc.Euclidean()})
    assert r.success
    assert np.allclose(r.x["turn"], turn)
    assert [part.shape for part in r.fun] == [(9, 3), ()]


def test_jac_may_have_a_block_for_each_variable():
    a, b = np.random.default_rng(0).normal(size=(2, 9, 3))
    r = mc.least_squares(
        lambda z: a @ z[0] + b @ z[1] - a[:, 0] - b.sum(1),
        (np.ones(3), np.zeros(3)),
        (mc.Sphere(), mc.Euclidean()),
        jac=lambda z: (a, scipy.sparse.coo_matrix(b)),
    )
    assert r.success
    assert np.allclose(np.concatenate(r.x), [1, 0, 0, 1, 1, 1])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda j, x: -j,
        lambda j, x: 1.01 * j,
        lambda j, x: j.T,
        lambda j, x: 0 * j,
        lambda j, x: j + np.array([[0, 0], [0, x[0] + 1.2]]),  # right at the start
    ],
)
def test_a_wrong_jac_is_named_even_if_it_finds_the_answer(spoil):
    assert mc.least_squares(valley, START, jac=valley_jac).success
    r = mc.least_squares(valley, START, jac=lambda x: spoil(np.array(valley_jac(x)), x))
    assert r.status is mc.Status.WRONG_GRADIENT
    assert "jac does not match fun" in r.message


@pytest.mark.parametrize("start", [-np.ones(N), -torch.ones(N, dtype=F64)], ids=["numpy", "torch"])
def test_one_missing_entry_of_jac_sparsity_or_of_jac_is_named(start):
    hole = scipy.sparse.coo_array(([1.0], ([77], [76])), shape=(N, N))
    for name, wrong in (("jac_sparsity", BAND + hole), ("jac", lambda x: broyden_jac(x) + hole)):
        r = mc.least_squares(broyden, start, **{name: wrong})
        assert r.status is mc.Status.WRONG_GRADIENT
        assert r.message.startswith(f"{name} ")
        assert "first at index 77" in r.message


def test_a_right_jac_is_not_accused_at_a_kink_or_in_noise():
    def noisy(x):
        return np.round(np.maximum(x, 0) + x - 2, 9)

    r = mc.least_squares(noisy, [0.0], jac=lambda x: [[1 + (x[0] > 0)]])
    assert r.status is not mc.Status.WRONG_GRADIENT
    assert r.x == pytest.approx(1)


def test_a_detached_part_is_no_success():
    r = mc.least_squares(lambda x: torch.cat([x + x.detach() ** 2 - 3, x]), tensor(0.5))
    assert not r.success


@pytest.mark.parametrize(
    ("fun", "settings", "error", "words"),
    [
        (lambda x: x[x > -1] - x[0], {}, ValueError, r"changed shape, from \(1,\) to \(2,\)"),
        (lambda x: x[:0], {}, ValueError, "no residuals"),
        (lambda x: None, {}, TypeError, "fun's result must be"),
        (lambda x: x.detach(), {}, TypeError, "no autograd graph"),
        (lambda x: torch.ones(2, requires_grad=True), {}, TypeError, "does not depend"),
        (valley, {"jac": lambda x: np.ones((2, 3))}, ValueError, r"has shape \(2, 3\).*\(2, 2\)"),
        (valley, {"jac_sparsity": np.ones((3, 2))}, ValueError, "jac_sparsity has shape"),
        (valley, {"jac": True}, ValueError, "jac must be"),
        (valley, {"loss": "cauchi"}, ValueError, "Did you mean 'cauchy'"),
        (valley, {"f_scale": 0}, ValueError, "f_scale must be"),
        (valley, {"options": {"memory": 3}}, ValueError, "Unknown option"),
    ],
)
def test_bad_input_names_its_cause(fun, settings, error, words):
    start = tensor(*START)
    with pytest.raises(error, match=words):
        mc.least_squares(fun, start, **settings)
    assert_close(start, tensor(*START))


@pytest.mark.parametrize("loss", ["linear", "arctan"])
@pytest.mark.parametrize("fun", [torch.log, torch.sqrt, torch.reciprocal])
def test_a_start_that_is_not_finite(fun, loss):
    r = mc.least_squares(lambda x: fun(x) - 1, tensor(0), loss=loss)
    assert r.status is mc.Status.NOT_FINITE


def test_limits_callbacks_and_interrupts(capsys):
    start, seen = tensor(*START), []
    full = mc.least_squares(valley, start, callback=seen.append, progress=True)
    assert len(seen) == full.nit
    assert_close(seen[-1], full.x)
    assert "levenberg-marquardt" in capsys.readouterr().err
    short = mc.least_squares(valley, start, maxiter=3)
    assert (short.status, short.nit) == (mc.Status.MAX_ITERATIONS, 3)
    assert_close(short.x, seen[2])
    loose = mc.least_squares(valley, start, tol=1.0)
    assert loose.success
    assert loose.grad_norm <= 1

    def stop(error, at):
        def callback(intermediate_result):
            if intermediate_result.nit == at:
                assert_close(intermediate_result.fun, tensor(*valley(intermediate_result.x)))
                raise error

        return callback

    for at in (2, full.nit):
        stopped = mc.least_squares(valley, start, callback=stop(StopIteration, at))
        assert stopped.nit == at
        assert_close(stopped.x, seen[at - 1])
        with pytest.raises(KeyboardInterrupt) as caught:
            mc.least_squares(valley, start, callback=stop(KeyboardInterrupt, at))
        assert caught.value.result.status is mc.Status.INTERRUPTED
        assert_close(caught.value.result.x, seen[at - 1])


def test_max_time_holds_inside_a_differenced_jacobian():
    def slow(x):
        time.sleep(0.01)
        return x - 1

    r = mc.least_squares(slow, np.zeros(90), options={"max_time": 0.05})
    assert r.status is mc.Status.MAX_TIME
    assert r.nfev < 20


def test_a_modules_gradients_and_torchs_modes_are_left_alone():
    layer = torch.nn.Linear(3, 3).double()
    with torch.inference_mode():
        r = mc.least_squares(layer, torch.zeros(3, dtype=F64))
    assert r.success
    assert layer.weight.grad is None
    assert_close(r.x, torch.linalg.solve(layer.weight, -layer.bias).detach())
