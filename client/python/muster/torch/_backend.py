"""torch.distributed's calls as muster's.

Every call is started at once, and none raises before its roll call: what is wrong
with one rank's arguments takes that rank's turn, so that all hear of it.
"""

import functools
import hashlib
import warnings
from collections.abc import Callable, Sequence
from datetime import timedelta
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from muster._collectives import Collectives
from muster._errors import Error, Mismatch, text_of
from muster._group import Group
from muster._nest import Refusal
from muster.torch._work import Backlog, Work, wait_for_all

BACKEND = "muster"

Tensors: TypeAlias = list[Any]

_OPS = {
    "SUM": "sum",
    "PREMUL_SUM": "sum",
    "AVG": "mean",
    "PRODUCT": "prod",
    "MIN": "min",
    "MAX": "max",
    "BAND": "and",
    "BOR": "or",
    "BXOR": "xor",
}


def _takes_its_turn(method: Callable[..., Work]) -> Callable[..., Work]:
    @functools.wraps(method)
    def call(self: "ProcessGroup", *args: Any, **kwargs: Any) -> Work:
        try:
            work = method(self, *args, **kwargs)
        except Exception as error:
            refusal = Refusal(f"{method.__name__}: {text_of(error)}")
            work = Work(self._calls.broadcast(refusal, async_op=True), [])
        return self._backlog.add(work)

    return call


def _listed(tensors: Any) -> Tensors:
    return [tensors] if isinstance(tensors, torch.Tensor) else list(tensors)


def _reduction(tensors: Tensors, opts: Any) -> tuple[Tensors, str]:
    """The terms and the op. `opts` may be the ReduceOp alone, or None."""
    op = getattr(opts, "reduceOp", opts)
    name = "SUM" if op is None else getattr(op, "op", op).name
    if name == "PREMUL_SUM":
        tensors = [tensor.detach() * op.factor for tensor in tensors]
    return tensors, _OPS[name]


def _root(opts: Any) -> int:
    root: int = getattr(opts, "rootRank", opts or 0)
    return root


def _copy(targets: Sequence[Any], sources: Sequence[Any]) -> None:
    """Through `data`, which may be written on any thread and in any mode."""
    for target, source in zip(targets, sources, strict=True):
        target.data.copy_(source.reshape(target.shape))


def _check_parts(parts: Tensors, like: Any, size: int) -> None:
    if len(parts) != size:
        raise ValueError(f"there are {len(parts)} tensors for a group of {size}")
    if others := {part.dtype for part in parts} - {like.dtype}:
        raise TypeError(f"the tensors are both {like.dtype} and {others.pop()}")


def _check_count(what: str, tensor: Any, count: int) -> None:
    if tensor.numel() != count:
        raise ValueError(f"{what} has {tensor.numel()} elements, and needs {count}")


def _check_shape(what: str, tensor: Any, like: Any) -> None:
    """Dimensions of 1 do not count."""
    if tensor.squeeze().shape != like.squeeze().shape:
        raise ValueError(
            f"{what} has the shape {list(tensor.shape)}, and needs {list(like.shape)}"
        )


def _joined(parts: Tensors) -> Any:
    return torch.cat([part.detach().reshape(-1) for part in parts])


def _title_of(parts: Tensors) -> str:
    """Parts that travel flat leave their shapes for the roll call to compare."""
    title = "parts of " + ", ".join(str(list(part.shape)) for part in parts)
    if len(title) < 200:
        return title
    return f"{title[:150]}... ({hashlib.sha256(title.encode()).hexdigest()[:16]})"


