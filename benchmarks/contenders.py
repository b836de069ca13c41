"""This buffer and its peers behind one interface, each at its best settings.

Each gets its input prepared in the form that it likes best, and already on the device.
"""

import itertools
import os

import numpy as np
import torch
from tensordict import TensorDict

from .workloads import Workload

# JAX would otherwise take most of the GPU's memory and keep it.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


class Unfit(Exception):
    """The contender cannot run this workload."""


def on_host(array) -> np.ndarray:
    return np.asarray(array.cpu() if torch.is_tensor(array) else array)


def check_windows(contender, batch):
    """The batch is of the kind that the workload asks for."""
    workload = contender.workload
    obs, action = map(on_host, contender.windows(batch))
    assert obs.shape == (workload.batch, workload.length or 2, *workload.obs)
    assert obs.dtype == np.float32
    if workload.codec:
        assert np.allclose([obs.min(), obs.max()], [-0.5, 0.5], atol=1e-3)
    row, env = action[..., 0], action[..., 1]
    assert (env == env[:, :1]).all()
    # TorchRL repeats a row where a window would cross the write position.
    assert (np.diff(row) == 1).all(1).mean() > 0.8
    if workload.length and contender.keeps_to_episodes and not workload.cross_episodes:
        assert not workload.is_last(env, row)[:, :-1].any()


class Contender:
    needs: tuple[str, ...] = ()
    """Modules to import."""
    keeps_to_episodes = False
    """Whether it can keep a window or a transition inside its episode."""

    def __init__(
        self, workload: Workload, device: str, capacity: int | None = None, cycled: int = 1001
    ) -> None:
        self.workload, self.device = workload, device
        self.size = (capacity or workload.capacity(device)) // workload.envs
        self._observations = {}
        self.create()
        chunk = max(1, 2**26 // (workload.envs * np.prod(workload.obs)))
        for start in range(0, self.size, chunk):
            self.extend(self.prepare(start, min(chunk, self.size - start)))
        # A whole episode of single steps, so that cycles end episodes at the real rate.
        count = min(workload.episode + 1, cycled)
        steps = [self.prepare_step(self.size + t) for t in range(count)]
        self._steps = itertools.cycle(steps)

    def cycle(self):
        self.add(next(self._steps))
        return self.sample()

    def wait(self) -> None:
        if self.device == "cuda":
            torch.cuda.synchronize()

    def nbytes(self) -> int:
        """Of the rows and all bookkeeping."""
        raise NotImplementedError

    def prepare_step(self, row: int):
        return self.prepare(row, 1)

    def add(self, step) -> None:
        self.extend(step)

    def windows(self, batch) -> tuple:
        """A batch's observations and actions, as `[batch, length, ...]`. Not timed."""
        pair = batch["obs"], batch["action"]
        return tuple(x.swapaxes(0, 1) for x in pair) if self.workload.time_major else pair

    def place(self, array: np.ndarray):
        return torch.from_numpy(array).to(self.device)

    def prepare(self, start: int, count: int) -> dict:
        """Observations repeat, since making 12 GB of them would take longer than all the rest."""
        if count not in self._observations:
            self._observations[count] = self.place(self.levels(self.workload.observations(count)))
        labels = self.workload.labels(start, count)
        return {"obs": self._observations[count]} | {k: self.place(v) for k, v in labels.items()}

    def pairs(self, start: int, count: int) -> dict:
        """Rows that each hold their next observation too."""
        rows = Contender.prepare(self, start, count + 1)
        return {k: v[:, :-1] for k, v in rows.items()} | {"next_obs": rows["obs"][:, 1:]}

    def decode(self, pixels: torch.Tensor) -> torch.Tensor:
        codec = self.workload.codec
        if codec is None:
            return pixels
        if not codec.noise:
            return pixels.float().mul_(codec.step).add_(codec.low)
        return (
            torch.rand(pixels.shape, device=pixels.device)
            .add_(pixels)
            .mul_(codec.step)
            .add_(codec.low)
        )

    def levels(self, obs: np.ndarray) -> np.ndarray:
        """Peers get pixels already cut to the codec's bits."""
        codec = self.workload.codec
        return obs >> (8 - codec.bits) if codec else obs


class Ours(Contender):
    keeps_to_episodes = True

    def create(self):
        self.buffer = self.make()

    def make(self):
        return self.workload.buffer(self.device, self.size * self.workload.envs, seed=0)

    def place(self, array):
        return super().place(array) if self.device == "cuda" else array

    def levels(self, obs):
        return obs

    def nbytes(self):
        return self.buffer.stats()["bytes"]

    def prepare_step(self, row):
        return {key: value[:, 0] for key, value in self.prepare(row, 1).items()}

    def extend(self, steps):
        self.buffer.extend(steps)

    def add(self, step):
        self.buffer.add(step)

    def sample(self, out=None):
        return self.workload.sample(self.buffer, out)

    def windows(self, batch):
        if self.workload.length:
            return super().windows(batch)
        return torch.stack([batch["obs"], batch["next", "obs"]], 1), batch["action"][:, None]


class OursGraph(Ours):
    """The cycle replayed from a CUDA graph. One copy fills the graph's input."""

    def create(self):
        if self.device != "cuda":
            raise Unfit("needs a GPU")
        super().create()
        self.graph = None

    def prepare_step(self, row):
        step = super().prepare_step(row)
        self.layout = {key: (value.shape, value.dtype, value.nbytes) for key, value in step.items()}
        return torch.cat([value.reshape(-1).view(torch.uint8) for value in step.values()])

    def cycle(self):
        packed = next(self._steps)
        if self.graph is not None:
            self.input.copy_(packed)
            self.graph.replay()
            return self.batch
        self.input = packed.clone()
        parts = self.input.split([nbytes for _, _, nbytes in self.layout.values()])
        step = {
            key: part.view(dtype).view(shape)
            for part, (key, (shape, dtype, _)) in zip(parts, self.layout.items(), strict=True)
        }
        self.add(step)
        self.batch, self.graph = self.sample(), torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph):
            self.add(step)
            self.sample(self.batch)
        return self.batch


