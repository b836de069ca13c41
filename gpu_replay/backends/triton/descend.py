"""The launch before a prioritized draw: picks each anchor down the three levels of a sum tree."""

import triton
import triton.language as tl

from .ring import TAIL, cursor
from .scratch import BETA, LIGHTEST, TOTAL, as_bits
from .words import POSITIVE, hashed, unit, word


@triton.jit(do_not_specialize=["beta", "num_envs", "size", "count", "views"])
def descend(
    io: tl.tuple,
    beta: tl.float32,
    books: tl.tuple,
    num_envs: tl.int64,
    size: tl.int64,
    state: tl.tensor,
    count: tl.int64,
    views: tl.int64,
    masses: tl.tensor,
    WIDTH: tl.constexpr,
    ANCHORS: tl.constexpr,
) -> None:
    """`io` is the scratch, the tree, and a tensor that holds beta if `beta` is negative."""
    scratch, starts, blocks, nodes, held = io
    ring = (books[0], books[1], books[2], num_envs, size)
    index = tl.program_id(0).to(tl.int64) * ANCHORS + tl.arange(0, ANCHORS)
    bits, child = word(state, index), tl.arange(0, WIDTH)[None, :]
    node, total = _pick(tl.load(nodes + index[:, None] * 0 + child), bits, 0)
    block = node * WIDTH + _pick(tl.load(blocks + node[:, None] * WIDTH + child), bits, 1)[0]
    slots = block[:, None] * WIDTH + child
    counts = tl.load(starts + slots, slots < num_envs * size, False)
    slot = block * WIDTH + _pick(tl.load(masses + slots, counts, 0.0), bits, 2)[0]

    env = slot // size
    tail = tl.load(cursor(ring, TAIL, env))
    pos = tail + (slot % size + size - tail % size) % size
    inside, mass = index < count, as_bits(tl.load(masses + slot))
    tl.store(scratch + views - count + index, tl.where(total > 0, pos * num_envs + env, -1), inside)
    tl.store(scratch + views - 2 * count + index, mass, inside)
    tl.atomic_min(scratch + LIGHTEST, tl.min(tl.where(inside, mass, POSITIVE)), sem="relaxed")
    if tl.program_id(0) == 0:
        beta = tl.full((), 1.0, tl.float32) * beta
        given = tl.load(held)
        given = tl.where(given < float("inf"), given, -1.0)
        tl.store(scratch + BETA, as_bits(tl.where(beta < 0, given, beta)))
        tl.store(scratch + TOTAL, as_bits(tl.max(total)))


@triton.jit
def _pick(masses: tl.tensor, bits: tl.tensor, LEVEL: tl.constexpr) -> tl.tuple:
    """A child of each row by its mass, or the first if none has any, and the rows' totals.

    A fresh random number at each level means that rounding cannot lead to an empty child.
    """
    ends = tl.where(masses > 0, tl.cumsum(masses, 1), 0.0)
    total = tl.max(ends, 1)
    fresh = hashed(bits, tl.full((), LEVEL, tl.int64)).to(tl.uint64) >> 1
    hits = (masses > 0) & (ends >= (unit(fresh) * total)[:, None])
    child = tl.min(tl.where(hits, tl.arange(0, masses.shape[1])[None, :], masses.shape[1]), 1)
    return tl.where(total > 0, child, 0).to(tl.int64), total
