"""Solve from several starts, and list the distinct minima."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._arguments import require
from .._private import pytree
from .._settings import clock, step_settings
from ..manifolds import Box, TangentSpace
from ..manifolds.linalg import length
from ..problems.objective import Objective, value_or_nan
from ..problems.variables import Block, Variables
from .result import Result
from .status import Status

BETWEEN = 0.382, 0.5
"""The shares of the way from one end to another at which to look for a hill."""

Solve = Callable[..., Result]
"""(fun, x0, batch, **changed options) -> the result."""


@dataclass(frozen=True)
class Minimum:
    """A minimum that `count` of the starts reached."""

    x: Any
    cost: float
    count: int


def _random_like(block: Block, space: TangentSpace) -> Tensor:
    geometry, x = block.manifold.geometry, space.x
    is_closed = isinstance(geometry, Box) and bool((geometry.high - geometry.low).isfinite().all())
    if block.is_entrywise and not is_closed:
        raise ValueError(
            f"{block.name} is flat, so it has no range in which to draw starts. Give it a Box or "
            "bounds that are finite on both sides, or pass a list of points as starts."
        )
    if getattr(geometry, "radius", 1) is not None:
        return block.manifold.random(*x.shape, dtype=x.dtype, device=x.device).data
    for _ in range(3):  # long steps, since each point must keep its own radius
        v = space.project(torch.randn_like(x))
        space = space.nearby(
            space.retract(v * (4 * length(x, space.ndim) / length(v, space.ndim)).nan_to_num(0, 0))
        )
    return space.x


def _starts(variables: Variables, starts: Any, kept: list[int]) -> Tensor:
    """Return the flat starts. The variables at the positions `kept` are the same in random ones."""
    first = variables.start()
    if isinstance(starts, Integral):
        require(int(starts) >= 1, "starts", starts, "a positive count, or a list of points")
        pairs = list(enumerate(zip(variables.blocks, variables.spaces(first), strict=True)))
        others = [
            variables.join([pair[1].x if k in kept else _random_like(*pair) for k, pair in pairs])
            for _ in range(int(starts) - 1)
        ]
    else:
        fits = hasattr(starts, "__iter__") and not isinstance(starts, str | dict)
        require(fits, "starts", starts, "a positive count, or a list of points in the form of x0")
        is_scalar = variables.array_shape == (1,)
        points = (np.atleast_1d(x) if is_scalar and np.isscalar(x) else x for x in starts)
        others = [variables.from_user(x, f"starts[{k}]") for k, x in enumerate(points)]
    return torch.stack([first, *others])


def _stacked(variables: Variables, points: Tensor) -> Any:
    return pytree.tree_map(lambda *parts: torch.stack(parts), *map(variables.to_user, points))


def _vectorized(fun: Callable, x: Any, args: tuple) -> Callable | None:
    """Return `fun` for a batch of points, or None if `vmap` cannot take it."""

    def batched(x: Any, *args: Any) -> Any:
        return torch.vmap(lambda point: fun(point, *args))(x)

    try:
        with torch.enable_grad():
            batched(pytree.tree_map(lambda part: part.clone().requires_grad_(), x), *args)
    except (RuntimeError, ValueError, TypeError, UserWarning):
        return None  # an error of the user's own will come again, from the first start alone
    return batched


def best_of_starts(
    solve: Solve,
    fun: Callable,
    x0: Any,
    manifold: Any,
    args: Any,
    starts: Any,
    *,
    suits_batch: Callable[[Variables], bool],
    max_time: float,
    kept: Callable[[Variables], list[int]] = lambda _: [],
) -> Result:
    """Return the result of the least cost, with the `minima`."""
    deadline = clock() + max_time
    with step_settings():
        variables = Variables(x0, manifold, batch=False)
        points = _starts(variables, starts, kept(variables))
        is_small = not variables.numpy and len(points) > 1 and suits_batch(variables)
        x = _stacked(variables, points) if is_small else None
        batched = is_small and _vectorized(fun, x, args if isinstance(args, tuple) else (args,))
    if batched:
        results = [solve(batched, x, True, max_time=max_time)]
    else:
        results = []
        for point in points:
            results.append(
                solve(fun, variables.to_user(point), False, max_time=max(deadline - clock(), 0))
            )
            if results[-1].status in (Status.CALLBACK, Status.MAX_TIME):
                break
    ends = _ends(results)
    best = _best(ends, variables.eps)
    if batched:
        alone = solve(fun, variables.to_user(ends[best].x), False, maxiter=0)
        result = _with_run_of(results[0], best, alone)
    else:
        result = results[best]
    assert result._answer is not None
    with step_settings(), np.errstate(all="ignore"):
        result.minima = _minima(result._answer.objective, ends)
    return result


class End(NamedTuple):
    """Where one start has led."""

    x: Tensor
    first_cost: float
    cost: float
    success: bool
    is_isolated: bool
    is_feasible: bool


def _ends(results: list[Result]) -> list[End]:
    ends = []
    for result in results:
        answer: Any = result._answer
        is_feasible = np.ravel(result.success) | (np.ravel(result.violation) == 0)
        columns = result.history.cost[0], result[result._COST], result.success, answer.is_isolated
        rows = zip(*(np.ravel(column).tolist() for column in (*columns, is_feasible)), strict=True)
        ends += [End(x, *row) for x, row in zip(torch.atleast_2d(answer.x), rows, strict=True)]
    return ends


def _tie(ends: list[End], cost: float, eps: float) -> float:
    """Return the difference under which another cost is the same as this one."""
    drops = [
        abs(end.first_cost - end.cost) for end in ends if np.isfinite(end.first_cost - end.cost)
    ]
    drop = float(np.median(drops or [0]))
    return 100 * eps * abs(cost) + eps**0.5 * min(abs(cost), drop) + 16 * eps * drop


def _best(ends: list[End], eps: float) -> int:
    """Return the feasible end of least cost. Among those that tie, a success comes first."""
    costs = np.array([end.cost if end.is_feasible else np.nan for end in ends])
    if np.isnan(costs).all():
        return 0
    tie = _tie(ends, np.nanmin(costs), eps)
    return int(np.nanargmin(costs - [tie * end.success for end in ends]))


def _minima(objective: Objective, ends: list[End]) -> list[Minimum]:
    """Group the successes. Those under a symmetry, which are not isolated, go by their cost."""
    variables, successes = (
        objective.variables,
        sorted((e for e in ends if e.success), key=lambda e: e.cost),
    )
    pairs = zip(variables.blocks, variables.split(ends[0].x), strict=True)
    # The mean of two bases of one subspace can be singular.
    shares = BETWEEN[:1] if any(b.manifold.equivalent(x) is not None for b, x in pairs) else BETWEEN

    def cost_at(x: Tensor) -> float:
        nearest = variables.each(
            lambda block, part: block.manifold.projx(part), variables.blocks, x
        )
        return value_or_nan(objective.value, nearest)

    def is_same(a: End, b: End) -> bool:
        tie = _tie(ends, a.cost, variables.eps)
        if abs(a.cost - b.cost) > tie or not (a.is_isolated and b.is_isolated):
            return abs(a.cost - b.cost) <= tie
        return all(abs(cost_at(a.x.lerp(b.x, share)) - a.cost) <= 2 * tie for share in shares)

    groups: list[list[End]] = []
    for end in successes:
        if (group := next((g for g in groups if is_same(g[0], end)), None)) is None:
            groups.append(group := [])
        group.append(end)
    return [Minimum(variables.to_user(g[0].x), g[0].cost, len(g)) for g in groups]


def _with_run_of(batch: Result, problem: int, alone: Result) -> Result:
    """Give the result at one problem's end that problem's own verdict, counts and history."""
    names = "success", "nit", "nfev", "njev"
    facts = {name: batch[name][problem].item() for name in names}
    facts |= {name: batch[name][problem] for name in ("status", "message")}
    history = batch.history[: facts["nit"] + 1, problem]
    return replace(alone, **facts, method=batch.method, _history=history)
