"""The places in a sample's scratch, through which its launches pass on what they found.

These come first, then the tallies, a selector's own room, a pick per anchor, and from `views` on
the slots of each view.
"""

import triton
import triton.language as tl

COUNTER, SEED = map(tl.constexpr, range(2))
"""The random counter's next value, and the seed of the noise."""
SERVED, EPOCH = map(tl.constexpr, range(2, 4))
LIGHTEST, BETA, TOTAL = map(tl.constexpr, range(2, 5))
"""The bits of float64 values, which for those of 0 or more order as the values do."""
TALLIES = tl.constexpr(5)


@triton.jit
def as_bits(x: tl.tensor) -> tl.tensor:
    return x.to(tl.float64).to(tl.int64, bitcast=True)


@triton.jit
def load_float(pointers: tl.tensor) -> tl.tensor:
    return tl.load(pointers).to(tl.float64, bitcast=True)
