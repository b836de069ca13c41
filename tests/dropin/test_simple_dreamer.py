import numpy as np
import pytest
import torch

from gpu_replay.dropin.simple_dreamer import ReplayBuffer

from ..helpers import assert_shares, distinct


def numbered(device, lengths=(9, 2, 6)):
    buffer = ReplayBuffer(2, 4, device=device)
    for number, length in enumerate(lengths):
        t = np.arange(length) + 10 * number
        buffer.add_episode(
            np.ones((length, 2, 2), np.uint8) * t[:, None, None].astype("u1"), t + 1, t + 0.5
        )
    return buffer


def test_short_episodes_repeat_their_end_with_zero_reward(device):
    obs, actions, rewards = batch = numbered(device).sample_batch(64)
    assert [x.shape for x in batch] == [(64, 4, 2, 2), (64, 4), (64, 4)]
    assert {x.dtype for x in batch} == {torch.float32}
    long = {tuple(range(t, t + 4)) for t in (20, 21, 22)}
    assert distinct(obs[..., 1, 1]) == {(10, 11, 11, 11), *long}
    assert torch.equal(actions, obs[..., 0, 0] + 1)
    assert distinct(rewards - 0.5) == {(10, 11, -0.5, -0.5), *long}


@pytest.mark.large
def test_an_episode_is_drawn_first(device):
    assert_shares(numbered(device).sample_batch(6000)[1][:, 0], {11: 3, 21: 1, 22: 1, 23: 1})


def test_it_keeps_copies_and_refuses_broken_episodes(device):
    buffer = ReplayBuffer(1, 2, device=device)
    with pytest.raises(ValueError, match="empty"):
        buffer.sample_batch(1)
    obs = np.ones((2, 3))
    buffer.add_episode(obs, np.ones((3, 1)), [1, 2])
    obs += 1
    for bad in ((obs[:0], obs[:0, :1], []), (obs, obs[:1, :1], [1, 2]), (obs.T, obs.T, [1, 2, 3])):
        with pytest.raises(ValueError, match="expected"):
            buffer.add_episode(*bad)
    (episode,) = buffer.episodes
    assert (episode["obs"].sum(), episode["rewards"].tolist()) == (6, [1, 2])
