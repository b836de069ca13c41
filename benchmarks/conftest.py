"""How the benchmarks are timed."""

import gc
import statistics
import time
from pathlib import Path

import pytest
import torch

from .contenders import CONTENDERS, Unfit
from .features import FEATURES
from .workloads import UNTUNED, WORKLOADS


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
        workload, feature = FEATURES.get(workload) or ((WORKLOADS | UNTUNED)[workload], None)
        make = (feature.CONTENDERS if feature else CONTENDERS)[name]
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
