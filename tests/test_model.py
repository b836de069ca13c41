"""Random histories of calls, with every field of every batch checked against the model."""

import pickle

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    precondition,
    rule,
    run_state_machine_as_test,
)

from gpu_replay import (
    Epochs,
    Hindsight,
    NotEnoughData,
    Online,
    Ordered,
    PerEpisode,
    Prioritized,
    Quantize,
    Read,
    Recent,
)

from .helpers import assert_same_bits, leaves
from .model import Model
from .targets import NUMPY

seeds = st.integers(0, 2**32 - 1)
rates = st.sampled_from([0.0, 0.1, 0.3, 0.6, 1.0])
lengths = st.integers(1, 6)
shifts = st.sampled_from(
    [None, None, {"action": -1}, {"reward": 1}, {"obs": -3, "pixel": 2}, {"pixel": -1, "obs": -1}]
)
layouts = st.sampled_from([{}, {}, {"cross_episodes": True}, {"pad": "edge"}, {"pad": "zero"}])
burn_ins = st.sampled_from([0, 0, 1, 3])
selectors = st.sampled_from([None, PerEpisode(), Online(), Recent(30), Prioritized(0.5, 0.7)])
WEIGHTED = (Recent, Prioritized)


@st.composite
def reads(draw, window):
    offset = draw(st.integers(0, window - 1))
    return Read(
        draw(st.sampled_from(["obs", "pixel", "reward"])),
        offset,
        draw(st.none() | st.integers(1, window - offset)),
        draw(st.sampled_from([0, 0, -1, -2, 1])),
        draw(st.sampled_from([None, None, 1, 3])),
        draw(st.sampled_from([None, "edge", "zero"])),
        draw(st.sampled_from([None, None, torch.float32, torch.bfloat16])),
    )


