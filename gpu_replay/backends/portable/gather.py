"""Copying one field's rows into a batch, decoded and padded."""

import math
from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch

from ...runtime import dtypes
from ...runtime.arrays import THREADED, Array, against
from ...runtime.device import Device
from ...runtime.memory import Recycler
from ...sampling.recipes import Fetch, Output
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
        self.device, self.column, self.channels = device, fetch.column, fetch.channels
        self.field = field = fetch.column.field
        self.shape, self.dtype, self.recycler = output.lead + output.row, output.dtype, recycler
        self.stored = dtypes.carried(self.column.tensor)
        self.lead = self.shape[: len(self.shape) - len(field.frame)]
        self.plain = self.dtype == field.stored and not self.channels
        self.verbatim = self.plain and not device.remote and self.dtype == self.stored.dtype
        self.small = self.verbatim and math.prod(self.shape) * self.dtype.itemsize < THREADED

    @cached_property
    def _runs(self) -> np.ndarray:
        return runs_of(self.column.array, self.shape[1])

    def __call__(self, rows: Rows, noise: Noise | None, out: torch.Tensor | None) -> torch.Tensor:
        slots, keep, _, runs = rows
        if runs:
            if out is None:
                return torch.from_numpy(self._runs[slots])
            deliver(self._runs[slots], out)
            return out
        if self.verbatim:
            array, taken = self.column.array, None if out is None else out.numpy()
            if self.small:  # Slots are in range; "wrap" only spares NumPy a buffer behind `out`.
                taken = array.take(slots, 0, taken, "wrap")
            else:  # In torch, whose threads share the work.
                taken = self.recycler.lease(self.shape, array.dtype) if taken is None else taken
                flat = torch.from_numpy(taken.reshape(-1, *self.field.packed))
                torch.index_select(self.stored, 0, torch.from_numpy(slots.ravel()), out=flat)
            if keep is not None:
                taken[~keep] = 0
            return torch.from_numpy(taken) if out is None else out
        if out is None:
            return self._fill(rows, noise, self.recycler.empty(self.shape, self.dtype))
        with _writable(out):
            return self._fill(rows, noise, out)

    def _fill(self, rows: Rows, noise: Noise | None, out: torch.Tensor) -> torch.Tensor:
        field, stored, remote = self.field, self.stored, self.device.remote
        slots, keep, failed, _ = rows
        index = slots.reshape(-1) if remote else torch.from_numpy(slots.ravel())
        count, step = math.prod(self.lead), max(_CHUNK // max(field.width, 1), 1)
        if self.plain:
            torch.index_select(stored, 0, index, out=dtypes.carried(out).view(count, *field.packed))
        elif remote or count <= step:
            chunk = next(noise.chunks(out.numel(), 1)) if noise and field.noisy else None
            self._decode(stored.index_select(0, index).view(self.lead + field.packed), chunk, out)
        else:
            targets = out.view(count, *self.shape[len(self.lead) :]).split(step)
            noises: Iterable[torch.Tensor | None] = repeat(None)
            if noise and field.noisy:
                noises = noise.chunks(targets[0].numel(), len(targets))
            for part, target, chunk in zip(index.split(step), targets, noises, strict=False):
                self._decode(stored.index_select(0, part), chunk, target)
        if keep is not None and remote:
            dtypes.carried(out).masked_fill_(against(~keep, out), 0)
        elif keep is not None:
            self.device.view(out)[~keep] = 0
        if failed is not None and self.dtype.is_floating_point:
            out.masked_fill_(against(failed, out), math.nan)
        return out

    def _decode(self, bits: torch.Tensor, noise: torch.Tensor | None, out: torch.Tensor) -> None:
        field = self.field
        if self.channels:  # Seen in the stored order, so that decoding transposes on its way.
            out = out.movedim(-len(field.frame), -1)
        if out.dtype == field.stored:
            dtypes.carried(out).copy_(bits)
            return
        bits = bits if bits.dtype is field.stored else bits.view(field.stored)
        wide = out if out.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
        if field.codec:
            field.codec.unpack(bits, noise, wide)
        else:
            wide.copy_(bits)
        if wide is not out:
            out.copy_(wide)
