"""muster as a whole ProcessGroup, for PyTorch 2.11 to 2.13.

There Python cannot define a Backend. A group that a backend's factory returns takes
the place of PyTorch's own, for all devices, and its calls skip the dispatcher.
"""

import sys
from collections.abc import Callable
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from muster._errors import Error
from muster.torch._calls import Calls
from muster.torch._delegation import BACKEND
from muster.torch._membership import Membership

_UNSET = timedelta(milliseconds=-1)
# PyTorch's names for the arguments before the options, in their order in any call.
_LEADING = (
    *("tensor", "tensors"),
    *("output", "outputs", "output_tensor", "output_tensors", "output_lists"),
    *("input", "inputs", "input_tensor", "input_tensors", "input_list"),
    *("output_split_sizes", "input_split_sizes"),
)


def _options(
    root: int = 0, op: Any = dist.ReduceOp.SUM, timeout: timedelta | None = None
) -> Any:
    timeout = _UNSET if timeout is None else timeout
    return SimpleNamespace(rootRank=root, reduceOp=op, timeout=timeout)


def _nested(value: Any, depth: int) -> Any:
    """Puts a tensor, or a list of them, into lists until it is that deep."""
    if isinstance(value, list) and not value:
        return value
    inner = value
    while isinstance(inner, list | tuple):
        inner, depth = inner[0] if inner else None, depth - 1
    for _ in range(depth):
        value = [value]
    return value


def _method(call: Callable[..., Any], depths: tuple[int, ...], *short_form: str) -> Any:
    """`call` with ProcessGroup's overloads, and out of torch.compile's sight.

    Its first arguments are tensors in lists of these depths. After them come either
    the options, or the arguments that `short_form` names.
    """

    def method(self: Calls, *args: Any, opts: Any = None, **keywords: Any) -> Any:
        args += tuple(keywords.pop(name) for name in _LEADING if name in keywords)
        tensors, rest = args[: len(depths)], args[len(depths) :]
        if len(rest) == 1 and hasattr(rest[0], "timeout"):
            opts, rest = rest[0], ()
        names = short_form if opts is None else ()
        if len(rest) > len(names) or not keywords.keys() <= set(names):
            raise TypeError(f"{call.__name__}() does not take these arguments")
        if opts is None:
            opts = _options(**dict(zip(names, rest, strict=False)), **keywords)
        return call(self, *map(_nested, tensors, depths), opts)

    return torch.compiler.disable(method)


class ProcessGroup(Calls, dist.ProcessGroup):
    def __init__(
        self, store: Any, membership: Membership, timeout: timedelta, options: Any
    ) -> None:
        dist.ProcessGroup.__init__(self, membership.rank, membership.size)
        Calls.__init__(self, membership, timeout, options)
        self._store = store
        self._name = ""
        self._description = ""
        self._batch_lacks = 0  # The sends and receives that have yet to come.

    allreduce = _method(Calls.allreduce, (1,), "op", "timeout")
    allreduce_coalesced = _method(Calls.allreduce_coalesced, (1,))
    reduce = _method(Calls.reduce, (1,), "root", "op", "timeout")
    broadcast = _method(Calls.broadcast, (1,), "root", "timeout")
    allgather = _method(Calls.allgather, (2, 1), "timeout")
    allgather_coalesced = _method(Calls.allgather_coalesced, (2, 1))
    gather = _method(Calls.gather, (2, 1), "root", "timeout")
    scatter = _method(Calls.scatter, (1, 2), "root", "timeout")
    reduce_scatter = _method(Calls.reduce_scatter, (1, 2), "op", "timeout")
    alltoall = _method(Calls.alltoall, (1, 1))
    barrier = _method(Calls.barrier, (), "timeout")
    recv_anysource = recvAnysource = torch.compiler.disable(Calls.recv_anysource)  # noqa: N815

    # These have had two names.
    all_gather_single = _allgather_base = _method(Calls.all_gather_single, (0, 0))
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _method(
        Calls.all_gather_single_coalesced, (1, 1)
    )
    reduce_scatter_single = _reduce_scatter_base = _method(
        Calls.reduce_scatter_single, (0, 0)
    )
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _method(
        Calls.reduce_scatter_single_coalesced, (1, 1)
    )
    all_to_all_single = alltoall_base = _method(
        Calls.all_to_all_single, (0, 0, 0, 0), "timeout"
    )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def send(self, tensors: Any, dstRank: int, tag: int) -> Any:  # noqa: N803
        return self._counted(Calls.send(self, tensors, dstRank, tag))

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def recv(self, tensors: Any, srcRank: int, tag: int) -> Any:  # noqa: N803
        return self._counted(Calls.recv(self, tensors, srcRank, tag))

    def expect_batch(self, count: int) -> None:
        """The next so many sends and receives are launched together."""
        self._batch_lacks = count
        self.start_coalescing()

    def _counted(self, work: Any) -> Any:
        if self._batch_lacks > 0:
            self._batch_lacks -= 1
            if self._batch_lacks == 0:
                self.end_coalescing()
        return work

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        Calls.monitored_barrier(self, _options(timeout=timeout), wait_all_ranks)

    def _start_coalescing(self, _device: object) -> None:
        self.start_coalescing()

    def _end_coalescing(self, _device: object) -> Any:
        return self.end_coalescing()

    # What PyTorch would ask of the C++ backend that this group does not have.
    supports_splitting = False
    _set_default_timeout = Calls.set_timeout

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu")]

    def _get_backend(self, _device: object) -> "ProcessGroup":
        return self

    def get_group_store(self) -> Any:
        return self._store

    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._name = name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def setGroupDesc(self, description: str) -> None:  # noqa: N802
        self._description = description


def _announce_batches() -> None:
    """batch_isend_irecv coalesces only in PyTorch's own class of process group.

    Without that, two ranks that each send and then receive would deadlock in NCCL. It
    begins by checking its list, which is the one place to learn of a batch.
    """
    check = dist.distributed_c10d._check_p2p_op_list

    def check_and_announce(operations: list[Any]) -> None:
        check(operations)
        group = operations[0].group or dist.group.WORLD
        if isinstance(group, ProcessGroup) and group.supports_coalescing:
            group.expect_batch(len(operations))

    dist.distributed_c10d._check_p2p_op_list = check_and_announce


_announce_batches()


def create(options: Any, backend_options: object = None) -> Any:
    # PyTorch does not pass on what was asked for, so only its frame can tell.
    asked = sys._getframe(1).f_locals.get("backend_config")
    if asked is not None and set(asked.get_device_backend_map().values()) != {BACKEND}:
        raise Error(
            f'On PyTorch {torch.__version__}, "{BACKEND}" cannot share a process group '
            f'with another backend, as "{asked}" asks. Make a group for each backend, '
            "or use PyTorch 2.14 or later.",
            "UNIMPLEMENTED",
        )
    return ProcessGroup(
        options.store,
        Membership.from_options(options),
        options.timeout,
        backend_options,
    )
