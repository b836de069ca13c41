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
