"""ReplayBuffer: the public calls."""

from collections.abc import Collection, Mapping, Sequence
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDict
from torch.compiler import is_compiling

from . import backends
from .backends.portable import survey
from .backends.rng import key_of
from .codecs import Codec, Encoding, FrameStack
from .errors import LIMIT, Key, human, integer, quote
from .io import moving
from .persistent import Persistent
from .runtime.device import Device, untraced
from .sampling import compiling
from .sampling.reader import Reader
from .sampling.recipes import Arguments, Request
from .selectors import Selector
from .source import Fields, Pad, Shift, Source, window_options
from .store.episodes import Queue
from .store.schema import as_key
from .store.storage import Storage
from .writing.writer import EPISODE, ROWS, TRANSITIONS, Writer

type Steps = Mapping[Any, Any]
"""A dict or TensorDict, nested or flat, of tensors, NumPy arrays or Python numbers."""


class ReplayBuffer(Source, Persistent):
    """Experience in preallocated tensors on one device, with a ring of rows per env.

    A row holds an observation, the reward and flags that arrived with it, and what the agent did
    next. The first write fixes the fields and allocates. A write is checked whole: a ValueError
    means that nothing changed. One thread may write while another samples.

    Args:
        capacity: Rows over all envs. Each env gets `capacity // num_envs`, and evicts row by row.
        num_envs: The leading dimension of every value. None is one env and no such dimension.
        device: By default CUDA where there is one, else the CPU.
        seed: By default a draw from torch's global generator. One seed gives the same batches on
            every device and backend, but for noise and weighted draws.
        codecs: For each field that is to take less room, a `Quantize`, a `Narrow`, a `OneHot` or a
            `FrameStack`.
        host: Fields that a GPU keeps in pinned host memory, where the same kernels read them.
            "auto" picks the widest, if the buffer would take over 40% of the GPU's free memory.
        backend: "auto" is "triton" on CUDA where that works, and "portable" otherwise.
    """

    def __init__(
        self,
        capacity: int | float,
        *,
        num_envs: int | None = None,
        device: torch.device | str | int | None = None,
        seed: int | None = None,
        codecs: Mapping[Any, Encoding] | None = None,
        host: Collection[Any] | Literal["auto"] = (),
        backend: Literal["auto", "triton", "portable"] = "auto",
    ) -> None:
        self._num_envs = None if num_envs is None else integer("num_envs", num_envs)
        size = self._ring_size(capacity)
        if isinstance(host, str) and host != "auto":
            raise ValueError(f"host: expected 'auto' or a list of keys, got {host!r}")
        hosted = None if host == "auto" else [as_key(key) for key in host]
        by_key = {as_key(key): codec for key, codec in (codecs or {}).items()}
        for key, codec in by_key.items():
            if not isinstance(codec, Codec | FrameStack):
                raise ValueError(
                    f"codecs[{quote(key)}]: expected a Quantize, a Narrow, a OneHot or a "
                    f"FrameStack, got {codec!r}"
                )
            if key[0] == "reward":
                raise ValueError(f"codecs[{quote(key)}]: rewards are always stored as float32")
        self._device = Device(device)
        self._backend, factory = backends.choose(backend, self._device)
        self._portable = backend == "portable"
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        seed = integer("seed", seed, -(2**63), 2**64 - 1)
        envs = () if self._num_envs is None else (self._num_envs,)
        self._writer = Writer(self._device, envs, size, by_key, hosted, key_of(seed), factory)
        self._reader = Reader(self._writer)
        self._handle = compiling.Handle(self._reader)

    @property
    def capacity(self) -> int:
        """Rows over all envs: the requested number, rounded down to a multiple of `num_envs`."""
        return self._writer.size * (self._num_envs or 1)

    @property
    def num_envs(self) -> int | None:
        return self._num_envs

    @property
    def device(self) -> torch.device:
        return self._device.torch

    @property
    def backend(self) -> str:
        """The backend in use, "triton" or "portable"."""
        return self._backend

    def add(self, step: Steps, *, mask: Any = None) -> None:
        """Append one row per env, skipping the envs where `mask` is false.

        The step must carry `is_first` or `is_last`, or both: a row starts an episode if it is
        `is_first` or follows an `is_last`. `is_terminal` is optional and ends nothing by itself.
        """
        self._writer.append(ROWS, step, False, mask)

    def extend(self, steps: Steps, *, mask: Any = None) -> None:
        """`add` for many steps: values are `[num_envs, T, ...]`, or `[T, ...]` for one env."""
        self._writer.append(ROWS, steps, True, mask)

    def add_transition(self, step: Steps, *, mask: Any = None) -> None:
        """Append `{"obs", "action", "next": {"obs", "reward", "terminated", "truncated"}}` per env.

        A key on both levels is an observation, one on top is the agent's, and one under `next`
        arrives with the observation. If the env's episode is open and the observations equal its
        last `next` ones, bit for bit as stored, they share a row. Otherwise a new episode starts.
        """
        self._writer.append(TRANSITIONS, step, False, mask)

    def extend_transitions(self, steps: Steps, *, mask: Any = None) -> None:
        """`add_transition` for many steps: `[num_envs, T, ...]`, or `[T, ...]` for one env."""
        self._writer.append(TRANSITIONS, steps, True, mask)

    def add_episode(self, steps: Steps) -> None:
        """Append one finished episode, `[rows, ...]`, to the env that has had the fewest rows.

        An episode that is open there ends. `action` may lack the last row and `reward` the first,
        which are then zero. Flags are optional. An episode longer than a ring is a ValueError.
        """
        self._writer.append(EPISODE, steps, True, None)

    def update(self, ids: Any, values: Steps) -> None:
        """Overwrite fields of the rows with these ids. Values lead with the shape of `ids`.

        Ids that name no live row are dropped. Of duplicate ids the last wins, in every field.
        """
        self._writer.update(ids, values)

    def update_priorities(self, ids: Any, priorities: Any) -> None:
        """Set the priority of each row in `ids`, for `Prioritized`, by the rules of `update`.

        A NaN, an infinite or a negative one is a ValueError, unless its id is padding.
        """
        self._writer.reweigh(ids, priorities)

    @untraced
    def evict(self, rows: int | Sequence[int]) -> None:
        """Drop so many of the oldest rows of every env, or a number for each.

        An env that has no more is left empty, and its next row starts an episode.
        """
        count = self._num_envs or 1
        if np.shape(rows) not in ((), (count,)):
            raise ValueError(f"rows: expected one number or {count}, got {rows!r}")
        numbers = [integer("rows", n, 0) for n in np.ravel(rows).tolist()]
        with self._device:
            if self._writer.backend:
                self._writer.backend.storage.evict(numbers)

    @untraced
    def resize(
        self, capacity: int | float, *, dtypes: Mapping[Any, torch.dtype] | None = None
    ) -> None:
        """Move to new storage, which keeps each env's newest rows and their ids.

        `dtypes` widens fields on the way. Both storages must fit at once, or nothing changes.

        Raises:
            RuntimeError: A call was captured in a CUDA graph, which holds the old addresses.
        """
        size, writer = self._ring_size(capacity), self._writer
        with self._device:
            if self._device.captured:
                raise RuntimeError("resize: a CUDA graph has captured this buffer's addresses")
            fields = moving.widened(writer.fields, dtypes or {})
            if writer.backend is None:
                writer.size = size
                return
            self._reader.poll()
            old = writer.backend.storage
            fill = partial(moving.restore, moving.describe(old), partial(moving.copy, old), True)
            writer.allocate(fields, size, fill)
            self._reader.forget()

    def read(
        self,
        ids: Any,
        length: int,
        *,
        cross_episodes: bool = False,
        pad: Pad = None,
        shift: Shift = None,
        fields: Fields = None,
        burn_in: int = 0,
        time_major: bool = False,
        out: TensorDict | None = None,
    ) -> TensorDict:
        """The windows that start at `ids`, a vector, with the options of `sample`.

        With `pad`, a window may start anywhere in a finished episode.

        Raises:
            ValueError: A window needs a row that is evicted or not written yet, or does not fit
                in its episode.
        """
        shape = tuple(ids.shape if isinstance(ids, torch.Tensor) else np.shape(ids))
        if len(shape) != 1 or not shape[0]:
            raise ValueError(f"ids: expected a vector with one id per window, got shape {shape}")
        options = (length, cross_episodes, pad, shift, fields, burn_in, time_major, None)
        return self._sample(("read", *window_options(*options)), shape[0], Arguments(ids=ids), out)

    def can_sample(
        self,
        length: int,
        *,
        cross_episodes: bool = False,
        pad: Pad = None,
        shift: Shift = None,
        fields: Fields = None,
        burn_in: int = 0,
        time_major: bool = False,
        by: Selector | None = None,
    ) -> bool:
        """Whether that `sample` would find a window; 2 rows are a transition. May wait."""
        options = (length, cross_episodes, pad, shift, fields, burn_in, time_major, by)
        return self._reader.count(("sample", *window_options(*options))) > 0

    def count_windows(
        self,
        length: int,
        *,
        cross_episodes: bool = False,
        pad: Pad = None,
        shift: Shift = None,
        fields: Fields = None,
        burn_in: int = 0,
    ) -> int:
        """How many windows that `sample` draws from, which is the size of an epoch. May wait."""
        options = (length, cross_episodes, pad, shift, fields, burn_in, False, None)
        return self._reader.count(("sample", *window_options(*options)))

    @untraced
    def check(self) -> None:
        """Wait for the device, and raise an error that it has reported, if there is one."""
        with self._device:
            self._reader.poll()

    @untraced
    def stats(self) -> dict[str, Any]:
        """Counters and bytes. May wait for the device."""
        with self._device:
            storage = self._writer.backend.storage if self._writer.backend else None
            totals = survey.totals(storage) if storage else survey.Totals()
            bookkeeping = storage.bookkeeping_bytes() if storage else 0
            sizes = {k: c.tensor.nbytes for k, c in (storage.columns if storage else {}).items()}
        return {"capacity": self.capacity, **totals._asdict(), **_bytes(sizes, bookkeeping)}

    @untraced
    def estimate(self, step: Steps) -> dict[str, Any]:
        """The bytes that steps like this one would take, with nothing allocated or fixed.

        `step` is one for `add` or `add_transition`. The result has the `field_bytes`,
        `bookkeeping_bytes` and `bytes` of `stats` after a first sample of windows, and how the
        last divide into `host_bytes` and `device_bytes`.
        """
        with self._device:
            fields = self._writer.fields_for(step)
            hosted = self._writer.hosted(fields, self._writer.size)
        sizes = {key: self.capacity * field.row_bytes for key, field in fields.items()}
        bookkeeping = self.capacity * (Storage.ROW_BYTES + Queue.ROW_BYTES)
        report = _bytes(sizes, bookkeeping)
        host = sum(sizes[key] for key in hosted)
        return report | {"host_bytes": host, "device_bytes": report["bytes"] - host}

    @untraced
    def __len__(self) -> int:
        """The number of live rows. May wait for the device."""
        with self._device:
            return survey.rows(self._writer.backend.storage) if self._writer.backend else 0

    def __repr__(self) -> str:
        stats = self.stats()
        lines = [
            f"ReplayBuffer(rows={stats['rows']}, capacity={self.capacity}, "
            f"num_envs={self.num_envs}, device='{self.device}', backend='{self.backend}', "
            f"memory={human(stats['bytes'])})"
        ]
        for column in self._writer.backend.storage.columns.values() if self._writer.backend else ():
            field, nbytes = column.field, column.tensor.nbytes
            place = " on the host" if column.host else ""
            lines.append(f"  {'.'.join(field.key)}: {field}, {human(nbytes)}{place}")
        if stats["bytes"]:
            lines.append(f"  (bookkeeping: {human(stats['bookkeeping_bytes'])})")
        return "\n".join(lines)

    def _set_up(self, **options: Any) -> None:
        ReplayBuffer.__init__(self, **options)

    def _ring_size(self, capacity: int | float) -> int:
        count = self._num_envs or 1
        return integer("capacity", capacity, count, count * LIMIT) // count

    def _sample(
        self, request: Request, batch_size: int, arguments: Arguments, out: Any
    ) -> TensorDict:
        if is_compiling():
            return compiling.sample(self._handle, request, batch_size, arguments, out)
        return self._reader.sample(request, batch_size, arguments, out)


def _bytes(fields: Mapping[Key, int], bookkeeping: int) -> dict[str, Any]:
    return {
        "field_bytes": {key[0] if len(key) == 1 else key: n for key, n in fields.items()},
        "bookkeeping_bytes": bookkeeping,
        "bytes": sum(fields.values()) + bookkeeping,
    }


torch.serialization.add_safe_globals([ReplayBuffer])
