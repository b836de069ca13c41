"""Fields, and the checking and converting of one input value."""

import enum
import math
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import torch

from ..codecs import Codec, Encoding, FrameStack, OneHot, Quantize, Shape
from ..errors import Key, quote
from ..runtime import dtypes
from ..runtime.arrays import Array, Numpy

type Remote = torch.device | None
"""The buffer's device if the host cannot read it without waiting. None: judge on the host."""

_CACHED = 1 << 16
"""Encode so many values at a time, so that each pass finds them in the cache."""
_NUMBERS = (bool, int, float)
_LEAVES = frozenset({np.ndarray, torch.Tensor, *_NUMBERS, *(d.type for d in dtypes.TORCH)})


class Role(enum.Enum):
    """Where a field sits in a transition."""

    OBSERVATION = "on both levels"
    AGENT = "on the top level only"
    ARRIVAL = "under 'next' only"


def as_key(key: Any) -> Key:
    parts = key if isinstance(key, tuple) else (key,)
    if not parts or not all(isinstance(part, str) for part in parts):
        raise ValueError(f"expected a key that is a string or a tuple of strings, got {key!r}")
    return parts


def flatten(step: Any) -> tuple[tuple[Any, ...], list[Any]]:
    """The leaves of a nested mapping, and a hashable outline of it that `keys_of` can expand."""
    if type(step) is not dict and not isinstance(step, Mapping):
        raise ValueError(f"expected a dict or a TensorDict, got {type(step).__name__}")
    outline: list[Any] = []
    values = []
    for key, value in step.items():
        if type(value) in _LEAVES or not (type(value) is dict or isinstance(value, Mapping)):
            outline += (key, None)
            values.append(value)
        else:
            inner, leaves = flatten(value)
            outline += (key, inner)
            values += leaves
    return tuple(outline), values


def keys_of(outline: tuple[Any, ...]) -> list[Key]:
    keys = []
    for key, inner in zip(outline[::2], outline[1::2], strict=True):
        keys += [as_key(key) + rest for rest in ([()] if inner is None else keys_of(inner))]
    for key in keys:
        if sum(other[: len(key)] == key for other in keys) > 1:
            raise ValueError(f"{quote(key)}: expected one value for this key, got several")
    return keys


def is_python(value: Any) -> bool:
    """Whether `value` is a Python number or a list, which have no dtype of their own."""
    return isinstance(value, (*_NUMBERS, list, tuple)) and not isinstance(value, np.generic)


def as_array(key: Key, value: Any) -> tuple[Array, torch.dtype]:
    """`value` as a tensor or a NumPy array, with its dtype."""
    if isinstance(value, torch.Tensor):
        if value.dtype not in dtypes.SUPPORTED or value.layout != torch.strided:
            raise ValueError(
                f"{quote(key)}: expected a dense tensor of bools, integers or floats, "
                f"got {value.dtype} in {value.layout}"
            )
        return value.detach() if value.requires_grad else value, value.dtype
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise ValueError(f"{quote(key)}: expected one array, got {value!r:.80}") from error
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype not in dtypes.TORCH:
        raise ValueError(
            f"{quote(key)}: expected bools, integers or floats, got {array.dtype}: {value!r:.80}"
        )
    return array, dtypes.TORCH[array.dtype]


def _on_host(array: Array, stored: torch.dtype) -> Array:
    """A NumPy array with the values of `array`, or its bits if both it and `stored` are bf16."""
    if isinstance(array, np.ndarray):
        return array
    if array.dtype == torch.bfloat16:
        array = dtypes.carried(array) if stored == torch.bfloat16 else array.float()
    return array.numpy(force=True)


def _stays(array: Array, remote: Remote) -> bool:
    """Whether `array` is a tensor whose values only the device gets to see."""
    if remote is None or not isinstance(array, torch.Tensor):
        return False
    return not array.is_cpu or remote.type == "cpu"


def _kept(bad: Array, keep: Array | None) -> Array:
    """`bad`, without the leading entries that a host-side `keep` skips."""
    return bad[keep] if isinstance(keep, np.ndarray | np.generic) else bad


