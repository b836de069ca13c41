"""For `memory.py` of Kaixhin/PlaNet, and the Dreamer ports built on it."""

from typing import Any

import numpy as np
import torch

from ..buffer import ReplayBuffer
from ..codecs import Quantize
from ._shared import DeviceLike, DropIn, fitted

_KEYS = ("observation", "action", "reward", "nonterminal")


class ExperienceReplay(DropIn[ReplayBuffer]):
    """A ring of `size` steps. `steps` and `episodes` count for life."""

    def __init__(
        self,
        size: int,
        symbolic_env: bool,
        observation_size: Any,
        action_size: int,
        bit_depth: int,
        device: DeviceLike,
    ) -> None:
        codecs = {} if symbolic_env else {"observation": Quantize(-0.5, 0.5, bit_depth, noise=True)}
        self.core = ReplayBuffer(size, device=device, codecs=codecs, host="auto")
        # Plain Python numbers, since torch.load refuses NumPy's by default.
        self.size, self.bit_depth = self.core.capacity, int(bit_depth)
        self.symbolic_env, self.steps, self.episodes = bool(symbolic_env), 0, 0
        self._observation_shape = (int(observation_size),) if symbolic_env else (3, 64, 64)
        self._action_shape = (int(action_size),)

    @property
    def idx(self) -> int:
        return self.steps % self.size

    @property
    def full(self) -> bool:
        return self.steps >= self.size

    def append(self, observation: Any, action: Any, reward: Any, done: Any) -> None:
        """Pixels are floats from -0.5 to 0.5."""
        done = bool(done)
        row = {
            "observation": fitted("observation", observation, self._observation_shape, np.float32),
            "action": fitted("action", action, self._action_shape, np.float32),
            "reward": fitted("reward", reward, (), np.float32),
            "nonterminal": np.array([not done], np.float32),
            "is_last": done,
        }
        self.core.add(row)
        self.steps, self.episodes = self.steps + 1, self.episodes + done

    def sample(self, n: int, L: int) -> list[torch.Tensor]:
        """Observations, actions, rewards and nonterminals, as `[L, n, ...]`, across episodes."""
        batch = self.core.sample(n, L, cross_episodes=True, time_major=True)
        return [batch[key] for key in _KEYS]


torch.serialization.add_safe_globals([ExperienceReplay])
