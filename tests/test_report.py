"""The machinery of the GPU report, on the CPU. No figure is judged here."""

import json
import time

import pytest
import torch

from benchmarks import gpu_report, report

CASES = """
import time, pytest
def test_chosen_right(): assert time.time()
def test_chosen_wrong(): assert not time.time()
def test_chosen_absent(): pytest.skip()
def test_endless(): time.sleep(600)
"""


@pytest.fixture
def cases(tmp_path):
    (tmp_path / "test_cases.py").write_text(CASES)
    return [tmp_path / "test_cases.py"]


def test_every_outcome_is_counted(cases):
    outcome = gpu_report.run_tests(cases, "chosen", time.monotonic() + 300)
    assert [name.split("::")[1] for name in outcome.pop("failed")] == ["test_chosen_wrong"]
    assert outcome == {"passed": 1, "skipped": 1, "finished": True}


def test_a_run_past_its_deadline_is_stopped_and_marked(cases):
    outcome = gpu_report.run_tests(cases, "endless", time.monotonic() + 3)
    assert (outcome["passed"], outcome["finished"]) == (0, False)


def test_figures_land_under_their_workload_and_an_unfit_contender_is_skipped():
    chosen = "sac-gpu_replay or sac-indexing"
    run = gpu_report.run_benchmarks("cpu", time.monotonic() + 300, "-k", chosen)
    assert run["benchmarks"] == {"passed": 2, "skipped": 1, "failed": [], "finished": True}
    assert list(run["figures"]["cycle"]["sac"]) == ["gpu_replay", "indexing"]


def test_a_peer_that_ran_while_the_machine_was_slow_keeps_its_ratio(tmp_path):
    infos = [
        {"row": "sac", "column": "gpu_replay", "microseconds": 100},
        {"row": "sac", "column": "cpprb", "microseconds": 160, "ratio": 0.8},
        {"row": "per", "column": "cpprb", "microseconds": 500, "ratio": 0.8},
    ]
    entries = [{"group": "cycle", "extra_info": info} for info in infos]
    raw = tmp_path / "raw.json"
    raw.write_text(json.dumps({"benchmarks": entries, "machine_info": {"cpu": {}}}))
    assert report.figures(raw)["figures"]["cycle"] == {
        "sac": {"gpu_replay": 100, "cpprb": 80},
        "per": {"cpprb": 500},
    }


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_without_a_gpu_nothing_is_written(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.argv", ["gpu_report", f"--output={tmp_path / 'report.json'}"])
    assert "no CUDA device" in gpu_report.main()
    assert not list(tmp_path.iterdir())
