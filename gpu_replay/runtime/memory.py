"""Host memory: blocks for large batches on the CPU, and what a GPU reads or writes in place."""

import itertools
import math
import mmap
import os
import threading
import weakref
from collections import deque
from functools import cache
from typing import NamedTuple

import numpy as np
import torch

from . import dtypes

LARGE = 1 << 19
"""From so many bytes on, the allocator hands out fresh pages."""
_LINE = 64
_COUNTERS_A_PAGE = 256
_counter_numbers = itertools.count()


def host_room() -> float:
    """Host memory is granted lazily, so too much of it would fail only days into a run."""
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return math.inf


class Parts(NamedTuple):
    """So many tensors of one shape and dtype, end to end."""

    number: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    whole: tuple[int, ...]
    """The shape in which they are filled together."""


class _Block:
    """Memory for `parts`, which begins at a cache line."""

    def __init__(self, parts: Parts) -> None:
        self.parts, nbytes = parts, math.prod(parts.whole) * parts.dtype.itemsize
        memory = np.empty(nbytes + _LINE, np.uint8)  # NumPy asks for huge pages.
        carrier = dtypes.NUMPY[dtypes.carrier(parts.dtype)]
        array = np.ndarray(parts.whole, carrier, memory, -memory.ctypes.data % _LINE)
        self.arrays = list(array.reshape(parts.number, *parts.shape))
        self.users: list[weakref.ref[np.ndarray]] = []
        with torch.inference_mode(False):
            self.whole = torch.from_numpy(array).view(parts.dtype)

    def is_free(self) -> bool:
        return all(user() is None for user in self.users)


class Recycler:
    """Makes batch tensors. A block on the CPU is used again once no tensor refers to it.

    The system zeroes each fresh page, which takes as long as the gather itself.
    """

    KEPT = 4

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._blocks: deque[_Block] = deque(maxlen=self.KEPT)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if math.prod(shape) * dtype.itemsize < LARGE or self._device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=self._device)
        return self.lease(Parts(1, shape, dtype, shape))[1][0]

    def lease(self, parts: Parts) -> tuple[torch.Tensor, list[torch.Tensor]]:
        """The whole to fill, and the parts to hand out. Only those keep their block in use."""
        blocks = self._blocks
        with self._lock:
            for block in blocks:
                if block.parts == parts and block.is_free():
                    blocks.remove(block)
                    break
            else:
                block = _Block(parts)
            blocks.appendleft(block)
            arrays = [array.view() for array in block.arrays]
            block.users = list(map(weakref.ref, arrays))
        tensors = list(map(torch.from_numpy, arrays))
        if tensors[0].dtype is not parts.dtype:
            tensors = [tensor.view(parts.dtype) for tensor in tensors]
        return block.whole, tensors


@cache
def _counter_page(number: int, pinned: bool) -> torch.Tensor:
    """A counter every 16 bytes, since Triton compiles a kernel anew for another alignment."""
    return torch.zeros((_COUNTERS_A_PAGE, 4), dtype=torch.int32, device="cpu", pin_memory=pinned)


def lasting_counter(pinned: bool) -> torch.Tensor:
    """One int32 whose memory is never used again: a queued kernel may outlive its owner."""
    page, slot = divmod(next(_counter_numbers), _COUNTERS_A_PAGE)
    return _counter_page(page, pinned)[slot, :1]


class _Pinned:
    """Whole pages of their own, pinned: torch's allocator would round up to a power of two."""

    def __init__(self, nbytes: int, device: torch.device) -> None:
        pages = np.frombuffer(mmap.mmap(-1, nbytes), np.uint8)
        address = pages.ctypes.data
        if int(torch.cuda.cudart().cudaHostRegister(address, nbytes, 0)):
            raise MemoryError(f"cannot pin {nbytes} bytes of host memory")
        weakref.finalize(self, _unpin, pages, device).atexit = False
        self.__cuda_array_interface__ = {
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (address, False),
            "version": 2,
        }


def _unpin(pages: np.ndarray, device: torch.device) -> None:
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(pages.ctypes.data)


def mapped_zeros(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> torch.Tensor:
    """A CUDA tensor whose bytes lie in host memory. `device` must be the current one."""
    nbytes = math.prod(shape) * dtype.itemsize
    return torch.as_tensor(_Pinned(nbytes, device), device=device).view(dtype).view(shape)
