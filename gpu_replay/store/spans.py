"""Copying runs of rows out of a storage and into one, a bounded piece at a time."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch

from ..runtime import dtypes
from .episodes import NEVER
from .storage import Storage

PIECE_BYTES = 1 << 24
"""No piece is larger, unless one row is."""
_LEAST_BYTES = 1 << 18


class Spans(NamedTuple):
    """Of the envs from `env` on, the positions from `begin` up to `end`. Rows come env by env."""

    env: int
    begin: np.ndarray
    end: np.ndarray

    @property
    def rows(self) -> int:
        return int((self.end - self.begin).sum())

    def places(self) -> tuple[np.ndarray, np.ndarray]:
        """The env and the position of each row."""
        counts = self.end - self.begin
        return np.repeat(self.env + np.arange(len(counts)), counts), _runs(self.begin, counts)

    def within(self, begin: np.ndarray, end: np.ndarray) -> "Spans":
        """Cut to these bounds, of which there is one for every env of the storage."""
        own = slice(self.env, self.env + len(self.begin))
        lowest = np.maximum(self.begin, begin[own])
        return Spans(self.env, lowest, np.maximum(np.minimum(self.end, end[own]), lowest))


def cursors(storage: Storage) -> tuple[np.ndarray, np.ndarray]:
    """Each env's tail and head. Waits for the device."""
    head, tail = storage.cursors_tensor[:2].cpu().numpy().copy()
    return tail, head


def pieces(storage: Storage, tensor: torch.Tensor, parts: int = 1) -> Iterator[tuple[str, Spans]]:
    """The live rows of a per-row tensor, cut along a grid of envs and positions that never moves.

    Each piece comes with its cell, in words. A ring is cut into about so many `parts`, as far as
    that leaves pieces worth a file. With one part, the pieces come in the order of their rows.
    """
    envs, size, row_bytes = storage.num_envs, storage.size, max(tensor[0].nbytes, 8)
    rows = max(PIECE_BYTES // row_bytes, 1)
    length = min(max(-(-size // parts), _LEAST_BYTES // (envs * row_bytes)), rows)
    group = max(rows // min(length, size), 1)
    length = NEVER if length >= size else length
    tail, head = cursors(storage)
    for env in range(0, envs, group):
        count = min(group, envs - env)
        cells = tail[env : env + count, None] // length + np.arange(size // length + 2)
        for cell in np.unique(cells[cells <= head[env : env + count, None] // length]).tolist():
            edges = np.full(count, cell * length), np.full(count, (cell + 1) * length)
            if (spans := Spans(env, *edges).within(tail, head)).rows:
                yield f"envs {env}+{count}, positions {cell * length}+{length}", spans


def take(storage: Storage, tensor: torch.Tensor, spans: Spans) -> torch.Tensor:
    """These rows in their carrier dtype. They may share memory with the storage."""
    tensor, slots = dtypes.carried(tensor), _slots(storage, spans)
    return tensor[slots] if isinstance(slots, slice) else tensor.index_select(0, slots)


def put(storage: Storage, tensor: torch.Tensor, spans: Spans, rows: torch.Tensor) -> int:
    """The reverse of `take`, for those of the rows that are live here. Returns their number."""
    live = spans.within(*cursors(storage))
    if not live.rows:
        return 0
    if live.rows < spans.rows:
        counts = spans.end - spans.begin
        starts = counts.cumsum() - counts + live.begin - spans.begin
        rows = rows[torch.from_numpy(_runs(starts, live.end - live.begin)).to(rows.device)]
    tensor, slots = dtypes.carried(tensor), _slots(storage, live)
    if tensor.is_cpu:  # In NumPy, whose one thread leaves the other cores to other pieces.
        tensor.numpy()[slots if isinstance(slots, slice) else slots.numpy()] = rows.numpy()
    elif isinstance(slots, slice):
        tensor[slots].copy_(rows)
    else:
        tensor[slots] = rows.to(tensor.device)
    return live.rows


def _runs(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """So many consecutive numbers from each start."""
    return np.repeat(starts - counts.cumsum() + counts, counts) + np.arange(counts.sum())


def _slots(storage: Storage, spans: Spans) -> slice | torch.Tensor:
    size, counts = storage.size, spans.end - spans.begin
    bases, offsets = (spans.env + np.arange(len(counts))) * size, spans.begin % size
    wrapped = np.maximum(offsets + counts - size, 0)
    if len(counts) == 1 and not wrapped[0]:
        return slice(start := int(bases[0] + offsets[0]), start + int(counts[0]))
    starts, counts = np.stack([bases + offsets, bases], 1), np.stack([counts - wrapped, wrapped], 1)
    return torch.from_numpy(_runs(starts.ravel(), counts.ravel())).to(storage.device.torch)
