"""TD-MPC2's `.pt` files: a pickled TensorDict of `[episodes, rows]`."""

import pickle
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from ...buffer import ReplayBuffer
from ...errors import Key, quote
from .common import (
    ACTION,
    REWARD,
    Choice,
    Location,
    Part,
    arrived,
    count_rows,
    field_key,
    files,
    flag,
    leaves,
    load,
    naming,
    rows_per_chunk,
)


def load_tdmpc2(
    path: Location,
    *,
    keys: Collection[Any] | None = None,
    exclude: Collection[Any] = (),
    **options: Any,
) -> ReplayBuffer:
    """Load a `.pt` file, or those in a folder. The package lists the keywords."""
    choose, paths = Choice(keys, exclude), files(path, ".pt")
    return load(
        path,
        lambda: count_rows(paths, lambda file: _tensors(file)[REWARD].shape[:2].numel()),
        lambda: (part for file in paths for part in _parts(file, choose)),
        **options,
    )


def _unpickle(path: Path) -> Any:
    from tensordict._reductions import _make_td

    containers: list[Any] = [
        TensorDict,
        _make_td,
        (TensorDict, "tensordict.tensordict.TensorDict"),  # Up to tensordict 0.2.
        (dict, "tensordict.utils._StringOnlyDict"),  # From 0.2 to 0.4.
    ]
    # Leaving the context takes its entries off the list, even those that were on it before.
    listed = torch.serialization.get_safe_globals()
    try:
        with torch.serialization.safe_globals([c for c in containers if c not in listed]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except pickle.UnpicklingError as error:  # torch's own text advises to run the file's code.
        named = re.search(r"GLOBAL (\S+)", str(error))
        raise ValueError(
            "expected a pickle of tensors and TensorDicts only, got "
            + (f"one that calls for {named[1]}" if named else "a damaged or unsupported one")
        ) from error


def _tensors(path: Path) -> dict[Key, torch.Tensor]:
    tensors = leaves(_unpickle(path))
    names = {key[0] for key in tensors}
    if "obs" not in names or "action" not in names or REWARD not in tensors:
        raise ValueError(f"expected 'obs', 'action' and 'reward', got {sorted(names)}")
    lead = tuple(tensors[REWARD].shape[:2])
    if len(lead) < 2 or not lead[1]:
        raise ValueError(f"'reward': expected shape (episodes, rows), got {lead}")
    return tensors


def _parts(path: Path, choose: Choice) -> Iterator[Part]:
    with naming(path):
        tensors = _tensors(path)
        count, length = lead = tuple(tensors[REWARD].shape[:2])
        ends = {key: tensors.pop(key) for key in [("terminated",)] if key in tensors}
        tensors = choose({field_key(key, {}): value for key, value in tensors.items()}) | ends
        for key, value in tensors.items():
            if not isinstance(value, torch.Tensor) or value.shape[:2] != lead:
                got = tuple(value.shape) if isinstance(value, torch.Tensor) else type(value)
                raise ValueError(
                    f"{quote(key)}: expected a tensor that leads with {lead}, got {got}"
                )
        row_bytes = sum(value[:1, :1].nbytes for value in tensors.values())
        step = max(rows_per_chunk(row_bytes) // length, 1)
        for start in range(0, count, step):
            rows = min(step, count - start) * length
            fields = {
                key: value[start : start + step].flatten(0, 1).numpy(force=True)
                for key, value in tensors.items()
            }
            terminated = fields.pop(("terminated",), np.zeros(rows, bool)).copy()
            terminated[::length] = 0
            part = arrived(path, fields, length, flag("terminated", terminated, rows))
            for key in part.fields.keys() & {ACTION, REWARD}:
                if (gaps := np.isnan(part.fields[key])).any():
                    episode = start + gaps.nonzero()[0][0] // length
                    raise ValueError(
                        f"{quote(key)}: expected NaN in first rows only, got one later in episode "
                        f"{episode}"
                    )
            yield part
