"""Errors that only the device can see: the next call of that kind raises, as does `check`."""

import numpy as np
import pytest
import torch

from gpu_replay import NotEnoughData, Quantize

from .helpers import distinct, numbered, snapshot, transition

pytestmark = pytest.mark.deferred


def settle(target):
    if target.device == "cuda":
        torch.cuda.synchronize()


@pytest.mark.parametrize(
    "sample", [lambda b: b.sample(4, 3), lambda b: b.sample_transitions(4, n_step=2)]
)
def test_a_draw_from_nothing_is_loud_and_the_next_call_raises(target, sample):
    buffer = target.buffer(4, codecs={"pixel": Quantize()})

    def extend(lengths):
        steps = numbered(lengths, start=1)
        buffer.extend(steps | {"reward": steps["step"], "pixel": np.ones(sum(lengths))})

    extend([3])
    assert sample(buffer)["valid"].all()
    extend([1, 1, 1, 1])
    batch = sample(buffer)
    for key, tensor in batch.items(True, True):
        wanted = torch.nan if tensor.is_floating_point() else -1 if key == "id" else 0
        torch.testing.assert_close(tensor, torch.full_like(tensor, wanted), equal_nan=True)
    settle(target)
    assert buffer.sample(4, 1)["valid"].all()
    extend([3])
    with pytest.raises(NotEnoughData, match="earlier call"):
        sample(buffer)
    assert sample(buffer)["valid"].all()
    buffer.check()


def test_an_episode_that_is_too_long_is_never_cut(target):
    buffer = target.buffer(16)
    buffer.extend(numbered([2], start=1))
    buffer.sample_episodes(16, 2)
    buffer.extend(numbered([3], start=3))
    batch = buffer.sample_episodes(16, 2)
    assert distinct(batch["id"]) == {(0, 1), (-1, -1)}
    with pytest.raises(ValueError, match="max_length=2"):
        buffer.check()


def rows(obs, last=0):
    obs = np.float32(obs)
    return {"obs": obs, "action": np.zeros(obs.shape), "reward": obs, "is_last": obs * 0 + last}


@pytest.mark.parametrize(
    ("method", "bad"),
    [
        ("add", rows(255)),
        ("add", rows(0.5) | {"obs": np.nan}),
        ("add", rows(0.5, last=2)),
        ("extend", rows([0.5] * 300 + [-0.1])),
        ("add_episode", rows([0.5, 0.5], last=1)),
        ("add_episode", rows([0.5, 7.0])),
        ("add_transition", transition(0.0, 5.0, 1.5)),
    ],
)
def test_a_refused_write_stores_nothing_and_no_window_spans_the_gap(target, method, bad):
    buffer = target.buffer(4, codecs={"obs": Quantize()})
    buffer.extend(rows([0] * 6))
    before = snapshot(buffer)
    getattr(buffer, method)(target.put(bad))
    assert snapshot(buffer) == before
    settle(target)
    with pytest.raises(ValueError, match="refused on the device"):
        buffer.add(rows(1))
    buffer.extend(target.put(rows([1, 1])))
    buffer.check()
    assert distinct(buffer.sample(32, 2)["obs"]) == {(0, 0), (1, 1)}


def test_a_refused_update_stores_nothing(target):
    buffer = target.buffer(4, codecs={"obs": Quantize()})
    buffer.extend(rows([0, 0]))
    before = snapshot(buffer)
    values = target.put({"obs": [1.0, 9.0], "reward": [5.0, 5.0]})
    buffer.update(target.put([0, 1]), values)
    assert snapshot(buffer) == before
    with pytest.raises(ValueError, match="refused on the device"):
        buffer.check()
    buffer.update(target.put([0, -1]), values)  # Padding may hold anything.
    buffer.check()
    assert buffer.sample(1, 2)["reward"].tolist() == [[5, 0]]
