"""Runs the benchmarks, and writes their figures to a JSON file and into the manual.

python -m benchmarks.report [--device cpu] [--output FILE] [pytest options]

With --output the manual is left alone. Without it, figures that this run lacks are dropped.
"""

import argparse
import datetime
import json
import os
import platform
import subprocess
import sys
import tempfile
from importlib import metadata
from pathlib import Path

import torch

from . import manual
from .manual import ROOT

FILES = ("limits", "cycle", "learner", "startup", "dropins", "calls", "checkpoints", "import")
PACKAGES = (
    "torch",
    "triton",
    "tensordict",
    "numpy",
    "torchrl",
    "flashbax",
    "jax",
    "cpprb",
    "stable_baselines3",
)


def start_pytest(*arguments: object, **options) -> subprocess.Popen:
    return subprocess.Popen(
        [sys.executable, "-m", "pytest", *map(str, arguments)], cwd=ROOT, **options
    )


def environment(device: str) -> dict:
    found = {dist.name.lower(): dist.version for dist in metadata.distributions()}
    return {
        "date": datetime.date.today().isoformat(),
        "device": torch.cuda.get_device_name() if device == "cuda" else "cpu",
        "cores": os.cpu_count(),
        "versions": {"python": platform.python_version()}
        | ({"cuda": torch.version.cuda} if device == "cuda" else {})
        | {name: found[name] for name in PACKAGES if name in found},
    }


def figures(path: Path) -> dict:
    """From pytest-benchmark's JSON: `{group: {row: {column: figure}}}`, and the processor."""
    if not path.exists() or not path.stat().st_size:
        return {"figures": {}}
    run, groups = json.loads(path.read_text(encoding="utf-8")), {}
    for benchmark in run["benchmarks"]:
        info = benchmark["extra_info"]
        if "row" not in info or not info.keys() & {"microseconds", "figures"}:
            # It failed, or was interrupted.
            continue
        row = groups.setdefault(benchmark["group"], {}).setdefault(info["row"], {})
        columns = info.get("figures") or {info["column"]: info["microseconds"]}
        if "ratio" in info and "gpu_replay" in row:
            columns = {info["column"]: info["ratio"] * row["gpu_replay"]}
        row |= {column: round(figure, 1) for column, figure in columns.items()}
        for group, figure in info.get("also", {}).items():
            groups.setdefault(group, {}).setdefault(info["row"], {})[info["column"]] = round(figure)
    return {"processor": run["machine_info"]["cpu"].get("brand_raw"), "figures": groups}


def benchmark_arguments(device: str, raw: Path) -> list[str]:
    """The figures that matter most come first."""
    files = [f"benchmarks/test_{name}.py" for name in FILES]
    return [*files, "-q", "--benchmark-quiet", f"--device={device}", f"--benchmark-json={raw}"]


def save(report: dict, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(report, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")
    print(manual.tables(report["figures"]), f"\n\nWritten to {path}")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--output", type=Path, help="default: benchmarks/results/DEVICE.json")
    options, rest = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        raw = Path(folder, "raw.json")
        status = start_pytest(*benchmark_arguments(options.device, raw), *rest).wait()
        if status == 0:
            output = options.output or ROOT / "benchmarks" / "results" / f"{options.device}.json"
            save(environment(options.device) | figures(raw), output)
            if not options.output:
                manual.write()
    return status


if __name__ == "__main__":
    sys.exit(main())
