"""Timeouts, aborts and recoverable blocks, on a double of NCCL's backend."""

import contextlib
import ctypes
import os
import signal
import time
from datetime import timedelta
from types import SimpleNamespace

import pytest
from replicas import fails

torch = pytest.importorskip("torch")

import muster.torch  # noqa: E402
import strict_backend as strict  # noqa: E402
import torch.distributed as dist  # noqa: E402
from muster.torch._checked import delegates  # noqa: E402
from strict_backend import DELEGATE, GARBAGE, init  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402
from torch_ranks import on_ranks, own_daemon, run_ranks  # noqa: E402

HEARTBEAT_TIMEOUT = 5


def hold_the_gil(seconds):
    ctypes.PyDLL(None).usleep(int(seconds * 1e6))


def keep_stderr(job, folder):
    os.dup2(os.open(f"{folder}/{job.rank}", os.O_WRONLY | os.O_CREAT), 2)


@on_ranks(3, **DELEGATE)
def test_a_timeout_runs_on_after_the_check_and_blames_who_has_not_launched(job):
    init(job)
    dist.barrier()
    group = dist.new_group(timeout=timedelta(seconds=2))
    if job.rank == 1:
        strict.before_launch = lambda: strict.await_event("abort", 1)
    with (
        fails(muster.Timeout, [1], "has made the call, but has not launched it"),
        muster.torch.recoverable(),
    ):
        dist.all_reduce(torch.ones(1), group=group)


@on_ranks(2, **DELEGATE)
def test_a_kernel_that_never_ends_times_out_and_blames_nobody(job):
    init(job, seconds=2)
    strict.hold()
    with (
        fails(muster.Timeout, [], "every rank has launched it"),
        muster.torch.recoverable(),
    ):
        dist.all_reduce(torch.ones(1))


@on_ranks(2, **DELEGATE)
def test_a_rank_that_holds_the_gil_after_a_call_does_not_time_it_out(job):
    init(job, seconds=1.5)
    x = torch.ones(1)
    dist.all_reduce(x)
    strict.read(x)
    hold_the_gil(3)
    job.post(str(job.rank)), job.wait_for(str(1 - job.rank))
    dist.all_reduce(x)
    assert strict.read(x) == [4]


def use_a_result_that_never_comes(job, folder, holds_the_gil=False):
    keep_stderr(job, folder)
    init(job)
    x = torch.ones(1)
    if job.rank == 2:
        strict.hold()
    dist.all_reduce(x)
    if job.rank == 2:
        job.wait_for("0"), job.wait_for("1")
        job.die()
    job.post(str(job.rank))
    if holds_the_gil and job.rank == 0:
        hold_the_gil(30)
    return strict.read(x)


@pytest.mark.parametrize("holds_the_gil", [False, True])
def test_a_rank_that_has_used_an_unfinished_result_ends(tmp_path, holds_the_gil):
    arguments = {"folder": str(tmp_path), "holds_the_gil": holds_the_gil}
    ends = run_ranks(use_a_result_that_never_comes, 3, DELEGATE, True, **arguments)
    assert ends[:2] == ["exit 1", "exit 1"]
    for rank in "01":
        said = (tmp_path / rank).read_text()
        assert "rank 2 (" in said and "died during all_reduce #1" in said, said


@pytest.mark.parametrize("reads", [False, True])
@on_ranks(3, **DELEGATE)
def test_a_recoverable_block_raises_instead(job, reads):
    init(job)
    x = torch.ones(1)
    if job.rank == 2:
        strict.hold()
        dist.all_reduce(x)
        job.wait_for("0"), job.wait_for("1")
        job.die()
    with fails(muster.PeerLost, [2], "died"), muster.torch.recoverable():
        dist.all_reduce(x)
        job.post(str(job.rank))
        assert not reads or strict.read(x) == [GARBAGE]
    dist.destroy_process_group()
    assert strict.events("abort", job.rank)

    dist.init_process_group("muster", f"file://{job.folder}/next", None, 2, job.rank)
    with muster.torch.recoverable():
        dist.all_reduce(x.fill_(1))
    assert x.item() == 2  # The block's end has waited for it.


def use_a_result_before_a_block(job):
    init(job)
    if job.rank == 1:
        strict.hold()
    dist.all_reduce(torch.ones(1))
    if job.rank == 1:
        job.wait_for("in the block")
        job.die()
    with contextlib.suppress(muster.Error), muster.torch.recoverable():
        job.post("in the block")
        dist.all_reduce(torch.ones(1))
    strict.await_event("abort", 0)


def test_a_block_does_not_cover_results_from_before_it():
    assert run_ranks(use_a_result_before_a_block, 2, DELEGATE, True)[0] == "exit 1"


