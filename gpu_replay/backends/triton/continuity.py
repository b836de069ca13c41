"""Device functions that compare a step with the one before. They mirror `portable/continuity.py`.

`at` is `(lane, step, mask)`: the steps of the write to look at.
"""

import triton
import triton.language as tl

from .ring import CLOSED, HEAD, OPENED, TAIL, cursor, slot_of
from .values import bits_of, encode, fetch, flag, is_hot, part, place, spread


@triton.jit
def continuity(
    io: tl.tuple,
    strides: tl.tuple,
    ring: tl.tuple,
    columns: tl.tuple,
    verdict: tl.tensor,
    row: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    FLAGS: tl.constexpr,
    PAIRS: tl.constexpr,
    EPISODE: tl.constexpr,
) -> tl.tensor:
    """Which steps start an episode. Sets `verdict` if a read would not rebuild a stack."""
    TRANSITIONS: tl.constexpr = PAIRS[0].before.index != PAIRS[0].after.index
    lane, step, present = tl.minimum(row, rows - 1) // steps, row % steps, row < rows
    if FLAGS.mask >= 0:
        present = flag(io, strides, FLAGS.mask, lane, step, present)
    later = present & (step > 0)
    starts = present & (step == 0)
    if not EPISODE:
        starts &= tl.load(cursor(ring, CLOSED, lane)) != 0
        starts |= flag(io, strides, FLAGS.first, lane, step, present)
        starts |= flag(io, strides, FLAGS.last, lane, step - 1, later)
    if TRANSITIONS:
        starts |= flag(io, strides, FLAGS.terminal, lane, step - 1, later)

    going = (lane, step, present & ~starts)
    wrong = row < 0
    for i in tl.static_range(len(PAIRS)):
        differs = _differs(io, strides, ring, columns[i], going, part(PAIRS[i]))
        if TRANSITIONS:
            starts |= differs
        else:
            wrong |= differs
    for i in tl.static_range(len(PAIRS)):
        if PAIRS[i].frames > 1:
            at = (lane, step, present)
            wrong |= _misstacked(io, strides, columns[i], at, starts, part(PAIRS[i]))
    if tl.max(wrong.to(tl.int32)) > 0:
        tl.store(verdict, 1)
    return starts


@triton.jit
def _bits(
    io: tl.tuple,
    strides: tl.tuple,
    stored: tl.tensor,
    at: tl.tuple,
    column: tl.tensor,
    SOURCE: tl.constexpr,
    CLASSES: tl.constexpr,
) -> tl.tensor:
    """Input in the form in which it is compared: as stored, or each element of a one-hot vector."""
    if CLASSES > 0 and SOURCE.codec.classes == 0:  # The host has packed it.
        x = fetch(io, strides, SOURCE, at[0], at[1], column // CLASSES, at[2])
        x = spread(x, column, CLASSES)
    else:
        x = fetch(io, strides, SOURCE, at[0], at[1], column, at[2])
        if CLASSES > 0:
            x = is_hot(x).to(tl.int8)
        else:
            x = bits_of(encode(x, stored.dtype.element_ty, part(SOURCE.codec)))
    return x


@triton.jit
def _differs(
    io: tl.tuple,
    strides: tl.tuple,
    ring: tl.tuple,
    stored: tl.tensor,
    at: tl.tuple,
    PAIR: tl.constexpr,
) -> tl.tensor:
    lane, step, mask = at
    LAG: tl.constexpr = 1 if PAIR.before.index == PAIR.after.index else 0
    BLOCKS: tl.constexpr = (PAIR.width + PAIR.columns - 1) // PAIR.columns
    oldest = tl.load(cursor(ring, HEAD, lane)) - PAIR.frames
    opened, tail = tl.load(cursor(ring, OPENED, lane)), tl.load(cursor(ring, TAIL, lane))
    unequal = tl.zeros(lane.shape, tl.int32)
    turn = 0
    while turn < (PAIR.frames - LAG) * BLOCKS:
        frame = turn // BLOCKS + LAG
        column = turn % BLOCKS * PAIR.columns + tl.arange(0, PAIR.columns)[None, :]
        inside = mask & (column < PAIR.width)
        pos = tl.maximum(oldest + frame, opened)
        earliest, later = inside & (step == 0) & (pos >= tail), inside & (step > 0)
        held = place(stored, slot_of(ring, lane, pos), column, PAIR.width, PAIR.classes)
        held = bits_of(spread(tl.load(held, earliest), column, PAIR.classes))
        if not PAIR.edge:
            held = tl.where(oldest + frame < opened, tl.zeros_like(held), held)
        column += frame * PAIR.width
        now, back = (lane, step, inside), (lane, step - 1, later)
        given = _bits(
            io, strides, stored, now, column - LAG * PAIR.width, part(PAIR.before), PAIR.classes
        )
        previous = _bits(io, strides, stored, back, column, part(PAIR.after), PAIR.classes)
        changed = (earliest & (given != held)) | (later & (given != previous))
        unequal |= tl.max(changed.to(tl.int32), 1, keep_dims=True)
        turn += 1
    return unequal != 0


@triton.jit
def _misstacked(
    io: tl.tuple,
    strides: tl.tuple,
    stored: tl.tensor,
    at: tl.tuple,
    starts: tl.tensor,
    PAIR: tl.constexpr,
) -> tl.tensor:
    """A first stack is not padded, or a transition's second is not its first plus a frame."""
    lane, step, mask = at
    OLDER: tl.constexpr = (PAIR.frames - 1) * PAIR.width
    unequal = tl.zeros(lane.shape, tl.int32)
    block = 0
    while block * PAIR.columns < OLDER:
        column = block * PAIR.columns + tl.arange(0, PAIR.columns)[None, :]
        inside = mask & (column < OLDER)
        first = (lane, step, inside & starts)
        x = _bits(io, strides, stored, first, column, part(PAIR.before), PAIR.classes)
        y = tl.zeros_like(x)
        if PAIR.edge:  # Frames that each equal the next all equal the newest.
            y = _bits(
                io, strides, stored, first, column + PAIR.width, part(PAIR.before), PAIR.classes
            )
        changed = first[2] & (x != y)
        if PAIR.before.index != PAIR.after.index:
            every = (lane, step, inside)
            x = _bits(io, strides, stored, every, column, part(PAIR.after), PAIR.classes)
            y = _bits(
                io, strides, stored, every, column + PAIR.width, part(PAIR.before), PAIR.classes
            )
            changed |= inside & (x != y)
        unequal |= tl.max(changed.to(tl.int32), 1, keep_dims=True)
        block += 1
    return unequal != 0
