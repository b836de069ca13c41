"""Copying one field's rows into a batch, decoded and padded."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch

from ... import dtypes
from ...arrays import THREADED, Array
from ...device import Device
from ...memory import Recycler
from ...recipes import Fetch, Output
from .words import Noise

_CHUNK = 1 << 20
"""Decode so many values at a time on the host, so that each pass finds them in the cache."""


class Rows(NamedTuple):
    """The slot of each row of a batch. Rows not kept are zero, or NaN if they failed."""

    slots: Array
    keep: Array | None
    failed: Array | None
    runs: bool = False
    """`slots` has only the first of each window's consecutive slots."""


def runs_of(array: np.ndarray, length: int) -> np.ndarray:
    """A view whose item `i` is `array[i : i + length]`."""
    return np.moveaxis(np.lib.stride_tricks.sliding_window_view(array, length, 0), -1, 1)


def _writable(out: torch.Tensor) -> AbstractContextManager[object]:
    return torch.inference_mode() if out.is_inference() else nullcontext()


def deliver(result: Array, out: torch.Tensor) -> None:
    if isinstance(result, np.ndarray):
        out.numpy()[...] = result
    else:
        with _writable(out):
            out.copy_(result)


class Gather:
    def __init__(self, device: Device, fetch: Fetch, output: Output, recycler: Recycler) -> None:
        column, self.channels = fetch.column, fetch.channels
        self.device, self.column, self.field = device, column, column.field
        self.shape, self.dtype, self.recycler = output.lead + output.row, output.dtype, recycler
        width = math.prod(self.field.packed)
        self.stored = dtypes.carried(column.tensor).view(len(column.tensor), width)
        self.plain = self.dtype == self.field.stored and not self.channels
        few = math.prod(self.shape) * self.dtype.itemsize < THREADED
        self.small = few and not device.remote and self.dtype == self.stored.dtype and self.plain

    @cached_property
    def _runs(self) -> np.ndarray:
        return runs_of(self.column.array, self.shape[1])

    def __call__(self, rows: Rows, noise: Noise | None, out: torch.Tensor | None) -> torch.Tensor:
        slots, keep, failed, runs = rows
        if runs:
            if out is None:
                return torch.from_numpy(self._runs[slots])
            deliver(self._runs[slots], out)
            return out
        if self.small:  # Slots are in range; "wrap" only spares NumPy a buffer behind `out`.
            taken = self.column.array.take(slots, 0, None if out is None else out.numpy(), "wrap")
            if keep is not None:
                taken[~keep] = 0
            return torch.from_numpy(taken) if out is None else out

        field, stored, remote = self.field, self.stored, self.device.remote
        if out is None:
            out = self.recycler.empty(self.shape, self.dtype)
        index = slots.reshape(-1) if remote else torch.from_numpy(slots.reshape(-1))
        with _writable(out):
            flat = out.view(index.numel(), field.width)
            if self.plain:
                torch.index_select(stored, 0, index, out=dtypes.carried(flat))
            else:
                step = max(_CHUNK // max(field.width, 1), 1)
                whole = remote or index.numel() <= step
                parts, targets = ((x,) if whole else x.split(step) for x in (index, flat))
                noises: Iterable[torch.Tensor | None] = repeat(None)
                if noise is not None and field.noisy:
                    noises = noise.chunks(targets[0].numel(), len(parts))
                for part, target, chunk in zip(parts, targets, noises, strict=False):
                    values = stored.index_select(0, part).view(field.stored)
                    self._decode(values, chunk, target)
            if keep is not None and remote:
                dtypes.carried(flat).masked_fill_(~keep.reshape(-1, 1), 0)
            elif keep is not None:
                self.device.view(flat)[~keep.reshape(-1)] = 0
            if failed is not None and self.dtype.is_floating_point:
                flat.masked_fill_(failed.reshape(-1, 1), math.nan)
        return out

    def _decode(self, bits: torch.Tensor, noise: torch.Tensor | None, out: torch.Tensor) -> None:
        field, count = self.field, len(out)
        bits = bits.view(count, *field.packed)
        if self.channels:  # Seen in the stored order, so that decoding transposes on its way.
            out = out.view(count, self.channels, *field.frame[:-1]).movedim(1, -1)
        else:
            out = out.view(count, *field.frame)
        if out.dtype == bits.dtype:
            dtypes.carried(out).copy_(dtypes.carried(bits))
            return
        wide = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
        if field.codec:
            field.codec.unpack(bits, noise, wide)
        else:
            wide.copy_(bits)
        if wide is not out:
            out.copy_(wide)
