"""The files of a checkpoint: a manifest, which one rename replaces, and the chunks that it lists.

A chunk is never overwritten, and is deleted only once no manifest lists it. So at every moment the
manifest on disk describes a whole checkpoint.
"""

import json
import mmap
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch

from ..errors import CheckpointError

FORMAT = 1
"""Every later release must open it."""
_POSIX = os.name == "posix"
"""Elsewhere a folder cannot be opened, and so can be neither synced nor locked."""
_MAGIC = "gpu_replay checkpoint"
_OURS = re.compile(r"(chunk-[0-9a-f]{16}-\d+-\d+\.safetensors|manifest-[0-9a-f]{16}\.tmp)")


def _checksum(data: Any) -> str:
    import xxhash

    return xxhash.xxh3_64_hexdigest(data)


def _sealed(content: Mapping[str, Any]) -> str:
    return _checksum(json.dumps(content, sort_keys=True).encode())


def _tuples(value: Any) -> Any:
    """JSON's lists as tuples, which keys and shapes must be."""
    if isinstance(value, dict):
        return {key: _tuples(inner) for key, inner in value.items()}
    if not isinstance(value, list):
        return value
    return tuple(value if set(map(type, value)) == {int} else map(_tuples, value))


def _write(path: Path, data: bytes) -> None:
    with open(path, "xb") as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


@contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(folder: Path) -> None:
    if _POSIX:
        with _opened(folder) as descriptor:
            os.fsync(descriptor)


class Folder:
    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._manifest = self.path / "manifest.json"

    def create(self) -> None:
        new = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        self.path.mkdir(parents=True, exist_ok=True)
        for folder in new:
            _sync(folder.parent)

    @contextmanager
    def locked(self, writing: bool) -> Iterator[None]:
        """Keeps a save from deleting the chunks that another save or a load is at."""
        with ExitStack() as stack:
            if _POSIX:
                import fcntl

                descriptor = stack.enter_context(_opened(self.path))
                fcntl.flock(descriptor, fcntl.LOCK_EX if writing else fcntl.LOCK_SH)
                stack.callback(fcntl.flock, descriptor, fcntl.LOCK_UN)  # A fork may keep it open.
            yield

    def shards(self) -> tuple[dict[str, Any], ...]:
        """What the manifest says of each buffer."""
        try:
            text = self._manifest.read_bytes()
        except NotADirectoryError:
            raise CheckpointError(
                f"{self.path}: expected a checkpoint's folder, got a file"
            ) from None
        try:
            content = json.loads(text)
            whole = content.pop("checksum") == _sealed(content) and content["kind"] == _MAGIC
        except (ValueError, KeyError, AttributeError, TypeError):
            whole = False
        if not whole:
            raise CheckpointError(f"{self._manifest} is damaged, or is not a {_MAGIC}'s")
        if content["format"] > FORMAT:
            raise _Later(f"{self._manifest} has format {content['format']}: upgrade gpu_replay")
        return _tuples(content["shards"])

    def _replaceable(self) -> tuple[dict[str, Any], ...] | None:
        """`shards` for a save: none if there is no manifest, and None if it is damaged."""
        try:
            return self.shards()
        except FileNotFoundError:
            return ()
        except _Later:
            raise
        except CheckpointError:
            if _MAGIC.encode() in self._manifest.read_bytes():
                return None
            raise FileExistsError(
                f"{self._manifest} is not ours to replace: save elsewhere"
            ) from None

    def commit(self, token: str, shards: Collection[Mapping[str, Any]]) -> None:
        content = {"kind": _MAGIC, "format": FORMAT, "shards": shards}
        draft = self.path / f"manifest-{token}.tmp"
        _write(draft, json.dumps(content | {"checksum": _sealed(content)}).encode())
        _sync(self.path)  # The chunks' names must be on the disk before the manifest's is.
        os.replace(draft, self._manifest)
        _sync(self.path)

    def sweep(self) -> tuple[dict[str, Any], ...]:
        """Delete files of our own naming that the manifest does not list. Returns its shards."""
        if (shards := self._replaceable()) is None:
            return ()
        listed = {chunk["file"] for shard in shards for chunk in shard["chunks"]}
        for name in os.listdir(self.path):
            if name not in listed and _OURS.fullmatch(name):
                (self.path / name).unlink(missing_ok=True)
        return shards

    def write_chunk(self, name: str, data: bytes) -> dict[str, Any]:
        """Returns its entry in the manifest."""
        _write(self.path / name, data)
        return {"file": name, "bytes": len(data), "checksum": _checksum(data)}

    def read_chunk(self, entry: Mapping[str, Any]) -> dict[str, torch.Tensor]:
        from safetensors.torch import load_file

        if not _OURS.fullmatch(entry["file"]):
            raise CheckpointError(f"{self._manifest} lists {entry['file']!r}, which is no chunk")
        path = self.path / entry["file"]
        if (stamp := self.stamp(entry)) is None:
            raise CheckpointError(f"{path} is missing")
        if stamp[0] != entry["bytes"]:
            raise CheckpointError(f"{path} is damaged: it has {stamp[0]} of {entry['bytes']} bytes")
        with open(path, "rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            if _checksum(data) != entry["checksum"]:
                raise CheckpointError(f"{path} is damaged: its checksum is wrong")
        return load_file(path)

    def stamp(self, entry: Mapping[str, Any]) -> tuple[int, int] | None:
        """A chunk's size and time of change, or None if it is missing."""
        try:
            status = os.stat(self.path / entry["file"])
        except FileNotFoundError:
            return None
        return status.st_size, status.st_mtime_ns


class _Later(CheckpointError):
    pass