class Field:
    """A stored quantity: the shape and dtype of one row, and the rules for writing it."""

    def __init__(
        self, key: Key, shape: Shape, dtype: torch.dtype, encoding: Encoding | None, role: Role
    ) -> None:
        self.key, self.shape, self.encoding, self.role = key, shape, encoding, role
        self.stack = stack = encoding if isinstance(encoding, FrameStack) else None
        self.codec = codec = encoding.codec if isinstance(encoding, FrameStack) else encoding
        if stack and role is not Role.OBSERVATION:
            raise self._error("an observation for its FrameStack", f"a key {role.value}")
        if stack and shape[:1] != (stack.frames,):
            raise self._error(f"{stack.frames} frames in the first dimension", f"shape {shape}")
        self.frame = shape[1:] if stack else shape
        """The shape of what one row keeps of a value."""
        self.dtype = codec.dtype if codec else dtype
        """What batches hold."""
        try:
            self.packed, self.stored = codec.stored(self.frame) if codec else (self.frame, dtype)
        except ValueError as error:
            raise ValueError(f"{quote(key)}: {error}") from None
        self.carrier = dtypes.NUMPY[dtypes.carrier(self.stored)]
        self.width = math.prod(self.frame)
        self.row_bytes = math.prod(self.packed) * self.stored.itemsize
        self.noisy = isinstance(codec, Quantize) and codec.noise
        self.blank = codec.blank if codec else 0
        """The stored form of zero."""
        # Arrays of this dtype are stored as they come.
        verbatim = codec.bits == 8 if isinstance(codec, Quantize) else not codec
        verbatim &= dtypes.carrier(self.stored) == self.stored
        self._verbatim = self.carrier if verbatim else None
        self._takes_float = shape == () and self.stored == torch.float32

    @classmethod
    def infer(cls, key: Key, value: Any, rank: int, codec: Encoding | None, role: Role) -> Self:
        """The field that a first value sets up. `rank` counts the value's leading dimensions."""
        array, dtype = as_array(key, value)
        if key[0] == "reward" or (is_python(value) and dtype == torch.float64):
            dtype = torch.float32
        return cls(key, tuple(array.shape[rank:]), dtype, codec, role)

    def __str__(self) -> str:
        codec, text = self.codec, f"{dtypes.label(self.dtype)}{list(self.shape)}"
        if isinstance(codec, Quantize):
            text += f" in {codec.bits} bits"
        elif codec:
            text += (
                " as indices" if isinstance(codec, OneHot) else f" as {dtypes.label(self.stored)}"
            )
        return text + (", each frame once" if self.stack else "")

    def accept(self, value: Any, lead: Shape, remote: Remote, keep: Array | None) -> Array:
        """Check `value`. Host input comes back as its stored bits, and device input as it is."""
        kind = type(value)
        if kind is torch.Tensor:
            if value.dtype is self.stored and value.shape == lead + self.shape:
                if remote is not None:
                    if value.device == remote and not (value.requires_grad or value.is_sparse):
                        return value
                elif self._verbatim is not None and not value.is_sparse:
                    return value.numpy(force=True)
        elif kind is np.ndarray or kind is np.float32:
            if value.dtype is self._verbatim and value.shape == lead + self.shape:
                return value
        elif kind is float and self._takes_float and not lead and abs(value) < 3e38:
            return np.float32(value)
        return self._convert(value, lead, remote, keep)

    def _convert(self, value: Any, lead: Shape, remote: Remote, keep: Array | None) -> Array:
        array, given = as_array(self.key, value)
        if array.shape != lead + self.shape:
            raise self._error(f"shape {lead + self.shape}", tuple(array.shape))
        codec = self.codec
        if is_python(value):
            array, given = self._by_value(value, array)
        elif isinstance(codec, Quantize) and given != torch.uint8 and not given.is_floating_point:
            raise self._error("uint8 or floats to quantize", dtypes.label(given))
        elif not codec and not dtypes.fits(given, self.stored):
            raise self._error(
                f"a dtype that {dtypes.label(self.stored)} holds", dtypes.label(given)
            )
        if _stays(array, remote):
            return array.to(remote)
        if codec and not isinstance(codec, Quantize):
            return self._pack(codec, array, keep)
        array = _on_host(array, self.stored)
        if isinstance(codec, Quantize):
            return self._quantize(codec, array, keep)
        if given != self.stored and self.stored in (torch.float16, torch.bfloat16):
            wide = torch.from_numpy(array.astype(np.float32, order="C"))
            return dtypes.convert(wide, self.stored).numpy()
        if given != self.stored:
            array = array.astype(dtypes.NUMPY[self.stored])
        return array.view(self.carrier)

    def _by_value(self, value: Any, array: Array) -> tuple[Array, torch.dtype]:
        """Python numbers, in a dtype that fits the field, if their values do."""
        if self.codec and array.dtype == np.uint8:  # A list of uint8 frames.
            return array, torch.uint8
        if self.dtype.is_floating_point:
            array = array.astype(np.float64)
            dtype, lost = (
                torch.float64,
                np.isfinite(array) & (abs(array) > torch.finfo(self.dtype).max),
            )
        else:
            with np.errstate(invalid="ignore"):
                narrow = array.astype(dtypes.NUMPY[self.stored])
            dtype, lost = self.stored, (narrow != array) | ((narrow < 0) != (array < 0))
            array = narrow
        if lost.any():
            raise self._error(f"values that {dtypes.label(self.dtype)} holds", f"{value!r:.80}")
        return array, dtype

    def _pack(self, codec: Codec, array: Array, keep: Array | None) -> Array:
        if isinstance(array, np.ndarray):  # torch takes no read-only or reversed array.
            array = torch.from_numpy(np.require(array, requirements=["C", "W"]))
        bits, bad = codec.pack(array.cpu())
        if bad is not None and (wrong := _kept(bad.numpy(), keep)).any():
            what = "vectors" if isinstance(codec, OneHot) else "values"
            raise self._error(codec.expects, f"other {what}: {wrong.sum()} of {wrong.size}")
        return bits.numpy()

    def _quantize(self, codec: Quantize, array: Array, keep: Array | None) -> Array:
        if array.dtype == np.uint8:
            return codec.encode(Numpy, array).astype(np.uint8, copy=False)
        flat = array.astype(np.float32, copy=False).reshape(-1)
        levels, (low, high), strays = np.empty(flat.size, np.uint8), codec.bounds, False
        for start in range(0, flat.size, _CACHED):
            part = flat[start : start + _CACHED]
            if not (low <= part.min() and part.max() <= high):
                part, strays = np.where(codec.outside(part), np.float32(codec.origin), part), True
            levels[start : start + _CACHED] = codec.encode(Numpy, part)
        if strays and _kept(codec.outside(flat).reshape(array.shape), keep).any():
            seen = _kept(array, keep)
            raise self._error(codec.expects, f"floats from {seen.min()} to {seen.max()}")
        return levels.reshape(array.shape)

    def _error(self, expected: str, got: object) -> ValueError:
        return ValueError(f"{quote(self.key)}: expected {expected}, got {got}")


