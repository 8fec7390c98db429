"""What the backend does and Gloo does not, for three ranks.

    torch_extras.py FOLDER

Each check asserts for itself.
"""

import sys
import time

import muster.torch
import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
from replicas import fails
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch_uses import SIZE, own, run

CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


def of_rank(rank, *shape):
    return own(*shape) + 10 * (rank - dist.get_rank())


@check
def uneven_lists(rank):
    parts = [torch.zeros(other, 2) for other in range(SIZE)]
    dist.all_gather(parts, own(rank, 2))
    assert_close(parts, [of_rank(other, other, 2) for other in range(SIZE)])

    share = torch.zeros(rank, 2)
    dist.reduce_scatter(share, parts)
    assert_close(share, SIZE * parts[rank])

    received = [torch.zeros(rank, 2) for _ in range(SIZE)]
    dist.all_to_all(received, [part + rank for part in parts])
    assert_close(received, [parts[rank] + other for other in range(SIZE)])


@check
def strided_views(rank):
    matrix = own(3, 4)
    dist.all_reduce(matrix[:, 1])
    expected = own(3, 4)
    expected[:, 1] = sum(of_rank(other, 3, 4)[:, 1] for other in range(SIZE))
    assert_close(matrix, expected)

    whole = torch.zeros(3, 2 * SIZE)
    dist.all_gather_into_tensor(whole.T, own(3, 2).T)
    assert_close(whole, torch.cat([of_rank(other, 3, 2) for other in range(SIZE)], 1))

    mean = own(4)[::2]
    dist.all_reduce(mean, dist.ReduceOp.AVG)
    assert_close(mean, of_rank(1, 4)[::2])


@check
def torch_tensors_in_a_group(rank):
    group = muster.torch.group_of()
    total = group.all_reduce(
        {
            "x": own(2, dtype=torch.bfloat16),
            "z": own(1, dtype=torch.complex64).mul(1j).conj(),
        }
    )
    assert_close(
        total,
        {"x": torch.tensor([33, 36], dtype=torch.bfloat16), "z": torch.tensor([-33j])},
    )
    shared = group.empty((2, 2), torch.float16).add_(rank)
    assert_close(group.all_reduce(shared, out=shared), torch.full((2, 2), 3.0).half())
    sparse = group.all_reduce(torch.eye(SIZE)[rank].diag().to_sparse())
    assert_close(sparse.to_dense(), torch.eye(SIZE))


@check
def a_list_of_tensors_matches_other_forms_of_itself(rank):
    group, matrix = muster.torch.group_of(), torch.arange(12.0).view(3, 4)
    tensors = [
        nn.Parameter(matrix),
        matrix.T[1::2],
        matrix[2].expand(2, 4),
        torch.tensor(True),
        torch.empty(0, 2, dtype=torch.int8),
        matrix.bfloat16(),
        torch.ones([1] * 33),
        matrix[1] * 1j,
    ]
    expected = [(x + x + x).detach() for x in tensors]
    # Memory that is read as it lies would give the wrong sign.
    conjugate, negative = (matrix[1] * -1j).conj(), (matrix * -1j).conj().imag
    assert conjugate.is_conj() and negative.is_neg()
    for other in ([*tensors[:-1], conjugate], [negative, *tensors[1:]]):
        mine = [tensors, tuple(tensors), other][rank]
        sums = group.all_reduce(mine)
        assert type(sums) is type(mine)
        assert_close(list(sums), expected, rtol=0, atol=0)


@check
def a_list_of_outputs_is_written_in_autograds_sight(rank):
    factor = torch.ones(2)
    loss = (torch.ones(2, requires_grad=True) * factor).sum()
    tensors = [torch.ones(1), factor]
    muster.torch.group_of().all_reduce(tensors, out=tensors)
    assert factor.tolist() == [SIZE, SIZE]
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@check
def a_list_keeps_the_storage_that_its_call_began_with(rank):
    x = torch.ones(10_000_000)
    time.sleep(0.1 * rank)
    handle = muster.torch.group_of().all_reduce([x], async_op=True)
    x.data = torch.zeros(1)
    assert handle.result()[0].eq(SIZE).all()


@check
def one_odd_tensor_in_a_list_fails_the_call(rank):
    shrunk = torch.ones(2)
    shrunk.untyped_storage().resize_(7)
    for odd, text in [
        (shrunk, "too small"),
        (torch.ones(2, device="meta"), "is on meta"),
        (torch.ones(2, dtype=torch.uint8).view(torch.uint4), "no dtype"),
        (None, "is no tensor"),
    ]:
        tensors = [torch.ones(2), odd if rank == 1 else torch.ones(2)]
        with fails(muster.Mismatch, [1], text):
            muster.torch.group_of().all_reduce(tensors)


@check
def gradients_are_those_of_one_process(rank):
    splits = [[1, 0, 3], [2, 2, 0], [0, 1, 3]]
    cases = [
        (
            lambda x: muster.torch.all_gather(x[:, :rank], axis=-1),
            lambda xs, _: torch.cat([x[:, :i] for i, x in enumerate(xs)], -1),
        ),
        (muster.torch.all_reduce, lambda xs, _: sum(xs)),
        (lambda x: muster.torch.all_reduce(x, "mean"), lambda xs, _: sum(xs) / SIZE),
        (
            lambda x: muster.torch.reduce_scatter(x, "mean", 1, splits[0]),
            lambda xs, r: (sum(xs) / SIZE).split(splits[0], 1)[r],
        ),
        (
            lambda x: muster.torch.all_to_all(x, 1, splits[rank]),
            lambda xs, r: torch.cat(
                [x.split(s, 1)[r] for x, s in zip(xs, splits, strict=True)], 1
            ),
        ),
    ]

    def loss(y, of):
        return (y * (of + 1)).sin().sum()

    for spread, alone in cases:
        x = own(2, 4).double().requires_grad_()
        xs = [of_rank(other, 2, 4).double().requires_grad_() for other in range(SIZE)]
        y = spread(x)
        loss(y, rank).backward()
        sum(loss(alone(xs, other), other) for other in range(SIZE)).backward()
        assert_close(y, alone(xs, rank))
        assert_close(x.grad, xs[rank].grad)


