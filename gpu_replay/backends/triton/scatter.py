"""Stores every field of a write, converted and encoded, in one launch."""

import triton
import triton.language as tl

from .ring import NOWHERE, report
from .values import encode, fetch, filled, is_hot, part, place, tile_count, tile_of


@triton.jit(do_not_specialize=["lanes", "steps"])
def scatter(
    io: tl.tuple,
    strides: tl.tuple,
    lanes: tl.int64,
    steps: tl.int64,
    columns: tl.tuple,
    verdict: tl.tensor,
    recorded: tl.tensor,
    fault: tl.tensor,
    STORES: tl.constexpr,
) -> None:
    """`io` is the scratch, with the slots of each target, then the inputs."""
    program = tl.program_id(0).to(tl.int64)
    if program == 0:  # The write's last launch passes the verdict on, and clears it.
        refused = tl.load(verdict) != 0
        report(fault, refused)
        tl.debug_barrier()
        tl.store(verdict, 0)
        tl.store(recorded, 0)
    rows = lanes * steps
    for i in tl.static_range(len(STORES)):
        count = tile_count(rows, part(STORES[i].tile))
        if (program >= 0) & (program < count):
            _store(io, strides, columns[i], program, rows, steps, part(STORES[i]))
        program -= count


@triton.jit
def _store(
    io: tl.tuple,
    strides: tl.tuple,
    stored: tl.tensor,
    program: tl.tensor,
    rows: tl.tensor,
    steps: tl.tensor,
    STORE: tl.constexpr,
) -> None:
    row, column = tile_of(program, part(STORE.tile))
    slot = tl.load(io[0] + (1 + STORE.target) * rows + row, row < rows, NOWHERE)
    mask = (slot >= 0) & (column < STORE.tile.width)
    CLASSES: tl.constexpr = STORE.source.codec.classes
    target = place(stored, slot, column, STORE.tile.width, CLASSES)
    x = filled(target, STORE.blank)
    if STORE.source.index >= 0:
        lane, step = row // steps, row % steps - STORE.front
        given = mask
        if STORE.front + STORE.back > 0:
            given &= (step >= 0) & (step < steps - STORE.front - STORE.back)
        value = fetch(io, strides, part(STORE.source), lane, step, column + STORE.skip, given)
        if CLASSES > 0:  # Of each vector only the 1 stores, or the first element if it is lacking.
            mask &= tl.where(given, is_hot(value), column % CLASSES == 0)
            value = (column % CLASSES + 1).to(x.dtype) + x
        else:
            value = encode(value, x.dtype, part(STORE.source.codec))
        x = tl.where(given, value, x) if STORE.front + STORE.back > 0 else value
    tl.store(target, x, mask)
