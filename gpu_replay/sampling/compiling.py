"""Sampling inside `torch.compile`: one custom op that the compiler does not look into."""

import itertools
import operator
import weakref
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from tensordict import TensorDict

from ..errors import Key, quote
from .batches import Tree, tree_of
from .reader import Reader
from .recipes import Arguments, Request


class Handle:
    """Lets a compiled graph, which holds only tensors and constants, find its buffer."""

    _numbers = itertools.count()

    def __init__(self, reader: Reader) -> None:
        self.reader = reader
        self.name = f"buffer{next(self._numbers)}"
        self.requests: dict[str, Request] = {}
        self.token = reader.device.zeros((1,), torch.uint8)
        """The op claims to change this, so no two draws are merged, dropped or swapped."""
        _HANDLES[self.name] = self


_HANDLES: weakref.WeakValueDictionary[str, Handle] = weakref.WeakValueDictionary()


@torch.library.custom_op("gpu_replay::sample", mutates_args=("token", "out"))
def sample_op(
    token: torch.Tensor,
    out: Sequence[torch.Tensor],
    ids: torch.Tensor | None,
    beta: torch.Tensor | None,
    name: str,
    request: str,
    batch_size: int,
    gamma: float,
) -> None:
    handle = _HANDLES[name]
    handle.reader.fill(handle.requests[request], batch_size, Arguments(gamma, beta, ids), out)


@sample_op.register_fake
def _(*arguments: Any) -> None:
    return None


@torch.compiler.assume_constant_result
def _prepare(name: str, layout: str, request: Request) -> tuple[Any, ...]:
    """Runs for real while the caller is traced, so lasting state stays out of any graph's pool."""
    handle = _HANDLES[name]
    recipe = handle.reader.prepare(request)
    handle.requests[repr(request)] = request
    torch._dynamo.mark_static_address(handle.token)
    outputs = recipe.outputs(-1)  # The batch size may be symbolic.
    tensors = tuple((out.key, out.lead + out.row, out.dtype) for out in outputs)
    return repr(request), tuple(_groups(tree_of(outputs, range(len(outputs))), ())), tensors


def _groups(tree: Tree, key: Key) -> Iterator[tuple[Key, tuple[int, ...]]]:
    """The key and batch size of each TensorDict in a batch, the outer ones first."""
    yield key, tuple(tree.batch_size)
    for name, node in tree.entries:
        if isinstance(node, Tree):
            yield from _groups(node, (*key, name))


def _sized(pattern: tuple[int, ...], batch_size: int) -> tuple[int, ...]:
    return tuple([batch_size if n == -1 else n for n in pattern])


def _constant(option: Any) -> Any:
    """Pin an int that the compiler would otherwise keep symbolic."""
    if isinstance(option, tuple):
        return tuple([_constant(part) for part in option])
    return (
        operator.index(option)
        if isinstance(option, int) and not isinstance(option, bool)
        else option
    )


def sample(
    handle: Handle, request: Request, batch_size: int, arguments: Arguments, out: Any
) -> TensorDict:
    """The traced counterpart of `Reader.sample`."""
    ticket, groups, outputs = _prepare(handle.name, handle.reader.layout, _constant(request))
    device = handle.token.device
    tensors = []
    keys = [(*key,) for key, _, _ in outputs]  # Copies, since Dynamo cannot guard the originals.
    for key, (_, pattern, dtype) in zip(keys, outputs, strict=True):
        shape = _sized(pattern, batch_size)
        tensor = torch.empty(shape, dtype=dtype, device=device) if out is None else out[key]
        if tensor.shape != shape or tensor.dtype != dtype or tensor.device != device:
            raise ValueError(f"out[{quote(key)}]: expected what an earlier batch of this call has")
        tensors.append(tensor)
    gamma, beta, ids, hindsight = arguments
    if beta is not None and not isinstance(beta, torch.Tensor):
        beta = torch.ones((), device=device) * beta  # A number would be compiled in.
    ids = None if ids is None else torch.as_tensor(ids)
    sample_op(handle.token, tensors, ids, beta, handle.name, ticket, batch_size, gamma)
    if hindsight is not None:
        hindsight.relabel(dict(zip(keys, tensors, strict=True)), gamma)
    if out is None:
        out = TensorDict({}, _sized(groups[0][1], batch_size), device=device)
        for key, pattern in groups[1:]:
            out[(*key,)] = TensorDict({}, _sized(pattern, batch_size), device=device)
        for key, tensor in zip(keys, tensors, strict=True):
            out[key] = tensor
    return out
