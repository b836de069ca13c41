"""Brings a sum tree's starts up to the cursors. It mirrors `portable.tree.Tree._catch_up`."""

import triton
import triton.language as tl

from .ring import is_start, limits, slot_of, span_of


@triton.jit(do_not_specialize=["num_envs", "size", "length"])
def mark(
    io: tl.tuple,
    books: tl.tuple,
    num_envs: tl.int64,
    size: tl.int64,
    length: tl.int64,
    versions: tl.tensor,
    DRAW: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """`io` is the tree's limits and its starts. Each program takes one env."""
    seen, starts = io
    ring = (books[0], books[1], books[2], num_envs, size)
    env = tl.program_id(0).to(tl.int64)
    lower, upper = limits(ring, env, length, DRAW)
    start, was_upper = tl.load(seen + env), tl.load(seen + num_envs + env)
    while start < tl.minimum(lower, was_upper):
        pos = start + tl.arange(0, BLOCK)
        slot, gone = slot_of(ring, env, pos), pos < tl.minimum(lower, was_upper)
        tl.store(starts + slot, False, gone)
        tl.atomic_add(versions + slot // WIDTH, 1, gone, sem="relaxed")
        start += BLOCK
    tl.debug_barrier()  # New rows take the slots of evicted ones.
    start = tl.maximum(was_upper - span_of(length, DRAW) + 1, lower)
    start = tl.where(upper == was_upper, upper, start)
    while start < upper:
        pos = start + tl.arange(0, BLOCK)
        slot = slot_of(ring, env, pos)
        tl.store(starts + slot, is_start(ring, env, pos, (lower, upper), length, DRAW), pos < upper)
        tl.atomic_add(versions + slot // WIDTH, 1, pos < upper, sem="relaxed")
        start += BLOCK
    tl.store(seen + env, lower)
    tl.store(seen + num_envs + env, upper)
