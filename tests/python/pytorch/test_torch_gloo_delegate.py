"""The checked path with Gloo as the delegate: real transfers, and real faults."""

import contextlib
import os
import signal
import time
import warnings
from datetime import timedelta

import pytest
from replicas import fails

torch = pytest.importorskip("torch")

import muster.torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from muster.torch._checked.gloo import Gloo  # noqa: E402
from torch import nn  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402
from torch_ranks import on_ranks, own_cluster, own_daemon, run_ranks  # noqa: E402

GLOO = {"MUSTER_TORCH_DELEGATE": "cpu:gloo"}


def every_call(job, is_async, strided):
    """The tensors of each of them, afterwards."""
    job.init()
    rank, size, results = job.rank, job.size, []
    generator = torch.Generator().manual_seed(rank)
    launched, launch = [], Gloo.launch
    Gloo.launch = lambda *args: launched.append(args[1]) or launch(*args)

    def new(*shape, dtype=torch.float32):
        x = torch.randint(9, (*shape, 1 + strided), generator=generator).to(dtype)
        results.append(x)
        return x[..., 0]

    def parts(*shape):
        return [new(*shape) for _ in range(size)]

    calls = [
        (dist.all_reduce, new(3, 2)),
        (dist.all_reduce, new(), dist.ReduceOp.MAX),
        (dist.all_reduce, new(0)),
        (dist.all_reduce, new(5, dtype=torch.int16)),
        (dist.all_reduce, new(5, dtype=torch.int64), dist.ReduceOp.BXOR),
        (dist.broadcast, new(4), 1),
        (dist.all_gather, parts(2), new(2)),
        (dist.all_gather, [new(n) for n in range(size)], new(rank)),
        (dist.all_gather_into_tensor, new(size * 2, 3), new(2, 3)),
        (dist.gather, new(2), parts(2) if rank == 2 else None, 2),
        (dist.scatter, new(2), parts(2) if rank == 1 else None, 1),
        (dist.reduce_scatter, new(2), parts(2)),
        (dist.reduce_scatter_tensor, new(2), new(size * 2)),
        (dist.all_to_all, parts(2), parts(2)),
        (dist.all_to_all_single, new(size * rank, 2), new(3, 2), [rank] * 3, [0, 1, 2]),
    ]
    works = [call(*args, async_op=is_async) for call, *args in calls]
    works += dist.batch_isend_irecv(
        [
            dist.P2POp(dist.isend, new(2, 2), (rank + 1) % size),
            dist.P2POp(dist.irecv, new(2, 2), (rank - 1) % size),
        ]
    )
    for work in filter(None, reversed(works)):
        work.wait()
    return [x.tolist() for x in results], len(launched)


@pytest.mark.parametrize("is_async", [False, True])
@pytest.mark.parametrize("strided", [False, True])
def test_results_are_those_of_musters_own_path(is_async, strided):
    own = run_ranks(every_call, 3, is_async=is_async, strided=strided)
    delegated = run_ranks(every_call, 3, GLOO, is_async=is_async, strided=strided)
    assert [results for results, _ in delegated] == [results for results, _ in own]
    # Gloo lacks int16, a ragged gather and an all-to-all of lists.
    assert [count for _, count in delegated + own] == [14] * 3 + [0] * 3


def disagreements(odd):
    """Calls in which the rank that is `odd` differs, and what the error says."""
    x, n = torch.ones(3), 2 if odd else 3
    sent, freed = [1, 1, 1], torch.ones(3)
    freed.untyped_storage().resize_(0)
    return {
        "storage has been freed": lambda **k: dist.all_reduce(freed if odd else x, **k),
        "Shape mismatch": lambda **k: dist.all_reduce(torch.ones(n), **k),
        "Dtype mismatch": lambda **k: dist.broadcast(x.int() if odd else x, 0, **k),
        "Reduction mismatch": lambda **k: dist.all_reduce(
            x, dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM, **k
        ),
        "Root mismatch": lambda **k: dist.reduce(x, int(odd), **k),
        "Collective mismatch": lambda **k: (
            dist.barrier(**k) if odd else dist.all_reduce(x, **k)
        ),
        "expects a length of 2 from rank 0, which sends 1": lambda **k: (
            dist.all_to_all_single(
                torch.ones(3), x, [2, 0, 1] if odd else sent, sent, **k
            )
        ),
        "Shape mismatch in all_gather": lambda **k: dist.all_gather_into_tensor(
            torch.ones(3 * n), torch.ones(n), **k
        ),
        "Shape mismatch in reduce_scatter": lambda **k: dist.reduce_scatter_tensor(
            torch.ones(n), torch.ones(3 * n), **k
        ),
        "Output mismatch in scatter": lambda **k: dist.scatter(
            torch.ones(n), [x, x, x] if dist.get_rank() == 0 else None, 0, **k
        ),
        "two outputs overlap": lambda **k: dist.all_gather(
            [x] * 3 if odd else list(torch.ones(3, 3)), torch.ones(3), **k
        ),
        "the output has 8 elements": lambda **k: dist.all_gather_into_tensor(
            torch.ones(8 if odd else 9), x, **k
        ),
    }


