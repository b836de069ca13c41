"""The random stream of `rng.py`, on the device."""

import triton
import triton.language as tl

from .. import rng

GOLDEN = tl.constexpr(rng.GOLDEN % 2**64)
MIX_1 = tl.constexpr(rng.MIX_1 % 2**64)
MIX_2 = tl.constexpr(rng.MIX_2 % 2**64)
POSITIVE = tl.constexpr(rng.POSITIVE)
ROUNDS = tl.constexpr(rng.ROUNDS)


@triton.jit
def hashed(key: tl.tensor, index: tl.tensor) -> tl.tensor:
    x = key.to(tl.uint64) + index.to(tl.uint64) * GOLDEN
    x = (x ^ (x >> 30)) * MIX_1
    x = (x ^ (x >> 27)) * MIX_2
    return (x ^ (x >> 31)).to(tl.int64)


@triton.jit
def word(state: tl.tensor, offset: tl.tensor) -> tl.tensor:
    return hashed(tl.load(state), tl.load(state + 1) + offset) & POSITIVE


@triton.jit
def unit(word: tl.tensor) -> tl.tensor:
    """A word as a float64 below 1."""
    return (word >> 11).to(tl.float64) / (1 << 52)


@triton.jit
def shuffled(x: tl.tensor, total: tl.tensor, seed: tl.tensor, start: tl.tensor) -> tl.tensor:
    """`portable.words.shuffled`, whose keys are the words of `seed` from number `start` on."""
    turn = tl.zeros((), tl.int64)
    while turn < ROUNDS:
        key = hashed(seed, start + turn) & POSITIVE
        partner = key % total - x
        partner += tl.where(partner < 0, total, 0)
        x = tl.where(hashed(key, tl.maximum(x, partner)) < 0, partner, x)
        turn += 1
    return x


@triton.jit
def noise(seed: tl.tensor, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    """16 random bits per element. A 64-bit hash for each would outlast the memory traffic."""
    key = hashed(seed, row)
    x = (column.to(tl.uint32) + key.to(tl.uint32)) * 0x2C1B3C6D
    x = (x ^ (x >> 15) ^ (key >> 32).to(tl.uint32)) * 0x297A2D39
    x = (x ^ (x >> 15)) * 0x7FEB352D
    return x >> 16
