"""In every dataset here, episode e sees 100e, 100e+1 and so on, acts with the observation plus 0.5
and is rewarded with it plus 0.25.

The files in `datasets/` come from other libraries' own code: `tools.simulate` of dreamerv3-torch,
`ReplayBufferStorage` of DrQ-v2, and `torch.save` under the tensordict release in the name.
"""

import json
import os
import re
import runpy
import shutil
import sys
import tracemalloc
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from gpu_replay import FrameStack, OneHot, Quantize, ReplayBuffer
from gpu_replay.io.datasets import common, load_d4rl, load_minari, load_npz, load_tdmpc2

from ..helpers import snapshot, transition

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:minari")

REAL = Path(__file__).parent / "datasets"
EPISODES = [(3, True), (2, False), (1, True), (5, False), (1, False), (4, True)]
"""The number of steps, and whether the last one terminates."""
ROWS = sum(steps + 1 for steps, _ in EPISODES)


@pytest.fixture(autouse=True)
def _minari_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "minari"))


@pytest.fixture(params=[1, 700, 1 << 24], ids=lambda size: f"chunks of {size}")
def _chunks(request, monkeypatch):
    monkeypatch.setattr(common, "CHUNK_BYTES", request.param)


def played(episodes=EPISODES):
    for number, (steps, terminates) in enumerate(episodes):
        seen = np.arange(steps + 1, dtype=np.float32) + 100 * number
        end = np.arange(steps) == steps - 1
        yield {
            "observations": np.stack([seen, seen], 1),
            "actions": seen[:-1, None] + 0.5,
            "rewards": seen[:-1] + 0.25,
            "terminations": end & terminates,
            "truncations": end & (not terminates),
        }


def wanted(episodes=EPISODES):
    return {
        (seen, seen + 0.5, seen + 0.25, seen + 1, end and terminates, end and not terminates)
        for number, (steps, terminates) in enumerate(episodes)
        for seen, end in ((100 * number + t, t == steps - 1) for t in range(steps))
    }


def transitions(buffer, obs="obs"):
    batch = buffer.sample_transitions(1000)
    after = batch["next"]
    columns = [batch[obs][:, 0], batch["action"][:, 0], after["reward"], after[obs][:, 0]]
    columns += [after["terminated"], after["truncated"]]
    found = set(zip(*(column.tolist() for column in columns), strict=True))
    assert len(found) == buffer.count_windows(2)
    return found


def everything(buffer):
    return buffer.read(torch.arange(len(buffer)), 1)[:, 0]


def fields(buffer):
    return set(buffer.stats()["field_bytes"])


def late(values, filler=0):
    return np.concatenate([np.full_like(values[:1], filler), values])


def minari_and_gymnasium():
    pytest.importorskip("h5py")  # For Minari's default format.
    return pytest.importorskip("minari"), pytest.importorskip("gymnasium")


def write_minari(episodes=EPISODES, change=dict, **options):
    minari, gym = minari_and_gymnasium()
    box = {
        "observation_space": gym.spaces.Box(0, 999, (2,)),
        "action_space": gym.spaces.Box(0, 999, (1,)),
    }
    buffers = [minari.data_collector.EpisodeBuffer(**change(e)) for e in played(episodes)]
    return minari.create_dataset_from_buffers("toy/data-v0", buffers, **box | options)


def d4rl_arrays(episodes=EPISODES):
    renamed = [
        {
            "observations": episode["observations"][:-1],
            "next_observations": episode["observations"][1:],
            "actions": episode["actions"],
            "rewards": episode["rewards"],
            "terminals": episode["terminations"],
            "timeouts": episode["truncations"],
        }
        for episode in played(episodes)
    ]
    return {key: np.concatenate([episode[key] for episode in renamed]) for key in renamed[0]}


