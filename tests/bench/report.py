"""The results as Markdown tables, JSON and a plot."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path

from probes import Probe
from targets import SIZES, SUMS, Case, Comparison, Job, Side, name_of

# A table's name, its row, its column, and the text there.
Cell = tuple[str, str, str, str]


@dataclass
class Results:
    """Each list has a figure for each round. Times are medians, in seconds."""

    comparisons: list[Comparison]
    probes: dict[Probe, list[float]]
    versions: set[str] = field(default_factory=set)
    times: dict[tuple[Job, Case], list[float]] = field(default_factory=dict)
    limits: dict[tuple[str, int], list[float]] = field(default_factory=dict)

    def rounds_of(self, side: Side) -> list[float]:
        times = self.times[side.job, side.case]
        if side.less is None:
            return times
        return [
            a - b for a, b in zip(times, self.times[side.job, side.less], strict=True)
        ]

    def ratio(self, comparison: Comparison) -> float:
        ours, theirs = (
            statistics.median(self.rounds_of(side))
            for side in (comparison.ours, comparison.theirs)
        )
        return theirs / ours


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
    for (job, case), rounds in results.times.items():
        if case == Case("sum", case.size, case.memory):
            layout = (
                f"{job.workers} x {job.devices}, {case.memory}"
                if job.library == "muster"
                else f"{job.workers} ranks"
            )
            yield (
                "Time of a sum",
                f"{job.library}, {layout}",
                name_of(case.size),
                _duration(rounds),
            )
    for (name, size), rounds in results.limits.items():
        yield "Time of a sum", name, name_of(size), _duration(rounds)


def _probe_cells(results: Results) -> Iterable[Cell]:
    for probe, rounds in results.probes.items():
        figure = f"{_number(statistics.median(rounds))} {probe.unit}"
        yield "muster alone", probe.row, "Measured", figure
        yield "muster alone", probe.row, "Target", probe.target


def tables(results: Results) -> str:
    grids: dict[str, dict[str, dict[str, str]]] = {}
    for table, row, column, text in (
        *_ratio_cells(results),
        *_probe_cells(results),
        *_time_cells(results),
    ):
        grids.setdefault(table, {}).setdefault(row, {})[column] = text
    lines = [
        "\n".join(f"- {version}" for version in sorted(results.versions)),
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
            "ratios": [
                {
                    "table": c.table,
                    "row": c.row,
                    "column": c.column,
                    "ratio": results.ratio(c),
                    "target": c.target,
                }
                for c in results.comparisons
            ],
            "times": [
                job._asdict() | case._asdict() | {"seconds": rounds}
                for (job, case), rounds in results.times.items()
            ],
            "probes": [
                {"row": probe.row, "unit": probe.unit, "rounds": rounds}
                for probe, rounds in results.probes.items()
            ],
            "limits": [
                {"name": name, "size": size, "seconds": rounds}
                for (name, size), rounds in results.limits.items()
            ],
        },
        indent=1,
    )


def _plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    rows: dict[str, list[float]] = {}
    for comparison in results.comparisons:
        if comparison.table == SUMS:
            rows.setdefault(comparison.row, []).append(results.ratio(comparison))
    if not rows:
        return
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
