"""The one thread that polls the guards of all groups, and recoverable blocks."""

import contextlib
import os
import threading
import time
from collections.abc import Callable, Iterator

from muster.torch._checked import tracking
from muster.torch._checked.clock import Clock
from muster.torch._checked.guard import Guard
from muster.torch._membership import Membership

_PERIOD_SECONDS = 0.05


class _Watchdog:
    def __init__(self) -> None:
        self._clock = Clock()
        self._guards: list[Guard] = []
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    def guards(self) -> list[Guard]:
        return [guard for guard in self._guards if not guard.has_ended.is_set()]

    def add(self, membership: Membership) -> Guard:
        with self._changed:
            if not self._guards:
                self._clock.restart()
            guard = Guard(membership, self._clock, self.guards)
            self._guards = [*self._guards, guard]
            self._changed.notify()
            if self._thread is None:
                self._thread = _start(self._run)
        return guard

    def _run(self) -> None:
        while True:
            with self._changed:
                self._guards = self.guards()
                self._changed.wait_for(lambda: self._guards)
            time.sleep(_PERIOD_SECONDS)
            self._clock.tick()
            for guard in self.guards():
                if guard.poll():
                    _start(guard.respond)


def _start(function: Callable[[], None]) -> threading.Thread:
    thread = threading.Thread(target=function, name="muster watchdog", daemon=True)
    try:
        thread.start()
    except RuntimeError:  # Some releases of Python start none in their exit hooks.
        function()
    return thread


_watchdog = _Watchdog()
_making = threading.Lock()


def _disown_all() -> None:
    global _watchdog
    for guard in _watchdog.guards():
        guard.disown()
    _watchdog = _Watchdog()
    tracking.forget_all()


os.register_at_fork(after_in_child=_disown_all)


def guard_of(membership: Membership) -> Guard:
    """For the group's present epoch. The world then has one too."""
    guard: Guard | None = membership.guard
    if guard is None or guard.epoch != membership.group.epoch:
        if membership.world is not None:
            guard_of(membership.world)
        with _making:
            if membership.guard is guard:
                membership.guard = _watchdog.add(membership)
        guard = membership.guard
    return guard


def close(membership: Membership, waits: bool) -> None:
    """Ends its guards, those of earlier epochs included."""
    for guard in _watchdog.guards():
        if guard.membership is membership and guard is not membership.guard:
            guard.has_ended.wait()
    if membership.guard is not None:
        membership.guard.close(waits)


def await_abort(membership: Membership) -> None:
    """For a group that this rank has broken."""
    if membership.guard is not None:
        membership.guard.has_ended.wait()


@contextlib.contextmanager
def recoverable() -> Iterator[None]:
    """A block whose results the program discards if it raises a muster.Error.

    A wait on a GPU returns before its result exists. If the group then breaks, muster
    ends the process, as the program might go on with garbage. Inside this block it
    raises instead, at the latest at the block's end, which waits for the results that
    the block has used. The block covers all threads.
    """
    scope = tracking.open_scope()
    try:
        yield
        for guard in _watchdog.guards():
            guard.settle_graphs()
        while calls := list(scope.calls.items()):
            for call, settle in calls:
                settle(call)
    finally:
        tracking.close_scope(scope)
    if scope.failure is not None:
        scope.failure()
