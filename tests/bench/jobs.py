"""Starts a job's processes on loopback, and has them time calls on demand."""

import contextlib
import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, NoReturn, Self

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
    if job.runs.startswith("muster") and (
        job.runs != "muster.torch" or job.workers > 1
    ):
        layout = [f"--workers={job.workers}", f"--devices={job.devices}"]
        run = [sys.executable, "-m", "muster", "run", *layout, "--", *replica]
        return [(run, {"OMP_NUM_THREADS": "1"})]
    if job.runs.startswith("MPI"):
        mpirun = [
            f"{sys.base_prefix}/bin/mpirun",
            "-n",
            str(size),
            "--allow-run-as-root",
            "--use-hwthread-cpus",
            "--oversubscribe",
        ]
        transport = "self,tcp" if job.runs.endswith("TCP") else "self,sm"
        settings = {"pml": "ob1", "btl": transport, "btl_tcp_if_include": "lo"}
        return [(mpirun + replica, {f"OMPI_MCA_{k}": v for k, v in settings.items()})]
    ports = _free_ports(size)
    if job.runs == "TensorFlow":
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
    if job.runs.endswith("DETAIL"):
        variables["TORCH_DISTRIBUTED_DEBUG"] = "DETAIL"
    if job.runs == "DeepSpeed":  # It compiles its kernels with the ninja there.
        variables["PATH"] = f"{sys.base_prefix}/bin:{os.environ['PATH']}"
        variables["LOCAL_SIZE"] = str(size)
    return [(replica, variables | {"RANK": str(rank)}) for rank in range(size)]


def _start(
    stack: contextlib.ExitStack, command: list[str], **options: Any
) -> subprocess.Popen[bytes]:
    process = subprocess.Popen(command, stdin=subprocess.DEVNULL, **options)
    stack.callback(process.wait)
    stack.callback(process.terminate)
    return process


@contextlib.contextmanager
def crowd() -> Iterator[list[int]]:
    """A busy process for each core, which ends with this one. Gives their ids."""
    program = f"import os\nprint(flush=True)\nwhile os.getppid() == {os.getpid()}: pass"
    with contextlib.ExitStack() as stack:
        processes = [
            _start(stack, [sys.executable, "-Sc", program], stdout=subprocess.PIPE)
            for _ in os.sched_getaffinity(0)
        ]
        for process in processes:
            stack.enter_context(process.stdout).readline()
        yield [process.pid for process in processes]


class RunningJob:
    """Its ranks sleep between turns, so that several jobs can be up at once."""

    def __init__(self, job: Job) -> None:
        self._job = job
        self._stack = contextlib.ExitStack()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._ranks: list[Connection] = []
        self.version = ""

    def __enter__(self) -> Self:
        with self._stack:
            folder = Path(self._stack.enter_context(tempfile.TemporaryDirectory()))
            self._log = folder / "log"
            self._launch(str(folder / "socket"))
            self.version = self._hear()[0]
            self._stack = self._stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._stack.close()

    def time(self, case: Case, seconds: float) -> list[float]:
        """The slowest rank's time in each call. The case stays ready for more."""
        self._say((case, seconds))
        return [max(times) for times in zip(*self._hear(), strict=True)]

    def forget(self) -> None:
        """Frees the tensors of all cases so far."""
        self._say(None)
        self._hear()

    def _launch(self, address: str) -> None:
        script = str(Path(__file__).with_name("replica.py"))
        replica = [sys.executable, "-B", script, self._job.runs, address]
        inherited = os.environ | {"no_grpc_proxy": "127.0.0.1"}
        deadline = time.monotonic() + PATIENCE
        with (
            socket.create_server(address, family=socket.AF_UNIX) as server,
            self._log.open("w") as log,
        ):
            self._processes = [
                _start(
                    self._stack, command, env=inherited | added, stdout=log, stderr=log
                )
                for command, added in _launches(self._job, replica)
            ]
            while len(self._ranks) < self._job.workers * self._job.devices:
                self._await([server], deadline)
                rank = Connection(server.accept()[0].detach())
                self._ranks.append(self._stack.enter_context(rank))

    def _say(self, order: object) -> None:
        for rank in self._ranks:
            rank.send(order)

    def _hear(self) -> list[Any]:
        """An answer from each rank, in the order in which they come."""
        answers, silent = [], list(self._ranks)
        deadline = time.monotonic() + PATIENCE
        while silent:
            for rank in self._await(silent, deadline):
                silent.remove(rank)
                try:
                    answers.append(rank.recv())
                except (EOFError, ConnectionError):
                    self._fail("failed")
        return answers

    def _await(self, files: list[Any], deadline: float) -> list[Any]:
        """It watches the processes too, as peers hang when one of them has ended."""
        while not (ready := wait(files, timeout=1)):
            if any(process.poll() is not None for process in self._processes):
                self._fail("failed")
            if time.monotonic() > deadline:
                self._fail("ran out of time")
        return ready

    def _fail(self, how: str) -> NoReturn:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._processes[0].wait(timeout=2)  # A launcher may have more to say.
        sys.exit(f"{self._job} {how}:\n{self._log.read_text()}")
