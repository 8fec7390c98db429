"""Cases for the SDK, where the daemons' own NCCL moves the tensors."""

import signal

import muster
import torch
from cases import case, fails

PATH = "daemon"


@case(PATH, has_cluster=True)
def reductions_and_ragged_gathers(job, options):
    with muster.connect(**options[job.rank]) as group:
        for dtype in (torch.float32, torch.bfloat16, torch.int64, torch.int16):
            x = job.tensor(torch.arange(1 << 20) % 50 + job.rank, dtype=dtype)
            assert torch.equal(group.all_reduce(x), 2 * (x - job.rank) + 1)
        whole = group.all_gather(job.tensor([[job.rank]] * (1 + job.rank)))
        assert whole.device == job.device and whole.tolist() == [[0], [1], [1]]
        own = group.empty(1000, torch.float32).fill_(job.rank + 1)
        assert group.all_reduce(own, out=own).unique().tolist() == [3]
        if job.rank == 0:
            group.send(job.tensor([7, 8]), 1)
        else:
            assert group.recv(0, out=job.tensor([0, 0])).tolist() == [7, 8]


@case(PATH, needs_gpu=True, has_cluster=True)
def a_call_follows_its_stream_and_its_tensors_may_be_freed(job, options):
    with muster.connect(**options[job.rank]) as group:
        for step in range(10):
            with torch.cuda.stream(torch.cuda.Stream()):
                x = torch.zeros(1 << 22, device=job.device)
                job.keep_stream_busy(0.05)
                group.all_reduce(x.add_(step), out=x)
            assert x.unique().tolist() == [2 * step]
            del x
            torch.cuda.empty_cache()


@case(PATH, has_cluster=True, exit_codes={1: -signal.SIGKILL})
def a_mismatch_and_a_death_are_named(job, options):
    with muster.connect(**options[job.rank]) as group:
        with fails(muster.Mismatch, [1], "Shape mismatch"):
            group.all_reduce(job.tensor([1.0] * (1 + job.rank)))
        x = torch.ones(1 << 24, device=job.device)
        group.all_reduce(x, out=x)
        with fails(muster.PeerLost, [1], "died"):
            while True:
                call = group.all_reduce(x, out=x, async_op=True)
                if job.rank == 1:
                    job.die()
                call.result()
        group.reform(min_size=1)
        assert group.all_reduce(job.tensor([5.0])).item() == 5
