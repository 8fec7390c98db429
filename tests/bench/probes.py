"""Figures that take no turns with a peer: of links, rest, the start and recovery."""

import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import links
import muster
import recovery
from jobs import crowd
from processes import MUSTER, children_of, nanoseconds_used

PATIENCE = 120
GIGABIT = 10**9
LINK_BYTES = 128 * 2**20


class Probe(NamedTuple):
    row: str
    measure: Callable[[], float]
    unit: str
    target: str = ""
    needs_root: bool = False


def _link_rate(limit: int | None, round_trip: float, tls: bool) -> float:
    """Of a sum on two workers, each of which sends as many bytes as it has."""
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cluster = {"cluster": {"worker": [f"{host}:7070" for host in links.ADDRESSES]}}
        (folder / "cluster.json").write_text(json.dumps(cluster))
        subprocess.run(
            [MUSTER, "certs", folder / "tls"], check=True, capture_output=True
        )
        protection = f"--tls-dir={folder}/tls/cluster" if tls else "--insecure"
        bench = MUSTER, "bench", f"--sizes={LINK_BYTES}", "--iterations=3", "--json"
        workers = []
        for index, name in enumerate(
            stack.enter_context(links.link(limit, round_trip))
        ):
            run = (
                MUSTER,
                "run",
                "--cluster=cluster.json",
                f"--task=worker:{index}",
                protection,
            )
            command = "ip", "netns", "exec", name, *run, "--", *bench
            workers.append(
                subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)
            )
            stack.callback(workers[-1].wait)
            stack.callback(workers[-1].terminate)
        output, _ = (worker.communicate(timeout=PATIENCE)[0] for worker in workers)
    (result,) = json.loads(output[output.index("{") :])["results"]
    return float(8 * LINK_BYTES / result["median_seconds"])


def _on_a_gigabit(round_trip: float) -> float:
    return 100 * _link_rate(GIGABIT, round_trip, tls=False) / GIGABIT


def _without_a_limit(tls: bool) -> float:
    return _link_rate(None, 0, tls) / GIGABIT


def _loads(pids: list[int], work: Callable[[], object]) -> list[float]:
    """The percent of a core that each process uses during `work`."""
    before, start = list(map(nanoseconds_used, pids)), time.monotonic_ns()
    work()
    after, elapsed = list(map(nanoseconds_used, pids)), time.monotonic_ns() - start
    return [100 * (b - a) / elapsed for a, b in zip(before, after, strict=True)]


def _idle_load(workers: int) -> float:
    """Of the busiest daemon, whose replicas are connected and make no call."""

    def rest(group: muster.Group) -> float:
        group.barrier()
        pids = children_of(os.getpid()) if group.rank == 0 else []
        time.sleep(1)
        load = max(_loads(pids, lambda: time.sleep(4)), default=0)
        group.barrier()
        return load

    with muster.LocalCluster([1] * workers) as cluster:
        return cluster.run(rest)[0]


def _neighbours_share() -> float:
    """Four daemons and three replicas wait, over and over, for one that is late."""

    def wait(group: muster.Group) -> None:
        for _ in range(300):
            if group.rank == 0:
                time.sleep(0.005)
            group.barrier()

    with muster.LocalCluster([1] * 4) as cluster, crowd() as busy:
        return statistics.mean(_loads(busy, lambda: cluster.run(wait)))


def _first_result() -> float:
    """The replicas are Python programs, whose start counts too."""
    program = "import muster; print(muster.connect().all_reduce(1), flush=True)"
    command = MUSTER, "run", "--workers=2", "--", sys.executable, "-c", program
    start = time.monotonic()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as job:
        line = job.stdout.readline()
        seconds = time.monotonic() - start
        job.communicate(timeout=PATIENCE)
    if not line.endswith(b" 2\n"):
        sys.exit(f"The first result is wrong: {line!r}")
    return 1000 * seconds


_SHARE = "% of the link", "90 or more", True
PROBES = (
    Probe("128 MiB on a 1 Gbit/s link", partial(_on_a_gigabit, 0), *_SHARE),
    Probe(
        "128 MiB on that link, with a round trip of 2 ms",
        partial(_on_a_gigabit, 0.002),
        *_SHARE,
    ),
    Probe(
        "128 MiB on that link, with a round trip of 20 ms",
        partial(_on_a_gigabit, 0.02),
        *_SHARE,
    ),
    Probe(
        "128 MiB on a link with no limit",
        partial(_without_a_limit, False),
        "Gbit/s",
        needs_root=True,
    ),
    Probe(
        "128 MiB on a link with no limit, with TLS",
        partial(_without_a_limit, True),
        "Gbit/s",
        needs_root=True,
    ),
    Probe("an idle daemon of 2", partial(_idle_load, 2), "% of a core", "under 1"),
    Probe("an idle daemon of 64", partial(_idle_load, 64), "% of a core", "under 0.5"),
    Probe(
        "a busy process on each core, beside 4 workers that wait",
        _neighbours_share,
        "% of its core",
    ),
    Probe(
        "from muster run to a first result in Python", _first_result, "ms", "under 500"
    ),
    Probe(
        "the pause after a kill, with Elastic",
        partial(recovery.pause, "Elastic"),
        "ms",
        "under 200",
    ),
    Probe(
        "the pause after a kill, with torchft",
        partial(recovery.pause, "torchft"),
        "ms",
        needs_root=True,
    ),
    Probe(
        "the pause after a kill, with a restart by torchrun",
        partial(recovery.pause, "torchrun"),
        "ms",
    ),
)


def possible_probes() -> list[Probe]:
    return [probe for probe in PROBES if os.geteuid() == 0 or not probe.needs_root]
