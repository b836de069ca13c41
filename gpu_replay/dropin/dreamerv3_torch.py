"""For `make_dataset` of NM512/dreamerv3-torch.

The loop keeps its dict of episodes, from which it saves and logs. A dataset follows that dict on
the device: before each batch it takes in the new rows, and drops the episodes that were erased.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import zip_longest
from operator import is_
from typing import Any, Self

import numpy as np
import torch

from ..buffer import ReplayBuffer
from ..errors import NotEnoughData
from ..runtime.device import present
from ._shared import DeviceLike, DropIn, on_host

type Cache = Mapping[str, Mapping[str, Any]]
"""Each episode's id, and for each key a list or an array with an item per row."""

_GROWTH = 1.3
_LINGERING = 0.05
"""Erased rows that wait behind an older episode may be this share of the others."""


def make_dataset(episodes: Cache, config: Any, *, device: DeviceLike = None) -> "Dataset":
    """`config` has `batch_size` and `batch_length`. Its `device`, if any, is the default one."""
    device = getattr(config, "device", None) if device is None else device
    return Dataset(episodes, config.batch_size, config.batch_length, device)


class Dataset(DropIn[ReplayBuffer]):
    """An endless iterator of batches, which are dicts of `[batch_size, batch_length]` tensors.

    The core's envs serve as lanes. Each has whole episodes in a row, and only its last can grow.
    """

    def __init__(
        self, episodes: Cache, batch_size: int, batch_length: int, device: DeviceLike
    ) -> None:
        self.episodes, self.batch_size, self.batch_length = episodes, batch_size, batch_length
        self._clear(1, device)

    def __getstate__(self) -> dict[str, Any]:
        """The dict has every row, so the device's copy stays out."""
        names = ("episodes", "batch_size", "batch_length")
        return {name: getattr(self, name) for name in names} | {"device": str(self.device)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        arguments: dict[str, Any] = state | {"device": present(state["device"])}
        Dataset.__init__(self, **arguments)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> dict[str, torch.Tensor]:
        # An episode gets its action keys with its second row.
        sizes = {name: n for name, rows in self.episodes.items() if (n := len(rows["reward"])) > 1}
        same = all(map(is_, map(self.episodes.get, self._sources), self._sources.values()))
        if sizes != self._seen or not same:
            try:
                self._follow(sizes)
            except BaseException:  # The next call starts over from the dict.
                self._clear(len(self._lanes), self.device)
                raise
        if not sizes:
            raise NotEnoughData("no episode has a transition yet")
        # Where no lane is long enough, a window is made of several shorter ones.
        length = min(self.batch_length, max(self._rows))
        pieces = -(-self.batch_length // length)
        batch = self.core.sample(self.batch_size * pieces, length, cross_episodes=True)
        data = dict(batch["row"].items())
        if "is_first" in data:
            data["is_first"] = batch["is_first"]
            data["is_first"][:, 0].fill_(True)
        if pieces == 1:
            return data
        joined = {k: v.unflatten(0, (-1, pieces)).flatten(1, 2) for k, v in data.items()}
        return {key: value[:, : self.batch_length].contiguous() for key, value in joined.items()}

    def _clear(self, lanes: int, device: DeviceLike) -> None:
        self.core = ReplayBuffer(lanes, num_envs=lanes, device=device, host="auto")
        self._lanes: list[deque[str]] = [deque() for _ in range(lanes)]
        self._rows = [0] * lanes
        self._taken: dict[str, int] = {}
        """The rows of each episode that the device has,"""
        self._seen: dict[str, int] = {}
        """and that the dict had at the last batch."""
        self._sources: Cache = {}
        """The dict's items then. A running episode that is erased comes back under its id."""

    def _follow(self, sizes: dict[str, int]) -> None:
        taken, lanes = self._taken, len(self._lanes)
        changed = [name for name, size in sizes.items() if taken.get(name) != size]
        if not taken:  # The loop loads its episodes newest first.
            changed.sort()
        changed.sort(key=lambda name: name not in taken)
        steps = {name: max(sizes[name] - taken.get(name, 1), 1) for name in changed}
        self._drop(sizes)
        grown = taken.keys() & steps.keys()
        if not grown <= {lane[-1] for lane in self._lanes if lane}:
            lanes = max(lanes + 1, len(grown))  # More episodes run at once than there are lanes.
        lingering = sum(taken[name] for name in taken.keys() - sizes.keys())
        stale = any(
            sizes[name] < taken[name] or self.episodes[name] is not self._sources.get(name)
            for name in taken.keys() & sizes.keys()
        )
        if lanes > len(self._lanes) or stale or lingering > _LINGERING * sum(sizes.values()):
            self._clear(lanes, self.device)
            steps = dict.fromkeys(sorted(sizes.keys() - steps.keys()), 0) | steps
        jobs = self._assign(steps, sizes)
        if max(self._rows) * lanes > self.core.capacity:
            self.core.resize(int(max(self._rows) * _GROWTH) * lanes)
        for names in zip_longest(*jobs):
            self._write(names, sizes)
        self._seen, self._sources = sizes, {name: self.episodes[name] for name in sizes}

    def _drop(self, sizes: dict[str, int]) -> None:
        """A lane evicts in order, so an erased episode waits for older ones that were spared."""
        counts = [0] * len(self._lanes)
        for i, lane in enumerate(self._lanes):
            while lane and lane[0] not in sizes:
                counts[i] += self._taken.pop(lane.popleft())
            self._rows[i] -= counts[i]
        if any(counts):
            self.core.evict(counts)

    def _assign(self, steps: dict[str, int], sizes: dict[str, int]) -> list[list[str]]:
        """The episodes to write, by lane. `steps` has those that each took since the last batch.

        Envs step together, so a new episode follows in the lane that took the fewest.
        """
        jobs: list[list[str]] = [[] for _ in self._lanes]
        homes = {lane[-1]: i for i, lane in enumerate(self._lanes) if lane}
        busy = [0] * len(jobs)
        for name, count in steps.items():
            lane = homes.get(name)
            if lane is None:
                lane = min(range(len(jobs)), key=lambda i: (busy[i], self._rows[i]))
                self._lanes[lane].append(name)
            jobs[lane].append(name)
            self._rows[lane] += sizes[name] - self._taken.get(name, 0)
            busy[lane] += count
        return jobs

    def _write(self, names: Sequence[str | None], sizes: dict[str, int]) -> None:
        """The new rows of up to one episode per lane. Lanes with equally many share a write."""
        parts = {name: self._new_rows(name, sizes[name]) for name in names if name is not None}
        for count in {len(first) for _, first in parts.values()}:
            mask = [name in parts and len(parts[name][1]) == count for name in names]
            model = parts[names[mask.index(True)] or ""]
            lanes = [parts[n or ""] if on else model for n, on in zip(names, mask, strict=True)]
            for name, (rows, _) in zip(names, lanes, strict=True):
                if odd := rows.keys() ^ model[0].keys():
                    raise ValueError(
                        f"episode {name} differs from others in the keys {sorted(odd)}"
                    )
            steps = {key: np.stack([rows[key] for rows, _ in lanes]) for key in model[0]}
            self.core.extend({"row": steps, "is_first": np.stack([x for _, x in lanes])}, mask=mask)
        self._taken |= {name: sizes[name] for name in parts}

    def _new_rows(self, name: str, size: int) -> tuple[dict[str, np.ndarray], np.ndarray]:
        start, episode = self._taken.get(name, 0), self.episodes[name]
        rows = {k: on_host(k, v[start:size]) for k, v in episode.items() if "log_" not in k}
        rows["reward"] = rows["reward"].astype(np.float32)
        first = np.arange(start, size) == 0
        return rows, first | rows["is_first"].astype(bool) if "is_first" in rows else first