class Indexing(Contender):
    """What people write by hand: `randint` and indexing in torch, with no checks or episodes."""

    def create(self):
        self.storage, self.head = None, 0
        self.offsets = torch.arange(self.workload.length or 2, device=self.device)

    def nbytes(self):
        return sum(tensor.nbytes for tensor in self.storage.values())

    def extend(self, steps):
        if self.storage is None:
            shape = (self.workload.envs, self.size)
            self.storage = {k: v.new_zeros(shape + v.shape[2:]) for k, v in steps.items()}
        end = self.head + steps["reward"].shape[1]
        for key, value in steps.items():
            self.storage[key][:, self.head : end] = value
        self.head = end % self.size

    def sample(self):
        workload, length = self.workload, len(self.offsets)
        shape = (workload.batch, 1)
        env = torch.randint(workload.envs, shape, device=self.device)
        start = torch.randint(
            self.head, self.head + self.size - length + 1, shape, device=self.device
        )
        rows = (start + self.offsets) % self.size + env * self.size
        rows = rows.T if workload.time_major else rows
        flat = rows.reshape(-1)
        batch = {
            key: value.flatten(0, 1).index_select(0, flat).unflatten(0, rows.shape)
            for key, value in self.storage.items()
        }
        return batch | {"obs": self.decode(batch["obs"])}


class TorchRL(Contender):
    """The plain ReplayBuffer. Transitions are stored with both observations."""

    needs = ("torchrl",)
    keeps_to_episodes = True

    def create(self):
        from torchrl.data import LazyTensorStorage, ReplayBuffer, Sequence, SliceSampler

        workload = self.workload
        self.flat = workload.length is None or workload.envs == 1
        ndim = 1 if self.flat else 2
        storage = LazyTensorStorage(self.size * workload.envs, ndim=ndim, device=self.device)
        options = {"batch_size": workload.batch}
        if workload.cross_episodes:
            options["sample_unit"] = Sequence(workload.length, "include_reset", done_key=None)
        elif workload.length:
            options["batch_size"] *= workload.length
            options["sampler"] = SliceSampler(
                slice_len=workload.length, end_key="is_last", truncated_key=None, cache_values=True
            )
        self.buffer = ReplayBuffer(storage=storage, **options)

    def prepare(self, start, count):
        workload = self.workload
        rows = super().prepare(start, count) if workload.length else self.pairs(start, count)
        steps = TensorDict({k: v.contiguous() for k, v in rows.items()}, [workload.envs, count])
        return steps.reshape(-1) if self.flat else steps

    def nbytes(self):
        return self.buffer.storage[:].bytes()

    def extend(self, steps):
        self.buffer.extend(steps)

    def sample(self):
        workload, batch = self.workload, self.buffer.sample()
        if workload.length:
            batch = batch.view(workload.batch, workload.length)
        if workload.time_major:
            batch = batch.transpose(0, 1).contiguous()
        if workload.codec:
            batch["obs"] = self.decode(batch["obs"])
        return batch

    def windows(self, batch):
        if self.workload.length:
            return super().windows(batch)
        return torch.stack([batch["obs"], batch["next_obs"]], 1), batch["action"][:, None]


class Cpprb(Contender):
    """Transitions only, stored with both observations, and returned as NumPy arrays."""

    needs = ("cpprb",)
    keeps_to_episodes = True

    def create(self):
        workload = self.workload
        if workload.length or self.device != "cpu":
            raise Unfit("cpprb has no windows and no GPU storage")
        fields = {key: {"shape": workload.obs} for key in ("obs", "next_obs")}
        fields |= {"action": {"shape": workload.action}, "reward": {}, "is_last": {"dtype": bool}}
        self.buffer = self.make(fields)

    def make(self, fields):
        import cpprb

        return cpprb.ReplayBuffer(self.size * self.workload.envs, fields)

    def place(self, array):
        return array

    def prepare(self, start, count):
        return {k: v.reshape(-1, *v.shape[2:]).copy() for k, v in self.pairs(start, count).items()}

    def nbytes(self):
        return self.buffer.get_buffer_size() * sum(
            x[0].nbytes for x in self.buffer.sample(1).values()
        )

    def extend(self, steps):
        self.buffer.add(**steps)

    def sample(self):
        return self.buffer.sample(self.workload.batch)

    def windows(self, batch):
        return np.stack([batch["obs"], batch["next_obs"]], 1), batch["action"][:, None]


