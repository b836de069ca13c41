"""Shards in real processes, joined by gloo on the loopback interface."""

import copy
import datetime
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed as dist

from gpu_replay import CheckpointError, NotEnoughData, Prioritized, ReplayBuffer
from gpu_replay.integrations.distributed import Shard

from ..helpers import assert_same_bits, distinct, numbered
from ..io.test_crashes import processes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses signals and `lo`")


def _join(function, rank, count, store, *arguments):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    timeout = datetime.timedelta(seconds=60)
    dist.init_process_group("gloo", f"file://{store}", timeout, count, rank)
    function(rank, *arguments)
    dist.barrier()  # A rank that leaves would cut off one that is still connecting to a group.
    dist.destroy_process_group()


@pytest.fixture
def run(tmp_path_factory):
    """Runs `function(rank, ...)` on so many ranks, and returns their exit codes."""

    def run(function, count, *arguments):
        store, context = tmp_path_factory.mktemp("store") / "file", processes()
        ranks = [
            context.Process(target=_join, args=(function, rank, count, store, *arguments))
            for rank in range(count)
        ]
        for process in ranks:
            process.start()
        for process in ranks:
            process.join()
        return [process.exitcode for process in ranks]

    return run


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def shard(rank, rows=6):
    buffer = Shard(16, device="cpu", seed=0)
    buffer.extend(numbered([rows], 100 * rank))
    return buffer


def streams(rank):
    drawn = []
    for options in ({"seed": 5}, {}, {}):
        torch.manual_seed(0)
        buffer = Shard(16, device="cpu", **options)
        buffer.extend(numbered([16]))
        drawn.append(gathered(buffer.sample(32, 1)["id"].tolist()))
    assert all(first != second for first, second in drawn)
    assert drawn[1] == drawn[2]
    with pytest.raises(TypeError, match="process group"):
        copy.deepcopy(Shard(4, group=dist.new_group([0, 1])))


def test_each_rank_has_its_own_stream_from_one_seed(run):
    assert run(streams, 2) == [0, 0]


def weights(rank):
    """Unequal shards, priorities and batches: at beta 1, every row of the union counts the same."""
    priorities = [[1, 3], [10, 10, 20, 40]][rank]
    buffer, count = shard(rank, len(priorities)), [20_000, 40_000][rank]
    buffer.update_priorities(np.arange(len(priorities)), priorities)
    batch = buffer.sample(count, 1, by=Prioritized(1, 1))[:, 0]
    chances = torch.tensor(priorities) / sum(priorities) * count
    torch.testing.assert_close(batch["weight"], 5000 / chances[batch["id"]])
    totals = torch.cat(gathered(torch.bincount(batch["id"], batch["weight"]))).tolist()
    assert totals == pytest.approx([5000] * 6, rel=0.05)
    out = buffer.sample(count, 1, by=Prioritized(1, 0.5))
    buffer.sample(count, 1, by=Prioritized(1, torch.tensor(0.5)), out=out)
    torch.testing.assert_close(out["weight"], (5000 / chances[out["id"]]).sqrt())


def test_weights_are_right_for_the_union_of_the_shards(run):
    assert run(weights, 2) == [0, 0]


def lagging(rank):
    buffer = shard(rank, 1 + rank)
    assert (buffer.ready(1), buffer.ready(2)) == (True, False)
    with pytest.raises(NotEnoughData):
        buffer.sample_transitions(4, by=Prioritized())
    buffer.extend(numbered([2]))
    assert buffer.sample_transitions(4, by=Prioritized())["weight"].min() > 0


def test_a_rank_with_nothing_to_draw_leaves_no_other_waiting(run):
    assert run(lagging, 2) == [0, 0]


def resume(rank, path):
    buffer = shard(rank)
    buffer.save(path)
    names = set(os.listdir(path))
    loaded = Shard.load(path)
    assert_same_bits(loaded.sample(16, 2), buffer.sample(16, 2))
    loaded.save(path)
    assert set(os.listdir(path)) == names
    assert loaded.sample(4, 2, by=Prioritized())["step"].min() >= 100 * rank


