"""Device functions that read the bookkeeping. They mirror `portable/anchors.py`.

`ring` is `(cursors, flags, table, num_envs, size)`, and a queue is `(entries, through, header)`.
"""

from typing import Any

import triton
import triton.language as tl

from ...store import episodes
from ...store.storage import Storage

FIRST = tl.constexpr(episodes.FIRST)
LAST = tl.constexpr(episodes.LAST)
TERMINAL = tl.constexpr(episodes.TERMINAL)
FINISHED = tl.constexpr(episodes.FINISHED)
BROKEN = tl.constexpr(episodes.BROKEN)
MASK = tl.constexpr(episodes.MASK)
HEAD, TAIL, OPENED, CLOSED = map(tl.constexpr, range(4))
PUSHED = tl.constexpr(len(episodes.TABLE))
"""Where a queue's header has the counts of pushes, after the rule."""

# In place of a slot:
NOWHERE = tl.constexpr(-1)
"""A write is skipped, and a read gives zero."""
FAILED = tl.constexpr(-2)
"""A read gives NaN."""


def ring_arguments(storage: Storage) -> tuple[Any, int, int]:
    """A kernel's `books`, `num_envs` and `size`. Ints inside a tuple would be specialized on."""
    books = (storage.cursors_tensor, storage.flags_tensor, storage.table.tensors)
    return books, storage.num_envs, storage.size


@triton.jit
def cursor(ring: tl.tuple, WHICH: tl.constexpr, env: tl.tensor) -> tl.tensor:
    return ring[0] + WHICH * ring[3] + env


@triton.jit
def slot_of(ring: tl.tuple, env: tl.tensor, pos: tl.tensor) -> tl.tensor:
    """Inside the env's ring for any position, so loads need no mask."""
    return env * ring[4] + tl.maximum(pos, 0) % ring[4]


@triton.jit
def pushes_through(ring: tl.tuple, queue: tl.tuple, env: tl.tensor, pos: tl.tensor) -> tl.tensor:
    pushed = tl.load(queue[2] + PUSHED + env)
    return pushed - ((pushed - tl.load(queue[1] + slot_of(ring, env, pos))) & MASK)


@triton.jit
def episode_end(ring: tl.tuple, env: tl.tensor, pos: tl.tensor) -> tl.tensor:
    table = ring[2]
    following = tl.load(table[0] + slot_of(ring, env, pushes_through(ring, table, env, pos)))
    newest = pos >= tl.load(cursor(ring, OPENED, env))
    return tl.where(newest, tl.load(cursor(ring, HEAD, env)), following)


@triton.jit
def episode_start(ring: tl.tuple, env: tl.tensor, pos: tl.tensor) -> tl.tensor:
    table = ring[2]
    return tl.load(table[0] + slot_of(ring, env, pushes_through(ring, table, env, pos) - 1))


@triton.jit
def is_first(ring: tl.tuple, env: tl.tensor, pos: tl.tensor) -> tl.tensor:
    return (tl.load(ring[1] + slot_of(ring, env, pos)) & FIRST) != 0


@triton.jit
def is_finished(ring: tl.tuple, env: tl.tensor) -> tl.tensor:
    return (tl.load(cursor(ring, CLOSED, env)) & FINISHED) != 0


@triton.jit
def limits(ring: tl.tuple, env: tl.tensor, length: tl.tensor, DRAW: tl.constexpr) -> tl.tuple:
    lower = tl.load(cursor(ring, TAIL, env))
    upper = tl.load(cursor(ring, HEAD, env))
    if DRAW.behind > 0:
        safe = tl.minimum(lower + DRAW.behind, episode_end(ring, env, lower))
        lower = tl.where(is_first(ring, env, lower), lower, safe)
    if DRAW.ahead > 0:
        safe = tl.maximum(upper - DRAW.ahead, tl.load(cursor(ring, OPENED, env)))
        upper = tl.where(is_finished(ring, env), upper, safe)
    if not DRAW.inside:
        upper -= length - 1
    return lower, upper


@triton.jit
def span_of(length: tl.tensor, DRAW: tl.constexpr) -> tl.tensor:
    return length if DRAW.inside else tl.full((), 1, tl.int64)


@triton.jit
def is_start(
    ring: tl.tuple,
    env: tl.tensor,
    pos: tl.tensor,
    bounds: tl.tuple,
    length: tl.tensor,
    DRAW: tl.constexpr,
) -> tl.tensor:
    ok = (pos >= bounds[0]) & (pos < bounds[1])
    if DRAW.inside:
        fits = pos + length <= tl.minimum(episode_end(ring, env, pos), bounds[1])
        if DRAW.padded:
            short = (pos < tl.load(cursor(ring, OPENED, env))) | is_finished(ring, env)
            fits |= short if DRAW.given else short & is_first(ring, env, pos)
        ok &= fits
    return ok


@triton.jit
def offer(
    ring: tl.tuple, queue: tl.tuple, env: tl.tensor, length: tl.tensor, DRAW: tl.constexpr
) -> tl.tuple:
    """The fields of `portable.anchors.Offer`."""
    return offer_within(ring, queue, env, limits(ring, env, length, DRAW), length, DRAW)


@triton.jit
def offer_within(
    ring: tl.tuple,
    queue: tl.tuple,
    env: tl.tensor,
    bounds: tl.tuple,
    length: tl.tensor,
    DRAW: tl.constexpr,
) -> tl.tuple:
    lower, upper = bounds
    fits = lower < 0
    if DRAW.queued:
        span = span_of(length, DRAW)
        if DRAW.padded:
            opened = tl.load(cursor(ring, OPENED, env))
            upper = tl.where(is_finished(ring, env) | (upper - opened >= span), upper, opened)
        if DRAW.padded or DRAW.per_episode:
            end = tl.minimum(episode_end(ring, env, lower), upper)
            fits = end - lower >= span
            if DRAW.padded:
                fits |= is_first(ring, env, lower)
            front = tl.minimum(lower + span, end)
        else:
            front = tl.minimum(lower + span - 1, upper)
        lowest = pushes_through(ring, queue, env, front - 1) - fits.to(tl.int64)
        number = tl.where(upper > lower, pushes_through(ring, queue, env, upper - 1) - lowest, 0)
    else:
        lowest = lower
        number = tl.maximum(upper - lower, 0)
    return lower, upper, lowest, number, fits


@triton.jit
def report(fault: tl.tensor, failed: tl.tensor) -> None:
    """Change a `Fault`'s counter. Programs may race here, since any change will do."""
    if failed:
        tl.store(fault, tl.load(fault, volatile=True) + 1)
