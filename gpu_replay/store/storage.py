"""Everything that a buffer keeps on its device: a ring per env, its cursors and its queues.

An env's rows have positions that only grow; those from `tail` up to `head` are live. Position `p`
of env `e` has the id `p * num_envs + e` and lies in slot `e * size + p % size` of every per-row
array. One spare slot at the end takes the writes that vectorized code cannot skip.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, Self

import numpy as np
import torch

from ..errors import Key, human, quote
from ..runtime.arrays import Array, modulo
from ..runtime.device import Device
from ..runtime.memory import host_room
from .anchors import EPOCHS, Anchors
from .episodes import BROKEN, TABLE, Index, Queue, Rule
from .priorities import Priorities
from .schema import Field

EVERY = slice(None)
"""On the host, all envs as an index. It takes views, at a third of the cost of an array."""
FLAGS, MASSES = "flags", "priorities"
MAX_INDEXES = 4
"""So many queues are kept, and so many sum trees."""
GPU_SHARE = 0.4
"""Of a GPU's free memory, what `host="auto"` takes at most. The learner needs the rest."""


def fits_on_gpu(fields: Sequence[Field], rows: int, free: float) -> bool:
    """Whether these fields and the bookkeeping stay within their share of `free` bytes."""
    row_bytes = Storage.ROW_BYTES + Queue.ROW_BYTES + sum(field.row_bytes for field in fields)
    return rows * row_bytes <= GPU_SHARE * free


def overflow(fields: Sequence[Field], rows: int, free: float) -> list[Key]:
    """The widest fields, as few as will let the others fit."""
    kept = sorted(fields, key=lambda field: field.row_bytes)
    while kept and not fits_on_gpu(kept, rows, free):
        kept.pop()
    return [field.key for field in fields if field not in kept]


class Column:
    """The stored rows of one field."""

    def __init__(self, device: Device, field: Field, slots: int, host: bool) -> None:
        self.field, self.host = field, host and device.cuda and field.row_bytes > 0
        self.tensor = device.zeros((slots, *field.packed), field.stored, self.host)
        self.array = device.view(self.tensor)


