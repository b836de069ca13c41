"""In a new process: the time to import, and then to the first batch of a small `sac` buffer."""

import json
import os
import subprocess
import sys
import tempfile
from importlib.util import find_spec

import pytest

from .contenders import CONTENDERS
from .report import ROOT

MODULES = {
    "gpu_replay": "gpu_replay",
    "flashbax": "flashbax",
    "torchrl": "torchrl.data",
    "cpprb": "cpprb",
    "sb3": "stable_baselines3.common.buffers",
}
SCRIPT = """
import importlib, json, sys, time
import torch
name, module, device = sys.argv[1:]
torch.zeros(1, device=device)
start = time.perf_counter()
importlib.import_module(module)
figures = {"import, after torch": time.perf_counter() - start}
from benchmarks.contenders import CONTENDERS
from benchmarks.workloads import WORKLOADS
start = time.perf_counter()
contender = CONTENDERS[name](WORKLOADS["sac"], device, 10_000, cycled=1)
contender.cycle()
contender.wait()
print(json.dumps(figures | {"first batch": time.perf_counter() - start}))
"""


@pytest.mark.parametrize("name", MODULES)
def test_startup(name, device, benchmark):
    if not all(map(find_spec, CONTENDERS[name].needs)) or (name, device) == ("cpprb", "cuda"):
        pytest.skip("absent or unfit")
    runs = []

    def run():
        with tempfile.TemporaryDirectory() as cache:  # So that the kernels are compiled.
            command = [sys.executable, "-c", SCRIPT, name, MODULES[name], device]
            # Python's bytecode is cached, as it is for users. The median drops a first, cold run.
            environment = os.environ | {"TRITON_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}
            printed = subprocess.check_output(command, cwd=ROOT, env=environment, text=True)
        runs.append(json.loads(printed.splitlines()[-1]))

    benchmark.group = "start-up, ms"
    benchmark.pedantic(run, rounds=3)
    assert len(runs) == 3
    figures = {key: sorted(run[key] for run in runs)[1] * 1e3 for key in runs[0]}
    benchmark.extra_info.update(row=name, figures=figures)
