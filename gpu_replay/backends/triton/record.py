"""The bookkeeping of new rows. It mirrors `portable/record.py`.

A program owns its envs and walks through their new rows in time, so no other reads what it writes.
"""

import triton
import triton.language as tl

from ...writing import forms
from .reweigh import TOP
from .ring import (
    BROKEN,
    CLOSED,
    FINISHED,
    FIRST,
    HEAD,
    LAST,
    MASK,
    NOWHERE,
    OPENED,
    PUSHED,
    TAIL,
    TERMINAL,
    cursor,
    slot_of,
)
from .values import flag

ROW = tl.constexpr(forms.ROW)
BEFORE = tl.constexpr(forms.BEFORE)
OPENING = tl.constexpr(forms.OPENING)
ENDING = tl.constexpr(forms.ENDING)


@triton.jit(do_not_specialize=["num_envs", "size", "lanes", "steps"])
def record(
    io: tl.tuple,
    strides: tl.tuple,
    books: tl.tuple,
    num_envs: tl.int64,
    size: tl.int64,
    lanes: tl.int64,
    steps: tl.int64,
    verdict: tl.tensor,
    recorded: tl.tensor,
    priorities: tl.tuple,
    FLAGS: tl.constexpr,
    QUEUES: tl.constexpr,
    TRANSITIONS: tl.constexpr,
    EPISODE: tl.constexpr,
    LANES: tl.constexpr,
    TIMES: tl.constexpr,
) -> None:
    """`io` is the scratch, the inputs, and three tensors for each of the QUEUES.

    The scratch has a plane of `lanes * steps` numbers from `inspect`, then one that gets the slots
    of each target in `forms`. A transition takes two times: its optional first row, then its own.
    `priorities` is empty, or the masses and their state.
    """
    ring = (books[0], books[1], books[2], num_envs, size)
    if tl.program_id(0) == 0:
        tl.store(recorded, 1)
    # Even per-env values fill the whole block. Given columns, Triton 3.6 picks a layout that has
    # each thread scan all of time by itself.
    offset = tl.zeros((LANES, TIMES), tl.int64) + tl.arange(0, TIMES)[None, :]
    lane = offset * 0 + tl.program_id(0).to(tl.int64) * LANES + tl.arange(0, LANES)[:, None]
    active = lane < lanes
    env = lane * 0 + _emptiest(ring) if EPISODE else tl.minimum(lane, lanes - 1)
    wanted = flag(io, strides, FLAGS.mask, lane, lane * 0, active) if FLAGS.mask >= 0 else active
    writing = wanted & (tl.load(verdict) == 0)
    storing = writing & (offset == 0)
    head = tl.load(cursor(ring, HEAD, env))
    tail = tl.load(cursor(ring, TAIL, env))
    opened = tl.load(cursor(ring, OPENED, env))
    closed = tl.load(cursor(ring, CLOSED, env))
    scratch, plane = io[0] + lane * steps, lanes * steps

    # The new tail comes first: rows that this same write evicts must not be stored at all.
    added = tl.where(writing, steps, 0)
    if TRANSITIONS:
        done = tl.zeros((), tl.int64)
        while done < steps:
            ahead = done + offset
            opening = tl.load(scratch + ahead, writing & (ahead < steps), 0)
            added += tl.sum(opening, 1, keep_dims=True)
            done += TIMES
    tail = tl.maximum(tail, head + added - size)

    start = tl.zeros((), tl.int64)
    while start < (2 * steps if TRANSITIONS else steps):
        time = start + offset
        step = time >> 1 if TRANSITIONS else time
        present = writing & (step < steps)
        if TRANSITIONS:
            own = (time & 1) == 1
            opens = tl.load(scratch + step, present, 0) != 0
            first = opens & ~own
            terminal = flag(io, strides, FLAGS.terminal, lane, step, present & own)
            last = terminal | flag(io, strides, FLAGS.last, lane, step, present & own)
            present = first | (present & own)
        elif EPISODE:
            first, last = present & (step == 0), step == steps - 1
            terminal = flag(io, strides, FLAGS.terminal, lane, step, present)
        else:
            first = flag(io, strides, FLAGS.first, lane, step, present)
            first |= flag(io, strides, FLAGS.last, lane, step - 1, present & (step > 0))
            first |= present & (step == 0) & (closed != 0)
            last = flag(io, strides, FLAGS.last, lane, step, present)
            terminal = flag(io, strides, FLAGS.terminal, lane, step, present)

        pos = head + _running(present) - 1
        kept = present & (pos >= tail)
        slot = slot_of(ring, env, pos)
        preceded = present & (pos > tail)
        earlier = slot_of(ring, env, pos - 1)
        bits = tl.where(first, FIRST, 0) | tl.where(last, LAST, 0) | tl.where(terminal, TERMINAL, 0)
        tl.store(ring[1] + slot, bits.to(tl.uint8), kept)
        if len(priorities) > 0:
            tl.store(priorities[0] + slot, tl.load(priorities[1] + TOP), kept)
        tl.debug_barrier()
        ended = first & preceded
        tl.store(ring[1] + earlier, tl.load(ring[1] + earlier, ended) | LAST, ended)

        began = tl.where(first, pos, opened)
        if TIMES > 1:
            began = tl.associative_scan(began, 1, _larger)
        for q in tl.static_range(len(io) - 3 * QUEUES, len(io), 3):
            queue = (io[q], io[q + 1], io[q + 2])
            _enqueue(ring, queue, env, pos, slot, pos - began, present, kept, storing)

        stored = active & (step < steps)
        row = tl.where(kept, slot, NOWHERE)
        if TRANSITIONS:
            stored &= own
            before = tl.where(preceded, earlier, NOWHERE)
            ends = tl.load(scratch + step + 1, present & (step + 1 < steps), 1) != 0
            tl.store(scratch + (1 + BEFORE) * plane + step, before, stored)
            tl.store(
                scratch + (1 + OPENING) * plane + step, tl.where(opens, before, NOWHERE), stored
            )
            tl.store(scratch + (1 + ENDING) * plane + step, tl.where(ends, row, NOWHERE), stored)
        tl.store(scratch + (1 + ROW) * plane + step, row, stored)

        head = _final(pos) + 1
        opened = _final(began)
        start += TIMES

    final = lane * 0 + steps - 1
    finished = writing if EPISODE else flag(io, strides, FLAGS.last, lane, final, writing)
    if TRANSITIONS:
        finished |= flag(io, strides, FLAGS.terminal, lane, final, writing)
    tl.debug_barrier()  # Every warp has its own copy of the cursors, and must have loaded it.
    tl.store(cursor(ring, HEAD, env), head, storing)
    tl.store(cursor(ring, TAIL, env), tail, storing)
    tl.store(cursor(ring, OPENED, env), opened, storing)
    closed = tl.where(writing, finished.to(tl.int64) * FINISHED, closed | BROKEN)
    tl.store(cursor(ring, CLOSED, env), closed, wanted & (offset == 0))


