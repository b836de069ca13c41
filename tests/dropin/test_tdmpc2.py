from types import SimpleNamespace

import pytest
import torch
from tensordict import TensorDict

from gpu_replay.dropin.tdmpc2 import Buffer

from ..helpers import assert_shares, distinct


def episode(start, rows):
    t = torch.arange(start, start + rows).float()
    led = torch.where(t == start, torch.nan, t)
    values = {"obs": t[:, None].repeat(1, 3), "action": led[:, None].repeat(1, 2) + 0.5}
    return TensorDict(values | {"reward": -led, "terminated": led * 0 + (t == t[-1])}, [rows])


def empty(device, batch_size=64):
    cfg = SimpleNamespace(buffer_size=99, steps=12, batch_size=batch_size, horizon=2)
    return Buffer(cfg, device=device)


def numbered(device, batch_size=64):
    buffer = empty(device, batch_size)
    counts = [buffer.add(episode(10 * i, rows)) for i, rows in enumerate([6, 2, 3, 4])]
    assert (counts, buffer.num_eps, buffer.capacity) == ([1, 2, 3, 4], 4, 12)
    return buffer


def test_actions_and_rewards_lie_between_the_observations(device):
    *batch, task = numbered(device).sample()
    obs, action, reward, terminated = batch
    assert [x.shape for x in batch] == [(3, 64, 3), (2, 64, 2), (2, 64, 1), (2, 64, 1)]
    assert ({(x.dtype, x.is_contiguous()) for x in batch}, task) == ({(torch.float32, True)}, None)
    assert distinct(obs[..., 0].T) == {(t, t + 1, t + 2) for t in (3, 20, 30, 31)}
    t = obs[1:, :, :1]
    assert ((action == t + 0.5).all(), (reward == -t).all()) == (True, True)
    assert torch.equal(terminated, ((t == 5) | (t == 22) | (t == 33)).float())


@pytest.mark.large
def test_an_episode_is_drawn_first(device):
    assert_shares(numbered(device, 6000).sample()[0][0, :, 0], {3: 2, 20: 2, 30: 1, 31: 1})


def test_an_offline_set_with_tasks_and_nested_observations(device, monkeypatch):
    monkeypatch.setattr("gpu_replay.dropin.tdmpc2._CHUNK_BYTES", 300)
    data = torch.stack([episode(10 * i, 4) for i in range(3)]).exclude("terminated")
    data["task"] = torch.arange(3).int()[:, None].expand(3, 4)
    data["obs"] = TensorDict({"state": data.pop("obs")}, [3, 4])
    buffer = empty(device)
    assert buffer.load(data) == 3
    obs, _, reward, terminated, task = buffer.sample()
    assert (obs.batch_size, task.dtype, terminated.shape) == ((3, 64), torch.int32, reward.shape)
    assert distinct(obs["state"][0, :, 0]) == {0, 1, 10, 11, 20, 21}
    assert ((task == obs["state"][0, :, 0] // 10).all(), terminated.any()) == (True, False)
    with pytest.raises(ValueError, match="reward"):
        buffer.load(data.exclude("reward"))
    assert buffer.num_eps == 3