def write_d4rl(folder, episodes=EPISODES, **changes):
    with pytest.importorskip("h5py").File(folder / "toy.hdf5", "w") as file:
        for key, value in (d4rl_arrays(episodes) | changes).items():
            if value is not None:
                file[key] = value
    return folder / "toy.hdf5"


def write_drq(folder, episodes=EPISODES):
    for number, episode in enumerate(played(episodes)):
        np.savez(
            folder / f"20240101T000000_{number}_{len(episode['rewards'])}.npz",
            observation=episode["observations"],
            action=late(episode["actions"]),
            reward=late(episode["rewards"])[:, None],
            discount=1 - late(episode["terminations"])[:, None].astype(np.float32),
        )
    return folder


def tdmpc_episode(episode):
    arrays = {
        "obs": episode["observations"],
        "action": late(episode["actions"], np.nan),
        "reward": late(episode["rewards"], np.nan),
        "terminated": late(episode["terminations"].astype(np.float32), np.nan),
    }
    return TensorDict(arrays, batch_size=len(arrays["obs"]))


def write_tdmpc2(folder, episodes=EPISODES):
    for number, episode in enumerate(played(episodes)):
        torch.save(tdmpc_episode(episode)[None], folder / f"chunk_{number}.pt")
    return folder


def rewrite(path, **changes):
    with np.load(path) as file:
        arrays = dict(file) | changes
    np.savez(path, **{key: value for key, value in arrays.items() if value is not None})


FORMATS = {
    "minari": (load_minari, lambda _, episodes=EPISODES: write_minari(episodes)),
    "d4rl": (load_d4rl, write_d4rl),
    "npz": (load_npz, write_drq),
    "tdmpc2": (load_tdmpc2, write_tdmpc2),
}


@pytest.fixture(params=FORMATS)
def load(request, tmp_path):
    loader, write = FORMATS[request.param]
    source = write(tmp_path)
    return lambda **options: loader(source, **options)


class Hostile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return exec, (f"open({str(self.path)!r}, 'w').close()",)


# All formats


@pytest.mark.usefixtures("_chunks")
def test_a_buffer_holds_exactly_the_transitions(load):
    buffer = load()
    assert transitions(buffer) == wanted()
    assert len(buffer) == buffer.capacity == ROWS
    rows = everything(buffer)
    assert rows["is_first"].sum() == len(EPISODES)
    assert not rows["reward"][rows["is_first"]].any()
    assert not rows["action"][rows["is_last"]].any()


@pytest.mark.large
def test_every_target_loads_and_appends(target, tmp_path):
    path = write_d4rl(tmp_path)
    with target.everywhere():
        assert transitions(load_d4rl(path)) == wanted()
    assert transitions(load_d4rl(path, into=target.buffer(60, num_envs=3))) == wanted()


@pytest.mark.usefixtures("_chunks")
@pytest.mark.parametrize("num_envs", [None, 1, 3])
def test_into_appends_beside_an_open_episode(load, num_envs):
    buffer, lead = ReplayBuffer(60, num_envs=num_envs), () if num_envs is None else (num_envs,)
    obs, no = np.full((*lead, 2), -1, np.float32), np.zeros(lead, bool)
    mask = None if num_envs is None else np.arange(num_envs) == 0
    buffer.add_transition(transition(obs, obs[..., :1], obs - 1, obs[..., 0], no, no), mask=mask)
    assert load(into=buffer, exclude=["discount"]) is buffer
    assert transitions(buffer) == wanted() | {(-1, -1, -1, -2, False, True)}


def test_nothing_is_evicted_unasked(load):
    with pytest.raises(ValueError, match=rf"need a capacity of {ROWS}.*evict=True"):
        load(capacity=ROWS - 1)
    assert transitions(load(capacity=5, evict=True)) == {t for t in wanted() if t[0] >= 500}
    buffer = load(capacity=2 * ROWS - 1)
    before = snapshot(buffer)
    with pytest.raises(ValueError, match=f"need a capacity of {2 * ROWS}"):
        load(into=buffer)
    assert snapshot(buffer) == before
    buffer.evict(1)
    assert len(load(into=buffer)) == 2 * ROWS - 1


