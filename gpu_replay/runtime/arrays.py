"""The few operations that portable code needs beyond Python's operators.

Code written against one of these namespaces, by convention `xp`, runs unchanged on torch tensors
(never waiting for their device), on NumPy arrays, and on the Python ints of a single env.
"""

import operator
from contextlib import AbstractContextManager, nullcontext
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

type Array = Any
"""A torch tensor, a NumPy array or a Python number, whichever `xp` works on."""

type Namespace = Any
"""`Scalars`, `Numpy`, or an instance of `Torch`."""

THREADED = 1 << 19
"""From so many bytes on, torch's threads make up for its overhead."""


def modulo(x: Array, n: Array) -> Array:
    """`x % n`. NumPy vectorizes `//` by one number but not `%`, which tells on large arrays."""
    return x - x // n * n if type(x) is np.ndarray and x.size >= 1024 else x % n


def as_tensor(x: Array) -> torch.Tensor:
    """`torch.as_tensor` for a tensor or a NumPy array, without the cost of its options."""
    return torch.from_numpy(x) if type(x) is np.ndarray else x


def writable(out: torch.Tensor | None) -> AbstractContextManager[object]:
    """A tensor that was made in inference mode can be overwritten only there."""
    return torch.inference_mode() if out is not None and out.is_inference() else nullcontext()


def against(mask: Array, values: Array) -> Array:
    """`mask`, shaped to select whole rows of `values`."""
    if type(mask) is bool or mask.ndim == values.ndim:
        return mask
    return mask.reshape((*mask.shape, *(1,) * (values.ndim - mask.ndim)))


@cache
def _triangle(size: int) -> np.ndarray:
    return np.triu(np.ones((size, size)))