class Storage:
    """Use `allocate` to make one."""

    ROW_BYTES = 1 + 4 + Queue.ROW_BYTES
    """Flags, claims and the episode table."""

    def __init__(
        self,
        device: Device,
        fields: Sequence[Field],
        num_envs: int,
        size: int,
        host: Collection[Key],
    ) -> None:
        self.device, self.num_envs, self.size = device, num_envs, size
        self.single = num_envs == 1 and not device.remote
        """The host can keep the books in Python ints, and `env` is 0."""
        self._size = device.xp.number(size)
        self._bases = np.arange(num_envs) * size
        self.spare = num_envs * size
        self.columns = {f.key: Column(device, f, self.spare + 1, f.key in host) for f in fields}
        self.random = device.zeros((2,), torch.int64)
        """The key and the counter of the random stream."""
        self.cursors_tensor = device.zeros((4, num_envs), torch.int64)
        self.cursors_tensor[3].fill_(BROKEN)  # An env's first row starts an episode.
        self.head, self.tail, self.opened, self.closed = device.view(self.cursors_tensor)
        """`opened` is the position of the newest episode's first row."""
        self.flags_tensor = device.zeros((self.spare + 1,), torch.uint8)
        self.flags = device.view(self.flags_tensor)
        self.claims_tensor = device.zeros((self.spare + 1,), torch.int32)
        self.claims = device.view(self.claims_tensor)
        """Zero between calls. An update finds the last of duplicate ids here."""
        self.table = Queue(device, TABLE, num_envs, size)
        self.queues: dict[Rule, Queue] = {TABLE: self.table}
        self.priorities: Priorities | None = None
        self.trees: dict[Anchors, Any] = {}
        """The backend's sum trees."""
        self.progress: dict[Anchors, torch.Tensor] = {}
        """How far `Online`, `Ordered` and `Epochs` have come: see `progress_of`."""
        self.changes: defaultdict[Any, float] = defaultdict(float)
        """Counts `note_change`. NaN, which equals no count, if a CUDA graph makes changes."""
        self.saved: dict[str, Any] = {}
        """What the last few checkpoints of these rows hold, by their tokens."""
        self.turnover = 0
        """No cursor has moved by more rows than this, graph replays aside."""
        self.appends_captured = False
        """A CUDA graph appends rows, and feeds only the queues that it was captured with."""

    @classmethod
    def allocate(
        cls,
        device: Device,
        fields: Sequence[Field],
        num_envs: int,
        size: int,
        host: Collection[Key],
    ) -> Self:
        """Raises MemoryError, with nothing left allocated, if the device has no room."""
        rows = num_envs * size
        needs = {quote(field.key): rows * field.row_bytes for field in fields}
        needs["bookkeeping"] = rows * cls.ROW_BYTES
        total = sum(needs.values())
        pinned = sum(needs[quote(key)] for key in host) if device.cuda else 0
        if (total if device.torch.type == "cpu" else pinned) <= host_room():
            try:
                return cls(device, fields, num_envs, size, host)
            except (MemoryError, torch.cuda.OutOfMemoryError):
                pass  # Leaving the handler drops the traceback, and the tensors that it holds.
        if device.cuda:
            torch.cuda.empty_cache()
        parts = ", ".join(f"{name} {human(n)} ({n} bytes)" for name, n in needs.items())
        raise MemoryError(
            f"{rows} rows need {human(total)}, more than {device.torch} has room for: {parts}. "
            "Lower the capacity, store images in a byte per value with codecs={key: Quantize()}, "
            "write narrower dtypes"
            + (", or pass host='auto' or device='cpu'" if device.cuda else "")
        )

    def evict(self, rows: Sequence[int]) -> None:
        """Drop so many of each env's oldest rows, or all that it has."""
        head, tail, _, closed = self.cursors_tensor
        (count,) = self.device.upload([np.array(rows, np.int64)], [torch.int64])
        tail.add_(count).clamp_(max=head)
        closed |= (tail == head) * BROKEN
        self.turnover += max(rows)

    def slot(self, env: Array, pos: Array) -> Array:
        if type(pos) is int:
            return env * self.size + pos % self.size
        offset = modulo(pos, self._size)
        return offset if self.num_envs == 1 else self.base(env) + offset

    def base(self, env: Array) -> Array:
        """The first slot of each env."""
        if env is EVERY:
            return self._bases
        return env * (self.size if type(env) is int else self._size)

    def per_row(self) -> dict[Any, torch.Tensor]:
        """What a copy of the rows must hold, in the order in which it is stored."""
        tensors: dict[Any, torch.Tensor] = {FLAGS: self.flags_tensor}
        tensors |= {key: column.tensor for key, column in self.columns.items()}
        return tensors | ({MASSES: self.priorities.masses_tensor} if self.priorities else {})

    def note_change(self, keys: Iterable[Any]) -> None:
        """Old rows of these `per_row` tensors are about to change, so saved ones are outdated."""
        for key in keys:
            self.changes[key] += math.nan if self.device.capturing else 1

    def flag_operands(self, *bits: int) -> list[Array]:
        """NumPy takes longer to convert a Python number than to compare a small batch with it."""
        return [bit if self.device.remote else np.array(bit, np.uint8) for bit in bits]

    def new_queue(self, rule: Rule) -> Queue:
        """An empty queue, not yet in `queues`, for which the least recently used makes room."""
        self._refuse_if_unfed("index this new window length or selector")
        self.make_room(self.queues)
        return Queue(self.device, rule, self.num_envs, self.size)

    def make_room(self, indexes: dict[Any, Any]) -> None:
        loose = [key for key, index in indexes.items() if key != TABLE and not index.captured]
        if len(loose) >= MAX_INDEXES:
            stale: Index = indexes.pop(min(loose, key=lambda key: indexes[key].used))
            self.device.retire(*stale.tensors)

    def prioritize(self) -> Priorities:
        """The priorities, which take room only once they are used."""
        if self.priorities is None:
            self.device.forbid_capture("the first use of priorities")
            self._refuse_if_unfed("give new rows a priority for this selector")
            self.priorities = Priorities(self.device, self.spare + 1)
        return self.priorities

    def progress_of(self, anchors: Anchors) -> torch.Tensor:
        """Per env, the lowest position that is still to be served.

        For `Epochs`: the windows served in this epoch, its number, and the sum of all heads and
        tails when it began.
        """
        if anchors not in self.progress:
            count = 3 if anchors.by == EPOCHS else self.num_envs
            self.progress[anchors] = self.device.zeros((count,), torch.int64)
        return self.progress[anchors]

    def bookkeeping_bytes(self) -> int:
        tensors = [self.cursors_tensor, self.flags_tensor, self.claims_tensor]
        for index in (*self.queues.values(), *self.trees.values()):
            tensors += index.tensors
        if self.priorities:
            tensors.append(self.priorities.masses_tensor)
        return sum(tensor.nbytes for tensor in tensors)

    def _refuse_if_unfed(self, what: str) -> None:
        if self.appends_captured:
            raise RuntimeError(
                f"a write is captured in a CUDA graph, whose replays would not {what}: "
                "sample once with each of them before capture"
            )
