"""EpisodeBuffer: a buffer whose capacity counts whole episodes."""

import copy
from collections import deque
from collections.abc import Mapping
from itertools import islice
from typing import Any, Self

import numpy as np
import torch
from tensordict import TensorDict

from .buffer import ReplayBuffer
from .errors import integer
from .runtime import dtypes
from .sampling.recipes import Arguments, Request
from .source import Source
from .store.schema import as_array, as_key


class EpisodeBuffer(Source):
    """Keeps the newest `max_episodes` episodes, or all if that is None, in storage that grows.

    Attributes:
        rows: The ReplayBuffer that holds them. Use it to `read` and `update`, but not to add.
        lengths: The rows of each episode, oldest first.
        longest: The most rows that an episode has had.
    """

    def __init__(
        self,
        max_episodes: int | None,
        *,
        device: torch.device | str | int | None = None,
        seed: int | None = None,
    ) -> None:
        limit = None if max_episodes is None else integer("max_episodes", max_episodes)
        self.rows = ReplayBuffer(1, device=device, seed=seed, host="auto")
        self.lengths: deque[int] = deque(maxlen=limit)
        self.longest = self._head = self._tail = 0

    def __len__(self) -> int:
        """The number of episodes."""
        return len(self.lengths)

    @property
    def device(self) -> torch.device:
        return self.rows.device

    def to(self, device: torch.device | str | int) -> Self:
        """A copy on `device`. If it is there already, itself."""
        if (rows := self.rows.to(device)) is self.rows:
            return self
        moved = copy.copy(self)
        moved.rows, moved.lengths = rows, self.lengths.copy()
        return moved

    def add(self, steps: Mapping[str, Any], constants: Mapping[str, Any] | None = None) -> None:
        """Append an episode: a flat dict of arrays, with a row for each observation.

        `constants`, such as a goal, hold for the whole episode. They are stored with every row, so
        any window can read them. A field widens to a later episode's dtype, as in `np.stack`.
        """
        arrays = {key: as_array(as_key(key), value)[0] for key, value in steps.items()}
        count = max((len(array) if array.ndim else 1 for array in arrays.values()), default=0)
        for key, value in (constants or {}).items():
            array = as_array(as_key(key), value)[0]
            spread = torch.broadcast_to if isinstance(array, torch.Tensor) else np.broadcast_to
            arrays[key] = spread(array, (count, *array.shape))
        if count:
            self._make_room(count, self._wider(arrays))
            self.rows.add_episode(arrays)
        if len(self.lengths) == self.lengths.maxlen:
            self.rows.evict(self.lengths[0])
            self._tail += self.lengths[0]
        self.lengths.append(count)
        self.longest, self._head = max(self.longest, count), self._head + count

    def episode(self, index: int) -> TensorDict | None:
        """A copy of one episode, counted from the oldest. None if it has no rows."""
        index = range(len(self))[index]
        start = self._tail + sum(islice(self.lengths, index))
        return self.rows.read([start], self.lengths[index])[0] if self.lengths[index] else None

    def _make_room(self, count: int, wider: dict[str, torch.dtype]) -> None:
        """The oldest episode leaves only once the new one is in, so a bad one costs nothing."""
        needed, capacity = self._head - self._tail + count, self.rows.capacity
        if needed > capacity:
            capacity = 2 * needed
            if self.lengths.maxlen:
                capacity = min(capacity, (self.lengths.maxlen + 1) * max(self.longest, count))
        if wider or capacity != self.rows.capacity:
            self.rows.resize(capacity, dtypes=wider)

    def _wider(self, arrays: Mapping[str, Any]) -> dict[str, torch.dtype]:
        fields, wider = self.rows._writer.fields, {}
        shapes = {key: array.shape[1:] for key, array in arrays.items()}
        if any(shapes.get(key) != field.shape for (key,), field in fields.items()):
            return {}  # The write will be refused.
        for (key,), field in fields.items():
            pair = field.dtype, as_array(field.key, arrays[key])[1]
            if key != "reward" and pair[0] != pair[1]:
                both = np.result_type(*(dtypes.NUMPY.get(dtype, np.float32) for dtype in pair))
                if dtypes.TORCH[both] != field.dtype:
                    wider[key] = dtypes.TORCH[both]
        return wider

    def _sample(
        self, request: Request, batch_size: int, arguments: Arguments, out: Any
    ) -> TensorDict:
        return self.rows._sample(request, batch_size, arguments, out)
