"""Times muster beside Gloo, Open MPI and TensorFlow, in alternating rounds."""

import argparse
import contextlib
import statistics
import sys
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path
from typing import TypeVar

import growth
import report
import scale
from jobs import RunningJob, crowd
from limits import LIMITS
from probes import Probe, possible_probes
from targets import COMPARISONS, SIZES, Case, Comparison, Job

T = TypeVar("T")
# Of the figures that have no peer to take turns with.
MOST_LONE_ROUNDS = 3


def grouped(items: Iterable[T], key: Callable[[T], Hashable]) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for item in items:
        groups.setdefault(key(item), []).append(item)
    return list(groups.values())


def turns_of(comparisons: list[Comparison]) -> list[tuple[Job, Case]]:
    """What must be timed for them, each once."""
    sides = [side for c in comparisons for side in (c.ours, c.theirs)]
    turns = [(s.job, case) for s in sides for case in (s.case, s.less) if case]
    return list(dict.fromkeys(turns))


def run_bout(
    results: report.Results, bout: list[Comparison], rounds: int, seconds: float
) -> None:
    """Times one layout of muster's and its peers, which are all up at once.

    A shared machine changes its speed from one second to the next. So they take
    short turns at one size, before any goes on to the next.
    """
    layout = bout[0].ours.job
    print(f"{layout.runs}, {layout.workers} x {layout.devices}", file=sys.stderr)
    with contextlib.ExitStack() as stack:
        jobs = dict.fromkeys(job for job, _ in turns_of(bout))
        running = {job: stack.enter_context(RunningJob(job)) for job in jobs}
        results.versions |= {job.version for job in running.values()}
        for heat in grouped(bout, lambda c: c.ours.case._replace(memory="")):
            turns = turns_of(heat)
            times: report.Times = {turn: [] for turn in turns}
            with crowd() if heat[0].ours.case.crowded else contextlib.nullcontext():
                for _ in range(rounds):
                    for job, case in turns:
                        calls = running[job].time(case, seconds)
                        times[job, case].append(average(calls, case))
                    turns.reverse()
            results.times |= dict.fromkeys(heat, times)
            for job in running.values():
                job.forget()


def average(calls: list[float], case: Case) -> float:
    """A median would hide the calls that wait out a neighbour's time slice."""
    return statistics.mean(calls) if case.crowded else statistics.median(calls)


def run_alone(results: report.Results, probes: list[Probe], rounds: int) -> None:
    for probe in probes:
        print(probe.row, file=sys.stderr)
        results.probes[probe] = [probe.measure() for _ in range(rounds)]
    for name, measure in LIMITS.items():
        for size in SIZES:
            results.limits[name, size] = [measure(size) for _ in range(rounds)]


def main() -> None:
    parser = argparse.ArgumentParser(prog="./dev bench", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15, help="default: %(default)s")
    parser.add_argument(
        "--seconds",
        type=float,
        default=0.05,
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
    steps = growth.STEPS if flags.only.lower() in growth.GROWTH.lower() else ()
    counts = scale.WORKERS if flags.only.lower() in scale.SCALE.lower() else ()
    if not (chosen or probes or steps or counts):
        parser.error(f"no table or row has the text {flags.only!r}")
    if flags.rounds < 1:
        parser.error("--rounds must be at least 1")

    results = report.Results(chosen)
    for bout in grouped(chosen, lambda c: c.ours.job):
        run_bout(results, bout, flags.rounds, flags.seconds)
    run_alone(results, probes, min(flags.rounds, MOST_LONE_ROUNDS))
    results.costs = {step: growth.cost_of(*step) for step in steps}
    results.call_costs = {workers: scale.cost_of(workers) for workers in counts}
    print(report.tables(results))
    report.write(results, flags.out)
    print(f"The results are in {flags.out}.", file=sys.stderr)


if __name__ == "__main__":
    main()
