"""The calls that delegates have not finished, and who has been given their results.

A wait on a GPU only orders a stream, so the program goes on to use a result that does
not exist yet. If the group then breaks, it never will.
"""

import threading
from collections.abc import Callable

from muster import _native

# It guards all that is here, and each Guard's calls. Nothing waits under it.
lock = threading.RLock()


class Scope:
    """A part of the program that uses results: a recoverable block, or all else."""

    def __init__(self) -> None:
        # Those whose results it has been given, with what waits for each to end.
        self.calls: dict[Tracked, Callable[[Tracked], object]] = {}
        # Raises the error of the first group that broke while it was open.
        self.raise_error: Callable[[], object] | None = None
        # Whether a result that it has used will never finish.
        self.is_spoilt = False


OUTSIDE = Scope()
_open = [OUTSIDE]


def current_scope() -> Scope:
    """It is the same on all threads, as autograd's work for the block's own."""
    return _open[-1]


def open_scopes() -> list[Scope]:
    return _open


def open_scope() -> Scope:
    scope = Scope()
    with lock:
        _open.append(scope)
    return scope


def close_scope(scope: Scope, is_discarded: bool) -> None:
    """Unless its results are discarded, the scope around it may go on to use them."""
    with lock:
        _open.remove(scope)
        for call, settle in () if is_discarded else scope.calls.items():
            call.use(settle)


def forget_all() -> None:
    """In a forked child."""
    lock._at_fork_reinit()  # type: ignore[attr-defined]
    for scope in _open:
        scope.calls = {}
    _native.set_exposed(False)


class Tracked:
    """One launch, from its checks to its end. It holds none of the tensors."""

    def __init__(self, deadline: float) -> None:
        self.is_collective = False
        self.deadline = deadline
        self.checks: list[_native.Check] = []
        # Once it is launched: whether it has finished. It raises the delegate's error.
        self.probe: Callable[[], bool] | None = None
        self.is_exact = False
        self.users: list[Scope] = []
        self.has_finished = False
        self.has_failed = False
        self._callbacks: list[Callable[[], object]] | None = []
        self._ending = threading.RLock()

    def is_agreed(self) -> bool:
        return all(check.agreed for check in self.checks)

    def use(self, settle: Callable[["Tracked"], object]) -> None:
        """Needs the lock."""
        scope = current_scope()
        if self not in scope.calls:
            scope.calls[self] = settle
            self.users.append(scope)
            _native.set_exposed(bool(OUTSIDE.calls))

    def release(self) -> None:
        """Needs the lock."""
        if self.users:
            for scope in self.users:
                del scope.calls[self]
            self.users = []
            _native.set_exposed(bool(OUTSIDE.calls))

    def when_ended(self, callback: Callable[[], object]) -> None:
        with self._ending:
            if self._callbacks is not None:
                self._callbacks.append(callback)
                return
        callback()

    def run_callbacks(self) -> None:
        """When it returns they have run, on this thread or on another."""
        with self._ending:
            callbacks, self._callbacks = self._callbacks, None
            for callback in callbacks or ():
                callback()
