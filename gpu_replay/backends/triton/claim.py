"""Turns an update's ids into slots, leaving one writer for each: the last."""

import triton
import triton.language as tl

from .ring import HEAD, NOWHERE, TAIL, cursor, slot_of
from .values import locate


@triton.jit(do_not_specialize=["num_envs", "size", "lanes", "steps"])
def claim(
    io: tl.tuple,
    strides: tl.tuple,
    books: tl.tuple,
    num_envs: tl.int64,
    size: tl.int64,
    lanes: tl.int64,
    steps: tl.int64,
    claims: tl.tensor,
    verdict: tl.tensor,
    IDS: tl.constexpr,
    SETTLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Launched twice. First every writer bids its turn; then the highest takes its bid back."""
    ring = (books[0], books[1], books[2], num_envs, size)
    rows = lanes * steps
    row = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    ids = tl.load(locate(io, strides, IDS, row // steps, row % steps), row < rows, -1)
    slot, won = contend(ring, claims, ids, row, tl.load(verdict) == 0, SETTLE)
    if SETTLE:
        tl.store(io[0] + rows + row, tl.where(won, slot, NOWHERE), row < rows)


@triton.jit
def contend(
    ring: tl.tuple,
    claims: tl.tensor,
    ids: tl.tensor,
    row: tl.tensor,
    allowed: tl.tensor,
    SETTLE: tl.constexpr,
) -> tl.tuple:
    """Each id's slot, and with SETTLE whether it is the last to name a live row."""
    env, pos = tl.maximum(ids, 0) % ring[3], ids // ring[3]
    live = (ids >= 0) & allowed
    live &= (pos >= tl.load(cursor(ring, TAIL, env))) & (pos < tl.load(cursor(ring, HEAD, env)))
    slot = tl.where(live, slot_of(ring, env, pos), ring[3] * ring[4])
    turn = (row + 1).to(tl.int32)
    if SETTLE:
        live = tl.atomic_cas(claims + slot, turn, turn * 0, sem="relaxed") == turn
    else:
        tl.atomic_max(claims + slot, turn, live, sem="relaxed")
    return slot, live
