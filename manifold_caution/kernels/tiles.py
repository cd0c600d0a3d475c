"""The fused step in Triton: what one program does with one tile of one tensor.

A tile holds several whole points, or one *piece* of each of several longer points. The step has up
to four stages. Only the last writes to the tensors: the others compute the update again, and leave
a few sums in the tile's or the piece's *record*. Between two stages `pool` adds the records up, for
each point and then for each tensor, in a fixed order, so that the result is deterministic.

A flag or a size in capitals is known when a kernel is compiled.
"""

import triton
import triton.language as tl

from ..caution import masks
from . import plan
from .hyperbolic import ball_gradient, ball_step, lorentz_gradient, lorentz_step

MEASURE, PROPOSE, VOTE, APPLY = map(tl.constexpr, range(4))

ROW = tl.constexpr(16)
"""The length of a tensor's row in the table and in the scalars, and of a record."""
# The table. It starts with `plan.Addresses`. WIDTH is a power of two that holds a point or a piece.
X, GRAD, FIRST, SECOND, SHOWN, COUNT = map(tl.constexpr, range(6))
POINTS, LENGTH, STRIDE, WIDTH = map(tl.constexpr, range(6, 10))
FIRST_PROGRAM, OWN_RECORDS, POINT_RECORDS, TENSOR_RECORD = map(tl.constexpr, range(10, 14))
# The scalars. The first three are fixed: the roots are those of a point's and a tensor's size.
RADIUS, POINT_ROOT, TENSOR_ROOT, STEP_SIZE, DECAY, SCALE = map(tl.constexpr, range(6))
BETA1, GAIN, CARRY, DIRECT, BETA2, GAIN2, EPS = map(tl.constexpr, range(6, 13))
NORM_EPS, DELTA, INVARIANT_SHARE = map(tl.constexpr, range(13, 16))
# A record. M is the masked update, and FAILED counts the points that fail AdamP's test.
XX, XG, GG, XU, FAILED, XM, MM, MM_SHRUNK, KEPT, VOTERS, MOVE = map(tl.constexpr, range(11))

ADAM, STEPPED = map(tl.constexpr, (plan.ADAM, plan.STEPPED))
FLAT, SPHERE, INVARIANT = map(tl.constexpr, (plan.FLAT, plan.SPHERE, plan.INVARIANT))
BALL, LORENTZ = map(tl.constexpr, (plan.BALL, plan.LORENTZ))
UNMASKED, AMBIENT = map(tl.constexpr, (plan.UNMASKED, plan.AMBIENT))
DRIFT, RESTORE = map(tl.constexpr, (plan.DRIFT, plan.RESTORE))
MAX_ALPHA = tl.constexpr(masks.MAX_ALPHA)

SHRINK = tl.constexpr(2.0**-80)
"""Times this, the squares of any float32 numbers that fit in memory have a finite sum."""
LARGEST = tl.constexpr(3e38)
LONGEST_STEP = tl.constexpr(2.0**24)
"""In radii. Any longer step ends at the same point of a sphere, to rounding."""


