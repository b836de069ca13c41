"""The bookkeeping of new rows: cursors, flags, the episode table and the start queues.

Values are per env. With a `Timeline` they have a last dimension for time, and cursors are columns.
"""

from typing import Any

from ...runtime.arrays import Array, Namespace
from ...store.episodes import FINISHED, FIRST, LAST, MASK, NEVER, TERMINAL, Queue
from ...store.priorities import TOP
from ...store.storage import Storage


class Instant:
    """Scans over time, for a single step without that dimension."""

    @staticmethod
    def total(x: Array) -> Array:
        return x

    peak = final = total

    @staticmethod
    def previous(x: Array, initial: Array) -> Array:
        return initial


class Timeline:
    """Scans over the last dimension."""

    def __init__(self, xp: Namespace) -> None:
        self._xp = xp
        self.total, self.peak = xp.cumsum, xp.cummax

    @staticmethod
    def final(x: Array) -> Array:
        return x[:, -1:]

    def previous(self, x: Array, initial: Array) -> Array:
        return self._xp.concatenate([initial, x[:, :-1]], 1)


def record(
    xp: Namespace,
    time: Any,
    storage: Storage,
    env: Array,
    first: Array,
    last: Array,
    terminal: Array,
    present: Array | None,
) -> tuple[Array, Array]:
    """Append the rows that are `present`; None stands for all, in a single step.

    Returns their positions, and their slots: the spare one for a row that is absent, or evicted
    by this same write. With `EVERY` env, only the slots outlast the call.
    """
    size, spare, one = xp.number(storage.size), xp.number(storage.spare), xp.number(1)
    base = storage.base(env)
    pos, closed = xp.take(storage.head, env), xp.take(storage.closed, env)
    follows_an_end = time.previous(last, closed != xp.number(0))
    first = follows_an_end if first is False else first | follows_an_end
    if present is not None:
        first = first & present
        pos = pos + time.total(present) - 1
    head = time.final(pos) + one
    tail = xp.maximum(xp.take(storage.tail, env), head - size)
    slot = base + pos % size
    if present is None:
        closed = last
    else:
        slot = xp.where(present & (pos >= tail), slot, spare)
        closed = xp.where(time.final(present), time.final(last) * FINISHED, closed)

    opened = xp.take(storage.opened, env)
    starting = xp.maybe(first)
    flags = first * FIRST if starting else 0
    if xp.maybe(last):
        flags = flags + last * LAST
    if terminal is not False and xp.maybe(terminal):
        flags = flags + terminal * TERMINAL
    xp.put(storage.flags, slot, flags)
    if starting:
        before = xp.where(first & (pos > tail), base + (pos - one) % size, spare)
        xp.put(storage.flags, before, xp.take(storage.flags, before) | LAST)
        opened = time.peak(xp.where(first, pos, opened))
        xp.put(storage.opened, env, time.final(opened))

    if storage.priorities is not None:
        xp.put(storage.priorities.masses, slot, storage.priorities.state[TOP])
    age = pos - opened
    for queue in storage.queues.values():
        enqueue(xp, time, storage, queue, env, pos, slot, age, present)
    xp.put(storage.head, env, head)
    xp.put(storage.tail, env, tail)
    xp.put(storage.closed, env, closed)
    return pos, slot


def enqueue(
    xp: Namespace,
    time: Any,
    storage: Storage,
    queue: Queue,
    env: Array,
    pos: Array,
    slot: Array,
    age: Array,
    present: Array | None,
) -> None:
    """Show new rows to a queue."""
    push = queue.rule.pushes(xp, age)
    if present is not None:
        push = push & present
    count, spare = xp.take(queue.pushed, env), xp.number(storage.spare)
    if xp.maybe(push):
        size, before, count = xp.number(storage.size), count, count + time.total(push)
        if present is None and queue.rule.onward != NEVER:
            entry = (
                storage.base(env) + before % size
            )  # After a row that does not push, this one is free.
        else:
            entry = storage.base(env) + (count - xp.number(1)) % size
            entry = xp.where(push if present is None else push & (slot != spare), entry, spare)
        xp.put(queue.entries, entry, pos - xp.minimum(age, xp.number(queue.rule.reach)))
        xp.put(queue.pushed, env, time.final(count))
    xp.put(queue.through, slot, count & xp.number(MASK))
