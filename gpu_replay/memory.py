"""Host memory: blocks for large batches on the CPU, and storage that a GPU reads in place."""

import math
import mmap
import os
import weakref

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
        self._device = device
        self._free: list[np.ndarray] = []

    def empty(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        if nbytes < LARGE or self._device.type != "cpu":
            return torch.empty(shape, dtype=dtype, device=self._device)
        # Blocks come back at any moment and from any thread, so only pop and append touch the list.
        others, block = [], None
        while self._free and block is None:
            spare = self._free.pop()
            if spare.nbytes == nbytes:
                block = spare
            else:
                others.append(spare)
        self._free += others[: self.KEPT][::-1]
        block = np.empty(nbytes, np.uint8) if block is None else block
        lease = block.view(dtypes.NUMPY[dtypes.carrier(dtype)]).reshape(shape)
        weakref.finalize(lease, self._release, block)  # The tensor's storage owns the lease.
        return torch.from_numpy(lease).view(dtype)

    def _release(self, block: np.ndarray) -> None:
        if len(self._free) < self.KEPT:
            self._free.append(block)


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
