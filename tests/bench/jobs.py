"""Starts a job's processes on loopback, each library in its own way."""

import contextlib
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from targets import Case, Job

PATIENCE = 600
# A command, and the variables that it adds.
Launch = tuple[list[str], dict[str, str]]


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(server).getsockname()[1] for server in servers]


def _launches(job: Job, replica: list[str]) -> list[Launch]:
    size = job.workers * job.devices
    if job.library == "muster":
        layout = [f"--workers={job.workers}", f"--devices={job.devices}"]
        return [([sys.executable, "-m", "muster", "run", *layout, "--", *replica], {})]
    if job.library.startswith("MPI"):
        mpirun = [
            f"{sys.base_prefix}/bin/mpirun",
            "-n",
            str(size),
            "--allow-run-as-root",
            "--use-hwthread-cpus",
        ]
        transport = "self,tcp" if job.library.endswith("TCP") else "self,sm"
        settings = {"pml": "ob1", "btl": transport, "btl_tcp_if_include": "lo"}
        return [(mpirun + replica, {f"OMPI_MCA_{k}": v for k, v in settings.items()})]
    ports = _free_ports(size)
    if job.library == "TensorFlow":
        cluster = {"worker": [f"127.0.0.1:{port}" for port in ports]}
        configs = [
            {"cluster": cluster, "task": {"type": "worker", "index": rank}}
            for rank in range(size)
        ]
        return [(replica, {"TF_CONFIG": json.dumps(config)}) for config in configs]
    # What torchrun would set.
    variables = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(ports[0]),
        "WORLD_SIZE": str(size),
        "OMP_NUM_THREADS": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    return [(replica, variables | {"RANK": str(rank)}) for rank in range(size)]


def _run(launches: list[Launch], log: Path) -> bool:
    """Whether all succeed. The first failure ends the rest, as peers would hang."""
    inherited = os.environ | {"no_grpc_proxy": "127.0.0.1"}
    with log.open("w") as output:
        processes = [
            subprocess.Popen(
                command,
                env=inherited | added,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
            for command, added in launches
        ]
    deadline = time.monotonic() + PATIENCE
    try:
        while time.monotonic() < deadline:
            statuses = [process.poll() for process in processes]
            if any(statuses) or None not in statuses:
                return not any(statuses)
            time.sleep(0.25)
        return False
    finally:
        for process in processes:
            process.terminate()
            process.wait()


def measure(job: Job, cases: list[Case], seconds: float) -> tuple[str, list[float]]:
    """The library's version, and each case's median of the slowest rank's times."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        plan = {"library": job.library, "cases": cases, "seconds": seconds}
        (folder / "job.json").write_text(json.dumps(plan))
        replica = [
            sys.executable,
            "-B",
            str(Path(__file__).with_name("replica.py")),
            name,
        ]
        if not _run(_launches(job, replica), folder / "log"):
            sys.exit(
                f"{job} failed or ran out of time:\n{(folder / 'log').read_text()}"
            )
        ranks = range(job.workers * job.devices)
        reports = [json.loads((folder / f"{rank}.json").read_text()) for rank in ranks]
    by_case = zip(*(report["times"] for report in reports), strict=True)
    medians = [statistics.median(map(max, *by_rank)) for by_rank in by_case]
    return reports[0]["version"], medians
