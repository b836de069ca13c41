"""Codecs: how a field's values map to the bits that are stored."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch

from .arrays import Array, Namespace
from .dtypes import DECODED
from .errors import integer


def _float32(x: float) -> float:
    return float(np.float32(x))


@dataclass(frozen=True)
class Quantize:
    """Store values in `[low, high]` as one byte each, and decode them inside the gather.

    Floats are rounded to the nearest of `2**bits` levels that include both ends. With `noise=True`
    they are floored into `2**bits` bins, and come back as the bin's lower edge plus one bin of
    fresh uniform noise. uint8 input keeps its top `bits` bits. Batches hold `dtype`: float32,
    float16 or bfloat16. Writing a float outside the range, or NaN, is a ValueError.
    """

    low: float = 0.0
    high: float = 1.0
    bits: int = 8
    noise: bool = False
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if self.dtype not in DECODED:
            raise ValueError(f"dtype: expected float32, float16 or bfloat16, got {self.dtype!r}")
        low, high = float(self.low), float(self.high)
        if not (low < high and max(-low, high, high - low) <= torch.finfo(self.dtype).max):
            raise ValueError(f"expected low < high, both within {self.dtype}, got {low} and {high}")
        for name, value in (
            ("low", low),
            ("high", high),
            ("bits", integer("bits", self.bits, 1, 8)),
        ):
            object.__setattr__(self, name, value)

    # Both backends compute in float32 with these constants, which gives them the same bits.

    @cached_property
    def top(self) -> int:
        """The highest level."""
        return (1 << self.bits) - 1

    @cached_property
    def step(self) -> float:
        """A level decodes to `level * step + origin`."""
        return _float32((self.high - self.low) / (self.top + self.noise))

    @cached_property
    def origin(self) -> float:
        return _float32(self.low)

    @cached_property
    def gain(self) -> float:
        """A float encodes to `floor((x - origin) * gain + bias)`."""
        return _float32((self.top + self.noise) / (self.high - self.low))

    @cached_property
    def bias(self) -> float:
        return 0.0 if self.noise else 0.5

    @cached_property
    def bounds(self) -> tuple[float, float]:
        """The range, widened by the rounding error of float32 so that a batch can be written."""
        slack = max(abs(self.low), abs(self.high)) * 2.0**-21
        return _float32(self.low - slack), _float32(self.high + slack)

    @cached_property
    def blank(self) -> int:
        """The level nearest to zero."""
        return min(max(math.floor(-self.origin * self.gain + self.bias), 0), self.top)

    def outside(self, x: Array) -> Array:
        """Which elements of float32 `x` cannot be encoded."""
        return ~((x >= self.bounds[0]) & (x <= self.bounds[1]))

    def encode(self, xp: Namespace, x: Array) -> Array:
        """The levels of `x`, which is uint8 or float32."""
        if x.dtype.itemsize == 1:
            return x >> (8 - self.bits)
        scaled = x - self.origin
        scaled *= self.gain
        scaled += self.bias
        return xp.cast(scaled.clip(0, self.top), "uint8")
