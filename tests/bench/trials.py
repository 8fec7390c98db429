"""The calls that are timed, each with its input and the check of its result."""

import contextlib
import copy
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np
from libraries import Library
from targets import Case


class Trial(NamedTuple):
    """Only `call` is timed. It takes what `prepare` returns."""

    prepare: Callable[[], Any]
    call: Callable[[Any], Any]
    is_right: Callable[[Any], bool]


def _terms(library: Library, case: Case) -> tuple[Any, Any]:
    """This rank's input and the sum of all, which no dtype rounds."""
    dtype = np.dtype(ml_dtypes.bfloat16 if case.dtype == "bfloat16" else case.dtype)
    pattern, count = np.arange(1, 24), case.size // dtype.itemsize
    factors = library.rank + 1, sum(range(library.size + 1))
    own, total = (
        np.resize((pattern * factor).astype(dtype), count) for factor in factors
    )
    return own, total


def _same_bits(result: Any, expected: Any) -> bool:
    return np.array_equal(np.asarray(result).view(np.uint32), expected.view(np.uint32))


def _sum(library: Library, case: Case) -> Trial:
    own, total = _terms(library, case)
    tensor = library.tensor(own, case.memory)
    return Trial(
        lambda: library.refill(tensor, own),
        library.sum,
        lambda result: _same_bits(result, total),
    )


def _list(library: Library, case: Case) -> Trial:
    own, total = _terms(library, case)
    parts = np.array_split(own, 1000)
    return Trial(
        lambda: [library.tensor(part, case.memory) for part in parts],
        library.sum,
        lambda result: _same_bits(np.concatenate(result), total),
    )


def _new_sums(library: Library, case: Case, count: int) -> Trial:
    """Of a list, whose results the call allocates."""
    own, total = _terms(library, case)
    parts = [library.tensor(part) for part in np.array_split(own, count)]
    return Trial(
        lambda: parts,
        library.new_sums,
        lambda result: _same_bits(np.concatenate(result), total),
    )


def _gather(library: Library, case: Case) -> Trial:
    """Rank r has r + 1 times the case's size."""
    width = math.isqrt(case.size // 4)
    parts = []
    for rank in range(library.size):
        shape = [width, width]
        shape[case.axis] *= rank + 1
        parts.append(np.random.default_rng(rank).random(shape, np.float32))
    tensor, whole = (
        library.tensor(parts[library.rank]),
        np.concatenate(parts, case.axis),
    )
    return Trial(
        lambda: tensor,
        lambda x: library.gather(x, case.axis),
        lambda result: _same_bits(result, whole),
    )


def _move(library: Library, case: Case) -> Trial:
    """Another call of torch.distributed's, on two ranks. Each input has that size."""
    import torch
    import torch.distributed as dist

    rank, half = library.rank, case.size // 8
    first, second = (torch.arange(2 * half) % 23 + 1.0 + 100 * r for r in range(2))
    own, mine = (first, second)[rank], slice(rank * half, (rank + 1) * half)
    expected, call = {
        "broadcast": (first, lambda out: dist.broadcast(out if rank else own, 0)),
        "send": (first, lambda out: dist.recv(out, 0) if rank else dist.send(own, 1)),
        "all_gather": (
            torch.cat([first, second]),
            lambda out: dist.all_gather_into_tensor(out, own),
        ),
        "reduce_scatter": (
            (first + second)[mine],
            lambda out: dist.reduce_scatter_tensor(out, own),
        ),
        "all_to_all": (
            torch.cat([first[mine], second[mine]]),
            lambda out: dist.all_to_all_single(out, own),
        ),
    }[case.kind]
    out = torch.empty_like(expected)
    result = own if rank == 0 and case.kind in ("broadcast", "send") else out
    return Trial(out.zero_, call, lambda _: torch.equal(result, expected))


def _network_and_batches(library: Library) -> tuple[Any, Any]:
    """25 million parameters, and a batch of 4 for each rank."""
    import torch

    torch.manual_seed(0)
    network = torch.nn.Sequential(*(torch.nn.Linear(2048, 2048) for _ in range(6)))
    return network, torch.randn(library.size, 4, 2048)


def _step(library: Library, _: Case, alone: bool = False) -> Trial:
    """Forward and backward under DDP."""
    import torch

    network, batches = _network_and_batches(library)
    reference = copy.deepcopy(network)
    reference(batches[library.rank] if alone else batches).sum(-1).mean().backward()
    model = torch.nn.parallel.DistributedDataParallel(network)

    def step(_: None) -> None:
        with model.no_sync() if alone else contextlib.nullcontext():
            model(batches[library.rank]).sum(-1).mean().backward()

    def is_right(_: None) -> bool:
        pairs = zip(network.parameters(), reference.parameters(), strict=True)
        return all((a.grad - b.grad).abs_().max() < 1e-4 for a, b in pairs)

    return Trial(model.zero_grad, step, is_right)


def _sharded_step(library: Library, _: Case) -> Trial:
    """The same step under FSDP2, with each layer gathered by itself."""
    import torch
    from torch.distributed.fsdp import fully_shard

    network, batches = _network_and_batches(library)
    reference = copy.deepcopy(network)
    reference(batches).sum(-1).mean().backward()
    expected = [
        x.grad.chunk(library.size)[library.rank] for x in reference.parameters()
    ]
    mesh = torch.distributed.init_device_mesh("cpu", (library.size,))
    for module in (*network, network):
        fully_shard(module, mesh=mesh)

    def is_right(_: None) -> bool:
        pairs = zip(network.parameters(), expected, strict=True)
        return all((a.grad.to_local() - b).abs_().max() < 1e-4 for a, b in pairs)

    return Trial(
        network.zero_grad,
        lambda _: network(batches[library.rank]).sum(-1).mean().backward(),
        is_right,
    )


def _training(library: Library, case: Case) -> Trial:
    """A whole step through six layers of the case's width, with 32 rows a rank."""
    import torch

    torch.manual_seed(0)
    layers = (torch.nn.Linear(case.size, case.size) for _ in range(6))
    network = torch.nn.Sequential(*layers)
    optimizer = torch.optim.SGD(network.parameters(), 1e-3)
    batch = torch.randn(32 * library.size, case.size)
    step = library.trainer(network, optimizer)

    def expected() -> Any:
        bias = network[-1].bias.detach()
        with torch.no_grad():
            return bias - 1e-3 * 2 * network(batch).mean(0)

    def call(bias: Any) -> Any:
        step(batch, lambda out: out.square().sum(-1).mean())
        return bias

    return Trial(
        expected, call, lambda bias: (network[-1].bias - bias).abs().max() < 1e-6
    )


TRIALS: dict[str, Callable[[Library, Case], Trial]] = {
    "sum": _sum,
    "list": _list,
    "new sum": functools.partial(_new_sums, count=1),
    "new sums": functools.partial(_new_sums, count=1000),
    "gather": _gather,
    **dict.fromkeys(
        ("broadcast", "all_gather", "reduce_scatter", "all_to_all", "send"), _move
    ),
    "training": _training,
    "step": _step,
    "sharded step": _sharded_step,
    "lone step": functools.partial(_step, alone=True),
}
