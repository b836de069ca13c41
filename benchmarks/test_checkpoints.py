"""save and load, beside writing and reading the same bytes plainly, synced alike."""

import os
import shutil
import statistics
import time

import numpy as np
import pytest
import torch

from gpu_replay import ReplayBuffer

from .workloads import WORKLOADS

ROUNDS = 5
CASES = {
    "sac, 10k rows": ("sac", 10_000),
    "sac, 1M rows": ("sac", 1_000_000),
    "massive, 2M rows": ("massive", 2_000_000),
    "dreamer, 100k rows": ("dreamer", 100_000),
}


def write_plainly(tensors, path):
    with open(path, "wb") as file:
        for tensor in tensors:
            file.write(tensor.cpu().numpy())
        file.flush()
        os.fsync(file.fileno())


def read_plainly(path, device):
    return torch.from_numpy(np.fromfile(path, np.uint8)).to(device)


def drop_from_cache(folder):
    for path in folder.rglob("*"):
        if path.is_file():
            with open(path) as file:
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


@pytest.mark.parametrize("case", CASES)
def test_checkpoint(case, device, enter, benchmark, tmp_path):
    ours = enter("gpu_replay", *CASES[case])
    buffer, workload = ours.buffer, WORKLOADS[CASES[case][0]]
    tensors = list(buffer._writer.backend.storage.per_row().values())
    more, times = ours.prepare(ours.size, max(ours.size // 100, 1)), {}
    folder, plain = tmp_path / "run" / "buffer", tmp_path / "run" / "plain"

    def timed(name, call, *arguments):
        start = time.perf_counter()
        result = call(*arguments)
        ours.wait()
        times.setdefault(name, []).append(time.perf_counter() - start)
        return result

    def turn():
        plain.parent.mkdir()
        timed("save", buffer.save, folder)
        timed("plain write", write_plainly, tensors, plain)
        for state in ("cached", "from disk") if hasattr(os, "posix_fadvise") else ("cached",):
            if state == "from disk":
                drop_from_cache(tmp_path)
            loaded = timed(f"load, {state}", ReplayBuffer.load, folder)
            assert workload.sample(loaded)["valid"].all()
            del loaded
            timed(f"plain read, {state}", read_plainly, plain, device)
        buffer.extend(more)
        timed("save after 1% new rows", buffer.save, folder)
        shutil.rmtree(plain.parent)

    benchmark.group = "checkpoints, ms"
    benchmark.pedantic(turn, rounds=ROUNDS)
    figures = {name: statistics.median(seconds) * 1e3 for name, seconds in times.items()}
    megabytes = sum(tensor.nbytes for tensor in tensors) / 1e6
    benchmark.extra_info.update(row=f"{case}, {megabytes:,.0f} MB", figures=figures)
