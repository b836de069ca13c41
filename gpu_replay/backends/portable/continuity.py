"""Whether a step carries on from the one before it: its observations, and its frame stacks."""

from typing import Any

from ...runtime.arrays import Array, Namespace, Scalars, against
from ...store.schema import Field
from ...store.storage import Column, Storage
from ...writing.forms import Form, Link


def frame(field: Field, stacks: Array, number: int) -> Array:
    return stacks[(..., number, *[slice(None)] * len(field.frame))]


def continuity(
    xp: Namespace,
    time: Any,
    storage: Storage,
    form: Form,
    values: list[Array],
    env: Array,
    first: Array | None,
    last: Array | None,
) -> tuple[Array, Array]:
    """Which steps start an episode, and which have a stack that a read would not rebuild."""
    starts = xp.take(storage.closed, env) != 0
    starts = starts if last is None else time.previous(last, starts)
    starts = starts if first is None else starts | first
    lead = () if xp is Scalars else starts.shape
    differs: Array = False
    for link in form.links or form.stacks:
        differs = differs | _differs(xp, time, storage, link, values, env, lead)
    if form.links:
        starts, wrong = starts | differs, False
    else:
        wrong = differs & (starts ^ True)
    for key, before, after in form.stacks:
        field = storage.columns[key].field
        assert field.stack is not None
        older = range(field.stack.frames - 1)
        if xp.maybe(starts):
            pad = frame(field, values[before], -1)
            if field.stack.pad == "zero":
                pad = storage.device.xp.full(field.packed, 0, field.carrier.name)
            for j in older:
                wrong = wrong | (starts & xp.differ(frame(field, values[before], j), pad, lead))
        for j in older if before != after else ():
            pair = frame(field, values[after], j), frame(field, values[before], j + 1)
            wrong = wrong | xp.differ(*pair, lead)
    return starts, wrong


def _differs(
    xp: Namespace,
    time: Any,
    storage: Storage,
    link: Link,
    values: list[Array],
    env: Array,
    lead: tuple[int, ...],
) -> Array:
    """Compares with the step before, which for the first of a write is the env's newest row."""
    column, now, earlier = storage.columns[link.key], values[link.before], values[link.after]
    field, newest = column.field, xp.take(storage.head, env) - 1
    if not field.stack:
        held = column.array[storage.slot(env, newest)]
        return xp.differ(now, time.previous(earlier, held), lead)
    # A transition repeats the stack before it. Any other step has moved on by a frame.
    frames, lag = field.stack.frames, int(link.before == link.after)
    differs: Array = False
    for j in range(lag, frames):
        held, live = _held(xp, storage, column, env, newest - (frames - 1 - j))
        unequal = xp.differ(
            frame(field, now, j - lag), time.previous(frame(field, earlier, j), held), lead
        )
        differs = differs | (unequal & time.previous(unequal | True, live))
    return differs


def _held(
    xp: Namespace, storage: Storage, column: Column, env: Array, pos: Array
) -> tuple[Array, Array]:
    """The frame that a read gives for `pos` of the newest episode, and whether it is still live."""
    field, opened = column.field, xp.take(storage.opened, env)
    row = xp.maximum(pos, opened)
    held = column.array[storage.slot(env, row)]
    if field.stack and field.stack.pad == "zero" and xp.maybe(pos < opened):
        zeros = storage.device.xp.full(field.packed, 0, field.carrier.name)
        held = xp.where(against(pos < opened, held), zeros, held)
    return held, row >= xp.take(storage.tail, env)
