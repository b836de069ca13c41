"""Every public call by itself, on small and large inputs of other sizes than the workloads'."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from gpu_replay import Epochs, Online, Ordered, PerEpisode, Prioritized, Read, Recent, ReplayBuffer

from .workloads import Workload

STEPS = 100


class Size(NamedTuple):
    envs: int | None
    obs: tuple[int, ...]
    dtype: str
    batch: int


SIZES = {
    "1 env, 11 floats, batch 32": Size(None, (11,), "float32", 32),
    "8 envs, 84×84 bytes, batch 64": Size(8, (84, 84), "uint8", 64),
    "1000 envs, 93 floats, batch 4096": Size(1000, (93,), "float32", 4096),
}


def calls(size, device):
    rng, envs = np.random.default_rng(0), () if size.envs is None else (size.envs,)

    def rows(*lead):
        arrays = {
            "obs": (rng.random(lead + size.obs, np.float32) * 255).astype(size.dtype),
            "action": rng.random((*lead, 5), np.float32),
            "reward": np.asarray(rng.random(lead, np.float32)),
            "is_last": np.zeros(lead, bool),
        }
        return {key: np.asarray(value) for key, value in arrays.items()}

    def placed(arrays):
        return {key: torch.from_numpy(value).to(device) for key, value in arrays.items()}

    buffer = ReplayBuffer(1000 * (size.envs or 100), num_envs=size.envs, device=device, seed=0)
    block = placed(rows(*envs, STEPS))
    block["is_last"][..., -1] = True
    while len(buffer) < buffer.capacity:
        buffer.extend(block)
    host, step, episode = rows(*envs), placed(rows(*envs)), placed(rows(STEPS))
    native = step if device == "cuda" else host
    pair, pairs = Workload.transition(native, native), Workload.transition(block, block)
    ids = buffer.sample(size.batch, 8)["id"]
    starts, actions = ids[:, 0].clone(), placed({"action": rows(*ids.shape)["action"]})
    out, count = buffer.sample(size.batch, 8), size.batch
    numbers = {key: value.tolist() for key, value in host.items()}
    if size.dtype == "uint8":  # Nobody passes frames as lists.
        numbers["obs"] = host["obs"]
    errors, stack = torch.rand(count, device=device), {"obs": Read("obs", stack=4, pad="edge")}

    def transitions(**options):
        return lambda: buffer.sample_transitions(count, **options)

    return buffer, {
        "add (NumPy)": lambda: buffer.add(host),
        "add (Python numbers)": lambda: buffer.add(numbers),
        "add (tensors)": lambda: buffer.add(step),
        "add_transition": lambda: buffer.add_transition(pair),
        "extend, 100 steps": lambda: buffer.extend(block),
        "extend_transitions, 100 steps": lambda: buffer.extend_transitions(pairs),
        "add_episode, 100 rows": lambda: buffer.add_episode(episode),
        "update, 8 rows a window": lambda: buffer.update(ids, actions),
        "update_priorities": lambda: buffer.update_priorities(starts, errors),
        "sample, 8 rows": lambda: buffer.sample(count, 8),
        "sample, out=": lambda: buffer.sample(count, 8, out=out),
        "sample, padded": lambda: buffer.sample(count, 8, pad="zero"),
        "sample, shifted": lambda: buffer.sample(count, 8, shift={"action": -1}),
        "sample, 4 of burn-in": lambda: buffer.sample(count, 8, burn_in=4),
        "sample, PerEpisode": lambda: buffer.sample(count, 8, by=PerEpisode()),
        "sample_transitions": transitions(),
        "sample_transitions, 3 steps": transitions(n_step=3),
        "sample_transitions, stacks of 4": transitions(fields=stack),
        "sample_transitions, Prioritized": transitions(by=Prioritized()),
        "sample_transitions, Recent": transitions(by=Recent(100)),
        "sample_transitions, Online": transitions(by=Online()),
        "sample_transitions, Epochs": transitions(by=Epochs()),
        "sample_transitions, Ordered": transitions(by=Ordered()),
        "sample_episodes, 16": lambda: buffer.sample_episodes(16, STEPS),
        "sample_episodes, 16 distinct": lambda: buffer.sample_episodes(16, STEPS, replace=False),
        "read, 8 rows": lambda: buffer.read(starts, 8),
        "len": lambda: len(buffer),
        "can_sample": lambda: buffer.can_sample(8),
        "stats": buffer.stats,
    }


NAMES = list(calls(Size(1, (1,), "float32", 1), "cpu")[1])


@pytest.mark.parametrize("size", SIZES)
@pytest.mark.parametrize("name", NAMES)
def test_call(name, size, device, benchmark, measure):
    buffer, table = calls(SIZES[size], device)
    benchmark.group = "calls"
    benchmark.extra_info.update(row=name, column=size)
    measure(table[name], buffer.check)
    assert len(buffer) == buffer.capacity
