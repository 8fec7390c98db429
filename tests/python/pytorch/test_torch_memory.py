"""Which memory a call of the backend reads and writes, and when."""

import warnings

import numpy as np
import pytest
from replicas import fails

torch = pytest.importorskip("torch")

import muster.torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from torch.testing import assert_close  # noqa: E402
from torch_ranks import on_ranks  # noqa: E402


@on_ranks(2)
def test_a_broadcast_only_reads_its_root(job):
    job.init()
    expected, file = torch.arange(100_000.0), f"{job.folder}/weights.npy"
    mapped, expanded = torch.zeros_like(expected), torch.zeros(3, 2)
    if job.rank == 0:
        np.save(file, expected.numpy())
        with warnings.catch_warnings(action="ignore"):  # That it is not writable.
            mapped = torch.from_numpy(np.load(file, mmap_mode="r"))
        expanded = torch.tensor([1.0, 2.0]).expand(3, 2)
    for async_op in (False, True):
        for tensor in (mapped, mapped[:4], expanded):
            if work := dist.broadcast(tensor, 0, async_op=async_op):
                work.wait()
    assert_close(mapped, expected)
    assert expanded.tolist() == [[1, 2]] * 3


@on_ranks(2)
def test_outputs_that_overlap_are_refused(job):
    job.init()
    x, whole = torch.ones(2), torch.zeros(4)
    good = [torch.zeros(2), torch.zeros(2)]
    for bad in ([whole[:2]] * 2, [whole[:2], whole[1:3]], [x[0].expand(2), good[1]]):
        parts = bad if job.rank == 1 else good
        for call in (
            lambda parts: dist.all_gather(parts, x),
            lambda parts: dist.all_to_all(parts, [x, x]),
            lambda parts: dist.gather(x, parts if job.rank == 1 else None, dst=1),
        ):
            with fails(muster.Mismatch, [1], "memory|overlap"):
                call(parts)
    dist.all_gather([whole[::2], whole[1::2]], x * job.rank)
    assert whole.tolist() == [0, 1, 0, 1]


@on_ranks(3)
def test_a_tensor_that_is_listed_twice_is_reduced_once(job):
    job.init()
    a = torch.ones(2)
    with warnings.catch_warnings(action="ignore"):  # That it is deprecated.
        dist.all_reduce_coalesced([a, a])
    assert a.tolist() == [3, 3]


def negated(values):
    """A view whose memory holds the opposite of `values`."""
    view = torch.complex(0 * values, -values).conj().imag
    assert view.is_neg()
    return view


@on_ranks(2)
def test_results_are_written_through_negated_and_conjugated_views(job):
    job.init()
    own, blank = torch.tensor([1.0, 2.0]) + 10 * job.rank, torch.zeros(2)

    dist.all_reduce(x := negated(own), dist.ReduceOp.MAX)
    assert x.tolist() == [11, 12]
    dist.broadcast(x := negated(own), 0, async_op=True).wait()
    assert x.tolist() == [1, 2]
    dist.all_gather(parts := [negated(blank), blank.clone()], negated(own))
    assert [part.tolist() for part in parts] == [[1, 2], [11, 12]]
    dist.all_to_all_single(x := negated(blank), own)
    assert x.tolist() == [1 + job.rank, 11 + job.rank]
    dist.recv(x := negated(blank), 0) if job.rank else dist.send(x := negated(own), 1)
    assert x.tolist() == [1, 2]

    z = (own * 1j).conj()
    dist.group.WORLD.allreduce([z]).wait()
    assert z.tolist() == [-12j, -14j]


@on_ranks(2)
def test_other_backends_still_read_such_views(job):
    job.init("gloo")
    whole = torch.zeros(2)
    dist.all_gather_into_tensor(whole, negated(torch.tensor([job.rank + 1.0])))
    assert whole.tolist() == [1, 2]


@pytest.mark.parametrize("count", [2, 2_000_000])
@on_ranks(2)
def test_calls_that_share_memory_take_their_turns(job, count):
    job.init()
    x, share = torch.ones(count), torch.zeros(count)
    parts = [torch.zeros(count), torch.zeros(count)]
    works = [
        dist.all_reduce(x, async_op=True),
        dist.all_reduce(x, async_op=True),
        dist.reduce_scatter(share, [x, x], async_op=True),
        dist.all_gather(parts, share, async_op=True),
        dist.all_reduce(parts[1], async_op=True),
    ]
    for work in works:
        work.wait()
    assert [each.unique().tolist() for each in (x, share, *parts)] == [
        [4],
        [8],
        [8],
        [16],
    ]


@on_ranks(2)
def test_a_copy_of_an_input_waits_for_the_call_that_writes_it(job):
    job.init()
    array, z = np.ones(1_000_000), torch.full((1_000_000,), 1j)
    share, whole = torch.zeros(2, dtype=torch.float64), torch.zeros(4)
    alias = torch.from_numpy(array[-2:])  # With a storage of its own.
    works = [
        dist.all_reduce(torch.from_numpy(array), async_op=True),
        dist.reduce_scatter(share, [alias, alias], async_op=True),
        dist.all_reduce(z, async_op=True),
        dist.all_gather_into_tensor(whole, z.conj().imag[-2:], async_op=True),
    ]
    for work in works:
        work.wait()
    assert (share.tolist(), whole.tolist()) == ([4, 4], [-2] * 4)