@on_ranks(3, **DELEGATE)
def test_a_death_between_calls_aborts_and_ends_nobody(job):
    init(job)
    x = torch.ones(1)
    dist.all_reduce(x)
    dist.barrier()
    if job.rank == 2:
        job.wait_for("0"), job.wait_for("1")
        job.die()
    job.post(str(job.rank))
    strict.await_event("abort", job.rank)
    assert strict.read(x) == [3]
    with fails(muster.PeerLost, [2], "died"):
        dist.all_reduce(x)


@pytest.mark.parametrize("workers", [1, 3])
@on_ranks(3, **DELEGATE)
def test_nobody_aborts_before_all_have_heard(job, workers):
    os.environ["GROUP_RANK"] = str(job.rank % workers)
    init(job)
    if job.rank == 2:
        strict.note("busy")
        hold_the_gil(2)
    elif job.rank == 0:
        strict.await_event("busy")
        time.sleep(0.2)  # Nothing can tell when the other has taken the GIL.
        muster.torch.group_of().abort("a test")
    strict.await_event("abort", count=3)
    (busy,) = strict.events("busy")
    assert all(when >= busy[2] + 2 for _, _, when in strict.events("abort"))


@on_ranks(2, **DELEGATE)
def test_a_rank_whose_daemon_has_died_gets_the_heartbeat_timeout_to_hear(job):
    os.environ["GROUP_RANK"] = str(job.rank)
    init(job)
    strict.hold()
    with fails(muster.PeerLost, [1], "worker:1"), muster.torch.recoverable():
        dist.all_reduce(torch.ones(1))
        job.post(str(job.rank)), job.wait_for(str(1 - job.rank))
        if job.rank == 1:
            strict.note("kills")
            os.kill(own_daemon(), signal.SIGKILL)
    strict.await_event("abort", count=2)
    (kill,) = strict.events("kills")
    aborts = strict.events("abort")
    assert all(when >= kill[2] + HEARTBEAT_TIMEOUT for _, _, when in aborts)


def fail_in_the_watchdog(job, folder):
    keep_stderr(job, folder)
    init(job)
    delegates.Delegate.prepare_thread = lambda _: 1 / 0
    time.sleep(60)


def test_a_watchdog_that_fails_ends_the_process(tmp_path):
    ends = run_ranks(fail_in_the_watchdog, 1, DELEGATE, True, folder=str(tmp_path))
    assert ends == ["exit 1"] and "ZeroDivisionError" in (tmp_path / "0").read_text()


def freeze_in_a_call(job, folder):
    keep_stderr(job, folder)
    init(job)
    group = dist.new_group(timeout=timedelta(seconds=2))
    x = torch.ones(1)
    if job.rank == 1:
        strict.hold()
        dist.all_reduce(x, group=group)
        job.store.set("pid", str(os.getpid()))
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(30)
    try:
        with fails(muster.Timeout, [1], "is frozen"), muster.torch.recoverable():
            dist.all_reduce(x, group=group)
        told = time.monotonic()
        strict.await_event("abort", 0)
        return strict.events("abort", 0)[0][2] - told
    finally:
        os.kill(int(job.store.get("pid")), signal.SIGCONT)


def test_a_frozen_rank_is_named_and_waited_for_and_trusts_nothing_after(tmp_path):
    waited, end = run_ranks(freeze_in_a_call, 2, DELEGATE, True, folder=str(tmp_path))
    assert waited > HEARTBEAT_TIMEOUT / 2 and end == "exit 1"
    assert "rank 1 (" in (tmp_path / "1").read_text()


@on_ranks(3, **DELEGATE)
def test_garbage_does_not_pass_into_another_group(job):
    init(job)
    first, second = dist.new_group([0, 1]), dist.new_group([1, 2])
    x = torch.ones(1)
    with pytest.raises(muster.Aborted, match="a test"), muster.torch.recoverable():
        if job.rank == 0:
            strict.hold()
            dist.all_reduce(x, group=first)
            job.wait_for("used")
            muster.torch.group_of(first).abort("a test")
        elif job.rank == 1:
            dist.all_reduce(x, group=first)
            job.post("used")
            assert strict.read(x) == [GARBAGE]
        if job.rank != 0:
            dist.all_reduce(x, group=second)


@on_ranks(3, **DELEGATE)
def test_a_break_that_spoils_nothing_leaves_other_groups_alone(job):
    init(job)
    pair = dist.new_group([0, 1])
    if job.rank < 2:
        with pytest.raises(muster.Mismatch):
            dist.all_reduce(torch.ones(1 + job.rank), group=pair, async_op=True).wait()
        strict.await_event("abort", job.rank)
    x = torch.ones(1)
    dist.all_reduce(x)
    assert strict.read(x) == [3]


@on_ranks(2, **DELEGATE)
def test_the_delegates_own_error_becomes_musters(job):
    init(job)
    if job.rank == 1:
        strict.kernel_error = RuntimeError("the link is down")
    with (
        fails(muster.Aborted, [1], "its delegate has failed.*the link is down"),
        muster.torch.recoverable(),
    ):
        dist.all_reduce(torch.ones(1))


