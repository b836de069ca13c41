"""Rainbow's batch: stacks of four 84×84 frames, 3-step returns, and priorities."""

import functools
from dataclasses import replace

import numpy as np
import torch
from tensordict import TensorDict

from gpu_replay import FrameStack, Quantize, Read, ReplayBuffer

from ..contenders import on_host
from ..workloads import Workload
from . import per

FRAMES, GAMMA, PIXELS = 4, 0.99, ("obs", "next_obs")
WORKLOAD = Workload("atari", 1, 100_100, (FRAMES, 84, 84), 2, 1000, 32, n_step=3, codec=Quantize())
VARIANTS = [WORKLOAD, replace(WORKLOAD, name="atari-uint8", codec=None)]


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


def frames(start, count):
    return WORKLOAD.labels(start, count) | {"obs": stacks(start, count)[None, :, -1].copy()}


class Ours(per.Ours):
    """Takes single frames."""

    def create(self):
        super().create()
        stack = Read("obs", stack=FRAMES, pad="edge")
        self.fields = {"obs": stack, "action": "action", "reward": "reward"}

    def prepare(self, start, count):
        return {key: self.place(value) for key, value in frames(start, count).items()}

    def stacks(self, batch):
        return batch["obs"], batch["next", "obs"]


class OursStacked(Ours):
    """Takes the stacks that Gymnasium emits, and checks each against the one before."""

    def create(self):
        super().create()
        self.fields = None

    def make(self):
        codecs = {"obs": FrameStack(FRAMES, codec=self.workload.codec)}
        return ReplayBuffer(self.size, num_envs=1, device=self.device, codecs=codecs, seed=0)

    def prepare(self, start, count):
        rows = self.workload.labels(start, count) | {"obs": stacks(start, count)[None]}
        return {key: self.place(value) for key, value in rows.items()}


class OursGraph(per.OursGraph, Ours):
    pass


class TorchRL(per.TorchRL):
    """Stores both stacks of a transition whose three steps the caller has already joined."""

    def prepare(self, start, count):
        rows = pairs(start, count, self.workload.n_step)
        return TensorDict({key: self.place(value) for key, value in rows.items()}, [count])

    def sample(self):
        batch = super().sample()
        return batch.update({key: self.decode(batch[key]) for key in PIXELS if self.workload.codec})

    def stacks(self, batch):
        return batch["obs"], batch["next_obs"]


class Cpprb(per.Cpprb):
    """Stores both stacks."""

    def make(self, fields):
        for key in ("obs", "next_obs"):
            fields[key]["dtype"] = np.uint8
        fields["done"] = fields.pop("is_last")
        n_step = {"size": self.workload.n_step, "gamma": GAMMA, "rew": "reward", "next": "next_obs"}
        return super().make(fields, Nstep=n_step)

    def prepare(self, start, count):
        rows = pairs(start, count, 1)
        return rows | {"done": rows.pop("is_last")}

    def sample(self):
        batch = super().sample()
        return batch | {key: self.decode(torch.from_numpy(batch[key])) for key in PIXELS}

    def stacks(self, batch):
        return batch["obs"], batch["next_obs"]


class Flashbax(per.Flashbax):
    """It has no stacks or n-step returns, so jitted code here cuts them from a window of seven."""

    def create(self):
        self.length = FRAMES + self.workload.n_step
        super().create()

    def prepare(self, start, count):
        return {key: self.place(value) for key, value in frames(start, count).items()}

    def shape(self, windows):
        jnp, n_step, anchor = self.jax.numpy, self.workload.n_step, FRAMES - 1
        row, ends = jnp.arange(self.length), windows["is_last"]
        first = jnp.where(ends & (row < anchor), row + 1, 0).max(1, keepdims=True)
        last = jnp.where(ends & (row >= anchor), row, row[-1]).min(1, keepdims=True)
        batch, back = jnp.arange(len(ends))[:, None], jnp.arange(1 - FRAMES, 1)
        rewards = jnp.where(row <= last, windows["reward"], 0)[:, FRAMES:]
        both = [windows["obs"][batch, jnp.maximum(end + back, first)] for end in (anchor, last)]
        if codec := self.workload.codec:
            both = [pixels.astype("float32") * codec.step for pixels in both]
        return {
            **dict(zip(PIXELS, both, strict=True)),
            "action": windows["action"][:, anchor],
            "reward": rewards @ GAMMA ** np.arange(n_step, dtype=np.float32),
            "bootstrap": GAMMA ** (last[:, 0] - anchor),
        }

    def stacks(self, batch):
        return batch["obs"], batch["next_obs"]


class FlashbaxFused(per.FlashbaxFused, Flashbax):
    pass


CONTENDERS = {
    "gpu_replay": Ours,
    "gpu_replay-stacks": OursStacked,
    "gpu_replay-graph": OursGraph,
    "flashbax": Flashbax,
    "flashbax-fused": FlashbaxFused,
    "torchrl": TorchRL,
    "cpprb": Cpprb,
}


def check(contender, batch):
    per.check_weights(contender, batch)
    both = np.stack([on_host(x) for x in contender.stacks(batch)], 1)
    if contender.workload.codec:
        assert both.dtype == np.float32
        both = np.rint(both * 255).astype(np.uint8)
    assert (both.shape, both.dtype) == ((WORKLOAD.batch, 2, *WORKLOAD.obs), np.uint8)
    numbers = both[..., 0, 0].astype(int) * 256 + both[..., 0, 1]
    steps = numbers - numbers[:, :1, :1]
    assert (steps == [[0, 1, 2, 3], [3, 4, 5, 6]]).all((1, 2)).mean() > 0.8