@triton.jit(do_not_specialize=["tensors"])
def prepare(
    table, scalars, tensors, lr, decay, eps, delta, invariant_share,
    beta1, gain, carry, direct, beta2, rule_eps, gain2, log_beta1, log_beta2,
    RULE: tl.constexpr, LR_IS_TENSOR: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Count the step, and write each tensor's scalars. A replayed graph does this again."""
    tensor = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    inside, row = tensor < tensors, scalars + ROW * tensor
    rate = tl.zeros((BLOCK,), tl.float64) + (tl.load(lr) if LR_IS_TENSOR else lr)
    step_size = (rate != 0).to(tl.float64) if RULE == STEPPED else rate
    if RULE == ADAM:
        counter = tl.load(table + ROW * tensor + COUNT, inside, 0).to(tl.pointer_type(tl.float32))
        count = tl.load(counter, inside, 0.0) + 1
        tl.store(counter, count, inside)
        # In single precision, 1 − β₂ would keep only four digits.
        step_size /= 1 - tl.exp(count.to(tl.float64) * log_beta1)
        tl.store(row + SCALE, 1 / tl.sqrt(1 - tl.exp(count.to(tl.float64) * log_beta2)), inside)
    tl.store(row + STEP_SIZE, step_size, inside)
    tl.store(row + DECAY, rate * decay, inside)
    others = beta1, gain, carry, direct, beta2, gain2, rule_eps, eps, delta, invariant_share
    for k in tl.static_range(ROW - BETA1):
        tl.store(row + BETA1 + k, others[k], inside)


@triton.jit
def pool(segments, scalars, records, CHUNK: tl.constexpr):
    """Add up a run of records. Each segment is (start, count, destination, tensor or −1).

    A tensor is named if the run is one of its points, which then takes AdamP's test.
    """
    segment = segments + 4 * tl.program_id(0).to(tl.int64)
    start, tensor = tl.load(segment), tl.load(segment + 3)
    end, slot = start + tl.load(segment + 1), tl.arange(0, ROW)
    terms = tl.zeros((CHUNK, ROW), tl.float32)
    while start < end:
        record = start + tl.arange(0, CHUNK)[:, None]
        terms += tl.load(records + ROW * record + slot[None, :], record < end, 0.0)
        start += CHUNK
    sums = tl.sum(terms, 0)
    if tensor >= 0:
        xx, xg, gg = _pick(sums, slot, XX), _pick(sums, slot, XG), _pick(sums, slot, GG)
        passes = _is_orthogonal(xx, xg, gg, scalars + ROW * tensor, POINT_ROOT)
        sums = tl.where(slot == FAILED, tl.where(passes, 0.0, 1.0), sums)
    tl.store(records + ROW * tl.load(segment + 2) + slot, sums)


@triton.jit
def stage(
    table, owners, scalars, records,
    STAGE: tl.constexpr, RULE: tl.constexpr, MASK: tl.constexpr, DTYPE: tl.constexpr,
    GEOMETRY: tl.constexpr, NORM_RULE: tl.constexpr, AXIS: tl.constexpr, SPLIT: tl.constexpr,
    TILE: tl.constexpr, WIDTHS: tl.constexpr, VECTOR: tl.constexpr, GRAD_VECTOR: tl.constexpr,
):  # fmt: skip
    """Run one stage. `owners` has each program's tensor, and WIDTHS a bit for each of their widths.

    A point's entries lie along the AXIS of a tile, and are SPLIT if it holds only a piece. Every
    address and length is a multiple of VECTOR entries, and each gradient's of GRAD_VECTOR.
    """
    program = tl.program_id(0)
    if STAGE == APPLY:  # backwards, to start on what the stage before has left in cache
        program = tl.num_programs(0) - 1 - program
    tensor = tl.load(owners + program)
    row = table + ROW * tensor
    tile, width = program - tl.load(row + FIRST_PROGRAM).to(tl.int32), tl.load(row + WIDTH)
    for power in tl.static_range(14):
        if (WIDTHS >> power) & 1:  # noqa: SIM102
            if width == 1 << power:
                place = _locate(row, tile, records, AXIS, SPLIT, TILE >> power, 1 << power, VECTOR)
                _step_tile(
                    row, scalars + ROW * tensor, place, STAGE, RULE, MASK, DTYPE,
                    GEOMETRY, NORM_RULE, AXIS, SPLIT, VECTOR, GRAD_VECTOR,
                )  # fmt: skip


@triton.jit
def _locate(
    row, tile, records, AXIS: tl.constexpr, SPLIT: tl.constexpr,
    HEIGHT: tl.constexpr, BLOCK: tl.constexpr, VECTOR: tl.constexpr,
):  # fmt: skip
    """Return where a tile of HEIGHT points and BLOCK entries is, and where its records are."""
    # Rounding a multiple of VECTOR down changes nothing, but lets the compiler load vectors.
    points, length = tl.load(row + POINTS), tl.load(row + LENGTH)
    pieces = tl.cdiv(length, BLOCK).to(tl.int32) if SPLIT else 1
    first_point, piece = (tile // pieces).to(tl.int64) * HEIGHT, (tile % pieces).to(tl.int64)
    point = tl.expand_dims(tl.arange(0, HEIGHT), AXIS)
    entry = tl.expand_dims(tl.arange(0, BLOCK), 1 - AXIS)
    height = tl.minimum(points - first_point, HEIGHT).to(tl.int32)
    breadth = tl.minimum(length - piece * BLOCK, BLOCK).to(tl.int32)
    if AXIS == 1:
        origin = (first_point * length + piece * BLOCK) // VECTOR * VECTOR
        breadth = breadth // VECTOR * VECTOR
        offsets = point * breadth + entry
    else:
        stride = tl.load(row + STRIDE) // VECTOR * VECTOR
        origin, height = piece * BLOCK * stride + first_point, height // VECTOR * VECTOR
        offsets = entry * stride + point
    is_point = point < height
    own = records + ROW * (tl.load(row + OWN_RECORDS) + tile)
    if SPLIT:
        own = records + ROW * (tl.load(row + OWN_RECORDS) + (first_point + point) * pieces + piece)
    pooled = records + ROW * (tl.load(row + POINT_RECORDS) + first_point + point)
    totals = records + ROW * tl.load(row + TENSOR_RECORD)
    return origin, offsets, is_point & (entry < breadth), entry, is_point, own, pooled, totals


@triton.jit
def _pointers(
    row, COLUMN: tl.constexpr, origin, offsets, DTYPE: tl.constexpr, VECTOR: tl.constexpr
):
    address = tl.load(row + COLUMN).to(tl.pointer_type(DTYPE))
    if VECTOR > 1:
        address = tl.multiple_of(address, 16)
    return address + origin + offsets


@triton.jit
def _step_tile(
    row, scalars, place, STAGE: tl.constexpr, RULE: tl.constexpr, MASK: tl.constexpr,
    DTYPE: tl.constexpr, GEOMETRY: tl.constexpr, NORM_RULE: tl.constexpr, AXIS: tl.constexpr,
    SPLIT: tl.constexpr, VECTOR: tl.constexpr, GRAD_VECTOR: tl.constexpr,
):  # fmt: skip
    origin, offsets, inside, entry, is_point, own, pooled, totals = place
    ROUND: tl.constexpr = (GEOMETRY == SPHERE) | (GEOMETRY == INVARIANT)
    # On a plain weight, the update has the sign of the first moment, and a vote needs no more.
    SIGNS_ONLY: tl.constexpr = GEOMETRY == FLAT and STAGE == VOTE

    xs = _pointers(row, X, origin, offsets, tl.float32, VECTOR)
    firsts = _pointers(row, FIRST, origin, offsets, tl.float32, VECTOR)
    seconds = _pointers(row, SECOND, origin, offsets, tl.float32, VECTOR)
    showns = _pointers(row, SHOWN, origin, offsets, DTYPE, VECTOR)
    g = tl.load(_pointers(row, GRAD, origin, offsets, DTYPE, GRAD_VECTOR), inside, 0.0)
    g = g.to(tl.float32)
    x = g
    if RULE == STEPPED or not SIGNS_ONLY:
        x = tl.load(xs, inside, 0.0)
        if tl.float32 != DTYPE:  # a weight that is not its rounded copy has been set since
            shown = tl.load(showns, inside, 0.0).to(tl.float32)
            x = tl.where(_rounded(x, DTYPE).to(tl.float32) == shown, x, shown)

    # The tangent space, and g⊥.
    sums, decay = (is_point, pooled, totals, True), tl.load(scalars + DECAY)
    covector, is_round, k = g, True, tl.load(scalars + RADIUS)
    if GEOMETRY == INVARIANT and STAGE > PROPOSE:
        by_points = tl.load(totals + FAILED) == 0
        whole = tl.load(totals + XX), tl.load(totals + XG), tl.load(totals + GG)
        is_round = by_points | _is_orthogonal(whole[0], whole[1], whole[2], scalars, TENSOR_ROOT)
        sums = is_point, pooled, totals, by_points
        decay = tl.where(is_round, decay * tl.load(scalars + INVARIANT_SHARE), decay)
    if ROUND and (PROPOSE if GEOMETRY == INVARIANT else MEASURE) < STAGE:
        xx = _total(x * x, XX, sums, GEOMETRY, AXIS, SPLIT)
        divisor = xx
        if GEOMETRY == INVARIANT:
            eps = tl.load(scalars + NORM_EPS)
            divisor += eps * (2 * tl.sqrt(xx) + eps)
        has_normal = tl.where(is_round, xx, 0.0) != 0
        inverse = 1 / tl.where(has_normal, divisor, 1.0)
        xg = _total(x * g, XG, sums, GEOMETRY, AXIS, SPLIT)
        covector = g - x * tl.where(has_normal, xg * inverse, 0.0)
    elif GEOMETRY == BALL:
        covector = ball_gradient(x, g, k, AXIS)
    elif GEOMETRY == LORENTZ:
        covector = lorentz_gradient(x, g, k, entry == 0, AXIS)

    if STAGE == MEASURE:
        _record(x * x, own + XX, is_point, AXIS, SPLIT)
        _record(x * g, own + XG, is_point, AXIS, SPLIT)
    else:
        # The rule. AdamP's is fed the gradient as it is.
        fed, first = g if GEOMETRY == INVARIANT else covector, tl.load(firsts, inside, 0.0)
        if RULE == STEPPED:
            u = x - first
        else:
            first = tl.load(scalars + BETA1) * first + tl.load(scalars + GAIN) * fed
            u = tl.load(scalars + CARRY) * first + tl.load(scalars + DIRECT) * fed
        if RULE == ADAM and not SIGNS_ONLY:
            second = tl.load(scalars + BETA2) * tl.load(seconds, inside, 0.0)
            second += tl.load(scalars + GAIN2) * fed * fed
            root = tl.sqrt(second) * tl.load(scalars + SCALE) + tl.load(scalars + EPS)
            u = tl.where(inside, u / root, 0.0)

    if STAGE == PROPOSE:
        _record(x * u, own + XU, is_point, AXIS, SPLIT)
        if GEOMETRY == INVARIANT:
            xx = _record(x * x, own + XX, is_point, AXIS, SPLIT)
            xg = _record(x * g, own + XG, is_point, AXIS, SPLIT)
            gg = _record(g * g, own + GG, is_point, AXIS, SPLIT)
            if not SPLIT:
                passes = _is_orthogonal(xx, xg, gg, scalars, POINT_ROOT)
                tl.store(own + FAILED, tl.sum(tl.where(passes, 0.0, is_point.to(tl.float32))))
    elif STAGE > PROPOSE:
        # The mask.
        masked = u
        if ROUND:
            xu = _total(x * u, XU, sums, GEOMETRY, AXIS, SPLIT)
            masked = u - x * tl.where(has_normal, xu * inverse, 0.0)
        elif GEOMETRY == LORENTZ:
            masked = tl.where(entry == 0, 0.0, u)
        proposed = u if ROUND and MASK == AMBIENT else masked
        gradient = g if ROUND and MASK == AMBIENT else covector
        votes = inside & (proposed != 0) & (gradient != 0)
        keeps = (votes & ((proposed > 0) == (gradient > 0))).to(tl.float32)
        if MASK != UNMASKED:
            masked *= keeps  # which keeps a NaN, where a selection would not
        shrunk = masked * SHRINK

    if STAGE == VOTE:
        _record(keeps, own + KEPT, is_point, AXIS, SPLIT)
        _record(votes.to(tl.float32), own + VOTERS, is_point, AXIS, SPLIT)
        if GEOMETRY == INVARIANT or (GEOMETRY == SPHERE and SPLIT):
            _record(x * masked, own + XM, is_point, AXIS, SPLIT)
            if NORM_RULE != DRIFT:
                _record(masked * masked, own + MM, is_point, AXIS, SPLIT)
                _record(shrunk * shrunk, own + MM_SHRUNK, is_point, AXIS, SPLIT)
    elif STAGE == APPLY:
        step_size = tl.load(scalars + STEP_SIZE)
        move = -step_size
        if MASK != UNMASKED:
            kept, voters = tl.load(totals + KEPT), tl.load(totals + VOTERS)
            move *= tl.minimum(tl.maximum(voters, 1.0) / tl.maximum(kept, 1.0), MAX_ALPHA)
        if GEOMETRY == BALL:
            y = ball_step(x, move * masked, k, AXIS)
        elif GEOMETRY == LORENTZ:
            y = lorentz_step(x, move * masked, k, entry == 0, AXIS)
        elif GEOMETRY == FLAT:
            y = x + (move * masked - decay * x)
        else:
            xm = _total(x * masked, XM, sums, GEOMETRY, AXIS, SPLIT)
            # The projection after the mask.
            normal = tl.where(has_normal, xm * inverse, 0.0) if MASK != UNMASKED else 0.0
            shrink, gain = -decay - move * normal, move
            if NORM_RULE != DRIFT:
                mm = _total(masked * masked, MM, sums, GEOMETRY, AXIS, SPLIT)
                less = _total(shrunk * shrunk, MM_SHRUNK, sums, GEOMETRY, AXIS, SPLIT)
                norm = tl.where(mm < LARGEST, tl.sqrt(mm), tl.sqrt(less) / SHRINK)
                target = k * k if NORM_RULE == RESTORE else xx
                held = _normalized(move, normal, xx, xm, norm, target)
                shrink, gain = (
                    tl.where(is_round, held[0], shrink),
                    tl.where(is_round, held[1], gain),
                )
            # Adding the change to x rounds less than scaling x by a number close to 1.
            y = x + (shrink * x + gain * masked)
        y = tl.where(step_size == 0, x, y)
        _record(tl.where(inside, (y - x) * (y - x), 0.0), own + MOVE, is_point, AXIS, SPLIT)
        if RULE == STEPPED:
            tl.store(firsts, y, inside)
        else:
            tl.store(xs, y, inside)
            tl.store(firsts, first, inside)
        if RULE == ADAM:
            tl.store(seconds, second, inside)
        if tl.float32 != DTYPE:
            tl.store(showns, _rounded(y, DTYPE), inside)


@triton.jit
def _normalized(move, normal, xx, xm, norm, target):
    """Return (a, b) such that x + a·x + b·m is x + move·(m − normal·x), at the square `target`."""
    radius = tl.sqrt_rn(target)
    is_long = tl.abs(move) * norm > LONGEST_STEP * radius
    move = tl.where(is_long, -LONGEST_STEP * radius / tl.where(is_long, norm, 1.0), move)
    shrink = -move * normal
    # The change in the square is found by itself, or its rounding would make a kept norm drift.
    growth = shrink * (2 + shrink) * xx + 2 * (1 + shrink) * (move * xm)
    growth += (move * norm) * (move * norm)
    is_zero = xx + growth == 0
    root = tl.where(is_zero, 1.0, tl.sqrt_rn(xx + growth))
    factor, excess = radius / root, (xx - target + growth) / root / (root + radius)
    return tl.where(is_zero, 0.0, shrink * factor - excess), move * factor


@triton.jit
def _record(terms, own, is_point, AXIS: tl.constexpr, SPLIT: tl.constexpr):
    """Leave a sum in each piece's record, or else in the tile's. Return those of the points."""
    sums = tl.sum(terms, AXIS, keep_dims=True)
    if SPLIT:
        tl.store(own, sums, is_point)
    else:
        tl.store(own, tl.sum(sums))
    return sums


@triton.jit
def _total(
    terms, SLOT: tl.constexpr, sums, GEOMETRY: tl.constexpr, AXIS: tl.constexpr, SPLIT: tl.constexpr
):
    """Return the sum of `terms` over each sphere, from an earlier stage if it is not all here."""
    is_point, pooled, totals, by_points = sums
    total = tl.load(pooled + SLOT, is_point, 0.0) if SPLIT else tl.sum(terms, AXIS, keep_dims=True)
    if GEOMETRY == INVARIANT:
        total = tl.where(by_points, total, tl.load(totals + SLOT))
    return total


@triton.jit
def _is_orthogonal(xx, xg, gg, scalars, ROOT: tl.constexpr):
    """AdamP's test: whether the gradient is nearly orthogonal to a point."""
    eps = tl.load(scalars + NORM_EPS)
    norms = tl.maximum(tl.sqrt(xx), eps) * tl.maximum(tl.sqrt(gg), eps)
    return tl.abs(xg) * tl.load(scalars + ROOT) < tl.load(scalars + DELTA) * norms


@triton.jit
def _pick(record, slot, SLOT: tl.constexpr):
    return tl.sum(tl.where(slot == SLOT, record, 0.0))


@triton.jit
def _rounded(x, DTYPE: tl.constexpr):
    """Round to the nearest, as torch does. Triton's interpreter would cut a bfloat16 off."""
    if tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        bits = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FC0)
        rounded = bits.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        rounded = x.to(DTYPE)
    return rounded
