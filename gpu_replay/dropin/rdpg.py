"""For `replay_buffer.py` of little-nem/dynamic_randomization."""

import copy
import random
from collections import deque
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from ..episodic import EpisodeBuffer
from ..errors import NotEnoughData
from ..reads import Read
from ._shared import DeviceLike, DropIn, Episodes, on_host

_STEP = ("actions", "states", "rewards", "achieved_goals", "terminal")


class SamplingSizeError(Exception):
    """A batch needs more episodes than the buffer has."""


class Episode:
    """A rollout on the host. A step holds an action and the observation that it led to."""

    def __init__(self, goal: Any, env: Any, max_history_timesteps: int) -> None:
        self._constants = copy.deepcopy({"goal": goal, "env": env})
        self._history_length = max_history_timesteps
        self._steps: dict[str, list[Any]] = {key: [] for key in _STEP}

    def add_step(
        self, action: Any, obs: Any, reward: Any, achieved_goal: Any, terminal: Any = False
    ) -> None:
        action, obs = on_host("action", action), on_host("obs", obs)
        for key, value in (("actions", action), ("states", obs)):
            shape = (self._steps[key] or [value.reshape(-1)])[0].shape
            if value.shape != shape:
                raise ValueError(f"{key!r}: expected shape {shape}, got {value.shape}")
        for key, value in zip(_STEP, (action, obs, reward, achieved_goal, terminal), strict=True):
            self._steps[key].append(copy.deepcopy(value))

    def get_history(self, t: int = -1) -> Any:
        """The `(action, obs)` of the steps before step `t`, after zeros. -1 is after the newest."""
        actions, states = self.get_actions(), self.get_states()
        end = len(actions) if t == -1 else t
        if not 0 <= end <= len(actions):
            raise IndexError(f"t: expected -1 or a step from 0 to {len(actions)}, got {t}")
        if not actions:
            return []
        history = np.zeros((self._history_length, len(actions[0]) + len(states[0])))
        if count := min(end, self._history_length):
            history[-count:] = np.hstack([actions[end - count : end], states[end - count : end]])
        return history

    def get_goal(self) -> Any:
        return self._constants["goal"]

    def get_env(self) -> Any:
        return self._constants["env"]

    def get_actions(self) -> list[np.ndarray]:
        return self._steps["actions"]

    def get_states(self) -> list[np.ndarray]:
        return self._steps["states"]

    def get_rewards(self) -> list[Any]:
        return self._steps["rewards"]

    def get_achieved_goals(self) -> list[Any]:
        return self._steps["achieved_goals"]

    def get_terminal(self) -> list[Any]:
        return self._steps["terminal"]


class ReplayBuffer(DropIn[EpisodeBuffer]):
    """The newest `buffer_size` episodes."""

    def __init__(
        self, buffer_size: int, random_seed: Any = 0, *, device: DeviceLike = None
    ) -> None:
        self._random = random.Random(random_seed)
        seed = random.Random(random_seed).getrandbits(63)
        self.core = EpisodeBuffer(buffer_size, device=device, seed=seed)
        self._shells: deque[Episode] = deque(maxlen=self.core.lengths.maxlen)
        """Each episode without the steps that the device holds."""
        self._stored: list[str] = []

    def size(self) -> int:
        return len(self.core)

    def add(self, episode: Episode) -> None:
        steps, constants = _numeric(episode._steps), _numeric(episode._constants)
        shell = Episode(episode.get_goal(), episode.get_env(), episode._history_length)
        shell._steps |= copy.deepcopy({k: v for k, v in episode._steps.items() if k not in steps})
        self.core.add(steps, constants)
        self._shells.append(shell)
        if episode.get_states():
            self._stored = [*steps, *constants]

    def sample_batch(self, batch_size: int) -> list[Episode]:
        """Copies of distinct episodes, on the host."""
        if batch_size > self.size():
            raise SamplingSizeError(f"expected at most {self.size()} episodes, got {batch_size}")
        episodes = Episodes(self.core, self._episode)
        return [episodes[i] for i in self._random.sample(range(self.size()), batch_size)]

    def sample_padded(self, batch_size: int) -> TensorDict:
        """Distinct episodes on the device, padded with zeros to the longest that there has been.

        `actions`, `states`, `rewards`, `achieved_goals`, `terminal` and `valid` lead with `[B, T]`,
        and `goal` and `env` with `[B]`. `history[:, t]` is `get_history(t + 1)`.
        """
        if not self._stored:
            raise SamplingSizeError("the buffer has no steps")
        fields: dict[Any, Read] = {
            key: Read(key, 0, None if key in _STEP else 1) for key in self._stored
        }
        depth = self._shells[-1]._history_length
        fields |= {("history", key): Read(key, stack=depth) for key in ("actions", "states")}
        try:
            batch = self.core.sample_episodes(
                batch_size, self.core.longest, replace=False, fields=fields
            )
        except NotEnoughData as error:
            raise SamplingSizeError(str(error)) from error
        parts = batch.pop("history")
        batch["history"] = torch.cat([parts["actions"], parts["states"]], -1)
        return batch.update({k: batch[k].squeeze(1) for k in self._stored if k not in _STEP})

    def _episode(self, index: int, rows: dict[str, np.ndarray]) -> Episode:
        episode = copy.deepcopy(self._shells[index])
        for key in rows.keys() & _STEP:
            episode._steps[key] = rows[key].tolist() if key == "terminal" else list(rows[key])
        return episode


def _numeric(values: dict[str, Any]) -> dict[str, np.ndarray]:
    """Those that make an array of numbers. A goal of None or a dict of parameters does not."""
    arrays = {}
    for key, value in values.items():
        try:
            arrays[key] = on_host(key, value)
        except ValueError:
            continue
    return arrays
