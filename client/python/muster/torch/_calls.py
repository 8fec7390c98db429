"""The calls of a process group, by the names of PyTorch's Backend.

No call raises before its roll call: what is wrong with one rank's arguments takes
that rank's turn, so that all hear of it.
"""

import os
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from muster._errors import text_of
from muster._exit import at_exit
from muster.torch import _profiler, _turns, _work
from muster.torch._backlog import Backlog
from muster.torch._compiler import never_compiled
from muster.torch._membership import BACKEND, Membership
from muster.torch._plans import Plan, Planner, Tensors, through_copies
from muster.torch._turns import Access
from muster.torch._work import Done, Work

_ZERO = timedelta(0)
_SHORTEST_TIMEOUT = timedelta(milliseconds=1)

# PyTorch's C++ does not always keep a backend's Python object alive.
_open: set["Calls"] = set()


def _finish_all() -> None:
    """A program that has crashed does not wait, so that the others hear of it."""
    for calls in list(_open):
        calls._backlog.report_unheard(waits=not hasattr(sys, "last_value"))


def _disown_all() -> None:
    """A forked child has nothing to finish of its parent's calls."""
    for calls in _open:
        calls._backlog = Backlog()


at_exit(_finish_all)
os.register_at_fork(after_in_child=_disown_all)


def _for_one(tensors: Tensors, make: Callable[..., Plan]) -> Callable[..., Plan]:
    """Gloo would take several for as many more ranks. NCCL refuses them too."""

    def refuse(*_: object) -> Plan:
        raise ValueError(f"it takes one tensor, and was given {len(tensors)}")

    return make if len(tensors) == 1 else refuse


def _is_view(tensor: Any) -> bool:
    """Whether its memory holds other values than its own, so that it is copied."""
    return bool(tensor.is_neg() or tensor.is_conj())


def _flat(lists: list[Tensors]) -> Tensors:
    return [tensor for tensors in lists for tensor in tensors]


