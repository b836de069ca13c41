"""Loading a whole dataset of each format, from the page cache into a new buffer."""

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from gpu_replay.io.datasets import load_d4rl, load_minari, load_npz, load_tdmpc2

SIZES = {"10,000 steps, episodes of 100": (100, 100), "1M steps, episodes of 1,000": (1000, 1000)}
OBS, ACTION = 17, 6


def write_minari(folder, obs, action, reward):
    minari, spaces = pytest.importorskip("minari"), pytest.importorskip("gymnasium.spaces")
    end = np.arange(1, reward.shape[1]) == reward.shape[1] - 1
    episodes = [
        minari.data_collector.EpisodeBuffer(
            observations=o, actions=a[1:], rewards=r[1:], terminations=end & False, truncations=end
        )
        for o, a, r in zip(obs, action, reward, strict=True)
    ]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MINARI_DATASETS_PATH", str(folder))
        minari.create_dataset_from_buffers(
            "random-v0",
            episodes,
            observation_space=spaces.Box(0, 1, (OBS,)),
            action_space=spaces.Box(0, 1, (ACTION,)),
        )
    return folder / "random-v0"


def write_d4rl(folder, obs, action, reward):
    timeouts = np.zeros(reward[:, 1:].shape, bool)
    timeouts[:, -1] = True
    arrays = {
        "observations": obs[:, :-1],
        "next_observations": obs[:, 1:],
        "actions": action[:, 1:],
        "rewards": reward[:, 1:],
        "terminals": timeouts & False,
        "timeouts": timeouts,
    }
    with pytest.importorskip("h5py").File(folder / "random.hdf5", "w") as file:
        for key, array in arrays.items():
            file[key] = array.reshape(-1, *array.shape[2:])
    return folder / "random.hdf5"


def write_npz(folder, obs, action, reward):
    for i, (o, a, r) in enumerate(zip(obs, action, reward[..., None], strict=True)):
        np.savez_compressed(folder / f"{i}.npz", observation=o, action=a, reward=r, discount=r**0)
    return folder


def write_tdmpc2(folder, obs, action, reward):
    episodes = TensorDict({"obs": obs, "action": action, "reward": reward}, reward.shape)
    torch.save(episodes, folder / "chunk_0.pt")
    return folder


FORMATS = {
    "Minari, HDF5": (write_minari, load_minari),
    "D4RL, uncompressed": (write_d4rl, load_d4rl),
    "npz, compressed": (write_npz, load_npz),
    "TD-MPC2": (write_tdmpc2, load_tdmpc2),
}


@pytest.mark.filterwarnings("ignore::UserWarning:minari")
@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", FORMATS)
def test_import(name, size, device, benchmark, measure, tmp_path):
    (write, load), (episodes, steps), rng = FORMATS[name], SIZES[size], np.random.default_rng(0)
    shapes = ((OBS,), (ACTION,), ())
    path = write(tmp_path, *(rng.random((episodes, steps + 1, *s), np.float32) for s in shapes))
    benchmark.group = "import"
    benchmark.extra_info.update(row=name, column=size)
    measure(lambda: load(path, device=device), lambda: None)  # A load waits for the device.
    assert load(path, device=device).count_windows(2) == episodes * steps
