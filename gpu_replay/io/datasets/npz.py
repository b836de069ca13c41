"""Folders with an `.npz` file per episode, from dreamerv3-torch and DrQ-v2."""

from collections.abc import Collection
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from ...buffer import ReplayBuffer
from .common import (
    Choice,
    Location,
    Part,
    arrived,
    count_rows,
    field_key,
    files,
    flag,
    load,
    naming,
)

_FLAGS = ("is_first", "is_last", "is_terminal")


def load_npz(
    folder: Location,
    *,
    keys: Collection[Any] | None = None,
    exclude: Collection[Any] = (),
    **options: Any,
) -> ReplayBuffer:
    """Load the episodes in `folder`, in the order of their names. The package lists the keywords.

    A file with `is_first` is dreamerv3-torch's, and its fields keep their names. Any other is
    DrQ-v2's, whose `observation` becomes `obs`.
    """
    choose, paths = Choice(keys, exclude), files(folder, ".npz")
    return load(
        folder,
        lambda: count_rows(paths, _rows),
        lambda: (_episode(path, choose) for path in paths),
        **options,
    )


def _rows(path: Path) -> int:
    with path.open("rb") as stream, np.lib.npyio.NpzFile(stream, allow_pickle=False) as file:
        names = set(file)
        dreamer, drq = {"is_first", "is_terminal"}, {"observation", "discount"}
        if not (names >= {"action", "reward"} and (names >= dreamer or names >= drq)):
            raise ValueError(
                "expected 'action' and 'reward', with 'is_first' and 'is_terminal' "
                "(dreamerv3-torch) or 'observation' and 'discount' (DrQ-v2), "
                f"got {sorted(names)}"
            )
        shape = file["reward"].shape
    if not shape or not shape[0]:
        raise ValueError(f"'reward': expected a value per row, got shape {shape}")
    return shape[0]


def _episode(path: Path, choose: Choice) -> Part:
    with naming(path), np.load(path, allow_pickle=False) as file:

        @cache
        def read(name: str) -> np.ndarray:
            with naming(repr(name)):
                return file[name]

        rows = len(read("reward"))
        flags = {name: flag(name, read(name), rows) for name in _FLAGS if name in file.files}
        for name, inner in (("is_first", slice(1, None)), ("is_last", slice(-1))):
            if name in flags and flags[name][inner].any():
                raise ValueError(f"{name!r}: expected one episode, got an episode's end inside it")
        terminal = flags.get("is_terminal")
        if terminal is None:
            terminal = flag("discount", read("discount") == 0, rows)
        renames = {} if "is_first" in flags else {"observation": "obs"}
        names = choose({field_key((name,), renames): name for name in file if name not in flags})
        fields = {key: read(name) for key, name in names.items()}
        return arrived(path, fields, rows, terminal, late=("action", "logprob"))
