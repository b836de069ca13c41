"""The picture of a checkpoint."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from ..extras import require

_BLUE, _DARK = "#6aa0d8", "#1c4e80"


def draw(
    path: Path,
    title: str,
    lengths: np.ndarray,
    returns: np.ndarray | None,
    frames: Mapping[str, list[np.ndarray]],
) -> None:
    figure = require("matplotlib.figure", "plot").Figure(
        (11, 3.6 + 1.7 * len(frames)), layout="constrained"
    )
    figure.suptitle(title)
    panels = figure.subfigures(
        1 + len(frames), height_ratios=[2] + [1] * len(frames), squeeze=False
    )
    left, right = panels[0, 0].subplots(1, 2)
    _series(left, "Episode length, in rows", lengths)
    _series(right, "Episode return", returns)
    for panel, (name, images) in zip(panels[1:, 0], frames.items(), strict=True):
        panel.suptitle(f"Frames of {name}", fontsize="medium")
        for axes, image in zip(panel.subplots(1, len(images)), images, strict=True):
            axes.imshow(image, cmap="gray", vmin=0, vmax=1)
            axes.set(xticks=[], yticks=[])
    figure.savefig(path, dpi=110)


def _series(axes: Any, title: str, values: np.ndarray | None) -> None:
    axes.set_title(title, fontsize="medium")
    if values is None or not len(values):
        text = "No reward field" if values is None else "No whole, finished episode"
        axes.text(0.5, 0.5, text, ha="center")
        axes.set(xticks=[], yticks=[])
        return
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel("Whole episodes, oldest first")
    axes.locator_params("x", integer=True)
    axes.plot(values, ".", color=_BLUE, markersize=4 if len(values) < 2000 else 1)
    if (width := len(values) // 20) > 1:
        sums = np.concatenate([[0], values.cumsum()])
        means = (sums[width:] - sums[:-width]) / width
        axes.plot(np.arange(len(means)) + width / 2, means, color=_DARK, label=f"Mean of {width:,}")
        axes.legend(frameon=False)
