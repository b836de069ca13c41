"""A call that is cut short at any line, as by Ctrl-C, leaves the buffer whole and usable."""

import itertools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import gpu_replay
from gpu_replay import Prioritized, ReplayBuffer

from .helpers import distinct, transition

PACKAGE = str(Path(gpu_replay.__file__).parent)


def at_line(number, action, call, counts=lambda code: True):
    """Runs `action` before the package's line of this number. Returns whether `call` got there."""
    lines, reached = itertools.count(), []

    def trace(frame, event, argument):
        if not (frame.f_code.co_filename.startswith(PACKAGE) and counts(frame.f_code)):
            return None
        if event == "line" and next(lines) == number:
            reached.append(True)
            action()
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        call()
    except KeyboardInterrupt:
        pass
    finally:
        sys.settrace(before)
    return bool(reached)


def interrupt():
    raise KeyboardInterrupt


def rows(start, count):
    obs = np.arange(start, start + count) + np.array([[0], [1000]])
    return {"obs": obs, "action": -obs, "reward": obs, "is_last": obs % 5 == 4}


def one(t):
    return {key: value[:, 0] for key, value in rows(t, 1).items()}


def move(t):
    now, then = one(t), one(t + 1)
    return transition(now["obs"], now["action"], then["obs"], then["obs"], [0, 0], then["is_last"])


CALLS = {
    "add": lambda b: b.add(one(13)),
    "extend": lambda b: b.extend(rows(13, 3)),
    "add_transition": lambda b: b.add_transition(move(16)),
    "update": lambda b: b.update([20, 20, 21], {"action": [7, -10, -1010]}),
    "update_priorities": lambda b: b.update_priorities([20, 21, 21], [2, 3, 4]),
    "sample": lambda b: b.sample(2, 2, by=Prioritized()),
}


@pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)
def test_an_interrupt_at_any_line(target, call):
    if target.slow and not target.backwards:
        pytest.skip("once under the interpreter is enough")

    def counts(code):
        """The interpreter is slow, so there it is only between launches."""
        return not target.slow or (
            code.co_filename.endswith("launch.py") and code.co_name == "__call__"
        )

    for line in itertools.count(0, 4 if target.slow else 3 if target.deferred else 1):
        buffer = target.buffer(16, num_envs=2)
        buffer.extend(rows(0, 12))
        buffer.sample(1, 2)
        buffer.sample(1, 2, by=Prioritized())
        buffer.add(one(12))
        if not at_line(line, interrupt, lambda buffer=buffer: call(buffer), counts):
            break
        buffer.extend(rows(50, 2) | {"is_first": [[1, 0]] * 2})
        buffer.update([24], {"reward": [12.5]})
        assert buffer.read([24], 1)["reward"].item() == 12.5
        seen = []
        for by in (None, Prioritized()):
            batch = buffer.sample_transitions(64 if target.slow else 500, by=by)
            obs = batch["obs"]
            assert torch.equal(batch["next", "obs"], obs + 1), line
            assert torch.equal(batch["next", "reward"].long(), obs + 1), line
            assert torch.equal(batch["action"], -obs), line
            seen.append(distinct(obs))
        assert target.slow or seen[0] == seen[1] >= {10, 11, 50, 1010, 1011, 1050}, line
    assert line > 3


def test_a_save_from_a_signal_handler_works_or_says_why_not(tmp_path):
    outcomes = set()

    def save():
        try:
            buffer.save(tmp_path)
        except RuntimeError as error:
            outcomes.add(str(error).split(".")[0])
        else:
            loaded = ReplayBuffer.load(tmp_path).sample(64, 1)
            outcomes.add(torch.equal(loaded["action"], -loaded["obs"]))

    for line in itertools.count():
        buffer = ReplayBuffer(4, num_envs=2, device="cpu")
        buffer.extend(rows(0, 3))
        if not at_line(line, save, lambda buffer=buffer: buffer.add(one(3))):
            break
        assert buffer.stats()["rows_added"] == 8
    assert outcomes == {
        True,
        "the buffer is in the middle of a call that a signal handler has interrupted",
    }


def test_a_save_at_exit(tmp_path):
    program = (
        "import atexit, sys, gpu_replay; buffer = gpu_replay.ReplayBuffer(4, device='cpu'); "
        "buffer.add({'x': 7, 'is_last': False}); atexit.register(buffer.save, sys.argv[1])"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path], check=True)
    assert ReplayBuffer.load(tmp_path).sample(1, 1)["x"].item() == 7
