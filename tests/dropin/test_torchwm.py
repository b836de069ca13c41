import numpy as np
import pytest
import torch

from gpu_replay.dropin.torchwm import Episode, Memory

from ..helpers import assert_shares, distinct


def episode(start, size, terminated=True, reward=lambda t: t + 0.25):
    result, obs = Episode(lambda x: x.astype(np.uint8)), torch.zeros(2, 3)
    action = torch.zeros(2)  # Both tensors are reused.
    for t in range(start, start + size):
        result.append(obs.fill_(t), action.fill_(t + 0.5), reward(t), t == start + size - 1)
    if terminated:
        result.terminate(obs.fill_(start + size))
    return result


def numbered(device, size=3):
    memory = Memory(size, device=device)
    memory.append(episode(0, 9))
    memory.append([episode(10, 2), episode(20, 3), episode(30, 5)])
    return memory


@pytest.mark.parametrize("time_first", [False, True])
def test_windows_have_one_more_observation_than_actions(device, time_first):
    batch, lengths = numbered(device).sample(64, 3, time_first)
    x, u, r, t = (part.transpose(0, 1) if time_first else part for part in batch)
    assert [part.shape for part in (x, u, r, t)] == [(64, 4, 2, 3), (64, 3, 2), (64, 3), (64, 3)]
    assert [part.dtype for part in batch] == [torch.uint8, torch.float32, torch.float64, torch.bool]
    steps = x[..., 0, 0]
    assert distinct(steps) == {tuple(range(s, s + 4)) for s in (20, 30, 31, 32)}
    assert (u == steps[:, :-1, None] + 0.5).all()
    assert (r == steps[:, :-1] + 0.25).all()
    assert torch.equal(t, (steps[:, 1:] == 23) | (steps[:, 1:] == 35))
    assert torch.equal(lengths, torch.where(steps[:, 0] < 30, 3, 5))


@pytest.mark.large
def test_an_episode_is_drawn_first(device):
    starts = numbered(device).sample(6000, 3)[0][0][:, 0, 0, 0]
    assert_shares(starts, {20: 3, 30: 1, 31: 1, 32: 1})


@pytest.mark.parametrize(("time_first", "lead"), [(False, (5, 2)), (True, (2, 5))])
def test_a_trace_of_one_has_no_time_axis(device, time_first, lead):
    batch, _ = numbered(device).sample(5, time_first=time_first)
    assert [part.shape for part in batch] == [(*lead, 2, 3), (5, 2), (5,), (5,)]


@pytest.mark.parametrize(("size", "lengths"), [(3, [2, 3, 5]), (None, [9, 2, 3, 5])])
def test_episodes_can_be_counted_and_read_back(device, size, lengths):
    memory = numbered(device, size)
    assert (len(memory), memory.size, memory.episodes.maxlen) == (len(lengths), sum(lengths), size)
    assert [e.size for e in memory.episodes] == list(memory.eps_lengths) == lengths
    for key in "xurt":
        assert np.array_equal(getattr(memory.episodes[-1], key), getattr(episode(30, 5), key))


def test_an_unterminated_episode_gives_only_whole_windows(device):
    memory = Memory(device=device)
    memory.append([Episode(), episode(0, 4, terminated=False)])
    assert distinct(memory.sample(32, 2)[0][0][..., 0, 0]) == {(0, 1, 2), (1, 2, 3)}
    with pytest.raises(ValueError, match="No episodes with length >= 4"):
        memory.sample(1, 4)


def test_whole_rewards_do_not_make_later_ones_whole(device):
    memory = Memory(device=device)
    memory.append([episode(0, 1, reward=int), episode(7, 1)])
    assert distinct(memory.sample(32)[0][2]) == {0, 7.25}


def test_bad_calls_change_nothing(device):
    memory = Memory(2, device=device)
    with pytest.raises(ValueError, match="Memory is empty"):
        memory.sample(1)
    for bad in ([episode(0, 1), "text"], episode(0, 2, reward=lambda t: [t, t])):
        with pytest.raises(ValueError, match=r"can only append|for each step"):
            memory.append(bad)
    assert len(memory) == 0
