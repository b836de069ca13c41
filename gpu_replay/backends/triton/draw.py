"""Device functions that pick a batch's anchors. They mirror `portable/draw.py`.

`plan` is `(count, length, used, views, decay)`. Each returns the anchors' envs and positions, which
are real, and which of the others failed and are not mere padding.
"""

import triton
import triton.language as tl

from .ring import episode_end, is_start, limits, offer, report, slot_of, span_of
from .scratch import BETA, COUNTER, EPOCH, LIGHTEST, SEED, SERVED, TALLIES, TOTAL, load_float
from .tally import faded, share
from .values import nan
from .words import hashed, shuffled, unit, word


@triton.jit
def begin(scratch: tl.tensor, state: tl.tensor, used: tl.tensor, enough: tl.tensor) -> None:
    """Other programs still read the counter, so `gather` is left to move it."""
    if tl.program_id(0) == 0:
        tl.store(scratch + COUNTER, tl.load(state + 1) + tl.where(enough, used, 0))
        tl.store(scratch + SEED, word(state, used - 1))


@triton.jit
def given(
    ring: tl.tuple, ids: tl.tensor, length: tl.tensor, misfit: tl.tensor, DRAW: tl.constexpr
) -> tl.tuple:
    env, pos = tl.maximum(ids, 0) % ring[3], ids // ring[3]
    ok = (ids >= 0) & is_start(ring, env, pos, limits(ring, env, length, DRAW), length, DRAW)
    report(misfit, tl.min(ok.to(tl.int32)) == 0)
    return env, pos, ok, ~ok


@triton.jit
def draw(
    io: tl.tuple,
    ring: tl.tuple,
    state: tl.tensor,
    faults: tl.tuple,
    index: tl.tensor,
    plan: tl.tuple,
    DRAW: tl.constexpr,
) -> tl.tuple:
    """Anchors number `index`. An earlier launch may have picked some by id, and -1 for the rest."""
    count, used, views = plan[0], plan[2], plan[3]
    if DRAW.weighted:
        enough = tl.load(io[0] + TOTAL) > 0
        begin(io[0], state, used, enough)
        report(faults[0], (tl.program_id(0) == 0) & ~enough)
        env, pos, ok = index * 0, index * 0, enough & (index >= 0)
    else:
        env, pos, ok = _ranked(io, ring, state, faults, index, plan, DRAW)
    failed = ~ok
    if DRAW.weighted or DRAW.online or DRAW.ordered:
        picks = tl.load(io[0] + views - count + index)
        env = tl.where(picks >= 0, picks % ring[3], env)
        pos = tl.where(picks >= 0, picks // ring[3], pos)
        if DRAW.ordered:
            ok = picks >= 0
    return env, pos, ok, failed


@triton.jit
def weight(scratch: tl.tensor, index: tl.tensor, plan: tl.tuple) -> tl.tensor:
    """What `descend` leaves of `portable.tree.importance`. An infinite beta stands for None."""
    mass, total = load_float(scratch + plan[3] - 2 * plan[0] + index), load_float(scratch + TOTAL)
    beta = load_float(scratch + BETA)
    raw = beta == float("inf")
    ratio = tl.log(load_float(scratch + LIGHTEST)) - tl.log(mass)
    ratio = tl.where(raw, tl.log(mass) - tl.log(total), ratio)
    result = tl.exp(tl.where(raw, 1.0, beta) * ratio).to(tl.float32)
    return tl.where((total > 0) & (beta >= 0), result, nan())


@triton.jit
def _ranked(
    io: tl.tuple,
    ring: tl.tuple,
    state: tl.tensor,
    faults: tl.tuple,
    index: tl.tensor,
    plan: tl.tuple,
    DRAW: tl.constexpr,
) -> tl.tuple:
    count, length, used, decay = plan[0], plan[1], plan[2], plan[4]
    num_envs, queue = ring[3], (io[1], io[2], io[3])
    groups = tl.arange(0, DRAW.groups).to(tl.int64)
    group = (num_envs + (DRAW.groups - 1)) // DRAW.groups
    if DRAW.tallied:
        numbers = tl.load(io[0] + TALLIES + (groups + 1) * group - 1)
    else:
        numbers = share(ring, queue, groups, length, decay, DRAW)
    total = tl.sum(numbers)
    enough = total >= (1 if DRAW.replace else count)
    begin(io[0], state, used, enough)
    report(faults[0], (tl.program_id(0) == 0) & ~enough)

    total = tl.maximum(total, 1)
    if DRAW.epochs:
        place = tl.load(io[0] + SERVED) + index
        seeds = hashed(tl.load(state), ~(tl.load(io[0] + EPOCH) + place // total))
        rank = shuffled(place % total, total, seeds, 0)
    elif DRAW.replace:
        rank = word(state, index) % total
    else:
        rank = shuffled(index % total, total, tl.load(state), tl.load(state + 1))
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

    lower, upper, lowest, number, fits = offer(ring, queue, env, length, DRAW)
    if DRAW.recent:
        part = unit(word(state, count + index)) * faded(number, decay)
        rank = tl.maximum(number - 1 - (-tl.log(1 - part) / decay).to(tl.int64), 0)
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
