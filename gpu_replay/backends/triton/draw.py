"""Device functions that pick a batch's anchors. They mirror `portable/sample.py`.

A sample's scratch holds the random counter's next value, the seed of its noise, the tallies, and
the slots of each view.
"""

import triton
import triton.language as tl

from .ring import OPENED, cursor, episode_end, is_finished, limits, offer, report, slot_of, span_of
from .tally import TALLIES
from .words import shuffled, word


@triton.jit
def begin(scratch: tl.tensor, state: tl.tensor, used: tl.tensor, enough: tl.tensor) -> None:
    """Other programs still read the counter, so `gather` is left to move it."""
    if tl.program_id(0) == 0:
        tl.store(scratch, tl.load(state + 1) + tl.where(enough, used, 0))
        tl.store(scratch + 1, word(state, used - 1))


@triton.jit
def given(
    ring: tl.tuple, ids: tl.tensor, length: tl.tensor, misfit: tl.tensor, DRAW: tl.constexpr
) -> tl.tuple:
    """The env and position of each id, and whether a window starts there."""
    env, pos = tl.maximum(ids, 0) % ring[3], ids // ring[3]
    lower, upper = limits(ring, env, length, DRAW)
    ok = (ids >= 0) & (pos >= lower) & (pos < upper)
    if DRAW.inside:
        fits = pos + length <= tl.minimum(episode_end(ring, env, pos), upper)
        if DRAW.padded:
            fits |= (pos < tl.load(cursor(ring, OPENED, env))) | is_finished(ring, env)
        ok &= fits
    report(misfit, tl.min(ok.to(tl.int32)) == 0)
    return env, pos, ok


@triton.jit
def draw(
    io: tl.tuple,
    ring: tl.tuple,
    state: tl.tensor,
    faults: tl.tuple,
    index: tl.tensor,
    count: tl.tensor,
    length: tl.tensor,
    used: tl.tensor,
    DRAW: tl.constexpr,
) -> tl.tuple:
    """The env and position of anchors number `index` of `count`, and whether each is real."""
    num_envs, queue = ring[3], (io[1], io[2], io[3])
    groups = tl.arange(0, DRAW.groups).to(tl.int64)
    group = (num_envs + (DRAW.groups - 1)) // DRAW.groups
    if DRAW.tallied:
        numbers = tl.load(io[0] + TALLIES + (groups + 1) * group - 1)
    else:
        numbers = offer(ring, queue, tl.minimum(groups, num_envs - 1), length, DRAW)[3]
        numbers = tl.where(groups < num_envs, numbers, 0)
    total = tl.sum(numbers)
    enough = total >= (1 if DRAW.replace else count)
    begin(io[0], state, used, enough)
    report(faults[0], (tl.program_id(0) == 0) & ~enough)

    total = tl.maximum(total, 1)
    rank = word(state, index) % total if DRAW.replace else shuffled(state, index, total)
    env = index * 0
    if DRAW.groups > 1:
        passed = (tl.cumsum(numbers, 0)[None, :] <= rank[:, None]) & enough
        env = tl.sum(passed.to(tl.int32), 1).to(tl.int64)
        rank -= tl.sum(tl.where(passed, numbers[None, :], 0), 1)
    if DRAW.tallied:  # Bisect the group.
        env *= group
        skipped = rank * 0
        width = group
        while width > 1:
            half = width // 2
            running = tl.load(io[0] + TALLIES + env + half - 1)
            beyond = (running <= rank) & enough
            env += tl.where(beyond, half, 0)
            skipped = tl.where(beyond, running, skipped)
            width -= half
        rank -= skipped

    lower, upper, lowest, _, fits = offer(ring, queue, env, length, DRAW)
    pos = lowest + rank
    ok = enough & (index >= 0)
    if DRAW.queued:
        pos = tl.load(queue[0] + slot_of(ring, env, pos))
    if DRAW.per_episode:
        pos = tl.where((rank == 0) & fits, lower, pos)
        rows = tl.minimum(episode_end(ring, env, pos), upper) - pos
        if DRAW.whole:
            long = ok & (rows > length)
            report(faults[1], tl.max(long.to(tl.int32)) > 0)
            ok &= ~long
        else:
            pos += word(state, count + index) % tl.maximum(rows - span_of(length, DRAW) + 1, 1)
    return env, pos, ok
