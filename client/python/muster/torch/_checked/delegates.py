"""A backend of PyTorch's, made as PyTorch would, behind the little that muster needs.

This is for any backend that works like an accelerator's: a call returns at once, a
wait only orders a stream, and an abort may end kernels with garbage in their outputs.
nccl.py and gloo.py have what is particular to those two.
"""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, ClassVar, NamedTuple, TypeAlias

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from muster._errors import Error
from muster.torch._arguments import Tensors, kind_of
from muster.torch._checked import threads
from muster.torch._membership import Membership

# The delegate's own timeout must never come before muster's.
_LATER = timedelta(minutes=1)
_UNSET = timedelta(milliseconds=-1)
_FOR_GOOD = 1e9  # Seconds.

# By method: its name in ProcessGroup before 2.13, and the class of its options.
_METHODS = {
    "allreduce": ("", "AllreduceOptions"),
    "allreduce_coalesced": ("", "AllreduceCoalescedOptions"),
    "reduce": ("", "ReduceOptions"),
    "broadcast": ("", "BroadcastOptions"),
    "allgather": ("", "AllgatherOptions"),
    "all_gather_single": ("_allgather_base", "AllgatherOptions"),
    "all_gather_single_coalesced": (
        "allgather_into_tensor_coalesced",
        "AllgatherOptions",
    ),
    "gather": ("", "GatherOptions"),
    "gather_single": ("", "GatherOptions"),
    "scatter": ("", "ScatterOptions"),
    "reduce_scatter": ("", "ReduceScatterOptions"),
    "reduce_scatter_single": ("_reduce_scatter_base", "ReduceScatterOptions"),
    "reduce_scatter_single_coalesced": (
        "reduce_scatter_tensor_coalesced",
        "ReduceScatterOptions",
    ),
    "alltoall": ("", "AllToAllOptions"),
    "all_to_all_single": ("alltoall_base", "AllToAllOptions"),
}


# It is given the delegate's error, or None.
OnReady: TypeAlias = Callable[[BaseException | None], object]


class Call(NamedTuple):
    """A method of PyTorch's Backend, and its arguments."""

    method: str
    args: tuple[Any, ...]


class Setup(NamedTuple):
    """What a delegate is made from."""

    name: str
    device: Any
    membership: Membership
    store: Any
    timeout: timedelta
    options: Any  # The program's `pg_options`, or None.
    connects_now: bool


class Probe:
    """Tells whether a launch has finished, and raises the delegate's error."""

    def __init__(self, ask: Callable[[], bool]) -> None:
        self._ask = ask
        # One that fires after the launch has finished.
        self.event: Any = None

    def __call__(self) -> bool:
        # A call that has failed may release its stream too, so the delegate is asked.
        has_fired = self.event is not None and self.event.query()
        return self._ask() or has_fired


class Launch:
    """Calls that the delegate has. Without a `work`, it ran them on the stream."""

    def __init__(self, work: Any, device: Any, probe: Probe | None) -> None:
        self._work = work
        self._device = device
        # None in a capture, where nothing runs.
        self.probe = probe

    def hand_over(self, _seconds: float) -> bool:
        """Lets the current stream use the results. False if it needs more time."""
        if self._work is not None:
            if self.probe is not None:
                self.probe()  # NCCL's wait would answer an error with an abort.
            self._work.wait()
        self._mark_stream()
        return True

    def is_completed(self) -> bool:
        """Well or not. It may know that sooner than the probe."""
        return self._work is not None and bool(self._work.is_completed())

    def when_ready(self, callback: OnReady) -> None:
        """Calls it with the delegate's error, or else on a stream that may use them."""

        def call_after(step: Callable[[], object]) -> None:
            try:
                step()
                self._mark_stream()
            except Exception as error:
                callback(error)
            else:
                callback(None)

        try:
            future = self._work and self._work.get_future()
        except RuntimeError:  # It has none, or has failed. A wait tells which.
            future = None
        if future is None:
            call_after(lambda: self.hand_over(_FOR_GOOD))
        else:
            future.add_done_callback(lambda done: call_after(done.value))

    def _mark_stream(self) -> None:
        if self.probe is not None and self.probe.event is None:
            self.probe.event = event_on(self._device)


def event_on(device: Any) -> Any:
    """One that follows the work on its current stream. None for a CPU."""
    if device.type == "cpu":
        return None
    return torch.accelerator.current_stream(device).record_event()


