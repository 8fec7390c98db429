"""The results as Markdown tables, JSON and a plot."""

import json
import os
import re
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from growth import GROWTH, Cost
from probes import Probe
from scale import SCALE, CallCost
from targets import SIZES, SUMS, Case, Comparison, Job, Side, name_of

# A table's name, its row, its column, and the text there.
Cell = tuple[str, str, str, str]
Times = dict[tuple[Job, Case], list[float]]


@dataclass
class Results:
    """Each list has a figure for each round. Times are in seconds."""

    comparisons: list[Comparison]
    versions: set[str] = field(default_factory=set)
    # Those that were taken in turns with a comparison's.
    times: dict[Comparison, Times] = field(default_factory=dict)
    probes: dict[Probe, list[float]] = field(default_factory=dict)
    costs: dict[tuple[int, int], Cost] = field(default_factory=dict)
    call_costs: dict[int, CallCost] = field(default_factory=dict)
    limits: dict[tuple[str, int], list[float]] = field(default_factory=dict)

    def rounds_of(self, comparison: Comparison, side: Side) -> list[float]:
        times = self.times[comparison]
        whole = times[side.job, side.case]
        if side.less is None:
            return whole
        return [a - b for a, b in zip(whole, times[side.job, side.less], strict=True)]

    def ratio(self, comparison: Comparison) -> float:
        ours, theirs = (
            statistics.median(self.rounds_of(comparison, side))
            for side in (comparison.ours, comparison.theirs)
        )
        return theirs / ours


def _machine() -> str:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{len(os.sched_getaffinity(0))} cores, {model[1] if model else 'unnamed'}"


def _number(value: float) -> str:
    return f"{value:.{0 if value >= 100 else 1 if value >= 10 else 2}f}"


def _duration(rounds: list[float]) -> str:
    seconds = statistics.median(rounds)
    return (
        f"{_number(seconds * 1e6)} µs"
        if seconds < 1e-3
        else f"{_number(seconds * 1e3)} ms"
    )


def _ratio_cells(results: Results) -> Iterable[Cell]:
    for comparison in results.comparisons:
        ratio, target = results.ratio(comparison), comparison.target
        text = _number(ratio)
        if target is not None:
            text = f"{text if ratio >= target else f'**{text}**'} ({target:.2g})"
        yield comparison.table, comparison.row, comparison.column, text


def _time_cells(results: Results) -> Iterable[Cell]:
    for comparison in results.comparisons:
        if comparison.table != SUMS:
            continue
        ours, theirs = comparison.ours, comparison.theirs
        layout = f"{ours.job.workers} x {ours.job.devices}"
        for side, name in (
            (ours, f"{ours.job.runs}, {ours.case.memory}"),
            (theirs, theirs.job.runs),
        ):
            time = _duration(results.rounds_of(comparison, side))
            yield "Time of a sum", f"{layout}: {name}", comparison.column, time
    for (name, size), rounds in results.limits.items():
        yield "Time of a sum", name, name_of(size), _duration(rounds)


def _probe_cells(results: Results) -> Iterable[Cell]:
    for probe, rounds in results.probes.items():
        figure = f"{_number(statistics.median(rounds))} {probe.unit}"
        yield "muster alone", probe.row, "Measured", figure
        yield "muster alone", probe.row, "Target", probe.target


def _growth_cells(results: Results) -> Iterable[Cell]:
    for (workers, size), cost in results.costs.items():
        for column, text in (
            ("Time", _duration([cost.seconds])),
            ("A daemon's peak memory", f"{cost.peak_mebibytes:.0f} MiB"),
            ("A worker sends", f"{_number(cost.sent_mebibytes)} MiB"),
            ("Frames", f"{cost.sent_frames:.0f}"),
        ):
            yield GROWTH, f"{name_of(size)} on {workers} workers", column, text


def _scale_cells(results: Results) -> Iterable[Cell]:
    columns = "Time", "A daemon's processor time", "The busiest daemon's"
    for workers, cost in results.call_costs.items():
        for column, seconds in zip(columns, cost, strict=True):
            yield SCALE, f"8 B on {workers} workers", column, _duration([seconds])


def tables(results: Results) -> str:
    grids: dict[str, dict[str, dict[str, str]]] = {}
    for table, row, column, text in (
        *_ratio_cells(results),
        *_probe_cells(results),
        *_growth_cells(results),
        *_scale_cells(results),
        *_time_cells(results),
    ):
        grids.setdefault(table, {}).setdefault(row, {})[column] = text
    lines = [
        "\n".join(f"- {name}" for name in [*sorted(results.versions), _machine()]),
        "",
        "A ratio is the peer's time over muster's.",
        "Its target is in brackets, and a miss is bold.",
    ]
    for table, rows in grids.items():
        columns = list({column: None for cells in rows.values() for column in cells})
        lines += [
            "",
            f"| {table} | {' | '.join(columns)} |",
            "|---|" + "--:|" * len(columns),
        ]
        for row, cells in rows.items():
            lines.append(f"| {row} | {' | '.join(cells.get(c, '') for c in columns)} |")
    return "\n".join(lines) + "\n"


def _json(results: Results) -> str:
    return json.dumps(
        {
            "versions": sorted(results.versions),
            "machine": _machine(),
            "ratios": [
                {
                    "table": c.table,
                    "row": c.row,
                    "column": c.column,
                    "ratio": results.ratio(c),
                    "target": c.target,
                    "our seconds": results.rounds_of(c, c.ours),
                    "their seconds": results.rounds_of(c, c.theirs),
                }
                for c in results.comparisons
            ],
            "probes": [
                {"row": probe.row, "unit": probe.unit, "rounds": rounds}
                for probe, rounds in results.probes.items()
            ],
            "growth": [
                {"workers": workers, "size": size} | cost._asdict()
                for (workers, size), cost in results.costs.items()
            ],
            "scale": [
                {"workers": workers} | cost._asdict()
                for workers, cost in results.call_costs.items()
            ],
            "limits": [
                {"name": name, "size": size, "seconds": rounds}
                for (name, size), rounds in results.limits.items()
            ],
        },
        indent=1,
    )


def _plot(results: Results, path: Path) -> None:
    rows: dict[str, list[float]] = {}
    for comparison in results.comparisons:
        if comparison.table == SUMS:
            rows.setdefault(comparison.row, []).append(results.ratio(comparison))
    if not rows:
        return
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 4), layout="constrained")
    axes = figure.subplots()
    for row, ratios in rows.items():
        axes.plot([name_of(size) for size in SIZES], ratios, marker="o", label=row)
    axes.axhline(1, color="black", linewidth=1)
    axes.set(
        yscale="log",
        ylabel="the peer's time over muster's",
        title="float32 sum: above 1, muster is faster",
    )
    axes.yaxis.set_major_formatter("{x:g}")
    figure.legend(
        loc="outside right center",
        frameon=False,
        fontsize="small",
        title="workers x devices, memory",
    )
    figure.savefig(path, dpi=100)


def write(results: Results, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "results.md").write_text(tables(results))
    (folder / "results.json").write_text(_json(results))
    _plot(results, folder / "results.png")
