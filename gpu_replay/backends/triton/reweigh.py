"""Stores priorities as masses, and marks their blocks as changed for every sum tree."""

import triton
import triton.language as tl

from ...store import priorities
from .claim import contend
from .ring import report
from .scratch import as_bits
from .values import widen

TOP, ALPHA, CEILING = map(tl.constexpr, (priorities.TOP, priorities.ALPHA, priorities.CEILING))
SCALE = tl.constexpr(priorities.SCALE)


@triton.jit(do_not_specialize=["id_stride", "stride", "num_envs", "size", "count"])
def reweigh(
    io: tl.tuple,
    id_stride: tl.int64,
    stride: tl.int64,
    books: tl.tuple,
    num_envs: tl.int64,
    size: tl.int64,
    count: tl.int64,
    claims: tl.tensor,
    masses: tl.tensor,
    state: tl.tensor,
    versions: tl.tensor,
    fault: tl.tensor,
    WIDTH: tl.constexpr,
    SETTLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Launched twice, as `claim` is. `io` is a verdict per program, the ids and the priorities."""
    ring = (books[0], books[1], books[2], num_envs, size)
    program = tl.program_id(0).to(tl.int64)
    row = program * BLOCK + tl.arange(0, BLOCK)
    ids = tl.load(io[1] + row * id_stride, row < count, -1)
    given = widen(tl.load(io[2] + row * stride, ids >= 0)).to(tl.float64)
    slot, won = contend(ring, claims, ids, row, count > 0, SETTLE)
    if SETTLE:
        refused = tl.zeros((), tl.int64)
        start = tl.zeros((), tl.int64)
        while start * BLOCK < count:
            other = start + tl.arange(0, BLOCK)
            refused |= tl.max(tl.load(io[0] + other, other * BLOCK < count, 0))
            start += BLOCK
        report(fault, (program == 0) & (refused != 0))
        won &= refused == 0
        some = won & (given > 0)
        power = tl.exp(tl.log(tl.where(some, given, 1.0)) * tl.load(state + ALPHA))
        mass = tl.where(some, power * SCALE, 0.0)
        tl.store(masses + slot, mass, won)
        tl.atomic_add(versions + slot // WIDTH, 1, won, sem="relaxed")
        top = (state + TOP).to(tl.pointer_type(tl.int64))
        tl.atomic_max(top, tl.max(as_bits(mass)), sem="relaxed")
    else:
        bad = (ids >= 0) & ~((given >= 0) & (given <= tl.load(state + CEILING)))
        tl.store(io[0] + program, tl.max(bad.to(tl.int64)))
