"""Running the GPU code path with no GPU: a driver that only compiles, and a log of operations."""

import contextlib
import re
import subprocess
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode


class Binary(NamedTuple):
    name: str
    cubin: Path
    ptx: str

    def usage(self):
        """REG, STACK and so on, as cuobjdump reports them."""
        import triton

        tool = triton.knobs.nvidia.cuobjdump.path
        report = subprocess.check_output([tool, "-res-usage", self.cubin], text=True)
        return {name: int(n) for name, n in re.findall(r"([A-Z]+):(\d+)", report)}


class CompileOnlyDriver:
    """Makes Triton specialize and compile for an architecture, and records each launch."""

    def __init__(self, arch):
        self.arch, self.utils = arch, self
        self.launches, self.arguments, self.hashes = [], [], {}

    def get_current_device(self):
        return self.arch  # The JIT caches per device.

    def get_current_stream(self, device=None):
        return 0

    def get_current_target(self):
        from triton.backends.compiler import GPUTarget

        return GPUTarget("cuda", self.arch, 32)

    def get_device_properties(self, device):
        return {"max_shared_mem": 101376}

    def load_binary(self, name, cubin, shared, device):
        return 0, 0, 0, 0, 1024

    def unload_module(self, module):
        pass

    def launcher_cls(self, source, metadata):
        """A compiled kernel outlives the driver that loaded it, so it logs to the current one."""

        def launch(*arguments):
            driver = _ACTIVE[-1]
            driver.launches.append(metadata.name)
            driver.arguments.append(arguments)
            driver.hashes[metadata.hash] = metadata.name

        return launch

    @property
    def binaries(self):
        """The kernel variants that were launched, from Triton's cache."""
        from triton.runtime.cache import get_cache_manager

        def load(key, name):
            cache = get_cache_manager(key)
            cubin, ptx = (Path(cache.get_file(f"{name}.{kind}")) for kind in ("cubin", "ptx"))
            return Binary(name, cubin, ptx.read_text())

        return [load(key, name) for key, name in self.hashes.items() if name != "_nothing"]


_ACTIVE = []


@contextlib.contextmanager
def compile_only(arch=90):
    from triton.runtime import driver

    _ACTIVE.append(CompileOnlyDriver(arch))
    try:
        with mock.patch.object(driver, "_active", _ACTIVE[-1]):
            yield _ACTIVE[-1]
    finally:
        _ACTIVE.pop()


class HostSync(AssertionError):
    pass


def _on_meta(value):
    return isinstance(value, torch.Tensor) and value.is_meta


class _NoHostValues(TorchFunctionMode):
    """Catches the copies from the host that happen before the dispatcher sees anything."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        making = function in (torch.tensor, torch.as_tensor) and not _on_meta(args[0])
        if making and str(kwargs.get("device")) == "meta":
            raise HostSync("a tensor made from host values")
        if function is torch.Tensor.__setitem__ and _on_meta(args[0]) and not _on_meta(args[2]):
            raise HostSync("a host value assigned into a tensor")
        if function in (torch.Tensor.__getitem__, torch.Tensor.__setitem__) and _on_meta(args[0]):
            index = args[1] if isinstance(args[1], tuple) else (args[1],)
            if any(isinstance(part, list) for part in index):
                raise HostSync("indexing by a list")
        return function(*args, **kwargs)


class _Log(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kernels, self.elements = [], 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, operation.overloadpacket.__name__
        if name.startswith("index_put") or name == "index":
            for index in filter(lambda index: index is not None, args[1]):
                if not index.is_meta or index.dtype == torch.bool:
                    raise HostSync("indexing by a mask or by host values")
        result = operation(*args, **kwargs)
        if name in ("_to_copy", "copy_"):
            source, rest = (args[0], ()) if name == "_to_copy" else (args[1], args[2:])
            if result.is_meta and not source.is_meta:
                if not (kwargs.get("non_blocking") or any(rest)):
                    raise HostSync("a blocking copy from the host")
                name = "upload"
        if _on_meta(result) and not operation.is_view and not name.startswith("empty"):
            self.kernels.append(name)
            in_place = name in ("index_put_", "index_fill_", "scatter_reduce_")
            self.elements += args[2].numel() if in_place else result.numel()
        return result


@contextlib.contextmanager
def watched():
    """Fails on whatever would make the host wait, and logs the operations that launch kernels.

    The meta device itself refuses the rest: `item`, `bool`, `nonzero`, `cpu` and mixed devices.
    """
    with _NoHostValues(), _Log() as log:
        yield log
