"""D4RL's HDF5 files: one array per quantity, with an entry per step."""

import math
import warnings
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from ...buffer import ReplayBuffer
from ...errors import Key, integer, quote
from ...extras import require
from ..progress import progress
from .common import (
    REWARD,
    Choice,
    Location,
    Part,
    column,
    field_key,
    flag,
    leaves,
    load,
    naming,
    rows_per_chunk,
)

_RENAMES = {"observations": "obs", "actions": "action", "rewards": "reward"}
_STRUCTURE = ("next_observations", "terminals", "timeouts")
_IGNORED = ("metadata", "virtual")


def load_d4rl(
    path: Location,
    *,
    max_episode_steps: int | None = None,
    keys: Collection[Any] | None = None,
    exclude: Collection[Any] = (),
    **options: Any,
) -> ReplayBuffer:
    """Load an HDF5 file. The package lists the other keywords.

    Without `next_observations`, an episode's final observation is unknown. A terminal step then
    leads to a copy of its own observation. Any other episode ends at its last known observation,
    and a warning counts the steps that this leaves out.

    Args:
        max_episode_steps: The env's time limit. A file that has neither `timeouts` nor
            `next_observations` needs it.
    """
    h5py, choose, path = require("h5py", "hdf5"), Choice(keys, exclude), Path(path).expanduser()
    limit = None if max_episode_steps is None else integer("max_episode_steps", max_episode_steps)
    with naming(path):
        file = h5py.File(path, "r")
    with file:
        with naming(path):
            steps = _Steps(path, file, choose, limit)
        return load(path, steps.count, steps.parts, **options)


class _Steps:
    """The arrays of an open file, and where its episodes end."""

    def __init__(self, path: Path, file: Any, choose: Choice, limit: int | None) -> None:
        self.path, self.limit = path, limit
        if missing := [name for name in (*_RENAMES, "terminals") if name not in file]:
            raise ValueError(f"expected {missing} among its arrays, got {list(file)}")
        if limit is None and "timeouts" not in file and "next_observations" not in file:
            raise ValueError(
                "it has neither 'timeouts' nor 'next_observations', so nothing shows where time "
                "ran out. Pass the env's limit as max_episode_steps=, 1000 for D4RL's locomotion"
            )
        self.total = len(file["rewards"])
        arrays = leaves({name: file[name] for name in file if name not in _IGNORED})
        for key, array in list(arrays.items()):
            if not array.shape or array.shape[0] != self.total:
                if key[0] in _RENAMES or key[0] in _STRUCTURE:
                    raise ValueError(
                        f"{quote(key)}: expected {self.total} steps like 'rewards', "
                        f"got shape {array.shape}"
                    )
                del arrays[key]
        self.flags = {name: file[name] for name in ("terminals", "timeouts") if name in file}
        self.fields = choose(
            {field_key(k, _RENAMES): a for k, a in arrays.items() if k[0] not in _STRUCTURE}
        )
        self.following: dict[Key, Any] = {}
        """The next observations, by field."""
        self.pairs = []
        """Both arrays of each observation. Even one that is left out shows where episodes end."""
        for key, array in arrays.items():
            if key[0] == "observations" and "next_observations" in file:
                other = ("next_observations", *key[1:])
                if other not in arrays or arrays[other].shape != array.shape:
                    raise ValueError(f"{quote(other)}: expected an array of shape {array.shape}")
                self.following[field_key(key, _RENAMES)] = arrays[other]
                self.pairs += [(array, arrays[other])] * (array.dtype.kind in "biuf")
        held = [*self.fields.values(), *(array for pair in self.pairs for array in pair)]
        self.chunk = rows_per_chunk(sum(a.dtype.itemsize * math.prod(a.shape[1:]) for a in held))

    def _flag(self, name: str, start: int, stop: int) -> np.ndarray:
        return flag(name, self.flags[name][start:stop], stop - start)

    @cached_property
    def _scan(self) -> tuple[np.ndarray, int]:
        """The bounds of the episodes among the steps, and the number of terminal steps."""
        found, terminals = [np.array([0, self.total])], 0
        with naming(self.path), progress("Scanning", self.total, "steps") as bar:
            for start in range(0, self.total, self.chunk):
                stop = min(start + self.chunk, self.total)
                ends = self._flag("terminals", start, stop)
                terminals += int(ends.sum())
                if "timeouts" in self.flags:
                    ends = ends | self._flag("timeouts", start, stop)
                for observations, following in self.pairs:
                    seen = observations[start + 1 : stop + 1]
                    ends[: len(seen)] |= _differ(seen, following[start : start + len(seen)])
                found.append(np.flatnonzero(ends) + start + 1)
                bar.update(stop - start)
        bounds = np.unique(np.concatenate(found))
        if self.limit is not None:
            long = np.flatnonzero(np.diff(bounds) > self.limit)
            cuts = [np.arange(bounds[i], bounds[i + 1], self.limit) for i in long]
            bounds = np.unique(np.concatenate([bounds, *cuts]))
        return bounds, terminals

    def count(self) -> int:
        bounds, terminals = self._scan
        episodes = len(bounds) - 1
        if self.following:
            return self.total + episodes
        if episodes > terminals:
            warnings.warn(
                f"{self.path}: it has no 'next_observations', so the last step of each episode "
                f"that did not terminate is no transition: {episodes - terminals} of {self.total}",
                stacklevel=4,
            )
        return self.total + terminals

    def parts(self) -> Iterator[Part]:
        bounds, first = self._scan[0], 0
        while first < len(bounds) - 1:
            reach = int(np.searchsorted(bounds, bounds[first] + self.chunk, "right")) - 1
            reach = max(reach, first + 1)
            with naming(self.path):
                yield self._part(bounds[first], bounds[first + 1 : reach + 1] - bounds[first])
            first = reach

    def _part(self, start: int, stops: np.ndarray) -> Part:
        """The episodes that begin at step `start`, and end so many steps after it."""
        steps = int(stops[-1])
        span = slice(start, start + steps)
        terminal = self._flag("terminals", span.start, span.stop)
        closed = terminal[stops - 1] | bool(self.following)
        at = stops[closed]  # These episodes get a row for their final observation.
        last = np.zeros(steps + len(at), bool)
        last[stops - 1 + closed.cumsum()] = True

        def on_arrival(values: np.ndarray) -> np.ndarray:
            rows = np.insert(values, at, 0, 0)
            rows[last] = 0
            return np.roll(rows, 1, 0)

        fields: dict[Key, np.ndarray] = {}
        for key, array in self.fields.items():
            values = column(key, array[span], steps)
            if key == REWARD:
                fields[key] = on_arrival(values)
            elif key[0] == "obs":
                source = self.following[key][span] if self.following else values
                values = values.astype(np.result_type(values, source), copy=False)
                fields[key] = np.insert(values, at, source[at - 1], 0)
            else:
                fields[key] = np.insert(values, at, 0, 0)
        return Part(str(self.path), fields, last, on_arrival(terminal))


def _differ(these: np.ndarray, those: np.ndarray) -> np.ndarray:
    """For each row, whether the two differ. If only one has been narrowed, that is no change."""
    if these.dtype != those.dtype and these.dtype.kind == those.dtype.kind == "f":
        narrow = min(these.dtype, those.dtype, key=lambda dtype: dtype.itemsize)
        these, those = these.astype(narrow), those.astype(narrow)
    unequal = (these != those) & ((these == these) | (those == those))
    return unequal.any(tuple(range(1, unequal.ndim)))
