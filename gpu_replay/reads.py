"""What a batch is made of: each sampling call's options, turned into anchors and reads."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from .errors import LIMIT, Key, integer, quote
from .schema import Role, Shape, as_key
from .selectors import Anchors
from .storage import Column

Columns = Mapping[Key, Column]


class Read(NamedTuple):
    """Copy `column` into the batch under `key`, from the rows of the recipe's view `view`."""

    key: Key
    column: Column
    view: int


class Output(NamedTuple):
    """One tensor of a batch. `shape` is that of a row."""

    key: Key
    shape: Shape
    dtype: torch.dtype


_ROW_MARKS = (Output(("id",), (), torch.int64), Output(("valid",), (), torch.bool))
_WINDOW_MARKS = tuple(Output((k,), (), torch.bool) for k in ("is_first", "is_last", "is_terminal"))
_TRANSITION_MARKS = (
    Output(("bootstrap",), (), torch.float32),
    Output(("next", "terminated"), (), torch.bool),
    Output(("next", "truncated"), (), torch.bool),
)
MARKS = 5
"""How many of a recipe's outputs, the first ones, are computed and not stored."""


@dataclass(frozen=True)
class Recipe:
    """A batch of windows, or with `n_step` one of transitions.

    A window has a view for each of `shifts`: its rows, moved by so many inside their episodes.
    A transition has two views, its anchor and the row up to `n_step` later.
    """

    anchors: Anchors
    reads: tuple[Read, ...] = ()
    shifts: tuple[int, ...] = (0,)
    edge: bool = False
    """Padding repeats the episode's last row and is not zero."""
    time_major: bool = False
    replace: bool = True
    n_step: int = 0
    sums: tuple[Read, ...] = ()
    """Fields that are summed, with discount, over the rows after the anchor."""

    @cached_property
    def outputs(self) -> tuple[Output, ...]:
        marks = _ROW_MARKS + (_TRANSITION_MARKS if self.n_step else _WINDOW_MARKS)
        fields = [(read.key, read.column.field) for read in self.sums + self.reads]
        return marks + tuple(Output(key, field.shape, field.dtype) for key, field in fields)

    @cached_property
    def noisy(self) -> bool:
        return any(c.field.codec and c.field.codec.noise for _, c, _ in self.reads)

    def shape(self, batch_size: int) -> Shape:
        if self.n_step:
            return (batch_size,)
        length = self.anchors.length
        return (length, batch_size) if self.time_major else (batch_size, length)

    def needed(self, batch_size: int) -> int:
        """How many anchors the buffer must offer."""
        return 1 if self.replace else batch_size


def windows(
    columns: Columns | None,
    length: int,
    cross_episodes: bool,
    pad: str | None,
    shift: tuple[tuple[Any, Any], ...],
    time_major: bool,
    per_episode: bool,
) -> Recipe:
    length = integer("length", length)
    if pad not in (None, "edge", "zero"):
        raise ValueError(f"pad: expected None, 'edge' or 'zero', got {pad!r}")
    if pad and cross_episodes:
        raise ValueError(
            "pad and cross_episodes exclude each other: crossing leaves nothing to pad"
        )
    offsets = dict.fromkeys(columns or (), 0)
    for key, offset in sorted((as_key(k), integer(f"shift[{k!r}]", n, -LIMIT)) for k, n in shift):
        named = [other for other in offsets if other[: len(key)] == key]
        if columns is not None and not named:
            known = ", ".join(map(quote, columns))
            raise ValueError(f"shift: expected a field among {known}, got {quote(key)}")
        offsets.update(dict.fromkeys(named, offset))
    shifts = (0, *sorted(set(offsets.values()) - {0}))
    anchors = Anchors(length, not cross_episodes, bool(pad), -min(shifts), max(shifts), per_episode)
    reads = [Read(key, c, shifts.index(offsets[key])) for key, c in (columns or {}).items()]
    return Recipe(anchors, tuple(reads), shifts, pad == "edge", bool(time_major))


def windows_at_ids(columns: Columns | None, *options: Any) -> Recipe:
    recipe = windows(columns, *options)
    return replace(recipe, anchors=replace(recipe.anchors, given=True))


def episodes(columns: Columns | None, max_length: int, replacing: bool, time_major: bool) -> Recipe:
    max_length = integer("max_length", max_length)
    recipe = windows(columns, max_length, False, "zero", (), time_major, True)
    return replace(recipe, anchors=Anchors.episodes(max_length), replace=bool(replacing))


def transitions(columns: Columns | None, n_step: int, per_episode: bool) -> Recipe:
    n_step = integer("n_step", n_step)
    reads: list[Read] = []
    sums: list[Read] = []
    for key, column in (columns or {}).items():
        role = column.field.role
        if role is not Role.ARRIVAL:
            reads.append(Read(key, column, 0))
        if role is not Role.AGENT:
            summed = key[0] == "reward" and n_step > 1
            (sums if summed else reads).append(Read(("next", *key), column, 1))
    anchors = Anchors(2, per_episode=per_episode)
    return Recipe(anchors, tuple(reads), n_step=n_step, sums=tuple(sums))


Request = tuple[Any, ...]
"""The name of a builder and its options: constants, so that it can key a cache or be compiled."""

_BUILDERS: dict[str, Callable[..., Recipe]] = {
    "sample": windows,
    "read": windows_at_ids,
    "sample_episodes": episodes,
    "sample_transitions": transitions,
}


def build(columns: Columns | None, request: Request) -> Recipe:
    """Before the first write there are no `columns`, and this only checks the options."""
    return _BUILDERS[request[0]](columns, *request[1:])
