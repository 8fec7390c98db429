"""Cases for torch.distributed, where PyTorch's NCCL moves the tensors."""

import os
import signal
import time
import warnings
from datetime import timedelta

import muster.torch
import torch
import torch.distributed as dist
from cases import case, fails
from models import training
from muster.torch._checked.delegates import Delegate

PATH = "checked"
KILLED = {1: -signal.SIGKILL}


def count_launches():
    launches, launch = [], Delegate.launch
    Delegate.launch = lambda *args: launches.append(args[1]) or launch(*args)
    return launches


def connected(job, seconds=40):
    """A group whose delegate has made its connections."""
    job.init()
    group = dist.new_group()
    dist.all_reduce(job.tensor([1.0]), group=group)
    job.synchronize()
    dist.barrier(group)
    group.set_timeout(timedelta(seconds=seconds))
    return group


def results_of(job, group, is_async):
    generator, tensors = torch.Generator().manual_seed(job.rank), []

    def new(*shape, dtype=torch.float32):
        tensors.append(
            job.tensor(torch.randint(9, shape, generator=generator), dtype=dtype)
        )
        return tensors[-1]

    calls = [
        (dist.all_reduce, new(1 << 20)),
        (dist.all_reduce, new(5, dtype=torch.bfloat16), dist.ReduceOp.MAX),
        (dist.broadcast, new(3, 4, dtype=torch.int64), 1),
        (dist.all_gather, [new(7), new(7)], new(7)),
        (dist.all_gather_into_tensor, new(6, 2), new(3, 2)),
        (dist.reduce_scatter_tensor, new(3), new(6)),
        (dist.scatter, new(2), [new(2), new(2)] if job.rank == 0 else None, 0),
        (dist.gather, new(2), [new(2), new(2)] if job.rank == 1 else None, 1),
        (
            dist.all_to_all_single,
            new(2 + 2 * job.rank),
            new(3),
            [1 + job.rank] * 2,
            [1, 2],
        ),
    ]
    for work in [call(*args, group=group, async_op=is_async) for call, *args in calls]:
        work and work.wait()
    # Both send first, and more than any buffer holds.
    batch = [
        dist.P2POp(call, new(1 << 22), 1 - job.rank, group)
        for call in (dist.isend, dist.irecv)
    ]
    for work in dist.batch_isend_irecv(batch):
        work.wait()
    (dist.recv if job.rank else dist.send)(new(9), 1 - job.rank, group)
    return tensors


@case(PATH)
def every_call_gives_the_bits_of_the_plain_backend(job):
    job.init()
    launches, plain = count_launches(), dist.new_group(backend=job.machine.plain)
    for is_async in (False, True):
        ours, theirs = (results_of(job, group, is_async) for group in (None, plain))
        assert all(map(torch.equal, ours, theirs))
    assert sum(map(len, launches)) == 24, "some calls went through the host"


@case(PATH)
def strided_tensors_and_dtypes_that_the_delegate_lacks(job):
    job.init(**({"device_id": job.device} if job.machine.gpus else {}))
    x = job.tensor([[1.0, 2.0], [3.0, 4.0]])
    dist.all_reduce(x.T if job.rank else x, async_op=True).wait()
    assert x.tolist() == [[2, 5], [5, 8]]
    y = job.tensor([1 << job.rank], dtype=torch.int16)
    dist.all_reduce(y, dist.ReduceOp.BOR)
    assert y.item() == 3


@case(PATH)
def ddp_and_fsdp2_train_as_on_the_plain_backend(job):
    job.init()
    groups = dist.new_group(), dist.new_group(backend=job.machine.plain)
    for kind in ("DDP", "FSDP2"):
        steps = [training(job, kind, group, 1024, 16) for group in groups]
        ours, theirs = (torch.stack([step() for _ in range(5)]) for step in steps)
        torch.testing.assert_close(ours, theirs)
        assert ours[-1] < ours[0]


