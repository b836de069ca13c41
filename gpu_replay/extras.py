"""Optional libraries, which are imported only when they are used."""

import importlib
from typing import Any


def require(module: str, extra: str) -> Any:
    """Import `module`, or raise an ImportError with the command that installs `extra`."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ImportError(f"{error}. Run: pip install 'gpu-replay[{extra}]'") from error
