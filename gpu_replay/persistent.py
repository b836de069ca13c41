"""Persistent: the calls that copy a whole buffer, into a checkpoint, a pickle or another device."""

import abc
import math
import os
from collections.abc import Collection, Mapping
from functools import partial
from typing import Any, Literal, Self

import numpy as np
import torch

from .io import checkpoints, moving
from .io.folder import Folder
from .runtime.device import Device, present, untraced
from .sampling.reader import Reader
from .writing.writer import Writer

FORMAT = 2
"""The version of a pickle and a `state_dict`. Every later release must open it."""


class Persistent(abc.ABC):
    _device: Device
    _writer: Writer
    _reader: Reader
    _portable: bool

    @abc.abstractmethod
    def _set_up(self, **options: Any) -> None:
        """Become an empty buffer with these options."""

    def to(self, device: torch.device | str | int) -> Self:
        """A copy on `device`, as a pickle would load there. If it is there already, itself."""
        if Device(device).torch == self._device.torch:
            return self
        copy = type(self).__new__(type(self))
        copy.__setstate__(self.__getstate__() | {"device": str(torch.device(device))})
        return copy

    @untraced
    def save(self, path: str | os.PathLike[str]) -> None:
        """Write a checkpoint into the folder `path`, in place of any that is there.

        If the process dies or the disk fills up meanwhile, the older one stays whole. Over its own
        last checkpoint, a buffer writes only what has changed. Other files are left alone. Calls
        from other threads wait until it is done.
        """
        self._save(path, checkpoints.Alone())

    @classmethod
    def load(
        cls,
        path: str | os.PathLike[str],
        *,
        device: torch.device | str | int | None = None,
        capacity: int | float | None = None,
        continue_episodes: bool = False,
        host: Collection[Any] | Literal["auto"] | None = None,
        shard: int | None = None,
    ) -> Self:
        """The buffer that `save` wrote, which goes on to draw the batches that it would have.

        Args:
            device: By default the one that it was on or, if this machine lacks that, the usual one.
            capacity: By default the one that it had. A smaller one keeps each env's newest rows.
            continue_episodes: Let each env's next row follow on from its last. Without it that row
                starts an episode, as it does once the envs are reset.
            host: In place of the `host` that it had.
            shard: Which rank's buffer to take from a checkpoint of several.

        Raises:
            CheckpointError: A file is damaged or missing.
        """
        folder, buffer = Folder(path), cls.__new__(cls)
        with folder.locked(writing=False):
            entry = checkpoints.choose(folder, shard)
            state = entry["buffer"] | {"codecs": dict(entry["buffer"]["codecs"])}
            given = {"device": device, "capacity": capacity, "host": host}
            buffer._construct(state, **{name: x for name, x in given.items() if x is not None})
            buffer._restore(state, partial(checkpoints.fill, folder, entry), continue_episodes)
        return buffer

    @untraced
    def state_dict(self) -> dict[str, Any]:
        """A copy of the live rows on the CPU, with all else that `save` writes."""
        with self._device:
            state = self._describe()
            if self._writer.backend:
                state["storage"] |= moving.dump_rows(self._writer.backend.storage)
        return {"format": FORMAT, **state}

    @untraced
    def load_state_dict(self, state: Mapping[str, Any], *, continue_episodes: bool = False) -> None:
        """Replace the content by that of a `state_dict`, whose rows must all fit.

        `num_envs` and the codecs must be the same. After an error, nothing has changed.
        """
        _check_format(state)
        own, stored = self._describe_options(), state["storage"]
        for name in ("num_envs", "codecs"):
            if state[name] != own[name]:
                raise ValueError(f"{name}: expected this buffer's {own[name]}, got {state[name]}")
        if stored and (rows := np.subtract(*stored["cursors"][:2]).max()) > self._writer.size:
            raise ValueError(f"capacity: an env has {rows} rows, but room for {self._writer.size}")
        self._restore(state, partial(moving.load_rows, stored), continue_episodes)

    def __getstate__(self) -> dict[str, Any]:
        return self.state_dict()

    def __setstate__(self, state: dict[str, Any]) -> None:
        _check_format(state)
        self._construct(state)
        self.load_state_dict(state)

    def _save(self, path: str | os.PathLike[str], team: checkpoints.Team) -> None:
        with self._device:
            state, backend = self._describe(), self._writer.backend
            state["codecs"] = list(state["codecs"].items())
            checkpoints.save(Folder(path), state, backend.storage if backend else None, team)

    def _describe_options(self) -> dict[str, Any]:
        writer = self._writer
        return {
            "capacity": writer.size * math.prod(writer.envs),
            "num_envs": writer.envs[0] if writer.envs else None,
            "device": str(self._device.torch),
            "key": writer.key,
            "codecs": {key: moving.dump_codec(codec) for key, codec in writer.codecs.items()},
            "host": writer.host,
            "portable": self._portable,
        }

    def _describe(self) -> dict[str, Any]:
        self._device.forbid_capture("saving")
        self._device.wait()
        backend = self._writer.backend
        return self._describe_options() | {"storage": backend and moving.describe(backend.storage)}

    def _construct(self, state: Mapping[str, Any], **overrides: Any) -> None:
        options = {
            "capacity": state["capacity"],
            "num_envs": state["num_envs"],
            "device": present(state["device"]),
            "codecs": {key: moving.load_codec(codec) for key, codec in state["codecs"].items()},
            "host": "auto" if state["host"] is None else state["host"],
            "backend": "portable" if state["portable"] else "auto",
        }
        self._set_up(seed=0, **options | overrides)

    def _restore(self, state: Mapping[str, Any], fill: moving.Fill, continuing: bool) -> None:
        writer, stored = self._writer, state["storage"]
        with self._device:
            if self._device.captured:
                raise RuntimeError("a CUDA graph has captured this buffer's addresses")
            if stored is None:
                writer.release()
            else:
                fields = moving.fields_of(stored, writer.codecs)
                writer.allocate(
                    fields, writer.size, partial(moving.restore, stored, fill, continuing)
                )
            writer.key = state["key"]
            self._reader.forget()


def _check_format(state: Mapping[str, Any]) -> None:
    if state["format"] > FORMAT:
        raise ValueError(f"this buffer has format {state['format']}: upgrade gpu_replay")
