"""save, load and state_dict."""

import errno
import json
import os
import pickle
import shutil
import threading
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from safetensors import safe_open

from gpu_replay import (
    CheckpointError,
    Epochs,
    FrameStack,
    Narrow,
    OneHot,
    Online,
    Ordered,
    Prioritized,
    Quantize,
    ReplayBuffer,
)
from gpu_replay.io.folder import FORMAT
from gpu_replay.runtime.dtypes import SUPPORTED
from gpu_replay.store import spans

from ..helpers import assert_same_bits, distinct, filled, leaves, numbered, snapshot, transition
from ..targets import NUMPY

STORED = Path(__file__).parent / "stored"
SELECTORS = [None, Online(), Epochs(), Ordered(), Prioritized(0.5)]


def load(target, path, **options):
    with target.everywhere():
        return ReplayBuffer.load(path, **options)


def content(buffer):
    """Every live row, flag and priority, and the cursors but for whether episodes go on."""
    state = buffer.state_dict()["storage"]
    rows = [state.pop("flags"), *state.pop("rows")]
    return state | {"cursors": state["cursors"][:3], "rows": [x.numpy().tobytes() for x in rows]}


def rich(target):
    """Every codec and every selector's state, in wrapped rings of two uneven envs."""
    codecs = {
        ("obs", "frames"): FrameStack(2, codec=Quantize(0, 255)),
        "stoch": OneHot(),
        "deter": Narrow(torch.bfloat16),
    }
    buffer = target.buffer(24, num_envs=2, codecs=codecs)
    for t in range(17):
        age, row = t % 5, np.array([t, 100 + t])
        frames = np.uint8(np.stack([row - (age > 0), row], 1))
        step = {"obs": {"frames": frames}, "stoch": np.eye(3)[row % 3], "deter": row / 2}
        buffer.add(step | {"reward": row, "is_last": [age == 4] * 2}, mask=[True, t < 9])
    buffer.update_priorities(np.arange(34), np.arange(34) % 4)
    for by in SELECTORS:
        buffer.sample(2, 2, by=by)
    return buffer


def files(path):
    return {file.name: file.stat().st_size for file in Path(path).iterdir()}


@pytest.fixture
def small_chunks():
    with mock.patch.multiple(spans, PIECE_BYTES=64, _LEAST_BYTES=1):
        yield


def test_after_a_load_the_batches_the_priorities_and_the_evictions_are_the_same(target, tmp_path):
    buffer = rich(target)
    buffer.save(tmp_path / "new" / "folder")
    loaded = load(target, tmp_path / "new" / "folder", continue_episodes=True)
    assert content(loaded) == content(buffer)
    step = {"obs": {"frames": np.uint8([[16, 17], [108, 109]])}, "stoch": np.eye(3)[:2]}
    for each in (loaded, buffer):
        each.add(step | {"deter": [1, 1], "reward": [0, 0], "is_last": [0, 0]})
    for by in SELECTORS:
        assert_same_bits(loaded.sample(9, 2, by=by), buffer.sample(9, 2, by=by))
    assert content(loaded) == content(buffer)


@pytest.mark.parametrize(
    ("continuing", "starts"), [(False, {3, 4, 5, 6, 7, 8}), (True, {*range(3, 10)})]
)
def test_the_next_row_starts_an_episode_unless_told_otherwise(target, tmp_path, continuing, starts):
    filled(target, 8, [11], finished=False).save(tmp_path)
    loaded = load(target, tmp_path, continue_episodes=continuing)
    assert distinct(loaded.sample(200, 3)["step"][:, 0]) == set(range(3, 9))
    loaded.add({"step": 11, "is_last": False})
    assert distinct(loaded.sample(200, 3)["step"][:, 0]) == starts - {3}


@pytest.mark.parametrize(("capacity", "oldest"), [(3, 8), (8, 3), (50, 3)])
@pytest.mark.usefixtures("small_chunks")
def test_another_capacity_gets_the_newest_rows(target, tmp_path, capacity, oldest):
    filled(target, 8, [5, 6]).save(tmp_path)
    loaded = load(target, tmp_path, capacity=capacity)
    batch = loaded.sample(1, 11 - oldest, cross_episodes=True)
    assert batch["step"].tolist() == batch["id"].tolist() == [list(range(oldest, 11))]
    loaded.save(tmp_path)
    assert content(load(target, tmp_path)) == content(loaded)


