"""Uses of torch.distributed, for three ranks.

    torch_uses.py FOLDER BACKEND

Each returns tensors that must not depend on the backend. They, or the use's
traceback, are saved in FOLDER.
"""

import functools
import sys
import traceback
from pathlib import Path

import muster.torch  # noqa: F401
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.distributed.nn.functional as differentiable
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

USES = {}
NEED_BACKENDS = ["wrapper_subclasses"]
SIZE = 3


def use(function):
    USES[function.__name__] = function
    return function


def network():
    torch.manual_seed(dist.get_rank())  # DDP must make them equal.
    return nn.Sequential(
        nn.Linear(8, 33), nn.BatchNorm1d(33), nn.Tanh(), nn.Linear(33, 5)
    )


def train(model, optimizer=None, steps=4, make_input=lambda: torch.randn(6, 8)):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), 0.1)
    torch.manual_seed(100 + dist.get_rank())
    for _ in range(steps):
        optimizer.zero_grad()
        model(make_input()).square().mean().backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def own(*shape, dtype=torch.float32):
    count = torch.Size(shape).numel()
    return (torch.arange(count) + 10 * dist.get_rank() + 1).reshape(shape).to(dtype)


def blanks(*shape):
    return [torch.zeros(shape) for _ in range(SIZE)]


@use
def ddp(rank):
    return train(DistributedDataParallel(network(), bucket_cap_mb=0.0002))


@use
def compiled_ddp(rank):
    """The count of frames shows that the compiler has left the backend alone."""
    model = torch.compile(DistributedDataParallel(network()), backend="aot_eager")
    return [
        *train(model),
        torch.tensor(torch._dynamo.utils.counters["frames"]["total"]),
    ]


@use
def compiled_calls(rank):
    @torch.compile(backend="eager")
    def step(x):
        dist.broadcast(x := x + 1, 1)
        dist.all_reduce(x := x * 2, async_op=True).wait()
        dist.barrier()
        return x - 1

    result = step(own(3))
    compiled = [
        code().co_filename
        for code in torch._dynamo.convert_frame.input_codes.seen
        if code()
    ]
    assert compiled and not [name for name in compiled if "/muster/torch/" in name]
    return [result]


@use
def ddp_join(rank):
    model = DistributedDataParallel(network())
    with model.join():
        return train(model, steps=2 + rank)


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(8, 2) for _ in range(4))

    def forward(self, x):
        return self.branches[dist.get_rank()](x)


@use
def ddp_unused_parameters(rank):
    torch.manual_seed(0)
    return train(DistributedDataParallel(Branches(), find_unused_parameters=True))


@use
def ddp_hooks(rank):
    low_rank = powerSGD_hook.PowerSGDState(
        None, start_powerSGD_iter=2, min_compression_rate=1
    )
    results = []
    for state, hook in [
        (None, default_hooks.allreduce_hook),
        (low_rank, powerSGD_hook.powerSGD_hook),
    ]:
        model = DistributedDataParallel(network())
        model.register_comm_hook(state, hook)
        results += train(model)
    return results


@use
def ddp_float16_hook(rank):
    model = DistributedDataParallel(network())
    model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    return [parameter.half() for parameter in train(model, steps=1)]


@use
def ddp_sparse_embedding(rank):
    torch.manual_seed(0)
    model = DistributedDataParallel(
        nn.Sequential(nn.Embedding(20, 4, sparse=True), nn.Linear(4, 2))
    )
    return train(model, make_input=lambda: torch.randint(20, (3 + rank,)))


@use
def zero(rank):
    model = DistributedDataParallel(network())
    optimizer = ZeroRedundancyOptimizer(
        model.parameters(), torch.optim.SGD, lr=0.1, momentum=0.9
    )
    parameters = train(model, optimizer)
    optimizer.consolidate_state_dict()
    state = optimizer.state_dict()["state"] if rank == 0 else {}
    return parameters + [state[key]["momentum_buffer"] for key in sorted(state)]


@use
def fsdp2(rank):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 31), nn.Tanh(), nn.Linear(31, 5))
    mesh = init_device_mesh("cpu", (SIZE,))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=mesh)
    return [parameter.full_tensor() for parameter in train(model)]


@use
def overlapping_subgroups(rank):
    groups = [dist.new_group(ranks) for ranks in ([0, 1], [1, 2], [0, 2], [0, 1])]
    tensors = [own(3) for _ in groups]
    works = [
        dist.all_reduce(x, group=group, async_op=True)
        for x, group in zip(tensors, groups, strict=True)
        if group != dist.GroupMember.NON_GROUP_MEMBER
    ]
    for work in works:
        work.wait()
    if rank > 0:
        dist.broadcast(tensors[0], src=2, group=groups[1])
        dist.destroy_process_group(groups[1])
    return tensors


@use
def objects(rank):
    gathered, at_root, shared, scattered = (
        [None] * SIZE,
        [None] * SIZE,
        [{"from": rank}],
        [None],
    )
    dist.all_gather_object(gathered, "x" * 100 * rank)
    dist.gather_object((rank, None), at_root if rank == 1 else None, dst=1)
    dist.broadcast_object_list(shared, src=2)
    dist.scatter_object_list(scattered, [[], {1}, "z"] if rank == 0 else None, src=0)
    passed = [b"sent"] if rank == 0 else [None]
    if rank < 2:
        (dist.recv_object_list if rank else dist.send_object_list)(passed, 1 - rank)
    return [
        torch.tensor(
            list(repr([gathered, at_root, shared, scattered, passed]).encode())
        )
    ]