class StableBaselines(Contender):
    """Transitions only, stored in NumPy with both observations. It adds one step at a time."""

    needs = ("stable_baselines3",)
    keeps_to_episodes = True

    def create(self):
        from gymnasium.spaces import Box
        from stable_baselines3.common.buffers import ReplayBuffer

        workload = self.workload
        if workload.length:
            raise Unfit("Stable-Baselines3 has no windows")
        spaces = Box(0, 1, workload.obs), Box(0, 1, (workload.action,))
        rows = self.size * workload.envs
        self.buffer = ReplayBuffer(
            rows, *spaces, self.device, workload.envs, handle_timeout_termination=False
        )
        names = ("observations", "next_observations", "actions", "rewards", "dones")
        self.arrays = [getattr(self.buffer, name) for name in names]

    def place(self, array):
        return array

    def nbytes(self):
        return sum(array.nbytes for array in self.arrays)

    def prepare(self, start, count):
        rows = self.pairs(start, count)
        keys = ("obs", "next_obs", "action", "reward", "is_last")
        return start, [rows[key].swapaxes(0, 1).copy() for key in keys]

    def prepare_step(self, row):
        return [value[0] for value in self.prepare(row, 1)[1]]

    def extend(self, steps):
        start, values = steps
        for array, value in zip(self.arrays, values, strict=True):
            array[start : start + len(value)] = value
        self.buffer.full = True

    def add(self, step):
        self.buffer.add(*step, [])

    def sample(self):
        return self.buffer.sample(self.workload.batch)

    def windows(self, batch):
        return torch.stack([batch.observations, batch.next_observations], 1), batch.actions[:, None]


class Copy(Ours):
    """The floor: one plain copy of as many bytes as a batch has."""

    def __init__(self, workload: Workload, device: str, capacity: int | None = None) -> None:
        super().__init__(workload, device, workload.envs * 2 * (workload.length or 2), cycled=1)
        nbytes = sum(x.nbytes for key, x in self.sample().items(True, True) if key != "id")
        self.source = torch.ones(nbytes, dtype=torch.uint8, device=device)
        self.copy = torch.zeros_like(self.source)

    def cycle(self):
        return self.copy.copy_(self.source)


class Flashbax(Contender):
    """The trajectory buffer, with `add` and `sample` jitted and the state donated."""

    needs = ("jax", "flashbax")
    length = 2

    def make(self, **options):
        import flashbax

        return flashbax.make_trajectory_buffer(**options)

    def create(self):
        import jax

        workload, self.jax = self.workload, jax
        try:
            self.home = jax.devices(self.device)[0]
        except RuntimeError as error:
            raise Unfit(f"JAX has no {self.device} support here") from error
        length = workload.length or self.length
        self.buffer = self.make(
            add_batch_size=workload.envs,
            sample_batch_size=workload.batch,
            sample_sequence_length=length,
            period=1,
            min_length_time_axis=length,
            max_length_time_axis=self.size,
        )
        example = {key: value[0, 0] for key, value in self.prepare(0, 1).items()}
        with jax.default_device(self.home):
            self.state = jax.jit(self.buffer.init)(example)
            self.key = jax.random.key(0)
        self._add = jax.jit(self.buffer.add, donate_argnums=0)
        self._sample = jax.jit(self._draw)
        self.batch = None

    def _draw(self, state, key):
        jax, codec = self.jax, self.workload.codec
        key, draw, noise = jax.random.split(key, 3)
        batch = self.buffer.sample(state, draw).experience
        if self.workload.time_major:
            batch = {name: value.swapaxes(0, 1) for name, value in batch.items()}
        if codec:
            obs = batch["obs"].astype("float32")
            obs = obs + jax.random.uniform(noise, obs.shape) if codec.noise else obs
            batch["obs"] = obs * codec.step + codec.low
        return key, batch

    def place(self, array):
        return self.jax.device_put(array, self.home)

    def nbytes(self):
        return sum(leaf.nbytes for leaf in self.jax.tree.leaves(self.state))

    def extend(self, steps):
        self.state = self._add(self.state, steps)

    def sample(self):
        self.key, self.batch = self._sample(self.state, self.key)
        if self.device == "cpu":
            self.wait()
        return self.batch

    def wait(self):
        if self.batch is not None:
            self.batch["obs"].block_until_ready()


class FlashbaxFused(Flashbax):
    """The same, with the whole cycle in one jitted call."""

    def create(self):
        super().create()

        def cycle(state, key, step):
            state = self.buffer.add(state, step)
            return state, *self._draw(state, key)

        self._cycle = self.jax.jit(cycle, donate_argnums=0)

    def cycle(self):
        self.state, self.key, self.batch = self._cycle(self.state, self.key, next(self._steps))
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
    "sb3": StableBaselines,
    "indexing": Indexing,
    "copy": Copy,
}
