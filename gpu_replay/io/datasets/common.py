"""What the formats share: the choice of fields, checked rows, and their way into a buffer."""

import heapq
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...buffer import ReplayBuffer
from ...codecs import FrameStack
from ...errors import Key, quote
from ...reads import under
from ...store.schema import Flag, as_array, as_key, flatten, keys_of
from ...writing.forms import RESERVED
from ..progress import progress

CHUNK_BYTES = 1 << 24
"""About so much is read and written at a time, or one episode if that is more."""
_SCRATCH = 64
"""Bytes that a write needs per row beside the values."""

OBS, ACTION, REWARD = ("obs",), ("action",), ("reward",)
type Location = str | os.PathLike[str]


class Part(NamedTuple):
    """Whole episodes, in the buffer's row convention."""

    name: str
    """Where they come from, for errors."""
    fields: dict[Key, np.ndarray]
    last: np.ndarray
    terminal: np.ndarray


class Choice:
    """Picks the fields that `keys` and `exclude` ask for."""

    def __init__(self, keys: Collection[Any] | None, exclude: Collection[Any]) -> None:
        for name, given in (("keys", keys), ("exclude", exclude)):
            if isinstance(given, str):
                raise ValueError(f"{name}: expected a list of keys, got {given!r}")
        self._keys = None if keys is None else [as_key(key) for key in keys]
        self._exclude = [as_key(key) for key in exclude]

    def __call__[T](self, offered: Mapping[Key, T]) -> dict[Key, T]:
        if self._keys is None:
            keys = [k for k in offered if k[0] != "infos" and not k[0].startswith("log_")]
        else:
            keys = [leaf for key in self._keys for leaf in under("keys", key, offered)]
        return {k: offered[k] for k in keys if not any(k[: len(e)] == e for e in self._exclude)}


@contextmanager
def naming(name: object) -> Iterator[None]:
    """Whatever a library makes of a bad file becomes a ValueError that starts with `name`."""
    try:
        yield
    except (ImportError, MemoryError, FileNotFoundError, PermissionError):
        raise
    except Exception as error:
        cause = error if isinstance(error, ValueError) else f"{type(error).__name__}: {error}"
        raise ValueError(f"{name}: {cause}") from error


def files(location: Location, suffix: str) -> list[Path]:
    """The file itself, or a folder's files by name, with 2 before 10."""
    path = Path(location).expanduser()
    found = [path] if path.is_file() else path.glob(f"[!.]*{suffix}")
    ordered = sorted(found, key=lambda p: re.sub(r"\d+", lambda n: n[0].zfill(20), p.name))
    if not ordered:
        raise FileNotFoundError(f"{path}: expected a {suffix} file, or a folder that holds some")
    return ordered


def count_rows(paths: list[Path], rows_of: Callable[[Path], int]) -> int:
    total = 0
    with progress("Scanning", len(paths), "files") as bar:
        for path in paths:
            with naming(path):
                total += rows_of(path)
            bar.update()
    return total


def leaves(nested: Any) -> dict[Key, Any]:
    outline, values = flatten(nested)
    return dict(zip(keys_of(outline), values, strict=True))


def field_key(key: Key, renames: Mapping[str, str]) -> Key:
    """The field for a format's key. A name that is taken gets an underscore."""
    taken = key[0] in RESERVED or key[0] in renames.values()
    return (renames.get(key[0], key[0] + "_" * taken), *key[1:])