def test_every_dtype_and_an_empty_buffer_come_back_and_other_devices_are_no_obstacle(
    target, tmp_path
):
    buffer = target.buffer(4, codecs={"x": Quantize()})
    buffer.save(tmp_path)
    loaded = load(target, tmp_path)
    rows = {str(dtype): torch.arange(6).view(3, 2).to(dtype) for dtype in SUPPORTED}
    for each in (buffer, loaded):
        each.extend(rows | {"x": torch.ones(3), "none": torch.ones(3, 0), "is_last": [0, 0, 1]})
    elsewhere = loaded._describe_options() | {"device": "cuda:99"}
    with mock.patch.object(loaded, "_describe_options", return_value=elsewhere):
        loaded.save(tmp_path)
    assert_same_bits(ReplayBuffer.load(tmp_path).sample(4, 2), buffer.sample(4, 2))


def test_a_checkpoint_is_safetensors_and_json_with_only_the_live_rows(tmp_path):
    filled(NUMPY, 1_000_000, [5]).save(tmp_path)
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    rows = []
    for chunk in manifest["shards"][0]["chunks"]:
        with safe_open(tmp_path / chunk["file"], "np") as file:
            rows.append(file.get_tensor("rows").tolist())
    assert (manifest["format"], rows[1]) == (FORMAT, [0, 1, 2, 3, 4])
    assert sum(files(tmp_path).values()) < 2000


