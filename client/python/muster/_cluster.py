"""Real daemons on this host, for tests and for jobs that need no other."""

import threading
from collections.abc import Callable, Iterable
from typing import Self, TypeVar

from muster import _native
from muster._collectives import Seconds
from muster._errors import Error
from muster._group import Group, connect

T = TypeVar("T")


class LocalCluster:
    """Starts daemons on this host, as for a test.

    Each item of `devices` makes a worker, and is a count or names as in "gpu:0,gpu:1".
    The daemons end when it closes, or when this process ends, however that is.

    ```python
    with muster.LocalCluster([2, 2]) as cluster:
        cluster.run(lambda group: group.all_reduce(1))  # [4, 4, 4, 4]
    ```

    Attributes:
        size (int): The number of devices on all workers.
    """

    def __init__(self, devices: Iterable[int | str] = (1,)) -> None:
        self._cluster: _native.LocalCluster | None = _native.LocalCluster.start(
            [str(each) for each in devices]
        )
        self.size = self._cluster.size

    def options_for(self, rank: int) -> dict[str, str]:
        """Returns the arguments with which a rank connects, from any process."""
        if self._cluster is None:
            raise Error("The cluster has been closed.", "FAILED_PRECONDITION")
        if not 0 <= rank < self.size:
            raise IndexError(f"There is no rank {rank} in a cluster of {self.size}.")
        return self._cluster.options_for(rank)

    def run(self, replica: Callable[[Group], T], timeout: Seconds = None) -> list[T]:
        """Calls replica(group) for each device on a thread of its own.

        It returns their results by rank, or raises the exception that came first.
        """
        results: dict[int, T] = {}
        errors: list[BaseException] = []
        groups: list[Group] = []

        def run_rank(rank: int, options: dict[str, str]) -> None:
            group = None
            try:
                group = connect(
                    options["address"],
                    options["device"],
                    timeout,
                    token=options["token"],
                )
                groups.append(group)
                results[rank] = replica(group)
            except BaseException as error:
                errors.append(error)
            # Only now, as its leaving gives the others errors of their own.
            if group is not None:
                group.close()

        threads = [
            threading.Thread(
                target=run_rank, args=(rank, self.options_for(rank)), daemon=True
            )
            for rank in range(self.size)
        ]
        try:
            for thread in threads:
                thread.start()
            for thread in threads:
                thread.join()
        except KeyboardInterrupt:
            for group in groups:
                group.abort("it was interrupted")
            raise
        if errors:
            raise errors[0]
        return [results[rank] for rank in range(self.size)]

    def close(self) -> None:
        """Stops the daemons."""
        self._cluster = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
