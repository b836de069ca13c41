"""The device of a buffer: its memory, its one lock, its streams, and errors that it reports."""

import math
import sys
import threading
import traceback
from collections.abc import Callable
from functools import lru_cache, partial
from types import FrameType
from typing import Any

import numpy as np
import torch

from ..errors import NotEnoughData
from . import dtypes
from .arrays import Array, Namespace, Numpy, Torch
from .memory import lasting_counter, mapped_zeros

ALIGNMENT = 16
_REFUSALS = (ValueError, NotEnoughData)
"""These are raised only where nothing is half done."""


def untraced[**P, R](method: Callable[P, R]) -> Callable[P, R]:
    """Under `torch.compile`, break the graph here and run the method as usual."""
    return torch.compiler.disable(method)


def is_remote(device: torch.device) -> bool:
    """Whether reading a value would make the host wait."""
    return device.type != "cpu"


def present(device: str) -> str | None:
    """`device` if this machine has it, or else None, which stands for the default one."""
    wanted = torch.device(device)
    if wanted.type == "cpu":
        return device
    count = getattr(torch, wanted.type).device_count()
    return device if (wanted.index or 0) < count else None


@lru_cache(256)
def _dense(shape: tuple[int, ...]) -> tuple[int, ...]:
    """The strides of a contiguous tensor."""
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))


