"""The fused step on a CPU: a Numba copy of `CautiousStep` for spheres and flat space.

A tensor is cut into segments that fit in cache, and each goes through four stages: measure,
propose, vote and apply. One sweep over memory runs as many stages as it can. A new sweep starts
only where a stage needs a sum over several segments, as α does.
"""

import math
from collections.abc import Generator
from functools import cache
from typing import Any, NamedTuple

import numba
import numpy as np
import torch
from numpy.typing import NDArray

from .._private import call_at, entry_point, pointer_at
from ..caution import Averages
from ..caution.masks import MAX_ALPHA
from .jit import IS_ON, cached, inlined, parallel, uncounted
from .plan import (
    ADAM,
    AMBIENT,
    DRIFT,
    FLAT,
    INVARIANT,
    KEEP,
    SPHERE,
    STEPPED,
    UNMASKED,
    Addresses,
    Outcome,
    Rates,
    Recipe,
    Target,
)
from .threads import SMALLEST_THREADED, numba_threads

Array = NDArray[Any]
Work = tuple[Array, Array, Array, Array, Array, Array, Array]
"""x, g, first, second, the update, each segment's sums, and a spare segment for each thread."""

SEGMENT = 16384
"""Five arrays of this many float32 numbers take 320 KB, which fits a core's second-level cache."""

MEASURE, PROPOSE, VOTE, APPLY = 1, 2, 4, 8
# The sums kept for each segment. M is the masked update, and NORM its norm. HAS_VOTED is a flag.
XX, XG, GG, XU, XM, NORM, KEPT, VOTERS, MOVE, HAS_VOTED, COLUMNS = range(11)


class Rule(NamedTuple):
    """`Averages`, with the factor on √second that corrects its bias."""

    kind: int
    scale: float
    beta1: float
    gain: float
    carry: float
    direct: float
    beta2: float
    eps: float


class Plan(NamedTuple):
    """One tensor's `Target` and `Rates`: x ← (1 − decay)·x − step_size·α·(M ⊙ u⊥)⊥."""

    geometry: int
    length: int
    mask: int
    step_size: float
    decay: float
    norm_rule: int
    radius: float
    feed_tangent: bool  # whether the buffers are fed g⊥ in place of g
    eps: float
    delta: float
    invariant_decay: float


_call, _pointer = call_at(), pointer_at()


@inlined
def _measure(x: Array, g: Array) -> tuple[float, float]:
    xx = xg = x.dtype.type(0)
    for i in range(x.size):
        xx += x[i] * x[i]
        xg += x[i] * g[i]
    return xx, xg


@inlined
def _propose(
    u: Array,
    x: Array,
    g: Array,
    first: Array,
    second: Array,
    radial: float,
    rule: Rule,
    again: bool,
) -> tuple[float, float, float, float]:
    """Feed g − radial·x to the buffers, unless this is done `again`, and write the update."""
    real = x.dtype.type
    beta1, gain1 = (real(1), real(0)) if again else (real(rule.beta1), real(rule.gain))
    beta2, gain2 = (real(1), real(0)) if again else (real(rule.beta2), real(1 - rule.beta2))
    carry = real(rule.carry)
    direct = real(rule.direct)
    scale = real(rule.scale)
    eps = real(rule.eps)
    xx = xg = gg = xu = real(0)
    # One loop for each rule, so that each vectorises and streams all its arrays at once.
    if rule.kind == ADAM:
        for i in range(x.size):
            xi, gi = x[i], g[i]
            fed = gi - radial * xi
            first[i] = mean = beta1 * first[i] + gain1 * fed
            second[i] = square = beta2 * second[i] + gain2 * fed * fed
            u[i] = ui = (carry * mean + direct * fed) / (np.sqrt(square) * scale + eps)
            xx, xg, gg, xu = xx + xi * xi, xg + xi * gi, gg + gi * gi, xu + xi * ui
    elif rule.kind == STEPPED:
        for i in range(x.size):
            xi, gi = x[i], g[i]
            u[i] = ui = xi - first[i]
            xx, xg, xu = xx + xi * xi, xg + xi * gi, xu + xi * ui
    else:
        for i in range(x.size):
            xi, gi = x[i], g[i]
            fed = gi - radial * xi
            first[i] = mean = beta1 * first[i] + gain1 * fed
            u[i] = ui = carry * mean + direct * fed
            xx, xg, gg, xu = xx + xi * xi, xg + xi * gi, gg + gi * gi, xu + xi * ui
    return xx, xg, gg, xu


