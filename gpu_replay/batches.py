"""The tensors of a batch, into and out of a TensorDict."""

from collections.abc import Sequence
from typing import Any

import torch
from tensordict import TensorDict, TensorDictBase

from .dtypes import label
from .errors import Key, quote
from .reads import Output
from .schema import Shape

Tree = list[tuple[str, Any]]
"""Each name with the number of its tensor, or with another Tree."""


def _tree(numbered: list[tuple[Key, int]]) -> Tree:
    tree: Tree = []
    for name in dict.fromkeys(key[0] for key, _ in numbered):
        inner = [(key[1:], i) for key, i in numbered if key[0] == name]
        tree.append((name, _tree(inner) if inner[0][0] else inner[0][1]))
    return tree


class Batch:
    """The keys, shapes and dtypes of one call's result."""

    def __init__(self, outputs: Sequence[Output], shape: Shape, device: torch.device) -> None:
        self.shape, self.device = torch.Size(shape), device
        self.specs = [(torch.Size(shape + out.shape), out.dtype) for out in outputs]
        self._keys = [out.key for out in outputs]
        self._tree = _tree([(key, i) for i, key in enumerate(self._keys)])

    def wrap(self, tensors: Sequence[torch.Tensor], tree: Tree | None = None) -> TensorDict:
        entries = {
            name: tensors[node] if type(node) is int else self.wrap(tensors, node)
            for name, node in tree or self._tree
        }
        # The constructor would check again what the specs guarantee, at ten times the cost.
        return TensorDict._new_unsafe(entries, self.shape, self.device, nested=False)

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
