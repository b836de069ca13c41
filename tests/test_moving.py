"""Evicting, resizing and pickling, and where fields are kept."""

import io
import pickle
from unittest import mock

import numpy as np
import pytest
import torch

from gpu_replay import EpisodeBuffer, PerEpisode, Quantize, Read, ReplayBuffer
from gpu_replay.runtime.dtypes import SUPPORTED
from gpu_replay.store.storage import Storage, overflow

from .helpers import assert_same_bits, distinct, filled, numbered, snapshot, transition
from .targets import NUMPY


def test_a_resize_keeps_the_newest_rows_their_ids_and_the_open_episode(target):
    buffer = filled(target, 8, [11], finished=False)
    buffer.resize(12)
    buffer.extend(numbered([2], 11))
    assert buffer.sample(1, 10)["id"].tolist() == [list(range(3, 13))]
    buffer.resize(3, dtypes={"step": torch.float64})
    batch = buffer.sample(1, 3)
    assert (batch["step"].tolist(), batch["step"].dtype) == ([[10, 11, 12]], torch.float64)


def test_a_failed_resize_changes_nothing(target):
    buffer = filled(target, 8, [5, 6])
    before = snapshot(buffer)
    with pytest.raises(ValueError, match="cannot hold"):
        buffer.resize(9, dtypes={"step": torch.int8})
    with mock.patch.object(Storage, "__init__", side_effect=MemoryError):
        with pytest.raises(MemoryError, match="'step'"):
            buffer.resize(100)
        buffer._device.captured = True
        with pytest.raises(RuntimeError, match="CUDA graph"):
            buffer.resize(100)
    assert snapshot(buffer) == before


def test_a_transition_after_all_rows_were_evicted_is_kept(target):
    buffer = target.buffer(8)
    buffer.add_transition(transition(1, 0, 2))
    buffer.evict(99)
    buffer.add_transition(transition(2, 0, 3))
    assert buffer.sample_transitions(4)["obs"].tolist() == [2] * 4


def test_a_pickle_draws_on_as_its_buffer_does_and_its_next_row_starts_an_episode(target):
    buffer = filled(target, 8, [5, 6], finished=False)
    buffer.sample(3, 2)
    loaded = target.loads(pickle.dumps(buffer))
    assert_same_bits(loaded.sample(32, 3), buffer.sample(32, 3))
    loaded.extend(numbered([3], 11))
    assert distinct(loaded.sample(64, 3)["step"][:, 0]) == {6, 7, 8, 11}


def test_a_pickle_holds_only_live_rows_and_torch_opens_it_by_default_without_a_gpu():
    buffer = NUMPY.buffer(100_000, codecs={"image": Quantize(-1, 1, 4, True, torch.bfloat16)})
    rows = {str(dtype): torch.ones(3, 2).to(dtype) for dtype in SUPPORTED}
    buffer.extend(rows | {"image": torch.zeros(3, 1000), "is_last": [0, 0, 1]})
    file, state = io.BytesIO(), buffer.__getstate__()
    with mock.patch.object(
        ReplayBuffer, "__getstate__", return_value=state | {"device": "cuda:99"}
    ):
        torch.save(buffer, file)
    assert file.tell() < 20_000
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=None).to("cpu")
    assert_same_bits(loaded.sample(4, 3), buffer.sample(4, 3))


def test_a_pickle_of_a_later_format_is_refused():
    buffer = NUMPY.buffer(4)
    with pytest.raises(ValueError, match="upgrade"):
        buffer.__setstate__(buffer.__getstate__() | {"format": 99})


def test_host_fields_give_the_same_batches(target):
    buffers = [target.buffer(8, host=host) for host in (["obs"], ())]
    for buffer in buffers:
        buffer.extend({"obs": {"x": np.arange(70).reshape(10, 7)}, "is_last": np.zeros(10)})
        buffer.update([9], {"obs": {"x": np.zeros((1, 7), int)}})
    assert ("on the host" in repr(buffers[0])) == (target.device == "cuda")
    assert_same_bits(*(buffer.sample(16, 3) for buffer in buffers))
    with pytest.raises(ValueError, match="host: expected a field among 'step'"):
        target.buffer(8, host=["image"]).extend(numbered([3]))


@pytest.mark.parametrize(
    ("free", "moved"), [(80e9, []), (24e9, ["image"]), (8e9, ["image", "latent"])]
)
def test_only_as_many_of_the_widest_fields_go_to_the_host_as_must(free, moved):
    buffer = NUMPY.buffer(1)
    row = {"image": np.zeros(12288, np.uint8), "latent": torch.zeros(1024), "reward": 0}
    buffer.add(row | {"is_last": 0})
    assert overflow(list(buffer._writer.fields.values()), 10**6, free) == [(key,) for key in moved]


def test_an_episode_buffer_evicts_whole_episodes_and_stops_growing(target):
    with target.everywhere():
        buffer = EpisodeBuffer(3)
    for number, length in enumerate([2, 7, 1, 4, 7, 2, 3]):
        buffer.add({"step": np.arange(length)}, {"goal": [number, -number]})
    assert (list(buffer.lengths), len(buffer.rows)) == ([7, 2, 3], 12)
    assert buffer.rows.capacity <= 4 * 7
    assert buffer.episode(-1)["step"].tolist() == [0, 1, 2]
    batch = buffer.sample(32, 2, fields={"goal": Read("goal", 0, 1)}, by=PerEpisode())
    assert distinct(batch["goal"][:, 0]) == {(4, -4), (5, -5), (6, -6)}


def test_an_episode_buffer_widens_for_a_good_episode_and_loses_nothing_to_a_bad_one(target):
    with target.everywhere():
        buffer = EpisodeBuffer(2)
    buffer.add({"x": np.array([1, 2], np.uint8)})
    buffer.add({"x": np.array([3], np.uint8)})
    with pytest.raises(ValueError, match="'x'"):
        buffer.add({"x": np.zeros((9, 2))})
    assert (buffer.episode(0)["x"].tolist(), buffer.episode(0)["x"].dtype) == ([1, 2], torch.uint8)
    buffer.add({"x": np.array([0.5], np.float32)})
    assert [buffer.episode(i)["x"].tolist() for i in range(2)] == [[3], [0.5]]
