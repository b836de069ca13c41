import pickle

import numpy as np
import pytest
import torch

from gpu_replay.dropin.storm import ReplayBuffer

from ..helpers import distinct

PATTERN = np.arange(24).reshape(2, 4, 3)


def rows(t):
    return (PATTERN + t[:, None, None, None]).astype(np.uint8), t, t + 0.5, t % 3 == 0


def numbered(device, on_gpu=True):
    buffer = ReplayBuffer((2, 4, 3), 2, 11, 8, on_gpu, device=device)
    for t in range(7):
        assert buffer.ready() == (t >= 5)
        buffer.append(*rows(np.array([t, 100 + t])))
    return buffer


def demonstrations(folder, protocol=None):
    data = dict(zip(("obs", "action", "reward", "done"), rows(np.arange(200, 204)), strict=True))
    (folder / "demo.pkl").write_bytes(pickle.dumps(data, protocol))
    return folder / "demo.pkl"


def check(batch):
    obs, action, reward, termination = (x.cpu() for x in batch)
    assert {(x.dtype, x.is_contiguous()) for x in batch} == {(torch.float32, True)}
    frames = torch.from_numpy(PATTERN).permute(2, 0, 1) + action[..., None, None, None]
    assert torch.allclose(obs, frames / 255)
    assert torch.equal(reward, action + 0.5)
    assert torch.equal(termination, (action % 3 == 0).float())
    return action


@pytest.mark.parametrize("on_gpu", [False, True])
def test_windows_are_channels_first_and_never_cross_the_write_position(device, on_gpu):
    buffer = numbered(device, on_gpu)
    steps = check(buffer.sample(65, 8, 3))
    assert (len(buffer), len(steps)) == (10, 64)
    assert distinct(steps) == {(t, t + 1, t + 2) for t in (2, 3, 4, 102, 103, 104)}


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_demonstrations_come_last(device, tmp_path, protocol):
    buffer = numbered(device)
    buffer.load_trajectory(demonstrations(tmp_path, protocol))
    steps = check(buffer.sample(6, 31, 3))
    assert (buffer.external_buffer_length, len(steps), steps[:6].max() < 200) == (4, 37, True)
    assert distinct(steps[6:]) == {(200, 201, 202), (201, 202, 203)}
    with pytest.raises(ValueError, match="batch_size: expected at least 2"):
        buffer.sample(1, 2, 3)
    assert np.array_equal(buffer.sample_external(1, 4)[0][0].cpu(), rows(np.arange(200, 204))[0])


@pytest.mark.parametrize("content", [pickle.dumps(print), pickle.dumps({"obs": 1}), b""])
def test_a_file_with_code_or_without_the_arrays_is_named(tmp_path, content):
    (tmp_path / "odd.pkl").write_bytes(content)
    with pytest.raises(ValueError, match=r"odd\.pkl"):
        numbered("cpu").load_trajectory(tmp_path / "odd.pkl")


def test_floats_that_are_no_bytes_are_refused(device):
    obs, *rest = rows(np.arange(2))
    with pytest.raises(ValueError, match="'obs'"):
        numbered(device).append(obs / 255, *rest)