def _has_words(rows: np.ndarray) -> bool:
    return rows.flags.carray and not (rows.ctypes.data % 16 or rows.nbytes // len(rows) % 16)


def _words(rows: np.ndarray) -> torch.Tensor:
    """`rows` in elements of 16 bytes, since torch scatters element by element."""
    return torch.from_numpy(rows.reshape(len(rows), -1).view(np.complex128))


class Scalars:
    """Python ints and bools that index NumPy arrays. A tenth of NumPy's cost per operation."""

    number = operator.index
    maybe = bool
    minimum = min
    maximum = max
    take = staticmethod(np.ndarray.item)
    put = staticmethod(np.ndarray.__setitem__)

    @staticmethod
    def where(condition: bool, a: int, b: int) -> int:
        return a if condition else b

    @staticmethod
    def differ(a: Array, b: Array, lead: tuple[int, ...]) -> bool:
        return bool(a.tobytes() != b.tobytes())


class Numpy:
    """NumPy arrays."""

    maybe = staticmethod(np.count_nonzero)
    minimum = np.minimum
    maximum = np.maximum
    where = staticmethod(np.where)
    concatenate = staticmethod(np.concatenate)
    stack = staticmethod(np.stack)
    broadcast_to = staticmethod(np.broadcast_to)
    arange = staticmethod(np.arange)
    take = staticmethod(np.ndarray.__getitem__)
    put = staticmethod(np.ndarray.__setitem__)
    put_max = staticmethod(np.maximum.at)
    copy = staticmethod(np.ndarray.copy)
    expm1 = np.expm1
    larger = max
    """Of two single numbers."""
    clear = operator.methodcaller("fill", 0)
    log1p = np.log1p

    @staticmethod
    def rows(matrix: Array, index: Array) -> Array:
        return matrix.take(index, 0)

    @staticmethod
    def row_sums(matrix: Array) -> Array:
        """As a product, which on short rows takes a fraction of the time of `sum`."""
        return matrix.dot(_triangle(matrix.shape[1])[0])

    @staticmethod
    def running_sums(matrix: Array) -> Array:
        return matrix.dot(_triangle(matrix.shape[1]))

    @staticmethod
    def rising(masses: Array) -> Array:
        """Running sums of a vector that never fall, and rise only where the mass is above 0."""
        return np.add.accumulate(masses)

    @staticmethod
    def first(hits: Array) -> Array:
        """The index of the first true element of each row."""
        return hits.argmax(1)

    @staticmethod
    def least(x: Array) -> Array:
        return x.item(x.argmin())

    @staticmethod
    def most(x: Array) -> Array:
        return x.item(x.argmax())

    @staticmethod
    @lru_cache(256)
    def number(n: int) -> Array:
        """`n` as an operand. To convert a Python int takes as long as a small operation."""
        return np.array(n, np.int64)

    @staticmethod
    def real(x: float) -> Array:
        """`number` for a float32."""
        return np.array(x, np.float32)

    @staticmethod
    @lru_cache(256)
    def steps(start: int, stop: int) -> Array:
        """`range(start, stop)` as a column, which must not be changed."""
        return np.arange(start, stop)[:, None]

    @staticmethod
    def put_rows(target: Array, index: Array, rows: Array) -> None:
        """`put` for a vector of indices and a whole row for each."""
        if rows.nbytes >= THREADED and _has_words(target) and _has_words(rows):
            _words(target).index_copy_(0, torch.from_numpy(index), _words(rows))
        else:
            target[index] = rows

    @staticmethod
    def cast(x: Array, dtype: str) -> Array:
        return x.astype(dtype, copy=False)

    @staticmethod
    def full(shape: tuple[int, ...], value: float, dtype: str) -> Array:
        x = np.empty(shape, dtype)
        x.fill(value)
        return x

    @staticmethod
    def cumsum(x: Array) -> Array:
        return np.add.accumulate(x, -1, np.int64)

    @staticmethod
    def cummax(x: Array) -> Array:
        return np.maximum.accumulate(x, -1)

    @staticmethod
    def search(ends: Array, ranks: Array) -> Array:
        """For each rank below `ends[-1]`, the index of the first end above it."""
        if len(ranks) < 1024 or ends.dtype.kind == "f":
            return ends.searchsorted(ranks, "right")
        # Bisection mispredicts half of its branches. Count the ends before each rank's bucket, step
        # past one inside it, and bisect only for the few ranks that lie beyond a second one.
        bits = (int(ends[-1]) // (4 * len(ends))).bit_length()
        found = np.bincount((ends >> bits) + 1).cumsum().take(ranks >> bits)
        found += ends.take(found) <= ranks
        (short,) = (ends.take(found) <= ranks).nonzero()
        found[short] = ends.searchsorted(ranks[short], "right")
        return found

    @staticmethod
    def differ(a: Array, b: Array, lead: tuple[int, ...]) -> Array:
        """Whether the rows of `a` and `b`, which follow the `lead` dimensions, differ in a bit."""
        bits = f"i{a.itemsize}"
        return (a.view(bits) != b.view(bits)).any(tuple(range(len(lead), a.ndim)))


class Torch:
    """Tensors on one device. No operation reads a value back."""

    number = operator.index
    real = float
    where = staticmethod(torch.where)
    concatenate = staticmethod(torch.cat)
    stack = staticmethod(torch.stack)
    broadcast_to = staticmethod(torch.broadcast_to)
    take = rows = staticmethod(torch.Tensor.__getitem__)
    copy = staticmethod(torch.clone)
    expm1 = staticmethod(torch.expm1)
    larger = staticmethod(torch.maximum)
    clear = staticmethod(torch.Tensor.zero_)
    log1p = staticmethod(torch.log1p)

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def arange(self, count: int) -> Array:
        return torch.arange(count, device=self.device)

    def steps(self, start: int, stop: int) -> Array:
        return torch.arange(start, stop, device=self.device)[:, None]

    def full(self, shape: tuple[int, ...], value: float, dtype: str) -> Array:
        return torch.full(shape, value, dtype=getattr(torch, dtype), device=self.device)

    @staticmethod
    def maybe(x: Array) -> bool:
        """False only if it is certain that no element is set, which a device never lets on."""
        return x is not False

    @staticmethod
    def minimum(a: Array, b: Array) -> Array:
        return a.clamp(max=b)

    @staticmethod
    def maximum(a: Array, b: Array) -> Array:
        return a.clamp(min=b)

    @staticmethod
    def put(target: Array, index: Array, value: Array) -> None:
        if isinstance(value, torch.Tensor):
            target[index] = value.to(target.dtype)
        else:
            target.index_fill_(0, index.reshape(-1), value)

    put_rows = put

    @staticmethod
    def put_max(target: Array, index: Array, value: Array) -> None:
        target.scatter_reduce_(0, index, value, "amax")

    @staticmethod
    def cast(x: Array, dtype: str) -> Array:
        return x.to(getattr(torch, dtype))

    @staticmethod
    def cumsum(x: Array) -> Array:
        return x.cumsum(-1)

    @staticmethod
    def cummax(x: Array) -> Array:
        return x.cummax(-1).values

    @staticmethod
    def row_sums(matrix: Array) -> Array:
        return matrix.sum(1)

    running_sums = cumsum
    least, most = staticmethod(torch.min), staticmethod(torch.max)

    @staticmethod
    def rising(masses: Array) -> Array:
        """A parallel scan rounds each sum in its own way."""
        return (masses.cumsum(-1) * (masses > 0)).cummax(-1).values

    @staticmethod
    def first(hits: Array) -> Array:
        return hits.to(torch.uint8).argmax(1)

    @staticmethod
    def search(ends: Array, ranks: Array) -> Array:
        return torch.searchsorted(ends, ranks, right=True).clamp(max=len(ends) - 1)

    @staticmethod
    def differ(a: Array, b: Array, lead: tuple[int, ...]) -> Array:
        bits = getattr(torch, f"int{8 * a.element_size()}")
        unequal = a.view(bits) != b.view(bits)
        return unequal.unsqueeze(-1).flatten(len(lead)).any(-1)