@case(PATH, needs_gpu=True)
def the_host_waits_for_no_kernel_and_streams_stay_in_order(job):
    group, x = connected(job), job.tensor([0.0])
    first, second = torch.cuda.Stream(), torch.cuda.Stream()
    for _ in range(2):  # The first time, loading the kernels waits for the GPU.
        x.zero_()
        job.synchronize()
        with torch.cuda.stream(first):
            job.keep_stream_busy(1)
            dist.all_reduce(x.add_(1), group=group)
            future = dist.all_reduce(x, group=group, async_op=True).get_future()
        with torch.cuda.stream(second):
            y = future.then(lambda done: done.value()[0] + 1).wait() * 2
            has_waited = first.query()
            assert y.item() == 10
    assert not has_waited


@case(PATH, needs_gpu=True)
def a_graph_replays_its_calls(job):
    group, x = connected(job), job.tensor([1.0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(x, group=group)
        dist.all_reduce(x, group=group, async_op=True).wait()
    for _ in range(3):
        graph.replay()
    assert x.item() == 64
    del graph  # NCCL keeps a communicator for as long as a graph uses it.


@case(PATH)
def a_blocking_mismatch_touches_nothing(job):
    group, x = connected(job), job.tensor([1.0] * (2 + job.rank))
    with fails(muster.Mismatch, [1], "Shape mismatch"):
        dist.all_reduce(x, group=group)
    dist.all_reduce(x[:2], group=group)
    assert x.tolist()[:2] == [2, 2]


@case(PATH)
def an_asynchronous_mismatch_aborts_the_delegate(job):
    group, x = connected(job), job.tensor([1.0]).repeat(1 + job.rank * (1 << 20))
    with fails(muster.Mismatch, [1], "Shape mismatch.*the group is broken"):
        dist.all_reduce(x, group=group, async_op=True).wait()
    dist.destroy_process_group(group)
    job.synchronize()
    dist.all_reduce(y := job.tensor([1.0]))
    assert y.item() == 2


@case(PATH)
def a_timeout_names_the_absent_rank(job):
    group = connected(job, seconds=2)
    if job.rank == 1:
        return job.wait_for("told")
    with fails(muster.Timeout, [1], "has not made the call"):
        dist.all_reduce(job.tensor([1.0]), group=group, async_op=True).wait()
    job.post("told")
    job.synchronize()


@case(PATH)
def a_timeout_names_the_rank_that_never_launched(job):
    group, launch = connected(job, seconds=2), Delegate.launch
    if job.rank == 1:
        # It stays away until its own calls have had their last chance to finish.
        Delegate.launch = lambda *args: (
            job.wait_for("told") or time.sleep(1) or launch(*args)
        )
    with fails(muster.Timeout, [1], "has not launched it"), muster.torch.recoverable():
        dist.all_reduce(job.tensor([1.0]), group=group)
    job.post("told")


def lose_rank_1_in_a_call(job, group):
    if job.rank == 1:
        Delegate.launch = lambda *_: time.sleep(0.5) or job.die()
    dist.all_reduce(x := job.tensor([1.0]), group=group)
    return x.item()


@case(PATH, exit_codes=KILLED)
def a_death_raises_in_a_recoverable_block(job):
    group = connected(job)
    with fails(muster.PeerLost, [1], "died during"), muster.torch.recoverable():
        lose_rank_1_in_a_call(job, group)
    dist.destroy_process_group()
    assert job.tensor([1.0]).sum().item() == 1


@case(PATH, needs_gpu=True, exit_codes={0: 1, **KILLED}, says="died during all_reduce")
def a_death_ends_a_rank_that_has_used_the_result(job):
    lose_rank_1_in_a_call(job, connected(job))


@case(PATH, needs_gpu=True)
def ranks_that_share_a_gpu_take_the_host_path(job):
    for name in ("NCCL_HOSTID", "NCCL_MULTI_RANK_GPU_ENABLE"):
        os.environ.pop(name, None)
    job.init()
    launches, x = count_launches(), torch.ones(1, device="cuda:0")
    with warnings.catch_warnings(record=True) as shown:
        for _ in range(2):
            dist.all_reduce(x)
    assert x.item() == 4 and not launches
    assert sum("share a GPU" in str(each.message) for each in shown) == 1
