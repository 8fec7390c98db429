"""Times muster beside Gloo, Open MPI and TensorFlow, in alternating rounds."""

import argparse
import sys
from pathlib import Path

import jobs
import report
from limits import LIMITS
from probes import possible_probes
from targets import COMPARISONS, SIZES, Case, Comparison, Job


def plan_of(comparisons: list[Comparison]) -> dict[Job, list[Case]]:
    """Each job's cases, each once."""
    plan: dict[Job, list[Case]] = {}
    for comparison in comparisons:
        for side in (comparison.ours, comparison.theirs):
            cases = plan.setdefault(side.job, [])
            cases += [c for c in (side.case, side.less) if c and c not in cases]
    return plan


def run_round(results: report.Results, backwards: bool, seconds: float) -> None:
    plan = list(plan_of(results.comparisons).items())
    for job, cases in reversed(plan) if backwards else plan:
        print(f"  {job.library}, {job.workers} x {job.devices}", file=sys.stderr)
        version, medians = jobs.measure(job, cases, seconds)
        results.versions.add(version)
        for case, median in zip(cases, medians, strict=True):
            results.times.setdefault((job, case), []).append(median)
    for probe, rounds in results.probes.items():
        print(f"  {probe.row}", file=sys.stderr)
        rounds.append(probe.measure())
    for name, measure in LIMITS.items():
        for size in SIZES:
            results.limits.setdefault((name, size), []).append(measure(size))


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    parser.add_argument(
        "--seconds",
        type=float,
        default=0.5,
        help="for each case in each round; default: %(default)s",
    )
    parser.add_argument(
        "--only",
        default="",
        metavar="TEXT",
        help="only the tables and rows that have this text",
    )
    parser.add_argument(
        "--out",
        type=Path,
        default=Path(__file__).parents[2] / "build/bench",
        help="default: build/bench",
    )
    flags = parser.parse_args()
    chosen = [
        c for c in COMPARISONS if flags.only.lower() in f"{c.table}, {c.row}".lower()
    ]
    probes = [
        p
        for p in possible_probes()
        if flags.only.lower() in f"muster alone, {p.row}".lower()
    ]
    if not chosen and not probes:
        parser.error(f"no table or row has the text {flags.only!r}")
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")

    results = report.Results(chosen, {probe: [] for probe in probes})
    for number in range(flags.rounds):
        print(f"round {number + 1} of {flags.rounds}", file=sys.stderr)
        run_round(results, number % 2 == 1, flags.seconds)
    print(report.tables(results))
    report.write(results, flags.out)
    print(f"The results are in {flags.out}.", file=sys.stderr)


if __name__ == "__main__":
    main()
