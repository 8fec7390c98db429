"""Calls as torch.distributed waits for them."""

import concurrent.futures
import functools
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from muster._errors import Error
from muster._handle import Handle
from muster.torch import _backward
from muster.torch._compiler import never_compiled


class _Promise(concurrent.futures.Future[Any]):
    """Stands for the Handle of a Work that has no call of its own."""

    def wait(self, timeout: float | None = None) -> bool:
        return bool(concurrent.futures.wait([self], timeout).done)


Pending: TypeAlias = Handle[Any] | _Promise

# As PyTorch's WorkResult numbers them.
_SUCCESS, _TIMEOUT, _FAILURE = range(3)


def _future_of(value: object) -> Any:
    future = torch.futures.Future()
    future.set_result(value)
    return future


_SUCCEEDED = _future_of(_SUCCESS)


@never_compiled
class Done(dist.Work):
    """A blocking call that has succeeded."""

    def __init__(self, tensors: list[Any]) -> None:
        super().__init__()
        self._tensors = tensors

    def wait(self, timeout: timedelta | None = None) -> bool:
        return True

    def is_completed(self) -> bool:
        return True

    def result(self) -> list[Any]:
        return self._tensors

    def get_future(self) -> Any:
        return _future_of(self._tensors)

    def get_future_result(self) -> Any:
        return _SUCCEEDED


@never_compiled
class Work(dist.Work):
    """`tensors` is its result, once `finish` has had that of `pending`.

    Any thread may use it. The first to find that `pending` has ended runs `finish`
    and the backend's callbacks, and no wait returns before that. The program's own
    callbacks, on the future, run on a thread of muster's and under no lock.
    """

    def __init__(
        self,
        pending: Pending,
        tensors: list[Any],
        finish: Callable[[Any], object] | None = None,
    ) -> None:
        super().__init__()
        self._pending = pending
        self._tensors = tensors
        self._finish = finish
        self._lock = threading.RLock()
        self._has_ended = False
        self._callbacks: list[Callable[[], object]] = []
        self._future: Any = None
        self._future_has_ended: threading.Event | None = None
        self.error: Exception | None = None
        # Called whenever the program is told of `error`.
        self.on_heard: Callable[[Work], object] = lambda _: None

    @property
    def has_future(self) -> bool:
        return self._future is not None

    def end_unattended(self) -> None:
        """Makes it end by itself, without a wait. Call it once."""
        self.after_end(lambda: None)

    def after_end(self, callback: Callable[[], object]) -> None:
        """Calls it on a thread of muster's. It may block."""

        def end_and_call(_: object) -> None:
            self._end()
            callback()

        self._pending.add_done_callback(end_and_call)

    def when_ended(self, callback: Callable[[], object]) -> None:
        """Calls it before any wait returns. It must not block."""
        with self._lock:
            if not self._has_ended:
                self._callbacks.append(callback)
                return
        callback()

    def settle(self, seconds: float | None = None) -> bool:
        """Waits for it to end, and returns whether it has. It raises no error."""
        if not self._pending.wait(seconds):
            return False
        self._end()
        return True

    def _end(self) -> None:
        """If a signal interrupts it, the next thread that comes here goes on."""
        with self._lock:
            if not self._has_ended:
                try:
                    self._take(self._pending.result())
                except Exception as error:
                    self.error = error
                self._has_ended, self._finish = True, None
            while self._callbacks:
                self._callbacks.pop(0)()

    def _take(self, result: Any) -> None:
        if self._finish is not None:
            self._finish(result)
            # Its copies are on this thread's streams, and not on the user's.
            for device in {x.device for x in self._tensors if x.is_cuda}:
                torch.cuda.current_stream(device).synchronize()

    def wait(self, timeout: timedelta | None = None) -> bool:
        # PyTorch passes zero for no limit.
        seconds = timeout.total_seconds() if timeout else 0
        if not self.settle(seconds if seconds > 0 else None):
            raise timeout_of_wait(seconds)
        if self._future_has_ended is not None:
            self._future_has_ended.wait()  # But not for the callbacks on it.
        if error := self.exception():
            raise error
        return True

    def is_completed(self) -> bool:
        """It raises the call's error, as those who poll go on without a wait."""
        return self._pending.done() and self.wait()

    def exception(self) -> Exception | None:
        if self._pending.done():
            self._end()
        if self.error is not None:
            self.on_heard(self)
        return self.error

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    def result(self) -> list[Any]:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        """Of a recv."""
        self.wait()
        source: int = self._pending.result()[1]
        return source

    _source_rank = source_rank

    def get_future(self) -> Any:
        """An error is raised in a callback, since DDP cannot take one that is set."""
        with self._lock:
            if self._future is None:
                ended = torch.futures.Future()
                # Through a list, as a cycle through a future is never collected.
                own = [self]
                self._future = ended.then(
                    _backward.as_callback(lambda _: own.pop()._outcome())
                )
                if self._has_ended:
                    ended.set_result(None)
                else:
                    event = self._future_has_ended = threading.Event()
                    self._future.add_done_callback(lambda _: event.set())
                    self.after_end(functools.partial(ended.set_result, None))
                    if isinstance(self._pending, Handle):
                        cancel = self._pending.cancel
                        _backward.await_before_ddp(self._wait_for_ddp, cancel)
            return self._future

    def _wait_for_ddp(self, seconds: float | None) -> bool:
        assert isinstance(self._pending, Handle)
        is_agreed = self._pending._call.wait_until_agreed(seconds)
        self.exception()  # DDP is about to raise it.
        return is_agreed

    def _outcome(self) -> list[Any] | Exception:
        return self._tensors if self.error is None else self.error

    def get_future_result(self) -> Any:
        """How it ended. The flight recorder asks this of every call."""
        future = torch.futures.Future()
        self.when_ended(lambda: future.set_result(result_code(self.error)))
        return future


def timeout_of_wait(seconds: float) -> Error:
    message = f"The wait timed out after {seconds:g} s. The call goes on."
    return Error(message, "DEADLINE_EXCEEDED")


def result_code(error: Exception | None) -> int:
    if error is None:
        return _SUCCESS
    is_timeout = isinstance(error, Error) and error.code == "DEADLINE_EXCEEDED"
    return _TIMEOUT if is_timeout else _FAILURE


def failed(error: Exception) -> Work:
    ended = _Promise()
    ended.set_exception(error)
    return Work(ended, [])


def joined(works: list[Work]) -> Work:
    """Ends when all of them have, with the first error among them."""
    ended = _Promise()
    # One more than there are works, for the count that is made here.
    remaining = iter(range(len(works), -1, -1))

    def count() -> None:
        if next(remaining) == 0:
            errors = [work.error for work in works if work.error is not None]
            ended.set_exception(errors[0]) if errors else ended.set_result(None)

    whole = Work(ended, [])
    whole.on_heard = lambda _: [work.on_heard(work) for work in works]
    for work in works:
        work.after_end(count)
    count()
    whole.end_unattended()
    return whole
