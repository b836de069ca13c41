"""Minari datasets, in any of its storage formats."""

from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ...buffer import ReplayBuffer
from ...extras import require
from .common import Choice, Location, Part, arrived, column, flag, leaves, load, naming


def load_minari(
    dataset: Any,
    *,
    keys: Collection[Any] | None = None,
    exclude: Collection[Any] = (),
    **options: Any,
) -> ReplayBuffer:
    """Load a MinariDataset, a dataset's folder or a local id. The package lists the keywords.

    Nothing is downloaded, and no environment is built.
    """
    choose = Choice(keys, exclude)
    if not isinstance(dataset, require("minari", "minari").MinariDataset):
        dataset = _open(dataset)
    name = dataset.storage.data_path

    def count() -> int:
        with naming(name):
            return dataset.total_steps + dataset.total_episodes

    return load(name, count, lambda: _episodes(name, dataset, choose), **options)


def _open(location: Location) -> Any:
    minari, path = require("minari", "minari"), Path(location).expanduser()
    if not path.is_dir():
        path = minari.storage.datasets_root_dir.get_dataset_path(str(location))
    if not path.is_dir():
        raise FileNotFoundError(
            f"{location}: expected a dataset's folder or a local id, but there is no {path}. "
            f"For a public dataset, run: minari download {location}"
        )
    path = path / "data" if (path / "data").is_dir() else path
    with naming(path):
        metadata = minari.dataset.minari_storage.MinariStorage.read_raw_metadata(path)
        if not metadata.keys() >= {"observation_space", "action_space"}:
            raise ValueError(
                "its metadata lacks a space, for which Minari would run the entry point that the "
                "file names. If you trust it, pass what minari.load_dataset returns"
            )
        return minari.MinariDataset(path)


def _nested(value: Any) -> Any:
    """Tuples as dicts, with the keys "0", "1" and so on."""
    if isinstance(value, tuple):
        value = {str(i): inner for i, inner in enumerate(value)}
    return (
        {k: _nested(inner) for k, inner in value.items()} if isinstance(value, Mapping) else value
    )


def _episodes(name: Path, dataset: Any, choose: Choice) -> Iterator[Part]:
    with naming(name):
        episodes = dataset.iterate_episodes()
    for index in dataset.episode_indices:
        where = f"{name}, episode {index}"
        with naming(where):
            episode = next(episodes)
            steps = len(episode.rewards)
            offered = {
                "obs": episode.observations,
                "action": episode.actions,
                "reward": episode.rewards,
                "infos": episode.infos or {},
            }
            fields = choose(leaves(_nested(offered)))
            for key, value in fields.items():
                if key[0] in ("action", "reward"):
                    fields[key] = _after_reset(column(key, value, steps))
            terminal = _after_reset(flag("terminations", episode.terminations, steps))
            yield arrived(where, fields, steps + 1, terminal)


def _after_reset(steps: np.ndarray) -> np.ndarray:
    return np.concatenate([np.zeros((1, *steps.shape[1:]), steps.dtype), steps])