def test_each_ring_must_hold_its_episodes(tmp_path):
    path = write_d4rl(tmp_path)  # Dealt to the emptiest of three envs: 4+5, 3+2 and 2+6 rows.
    with pytest.raises(ValueError, match="need a capacity of 27"):
        load_d4rl(path, into=ReplayBuffer(26, num_envs=3))
    assert len(load_d4rl(path, into=ReplayBuffer(27, num_envs=3))) == ROWS
    buffer = ReplayBuffer(15, num_envs=3)
    with pytest.raises(ValueError, match="an episode has 6 rows"):
        load_d4rl(path, into=buffer, evict=True)
    assert not len(buffer)


@pytest.mark.usefixtures("_chunks")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"action": np.zeros((4, 1))}, "expected 5 rows"),
        ({"action": np.zeros((5, 2))}, "expected shape"),
        ({"observation": np.full((5, 2), 2e3, np.float32)}, "'obs': expected"),
    ],
)
def test_a_bad_last_file_leaves_the_buffer_as_it_was(tmp_path, change, message):
    buffer = load_npz(write_drq(tmp_path), capacity=100, codecs={"obs": Quantize(0, 1000)})
    before = snapshot(buffer)
    rewrite(tmp_path / "20240101T000000_5_4.npz", **change)
    with pytest.raises(ValueError, match=rf"_5_4\.npz: .*{message}"):
        load_npz(tmp_path, into=buffer)
    assert snapshot(buffer) == before


def test_fields_are_chosen(load):
    assert fields(load(keys=["obs", "reward"])) == {"obs", "reward"}
    assert fields(load(exclude=["obs", "discount"])) == {"action", "reward"}
    with pytest.raises(ValueError, match=r"keys: expected a field among .*'obs'.* got 'state'"):
        load(keys=["state"])


def test_options_reach_a_new_buffer_only(tmp_path):
    path = write_d4rl(tmp_path)
    one, other = (load_d4rl(path, seed=3, device="cpu", backend="portable") for _ in range(2))
    assert torch.equal(one.sample(64, 2)["id"], other.sample(64, 2)["id"])
    with pytest.raises(ValueError, match=r"into: .*seed"):
        load_d4rl(path, into=one, seed=1)
    with pytest.raises(TypeError, match="num_envs"):
        load_d4rl(path, num_envs=2)
    with pytest.raises(ValueError, match="expected a list of keys"):
        load_d4rl(path, exclude="obs")


