"""The order of checks, launches and releases, on a double of NCCL's backend."""

import os
import threading
import time
import warnings
from datetime import timedelta

import pytest
from replicas import fails

torch = pytest.importorskip("torch")

import muster.torch  # noqa: E402
import strict_backend as strict  # noqa: E402
import torch.distributed as dist  # noqa: E402
from muster.torch._checked import nccl, placement  # noqa: E402
from strict_backend import DELEGATE, init, launches  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402
from torch_ranks import on_ranks  # noqa: E402


@on_ranks(3, **DELEGATE)
def test_a_blocking_call_is_checked_and_then_launched(job):
    init(job)
    x = torch.ones(2 if job.rank == 1 else 3)
    strict.note("begins")
    with fails(muster.Mismatch, [1], "Shape mismatch in all_reduce #1"):
        dist.all_reduce(x)
    assert launches(job.rank) == [] and strict.read(x)[0] == 1

    strict.hold()
    x = torch.tensor([job.rank + 1.0])
    dist.all_reduce(x)  # The host waits for no kernel.
    assert launches(job.rank) == ["allreduce"] and x.item() == job.rank + 1
    strict.resume()
    assert strict.read(x) == [6]
    dist.destroy_process_group()
    assert strict.events("shutdown", job.rank) and not strict.events("abort")


@on_ranks(2, **DELEGATE)
def test_other_calls_are_launched_at_once_and_released_when_agreed(job):
    init(job)
    x, y, z = (torch.tensor([job.rank + n]) for n in (1.0, 10.0, 100.0))
    if job.rank == 1:
        job.wait_for("launched")
    works = [
        dist.all_reduce(x, async_op=True),
        (dist.irecv if job.rank else dist.isend)(y, 1 - job.rank),
        dist.broadcast(z, 1, async_op=True),
    ]
    assert launches(job.rank) == ["allreduce", ("send", "recv")[job.rank], "broadcast"]
    future = works[2].get_future()
    if job.rank == 0:
        with pytest.raises(muster.Error, match="timed out"):
            works[0].wait(timedelta(seconds=0.2))
        assert not future.done() and not any(work.is_completed() for work in works)
        assert not strict.events("release")
        job.post("launched")
    assert future.wait()[0].data_ptr() == z.data_ptr()
    for work in works:
        work.wait()
    assert strict.read(x) + strict.read(y) + strict.read(z) == [3, 10, 101]


@pytest.mark.parametrize("blocks", [(), (0,), (1,)])
@on_ranks(3, **DELEGATE)
def test_a_mismatch_after_a_launch_releases_nothing_and_aborts(job, blocks):
    init(job)
    x = torch.ones(2 if job.rank == 1 else 3)
    with fails(muster.Mismatch, [1], "(?s)Shape mismatch.*the group is broken"):
        if job.rank in blocks:
            dist.all_reduce(x)
        else:
            work = dist.all_reduce(x, async_op=True)
            future, later = work.get_future(), dist.all_reduce(x[:1], async_op=True)
            work.wait()
    if job.rank not in blocks:
        with pytest.raises(RuntimeError, match="Shape mismatch"):
            future.wait()
        with fails(muster.Mismatch, [1], "Shape mismatch"):
            later.wait()
    with fails(muster.Mismatch, [1], "Shape mismatch"):
        dist.all_reduce(torch.ones(1))
    strict.await_event("abort", job.rank)
    assert not strict.events("release")


@on_ranks(2, **DELEGATE)
def test_tags_must_agree_where_the_delegate_pairs_by_order(job):
    init(job)
    call = dist.irecv if job.rank else dist.isend
    tags = (2, 1) if job.rank else (1, 2)
    works = [call(torch.ones(1), 1 - job.rank, tag=tag) for tag in tags]
    with pytest.raises(muster.Mismatch, match=r"(?s)tag 1.*tag 2"):
        works[0].wait()


@on_ranks(3, **DELEGATE)
def test_a_batch_is_one_launch(job):
    init(job)
    sent = torch.tensor([float(job.rank)])
    received, own = torch.zeros(1), torch.zeros(1)
    operations = [
        dist.P2POp(dist.isend, sent, (job.rank + 1) % 3),
        dist.P2POp(dist.irecv, received, (job.rank - 1) % 3),
        dist.P2POp(dist.isend, sent, job.rank),
        dist.P2POp(dist.irecv, own, job.rank),
    ]
    for work in dist.batch_isend_irecv(operations):
        work.wait()
    assert strict.read(received) + strict.read(own) == [(job.rank - 1) % 3, job.rank]
    assert launches(job.rank) == ["batch"]


@on_ranks(2, **DELEGATE)
def test_the_delegate_gets_the_programs_options(job):
    init(job, pg_options=(options := {"priority": "high"}))
    assert strict.backends()[0].given_options == options


