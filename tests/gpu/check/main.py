"""Tests both of muster's paths for GPUs, and times them beside plain NCCL.

One GPU is enough. Two ranks then share it for the tests, and one rank alone shows the
overhead. It ends within eight minutes, and exits with 1 if a test has failed.
"""

import argparse
import contextlib
import os
import platform
import sys
import time

import checked_path  # noqa: F401
import daemons_engine  # noqa: F401
import muster
import timings
import torch
from cases import CASES
from ranks import Machine, run_ranks

SECONDS_FOR_TESTS = 310
SECONDS_FOR_TIMINGS = 140
SECONDS_FOR_A_CASE = 60


@contextlib.contextmanager
def cluster_of(machine, size):
    """The options of a cluster with a worker for each rank."""
    devices = [
        f"gpu:{rank % machine.gpus}" if machine.gpus else 1 for rank in range(size)
    ]
    # The daemons have one environment, so they can share a GPU only as NCCL 2.30 can.
    added = {"NCCL_SOCKET_IFNAME": "lo", **machine.environment_of(0, size)}
    before = dict(os.environ)
    os.environ.update(added)
    try:
        with muster.LocalCluster(devices) as cluster:
            yield [cluster.options_for(rank) for rank in range(size)]
    finally:
        os.environ.clear()
        os.environ.update(before)


def run(function, size, machine, limit, has_cluster, **arguments):
    with contextlib.ExitStack() as stack:
        if has_cluster:
            arguments["options"] = stack.enter_context(cluster_of(machine, size))
        return run_ranks(function, size, machine, limit, **arguments)


def faults_of(endings, exit_codes=None, says=""):
    faults = []
    for rank, ending in enumerate(endings):
        fault = ending.failure
        if not fault and ending.exit_code != (exit_codes or {}).get(rank):
            fault = f"Its exit code is {ending.exit_code}."
        if not fault and rank == 0 and says not in ending.output:
            fault = f'It has not said "{says}".'
        if fault:
            faults.append(f"rank {rank}: {fault}\n{ending.output[-2000:]}")
    return faults


def run_tests(machine, chosen):
    """Prints a row for each, and returns what has gone wrong."""
    faults, deadline = [], time.monotonic() + SECONDS_FOR_TESTS
    print("\n| Path | Test | Result | Time |\n|---|---|---|--:|")
    for case in CASES:
        if chosen not in case.title or (case.needs_gpu and not machine.gpus):
            continue
        start = time.monotonic()
        limit = min(SECONDS_FOR_A_CASE, deadline - start)
        try:
            if limit < 5:
                raise TimeoutError("Earlier tests have used up the time.")
            endings = run(case.function, 2, machine, limit, case.has_cluster)
            own = faults_of(endings, case.exit_codes, case.says)
        except (muster.Error, TimeoutError) as error:
            own = [str(error)]
        faults += [f"{case.title}: {fault}" for fault in own]
        result, took = "FAILED" if own else "passed", time.monotonic() - start
        print(f"| {case.path} | {case.title} | {result} | {took:.0f} s |", flush=True)
    return faults


def show(figure, unit):
    return f"{figure * 1e6:,.0f} µs" if unit == "s" else f"{figure / 2**20:,.0f} MiB"


def run_timings(machine, seconds):
    faults, size = [], min(machine.gpus, 8) or 2
    print(f"\n| Ranks: {size} | Peer | muster | Ratio | Target |")
    print("|---|--:|--:|--:|---|")
    for function, share in (
        (timings.measure, 0.75),
        (timings.measure_daemons_engine, 0.25),
    ):
        has_cluster = function is timings.measure_daemons_engine
        limit = share * SECONDS_FOR_TIMINGS
        try:
            endings = run(function, size, machine, limit, has_cluster, seconds=seconds)
        except muster.Error as error:
            faults.append(f"timing: {error}")
            continue
        faults += [f"timing: {fault}" for fault in faults_of(endings)]
        for title, figures, unit, target in endings[0].result or ():
            peer, ours = figures.values()
            verdict = "met" if ours <= target * peer else "MISSED"
            cells = [title, show(peer, unit), show(ours, unit), f"{ours / peer:.3f}"]
            cells.append(f"{target:g}: {verdict}" if target else "")
            print(f"| {' | '.join(cells)} |", flush=True)
    return faults


def main():
    parser = argparse.ArgumentParser("run", description=__doc__)
    parser.add_argument("--cpu", action="store_true", help="use Gloo in place of NCCL")
    parser.add_argument("--only", metavar="TEXT", help="tests with that in their title")
    parser.add_argument(
        "--round", type=float, default=0.3, metavar="SECONDS", help="of a timed round"
    )
    options = parser.parse_args()
    if options.cpu:
        machine, hardware = Machine(0), f"{os.cpu_count()} cores"
    elif torch.cuda.is_available():
        machine = Machine(torch.cuda.device_count(), torch.cuda.nccl.version())
        nccl = ".".join(map(str, machine.nccl_version))
        hardware = f"{machine.gpus} x {torch.cuda.get_device_name()}, NCCL {nccl}"
    else:
        sys.exit("PyTorch finds no GPU. With --cpu, Gloo takes the place of NCCL.")
    print(
        f"muster {muster.__version__}, PyTorch {torch.__version__}, "
        f"Python {platform.python_version()}, {hardware}"
    )
    if 0 < machine.gpus < 2 and machine.nccl_version < (2, 30):
        print("With one GPU and this NCCL, two daemons pass tensors through the host.")
    os.environ.setdefault("OMP_NUM_THREADS", "1")
    faults = run_tests(machine, options.only or "")
    if options.only is None:
        faults += run_timings(machine, options.round)
    for fault in faults:
        print(f"\n{fault}")
    sys.exit(1 if faults else 0)


if __name__ == "__main__":
    main()
