"""With many envs, the launch before a draw: running counts of anchors within each group."""

import triton
import triton.language as tl

from .. import rng
from .ring import offer
from .scratch import TALLIES

RECENT_SCALE = tl.constexpr(rng.RECENT_SCALE)


@triton.jit
def faded(number: tl.tensor, decay: tl.tensor) -> tl.tensor:
    """One minus the weight of the window that has `number` newer ones."""
    return 1 - tl.exp(-number.to(tl.float64) * decay)


@triton.jit
def share(
    ring: tl.tuple,
    queue: tl.tuple,
    env: tl.tensor,
    length: tl.tensor,
    decay: tl.tensor,
    DRAW: tl.constexpr,
) -> tl.tensor:
    """Each env's share of the draws. Those beyond the last env have none."""
    number = offer(ring, queue, tl.minimum(env, ring[3] - 1), length, DRAW)[3]
    if DRAW.recent:
        newest = faded(tl.full((), 1, tl.int64), decay)
        number = (faded(number, decay) / newest * RECENT_SCALE).to(tl.int64)
    return tl.where(env < ring[3], number, 0)


@triton.jit(do_not_specialize=["num_envs", "size", "length", "decay"])
def tally(
    io: tl.tuple,
    books: tl.tuple,
    num_envs: tl.int64,
    size: tl.int64,
    length: tl.int64,
    decay: tl.float32,
    DRAW: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`io` is the scratch and the queue. Each program takes one group."""
    ring = (books[0], books[1], books[2], num_envs, size)
    group = (num_envs + (DRAW.groups - 1)) // DRAW.groups
    start = tl.program_id(0) * group
    end = start + group
    total = tl.zeros((), tl.int64)
    while start < end:
        env = start + tl.arange(0, BLOCK)
        number = share(ring, (io[1], io[2], io[3]), env, length, decay, DRAW)
        tl.store(io[0] + TALLIES + env, total + tl.cumsum(number, 0), env < end)
        total += tl.sum(number)
        start += BLOCK
