"""For `datasets/buffer.py` of jannerm/diffuser.

Its callers edit the fields in place and read them in forked workers, so they are NumPy arrays.
"""

from collections.abc import ItemsView, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from tensordict import TensorDict

from .. import buffer
from ..errors import NotEnoughData, integer
from ..runtime.device import Device, present
from ._shared import DeviceLike, DropIn, fitted, on_host


class ReplayBuffer:
    """Zero-padded float32 `[episodes, max_path_length, dim]` arrays, by key and by attribute."""

    def __init__(
        self,
        max_n_episodes: int,
        max_path_length: int,
        termination_penalty: float | None,
        *,
        device: DeviceLike = None,
    ) -> None:
        self._dict: dict[str, Any] = {"path_lengths": np.zeros(max_n_episodes, np.int32)}
        self._count, self._device = 0, None if device is None else str(Device(device).torch)
        self.max_n_episodes, self.max_path_length = max_n_episodes, max_path_length
        self.termination_penalty = termination_penalty

    def __repr__(self) -> str:
        lines = [f" {key}: {value.shape}" for key, value in self.items()]
        return "\n".join(["[ datasets/buffer ] Fields:", *lines])

    def __getitem__(self, key: str) -> Any:
        return self._dict[key]

    def __setitem__(self, key: str, val: Any) -> None:
        self._dict[key] = val

    def __getattr__(self, name: str) -> Any:
        try:
            return vars(self)["_dict"][name]
        except KeyError:
            raise AttributeError(f"the buffer has no field or attribute {name!r}") from None

    def __setattr__(self, name: str, value: Any) -> None:
        fields = vars(self).get("_dict", {})
        (fields if name in fields else vars(self))[name] = value

    @property
    def n_episodes(self) -> int:
        return self._count

    @property
    def n_steps(self) -> int:
        return int(self["path_lengths"].sum())

    def items(self) -> ItemsView[str, Any]:
        return {key: value for key, value in self._dict.items() if key != "path_lengths"}.items()

    def add_path(self, path: Mapping[str, Any]) -> None:
        if self._count >= len(self["path_lengths"]):
            raise IndexError(
                f"the buffer is full at {self._count} episodes: raise max_n_episodes, and add "
                "every path before finalize"
            )
        arrays = self._checked(path)
        if self.termination_penalty is not None and arrays["terminals"].any():
            terminal = arrays["terminals"].any(1)
            if "timeouts" in arrays and arrays["timeouts"][~terminal].any():
                raise ValueError("'timeouts': expected none before a terminal step ends the path")
            arrays["rewards"] = arrays["rewards"].copy()
            arrays["rewards"][-1] += self.termination_penalty
        room = (self.max_n_episodes, self.max_path_length)
        new = [key for key in arrays if key not in self._dict]
        self._dict |= {key: np.zeros((*room, arrays[key].shape[1]), np.float32) for key in new}
        for key, array in arrays.items():
            self[key][self._count, : len(array)] = array
        self["path_lengths"][self._count] = len(arrays["observations"])
        self.keys = getattr(self, "keys", list(arrays))
        self._count += 1

    def truncate_path(self, path_ind: int, step: int) -> None:
        self["path_lengths"][path_ind] = min(
            integer("step", step, 0), self["path_lengths"][path_ind]
        )

    def finalize(self) -> None:
        """Drop the room for further episodes."""
        for key in [*getattr(self, "keys", []), "path_lengths"]:
            self[key] = self[key][: self._count]
        print(f"[ datasets/buffer ] Finalized replay buffer | {self._count} episodes")

    def windows(
        self, horizon: int, use_padding: bool = True, keys: Sequence[str] | None = None
    ) -> "Windows":
        """A copy, on the device, of the windows that diffuser's `SequenceDataset` indexes."""
        lengths = self["path_lengths"][: self._count].astype(np.int64)
        starts = np.minimum(lengths - 1, self.max_path_length - integer("horizon", horizon))
        starts = starts if use_padding else np.minimum(starts, lengths - horizon)
        if not (starts > 0).any():
            raise NotEnoughData(f"no path has a window of {horizon} steps")
        rows = np.where(starts > 0, starts - 1 + horizon, 0)
        device = self._device and present(self._device)
        core = buffer.ReplayBuffer(int(rows.sum()), device=device, host="auto")
        for i in np.flatnonzero(rows):
            steps = {key: self[key][i, : rows[i]] for key in keys or dict(self.items())}
            core.add_episode(steps | {"padding": np.arange(rows[i]) >= lengths[i]})
        return Windows(core, horizon)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_dict": {key: _packed(value) for key, value in self._dict.items()}}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _dict={k: _unpacked(v) for k, v in state["_dict"].items()})

    def _checked(self, path: Mapping[str, Any]) -> dict[str, np.ndarray]:
        """The path as float32 `[steps, dim]` arrays."""
        needed = {"observations"}
        if self.termination_penalty is not None:
            needed |= {"terminals", "rewards"}
        keys = getattr(self, "keys", None) or [*path, *sorted(needed - set(path))]
        if odd := sorted(set(keys) ^ set(path)):
            raise ValueError(f"every path must have the keys {keys}, but this differs in {odd}")
        length = len(path["observations"])
        if not 0 < length <= self.max_path_length:
            raise ValueError(f"expected a path of 1 to {self.max_path_length} steps, got {length}")
        arrays = {}
        for key in keys:
            array = on_host(key, path[key])
            known = self._dict.get(key, array if array.ndim > 1 else array[..., None])
            arrays[key] = fitted(key, array, (length, known.shape[-1]), np.float32)
        return arrays


class Windows(DropIn[buffer.ReplayBuffer]):
    def __init__(self, core: buffer.ReplayBuffer, horizon: int) -> None:
        self.core, self.horizon = core, horizon

    def sample(self, batch_size: int) -> TensorDict:
        """`[batch_size, horizon]`, uniformly. `padding` marks the steps past a path's end."""
        return self.core.sample(batch_size, self.horizon)


class _Sparse(NamedTuple):
    """A padded array without its rows of zero bits."""

    shape: tuple[int, ...]
    filled: np.ndarray
    rows: np.ndarray


def _packed(value: Any) -> Any:
    if type(value) is not np.ndarray or value.ndim != 3 or value.dtype.kind != "f":
        return value
    filled = value.any(2) | np.signbit(value).any(2)
    return _Sparse(value.shape, np.flatnonzero(filled), value[filled])


def _unpacked(value: Any) -> Any:
    if not isinstance(value, _Sparse):
        return value
    array = np.zeros(value.shape, value.rows.dtype)
    array[np.divmod(value.filled, value.shape[1])] = value.rows
    return array
