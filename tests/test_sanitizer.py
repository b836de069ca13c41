"""The sanitizer catches each kind of fault that the interpreter alone would let through."""

import pytest
import torch

triton = pytest.importorskip("triton")
tl = triton.language

pytestmark = pytest.mark.interpreter


@triton.jit
def copy_next(memory, distance):
    here = memory + tl.program_id(0)
    tl.store(here, tl.load(here + distance))


@triton.jit
def take_turns(memory):
    tl.store(memory + 1 + tl.program_id(0), tl.atomic_add(memory, 1))


def run(kernel, *arguments, backwards=False):
    from .sanitizer import Sanitizer

    memory = torch.arange(4)
    with Sanitizer(backwards):
        kernel[(2,)](memory, *arguments)
    return memory.tolist()


def test_races_and_stray_accesses_fail():
    assert run(copy_next, 2) == [2, 3, 2, 3]
    with pytest.raises(AssertionError, match="race"):
        run(copy_next, 1)
    with pytest.raises(triton.errors.TritonError, match="outside"):
        run(copy_next, 3)


def test_a_grid_can_run_in_either_order():
    assert run(take_turns)[1:3] == [0, 1]
    assert run(take_turns, backwards=True)[1:3] == [1, 0]