@on_ranks(2, **DELEGATE)
def test_a_rank_that_leaves_with_an_open_receive_waits_for_the_others_to_hear(job):
    init(job)
    if job.rank == 0:
        dist.irecv(torch.ones(1), 1)
        dist.destroy_process_group()
        assert strict.events("abort", 0)
    else:
        strict.await_event("abort", 1)
        with fails(muster.PeerLost, [0], "left during recv"):
            dist.all_reduce(torch.ones(1))


@on_ranks(2, **DELEGATE)
def test_a_capture_is_checked_once_and_its_replays_count_as_used(job):
    init(job)
    torch.cpu.is_current_stream_capturing = lambda: True
    with fails(muster.Mismatch, [1], "Shape mismatch"):
        dist.all_reduce(torch.ones(1 + job.rank))
    strict.hold()
    dist.all_reduce(torch.ones(1))
    del torch.cpu.is_current_stream_capturing
    dist.barrier()  # No kernel is awaited, as a capture runs none.
    with fails(muster.Aborted, [0], "a test"), muster.torch.recoverable():
        job.post(str(job.rank)), job.wait_for(str(1 - job.rank))
        if job.rank == 0:
            muster.torch.group_of().abort("a test")
        strict.await_event("abort", job.rank)


def leave_a_block_by_another_exception(job):
    init(job)
    x = torch.ones(1)
    if job.rank == 1:
        strict.hold()
    with contextlib.suppress(KeyError), muster.torch.recoverable():
        dist.all_reduce(x)
        raise KeyError
    if job.rank == 1:
        job.wait_for("left")
        job.die()
    job.post("left")
    return strict.read(x)


def test_results_that_leave_a_block_are_not_covered_by_it():
    assert (
        run_ranks(leave_a_block_by_another_exception, 2, DELEGATE, True)[0] == "exit 1"
    )


@on_ranks(2, **DELEGATE)
def test_a_block_turns_an_error_of_the_backward_pass_back_into_musters(job):
    init(job)
    ddp = DistributedDataParallel(nn.Linear(1, 1), init_sync=False)
    loss = ddp(torch.ones(1, 1)).sum()
    if job.rank == 1:
        job.die()
    with fails(muster.PeerLost, [1], "died"), muster.torch.recoverable():
        loss.backward()


@on_ranks(2, **DELEGATE)
def test_an_error_counts_even_if_the_stream_has_moved_on(job):
    init(job)
    delegates.event_on = lambda _: SimpleNamespace(
        query=lambda: strict.read(x) and True
    )
    x = torch.ones(1)
    strict.hold()
    strict.kernel_error = RuntimeError("the link is down")
    with (
        pytest.raises(muster.Aborted, match="link is down"),
        muster.torch.recoverable(),
    ):
        dist.all_reduce(x)
        strict.resume()


@on_ranks(2, **DELEGATE)
def test_ranks_that_all_hang_in_a_launch_time_out(job):
    init(job, seconds=2)
    strict.before_launch = lambda: strict.await_event("abort", job.rank)
    with fails(muster.Timeout, [0, 1], "has not launched it"):
        dist.all_reduce(torch.ones(1))


@on_ranks(2, **DELEGATE)
def test_a_callback_that_waits_for_the_stream_does_not_hold_up_the_abort(job):
    init(job, seconds=2)
    if job.rank == 1:
        return strict.await_event("abort", 0)
    x = torch.ones(1)
    future = dist.all_reduce(x, async_op=True).get_future()
    assert future.then(lambda _: strict.read(x)).wait() == [GARBAGE]


@pytest.mark.parametrize("is_broken", [False, True])
@on_ranks(2, **DELEGATE)
def test_a_reform_gives_a_new_delegate(job, is_broken):
    init(job)
    x = torch.ones(1)
    for _ in range(2):
        if is_broken:
            with pytest.raises(muster.Mismatch):
                dist.all_reduce(torch.ones(1 + job.rank), async_op=True).wait()
        muster.torch.group_of().reform()
        dist.all_reduce(x)
        if is_broken:
            dist.barrier()
    assert strict.read(x) == [4]


@on_ranks(2, **DELEGATE)
def test_a_block_covers_replays_when_a_check_is_the_first_to_fail(job):
    init(job)
    torch.cpu.is_current_stream_capturing = lambda: True
    dist.all_reduce(x := torch.ones(1))
    del torch.cpu.is_current_stream_capturing
    strict.read(x)
    if job.rank == 1:
        job.wait_for("in the block")
        job.die()
    with fails(muster.PeerLost, [1], "died"), muster.torch.recoverable():
        job.post("in the block")
        dist.all_reduce(x)
    strict.await_event("abort", 0)
