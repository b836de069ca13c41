"""The manual's `python` blocks run, and so does the demo. `py` blocks are fragments."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks import manual

ROOT = Path(__file__).parent.parent
BLOCKS = {
    f"{page.name}-{number}": code
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    for number, code in enumerate(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.S))
}


@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_runs_and_checks_its_own_result(name):
    assert "assert " in BLOCKS[name]
    for library in re.findall(r"^(?:import|from) (gymnasium|torchrl)", BLOCKS[name], re.M):
        pytest.importorskip(library)
    exec(BLOCKS[name], {})


@pytest.mark.parametrize("page", manual.PAGES, ids=lambda page: page.name)
def test_the_figures_are_those_of_the_results(page):
    assert "<!-- cpu: " in page.read_text("utf-8")
    assert manual.filled(page) == page.read_text("utf-8")


def test_the_cpu_figures_were_measured_beside_every_peer():
    """A run skips an absent peer, which would flatter the leads."""
    measured = manual.results()["cpu"]["figures"]["cycle"]["sac"]
    assert measured.keys() >= {"flashbax", "torchrl", "cpprb", "sb3"}


def test_the_api_page_has_every_public_name():
    import gpu_replay

    page = (ROOT / "docs/api.md").read_text("utf-8")
    members = [name for name in dir(gpu_replay.ReplayBuffer) if not name.startswith("_")]
    assert [name for name in gpu_replay.__all__ + members if f"`{name}" not in page] == []


def test_every_link_leads_to_a_file_and_a_heading():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\(([\w./]*)#?([\w-]*)\)", page.read_text("utf-8")):
            target = page.parent / path if path else page
            assert target.exists(), (page.name, path)
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
            assert anchor in [h.lower().replace(" ", "-") for h in headings], (page.name, anchor)


def test_the_demo_learns_and_draws(tmp_path):
    pytest.importorskip("gymnasium")
    picture = tmp_path / "predictions.png"
    command = [sys.executable, ROOT / "examples/world_model.py", "--steps=25", "--output", picture]
    printed = subprocess.check_output(command, text=True)
    first, *_, last = map(float, re.search("Mean loss.*: (.*)", printed)[1].split(", "))
    assert last < first / 2
    assert picture.read_bytes().startswith(b"\x89PNG")
