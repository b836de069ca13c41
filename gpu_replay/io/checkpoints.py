"""Saving rows into a checkpoint's chunks, only those that it lacks, and reading them back."""

import secrets
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from ..backends.portable import survey
from ..errors import CheckpointError
from ..store import spans
from ..store.spans import Spans
from ..store.storage import Storage
from .folder import Folder
from .progress import progress

PARTS = 16
"""Chunks per ring, unless that makes them too large or too small. A save rewrites the newest."""
WORKERS = 4
REMEMBERED = 8


class Team(Protocol):
    """The processes that save one checkpoint, a shard each."""

    rank: int

    def together[T](self, step: Callable[[], T]) -> list[T]:
        """Run `step` in each process, and return all results. If one raises, all do."""


class Alone:
    rank = 0

    def together[T](self, step: Callable[[], T]) -> list[T]:
        return [step()]


class Memory(NamedTuple):
    """What a storage knows of a checkpoint that it was saved to, or loaded from."""

    head: np.ndarray
    changes: dict[Any, float]
    stamps: dict[str, Any]


class _Job(NamedTuple):
    column: int
    cell: str
    piece: Spans
    tensor: torch.Tensor


def save(folder: Folder, described: dict[str, Any], storage: Storage | None, team: Team) -> None:
    with ExitStack() as stack:

        def begin() -> tuple[dict[str, Any], ...]:
            folder.create()
            stack.enter_context(folder.locked(writing=True))
            older = folder.sweep()  # What killed saves left may be in the way.
            stack.callback(_tidy, folder)
            return older

        older = team.together(begin if team.rank == 0 else tuple)[0]
        token = secrets.token_hex(8)
        shards = team.together(lambda: _write(folder, token, described, storage, older))

        def commit() -> None:
            for shard in shards:
                for chunk in shard["chunks"]:
                    if (folder.stamp(chunk) or (None,))[0] != chunk["bytes"]:
                        raise CheckpointError(
                            f"{folder.path / chunk['file']} is missing: every process must save "
                            "to one folder that they all see"
                        )
            folder.commit(token, shards)

        team.together(commit if team.rank == 0 else lambda: None)
    if storage is not None:
        _remember(folder, shards[team.rank], storage)


def _tidy(folder: Folder) -> None:
    """Whether or not the save went through, the manifest says which chunks are still needed."""
    with suppress(OSError):  # The next save tries again.
        folder.sweep()


def _write(
    folder: Folder,
    token: str,
    described: dict[str, Any],
    storage: Storage | None,
    older: Iterable[Mapping[str, Any]],
) -> dict[str, Any]:
    """Write the chunks that no older shard has, and return this one's entry in the manifest."""
    shard = {"token": token, "buffer": described, "totals": survey.Totals()._asdict(), "chunks": []}
    if storage is None:
        return shard
    chunks, todo = _plan(folder, storage, older)

    def write(number: int, job: _Job, data: bytes) -> dict[str, Any]:
        entry = folder.write_chunk(f"chunk-{token}-{job.column}-{number}.safetensors", data)
        return {"column": job.column, "cell": job.cell, "env": job.piece.env, **entry}

    # The bytes are made in this thread: the allocator would keep each worker's freed copies apart.
    jobs = ((i, job, _encoded(storage, job)) for i, job in enumerate(todo))
    sizes = [job.piece.rows * job.tensor[0].nbytes for job in todo]
    with progress("Saving", sum(sizes), "B") as bar:
        for entry, size in zip(_in_threads(write, jobs), sizes, strict=True):
            chunks.append(entry)
            bar.update(size)
    return shard | {"totals": survey.totals(storage)._asdict(), "chunks": chunks}


def _encoded(storage: Storage, job: _Job) -> bytes:
    from safetensors.numpy import save

    rows = spans.take(storage, job.tensor, job.piece).cpu().numpy()
    return save({"rows": rows, "spans": np.stack([job.piece.begin, job.piece.end])})


