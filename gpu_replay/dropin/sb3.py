"""For Stable-Baselines3: `SAC(..., replay_buffer_class=ReplayBuffer)`, and likewise TD3 and DQN."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from stable_baselines3.common import buffers
from stable_baselines3.common.type_aliases import DictReplayBufferSamples, ReplayBufferSamples
from stable_baselines3.common.utils import get_device
from stable_baselines3.common.vec_env import VecNormalize

from .. import buffer
from ._shared import DropIn, fitted


class _EndMarks:
    """With `optimize_memory_usage`, SB3 marks a step as done before it resets the envs.

    The buffer sees a reset by itself, and that step was no termination.
    """

    def __setitem__(self, position: int, done: bool) -> None:
        """Nothing to store."""


class ReplayBuffer(DropIn[buffer.ReplayBuffer], buffers.ReplayBuffer):
    """Stores each observation once, timeouts or not. It takes Dict observations too.

    `n_steps` and `gamma` come through `replay_buffer_kwargs`.
    """

    dones: Any = _EndMarks()

    def __init__(
        self,
        buffer_size: int,
        observation_space: spaces.Space[Any],
        action_space: spaces.Space[Any],
        device: torch.device | str = "auto",
        n_envs: int = 1,
        optimize_memory_usage: bool = False,
        handle_timeout_termination: bool = True,
        n_steps: int = 1,
        gamma: float = 0.99,
    ) -> None:
        size = max(buffer_size // n_envs, 1)
        self.core = buffer.ReplayBuffer(
            (size + 1) * n_envs, num_envs=n_envs, device=get_device(device), host="auto"
        )
        buffers.BaseBuffer.__init__(self, size, observation_space, action_space, device, n_envs)
        self.optimize_memory_usage = optimize_memory_usage
        self.handle_timeout_termination = handle_timeout_termination
        self.n_steps, self.gamma = n_steps, gamma

    def add(
        self,
        obs: Any,
        next_obs: Any,
        action: np.ndarray,
        reward: np.ndarray,
        done: np.ndarray,
        infos: list[dict[str, Any]],
    ) -> None:
        envs = self.n_envs
        terminated = done = fitted("done", done, (envs,), bool)
        if self.handle_timeout_termination:
            if len(infos) != envs:
                raise ValueError(f"infos: expected one for each of {envs} envs, got {len(infos)}")
            timeouts = [info.get("TimeLimit.truncated", False) for info in infos]
            terminated = done & ~np.array(timeouts, bool) if any(timeouts) else done
        arrival = {
            "obs": self._observation("next_obs", next_obs),
            "reward": fitted("reward", reward, (envs,), np.float32)[:, None],
            "done": terminated.astype(np.float32)[:, None],
            "terminated": terminated,
            "truncated": done,
        }
        shape, dtype = (envs, self.action_dim), self._maybe_cast_dtype(self.action_space.dtype)
        action = fitted("action", action.reshape(shape), shape, dtype)
        self.core.add_transition(
            {"obs": self._observation("obs", obs), "action": action, "next": arrival}
        )
        self.pos = (self.pos + 1) % self.buffer_size
        self.full = self.full or self.pos == 0

    def reset(self) -> None:
        self.core.evict(self.buffer_size + 1)
        super().reset()

    def sample(self, batch_size: int, env: VecNormalize | None = None) -> Any:
        """With a `VecNormalize`, the batch makes a trip to its statistics on the host."""
        batch = self.core.sample_transitions(batch_size, n_step=self.n_steps, gamma=self.gamma)
        arrival = batch["next"]
        obs, next_obs, rewards = batch["obs"], arrival["obs"], arrival["reward"]
        kind: Any = ReplayBufferSamples
        if isinstance(self.obs_shape, dict):
            kind, obs, next_obs = DictReplayBufferSamples, dict(obs.items()), dict(next_obs.items())
        if env is not None:
            obs, next_obs = (self._through(self._normalize_obs, x, env) for x in (obs, next_obs))
            rewards = self._through(self._normalize_reward, rewards, env)
        discounts = (batch["bootstrap"].unsqueeze(1),) if self.n_steps > 1 else ()
        return kind(obs, batch["action"], next_obs, arrival["done"], rewards, *discounts)

    def _observation(self, name: str, obs: Any) -> Any:
        space: Any = self.observation_space
        if not isinstance(self.obs_shape, dict):
            return fitted(name, obs, (self.n_envs, *self.obs_shape), space.dtype)
        return {
            key: fitted(f"{name}.{key}", obs[key], (self.n_envs, *shape), space[key].dtype)
            for key, shape in self.obs_shape.items()
        }

    def _through(self, normalize: Any, value: Any, env: VecNormalize) -> Any:
        if isinstance(value, dict):
            arrays = normalize({key: x.cpu().numpy() for key, x in value.items()}, env)
            return {key: self.to_torch(array, copy=False) for key, array in arrays.items()}
        return self.to_torch(normalize(value.cpu().numpy(), env), copy=False)
