"""The launch before a draw by `Epochs`. It mirrors `portable.turns.Shuffler`."""

import triton
import triton.language as tl

from .ring import HEAD, TAIL, cursor, offer
from .scratch import EPOCH, SERVED


@triton.jit(do_not_specialize=["num_envs", "size", "count", "length"])
def advance(
    io: tl.tuple,
    books: tl.tuple,
    num_envs: tl.int64,
    size: tl.int64,
    count: tl.int64,
    length: tl.int64,
    progress: tl.tensor,
    DRAW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`io` is the scratch and the queue. One program notes where the batch begins, and moves on."""
    ring = (books[0], books[1], books[2], num_envs, size)
    total = tl.zeros((), tl.int64)
    rows = tl.zeros((), tl.int64)
    start = tl.zeros((), tl.int64)
    while start < num_envs:
        lane = start + tl.arange(0, BLOCK)
        env = tl.minimum(lane, num_envs - 1)
        number = offer(ring, (io[1], io[2], io[3]), env, length, DRAW)[3]
        cursors = tl.load(cursor(ring, HEAD, env)) + tl.load(cursor(ring, TAIL, env))
        total += tl.sum(tl.where(lane < num_envs, number, 0))
        rows += tl.sum(tl.where(lane < num_envs, cursors, 0))
        start += BLOCK
    changed = tl.load(progress + 2) != rows
    served = tl.where(changed, 0, tl.load(progress))
    epoch = tl.load(progress + 1) + changed.to(tl.int64)
    tl.debug_barrier()
    tl.store(io[0] + SERVED, served)
    tl.store(io[0] + EPOCH, epoch)
    if total > 0:
        tl.store(progress, (served + count) % total)
        tl.store(progress + 1, epoch + (served + count) // total)
        tl.store(progress + 2, rows)