class ProcessGroup(dist.ProcessGroup):
    def __init__(self, group: Group, timeout: timedelta) -> None:
        super().__init__(group.rank, group.size)
        self.group = group
        # torch.distributed writes to tensors behind autograd's back.
        self._calls = Collectives(group._group, tells_autograd=False)
        self._backlog = Backlog()
        self._timeout = timeout
        self._name = ""
        self._description = ""

    def _options(self, opts: Any = None) -> dict[str, Any]:
        timeout = getattr(opts, "timeout", None)
        is_set = timeout is not None and timeout > timedelta(0)
        return {"timeout": timeout if is_set else self._timeout, "async_op": True}

    @_takes_its_turn
    def allreduce(self, tensors: Any, opts: Any = None, op: Any = None) -> Work:
        tensors = _listed(tensors)
        terms, op = _reduction(tensors, opts if op is None else op)
        if not any(tensor.is_sparse for tensor in tensors):
            return Work(
                self._calls.all_reduce(terms, op, tensors, **self._options(opts)),
                tensors,
            )

        def finish(sums: Tensors) -> None:
            for tensor, total in zip(tensors, sums, strict=True):
                with torch.inference_mode(tensor.is_inference()), torch.no_grad():
                    tensor.copy_(total)

        return Work(
            self._calls.all_reduce(terms, op, **self._options(opts)), tensors, finish
        )

    @_takes_its_turn
    def reduce(
        self, tensors: Any, opts: Any = None, op: Any = None, root: int | None = None
    ) -> Work:
        """`opts` may be the root alone."""
        tensors, opts = _listed(tensors), opts if root is None else root
        terms, op = _reduction(tensors, getattr(opts, "reduceOp", op))
        return Work(
            self._calls.reduce(terms, _root(opts), op, tensors, **self._options(opts)),
            tensors,
        )

    @_takes_its_turn
    def broadcast(
        self, tensors: Any, opts: Any = None, root: int | None = None
    ) -> Work:
        tensors, opts = _listed(tensors), opts if root is None else root
        return Work(
            self._calls.broadcast(tensors, _root(opts), tensors, **self._options(opts)),
            tensors,
        )

    @_takes_its_turn
    def allgather(self, outputs: list[Any], inputs: Any, opts: Any = None) -> Work:
        if isinstance(inputs, torch.Tensor):
            outputs, inputs = [outputs], [inputs]
        (parts,), (own,) = outputs, inputs
        _check_parts(parts, own, self.size())
        _check_shape("the input", own, parts[self.rank()])
        if all(part.shape == parts[0].shape for part in parts):
            handle = self._calls.all_gather(own.unsqueeze(0), **self._options(opts))
            return Work(handle, parts, lambda whole: _copy(parts, whole))
        handle = self._calls.all_gather(
            own.reshape(-1), name=_title_of(parts), **self._options(opts)
        )
        counts = [part.numel() for part in parts]
        return Work(handle, parts, lambda whole: _copy(parts, whole.split(counts)))

    @_takes_its_turn
    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        """`outputs` has a list for each rank."""
        columns = [list(column) for column in zip(*outputs, strict=True)]
        for column, own in zip(columns, inputs, strict=True):
            _check_parts(column, own, self.size())
            for part in column:
                _check_shape("an output", part, own)

        def finish(wholes: Tensors) -> None:
            for column, whole in zip(columns, wholes, strict=True):
                _copy(column, whole)

        handle = self._calls.all_gather(
            [own.unsqueeze(0) for own in inputs], **self._options(opts)
        )
        return Work(handle, [tensor for column in columns for tensor in column], finish)

    @_takes_its_turn
    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        return self._gather_stacked(outputs, inputs, None, opts)

    def all_gather_single(self, output: Any, own: Any, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [own], opts)

    @_takes_its_turn
    def gather_single(self, output: Any, own: Any, opts: Any) -> Work:
        return self._gather_stacked([output], [own], _root(opts), opts)

    def _gather_stacked(
        self, outputs: Tensors, inputs: Tensors, root: int | None, opts: Any
    ) -> Work:
        options = self._options(opts)
        gather = (
            self._calls.all_gather
            if root is None
            else functools.partial(self._calls.gather, root=root)
        )
        rows = [own.unsqueeze(0) for own in inputs]
        if root not in (None, self.rank()):
            return Work(gather(rows, **options), [])
        for output, own in zip(outputs, inputs, strict=True):
            _check_parts([output], own, 1)
            _check_count("the output", output, own.numel() * self.size())
        if not all(output.is_contiguous() for output in outputs):
            return Work(
                gather(rows, **options), outputs, lambda wholes: _copy(outputs, wholes)
            )
        stacks = [
            output.view(self.size(), *own.shape)
            for output, own in zip(outputs, inputs, strict=True)
        ]
        return Work(gather(rows, out=stacks, **options), outputs)

    @_takes_its_turn
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        (own,) = inputs
        parts = outputs[0] if _root(opts) == self.rank() else []
        if _root(opts) == self.rank():
            _check_parts(parts, own, self.size())
        for part in parts:
            _check_shape("an output", part, own)
        handle = self._calls.gather(
            own.unsqueeze(0), _root(opts), **self._options(opts)
        )
        return Work(handle, parts, lambda whole: _copy(parts, whole if parts else []))

    @_takes_its_turn
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        (own,) = outputs
        whole = None
        if _root(opts) == self.rank():
            _check_parts(inputs[0], own, self.size())
            whole = torch.stack([part.detach() for part in inputs[0]])
        return Work(
            self._calls.scatter(
                whole, _root(opts), out=own.unsqueeze(0), **self._options(opts)
            ),
            outputs,
        )

    @_takes_its_turn
    def reduce_scatter(
        self, outputs: Tensors, inputs: list[Tensors], opts: Any = None
    ) -> Work:
        (own,), (parts,) = outputs, inputs
        _check_parts(parts, own, self.size())
        _check_shape("the output", own, parts[self.rank()])
        (whole,), op = _reduction([_joined(parts)], opts)
        splits = [part.numel() for part in parts]
        handle = self._calls.reduce_scatter(
            whole,
            op,
            0,
            splits,
            own.new_empty(own.numel()),
            _title_of(parts),
            **self._options(opts),
        )
        return Work(handle, outputs, lambda share: _copy(outputs, [share]))

    @_takes_its_turn
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        terms, op = _reduction(inputs, opts)
        stacks = []
        for own, whole in zip(outputs, terms, strict=True):
            _check_count("the input", whole, own.numel() * self.size())
            stacks.append(whole.reshape(self.size(), *own.shape))
        rows = [own.unsqueeze(0) for own in outputs]
        return Work(
            self._calls.reduce_scatter(stacks, op, out=rows, **self._options(opts)),
            outputs,
        )

    def reduce_scatter_single(self, own: Any, whole: Any, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([own], [whole], opts)

    @_takes_its_turn
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        _check_parts(inputs, inputs[0], self.size())
        _check_parts(outputs, inputs[0], self.size())
        _check_shape("its own output", outputs[self.rank()], inputs[self.rank()])
        counts = [part.numel() for part in outputs]

        def finish(received: tuple[Any, list[int]]) -> None:
            self._check_received(received[1], counts)
            _copy(outputs, received[0].split(counts))

        handle = self._calls.all_to_all(
            _joined(inputs),
            0,
            [part.numel() for part in inputs],
            outputs[0].new_empty(sum(counts)),
            return_sizes=True,
            **self._options(opts),
        )
        return Work(handle, outputs, finish)

    @_takes_its_turn
    def all_to_all_single(
        self,
        output: Any,
        whole: Any,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any = None,
    ) -> Work:
        for tensor, splits in ((whole, input_splits), (output, output_splits)):
            if not splits and len(tensor) % self.size() != 0:
                raise ValueError(
                    f"{len(tensor)} rows do not split evenly among {self.size()} ranks"
                )
        expected = list(output_splits) or [len(output) // self.size()] * self.size()
        handle = self._calls.all_to_all(
            whole, 0, input_splits, output, return_sizes=True, **self._options(opts)
        )
        return Work(
            handle,
            [output],
            lambda received: self._check_received(received[1], expected),
        )

    def _check_received(self, received: list[int], expected: list[int]) -> None:
        """The roll call has compared only their sums, so the others cannot know."""
        if received != expected:
            message = (
                f"Split mismatch in all_to_all: rank {self.rank()} expected "
                f"{expected}, but was sent {received}."
            )
            self.group.abort(message)
            raise Mismatch(message, "INVALID_ARGUMENT", [self.rank()])

    def send(self, tensors: Tensors, to: int, tag: int) -> Work:
        return Work(self._calls.send(tensors, to, tag, **self._options()), tensors)

    def recv(self, tensors: Tensors, source: int | None, tag: int) -> Work:
        return Work(
            self._calls.recv(
                source, tag, tensors, return_source=True, **self._options()
            ),
            tensors,
        )

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self.recv(tensors, None, tag)

    def barrier(self, opts: Any = None) -> Work:
        earlier = self._backlog.so_far()
        handle = self._calls.barrier(**self._options(opts))
        return Work(handle, [], lambda _: wait_for_all(earlier))

    def monitored_barrier(
        self, timeout: timedelta | None = None, wait_all_ranks: bool = False
    ) -> None:
        """Any barrier names all the ranks that it lacks."""
        self.barrier(SimpleNamespace(timeout=timeout)).wait()

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def abort(self) -> None:
        self.group.abort("its process group was aborted")

    def shutdown(self) -> None:
        try:
            wait_for_all(self._backlog.so_far())
        except RuntimeError as error:
            # Raising would leave torch.distributed half destroyed.
            warnings.warn(
                f"A call that nobody waited for has failed. {error}", stacklevel=3
            )
        finally:
            self.group.close()

    # The same calls, by the names of other callers and of other releases.
    allreduce_coalesced = allreduce
    _allgather_base = all_gather_single
    allgather_into_tensor_coalesced = all_gather_single_coalesced
    _reduce_scatter_base = reduce_scatter_single
    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced
    alltoall_base = all_to_all_single
    recvAnysource = recv_anysource  # noqa: N815

    # What PyTorch would ask of the C++ backend that this group does not have.
    supports_coalescing = False
    supports_splitting = False

    @property
    def _device_types(self) -> list[Any]:
        return [torch.device("cpu")]

    def _get_backend(self, _device: object) -> "ProcessGroup":
        return self

    def getBackendName(self) -> str:  # noqa: N802
        return BACKEND

    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._name = name

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    def setGroupDesc(self, description: str) -> None:  # noqa: N802
        self._description = description


def group_of(group: Any = None) -> Group:
    """The muster.Group behind a process group, or behind the default one."""
    if isinstance(group, Group):
        return group
    found = dist.group.WORLD if group is None else group
    if isinstance(found, ProcessGroup):
        return found.group
    raise Error(
        f'This needs a process group of the backend "{BACKEND}", not {found!r}.',
        "FAILED_PRECONDITION",
    )