def test_codecs_take_the_rows(tmp_path):
    frames = np.array([[0, 0, 0], [0, 0, 1], [0, 1, 2], [1, 2, 3], [2, 3, 4], [3, 4, 5]], np.uint8)
    arrays = {"action": late(np.eye(5)), "reward": np.zeros(6), "discount": np.ones(6)}
    np.savez(tmp_path / "0.npz", observation=frames, **arrays)
    buffer = load_npz(tmp_path, capacity=20, codecs={"obs": FrameStack(3), "action": OneHot()})
    rows = everything(load_npz(tmp_path, into=buffer))
    assert rows["obs"].tolist() == 2 * frames.tolist()
    assert rows["action"][~rows["is_last"]].tolist() == 2 * np.eye(5).tolist()
    np.savez(tmp_path / "1.npz", observation=frames // 2 + frames[::-1], **arrays)
    with pytest.raises(ValueError, match=r"1\.npz: .*FrameStack"):
        load_npz(tmp_path, into=buffer, evict=True)
    assert buffer.stats()["rows_added"] == 12


@pytest.mark.parametrize("name", ["d4rl", "npz", "tdmpc2"])
def test_extra_memory_does_not_grow_with_the_dataset(name, tmp_path, monkeypatch):
    monkeypatch.setattr(common, "CHUNK_BYTES", 1 << 17)
    (loader, write), peaks = FORMATS[name], []
    for count in (4, 40):
        (folder := tmp_path / str(count)).mkdir()
        source = write(folder, [(4000, True)] * count)
        tracemalloc.start()
        buffer = loader(source, device="cpu")
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        peaks.append(peak - kept)
        assert len(buffer) == 4001 * count
    assert peaks[1] < peaks[0] + 5e5


def test_short_episodes_share_a_write(load):
    with mock.patch.object(ReplayBuffer, "extend", autospec=True) as extend:
        load()
    assert extend.call_count == 1


@pytest.mark.parametrize("loader", [load_minari, load_d4rl, load_npz, load_tdmpc2])
def test_a_missing_dataset_is_named(loader, tmp_path):
    if library := {load_minari: "minari", load_d4rl: "h5py"}.get(loader):
        pytest.importorskip(library)
    with pytest.raises(FileNotFoundError, match="absent"):
        loader(tmp_path / "absent")


@pytest.mark.parametrize("keep", [0, 0.5])
@pytest.mark.parametrize("name", FORMATS)
def test_a_cut_file_is_named(name, keep, tmp_path):
    loader, write = FORMATS[name]
    source = write(tmp_path)
    path = max(p for p in tmp_path.rglob("*") if p.suffix in (".hdf5", ".npz", ".pt"))
    os.truncate(path, int(path.stat().st_size * keep))
    with pytest.raises(ValueError, match=re.escape(str(path.parent if name == "minari" else path))):
        loader(source)


@pytest.mark.parametrize(
    ("loader", "module", "extra"), [(load_d4rl, "h5py", "hdf5"), (load_minari, "minari", "minari")]
)
def test_a_missing_library_gives_its_install_command(loader, module, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ImportError, match=rf"pip install 'gpu-replay\[{extra}\]'"):
        loader("anything")


def test_no_optional_library_is_imported_early():
    with mock.patch.dict(sys.modules, h5py=None, minari=None):
        for name in [name for name in sys.modules if name.startswith("gpu_replay.io.datasets.")]:
            del sys.modules[name]
        loaders = runpy.run_module("gpu_replay.io.datasets.__init__")
        assert len(loaders["load_npz"](REAL / "drqv2")) == 7


# Minari


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_by_id_folder_and_subset(data_format, tmp_path):
    dataset, folder = write_minari(data_format=data_format), tmp_path / "minari/toy/data-v0"
    for source in ("toy/data-v0", folder, str(folder / "data")):
        assert transitions(load_minari(source)) == wanted()
    ended = dataset.filter_episodes(lambda episode: episode.terminations[-1])
    assert transitions(load_minari(ended)) == {t for t in wanted() if t[0] // 100 in (0, 2, 5)}


def test_minari_collects_an_env_and_leaves_an_episode_unfinished():
    pytest.importorskip("jax")
    minari, gym = minari_and_gymnasium()
    env = minari.DataCollector(gym.make("CartPole-v1"))
    seen, obs = [], env.reset(seed=0)[0]
    for _ in range(25):
        then, reward, terminated, *_ = env.step(1)
        seen.append([obs.tolist(), 1, reward, then.tolist(), terminated])
        obs = env.reset()[0] if terminated else then
    env.create_dataset("cartpole-v0")
    rows = everything(load_minari("cartpole-v0"))
    now, after = rows[~rows["is_last"]], rows[~rows["is_first"]]
    columns = now["obs"], now["action"], after["reward"], after["obs"], after["is_terminal"]
    assert list(map(list, zip(*(c.tolist() for c in columns), strict=True))) == seen


@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_minari_nested_text_and_image_spaces(data_format):
    spaces = pytest.importorskip("gymnasium.spaces")

    def change(episode):
        seen = episode["observations"]
        image = np.random.default_rng(0).integers(256, size=(len(seen), 32, 32, 3), dtype=np.uint8)
        obs = {"image": image, "mission": ["go"] * len(seen), "pair": (seen, np.arange(len(seen)))}
        actions = (episode["actions"], episode["actions"] * 2)
        return episode | {
            "observations": obs,
            "actions": actions,
            "infos": {"x": list(range(0, 8, 2))},
        }

    space = {
        "image": spaces.Box(0, 255, (32, 32, 3), np.uint8),
        "mission": spaces.Text(9),
        "pair": spaces.Tuple([spaces.Box(0, 999, (2,)), spaces.Discrete(9)]),
    }
    dataset = write_minari(
        EPISODES[:1],
        change,
        observation_space=spaces.Dict(space),
        action_space=spaces.Tuple([spaces.Box(0, 999, (1,))] * 2),
        data_format=data_format,
    )
    with pytest.raises(ValueError, match=r"episode 0: .*exclude=\[\('obs', 'mission'\)\]"):
        load_minari(dataset)
    rows = everything(load_minari(dataset, exclude=[("obs", "mission")]))
    assert np.array_equal(rows["obs", "image"].cpu(), dataset[0].observations["image"])
    assert rows["obs", "pair", "1"].tolist() == [0, 1, 2, 3]
    assert rows["action", "1"].tolist() == [[1], [3], [5], [0]]
    assert "infos" not in rows
    assert everything(load_minari(dataset, keys=["infos"]))["infos", "x"].tolist() == [0, 2, 4, 6]


def edit_metadata(dataset, **changes):
    path = dataset.storage.data_path / "metadata.json"
    metadata = json.loads(path.read_text()) | changes
    path.write_text(json.dumps({key: v for key, v in metadata.items() if v is not None}))


def test_minari_runs_no_entry_point(tmp_path, monkeypatch):
    (tmp_path / "hostile_env.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    monkeypatch.syspath_prepend(tmp_path)
    _, gym = minari_and_gymnasium()
    dataset, spec = write_minari(), gym.envs.registration.EnvSpec("E-v0", "hostile_env:E")
    edit_metadata(dataset, env_spec=spec.to_json())
    assert transitions(load_minari("toy/data-v0")) == wanted()
    edit_metadata(dataset, action_space=None)
    with pytest.raises(ValueError, match=r"data-v0.*lacks a space"):
        load_minari("toy/data-v0")
    assert not (tmp_path / "ran").exists()


def test_minari_metadata_that_miscounts_is_an_error():
    edit_metadata(write_minari(), total_steps=3)
    with pytest.raises(ValueError, match=f"data-v0.*the 9 rows that it declares, got {ROWS}"):
        load_minari("toy/data-v0")


# D4RL


@pytest.mark.usefixtures("_chunks")
def test_d4rl_without_next_observations_pairs_nothing_across_episodes(tmp_path):
    with pytest.warns(UserWarning, match=r"toy\.hdf5.*3 of 16"):
        buffer = load_d4rl(write_d4rl(tmp_path, next_observations=None))
    timed_out = {t[0] for t in wanted() if t[5]}
    assert transitions(buffer) == {
        (seen, action, reward, seen if terminated else then, terminated, then in timed_out)
        for seen, action, reward, then, terminated, truncated in wanted()
        if not truncated
    }
    assert len(buffer) == buffer.capacity


@pytest.mark.usefixtures("_chunks")
def test_d4rl_without_timeouts_ends_episodes_where_observations_jump(tmp_path):
    episodes = [*EPISODES, (3, False)]  # The last is unfinished.
    assert transitions(load_d4rl(write_d4rl(tmp_path, episodes, timeouts=None))) == wanted(episodes)


def test_d4rl_in_shuffled_order_keeps_its_pairs(tmp_path):
    buffer = load_d4rl(write_d4rl(tmp_path, **{k: v[::-1] for k, v in d4rl_arrays().items()}))
    assert {t[:5] for t in transitions(buffer)} == {t[:5] for t in wanted()}


@pytest.mark.filterwarnings("ignore:.*next_observations")
def test_d4rl_with_neither_needs_the_time_limit(tmp_path):
    episodes = [(4, False), (4, False), (2, True), (4, False), (4, True), (3, False)]
    reference = transitions(load_d4rl(write_d4rl(tmp_path, episodes, next_observations=None)))
    path = write_d4rl(tmp_path, episodes, next_observations=None, timeouts=None)
    with pytest.raises(ValueError, match=r"toy\.hdf5.*max_episode_steps"):
        load_d4rl(path)
    assert transitions(load_d4rl(path, max_episode_steps=4)) == reference


def test_d4rl_as_people_save_it(tmp_path):
    arrays = d4rl_arrays()
    steps = np.arange(len(arrays["rewards"]))
    extras = {"infos/qpos": steps, "metadata/algorithm": "SAC", "metadata/policy/bias": steps}
    path = write_d4rl(
        tmp_path,
        observations=arrays["observations"].astype(np.float64),
        rewards=arrays["rewards"].astype(">f8")[:, None],
        terminals=arrays["terminals"].astype(np.float32)[:, None],
        timeouts=arrays["timeouts"] | arrays["terminals"],
        **extras | {"costs": steps, "weight": steps, "version": 2},
    )
    buffer = load_d4rl(path)
    assert transitions(buffer) == wanted()
    assert fields(buffer) == {"obs", "action", "reward", "costs", "weight_"}
    assert everything(buffer)["obs"].dtype == torch.float64
    rows = everything(load_d4rl(path, keys=["obs", "infos"], float32=True))
    assert rows["obs"].dtype == torch.float32
    assert rows["infos", "qpos"][~rows["is_last"]].tolist() == steps.tolist()


def test_d4rl_with_a_group_of_observations(tmp_path):
    arrays, changes = d4rl_arrays(), {}
    for name in ("observations", "next_observations"):
        changes |= {name: None, f"{name}/x": arrays[name], f"{name}/y": arrays[name] * np.nan}
    assert transitions(load_d4rl(write_d4rl(tmp_path, **changes)), ("obs", "x")) == wanted()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"actions": None}, r"expected \['actions'\]"),
        ({"timeouts": np.zeros(3)}, "'timeouts': expected 16 steps"),
        ({"terminals": np.full(16, 0.5)}, "'terminals': expected bools or 0/1"),
        ({"next_observations": np.zeros((16, 3))}, "'next_observations': expected an array"),
        ({"notes": np.full(16, b"text")}, r"exclude=\['notes'\]"),
        ({key: value[:0] for key, value in d4rl_arrays().items()}, "at least one step"),
    ],
)
def test_an_odd_d4rl_file_is_named(tmp_path, change, message):
    with pytest.raises(ValueError, match=rf"(?s)toy\.hdf5: .*{message}"):
        load_d4rl(write_d4rl(tmp_path, **change))


