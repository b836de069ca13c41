"""`gpu-replay check`: the same calls on each backend, compared with the CPU and timed."""

import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict

from ..buffer import ReplayBuffer
from ..codecs import FrameStack, Narrow, OneHot, Quantize
from ..hindsight import Hindsight
from ..runtime.device import Device
from ..selectors import Epochs, Online, Ordered, PerEpisode, Prioritized, Recent

ENVS, SIZE, EPISODE = 4, 60, 11
SECONDS = 0.2


class _Run:
    """A buffer whose rows have labels that follow from their ids, so any batch can be judged."""

    def __init__(self, device: torch.device, backend: Any) -> None:
        codecs: Any = {"image": FrameStack(2, codec=Quantize()), "action": OneHot(), "h": Narrow()}
        self.buffer = ReplayBuffer(
            ENVS * SIZE, num_envs=ENVS, device=device, seed=0, codecs=codecs, backend=backend
        )
        self.buffer.extend(self._placed(self._steps(np.arange(7 * EPISODE))))
        self._next = [self._placed(self._steps(np.int64(t))) for t in range(EPISODE)]
        self._added = 7 * EPISODE
        self._ids = torch.arange(ENVS * 30, ENVS * 60, 7, device=device)
        self._values = {"h": (self._ids % 16).float()}

    @staticmethod
    def _steps(pos: Any) -> dict[str, np.ndarray]:
        env = np.arange(ENVS).reshape(ENVS, *[1] * pos.ndim)
        age = pos % EPISODE + env * 0
        frames = np.stack([np.maximum(age - 1, 0), age], -1) + 20 * env[..., None]
        return {
            "image": (frames[..., None, None] + np.arange(16 * 16).reshape(16, 16)).astype("uint8"),
            "action": np.eye(5, dtype="float32")[age % 5],
            "label": age * ENVS + env,
            "h": age / 8,
            "reward": age / 4,
            "is_last": age == EPISODE - 1,
        }

    def _placed(self, steps: dict[str, np.ndarray]) -> dict[str, torch.Tensor]:
        return {key: torch.from_numpy(x).to(self.buffer.device) for key, x in steps.items()}

    def _add(self) -> None:
        self.buffer.add(self._next[self._added % EPISODE])
        self._added += 1

    def calls(self) -> dict[str, Callable[[], TensorDict | None]]:
        buffer, goals = self.buffer, Hindsight(torch.sub, goal="h", achieved="h")
        return {
            "add": self._add,
            "update": lambda: buffer.update(self._ids, self._values),
            "update_priorities": lambda: buffer.update_priorities(self._ids, self._values["h"]),
            "sample": lambda: buffer.sample(8, 5, shift={"action": -1}, burn_in=2),
            "sample, across episodes": lambda: buffer.sample(4, 16, cross_episodes=True),
            "sample, PerEpisode": lambda: buffer.sample(8, 5, by=PerEpisode()),
            "sample_episodes": lambda: buffer.sample_episodes(3, EPISODE + 1, replace=False),
            "sample_transitions, 3 steps": lambda: buffer.sample_transitions(32, n_step=3),
            "Hindsight": lambda: buffer.sample_transitions(32, hindsight=goals),
            "Online": lambda: buffer.sample_transitions(32, by=Online()),
            "Epochs": lambda: buffer.sample_transitions(32, by=Epochs()),
            "Ordered": lambda: buffer.sample_transitions(32, by=Ordered()),
            "Recent": lambda: buffer.sample_transitions(32, by=Recent(20)),
            "Prioritized": lambda: buffer.sample_transitions(32, by=Prioritized(1, 1)),
        }

    def results(self) -> dict[str, Any]:
        """What each call returned or, for a write, what the buffer then held."""
        results = {}
        for name, call in self.calls().items():
            batch = call()
            self.buffer.check()
            results[name] = self._stored() if batch is None else batch.cpu()
        return results

    def _stored(self) -> TensorDict:
        state = self.buffer.state_dict()["storage"]
        return TensorDict({str(i): x for i, x in enumerate([state["flags"], *state["rows"]])}, [])


def _is_right(name: str, got: TensorDict, wanted: TensorDict) -> bool:
    if "id" in got.keys():  # noqa: SIM118
        ids, valid = got["id"], got["valid"]
        if not (valid.any() and torch.equal(got["label"][valid], ids[valid] % (EPISODE * ENVS))):
            return False
    if name == "Prioritized":  # Weighted draws match only in distribution.
        updated = (ids >= ENVS * 30) & (ids < ENVS * 60) & ((ids - ENVS * 30) % 7 == 0)
        priorities = torch.where(updated, ids % 16, 1)
        return torch.allclose(got["weight"], priorities.min() / priorities)
    pairs = [(got[key], x) for key, x in wanted.items(True, True)]
    return name == "Recent" or all(
        torch.allclose(a, b, 1e-12, 0) if a.dtype == torch.float64 else torch.equal(a, b)
        for a, b in pairs
    )


def _microseconds(call: Callable[[], Any], buffer: ReplayBuffer) -> float:
    call()
    buffer.check()
    start, count = time.perf_counter(), 0
    while not count or time.perf_counter() - start < SECONDS:
        call()
        count += 1
    buffer.check()
    return (time.perf_counter() - start) / count * 1e6


def check(device_name: str | None) -> int:
    """Prints a table, and returns 1 if any result is wrong."""
    try:
        device = Device(device_name).torch
    except RuntimeError as error:
        raise ValueError(f"--device: {error}") from error
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else device.type
    print(f"Device: {name}, torch {torch.__version__}")
    print(f"Backend in use: {ReplayBuffer(1, device=device).backend}")
    runs = {"portable": _Run(device, "portable")}
    try:
        ReplayBuffer(1, device=device, backend="triton")
    except ValueError as error:
        print(f"The kernels are not checked, since {str(error).removeprefix('backend: ')}")
    else:
        runs["triton"] = _Run(device, "triton")
    wanted = _Run(torch.device("cpu"), "portable").results()
    results = {backend: run.results() for backend, run in runs.items()}

    print(f"\n{'Small batches, µs per call':<28}" + "".join(f"{name:>16}" for name in runs))
    wrong = 0
    for name in wanted:
        cells = []
        for backend, run in runs.items():
            right = _is_right(name, results[backend][name], wanted[name])
            time_taken = _microseconds(run.calls()[name], run.buffer)
            cells.append(f"{time_taken:,.0f} {'ok' if right else 'WRONG'}")
            wrong += not right
        print(f"{name:<28}" + "".join(f"{cell:>16}" for cell in cells))
    print(
        f"\n{wrong} results are wrong. Please report this." if wrong else "\nAll results are right."
    )
    return int(bool(wrong))
