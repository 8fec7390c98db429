"""The one thread that polls the guards of all groups, and recoverable blocks."""

import contextlib
import functools
import os
import threading
import time
import traceback
from collections.abc import Callable, Iterator

from muster._errors import Error
from muster._group import Group
from muster.torch._checked import threads, tracking
from muster.torch._checked.clock import Clock
from muster.torch._checked.guard import Guard
from muster.torch._membership import Membership

_PERIOD_SECONDS = 0.05


class _Watchdog:
    def __init__(self) -> None:
        self._clock = Clock()
        self._guards: list[Guard] = []
        self._changed = threading.Condition()
        self._has_started = False

    def guards(self) -> list[Guard]:
        return [guard for guard in self._guards if not guard.has_ended.is_set()]

    def add(self, membership: Membership) -> Guard:
        with self._changed:
            if not self._guards:
                self._clock.restart()
            guard = Guard(membership, self._clock, self.guards)
            self._guards = [*self._guards, guard]
            self._changed.notify()
            if not self._has_started:
                self._has_started = True
                threads.start(self._run)
        return guard

    def _run(self) -> None:
        while True:
            with self._changed:
                self._guards = self.guards()
                self._changed.wait_for(lambda: self._guards)
            time.sleep(_PERIOD_SECONDS)
            self._clock.tick()
            for guard in self.guards():
                if _or_exit(guard, guard.poll):
                    threads.start(functools.partial(_or_exit, guard, guard.respond))


def _or_exit(guard: Guard, step: Callable[[], object]) -> object:
    """Without its guard, a program would hang or read garbage."""
    try:
        return step()
    except Exception:
        guard.end_process(f"its watchdog has failed:\n{traceback.format_exc()}")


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
                membership.group._before_reform = _close_before_reform
        guard = membership.guard
    return guard


def close(membership: Membership, waits: bool, shuts_down: bool) -> None:
    if membership.guard is not None:
        membership.guard.close(waits, shuts_down)


def _close_before_reform(group: Group) -> None:
    """A replica that has left the epoch could no longer tell which calls are sound."""
    for guard in sorted(_watchdog.guards(), key=lambda each: each.membership.is_world):
        if group in (guard.membership.group, guard.membership.group._parent):
            guard.close(waits=True, shuts_down=True)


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
    scope, is_discarded = tracking.open_scope(), False
    try:
        yield
        for guard in _watchdog.guards():
            guard.settle_graphs()
        while calls := list(scope.calls.items()):
            for call, settle in calls:
                settle(call)
    except BaseException as error:
        for guard in _watchdog.guards():
            guard.await_decision()
        is_discarded = isinstance(error, Error)
        # Inside backward() or a future, PyTorch makes muster's into a RuntimeError.
        if is_discarded or not (scope.raise_error and type(error) is RuntimeError):
            raise
        is_discarded = True
        scope.raise_error()
    finally:
        tracking.close_scope(scope, is_discarded)
        if scope.is_spoilt and not is_discarded and scope.raise_error:
            scope.raise_error()
