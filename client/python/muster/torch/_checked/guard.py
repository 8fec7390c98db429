"""Follows one group's delegated calls to their ends, and answers its break.

An abort ends kernels with garbage in their outputs, on the peers too. So at a break
each rank first decides which of its calls have finished, and then says that it has
heard. Only when all have does any abort. A rank whose program has been given one of
the other results ends its process, unless a recoverable block will discard that.

Any thread may call a Guard. watchdog.py polls it, and has a thread run `respond`.
"""

import contextlib
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import NoReturn

from muster import _native
from muster._errors import Error, PeerLost, text_of, warn
from muster.torch._checked import threads, tracking
from muster.torch._checked.clock import Clock
from muster.torch._checked.delegates import Delegate
from muster.torch._checked.tracking import OUTSIDE, Scope, Tracked, lock
from muster.torch._membership import Membership, open_memberships

# How long calls that were about to finish get for that, after a break.
_GRACE_SECONDS = 0.25
# How long an abort has to end, and to release the threads that are in a launch.
_ABORT_SECONDS = 30.0
_LONGEST_PAUSE = 0.005


def _pauses() -> Iterator[None]:
    pause = 0.00005
    while True:
        yield
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)


def _flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


class _Occupancy:
    """Goes around whatever may wait inside a delegate."""

    def __init__(self) -> None:
        self.threads: list[None] = []  # Each use is one operation, which needs no lock.

    def __enter__(self) -> None:
        self.threads.append(None)

    def __exit__(self, *_: object) -> None:
        self.threads.pop()