class History(RuleBasedStateMachine):
    """Drives the target, the model, and a NumPy buffer whose bits the target must match."""

    def __init__(self, target):
        super().__init__()
        self.target = target
        self.count = 5 if target.slow else 48

    @initialize(num_envs=st.sampled_from([None, 1, 2, 3]), size=st.integers(1, 13), seed=seeds)
    def create(self, num_envs, size, seed):
        self.envs = () if num_envs is None else (num_envs,)
        self.lanes = num_envs or 1
        self.model = Model(self.lanes, size)
        options = {"num_envs": num_envs, "seed": seed, "codecs": {"pixel": Quantize(0, 255)}}
        self.buffer = self.target.buffer(size * self.lanes, **options)
        self.reference = NUMPY.buffer(size * self.lanes, **options)

    def values(self, rng, *lead):
        return {
            "obs": rng.integers(1, 2**31, (*lead, 2), np.int32),
            "pixel": rng.integers(0, 256, (*lead, 3)).astype(rng.choice(["uint8", "float32"])),
            "action": rng.integers(1, 99, (*lead, 2)).astype(np.float32),
            "reward": rng.integers(-8, 9, lead).astype(np.float32),
        }

    def write(self, rng, method, *arguments, **options):
        getattr(self.reference, method)(*arguments, **options)
        if rng.random() < 0.5:
            arguments, options = map(self.target.put, arguments), self.target.put(options)
        getattr(self.buffer, method)(*arguments, **options)

    def shaped(self, tree, steps):
        """From `[lanes, T, ...]` to the leading shape that the call takes."""
        if isinstance(tree, dict):
            return {key: self.shaped(value, steps) for key, value in tree.items()}
        return tree.reshape(self.envs + ((steps,) if steps else ()) + tree.shape[2:])

    def mask(self, rng, masked):
        mask = rng.random(self.lanes) < (0.6 if masked else 1)
        return np.flatnonzero(mask), {"mask": mask.reshape(self.envs)} if masked else {}

    @rule(
        seed=seeds,
        steps=st.sampled_from([0, 0, 0, 1, 2, 5, 19]),
        rate=rates,
        masked=st.booleans(),
        marks=st.sampled_from([("first",), ("last",), ("first", "last"), ("last", "terminal")]),
    )
    def add(self, seed, steps, rate, masked, marks):
        rng = np.random.default_rng(seed)
        lead = (self.lanes, steps or 1)
        values = self.values(rng, *lead)
        flags = {mark: rng.random(lead) < rate for mark in marks}
        envs, options = self.mask(rng, masked)
        given = {f"is_{k}": v.astype(rng.choice(["bool", "float32"])) for k, v in flags.items()}
        self.write(rng, "extend" if steps else "add", self.shaped(values | given, steps), **options)
        for env in envs:
            for t in range(lead[1]):
                self.model.add(env, pick(values, env, t), **pick(flags, env, t))

    @rule(seed=seeds, steps=st.sampled_from([0, 0, 1, 3, 11]), rate=rates, masked=st.booleans())
    def add_transitions(self, seed, steps, rate, masked):
        rng = np.random.default_rng(seed)
        lead = (self.lanes, steps or 1)
        seen, then = self.values(rng, *lead), self.values(rng, *lead)
        flags = {key: rng.random(lead) < rate / 2 for key in ("terminated", "truncated")}
        envs, options = self.mask(rng, masked)
        keys = ("obs", "pixel")
        for env in envs:
            for t in range(lead[1]):
                for key in keys:  # Mostly carry on from the last observation, each key by itself.
                    if self.model.rows(env) and rng.random() > rate / 3:
                        seen[key][env, t] = self.model.rows(env)[-1].values[key]
                now, later = pick(seen, env, t), pick(then, env, t)
                self.model.add_transition(
                    env,
                    {key: now[key] for key in keys},
                    now["action"],
                    {key: later[key] for key in keys},
                    later["reward"],
                    **pick(flags, env, t),
                )
        del seen["reward"], then["action"]
        step = self.shaped({**seen, "next": then | flags}, steps)
        self.write(rng, "extend_transitions" if steps else "add_transition", step, **options)

    @rule(seed=seeds, rows=lengths, short=st.sets(st.sampled_from(["action", "reward"])))
    def add_episode(self, seed, rows, short):
        rng = np.random.default_rng(seed)
        rows = min(rows, self.model.size)
        values, terminal = self.values(rng, rows), rng.random(rows) < 0.3
        steps = {**values, "is_terminal": terminal}
        if "action" in short:
            steps["action"], values["action"][-1] = values["action"][:-1], 0
        if "reward" in short:
            steps["reward"], values["reward"][0] = values["reward"][1:], 0
        self.write(rng, "add_episode", steps)
        env = self.model.emptiest()
        for t in range(rows):
            self.model.add(env, pick(values, t), t == 0, t == rows - 1, terminal[t])

    @precondition(lambda self: self.model.live())
    @rule(seed=seeds, lead=st.sampled_from([(), (7,), (3, 4), (2, 2, 2)]))
    def update(self, seed, lead):
        rng = np.random.default_rng(seed)
        live = self.model.live()
        ids = rng.choice([*live, *live, *range(-1, max(live) + 3)], lead)
        values = {key: self.values(rng, *lead)[key] for key in ("pixel", "action")}
        self.write(rng, "update", ids, values)
        for index in np.ndindex(lead):
            if ids[index] in live:
                live[ids[index]].values.update(pick(values, *index))

    @precondition(lambda self: self.model.live())
    @rule(seed=seeds, lead=st.sampled_from([(), (7,), (3, 4)]))
    def update_priorities(self, seed, lead):
        rng = np.random.default_rng(seed)
        live = self.model.live()
        ids = rng.choice([*live, *live, *range(-1, max(live) + 3)], lead)
        priorities = rng.choice([0, 0, 0.25, 1, 4, 9], lead).astype(rng.choice(["f4", "f8"]))
        self.write(rng, "update_priorities", ids, priorities)
        self.model.reweigh(ids.ravel().tolist(), priorities.ravel().tolist())

    def call(self, method, *arguments, **options):
        batch = getattr(self.buffer, method)(*arguments, **options)
        reference = getattr(self.reference, method)(*arguments, **options)
        if not isinstance(options.get("by"), WEIGHTED):
            assert_same_bits(batch, reference)
        return batch.cpu()

    def drawable(self, starts, by):
        live = self.model.live()
        return {i for i in starts if live[i].priority or not isinstance(by, Prioritized)}

    def check_tree(self, batch, ids, starts):
        """The weights are right, and the tree that was just used holds exactly the valid starts."""
        live, storage = self.model.live(), self.buffer._writer.backend.storage
        weights = torch.tensor([live[i].priority for i in ids]) ** (0.5 * -0.7)
        got = batch.pop("weight")
        torch.testing.assert_close(got, (weights / weights.max())[:, None].expand_as(got).float())
        marked = max(storage.trees.values(), key=lambda tree: tree.used).tensors[1]
        slots = {storage.slot(live[i].env, live[i].position) for i in starts}
        assert set(marked.nonzero()[:, 0].tolist()) == slots

    def refuses(self, error, method, *arguments, **options):
        with pytest.raises(error):
            getattr(self.reference, method)(*arguments, **options)
        try:
            batch = getattr(self.buffer, method)(*arguments, **options)
        except error:
            return
        assert self.target.deferred
        failed = ~batch["valid"].reshape(len(batch), -1)[:, options.get("burn_in", 0)]
        assert batch["pixel"][failed].isnan().all()
        assert (batch["id"][failed] == -1).all()
        assert failed.all() if error is NotEnoughData else failed.any()
        with pytest.raises(error):
            self.buffer.check()

    @rule(
        length=lengths,
        layout=layouts,
        shift=shifts,
        burn_in=burn_ins,
        time_major=st.booleans(),
        by=selectors,
    )
    def sample(self, length, layout, shift, burn_in, time_major, by):
        if by == Online() and "pad" in layout:
            return
        options = {**layout, "shift": shift, "burn_in": burn_in}
        windows = self.model.windows(length, **options)
        assert self.buffer.count_windows(length, **options) == len(windows)
        options["by"], drawable = by, self.drawable(windows, by)
        assert self.buffer.can_sample(length, **options) == bool(drawable)
        if not drawable:
            self.refuses(NotEnoughData, "sample", 2, length, **options)
            return
        batch = self.call("sample", self.count, length, time_major=time_major, **options)
        batch = batch.transpose(0, 1) if time_major else batch
        starts = batch["id"][:, burn_in].tolist()
        if isinstance(by, Prioritized):
            self.check_tree(batch, starts, windows)
        check(batch, [windows[start] for start in starts])
        if self.target is NUMPY:  # No valid window is left out.
            starts = self.call("sample", 6000, length, **options)["id"][:, burn_in]
            assert set(starts.tolist()) == drawable

    @rule(length=lengths, layout=layouts, shift=shifts, size=st.sampled_from([3, 7, 40]))
    def passes(self, length, layout, shift, size):
        windows = self.model.windows(length, shift=shift, **layout)
        options = {**layout, "shift": shift}
        if not windows:
            for by in (Epochs(), Ordered()):
                self.refuses(NotEnoughData, "sample", 2, length, by=by, **options)
            return
        size = 40 if self.target.slow and len(windows) > 7 else size
        turns = range(0, len(windows), size)
        batch = torch.cat(
            [self.call("sample", size, length, by=Ordered(), **options) for _ in turns]
        )
        check(batch[: len(windows)], list(windows.values()))
        assert not any(x.any() for key, x in batch[len(windows) :].items() if key != "id")
        batch = self.call("sample", 2 * len(windows), length, by=Epochs(), **options)
        for epoch in batch["id"][:, 0].chunk(2):
            assert sorted(epoch.tolist()) == sorted(windows)

    @rule(data=st.data(), length=lengths, layout=layouts, time_major=st.booleans())
    def sample_reads(self, data, length, layout, time_major):
        fields = {name: data.draw(reads(length)) for name in ("a", "b")}
        entries = {
            start: [self.model.entry(row, length, read, **layout) for read in fields.values()]
            for start, row in self.model.live().items()
        }
        entries = {
            start: pair for start, pair in entries.items() if all(x is not None for x in pair)
        }
        assert self.buffer.can_sample(length, fields=fields, **layout) == bool(entries)
        if entries:
            count = 2000 if self.target is NUMPY else self.count
            batch = self.call(
                "sample", count, length, fields=fields, time_major=time_major, **layout
            )
            got = {key: batch[key].movedim(int(time_major), 0) for key in ("id", *fields)}
            starts = got["id"][:, 0].tolist()
            assert self.target is not NUMPY or set(starts) == set(entries)
            for i, (name, read) in enumerate(fields.items()):
                wanted = torch.from_numpy(np.array([entries[start][i] for start in starts]))
                assert torch.equal(got[name], wanted.to(read.dtype or got[name].dtype))

    @rule(
        seed=seeds, change=st.sampled_from(["evict", "resize", "pickle"]), size=st.integers(1, 13)
    )
    def rearrange(self, seed, change, size):
        rng = np.random.default_rng(seed)
        if change == "evict":
            counts = rng.integers(0, 4, self.lanes)
            for buffer in (self.buffer, self.reference):
                buffer.evict(counts)
            for env, count in enumerate(counts):
                self.model.evict(env, count)
        elif change == "resize":
            for buffer in (self.buffer, self.reference):
                buffer.resize(size * self.lanes)
            self.model.resize(size)
        else:  # Each loads what the other backend saved.
            saved = [pickle.dumps(buffer) for buffer in (self.reference, self.buffer)]
            self.buffer, self.reference = self.target.loads(saved[0]), NUMPY.loads(saved[1])
            self.model.broken = [True] * self.lanes

    @rule(n_step=st.sampled_from([1, 1, 2, 3, 20]), by=selectors)
    def sample_transitions(self, n_step, by):
        transitions = self.model.transitions(n_step, 0.5)
        options = {"n_step": n_step, "gamma": 0.5, "with_steps": True, "by": by}
        if not self.drawable(transitions, by):
            self.refuses(NotEnoughData, "sample_transitions", 2, **options)
            return
        batch = self.call("sample_transitions", self.count, **options).unsqueeze(1)
        ids = batch["id"][:, 0].tolist()
        if isinstance(by, Prioritized):
            self.check_tree(batch, ids, transitions)
        check(batch, [[transitions[i]] for i in ids])

    @rule(read=reads(1), n_step=st.sampled_from([1, 3]), by=selectors)
    def sample_histories(self, read, n_step, by):
        read = read._replace(length=None, stack=read.stack or 2)
        live, pairs = self.model.live(), {}
        for i in self.drawable(self.model.transitions(1, 1), by):
            row = live[i]
            later = row.episode.rows[row.index + 1 :][:n_step][-1]
            pair = self.model.history(row, read), self.model.history(later, read)
            if all(x is not None for x in pair):
                pairs[i] = pair
        if not pairs:
            return
        count = 4000 if self.target is NUMPY else self.count
        batch = self.call("sample_transitions", count, n_step=n_step, fields={"a": read}, by=by)
        ids = batch["id"].tolist()
        assert self.target is not NUMPY or set(ids) == set(pairs)
        for side, got in enumerate((batch["a"], batch["next", "a"])):
            wanted = torch.from_numpy(np.array([pairs[i][side] for i in ids]))
            assert torch.equal(got, wanted.to(got.dtype))

    @rule(strategy=st.sampled_from(["future", "final", "episode"]))
    def sample_hindsight(self, strategy):
        live, goals = self.model.live(), {}
        for i in self.model.transitions(1, 1):
            episode = live[i].episode
            rows = list(filter(self.model.is_live, episode.rows))[1:]
            rows = {"future": episode.rows[live[i].index + 1 :], "final": rows[-1:]}.get(
                strategy, rows
            )
            if episode.finished or strategy != "final":
                goals[i] = {tuple(row.values["obs"].tolist()) for row in rows}
        hindsight = Hindsight(lambda a, g: (a == g).all(1), strategy, 1, goal="obs", achieved="obs")
        if not goals:
            self.refuses(NotEnoughData, "sample_transitions", 2, hindsight=hindsight)
            return
        count = 20_000 if self.target is NUMPY else self.count
        batch = self.call("sample_transitions", count, hindsight=hindsight, with_steps=True)
        seen = set(zip(batch["id"].tolist(), map(tuple, batch["obs"].tolist()), strict=True))
        allowed = {(i, goal) for i in goals for goal in goals[i]}
        assert seen == allowed if self.target is NUMPY else seen <= allowed

    @rule(count=st.integers(1, 4), replace=st.booleans())
    def sample_episodes(self, count, replace):
        episodes = self.model.whole_episodes()
        arguments = ("sample_episodes", count, self.model.size)
        if len(episodes) < (1 if replace else count):
            self.refuses(NotEnoughData, *arguments, replace=replace)
            return
        batch = self.call(*arguments, replace=replace)
        starts = batch["id"][:, 0].tolist()
        assert replace or len(set(starts)) == count
        windows = {
            e.rows[0].id: self.model.window(e.rows[0], self.model.size, pad="zero")
            for e in episodes
        }
        check(batch, [windows[start] for start in starts])

    @precondition(lambda self: self.model.live())
    @rule(seed=seeds, length=lengths, layout=layouts, shift=shifts, burn_in=burn_ins)
    def read(self, seed, length, layout, shift, burn_in):
        layout = {**layout, "burn_in": burn_in}
        windows = self.model.windows(length, shift=shift, drawn=False, **layout)
        if windows:
            ids = self.target.put(list(windows))
            check(self.call("read", ids, length, shift=shift, **layout), list(windows.values()))
        others = sorted(set(range(-1, max(self.model.live()) + 3)) - set(windows))[-8:]
        bad = int(np.random.default_rng(seed).choice(others))
        self.refuses(ValueError, "read", [*list(windows)[:1], bad], length, shift=shift, **layout)

    def teardown(self):
        if not hasattr(self, "model"):
            return
        live, stats = self.model.live(), self.buffer.stats()
        assert len(self.buffer) == stats["rows"] == len(live)
        assert stats["episodes"] == len({row.episode for row in live.values()})
        assert stats["episodes_added"] == sum(map(len, self.model.episodes))
        assert stats["whole_episodes"] == len(self.model.whole_episodes())
        if live:
            check(self.call("read", list(live), 1), list(self.model.windows(1).values()))
        self.buffer.check()


def pick(arrays, *index):
    return {key: np.array(value[index]) for key, value in arrays.items()}


def check(batch, windows):
    got = leaves(batch)
    assert got.keys() == windows[0][0].keys()
    for key, tensor in got.items():
        wanted = np.array([[row[key] for row in window] for window in windows])
        assert torch.equal(tensor, torch.from_numpy(wanted).to(tensor.dtype)), key


def test_every_batch_matches_the_model(target):
    # On a GPU the time goes into compiling a kernel for each new mix of dtypes and options.
    examples = 25 if target.slow else 6 if target.name == "cuda-triton" else 200
    run_state_machine_as_test(
        lambda: History(target),
        settings=settings(
            max_examples=examples,
            stateful_step_count=30,
            derandomize=True,
            database=None,
            deadline=None,
            phases=[Phase.generate] + ([Phase.shrink] if target is NUMPY else []),
            suppress_health_check=list(HealthCheck),
        ),
    )
