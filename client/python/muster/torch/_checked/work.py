"""A delegate's call as torch.distributed waits for it."""

import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from muster import _native
from muster._errors import Error
from muster._handle import call_when_done
from muster.torch._arguments import Tensors
from muster.torch._backward import await_before_ddp
from muster.torch._checked import futures
from muster.torch._checked.delegates import Call, Delegate, Launch, OnReady, event_on
from muster.torch._checked.guard import Guard
from muster.torch._checked.layouts import Copies
from muster.torch._checked.tracking import Tracked
from muster.torch._compiler import never_compiled
from muster.torch._work import result_code, timeout_of_wait

# How long a wait stays inside a delegate before it looks for muster's verdict.
_SLICE_SECONDS = 0.05
# Errors of a launch that no peer can have caused.
_OWN_ERRORS = (ValueError, TypeError, NotImplementedError, torch.OutOfMemoryError)


class _CopyBack:
    """Fills the outputs that the delegate could not be given, once."""

    def __init__(self, device: Any) -> None:
        self.copies: Copies = []
        self._device = device
        self._lock = threading.Lock()
        self._event: Any = None

    def __call__(self) -> None:
        with self._lock:
            if self._event is not None:
                self._event.wait(torch.accelerator.current_stream(self._device))
            elif copies := self.copies:
                # Through `data`, which may be written on any thread and in any mode.
                for output, copy in copies:
                    output.data.copy_(copy)
                    if self._device.type != "cpu":
                        copy.record_stream(
                            torch.accelerator.current_stream(self._device)
                        )
                self.copies, self._event = [], event_on(self._device)