class Guard:
    """It lasts for one epoch of its group."""

    def __init__(
        self,
        membership: Membership,
        clock: Clock,
        others: Callable[[], list["Guard"]],
    ) -> None:
        self.membership = membership
        self.epoch = membership.group.epoch
        self.checker = _native.Checker(membership.group._group)
        self.clock = clock
        clock.allow_for(self.checker.patience)
        self.delegates: list[Delegate] = []
        self._others = others
        self._calls: dict[Tracked, None] = {}
        self.launching = _Occupancy()
        self._has_graphs = False
        # The delegate's own error, and until when muster's may explain it.
        self._failure: tuple[BaseException, float] | None = None
        self._is_responding = False
        self._abort_deadline: float | None = None
        self._has_decided = threading.Event()
        self._may_tell = threading.Event()
        self._all_have_heard = threading.Event()
        self.has_ended = threading.Event()
        self._unheard: list[Tracked] = []

    # From the program's calls.

    def raise_if_broken(self) -> None:
        if self.checker.broken or self.has_ended.is_set():
            self.raise_verdict()

    def raise_verdict(self) -> NoReturn:
        """For a call that has failed in a way that breaks the group."""
        self._may_tell.wait()
        self._unheard = []
        cause = self._failure and self._failure[0]
        raise self.error() from None if isinstance(cause, Error) else cause

    def error(self) -> Error:
        """Why it takes no more calls, as a new exception."""
        try:
            self.checker.raise_if_broken()
        except Error as error:
            return error
        return Error("The process group has ended.", "FAILED_PRECONDITION")

    def note_failure(self, error: BaseException, is_own: bool = False) -> None:
        """A delegate mostly fails because of a peer, which muster is about to name."""
        patience = 0 if is_own else self.checker.patience + 0.5
        with lock:
            # The failure may have released garbage, which the program is reading.
            if any(OUTSIDE in call.users for call in self._calls):
                patience = min(patience, _GRACE_SECONDS)
            self._failure = self._failure or (error, self.clock.now() + patience)
        if is_own:
            self._abort_for(error)

    def track(self, call: Tracked) -> None:
        with lock:
            if self._has_decided.is_set():
                call.has_failed = True
            else:
                self._calls[call] = None
        if call.has_failed:
            call.run_callbacks()

    def note_graph(self) -> None:
        """Its replays are calls that nobody sees."""
        self._has_graphs = True

    def use(self, call: Tracked) -> bool:
        """Before the program is given its result. Returns whether it may be."""
        if call.is_exact:
            self._retire(call)
            return call.has_finished
        with lock:
            if call.has_finished:
                return True
            if not self.checker.broken:
                call.use(self.settle)
                return True
        self._may_tell.wait()
        return call.has_finished

    def look_at(self, call: Tracked) -> None:
        """Retires it if it has finished, and reports it if it is overdue."""
        if not call.is_agreed():
            return
        try:
            has_finished = call.probe is not None and call.probe()
        except Exception as error:
            return self.note_failure(error)
        if has_finished:
            if call.is_exact or self._is_sure():
                self._retire(call)
        elif self.clock.now() >= call.deadline:
            call.deadline = float("inf")
            for check in call.checks:
                check.report_overdue()

    def settle(self, call: Tracked) -> None:
        """Waits until it has finished, or the program may hear that it has failed."""
        for _ in _pauses():
            self.look_at(call)
            if call.has_finished or self._may_tell.is_set():
                return

    def collectives(self) -> list[Tracked]:
        """Sends and receives count once they have met their partners."""
        return [x for x in list(self._calls) if x.is_collective or x.is_agreed()]

    def settle_graphs(self) -> None:
        """Waits for the replays so far."""
        for delegate in self.delegates if self._has_graphs else ():
            delegate.synchronize()
            self.raise_if_broken()

    def await_decision(self) -> None:
        """After an error, which may have come just ahead of the news of a break."""
        ends = time.monotonic() + (_GRACE_SECONDS if self._has_graphs else 0)
        for _ in _pauses():
            if self.checker.broken or time.monotonic() >= ends:
                break
        if self.checker.broken:
            self._has_decided.wait()

    def close(self, waits: bool, shuts_down: bool) -> None:
        """Before the replica leaves. It raises no error of the group's."""
        if self.has_ended.is_set():
            return self._report_unheard()
        for call in self.collectives() if waits else ():
            self.settle(call)
        if not waits:
            self._let_finish()
        if self._calls or self._failure:
            self.checker.announce_leaving()
        elif not self.checker.broken and self._end_delegates(shuts_down):
            return
        self.has_ended.wait()
        self._report_unheard()

    def disown(self) -> None:
        """In a forked child."""
        self._calls = {}
        self._has_decided, self._may_tell = threading.Event(), threading.Event()
        self.has_ended = threading.Event()
        for event in (self._has_decided, self._may_tell, self.has_ended):
            event.set()

    # From the watchdog.

    def poll(self) -> bool:
        """Returns True once, when `respond` must run."""
        if self._abort_deadline and self.clock.now() > self._abort_deadline:
            self.end_process("its delegate has not stopped after an abort")
        if self.checker.broken:
            with lock:
                is_first, self._is_responding = not self._is_responding, True
            return is_first
        self._prepare_thread()
        for call in list(self._calls):
            self.look_at(call)
        if self._failure and self.clock.now() >= self._failure[1]:
            self._abort_for(self._failure[0])
        return False

    def respond(self) -> None:
        self._prepare_thread()
        self._let_finish()
        failed, users = self._decide()
        if failed:  # A death between calls has broken nothing in the daemons.
            self.membership.group.abort("it has given up its delegate's calls")
        awaited = self._spread(is_tainted=bool(users))
        if OUTSIDE in users:
            self._say_last_words(
                "it may have used the result of a call that has not finished. "
                "Inside muster.torch.recoverable(), it would raise instead"
            )
        else:
            self._may_tell.set()
            # The program's own callbacks may wait for a stream, and so for the abort.
            threads.start(lambda: self._tell_of(failed))
        # The peers wait for this rank's answer only so long.
        ends = time.monotonic() + self.checker.patience / 2
        for event in awaited:
            event.wait(ends - time.monotonic())
        if OUTSIDE in users:
            self.checker.exit_once_all_heard()
        self.checker.send_heard()
        self.checker.await_all_heard()
        self._all_have_heard.set()
        self._abort_delegates()
        self.has_ended.set()

    def end_process(self, why: str) -> NoReturn:
        self._say_last_words(why)
        self.checker.exit_once_all_heard()

    def _prepare_thread(self) -> None:
        for delegate in self.delegates:
            delegate.prepare_thread()

    def _tell_of(self, failed: list[Tracked]) -> None:
        self._prepare_thread()
        for call in failed:
            call.run_callbacks()

    def _is_sure(self) -> bool:
        """Whether no abort can have ended the calls that have finished by now."""
        return self.clock.is_current() and not (self.checker.left or self._failure)

    def _retire(self, call: Tracked) -> None:
        with lock:
            is_first = self._calls.pop(call, True) is None
            if is_first:
                call.has_finished = True
                call.release()
                for check in call.checks:
                    check.report_finished()
        if call.has_finished:
            call.run_callbacks()

    def _let_finish(self) -> None:
        ends = time.monotonic() + _GRACE_SECONDS
        for _ in _pauses():
            running = [
                call
                for call in list(self._calls)
                if call.is_agreed() and (call.is_exact or self._is_sure())
            ]
            for call in running:
                self.look_at(call)
            if all(x.has_finished for x in running) or time.monotonic() > ends:
                return

    def _decide(self) -> tuple[list[Tracked], set[Scope]]:
        """Fails the calls that are left. Returns them, and those who have used any."""
        with lock:
            failed, self._calls = list(self._calls), {}
            users = {scope for call in failed for scope in call.users}
            if self._has_graphs:
                users.add(tracking.current_scope())
            for scope in tracking.open_scopes():
                scope.raise_error = scope.raise_error or self.raise_verdict
            for scope in users:
                scope.is_spoilt = True
            for call in failed:
                call.has_failed = True
                call.release()
            self._unheard = failed
            self._has_decided.set()
        self.checker.notice()
        return failed, users

    def _spread(self, is_tainted: bool) -> list[threading.Event]:
        """Garbage would pass from this rank into the calls of its other groups.

        So it breaks those too, and the world has all ranks hear: each of them decides
        in all its groups before it answers there. Returns what this rank's answer
        must wait for.
        """
        reason = "its results in another group cannot be trusted"
        others = [other for other in self._others() if other is not self]
        inexact = [x for x in others if not all(d.is_exact for d in x.delegates)]
        if is_tainted:
            for membership in open_memberships():
                membership.group.abort(reason)
        if self.membership.is_world:
            for other in inexact:
                other.membership.group.abort(reason)
            return [other._has_decided for other in inexact]
        worlds = [x for x in others if is_tainted and x.membership.is_world]
        return [world._all_have_heard for world in worlds]

    def _abort_delegates(self) -> None:
        self._abort_deadline = self.clock.now() + _ABORT_SECONDS
        for delegate in self.delegates:
            with contextlib.suppress(RuntimeError):  # It has failed already.
                delegate.abort()
        for _ in _pauses():
            if not self.launching.threads:
                break
        self._abort_deadline = None

    def _end_delegates(self, shuts_down: bool) -> bool:
        """Of a sound group. Returns False if that has broken meanwhile."""
        with self.launching:
            for delegate in self.delegates if shuts_down else ():
                delegate.shutdown()
        with lock:
            if self._is_responding:
                return False
            self._is_responding = True
        self.checker.notice()
        for event in (self._has_decided, self._may_tell, self._all_have_heard):
            event.set()
        self.has_ended.set()
        return True

    def _abort_for(self, error: BaseException) -> None:
        cause = f"{type(error).__name__}: {text_of(error)}"
        self.membership.group.abort(f"its delegate has failed with {cause}")

    def _report_unheard(self) -> None:
        unheard, self._unheard, error = self._unheard, [], self.error()
        # A listener's last receive fails only because the others leave too.
        if any(x.is_collective or not isinstance(error, PeerLost) for x in unheard):
            warn(f"An earlier call that nobody waited for has failed. {error}")

    def _say_last_words(self, why: str) -> None:
        # On a thread of its own, as a pipe may be full or a stream's lock held.
        flusher = threading.Thread(target=_flush_streams, daemon=True)
        with contextlib.suppress(RuntimeError):
            flusher.start()
            flusher.join(_GRACE_SECONDS)
        error = self.error()
        _native.write_to_stderr(
            f"muster.{type(error).__name__}: {error}\n"
            f"muster: Ending rank {self.membership.global_rank}, as {why}.\n"
        )
