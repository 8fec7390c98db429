"""Runs a test on several ranks, each a process of its own with PyTorch loaded.

    @on_ranks(2)
    def test_a_sum(job):
        job.init()
        dist.all_reduce(torch.tensor(job.rank))

The ranks are forks of one server, so that none waits for `import torch`.
"""

import dataclasses
import importlib
import inspect
import json
import multiprocessing
import os
import signal
import subprocess
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait

import pytest
import torch.distributed as dist
from replicas import MUSTER, PATIENCE
from torch._C import _distributed_c10d

HAS_BACKENDS = "wrapper" not in type(_distributed_c10d.Backend.__init__).__name__
needs_backends = pytest.mark.skipif(
    not HAS_BACKENDS, reason="this PyTorch lets Python define no Backend"
)

_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["muster.torch", "torch._dynamo", __name__])


@dataclasses.dataclass
class Job:
    rank: int
    size: int
    folder: str
    _pipe: object

    @property
    def store(self):
        """The test's own, for ranks to wait for each other without the backend."""
        return dist.FileStore(f"{self.folder}/own")

    def init(self, backend="muster", seconds=PATIENCE, **options):
        dist.init_process_group(
            backend,
            f"file://{self.folder}/store",
            timedelta(seconds=seconds),
            self.size,
            self.rank,
            **options,
        )

    def post(self, event):
        self.store.set(event, "")

    def wait_for(self, event):
        self.store.wait([event], timedelta(seconds=PATIENCE))

    def die(self):
        """Passes, and is killed."""
        self._pipe.send((None, None))
        os.kill(os.getpid(), signal.SIGKILL)


def _own_place():
    report = subprocess.run([MUSTER, "status", "--json"], capture_output=True)
    return next(
        (cluster, worker)
        for cluster in json.loads(report.stdout)["clusters"]
        for worker in cluster["workers"]
        if os.getpid() in [device["pid"] for device in worker.get("devices", ())]
    )


def own_cluster():
    """As `muster status` has it."""
    return _own_place()[0]


def own_worker():
    return _own_place()[1]


def own_daemon():
    """Its process id."""
    return own_worker()["pid"]


def _run_rank(module, name, job, environment, arguments):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    dist.set_debug_level_from_env()
    try:
        function = getattr(importlib.import_module(module), name)
        result = getattr(function, "on_each_rank", function)(job, **arguments)
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException:
        job._pipe.send((f"rank {job.rank}: {traceback.format_exc()}", None))
    else:
        job._pipe.send((None, result))


def run_ranks(function, size, environment=None, may_exit=False, **arguments):
    """What `function(job, **arguments)` returns on each rank. Every rank must pass.

    If ranks `may_exit`, the result of one that does is "exit" and its exit code.
    """
    pipes = [_server.Pipe(duplex=False) for _ in range(size)]
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _server.Process(
                target=_run_rank,
                args=(
                    function.__module__,
                    function.__name__,
                    Job(rank, size, folder, writer),
                    environment or {},
                    arguments,
                ),
            )
            for rank, (_, writer) in enumerate(pipes)
        ]
        try:
            for rank, (_, writer) in zip(ranks, pipes, strict=True):
                rank.start()
                writer.close()
            results = _collect([reader for reader, _ in pipes], ranks, may_exit)
            for rank in ranks:
                rank.join(PATIENCE)
            return results
        finally:
            for rank in ranks:
                if rank.is_alive():
                    rank.kill()
                    rank.join()


def _collect(readers, ranks, may_exit):
    results, deadline = {}, time.monotonic() + 3 * PATIENCE
    while waiting := [reader for reader in readers if reader not in results]:
        ready = wait(waiting, deadline - time.monotonic())
        assert ready, f"ranks {list(map(readers.index, waiting))} have not ended"
        for reader in ready:
            try:
                failure, results[reader] = reader.recv()
            except EOFError:
                rank = readers.index(reader)
                ranks[rank].join()
                results[reader] = code = f"exit {ranks[rank].exitcode}"
                failure = not may_exit and f"rank {rank} has ended with {code}"
            if failure:
                pytest.fail(failure, pytrace=False)
    return [results[reader] for reader in readers]


def on_ranks(size, **environment):
    """Makes a test of a function whose first argument is the Job."""

    def decorate(function):
        def test(**arguments):
            run_ranks(function, size, environment, **arguments)

        _, *parameters = inspect.signature(function).parameters.values()
        test.__signature__ = inspect.Signature(parameters)
        test.on_each_rank = function
        return test

    return decorate
