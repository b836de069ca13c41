"""The reinforcement learning examples learn, on a small budget."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parent.parent / "examples"


def run(script, *options):
    """What it prints. Networks this small gain nothing from threads, and stall on a busy CPU."""
    command = [sys.executable, EXAMPLES / script, *options]
    return subprocess.check_output(command, text=True, env=os.environ | {"OMP_NUM_THREADS": "1"})


def test_dqn_balances_the_pole():
    pytest.importorskip("gymnasium")
    printed = run("dqn.py", "--steps=2000", "--seed=1")
    assert (
        float(re.search(r"Mean return.*: (.*) of 500", printed)[1]) > 100
    )  # Chance gets about 23.


def test_bit_flipping_is_learned_only_with_hindsight():
    printed = run("hindsight.py", "--bits=14", "--steps=1000", "--seed=1")
    percent = dict(re.findall(r"Success rate (with|without) hindsight: (.*)%", printed))
    assert float(percent["with"]) > 60
    assert float(percent["without"]) < 10
