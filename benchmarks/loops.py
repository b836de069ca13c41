"""Each drop-in's loop at its usual settings. The same code drives the drop-in and its original.

A builder takes a module and a device, fills a buffer, and returns its write and its sample.
"""

import itertools
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import torch
from tensordict import TensorDict

RNG = np.random.default_rng(0)


class Loop(NamedTuple):
    module: str
    build: Callable
    writes: float
    """Per sample."""


def floats(*shape):
    return RNG.random(shape, np.float32)


def pixels(*shape):
    return RNG.integers(0, 256, shape, np.uint8)


def on(module, device):
    """The keyword that a drop-in has where its original takes no device."""
    return {"device": device} if module.__name__.startswith("gpu_replay") else {}


def repeat(write, times):
    for _ in range(times):
        write()
    return write


def delivered(arrays, device):
    return [torch.as_tensor(array).to(device) for array in arrays]


def planet(module, device, symbolic):
    memory = module.ExperienceReplay(100_000, symbolic, 24, 6, 5, device)
    obs = torch.rand(1, 24) if symbolic else torch.rand(1, 3, 64, 64) - 0.5
    write = partial(memory.append, obs, torch.rand(1, 6), 0.5, False)
    return repeat(write, 100_000), partial(memory.sample, 50, 50)


