"""Runs a function on several ranks, each a process of its own."""

import dataclasses
import multiprocessing
import os
import signal
import tempfile
import time
import traceback
from datetime import timedelta
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

# Ranks are forks of a server that has imported PyTorch, and has started no driver.
_server = multiprocessing.get_context("forkserver")
_server.set_forkserver_preload(["muster.torch", "torch._dynamo", __name__])


@dataclasses.dataclass(frozen=True)
class Machine:
    """With no GPUs, Gloo on the CPU takes the place of NCCL."""

    gpus: int
    nccl_version: tuple[int, ...] = ()

    @property
    def plain(self):
        return "nccl" if self.gpus else "gloo"

    def environment_of(self, rank, size):
        """What lets NCCL join ranks that have to share a GPU."""
        if not self.gpus:
            return {"MUSTER_TORCH_DELEGATE": "cpu:gloo"}
        if size <= self.gpus:
            return {}
        if self.nccl_version >= (2, 30):
            return {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_MAX_CTAS": "2"}
        return {
            "NCCL_HOSTID": f"host-{rank}",
            "NCCL_NET": "Socket",
            "NCCL_P2P_DISABLE": "1",
            "NCCL_SHM_DISABLE": "1",
        }


@dataclasses.dataclass
class Job:
    rank: int
    size: int
    machine: Machine
    folder: str

    @property
    def device(self):
        gpus = self.machine.gpus
        return torch.device("cuda", self.rank % gpus) if gpus else torch.device("cpu")

    def init(self, backend="muster", **options):
        store, timeout = f"file://{self.folder}/store", timedelta(seconds=40)
        dist.init_process_group(
            backend, store, timeout, self.size, self.rank, **options
        )

    def tensor(self, values, **options):
        return torch.as_tensor(values, device=self.device, **options)

    def synchronize(self):
        if self.machine.gpus:
            torch.cuda.synchronize()

    def keep_stream_busy(self, seconds):
        """For at least about that long, at any clock rate up to 2 GHz."""
        torch.cuda._sleep(int(seconds * 2e9))

    def post(self, event):
        Path(self.folder, event).touch()

    def wait_for(self, event):
        while not Path(self.folder, event).exists():
            time.sleep(0.005)

    def die(self):
        os.kill(os.getpid(), signal.SIGKILL)


@dataclasses.dataclass
class Ending:
    """Of a rank: what its function returned or raised, or else its exit code."""

    result: object = None
    failure: str = ""
    exit_code: int | None = None
    output: str = ""


def _run_rank(function, job, pipe, arguments):
    log = os.open(f"{job.folder}/output-{job.rank}", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1), os.dup2(log, 2)
    os.environ.update(GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    os.environ.update(job.machine.environment_of(job.rank, job.size))
    try:
        if job.machine.gpus:
            torch.cuda.set_device(job.device)
        result = function(job, **arguments)
        if dist.is_initialized():
            dist.destroy_process_group()
    except BaseException:
        pipe.send(Ending(failure=traceback.format_exc()))
    else:
        pipe.send(Ending(result))


def run_ranks(function, size, machine, limit, **arguments):
    """Returns each rank's Ending. Those that take more than `limit` s are killed."""
    pipes = [_server.Pipe(duplex=False) for _ in range(size)]
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _server.Process(
                target=_run_rank,
                args=(function, Job(rank, size, machine, folder), writer, arguments),
            )
            for rank, (_, writer) in enumerate(pipes)
        ]
        try:
            for rank, (_, writer) in zip(ranks, pipes, strict=True):
                rank.start()
                writer.close()
            deadline = time.monotonic() + limit
            endings = [
                _ending_of(rank, reader, deadline)
                for rank, (reader, _) in zip(ranks, pipes, strict=True)
            ]
        finally:
            for rank in filter(lambda rank: rank.pid, ranks):
                rank.join(1)
                rank.kill()
                rank.join()
        for rank, ending in enumerate(endings):
            output = Path(folder, f"output-{rank}")
            ending.output = (
                output.read_text(errors="replace") if output.exists() else ""
            )
        return endings


def _ending_of(rank, reader, deadline):
    if not wait([reader], max(deadline - time.monotonic(), 0)):
        return Ending(failure="It has not ended in time.")
    try:
        return reader.recv()
    except EOFError:
        rank.join()
        return Ending(exit_code=rank.exitcode)
