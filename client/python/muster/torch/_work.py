"""A call as torch.distributed waits for it."""

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from muster._handle import Handle


class Work(dist.Work):
    """`tensors` is its result, once `finish` has had the call's."""

    def __init__(
        self,
        handle: Handle[Any],
        tensors: list[Any],
        finish: Callable[[Any], object] | None = None,
    ) -> None:
        super().__init__()
        self._handle = handle
        self._tensors = tensors
        self._finish = finish
        self._lock = threading.Lock()
        self._future: Any = None
        self.backlog: Backlog | None = None

    def wait(self, timeout: timedelta | None = None) -> bool:
        # PyTorch passes zero for no limit.
        seconds = timeout.total_seconds() if timeout else 0
        try:
            self._take(self._handle.result(seconds if seconds > 0 else None))
        except TimeoutError as error:
            raise RuntimeError(*error.args) from None  # As Gloo's is.
        finally:
            if self.backlog is not None and self._handle.done():
                self.backlog.discard(self)
        return True

    def _take(self, result: Any) -> None:
        with self._lock:
            if self._finish is not None:
                self._finish(result)
                self._finish = None
                # Its copies are on this thread's streams, and not on the user's.
                for device in {
                    tensor.device for tensor in self._tensors if tensor.is_cuda
                }:
                    torch.cuda.current_stream(device).synchronize()

    def result(self) -> list[Any]:
        self.wait()
        return self._tensors

    def get_future(self) -> Any:
        """An error is raised in a callback, since DDP cannot take one that is set."""
        with self._lock:
            if self._future is None:
                ended = torch.futures.Future()
                # Through a list, as a cycle through a future is never collected.
                pending = [self]
                self._future = ended.then(lambda _: pending.pop().result())
                self._handle.add_done_callback(lambda _: ended.set_result(None))
            return self._future

    def is_completed(self) -> bool:
        """Callers that poll this read the tensors without a wait."""
        if not self._handle.done():
            return False
        self.exception()
        return True

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> Exception | None:
        try:
            if self._handle.done():
                self.wait()
        except Exception as error:
            return error
        return None

    def synchronize(self) -> None:
        self.wait()

    def _source_rank(self) -> int:
        """Of a recv."""
        source: int = self._handle.result()[1]
        return source

    source_rank = _source_rank


class Backlog:
    """Collectives that nobody has waited for, oldest first.

    Programs count on a later barrier, or on the group's end, to finish them.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._works: dict[Work, None] = {}

    def add(self, work: Work) -> Work:
        while (oldest := self._oldest()) is not None and oldest.is_completed():
            self.discard(oldest)
        with self._lock:
            self._works[work] = None
        work.backlog = self
        return work

    def _oldest(self) -> Work | None:
        with self._lock:
            return next(iter(self._works), None)

    def discard(self, work: Work) -> None:
        with self._lock:
            self._works.pop(work, None)

    def so_far(self) -> list[Work]:
        with self._lock:
            return list(self._works)


def wait_for_all(works: list[Work]) -> None:
    """Raises the first error, once all have ended."""
    errors = []
    for work in works:
        try:
            work.wait()
        except RuntimeError as error:
            errors.append(error)
    if errors:
        raise errors[0]
