"""Rainbow's batch: stacks of four 84×84 frames, 3-step returns, and priorities."""

import functools

import numpy as np
from tensordict import TensorDict

from gpu_replay import FrameStack, ReplayBuffer

from ..contenders import on_host
from ..workloads import Workload
from . import per

FRAMES, GAMMA = 4, 0.99
WORKLOAD = Workload("atari", 1, 100_100, (FRAMES, 84, 84), 2, 1000, 32, n_step=3)


@functools.cache
def episode():
    """The stacks of one episode, which all others repeat. A frame's first two bytes number it."""
    frames = np.random.default_rng(0).integers(0, 256, (WORKLOAD.episode + 1, 84, 84), np.uint8)
    numbers = np.arange(len(frames))
    frames[:, 0, 0], frames[:, 0, 1] = divmod(numbers, 256)
    return frames[np.maximum(numbers[:, None] + np.arange(1 - FRAMES, 1), 0)]


def stacks(start, count, ahead=0):
    rows = np.arange(start, start + count) % len(episode())
    return episode()[np.minimum(rows + ahead, WORKLOAD.episode)]


def pairs(start, count, ahead):
    labels = {key: value[0] for key, value in WORKLOAD.labels(start, count).items()}
    return labels | {"obs": stacks(start, count), "next_obs": stacks(start, count, ahead)}


class Ours(per.Ours):
    """Takes the stacks that Gymnasium emits, and checks each against the one before."""

    def make(self):
        codecs = {"obs": FrameStack(FRAMES)}
        return ReplayBuffer(self.size, num_envs=1, device=self.device, codecs=codecs, seed=0)

    def prepare(self, start, count):
        rows = self.workload.labels(start, count) | {"obs": stacks(start, count)[None]}
        return {key: self.place(value) for key, value in rows.items()}

    def stacks(self, batch):
        return batch["obs"], batch["next", "obs"]


class OursGraph(per.OursGraph, Ours):
    pass


class TorchRL(per.TorchRL):
    """Stores both stacks of a transition whose three steps the caller has already joined."""

    def prepare(self, start, count):
        rows = pairs(start, count, self.workload.n_step)
        return TensorDict({key: self.place(value) for key, value in rows.items()}, [count])

    def stacks(self, batch):
        return batch["obs"], batch["next_obs"]


class Cpprb(per.Cpprb):
    """Stores both stacks. With its `stack_compress` and `next_of` it is slower."""

    def make(self, fields):
        for key in ("obs", "next_obs"):
            fields[key]["dtype"] = np.uint8
        fields["done"] = fields.pop("is_last")
        n_step = {"size": self.workload.n_step, "gamma": GAMMA, "rew": "reward", "next": "next_obs"}
        return super().make(fields, Nstep=n_step)

    def prepare(self, start, count):
        rows = pairs(start, count, 1)
        return rows | {"done": rows.pop("is_last")}

    def stacks(self, batch):
        return batch["obs"], batch["next_obs"]


class Flashbax(per.Flashbax):
    """Stores single frames, and cuts both stacks from a window of seven."""

    def create(self):
        self.length = FRAMES + self.workload.n_step
        super().create()

    def prepare(self, start, count):
        rows = self.workload.labels(start, count) | {"obs": stacks(start, count)[None, :, -1]}
        return {key: self.place(value) for key, value in rows.items()}

    def shape(self, windows):
        n_step, frames = self.workload.n_step, windows["obs"]
        return {
            "obs": frames[:, :FRAMES],
            "next_obs": frames[:, n_step:],
            "action": windows["action"][:, FRAMES - 1],
            "reward": windows["reward"][:, FRAMES:] @ GAMMA ** np.arange(n_step, dtype=np.float32),
            "is_last": windows["is_last"][:, -1],
        }

    def stacks(self, batch):
        return batch["obs"], batch["next_obs"]


class FlashbaxFused(per.FlashbaxFused, Flashbax):
    pass


CONTENDERS = {
    "gpu_replay": Ours,
    "gpu_replay-graph": OursGraph,
    "flashbax": Flashbax,
    "flashbax-fused": FlashbaxFused,
    "torchrl": TorchRL,
    "cpprb": Cpprb,
}


def check(contender, batch):
    per.check_weights(contender, batch)
    both = np.stack([on_host(x) for x in contender.stacks(batch)], 1)
    assert (both.shape, both.dtype) == ((WORKLOAD.batch, 2, *WORKLOAD.obs), np.uint8)
    numbers = both[..., 0, 0].astype(int) * 256 + both[..., 0, 1]
    steps = numbers - numbers[:, :1, :1]
    assert (steps == [[0, 1, 2, 3], [3, 4, 5, 6]]).all((1, 2)).mean() > 0.8
