"""What the buffer should do, in plain Python: per env, a list of episodes of rows.

It forgets nothing. A row is live from its env's tail on.
"""

from dataclasses import dataclass, field

import numpy as np


@dataclass(eq=False)
class Episode:
    rows: list = field(default_factory=list)
    finished: bool = False


@dataclass(eq=False)
class Row:
    id: int
    env: int
    position: int
    episode: Episode
    index: int
    values: dict
    terminal: bool
    priority: float = 1.0

    @property
    def last(self):
        return self.episode.finished and self is self.episode.rows[-1]


class Model:
    def __init__(self, num_envs, size):
        self.size = size
        self.episodes = [[] for _ in range(num_envs)]
        self.tails, self.broken = [0] * num_envs, [False] * num_envs
        self.highest = None

    def rows(self, env):
        return [row for episode in self.episodes[env] for row in episode.rows]

    def is_live(self, row):
        return row.position >= self.tails[row.env]

    def live(self):
        return {row.id: row for env, tail in enumerate(self.tails) for row in self.rows(env)[tail:]}

    def resize(self, size):
        self.size = size
        self.tails = [max(tail, len(self.rows(env)) - size) for env, tail in enumerate(self.tails)]

    def evict(self, env, count):
        self.tails[env] = min(self.tails[env] + count, len(self.rows(env)))
        self.broken[env] |= self.tails[env] == len(self.rows(env))

    def add(self, env, values, first=False, last=False, terminal=False):
        episodes, position = self.episodes[env], len(self.rows(env))
        if first or self.broken[env] or not episodes or episodes[-1].finished:
            if episodes:
                episodes[-1].finished = True
            episodes.append(Episode())
        episode = episodes[-1]
        row_id = position * len(self.episodes) + env
        row = Row(row_id, env, position, episode, len(episode.rows), dict(values), bool(terminal))
        row.priority = self.highest or 1.0
        episode.rows.append(row)
        episode.finished, self.broken[env] = bool(last), False
        self.resize(self.size)

    def add_transition(self, env, seen, action, then, reward, terminated, truncated):
        rows = self.rows(env)
        continues = rows and not rows[-1].last and not self.broken[env]
        if not (continues and all(np.array_equal(rows[-1].values[k], seen[k]) for k in seen)):
            self.add(env, {**seen, "reward": np.zeros_like(reward)}, first=True)
        self.rows(env)[-1].values["action"] = action
        values = {**then, "reward": reward, "action": np.zeros_like(action)}
        self.add(env, values, last=terminated or truncated, terminal=terminated)

    def reweigh(self, ids, priorities):
        live = self.live()
        for i, priority in dict(zip(ids, priorities, strict=True)).items():
            if i in live:
                live[i].priority, self.highest = priority, max(priority, self.highest or 1.0)

    def emptiest(self):
        return min(range(len(self.episodes)), key=lambda env: len(self.rows(env)))

    def window(
        self, start, length, cross_episodes=False, pad=None, shift=None, drawn=True, burn_in=0
    ):
        """Each row of the window from `start` as a dict, or None if there is no such window."""
        if cross_episodes:
            rows = self.rows(start.env)[start.position :][:length]
        else:
            rows = start.episode.rows[start.index :][:length]
        may_pad = pad and start.episode.finished and (start.index == 0 or not drawn)
        if len(rows) < length and not may_pad:
            return None
        before = start.episode.rows[max(start.index - burn_in, 0) : start.index]
        if not all(map(self.is_live, before)):
            return None
        result = []
        for row in before + rows:
            entry = {
                **row.values,
                "id": row.id,
                "valid": True,
                "is_first": row.index == 0,
                "is_last": row.last,
                "is_terminal": row.terminal,
            }
            for key, offset in (shift or {}).items():
                episode, index = row.episode, row.index + offset
                nearest = episode.rows[min(max(index, 0), len(episode.rows) - 1)]
                unwritten = index >= len(episode.rows) and not episode.finished
                if unwritten or not self.is_live(nearest):
                    return None
                value = nearest.values[key]
                entry[key] = value if nearest.index == index else np.zeros_like(value)
            result.append(entry)
        filler = {key: np.zeros_like(value) for key, value in result[-1].items()}
        result = [{**filler, "id": -1}] * (burn_in - len(before)) + result
        if pad == "edge":
            filler.update({key: result[-1][key] for key in start.values})
        return result + [{**filler, "id": -1}] * (burn_in + length - len(result))

    def entry(self, start, length, read, **options):
        """What `read` gives for the window from `start`, or None if it would need a missing row."""
        pad, key = options.get("pad"), read.field
        options |= {"pad": pad and (read.pad or pad)}
        rows = (
            self.rows(start.env)[start.position :] if not pad else start.episode.rows[start.index :]
        )
        layers = []
        for shift in range(read.shift - (read.stack or 1) + 1, read.shift + 1):
            window = self.window(start, length, shift={key: shift}, **options)
            if window is None:
                return None
            values = [row[key] for row in window]
            for i in range(length if read.pad == "edge" else 0):
                row = rows[min(i, len(rows) - 1)]
                nearest = min(max(row.index + shift, 0), len(row.episode.rows) - 1)
                values[i] = row.episode.rows[nearest].values[key]
            layers.append(values[read.offset :][: read.length])
        return np.stack(layers, 1) if read.stack else np.array(layers[0])

    def windows(self, length, **options):
        found = {i: self.window(row, length, **options) for i, row in self.live().items()}
        return {i: window for i, window in found.items() if window}

    def history(self, row, read):
        """What `read` gives at one row of a transition, or None if it would need a missing row."""
        entry = self.entry(row, 1, read)
        return None if entry is None else entry[0]

    def whole_episodes(self):
        starts = [row for row in self.live().values() if row.index == 0]
        return [row.episode for row in starts if row.episode.finished]

    def transitions(self, n_step, gamma):
        result = {}
        for row in self.live().values():
            later = row.episode.rows[row.index + 1 :][:n_step]
            if not later:
                continue
            end = later[-1]
            result[row.id] = {
                **{key: value for key, value in row.values.items() if key != "reward"},
                **{("next", key): value for key, value in end.values.items() if key != "action"},
                ("next", "reward"): sum(gamma**k * r.values["reward"] for k, r in enumerate(later)),
                ("next", "terminated"): end.terminal,
                ("next", "truncated"): end.last and not end.terminal,
                "bootstrap": 0.0 if end.terminal else gamma ** len(later),
                "steps": len(later),
                "id": row.id,
                "valid": True,
            }
        return result
