"""The manual's `python` blocks run, and so does the demo. `py` blocks are fragments."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
BLOCKS = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_runs_and_checks_its_own_result(name):
    assert "assert " in BLOCKS[name]
    exec(BLOCKS[name], {})


def test_the_demo_learns_and_draws(tmp_path):
    pytest.importorskip("gymnasium")
    picture = tmp_path / "predictions.png"
    command = [sys.executable, ROOT / "examples/world_model.py", "--steps=25", "--output", picture]
    printed = subprocess.check_output(command, text=True)
    first, *_, last = map(float, re.search("Mean loss.*: (.*)", printed)[1].split(", "))
    assert last < first / 2
    assert picture.read_bytes().startswith(b"\x89PNG")