@inlined
def _vote(
    u: Array, x: Array, g: Array, u_radial: float, g_radial: float, mask: int
) -> tuple[float, float, float, float]:
    """Replace `u` by M ⊙ u⊥, and return its sums."""
    real = x.dtype.type
    zero, one = real(0), real(1)
    xm = mm = kept = voters = zero
    a, b = (zero, zero) if mask == AMBIENT else (u_radial, g_radial)
    otherwise = one if mask == UNMASKED else zero
    for i in range(x.size):
        xi, ui = x[i], u[i]
        gradient = g[i] - b * xi
        agreement = (ui - a * xi) * (one if gradient > 0 else -one if gradient < 0 else zero)
        # Multiplying, where a branch would select, keeps a NaN in the result.
        u[i] = masked = (ui - u_radial * xi) * (one if agreement > 0 else otherwise)
        xm += xi * masked
        mm += masked * masked
        kept += one if agreement > 0 else zero
        voters += one if agreement != 0 else zero
    return xm, math.sqrt(mm) if mm < math.inf else _long_norm(u), kept, voters


@uncounted
def _long_norm(u: Array) -> float:
    """Return a norm whose square overflows."""
    norm = 0.0
    for i in range(u.size):
        norm = math.hypot(norm, np.float64(u[i]))
    return norm


@inlined
def _apply(u: Array, x: Array, first: Array, a: float, b: float, rule: Rule) -> float:
    """Write a·x + b·u as the new point, and return the square of the change."""
    # Adding the change to x rounds less than scaling x by a number close to 1.
    shrink, gain, square = x.dtype.type(a - 1), x.dtype.type(b), x.dtype.type(0)
    if rule.kind == STEPPED:
        for i in range(x.size):
            change = shrink * x[i] + gain * u[i]
            first[i], square = x[i] + change, square + change * change
    else:
        for i in range(x.size):
            change = shrink * x[i] + gain * u[i]
            x[i], square = x[i] + change, square + change * change
    return square


@inlined
def _inverse_square(xx: float, plan: Plan) -> float:
    """Return the 1 / ‖x‖² by which a vector's radial part is removed."""
    if plan.geometry == FLAT or xx == 0:
        return 0.0
    return 1 / (xx + plan.eps * (2 * math.sqrt(xx) + plan.eps)) if plan.eps else 1 / np.float64(xx)


@inlined
def _coefficients(sums: Array, alpha: float, plan: Plan) -> tuple[float, float]:
    """Return (a, b) such that the retracted point is a·x + b·M ⊙ u⊥."""
    a, b = 1 - plan.decay, -plan.step_size * alpha
    if plan.geometry == FLAT:
        return a, b
    if plan.mask != UNMASKED:
        a -= b * sums[XM] * _inverse_square(sums[XX], plan)  # the projection after the mask
    x_norm = math.sqrt(np.float64(sums[XX]))
    size = max(abs(a) * x_norm, abs(b) * sums[NORM])  # by which no square overflows
    if plan.norm_rule == DRIFT or size == 0:
        return a, b
    a, b = a / size, b / size
    square = (a * x_norm) ** 2 + 2 * a * (b * sums[XM]) + (b * sums[NORM]) ** 2
    radius = x_norm if plan.norm_rule == KEEP else plan.radius
    scale = radius / math.sqrt(square) if square else 0.0
    return a * scale, b * scale