@use
def reductions(rank):
    results = []
    for name in ("SUM", "PRODUCT", "MIN", "MAX", "BAND", "BOR", "BXOR"):
        dtypes = [torch.int64, torch.uint8] + (
            [] if name[0] == "B" else [torch.float64]
        )
        for dtype in dtypes:
            results.append(own(2, 3, dtype=dtype))
            dist.all_reduce(results[-1], getattr(dist.ReduceOp, name))
    for tensor in (
        own(4, dtype=torch.complex64),
        own(4, dtype=torch.bfloat16),
        own(),
        own(0),
        own(2) > 21,
    ):
        dist.all_reduce(tensor)
        results.append(tensor)
    return results


@use
def rooted_calls(rank):
    total, shared, part, parts = own(4), own(2, 2), torch.zeros(2, 3), blanks(2)
    dist.reduce(total, dst=1)
    dist.broadcast(shared, src=2)
    dist.scatter(part, list(own(SIZE, 2, 3)) if rank == 1 else None, src=1)
    dist.gather(own(2), parts if rank == 2 else None, dst=2)
    dist.barrier()
    return [total * (rank == 1), shared, part, *parts]


@use
def gathers_and_scatters(rank):
    parts, joined, share, listed = (
        blanks(2, 3),
        torch.zeros(2 * SIZE, 3),
        torch.zeros(2, 3),
        torch.zeros(2),
    )
    dist.all_gather(parts, own(2, 3))
    dist.all_gather_into_tensor(joined, own(2, 3))
    dist.reduce_scatter_tensor(share, own(2 * SIZE, 3))
    dist.reduce_scatter(listed, list(own(SIZE, 2)), dist.ReduceOp.MAX)
    return [*parts, joined, share, listed]


@use
def all_to_all(rank):
    even, uneven = torch.zeros(SIZE, 2), torch.zeros(SIZE * rank, 2)
    dist.all_to_all_single(even, own(SIZE, 2))
    dist.all_to_all_single(uneven, own(3, 2), [rank] * SIZE, [0, 1, 2])
    return [even, uneven]


@use
def sends(rank):
    after, before = (rank + 1) % SIZE, (rank - 1) % SIZE
    first, second, anyone, batched = (torch.zeros(n) for n in (2, 3, 1, 4))
    works = [dist.isend(own(2), after, tag=1), dist.isend(own(3), after, tag=2)]
    dist.recv(second, before, tag=2)
    dist.recv(first, before, tag=1)
    works.append(dist.isend(own(1), before, tag=3))
    source = dist.recv(anyone, tag=3)
    works += dist.batch_isend_irecv(
        [dist.P2POp(dist.isend, own(4), after), dist.P2POp(dist.irecv, batched, before)]
    )
    for work in works:
        work.wait()
    return [first, second, anyone, torch.tensor(source), batched]


@use
def coalescing(rank):
    sums, wholes, shares = [own(2), own(3)], [torch.zeros(6), torch.zeros(3)], blanks(1)
    with dist._coalescing_manager(async_ops=True) as calls:
        for x in sums:
            dist.all_reduce(x)
    calls.wait()
    with dist._coalescing_manager():
        for whole in wholes:
            dist.all_gather_into_tensor(whole, own(len(whole) // SIZE))
    with dist._coalescing_manager():
        for index, share in enumerate(shares):
            dist.reduce_scatter_tensor(share, own(SIZE) * index)
    return [*sums, *wholes, *shares]


class Wrapper(torch.Tensor):
    """Has no memory of its own, like a quantized tensor."""

    def __new__(cls, inner):
        wrapper = cls._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args, keywords=None):
        args = tree_map_only(cls, lambda x: x.inner, args)
        return function(*args, **(keywords or {}))


@use
def wrapper_subclasses(rank):
    shared, total = Wrapper(own(2)), Wrapper(own(3))
    dist.broadcast(shared, 1)
    dist.all_reduce(total)
    return [shared.inner, total.inner]


@use
def futures(rank):
    futures = [
        dist.all_reduce(own(n), async_op=True).get_future() for n in (1, 100_000)
    ]
    doubled = futures[0].then(lambda done: 2 * done.value()[0])
    with torch.inference_mode():
        parts = blanks(2)
        gathered = dist.all_gather(parts, own(2), async_op=True).get_future()
    gathered.wait()
    return [doubled.wait(), *futures[1].wait(), *(part.clone() for part in parts)]


@use
def functional_collectives(rank):
    world = dist.group.WORLD
    return [
        functional.all_reduce(own(3), "sum", world) + 0,
        functional.all_gather_tensor(own(2, 2), 1, world) + 0,
        functional.reduce_scatter_tensor(own(6), "sum", 0, world) + 0,
    ]


@use
def distributed_nn(rank):
    calls = [
        differentiable.all_reduce,
        functools.partial(differentiable.broadcast, src=1),
        lambda x: torch.cat(differentiable.all_gather(x)),
        lambda x: differentiable.all_to_all_single(torch.empty_like(x), x),
    ]
    results = []
    for call in calls:
        x = own(SIZE, 2).requires_grad_()
        y = call(x)
        (y.square() * (rank + 1)).sum().backward()
        results += [y.detach(), x.grad]
    return results


def run(uses, folder, backend):
    dist.init_process_group(backend)
    results = {}
    for name, function in uses.items():
        try:
            results[name] = function(dist.get_rank())
        except Exception:
            results[name] = traceback.format_exc()
    torch.save(results, Path(folder, f"{backend}-{dist.get_rank()}.pt"))
    dist.destroy_process_group()


if __name__ == "__main__":
    run(USES, *sys.argv[1:])