@never_compiled
class CheckedWork(dist.Work):
    """One launch: a call, or a batch of them. Any thread may use it.

    It yields nothing until all its checks have agreed. `launch_agreed` launches it by
    then, if nothing else has.
    """

    def __init__(
        self,
        guard: Guard,
        delegate: Delegate,
        device: Any,
        timeout: timedelta,
        launch_agreed: Callable[[], object],
    ) -> None:
        super().__init__()
        self._guard = guard
        self._delegate = delegate
        self._device = device
        self._timeout = timeout
        self._launch_agreed = launch_agreed
        self._calls: list[Call] = []
        self._tensors: Tensors = []
        self._copy_back: _CopyBack | None = None
        self._launch: Launch | None = None
        self._future: Any = None
        self._future_is_done: threading.Event | None = None
        self.tracked = Tracked(guard.clock.now() + timeout.total_seconds())
        self.is_open_batch = False
        self.is_for_inference = torch.is_inference_mode_enabled()

    def add(
        self, check: _native.Check | None, call: Call, tensors: Tensors, copies: Copies
    ) -> None:
        """`tensors` are its result."""
        self._calls.append(call)
        self._tensors += tensors
        if check is not None:
            self.tracked.checks.append(check)
        if copies:
            if self._copy_back is None:
                self._copy_back = _CopyBack(self._device)
            self._copy_back.copies += copies

    @property
    def copies_back(self) -> bool:
        return self._copy_back is not None

    def launch(self) -> None:
        """Unless the group is broken. Only an interruption makes it raise."""
        guard, tracked = self._guard, self.tracked
        calls, is_batch = self._calls, self.is_open_batch
        self._calls, self.is_open_batch = [], False
        if calls[0].method == "recv_anysource" and tracked.is_agreed():
            # The delegate might choose another sender than the roll call has.
            tensors, tag = calls[0].args
            calls = [Call("recv", (tensors, tracked.checks[0].source, tag))]
        try:
            with guard.launching:
                if guard.checker.broken:
                    return
                launch = self._delegate.launch(
                    calls, is_batch, self._device, self._timeout
                )
        except BaseException as error:
            is_interrupted = not isinstance(error, Exception)
            guard.note_failure(error, is_interrupted or isinstance(error, _OWN_ERRORS))
            if is_interrupted:
                raise
            return
        if launch.probe is None:
            guard.note_graph()
        elif copy_back := self._copy_back:  # Even if nobody waits.
            tracked.when_ended(lambda: copy_back() if tracked.has_finished else None)
        tracked.is_exact = self._delegate.is_exact or launch.probe is None
        tracked.probe = launch.probe or (lambda: True)
        self._launch = launch
        for check in tracked.checks:
            check.report_launched()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.is_open_batch:
            raise RuntimeError("A coalesced call has no result before its block ends.")
        guard, tracked = self._guard, self.tracked
        # PyTorch passes zero for no limit.
        seconds = timeout.total_seconds() if timeout else 0
        ends = time.monotonic() + seconds if seconds > 0 else None
        for check in tracked.checks:
            if not check.wait(ends and max(ends - time.monotonic(), 0)):
                raise timeout_of_wait(seconds)
        launch = self._agreed_launch()
        while launch is not None and not tracked.has_failed:
            try:
                is_ready = launch.hand_over(_SLICE_SECONDS)
            except Exception as error:
                guard.note_failure(error)
                break
            if is_ready and self._accept():
                if self._future_is_done is not None:
                    self._future_is_done.wait()  # But not for the callbacks on it.
                return True
            if ends and time.monotonic() > ends:
                raise timeout_of_wait(seconds)
        guard.raise_verdict()

    def is_completed(self) -> bool:
        """It raises the call's error, as those who poll go on without a wait."""
        tracked = self.tracked
        self._guard.look_at(tracked)
        is_over = tracked.has_finished or tracked.has_failed
        if not is_over and self._launch is not None and tracked.is_agreed():
            is_over = self._launch.is_completed()
        return is_over and self.wait()

    def exception(self) -> Exception | None:
        try:
            self.is_completed()
        except Error as error:
            return error
        return None

    def is_success(self) -> bool:
        return self.exception() is None

    def synchronize(self) -> None:
        self.wait()

    block_current_stream = synchronize

    def result(self) -> Tensors:
        self.wait()
        return self._tensors

    def source_rank(self) -> int:
        """Of a recv."""
        self.wait()
        return self.tracked.checks[0].source

    _source_rank = source_rank

    def get_future(self) -> Any:
        if self._future is not None:
            return self._future
        guard, tracked = self._guard, self.tracked
        promise = futures.Promise(self._tensors, self._device, guard.error)
        self._future, self._future_is_done = promise.future, promise.is_done

        def on_ready(error: BaseException | None) -> None:
            if error is not None:
                guard.note_failure(error)
            elif self._accept():
                promise.settle(True)

        is_inline = self._delegate.is_capturing()
        if not self._delegate.is_exact and futures.is_taken_by_python():
            is_inline |= futures.needs_inline_callbacks()
            if tracked.is_collective:
                promise.keep_order()
        tracked.when_ended(
            lambda: promise.settle(False) if tracked.has_failed else None
        )
        for check in tracked.checks:
            if is_inline:
                check.wait(None)
            else:
                await_before_ddp(check.wait, check.cancel)
        self._when_ready(on_ready)
        return self._future

    def get_future_result(self) -> Any:
        """How it ended. The flight recorder asks this of every call."""
        guard, tracked, future = self._guard, self.tracked, torch.futures.Future()
        tracked.when_ended(
            lambda: future.set_result(
                result_code(guard.error() if tracked.has_failed else None)
            )
        )
        return future

    def _agreed_launch(self) -> Launch | None:
        """Once all checks have ended. With None, the group is about to break."""
        for check in self.tracked.checks:
            if not check.agreed:
                try:
                    check.check()
                except Error as error:
                    self._guard.note_failure(error)
                return None
        if self._launch is None:
            self._launch_agreed()
        return self._launch

    def _when_ready(self, callback: OnReady) -> None:
        for check in self.tracked.checks:
            if not check.wait(0):
                return call_when_done(check, lambda: self._when_ready(callback))
        self._delegate.prepare_thread()
        if (launch := self._agreed_launch()) is not None:
            launch.when_ready(callback)

    def _accept(self) -> bool:
        """Gives the program the result, unless the call has failed."""
        if not self._guard.use(self.tracked):
            return False
        if self._copy_back is not None:
            self._copy_back()
        return True


@never_compiled
class Several(dist.Work):
    """The calls of a coalescing block that are no single launch."""

    def __init__(self, works: list[Any]) -> None:
        super().__init__()
        self._works = works

    def wait(self, timeout: timedelta | None = None) -> bool:
        return all(work.wait(timeout) for work in self._works)

    def is_completed(self) -> bool:
        return all(work.is_completed() for work in self._works)

    def get_future(self) -> Any:
        futures = torch.futures.collect_all([x.get_future() for x in self._works])
        return futures.then(lambda each: [x for f in each.value() for x in f.wait()])