@inlined
def _is_orthogonal(sums: Array, length: int, plan: Plan) -> bool:
    """AdamP's test: whether the gradient is nearly orthogonal to a point."""
    norms = max(math.sqrt(sums[XX]), plan.eps) * max(math.sqrt(sums[GG]), plan.eps)
    return abs(sums[XG]) / norms < plan.delta / math.sqrt(length)


@uncounted
def _run(
    thread: int, threads: int, stages: int, work: Work, alpha: float, rule: Rule, plan: Plan
) -> None:
    """Run `stages` on one thread's share of the segments.

    It is called by its address. Linked into each caller, it would be optimised again there, and its
    sums would be ordered differently for one thread and for many, and for a cold and a warm cache.
    """
    all_x, all_g, all_first, all_second, all_u, all_sums, spares = work
    real, count, parts = all_x.dtype.type, len(all_sums), -(-plan.length // SEGMENT)
    rows_pass = parts == 1  # AdamP's test, so far
    begin, end = count * thread // threads, count * (thread + 1) // threads
    for index in range(begin, end):
        # The last sweep goes backwards, to start on what the one before has left in cache.
        segment = begin + end - 1 - index if stages == APPLY else index
        point, part = divmod(segment, parts)
        low = point * plan.length + part * SEGMENT
        high = min(low + SEGMENT, (point + 1) * plan.length)
        x, g, sums = all_x[low:high], all_g[low:high], all_sums[segment]
        first, second, stored = all_first[low:high], all_second[low:high], high <= all_u.size
        u = all_u[low:high] if stored else spares[thread][: high - low]
        if stages & MEASURE:
            sums[XX], sums[XG] = _measure(x, g)
        if stages == MEASURE:
            continue
        # The update is found again if there was no room for it, or an early vote has masked it.
        again = not stages & PROPOSE and (not stored or (stages & VOTE and sums[HAS_VOTED] > 0))
        if stages & PROPOSE or again:
            radial = real(sums[XG] * _inverse_square(sums[XX], plan) if plan.feed_tangent else 0)
            found = _propose(u, x, g, first, second, radial, rule, again)
            if not again:
                sums[XU] = found[3]
                if not plan.feed_tangent:
                    sums[XX], sums[XG], sums[GG] = found[:3]
        votes = stages & VOTE or (again and stages & APPLY)
        if plan.geometry == INVARIANT:
            # While every row passes the test, vote as on spheres: the row is still in cache.
            votes = rows_pass = rows_pass and _is_orthogonal(sums, plan.length, plan)
        if votes:
            inverse = _inverse_square(sums[XX], plan)
            a, b = (sums[XU] * inverse, sums[XG] * inverse) if inverse != 0 else (0.0, 0.0)
            tally = _vote(u, x, g, real(a), real(b), plan.mask)
            if stages != APPLY:
                sums[XM], sums[NORM], sums[KEPT], sums[VOTERS] = tally
                sums[HAS_VOTED] = 1
        if stages & APPLY and plan.step_size:
            a, b = _coefficients(sums, alpha, plan)
            sums[MOVE] = _apply(u, x, first, a, b, rule)


@cached
def _sweep_alone(run: int, stages: int, work: Work, alpha: float, rule: Rule, plan: Plan) -> None:
    _call(run, (np.int64(0), np.int64(1), stages, work, alpha, rule, plan))


@parallel
def _sweep_in_threads(
    run: int, stages: int, work: Work, alpha: float, rule: Rule, plan: Plan
) -> None:
    threads = len(work[-1])  # which has a spare segment for each
    for thread in numba.prange(threads):
        _run_share(run, np.int64(thread), threads, stages, work, alpha, rule, plan)


@uncounted
def _run_share(
    run: int,
    thread: int,
    threads: int,
    stages: int,
    work: Work,
    alpha: float,
    rule: Rule,
    plan: Plan,
) -> None:
    _call(run, (thread, threads, stages, work, alpha, rule, plan))


@cached
def _pool(sums: Array, span: int, stride: int, begin: int, end: int) -> None:
    """Give each run of `span` segments the totals, in some columns, of every `stride`-th one."""
    for point in range(0, len(sums), span):
        for column in range(begin, end):
            pooled = 0.0
            for segment in range(point, point + span, stride):
                value = np.float64(sums[segment, column])
                pooled = math.hypot(pooled, value) if column == NORM else pooled + value
            for segment in range(point, point + span):
                sums[segment, column] = pooled


@inlined
def _step(sweep: Any, run: int, work: Work, rule: Rule, plan: Plan) -> tuple[float, float, float]:
    x, sums = work[0], work[5]
    one = np.int64(1)  # a literal would have its callee compiled once more
    span = len(sums) // (x.size // plan.length)  # the segments in one point
    for segment in range(len(sums)):
        sums[segment, HAS_VOTED] = sums[segment, MOVE] = 0
    stages = one * (MEASURE * plan.feed_tangent | PROPOSE | VOTE)
    if plan.feed_tangent and span > 1:
        sweep(run, one * MEASURE, work, 1.0, rule, plan)
        _pool(sums, span, one, one * XX, one * GG)
        stages -= MEASURE
    if plan.geometry == INVARIANT or (plan.geometry == SPHERE and span > 1):
        sweep(run, one * PROPOSE, work, 1.0, rule, plan)
        _pool(sums, span, one, one * (XU if plan.feed_tangent else XX), one * XM)
        stages -= PROPOSE
    if plan.geometry == INVARIANT:
        spheres = True
        for row in range(0, len(sums), span):
            spheres = spheres and _is_orthogonal(sums[row], plan.length, plan)
        if spheres and span == 1 and sums[:, HAS_VOTED].min() > 0:
            stages -= VOTE
        if not spheres:
            _pool(sums, len(sums), span, one * XX, one * XM)
            span, spheres = len(sums), _is_orthogonal(sums[0], x.size, plan)
        geometry, decay = (SPHERE, plan.invariant_decay) if spheres else (FLAT, plan.decay)
        plan = Plan(
            geometry, plan.length, plan.mask, plan.step_size, decay, plan.norm_rule, plan.radius,
            plan.feed_tangent, plan.eps, plan.delta, plan.invariant_decay,
        )  # fmt: skip
    if stages:
        sweep(run, stages, work, 1.0, rule, plan)
    if plan.geometry == SPHERE and span > 1:
        _pool(sums, span, one, one * XM, one * KEPT)
    kept = voters = 0.0
    for segment in range(len(sums)):
        kept, voters = kept + sums[segment, KEPT], voters + sums[segment, VOTERS]
    alpha = 1.0 if plan.mask == UNMASKED else min(max(voters, 1) / max(kept, 1), MAX_ALPHA)
    sweep(run, one * APPLY, work, alpha, rule, plan)
    square = 0.0
    for segment in range(len(sums)):
        square += sums[segment, MOVE]
    return kept, voters, square


@inlined
def _step_each(
    sweep: Any, run: int, tables: tuple, scratch: tuple, kinds: tuple, averages: tuple, rates: tuple
) -> None:
    """Step the `chosen` tensors, and leave their masks' counts and the squares of their moves."""
    chosen, addresses, shapes, radii, found = tables
    update, sums, spares = scratch
    kind, mask = kinds
    lr, decay, eps, delta, invariant_share = rates
    for k in chosen:
        geometry, points, length, norm_rule = shapes[k]
        size, step_size, scale = points * length, 1.0 if kind == STEPPED else lr, 1.0
        if kind == ADAM:
            count = numba.carray(_pointer(addresses[5, k]), 1, np.float32)
            count[0] += 1
            step_size /= 1 - averages[0] ** np.float64(count[0])
            scale /= math.sqrt(1 - averages[4] ** np.float64(count[0]))
        x = numba.carray(_pointer(addresses[0, k]), size, update.dtype)
        g = numba.carray(_pointer(addresses[1, k]), size, update.dtype)
        first = numba.carray(_pointer(addresses[2, k]), size, update.dtype)
        second = numba.carray(_pointer(addresses[3, k]), size, update.dtype)
        work = x, g, first, second, update, sums[: points * -(-length // SEGMENT)], spares
        share = 0.0 if geometry == SPHERE and norm_rule != DRIFT else lr * decay
        plan = Plan(
            geometry, length, mask, step_size, share, norm_rule, radii[k], geometry == SPHERE,
            eps if geometry == INVARIANT else 0.0, delta, share * invariant_share,
        )  # fmt: skip
        rule = Rule(kind, scale, *averages)
        found[0, k], found[1, k], found[2, k] = _step(sweep, run, work, rule, plan)


# Numba takes longer to read the type of a named tuple than to step a small tensor. The first
# function never starts the pool of threads, which would fix how processes may be started.


@cached
def _step_alone(run: int, *arguments: Any) -> None:
    tables, scratch, kinds, averages, rates = arguments
    _step_each(_sweep_alone, run, tables, scratch, kinds, averages, rates)


@cached
def _step_in_threads(run: int, *arguments: Any) -> None:
    tables, scratch, kinds, averages, rates = arguments
    _step_each(_sweep_in_threads, run, tables, scratch, kinds, averages, rates)


@cache
def _address_of_run(dtype: type) -> int:
    vector: Array = np.empty(0, dtype)
    matrix: Array = np.empty((0, 0), dtype)
    rule = Rule(0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0, 0.0)
    plan = Plan(0, 0, 0, 0.0, 0.0, 0, 0.0, False, 0.0, 0.0, 0.0)
    return entry_point(_run, 0, 0, 0, (*[vector] * 5, matrix, matrix), 0.0, rule, plan)


def takes(target: Target) -> bool:
    """Whether the kernel can step this. Each point must be in one piece."""
    is_round = target.geometry in (FLAT, SPHERE, INVARIANT)
    return is_round and target.stride == 1 and IS_ON


class Kernel:
    """The step of some tensors, with all that does not change between steps worked out."""

    def __init__(self, targets: list[Target], recipe: Recipe, addresses: Addresses) -> None:
        self._dtype: Any = np.float32 if recipe.dtype is torch.float32 else np.float64
        self._kinds, self._addresses = (recipe.rule, recipe.mask), addresses
        self._table = np.array(addresses, np.int64)
        self._radii = np.array([t.radius for t in targets])
        self._shapes = np.array([(t.geometry, t.points, t.length, t.norm_rule) for t in targets])
        points, lengths = self._shapes[:, 1], self._shapes[:, 2]
        sizes = np.array([points * lengths, points * -(-lengths // SEGMENT), lengths])
        is_large = sizes[0] >= SMALLEST_THREADED
        self._classes: list[Any] = [
            (chosen, *sizes[:, chosen].max(1).tolist())
            for chosen in (np.flatnonzero(~is_large), np.flatnonzero(is_large))
            if len(chosen)
        ]
        """The small tensors and the large, each with the greatest sizes among them."""

    def run(
        self, addresses: Addresses, averages: Averages, rates: Rates
    ) -> Generator[torch.Tensor, torch.Tensor, Outcome]:
        yield from ()  # it takes no shards
        if addresses != self._addresses:
            self._addresses, self._table = addresses, np.array(addresses, np.int64)
        found, dtype = np.empty((3, len(self._radii))), self._dtype
        for chosen, size, segments, length in self._classes:
            with numba_threads(size) as threads:
                sums = np.empty((segments, COLUMNS), dtype)
                # The scratch arrays together must take less memory than x. So the end of a large
                # tensor's update is not stored, and is computed again in a spare segment.
                spare = min(length, SEGMENT) if size > 8 * SEGMENT else 0
                stored = max(size - sums.size - (threads + 2) * spare, 0) if spare else size
                scratch = np.empty(stored, dtype), sums, np.empty((threads, spare), dtype)
                tables = chosen, self._table, self._shapes, self._radii, found
                (_step_alone if threads == 1 else _step_in_threads)(
                    _address_of_run(dtype),
                    tables,
                    scratch,
                    self._kinds,
                    tuple(averages),
                    tuple(rates),
                )
        return Outcome(found[:2], found[2])
