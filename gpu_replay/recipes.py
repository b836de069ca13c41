"""What a batch is made of: each sampling call's options, turned into anchors and fetches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from .errors import Key, integer, quote
from .reads import Entries, View, check_pad, expand, view_of
from .schema import Role, Shape
from .selectors import Anchors
from .storage import Column

Columns = Mapping[Key, Column]


class Fetch(NamedTuple):
    """Copy `column` into the batch under `key`, from the rows of the recipe's view `view`."""

    key: Key
    column: Column
    view: int
    dtype: torch.dtype


class Output(NamedTuple):
    """One tensor of a batch. Its shape is `lead`, with the batch size and any time, then `row`."""

    key: Key
    lead: Shape
    row: Shape
    dtype: torch.dtype


_ROW_MARKS: dict[Key, torch.dtype] = {("id",): torch.int64, ("valid",): torch.bool}
_WINDOW_MARKS = _ROW_MARKS | {(key,): torch.bool for key in ("is_first", "is_last", "is_terminal")}
_TRANSITION_MARKS = _ROW_MARKS | {
    ("bootstrap",): torch.float32,
    ("next", "terminated"): torch.bool,
    ("next", "truncated"): torch.bool,
}
MARKS = 5
"""How many of a recipe's outputs, the first ones, are computed and not stored."""


@dataclass(frozen=True)
class Recipe:
    """A batch of windows, or with `n_step` one of transitions.

    A transition has two views, its anchor and the row up to `n_step` later.
    """

    anchors: Anchors
    fetches: tuple[Fetch, ...]
    views: tuple[View, ...]
    time_major: bool = False
    replace: bool = True
    n_step: int = 0
    sums: tuple[Fetch, ...] = ()
    """Fields that are summed, with discount, over the rows after the anchor."""

    def outputs(self, batch_size: int) -> tuple[Output, ...]:
        marks = _TRANSITION_MARKS if self.n_step else _WINDOW_MARKS
        outputs = [Output(key, self.lead(batch_size), (), dtype) for key, dtype in marks.items()]
        for key, column, number, dtype in self.sums + self.fetches:
            view = self.views[number]
            row = (view.stack, *column.field.shape) if view.stack else column.field.shape
            outputs.append(Output(key, self.lead(batch_size, view.front + view.back), row, dtype))
        return tuple(outputs)

    @cached_property
    def noisy(self) -> bool:
        return any(c.field.codec and c.field.codec.noise for _, c, _, _ in self.fetches)

    def lead(self, batch_size: int, left_out: int = 0) -> Shape:
        if self.n_step:
            return (batch_size,)
        length = self.anchors.length - left_out
        return (length, batch_size) if self.time_major else (batch_size, length)

    def needed(self, batch_size: int) -> int:
        """How many anchors the buffer must offer."""
        return 1 if self.replace else batch_size


def windows(
    columns: Columns | None,
    length: int,
    cross_episodes: bool,
    pad: str | None,
    shift: Entries,
    fields: Entries | None,
    time_major: bool,
    per_episode: bool,
) -> Recipe:
    length = integer("length", length)
    check_pad("pad", pad)
    if pad and cross_episodes:
        raise ValueError(
            "pad and cross_episodes exclude each other: crossing leaves nothing to pad"
        )
    reads = expand(columns, fields, shift) if columns else {}
    views: dict[View, int] = {}
    fetches = []
    for key, read in reads.items():
        for other in (*_WINDOW_MARKS, *reads.keys() - {key}):
            if key[: len(other)] == other:
                raise ValueError(f"fields: {quote(key)} collides with the batch's {quote(other)}")
        column = (columns or {})[read.field]
        number = views.setdefault(view_of(key, read, length, pad), len(views))
        fetches.append(Fetch(key, column, number, read.dtype or column.field.dtype))
    behind = max([0, *(-view.earliest for view in views)])
    ahead = max([0, *(view.shift for view in views)])
    anchors = Anchors(length, not cross_episodes, bool(pad), behind, ahead, per_episode)
    return Recipe(anchors, tuple(fetches), tuple(views), bool(time_major))


def windows_at_ids(columns: Columns | None, *options: Any) -> Recipe:
    recipe = windows(columns, *options)
    return replace(recipe, anchors=replace(recipe.anchors, given=True))


def episodes(
    columns: Columns | None,
    max_length: int,
    replacing: bool,
    fields: Entries | None,
    time_major: bool,
) -> Recipe:
    max_length = integer("max_length", max_length)
    recipe = windows(columns, max_length, False, "zero", (), fields, time_major, True)
    return replace(recipe, anchors=Anchors.episodes(max_length), replace=bool(replacing))


def transitions(columns: Columns | None, n_step: int, per_episode: bool) -> Recipe:
    n_step = integer("n_step", n_step)
    fetches: list[Fetch] = []
    sums: list[Fetch] = []
    for key, column in (columns or {}).items():
        role, dtype = column.field.role, column.field.dtype
        if role is not Role.ARRIVAL:
            fetches.append(Fetch(key, column, 0, dtype))
        if role is not Role.AGENT:
            summed = key[0] == "reward" and n_step > 1
            (sums if summed else fetches).append(Fetch(("next", *key), column, 1, dtype))
    anchors = Anchors(2, per_episode=per_episode)
    return Recipe(anchors, tuple(fetches), (View(), View()), n_step=n_step, sums=tuple(sums))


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