@pytest.mark.skipif(not dist.is_nccl_available(), reason="this PyTorch has no NCCL")
@on_ranks(
    2, MUSTER_TORCH_DELEGATE="cpu:nccl-strict", TORCH_NCCL_ASYNC_ERROR_HANDLING="1"
)
def test_what_is_particular_to_nccl(job):
    nccl._connects_when_made = lambda: False  # A CPU cannot be bound.
    init(job, pg_options=dist.ProcessGroupNCCL.Options(is_high_priority_stream=True))
    (backend,) = strict.backends()
    assert backend.given_options.is_high_priority_stream
    assert backend.environment["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "0"
    assert os.environ["TORCH_NCCL_ASYNC_ERROR_HANDLING"] == "1"

    x, bits = torch.ones(1), torch.tensor([1 + job.rank])
    with muster.torch.recoverable():
        dist.all_reduce(x)
        dist.all_reduce(bits, dist.ReduceOp.BOR)
    assert (x.item(), bits.item(), launches(job.rank)) == (2, 3, ["allreduce"])

    strict.kernel_error = RuntimeError()
    with pytest.raises(muster.Aborted, match="COMM_ERROR"), muster.torch.recoverable():
        dist.all_reduce(x, async_op=True).get_future().wait()


@on_ranks(2, **DELEGATE)
def test_a_program_that_counts_on_returning_sooner_is_told_so(job):
    init(job, seconds=2)
    if job.rank == 1:
        return job.wait_for("returned")
    with fails(muster.Timeout, [1], "(?s)has not made the call.*Under plain NCCL"):
        dist.all_reduce(torch.ones(1))
    job.post("returned")


@on_ranks(2, **DELEGATE)
def test_a_comm_hooks_callbacks_run_in_program_order(job):
    init(job)
    threads = set()

    def hook(_, bucket):
        def again(future):
            threads.add(threading.get_ident())
            strict.read(bucket.buffer())
            return future.value()[0]

        time.sleep(0.1 * job.rank)
        return dist.all_reduce(bucket.buffer(), async_op=True).get_future().then(again)

    model = nn.Linear(1, 1, bias=False)
    # The double orders no reader after its kernels, and DDP reads its first results.
    ddp = DistributedDataParallel(model, init_sync=False)
    ddp.register_comm_hook(None, hook)
    ddp(torch.full((1, 1), job.rank + 1.0)).sum().backward()
    assert model.weight.grad.item() == 3
    assert threads == {threading.get_ident()}


@pytest.mark.parametrize("gpus", ["abc", "aba"])
@on_ranks(3, **DELEGATE)
def test_ranks_that_share_a_gpu_take_the_host_path(job, gpus):
    placement.identity_of = lambda _: gpus[job.rank]
    with warnings.catch_warnings(record=True) as shown:
        init(job)
        x, y = torch.tensor([float(job.rank)]), torch.zeros(1)
        calls = [
            (dist.isend, x, (job.rank + 1) % 3),
            (dist.irecv, y, (job.rank - 1) % 3),
        ]
        for work in [call(*args) for call, *args in calls[:: 1 if job.rank else -1]]:
            work.wait()
        strict.note("exchanged", strict.read(y))
        for _ in range(2):
            dist.all_reduce(x)
    assert strict.read(x) + strict.read(y) == [9, (job.rank - 1) % 3]
    is_shared = gpus == "aba"
    assert ("allreduce" in launches(job.rank)) != is_shared
    assert [str(each.message)[:25] for each in shown] == is_shared * [
        "Ranks 0 and 2 share a GPU"
    ]


@on_ranks(2, **DELEGATE)
def test_calls_on_a_strided_tensor_take_their_turns(job):
    init(job)
    # As a stream would, the copies come after the kernels.
    strict.after_release = strict.read
    x = torch.ones(2, 3, 2, 2).to(memory_format=torch.channels_last)
    works = [dist.all_reduce(x.permute(0, 2, 3, 1), async_op=True)]
    works += [dist.all_reduce(x, async_op=True) for _ in range(2)]
    works[-1].wait()
    assert x.unique().tolist() == [8]


@on_ranks(2, **DELEGATE)
def test_a_futures_callbacks_come_before_later_collectives(job):
    init(job)
    first, inner, later = (torch.tensor([value]) for value in (1.0, 10.0, 1000.0))
    if job.rank == 1:
        job.wait_for("attached")
    future = dist.all_reduce(first, async_op=True).get_future()
    if job.rank == 1:
        future.wait()
    future.then(lambda _: dist.all_reduce(inner))
    job.post("attached")
    dist.all_reduce(later)
    assert strict.read(inner) + strict.read(later) == [20, 2000]


@on_ranks(1, **DELEGATE)
def test_a_bad_receive_from_its_own_rank_breaks_the_group(job):
    init(job)
    operations = [dist.P2POp(dist.irecv, torch.ones(1).expand(2), 0)]
    with pytest.raises(muster.Aborted, match="overlaps itself"):
        dist.batch_isend_irecv(operations)[0].wait()
