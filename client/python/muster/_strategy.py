"""Runs the same code on several devices, of one worker or of many."""

import contextvars
import ctypes
import dataclasses
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Self, TypeVar

from muster import _native, _replica, _uses
from muster._collectives import Options, Seconds, call_options
from muster._errors import Failure
from muster._exit import at_exit
from muster._group import Group
from muster._input import distribute_batches
from muster._nest import flatten, flatten_out, mark_written
from muster._replica import PerReplica, Raised, Replica, device_scope, select

T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class ClusterResolver:
    """Where this process stands in its cluster.

    Attributes:
        spec: The workers' addresses, by job and index.
        task_type: The job of this process's worker, such as "worker".
        task_index: That worker's index in its job.
        master: That worker's address.
        num_accelerators: That worker's GPUs.
        is_chief: Whether this is the one process that holds rank 0.
    """

    spec: dict[str, list[str]]
    task_type: str
    task_index: int
    master: str
    num_accelerators: int
    is_chief: bool


@dataclasses.dataclass(frozen=True)
class InputContext:
    """What a process needs to read only its own share of the input.

    Attributes:
        pipeline_id: This process's number.
        num_pipelines: The number of processes.
        num_replicas: The number of replicas in all processes.
    """

    pipeline_id: int
    num_pipelines: int
    num_replicas: int

    def per_replica_batch_size(self, global_batch_size: int) -> int:
        """Divides a batch among the replicas, and raises unless that is even."""
        return _native.per_replica_batch_size(self.num_replicas, global_batch_size)


class Strategy:
    """Takes devices, and has a replica with a thread of its own on each.

    `arrangement` is "default", "one_device", "mirrored", "central_storage",
    "multi_worker_mirrored" or "remote_worker". Every process must make the same
    calls on it in the same order, from one thread at a time.

    ```python
    with muster.Strategy("mirrored", ["cpu:0", "cpu:1"]) as strategy:
        seen = muster.Variable(
            strategy, 0, synchronization="on_read", aggregation="sum"
        )
        for batch in strategy.shard(batches):
            strategy.run(lambda replica, rows: seen.assign_add(len(rows)), batch)
        print(seen.save())
    ```

    Attributes:
        size (int): The number of replicas in all processes.
        local_ranks (list[int]): This process's ranks.
        local_devices (list[str]): The full names of their devices.
        cluster_resolver (ClusterResolver): This process's place in the cluster.
        input_context (InputContext): Its share of the input.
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
        out: Any = None,
        key: int | None = None,
        hint: str = "auto",
        padded: bool = False,
        strict: bool = False,
        return_sizes: bool = False,
    ) -> Any:
        """Gives each process the `Group.all_gather` of all replicas' values."""
        options = call_options(
            name, key, timeout, hint, axis=axis, padded=padded, strict=strict
        )
        result, sizes = self._combine(_uses.JOIN, values, out, options)
        return (result, sizes) if return_sizes else result

    def reduce(
        self,
        values: Any,
        op: str = "sum",
        axis: int | None = None,
        name: str | None = None,
        timeout: Seconds = None,
        *,
        out: Any = None,
        key: int | None = None,
        hint: str = "auto",
        compression: str | None = None,
    ) -> Any:
        """Gives each process the `Group.all_reduce` of all replicas' values."""
        options = call_options(
            name, key, timeout, hint, op=op, axis=axis, compression=compression
        )
        return self._combine(_uses.reduction(axis), values, out, options)[0]

    def _combine(
        self, use: _uses.Use, values: Any, out: Any, options: Options
    ) -> tuple[Any, list[int]]:
        count = len(values if isinstance(values, PerReplica) else self.local_ranks)
        trees, rebuilds = [], []
        for local_rank in range(count):
            own = select(values, local_rank)
            # So that a Variable gives that replica's copy.
            with device_scope(self.local_devices[local_rank % len(self.local_ranks)]):
                tree, rebuild = flatten(own, use, options, out)
            trees.append(tree)
            rebuilds.append(rebuild)
        out_tree = None
        if out is not None and trees:
            out_tree = flatten_out(out, select(values, 0), use, options)
            mark_written(out, out_tree)
        gathers = use is _uses.JOIN
        result, sizes = self._strategy.combine(gathers, trees, out_tree, options)
        return rebuilds[0](result) if out is None else out, sizes

    def shard(self, global_batches: Iterable[Any]) -> Iterator[PerReplica[Any]]:
        """Gives each replica its rows of each batch, which all processes have.

        A batch is a tensor or a nest, with a row for each example.
        """
        return distribute_batches(self, global_batches, sharded=True)

    def deal(self, replica_batches: Iterable[Any]) -> Iterator[PerReplica[Any]]:
        """Gives each replica one of this process's own batches at each step.

        A batch may be a single example, so `deal(np.arange(100))` gives two replicas
        0 and 1, and then 2 and 3. Those that have run out get batches without rows,
        until all have.
        """
        return distribute_batches(self, replica_batches, sharded=False)

    def canonical_device(self, device: str = "") -> str:
        """Returns the full name, with missing parts from device scopes and CPU:0."""
        return self._strategy.canonical_device(device, _replica.scopes.get())

    def close(self) -> None:
        """Leaves the cluster, and gives up the devices."""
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


def _close_all() -> None:
    for strategy in list(_open):
        strategy.close()


at_exit(_close_all)