@pytest.mark.parametrize("envs", [1, 5, 300])
def test_a_second_save_writes_only_what_has_changed_and_the_folder_stays_small(tmp_path, envs):
    size = 6000 // envs
    buffer, rng = NUMPY.buffer(6000, num_envs=envs), np.random.default_rng(0)

    def extend(steps):
        wide = rng.random((envs, steps, 1000), np.float32)
        buffer.extend({"wide": wide, "latent": wide[..., :250], "is_last": wide[..., 0] < 0.1})

    def written():
        before = files(tmp_path)
        buffer.save(tmp_path)
        assert content(ReplayBuffer.load(tmp_path)) == content(buffer)
        return sum(n for name, n in files(tmp_path).items() if name not in before) / 30e6

    extend(size)
    assert written() == pytest.approx(1, abs=0.02)
    assert written() == 0
    buffer = ReplayBuffer.load(tmp_path)
    extend(size // 10)
    assert 0.1 <= written() < 0.25
    buffer.update([6000], {"latent": np.zeros((1, 250))})
    assert written() == pytest.approx(0.2, abs=0.02)
    for _ in range(4):
        extend(size // 3)
        assert written() < 0.5
        assert sum(files(tmp_path).values()) < 1.15 * 30e6


@pytest.mark.large
@pytest.mark.usefixtures("small_chunks")
@pytest.mark.parametrize("seed", range(3))
def test_any_history_of_changes_and_saves_into_two_folders_loads_right(target, tmp_path, seed):
    rng, buffer = np.random.default_rng(seed), target.buffer(60, num_envs=3)
    obs = np.zeros(3, int)

    def move():
        mask, then = rng.random(3) < [1, 0.6, 0.2], obs + 1
        action = rng.integers(1, 99, 3)
        buffer.add_transition(transition(obs, action, then, action, obs < 0, action < 9), mask=mask)
        obs[mask] = (then + (action > 90))[mask]

    def ids():
        return rng.integers(3 * buffer.stats()["rows_added"], size=9)

    move()
    changes = [
        *[move] * 8,
        lambda: buffer.update(ids(), {"action": rng.integers(99, size=9)}),
        lambda: buffer.update_priorities(ids(), rng.random(9) + 1),
        lambda: buffer.can_sample(1) and buffer.sample(1, 1, by=Prioritized(0.5)),
        lambda: buffer.evict(rng.integers(3, size=3)),
    ]
    for _ in range(40):
        for change in rng.choice(changes, rng.integers(5)):
            change()
        path = tmp_path / str(rng.integers(2))
        buffer.save(path)
        loaded = load(target, path)
        assert content(loaded) == content(buffer)
        buffer = loaded if rng.random() < 0.2 else buffer


@pytest.mark.usefixtures("small_chunks")
def test_buffers_that_grew_apart_do_not_share_chunks(tmp_path):
    filled(NUMPY, 64, [9]).save(tmp_path)
    twins = [ReplayBuffer.load(tmp_path) for _ in range(2)]
    for start in (100, 200, 300, 400):
        twins.reverse()
        twins[0].extend(numbered([9], start))
        twins[0].save(tmp_path)
        assert content(ReplayBuffer.load(tmp_path)) == content(twins[0])


def test_a_field_that_a_graph_updates_is_always_saved(tmp_path):
    buffer = filled(NUMPY, 8, [3])
    with mock.patch.object(buffer._device, "capturing", True):
        buffer.update([0], {"step": [7]})
    buffer.save(tmp_path)
    buffer._writer.backend.storage.columns["step",].tensor[0] = 8  # As a replay would.
    buffer.save(tmp_path)
    assert ReplayBuffer.load(tmp_path).read([0], 1)["step"].item() == 8


def test_other_files_in_the_folder_are_never_touched(tmp_path):
    others = ["notes.txt", "model.safetensors", "chunk-1.safetensors", "manifest.tmp"]
    for name in others:
        (tmp_path / name).write_text(name)
    for lengths in ([3], [4, 4]):
        filled(NUMPY, 8, lengths).save(tmp_path)
    assert [(tmp_path / name).read_text() for name in others] == others
    for text in ('{"name": "my app"}', "[]", ""):
        (tmp_path / "manifest.json").write_text(text)
        before = files(tmp_path)
        with pytest.raises(FileExistsError, match=r"manifest\.json"):
            filled(NUMPY, 8, [3]).save(tmp_path)
        assert files(tmp_path) == before
    with pytest.raises(FileExistsError):
        filled(NUMPY, 8, [3]).save(tmp_path / "notes.txt")
    with pytest.raises(CheckpointError, match="got a file"):
        ReplayBuffer.load(tmp_path / "notes.txt")


def test_a_later_format_is_neither_loaded_nor_replaced(tmp_path):
    with mock.patch("gpu_replay.io.folder.FORMAT", FORMAT + 1):
        filled(NUMPY, 8, [3]).save(tmp_path)
    before = files(tmp_path)
    for call in (ReplayBuffer.load, filled(NUMPY, 8, [4]).save):
        with pytest.raises(CheckpointError, match="upgrade"):
            call(tmp_path)
    assert files(tmp_path) == before


def test_any_cut_flipped_or_missing_file_is_an_error_that_names_it(tmp_path):
    filled(NUMPY, 8, [3]).save(tmp_path)
    for path in [*tmp_path.glob("*.safetensors"), tmp_path / "manifest.json"]:
        good = path.read_bytes()
        cuts = [good[:n] for n in (0, 9, len(good) - 1)]
        flips = [good[:i] + bytes([good[i] ^ 1 << i % 8]) + good[i + 1 :] for i in range(len(good))]
        for bad in cuts + flips:
            path.write_bytes(bad)
            with pytest.raises(CheckpointError, match=path.name):
                ReplayBuffer.load(tmp_path)
        path.unlink()
        with pytest.raises((CheckpointError, FileNotFoundError), match=path.name):
            ReplayBuffer.load(tmp_path)
        path.write_bytes(good)


@pytest.mark.parametrize("pattern", ["*-1-*.safetensors", "manifest.json"])
def test_the_next_save_repairs_a_damaged_checkpoint(tmp_path, pattern):
    buffer = filled(NUMPY, 8, [3])
    buffer.save(tmp_path)
    (path,) = tmp_path.glob(pattern)
    path.write_bytes(path.read_bytes()[:-1] + b"?")
    os.utime(path, ns=(1, 1))  # A coarse clock may not have moved yet.
    buffer.save(tmp_path)
    assert snapshot(ReplayBuffer.load(tmp_path)) == snapshot(buffer)


@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "disk full"), KeyboardInterrupt()])
def test_a_failure_at_any_sync_leaves_a_whole_checkpoint_and_no_litter(tmp_path, error):
    old, new, fsync = filled(NUMPY, 8, [3]), filled(NUMPY, 8, [4, 4]), os.fsync
    outcomes = []
    for turn in range(5):
        old.save(tmp_path)
        count, calls = len(files(tmp_path)), iter(range(99))

        def failing(descriptor, turn=turn, calls=calls):
            if next(calls) == turn:
                raise error
            fsync(descriptor)

        with mock.patch("os.fsync", failing), pytest.raises(type(error)):
            new.save(tmp_path)
        assert len(files(tmp_path)) == count
        outcomes.append([content(old), content(new)].index(content(ReplayBuffer.load(tmp_path))))
    assert outcomes == [0, 0, 0, 0, 1]  # Two chunks, the manifest, and the folder twice.


