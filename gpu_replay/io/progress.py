"""The progress bar of long reads and writes."""

from typing import Any


def progress(what: str, total: int | None, unit: str) -> Any:
    """A tqdm bar, which shows only on a terminal and only once the work has taken a moment."""
    from tqdm import tqdm

    return tqdm(desc=what, total=total, unit=unit, unit_scale=True, disable=None, delay=0.5)