class Flag:
    """A yes or no per row: bools or 0/1, with or without a trailing 1 in their shape."""

    stored = torch.bool

    def __init__(self, key: Key) -> None:
        self.key = key

    def accept(self, value: Any, lead: Shape, remote: Remote, keep: Array | None) -> Array:
        """Check `value`. Host input comes back as bools, and device input keeps its dtype."""
        if type(value) is bool and not lead:
            return np.True_ if value else np.False_
        if type(value) is np.ndarray and value.dtype.kind == "b" and value.shape == lead:
            return value
        near = remote is not None and type(value) is torch.Tensor and value.device == remote
        if near and value.dtype is torch.bool and value.shape == lead and not value.is_sparse:
            return value
        array, _ = as_array(self.key, value)
        if array.shape != lead:
            if array.shape != (*lead, 1):
                raise ValueError(
                    f"{quote(self.key)}: expected shape {lead} or {(*lead, 1)}, "
                    f"got {tuple(array.shape)}"
                )
            array = array[..., 0]
        if _stays(array, remote):
            return array if array.device == remote else array.to(remote)
        array = _on_host(array, torch.bool)
        if array.dtype.kind != "b" and _kept(not_binary(array), keep).any():
            raise ValueError(f"{quote(self.key)}: expected bools or 0/1, got {value!r:.80}")
        return array.astype(bool, copy=False)


def not_binary(flags: Array) -> Array:
    return (flags != 0) & (flags != 1)


def accept_ids(ids: Any, remote: Remote) -> Array:
    """Row ids of any shape, as int64."""
    if type(ids) is torch.Tensor and ids.dtype is torch.int64 and not ids.is_sparse:
        if remote is None:
            return ids.numpy(force=True)
        if ids.device == remote:
            return ids
    array, given = as_array(("ids",), ids)
    if math.prod(array.shape) and (given == torch.bool or not dtypes.fits(given, torch.int64)):
        raise ValueError(f"ids: expected integers from a batch's 'id', got {dtypes.label(given)}")
    if _stays(array, remote):
        return array.to(remote, torch.int64)
    return _on_host(array, torch.int64).astype(np.int64, copy=False)


def accept_priorities(priorities: Any, ids: Array, remote: Remote, ceiling: float) -> Array:
    """One per id. Host input comes back as float64, and device input as it is."""
    plain = type(priorities) is np.ndarray and priorities.dtype.char in "fd"
    array = priorities if plain else as_array(("priorities",), priorities)[0]
    if array.shape != ids.shape:
        raise ValueError(
            f"priorities: expected the shape of the ids, {tuple(ids.shape)}, "
            f"got {tuple(array.shape)}"
        )
    if _stays(array, remote):
        return array.to(remote)
    array = _on_host(array, torch.float64).astype(np.float64)
    if array.size and not 0 <= Numpy.least(array) <= Numpy.most(array) <= ceiling:
        good = (array >= 0) & (array <= ceiling)
        if (counted := array[~good & (ids >= 0) if isinstance(ids, np.ndarray) else ~good]).size:
            raise ValueError(f"priorities: expected finite numbers of 0 or more, got {counted[0]}")
        array[~good] = 0
    return array
