"""`starts`: the best of several solves, and the distinct minima."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close

import manifold_caution as mc
from tests.zoo import F64, tensor

HIMMELBLAU = [(3, 2), (-2.805118, 3.131312), (-3.779310, -3.283186), (3.584428, -1.848126)]


def himmelblau(x):
    return x[0] ** 2 + x[1] - 11, x[0] + x[1] ** 2 - 7


def branching(x):
    return himmelblau(x) if x[0] < 100 else (x[0], x[1])


@pytest.mark.parametrize("front", ["minimize", "least_squares"])
@pytest.mark.parametrize(
    ("residuals", "start"),
    [(himmelblau, tensor(1, 1)), (branching, tensor(1, 1)), (himmelblau, [1, 1])],
    ids=["one batch", "beyond vmap", "NumPy"],
)
def test_four_minima_of_one_cost_are_all_listed(residuals, start, front):
    fun = residuals if front == "least_squares" else lambda x: sum(r**2 for r in residuals(x))
    result = getattr(mc, front)(fun, start, mc.Box(-5, 5), starts=24)
    assert result.success is True
    assert sum(minimum.count for minimum in result.minima) == 24
    assert_close(
        sorted(m.x.tolist() for m in result.minima),
        np.array(sorted(HIMMELBLAU)).tolist(),
        atol=1e-5,
        rtol=0,
    )
    assert len(result.history) == result.nit + 1 > 2


def test_a_torch_function_is_called_for_all_the_starts_at_once():
    calls = []
    mc.minimize(lambda x: calls.append(1) or x[0], tensor(0, 1, 0), mc.Sphere(), starts=200)
    assert len(calls) < 2 * 200 + 100  # grouping the ends takes two costs for each


def test_the_best_is_not_the_first_and_has_a_gradient():
    tilt = tensor(0.3).requires_grad_()
    result = mc.minimize(
        lambda x, t: ((x * x - 1) ** 2 + t * x).sum(),
        tensor(1),
        args=(tilt,),
        starts=[[2.0], [-2.0]],
    )
    best = min(np.roots([4, 0, -4, 0.3]).real)
    assert result.x.item() == pytest.approx(best)
    assert [m.count for m in result.minima] == [1, 2]
    assert torch.autograd.grad(result.x, tilt)[0].item() == pytest.approx(-1 / (12 * best**2 - 4))


@pytest.mark.parametrize("manifold", [mc.Stiefel(), mc.Grassmann(), mc.Stiefel(None)], ids=str)
def test_minima_that_differ_by_a_symmetry_are_one(manifold):
    a = torch.arange(1.0, 6, dtype=F64)[:, None]
    result = mc.minimize(
        lambda x: (a * x * x).sum(), 2 * torch.eye(5, dtype=F64)[:, 3:], manifold, starts=6
    )
    (minimum,) = result.minima
    assert (minimum.count, minimum.cost) == (6, pytest.approx(3 if manifold.radius else 12))


def test_constraints_hold_at_every_start():
    ring = {"type": "eq", "fun": lambda x: x @ x - 1}
    result = mc.minimize(
        lambda x: x[0] * x[1] + x[0] / 10, [1, 0], bounds=[(-2, 2)] * 2, constraints=ring, starts=8
    )
    assert [np.sign(m.x).tolist() for m in result.minima] == [[-1, 1], [1, -1]]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"starts": 3}, "x0 is flat.*Box"),
        ({"starts": 3, "manifold": mc.Box(0)}, "finite on both sides"),
        ({"starts": 0}, "positive count"),
        ({"starts": 2.5}, "positive count"),
        ({"starts": [[1.0]]}, r"starts\[0\] has shape"),
        ({"starts": 3, "batch": True}, "batch must be False"),
    ],
    ids=str,
)
def test_bad_starts_are_refused(settings, message):
    with pytest.raises(ValueError, match=message):
        mc.minimize(lambda x: x @ x, tensor(1, 1), **settings)


@pytest.mark.parametrize("tilt", [0, 0.05])
def test_minima_are_told_apart_however_wide_the_box(tilt):
    result = mc.minimize(
        lambda x: (x[0] ** 2 - 0.25) ** 2 + tilt * x[0], tensor(1), mc.Box(-1000, 1000), starts=20
    )
    assert sorted(round(m.x.item(), 1) for m in result.minima) == [-0.5, 0.5]
