"""Which value of a write goes to which row: what `recipes.py` is to a batch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import torch

from ..errors import Key, quote
from ..store.schema import Field, Flag, Role

# The rows that a step can write to.
ROW = 0
"""The row that it appends. For a transition, that of its `next` observation."""
BEFORE = 1
"""The row of a transition's first observation."""
OPENING = 2
"""BEFORE, if the transition starts an episode and so appends that row too."""
ENDING = 3
"""ROW, if no later transition of the same write continues from it."""

_STEP_FLAGS = {("is_first",): "first", ("is_last",): "last", ("is_terminal",): "terminal"}
_TRANSITION_FLAGS = {("next", "truncated"): "last", ("next", "terminated"): "terminal"}
RESERVED = {
    *("id", "valid", "weight", "bootstrap", "next", "terminated", "truncated"),
    *("is_first", "is_last", "is_terminal"),
}


class Put(NamedTuple):
    """Store value number `source`, or zero if that is None, in the field's `target` rows."""

    key: Key
    source: int | None
    target: int = ROW
    front: int = 0
    """The value lacks so many steps at its start, which get zero,"""
    back: int = 0
    """and so many at its end."""


class Link(NamedTuple):
    """The value numbers of one observation in a transition."""

    key: Key
    before: int
    after: int


@dataclass(eq=False)
class Form:
    """The meaning of each value in a write with given keys. A mask is one more value, the last."""

    inputs: list[Field | Flag]
    puts: list[Put] = field(default_factory=list)
    links: list[Link] = field(default_factory=list)
    """Not empty if and only if the steps are transitions."""
    stacks: list[Link] = field(default_factory=list)
    """Observations with a FrameStack. Outside a transition, both numbers are the same."""
    first: int | None = None
    last: int | None = None
    terminal: int | None = None
    """In a transition this flag ends the episode too."""
    mask: int | None = None
    episode: bool = False
    """The steps are one whole episode, for the env that has had the fewest rows."""

    @cached_property
    def types(self) -> list[torch.dtype]:
        """The dtype of each value as host input arrives, and of an update's ids after them."""
        return [*(spec.stored for spec in self.inputs), torch.int64]


class Layout(NamedTuple):
    """What the keys of a write say by themselves."""

    flags: dict[str, int]
    """The value number of each flag, by its name in `Form`."""
    top: dict[Key, int]
    """The value number of each field."""
    under_next: dict[Key, int]

    def roles(self) -> dict[Key, Role]:
        if not self.under_next:
            named = {"action": Role.AGENT, "reward": Role.ARRIVAL}
            return {key: named.get(key[0], Role.OBSERVATION) for key in self.top}
        roles = dict.fromkeys(self.top, Role.AGENT)
        for key in self.under_next:
            roles[key] = Role.OBSERVATION if key in self.top else Role.ARRIVAL
        return roles


def step_layout(keys: Sequence[Key], episode: bool) -> Layout:
    flags = {_STEP_FLAGS[key]: i for i, key in enumerate(keys) if key in _STEP_FLAGS}
    if not (episode or "first" in flags or "last" in flags):
        raise ValueError(
            f"expected 'is_first' or 'is_last' to mark episodes, got {_list(keys)}. If a step "
            "holds an observation, an action and the `done` that followed them, use add_transition"
        )
    top = {key: i for i, key in enumerate(keys) if key not in _STEP_FLAGS}
    _refuse_reserved(top)
    if not top:
        raise ValueError(f"expected at least one field to store, got {_list(keys)}")
    return Layout(flags, top, {})