# dreamerv3-torch and DrQ-v2


def test_files_of_dreamer():
    buffer = load_npz(REAL / "dreamerv3-torch")  # Only its second episode has a `log_reward`.
    assert transitions(buffer, "state") == wanted(EPISODES[:2])
    assert fields(buffer) == {"state", "image", "action", "logprob", "reward", "discount"}
    rows = everything(buffer)
    assert rows["logprob"].tolist() == [-1, -2, -3, 0, -101, -102, 0]
    assert rows["discount"].tolist() == [1, 1, 1, 0, 1, 1, 1]


def test_files_of_drq():
    assert transitions(load_npz(REAL / "drqv2")) == wanted(EPISODES[:2])


def test_a_lost_life_is_terminal_inside_an_episode(tmp_path):
    path = Path(shutil.copy(min((REAL / "dreamerv3-torch").iterdir()), tmp_path))
    rewrite(path, is_terminal=np.array([0, 1, 0, 1], bool), id=np.arange(4))
    rows = everything(load_npz(path))
    assert rows["is_terminal"].tolist() == [False, True, False, True]
    assert rows["is_last"].tolist() == [False, False, False, True]
    assert rows["id_"].tolist() == [0, 1, 2, 3]


def test_files_load_in_the_order_of_their_numbers(tmp_path):
    (write_drq(tmp_path, [(1, True)] * 12) / "._hidden.npz").write_bytes(b"resource fork")
    assert everything(load_npz(tmp_path))["obs"][::2, 0].tolist() == list(range(0, 1200, 100))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"discount": None}, "dreamerv3-torch.*DrQ-v2"),
        ({"extra": np.zeros(3)}, r"only some have 'extra'.*exclude=\['extra'\]"),
        ({"is_last": np.ones(3)}, "'is_last': expected one episode"),
        ({"reward": np.float32(1)}, "'reward': expected a value per row"),
    ],
)
def test_an_odd_npz_file_is_named(tmp_path, change, message):
    rewrite(write_drq(tmp_path) / "20240101T000000_1_2.npz", **change)
    with pytest.raises(ValueError, match=rf"_1_2\.npz: .*{message}"):
        load_npz(tmp_path)


