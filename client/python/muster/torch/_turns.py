"""Keeps calls in order where they share memory and the backend copies it.

The SDK does that for the tensors that it is given. It cannot see a copy that a plan
makes before a call starts or after it ends, so such a call and any that conflicts
with it wait for each other here. One record serves all groups of the process.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from muster import _native
from muster._tensors import from_array
from muster.torch._plans import Plan
from muster.torch._work import Work


class _Span(NamedTuple):
    """A tensor, with the addresses of its first byte and of its end."""

    first: int
    end: int
    is_written: bool
    tensor: Any


class Access:
    """The tensors that a call reads, and those that it writes."""

    def __init__(self, reads: list[Any], writes: list[Any]) -> None:
        self.reads = reads
        self.writes = writes

    @functools.cached_property
    def _spans(self) -> list[_Span]:
        reads = [] if self.reads is self.writes else self.reads
        return [_span_of(x, False) for x in reads] + [
            _span_of(x, True) for x in self.writes
        ]

    def conflicts_with(self, other: "Access") -> bool:
        for first, end, is_written, tensor in self._spans:
            for its in other._spans:
                if (
                    first < its.end
                    and its.first < end
                    and (is_written or its.is_written)
                    and _share_bytes(tensor, its.tensor)
                ):
                    return True
        return False


def _span_of(tensor: Any, is_written: bool) -> _Span:
    try:
        first, strides = tensor.data_ptr(), tensor.stride()
    except RuntimeError:  # A sparse one has no address, and meets only itself.
        return _Span(id(tensor), id(tensor) + 1, is_written, tensor)
    steps = zip(tensor.shape, strides, strict=True)
    count = tensor.numel() and 1 + sum([(size - 1) * step for size, step in steps])
    return _Span(first, first + count * tensor.element_size(), is_written, tensor)


def _share_bytes(one: Any, other: Any) -> bool:
    """Of two whose spans meet. The columns of a matrix do not, for example."""
    if any(x.is_sparse or x.is_neg() or x.is_conj() for x in (one, other)):
        return True
    try:
        return _native.overlap(from_array(one)[0], from_array(other)[0])
    except (TypeError, ValueError):  # Its call is refused, and touches nothing.
        return False


# Every use of these is one operation on the dict, which needs no lock.
_in_flight: dict[Work, Access] = {}
_copying: dict[Work, Access] = {}
_last_end = object()  # A new one whenever a call ends.


def are_any_copying() -> bool:
    """If not, a call that makes no copies of its own need wait for none."""
    return bool(_copying)


def plan_in_turn(access: Access, make_plan: Callable[[], Plan]) -> Plan:
    """Waits for the calls in conflict, and gives a plan that has seen their writes."""
    last_end = _last_end
    plan = make_plan()
    if others := _in_flight if plan.copies else _copying:
        for work, its in others.copy().items():
            if access.conflicts_with(its):
                work.settle()
    # A call that has ended since, waited for or not, may have written after the copy.
    return make_plan() if plan.copies and _last_end is not last_end else plan


def hold_turn(work: Work, access: Access, copies: bool) -> None:
    """Until the work ends."""

    def release() -> None:
        global _last_end
        _last_end = object()
        del _in_flight[work]
        _copying.pop(work, None)

    _in_flight[work] = access
    if copies:
        _copying[work] = access
    work.when_ended(release)
