"""The workloads: full buffers, and a cycle of one add for all envs and then one sample."""

from dataclasses import dataclass

import numpy as np

from gpu_replay import Quantize, ReplayBuffer


@dataclass(frozen=True)
class Workload:
    name: str
    envs: int
    rows: int
    obs: tuple[int, ...]
    action: int
    episode: int
    """Transitions per episode."""
    batch: int
    length: int | None = None
    """Rows per window. None samples transitions."""
    cross_episodes: bool = False
    time_major: bool = False
    codec: Quantize | None = None
    gpu_rows: int | None = None
    n_step: int = 1
    extras: int = 0
    """So many more fields, of one to three floats."""

    def capacity(self, device: str) -> int:
        rows = self.gpu_rows if device == "cuda" and self.gpu_rows else self.rows
        return rows // self.envs * self.envs

    def steps(self, start: int, count: int) -> dict[str, np.ndarray]:
        """Rows `start` to `start + count` of every env, as `[envs, count, ...]`."""
        return {"obs": self.observations(count), **self.labels(start, count)}

    def observations(self, count: int) -> np.ndarray:
        rng, shape = np.random.default_rng(count), (self.envs, count, *self.obs)
        return rng.integers(0, 256, shape, np.uint8) if self.codec else rng.random(shape, "float32")

    def labels(self, start: int, count: int) -> dict[str, np.ndarray]:
        """Column 0 of `action` is the row's number in its env and column 1 the env's, so that a
        batch can be checked. Envs end their episodes at different times.
        """
        rng, lead = np.random.default_rng(abs(start)), (self.envs, count)
        env, row = np.indices(lead)
        row += start
        action = rng.random((*lead, self.action), np.float32)
        action[..., 0], action[..., 1] = row, env
        reward = rng.random(lead, np.float32)
        extras = {f"x{i}": rng.random((*lead, i % 3 + 1), np.float32) for i in range(self.extras)}
        return {"action": action, "reward": reward, "is_last": self.is_last(env, row), **extras}

    def buffer(self, device, capacity: int, **options) -> ReplayBuffer:
        codecs = {"obs": self.codec} if self.codec else None
        return ReplayBuffer(capacity, num_envs=self.envs, device=device, codecs=codecs, **options)

    def sample(self, buffer: ReplayBuffer, out=None):
        if self.length is None:
            return buffer.sample_transitions(self.batch, out=out)
        return buffer.sample(
            self.batch,
            self.length,
            cross_episodes=self.cross_episodes,
            time_major=self.time_major,
            out=out,
        )

    @staticmethod
    def transition(row: dict, following: dict) -> dict:
        """Two consecutive rows in the form that `add_transition` takes."""
        ended = following["is_last"]
        arrival = {"obs": following["obs"], "reward": following["reward"]}
        arrival |= {"terminated": ended, "truncated": ended}
        return {"obs": row["obs"], "action": row["action"], "next": arrival}

    def is_last(self, env, row):
        return (row + 31 * env) % (self.episode + 1) == self.episode


_DREAMER = {"batch": 16, "length": 64, "cross_episodes": True}

WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload(
            "dreamer", 16, 200_000, (64, 64, 3), 6, 500, **_DREAMER,
            codec=Quantize(-0.5, 0.5), gpu_rows=1_000_000,
        ),
        Workload(
            "planet", 1, 100_000, (3, 64, 64), 6, 500, 50, 50, cross_episodes=True, time_major=True,
            codec=Quantize(-0.5, 0.5, bits=5, noise=True), gpu_rows=1_000_000,
        ),
        Workload("dreamer-state", 16, 1_000_000, (24,), 6, 500, **_DREAMER),
        Workload("tdmpc", 1, 1_000_000, (67,), 21, 500, 256, 4),
        Workload("sac", 1, 1_000_000, (17,), 6, 1000, 256),
        Workload("massive", 4096, 2_000_000, (48,), 12, 200, 32_768),
    )
}  # fmt: skip

UNTUNED = {
    workload.name: workload
    for workload in (
        Workload("odd-rows", 3, 300_000, (37,), 3, 97, 100, 7),
        Workload("30-fields", 8, 200_000, (11,), 2, 200, 64, 8, extras=26),
        Workload("short-episodes", 8, 300_000, (13,), 2, 5, 128, 3),
        Workload("long-episodes", 2, 500_000, (53,), 7, 10_000, 32, 128),
        Workload("batch-1", 1, 100_000, (9,), 2, 300, 1),
        Workload("16384-envs", 16_384, 2_000_000, (29,), 5, 100, 65_536),
    )
}
"""Sizes that no code was tuned to."""
