"""What a PyTorch program hears of calls that fail, whether it waits or not."""

import sys
import threading
import warnings
from datetime import timedelta

import pytest
from replicas import MUSTER, fails, output_of, started

torch = pytest.importorskip("torch")

import muster.torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402
from torch_ranks import on_ranks  # noqa: E402


def start_mismatch(job, group=None):
    x = torch.ones(2 if job.rank == 1 else 3)
    return dist.all_reduce(x, group=group, async_op=True)


@on_ranks(3)
def test_errors_are_pytorchs_too(job):
    job.init()
    with pytest.raises(dist.DistError) as raised:
        dist.all_reduce(torch.ones(2 if job.rank == 1 else 3))
    assert isinstance(raised.value, muster.Mismatch) and raised.value.ranks == [1]
    dist.barrier()  # It has been heard.


@on_ranks(3)
def test_a_barrier_raises_the_first_error_that_nobody_waited_for(job):
    job.init()
    start_mismatch(job)
    dist.broadcast(torch.ones(1), job.rank, async_op=True)
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    with fails(muster.Mismatch, [1], "(?s)Shape mismatch.*nobody waited for"):
        dist.barrier()
    dist.barrier()


@on_ranks(3)
def test_polling_raises_the_error(job):
    job.init()
    work = start_mismatch(job)
    with fails(muster.Mismatch, [1], "Shape mismatch"):
        while not work.is_completed():
            pass

    x = torch.ones(1)
    work = dist.all_reduce(x, async_op=True)
    while not work.is_completed():
        pass
    assert x.item() == 3 and work.result()[0].item() == 3


@pytest.mark.parametrize("with_future", [False, True])
@on_ranks(3)
def test_the_end_of_a_group_reports_an_error_that_nobody_heard(job, with_future):
    job.init()
    group = dist.new_group()
    work = start_mismatch(job, group)
    if with_future:
        work.get_future()
    with warnings.catch_warnings(record=True) as shown:
        warnings.simplefilter("error")
        dist.destroy_process_group(group)
    (warning,) = shown
    assert "nobody waited for" in str(warning.message)
    assert "Shape mismatch" in str(warning.message)


def test_an_exit_reports_an_error_that_nobody_heard():
    program = """
import muster.torch, torch, torch.distributed as dist
dist.init_process_group("muster")
if dist.get_rank() == 0:
    dist.isend(torch.ones(2), 1)
else:
    dist.irecv(torch.ones(3), 0)
for _ in range(2):  # Behind the first pair, so that that has ended.
    (dist.recv if dist.get_rank() else dist.send)(torch.ones(1), 1 - dist.get_rank())
"""
    with started(
        MUSTER, "run", "--devices=2", "--", sys.executable, "-c", program
    ) as job:
        output = "".join(job.communicate(timeout=300))
    assert job.returncode == 0, output
    assert output.count("nobody waited for has failed") == 2, output


def test_an_exit_finishes_collectives_after_the_programs_own_hooks():
    program = """
import atexit, os, torch, torch.distributed as dist
x = torch.full((1_000_000,), int(os.environ["RANK"]) + 7)

@atexit.register
def last_words():
    dist.barrier()
    work = dist.broadcast(x, 0, async_op=True)
    if dist.get_rank() == 1:
        work.wait()
        print(x.unique().tolist())

import muster.torch
dist.init_process_group("muster")
"""
    command = MUSTER, "run", "--workers=2", "--", sys.executable, "-c", program
    assert "[7]" in output_of(*command)


@on_ranks(2)
def test_an_open_receive_fails_neither_the_last_barrier_nor_the_end(job):
    job.init()
    with warnings.catch_warnings(record=True) as shown:
        for _ in range(20):
            group = dist.new_group()
            if job.rank == 0:
                dist.irecv(torch.zeros(1), 1, group)
            dist.barrier(group)
            dist.destroy_process_group(group)
    assert not shown


@on_ranks(2)
def test_the_programs_callbacks_hold_up_no_wait(job):
    job.init()
    may_return = threading.Event()
    if job.rank == 1:
        job.wait_for("started")
    work = dist.all_reduce(torch.ones(1), async_op=True)
    future = work.get_future()
    if job.rank == 0:
        later = future.then(lambda _: may_return.wait(100))
        job.post("started")
    work.wait()
    assert work.is_completed() and future.done() and future.value()[0].item() == 2
    may_return.set()
    assert job.rank == 1 or later.wait()


@on_ranks(2)
def test_a_wait_may_time_out_and_the_call_goes_on(job):
    job.init()
    x = torch.ones(1)
    if job.rank == 1:
        job.wait_for("timed out")
    work = dist.all_reduce(x, async_op=True)
    if job.rank == 0:
        with pytest.raises(dist.DistError, match="timed out"):
            work.wait(timedelta(seconds=0.05))
        job.post("timed out")
    work.wait()
    assert x.item() == 2


@on_ranks(3)
def test_a_lost_rank_surfaces_in_the_backward_pass(job):
    job.init()
    model = DistributedDataParallel(nn.Linear(2, 2))
    loss = model(torch.ones(1, 2)).sum()
    dist.barrier()
    if job.rank == 2:
        job.wait_for("0"), job.wait_for("1")
        job.die()
    job.post(str(job.rank))
    with pytest.raises(RuntimeError, match=r"Peer lost.* rank 2 \(.* died"):
        loss.backward()


@on_ranks(3)
def test_a_process_group_refuses_to_outlive_its_ranks(job):
    job.init()
    pair, reversed_pair = dist.new_group([0, 1]), None
    if "sort_ranks" in dist.new_group.__wrapped__.__code__.co_varnames:
        reversed_pair = dist.new_group([1, 0], sort_ranks=False)
    model = DistributedDataParallel(nn.Linear(2, 2))
    loss = model(torch.ones(1, 2)).sum()
    if job.rank == 2:
        job.wait_for("0"), job.wait_for("1")
        job.die()
    job.post(str(job.rank))
    with pytest.raises(muster.PeerLost):
        dist.barrier()
    group = muster.torch.group_of()
    group.reform(min_size=2)

    for call in (
        loss.backward,
        dist.barrier,
        lambda: dist.all_reduce(torch.ones(1), async_op=True),
        lambda: dist.all_reduce(torch.ones(1), group=pair),
        lambda: dist.all_reduce(torch.ones(1), group=reversed_pair),
        lambda: dist.send(torch.ones(1), 1 - job.rank),
        lambda: dist.new_group([0, 1]),
    ):
        with pytest.raises(RuntimeError, match=f"of 3 into rank {job.rank} of 2"):
            call()
    assert group.all_reduce(1) == 2


@on_ranks(2)
def test_a_reform_that_keeps_the_ranks_mends_a_process_group(job):
    job.init()
    group, x = muster.torch.group_of(), torch.ones(1)
    if job.rank == 0:
        group.abort("a test")
    with pytest.raises(muster.Aborted):
        dist.all_reduce(x)
    group.reform()
    dist.all_reduce(x)
    assert x.item() == 2
