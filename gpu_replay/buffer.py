"""ReplayBuffer: the public calls."""

from collections.abc import Mapping
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from tensordict import TensorDict
from torch.compiler import is_compiling

from . import backends, compiling
from .backends.portable import survey
from .codecs import Quantize
from .device import Device, untraced
from .dtypes import label
from .errors import LIMIT, human, integer, quote
from .reads import Request
from .sampling import Reader
from .schema import as_key
from .selectors import PerEpisode, is_per_episode
from .writing import EPISODE, ROWS, TRANSITIONS, Writer

Steps = Mapping[Any, Any]
"""A dict or TensorDict, nested or flat, of tensors, NumPy arrays or Python numbers."""
Pad = Literal["edge", "zero"] | None
Shift = Mapping[Any, int] | None

_REAL = (float, int, np.floating)


class ReplayBuffer:
    """Experience in preallocated tensors on one device, with a ring of rows per env.

    A row holds an observation, the reward and flags that arrived with it, and what the agent did
    next. The first write fixes the fields and allocates. A write is checked whole: a ValueError
    means that nothing changed. One thread may write while another samples.

    Args:
        capacity: Rows over all envs. Each env gets `capacity // num_envs`, and evicts row by row.
        num_envs: The leading dimension of every value. None is one env and no such dimension.
        device: By default CUDA where there is one, else the CPU.
        seed: By default a draw from torch's global generator. One seed gives the same batches on
            every device and backend.
        codecs: A `Quantize` for each field that is to be stored in a byte per value.
        backend: "auto" is "triton" on CUDA where that works, and "portable" otherwise.
    """

    def __init__(
        self,
        capacity: int | float,
        *,
        num_envs: int | None = None,
        device: torch.device | str | int | None = None,
        seed: int | None = None,
        codecs: Mapping[Any, Quantize] | None = None,
        backend: Literal["auto", "triton", "portable"] = "auto",
    ) -> None:
        self._num_envs = None if num_envs is None else integer("num_envs", num_envs)
        count = self._num_envs or 1
        size = integer("capacity", capacity, count, count * LIMIT) // count
        self._capacity = size * count
        by_key = {as_key(key): codec for key, codec in (codecs or {}).items()}
        for key, codec in by_key.items():
            if not isinstance(codec, Quantize):
                raise ValueError(f"codecs[{quote(key)}]: expected a Quantize, got {codec!r}")
            if key[0] == "reward":
                raise ValueError(f"codecs[{quote(key)}]: rewards are always stored as float32")
        self._device = Device(device)
        self._backend, factory = backends.choose(backend, self._device)
        if seed is None:
            seed = int(torch.randint(2**62, (), device="cpu"))
        seed = integer("seed", seed, -(2**63), 2**64 - 1)
        envs = () if num_envs is None else (count,)
        self._writer = Writer(self._device, envs, size, by_key, partial(factory, seed=seed))
        self._reader = Reader(self._writer)
        self._handle = compiling.Handle(self._reader)

    @property
    def capacity(self) -> int:
        """Rows over all envs: the requested number, rounded down to a multiple of `num_envs`."""
        return self._capacity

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

    def sample(
        self,
        batch_size: int,
        length: int,
        *,
        cross_episodes: bool = False,
        pad: Pad = None,
        shift: Shift = None,
        time_major: bool = False,
        by: PerEpisode | None = None,
        out: TensorDict | None = None,
    ) -> TensorDict:
        """Windows of `length` consecutive rows of one env, uniform over all valid windows.

        The batch has the fields, `id`, `valid`, `is_first`, `is_last` and `is_terminal`.

        Args:
            cross_episodes: Let windows run over the end of an episode.
            pad: Count a whole, finished episode that is too short as one window, filled up with
                its last row ("edge") or with zeros ("zero").
            shift: Read these fields so many rows later, or earlier if negative. Beyond the ends of
                a row's episode they are zero.
            time_major: Return `[length, batch_size]`.
            by: `PerEpisode()` makes episodes equally likely, not windows.
            out: An earlier batch of the same call, to overwrite and return.

        Raises:
            NotEnoughData: There is no valid window.
        """
        shifts = () if shift is None else _items(shift)
        request = ("sample", length, cross_episodes, pad, shifts, time_major, is_per_episode(by))
        return self._sample(request, batch_size, 0.0, out)

    def sample_transitions(
        self,
        batch_size: int,
        *,
        n_step: int = 1,
        gamma: float = 0.99,
        by: PerEpisode | None = None,
        out: TensorDict | None = None,
    ) -> TensorDict:
        """Uniform transitions, in the form that `add_transition` takes.

        `next` is k <= `n_step` rows on, cut at the episode's end or the newest row. Its `reward`
        is the discounted sum. `bootstrap` is `gamma**k`, or 0 if that row is terminal.

        Raises:
            NotEnoughData: No episode has two live rows.
        """
        if not (isinstance(gamma, _REAL) and 0 <= gamma <= 1):
            raise ValueError(f"gamma: expected a number from 0 to 1, got {gamma!r}")
        request = ("sample_transitions", n_step, is_per_episode(by))
        return self._sample(request, batch_size, float(gamma), out)

    def sample_episodes(
        self,
        batch_size: int,
        max_length: int,
        *,
        replace: bool = True,
        time_major: bool = False,
        out: TensorDict | None = None,
    ) -> TensorDict:
        """Whole, finished episodes, uniformly, padded with zeros to `max_length` rows.

        Raises:
            NotEnoughData: There is none or, without `replace`, fewer than `batch_size`.
            ValueError: An episode is longer than `max_length`.
        """
        request = ("sample_episodes", max_length, replace, time_major)
        return self._sample(request, batch_size, 0.0, out)

    def read(
        self,
        ids: Any,
        length: int,
        *,
        cross_episodes: bool = False,
        pad: Pad = None,
        shift: Shift = None,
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
        shifts = () if shift is None else _items(shift)
        request = ("read", length, cross_episodes, pad, shifts, time_major, False)
        return self._sample(request, shape[0], ids, out)

    def can_sample(
        self,
        length: int,
        *,
        cross_episodes: bool = False,
        pad: Pad = None,
        shift: Shift = None,
        time_major: bool = False,
        by: PerEpisode | None = None,
    ) -> bool:
        """Whether that `sample` would find a window; 2 rows are a transition. May wait."""
        shifts = () if shift is None else _items(shift)
        request = ("sample", length, cross_episodes, pad, shifts, time_major, is_per_episode(by))
        return self._reader.can_sample(request)

    @untraced
    def check(self) -> None:
        """Wait for the device, and raise an error that it has reported, if there is one."""
        with self._device:
            self._device.wait()
            for fault in self._writer.faults.values():
                fault.poll()
            for kind in self._reader.kinds.values():
                kind.poll()

    @untraced
    def stats(self) -> dict[str, Any]:
        """Counters and bytes. May wait for the device."""
        with self._device:
            storage = self._writer.backend.storage if self._writer.backend else None
            totals = survey.totals(storage) if storage else survey.Totals()
            bookkeeping = storage.bookkeeping_bytes() if storage else 0
            fields = {
                key[0] if len(key) == 1 else key: column.tensor.nbytes
                for key, column in (storage.columns if storage else {}).items()
            }
        return {
            "capacity": self.capacity,
            **totals._asdict(),
            "field_bytes": fields,
            "bookkeeping_bytes": bookkeeping,
            "bytes": sum(fields.values()) + bookkeeping,
        }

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
        for field, nbytes in zip(self._writer.fields.values(), stats["field_bytes"].values()):  # noqa: B905
            codec = f" in {field.codec.bits} bits" if field.codec else ""
            kind = f"{label(field.dtype)}{list(field.shape)}{codec}"
            lines.append(f"  {'.'.join(field.key)}: {kind}, {human(nbytes)}")
        if stats["bytes"]:
            lines.append(f"  (bookkeeping: {human(stats['bookkeeping_bytes'])})")
        return "\n".join(lines)

    def _sample(self, request: Request, batch_size: int, argument: Any, out: Any) -> TensorDict:
        if is_compiling():
            return compiling.sample(self._handle, request, batch_size, argument, out)
        return self._reader.sample(request, batch_size, argument, out)


def _items(shift: Mapping[Any, int]) -> tuple[tuple[Any, int], ...]:
    if not isinstance(shift, (dict, Mapping)):
        raise ValueError(f"shift: expected a dict such as {{'action': -1}}, got {shift!r}")
    return tuple(shift.items())
