from types import SimpleNamespace

import numpy as np
import pytest
import torch

from gpu_replay import NotEnoughData
from gpu_replay.dropin.dreamerv3_torch import make_dataset

from ..helpers import distinct


def add_row(cache, number):
    """Row `t` of episode `number` is `100 * number + t`. Actions appear with the second row."""
    episode = cache.setdefault(f"{number:04}", {})
    t = len(episode.get("reward", ()))
    x = 100 * number + t
    row = {"obs": np.full(2, x, np.int32), "is_first": t == 0, "reward": np.int32(-x), "log_x": 0}
    if t == 1:
        episode["action"] = [np.zeros(1, np.float32)]
    for key, value in (row | ({"action": np.float32([x])} if t else {})).items():
        episode.setdefault(key, []).append(np.array(value))


def cache_of(*lengths):
    cache = {}
    for number, length in enumerate(lengths):
        for _ in range(length):
            add_row(cache, number)
    return cache


def dataset_of(cache, device, batch_size=32, batch_length=3):
    return make_dataset(cache, SimpleNamespace(**locals()))


def check(batch):
    assert batch.keys() == {"obs", "is_first", "reward", "action"}
    x = batch["obs"][..., 0]
    assert torch.equal(batch["reward"], -x.float())
    assert torch.equal(batch["action"][..., 0], x.float() * (x % 100 > 0))
    assert batch["is_first"][:, 0].all()
    assert (batch["is_first"][:, 1:] | (x.diff() == 1)).all()
    return x


def test_windows_run_on_into_the_next_episode_and_the_running_one(device):
    cache = cache_of(3, 1, 2)
    dataset = dataset_of(cache, device)
    batch = next(dataset)
    assert distinct(check(batch)) == {(0, 1, 2), (1, 2, 200), (2, 200, 201)}
    assert torch.equal(batch["is_first"][:, 1:], batch["obs"][:, 1:, 0] == 200)
    add_row(cache, 2)
    del cache["0000"]
    assert distinct(check(next(dataset))) == {(200, 201, 202)}


@pytest.mark.large
@pytest.mark.parametrize("rows", [2, 3, 6])
@pytest.mark.parametrize("noticed", [False, True])
def test_an_erased_episode_that_comes_back_is_a_new_one(device, rows, noticed):
    cache = cache_of(90, 3)
    dataset = dataset_of(cache, device, batch_size=2000, batch_length=1)
    next(dataset)
    del cache["0001"]
    if noticed:
        next(dataset)
    cache["0001"] = cache_of(0, 0, rows)["0002"]
    assert distinct(check(next(dataset)).flatten()) == {*range(90), *range(200, 200 + rows)}


def test_less_data_than_a_window_is_spliced_and_none_is_an_error(device):
    cache = cache_of(1)
    dataset = dataset_of(cache, device, batch_length=5)
    with pytest.raises(NotEnoughData):
        next(dataset)
    add_row(cache, 0)
    assert distinct(check(next(dataset))) == {(0, 1, 0, 1, 0)}


def test_an_episode_with_other_keys_is_named_and_nothing_is_lost(device):
    cache = cache_of(3, 3)
    dataset = dataset_of(cache, device)
    action = cache["0001"].pop("action")
    with pytest.raises(ValueError, match="'action'"):
        next(dataset)
    cache["0001"]["action"] = action
    assert distinct(check(next(dataset)).flatten()) == {0, 1, 2, 100, 101, 102}


@pytest.mark.large
@pytest.mark.parametrize(("envs", "every"), [(1, 1), (4, 1), (4, 7), (9, 3)])
def test_it_follows_envs_that_reset_and_a_dict_that_is_erased(device, envs, every):
    rng, cache = np.random.default_rng(0), {}
    dataset = dataset_of(cache, device, batch_size=6000, batch_length=2)
    running, started = [None] * envs, 0
    for step in range(400):
        for env in range(envs):
            if running[env] is None:
                running[env], started = started, started + 1
                add_row(cache, running[env])
        for env in range(envs):
            add_row(cache, running[env])
            if rng.random() < 0.15:
                running[env] = None
        room = 300  # As in the loop, a short old episode may outlive a long newer one.
        for name in sorted(cache, reverse=True):
            if len(cache[name]["reward"]) <= room or int(name) in running:
                room -= len(cache[name]["reward"])
            else:
                del cache[name]
        if step % every == 0:
            batch = next(dataset)
            x = check(batch)
            wanted = {int(obs[0]) for episode in cache.values() for obs in episode["obs"]}
            assert len(wanted) <= len(dataset.core) <= 1.05 * len(wanted)
            assert distinct(x.flatten()) >= wanted
            assert torch.equal(batch["is_first"][:, 1], x[:, 1] % 100 == 0)
    assert envs <= dataset.core.num_envs < 2 * envs  # Each lane that is added costs a rebuild.
