"""Train a world model from the buffer, on frames of Gymnasium's Pendulum under random torques."""

import argparse
import contextlib
import os
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import fmean

import gymnasium as gym
import numpy as np
import torch
from PIL import Image, ImageDraw
from rssm import WorldModel
from tensordict import TensorDict
from tqdm import trange

from gpu_replay import Quantize, ReplayBuffer

ENVS, BATCH, LENGTH = 4, 16, 12
SEEN, IMAGINED = 5, 10


def make_env() -> gym.Env:
    env = gym.make("Pendulum-v1", render_mode="rgb_array", max_episode_steps=50)
    env.unwrapped.screen_dim = 128  # The pendulum then just fits in the middle 64×64 pixels.
    return gym.wrappers.TransformObservation(
        gym.wrappers.AddRenderObservation(env),
        lambda frame: frame[32:96, 32:96],
        gym.spaces.Box(0, 255, (64, 64, 3), np.uint8),
    )


def rows(envs: gym.vector.VectorEnv) -> Iterator[dict[str, np.ndarray]]:
    """A row per env and step: an observation, what came with it, and the action taken on it.

    A vector env resets on the step after a final observation, so each step is exactly one row.
    """
    image, _ = envs.reset(seed=0)
    envs.action_space.seed(0)
    reward, terminated, truncated = np.zeros(ENVS), np.zeros(ENVS, bool), np.zeros(ENVS, bool)
    while True:
        action = envs.action_space.sample()
        flags = {"is_last": terminated | truncated, "is_terminal": terminated}
        yield {"image": image, "reward": reward, "action": action, **flags}
        image, reward, terminated, truncated, _ = envs.step(action)


def sample(buffer: ReplayBuffer, batch_size: int, length: int) -> TensorDict:
    return buffer.sample(batch_size, length, shift={"action": -1}, time_major=True)


def draw(model: WorldModel, batch: TensorDict, path: Path) -> None:
    """Each sequence as two strips: the real frames, and below them the model's."""
    predicted = model.predict(batch["image"][:SEEN], batch["action"])
    strips = torch.stack([batch["image"], predicted], 2).flatten(1, 2)
    strips = ((strips + 0.5) * 256).clamp(0, 255).byte().cpu().numpy()
    left, top, cell = 44, 20, 66
    corners = [left + t * cell + 12 * (t >= SEEN) for t in range(len(strips))]
    picture = Image.new("RGB", (corners[-1] + cell, top + len(batch[0]) * (2 * cell + 8)), "#333")
    pen = ImageDraw.Draw(picture)
    pen.text((left, 4), "The model sees these frames,")
    pen.text((corners[SEEN], 4), "and predicts these from the actions alone.")
    for strip in range(strips.shape[1]):
        y = top + strip * cell + strip // 2 * 8
        pen.text((6, y + 26), ("real", "model")[strip % 2])
        for x, frame in zip(corners, strips[:, strip], strict=True):
            picture.paste(Image.fromarray(frame), (x, y))
    picture.save(path)


def main(steps: int, output: Path) -> None:
    torch.manual_seed(0)
    envs = gym.vector.SyncVectorEnv([make_env] * ENVS)
    codecs = {"image": Quantize(-0.5, 0.5, bits=5, noise=True)}
    buffer = ReplayBuffer(20_000, num_envs=ENVS, codecs=codecs)
    model = WorldModel(envs.single_action_space.shape[0]).to(buffer.device)
    optimizer = torch.optim.Adam(model.parameters(), 2e-3, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.05, steps)
    seconds: Counter[str] = Counter()

    @contextlib.contextmanager
    def timed(part: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        if buffer.device.type == "cuda":
            torch.cuda.synchronize()
        seconds[part] += time.perf_counter() - start

    source = rows(envs)
    for _ in range(200):
        buffer.add(next(source))
    sample(buffer, BATCH, LENGTH)  # On a GPU, this and the next add compile their kernels.
    buffer.add(next(source))

    losses = []
    progress = trange(steps, desc="training", mininterval=0.5)
    for _ in progress:
        with timed("envs"):
            row = next(source)
        with timed("buffer"):
            buffer.add(row)
            batch = sample(buffer, BATCH, LENGTH)
        with timed("model"):
            loss = model.loss(batch["image"], batch["action"], batch["reward"])
            optimizer.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 100.0)
            optimizer.step()
            schedule.step()
        losses.append(loss.item())
        progress.set_postfix(loss=f"{losses[-1]:.1f}", refresh=False)
    envs.close()

    draw(model, sample(buffer, 4, SEEN + IMAGINED), output)
    parts = np.array_split(losses, min(steps, 5))
    total = seconds.total()
    print(buffer)
    print("Mean loss, first to last part of the run:", ", ".join(f"{fmean(p):.1f}" for p in parts))
    shares = ", ".join(f"{part} {spent / total:.1%}" for part, spent in seconds.items())
    print(f"A step took {total / steps * 1e3:.1f} ms: {shares}")
    print(f"Predicted and real frames: {output}")


if __name__ == "__main__":
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")  # Rendering needs no sound card or screen.
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--output", type=Path, default=Path("predictions.png"))
    main(**vars(parser.parse_args()))