class Device:
    """Every call runs inside `with device:`, which orders it after the previous call."""

    def __init__(self, device: torch.device | str | int | None) -> None:
        if device is None:
            device = "cuda" if torch.cuda.is_available() else "cpu"
        device = torch.device(device)
        self.cuda = device.type == "cuda"
        if self.cuda and not torch.cuda.is_available():
            raise ValueError(f"device: got '{device}', but torch finds no CUDA device")
        self.torch = torch.empty(0, device=device).device  # With its index filled in.
        self.remote = is_remote(self.torch)
        self.readable = device.type != "meta"
        self.xp: Namespace = Torch(self.torch) if self.remote else Numpy
        self.capturing = False
        self.captured = False
        """Some CUDA graph holds addresses of this buffer."""
        self.stream = 0
        """The raw CUDA stream of the call under way."""
        self._async = device.type in ("cuda", "meta")  # Meta stands in for CUDA in tests.
        self._index = self.torch.index
        self._last: torch.cuda.Stream | None = None
        self._last_raw = -1
        self._outer = -1
        self._lock: Any = threading.RLock()
        self._turnstile = threading.RLock()
        self._caller: FrameType | None = None
        self.recover: Callable[[], Callable[[], None] | None] = lambda: None
        """A weak reference to what puts the state right after a call that was cut short."""

    def __enter__(self) -> None:
        if self._lock._is_owned():
            self._reclaim()
        # A waiting thread holds the turnstile, so a thread in a tight loop cannot starve it.
        with self._turnstile:
            self._lock.acquire()
        self._caller = sys._getframe(1)
        if self.cuda:
            try:
                self._enter_cuda()
            except BaseException:
                self.__exit__(None)
                raise

    def __exit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        try:
            if kind and kind not in _REFUSALS:
                self._recover()
            if self.cuda:
                torch.cuda._maybe_exchange_device(self._outer)
        finally:
            self._caller = None
            self._lock.release()

    def _recover(self) -> None:
        if not self.capturing and (recover := self.recover()):
            recover()

    def _reclaim(self) -> None:
        """This thread holds the lock: in a call further up its stack, or since an interrupt."""
        edges = (Device.__enter__.__code__, Device.__exit__.__code__)
        outer = traceback.walk_stack(sys._getframe(2))
        if any(frame is self._caller or frame.f_code in edges for frame, _ in outer):
            raise RuntimeError(
                "the buffer is in the middle of a call that a signal handler has interrupted. "
                "Let the handler set a flag or raise, and save from the loop or in `finally`"
            )
        self._recover()
        self._lock.release()

    def _enter_cuda(self) -> None:
        # torch.cuda.device and torch.cuda.current_stream wrap these calls at ten times their cost.
        self._outer = torch.cuda._exchange_device(self._index)
        self.stream = torch._C._cuda_getCurrentRawStream(self._index)
        self.capturing = torch.cuda.is_current_stream_capturing()
        self.captured |= self.capturing
        # A capture may not wait for work outside it. torch.cuda.graph synchronizes on entry.
        if self.stream != self._last_raw and not self.capturing:
            stream = torch.cuda.current_stream()
            if self._last is not None:
                stream.wait_stream(self._last)
            self._last, self._last_raw = stream, self.stream

    def forbid_capture(self, what: str) -> None:
        if self.capturing:
            raise RuntimeError(
                f"{what} cannot be captured in a CUDA graph: make the same call once before capture"
            )

    def wait(self) -> None:
        """Block until the buffer's work is done, graph replays on any stream included."""
        if self.remote and self.readable:
            getattr(torch, self.torch.type).synchronize()

    def retire(self, *tensors: torch.Tensor) -> None:
        """Keep the allocator from reusing these tensors while earlier calls still run."""
        if self.cuda:
            for tensor in tensors:
                tensor.record_stream(torch.cuda.current_stream())

    def free(self) -> float:
        """The bytes that a GPU has left, counting those that torch has cached."""
        if not self.cuda:
            return math.inf
        cached = torch.cuda.memory_reserved(self.torch) - torch.cuda.memory_allocated(self.torch)
        return torch.cuda.mem_get_info(self.torch)[0] + cached

    def zeros(self, shape: tuple[int, ...], dtype: torch.dtype, host: bool = False) -> torch.Tensor:
        """State that outlives the call, and so must be no inference tensor."""
        with torch.inference_mode(False):
            if host and self.cuda:
                return mapped_zeros(shape, dtype, self.torch)
            if self.torch.type == "cpu":  # NumPy's zeros cost nothing until used, in huge pages.
                array = np.zeros(shape, dtypes.NUMPY[dtypes.carrier(dtype)])
                return torch.from_numpy(array).view(dtype)
            return torch.zeros(shape, dtype=dtype, device=self.torch)

    def maker(self, shape: tuple[int, ...], dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        """`torch.empty` for use inside a call, by Inductor's way past the dispatcher."""
        if not self.readable:
            return partial(torch.empty, shape, dtype=dtype, device=self.torch)
        empty = getattr(torch._C._dynamo.guards, f"_empty_strided_{self.torch.type}")
        return partial(empty, tuple(shape), _dense(shape), dtype)

    def view(self, tensor: torch.Tensor) -> Array:
        """The same memory, for `xp`."""
        tensor = dtypes.carried(tensor)
        return tensor if self.remote else tensor.numpy()

    def upload(self, values: list[Array], types: list[torch.dtype]) -> list[torch.Tensor]:
        """`values` as tensors on the device. The NumPy ones, of `types`, travel in one copy."""
        starts, total = {}, 0
        for i, value in enumerate(values):
            if not isinstance(value, torch.Tensor):
                starts[i] = total
                total += -(-value.nbytes // ALIGNMENT) * ALIGNMENT
        if not starts:
            return values
        if self.capturing:
            raise RuntimeError(
                "a CUDA graph cannot replay host input: "
                f"pass every value, flag, mask and id as a tensor on {self.torch}"
            )
        # The pinned allocator does not hand this block out again before the copy has ended.
        size = max(total, ALIGNMENT)
        staged = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self.cuda)
        memory = staged.numpy()
        for i, start in starts.items():
            np.ndarray(values[i].shape, values[i].dtype, memory, start)[...] = values[i]
        packed = staged.to(self.torch, non_blocking=self._async)
        typed = {dtype: packed.view(dtype) for dtype in {types[i] for i in starts}}
        tensors = list(values)
        for i, start in starts.items():
            shape, offset = values[i].shape, start // values[i].itemsize
            tensors[i] = typed[types[i]].as_strided(shape, _dense(shape), offset)
        return tensors


class Fault:
    """An error that only the device can see: it bumps a counter in host memory.

    `error(late)` builds the exception. `late` is true if the call at fault has already returned,
    and then it must not read the device.
    """

    def __init__(self, device: Device, error: Callable[[bool], Exception]) -> None:
        self._device, self._error, self._seen = device, error, 0
        with torch.inference_mode(False):
            counter = lasting_counter(pinned=device.cuda)
            self.counter = counter if device.readable else counter.to(device.torch)
        self._host: Any = counter.numpy().data
        self._count = device.zeros((1,), torch.int32)

    def report(self, failed: Array) -> None:
        """Raise now if the host can see `failed`, or else leave the error for `poll`."""
        if self._device.remote:
            self._count += failed
            self.counter.copy_(self._count, non_blocking=self._device.cuda)
        elif failed:
            raise self._error(False)

    def poll(self, late: bool = True) -> None:
        """Raise if a failure was reported since the last poll. Never waits."""
        if self._host[0] != self._seen and self.take():
            raise self._error(late)

    def take(self) -> bool:
        """Whether a failure was reported since the last poll, which will then not raise it."""
        seen, self._seen = self._seen, self._host[0]
        return bool(seen != self._seen)
