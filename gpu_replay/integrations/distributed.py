"""One buffer over the ranks of `torch.distributed`: a shard on each."""

import os
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from tensordict import TensorDict

from ..backends.rng import key_of
from ..buffer import ReplayBuffer
from ..errors import CheckpointError, NotEnoughData
from ..io.folder import Folder
from ..runtime.device import untraced
from ..sampling.recipes import Arguments, Request


class _Ranks:
    """A `checkpoints.Team`."""

    def __init__(self, group: Any) -> None:
        if not dist.is_initialized():
            raise RuntimeError("a Shard needs torch.distributed.init_process_group() first")
        self.group, self.rank, self.count = group, dist.get_rank(group), dist.get_world_size(group)

    def together[T](self, step: Callable[[], T]) -> list[T]:
        outcomes: list[Any] = [None] * self.count
        try:
            result = step()
        except Exception as error:
            dist.all_gather_object(outcomes, (None, repr(error)), self.group)
            raise
        dist.all_gather_object(outcomes, (result, None), self.group)
        for rank, (_, failure) in enumerate(outcomes):
            if failure:
                raise CheckpointError(f"rank {rank} failed: {failure}")
        return [result for result, _ in outcomes]


class Shard(ReplayBuffer):
    """This rank's part of a buffer. It stores and draws only its own rows.

    `capacity` and the other options are those of a `ReplayBuffer`, for this rank alone. Each rank
    has a random stream of its own, also with the same `seed`. Every rank must make these calls
    together: `ready`, a sample by `Prioritized`, `save` and `load`.
    """

    _group: Any = None
    _proven: frozenset[Request] = frozenset()

    def __init__(self, capacity: int | float, *, group: Any = None, **options: Any) -> None:
        rank = _Ranks(group).rank
        super().__init__(capacity, **options)
        self._group, self._writer.key = group, key_of(key_of(rank) ^ self._writer.key)

    def __getstate__(self) -> dict[str, Any]:
        if self._group is not None:
            raise TypeError("a Shard with a process group cannot be copied: use save or state_dict")
        return super().__getstate__()

    def ready(self, length: int, **options: Any) -> bool:
        """Whether `can_sample` holds on every rank."""
        able = torch.tensor(int(self.can_sample(length, **options)), device=self.device)
        dist.all_reduce(able, dist.ReduceOp.MIN, self._group)
        return bool(able)

    @untraced
    def save(self, path: str | os.PathLike[str]) -> None:
        """One checkpoint of all ranks, in a folder that all see. It has all new shards or none."""
        self._save(path, _Ranks(self._group))

    @classmethod
    def load(cls, path: str | os.PathLike[str], *, group: Any = None, **options: Any) -> Self:
        """This rank's shard, with the options of `ReplayBuffer.load`. If one rank fails, all do."""
        ranks, loaded = _Ranks(group), []

        def step() -> None:
            if (count := len(Folder(path).shards())) != ranks.count:
                raise CheckpointError(
                    f"{path} has {count} shards, but the world size is {ranks.count}. "
                    "ReplayBuffer.load(path, shard=...) loads any one of them"
                )
            loaded.append(super(Shard, cls).load(path, shard=ranks.rank, **options))

        ranks.together(step)
        shard: Any = loaded[0]
        shard._group = group
        return shard

    def _sample(
        self, request: Request, batch_size: int, arguments: Arguments, out: Any
    ) -> TensorDict:
        if arguments.beta is None:
            return super()._sample(request, batch_size, arguments, out)
        return self._weighted(request, batch_size, arguments, out)

    @untraced
    def _weighted(
        self, request: Request, batch_size: int, arguments: Arguments, out: Any
    ) -> TensorDict:
        """Weights from each draw's chance in the batches of all ranks, over the largest of all."""
        beta = self._reader.beta(arguments.beta)
        try:
            batch = super()._sample(request, batch_size, arguments._replace(beta=None), out)
        except NotEnoughData:  # The others are waiting.
            dist.all_reduce(torch.zeros((), device=self.device), dist.ReduceOp.MIN, self._group)
            raise
        weights = batch["weight"]
        with torch.inference_mode(weights.is_inference()):
            least = weights.mul_(batch_size).min().nan_to_num_(0)
            dist.all_reduce(least, dist.ReduceOp.MIN, self._group)
            if not (self._device.remote and request in self._proven):
                if not least:
                    raise NotEnoughData("another rank has nothing to draw: wait until ready()")
                self._proven |= {request}
            ratios = torch.where(least > 0, least / weights, torch.nan)
            weights.copy_(ratios**beta)
        return batch
