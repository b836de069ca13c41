"""Moving a buffer's live rows, with their ids, into other storage or into plain values and back."""

from collections.abc import Iterator, Mapping
from dataclasses import asdict
from dataclasses import fields as options_of
from typing import Any

import torch

from . import dtypes
from .anchors import Anchors
from .backends.portable import survey
from .codecs import Encoding, FrameStack, Narrow, OneHot, Quantize
from .episodes import BROKEN
from .errors import Key
from .priorities import TOP
from .schema import Field, Role, as_key
from .storage import Storage

_CHUNK_BYTES = 1 << 26
_CODECS = {codec.__name__: codec for codec in (Quantize, Narrow, OneHot, FrameStack)}


def _runs(tensor: torch.Tensor, *storages: Storage) -> Iterator[tuple[slice, ...]]:
    """The first storage's live rows in pieces that are contiguous in each of the storages.

    Gives their place among all the live rows, env by env, and then their slots in each.
    """
    most, done = max(_CHUNK_BYTES // max(tensor[0].nbytes, 1), 1), 0
    heads, tails = storages[0].cursors_tensor[:2].tolist()
    for env, (head, pos) in enumerate(zip(heads, tails, strict=True)):
        while pos < head:
            count = min(head - pos, most, *(s.size - pos % s.size for s in storages))
            starts = (done, *(s.slot(env, pos) for s in storages))
            yield tuple(slice(start, start + count) for start in starts)
            pos, done = pos + count, done + count


def _per_row(storage: Storage) -> list[torch.Tensor]:
    tensors = [storage.flags_tensor, *(column.tensor for column in storage.columns.values())]
    return tensors + ([storage.priorities.masses_tensor] if storage.priorities else [])


def _selectors(storage: Storage) -> dict[str, Any]:
    """The selectors' state but for each row's priority, as plain values."""
    priorities = storage.priorities
    return {
        "priorities": priorities and (priorities.alpha, float(priorities.state[TOP])),
        "progress": [(asdict(kind), state.tolist()) for kind, state in storage.progress.items()],
    }


def _adopt(selectors: Mapping[str, Any], storage: Storage) -> None:
    if priorities := selectors.get("priorities"):
        storage.prioritize().adopt(*priorities)
    for kind, state in selectors.get("progress", ()):
        storage.progress_of(Anchors(**kind)).copy_(torch.tensor(state, device="cpu"))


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


def copy(source: Storage, target: Storage) -> None:
    """Fill a new `target`, which may have other rings and dtypes, with the newest rows."""
    target.cursors_tensor.copy_(source.cursors_tensor)
    head, tail = target.cursors_tensor[:2]
    tail.clamp_(min=head - target.size)
    target.random.copy_(source.random)
    _adopt(_selectors(source), target)
    for old, new in zip(_per_row(source), _per_row(target), strict=True):
        for _, to, at in _runs(new, target, source):
            new[to] = old[at]
    survey.rebuild_table(target, source.table.counts)


def dump(storage: Storage) -> dict[str, Any]:
    """The live rows as CPU tensors, with only such values as `torch.load` accepts by default."""
    rows = []
    for tensor in map(dtypes.carried, _per_row(storage)):
        shape = (survey.rows(storage), *tensor.shape[1:])
        rows.append(torch.empty(shape, dtype=tensor.dtype, device="cpu"))
        for to, at in _runs(tensor, storage):
            rows[-1][to] = tensor[at]
    fields = [column.field for column in storage.columns.values()]
    return {
        "fields": [(f.key, f.shape, dtypes.label(f.dtype), f.role.name) for f in fields],
        "cursors": storage.cursors_tensor.tolist(),
        "episodes": storage.table.counts.tolist(),
        "random": storage.random.tolist(),
        "flags": rows[0],
        "rows": rows[1:],
        **_selectors(storage),
    }


def fields_of(dumped: Mapping[str, Any], codecs: Mapping[Key, Encoding]) -> dict[Key, Field]:
    return {
        key: Field(key, shape, getattr(torch, dtype), codecs.get(key), Role[role])
        for key, shape, dtype, role in dumped["fields"]
    }


def restore(dumped: Mapping[str, Any], storage: Storage) -> None:
    """Fill a new `storage`. Envs start afresh after a load, so their next rows start episodes."""
    cursors, random, episodes = (
        torch.tensor(dumped[name], device=storage.device.torch)
        for name in ("cursors", "random", "episodes")
    )
    cursors[3] |= BROKEN
    storage.cursors_tensor.copy_(cursors)
    storage.random.copy_(random)
    _adopt(dumped, storage)
    for rows, tensor in zip([dumped["flags"], *dumped["rows"]], _per_row(storage), strict=True):
        for at, to in _runs(tensor, storage):
            dtypes.carried(tensor)[to] = rows[at]
    survey.rebuild_table(storage, episodes)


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
