"""The tensors of a batch, into and out of a TensorDict."""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from tensordict import TensorDict, TensorDictBase

from ..errors import Key, quote
from ..runtime.arrays import Array, as_tensor, writable
from ..runtime.dtypes import label
from .recipes import Arguments, Output


class Tree(NamedTuple):
    """One TensorDict of a batch."""

    batch_size: torch.Size
    entries: list[tuple[str, Any]]
    """Each name with the number of its tensor, or with another Tree."""


def tree_of(outputs: Sequence[Output], numbers: Sequence[int], depth: int = 0) -> Tree:
    """The batch size is as much of the leading shapes as all tensors in the tree share."""
    entries: list[tuple[str, Any]] = []
    for name in dict.fromkeys(outputs[i].key[depth] for i in numbers):
        inner = [i for i in numbers if outputs[i].key[depth] == name]
        nested = len(outputs[inner[0]].key) > depth + 1
        entries.append((name, tree_of(outputs, inner, depth + 1) if nested else inner[0]))
    dimensions = zip(*(outputs[i].lead for i in numbers), strict=True)
    shared = takewhile(lambda sizes: len(set(sizes)) == 1, dimensions)
    return Tree(torch.Size(sizes[0] for sizes in shared), entries)


class Batch:
    """The keys, shapes and dtypes of one call's result."""

    def __init__(self, outputs: Sequence[Output], device: torch.device) -> None:
        self.device = device
        self.specs = [(torch.Size(out.lead + out.row), out.dtype) for out in outputs]
        self._keys = [out.key for out in outputs]
        self._levels: list[tuple[dict[str, Any], list[str], list[int]]] = []
        """Per TensorDict, inner ones first: its attributes, its keys, and its entries' numbers."""
        self._lay_out(tree_of(outputs, range(len(outputs))))

    def _lay_out(self, tree: Tree) -> int:
        """TensorDicts are numbered on from the tensors. Returns the number of this one."""
        numbers = [node if type(node) is int else self._lay_out(node) for _, node in tree.entries]
        blank = TensorDict({}, tree.batch_size, device=self.device)
        self._levels.append((vars(blank), [name for name, _ in tree.entries], numbers))
        return len(self.specs) + len(self._levels) - 1

    def finish(self, values: Sequence[Array], arguments: Arguments, out: Any) -> TensorDict:
        """The batch that holds these outputs, relabelled. No lock may be held: user code runs."""
        if (hindsight := arguments.hindsight) is not None:
            entries = dict(zip(self._keys, values))  # noqa: B905
            with writable(None if out is None else out["id"]):
                hindsight.relabel(entries, arguments.gamma)
        return self._wrap(values) if out is None else out

    def _wrap(self, values: Sequence[Array]) -> TensorDict:
        """The constructor would check again what the specs guarantee, at many times the cost."""
        entries: list[Any] = list(map(as_tensor, values))
        for blank, names, numbers in self._levels:
            level = object.__new__(TensorDict)
            level.__dict__ = blank.copy()
            level._tensordict = dict(zip(names, map(entries.__getitem__, numbers)))  # noqa: B905
            entries.append(level)
        return level

    def unwrap(self, out: Any) -> list[torch.Tensor]:
        """The tensors of `out`, once it is certain that this call can write into them."""
        if type(out) is not TensorDict:
            kind = type(out).__name__
            what = (
                f"a {kind}, which may hand out copies" if isinstance(out, TensorDictBase) else kind
            )
            raise ValueError(f"out: expected the TensorDict of an earlier batch, got {what}")
        tensors = []
        for key, (shape, dtype) in zip(self._keys, self.specs, strict=True):
            tensor = out
            for name in key:
                tensor = tensor._tensordict.get(name) if type(tensor) is TensorDict else None
            if not (
                type(tensor) is torch.Tensor
                and tensor.dtype is dtype
                and tensor.shape == shape
                and tensor.device == self.device
                and tensor.is_contiguous()
                and not tensor.requires_grad
            ):
                raise ValueError(
                    f"out[{quote(key)}]: expected a contiguous {label(dtype)} tensor of shape "
                    f"{tuple(shape)} on {self.device} that needs no grad, got {_describe(tensor)}"
                )
            tensors.append(tensor)
        if len(set(map(torch.Tensor.data_ptr, tensors))) < len(tensors):
            self._refuse_aliases(tensors)
        return tensors

    def _refuse_aliases(self, tensors: list[torch.Tensor]) -> None:
        owners: dict[int, Key] = {}
        for key, tensor in zip(self._keys, tensors, strict=True):
            if tensor.data_ptr() and owners.setdefault(tensor.data_ptr(), key) != key:
                other = quote(owners[tensor.data_ptr()])
                raise ValueError(f"out[{quote(key)}]: expected memory of its own, got {other}'s")


def _describe(tensor: Any) -> str:
    if not isinstance(tensor, torch.Tensor):
        return "nothing" if tensor is None else type(tensor).__name__
    layout = "" if tensor.is_contiguous() else "non-contiguous "
    grad = " that requires grad" if tensor.requires_grad else ""
    return f"{layout}{label(tensor.dtype)} of shape {tuple(tensor.shape)} on {tensor.device}{grad}"
