"""PyTorch's tools for seeing into a job, and the ways to ask for the backend."""

import pickle
import sys
from datetime import timedelta

import pytest
from replicas import fails, output_of

torch = pytest.importorskip("torch")

import muster.torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch import nn  # noqa: E402
from torch._C import _distributed_c10d as c10d  # noqa: E402
from torch.nn.parallel import DistributedDataParallel  # noqa: E402
from torch_ranks import HAS_BACKENDS, needs_backends, on_ranks  # noqa: E402


@needs_backends
def test_it_needs_no_import():
    program = """
import sys, torch, torch.distributed as dist
assert "muster" not in sys.modules
dist.init_process_group("muster", store=dist.HashStore(), rank=0, world_size=1)
print(type(sys.modules["muster.torch"].group_of()).__name__)
"""
    assert output_of(sys.executable, "-c", program) == "Group\n"


@pytest.mark.parametrize("asked", ["cpu:muster,cuda:gloo", "cpu:gloo,cuda:muster"])
@on_ranks(2)
def test_a_device_string_is_honoured_or_refused(job, asked):
    if not HAS_BACKENDS:
        with pytest.raises(dist.DistError, match="cannot share a process group"):
            job.init(asked)
        return
    job.init(asked)
    for pair in asked.split(","):
        device, name = pair.split(":")
        assert dist.group.WORLD._get_backend(torch.device(device)).name() == name
    for group in (None, dist.new_group([0, 1])):
        x = torch.tensor([job.rank + 1])
        dist.all_reduce(x, group=group)
        assert x.item() == 3
        assert muster.torch.group_of(group).size == 2


@on_ranks(2)
def test_one_device_may_be_named(job):
    job.init("cpu:muster")
    assert dist.group.WORLD.name() == "muster"
    assert muster.torch.all_reduce(torch.tensor(job.rank + 1)).item() == 3


@on_ranks(2)
def test_the_profiler_shows_each_call(job):
    job.init()
    model = DistributedDataParallel(nn.Linear(4, 2))
    with torch.profiler.profile(record_shapes=True) as profile:
        dist.broadcast(torch.ones(3), 0)
        dist.all_gather([torch.ones(5), torch.ones(5)], torch.ones(5))
        (dist.recv if job.rank else dist.send)(torch.ones(7), 1 - job.rank)
        model(torch.ones(1, 4)).sum().backward()
        dist.barrier()
    events = [event for event in profile.events() if event.name.startswith("muster:")]
    assert [(event.name, event.input_shapes) for event in events] == [
        ("muster:broadcast", [[3]]),
        ("muster:all_gather", [[5]]),
        ("muster:recv" if job.rank else "muster:send", [[7]]),
        ("muster:all_reduce", [[10]]),
        ("muster:barrier", []),
    ]


@pytest.mark.skipif(
    not hasattr(dist.distributed_c10d, "_maybe_attach_flight_recorder"),
    reason="this PyTorch records only its own backends",
)
@on_ranks(2)
def test_the_flight_recorder_keeps_each_call(job):
    job.init()
    dist.all_reduce(torch.ones(3))
    dist.broadcast(torch.ones(2, 2), 0, async_op=True).wait()
    entries = pickle.loads(c10d._dump_fr_trace(backend="muster"))["entries"]
    assert [(each["profiling_name"], each["input_sizes"]) for each in entries] == [
        ("muster:all_reduce", [[3]]),
        ("muster:broadcast", [[2, 2]]),
    ]
    assert all(each["retired"] for each in entries)


@needs_backends
@on_ranks(2, TORCH_DIST_NAN_CHECK="1")
def test_the_nan_check_stops_a_call(job):
    job.init()
    dist.all_reduce(torch.ones(2))
    with pytest.raises(RuntimeError, match="NaN"):
        dist.all_reduce(torch.tensor([1, torch.nan]))


@on_ranks(2, TORCH_DISTRIBUTED_DEBUG="DETAIL")
def test_detailed_debugging(job):
    job.init()
    group, x = dist.new_group([0, 1]), torch.tensor([job.rank + 1])
    dist.all_reduce(x, group=group)
    assert muster.torch.all_reduce(x).item() == 6
    found_by = "Detected mismatch" if HAS_BACKENDS else "Shape mismatch"
    with pytest.raises(RuntimeError, match=found_by):
        dist.all_reduce(torch.ones(job.rank + 1))


@needs_backends
@on_ranks(2)
def test_comm_debug_mode_counts_calls(job):
    from torch.distributed.tensor.debug import CommDebugMode

    job.init()
    with CommDebugMode() as mode:
        dist.all_reduce(torch.ones(2))
        dist.all_reduce(torch.ones(2))
        dist.broadcast(torch.ones(2), 0)
    counts = {str(op): count for op, count in mode.get_comm_counts().items()}
    assert counts == {"c10d.allreduce_": 2, "c10d.broadcast_": 1}


@pytest.mark.parametrize("seconds", [0, 0.2])
@on_ranks(3)
def test_a_monitored_barrier_names_who_is_absent(job, seconds):
    job.init(seconds=3600)  # Far longer than the test may take.
    barrier = (
        dist.monitored_barrier if HAS_BACKENDS else dist.group.WORLD.monitored_barrier
    )
    barrier(timeout=timedelta(seconds=60))
    if job.rank == 0:
        with fails(muster.Timeout, [1, 2], "barrier"):
            barrier(timeout=timedelta(seconds=seconds), wait_all_ranks=True)
        job.post("failed")
    job.wait_for("failed")


@pytest.mark.parametrize("how", ["keyword", "position", "options", "group"])
@on_ranks(2)
def test_every_way_to_set_a_timeout(job, how):
    job.init(seconds=3600)
    world, short = dist.group.WORLD, timedelta(seconds=0.1)
    options = dist.AllreduceOptions()
    options.timeout = short
    call = {
        "keyword": lambda x: world.allreduce(x, timeout=short),
        "position": lambda x: world.broadcast(x, 0, short),
        "options": lambda x: world.allreduce([x], options),
        "group": lambda x: (world.set_timeout(short), world.allreduce(x))[1],
    }[how]
    if job.rank == 0:
        with fails(muster.Timeout, [1], "Timeout"):
            call(torch.ones(1)).wait()
        job.post("failed")
    job.wait_for("failed")


@on_ranks(2)
def test_a_group_has_its_store(job):
    job.init()
    for group in (dist.group.WORLD, dist.new_group([0, 1])):
        store = group.get_group_store()
        store.set(f"of {job.rank}", group.group_name)
        assert store.get(f"of {1 - job.rank}").decode() == group.group_name


@on_ranks(3)
def test_a_receive_from_any_rank_tells_its_source(job):
    job.init()
    if job.rank == 0:
        assert dist.recv(x := torch.zeros(1)) == 2 and x.item() == 7
    elif job.rank == 2:
        dist.send(torch.tensor([7.0]), 0)
    dist.barrier()
