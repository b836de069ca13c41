"""For the PlaNet memory of ParamThakkar123/torchwm."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from ..episodic import EpisodeBuffer
from ..errors import integer
from ..reads import Read
from ..selectors import PerEpisode
from ._shared import DeviceLike, DropIn, Episodes, on_host


class Episode:
    """Observations `x`, actions `u`, rewards `r` and terminals `t`: lists until `terminate`."""

    def __init__(self, postprocess_fn: Callable[[np.ndarray], Any] | None = None) -> None:
        self.x: Any = []
        self.u: Any = []
        self.r: Any = []
        self.t: Any = []
        self.postprocess_fn: Any = np.asarray if postprocess_fn is None else postprocess_fn

    @property
    def size(self) -> int:
        return len(self.u)

    def append(self, obs: Any, act: Any, reward: Any, terminal: Any) -> None:
        values = {"act": act, "reward": reward, "terminal": terminal}
        step = [self._frame(obs), *(on_host(k, v).copy()[()] for k, v in values.items())]
        for column, value in zip((self.x, self.u, self.r, self.t), step, strict=True):
            column.append(value)

    def terminate(self, obs: Any) -> None:
        """Add the final observation."""
        columns = ([*self.x, self._frame(obs)], self.u, self.r, self.t)
        self.x, self.u, self.r, self.t = map(np.stack, columns)

    def _frame(self, obs: Any) -> Any:
        return self.postprocess_fn(on_host("obs", obs).copy())


class Memory(DropIn[EpisodeBuffer]):
    """The newest `size` episodes, or all of them."""

    def __init__(self, size: int | None = None, *, device: DeviceLike = None) -> None:
        self.core = EpisodeBuffer(size, device=device)
        self.eps_lengths: deque[int] = deque(maxlen=self.core.lengths.maxlen)
        self._most_rows = 0

    @property
    def size(self) -> int:
        """The steps in all episodes."""
        return sum(self.eps_lengths)

    @property
    def episodes(self) -> Sequence[Episode]:
        return Episodes(self.core, self._episode)

    def __len__(self) -> int:
        return len(self.core)

    def __iter__(self) -> Iterator[Episode]:
        return iter(self.episodes)

    def append(self, episodes: Episode | list[Episode]) -> None:
        listed = episodes if isinstance(episodes, list) else [episodes]
        if not all(isinstance(episode, Episode) for episode in listed):
            raise ValueError("can only append <Episode> or list of <Episode>")
        for rows, size in [(_rows(episode), episode.size) for episode in listed]:
            self.core.add(rows, {"length": np.int64(size)})
            self.eps_lengths.append(size)
            self._most_rows = max(self.core.lengths)

    def sample(
        self, batch_size: int, tracelen: int = 1, time_first: bool = False
    ) -> tuple[list[torch.Tensor], torch.Tensor]:
        """`[x, u, r, t]` and each episode's length: an episode first, and then a start in it.

        `x` has `tracelen + 1` steps. With a `tracelen` of 1, the others have no time dimension.
        """
        if not len(self):
            raise ValueError("Memory is empty; cannot sample.")
        if integer("tracelen", tracelen) >= self._most_rows:
            raise ValueError(f"No episodes with length >= {tracelen} available to sample.")
        fields = {key: Read(key, 0, tracelen) for key in "urt"}
        fields |= {"x": Read("x"), "length": Read("length", 0, 1)}
        batch = self.core.sample(
            batch_size, tracelen + 1, fields=fields, time_major=time_first, by=PerEpisode()
        )
        time = 0 if time_first else 1
        rest = [batch[key].squeeze(time) if tracelen == 1 else batch[key] for key in "urt"]
        return [batch["x"], *rest], batch["length"].squeeze(time)

    def _episode(self, index: int, rows: dict[str, np.ndarray]) -> Episode:
        episode = Episode()
        if rows:
            episode.x = rows["x"]
            episode.u, episode.r, episode.t = (rows[k][: self.eps_lengths[index]] for k in "urt")
        return episode


def _rows(episode: Episode) -> dict[str, np.ndarray]:
    """A row per observation. Without a final one, the last step is in no window."""
    if not episode.size:
        return {}
    x, u, r, t = (on_host(key, getattr(episode, key)) for key in "xurt")
    steps = {"u": u[:, None] if u.ndim == 1 else u, "r": r.reshape(-1), "t": t.reshape(-1)}
    if len(x) - len(u) not in (0, 1) or not len(u) == r.size == t.size:
        shapes = ", ".join(str(array.shape) for array in (x, u, r, t))
        raise ValueError(f"expected one x, u, r and t for each step, got shapes {shapes}")
    final = len(x) - len(u)
    return {"x": x} | {k: np.concatenate([v, np.zeros_like(v[:final])]) for k, v in steps.items()}
