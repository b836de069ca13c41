"""Every call of the hot path on device tensors, for the tests that watch or capture it."""

import torch

from gpu_replay import PerEpisode, Quantize, Read, ReplayBuffer

from .helpers import transition

RECORD, UPDATE = ["record", "scatter"], ["claim", "claim", "scatter"]
WINDOWS, TRANSITIONS = ["windows", "gather"], ["transitions", "gather"]


def make_buffer(device, backend, envs=4, capacity=400):
    codecs = {
        "obs": Quantize(-0.5, 0.5),
        "depth": Quantize(bits=5, noise=True, dtype=torch.bfloat16),
    }
    return ReplayBuffer(
        capacity, num_envs=envs, device=device, backend=backend, codecs=codecs, seed=0
    )


def calls(buffer):
    """By name, each call and the kernels that the Triton backend launches for it."""
    device, envs = buffer.device, buffer.num_envs

    def step(*lead, pixels=torch.uint8, flags=torch.bool):
        return {
            "obs": torch.zeros((*lead, 8, 8, 3), dtype=pixels, device=device),
            "depth": torch.zeros((*lead, 7), dtype=torch.uint8, device=device),
            "action": torch.zeros((*lead, 2), device=device),
            "reward": torch.zeros(lead, dtype=torch.float64, device=device),
            "is_last": torch.zeros((*lead, 1), dtype=flags, device=device),
        }

    def pair(*lead):
        rows = step(*lead, pixels=torch.float32)
        done = rows["is_last"]
        result = transition(rows["obs"], rows["action"], rows["obs"], rows["reward"], done, done)
        result["depth"] = result["next"]["depth"] = rows["depth"]
        return result

    one, many, floats = (
        step(envs),
        step(envs, 9),
        step(envs, pixels=torch.float16, flags=torch.int64),
    )
    strided = {key: value[:, 3] for key, value in many.items()}
    strided["obs"] = strided["obs"].transpose(1, 2)
    episode = step(6)
    episode["action"], episode["reward"] = episode["action"][1:], episode["reward"][1:]
    mask = torch.ones(envs, dtype=torch.bool, device=device)
    pairs, pair_one = pair(envs, 9), pair(envs)
    ids = torch.zeros((envs, 9), dtype=torch.int64, device=device)
    shift, judged = {"action": -1, "reward": 1}, ["inspect", *RECORD]
    reads = {
        "frames": Read("obs", 1, 2, stack=4, pad="edge", dtype=torch.float16),
        "history": Read("action", 0, 1, shift=-1, stack=3),
    }
    tally = ["tally"] if envs > 32 else []
    return {
        "extend": (lambda: buffer.extend(many), RECORD),
        "add": (lambda: buffer.add(one), RECORD),
        "masked": (lambda: buffer.add(one, mask=mask), RECORD),
        "strided": (lambda: buffer.add(strided), RECORD),
        "floats": (lambda: buffer.add(floats), judged),
        "add_transition": (lambda: buffer.add_transition(pair_one, mask=mask), judged),
        "extend_transitions": (lambda: buffer.extend_transitions(pairs), judged),
        "add_episode": (lambda: buffer.add_episode(episode), judged),
        "update": (lambda: buffer.update(ids, {"action": many["action"]}), UPDATE),
        "inside": (lambda: buffer.sample(8, 4), tally + WINDOWS),
        "across": (lambda: buffer.sample(8, 9, cross_episodes=True, shift=shift), tally + WINDOWS),
        "padded": (lambda: buffer.sample(8, 7, pad="edge", time_major=True), tally + WINDOWS),
        "per_episode": (lambda: buffer.sample(8, 4, by=PerEpisode()), tally + WINDOWS),
        "reads": (lambda: buffer.sample(8, 4, fields=reads), tally + WINDOWS),
        "transitions": (lambda: buffer.sample_transitions(8), tally + TRANSITIONS),
        "n_step": (lambda: buffer.sample_transitions(8, n_step=3), tally + TRANSITIONS),
        "episodes": (lambda: buffer.sample_episodes(2, 100, replace=False), tally + WINDOWS),
        "read": (lambda: buffer.read(ids[:, 0], 3, pad="zero", shift=shift), WINDOWS),
    }
