"""For a list-of-episodes buffer with `add_episode` and `sample_batch`."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..episodic import EpisodeBuffer
from ..reads import Read
from ..selectors import PerEpisode
from ..store.schema import as_array
from ._shared import DeviceLike, DropIn, Episodes

_FIELDS = {
    "obs": Read("obs", dtype=torch.float32),
    "actions": Read("actions", dtype=torch.float32),
    "rewards": Read("rewards", pad="zero", dtype=torch.float32),
}


class ReplayBuffer(DropIn[EpisodeBuffer]):
    """The newest `capacity` episodes."""

    def __init__(
        self, capacity: int = 10000, seq_len: int = 50, *, device: DeviceLike = None
    ) -> None:
        self.core = EpisodeBuffer(capacity, device=device)
        self.capacity, self.seq_len = capacity, seq_len

    @property
    def episodes(self) -> Sequence[dict[str, np.ndarray]]:
        return Episodes(self.core, lambda _, rows: {key: rows[key] for key in _FIELDS})

    def add_episode(self, obs: Any, actions: Any, rewards: Any) -> None:
        """Each has a row per step. Actions and rewards past the last observation are never used."""
        if not len(obs):
            raise ValueError("'obs': expected an episode of at least one step, got an empty one")
        steps = {}
        for key, value in zip(_FIELDS, (obs, actions, rewards), strict=True):
            array, dtype = as_array((key,), value[: len(obs)])
            if dtype == torch.float64:  # Batches are float32, so store no more than that.
                array = array.float() if torch.is_tensor(array) else array.astype(np.float32)
            steps[key] = array
        self.core.add(steps)

    def sample_batch(self, batch_size: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Float32 `[batch_size, seq_len, ...]`: an episode first, and then a start in it.

        A short episode repeats its last observation and action, with zero reward.
        """
        if not len(self.core):
            raise ValueError("Replay buffer is empty.")
        batch = self.core.sample(
            batch_size, self.seq_len, pad="edge", fields=_FIELDS, by=PerEpisode()
        )
        return batch["obs"], batch["actions"], batch["rewards"]