def test_saves_of_two_buffers_into_one_folder_take_turns(tmp_path):
    buffers = [filled(NUMPY, 8, [n]) for n in (3, 4)]
    failures = []

    def save(buffer):
        try:
            for step in range(15):
                buffer.add({"step": step, "is_last": False})
                buffer.save(tmp_path)
        except Exception as error:
            failures.append(error)

    threads = [threading.Thread(target=save, args=[buffer]) for buffer in buffers]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert not failures
    assert content(ReplayBuffer.load(tmp_path)) in map(content, buffers)


def test_a_state_dict_replaces_the_content_or_changes_nothing(target, tmp_path):
    source, buffer = filled(target, 8, [5, 6], finished=False), filled(target, 9, [2])
    buffer.sample(1, 2)
    torch.save({"replay": source.state_dict()}, tmp_path / "run.pt")
    state = torch.load(tmp_path / "run.pt", weights_only=True)["replay"]
    buffer.load_state_dict(state, continue_episodes=True)
    assert_same_bits(buffer.sample(16, 2), source.sample(16, 2))
    buffer.add({"step": 11, "is_last": False})
    assert buffer.read([10], 2)["step"].tolist() == [[10, 11]]
    others = {"capacity": (7, {}), "num_envs": (16, {"num_envs": 2})}
    for name, (capacity, options) in (
        others | {"codecs": (8, {"codecs": {"x": Narrow()}})}
    ).items():
        other = target.buffer(capacity, **options)
        with pytest.raises(ValueError, match=name):
            other.load_state_dict(state)
        assert len(other) == 0
    buffer.load_state_dict(target.buffer(4).state_dict())
    buffer.add({"other": 1.0, "is_last": True})
    assert buffer.sample(1, 1)["other"].item() == 1


def batches(buffer):
    drawn = [buffer.sample(6, 2, by=by) for by in SELECTORS[:-1]]
    return [{str(key): x.tolist() for key, x in leaves(batch).items()} for batch in drawn]


def facts(buffer):
    weights = buffer.sample(300, 2, by=SELECTORS[-1])[:, 0]
    pairs = zip(weights["id"].tolist(), weights["weight"].tolist(), strict=True)
    return {"batches": batches(buffer), "weights": {str(i): round(w, 4) for i, w in pairs}}


@pytest.mark.parametrize("version", range(1, FORMAT + 1))
def test_what_each_format_stored_gives_the_batches_that_it_gave(target, tmp_path, version):
    wanted = json.loads((STORED / f"format{version}.json").read_text())
    assert facts(load(target, STORED / f"format{version}")) == wanted
    assert facts(target.loads((STORED / f"format{version}.pkl").read_bytes())) == wanted
    buffer = load(target, shutil.copytree(STORED / f"format{version}", tmp_path / "copy"))
    buffer.save(tmp_path / "copy")
    assert facts(load(target, tmp_path / "copy")) == wanted


if __name__ == "__main__":  # Writes the fixture of a new format. Never rewrite an old one.
    (folder := STORED / f"format{FORMAT}").mkdir(parents=True)
    made = rich(NUMPY)
    made.save(folder)
    folder.with_suffix(".pkl").write_bytes(pickle.dumps(made, 4))
    folder.with_suffix(".json").write_text(json.dumps(facts(made)))