def at_fault(text):
    """Either rank of a pair may have the wrong splits."""
    return [0, 1] if "which sends" in text else [1]


@on_ranks(3, **GLOO)
def test_a_blocking_mismatch_leaves_the_group_usable(job):
    job.init()
    for text, call in disagreements(job.rank == 1).items():
        with fails(muster.Mismatch, at_fault(text), text):
            call()
        x = torch.ones(1)
        dist.all_reduce(x)
        assert x.item() == 3


@on_ranks(3, **GLOO)
def test_an_asynchronous_mismatch_breaks_the_group(job):
    job.init()
    for text, call in disagreements(job.rank == 1).items():
        group = dist.new_group()
        with fails(muster.Mismatch, at_fault(text), text):
            call(group=group, async_op=True).wait()
        with fails(muster.Mismatch, at_fault(text), "the group is broken"):
            dist.all_reduce(torch.ones(1), group=group)
        dist.destroy_process_group(group)


@on_ranks(3, **GLOO)
def test_a_send_is_checked_against_its_receive(job):
    job.init()
    with fails(muster.Mismatch, [1], r"the output is float32\[2\].*float32\[900\]"):
        if job.rank == 0:
            dist.send(torch.ones(900), 1)
        elif job.rank == 1:
            dist.recv(torch.ones(2), 0)
        else:
            dist.all_reduce(torch.ones(1))


@on_ranks(3, **GLOO)
def test_tags_and_receives_from_any_rank(job):
    job.init()
    if job.rank > 0:
        works = [
            dist.isend(torch.tensor([10 * job.rank + t]), 0, tag=t) for t in (1, 2)
        ]
        return all(work.wait() for work in works)
    x = torch.tensor([0])
    for tag in (2, 2, 1, 1):
        source = dist.recv(x, tag=tag)
        assert x.item() == 10 * source + tag


def stop_or_die(job, how):
    job.store.set("pid", str(os.getpid()))
    job.die() if how == "dies" else os.kill(os.getpid(), signal.SIGSTOP)


@pytest.mark.parametrize("how", ["dies", "freezes"])
@pytest.mark.parametrize("when", ["before the check", "before the launch"])
@pytest.mark.parametrize("kind", ["blocking", "future", "recv"])
@on_ranks(3, **GLOO)
def test_a_lost_rank_is_named(job, how, when, kind):
    job.init()
    group = dist.new_group(timeout=timedelta(seconds=2))
    x, launch = torch.ones(1000), Gloo.launch
    if job.rank == 2:
        job.wait_for("0"), job.wait_for("1")
        if when == "before the check":
            stop_or_die(job, how)
        else:
            Gloo.launch = lambda *args: stop_or_die(job, how) or launch(*args)
    job.post(str(job.rank))
    text = "Peer lost.* rank 2 .* died" if how == "dies" else r"(?s)Timeout.*rank 2 \("
    # Once it wakes, the frozen one may yet finish what the others had begun.
    expectation = pytest.raises(RuntimeError, match=text)
    with contextlib.suppress(RuntimeError) if job.rank == 2 else expectation as raised:
        if kind == "future":
            dist.all_reduce(x, group=group, async_op=True).get_future().wait()
        elif kind == "recv" and job.rank != 1:
            (dist.send if job.rank else dist.recv)(x, 2 - job.rank, group)
        elif kind == "recv":
            dist.recv(x, 2, group, tag=1)
        dist.all_reduce(x, group=group)
    assert kind == "future" or job.rank == 2 or raised.value.ranks == [2]
    job.post(f"{job.rank} knows")
    if job.rank == 0 and how == "freezes":
        job.wait_for("1 knows")
        os.kill(int(job.store.get("pid")), signal.SIGCONT)


