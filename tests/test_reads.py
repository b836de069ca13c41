"""Reads with their own rows, padding and dtype. The state machine covers their combinations."""

import numpy as np
import pytest
import torch

from gpu_replay import Quantize, Read

from .helpers import distinct, filled, numbered


def test_a_stack_holds_nothing_of_the_episode_before_or_of_evicted_rows(target):
    buffer = filled(target, 6, [5, 3])
    fields = {pad: Read("step", stack=3, pad=pad) for pad in ("edge", "zero")}
    batch = buffer.sample(64, 1, fields=fields)
    assert distinct(batch["edge"][:, 0]) == {(2, 3, 4), (5, 5, 5), (5, 5, 6), (5, 6, 7)}
    assert distinct(batch["zero"][:, 0]) == {(2, 3, 4), (0, 0, 5), (0, 5, 6), (5, 6, 7)}


@pytest.mark.parametrize("time_major", [False, True])
def test_each_tensordict_has_the_batch_size_that_its_tensors_share(target, time_major):
    buffer = target.buffer(8)
    steps = numbered([5])
    buffer.extend({"obs": {"a": steps["step"], "b": -steps["step"]}, "is_last": steps["is_last"]})
    fields = {"then": Read("obs", 1), ("then", "b"): Read(("obs", "b"), 0, 4), "x": ("obs", "a")}
    batch = buffer.sample(2, 5, fields=fields, time_major=time_major)
    sizes = [(), (4, 2)] if time_major else [(2,), (2, 4)]
    assert [batch.batch_size, batch["then"].batch_size] == sizes
    keys = [("then", "a"), ("then", "b"), "x"]
    got = [batch[key].select(int(time_major), 0).tolist() for key in keys]
    assert got == [[1, 2, 3, 4], [0, -1, -2, -3], [0, 1, 2, 3, 4]]
    assert buffer.sample(2, 5, fields=fields, time_major=time_major, out=batch) is batch


def test_a_list_chooses_fields(target):
    buffer = target.buffer(4)
    buffer.add({"a": 1, "b": 2, "is_last": True})
    for chosen in (["b"], []):
        assert {"a", "b"} & set(buffer.sample(1, 1, fields=chosen).keys()) == set(chosen)


def test_two_reads_of_a_noisy_field_get_their_own_noise(target):
    buffer = target.buffer(4, codecs={"x": Quantize(noise=True)})
    buffer.extend({"x": np.zeros((3, 50), np.uint8), "is_last": [0, 0, 0]})
    batch = buffer.sample(2, 3, fields={"all": "x", "one": Read("x", 0, 1), "two": Read("x", 1)})
    rows = torch.cat([batch[key].flatten(0, 1) for key in ("all", "one", "two")])
    assert len(distinct(rows)) == 12


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"x": Read("nothing")}, "among 'step'"),
        ({"x": Read("step", 3)}, "offset"),
        ({"x": Read("step", -1)}, "offset"),
        ({"x": Read("step", 1, 3)}, "length"),
        ({"x": Read("step", stack=0)}, "stack"),
        ({"x": Read("step", pad="wrap")}, "pad"),
        ({"x": Read("step", dtype=torch.int8)}, "dtype"),
        ({"id": "step"}, "collides"),
        ({"x": "step", ("x", "y"): "step"}, "collides"),
        ("step", "a list of keys"),
    ],
)
def test_a_bad_read_is_named(target, fields, words):
    with pytest.raises(ValueError, match=words):
        filled(target, 8, [8]).sample(1, 3, fields=fields)


@pytest.mark.parametrize("cross_episodes", [False, True])
def test_burn_in_rows_come_before_the_anchor_and_are_zero_before_its_episode(
    target, cross_episodes
):
    buffer = target.buffer(8)
    buffer.extend(numbered([5, 4], 1))  # Row 1 is evicted, so no window may start before row 4.
    fields = {"step": "step", "state": Read("step", 0, 1)}
    batch = buffer.sample(200, 2, burn_in=2, cross_episodes=cross_episodes, fields=fields)
    inside = {(2, 3, 4, 5), (0, 0, 6, 7), (0, 6, 7, 8), (6, 7, 8, 9)}
    assert distinct(batch["step"]) == inside | ({(3, 4, 5, 6)} if cross_episodes else set())
    assert torch.equal(batch["id"], batch["step"] - 1)
    assert torch.equal(batch["valid"], batch["step"] > 0)
    assert torch.equal(batch["state"], batch["step"][:, :1])


def test_a_transition_has_its_histories_on_both_levels(target):
    buffer = target.buffer(8)
    buffer.add_episode({"obs": [1, 2, 3], "action": [10, 11], "reward": [5, 6], "big": [0, 0, 0]})
    fields = {"action": "action", "reward": "reward", "past": Read("action", shift=-1, stack=2)}
    batch = buffer.sample_transitions(64, fields=fields)
    keys = ("past", "action", ("next", "reward"), ("next", "past"))
    rows = distinct(torch.column_stack([batch[key] for key in keys]))
    assert rows == {(0, 0, 10, 5, 0, 10), (0, 10, 11, 6, 10, 11)}
    assert set(batch.keys()) == {"past", "action", "next", "id", "valid", "bootstrap"}
    for read, message in ((Read("obs", 1), "no offset"), (Read("reward", dtype=torch.half), "sum")):
        with pytest.raises(ValueError, match=message):
            buffer.sample_transitions(1, n_step=2, fields={"x": read})


@pytest.mark.parametrize("shape", [(5, 7, 3), (33, 40, 1), (2, 9)])
@pytest.mark.parametrize(
    ("codec", "given", "dtype"),
    [
        (None, torch.uint8, None),
        (None, torch.int64, None),
        (None, torch.uint8, torch.bfloat16),
        (Quantize(-0.5, 0.5), torch.uint8, None),
        (Quantize(-0.5, 0.5), torch.uint8, torch.float16),
    ],
)
def test_channels_first(target, shape, codec, given, dtype):
    buffer = target.buffer(4, codecs={"x": codec} if codec else None)
    buffer.add_episode({"x": torch.randint(torch.iinfo(given).max, (2, *shape), dtype=given)})
    read = Read("x", stack=2, dtype=dtype)
    batch = buffer.sample(
        2, 3, pad="zero", fields={"a": read, "b": read._replace(channels_first=1)}
    )
    assert torch.equal(batch["b"], batch["a"].movedim(-1, 3))
    assert batch["b"].is_contiguous()
