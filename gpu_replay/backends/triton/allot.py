"""The launch before a draw by `Online` or `Ordered`. It mirrors `portable.turns.allot`."""

import triton
import triton.language as tl

from .ring import limits, offer_within, slot_of
from .words import word


@triton.jit(do_not_specialize=["num_envs", "size", "count", "length", "used", "views", "stride"])
def allot(
    io: tl.tuple,
    books: tl.tuple,
    num_envs: tl.int64,
    size: tl.int64,
    state: tl.tensor,
    count: tl.int64,
    length: tl.int64,
    used: tl.int64,
    views: tl.int64,
    stride: tl.int64,
    progress: tl.tensor,
    DRAW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`io` is the scratch and the queue of the windows in turn. There is only one program."""
    ring = (books[0], books[1], books[2], num_envs, size)
    picks = io[0] + views - count
    ends, lowests = picks - num_envs, picks - 2 * num_envs
    step = tl.full((), 1, tl.int64) if DRAW.queued else stride

    total = tl.zeros((), tl.int64)
    start = tl.zeros((), tl.int64)
    while start < num_envs:
        lane = start + tl.arange(0, BLOCK)
        env = tl.minimum(lane, num_envs - 1)
        lower, upper = limits(ring, env, length, DRAW)
        bounds = (tl.maximum(lower, tl.load(progress + env)), upper)
        offered = offer_within(ring, (io[1], io[2], io[3]), env, bounds, length, DRAW)
        number = tl.where(lane < num_envs, (offered[3] + step - 1) // step, 0)
        tl.store(ends + lane, total + tl.cumsum(number, 0), lane < num_envs)
        tl.store(lowests + lane, offered[2], lane < num_envs)
        total += tl.sum(number)
        start += BLOCK
    tl.debug_barrier()

    whole, served = tl.maximum(total, 1), tl.minimum(total, count)
    cut = (whole, served, word(state, used - 1) % whole)
    start = tl.zeros((), tl.int64)
    while start < count:
        rank = start + tl.arange(0, BLOCK)
        env, begin, width = rank * 0, rank * 0, num_envs
        while width > 1:
            half = width // 2
            end = _places(tl.load(ends + env + half - 1), cut, DRAW.ordered)
            env, begin = tl.where(end <= rank, env + half, env), tl.where(end <= rank, end, begin)
            width -= half
        pos = tl.load(lowests + env) + (rank - begin) * step
        if DRAW.queued:
            pos = tl.load(io[1] + slot_of(ring, env, pos))
        tl.store(picks + rank, tl.where(rank < served, pos * num_envs + env, -1), rank < count)
        newest = (rank < served) & (rank + 1 == _places(tl.load(ends + env), cut, DRAW.ordered))
        tl.store(progress + env, pos + stride, newest & (total > count) if DRAW.ordered else newest)
        start += BLOCK

    if DRAW.ordered:  # The pass is over, so the next call starts another.
        start = tl.where(total > count, num_envs, 0)
        while start < num_envs:
            lane = start + tl.arange(0, BLOCK)
            tl.store(progress + lane, 0, lane < num_envs)
            start += BLOCK


@triton.jit
def _places(waiting: tl.tensor, cut: tl.tuple, ORDERED: tl.constexpr) -> tl.tensor:
    """How many places of the batch go to the first envs, if so many of their windows wait."""
    whole, served, offset = cut
    return tl.minimum(waiting, served) if ORDERED else (waiting * served + offset) // whole
