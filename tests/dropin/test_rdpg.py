import random

import numpy as np
import pytest
import torch

from gpu_replay.dropin.rdpg import Episode, ReplayBuffer, SamplingSizeError


def episode(number, length, env=(0.5, 2.0)):
    result = Episode(np.array([number, -number]), env, 2)
    for t in range(10 * number, 10 * number + length):
        done = t == 10 * number + length - 1
        result.add_step(
            np.array([t + 0.5]), np.array([t, -t], np.float32), -t, np.ones(2) * t, done
        )
    return result


def numbered(device):
    buffer = ReplayBuffer(3, device=device)
    for number, length in enumerate([4, 2, 4, 3]):
        buffer.add(episode(number, length))
    return buffer


def test_history_is_the_steps_before_after_zeros():
    rollout, rows = episode(1, 3), [[t + 0.5, t, -t] for t in (10, 11, 12)]
    assert [rollout.get_history(t).tolist() for t in (0, 1, 2, 3, -1)] == [
        [[0, 0, 0]] * 2,
        [[0, 0, 0], rows[0]],
        rows[:2],
        rows[1:],
        rows[1:],
    ]
    with pytest.raises(ValueError, match="'states'"):
        rollout.add_step(np.zeros(1), np.zeros(3), 0, None)
    assert len(rollout.get_actions()) == 3


def test_a_batch_has_copies_of_distinct_episodes(device):
    state = random.getstate()
    buffer = numbered(device)
    for _ in range(2):
        batch = sorted(buffer.sample_batch(3), key=lambda e: e.get_goal()[0])
        for got, wanted in zip(batch, [episode(1, 2), episode(2, 4), episode(3, 3)], strict=True):
            for name in filter(lambda name: name.startswith("get_"), dir(Episode)):
                assert np.array_equal(getattr(got, name)(), getattr(wanted, name)()), name
            assert type(got.get_terminal()) is list
            got.get_goal()[1] = got.get_states()[0][0] = 99
    assert (buffer.size(), random.getstate()) == (3, state)
    for sample in (buffer.sample_batch, buffer.sample_padded):
        with pytest.raises(SamplingSizeError):
            sample(4)


def test_the_device_form_has_goals_and_histories(device):
    batch = numbered(device).sample_padded(3).cpu()
    assert sorted(batch["goal"].tolist()) == [[1, -1], [2, -2], [3, -3]]
    assert batch["env"].tolist() == [[0.5, 2.0]] * 3
    for row in batch.unbind(0):
        number, length = row["goal"][0].item(), row["valid"].sum().item()
        wanted = episode(number, {1: 2, 2: 4, 3: 3}[number])
        assert row["rewards"].tolist() == wanted.get_rewards() + [0] * (4 - length)
        histories = np.array([wanted.get_history(t + 1) for t in range(length)])
        assert torch.equal(row["history"][:length], torch.from_numpy(histories))
        assert not row["history"][length:].any()


def test_parameters_that_are_no_numbers_and_empty_episodes_come_back(device):
    buffer = ReplayBuffer(3, device=device)
    for length in (0, 2):
        buffer.add(episode(length, length, env={"friction": 0.5}))
    got = {len(e.get_states()): e.get_env() for e in buffer.sample_batch(2)}
    assert got == {0: {"friction": 0.5}, 2: {"friction": 0.5}}
