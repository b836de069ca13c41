"""Host memory: blocks for large batches on the CPU, and storage that a GPU reads in place."""

import math
import mmap
import os
import threading
import weakref
from collections import deque

import numpy as np
import torch

from . import dtypes

LARGE = 1 << 19
"""From so many bytes on, the allocator hands out fresh pages."""


def host_room() -> float:
    """Host memory is granted lazily, so too much of it would fail only days into a run."""
    if hasattr(os, "sysconf"):
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return math.inf


class Recycler:
    """Makes batch tensors. A large block on the CPU is used again once no tensor refers to it.

    The system zeroes each fresh page, which takes as long as the gather itself.
    """

    KEPT = 4

    def __init__(self, device: torch.device) -> None:
        self._device, self._lock = device, threading.Lock()
        self._blocks: deque[tuple[np.ndarray, weakref.ref[np.ndarray]]] = deque(maxlen=self.KEPT)

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        if math.prod(shape) * dtype.itemsize < LARGE or self._device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=self._device)
        tensor = torch.from_numpy(self.lease(shape, dtypes.NUMPY[dtypes.carrier(dtype)]))
        return tensor if tensor.dtype is dtype else tensor.view(dtype)

    def lease(self, shape: tuple[int, ...], dtype: np.dtype) -> np.ndarray:
        """An array for `torch.from_numpy`. Its block is free once this very object is gone."""
        blocks, block = self._blocks, None
        with self._lock:
            for i, (spare, user) in enumerate(blocks):
                if user() is None and spare.shape == shape and spare.dtype == dtype:
                    block = spare
                    del blocks[i]
                    break
            block = np.empty(shape, dtype) if block is None else block
            lease = block.view()
            blocks.appendleft((block, weakref.ref(lease)))
        return lease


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
