import numpy as np
import pytest
import torch

from gpu_replay import NotEnoughData
from gpu_replay.dropin.episodic_control import ExperienceReplay

from ..helpers import assert_shares, distinct


def numbered(device, size=6):
    """An episode of steps 0 to 4 at once, and then steps 5 to 7 one by one."""
    memory, t = ExperienceReplay(size, (2, 3), device), np.arange(5)
    memory.append_batch(np.ones((5, 2, 3)) * t[:, None, None] / 255, t + 10, t + 0.5)
    for t in range(5, 8):
        memory.append(torch.full((2, 3), t / 255), t + 10, t + 0.5, t == 6)
    return memory


def test_returns_and_rewards(device):
    memory = numbered(device)
    obs, action, value = memory.sample_returns(64)
    assert (obs.shape, obs.dtype, action.dtype) == ((64, 2, 3), torch.float32, torch.int64)
    assert distinct(action - 10) == set(range(2, 8))
    assert torch.equal(value, action - 9.5)
    assert torch.allclose(obs[:, 1, 2] * 255, action - 10.0)
    obs, action, reward, then, nonterminal = memory.sample_rewards(64)
    assert distinct(action - 10) == set(range(2, 7))
    assert torch.equal(reward, action - 9.5)
    assert torch.allclose(torch.stack([obs, then - 1 / 255])[..., 0, 0] * 255, action - 10.0)
    assert torch.equal(nonterminal, ((action != 14) & (action != 16)).float())
    assert (memory.steps, memory.idx, memory.full) == (8, 2, True)


@pytest.mark.large
def test_steps_are_uniform(device):
    assert_shares(numbered(device).sample_rewards(5000)[1], dict.fromkeys(range(12, 17), 1))


@pytest.mark.parametrize(("size", "steps"), [(6, range(2, 8)), (20, range(8)), (3, range(5, 8))])
def test_iteration_gives_the_written_steps_alone(device, size, steps):
    memory = numbered(device, size)
    for _ in range(2):
        assert [round(obs[0, 0].item() * 255) for obs in memory] == list(steps)


def test_floats_are_rounded_and_bytes_kept(device):
    memory = ExperienceReplay(4, (1,), device)
    for obs in (np.array([199.9 / 255]), np.array([200], np.uint8), torch.tensor([200]).byte()):
        memory.append(obs, 0, 0, False)
    assert [obs.item() for obs in memory] == pytest.approx([200 / 255] * 3)
    for obs, action in ((np.array([200.0]), 0), (np.zeros(1), 0.5)):
        with pytest.raises(ValueError, match="expected"):
            memory.append(obs, action, 0, False)
    assert memory.steps == 3


def test_one_step_has_no_next_one(device):
    memory = ExperienceReplay(1, (1,), device)
    memory.append(np.zeros(1), 0, 0, False)
    with pytest.raises(NotEnoughData):
        memory.sample_rewards(1)
