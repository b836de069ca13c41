"""Copies every field of a batch, decoded and padded, in one launch."""

import triton
import triton.language as tl

from .ring import FAILED, NOWHERE
from .scratch import COUNTER, SEED
from .values import convert, nan, part, place, spread, tile_count, tile_of
from .words import noise


@triton.jit(do_not_specialize=["count", "length", "views"])
def gather(
    io: tl.tuple,
    columns: tl.tuple,
    state: tl.tensor,
    count: tl.int64,
    length: tl.int64,
    views: tl.int64,
    LOADS: tl.constexpr,
) -> None:
    """`io` is the scratch, with each view's slots from `views` on, then an output per load."""
    program = tl.program_id(0).to(tl.int64)
    if program == 0:
        tl.store(state + 1, tl.load(io[0] + COUNTER))
    for i in tl.static_range(len(LOADS)):
        rows = count * (length - LOADS[i].plane.cut) * LOADS[i].plane.depth
        tiles = tile_count(rows, part(LOADS[i].tile))
        if (program >= 0) & (program < tiles):
            slots = views + count * (length * LOADS[i].plane.depths - LOADS[i].plane.cuts)
            _load(io[0], slots, columns[i], io[1 + i], program, rows, i, part(LOADS[i]))
        program -= tiles


@triton.jit
def _load(
    scratch: tl.tensor,
    slots: tl.tensor,
    stored: tl.tensor,
    out: tl.tensor,
    program: tl.tensor,
    rows: tl.tensor,
    NUMBER: tl.constexpr,
    LOAD: tl.constexpr,
) -> None:
    row, column = tile_of(program, part(LOAD.tile))
    slot = tl.load(scratch + slots + row, row < rows, NOWHERE)
    inside = column < LOAD.tile.width
    if LOAD.channels > 0:  # The tile spans pixels. Later channels find their bytes in the cache.
        channel = 0
        while channel < LOAD.channels:
            source = column * LOAD.channels + channel
            x = _decoded(scratch, stored, out, slot, row, source, inside, NUMBER, LOAD)
            target = (row * LOAD.channels + channel) * LOAD.tile.width + column
            tl.store(out + target, x, (row < rows) & inside)
            channel += 1
    else:
        x = _decoded(scratch, stored, out, slot, row, column, inside, NUMBER, LOAD)
        tl.store(out + row * LOAD.tile.width + column, x, (row < rows) & inside)


@triton.jit
def _decoded(
    scratch: tl.tensor,
    stored: tl.tensor,
    out: tl.tensor,
    slot: tl.tensor,
    row: tl.tensor,
    column: tl.tensor,
    inside: tl.tensor,
    NUMBER: tl.constexpr,
    LOAD: tl.constexpr,
) -> tl.tensor:
    x = tl.load(place(stored, slot, column, LOAD.width, LOAD.codec.classes), (slot >= 0) & inside)
    x = spread(x, column, LOAD.codec.classes)
    if LOAD.codec.bits > 0:
        if LOAD.codec.noise:  # A level and 16 bits make an integer that float32 holds exactly.
            bits = noise(tl.load(scratch + SEED), row + (NUMBER << 40), column)
            x = (x.to(tl.uint32) << 16) | bits
            x = x.to(tl.float32) * (LOAD.codec.step / 65536) + LOAD.codec.origin
        else:
            x = x.to(tl.float32) * LOAD.codec.step + LOAD.codec.origin
    x = convert(x, out.dtype.element_ty)
    filler = tl.zeros(slot.shape, tl.float32)
    if out.dtype.element_ty.is_floating():
        filler = tl.where(slot == FAILED, nan(), filler)
    return tl.where(slot >= 0, x, convert(filler, x.dtype))
