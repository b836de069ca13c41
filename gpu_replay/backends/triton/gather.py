"""Copies every field of a batch, decoded and padded, in one launch."""

import triton
import triton.language as tl

from .ring import FAILED, NOWHERE
from .values import convert, nan, part, tile_count, tile_of
from .words import noise


@triton.jit(do_not_specialize=["rows", "views"])
def gather(
    io: tl.tuple,
    columns: tl.tuple,
    state: tl.tensor,
    rows: tl.int64,
    views: tl.int64,
    LOADS: tl.constexpr,
) -> None:
    """`io` is the scratch, with each view's slots from `views` on, then an output per load."""
    program = tl.program_id(0).to(tl.int64)
    if program == 0:
        tl.store(state + 1, tl.load(io[0]))
    for i in tl.static_range(len(LOADS)):
        count = tile_count(rows, part(LOADS[i].tile))
        if (program >= 0) & (program < count):
            _load(io[0], views, columns[i], io[1 + i], program, rows, i, part(LOADS[i]))
        program -= count


@triton.jit
def _load(
    scratch: tl.tensor,
    views: tl.tensor,
    stored: tl.tensor,
    out: tl.tensor,
    program: tl.tensor,
    rows: tl.tensor,
    NUMBER: tl.constexpr,
    LOAD: tl.constexpr,
) -> None:
    row, column = tile_of(program, part(LOAD.tile))
    slot = tl.load(scratch + views + LOAD.view * rows + row, row < rows, NOWHERE)
    inside = column < LOAD.tile.width
    x = tl.load(stored + slot * LOAD.tile.width + column, (slot >= 0) & inside)
    if LOAD.codec.bits > 0:
        if LOAD.codec.noise:  # A level and 16 bits make an integer that float32 holds exactly.
            x = (x.to(tl.uint32) << 16) | noise(tl.load(scratch + 1), NUMBER * rows + row, column)
            x = x.to(tl.float32) * (LOAD.codec.step / 65536) + LOAD.codec.origin
        else:
            x = x.to(tl.float32) * LOAD.codec.step + LOAD.codec.origin
        x = convert(x, out.dtype.element_ty)
    filler = tl.zeros(slot.shape, tl.float32)
    if out.dtype.element_ty.is_floating():
        filler = tl.where(slot == FAILED, nan(), filler)
    x = tl.where(slot >= 0, x, convert(filler, x.dtype))
    tl.store(out + row * LOAD.tile.width + column, x, (row < rows) & inside)