@triton.jit
def _enqueue(
    ring: tl.tuple,
    queue: tl.tuple,
    env: tl.tensor,
    pos: tl.tensor,
    slot: tl.tensor,
    age: tl.tensor,
    present: tl.tensor,
    kept: tl.tensor,
    storing: tl.tensor,
) -> None:
    entries, through, header = queue
    push = present & ((age == tl.load(header)) | (age >= tl.load(header + 1)))
    period = tl.load(header + 3)
    if period > 1:
        push &= (age + 1) % period == 0
    count = tl.load(header + PUSHED + env) + _running(push)
    start = pos - tl.minimum(age, tl.load(header + 2))
    tl.store(entries + slot_of(ring, env, count - 1), start, push & kept)
    tl.store(through + slot, (count & MASK).to(tl.int32), kept)
    tl.debug_barrier()  # The next load of the count follows the caller's next barrier.
    tl.store(header + PUSHED + env, _final(count), storing)


@triton.jit
def _running(flags: tl.tensor) -> tl.tensor:
    count = flags.to(tl.int32)
    if flags.shape[1] > 1:
        count = tl.cumsum(count, 1)
    return count


@triton.jit
def _final(growing: tl.tensor) -> tl.tensor:
    """Each env's value at the block's last time, at all times."""
    return tl.broadcast_to(tl.max(growing, 1, keep_dims=True), growing.shape)


@triton.jit
def _larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def _emptiest(ring: tl.tuple) -> tl.tensor:
    """The first of the envs that have had the fewest rows: the one whose next id is lowest."""
    num_envs = ring[3]
    lowest = tl.load(cursor(ring, HEAD, 0)) * num_envs
    start = tl.zeros((), tl.int64)
    while start < num_envs:
        env = tl.minimum(start + tl.arange(0, 512), num_envs - 1)
        lowest = tl.minimum(lowest, tl.min(tl.load(cursor(ring, HEAD, env)) * num_envs + env))
        start += 512
    return lowest % num_envs
