"""sac, drawn by priority. A cycle ends with new priorities for the batch."""

import itertools
from dataclasses import replace

import numpy as np

from gpu_replay import Prioritized

from .. import contenders
from ..contenders import Unfit, check_windows, on_host
from ..workloads import WORKLOADS

VARIANTS = [replace(WORKLOADS["sac"], name="per")]
ALPHA, BETA = 0.6, 0.4


def errors(contender):
    """What a learner would hand back, again and again."""
    shape = (64, contender.workload.batch)
    draws = np.random.default_rng(0).exponential(size=shape).astype(np.float32) + 1e-3
    return itertools.cycle([contender.place(row) for row in draws])


class Ours(contenders.Ours):
    fields = None

    def create(self):
        super().create()
        self.errors, self.by = errors(self), Prioritized(ALPHA, BETA)

    def sample(self, out=None):
        workload = self.workload
        batch = self.buffer.sample_transitions(
            workload.batch, n_step=workload.n_step, fields=self.fields, by=self.by, out=out
        )
        self.buffer.update_priorities(batch["id"], next(self.errors))
        return batch


class OursGraph(contenders.OursGraph, Ours):
    pass


class TorchRL(contenders.TorchRL):
    def create(self):
        from torchrl.data import LazyTensorStorage, PrioritizedSampler, ReplayBuffer

        self.flat, self.errors = True, errors(self)
        try:
            sampler = PrioritizedSampler(self.size, ALPHA, BETA)
        except RuntimeError as error:
            raise Unfit("TorchRL's sum tree was built for another torch") from error
        storage = LazyTensorStorage(self.size, device=self.device)
        self.buffer = ReplayBuffer(storage=storage, sampler=sampler, batch_size=self.workload.batch)

    def sample(self):
        batch, info = self.buffer.sample(return_info=True)
        self.buffer.update_priority(info["index"], next(self.errors))
        batch["weight"] = info["priority_weight"]
        return batch


class Cpprb(contenders.Cpprb):
    def make(self, fields, **options):
        import cpprb

        self.errors = errors(self)
        return cpprb.PrioritizedReplayBuffer(self.size, fields, alpha=ALPHA, **options)

    def sample(self):
        batch = self.buffer.sample(self.workload.batch, beta=BETA)
        self.buffer.update_priorities(batch["indexes"], next(self.errors))
        batch["weight"] = batch["weights"]
        return batch


class Flashbax(contenders.Flashbax):
    """Sampling, the weights and the update are three jitted calls, as a learner needs them."""

    def create(self):
        super().create()
        self.errors = errors(self)
        self._update = self.jax.jit(self.buffer.set_priorities, donate_argnums=0)

    def make(self, **options):
        import flashbax

        device = "gpu" if self.device == "cuda" else "cpu"
        return flashbax.make_prioritised_trajectory_buffer(
            priority_exponent=ALPHA, device=device, **options
        )

    def _draw(self, state, key):
        key, draw = self.jax.random.split(key)
        drawn = self.buffer.sample(state, draw)
        weight = (drawn.probabilities.min() / drawn.probabilities) ** BETA
        return key, self.shape(drawn.experience) | {"weight": weight, "id": drawn.indices}

    def shape(self, windows):
        return windows

    def sample(self):
        self.key, self.batch = self._sample(self.state, self.key)
        self.state = self._update(self.state, self.batch["id"], next(self.errors))
        if self.device == "cpu":
            self.wait()
        return self.batch

    def wait(self):
        self.jax.block_until_ready((self.state.current_index, self.batch and self.batch["obs"]))


class FlashbaxFused(Flashbax):
    """The same, with the whole cycle in one jitted call."""

    def create(self):
        super().create()

        def cycle(state, key, step, errors):
            state = self.buffer.add(state, step)
            key, batch = self._draw(state, key)
            return self.buffer.set_priorities(state, batch["id"], errors), key, batch

        self._cycle = self.jax.jit(cycle, donate_argnums=0)

    def cycle(self):
        inputs = next(self._steps), next(self.errors)
        self.state, self.key, self.batch = self._cycle(self.state, self.key, *inputs)
        if self.device == "cpu":
            self.wait()
        return self.batch


CONTENDERS = {
    "gpu_replay": Ours,
    "gpu_replay-graph": OursGraph,
    "flashbax": Flashbax,
    "flashbax-fused": FlashbaxFused,
    "torchrl": TorchRL,
    "cpprb": Cpprb,
}


def check_weights(contender, batch):
    weight = on_host(batch["weight"])
    assert weight.shape == (contender.workload.batch,)
    assert 0 < weight.min() <= weight.max() <= 1.001


def check(contender, batch):
    check_windows(contender, batch)
    check_weights(contender, batch)
