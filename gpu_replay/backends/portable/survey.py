"""Work off the hot path, for both backends. Those that return numbers wait for the device."""

from typing import NamedTuple

import torch

from ...runtime.arrays import Array
from ...store.anchors import PER_EPISODE, PRIORITIZED, Anchors
from ...store.episodes import FIRST, MASK, Queue, Rule
from ...store.storage import Storage
from .anchors import episode_start, is_start, limits, offer
from .record import Timeline, enqueue

_CHUNK = 1 << 18


class Totals(NamedTuple):
    rows: int = 0
    rows_added: int = 0
    episodes: int = 0
    """Those with a live row."""
    episodes_added: int = 0
    whole_episodes: int = 0


class Longest(NamedTuple):
    live: int
    """The most live rows in any episode."""
    whole: int
    """The most rows in a whole, finished one."""


def rows(storage: Storage) -> int:
    return int((storage.head - storage.tail).sum())


def offered(storage: Storage, anchors: Anchors, queue: Queue | None) -> Array:
    xp = storage.device.xp
    return offer(xp, storage, anchors, queue, xp.arange(storage.num_envs)).number.sum()


def count(storage: Storage, anchors: Anchors, queue: Queue | None) -> int:
    """How many anchors there are to draw from.

    For `PerEpisode` it counts episodes. For `Prioritized` it stops at the first.
    """
    if anchors.by != PRIORITIZED:
        return int(offered(storage, anchors, queue))
    xp, priorities = storage.device.xp, storage.priorities
    env = xp.arange(storage.num_envs)[:, None]
    lower, upper = limits(xp, storage, anchors, env)
    start, steps, span = 0, 64, int((upper - lower).max())
    while start < span:
        pos = lower + (xp.arange(steps) + start)
        ok = is_start(xp, storage, anchors, env, pos, lower, upper)
        if (ok & (priorities.masses[storage.slot(env, pos)] > 0) if priorities else ok).any():
            return 1
        start, steps = start + steps, min(8 * steps, max(_CHUNK // storage.num_envs, 1))
    return 0


def totals(storage: Storage) -> Totals:
    return Totals(
        rows(storage),
        int(storage.head.sum()),
        count(storage, Anchors(1, by=PER_EPISODE), storage.table),
        int(storage.table.pushed.sum()),
        count(storage, Anchors.episodes(1), storage.table),
    )


def longest(storage: Storage) -> Longest:
    """Goes through the table's live episodes, not through the rows."""
    xp, table = storage.device.xp, storage.table
    envs = xp.arange(storage.num_envs)[:, None]
    lengths = []
    for anchors in (Anchors(1, by=PER_EPISODE), Anchors.episodes(1)):
        lower, upper, lowest, number, _ = offer(xp, storage, anchors, table, envs)
        rank = xp.arange(max(int(number.max()), 1))
        start = xp.where(rank == 0, lower, table.entries[storage.slot(envs, lowest + rank)])
        end = table.entries[storage.slot(envs, lowest + rank + 1)]
        end = xp.where(rank == number - 1, upper, end)
        lengths.append(int(((end - start) * (rank < number)).max()))
    return Longest(*lengths)


def build_queue(storage: Storage, rule: Rule) -> Queue:
    """Index the live rows under a new rule, as if each env had begun at its oldest one."""
    queue = storage.new_queue(rule)
    xp, time = storage.device.xp, Timeline(storage.device.xp)
    env = xp.arange(storage.num_envs)[:, None]
    head, tail = storage.head[env], storage.tail[env]
    longest_ring = storage.size if storage.device.remote else int((head - tail).max())
    steps = max(_CHUNK // storage.num_envs, 1)
    opened = tail if rule.period == 1 else oldest_starts(storage)[:, None]
    for start in range(0, longest_ring, steps):
        pos = tail + (xp.arange(min(steps, longest_ring - start)) + start)
        present = pos < head
        slot = xp.where(present, storage.slot(env, pos), storage.spare)
        opened = time.peak(xp.where((storage.flags[slot] & FIRST) != 0, pos, time.final(opened)))
        enqueue(xp, time, storage, queue, env, pos, slot, pos - opened, present)
    return queue


def oldest_starts(storage: Storage) -> Array:
    """Where each env's oldest episode began, evicted or not. A `period` is counted from there."""
    xp, tail = storage.device.xp, storage.tail
    start = xp.minimum(episode_start(xp, storage, xp.arange(storage.num_envs), tail), tail)
    return xp.where(storage.opened <= tail, storage.opened, start)


def rebuild_table(storage: Storage, episodes: torch.Tensor, starts: torch.Tensor) -> None:
    """Fill the table of a new storage, from the flags of the rows that were copied in.

    Their envs have had so many `episodes`, and `starts` are their `oldest_starts`. It works in the
    order of the slots, which takes fewer passes than `build_queue`.
    """
    envs, size, (entries, through, _) = storage.num_envs, storage.size, storage.table.tensors
    head, tail = storage.cursors_tensor[:2]
    flags, through = storage.flags_tensor[:-1].view(envs, size), through[:-1].view(envs, size)
    group, width = max(_CHUNK // size, 1), min(size, _CHUNK)
    blocks = [
        (slice(env, env + group), slice(at, at + width))
        for env in range(0, envs, group)
        for at in range(0, size, width)
    ]
    count = torch.zeros_like(head)
    for block in blocks:
        through[block] = (flags[block] & FIRST).cumsum(1, dtype=torch.int32) + count[
            block[0], None
        ].int()
        count[block[0]] = through[block][:, -1]
    # Slots before the oldest row's hold later rows.
    every, oldest = torch.arange(envs, device=head.device), tail % size
    wrapped = through[every, oldest] - (flags[every, oldest] & FIRST)
    base = episodes - count - wrapped
    for rows, part in blocks:
        offsets = torch.arange(part.start, min(part.stop, size), device=head.device)
        numbers = through[rows, part] + torch.where(
            offsets < oldest[rows, None], (base + count)[rows, None], base[rows, None]
        )
        through[rows, part] = numbers & MASK
        env, at = (flags[rows, part] & FIRST).nonzero(as_tuple=True)
        number, env = numbers[env, at] - 1, env + rows.start
        entries[env * size + number % size] = tail[env] + (offsets[at] - tail[env]) % size
    number = episodes - count - ((flags[every, oldest] & FIRST) == 0).long()
    entries[every * size + number % size] = starts
    storage.table.counts.copy_(episodes)
