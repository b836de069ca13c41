"""Draws windows, and writes their ids, their flags and each view's slots."""

import triton
import triton.language as tl

from .draw import begin, draw, given, weight
from .ring import FIRST, LAST, TAIL, TERMINAL, cursor, episode_end, slot_of
from .values import part
from .views import view


@triton.jit(
    do_not_specialize=[
        *("stride", "num_envs", "size", "count", "length", "used", "views", "decay", "burn_in")
    ]
)
def windows(
    io: tl.tuple,
    stride: tl.int64,
    books: tl.tuple,
    num_envs: tl.int64,
    size: tl.int64,
    state: tl.tensor,
    faults: tl.tuple,
    count: tl.int64,
    length: tl.int64,
    used: tl.int64,
    views: tl.int64,
    decay: tl.float32,
    burn_in: tl.int64,
    DRAW: tl.constexpr,
    PLANES: tl.constexpr,
    TIME_MAJOR: tl.constexpr,
    ANCHORS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """`io` is the scratch, the queue, the five marks, and any weight or given ids with `stride`.

    Programs that share anchors each draw them again: that is cheaper than another launch.
    """
    ring = (books[0], books[1], books[2], num_envs, size)
    program = tl.program_id(0).to(tl.int64)
    plan, rows = (count, length, used, views, decay), burn_in + length
    along = (rows + (STEPS - 1)) // STEPS
    index = program // along * ANCHORS + tl.arange(0, ANCHORS)
    anchor = tl.minimum(index, count - 1)
    if DRAW.given:
        begin(io[0], state, used, count > 0)
        ids = tl.load(io[9] + anchor * stride)
        env, pos, ok, failed = given(ring, ids, length, faults[1], DRAW)
    else:
        env, pos, ok, failed = draw(io, ring, state, faults, anchor, plan, DRAW)
    end = episode_end(ring, env, pos) if DRAW.padded else pos + length

    step = program % along * STEPS + tl.arange(0, STEPS)[None, :]
    index, env, start, end = index[:, None], env[:, None], pos[:, None], end[:, None]
    ok, failed = ok[:, None], failed[:, None]
    pos = start + step - burn_in
    if DRAW.behind > 0:  # Burn-in keeps to the live rows of the anchor's episode.
        early = step < burn_in
        episode = tl.load(ring[2][1] + slot_of(ring, env, start))
        begun = tl.load(ring[2][1] + slot_of(ring, env, pos), early) == episode
        ok &= ~early | (begun & (pos >= tl.load(cursor(ring, TAIL, env))))
    valid = ok & (pos < end)
    pos = tl.minimum(pos, end - 1)
    flags = tl.load(ring[1] + slot_of(ring, env, pos), valid, 0)

    row = step * count + index if TIME_MAJOR else index * rows + step
    inside = (index < count) & (step < rows)
    tl.store(io[4] + row, tl.where(valid, pos * num_envs + env, -1), inside)
    tl.store(io[5] + row, valid, inside)
    tl.store(io[6] + row, (flags & FIRST) != 0, inside)
    tl.store(io[7] + row, (flags & LAST) != 0, inside)
    tl.store(io[8] + row, (flags & TERMINAL) != 0, inside)
    if DRAW.weighted:
        tl.store(io[9] + row, weight(io[0], anchor, plan)[:, None], inside)
    for i in tl.static_range(len(PLANES)):
        span, time = rows - PLANES[i].cut, step - PLANES[i].front
        row = time * count + index if TIME_MAJOR else index * span + time
        slots = io[0] + views + count * (rows * PLANES[i].depths - PLANES[i].cuts)
        keep = ok if PLANES[i].edge else valid
        wanted = inside & (time >= 0) & (time < span)
        view(ring, slots + row * PLANES[i].depth, env, pos, keep, failed, wanted, part(PLANES[i]))