@on_ranks(2, **GLOO)
def test_a_lost_daemon_is_named(job):
    job.init()
    dist.barrier()
    if job.rank == 0:
        job.wait_for("1")
        os.kill(own_daemon(), signal.SIGKILL)
    job.post(str(job.rank))
    with pytest.raises(muster.PeerLost, match="daemon"):
        dist.recv(torch.ones(1), 1 - job.rank)


@on_ranks(2, **GLOO)
def test_checked_calls_show_in_the_status(job):
    job.init()
    for _ in range(3):
        dist.all_reduce(torch.ones(1))
    dist.barrier()
    if job.rank == 1:
        job.wait_for("seen")
    work = dist.broadcast(torch.ones(1), 0, async_op=True)
    if job.rank == 0:
        (group,) = own_cluster()["groups"]
        assert group["calls_by_engine"] == {"cpu": 1, "nccl": 0, "delegate": 3}
        assert group["pending"][0]["title"] == "broadcast #5 (root 0)"
        job.post("seen")
    work.wait()


def train(job, backend):
    job.init(backend)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 300), nn.ReLU(), nn.Linear(300, 300))
    ddp = DistributedDataParallel(model, bucket_cap_mb=0.01)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(5):
        optimizer.zero_grad()
        ddp(torch.full((2, 4), job.rank + step + 1.0)).square().mean().backward()
        optimizer.step()
    return [parameter.tolist() for parameter in model.parameters()]


def test_ddp_gets_gloos_bits():
    ours = run_ranks(train, 3, GLOO, backend="muster")
    assert ours == run_ranks(train, 3, backend="gloo")


@on_ranks(2, **GLOO)
def test_a_reform_gives_a_new_delegate(job):
    job.init()
    with pytest.raises(muster.Mismatch):
        dist.all_reduce(torch.ones(1 + job.rank), async_op=True).wait()
    muster.torch.group_of().reform()
    x = torch.ones(1)
    dist.all_reduce(x)
    assert x.item() == 2


@on_ranks(2, **GLOO)
def test_the_end_of_a_group_finishes_its_calls_or_reports_their_error(job):
    job.init()
    sound, broken = dist.new_group(), dist.new_group()
    x = torch.ones(2, 2)
    time.sleep(0.2 * job.rank)
    dist.all_reduce(x[:, 0], group=sound, async_op=True)
    dist.all_reduce(torch.ones(1 + job.rank), group=broken, async_op=True)
    with warnings.catch_warnings(record=True) as shown:
        dist.destroy_process_group(sound)
        dist.destroy_process_group(broken)
    assert x.tolist() == [[2, 1], [2, 1]]
    (warning,) = shown
    assert "nobody waited for has failed. Shape mismatch" in str(warning.message)


@pytest.mark.parametrize(
    "value, text",
    [
        ("gloo", "takes a backend for each kind of device"),
        ("cpu:gloo,cpu:gloo", "takes a backend for each kind of device"),
        ("cpu:glo", 'names "glo"'),
        (None, r"must be the same on all ranks, and ranks \[1\]"),
    ],
)
@on_ranks(2)
def test_a_bad_setting_is_refused(job, value, text):
    os.environ["MUSTER_TORCH_DELEGATE"] = value or " CPU: Gloo " * job.rank
    with pytest.raises(muster.Error, match=text):
        job.init()


@on_ranks(2, **GLOO)
def test_a_late_launch_keeps_the_callers_modes(job):
    job.init()
    weight = nn.Parameter(torch.ones(2))
    with torch.inference_mode():
        whole, part = torch.ones(4), torch.zeros(2)
        if job.rank == 1:
            job.wait_for("made")
        works = [
            dist.all_gather(list(whole.view(2, 2)), part + 3, async_op=True),
            dist.reduce_scatter_tensor(part, torch.ones(4), async_op=True),
        ]
    with torch.no_grad():
        works.append(
            dist.all_gather([weight, torch.ones(2)], weight + 1, async_op=True)
        )
    job.post("made")
    for work in works:
        work.wait()
    assert whole.tolist() + part.tolist() + weight.tolist() == [3] * 4 + [2] * 4
