"""The launch before a write: judges values, and finds the transitions that start an episode."""

import triton
import triton.language as tl

from .ring import CLOSED, HEAD, cursor, slot_of
from .values import bits_of, convert, encode, fetch, flag, locate, part, tile_count, tile_of, widen


@triton.jit(do_not_specialize=["num_envs", "size", "lanes", "steps"])
def inspect(
    io: tl.tuple,
    strides: tl.tuple,
    books: tl.tuple,
    num_envs: tl.int64,
    size: tl.int64,
    lanes: tl.int64,
    steps: tl.int64,
    columns: tl.tuple,
    verdict: tl.tensor,
    FLAGS: tl.constexpr,
    CHECKS: tl.constexpr,
    PAIRS: tl.constexpr,
    PAIR_ROWS: tl.constexpr,
) -> None:
    """`io` is the scratch, then the inputs. Sets `verdict`, and the scratch's first plane."""
    program = tl.program_id(0).to(tl.int64)
    rows = lanes * steps
    if len(PAIRS) > 0:
        count = (rows + (PAIR_ROWS - 1)) // PAIR_ROWS
        if program < count:
            row = program * PAIR_ROWS + tl.arange(0, PAIR_ROWS)[:, None]
            ring = (books[0], books[1], books[2], num_envs, size)
            opens = _opens(io, strides, ring, columns, row, rows, steps, FLAGS, PAIRS)
            tl.store(io[0] + row, opens.to(tl.int64), row < rows)
        program -= count
    for i in tl.static_range(len(CHECKS)):
        count = tile_count(rows, part(CHECKS[i].tile))
        if (program >= 0) & (program < count):  # noqa: SIM102
            if _is_bad(io, strides, program, rows, steps, FLAGS, part(CHECKS[i])):
                tl.store(verdict, 1)
        program -= count


@triton.jit
def _opens(
    io: tl.tuple,
    strides: tl.tuple,
    ring: tl.tuple,
    columns: tl.tuple,
    row: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    FLAGS: tl.constexpr,
    PAIRS: tl.constexpr,
) -> tl.tensor:
    """A step continues the step before it, or else the env's newest row, or nothing."""
    lane, step = tl.minimum(row, rows - 1) // steps, row % steps
    later = (row < rows) & (step > 0)
    earliest = (row < rows) & (step == 0)
    opens = earliest & (tl.load(cursor(ring, CLOSED, lane)) != 0)
    opens |= flag(io, strides, FLAGS.last, lane, step - 1, later)
    opens |= flag(io, strides, FLAGS.terminal, lane, step - 1, later)
    newest = slot_of(ring, lane, tl.load(cursor(ring, HEAD, lane)) - 1)
    for i in tl.static_range(len(PAIRS)):
        opens |= _differs(
            io, strides, columns[i], newest, lane, step, earliest, later, part(PAIRS[i])
        )
    return opens


@triton.jit
def _differs(
    io: tl.tuple,
    strides: tl.tuple,
    stored: tl.tensor,
    newest: tl.tensor,
    lane: tl.tensor,
    step: tl.tensor,
    earliest: tl.tensor,
    later: tl.tensor,
    PAIR: tl.constexpr,
) -> tl.tensor:
    unequal = tl.zeros(lane.shape, tl.int32)
    block = 0
    while block * PAIR.columns < PAIR.width:
        column = block * PAIR.columns + tl.arange(0, PAIR.columns)[None, :]
        inside = column < PAIR.width
        kept = tl.load(stored + newest * PAIR.width + column, earliest & inside)
        given = fetch(
            io, strides, part(PAIR.before), lane, step, column, (earliest | later) & inside
        )
        given = bits_of(encode(given, kept.dtype, part(PAIR.before.codec)))
        previous = fetch(io, strides, part(PAIR.after), lane, step - 1, column, later & inside)
        previous = bits_of(encode(previous, kept.dtype, part(PAIR.after.codec)))
        changed = (earliest & (given != bits_of(kept))) | (later & (given != previous))
        unequal |= tl.max((changed & inside).to(tl.int32), 1, keep_dims=True)
        block += 1
    return unequal != 0


@triton.jit
def _is_bad(
    io: tl.tuple,
    strides: tl.tuple,
    program: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    FLAGS: tl.constexpr,
    CHECK: tl.constexpr,
) -> tl.tensor:
    row, column = tile_of(program, part(CHECK.tile))
    lane, step = row // steps, row % steps
    counts = (row < rows) & (step < steps - CHECK.lacks)
    if FLAGS.mask >= 0:
        counts = flag(io, strides, FLAGS.mask, lane, step, counts)
    if FLAGS.ids >= 0:
        counts &= tl.load(locate(io, strides, FLAGS.ids, lane, step), counts) >= 0
    counts &= column < CHECK.tile.width
    x = widen(fetch(io, strides, part(CHECK.source), lane, step, column, counts))
    if CHECK.source.codec.bits > 0:
        x = convert(x, tl.float32)
        good = (x >= CHECK.source.codec.low) & (x <= CHECK.source.codec.high)
    elif CHECK.only_at >= 0:
        good = (x == 0) | ((x == 1) & (step == CHECK.only_at * (steps - 1)))
    else:
        good = (x == 0) | (x == 1)
    return tl.max(tl.where(counts & ~good, 1, 0)) > 0
