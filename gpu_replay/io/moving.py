"""Moving a buffer's live rows, with their ids, into other storage or into plain values and back.

Pickles and checkpoints hold what `describe` returns, so its keys are a stored format.
"""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from dataclasses import fields as options_of
from typing import Any

import torch

from ..backends.portable import survey
from ..codecs import Encoding, FrameStack, Narrow, OneHot, Quantize
from ..errors import Key
from ..runtime import dtypes
from ..store import spans
from ..store.anchors import Anchors
from ..store.episodes import BROKEN
from ..store.priorities import TOP
from ..store.schema import Field, Role, as_key
from ..store.storage import Storage

_CODECS = {codec.__name__: codec for codec in (Quantize, Narrow, OneHot, FrameStack)}

type Fill = Callable[[Storage], None]
"""Puts the rows into a new storage that has its cursors."""


def describe(storage: Storage) -> dict[str, Any]:
    """All but the rows, as plain values."""
    fields, priorities = [column.field for column in storage.columns.values()], storage.priorities
    return {
        "fields": [(f.key, f.shape, dtypes.label(f.dtype), f.role.name) for f in fields],
        "cursors": storage.cursors_tensor.tolist(),
        "episodes": storage.table.counts.tolist(),
        "starts": survey.oldest_starts(storage).tolist(),
        "random": storage.random.tolist(),
        "priorities": priorities and (priorities.alpha, float(priorities.state[TOP])),
        "progress": [(asdict(kind), state.tolist()) for kind, state in storage.progress.items()],
    }


def restore(
    described: Mapping[str, Any], fill: Fill, continue_episodes: bool, storage: Storage
) -> None:
    """Set up a new `storage`. If its rings are smaller, it gets the newest rows."""
    cursors, random, episodes = (
        torch.tensor(described[name], device=storage.device.torch)
        for name in ("cursors", "random", "episodes")
    )
    starts = torch.tensor(described.get("starts", described["cursors"][1]), device=cursors.device)
    starts = starts.where(cursors[0] - cursors[1] <= storage.size, cursors[0] - storage.size)
    cursors[1].clamp_(min=cursors[0] - storage.size)
    if not continue_episodes:
        cursors[3] |= BROKEN
    storage.cursors_tensor.copy_(cursors)
    storage.random.copy_(random)
    if priorities := described.get("priorities"):
        storage.prioritize().adopt(*priorities)
    for kind, state in described.get("progress", ()):
        storage.progress_of(Anchors(**kind)).copy_(torch.tensor(state, device="cpu"))
    fill(storage)
    survey.rebuild_table(storage, episodes, starts)


def copy(source: Storage, target: Storage) -> None:
    """A `Fill` from other storage, whose fields may be narrower."""
    for old, new in zip(source.per_row().values(), target.per_row().values(), strict=True):
        for _, piece in spans.pieces(target, new):
            rows = spans.take(source, old, piece).view(old.dtype).to(new.dtype)
            spans.put(target, new, piece, dtypes.carried(rows))


def dump_rows(storage: Storage) -> dict[str, Any]:
    """The live rows, env by env, as CPU tensors that `torch.load` accepts by default."""
    rows, total = [], survey.rows(storage)
    for tensor in storage.per_row().values():
        dtype, done = dtypes.carrier(tensor.dtype), 0
        rows.append(torch.empty((total, *tensor.shape[1:]), dtype=dtype, device="cpu"))
        for _, piece in spans.pieces(storage, tensor):
            rows[-1][done : (done := done + piece.rows)] = spans.take(storage, tensor, piece)
    return {"flags": rows[0], "rows": rows[1:]}


def load_rows(dumped: Mapping[str, Any], storage: Storage) -> None:
    """A `Fill` from `dump_rows`, all of which must fit."""
    given = [dumped["flags"], *dumped["rows"]]
    for rows, tensor in zip(given, storage.per_row().values(), strict=True):
        done = 0
        for _, piece in spans.pieces(storage, tensor):
            spans.put(storage, tensor, piece, rows[done : (done := done + piece.rows)].cpu())


def widened(fields: Mapping[Key, Field], wider: Mapping[Any, torch.dtype]) -> dict[Key, Field]:
    result = dict(fields)
    for name, dtype in wider.items():
        old = fields.get(key := as_key(name))
        if not old or old.encoding or key[0] == "reward":
            raise ValueError(f"dtypes: {name!r} is not stored, or has a fixed dtype")
        if dtype not in dtypes.SUPPORTED or not dtypes.fits(old.dtype, dtype):
            raise ValueError(f"dtypes[{name!r}]: {dtype} cannot hold {old.dtype}")
        result[key] = Field(key, old.shape, dtype, None, old.role)
    return result


def fields_of(dumped: Mapping[str, Any], codecs: Mapping[Key, Encoding]) -> dict[Key, Field]:
    return {
        key: Field(key, shape, getattr(torch, dtype), codecs.get(key), Role[role])
        for key, shape, dtype, role in dumped["fields"]
    }


def dump_codec(codec: Any) -> tuple[Any, ...]:
    """The class name and the options, as plain values."""

    def plain(value: Any) -> Any:
        if isinstance(value, torch.dtype):
            return dtypes.label(value)
        return dump_codec(value) if isinstance(value, Encoding) else value

    return (type(codec).__name__, *(plain(getattr(codec, o.name)) for o in options_of(codec)))


def load_codec(dumped: tuple[Any, ...]) -> Encoding:
    codec = _CODECS[dumped[0]]
    options: dict[str, Any] = {}
    for option, value in zip(options_of(codec), dumped[1:], strict=True):
        if option.type is torch.dtype:
            value = getattr(torch, value)
        options[option.name] = load_codec(value) if isinstance(value, tuple) else value
    return codec(**options)
