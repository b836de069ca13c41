"""What a batch is made of: each sampling call's options, turned into anchors and fetches."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch

from ..errors import Key, integer, quote
from ..hindsight import GOAL, RELABELLED, Goals, Hindsight
from ..reads import Entries, Read, View, check_pad, expand, view_of
from ..selectors import Choice
from ..store.anchors import ONLINE, PRIORITIZED, UNIFORM, Anchors
from ..store.episodes import NEVER
from ..store.schema import Role, Shape
from ..store.storage import Column

type Columns = Mapping[Key, Column]


class Fetch(NamedTuple):
    """Copy `column` into the batch under `key`, from the rows of the recipe's view `view`."""

    key: Key
    column: Column
    view: int
    dtype: torch.dtype
    channels: int = 0
    """If not 0, the size of the field's last dimension, which moves to the front."""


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
WEIGHT = ("weight",)


@dataclass(frozen=True)
class Recipe:
    """A batch of windows, or with `n_step` one of transitions.

    Its outputs are the five marks, then any of RELABELLED, "steps" and WEIGHT, the sums, and the
    fetches.
    """

    anchors: Anchors
    fetches: tuple[Fetch, ...]
    views: tuple[View, ...]
    time_major: bool = False
    replace: bool = True
    n_step: int = 0
    sums: tuple[Fetch, ...] = ()
    """Fields that are summed, with discount, over the rows after the anchor."""
    burn_in: int = 0
    number: float = 0.0
    """`Prioritized`'s alpha, or the rate at which `Recent` decays."""
    goals: Goals | None = None
    with_steps: bool = False

    @cached_property
    def length(self) -> int:
        """The rows of the batch per anchor."""
        return 1 if self.n_step else self.burn_in + self.anchors.length

    @cached_property
    def marks(self) -> dict[Key, torch.dtype]:
        """The outputs that are not made from a field."""
        marks = dict(_TRANSITION_MARKS if self.n_step else _WINDOW_MARKS)
        if self.goals:
            marks[RELABELLED] = torch.bool
        if self.with_steps:
            marks["steps",] = torch.int64
        if self.anchors.by == PRIORITIZED:
            marks[WEIGHT] = torch.float32
        return marks

    def outputs(self, batch_size: int) -> tuple[Output, ...]:
        outputs = [Output(key, self.lead(batch_size), (), t) for key, t in self.marks.items()]
        for key, column, number, dtype, channels in self.sums + self.fetches:
            view, row = self.views[number], column.field.frame
            row = (channels, *row[:-1]) if channels else row
            row = (view.stack, *row) if view.stack else row
            outputs.append(Output(key, self.lead(batch_size, view.front + view.back), row, dtype))
        return tuple(outputs)

    @cached_property
    def noisy(self) -> bool:
        return any(fetch.column.field.noisy for fetch in self.fetches)

    def lead(self, batch_size: int, left_out: int = 0) -> Shape:
        if self.n_step:
            return (batch_size,)
        length = self.length - left_out
        return (length, batch_size) if self.time_major else (batch_size, length)

    def needed(self, batch_size: int) -> int:
        """How many anchors the buffer must offer."""
        return 1 if self.replace else batch_size


class _Fetches:
    """Collects fetches, and the views that they share."""

    def __init__(self) -> None:
        self.views: dict[View, int] = {}

    def make(self, key: Key, read: Read, column: Column, view: View) -> Fetch:
        number, field = self.views.setdefault(view, len(self.views)), column.field
        channels = field.frame[-1] if read.channels_first else 0
        return Fetch(key, column, number, read.dtype or field.dtype, channels)

    @property
    def behind(self) -> int:
        return max([0, *(-view.earliest for view in self.views)])


def _checked(recipe: Recipe) -> Recipe:
    keys = [output.key for output in recipe.outputs(1)]
    for i, key in enumerate(keys):
        for other in keys[:i]:
            if key[: len(other)] == other[: len(key)]:
                raise ValueError(f"fields: {quote(key)} collides with the batch's {quote(other)}")
    return recipe


