"""For `memory.py` of Kaixhin/EC."""

from collections.abc import Sequence
from typing import Any, Self

import numpy as np
import torch

from ..buffer import ReplayBuffer
from ..codecs import Quantize
from ..reads import Read
from ._shared import DeviceLike, DropIn, fitted

_RETURNS = {key: Read(key, 0, 1) for key in ("observation", "action", "return")}
_REWARDS = _RETURNS | {"then": Read("observation", 1), "nonterminal": Read("nonterminal", 0, 1)}


class ExperienceReplay(DropIn[ReplayBuffer]):
    """A ring of `size` steps. Observations are floats from 0 to 1, or uint8."""

    def __init__(self, size: int, observation_shape: Sequence[int], device: DeviceLike) -> None:
        codecs = {"observation": Quantize()}
        self.core = ReplayBuffer(size, device=device, codecs=codecs, host="auto")
        self.size, self.steps, self.current_idx = self.core.capacity, 0, 0
        self._shape = tuple(map(int, observation_shape))

    @property
    def idx(self) -> int:
        return self.steps % self.size

    @property
    def full(self) -> bool:
        return self.steps >= self.size

    def append(self, observation: Any, action: Any, reward: Any, done: Any) -> None:
        self.core.add(self._rows((), observation, action, reward, np.bool_(bool(done))))
        self.steps += 1

    def append_batch(self, observations: Any, actions: Any, returns: Any) -> None:
        """One whole episode: its last step is terminal."""
        count = len(returns)
        done = np.arange(count) == count - 1
        self.core.extend(self._rows((count,), observations, actions, returns, done))
        self.steps += count

    def sample_returns(self, n: int) -> tuple[torch.Tensor, ...]:
        """Observations, actions and returns."""
        return self._sample(n, 1, _RETURNS)

    def sample_rewards(self, n: int) -> tuple[torch.Tensor, ...]:
        """Observations, actions, rewards, next observations and nonterminals."""
        return self._sample(n, 2, _REWARDS)

    def __iter__(self) -> Self:
        """Over the stored observations, oldest first."""
        self.current_idx = 0
        return self

    def __next__(self) -> torch.Tensor:
        row = max(self.steps - self.size, 0) + self.current_idx
        if row >= self.steps:
            raise StopIteration
        self.current_idx += 1
        return self.core.read([row], 1, fields=["observation"])["observation"][0, 0]

    def _sample(self, n: int, length: int, fields: dict[str, Read]) -> tuple[torch.Tensor, ...]:
        batch = self.core.sample(n, length, cross_episodes=True, fields=fields)
        return tuple([batch[key].squeeze(1) for key in fields])

    def _rows(
        self, lead: tuple[int, ...], observation: Any, action: Any, value: Any, done: Any
    ) -> dict[str, Any]:
        dtype = getattr(observation, "dtype", None)
        pixels = np.uint8 if str(dtype).endswith("uint8") else np.float32
        return {
            "observation": fitted("observation", observation, lead + self._shape, pixels),
            "action": fitted("action", action, lead, np.int64),
            "return": fitted("return", value, lead, np.float32),
            "nonterminal": (~done).astype(np.float32),
            "is_last": done,
        }