def rows_per_chunk(row_bytes: int) -> int:
    return max(CHUNK_BYTES // (row_bytes + _SCRATCH), 1)


def column(key: Key, value: Any, rows: int) -> np.ndarray:
    """`value` as an array of numbers with so many rows."""
    try:
        array = np.asarray(as_array(key, value)[0])
    except ValueError as error:
        raise ValueError(f"{error}. Leave it out with exclude=[{quote(key)}]") from None
    if array.shape[:1] != (rows,):
        raise ValueError(f"{quote(key)}: expected {rows} rows, got shape {array.shape}")
    return array[:, 0] if key in (REWARD, ("discount",)) and array.shape == (rows, 1) else array


def flag(name: str, value: Any, rows: int) -> np.ndarray:
    return np.asarray(Flag((name,)).accept(np.asarray(value), (rows,), None, None))


def arrived(
    name: object,
    fields: Mapping[Key, Any],
    length: int,
    terminal: np.ndarray,
    late: Collection[str] = ("action",),
) -> Part:
    """Episodes of `length` rows each, whose `late` fields sit beside the observation they led to.

    Those fields and the reward have a filler in an episode's first row.
    """
    last = np.zeros(len(terminal), bool)
    last[length - 1 :: length] = True
    moved = {key: column(key, value, len(last)) for key, value in fields.items()}
    for key, value in moved.items():
        if key[0] in late:
            moved[key] = np.roll(value, -1, 0)
            moved[key][last] = 0
        elif key[0] == "reward":
            moved[key] = value.copy()
            moved[key][::length] = 0
    return Part(str(name), moved, last, terminal)


def load(
    name: object,
    count: Callable[[], int],
    read: Callable[[], Iterable[Part]],
    *,
    float32: bool = False,
    into: ReplayBuffer | None = None,
    capacity: int | float | None = None,
    evict: bool = False,
    **options: Any,
) -> ReplayBuffer:
    """Write the parts that `read` gives, which are to have `count()` rows, to a buffer."""
    if "num_envs" in options:
        raise TypeError("num_envs: make the buffer yourself, and pass it as into=")
    if into is not None and (options or capacity is not None):
        raise ValueError(f"into: {[*options] or ['capacity']} can only be set for a new buffer")
    rows = count()
    if not rows:
        raise ValueError(f"{name}: expected at least one step, got none")

    def chunks(what: str) -> Iterator[Part]:
        done = 0
        with progress(what, rows, "rows") as bar:
            for chunk in _merged(read(), float32):
                yield chunk
                done += len(chunk.last)
                bar.update(len(chunk.last))
        if done != rows:
            raise ValueError(f"{name}: expected the {rows} rows that it declares, got {done}")

    if into is None:
        buffer, lengths = ReplayBuffer(rows if capacity is None else capacity, **options), [rows]
    else:
        buffer, lengths = into, _rehearse(into, chunks("Checking"))
    with naming(name):
        _check_room(buffer, lengths, evict)
    for chunk in chunks("Loading"):
        _write(buffer, chunk)
    with naming(name):
        buffer.check()
    return buffer


def _merged(parts: Iterable[Part], float32: bool) -> Iterator[Part]:
    """Runs of small parts as one. A change of shape or dtype starts a run, so errors name it."""
    run: list[Part] = []
    keys, layout, room = None, None, 0
    for part in parts:
        fields = part.fields
        keys = fields.keys() if keys is None else keys
        if odd := sorted(keys ^ fields.keys()):
            listed = ", ".join(map(quote, odd))
            raise ValueError(
                f"{part.name}: expected the fields of the episodes before it, but only some have "
                f"{listed}. Leave them out with exclude=[{listed}]"
            )
        if float32:
            fields |= {k: v.astype(np.float32) for k, v in fields.items() if v.dtype == np.float64}
        own = {key: (value.shape[1:], value.dtype) for key, value in fields.items()}
        if run and (own != layout or len(part.last) > room):
            yield _joined(run)
            run = []
        if not run:
            layout, room = own, rows_per_chunk(sum(v[:1].nbytes for v in fields.values()))
        run.append(part)
        room -= len(part.last)
    if run:
        yield _joined(run)


def _joined(run: list[Part]) -> Part:
    if len(run) == 1:
        return run[0]
    return Part(
        f"{run[0].name} to {run[-1].name}",
        {key: np.concatenate([part.fields[key] for part in run]) for key in run[0].fields},
        np.concatenate([part.last for part in run]),
        np.concatenate([part.terminal for part in run]),
    )


def _bounds(part: Part) -> list[int]:
    return [0, *(np.flatnonzero(part.last) + 1).tolist()]


def _write(buffer: ReplayBuffer, part: Part) -> None:
    steps = part.fields | {("is_terminal",): part.terminal}
    for key in steps.keys() & buffer._writer.codecs.keys():
        if key[0] == "action":  # A codec may refuse the zeros that stand for no action.
            taken = np.where(part.last, part.last.argmin(), np.arange(len(part.last)))
            steps[key] = steps[key][np.maximum.accumulate(taken)]
    with naming(part.name):
        if buffer.num_envs is None:
            buffer.extend(steps | {("is_first",): np.roll(part.last, 1), ("is_last",): part.last})
        else:
            for start, stop in pairwise(_bounds(part)):
                buffer.add_episode({key: value[start:stop] for key, value in steps.items()})


def _rehearse(buffer: ReplayBuffer, chunks: Iterable[Part]) -> list[int]:
    """Write to a tiny buffer with the same fields. Returns the rows of each write to come."""
    codecs, fields = buffer._writer.codecs, buffer._writer.fields
    size = 1 + max((c.frames for c in codecs.values() if isinstance(c, FrameStack)), default=1)
    double = ReplayBuffer(size, device="cpu", seed=0, codecs=codecs, backend="portable")
    if fields:
        double._writer.allocate(fields, size)
    lengths = []
    for chunk in chunks:
        _write(double, chunk)
        lengths += (
            [len(chunk.last)] if buffer.num_envs is None else np.diff(_bounds(chunk)).tolist()
        )
    double.check()
    return lengths


def _check_room(buffer: ReplayBuffer, lengths: list[int], evict: bool) -> None:
    """Deal the writes to the envs as the buffer will, and see that each ring holds its own."""
    size, backend = buffer._writer.size, buffer._writer.backend
    if buffer.num_envs and max(lengths) > size:
        raise ValueError(f"an episode has {max(lengths)} rows, but one env's ring only {size}")
    if evict:
        return
    empty = [0] * (buffer.num_envs or 1)
    heads, tails = backend.storage.cursors_tensor[:2].tolist() if backend else (empty, empty)
    envs = sorted((head, env) for env, head in enumerate(heads))
    for length in lengths:
        heapq.heapreplace(envs, (envs[0][0] + length, envs[0][1]))
    fullest = max(head - tails[env] for head, env in envs)
    if fullest > size:
        raise ValueError(
            f"its {sum(lengths)} rows need a capacity of {fullest * len(envs)}, but the buffer has "
            f"{buffer.capacity}. Pass evict=True to drop the oldest rows"
        )
