"""The calls of a process group, by the names of PyTorch's Backend.

No call raises before its roll call: what is wrong with one rank's arguments takes
that rank's turn, so that all hear of it.
"""

import functools
import os
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch

from muster import _native
from muster._errors import Error, text_of
from muster._exit import at_exit
from muster._tensors import from_plain_torch
from muster.torch import _buckets, _delegation, _fsdp, _profiler, _turns, _work
from muster.torch._arguments import PLAIN_OPS, Tensors, check_one, kind_of
from muster.torch._backlog import Backlog
from muster.torch._blocking_sends import is_in_send
from muster.torch._checked import watchdog
from muster.torch._checked.delegates import Call
from muster.torch._checked.descriptions import COLLECTIVES
from muster.torch._checked.launcher import SENDS, is_blocking
from muster.torch._checked.layouts import tensors_in
from muster.torch._checked.path import CheckedPath
from muster.torch._checked.work import CheckedWork, Several
from muster.torch._compiler import never_compiled
from muster.torch._delegation import BACKEND
from muster.torch._membership import Membership, bounded
from muster.torch._plans import Plan, Planner, through_copies
from muster.torch._turns import Access
from muster.torch._work import Done, Work

_ZERO = timedelta(0)
_SHORTEST_TIMEOUT = timedelta(milliseconds=1)

# PyTorch's C++ does not always keep a backend's Python object alive.
_open: set["Calls"] = set()


def _finish_all() -> None:
    """A program that has crashed does not wait, so that the others hear of it."""
    waits = not hasattr(sys, "last_value")
    # Subgroups first, as the world's end is theirs too.
    for calls in sorted(_open, key=lambda each: each.membership.is_world):
        calls._backlog.report_unheard(waits)
        # NCCL's shutdown may wait for good for a graph that the program still holds.
        watchdog.close(calls.membership, waits, shuts_down=False)


def _disown_all() -> None:
    """A forked child has nothing to finish of its parent's calls."""
    for calls in _open:
        calls._backlog = Backlog()


at_exit(_finish_all)
os.register_at_fork(after_in_child=_disown_all)


def _for_one(tensors: Tensors, make: Callable[..., Plan]) -> Callable[..., Plan]:
    return make if len(tensors) == 1 else lambda *_: check_one(tensors)


def _is_view(tensor: Any) -> bool:
    """Whether its memory holds other values than its own, so that it is copied."""
    return bool(tensor.is_neg() or tensor.is_conj())


def _flat(lists: list[Tensors]) -> Tensors:
    return [tensor for tensors in lists for tensor in tensors]


def _delegable(host_path: Callable[..., Any]) -> Callable[..., Any]:
    """Offers the call to the checked path first."""
    name = host_path.__name__.removeprefix("_planned_")

    @functools.wraps(host_path)
    def method(self: "Calls", *args: Any) -> Any:
        if self._checked and (work := self._delegate(self._checked, Call(name, args))):
            return work
        return host_path(self, *args)

    return method