class Delegate:
    """Its launches may come from any thread, and an abort from another meanwhile."""

    # Whether a call that has ended without an error is always right.
    is_exact = False
    # Whether it may be given a call on which the ranks turn out to disagree.
    survives_mismatch = True
    # Or else it pairs sends and receives by their order alone.
    matches_tags = False
    # Calls with these take muster's own path.
    lacks: ClassVar[frozenset[object]] = frozenset()

    def __init__(self, setup: Setup) -> None:
        self.device = setup.device
        self._timeout = setup.timeout
        self._threads = threading.local()
        membership = setup.membership
        # A process group has the same methods in every release, as a backend has not.
        self._group = dist.ProcessGroup(setup.store, membership.rank, membership.size)
        self.backend = self._make_backend(
            setup._replace(timeout=setup.timeout + _LATER)
        )
        if isinstance(self.backend, dist.ProcessGroup):
            self._group = self.backend
        else:
            kind = dist.ProcessGroup.BackendType.CUSTOM
            self._group._set_default_backend(kind)
            self._group._register_backend(
                torch.device(self.device.type), kind, self.backend
            )
            self._group._set_group_name(membership.name)
        self.coalesces = bool(getattr(self.backend, "supports_coalescing", False))
        if setup.connects_now and self.backend.supports_splitting:
            self.backend.eager_connect_single_device(self.device)

    @staticmethod
    def connects_pairs() -> bool:
        """Whether a first send needs its receiver alone, and not the whole group."""
        return True

    @classmethod
    def takes(cls, method: str, args: tuple[Any, ...], tensors: Tensors) -> bool:
        """It depends on nothing that ranks may rightly differ in."""
        if method in cls.lacks:
            return False
        for tensor in tensors:
            if tensor.is_sparse or tensor.dtype in cls.lacks:
                return False
        op = getattr(args[-1], "reduceOp", None)
        return op is None or kind_of(op) not in cls.lacks

    def launch(
        self, calls: list[Call], is_batch: bool, device: Any, timeout: timedelta
    ) -> Launch:
        if timeout > self._timeout:
            self._timeout = timeout
            self._group.set_timeout(timeout + _LATER)
        if not is_batch:
            return self._launch_of(self._start(*calls[0]), calls[0].method, device)
        self._group._start_coalescing(device)
        try:
            for call in calls:
                self._start(*call)
        finally:
            work = self._group._end_coalescing(device)
        return self._launch_of(work, "", device)

    def prepare_thread(self) -> None:
        """Readies one of muster's own, before that touches an event."""
        if not getattr(self._threads, "is_ready", False):
            self._threads.is_ready = True
            if self.device.type != "cpu" and threads.is_own():
                self._adopt_thread()

    def _adopt_thread(self) -> None:
        """On a new thread, the end of an event would make a context on GPU 0."""
        torch.accelerator.set_device_index(self.device)

    def is_capturing(self) -> bool:
        """Whether calls on the current stream go into a graph."""
        module = getattr(torch, self.device.type, None)
        return bool(getattr(module, "is_current_stream_capturing", bool)())

    def synchronize(self) -> None:
        """Waits for all work on its device."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)

    def abort(self) -> None:
        self._group.abort()

    def shutdown(self) -> None:
        self._group.shutdown()

    def _start(self, method: str, args: tuple[Any, ...]) -> Any:
        if method not in _METHODS:
            return getattr(self._group, method)(*args)
        old_name, options = _METHODS[method]
        start = getattr(self._group, method, None) or getattr(self._group, old_name)
        return start(*args[:-1], _without_timeout(args[-1], getattr(c10d, options)))

    def _launch_of(self, work: Any, _method: str, device: Any) -> Launch:
        probe = None if self.is_capturing() else Probe(self._question_for(work))
        return Launch(work, device, probe)

    def _question_for(self, work: Any) -> Callable[[], bool]:
        if work is None:
            return lambda: self.device.type == "cpu"  # Or else the event tells.
        return lambda: work.is_completed() and work.wait() is not False

    def _make_backend(self, setup: Setup) -> Any:
        name, membership = setup.name, setup.membership
        getattr(dist.Backend, "_ensure_backend_registered", str)(name)
        plugin = dist.Backend._plugins.get(name.upper())
        if plugin is None:
            return _make_built_in(setup)
        if not plugin.extended_api:
            return plugin.creator_fn(
                setup.store, membership.rank, membership.size, setup.timeout
            )
        given = c10d._DistributedBackendOptions()
        given.store, given.timeout = setup.store, setup.timeout
        given.group_rank, given.group_size = membership.rank, membership.size
        given.group_id = membership.name
        given.global_ranks_in_group = membership.global_ranks
        if hasattr(given, "process_group"):
            given.process_group = self._group
        return plugin.creator_fn(given, setup.options)


def _make_built_in(setup: Setup) -> Any:
    """Of a release in which PyTorch's own backends are no plugins."""
    name, membership = setup.name, setup.membership
    place = setup.store, membership.rank, membership.size
    if name == "gloo":
        return dist.ProcessGroupGloo(*place, timeout=setup.timeout)
    kind = getattr(c10d, f"ProcessGroup{name.upper()}", None)
    if name not in ("nccl", "xccl") or kind is None:
        raise Error(
            f'PyTorch {torch.__version__} has no backend "{name}" to delegate to.',
            "UNIMPLEMENTED",
        )
    options = setup.options or kind.Options()
    options._timeout = setup.timeout
    options.global_ranks_in_group = membership.global_ranks
    options.group_name = membership.name
    return kind(*place, options)


def _without_timeout(opts: Any, kind: Any) -> Any:
    if isinstance(opts, kind) and opts.timeout == _UNSET:
        return opts
    own = kind()
    for field in ("reduceOp", "rootRank", "asyncOp"):
        if hasattr(own, field) and hasattr(opts, field):
            value = getattr(opts, field)
            is_bare = isinstance(value, dist.ReduceOp.RedOpType)
            setattr(own, field, dist.ReduceOp(value) if is_bare else value)
    return own
