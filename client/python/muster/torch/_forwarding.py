"""Lets programs poll a Work, and ask for its source, on PyTorch 2.14 and 2.15.

A Backend's Work reaches the program inside a wrapper. On those releases that passes
on only `wait` and `get_future`, so `is_completed` would be false for ever, and a
receive from any rank would fail. The wrapper is of the same class as the Work of
every other backend, so the methods of that class are replaced.
"""

import contextlib
import functools
import threading
from typing import Any

import torch
import torch.distributed as dist

from muster.torch._checked.work import CheckedWork, Several
from muster.torch._work import Done, Work

_METHODS = ("is_completed", "result", "source_rank", "_source_rank")


class _Question(threading.local):
    """While it is being asked, muster's `get_future` only says whose it is."""

    answers: list[Any] | None = None


_question = _Question()


def _answering(get_future: Any) -> Any:
    @functools.wraps(get_future)
    def method(work: Any) -> Any:
        if _question.answers is None:
            return get_future(work)
        _question.answers.append(work)
        return torch.futures.Future()

    return method


def _forwarding(name: str, original: Any) -> Any:
    def method(wrapper: Any) -> Any:
        answers = _question.answers = []
        try:
            if type(wrapper) is dist.Work:
                with contextlib.suppress(RuntimeError):  # Not every Work has one.
                    wrapper.get_future()
        finally:
            _question.answers = None
        if answers and name in vars(type(answers[0])):
            return getattr(answers[0], name)()
        return original(wrapper)

    return method


def install() -> None:
    if dist.Work.is_completed(Done([])):  # PyTorch's C++ has asked the subclass.
        return
    for own in (Done, Work, CheckedWork, Several):
        own.get_future = _answering(own.get_future)  # type: ignore[method-assign]
    for name in _METHODS:
        setattr(dist.Work, name, _forwarding(name, getattr(dist.Work, name)))
