"""Calls as events in PyTorch's profiler."""

import threading
from collections.abc import Callable
from typing import Any

import torch

is_profiling: Callable[[], bool] = torch.autograd._profiler_enabled


def begin_event(name: str, inputs: list[Any]) -> Callable[[], None]:
    """Begins the event "muster:NAME", and returns what ends it, on any thread."""
    record = torch.autograd._record_function_with_args_enter(f"muster:{name}", *inputs)
    ended = torch.futures.Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut._RecordFunction(record, ended)

    def end() -> None:
        # The profiler counts an event as asynchronous, and so not as its caller's
        # own time, only if another thread ends it.
        thread = threading.Thread(target=ended.set_result, args=[None], name="muster")
        thread.start()
        thread.join()

    return end
