"""Codecs: how a field's values map to the bits that are stored."""

import abc
import math
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np
import torch

from .errors import integer
from .runtime import dtypes
from .runtime.arrays import Array, Namespace, Torch

type Shape = tuple[int, ...]


def _float32(x: float) -> float:
    return float(np.float32(x))


class Codec(abc.ABC):
    """How single values are stored. The Triton backend mirrors each in `values.py`."""

    dtype: torch.dtype
    """What batches hold."""

    @property
    def blank(self) -> int:
        """What is stored for a value that no write supplied."""
        return 0

    @property
    @abc.abstractmethod
    def expects(self) -> str:
        """Good input, in the words of an error message."""

    @abc.abstractmethod
    def stored(self, shape: Shape) -> tuple[Shape, torch.dtype]:
        """The shape, of the same rank, and the dtype in which a value is stored."""

    @abc.abstractmethod
    def pack(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        """The stored bits of `x`, and which of them stand for bad input, if any can."""

    def unpack(self, bits: torch.Tensor, noise: torch.Tensor | None, out: torch.Tensor) -> None:
        """Decode into `out`, which is float32. `noise` has a random int16 value for each."""
        out.copy_(bits)


@dataclass(frozen=True)
class Quantize(Codec):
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
        dtypes.check_decoded("dtype", self.dtype)
        low, high = float(self.low), float(self.high)
        if not (low < high and max(-low, high, high - low) <= torch.finfo(self.dtype).max):
            raise ValueError(f"expected low < high, both within {self.dtype}, got {low} and {high}")
        for name, value in (
            ("low", low),
            ("high", high),
            ("bits", integer("bits", self.bits, 1, 8)),
            ("noise", bool(self.noise)),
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

    @property
    def expects(self) -> str:
        return f"floats from {self.low} to {self.high}, or uint8"

    def stored(self, shape: Shape) -> tuple[Shape, torch.dtype]:
        return shape, torch.uint8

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

    def pack(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        if not x.is_floating_point():
            return self.encode(Torch, x), None
        x = x.to(torch.float32)
        return self.encode(Torch, x), self.outside(x)

    def unpack(self, bits: torch.Tensor, noise: torch.Tensor | None, out: torch.Tensor) -> None:
        step, origin = self.step, self.origin
        out.copy_(bits)
        if noise is not None:
            # A level and 16 bits of noise make a 24-bit integer, which float32 holds exactly.
            torch.add(noise[: out.numel()].view(out.shape), out, alpha=2**16, out=out)
            step, origin = step / 2**16, origin + step / 2
        if step != 1:
            out.mul_(step)
        if origin:
            out.add_(origin)


@dataclass(frozen=True)
class Narrow(Codec):
    """Store floats as `storage`, float16 or bfloat16, and widen them to `dtype` inside the gather.

    Writing a finite value that would round to infinity is a ValueError.
    """

    storage: torch.dtype = torch.float16
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        if self.storage not in (torch.float16, torch.bfloat16):
            raise ValueError(f"storage: expected float16 or bfloat16, got {self.storage!r}")
        dtypes.check_decoded("dtype", self.dtype)

    @cached_property
    def limit(self) -> float:
        """The smallest float32 that `storage` or `dtype` would round to infinity."""
        info = min(map(torch.finfo, (self.storage, self.dtype)), key=lambda info: info.max)
        return (info.max + 2.0 ** math.ceil(math.log2(info.max))) / 2

    @property
    def expects(self) -> str:
        return f"values of a size below {self.limit:.5g}"

    def stored(self, shape: Shape) -> tuple[Shape, torch.dtype]:
        return shape, self.storage

    def pack(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        wide = x.to(torch.float32)
        bits = dtypes.convert(x if x.dtype == self.storage else wide, self.storage)
        if x.is_cpu and x.numel() and max(-(ends := wide.aminmax()).min, ends.max) < self.limit:
            return bits, None  # One pass over the values, where the line below takes five.
        return bits, (wide.abs() >= self.limit) & x.isfinite()


@dataclass(frozen=True)
class OneHot(Codec):
    """Store each vector along the last dimension as its index: a byte, up to 255 classes.

    Writing anything but one 1 among zeros is a ValueError. The 1 may be off by one rounding error,
    as that of a straight-through sample is.
    """

    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        dtypes.check_decoded("dtype", self.dtype)

    @property
    def expects(self) -> str:
        return "one-hot vectors along the last dimension"

    @staticmethod
    def slack(given: torch.dtype) -> float:
        """How far the 1 may be off in input of this dtype."""
        narrow = given in (torch.float16, torch.bfloat16)
        return torch.finfo(given if narrow else torch.float32).eps

    def stored(self, shape: Shape) -> tuple[Shape, torch.dtype]:
        """Indices count from 1, so that 0 is the vector of zeros."""
        if not shape or not shape[-1]:
            raise ValueError(f"expected {self.expects}, got shape {shape}")
        dtype = torch.uint8 if shape[-1] < 2**8 else torch.int16
        return (*shape[:-1], 1), dtype if shape[-1] < 2**15 else torch.int32

    def pack(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor | None]:
        wide = x.to(torch.float32)
        if x.is_cpu and (bits := self._if_all_good(wide.numpy(), self.slack(x.dtype))) is not None:
            return torch.from_numpy(bits).to(self.stored(x.shape)[1]), None
        top, index = wide.max(-1, keepdim=True)
        good = ((top - 1).abs() <= self.slack(x.dtype)) & ((wide != 0).sum(-1, keepdim=True) == 1)
        return (index + 1).to(self.stored(x.shape)[1]), ~good

    @staticmethod
    def _if_all_good(x: np.ndarray, slack: float) -> np.ndarray | None:
        """The indices by two products, which on the host take a fifth of the time of `max`."""
        rows = x.reshape(-1, x.shape[-1])
        if np.count_nonzero(rows != 0) != len(rows):
            return None
        with np.errstate(invalid="ignore"):
            sums = rows.dot(np.ones(x.shape[-1], np.float32))
        if not (abs(sums - 1) <= slack).all():
            return None
        index = rows.dot(np.arange(1, x.shape[-1] + 1, dtype=np.float32)) / sums
        return np.rint(index).reshape(*x.shape[:-1], 1)

    def unpack(self, bits: torch.Tensor, noise: torch.Tensor | None, out: torch.Tensor) -> None:
        index = bits.long()
        out.zero_().scatter_(-1, (index - 1).clamp_(min=0), (index > 0).to(out.dtype))


@dataclass(frozen=True)
class FrameStack:
    """Take stacks of an episode's last `frames` frames, store each frame once, and rebuild them.

    The stack is the first dimension, oldest frame first, as in Gymnasium's FrameStackObservation.
    An episode's first stack is padded with its own frame ("edge", which Gymnasium calls "reset") or
    with zeros ("zero"). Writing a stack that would not be rebuilt exactly is a ValueError.
    `codec` applies to each frame.
    """

    frames: int
    pad: Literal["edge", "zero"] = "edge"
    codec: Codec | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "frames", integer("frames", self.frames))
        if self.pad not in ("edge", "zero"):
            raise ValueError(f"pad: expected 'edge' or 'zero', got {self.pad!r}")
        codec = self.codec
        if not isinstance(codec, Codec | None):
            raise ValueError(f"codec: expected a Quantize, a Narrow or a OneHot, got {codec!r}")
        inexact = isinstance(codec, Quantize) and (codec.low or codec.noise)
        if self.pad == "zero" and (inexact or isinstance(codec, OneHot)):
            raise ValueError(f"pad='zero' needs a codec that keeps a frame of zeros, got {codec!r}")


Encoding = Codec | FrameStack
"""What `ReplayBuffer(codecs=...)` takes for a field."""
