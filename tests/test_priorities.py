"""Prioritized sampling."""

import pickle

import numpy as np
import pytest
import torch

from gpu_replay import FrameStack, Mixture, NotEnoughData, Prioritized

from .helpers import assert_same_bits, assert_shares, distinct, filled, numbered

DRAWS = 3000


def steps(buffer, alpha=0.5, length=1):
    return buffer.sample(DRAWS, length, by=Prioritized(alpha))["step"][:, 0]


def test_draws_follow_the_priorities_to_the_power_alpha(target):
    buffer = filled(target, 8, [3], finished=False)
    assert_shares(steps(buffer), {0: 1, 1: 1, 2: 1})
    buffer.update_priorities([0, 1, 2], [1, 0, 9])
    assert_shares(steps(buffer), {0: 0.25, 2: 0.75})


def test_a_new_row_gets_the_highest_priority_so_far(target):
    buffer = filled(target, 8, [2], finished=False)
    buffer.update_priorities([0, 1], [1, 9])  # Before any sample has named alpha.
    buffer.update_priorities([1, 0, 0, 77], [4, 400, 1, 400])  # What is dropped does not count.
    buffer.add({"step": 2, "is_last": False})
    assert_shares(steps(buffer), {0: 1, 1: 2, 2: 3})
    buffer.update_priorities([0], [25])
    buffer.add({"step": 3, "is_last": False})
    assert_shares(steps(buffer), {0: 5, 1: 2, 2: 3, 3: 5})


@pytest.mark.parametrize("scale", [1e-300, 1e-30, 1e30, 5e307])
def test_priorities_of_any_magnitude_keep_their_ratios(target, scale):
    buffer = filled(target, 8, [3])
    buffer.update_priorities([0, 1, 2], target.put(np.array([1, 3, 3]) * scale))
    assert_shares(steps(buffer, 1), {0: 1, 1: 3, 2: 3})


def test_a_huge_priority_leaves_no_trace_once_it_is_lowered_or_evicted(target):
    buffer = filled(target, 4, [4], finished=False)
    buffer.update_priorities([0, 1, 2, 3], [1e30, 1e30, 1e-30, 2e-30])
    assert distinct(steps(buffer, 1)) == {0, 1}
    buffer.update_priorities([1], [0])
    buffer.evict(1)
    assert_shares(steps(buffer, 1), {2: 1, 3: 2})


@pytest.mark.large
def test_a_million_updates_cause_no_drift(target):
    buffer, rng = filled(target, 70_000, [70_000]), np.random.default_rng(0)
    for _ in range(250):
        buffer.update_priorities(rng.integers(70_000, size=4000), 10 ** rng.uniform(-9, 9, 4000))
        buffer.sample(1, 1, by=Prioritized(0.5))
    for ids in np.array_split(np.arange(70_000), 40):
        buffer.update_priorities(ids, (ids == 5) * 1 + (ids == 69_999) * 9)
    assert_shares(steps(buffer), {5: 0.25, 69_999: 0.75})


def test_a_tree_of_several_levels_over_several_envs(target):
    envs, size = (3, 70) if target.slow else (3, 400_000)
    buffer = target.buffer(envs * size, num_envs=envs)
    step = np.arange(size + 9) * envs + np.arange(envs)[:, None]  # Its id.
    buffer.extend({"step": step, "is_last": step < 0})
    buffer.update_priorities(step, step * 0)
    ids = np.random.default_rng(0).choice(step[:, 9:-1].ravel(), 12, replace=False)
    buffer.update_priorities(ids, np.arange(1, 13))
    assert_shares(steps(buffer, 1, 2), dict(zip(ids.tolist(), range(1, 13), strict=True)))


@pytest.mark.parametrize("time_major", [False, True])
def test_a_window_has_its_first_rows_priority_and_one_weight(target, time_major):
    buffer = filled(target, 8, [4])
    buffer.update_priorities([0, 1, 2, 3], [1, 4, 1000, 1000])
    batch = buffer.sample(DRAWS, 3, by=Prioritized(1, 0.5), time_major=time_major)
    batch = batch.transpose(0, 1) if time_major else batch
    assert_shares(batch["step"][:, 0], {0: 1, 1: 4})
    wanted = torch.where(batch["step"][:, :1] == 0, 1, 0.5).expand(-1, 3)
    torch.testing.assert_close(batch["weight"], wanted)


def test_beta_may_change_on_every_call_or_be_a_tensor(target):
    buffer = filled(target, 8, [3])
    buffer.update_priorities([0, 1], [1, 4])
    for beta, weight in ((0, 1), (0.5, 0.5), (target.put(1.0), 0.25), (torch.tensor([2]), 1 / 16)):
        batch = buffer.sample_transitions(64, by=Prioritized(1, beta))
        torch.testing.assert_close(batch["weight"], torch.where(batch["id"] == 0, 1.0, weight))
    assert len(buffer._reader._plans) == 1


@pytest.mark.parametrize("bad", [np.nan, np.inf, -1.0])
@pytest.mark.parametrize("on_device", [False, True])
def test_a_bad_priority_is_an_error_and_changes_nothing(target, bad, on_device):
    buffer = filled(target, 8, [2], finished=False)
    buffer.update_priorities([0, 1], [1, 9])
    priorities = np.array([100.0] * 299 + [bad])

    def update(ids):
        buffer.update_priorities(ids, target.put(priorities) if on_device else priorities)
        buffer.check()

    with pytest.raises(ValueError, match="priorities: expected finite"):
        update([0] * 299 + [1])
    update([-1] * 300)  # Padding may hold anything.
    buffer.add({"step": 2, "is_last": False})
    assert_shares(steps(buffer), {0: 1, 1: 3, 2: 3})