def test_a_pickle_in_an_npz_file_does_not_run(tmp_path):
    hostile = np.array([Hostile(tmp_path / "ran")] * 3)
    rewrite(write_drq(tmp_path) / "20240101T000000_1_2.npz", info=hostile)
    with pytest.raises(ValueError, match=r"_1_2\.npz: 'info': .*allow_pickle"):
        load_npz(tmp_path)
    assert transitions(load_npz(tmp_path, exclude=["info"])) == wanted()
    assert not (tmp_path / "ran").exists()


# TD-MPC2


@pytest.mark.usefixtures("_chunks")
@pytest.mark.parametrize("release", ["0.1.2", "0.2.1", "0.4.0", "0.8.3"])
def test_files_of_old_tensordict_releases(release):
    listed = set(torch.serialization.get_safe_globals())
    rows = everything(load_tdmpc2(REAL / f"tensordict-{release}.pt"))
    assert rows["obs"].flatten().tolist() == list(range(24))
    assert rows["action"][:, 0].tolist() == [102, 104, 106, 0, 110, 112, 114, 0]
    assert rows["reward"].tolist() == [0, 201, 202, 203, 0, 205, 206, 207]
    assert rows["task"].tolist() == [6] * 4 + [22] * 4
    assert rows["is_last"].tolist() == [False, False, False, True] * 2
    assert not rows["is_terminal"].any()
    assert set(torch.serialization.get_safe_globals()) == listed


