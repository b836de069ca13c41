"""Draws transitions, and writes their ids, flags, discounted sums and both views' slots."""

import triton
import triton.language as tl

from .draw import draw
from .ring import FAILED, LAST, TERMINAL, episode_end, slot_of
from .values import nan


@triton.jit(do_not_specialize=["gamma", "num_envs", "size", "count", "n_step", "used", "views"])
def transitions(
    io: tl.tuple,
    gamma: tl.float32,
    books: tl.tuple,
    num_envs: tl.int64,
    size: tl.int64,
    state: tl.tensor,
    faults: tl.tuple,
    count: tl.int64,
    n_step: tl.int64,
    used: tl.int64,
    views: tl.int64,
    rewards: tl.tuple,
    DRAW: tl.constexpr,
    WIDTHS: tl.constexpr,
    ANCHORS: tl.constexpr,
) -> None:
    """`io` is the scratch, the queue, the five marks, and a sum for each of `rewards`."""
    ring = (books[0], books[1], books[2], num_envs, size)
    index = tl.program_id(0).to(tl.int64) * ANCHORS + tl.arange(0, ANCHORS)
    inside = index < count
    length = tl.full((), 2, tl.int64)
    env, pos, ok = draw(io, ring, state, faults, index, count, length, used, DRAW)
    steps = index * 0 + 1
    longest = tl.full((), 1, tl.int64)
    if n_step > 1:
        steps = tl.where(ok, tl.minimum(episode_end(ring, env, pos) - 1 - pos, n_step), 1)
        longest = tl.max(steps)

    # Products and sums are taken one at a time, in the portable backend's order.
    weight = tl.full((), 1.0, tl.float32) * gamma
    discount = tl.zeros((ANCHORS,), tl.float32) + weight
    step = length
    while step <= longest:
        weight *= gamma
        discount = tl.where(steps >= step, weight, discount)
        step += 1
    for i in tl.static_range(len(WIDTHS)):
        column = 0
        while column < WIDTHS[i]:
            total = tl.load(rewards[i] + slot_of(ring, env, pos + 1) * WIDTHS[i] + column)
            weight = tl.full((), 1.0, tl.float32) * gamma
            step = length
            while step <= longest:
                reward = tl.load(rewards[i] + slot_of(ring, env, pos + step) * WIDTHS[i] + column)
                total = tl.where(steps >= step, total + reward * weight, total)
                weight *= gamma
                step += 1
            tl.store(io[9 + i] + index * WIDTHS[i] + column, tl.where(ok, total, nan()), inside)
            column += 1

    later = slot_of(ring, env, pos + steps)
    flags = tl.load(ring[1] + later, ok, 0)
    terminated = (flags & TERMINAL) != 0
    tl.store(io[4] + index, tl.where(ok, pos * num_envs + env, -1), inside)
    tl.store(io[5] + index, ok, inside)
    tl.store(io[6] + index, tl.where(ok, tl.where(terminated, 0.0, discount), nan()), inside)
    tl.store(io[7] + index, terminated, inside)
    tl.store(io[8] + index, ((flags & LAST) != 0) & ~terminated, inside)
    tl.store(io[0] + views + index, tl.where(ok, slot_of(ring, env, pos), FAILED), inside)
    tl.store(io[0] + views + count + index, tl.where(ok, later, FAILED), inside)
