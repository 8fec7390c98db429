"""The future of a delegate's call, and the order of the calls that its callbacks make.

NCCL's futures are complete at once, so their callbacks run in program order. These must
wait for the roll call, and would then race with the program's later calls: ranks could
pair different calls of one shape. So a later collective waits for them.
"""

import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import torch

from muster.torch._arguments import Tensors
from muster.torch._backward import as_callback, is_in_backward


class _Settling(threading.local):
    depth = 0


_settling = _Settling()
# Each use is one operation on the dict, which needs no lock.
_awaited: dict[threading.Event, None] = {}
os.register_at_fork(after_in_child=_awaited.clear)


def await_callbacks() -> None:
    if _awaited and not _settling.depth:
        for have_run in list(_awaited):
            have_run.wait()


def is_taken_by_python() -> bool:
    """Of the caller, a `get_future`. DDP's own C++ makes no calls in its callbacks."""
    frame = sys._getframe(1).f_back
    return frame is not None and frame.f_code.co_name != "_engine_run_backward"


def needs_inline_callbacks() -> bool:
    """In a comm hook or in another callback, where nothing else could keep order."""
    return _settling.depth > 0 or is_in_backward()


class Promise:
    """An error is raised in a callback, since DDP cannot take one that is set."""

    def __init__(
        self, tensors: Tensors, device: Any, error: Callable[[], Exception]
    ) -> None:
        ready = torch.futures.Future(devices=None if device.type == "cpu" else [device])
        self.future = ready.then(
            as_callback(lambda done: error() if done.value() is None else done.value())
        )
        # It is set before the program's callbacks run.
        self.is_done = is_done = threading.Event()
        self.future.add_done_callback(lambda _: is_done.set())
        self._have_run = threading.Event()
        # Whoever takes this out settles it. Nothing here then keeps the tensors.
        self._unsettled = [(ready, tensors)]

    def keep_order(self) -> None:
        _awaited[self._have_run] = None

    def settle(self, is_sound: bool) -> None:
        try:
            ready, tensors = self._unsettled.pop()
        except IndexError:
            return
        self.future = None
        _settling.depth += 1
        try:
            ready.set_result(tensors if is_sound else None)
        finally:
            _settling.depth -= 1
            self._have_run.set()
            _awaited.pop(self._have_run, None)
