"""Draws transitions, and writes their ids, flags, discounted sums and each view's slots."""

import triton
import triton.language as tl

from ... import hindsight
from .draw import draw, weight
from .ring import LAST, TAIL, TERMINAL, cursor, episode_end, episode_start, slot_of
from .values import nan, part
from .views import view
from .words import word

COIN_BITS, COIN = map(tl.constexpr, (hindsight.COIN_BITS, 2**hindsight.COIN_BITS - 1))
FINAL, EPISODE = (tl.constexpr(hindsight.STRATEGIES.index(name)) for name in ("final", "episode"))


@triton.jit(
    do_not_specialize=[
        *("gamma", "num_envs", "size", "count", "n_step", "used", "views", "decay", "threshold")
    ]
)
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
    decay: tl.float32,
    threshold: tl.int64,
    rewards: tl.tuple,
    DRAW: tl.constexpr,
    PLANES: tl.constexpr,
    WIDTHS: tl.constexpr,
    STRATEGY: tl.constexpr,
    WITH_STEPS: tl.constexpr,
    ANCHORS: tl.constexpr,
) -> None:
    """`io` is the scratch, the queue, the marks, and a sum for each of `rewards`.

    STRATEGY is -1 without hindsight.
    """
    SUMS: tl.constexpr = len(io) - len(WIDTHS)
    ring = (books[0], books[1], books[2], num_envs, size)
    index = tl.program_id(0).to(tl.int64) * ANCHORS + tl.arange(0, ANCHORS)
    inside = index < count
    length = tl.full((), 2, tl.int64)
    anchor, plan = tl.minimum(index, count - 1), (count, length, used, views, decay)
    env, pos, ok, failed = draw(io, ring, state, faults, anchor, plan, DRAW)
    filler = tl.where(failed, nan(), 0.0)
    steps = index * 0 + 1
    longest = tl.full((), 1, tl.int64)
    if n_step > 1:
        steps = tl.where(ok, tl.minimum(episode_end(ring, env, pos) - 1 - pos, n_step), 1)
        longest = tl.max(steps)

    # Products and sums are taken one at a time, in the portable backend's order.
    factor = tl.full((), 1.0, tl.float32) * gamma
    discount = tl.zeros((ANCHORS,), tl.float32) + factor
    step = length
    while step <= longest:
        factor *= gamma
        discount = tl.where(steps >= step, factor, discount)
        step += 1
    for i in tl.static_range(len(WIDTHS)):
        column = 0
        while column < WIDTHS[i]:
            total = tl.load(rewards[i] + slot_of(ring, env, pos + 1) * WIDTHS[i] + column)
            factor = tl.full((), 1.0, tl.float32) * gamma
            step = length
            while step <= longest:
                reward = tl.load(rewards[i] + slot_of(ring, env, pos + step) * WIDTHS[i] + column)
                total = tl.where(steps >= step, total + reward * factor, total)
                factor *= gamma
                step += 1
            tl.store(io[SUMS + i] + index * WIDTHS[i] + column, tl.where(ok, total, filler), inside)
            column += 1

    flags = tl.load(ring[1] + slot_of(ring, env, pos + steps), ok, 0)
    terminated = (flags & TERMINAL) != 0
    tl.store(io[4] + index, tl.where(ok, pos * num_envs + env, -1), inside)
    tl.store(io[5] + index, ok, inside)
    tl.store(io[6] + index, tl.where(ok, tl.where(terminated, 0.0, discount), filler), inside)
    tl.store(io[7] + index, terminated, inside)
    tl.store(io[8] + index, ((flags & LAST) != 0) & ~terminated, inside)
    goal = pos
    if STRATEGY >= 0:
        bits = word(state, used - 1 - count + anchor)
        tl.store(io[9] + index, ok & ((bits & COIN) < threshold), inside)
        goal = episode_end(ring, env, pos) - 1
        after = pos
        if STRATEGY == EPISODE:
            after = tl.maximum(episode_start(ring, env, pos), tl.load(cursor(ring, TAIL, env)))
        if STRATEGY != FINAL:
            goal -= (bits >> COIN_BITS) % tl.maximum(goal - after, 1)
    if WITH_STEPS:
        tl.store(io[10 if STRATEGY >= 0 else 9] + index, tl.where(ok, steps, 0), inside)
    if DRAW.weighted:
        tl.store(io[SUMS - 1] + index, weight(io[0], anchor, plan), inside)
    origins = (pos, pos + steps, goal)
    for i in tl.static_range(len(PLANES)):
        slots = io[0] + views + count * PLANES[i].depths + index * PLANES[i].depth
        view(ring, slots, env, origins[PLANES[i].origin], ok, failed, inside, part(PLANES[i]))