@never_compiled
class Calls:
    """A base of both the Backend and the adapter. Any thread may call it."""

    supports_coalescing = False  # With it, batch_isend_irecv gives only one Work.

    def __init__(self, membership: Membership, timeout: timedelta) -> None:
        self.membership = membership
        self._rank = membership.rank
        self._planner = Planner(membership.group)
        self._backlog = Backlog()
        self._timeout = timeout
        self._collectives = 0
        # Weak, as an exception in the program may leave it open for good.
        self._coalesced: weakref.WeakKeyDictionary[Work, None] | None = None
        _open.add(self)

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
        timeout = self._timeout
        if opts is not None:
            self._collectives += 1
            if (given := opts.timeout) >= _ZERO:  # PyTorch's "unset" is -1 ms.
                timeout = given
        timeout = max(timeout, _SHORTEST_TIMEOUT)
        tensors = access.writes or access.reads

        end_event = None
        if _profiler.is_profiling():
            end_event = _profiler.begin_event(name, access.reads or access.writes)
        if end_event is None and not getattr(opts, "asyncOp", True):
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
        self._backlog.add(work, is_collective=opts is not None)
        if self._coalesced is not None:
            self._coalesced[work] = None
        work.end_unattended()
        return work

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
        name = "sparse_all_reduce" if tensors and tensors[0].is_sparse else "all_reduce"
        access = Access(tensors, tensors)
        make = _for_one(tensors, self._planner.all_reduce)
        return self._run(name, access, opts, make, tensors, opts.reduceOp)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Any:
        access, make = Access(tensors, tensors), self._planner.all_reduce
        return self._run("all_reduce", access, opts, make, tensors, opts.reduceOp)

    def allreduce_sparse(self, tensors: Tensors, opts: Any) -> Any:
        return Calls.allreduce(self, tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any) -> Any:
        access = Access(tensors, self._if_root(opts, tensors))
        args = tensors, opts.reduceOp, opts.rootRank
        make = _for_one(tensors, self._planner.reduce)
        return self._run("reduce", access, opts, make, *args)

    def broadcast(self, tensors: Tensors, opts: Any) -> Any:
        is_root = opts.rootRank == self._rank
        access = Access(tensors, []) if is_root else Access([], tensors)
        make = _for_one(tensors, self._planner.broadcast)
        return self._run("broadcast", access, opts, make, tensors, opts.rootRank)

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

    def all_gather_single(self, whole: Any, own: Any, opts: Any) -> Any:
        return Calls.all_gather_single_coalesced(self, [whole], [own], opts)

    def all_gather_single_coalesced(
        self, wholes: Tensors, inputs: Tensors, opts: Any
    ) -> Any:
        access, make = Access(inputs, wholes), self._planner.gather_stacked
        return self._run("all_gather", access, opts, make, wholes, inputs, None)

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Any:
        parts = self._if_root(opts, _flat(outputs))
        access, make = Access(inputs, parts), _for_one(inputs, self._planner.gather)
        return self._run("gather", access, opts, make, parts, *inputs, opts.rootRank)

    def gather_single(self, whole: Any, own: Any, opts: Any) -> Any:
        wholes = self._if_root(opts, [whole])
        access, make = Access([own], wholes), self._planner.gather_stacked
        return self._run("gather", access, opts, make, wholes, [own], opts.rootRank)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Any:
        parts = self._if_root(opts, _flat(inputs))
        access, make = Access(parts, outputs), _for_one(outputs, self._planner.scatter)
        return self._run("scatter", access, opts, make, *outputs, parts, opts.rootRank)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Any:
        parts = _flat(inputs)
        access = Access(parts, outputs)
        make = _for_one(outputs, self._planner.reduce_scatter)
        args = *outputs, parts, opts.reduceOp
        return self._run("reduce_scatter", access, opts, make, *args)

    def reduce_scatter_single(self, own: Any, whole: Any, opts: Any) -> Any:
        return Calls.reduce_scatter_single_coalesced(self, [own], [whole], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, wholes: Tensors, opts: Any
    ) -> Any:
        access, make = Access(wholes, outputs), self._planner.reduce_scatter_stacked
        args = outputs, wholes, opts.reduceOp
        return self._run("reduce_scatter", access, opts, make, *args)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any) -> Any:
        access, make = Access(inputs, outputs), self._planner.all_to_all
        return self._run("all_to_all", access, opts, make, outputs, inputs)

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

    def send(self, tensors: Tensors, to: int, tag: int) -> Any:
        make = self._planner.send
        return self._run("send", Access(tensors, []), None, make, tensors, to, tag)

    def recv(self, tensors: Tensors, source: int, tag: int) -> Any:
        make = self._planner.recv
        return self._run("recv", Access([], tensors), None, make, tensors, source, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Any:
        access, make = Access([], tensors), self._planner.recv
        return self._run("recvAnySource", access, None, make, tensors, None, tag)

    def barrier(self, opts: Any) -> Any:
        backlog, earlier = self._backlog, self._backlog.due_at_barrier()
        plan = Plan(self._planner.barrier, lambda _: backlog.raise_unheard(earlier))
        return self._run("barrier", Access([], []), opts, lambda: plan)

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        """Any barrier names all the ranks that it lacks."""
        Calls.barrier(self, opts).wait()

    def start_coalescing(self) -> None:
        """Calls start at once all the same. Only their Work is joined."""
        self._coalesced = weakref.WeakKeyDictionary()

    def end_coalescing(self) -> Work:
        works, self._coalesced = list(self._coalesced or ()), None
        return _work.joined(works)

    def set_timeout(self, timeout: timedelta) -> None:
        self._timeout = timeout

    def abort(self) -> None:
        self._backlog.report_unheard(waits=False)
        self.membership.group.abort("its process group was aborted")
        _open.discard(self)

    def shutdown(self) -> None:
        try:
            self._backlog.report_unheard(waits=True)
        finally:
            self.membership.close()
            _open.discard(self)

    def getBackendName(self) -> str:  # noqa: N802
        return BACKEND

    def _get_sequence_number_for_group(self) -> int:
        return self._collectives

    def _set_sequence_number_for_group(self) -> None:
        """It starts at zero on every rank, so there is nothing to agree on."""
