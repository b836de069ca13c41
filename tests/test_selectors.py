"""Online, Recent, Epochs and Ordered."""

import pickle
from itertools import permutations

import numpy as np
import pytest

from gpu_replay import Epochs, Online, Ordered, Recent

from .helpers import assert_same_bits, assert_shares, distinct, filled, numbered


def several(target, counts, size=64):
    """Envs with so many rows of one open episode. `step` is 1000 * env + row."""
    buffer = target.buffer(size * len(counts), num_envs=len(counts))
    for row in range(max(counts)):
        step = 1000 * np.arange(len(counts)) + row
        buffer.add({"step": step, "is_last": step < 0}, mask=row < np.array(counts))
    return buffer


def starts(buffer, count, length, by, **options):
    return buffer.sample(count, length, by=by, **options)["step"][:, 0].tolist()


def test_online_serves_each_envs_new_windows_once_and_then_draws_uniformly(target):
    buffer = several(target, [7, 3])
    first = starts(buffer, 1000, 3, Online(), cross_episodes=True)
    assert first[:3] == [0, 3, 1000]
    uniform = dict.fromkeys([0, 1, 2, 3, 4, 1000], 1)
    assert_shares(first[3:], uniform)
    assert_shares(
        [starts(buffer, 1, 3, Online(), cross_episodes=True)[0] for _ in range(60)], uniform
    )
    step = np.array([[7, 8, 9], [1003, 1004, 1005]])
    buffer.extend({"step": step, "is_last": step < 0})
    assert starts(buffer, 2, 3, Online(), cross_episodes=True) == [6, 1003]


def test_online_windows_inside_episodes_tile_each_from_its_start(target):
    buffer = filled(target, 64, [7, 2, 3, 4], finished=False)
    assert starts(buffer, 4, 3, Online()) == [0, 3, 9, 12]
    buffer.extend(numbered([2, 3], 16))
    assert starts(buffer, 2, 3, Online()) == [15, 18]


def test_online_skips_what_was_evicted_and_never_overlaps(target):
    buffer = filled(target, 7, [8], finished=False)
    assert starts(buffer, 1, 3, Online()) == [3]
    buffer.extend(numbered([4], 8))
    assert starts(buffer, 2, 3, Online()) == [6, 9]


def test_online_transitions_are_each_served_once(target):
    buffer = filled(target, 64, [3, 3])
    assert buffer.sample_transitions(4, by=Online())["step"].tolist() == [0, 1, 3, 4]


@pytest.mark.parametrize("envs", [3, 300])
def test_a_backlog_starves_no_env_and_loses_no_window(target, envs):
    buffer, count = several(target, [4] * envs), envs // 3 * 2
    served = [starts(buffer, count, 1, Online()) for _ in range(6)]
    assert {step // 1000 for step in served[0]} != set(range(count)) or envs == 3
    by_env = sorted(np.concatenate(served).tolist(), key=lambda step: step // 1000)
    assert by_env == [1000 * env + row for env in range(envs) for row in range(4)]


def test_online_refuses_padding(target):
    with pytest.raises(ValueError, match="pad and Online"):
        filled(target, 8, [3]).sample(1, 2, pad="zero", by=Online())


@pytest.mark.parametrize("counts", [[6], [6, 2], [0] * 38 + [3, 5]])
def test_recent_halves_the_chance_every_half_life(target, counts):
    shares = {
        1000 * env + row: 0.5 ** ((count - 2 - row) / 2)
        for env, count in enumerate(counts)
        for row in range(count - 1)
    }
    batch = several(target, counts).sample_transitions(3000, by=Recent(2))
    assert_shares(batch["step"], shares)


def test_the_ends_of_recent_are_the_newest_window_and_uniform(target):
    buffer = several(target, [4, 2])
    assert set(starts(buffer, 100, 2, Recent(1e-3))) == {2, 1000}
    assert_shares(starts(buffer, 500, 2, Recent(1e12)), dict.fromkeys([0, 1, 2, 1000], 1))
    for half_life in (0, -1, np.inf, "1"):
        with pytest.raises(ValueError, match="half_life"):
            Recent(half_life)


@pytest.mark.parametrize("counts", [[24], [9, 0, 16], [2] * 37 + [4]])
def test_an_epoch_is_every_window_once_in_a_new_order(target, counts):
    buffer = several(target, counts)
    total = buffer.count_windows(2)
    drawn = [buffer.sample_transitions(10, by=Epochs())["step"].tolist() for _ in range(8)]
    first, second = np.ravel(drawn)[: 2 * total].reshape(2, -1).tolist()
    wanted = [1000 * env + row for env, count in enumerate(counts) for row in range(count - 1)]
    assert sorted(first) == sorted(second) == wanted
    assert wanted != first != second


@pytest.mark.large
def test_every_order_of_an_epoch_is_as_likely(target):
    drawn = np.reshape(starts(filled(target, 8, [4]), 20_000, 1, Epochs()), (-1, 4))
    assert_shares(list(map(tuple, drawn.tolist())), dict.fromkeys(permutations(range(4)), 1))


@pytest.mark.large
def test_a_long_epoch_is_complete_and_well_mixed(target):
    buffer = filled(target, 30_011, [30_011])
    drawn = np.ravel([starts(buffer, 1000, 1, Epochs()) for _ in range(31)])[:30_011]
    assert np.array_equal(np.sort(drawn), np.arange(30_011))
    related = np.corrcoef([drawn[1:], drawn[:-1], np.arange(30_010)]) - np.eye(3)
    assert np.abs(related).max() < 0.03
    assert len(np.unique(np.diff(drawn) % 30_011)) > 18_500  # A random order has 63% of them.


def test_a_write_starts_a_new_epoch_also_in_a_full_ring(target):
    buffer = filled(target, 6, [6], finished=False)
    starts(buffer, 4, 1, Epochs())
    buffer.add({"step": 6, "is_last": False})
    assert sorted(starts(buffer, 6, 1, Epochs())) == [1, 2, 3, 4, 5, 6]


def test_an_ordered_pass_ends_in_padding_and_starts_over(target):
    buffer = target.buffer(16)
    buffer.extend(numbered([3, 4], 1) | {"reward": np.ones(7)})
    for _ in range(2):
        batches = [buffer.sample_transitions(3, n_step=2, by=Ordered()) for _ in range(2)]
        assert [batch["step"].tolist() for batch in batches] == [[1, 2, 4], [5, 6, 0]]
        assert batches[1]["valid"].tolist() == [True, True, False]
        padding = {key: x[2].item() for key, x in batches[1].items(True, True)}
        assert {key: x for key, x in padding.items() if x} == {"id": -1}


def test_an_ordered_pass_keeps_its_place_while_rows_come_and_go(target):
    buffer = filled(target, 6, [6], finished=False)
    assert starts(buffer, 3, 1, Ordered()) == [0, 1, 2]
    buffer.extend(numbered([2], 6))
    assert starts(buffer, 5, 1, Ordered()) == [3, 4, 5, 6, 7]
    assert starts(buffer, 1, 1, Ordered()) == [2]


@pytest.mark.parametrize("by", [Online(), Epochs(), Ordered(), Recent(5)])
def test_a_selector_carries_on_after_a_pickle_and_a_resize(target, by):
    buffer = several(target, [12, 9])
    buffer.sample(3, 2, by=by)
    loaded = target.loads(pickle.dumps(buffer))
    loaded.resize(40)
    for _ in range(3):
        batch = loaded.sample(5, 2, by=by)
        assert_same_bits(batch, buffer.sample(5, 2, by=by))
    assert len(distinct(batch["step"])) > 1
