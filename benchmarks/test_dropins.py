"""Each drop-in's write and sample, beside its original's if `--originals` has that."""

import importlib.util

import pytest
import torch

from .loops import LOOPS


def load(name, side, folder, monkeypatch):
    if name == "sb3":
        buffers = pytest.importorskip("stable_baselines3.common.buffers")
        if side == "original":
            return buffers
    if side == "drop-in":
        return importlib.import_module(f"gpu_replay.dropin.{name}")
    if folder is None or not (folder / f"{name}.py").exists():
        pytest.skip(f"--originals has no {name}.py")
    monkeypatch.syspath_prepend(folder)
    spec = importlib.util.spec_from_file_location(f"original_{name}", folder / f"{name}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def kinds():
    """By loop, the shapes and dtypes of the first batch, which the other side must match."""
    return {}


@pytest.mark.benchmark(group="drop-ins")
@pytest.mark.parametrize("side", ["drop-in", "original"])
@pytest.mark.parametrize("name", LOOPS)
def test_dropin(name, side, kinds, device, request, monkeypatch, benchmark, measure):
    loop = LOOPS[name]
    module = load(loop.module, side, request.config.getoption("--originals"), monkeypatch)
    write, sample = loop.build(module, device)
    kind = [(x.shape, x.dtype, x.device.type) for x in sample()]
    assert kinds.setdefault(name, kind) == kind
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None
    seconds = {"sample": measure(sample, wait)}
    if write is not None:
        seconds["write"] = measure(write, wait, aside=True)
    seconds["cycle"] = seconds["sample"] + loop.writes * seconds.get("write", 0)
    figures = {f"{call}, {side}": value * 1e6 for call, value in seconds.items()}
    benchmark.extra_info.update(row=name, figures=figures)
