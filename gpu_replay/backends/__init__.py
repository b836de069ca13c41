"""The choice between the two backends."""

import functools
import warnings

from ..runtime.device import Device
from .interface import Backend, BackendFactory, Faults, Indexes, Sampler
from .portable import PortableBackend

__all__ = ["Backend", "BackendFactory", "Faults", "Indexes", "Sampler", "choose"]


def choose(name: str, device: Device) -> tuple[str, BackendFactory]:
    """The name and the class of the backend that `name` stands for on `device`."""
    if name not in ("auto", "triton", "portable"):
        raise ValueError(f"backend: expected 'auto', 'triton' or 'portable', got {name!r}")
    if name == "portable" or (name == "auto" and not device.cuda):
        return "portable", PortableBackend
    try:
        from .triton import TritonBackend, probe

        with device:
            probe(device)
    except Exception as error:  # Triton, its C compiler and ptxas each fail in their own way.
        reason = f"the Triton backend cannot run on {device.torch}: {error}"
        if name == "triton":
            raise ValueError(f"backend: {reason}") from error
        _warn_once(reason)
        return "portable", PortableBackend
    return "triton", TritonBackend


@functools.cache
def _warn_once(reason: str) -> None:
    warnings.warn(f"gpu_replay uses its slower portable backend, since {reason}", stacklevel=4)
