"""For `replay_buffer.py` of weipu-zhang/STORM."""

import os
import pickle
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from .. import buffer
from ..codecs import Quantize
from ..errors import NotEnoughData
from ..mixing import Mixture
from ._shared import DeviceLike, DropIn, fitted

_KEYS = ("obs", "action", "reward", "done")

type Batch = tuple[torch.Tensor, ...]


class ReplayBuffer(DropIn[buffer.ReplayBuffer]):
    """Takes `[H, W, C]` bytes, and returns `[B, T, C, H, W]` floats from 0 to 1.

    Without `store_on_gpu` the frames stay in host memory, from where the GPU gathers them.
    """

    def __init__(
        self,
        obs_shape: Sequence[int],
        num_envs: int,
        max_length: int = int(1e6),
        warmup_length: int = 50000,
        store_on_gpu: bool = False,
        *,
        device: DeviceLike = None,
    ) -> None:
        if len(obs_shape) != 3:
            raise ValueError(f"obs_shape: expected (height, width, channels), got {obs_shape}")
        self._shape, self.store_on_gpu = tuple(map(int, obs_shape)), store_on_gpu
        self.num_envs, self.max_length, self.warmup_length = num_envs, max_length, warmup_length
        self.core = self._new_core(max_length, num_envs, device)
        self.length = 0
        """The stored steps of each env."""
        self._external: buffer.ReplayBuffer | None = None
        self._mixtures: dict[Any, Mixture] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_mixtures": {}}

    def __len__(self) -> int:
        return self.length * self.num_envs

    @property
    def external_buffer_length(self) -> int | None:
        return None if self._external is None else self._external.capacity

    def ready(self) -> bool:
        return len(self) > self.warmup_length

    def append(self, obs: Any, action: Any, reward: Any, termination: Any) -> None:
        self.core.add(self._rows(self.num_envs, obs, action, reward, termination))
        self.length = min(self.length + 1, self.core.capacity // self.num_envs)

    def load_trajectory(self, path: str | os.PathLike[str]) -> None:
        """Demonstrations: a pickled dict of NumPy arrays `obs`, `action`, `reward` and `done`."""
        with open(path, "rb") as file:
            try:
                data = _ArraysOnly(file).load()
            except (pickle.UnpicklingError, EOFError) as error:
                raise ValueError(f"{path}: expected a pickle of NumPy arrays: {error}") from error
        if not isinstance(data, dict) or not data.keys() >= set(_KEYS):
            raise ValueError(f"{path}: expected a dict with the keys {_KEYS}")
        external = self._new_core(len(data["obs"]), None, self.device)
        external.extend(self._rows(len(data["obs"]), *(data[key] for key in _KEYS)))
        self._external, self._mixtures = external, {}

    def sample(
        self, batch_size: int, external_batch_size: int, batch_length: int, to_device: Any = "cuda"
    ) -> Batch:
        """Observations, actions, rewards and terminations, with any demonstrations last.

        As in STORM, `batch_size` is rounded down to a multiple of `num_envs`, and `to_device` is
        not used.
        """
        own = batch_size // self.num_envs * self.num_envs
        if batch_size and not own:
            raise ValueError(f"batch_size: expected at least {self.num_envs}, got {batch_size}")
        if self._external is None or external_batch_size <= 0:
            batch = self.core.sample(own, batch_length, cross_episodes=True)
        else:
            shares = (own, external_batch_size)
            if (shares, self.core) not in self._mixtures:
                self._external = self._external.to(self.device)
                self._mixtures[shares, self.core] = Mixture([self.core, self._external], shares)
            mixture = self._mixtures[shares, self.core]
            batch = mixture.sample(sum(shares), batch_length, cross_episodes=True)
        return tuple([batch[key] for key in _KEYS])

    def sample_external(self, batch_size: int, batch_length: int, to_device: Any = "cuda") -> Batch:
        """Demonstrations alone, with frames as they came."""
        if self._external is None:
            raise NotEnoughData("there are no demonstrations: call load_trajectory first")
        obs, *rest = self.sample(0, batch_size, batch_length)
        return obs.mul_(255).round_().byte().movedim(2, -1), *rest

    def _new_core(self, rows: int, num_envs: int | None, device: DeviceLike) -> buffer.ReplayBuffer:
        host: Any = "auto" if self.store_on_gpu else ["obs"]
        codecs = {"obs": Quantize()}
        return buffer.ReplayBuffer(rows, num_envs=num_envs, device=device, codecs=codecs, host=host)

    def _rows(self, count: int, obs: Any, *rest: Any) -> dict[str, Any]:
        """A frame is turned channels-first once, here, and not in each of its many batches."""
        frames = fitted("obs", obs, (count, *self._shape), np.uint8).swapaxes(1, 3).swapaxes(2, 3)
        rows = {k: fitted(k, v, (count,), np.float32) for k, v in zip(_KEYS[1:], rest, strict=True)}
        return {"obs": frames, **rows, "is_last": np.zeros(count, bool)}


class _ArraysOnly(pickle.Unpickler):
    """Trajectories are downloaded, and a pickle could run any code."""

    _NUMPY = frozenset({"_reconstruct", "_frombuffer", "scalar", "ndarray", "dtype"})

    def find_class(self, module: str, name: str) -> Any:
        of_numpy = module.split(".")[0] == "numpy" and name in self._NUMPY
        if not (
            of_numpy or (module, name) in (("_codecs", "encode"), ("collections", "OrderedDict"))
        ):
            raise pickle.UnpicklingError(f"it asks for {module}.{name}")
        return super().find_class(module, name)
