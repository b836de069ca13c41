"""The launch before a write: judges values, and finds the transitions that start an episode."""

import triton
import triton.language as tl

from .continuity import continuity
from .values import convert, fetch, flag, locate, part, tile_count, tile_of, widen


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
    EPISODE: tl.constexpr,
) -> None:
    """`io` is the scratch, then the inputs. Sets `verdict`, and the scratch's first plane."""
    program = tl.program_id(0).to(tl.int64)
    rows = lanes * steps
    if len(PAIRS) > 0:
        count = (rows + (PAIR_ROWS - 1)) // PAIR_ROWS
        if program < count:
            row = program * PAIR_ROWS + tl.arange(0, PAIR_ROWS)[:, None]
            ring = (books[0], books[1], books[2], num_envs, size)
            opens = continuity(
                io, strides, ring, columns, verdict, row, rows, steps, FLAGS, PAIRS, EPISODE
            )
            tl.store(io[0] + row, opens.to(tl.int64), row < rows)
        program -= count
    for i in tl.static_range(len(CHECKS)):
        count = tile_count(rows * CHECKS[i].vectors, part(CHECKS[i].tile))
        if (program >= 0) & (program < count):  # noqa: SIM102
            if _is_bad(io, strides, program, rows, steps, FLAGS, part(CHECKS[i])):
                tl.store(verdict, 1)
        program -= count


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
    vector, row = row % CHECK.vectors, row // CHECK.vectors
    lane, step = row // steps, row % steps
    counts = (row < rows) & (step < steps - CHECK.lacks)
    if FLAGS.mask >= 0:
        counts = flag(io, strides, FLAGS.mask, lane, step, counts)
    if FLAGS.ids >= 0:
        counts &= tl.load(locate(io, strides, FLAGS.ids, lane, step), counts) >= 0
    if CHECK.source.codec.classes > 0:
        good = _is_one_hot(io, strides, lane, step, vector, column, counts, CHECK)
    else:
        counts &= column < CHECK.tile.width
        x = widen(fetch(io, strides, part(CHECK.source), lane, step, column, counts))
        if CHECK.source.codec.bits > 0:
            x = convert(x, tl.float32)
            good = (x >= CHECK.source.codec.low) & (x <= CHECK.source.codec.high)
        elif CHECK.source.codec.limit > 0:
            good = ~(tl.abs(convert(x, tl.float32)) >= CHECK.source.codec.limit)
            if x.dtype.is_floating():
                good |= tl.abs(x) == float("inf")
        elif CHECK.only_at >= 0:
            good = (x == 0) | ((x == 1) & (step == CHECK.only_at * (steps - 1)))
        else:
            good = (x == 0) | (x == 1)
    return tl.max(tl.where(counts & ~good, 1, 0)) > 0


@triton.jit
def _is_one_hot(
    io: tl.tuple,
    strides: tl.tuple,
    lane: tl.tensor,
    step: tl.tensor,
    vector: tl.tensor,
    columns: tl.tensor,
    counts: tl.tensor,
    CHECK: tl.constexpr,
) -> tl.tensor:
    """A 1 scores one, and anything else but 0 scores two. A good vector scores one in all."""
    score = tl.zeros(vector.shape, tl.int32)
    block = 0
    while block * CHECK.tile.columns < CHECK.tile.width:
        column = block * CHECK.tile.columns + columns
        inside = counts & (column < CHECK.tile.width)
        column += vector * CHECK.tile.width
        x = convert(fetch(io, strides, part(CHECK.source), lane, step, column, inside), tl.float32)
        scores = tl.where(tl.abs(x - 1) <= CHECK.slack, 1, 2)
        score += tl.sum(tl.where(inside & (x != 0), scores, 0), 1, keep_dims=True)
        block += 1
    return score == 1
