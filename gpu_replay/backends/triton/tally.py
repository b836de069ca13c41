"""With many envs, the launch before a draw: running counts of anchors within each group."""

import triton
import triton.language as tl

from .ring import offer

TALLIES = tl.constexpr(2)
"""Where they begin in a sample's scratch."""


@triton.jit(do_not_specialize=["num_envs", "size", "length"])
def tally(
    io: tl.tuple,
    books: tl.tuple,
    num_envs: tl.int64,
    size: tl.int64,
    length: tl.int64,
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
        number = offer(ring, (io[1], io[2], io[3]), tl.minimum(env, num_envs - 1), length, DRAW)[3]
        number = tl.where(env < num_envs, number, 0)
        tl.store(io[0] + TALLIES + env, total + tl.cumsum(number, 0), env < end)
        total += tl.sum(number)
        start += BLOCK
