"""Every call of the hot path on device tensors, for the tests that watch or capture it."""

import torch

from gpu_replay import (
    Epochs,
    FrameStack,
    Hindsight,
    Narrow,
    OneHot,
    Online,
    Ordered,
    PerEpisode,
    Prioritized,
    Quantize,
    Read,
    Recent,
    ReplayBuffer,
)

from .helpers import transition

RECORD, UPDATE = ["record", "scatter"], ["claim", "claim", "scatter"]
WINDOWS, TRANSITIONS = ["windows", "gather"], ["transitions", "gather"]
TREE = ["mark", "resum", "descend"]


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
    priorities, beta = torch.ones((envs, 9), device=device), torch.ones((), device=device)
    stacks = {"obs": Read("obs", stack=4, pad="edge", channels_first=True), "reward": "reward"}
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
        "n_step": (
            lambda: buffer.sample_transitions(8, n_step=3, with_steps=True),
            tally + TRANSITIONS,
        ),
        "episodes": (lambda: buffer.sample_episodes(2, 100, replace=False), tally + WINDOWS),
        "read": (lambda: buffer.read(ids[:, 0], 3, pad="zero", shift=shift), WINDOWS),
        "burn_in": (lambda: buffer.sample(8, 4, burn_in=2), tally + WINDOWS),
        "ordered": (
            lambda: buffer.sample_transitions(8, by=Ordered()),
            ["allot", *tally, *TRANSITIONS],
        ),
        "epochs": (lambda: buffer.sample(8, 4, by=Epochs()), ["advance", *tally, *WINDOWS]),
        "recent": (lambda: buffer.sample_transitions(8, by=Recent(50)), tally + TRANSITIONS),
        "priorities": (lambda: buffer.update_priorities(ids, priorities), ["reweigh"] * 2),
        "prioritized": (lambda: buffer.sample(8, 4, by=Prioritized(0.5, beta)), TREE + WINDOWS),
        "prioritized rainbow": (
            lambda: buffer.sample_transitions(8, n_step=3, fields=stacks, by=Prioritized(0.5)),
            TREE + TRANSITIONS,
        ),
        **packed_calls(buffer),
    }


def packed_calls(like):
    """The same for a second buffer, which has the other codecs and hindsight's goals."""
    device, envs = like.device, like.num_envs
    codecs = {"frames": FrameStack(4, "zero"), "stoch": OneHot(), "deter": Narrow()}
    options = {"num_envs": envs, "device": device, "backend": like.backend, "codecs": codecs}
    buffer = ReplayBuffer(like.capacity, seed=0, **options)
    latents = {
        "stoch": torch.eye(16, device=device).repeat(envs, 2, 1),
        "deter": torch.zeros((envs, 64), device=device),
    }
    seen = latents | {"frames": torch.zeros((envs, 4, 84, 84), dtype=torch.uint8, device=device)}
    never = torch.zeros(envs, dtype=torch.bool, device=device)
    ids, reward = torch.arange(envs, device=device), torch.zeros(envs, device=device)
    row = seen | {"reward": reward, "is_last": never}
    pair = seen | {"next": seen | {"reward": reward, "terminated": never, "truncated": never}}
    goals = Hindsight(lambda a, g: (a - g).sum(1), "episode", goal="deter", achieved="deter")
    judged, tally = ["inspect", *RECORD], ["tally"] if envs > 32 else []
    return {
        "packed add": (lambda: buffer.add(row), judged),
        "packed add_transition": (lambda: buffer.add_transition(pair), judged),
        "packed update": (lambda: buffer.update(ids, latents), ["inspect", *UPDATE]),
        "online": (lambda: buffer.sample(8, 2, by=Online()), ["allot", *tally, *WINDOWS]),
        "hindsight": (
            lambda: buffer.sample_transitions(8, hindsight=goals, with_steps=True),
            tally + TRANSITIONS,
        ),
    }
