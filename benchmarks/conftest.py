"""How the benchmarks are timed."""

import gc
import statistics
import time
from pathlib import Path

import pytest
import torch

from .contenders import Unfit
from .features import look_up

TURN = 0.1
"""The seconds that each of two contenders gets before the other goes on."""


def pytest_addoption(parser):
    default = "cuda" if torch.cuda.is_available() else "cpu"
    parser.addoption("--device", default=default, choices=["cpu", "cuda"])
    parser.addoption("--seconds", default=1.5, type=float, help="time spent on each figure")
    parser.addoption("--originals", type=Path, help="a folder with NAME.py for each drop-in NAME")


@pytest.fixture
def device(request):
    yield request.config.getoption("--device")
    gc.collect()
    torch.cuda.empty_cache()


@pytest.fixture
def enter(device):
    """Makes a contender with a full buffer, or skips the test if it is absent or unfit."""
    entered = []

    def enter(name, workload, capacity=None):
        make, workload = look_up(name, workload)
        for module in make.needs:
            pytest.importorskip(module)
        try:
            entered.append(make(workload, device, capacity))
        except Unfit as reason:
            pytest.skip(str(reason))
        return entered[-1]

    yield enter
    for contender in entered:  # Tracebacks and JAX's caches would keep gigabytes alive.
        vars(contender).clear()


@pytest.fixture
def measure(benchmark, request):
    """Time `call` in rounds of about 10 ms that each end in `wait`. Returns seconds per call.

    pytest-benchmark's own table shows rounds. `extra_info["microseconds"]` is the median per call.
    pytest-benchmark takes one figure per test, so any other is measured `aside`.
    """

    def measure(call, wait, *, queued_only=False, aside=False):
        def run(calls):
            for _ in range(calls):
                call()
            if not queued_only:
                wait()

        def seconds(calls):
            start = time.perf_counter()
            run(calls)
            wait()
            return (time.perf_counter() - start) / calls

        seconds(3)
        # A launch blocks once about a thousand are queued, which would count as host time.
        calls = min(max(round(0.01 / seconds(3)), 1), 100 if queued_only else 1000)
        rounds = max(round(request.config.getoption("--seconds") / calls / seconds(calls)), 5)
        if aside:
            return statistics.median(seconds(calls) for _ in range(rounds))
        benchmark.pedantic(run, setup=lambda: wait() or ((calls,), {}), rounds=rounds)
        wait()
        per_call = benchmark.stats["median"] / calls
        benchmark.extra_info["microseconds"] = per_call * 1e6
        return per_call

    return measure


@pytest.fixture
def compare(benchmark, request):
    """Time a contender's cycle in turns with gpu_replay's, since a shared host's speed drifts.

    `extra_info["ratio"]` is the median, over pairs of turns, of its time over gpu_replay's.
    """

    def turn(contender):
        calls, start = 0, time.perf_counter()
        while time.perf_counter() - start < TURN:
            contender.cycle()
            calls += 1
        contender.wait()
        return (time.perf_counter() - start) / calls

    def compare(contender, ours):
        pairs = []
        rounds = max(round(request.config.getoption("--seconds") / TURN), 5)
        benchmark.pedantic(lambda: pairs.append((turn(contender), turn(ours))), rounds=rounds)
        benchmark.extra_info["microseconds"] = statistics.median(a for a, _ in pairs) * 1e6
        benchmark.extra_info["ratio"] = statistics.median(a / b for a, b in pairs)

    return compare