def _plan(
    folder: Folder, storage: Storage, older: Iterable[Mapping[str, Any]]
) -> tuple[list[dict[str, Any]], list[_Job]]:
    """The chunks of an older shard that still hold, and those that are to be written."""
    head = spans.cursors(storage)[1]
    memory, have = Memory(head, {}, {}), {}
    for shard in older:
        if shard["token"] in storage.saved:
            memory = storage.saved[shard["token"]]
            have = {(chunk["column"], chunk["cell"]): chunk for chunk in shard["chunks"]}
    # A later write may still give an env's newest row its action, and mark it as a last row.
    outdated = np.where(head > memory.head, memory.head - 1, head)
    kept, todo = [], []
    for column, (key, tensor) in enumerate(storage.per_row().items()):
        for cell, piece in spans.pieces(storage, tensor, PARTS):
            if (
                (old := have.get((column, cell)))
                and storage.changes[key] == memory.changes.get(key, 0)
                and not piece.within(outdated, head).rows
                and folder.stamp(old) == memory.stamps[old["file"]]
            ):
                kept.append(old)
            else:
                todo.append(_Job(column, cell, piece, tensor))
    return kept, todo


def choose(folder: Folder, shard: int | None) -> dict[str, Any]:
    """The manifest's entry for this shard, or for the only one."""
    shards = folder.shards()
    if shard is None and len(shards) == 1:
        return shards[0]
    if shard is None or shard not in range(len(shards)):
        raise CheckpointError(
            f"{folder.path} has {len(shards)} shards: expected shard= from 0 to "
            f"{len(shards) - 1}, got {shard!r}"
        )
    return shards[shard]


def read(folder: Folder, chunk: Mapping[str, Any]) -> tuple[Spans, torch.Tensor]:
    """A chunk's spans and rows, once its checksum has been found right."""
    tensors = folder.read_chunk(chunk)
    return Spans(chunk["env"], *tensors["spans"].numpy()), tensors["rows"]


def fill(folder: Folder, shard: Mapping[str, Any], storage: Storage) -> None:
    """A `moving.Fill`."""
    tensors, chunks = list(storage.per_row().values()), shard["chunks"]

    def put(chunk: Mapping[str, Any], piece: Spans, rows: torch.Tensor) -> int:
        return spans.put(storage, tensors[chunk["column"]], piece, rows)

    if storage.device.remote:  # One chunk at a time on the device, in this thread's stream.
        pieces = _in_threads(partial(read, folder), zip(chunks))
        counts: Iterator[int] = (put(chunk, *x) for x, chunk in zip(pieces, chunks, strict=True))
    else:
        counts = _in_threads(lambda chunk: put(chunk, *read(folder, chunk)), zip(chunks))
    placed = [0] * len(tensors)
    with progress("Loading", sum(chunk["bytes"] for chunk in chunks), "B") as bar:
        for rows, chunk in zip(counts, chunks, strict=True):
            placed[chunk["column"]] += rows
            bar.update(chunk["bytes"])
    if set(placed) != {survey.rows(storage)}:
        raise CheckpointError(f"{folder.path}: its chunks do not hold each live row once")
    _remember(folder, shard, storage)


def _remember(folder: Folder, shard: Mapping[str, Any], storage: Storage) -> None:
    stamps = {chunk["file"]: folder.stamp(chunk) for chunk in shard["chunks"]}
    head = np.array(shard["buffer"]["storage"]["cursors"][0])
    storage.saved[shard["token"]] = Memory(head, dict(storage.changes), stamps)
    if len(storage.saved) > REMEMBERED:
        del storage.saved[next(iter(storage.saved))]


def _in_threads[T](function: Callable[..., T], jobs: Iterable[tuple[Any, ...]]) -> Iterator[T]:
    """`map`, with only a few jobs in memory at a time."""
    with ThreadPoolExecutor(WORKERS) as pool:
        running: deque[Future[T]] = deque()
        for job in jobs:
            try:
                running.append(pool.submit(function, *job))
            except RuntimeError:  # Python is exiting, and starts no more threads.
                running.append(Future())
                running[-1].set_result(function(*job))
            if len(running) > WORKERS:
                yield running.popleft().result()
        while running:
            yield running.popleft().result()
