"""Runs the CUDA tests and then the benchmarks, in under 8 minutes, and writes a JSON report.

It needs no network and no installed copy of gpu_replay. Absent peers are skipped. What has not
run when time is up is stopped, and the report says so.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from xml.etree import ElementTree

import torch

from .report import ROOT, benchmark_arguments, environment, figures, save, start_pytest

TESTS_END, BENCHMARKS_END, GRACE = 200, 440, 20
"""Seconds from the start, and the seconds that a stopped run gets to write what it has."""


def run_pytest(arguments: Iterable[object], deadline: float) -> dict:
    """The outcome of one pytest process, which is interrupted at the deadline."""
    outcome = {"passed": 0, "skipped": 0, "failed": [], "finished": False}
    with tempfile.TemporaryDirectory() as folder:
        log = Path(folder, "log.xml")
        process = start_pytest(*arguments, f"--junitxml={log}", "-p", "no:cacheprovider")
        try:
            # 1 means failed tests, and 5 that the file has none for this device.
            outcome["finished"] = process.wait(deadline - time.monotonic()) in (0, 1, 5)
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)
            try:
                process.wait(GRACE)
            except subprocess.TimeoutExpired:
                process.kill()
        for case in ElementTree.parse(log).iter("testcase") if log.exists() else ():
            tags = {child.tag for child in case}
            if tags & {"failure", "error"}:
                outcome["failed"].append(f"{case.get('classname')}::{case.get('name')}")
            elif case.get("name"):
                outcome["skipped" if "skipped" in tags else "passed"] += 1
    return outcome


def run_tests(files: list[Path], keyword: str, deadline: float) -> dict:
    """A process per file, since most of the time goes into compiling kernels on the host."""
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        parts = list(pool.map(lambda f: run_pytest([f, "-q", "-k", keyword], deadline), files))
    return {
        "passed": sum(part["passed"] for part in parts),
        "skipped": sum(part["skipped"] for part in parts),
        "failed": [name for part in parts for name in part["failed"]],
        "finished": all(part["finished"] for part in parts),
    }


def run_benchmarks(device: str, deadline: float, *options: str) -> dict:
    with tempfile.TemporaryDirectory() as folder:
        raw = Path(folder, "raw.json")
        arguments = [*benchmark_arguments(device, raw), "--seconds=0.3", *options]
        return {"benchmarks": run_pytest(arguments, deadline)} | figures(raw)


def main() -> int | str:
    start = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=ROOT / "benchmarks/results/cuda.json")
    output = parser.parse_args().output
    if not torch.cuda.is_available():
        return "torch finds no CUDA device. `python -m benchmarks.report` measures the CPU."
    tests = run_tests(sorted(ROOT.glob("tests/**/test_*.py")), "cuda", start + TESTS_END)
    report = environment("cuda") | {"tests": tests} | run_benchmarks("cuda", start + BENCHMARKS_END)
    save(report | {"seconds": round(time.monotonic() - start)}, output)
    parts = {name: report[name] for name in ("tests", "benchmarks")}
    for name, part in parts.items():
        print(f"{name}: {part}")
    return int(any(part["failed"] or not part["finished"] for part in parts.values()))


if __name__ == "__main__":
    sys.exit(main())
