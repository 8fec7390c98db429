"""Runs the same code on several devices, of one worker or of many."""

import atexit
import contextvars
import ctypes
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from muster import _native, _replica
from muster._collectives import Options, Seconds
from muster._errors import Failure
from muster._group import Group
from muster._input import distribute_batches
from muster._nest import flatten
from muster._replica import PerReplica, Raised, Replica, select

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class ClusterResolver:
    """Where this process stands in its cluster."""

    spec: dict[str, list[str]]
    task_type: str
    task_index: int
    master: str
    num_accelerators: int
    is_chief: bool


@dataclasses.dataclass(frozen=True)
class InputContext:
    """For reading only this process's share of the input."""

    pipeline_id: int
    num_pipelines: int
    num_replicas: int

    def per_replica_batch_size(self, global_batch_size: int) -> int:
        return _native.per_replica_batch_size(self.num_replicas, global_batch_size)


class Strategy:
    """Takes devices, and has a replica with a thread of its own on each.

    `arrangement` is "default", "one_device", "mirrored", "central_storage",
    "multi_worker_mirrored" or "remote_worker". Every process must make the same
    calls on it in the same order, from one thread at a time.
    """

    def __init__(
        self,
        arrangement: str = "default",
        devices: Iterable[str] | str = (),
        address: str | None = None,
        timeout: Seconds = None,
    ) -> None:
        names = devices.split(",") if isinstance(devices, str) else list(devices)
        self._strategy = _native.Strategy.create(
            arrangement, names, address or "", timeout
        )
        _open.add(self)
        facts = self._strategy.describe()
        self.arrangement = arrangement
        self.local_ranks: list[int] = facts["local_ranks"]
        self.local_devices: list[str] = facts["local_devices"]
        self.cluster_resolver = ClusterResolver(*facts["resolver"])
        self.input_context = InputContext(*facts["input"])
        self.size = self.input_context.num_replicas

    def run(
        self, function: Callable[..., T], *args: Any, **kwargs: Any
    ) -> PerReplica[T]:
        """Calls function(replica, *args, **kwargs) on each local replica's thread.

        Each gets its own item of any PerReplica among the arguments. If one
        raises, so does this in every process, and the strategy stays usable.
        """
        results: list[Any] = [None] * len(self.local_ranks)
        raised = Raised()
        threads: set[int] = set()

        def on_replica(local_rank: int, group: _native.Group) -> None:
            replica = Replica(Group(group), local_rank)
            _replica.current.set(replica)
            own_args, own_kwargs = select((args, kwargs), local_rank)
            results[local_rank] = function(replica, *own_args, **own_kwargs)

        def guarded(local_rank: int, group: _native.Group) -> Failure | None:
            try:
                threads.add(threading.get_ident())
                try:
                    contextvars.Context().run(on_replica, local_rank, group)
                finally:
                    threads.discard(threading.get_ident())
            except BaseException as error:
                return raised.note(error)
            return None

        with raised.as_cause():
            self._strategy.run(guarded, lambda: _interrupt(threads))
        return PerReplica(results)

    def distribute(self, make: Callable[[int], T]) -> PerReplica[T]:
        """Calls make(rank) for each local replica, on this thread."""
        return PerReplica(map(make, self.local_ranks))

    def gather(
        self,
        values: Any,
        axis: int = 0,
        name: str | None = None,
        timeout: Seconds = None,
        *,
        hint: str = "auto",
    ) -> Any:
        """Group.all_gather of all replicas' values. Each process gets one result."""
        return self._combine(
            True, values, {"axis": axis, "name": name, "timeout": timeout, "hint": hint}
        )

    def reduce(
        self,
        values: Any,
        op: str = "sum",
        axis: int | None = None,
        name: str | None = None,
        timeout: Seconds = None,
        *,
        hint: str = "auto",
    ) -> Any:
        """The same for Group.all_reduce."""
        return self._combine(
            False,
            values,
            {"op": op, "axis": axis, "name": name, "timeout": timeout, "hint": hint},
        )

    def _combine(self, gathers: bool, values: Any, options: Options) -> Any:
        count = len(values if isinstance(values, PerReplica) else self.local_ranks)
        parts = [flatten(select(values, local_rank)) for local_rank in range(count)]
        result = self._strategy.combine(gathers, [tree for tree, _ in parts], options)
        return parts[0][1](result)

    def shard(self, global_batches: Iterable[Any]) -> Iterator[PerReplica[Any]]:
        """Gives each replica its rows of each batch, which all processes have.

        A batch is a tensor or a nest, with a row for each example.
        """
        return distribute_batches(self._strategy, global_batches, sharded=True)

    def deal(self, replica_batches: Iterable[Any]) -> Iterator[PerReplica[Any]]:
        """Gives each replica one of this process's own batches at each step.

        Those that have run out get batches without rows, until all have. All of
        a step's batches are fetched first, so they must not share one buffer.
        """
        return distribute_batches(self._strategy, replica_batches, sharded=False)

    def canonical_device(self, device: str = "") -> str:
        """The full name, with missing parts from the device scopes and CPU:0."""
        return self._strategy.canonical_device(device, _replica.scopes.get())

    def close(self) -> None:
        self._strategy.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _interrupt(threads: set[int]) -> None:
    """Ctrl-C reaches only the main thread, while replicas may compute for long."""
    for thread in list(threads):
        ctypes.pythonapi.PyThreadState_SetAsyncExc(
            ctypes.c_ulong(thread), ctypes.py_object(KeyboardInterrupt)
        )


_open: "weakref.WeakSet[Strategy]" = weakref.WeakSet()


@atexit.register
def _close_all() -> None:
    for strategy in list(_open):
        strategy.close()
