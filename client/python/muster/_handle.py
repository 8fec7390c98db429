"""Calls that are under way, and the threads that run their callbacks."""

import contextlib
import functools
import itertools
import os
import sys
import threading
from collections.abc import Callable, Generator
from typing import Any, Generic, TypeAlias, TypeVar

from muster import _native
from muster._exit import at_exit

T = TypeVar("T")
_Notifier: TypeAlias = _native.Call | _native.Check


class _Callbacks:
    """A callback may wait for another's, so a thread is always kept free."""

    def __init__(self) -> None:
        self._lock = threading.Condition()
        self._running = 0
        self._stopped = False
        self._tokens = itertools.count()
        self._waiting: dict[int, Callable[[], object]] = {}
        self._idle_threads = 0

    def add(self, call: _Notifier, callback: Callable[[], object]) -> None:
        with self._lock:
            token = next(self._tokens)
            self._waiting[token] = callback
            self._keep_one_idle()
        call.notify(token)

    def _keep_one_idle(self) -> None:
        if self._idle_threads == 0:
            self._idle_threads = 1
            # No thread can start once the interpreter exits, and none is needed.
            with contextlib.suppress(RuntimeError):
                threading.Thread(target=self._serve, name="muster", daemon=True).start()

    def _serve(self) -> None:
        while True:
            self._run(_native.next_done())

    def _run(self, token: int) -> None:
        with self._lock:
            if self._stopped:
                return
            callback = self._waiting.pop(token)
            self._running += 1
            self._idle_threads -= 1
            self._keep_one_idle()
        try:
            callback()
        except Exception:
            sys.excepthook(*sys.exc_info())
        with self._lock:
            self._idle_threads += 1
            self._running -= 1
            self._lock.notify_all()

    def stop(self) -> None:
        """Python may end a thread by unwinding it, which PyTorch's C++ cannot bear."""
        with self._lock:
            self._stopped = True
            self._lock.wait_for(lambda: self._running == 0, timeout=1)


_callbacks = _Callbacks()


def _forget_callbacks() -> None:
    global _callbacks
    _callbacks = _Callbacks()


os.register_at_fork(after_in_child=_forget_callbacks)
at_exit(lambda: _callbacks.stop())


def call_when_done(call: _Notifier, callback: Callable[[], object]) -> None:
    """Calls it on a thread of muster's. It may block."""
    _callbacks.add(call, callback)


class Handle(Generic[T]):
    """A call that was made with `async_op=True`. It can be awaited.

    Leave its tensors alone until it is done, except to pass them to the group's later
    collectives. Dropping it cancels nothing.
    """

    def __init__(self, call: _native.Call, finish: Callable[[_native.Call], T]) -> None:
        self._call = call
        self._finish = finish
        self._lock = threading.RLock()
        self._result: list[T] = []

    def done(self) -> bool:
        """Returns whether the call has ended, without waiting."""
        return self._call.wait(0)

    def wait(self, timeout: float | None = None) -> bool:
        """Returns whether the call has ended, well or not, within `timeout` seconds."""
        return self._call.wait(timeout)

    def result(self, timeout: float | None = None) -> T:
        """Waits for the result, or raises the call's error.

        After `timeout` seconds it raises TimeoutError, and the call goes on.
        """
        if not self._call.wait(timeout):
            raise TimeoutError(f"The call has not ended within {timeout} s.")
        self._call.check()
        with self._lock:
            if not self._result:
                self._result.append(self._finish(self._call))
        return self._result[0]

    def cancel(self) -> None:
        """Unless the call has ended, breaks the group with Aborted."""
        self._call.cancel()

    def add_done_callback(self, callback: Callable[["Handle[T]"], object]) -> None:
        """Calls callback(handle) on a thread of muster's once the call has ended."""
        call_when_done(self._call, functools.partial(callback, self))

    def __await__(self) -> Generator[Any, None, T]:
        import asyncio

        loop = asyncio.get_running_loop()
        ended = asyncio.Event()

        def wake(_: object) -> None:
            with contextlib.suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(ended.set)

        self.add_done_callback(wake)
        try:
            yield from ended.wait().__await__()
        except asyncio.CancelledError:
            self.cancel()
            raise
        return self.result()
