"""What the drop-ins have in common."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from ..buffer import ReplayBuffer
from ..episodic import EpisodeBuffer
from ..runtime import dtypes
from ..runtime.arrays import Array
from ..store.schema import as_array

type DeviceLike = torch.device | str | int | None


class DropIn[Core: (ReplayBuffer, EpisodeBuffer)]:
    """Pickles hold the attributes of a drop-in by name, so those names are a stored format."""

    core: Core

    @property
    def device(self) -> torch.device:
        """Where the rows are and the batches arrive. Setting it moves the buffer."""
        return self.core.device

    @device.setter
    def device(self, device: torch.device | str | int) -> None:
        self.core = self.core.to(device)


class Episodes[Item](Sequence[Item]):
    """An EpisodeBuffer as a read-only list. Each item is made from the device when asked for."""

    def __init__(self, core: EpisodeBuffer, make: Callable[[int, dict[str, Any]], Item]) -> None:
        self._core, self._make = core, make
        self.maxlen = core.lengths.maxlen

    def __len__(self) -> int:
        return len(self._core)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        rows = self._core.episode(index)
        return self._make(
            index, {} if rows is None else {k: on_host(k, v) for k, v in rows.items()}
        )


def on_host(name: str, value: Any) -> np.ndarray:
    """`value` as a NumPy array, which may share its memory."""
    array, dtype = as_array((name,), value)
    if isinstance(array, torch.Tensor):
        return (array.float() if dtype == torch.bfloat16 else array).numpy(force=True)
    return array


def fitted(name: str, value: Any, shape: tuple[int, ...], dtype: Any) -> Array:
    """What `slot[...] = value` stores in an array of this shape and dtype.

    Dimensions of 1 may come and go. Where NumPy would broadcast, wrap or cut, this raises.
    """
    if type(value) is np.ndarray and value.shape == shape and value.dtype == dtype:
        return value
    dtype = np.dtype(dtype)
    remote = isinstance(value, torch.Tensor) and not value.is_cpu
    stays = remote and dtypes.fits(value.dtype, dtypes.TORCH[dtype])
    array = value.to(dtypes.TORCH[dtype]) if stays else on_host(name, value)
    if array.shape != shape:
        if [n for n in array.shape if n != 1] != [n for n in shape if n != 1]:
            raise ValueError(f"{name!r}: expected shape {shape}, got {tuple(array.shape)}")
        array = array.reshape(shape)
    if stays or dtype.kind == "f":
        return array if stays else array.astype(dtype, copy=False)
    with np.errstate(invalid="ignore"):
        narrow = array.astype(dtype, copy=False)
    if narrow is not array and (narrow != array).any():
        raise ValueError(f"{name!r}: expected values that {dtype} holds, got {value!r:.80}")
    return narrow
