"""The gpu-replay command."""

import importlib
import sys
from unittest import mock

import numpy as np
import pytest

from gpu_replay import Quantize, ReplayBuffer
from gpu_replay.cli import main
from gpu_replay.cli.inspect import Contents
from gpu_replay.io.folder import Folder
from gpu_replay.reads import View

check = importlib.import_module("gpu_replay.cli.check")


@pytest.fixture(autouse=True)
def brief():
    with mock.patch.object(check, "SECONDS", 0):
        yield


def test_check_names_the_backend_and_times_each_call(capsys):
    assert main(["check"]) == 0
    printed = capsys.readouterr().out
    assert f"Backend in use: {ReplayBuffer(1).backend}" in printed
    assert printed.count(" ok\n") == 14


def test_check_fails_if_rows_come_from_the_wrong_place(capsys):
    with mock.patch("gpu_replay.backends.portable.windows.ids_of", lambda s, env, pos: pos):
        assert main(["check", "--device=cpu"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.interpreter
def test_check_compares_the_kernels_with_the_portable_backend(capsys):
    from gpu_replay.backends.triton.specs import Plane

    assert main(["check"]) == 0
    assert capsys.readouterr().out.count(" ok") == 28
    real = Plane.of
    with mock.patch.object(Plane, "of", lambda views: real([View(*v[:5]) for v in views])):
        assert main(["check"]) == 1


@pytest.fixture
def checkpoint(tmp_path):
    """Whole episodes of 4 rows with a return of 3 in one env, and of 2 with 10 in the other."""
    buffer = ReplayBuffer(22, num_envs=2, codecs={"image": Quantize()}, device="cpu")
    for t in range(14):
        image = np.zeros((2, 3, 16, 16), np.uint8)
        image[:, 0, t] = 200
        buffer.add({"image": image, "reward": [1, 10], "is_last": [t % 4 == 3, t % 2 == 1]})
        buffer.save(tmp_path / "run")
    return tmp_path / "run"


def test_inspect_prints_fields_sizes_and_episodes(checkpoint, capsys):
    assert main(["inspect", str(checkpoint)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1] == "22 rows of 22, 28 ever added; num_envs=2, saved from cpu"
    assert lines[3:] == [
        "10 episodes, 7 of them whole and finished",
        "  rows: mean 2.57143, from 2 to 4",
        "  return: mean 8, from 3 to 10",
        "Fields:",
        "  image: float32[3, 16, 16] in 8 bits, 16.9 kB",
        "  reward: float32[], 88 B",
    ]


def test_inspect_draws_live_frames_the_right_way_round(checkpoint, tmp_path):
    pytest.importorskip("matplotlib")
    folder = Folder(checkpoint)
    for frame in Contents(folder, folder.shards()[0]).frames()["image"]:
        ((row, channel),) = {(y, c) for y, _, c in zip(*frame.nonzero(), strict=True)}
        assert (frame.shape, row >= 3, channel) == ((16, 16, 3), True, 0)
    ReplayBuffer(4).save(tmp_path / "empty")
    for path in (checkpoint, tmp_path / "empty"):
        assert main(["inspect", str(path), "--plot", str(path / "picture.png")]) == 0
        assert (path / "picture.png").read_bytes().startswith(b"\x89PNG")


def test_errors_are_one_line_that_names_the_cause(checkpoint, tmp_path):
    assert "manifest.json" in main(["inspect", str(tmp_path)])
    assert "expected shard= from 0 to 0" in main(["inspect", str(checkpoint), "--shard=1"])
    assert "--device" in main(["check", "--device=gpu"])
    with mock.patch.dict(sys.modules, {"matplotlib.figure": None}):
        assert "pip install 'gpu-replay[plot]'" in main(
            ["inspect", str(checkpoint), "--plot=x.png"]
        )
