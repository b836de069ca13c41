"""For `buffer.py` of NM512/r2dreamer."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from ..buffer import ReplayBuffer
from ..errors import integer
from ..reads import Read
from ..selectors import PerEpisode
from ._shared import DropIn


class Buffer(DropIn[ReplayBuffer]):
    """`config` has `device`, `storage_device`, `batch_size`, `batch_length` and `max_size`."""

    def __init__(self, config: Any) -> None:
        self.core = ReplayBuffer(1, device=config.device)  # The first write brings the envs.
        self.storage_device = torch.device(config.storage_device)
        self.batch_size, self.batch_length = int(config.batch_size), int(config.batch_length)
        self.num_eps = 0
        self._max_size, self._added = integer("max_size", float(config.max_size), 1, 2**62), 0
        self._episode: torch.Tensor | None = None
        self._logs: dict[str, tuple[torch.Size, torch.dtype]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_episode": None}

    def count(self) -> int:
        """The stored steps of all envs."""
        return min(self._added, self.core.capacity)

    def add_transition(self, data: TensorDict) -> None:
        """One step per env. No window spans a change of an env's `episode`.

        Envs report `log_` keys when they please. Those of the first step are kept, or else zero.
        """
        core, envs, row, logs = self.core, len(data), dict(data.items()), self._logs
        logged = {key: row.pop(key) for key in list(row) if key.startswith("log_")}
        if not self._added:
            logs = {key: (value.shape, value.dtype) for key, value in logged.items()}
            host: Any = ["row"] if self.storage_device.type == "cpu" else "auto"
            capacity = -(-self._max_size // envs) * envs
            core = ReplayBuffer(capacity, num_envs=envs, device=core.device, host=host)
        episode, before = data["episode"], self._episode
        first: Any = np.ones(envs, bool)
        if before is not None and before.shape == episode.shape:
            first = episode != before.to(episode.device)
        for key, (shape, dtype) in logs.items():
            row[key] = logged[key] if key in logged else episode.new_zeros(shape, dtype=dtype)
        core.add({"row": row, "is_first": first})
        self.core, self._logs, self._episode = core, logs, episode.clone()
        self._added += envs

    def sample(self) -> tuple[TensorDict, list[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]:
        """Steps with the actions that led to them, their index, and the latents before them."""
        fields = {
            "data": Read("row", 1),
            ("data", "action"): Read(("row", "action"), 0, self.batch_length),
            "stoch": Read(("row", "stoch"), 0, 1),
            "deter": Read(("row", "deter"), 0, 1),
        }
        batch = self.core.sample(
            self.batch_size, self.batch_length + 1, fields=fields, by=PerEpisode()
        )
        ids, envs = batch["id"][:, 1:], self.core.num_envs or 1
        initial = batch["stoch"].squeeze(1), batch["deter"].squeeze(1)
        return batch["data"], [ids // envs, ids % envs], initial

    def update(
        self, index: Sequence[torch.Tensor], stoch: torch.Tensor, deter: torch.Tensor
    ) -> None:
        """Write fresh latents back. Steps that were evicted meanwhile are skipped."""
        ids = index[1].add(index[0], alpha=self.core.num_envs or 1)
        self.core.update(ids, {"row": {"stoch": stoch, "deter": deter}})
