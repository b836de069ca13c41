"""Copying one field's rows into a batch, decoded and padded."""

import math
import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import NamedTuple

import numpy as np
import torch

from ... import dtypes
from ...arrays import Array
from ...codecs import Quantize
from ...device import Device
from ...schema import Shape
from ...storage import Column
from .words import Noise

_THREADED = 1 << 17
"""From so many bytes on, torch's threads make up for its overhead,"""
_LARGE = 1 << 19
"""and from so many, the allocator hands out fresh pages."""
_CHUNK = 1 << 20
"""Decode so many values at a time on the host, so that each pass finds them in the cache."""


class View(NamedTuple):
    """The slot of each row of a batch. Rows not kept are zero, or NaN if they failed."""

    slots: Array
    keep: Array | None
    failed: Array | None


def _writable(out: torch.Tensor) -> AbstractContextManager[object]:
    return torch.inference_mode() if out.is_inference() else nullcontext()


def deliver(result: Array, out: torch.Tensor) -> None:
    if isinstance(result, np.ndarray):
        out.numpy()[...] = result
    else:
        with _writable(out):
            out.copy_(result)


class Recycler:
    """Host memory for large batches. A block is used again once no tensor refers to it.

    The kernel zeroes each fresh page, which takes as long as the gather itself.
    """

    def __init__(self) -> None:
        self._free: list[np.ndarray] = []

    def empty(self, shape: Shape, dtype: torch.dtype) -> torch.Tensor:
        nbytes = math.prod(shape) * dtype.itemsize
        block = self._free.pop() if self._free else None
        if block is None or block.nbytes != nbytes:
            block = np.empty(nbytes, np.uint8)
        lease = block.view(dtypes.NUMPY[dtypes.carrier(dtype)]).reshape(shape)
        weakref.finalize(lease, self._release, block)  # The tensor's storage owns the lease.
        return torch.from_numpy(lease).view(dtype)

    def _release(self, block: np.ndarray) -> None:
        self._free[:] = [*self._free[-1:], block]


class Gather:
    def __init__(self, device: Device, column: Column, shape: Shape, recycler: Recycler) -> None:
        self.device, self.column, self.field = device, column, column.field
        self.shape = (*shape, *self.field.shape)
        self.recycler = recycler
        self.stored = dtypes.carried(column.tensor).view(len(column.tensor), self.field.width)
        nbytes = math.prod(self.shape) * self.field.dtype.itemsize
        carried = dtypes.carrier(self.field.dtype) != self.field.dtype
        self.small = not (device.remote or nbytes >= _THREADED or carried or self.field.codec)
        self.large = nbytes >= _LARGE and not device.remote

    def __call__(self, view: View, noise: Noise | None, out: torch.Tensor | None) -> torch.Tensor:
        slots, keep, failed = view
        if self.small:  # Slots are in range; "wrap" only spares NumPy a buffer behind `out`.
            rows = self.column.array.take(slots, 0, None if out is None else out.numpy(), "wrap")
            if keep is not None:
                rows[~keep] = 0
            return torch.from_numpy(rows) if out is None else out

        field, stored, remote = self.field, self.stored, self.device.remote
        if out is None and self.large:
            out = self.recycler.empty(self.shape, field.dtype)
        elif out is None:
            out = torch.empty(self.shape, dtype=field.dtype, device=self.device.torch)
        index = slots.reshape(-1) if remote else torch.from_numpy(slots.reshape(-1))
        with _writable(out):
            rows = out.view(index.numel(), field.width)
            if field.codec is None:
                torch.index_select(stored, 0, index, out=dtypes.carried(rows))
            else:
                step = len(index) if remote else max(_CHUNK // max(field.width, 1), 1)
                for part, target in zip(index.split(step), rows.split(step), strict=True):
                    _decode(field.codec, stored.index_select(0, part), noise, target)
            if keep is not None and remote:
                dtypes.carried(rows).masked_fill_(~keep.reshape(-1, 1), 0)
            elif keep is not None:
                self.device.view(rows)[~keep.reshape(-1)] = 0
            if failed is not None and field.dtype.is_floating_point:
                rows.masked_fill_(failed.reshape(-1, 1), math.nan)
        return out


def _decode(codec: Quantize, levels: torch.Tensor, noise: Noise | None, out: torch.Tensor) -> None:
    wide = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
    step, origin = codec.step, codec.origin
    if codec.noise and noise is not None:
        # A level and 16 bits of noise make a 24-bit integer, which float32 holds exactly.
        wide.copy_(noise.draw(levels)).add_(levels, alpha=2**16)
        step, origin = step / 2**16, origin + step / 2
    else:
        wide.copy_(levels)
    wide.mul_(step)
    if origin:
        wide.add_(origin)
    if wide is not out:
        out.copy_(wide)