@check
def mismatches_name_the_rank(rank):
    odd = rank == 1
    for call, text in [
        (
            lambda: dist.all_reduce(torch.ones((3, 2) if odd else (2, 3))),
            "Shape mismatch",
        ),
        (
            lambda: dist.all_reduce(
                torch.ones(2), dist.ReduceOp.MAX if odd else dist.ReduceOp.SUM
            ),
            "mismatch",
        ),
        (
            lambda: dist.all_gather(list(torch.ones(SIZE - odd, 2)), torch.ones(2)),
            "2 tensors for a group of 3",
        ),
        (
            lambda: dist.all_gather(
                [torch.ones(n + odd) for n in range(SIZE)], torch.ones(rank + odd)
            ),
            "mismatch",
        ),
        (
            lambda: dist.all_gather_into_tensor(torch.ones(6 + odd), torch.ones(2)),
            "has 7 elements",
        ),
        (
            lambda: dist.barrier() if odd else dist.broadcast(torch.ones(1), 0),
            "mismatch",
        ),
    ]:
        with fails(muster.Mismatch, [1], text):
            call()


@check
def tensors_without_memory_of_their_own(rank):
    part = functional.all_reduce(torch.ones(4), "sum", dist.group.WORLD)[2:]
    dist.all_reduce(part)
    assert part.tolist() == [9, 9]

    whole = torch.ones(4)
    part = whole[2:]
    if rank == 1:
        whole.untyped_storage().resize_(0)
    with fails(muster.Mismatch, [1], "storage has been freed"):
        dist.all_reduce(part)


@check
def calls_that_nobody_waits_for_are_finished(rank):
    parts = [torch.zeros(2) for _ in range(SIZE)]
    dist.all_gather(parts, own(2), async_op=True)
    dist.barrier()
    assert_close(parts, [of_rank(other, 2) for other in range(SIZE)])

    group, x = dist.new_group(), torch.ones(1)
    time.sleep(0.2 * rank)
    dist.all_reduce(x, group=group, async_op=True)
    dist.destroy_process_group(group)
    assert x.item() == SIZE


@check
def outputs_are_not_reshaped(rank):
    parts = [torch.zeros((3, 2) if rank == 1 else (2, 3)) for _ in range(SIZE)]
    for call in (dist.all_gather, lambda out, x: dist.all_to_all(out, [x] * SIZE)):
        with fails(muster.Mismatch, [1], "has the shape"):
            call(parts, own(2, 3))


@check
def a_process_groups_own_methods(rank):
    world, x = dist.group.WORLD, torch.tensor([rank])
    world.allreduce(x, op=dist.ReduceOp.MAX).wait()
    world.reduce(x, 1).wait()
    world.broadcast(tensor=x, root=1).wait()
    assert x.item() == 2 * SIZE
    with pytest.raises(TypeError):
        world.allreduce_coalesced([x], dist.ReduceOp.MAX)
    with fails(muster.Mismatch, [1], "takes one tensor"):
        world.allreduce(tensors=[x, x + 1][: 1 + (rank == 1)]).wait()


@check
def coalesced_calls_of_any_kind_share_a_work(rank):
    shared, received = own(2), torch.zeros(1)
    with dist._coalescing_manager(device=shared.device, async_ops=True) as calls:
        dist.broadcast(shared, 1, async_op=True)
        dist.irecv(received, (rank - 1) % SIZE)
        dist.isend(own(1), (rank + 1) % SIZE)
    calls.wait()
    assert_close([shared, received], [of_rank(1, 2), of_rank((rank - 1) % SIZE, 1)])

    with (
        fails(muster.Mismatch, [1], "Shape mismatch"),
        dist._coalescing_manager(device=shared.device),
    ):
        dist.broadcast(torch.ones(1 + (rank == 1)), 0, async_op=True)
    dist.barrier()


@check
def autograd_hears_of_a_write(rank):
    weight, x = torch.ones(1, requires_grad=True), torch.ones(1)
    loss = (weight * x).sum()
    muster.torch.group_of().all_reduce([x], out=[x])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@check
def a_mismatch_surfaces_in_the_backward_pass(rank):
    model = DistributedDataParallel(nn.Linear(2, 2))
    loss = model(torch.ones(1, 2)).sum()
    with pytest.raises(RuntimeError, match=r"(?s)Shape mismatch.*rank 1 \("):
        dist.all_reduce(torch.ones(1)) if rank == 1 else loss.backward()


@check
def data_loader_children_harm_nothing(rank):
    loader = torch.utils.data.DataLoader(
        range(4), 2, num_workers=2, multiprocessing_context="fork"
    )
    for index, batch in enumerate(loader):
        dist.all_reduce(batch)
        assert batch.tolist() == [6 * index, 6 * index + 3]


if __name__ == "__main__":
    run(CHECKS, sys.argv[1], "muster")