def transition_layout(keys: Sequence[Key]) -> Layout:
    if missing := [key for key in _TRANSITION_FLAGS if key not in keys]:
        raise ValueError(f"{_list(missing)} missing from the transition, which has {_list(keys)}")
    flags = {name: keys.index(key) for key, name in _TRANSITION_FLAGS.items()}
    rest = {key: i for i, key in enumerate(keys) if key not in _TRANSITION_FLAGS}
    top = {key: i for key, i in rest.items() if key[0] != "next"}
    under_next = {key[1:]: i for key, i in rest.items() if key[0] == "next"}
    _refuse_reserved(top | under_next)
    for key in top:
        if key[0] == "reward":
            raise ValueError(f"{quote(key)}: expected it under 'next', got it on the top level")
        for other in under_next.keys() - {key}:
            if other[: len(key)] == key[: len(other)]:
                raise ValueError(f"{quote(key)}: expected the same nesting under 'next'")
    if not top.keys() & under_next.keys():
        raise ValueError(
            "expected an observation, which is a key both on top and under 'next', "
            f"got {_list(keys)}"
        )
    return Layout(flags, top, under_next)


def append_form(
    keys: Sequence[Key],
    layout: Layout,
    fields: Mapping[Key, Field],
    masked: bool,
    short: Sequence[bool] | None,
) -> Form:
    """`short` is given for a whole episode, and says which values lack a row."""
    roles = layout.roles()
    _refuse_unknown(list(roles), fields)
    if missing := [key for key in fields if key not in roles]:
        raise ValueError(f"{_list(missing)} missing: every write must have {_list(list(fields))}")
    flags = layout.flags
    form = Form([Flag(key) for key in keys], episode=short is not None)
    form.first, form.last, form.terminal = (flags.get(n) for n in ("first", "last", "terminal"))
    for key, i in (*layout.top.items(), *layout.under_next.items()):
        form.inputs[i] = fields[key]
    if masked:
        form.mask = len(form.inputs)
        form.inputs.append(Flag(("mask",)))
    for key, stored in fields.items():
        role, top, after = stored.role, layout.top.get(key), layout.under_next.get(key)
        if stored.stack and top is not None:
            form.stacks.append(Link(key, top, top if after is None else after))
        if not layout.under_next:
            lacks = bool(short and short[layout.top[key]])
            front, back = lacks and role is Role.ARRIVAL, lacks and role is Role.AGENT
            form.puts.append(Put(key, top, ROW, int(front), int(back)))
        elif roles[key] is not role:
            raise ValueError(f"{quote(key)}: expected it {role.value}, got it {roles[key].value}")
        elif role is Role.AGENT:
            form.puts += [Put(key, None, ENDING), Put(key, top, BEFORE)]
        else:
            form.puts += [Put(key, top, OPENING), Put(key, after, ROW)]
            if top is not None and after is not None:
                form.links.append(Link(key, top, after))
    return form


def update_form(keys: Sequence[Key], fields: Mapping[Key, Field]) -> Form:
    _refuse_unknown(keys, fields)
    if stacked := [key for key in keys if fields[key].stack]:
        raise ValueError(
            f"{_list(stacked)}: the rows of a FrameStack share frames, so take no update"
        )
    return Form([fields[key] for key in keys], [Put(key, i) for i, key in enumerate(keys)])


def inner_ends(form: Form) -> list[tuple[int, slice]]:
    """The flags of a whole episode, by value number, and the rows where they must be false."""
    rows = ((form.first, slice(1, None)), (form.last, slice(-1)))
    return [(i, inner) for i, inner in rows if i is not None]


def stack_error(form: Form) -> ValueError:
    return ValueError(
        f"{_list([link.key for link in form.stacks])}: expected each stack to be the one before it "
        "plus a new frame, and an episode's first to be padded as its FrameStack says. Check "
        "FrameStack's `pad`, and that writing begins at a reset and skips no step"
    )


def _list(keys: Sequence[Key]) -> str:
    return ", ".join(map(quote, keys)) or "no keys"


def _refuse_unknown(keys: Sequence[Key], fields: Mapping[Key, Field]) -> None:
    if new := [key for key in keys if key not in fields]:
        raise ValueError(f"{_list(new)} not among the first write's fields, {_list(list(fields))}")


def _refuse_reserved(keys: Mapping[Key, int]) -> None:
    for key in keys:
        if key[0] in RESERVED:
            raise ValueError(
                f"{quote(key)}: a batch has a key of this name, so a field cannot. Rows are marked "
                "by 'is_first', 'is_last' and 'is_terminal'; add_transition takes 'terminated' and "
                "'truncated' under 'next'"
            )