@never_compiled
class Calls:
    """A base of both the Backend and the adapter. Any thread may call it."""

    def __init__(
        self, membership: Membership, timeout: timedelta, options: Any = None
    ) -> None:
        """`options` are the program's `pg_options`, which are for a delegate."""
        self.membership = membership
        self._rank = membership.rank
        self._planner = Planner(membership.group)
        self._start = membership.group._group.start
        self._backlog = Backlog()
        self._timeout = timeout
        self._longest_timeout = bounded(timedelta.max)
        self._collectives = 0
        # Weak, as an exception in the program may leave it open for good.
        self._coalesced: weakref.WeakKeyDictionary[Work, None] | None = None
        self._delegated: list[CheckedWork] = []  # In a coalescing block.
        self._checked: CheckedPath | None = None
        _open.add(self)
        if names := _delegation.delegates():
            self._checked = CheckedPath(membership, names, timeout, options)
        self._has_buckets = "cpu" not in names and _buckets.can_serve(membership.group)
        self._is_direct = "cpu" not in names and not _native.checks_finite()
        self._pool: _fsdp.Pool | None = None
        if "cpu" not in names and membership.group.gpu is None:
            self._pool = _fsdp.Pool(membership.group)

    @property
    def supports_coalescing(self) -> bool:
        """With it, batch_isend_irecv gives only one Work."""
        return self._checked is not None and self._checked.coalesces()

    def _timeout_of(self, opts: Any) -> timedelta:
        timeout = self._timeout
        if opts is not None and (given := opts.timeout) >= _ZERO:  # Unset is -1 ms.
            timeout = given
        return max(min(timeout, self._longest_timeout), _SHORTEST_TIMEOUT)

    def _delegate(self, path: CheckedPath, call: Call) -> Any:
        """Returns None if the call is for muster's own path."""
        self.membership.check()
        opts = None if call.method in SENDS else call.args[-1]
        try:
            work = path.run(call, self._timeout_of(opts))
            if isinstance(work, CheckedWork):
                work = self._follow(work, call)
        except Exception as error:
            work = _work.failed(error)
            self._attend(work, is_collective=opts is not None)
        self._collectives += work is not None and opts is not None
        return work

    def _follow(self, work: CheckedWork, call: Call) -> Any:
        if _profiler.is_profiling():
            name = COLLECTIVES[call.method].lower()
            name = "recvAnySource" if call.method == "recv_anysource" else name
            inputs = tensors_in(call.args[1:]) or tensors_in(call.args)
            work.tracked.when_ended(_profiler.begin_event(name, inputs))
        if is_blocking(call):
            return Done(work.result())
        if self._coalesced is not None and not work.is_open_batch:
            self._delegated.append(work)
        return work

    def _run(
        self,
        name: str,
        access: Access,
        opts: Any,
        make: Callable[..., Plan],
        *args: Any,
    ) -> Any:
        """Runs the plan that `make(*args)` gives. A send or a recv has no `opts`."""
        self.membership.check()
        plan = _turns.plan_in_turn(access, lambda: self._plan(name, access, make, args))
        self._collectives += opts is not None
        timeout = self._timeout_of(opts)
        tensors = access.writes or access.reads

        end_event = None
        if _profiler.is_profiling():
            end_event = _profiler.begin_event(name, access.reads or access.writes)
        blocks = is_in_send() if opts is None else not getattr(opts, "asyncOp", True)
        if blocks and end_event is None and name != "recvAnySource":
            try:
                result = plan.start(timeout=timeout)
                if plan.finish is not None:
                    plan.finish(result)
                return Done(tensors)
            except Exception as error:
                work = _work.failed(error)
        else:
            work = Work(
                plan.start(timeout=timeout, async_op=True), tensors, plan.finish
            )
            _turns.hold_turn(work, access, plan.copies)
        if end_event is not None:
            work.when_ended(end_event)
        self._attend(work, is_collective=opts is not None)
        return work

    def _attend(self, work: Work, is_collective: bool) -> None:
        self._backlog.add(work, is_collective)
        if self._coalesced is not None:
            self._coalesced[work] = None
        work.end_unattended()

    def _plan(
        self,
        name: str,
        access: Access,
        make: Callable[..., Plan],
        args: tuple[Any, ...],
    ) -> Plan:
        try:
            if not any(map(_is_view, access.reads + access.writes)):
                return make(*args)
            return through_copies(make, list(filter(_is_view, access.writes)), *args)
        except Exception as error:
            return self._planner.refusal(f"{name}: {text_of(error)}")

    def _if_root(self, opts: Any, tensors: Tensors) -> Tensors:
        return tensors if opts.rootRank == self._rank else []

    def allreduce(self, tensors: Tensors, opts: Any) -> Any:
        """The commonest call, a blocking one on a plain tensor, needs no plan."""
        if (
            self._is_direct
            and not getattr(opts, "asyncOp", True)
            and len(tensors) == 1
            and (op := PLAIN_OPS.get(kind_of(opts.reduceOp)))
            and not (_turns.are_any_copying() or _profiler.is_profiling())
            and (tree := from_plain_torch(tensors)) is not None
        ):
            self.membership.check()
            self._collectives += 1
            options = {"op": op, "timeout": self._timeout_of(opts)}
            try:
                self._start("all_reduce", tree, tree, options, True).check()
                return Done(tensors)
            except Exception as error:
                self._attend(work := _work.failed(error), is_collective=True)
                return work
        return self._planned_allreduce(tensors, opts)

    @_delegable
    def _planned_allreduce(self, tensors: Tensors, opts: Any) -> Any:
        name = "sparse_all_reduce" if tensors and tensors[0].is_sparse else "all_reduce"
        access = Access(tensors, tensors)
        make = _for_one(tensors, self._planner.all_reduce)
        return self._run(name, access, opts, make, tensors, opts.reduceOp)

    @_delegable
    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Any:
        access, make = Access(tensors, tensors), self._planner.all_reduce
        return self._run("all_reduce", access, opts, make, tensors, opts.reduceOp)

    def allreduce_sparse(self, tensors: Tensors, opts: Any) -> Any:
        return Calls.allreduce(self, tensors, opts)

    @_delegable
    def reduce(self, tensors: Tensors, opts: Any) -> Any:
        access = Access(tensors, self._if_root(opts, tensors))
        args = tensors, opts.reduceOp, opts.rootRank
        make = _for_one(tensors, self._planner.reduce)
        return self._run("reduce", access, opts, make, *args)

    @_delegable
    def broadcast(self, tensors: Tensors, opts: Any) -> Any:
        is_root = opts.rootRank == self._rank
        access = Access(tensors, []) if is_root else Access([], tensors)
        make = _for_one(tensors, self._planner.broadcast)
        return self._run("broadcast", access, opts, make, tensors, opts.rootRank)

    @_delegable
    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        parts = _flat(outputs)
        make = _for_one(inputs, self._planner.all_gather)
        return self._run(
            "all_gather", Access(inputs, parts), opts, make, parts, *inputs
        )

    def allgather_coalesced(
        self, outputs: list[Tensors], inputs: Tensors, opts: Any
    ) -> Any:
        access, make = Access(inputs, _flat(outputs)), self._planner.all_gather_several
        return self._run("all_gather", access, opts, make, outputs, inputs)

    @_delegable
    def all_gather_single(self, whole: Any, own: Any, opts: Any) -> Any:
        if self._pool is not None:
            self._pool.serve_fsdp()
        return Calls.all_gather_single_coalesced(self, [whole], [own], opts)

    @_delegable
    def all_gather_single_coalesced(
        self, wholes: Tensors, inputs: Tensors, opts: Any
    ) -> Any:
        access, make = Access(inputs, wholes), self._planner.gather_stacked
        return self._run("all_gather", access, opts, make, wholes, inputs, None)

    @_delegable
    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        parts = self._if_root(opts, _flat(outputs))
        access, make = Access(inputs, parts), _for_one(inputs, self._planner.gather)
        return self._run("gather", access, opts, make, parts, *inputs, opts.rootRank)

    @_delegable
    def gather_single(self, whole: Any, own: Any, opts: Any) -> Any:
        wholes = self._if_root(opts, [whole])
        access, make = Access([own], wholes), self._planner.gather_stacked
        return self._run("gather", access, opts, make, wholes, [own], opts.rootRank)

    @_delegable
    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Any:
        parts = self._if_root(opts, _flat(inputs))
        access, make = Access(parts, outputs), _for_one(outputs, self._planner.scatter)
        return self._run("scatter", access, opts, make, *outputs, parts, opts.rootRank)

    @_delegable
    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Any:
        parts = _flat(inputs)
        access = Access(parts, outputs)
        make = _for_one(outputs, self._planner.reduce_scatter)
        args = *outputs, parts, opts.reduceOp
        return self._run("reduce_scatter", access, opts, make, *args)

    @_delegable
    def reduce_scatter_single(self, own: Any, whole: Any, opts: Any) -> Any:
        return Calls.reduce_scatter_single_coalesced(self, [own], [whole], opts)

    @_delegable
    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, wholes: Tensors, opts: Any
    ) -> Any:
        access, make = Access(wholes, outputs), self._planner.reduce_scatter_stacked
        args = outputs, wholes, opts.reduceOp
        return self._run("reduce_scatter", access, opts, make, *args)

    @_delegable
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        access, make = Access(inputs, outputs), self._planner.all_to_all
        return self._run("all_to_all", access, opts, make, outputs, inputs)

    @_delegable
    def all_to_all_single(
        self,
        output: Any,
        whole: Any,
        output_splits: list[int],
        input_splits: list[int],
        opts: Any,
    ) -> Any:
        access, make = Access([whole], [output]), self._planner.all_to_all_stacked
        args = output, whole, output_splits, input_splits
        return self._run("all_to_all", access, opts, make, *args)

    @_delegable
    def send(self, tensors: Tensors, to: int, tag: int) -> Any:
        make = self._planner.send
        return self._run("send", Access(tensors, []), None, make, tensors, to, tag)

    @_delegable
    def recv(self, tensors: Tensors, source: int, tag: int) -> Any:
        make = self._planner.recv
        return self._run("recv", Access([], tensors), None, make, tensors, source, tag)

    @_delegable
    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        access, make = Access([], tensors), self._planner.recv
        return self._run("recvAnySource", access, None, make, tensors, None, tag)

    def barrier(self, opts: Any) -> Any:
        backlog, earlier = self._backlog, self._backlog.due_at_barrier()
        finish_delegated = self._checked and self._checked.begin_barrier()

        def finish(_: object) -> None:
            backlog.raise_unheard(earlier)
            if finish_delegated:
                finish_delegated()

        plan = Plan(self._planner.barrier, finish)
        return self._run("barrier", Access([], []), opts, lambda: plan)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Any barrier names all the ranks that it lacks."""
        Calls.barrier(self, opts).wait()

    def start_coalescing(self) -> None:
        """muster's own calls start at once all the same. Only their Work is joined."""
        self._coalesced, self._delegated = weakref.WeakKeyDictionary(), []
        if self._checked is not None:
            self._checked.start_coalescing()

    def end_coalescing(self) -> Any:
        own, self._coalesced = list(self._coalesced or ()), None
        works: list[Any] = self._delegated
        self._delegated = []
        if self._checked is not None:
            works += self._checked.end_coalescing()
        if own or not works:
            works.append(_work.joined(own))
        return works[0] if len(works) == 1 else Several(works)

    def eager_connect_single_device(self, device: Any) -> None:
        if self._checked is not None:
            self._checked.connect(device, self._timeout)

    # The daemon's memory or NCCL's, from which each can reduce without a copy.

    def supports_tensor_alloc(self, device: Any) -> bool:
        """PyTorch's C++ passes only an index, which for a CPU is -1.

        FSDP passes a device. It asks in every step, and new pages are slow.
        """
        if isinstance(device, int) and device == -1 and self._has_buckets:
            return True
        kind = getattr(
            device, "type", None if device == -1 else _delegation.accelerator()
        )
        backend = self._checked and self._checked.backend_for(kind)
        if isinstance(device, int) and backend:
            device = torch.device(kind, device)
        return bool(backend and backend.supports_tensor_alloc(device))

    def allocate_tensor(self, size: int, *, dtype: Any, device: Any) -> Any:
        if torch.device(device).type == "cpu" and self._has_buckets:
            return _buckets.allocate(self.membership.group, size, dtype)
        backend = self._delegates_backend(device)
        return backend.allocate_tensor(size, dtype=dtype, device=device)

    @property
    def mem_allocator(self) -> Any:
        return self._delegates_backend().mem_allocator

    def register_mem_pool(self, *args: Any, **keywords: Any) -> None:
        self._delegates_backend().register_mem_pool(*args, **keywords)

    def deregister_mem_pool(self, *args: Any) -> None:
        self._delegates_backend().deregister_mem_pool(*args)

    def _delegates_backend(self, device: Any = None) -> Any:
        if (
            self._checked is not None
            and device is None
            and torch.accelerator.is_available()
        ):
            index = torch.accelerator.current_device_index()
            device = torch.device(_delegation.accelerator(), index)
        backend = (
            self._checked and device and self._checked.connect(device, self._timeout)
        )
        if not backend:
            raise Error("This needs a delegate, such as NCCL.", "UNIMPLEMENTED")
        return backend

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def abort(self) -> None:
        self._backlog.report_unheard(waits=False)
        self.membership.group.abort("its process group was aborted")
        watchdog.await_abort(self.membership)
        self._pool = None
        _open.discard(self)

    def shutdown(self) -> None:
        try:
            self._backlog.report_unheard(waits=True)
            watchdog.close(self.membership, waits=True, shuts_down=True)
        finally:
            self._pool = None
            self.membership.close()
            _open.discard(self)

    def getBackendName(self) -> str:  # noqa: N802
        return BACKEND

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def _set_sequence_number_for_group(self) -> None:
        """It starts at zero on every rank, so there is nothing to agree on."""
