"""The device function that turns a view into slots, with its shift, its stack and its padding."""

import triton
import triton.language as tl

from .ring import FAILED, HEAD, NOWHERE, TAIL, cursor, episode_end, episode_start, slot_of


@triton.jit
def view(
    ring: tl.tuple,
    slots: tl.tensor,
    env: tl.tensor,
    pos: tl.tensor,
    keep: tl.tensor,
    failed: tl.tensor,
    wanted: tl.tensor,
    PLANE: tl.constexpr,
) -> None:
    """Writes the slots of a plane for the rows at `pos`. Those not to `keep` are padding."""
    slot, absent = slot_of(ring, env, pos), tl.where(failed, FAILED, NOWHERE)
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