@pytest.mark.parametrize("wrap", [lambda bad: bad, lambda bad: {"obs": bad}])
@pytest.mark.parametrize("zipped", [True, False])
def test_a_hostile_pickle_does_not_run(tmp_path, wrap, zipped):
    path, proof = tmp_path / "chunk.pt", tmp_path / "ran"
    torch.save(wrap(Hostile(proof)), path, _use_new_zipfile_serialization=zipped)
    with pytest.raises(ValueError, match=r"chunk\.pt: .*" + ("calls for exec" if zipped else "")):
        load_tdmpc2(path)
    assert not proof.exists()
    torch.load(path, weights_only=False)
    assert proof.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda good: {"model": {"bias": torch.zeros(3)}}, r"got \['model'\]"),
        (lambda good: good[0], r"expected shape \(episodes, rows\)"),
        (lambda good: torch.cat([good, good], 1).exclude("terminated"), "NaN in first rows only"),
        (lambda good: dict(good) | {"task": torch.zeros(1)}, "'task': expected a tensor"),
    ],
)
def test_an_odd_pt_file_is_named(tmp_path, change, message):
    torch.save(change(tdmpc_episode(next(played()))[None]), tmp_path / "odd.pt")
    with pytest.raises(ValueError, match=rf"odd\.pt: .*{message}"):
        load_tdmpc2(tmp_path)