def other_world(rank, path):
    with pytest.raises(CheckpointError, match="3 shards, but the world size is 2"):
        Shard.load(path)


def test_a_checkpoint_resumes_in_the_same_world_and_any_shard_loads_alone(run, tmp_path):
    assert run(resume, 3, tmp_path) == [0, 0, 0]
    assert run(other_world, 2, tmp_path) == [0, 0]
    assert distinct(ReplayBuffer.load(tmp_path, shard=2).sample(1, 6)["step"][0]) == {
        *range(200, 206)
    }
    with pytest.raises(CheckpointError, match="has 3 shards"):
        ReplayBuffer.load(tmp_path)


def killed(rank, path, victim, call, when):
    buffer = shard(rank)
    buffer.save(path)
    buffer.extend(numbered([3], 100 * rank + 6))
    real = getattr(os, call)

    def fatal(*arguments):
        if when == "after":
            real(*arguments)
        os.kill(os.getpid(), signal.SIGKILL)

    if rank == victim:
        setattr(os, call, fatal)
    with pytest.raises(RuntimeError):
        buffer.save(path)
    os._exit(0)


@pytest.mark.parametrize(
    ("victim", "call", "when", "rows"),
    [
        (1, "fsync", "before", 6),
        (0, "fsync", "after", 6),
        (0, "replace", "before", 6),
        (0, "replace", "after", 9),
    ],
)
def test_a_rank_that_is_killed_during_a_save_leaves_all_shards_old_or_all_new(
    run, tmp_path, victim, call, when, rows
):
    codes = run(killed, 2, tmp_path, victim, call, when)
    assert (codes[victim], codes[1 - victim]) == (-signal.SIGKILL, 0)
    for rank in range(2):
        loaded = ReplayBuffer.load(tmp_path, shard=rank)
        steps = loaded.sample(1, len(loaded), cross_episodes=True)["step"]
        assert steps.tolist() == [list(range(100 * rank, 100 * rank + rows))]


def failing(rank, path):
    buffer = shard(rank)
    buffer.save(path)
    names = set(os.listdir(path))
    buffer.extend(numbered([3]))
    with (
        mock.patch("os.fsync", side_effect=OSError("disk full") if rank else None),
        pytest.raises((OSError, CheckpointError), match="disk full"),
    ):
        buffer.save(path)
    dist.barrier()
    assert (set(os.listdir(path)), len(Shard.load(path))) == (names, 6)
    (path / "elsewhere").mkdir(exist_ok=True)
    with pytest.raises(CheckpointError, match="one folder that they all see"):
        buffer.save(path / "elsewhere" if rank else path)
    if rank:
        for file in path.glob(f"chunk-{next(iter(buffer._writer.backend.storage.saved))}-*"):
            file.write_bytes(b"")
    dist.barrier()
    with pytest.raises(CheckpointError, match="damaged"):
        Shard.load(path)


def test_an_error_on_one_rank_is_an_error_on_all(run, tmp_path):
    assert run(failing, 2, tmp_path) == [0, 0]


def test_the_torchrun_example_trains_saves_and_resumes(tmp_path):
    pytest.importorskip("gymnasium")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    launcher += ["--master-addr=127.0.0.1", f"--master-port={port}"]
    example = [
        Path(__file__).parents[2] / "examples/ddp.py",
        "--steps=330",
        "--checkpoint",
        tmp_path,
    ]
    environment, rows = os.environ | {"GLOO_SOCKET_IFNAME": "lo"}, 0
    for _ in range(2):
        printed = subprocess.check_output([*launcher, *example], text=True, env=environment)
        assert f"Rank 1 starts with {rows} rows" in printed
        before, rows = rows, len(ReplayBuffer.load(tmp_path, shard=1, device="cpu"))
        assert rows > before + 330
