"""`gpu-replay inspect`: what a checkpoint holds, with no more of it read than that needs."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ..errors import Key, human
from ..io import checkpoints, moving
from ..io.folder import Folder
from ..store.episodes import FIRST, LAST
from ..store.schema import Field
from ..store.spans import Spans
from .plot import draw

FRAMES = 8


class Episodes(NamedTuple):
    """The whole, finished ones, in the order in which they ended."""

    lengths: np.ndarray
    returns: np.ndarray | None


class Contents:
    """One shard of a checkpoint."""

    def __init__(self, folder: Folder, shard: Mapping[str, Any]) -> None:
        self.folder, self.shard, self.state = folder, shard, shard["buffer"]
        codecs = {key: moving.load_codec(codec) for key, codec in self.state["codecs"]}
        stored = self.state["storage"]
        self.fields = moving.fields_of(stored, codecs) if stored else {}
        self.head, self.tail = np.array(stored["cursors"][:2] if stored else [[0], [0]])

    def chunks(self, key: Key | None) -> list[Mapping[str, Any]]:
        """Of a field, or of the flags."""
        column = 0 if key is None else 1 + list(self.fields).index(key)
        return [chunk for chunk in self.shard["chunks"] if chunk["column"] == column]

    def column(self, key: Key | None) -> np.ndarray:
        """The live rows env by env, each summed to one number."""
        counts = self.head - self.tail
        result, starts = np.zeros(counts.sum()), counts.cumsum() - counts - self.tail
        for chunk in self.chunks(key):
            piece, rows = checkpoints.read(self.folder, chunk)
            env, pos = piece.places()
            live = pos >= self.tail[env]
            result[(starts[env] + pos)[live]] = rows.reshape(len(pos), -1).sum(1).numpy()[live]
        return result

    def episodes(self) -> Episodes:
        flags = self.column(None).astype(np.uint8)
        env, pos = Spans(0, self.tail, self.head).places()
        rows = np.arange(len(flags))
        begins = np.maximum.accumulate(
            np.where((flags & FIRST > 0) | (pos == self.tail[env]), rows, 0)
        )
        ends = rows[(flags & LAST > 0) & (flags[begins] & FIRST > 0)]
        ends = ends[np.argsort(pos[ends], kind="stable")]
        returns = None
        if ("reward",) in self.fields:
            rewards = self.column(("reward",)) * (rows > begins)  # No action earned a first row's.
            returns = np.bincount(begins, rewards, len(rows))[begins[ends]]
        return Episodes(ends - begins[ends] + 1, returns)

    def frames(self) -> dict[str, list[np.ndarray]]:
        """For each field that looks like an image, a few rows from all over the buffer."""
        found: dict[str, list[np.ndarray]] = {}
        for key, field in self.fields.items():
            if _is_image(field) and (chunks := self.chunks(key)):
                found[".".join(key)] = frames = []
                for place in (np.arange(FRAMES) + 0.5) / FRAMES * len(chunks):
                    piece, rows = checkpoints.read(self.folder, chunks[int(place)])
                    env, pos = piece.places()
                    live = np.flatnonzero(pos >= self.tail[env])
                    frames.append(_picture(field, rows[live[int(place % 1 * len(live))]]))
        return found


def _is_image(field: Field) -> bool:
    sides = sorted(field.packed)
    return len(sides) in (2, 3) and sides[-2] >= 8 and (len(sides) == 2 or sides[0] <= 12)


def _picture(field: Field, row: torch.Tensor) -> np.ndarray:
    """Height, width and one or three channels, scaled to run from 0 to 1."""
    image = row.view(field.stored).float().numpy()
    if image.ndim == 3:
        image = np.moveaxis(image, 0, -1) if image.shape[0] < image.shape[-1] else image
        image = image[..., :3] if image.shape[-1] % 3 == 0 else image[..., -1]
    image = np.nan_to_num(image, nan=0, posinf=0, neginf=0)
    return (image - image.min()) / (np.ptp(image) or 1)


def _spread(values: np.ndarray) -> str:
    return f"mean {values.mean():,.6g}, from {values.min():,.6g} to {values.max():,.6g}"


def _print(contents: Contents, episodes: Episodes) -> None:
    state, totals, chunks = contents.state, contents.shard["totals"], contents.shard["chunks"]
    print(
        f"{totals['rows']:,} rows of {state['capacity']:,}, {totals['rows_added']:,} ever added; "
        f"num_envs={state['num_envs']}, saved from {state['device']}"
    )
    print(f"{human(sum(chunk['bytes'] for chunk in chunks))} in {len(chunks)} chunks")
    print(f"{totals['episodes']:,} episodes, {len(episodes.lengths):,} of them whole and finished")
    if len(episodes.lengths):
        print(f"  rows: {_spread(episodes.lengths)}")
        if episodes.returns is not None:
            print(f"  return: {_spread(episodes.returns)}")
    print("Fields:" if contents.fields else "No fields yet")
    for key, field in contents.fields.items():
        print(f"  {'.'.join(key)}: {field}, {human(field.row_bytes * totals['rows'])}")
    if priorities := state["storage"] and state["storage"]["priorities"]:
        print(f"Priorities, with alpha {'not set yet' if priorities[0] is None else priorities[0]}")


def inspect(path: Path, shard: int | None, plot: Path | None) -> None:
    folder = Folder(path)
    with folder.locked(writing=False):
        _inspect(folder, shard, plot)


def _inspect(folder: Folder, shard: int | None, plot: Path | None) -> None:
    path, shards = folder.path, folder.shards()
    chosen = dict(enumerate(shards))
    if shard is not None or plot:
        chosen = {shard or 0: checkpoints.choose(folder, shard)}
    for number, entry in chosen.items():
        title = f"{path}, shard {number} of {len(shards)}" if len(shards) > 1 else str(path)
        print(title)
        contents = Contents(folder, entry)
        episodes = contents.episodes()
        _print(contents, episodes)
        if plot:
            draw(plot, title, *episodes, contents.frames())
            print(f"Drew {plot}")