def r2dreamer(module, device, images=False, update=False):
    envs, rows = 16, 100_000 if images else 500_000
    options = {"batch_size": 16, "batch_length": 64, "max_size": rows}
    buffer = module.Buffer(SimpleNamespace(device=device, storage_device=device, **options))
    step = {key: np.zeros((envs, 1), bool) for key in ("is_first", "is_last", "is_terminal")}
    step |= {"image": pixels(envs, 64, 64, 3)} if images else {"state": floats(envs, 24)}
    step |= {"action": floats(envs, 6), "reward": floats(envs, 1), "episode": np.arange(envs)}
    step |= {"stoch": floats(envs, 32, 16), "deter": floats(envs, 2048)}
    latents = delivered([floats(16, 64, 32, 16), floats(16, 64, 2048)], device)

    def sample():
        data, index, _ = buffer.sample()
        if update:
            buffer.update(index, *latents)
        return [data["action"], data["deter"]]

    write = partial(buffer.add_transition, TensorDict(step, [envs], device=device))
    return repeat(write, rows // envs), sample


def tdmpc2(module, device):
    options = {"batch_size": 256, "horizon": 3, "multitask": False}
    cfg = SimpleNamespace(buffer_size=1_000_000, steps=1_000_000, **options)
    buffer = module.Buffer(cfg, **on(module, device))
    rows = {"obs": floats(501, 67), "action": floats(501, 21), "reward": floats(501)}
    write = partial(buffer.add, TensorDict(rows | {"terminated": floats(501)}, [501]))
    return repeat(write, 2000), lambda: buffer.sample()[:4]


def dreamerv3_torch(module, device):
    """Rows reach the device within a sample, so every second one follows a step of four envs."""
    row = {"image": pixels(64, 64, 3), "action": floats(6), "reward": floats()}
    row |= {key: np.array(False) for key in ("is_first", "is_terminal")}
    cache = {
        f"{i:04}": {k: [v.copy() for _ in range(501)] for k, v in row.items()} for i in range(200)
    }
    if on(module, device):
        config = SimpleNamespace(batch_size=16, batch_length=64)
        dataset = module.make_dataset(cache, config, device=device)
    else:
        dataset = module.from_generator(module.sample_episodes(cache, 64), 16)
    turns = itertools.cycle([True, False])

    def sample():
        for name in ("0196", "0197", "0198", "0199") if next(turns) else ():
            for key, value in row.items():
                cache[name][key].append(value)
        return delivered(next(dataset).values(), device)

    repeat(sample, 4)
    return None, sample


def storm(module, device):
    buffer = module.ReplayBuffer((64, 64, 3), 1, 100_000, 0, device == "cuda", **on(module, device))
    write = partial(
        buffer.append, pixels(1, 64, 64, 3), np.array([3]), floats(1), np.zeros(1, bool)
    )
    return repeat(write, 100_000), lambda: [*buffer.sample(16, 0, 64), *buffer.sample(1024, 0, 8)]


def sb3(module, device):
    from gymnasium.spaces import Box

    buffer = module.ReplayBuffer(200_000, Box(0, 1, (17,)), Box(0, 1, (6,)), device)
    obs, rest = list(floats(1000, 1, 17)), (floats(1, 6), floats(1), np.zeros(1, bool), [{}])
    pairs = itertools.cycle(itertools.pairwise(obs))
    return repeat(lambda: buffer.add(*next(pairs), *rest), 200_000), lambda: buffer.sample(256)[:5]


def torchwm(module, device):
    memory, episode = module.Memory(100, **on(module, device)), module.Episode()
    frame = torch.from_numpy(pixels(3, 64, 64))
    repeat(partial(episode.append, frame, torch.rand(6), 0.5, False), 500)
    episode.terminate(frame)

    def write():  # The original keeps the episode itself, so each must have its own frames.
        fresh = module.Episode()
        vars(fresh).update(vars(episode), x=episode.x.copy())
        memory.append(fresh)

    return repeat(write, 101), lambda: delivered(memory.sample(32, 50, True)[0], device)


def episodic_control(module, device):
    memory = module.ExperienceReplay(50_000, (4, 84, 84), device)
    write = partial(memory.append_batch, floats(500, 4, 84, 84), np.arange(500), floats(500))
    return repeat(write, 100), partial(memory.sample_returns, 32)


def simple_dreamer(module, device):
    buffer = module.ReplayBuffer(1000, 50, **on(module, device))
    episode = (floats(500, 24), floats(500, 6), floats(500))
    write = repeat(lambda: buffer.add_episode(*map(np.copy, episode)), 1001)
    return write, lambda: delivered(buffer.sample_batch(50), device)


def rdpg(module, device):
    """A sample is what the learner needs: each step's history, on the device."""
    buffer = module.ReplayBuffer(1000, **on(module, device))
    episode = module.Episode(floats(3), floats(1), 50)
    repeat(partial(episode.add_step, floats(4), floats(25), 0.5, floats(3)), 51)

    def sample():
        if on(module, device):
            return [buffer.sample_padded(32)["history"]]
        histories = [[e.get_history(t + 1) for t in range(51)] for e in buffer.sample_batch(32)]
        return delivered([np.array(histories, np.float32)], device)

    return repeat(partial(buffer.add, episode), 1001), sample


def diffuser(module, device):
    """A sample is a batch of 32 windows, which the original's callers cut out one by one."""
    buffer = module.ReplayBuffer(1001, 1000, -100, **on(module, device))
    path = {"observations": floats(1000, 17), "actions": floats(1000, 6), "rewards": floats(1000)}
    path |= {key: np.zeros(1000, bool) for key in ("terminals", "timeouts")}
    repeat(partial(buffer.add_path, path), 1000)
    keys = ["observations", "actions"]
    windows = buffer.windows(32, keys=keys) if on(module, device) else None

    def write():
        buffer.add_path(path)
        buffer._count -= 1

    def sample():
        if windows is not None:
            batch = windows.sample(32)
            return [batch[key] for key in keys]
        places = RNG.integers(0, 968, (32, 2)).tolist()
        cuts = [np.stack([buffer[key][i, t : t + 32] for i, t in places]) for key in keys]
        return delivered(cuts, device)

    return write, sample


LOOPS = {
    "planet, pixels": Loop("planet", partial(planet, symbolic=False), 5),
    "planet, state": Loop("planet", partial(planet, symbolic=True), 5),
    "r2dreamer, pixels": Loop("r2dreamer", partial(r2dreamer, images=True), 1 / 8),
    "r2dreamer, state": Loop("r2dreamer", r2dreamer, 1 / 8),
    "r2dreamer, state, with update": Loop("r2dreamer", partial(r2dreamer, update=True), 1 / 8),
    "tdmpc2": Loop("tdmpc2", tdmpc2, 1 / 500),
    "dreamerv3_torch": Loop("dreamerv3_torch", dreamerv3_torch, 0),
    "storm": Loop("storm", storm, 1),
    "sb3": Loop("sb3", sb3, 1),
    "torchwm": Loop("torchwm", torchwm, 2 / 150),
    "episodic_control": Loop("episodic_control", episodic_control, 4 / 500),
    "simple_dreamer": Loop("simple_dreamer", simple_dreamer, 1 / 100),
    "rdpg": Loop("rdpg", rdpg, 1.8),
    "diffuser": Loop("diffuser", diffuser, 0),
}
