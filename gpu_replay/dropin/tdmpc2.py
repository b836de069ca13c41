"""For `common/buffer.py` of nicklashansen/tdmpc2."""

from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from ..buffer import ReplayBuffer
from ..reads import Read
from ..runtime.device import Device, present
from ..selectors import PerEpisode
from ..store.storage import fits_on_gpu
from ._shared import DeviceLike

_READS = {
    "obs": Read(("row", "obs")),
    **{key: Read(("row", key), 1) for key in ("action", "reward", "terminated")},
    "task": Read(("row", "task"), 0, 1),
}
_CHUNK_BYTES = 1 << 28


class Buffer:
    """`cfg` has `buffer_size`, `steps`, `batch_size` and `horizon`.

    What the GPU has no room for stays on the host, and batches still arrive on `device`.
    """

    def __init__(self, cfg: Any, *, device: DeviceLike = None) -> None:
        self.cfg, target = cfg, Device(device)
        capacity = min(cfg.buffer_size, cfg.steps)
        home = target.torch if fits_on_gpu([], capacity, target.free()) else "cpu"
        self.core = ReplayBuffer(capacity, device=home, host="auto")
        self.device, self._num_eps = target.torch, 0
        self._keys: list[str] = []

    def __getstate__(self) -> dict[str, Any]:
        """Of `cfg`, only what sampling reads: the loop makes its class at run time."""
        cfg = SimpleNamespace(batch_size=self.cfg.batch_size, horizon=self.cfg.horizon)
        return vars(self) | {"cfg": cfg, "device": str(self.device)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, device=Device(present(state["device"])).torch)

    @property
    def capacity(self) -> int:
        return self.core.capacity

    @property
    def num_eps(self) -> int:
        """The episodes ever added."""
        return self._num_eps

    def add(self, td: TensorDict) -> int:
        """One episode. The action, reward and `terminated` of its first row are never returned."""
        return self.load(td.unsqueeze(0))

    def load(self, td: TensorDict) -> int:
        """Episodes of one length, `[episodes, rows]`. Returns `num_eps`."""
        if td.ndim != 2 or (missing := {"obs", "action", "reward"} - set(td.keys())):
            what = f"batch size {tuple(td.shape)}" if td.ndim != 2 else f"none of {sorted(missing)}"
            raise ValueError(f"expected episodes of rows with obs, action and reward, got {what}")
        td = td.select(*_READS, strict=False)
        nbytes = sum(value.nbytes for value in td.values(True, True))
        last = np.arange(td.shape[1]) == td.shape[1] - 1
        for part in (
            td.split(max(len(td) * _CHUNK_BYTES // max(nbytes, 1), 1)) if td.numel() else ()
        ):
            rows = dict(part.reshape(-1).items())
            rows |= {
                key: rows[key].unsqueeze(-1) for key in ("reward", "terminated") if key in rows
            }
            self.core.extend({"row": rows, "is_last": np.tile(last, len(part))})
            self._keys = list(rows)
        self._num_eps += len(td)
        return self._num_eps

    def sample(self) -> tuple[Any, torch.Tensor, torch.Tensor, torch.Tensor, torch.Tensor | None]:
        """Time-major `obs`, `action`, `reward` and `terminated`, and any `task`."""
        fields = {key: _READS[key] for key in self._keys}
        batch = self.core.sample(
            self.cfg.batch_size,
            self.cfg.horizon + 1,
            fields=fields,
            time_major=True,
            by=PerEpisode(),
        )
        if batch.device != self.device:
            batch = batch.to(self.device)
        reward = batch["reward"]
        terminated = batch["terminated"] if "terminated" in fields else torch.zeros_like(reward)
        task = batch["task"][0] if "task" in fields else None
        return batch["obs"], batch["action"], reward, terminated, task