def test_a_priority_whose_power_is_infinite_is_refused(target):
    buffer = filled(target, 8, [2])
    buffer.update_priorities([0], [1e200])
    with pytest.raises(ValueError, match="alpha"):
        steps(buffer, 2)
    assert distinct(steps(buffer, 1.5)) == {0}
    with pytest.raises(ValueError, match="priorities"):
        buffer.update_priorities([0], [1e250])


def test_all_zero_is_not_enough_data(target):
    buffer = filled(target, 8, [3])
    buffer.update_priorities([0, 1, 2], [0, 0, 5])  # The last row starts no transition.
    assert not buffer.can_sample(2, by=Prioritized(0))
    with pytest.raises(NotEnoughData, match="priority above 0"):
        buffer.sample_transitions(4, by=Prioritized(0))
    assert distinct(steps(buffer, 0)) == {2}


@pytest.mark.deferred
def test_a_late_failure_is_loud(target):
    buffer = filled(target, 8, [3])
    buffer.sample_transitions(4, by=Prioritized())
    buffer.update_priorities([0, 1], [0, 0])
    batch = buffer.sample_transitions(4, by=Prioritized())
    assert batch["weight"].isnan().all()
    assert not batch["valid"].any()
    with pytest.raises(NotEnoughData):
        buffer.check()


@pytest.mark.parametrize("dead", [1, 6])
def test_a_priority_just_outside_the_live_rows_is_dropped(target, dead):
    buffer = filled(target, 4, [6])
    buffer.update_priorities([2, 3, 4, 5, dead], [1, 1, 1, 1, 0])
    assert distinct(buffer.sample(64, 1, by=Prioritized())["id"][:, 0]) == {2, 3, 4, 5}


def test_a_priority_for_an_evicted_row_does_not_land_on_its_successor(target):
    buffer = filled(target, 2, [3], finished=False)
    buffer.update_priorities([0, 1], [100, 4])
    assert_shares(steps(buffer), {1: 2, 2: 1})


def test_bad_options_are_refused_by_name(target):
    with pytest.raises(ValueError, match="empty"):
        target.buffer(4).update_priorities([0], [1])
    buffer = filled(target, 8, [3])
    with pytest.raises(ValueError, match="shape of the ids"):
        buffer.update_priorities([0, 1], [[1], [1]])
    steps(buffer, 0.5)
    with pytest.raises(ValueError, match="alpha: a buffer has only one"):
        steps(buffer, 0.6)
    for options in ({"alpha": -1}, {"beta": np.nan}, {"beta": torch.ones(2)}):
        with pytest.raises(ValueError, match=next(iter(options))):
            Prioritized(**options)


def test_priorities_survive_a_pickle_and_a_resize(target):
    buffer = filled(target, 4, [6], finished=False)
    buffer.update_priorities([2, 3, 4, 5], [16, 0, 1, 9])
    steps(buffer)
    loaded = target.loads(pickle.dumps(buffer))
    assert_same_bits(*(b.sample(64, 2, by=Prioritized(0.5)) for b in (loaded, buffer)))
    loaded.resize(3)
    loaded.add({"step": 6, "is_last": False})
    assert_shares(steps(loaded), {4: 1, 5: 3, 6: 4})


def test_only_a_few_trees_are_kept(target):
    buffer = filled(target, 16, [9])
    for length in (*range(1, 9), 1):
        assert buffer.sample(200, length, by=Prioritized())["step"].max() == 8
    assert len(buffer._writer.backend.storage.trees) == 4


def test_rainbow(target):
    """Prioritized, 3-step and frame-stacked at once."""
    buffer = target.buffer(16, codecs={"obs": FrameStack(2)})
    stacks = np.array([[1, 1], [1, 2], [2, 3], [3, 4], [4, 5]])
    buffer.add_episode({"obs": stacks, "reward": [1, 2, 4, 8], "action": [0, 1, 2, 3]})
    buffer.update_priorities([0, 1, 2, 3], [1, 0, 0, 4])
    batch = buffer.sample_transitions(DRAWS, n_step=3, gamma=0.5, by=Prioritized(1, 1))
    assert_shares(batch["action"], {0: 1, 3: 4})
    columns = [
        batch[k] for k in ("obs", ("next", "obs"), ("next", "reward"), "bootstrap", "weight")
    ]
    assert distinct(torch.column_stack(columns)) == {
        (1, 1, 3, 4, 3, 0.125, 1),
        (3, 4, 4, 5, 8, 0.5, 0.25),
    }


def test_a_mixture_weighs_each_draw_against_a_uniform_one_from_its_buffer(target):
    online, demos = filled(target, 8, [4]), target.buffer(8)
    demos.extend(numbered([2], 100))
    mixture = Mixture([online, demos], [1, 1])
    batch = mixture.sample(400, 1, by=Prioritized(1, 1))
    mixture.update_priorities(
        batch["id"], 1 + 2 * (batch["step"] == 101) + 4 * (batch["step"] == 0)
    )
    batch = mixture.sample(400, 1, by=Prioritized(1, 1))
    weights = dict(zip(batch["step"][:, 0].tolist(), batch["weight"][:, 0].tolist(), strict=True))
    assert weights == pytest.approx({0: 0.2, 1: 1, 2: 1, 3: 1, 100: 1, 101: 1 / 3})
