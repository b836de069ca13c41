"""Real processes: killed during a save, out of disk space, and watched for their memory."""

import multiprocessing
import os
import signal
import sys
import time

import numpy as np
import pytest

from gpu_replay import ReplayBuffer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and /proc")

ROWS, STEP = 4000, 500


def processes():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["gpu_replay", __name__])
    return context


def advance(buffer):
    """Add rows that hold their ids, and write the number of rows so far into every live one."""
    added = buffer.stats()["rows_added"]
    ids = np.arange(added, added + STEP)
    wide = ids[:, None].repeat(256, 1)
    buffer.extend({"wide": wide, "stamp": wide, "is_last": ids % 7 == 6})
    ids = np.arange(added + STEP)[-ROWS:]
    buffer.update(ids, {"stamp": np.full((len(ids), 256), added + STEP)})


def assert_whole(buffer):
    added = buffer.stats()["rows_added"]
    ids = np.arange(added)[-ROWS:]
    rows = buffer.read(ids, 1)[:, 0]
    assert len(buffer) == len(ids)
    assert (rows["wide"].numpy() == ids[:, None]).all()
    assert (rows["stamp"] == added).all()
    assert np.array_equal(rows["is_last"], ids % 7 == 6)
    return added


def keep_saving(path, saving):
    buffer = ReplayBuffer.load(path, continue_episodes=True)
    while True:
        advance(buffer)
        saving.send(True)
        buffer.save(path)


def first_save(path):
    buffer = ReplayBuffer(ROWS, device="cpu")
    advance(buffer)
    buffer.save(path)
    return buffer


def test_after_kill_9_the_old_or_the_new_checkpoint_loads_whole(tmp_path):
    first_save(tmp_path)
    context, rng, seen, interrupted = processes(), np.random.default_rng(0), [STEP], 0
    for _ in range(20):
        ours, theirs = context.Pipe()
        process = context.Process(target=keep_saving, args=(tmp_path, theirs))
        process.start()
        theirs.close()
        for _ in range(2):
            ours.recv()
        before, deadline = set(os.listdir(tmp_path)), time.monotonic() + 30
        while len(set(os.listdir(tmp_path)) - before) < 2 and time.monotonic() < deadline:
            pass
        time.sleep(rng.choice([0, 0, rng.uniform(0, 0.03)]))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        seen.append(assert_whole(ReplayBuffer.load(tmp_path)))
        listed = (tmp_path / "manifest.json").read_text()
        interrupted += any(file.name not in listed for file in tmp_path.glob("chunk-*"))
    assert (np.diff(seen) >= STEP).all()  # No finished save was lost.
    assert interrupted >= 5
    ReplayBuffer.load(tmp_path).save(tmp_path)
    listed = (tmp_path / "manifest.json").read_text()
    assert all(file.name in listed for file in tmp_path.glob("*-*"))


def save_without_room(path):
    import resource

    buffer = ReplayBuffer.load(path, continue_episodes=True)
    advance(buffer)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))
    with pytest.raises(OSError, match="too large"):
        buffer.save(path)


def test_a_save_that_the_disk_refuses_leaves_the_older_one(tmp_path):
    first_save(tmp_path)
    before = set(os.listdir(tmp_path))
    process = processes().Process(target=save_without_room, args=(tmp_path,))
    process.start()
    process.join()
    assert (process.exitcode, set(os.listdir(tmp_path))) == (0, before)
    assert assert_whole(ReplayBuffer.load(tmp_path)) == STEP


def peak():
    with open("/proc/self/status") as status:
        return next(int(line.split()[1]) * 1024 for line in status if line.startswith("VmHWM"))


def extra_memory(path, envs, rows):
    buffer = ReplayBuffer(rows, num_envs=envs, device="cpu")
    block = {"x": np.ones((envs, 2000 // envs, 10_000), np.uint8)}
    for _ in range(rows // 2000):
        buffer.extend(block | {"is_last": block["x"][..., 0]})
    before = peak()
    buffer.save(path)
    del buffer
    assert len(ReplayBuffer.load(path)) == rows
    return peak() - before


@pytest.mark.parametrize("envs", [1, 500])
def test_a_gigabyte_is_saved_and_loaded_in_little_extra_memory(tmp_path, envs):
    with processes().Pool(1) as pool:
        assert pool.apply(extra_memory, (tmp_path, envs, 100_000)) < 400e6
    for file in tmp_path.iterdir():
        file.unlink()