def windows(
    columns: Columns | None,
    length: int,
    cross_episodes: bool,
    pad: str | None,
    shift: Entries,
    fields: Entries | None,
    burn_in: int,
    time_major: bool,
    choice: Choice,
) -> Recipe:
    length, burn_in, (by, number) = (
        integer("length", length),
        integer("burn_in", burn_in, 0),
        choice,
    )
    check_pad("pad", pad)
    if pad and cross_episodes:
        raise ValueError(
            "pad and cross_episodes exclude each other: crossing leaves nothing to pad"
        )
    if pad and by == ONLINE:
        raise ValueError("pad and Online exclude each other: its queue holds only full windows")
    made, fetches = _Fetches(), []
    for key, read in (expand(columns, fields, shift) if columns else {}).items():
        column = (columns or {})[read.field]
        view = view_of(key, read, column.field, burn_in + length, pad)
        fetches.append(made.make(key, read, column, view))
    margins = made.behind + burn_in, max([0, *(view.shift for view in made.views)])
    stride = length if by == ONLINE else 1
    anchors = Anchors(length, not cross_episodes, bool(pad), *margins, by, stride=stride)
    parts = anchors, tuple(fetches), tuple(made.views), bool(time_major)
    return _checked(Recipe(*parts, burn_in=burn_in, number=number))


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
    recipe = windows(columns, max_length, False, "zero", (), fields, 0, time_major, (UNIFORM, 0))
    return replace(recipe, anchors=Anchors.episodes(max_length), replace=bool(replacing))


def transitions(
    columns: Columns | None,
    n_step: int,
    fields: Entries | None,
    hindsight: tuple[Any, ...] | None,
    with_steps: bool,
    choice: Choice,
) -> Recipe:
    n_step, (by, number) = integer("n_step", n_step), choice
    goals = Goals(*hindsight) if hindsight else None
    if goals and n_step > 1:
        raise ValueError("hindsight and n_step exclude each other: only one reward is recomputed")
    made, ahead = _Fetches(), 0
    fetches: list[Fetch] = []
    sums: list[Fetch] = []
    reads = expand(columns, fields, ()) if columns else {}
    for key, read in reads.items():
        column = (columns or {})[read.field]
        if read.offset or read.length is not None:
            raise ValueError(f"fields[{quote(key)}]: a transition has no offset or length")
        view, role = view_of(key, read, column.field, 1, None), column.field.role
        # A history has a later version too, as far as `next` knows it: its action is still to come.
        history = not view.whole and (role is not Role.AGENT or view.shift < 0)
        if history or role is not Role.ARRIVAL:
            fetches.append(made.make(key, read, column, view))
        if history or role is not Role.AGENT:
            fetch = made.make(("next", *key), read, column, view._replace(origin=1))
            summed = read.field[0] == "reward" and n_step > 1 and not history
            if summed and (fetch.dtype != torch.float32 or fetch.channels):
                raise ValueError(f"fields[{quote(key)}]: an n_step sum comes as it is, in float32")
            (sums if summed else fetches).append(fetch)
        if view.shift > 0:
            ahead = max(ahead, view.shift + n_step - 1)
    if goals and columns:
        column = columns[goals.check(reads, {key: c.field for key, c in columns.items()})]
        read = reads[goals.goal]
        fetches.append(made.make(GOAL, read, column, View(origin=2)))
        ahead = NEVER if goals.strategy == "final" else ahead
    anchors = Anchors(2, behind=made.behind, ahead=ahead, by=by)
    parts = anchors, tuple(fetches), tuple(made.views)
    return _checked(
        Recipe(
            *parts,
            n_step=n_step,
            sums=tuple(sums),
            number=number,
            goals=goals,
            with_steps=bool(with_steps),
        )
    )


type Request = tuple[Any, ...]
"""The name of a builder and its options: constants, so that it can key a cache or be compiled."""


class Arguments(NamedTuple):
    """The options of a call that may change freely, with no new plan."""

    gamma: float = 0.0
    beta: Any = None
    """A number or a tensor. With None, `weight` holds each anchor's probability instead."""
    ids: Any = None
    hindsight: Hindsight | None = None


_BUILDERS: dict[str, Callable[..., Recipe]] = {
    "sample": windows,
    "read": windows_at_ids,
    "sample_episodes": episodes,
    "sample_transitions": transitions,
}


def build(columns: Columns | None, request: Request) -> Recipe:
    """Before the first write there are no `columns`, and this only checks the options."""
    return _BUILDERS[request[0]](columns, *request[1:])
