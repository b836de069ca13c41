"""Draws windows, and writes their ids, their flags and each view's slots."""

import triton
import triton.language as tl

from .draw import begin, draw, given
from .ring import (
    FAILED,
    FIRST,
    HEAD,
    LAST,
    NOWHERE,
    TAIL,
    TERMINAL,
    cursor,
    episode_end,
    episode_start,
    slot_of,
)
from .values import part


@triton.jit(do_not_specialize=["stride", "num_envs", "size", "count", "length", "used", "views"])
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
    DRAW: tl.constexpr,
    PLANES: tl.constexpr,
    TIME_MAJOR: tl.constexpr,
    ANCHORS: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    """`io` is the scratch, the queue, the five marks and any given ids, which have `stride`.

    Programs that share anchors each draw them again: that is cheaper than another launch.
    """
    ring = (books[0], books[1], books[2], num_envs, size)
    program = tl.program_id(0).to(tl.int64)
    along = (length + (STEPS - 1)) // STEPS
    index = program // along * ANCHORS + tl.arange(0, ANCHORS)
    anchor = tl.minimum(index, count - 1)
    if DRAW.given:
        begin(io[0], state, used, count > 0)
        env, pos, ok = given(ring, tl.load(io[9] + anchor * stride), length, faults[1], DRAW)
    else:
        env, pos, ok = draw(io, ring, state, faults, anchor, count, length, used, DRAW)
    end = episode_end(ring, env, pos) if DRAW.padded else pos + length

    step = program % along * STEPS + tl.arange(0, STEPS)[None, :]
    index, env, ok, end = index[:, None], env[:, None], ok[:, None], end[:, None]
    pos = pos[:, None] + step
    valid = ok & (pos < end)
    pos = tl.minimum(pos, end - 1)
    slot = slot_of(ring, env, pos)
    flags = tl.load(ring[1] + slot, valid, 0)

    row = step * count + index if TIME_MAJOR else index * length + step
    inside = (index < count) & (step < length)
    tl.store(io[4] + row, tl.where(valid, pos * num_envs + env, -1), inside)
    tl.store(io[5] + row, valid, inside)
    tl.store(io[6] + row, (flags & FIRST) != 0, inside)
    tl.store(io[7] + row, (flags & LAST) != 0, inside)
    tl.store(io[8] + row, (flags & TERMINAL) != 0, inside)
    for i in tl.static_range(len(PLANES)):
        span, time = length - PLANES[i].cut, step - PLANES[i].front
        row = time * count + index if TIME_MAJOR else index * span + time
        slots = io[0] + views + count * (length * PLANES[i].depths - PLANES[i].cuts)
        keep = ok if PLANES[i].edge else valid
        wanted = inside & (time >= 0) & (time < span)
        _view(ring, slots + row * PLANES[i].depth, env, pos, keep, ok, wanted, part(PLANES[i]))


@triton.jit
def _view(
    ring: tl.tuple,
    slots: tl.tensor,
    env: tl.tensor,
    pos: tl.tensor,
    keep: tl.tensor,
    ok: tl.tensor,
    wanted: tl.tensor,
    PLANE: tl.constexpr,
) -> None:
    slot, absent = slot_of(ring, env, pos), tl.where(ok, NOWHERE, FAILED)
    if PLANE.earliest == 0 and PLANE.depth == 1:
        tl.store(slots, tl.where(keep, slot, absent), wanted)
    else:
        episode = tl.load(ring[2][1] + slot)
        tail, head = tl.load(cursor(ring, TAIL, env)), tl.load(cursor(ring, HEAD, env))
        if PLANE.clamp:
            start, end = episode_start(ring, env, pos), episode_end(ring, env, pos)
        layer = 0
        while layer < PLANE.depth:
            other = pos + PLANE.earliest + layer
            moved = slot_of(ring, env, other)
            there = (tl.load(ring[2][1] + moved) == episode) & (other >= tail) & (other < head)
            if PLANE.clamp:
                nearest = slot_of(ring, env, tl.where(other < pos, start, end - 1))
                moved = tl.where(there, moved, nearest)
            else:
                moved = tl.where(there, moved, NOWHERE)
            tl.store(slots + layer, tl.where(keep, moved, absent), wanted)
            layer += 1
