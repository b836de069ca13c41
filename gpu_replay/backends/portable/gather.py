"""Copying the rows of a batch's fields, decoded and padded."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import torch

from ...errors import Key
from ...runtime import dtypes
from ...runtime.arrays import THREADED, Array, against, as_tensor, writable
from ...runtime.device import Device
from ...runtime.memory import Parts, Recycler
from ...sampling.recipes import Fetch, Output
from .words import Noise

_CHUNK = 1 << 20
"""The host decodes large fields in pieces of this many values, which then stay in the cache."""
_TOGETHER = 1024
"""In a batch of up to so many rows, two reads of a field are faster in one pass."""

type Rows = tuple[Array, Array | None, Array | None]
"""The slot of each row of a batch, the rows to keep (None is all), and those that failed.

Rows not kept are zero, or NaN if they failed.
"""

type Views = list[Rows] | np.ndarray
"""The rows of each view or, if each window is one block of memory, only its first slot."""


def runs_of(array: np.ndarray, length: int) -> np.ndarray:
    """A view whose item `i` is `array[i : i + length]`."""
    return np.moveaxis(np.lib.stride_tricks.sliding_window_view(array, length, 0), -1, 1)


def deliver(result: Array, out: torch.Tensor) -> Array:
    """Copy `result` into `out`, and return that in the library of `result`."""
    if isinstance(result, np.ndarray):
        array = out.numpy()
        array[...] = result
        return array
    with writable(out):
        return out.copy_(result)


def _is_plain(fetch: Fetch) -> bool:
    return fetch.dtype == fetch.column.field.stored and not fetch.channels


class Gather:
    """All the fetches of a recipe. Each writes to its place in a list of the batch's outputs."""

    def __init__(
        self,
        device: Device,
        fetches: Sequence[Fetch],
        outputs: Sequence[Output],
        recyclers: Mapping[Key, Recycler],
    ) -> None:
        self.copies: list[tuple[int, np.ndarray, int]] = []
        """The place, column and view of each fetch that NumPy copies as it is.

        Slots are in range. "wrap" only spares NumPy its checks, and a buffer behind a target.
        """
        alike: dict[Any, list[int]] = defaultdict(list)
        shapes = {i: out.lead + out.row for i, out in enumerate(outputs, -len(outputs))}
        for place, fetch in enumerate(fetches, -len(fetches)):
            _, column, view, dtype, channels = fetch
            small = math.prod(shapes[place]) * dtype.itemsize < THREADED and not device.remote
            if small and _is_plain(fetch) and dtypes.carrier(dtype) == dtype:
                self.copies.append((place, column.array, view))
            else:  # Noise is drawn tensor by tensor, as it is for `out`.
                many = math.prod(outputs[place].lead) > _TOGETHER
                apart = place if many or column.field.noisy else None
                alike[column, shapes[place], dtype, channels, apart].append(place)
        self.groups = [
            _Group(device, {i: fetches[i] for i in places}, shapes[places[0]], recyclers)
            for places in alike.values()
        ]
        self._outputs = outputs

    @cached_property
    def _runs(self) -> list[np.ndarray]:
        return [runs_of(column, self._outputs[place].lead[1]) for place, column, _ in self.copies]

    def __call__(self, values: list[Array], views: Views, noise: Noise | None) -> None:
        """The fetches' places end `values`. They all hold tensors to overwrite, or all None."""
        if isinstance(views, np.ndarray):
            for place, runs in enumerate(self._runs, -len(self._runs)):
                out = values[place]
                values[place] = runs[views] if out is None else deliver(runs[views], out)
            return
        for place, column, view in self.copies:
            (slots, keep, _), out = views[view], values[place]
            taken = column.take(slots, 0, None if out is None else out.numpy(), "wrap")
            if keep is not None:
                taken[~keep] = 0
            values[place] = taken
        for group in self.groups:
            group(values, views, noise)


class _Group:
    """Fetches in torch that differ only in their rows, as `obs` does from the one under `next`."""

    def __init__(
        self,
        device: Device,
        fetches: Mapping[int, Fetch],
        shape: tuple[int, ...],
        recyclers: Mapping[Key, Recycler],
    ) -> None:
        key, column, _, self.dtype, self.channels = fetch = next(iter(fetches.values()))
        self.device, self.field, self.plain = device, column.field, _is_plain(fetch)
        self.stored, self.recycler = dtypes.carried(column.tensor), recyclers[key]
        self.members = [(place, fetch.view) for place, fetch in fetches.items()]
        depth = len(shape) - len(self.field.frame)
        count, row = math.prod(shape[:depth]), shape[depth:]
        self.flat = (count, *row)
        self.parts = Parts(len(fetches), shape, self.dtype, (len(fetches) * count, *row))
        self.step = max(_CHUNK // max(self.field.width, 1), 1)

    def __call__(self, values: list[Array], views: list[Rows], noise: Noise | None) -> None:
        if values[self.members[0][0]] is None and not self.device.remote:
            self._together(values, views, noise)
            return
        for place, view in self.members:
            if values[place] is None:
                values[place] = self.recycler.empty(self.parts.shape, self.dtype)
            with writable(out := values[place]):
                self._fill(views[view][0].ravel(), noise, out.view(self.flat))
                self._pad(views[view], out)

    def _together(self, values: list[Array], views: list[Rows], noise: Noise | None) -> None:
        """New tensors in one pass, since each pass leaves the interpreter with a cold cache."""
        whole, parts = self.recycler.lease(self.parts)
        slots = [views[view][0].ravel() for _, view in self.members]
        self._fill(np.concatenate(slots) if len(slots) > 1 else slots[0], noise, whole)
        for (place, view), part in zip(self.members, parts):  # noqa: B905
            values[place] = part
            self._pad(views[view], part)

    def _fill(self, slots: Array, noise: Noise | None, out: torch.Tensor) -> None:
        remote, step, noise = self.device.remote, self.step, noise if self.field.noisy else None
        index = as_tensor(slots)
        if self.plain:
            torch.index_select(self.stored, 0, index, out=dtypes.carried(out))
        elif remote or len(slots) <= (step if noise else 2 * step):
            self._decode(index, next(noise.chunks(out.numel(), 1)) if noise else None, out)
        else:
            targets = out.split(step)
            noises = noise.chunks(targets[0].numel(), len(targets)) if noise else repeat(None)
            for part, target, chunk in zip(index.split(step), targets, noises, strict=False):
                self._decode(part, chunk, target)

    def _pad(self, rows: Rows, out: torch.Tensor) -> None:
        _, keep, failed = rows
        if keep is None:
            return
        if self.device.remote:
            dtypes.carried(out).masked_fill_(against(~keep, out), 0)
        else:
            self.device.view(out)[~keep] = 0
        if failed is not None and self.dtype.is_floating_point:
            out.masked_fill_(against(failed, out), math.nan)

    def _decode(self, index: torch.Tensor, noise: torch.Tensor | None, out: torch.Tensor) -> None:
        field, bits = self.field, self.stored.index_select(0, index)
        if self.channels:  # Seen in the stored order, so that decoding transposes on its way.
            out = out.movedim(1, -1)
        if self.dtype == field.stored:
            dtypes.carried(out).copy_(bits)
            return
        bits = bits if bits.dtype is field.stored else bits.view(field.stored)
        wide = out if self.dtype == torch.float32 else torch.empty_like(out, dtype=torch.float32)
        if field.codec:
            field.codec.unpack(bits, noise, wide)
        else:
            wide.copy_(bits)
        if wide is not out:
            out.copy_(wide)
