"""Copies every field of a batch, decoded and padded, in one launch."""

import triton
import triton.language as tl

from .ring import FAILED, NOWHERE
from .values import convert, nan, part, tile_count, tile_of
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
        tl.store(state + 1, tl.load(io[0]))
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
    x = tl.load(stored + slot * LOAD.tile.width + column, (slot >= 0) & inside)
    if LOAD.codec.bits > 0:
        if LOAD.codec.noise:  # A level and 16 bits make an integer that float32 holds exactly.
            bits = noise(tl.load(scratch + 1), row + (NUMBER << 40), column)
            x = (x.to(tl.uint32) << 16) | bits
            x = x.to(tl.float32) * (LOAD.codec.step / 65536) + LOAD.codec.origin
        else:
            x = x.to(tl.float32) * LOAD.codec.step + LOAD.codec.origin
    x = convert(x, out.dtype.element_ty)
    filler = tl.zeros(slot.shape, tl.float32)
    if out.dtype.element_ty.is_floating():
        filler = tl.where(slot == FAILED, nan(), filler)
    x = tl.where(slot >= 0, x, convert(filler, x.dtype))
    tl.store(out + row * LOAD.tile.width + column, x, (row < rows) & inside)
