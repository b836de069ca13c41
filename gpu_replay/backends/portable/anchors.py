"""Which starts each env offers. `env` is an index or an array of them, and so are the results."""

from typing import NamedTuple

from ...runtime.arrays import Array, Namespace
from ...store.anchors import Anchors
from ...store.episodes import FINISHED, FIRST, MASK, Queue
from ...store.storage import Storage


class Offer(NamedTuple):
    lower: Array
    """The oldest position that a window may start at."""
    upper: Array
    """No window may reach this position; across episodes, none may start at it."""
    lowest: Array
    """The queue's number for the oldest valid start or, without a queue, its position."""
    number: Array
    """How many valid starts follow from there."""
    fits: Array
    """The oldest one is `lower`, although the queue may hold an earlier row of that episode."""


def pushes_at(xp: Namespace, queue: Queue, env: Array, slot: Array) -> Array:
    """The env's pushes up to and including the live row in `slot`."""
    pushed = xp.take(queue.pushed, env)
    return pushed - ((pushed - xp.take(queue.through, slot)) & xp.number(MASK))


def pushes_through(xp: Namespace, storage: Storage, queue: Queue, env: Array, pos: Array) -> Array:
    return pushes_at(xp, queue, env, storage.slot(env, pos))


def episode_end(
    xp: Namespace, storage: Storage, env: Array, pos: Array, number: Array | None = None
) -> Array:
    """The position after the newest row in the episode of the live row `pos`.

    `number` is the table's `pushes_through` that row, for a caller that has it.
    """
    table, newest = storage.table, pos >= xp.take(storage.opened, env)
    if newest is True:
        return xp.take(storage.head, env)
    if number is None:
        number = pushes_through(xp, storage, table, env, pos)
    end = xp.take(table.entries, storage.slot(env, number))
    return xp.where(newest, xp.take(storage.head, env), end) if xp.maybe(newest) else end


def episode_start(
    xp: Namespace, storage: Storage, env: Array, pos: Array, number: Array | None = None
) -> Array:
    """The first row in the episode of the live row `pos`. If evicted, any row up to the tail."""
    if number is None:
        number = pushes_through(xp, storage, storage.table, env, pos)
    return xp.take(storage.table.entries, storage.slot(env, number - xp.number(1)))


def is_first(xp: Namespace, storage: Storage, env: Array, pos: Array) -> Array:
    return (xp.take(storage.flags, storage.slot(env, pos)) & FIRST) != 0


def is_finished(xp: Namespace, storage: Storage, env: Array) -> Array:
    return (xp.take(storage.closed, env) & FINISHED) != 0


def limits(xp: Namespace, storage: Storage, anchors: Anchors, env: Array) -> tuple[Array, Array]:
    """`Offer.lower` and `Offer.upper`. Shifted reads may not pad for evicted or future rows."""
    lower, upper = xp.take(storage.tail, env), xp.take(storage.head, env)
    if anchors.behind:
        safe = xp.minimum(lower + anchors.behind, episode_end(xp, storage, env, lower))
        lower = xp.where(is_first(xp, storage, env, lower), lower, safe)
    if anchors.ahead:
        safe = xp.maximum(upper - anchors.ahead, xp.take(storage.opened, env))
        upper = xp.where(is_finished(xp, storage, env), upper, safe)
    if not anchors.inside:
        upper = upper - xp.number(anchors.length - 1)
    return lower, upper


def is_start(
    xp: Namespace,
    storage: Storage,
    anchors: Anchors,
    env: Array,
    pos: Array,
    lower: Array,
    upper: Array,
) -> Array:
    """Whether a window starts at `pos`, given the `limits` of its env."""
    ok = (pos >= lower) & (pos < upper)
    if anchors.inside:
        fits = pos + anchors.length <= xp.minimum(episode_end(xp, storage, env, pos), upper)
        if anchors.padded:
            short = (pos < xp.take(storage.opened, env)) | is_finished(xp, storage, env)
            fits = fits | (short if anchors.given else short & is_first(xp, storage, env, pos))
        ok = ok & fits
    return ok


def offer(
    xp: Namespace,
    storage: Storage,
    anchors: Anchors,
    queue: Queue | None,
    env: Array,
    floor: Array | None = None,
) -> Offer:
    """With a `floor`, only the starts from that position on."""
    lower, upper = limits(xp, storage, anchors, env)
    if floor is not None:
        lower = xp.maximum(lower, floor)
    if queue is None:
        return Offer(lower, upper, lower, xp.maximum(upper, lower) - lower, True)
    span = anchors.span
    if anchors.padded:  # An open episode is in the queue already, but may not be padded.
        opened = xp.take(storage.opened, env)
        ready = is_finished(xp, storage, env) | (upper - opened >= span)
        upper = xp.where(ready, upper, opened)
    if anchors.padded or anchors.per_episode:
        end = xp.minimum(episode_end(xp, storage, env, lower), upper)
        fits = end - lower >= span
        if anchors.padded:
            fits = fits | is_first(xp, storage, env, lower)
        front = xp.minimum(lower + span, end)
        lowest = pushes_through(xp, storage, queue, env, front - 1) - fits * 1
    else:  # Each window is pushed by its last row, so the episode's bounds do not matter.
        front, fits = xp.minimum(lower + xp.number(span - 1), upper), False
        lowest = pushes_through(xp, storage, queue, env, front - xp.number(1))
    beyond = xp.take(queue.pushed, env)
    if anchors.padded or anchors.ahead or not anchors.inside:  # Otherwise `upper` is the head.
        beyond = pushes_through(xp, storage, queue, env, upper - 1)
    return Offer(lower, upper, lowest, (beyond - lowest) * (upper > lower), fits)