@on_ranks(2)
def test_a_copy_is_made_again_if_a_call_ends_just_after_it(job):
    job.init()
    x, share, cat = torch.ones(1), torch.zeros(1), torch.cat
    if job.rank == 1:
        job.wait_for("copied")
    earlier = dist.all_reduce(x, async_op=True)

    def copy_and_let_it_end(tensors):
        copy = cat(tensors)
        job.post("copied")
        earlier.wait()
        return copy

    torch.cat = copy_and_let_it_end
    dist.reduce_scatter(share, [x, x])
    assert share.item() == 4


@on_ranks(2)
def test_calls_on_other_parts_of_a_buffer_do_not_wait(job):
    job.init()
    whole = torch.zeros(3, 2, 2).permute(2, 1, 0)  # Interleaved.
    if job.rank == 1:
        job.wait_for("started")
    works = [dist.all_gather(list(row), torch.ones(3), async_op=True) for row in whole]
    job.post("started")
    for work in works:
        work.wait()
    assert whole.eq(1).all()


@on_ranks(3)
def test_an_average_of_integers_is_rounded_toward_zero(job):
    job.init()
    for dtype in (torch.int8, torch.uint8, torch.int32, torch.int64):
        least, most = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        columns = [[3, 3, 3], [1, 2, 2], [most] * 3, [most, most, most - 1]]
        if least < 0:
            columns += [[-1, -2, -2], [least] * 3, [least, least, most], [-1, 0, 0]]
        means = [abs(sum(each)) // 3 * (-1 if sum(each) < 0 else 1) for each in columns]
        own = torch.tensor([column[job.rank] for column in columns], dtype=dtype)

        dist.all_reduce(x := own.clone(), dist.ReduceOp.AVG)
        assert x.tolist() == means
        dist.reduce(x := own.clone(), 1, dist.ReduceOp.AVG)
        assert x.tolist() == (means if job.rank == 1 else own.tolist())
        dist.reduce_scatter_tensor(x := own * 0, own.repeat(3), dist.ReduceOp.AVG)
        assert x.tolist() == means
        dist.reduce_scatter(x := own * 0, [own] * 3, dist.ReduceOp.AVG)
        assert x.tolist() == means

    dist.all_reduce(x := torch.tensor(3 + job.rank), dist.ReduceOp.AVG)
    assert x.item() == 4
    with fails(muster.Mismatch, [1], "mismatch"):
        dist.all_reduce(x.int() if job.rank == 1 else x, dist.ReduceOp.AVG)


@on_ranks(2)
def test_float8_is_moved_and_never_reduced(job):
    job.init()
    for dtype in (torch.float8_e4m3fn, torch.float8_e5m2):
        of = [torch.tensor([0.5 + rank, -3]).to(dtype) for rank in range(2)]
        own, blank = of[job.rank], torch.zeros(2).to(dtype)

        dist.broadcast(x := own.clone(), 1)
        assert x.tolist() == of[1].tolist()
        dist.all_gather(parts := [blank.clone(), blank.clone()], own)
        assert [part.tolist() for part in parts] == [each.tolist() for each in of]
        dist.all_to_all_single(x := blank.clone(), own)
        assert x.tolist() == [each.tolist()[job.rank] for each in of]
        dist.recv(x := blank.clone(), 0) if job.rank else dist.send(x := own, 1)
        assert x.tolist() == of[0].tolist()
        with pytest.raises(muster.Mismatch, match="float8"):
            dist.all_reduce(own)


def shared_buffers():
    """The addresses of this process's buffers from `empty()`."""
    with open("/proc/self/maps") as maps:
        return {int(x.partition("-")[0], 16) for x in maps if "muster-buffer" in x}


@pytest.mark.skipif(torch.__version__ < "2.16", reason="DDP cannot ask for memory")
@on_ranks(2)
def test_ddp_keeps_its_buckets_in_the_daemons_memory(job):
    job.init()
    model = torch.nn.parallel.DistributedDataParallel(
        torch.nn.Linear(512, 512, bias=False), gradient_as_bucket_view=True
    )
    for _ in range(3):  # It makes them anew after the first.
        model.zero_grad()
        model(torch.full((1, 512), 2.0 * job.rank)).sum().backward()
        assert model.module.weight.grad.unique().tolist() == [1.0]
    assert model.module.weight.grad.data_ptr() in shared_buffers()


@on_ranks(2)
def test_fsdp2_reuses_the_daemons_memory_but_none_that_is_still_held(job):
    from torch.distributed.fsdp import fully_shard

    job.init()
    model = torch.nn.Linear(1024, 512, bias=False, dtype=torch.bfloat16)
    fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))

    def gradient(value):
        model.zero_grad()
        model(torch.full((1, 1024), 2 * value * job.rank).bfloat16()).sum().backward()
        return model.weight.grad.to_local()

    held = gradient(1)[1:]
    gradient(2)
    buffers = shared_buffers()
    for value in range(3, 8):
        assert gradient(value).unique().tolist() == [value]
        assert model.weight.grad.to_local().data_ptr() in buffers
    assert shared_buffers() == buffers
    assert held.unique().tolist() == [1]


@on_ranks(1)
def test_the_pool_for_fsdp2_does_not_keep_a_buffer_of_every_size(job):
    job.init()
    pool = muster.torch._fsdp.Pool(muster.torch.group_of())
    for extra in range(50):
        pool.allocate([2**20 - extra], torch.uint8)
    assert len(shared_buffers()) == 5
