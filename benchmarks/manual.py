"""Puts the figures of benchmarks/results into the manual: `python -m benchmarks.manual`.

A page marks each place with `<!-- DEVICE: WHAT -->` and `<!-- end -->`.
"""

import json
import re
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", ROOT / "docs/benchmarks.md"]
NOT_PEERS = ("gpu_replay", "indexing", "copy")
HEADLINES = {
    "dreamer": "Dreamer, 16×64 frames",
    "planet": "PlaNet, 50×50 frames with noise",
    "dreamer-state": "Dreamer, 16×64 states",
    "tdmpc": "TD-MPC, 256×4 states",
    "sac": "SAC, 256 transitions",
    "per": "The same, prioritized",
    "massive": "4,096 envs, 32,768 transitions",
}
COLOURS = {
    "flashbax": "#e69f00",
    "torchrl": "#cc79a7",
    "cpprb": "#009e73",
    "sb3": "#0072b2",
    "indexing": "#999999",
}


def results() -> dict:
    files = sorted((ROOT / "benchmarks/results").glob("*.json"))
    return {file.stem: json.loads(file.read_text("utf-8")) for file in files}


def lead(row: dict) -> tuple[float, float] | None:
    """The fastest peer's time, and its ratio to ours."""
    peers = [time for name, time in row.items() if not name.startswith(NOT_PEERS)]
    return (min(peers), min(peers) / row["gpu_replay"]) if peers and "gpu_replay" in row else None


def _table(header: list[str], rows: list[list[str]]) -> str:
    lines = [header, ["---"] + ["--:"] * (len(header) - 1), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def table(group: str, rows: dict) -> str:
    columns = list(dict.fromkeys(column for row in rows.values() for column in row))
    header = [group if group == "bandwidth" or "," in group else f"{group}, µs", *columns]
    lines = [
        [name, *(f"{row[c]:,.{int(row[c] < 20)}f}" if c in row else "" for c in columns)]
        for name, row in rows.items()
    ]
    if group in ("cycle", "untuned"):
        header.append("lead")
        for line, found in zip(lines, map(lead, rows.values()), strict=True):
            line.append(f"{found[1]:.2f}×" if found else "")
    return _table(header, lines)


def tables(groups: dict) -> str:
    return "\n\n".join(table(group, rows) for group, rows in groups.items())


def _block(report: dict, what: str) -> str:
    groups = report["figures"]
    if what == "machine":
        versions = ", ".join(f"{name} {version}" for name, version in report["versions"].items())
        card = "" if report["device"] == "cpu" else f"{report['device']} and "
        return f"{card}{report['cores']} cores of an {report['processor']}; {versions}."
    if what == "headline":
        rows = [(title, groups["cycle"][name]) for name, title in HEADLINES.items()]
        lines = [
            [title, f"{row['gpu_replay']:,.0f}", f"{found[0]:,.0f}", f"{found[1]:.1f}×"]
            for title, row in rows
            if (found := lead(row))
        ]
        return _table(["Workload", "gpu_replay, µs", "Fastest peer, µs", "Ratio"], lines)
    if what == "all":
        return f"{_block(report, 'machine')}\n\n![Cycles](cuda.png)\n\n{tables(groups)}"
    return table(what, groups[what]) if what in groups else "Not measured in this run."


def filled(page: Path) -> str:
    """The page with today's results in its marked places."""
    reports = results()

    def fill(match: re.Match) -> str:
        device, what = match.groups()
        block = _block(reports[device], what) if device in reports else "Not measured yet."
        return f"<!-- {device}: {what} -->\n{block}\n<!-- end -->"

    return re.sub(
        r"<!-- (\w+): (.*?) -->.*?<!-- end -->", fill, page.read_text("utf-8"), flags=re.S
    )


def chart(report: dict, path: Path) -> None:
    from matplotlib.figure import Figure

    rows = report["figures"]["cycle"] | report["figures"].get("untuned", {})
    figure = Figure((8, 1.3 + 0.27 * len(rows)), layout="constrained")
    axes = figure.subplots()
    for peer, colour in COLOURS.items():
        points = [
            (min(times) / row["gpu_replay"], place)
            for place, row in enumerate(rows.values())
            if (times := [time for name, time in row.items() if name.startswith(peer)])
        ]
        if points:
            marker = "x" if peer == "indexing" else "o"
            axes.scatter(
                *zip(*points, strict=True), s=28, c=colour, marker=marker, label=peer, zorder=2
            )
    axes.axvline(1, color="black", linewidth=1)
    axes.set(xscale="log", ylim=(len(rows) - 0.5, -0.5))
    ticks = [tick for tick in (0.5, 1, 2, 5, 10, 20, 50, 100) if tick <= axes.get_xlim()[1]]
    axes.set_xticks(ticks, [f"{tick:g}×" for tick in ticks])
    axes.set_xticks([], minor=True)
    axes.set_yticks(range(len(rows)), rows)
    axes.set_xlabel(f"A cycle's time over gpu_replay's, on the {report['device'].upper()}")
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside upper center", ncols=len(COLOURS), frameon=False)
    figure.savefig(path, dpi=100)


def write() -> None:
    for page in PAGES:
        page.write_text(filled(page), "utf-8")
    for device, report in results().items():
        chart(report, ROOT / f"docs/{device}.png")


if __name__ == "__main__":
    write()
