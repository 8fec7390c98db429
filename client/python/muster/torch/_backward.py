"""Calls that DDP waits for at the end of a backward pass, and their errors.

DDP waits for a future in C++, where Ctrl-C goes unheard and muster cannot tell that
it waits. So the call's roll call is first waited for in Python. The transfer is
left to DDP, which meanwhile copies the buckets that have ended.
"""

import collections
import functools
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeAlias

import torch
import torch.distributed as dist

from muster import _native
from muster._errors import Error
from muster.torch._compiler import never_compiled

_SLICE_SECONDS = 0.05
# The newest errors that have gone into futures, which keep only their text.
_in_futures: collections.deque[Error] = collections.deque(maxlen=64)


# Waits at most that long for a call's roll call, and returns whether that is over.
Wait: TypeAlias = Callable[[float | None], bool]


def is_in_backward() -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def await_before_ddp(wait: Wait, cancel: Callable[[], object]) -> None:
    """For a `get_future`. It does nothing unless that future is for DDP."""
    if is_in_backward() and _is_for_ddp(sys._getframe(1).f_back):
        # DDP queues its own wait after its last bucket's call.
        engine = torch.autograd.Variable._execution_engine
        engine.queue_callback(functools.partial(_await, wait, cancel))


def _is_for_ddp(taker: FrameType | None) -> bool:
    """Whether DDP's C++ has taken it, or a comm hook that this has called."""
    outermost = None
    while taker is not None and taker.f_code.co_name != "_engine_run_backward":
        outermost, taker = taker, taker.f_back
    return outermost is None or any(
        isinstance(each, dist.GradBucket) for each in outermost.f_locals.values()
    )


def _is_in_nested_backward() -> bool:
    """As that of a reentrant checkpoint, after which the outer one goes on."""
    functions = torch.autograd.function.__file__
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_filename != functions:
        frame = frame.f_back
    return frame is not None


@never_compiled
def _await(wait: Wait, cancel: Callable[[], object]) -> None:
    """It leaves the call's error to DDP, which can then go on to another step."""
    if _is_in_nested_backward():
        return
    # A GPU's backward pass ends on a thread of PyTorch's, while the main one waits.
    is_pytorchs = isinstance(threading.current_thread(), threading._DummyThread)
    interrupts = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if not (is_pytorchs and interrupts):
        wait(None)
    elif not _native.repeat_unless_sigint(lambda: wait(_SLICE_SECONDS)):
        cancel()
        raise KeyboardInterrupt


def as_callback(outcome: Callable[[Any], object]) -> Callable[[Any], Any]:
    """For a future's `then`. Where `outcome` returns an exception, it raises that.

    PyTorch would add the traceback of one that Python code had raised to its text.
    """

    def noted(future: Any) -> object:
        result = outcome(future)
        if isinstance(result, Error):
            _in_futures.append(
                result := type(result)(str(result), result.code, result.ranks)
            )
        return result

    return functools.partial(_native.return_or_raise, noted)


def cause_of(error: BaseException) -> Error | None:
    """The muster.Error behind an exception, or None if there is none.

    Inside `backward()` or a future, PyTorch makes a plain RuntimeError of it.
    """
    each: BaseException | None = error
    seen: set[int] = set()
    while each is not None and id(each) not in seen:
        seen.add(id(each))
        if isinstance(each, Error):
            return each
        text = str(each)
        # One error may quote another.
        if found := [x for x in _in_futures.copy() if str(x) in text]:
            return max(reversed(found), key=lambda x: len(str(x)))
        each = each.__cause__ or each.__context__
    return None
