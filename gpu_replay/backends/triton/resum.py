"""Recomputes the sums of a tree's blocks that have changed, and of their nodes."""

import triton
import triton.language as tl

from .scratch import LIGHTEST
from .words import POSITIVE


@triton.jit(do_not_specialize=["slots"])
def resum(
    io: tl.tuple,
    masses: tl.tensor,
    versions: tl.tensor,
    slots: tl.int64,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """`io` is the scratch and the tree. Each program owns a node, and takes ROWS blocks at once."""
    scratch, starts, blocks, nodes, stamps = io
    node = tl.program_id(0).to(tl.int64)
    if node == 0:
        tl.store(scratch + LIGHTEST, POSITIVE)
    own = node * WIDTH + tl.arange(0, WIDTH)
    current = tl.load(versions + own)
    stale = current != tl.load(stamps + own)
    first = tl.min(tl.where(stale, tl.arange(0, WIDTH), WIDTH))
    if first < WIDTH:
        while first < WIDTH:
            first = first // ROWS * ROWS
            block = node * WIDTH + first + tl.arange(0, ROWS)
            slot = block[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :]
            counts = tl.load(starts + slot, slot < slots, False)
            tl.store(blocks + block, tl.sum(tl.load(masses + slot, counts, 0.0), 1))
            left = stale & (tl.arange(0, WIDTH) >= first + ROWS)
            first = tl.min(tl.where(left, tl.arange(0, WIDTH), WIDTH))
        tl.debug_barrier()
        tl.store(nodes + node, tl.sum(tl.load(blocks + own)))
        tl.store(stamps + own, current)
