"""Python's numbers, and lists of them, as arrays that hold them exactly."""

import contextlib
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

NUMBERS = (bool, int, float, complex)
# In a list with Python's numbers, these count as such.
_LIKE_NUMBERS = {*NUMBERS, np.int64, np.float64}
_INTEGERS = (int, np.int64)
_EXACT_IN_FLOAT = 1 << 53


class Survey(NamedTuple):
    """Of lists in a list, to any depth."""

    types: set[type]  # Of the items that are no lists.
    shape: tuple[int, ...] | None  # None unless they make a rectangle.

    def has_only_numbers(self) -> bool:
        return self.types <= _LIKE_NUMBERS and (
            not self.types or not self.types.isdisjoint(NUMBERS)
        )


class Numbers(NamedTuple):
    array: npt.NDArray[Any]
    # Of those that are integers.
    least: int = 0
    most: int = 0


def survey(x: list[Any]) -> Survey:
    own = set(map(type, x))
    types = {kind for kind in own if not issubclass(kind, list)}
    if types == own:
        return Survey(types, (len(x),))
    inner = [survey(item) for item in x if isinstance(item, list)]
    shape = inner[0].shape
    is_ragged = types or any(each.shape != shape for each in inner)
    return Survey(
        types.union(*(each.types for each in inner)),
        None if is_ragged or shape is None else (len(x), *shape),
    )


def _dtype_for(least: int, most: int) -> type:
    if least >= -(1 << 63) and most < 1 << 63:
        return np.int64
    if least >= 0 and most < 1 << 64:
        return np.uint64
    raise OverflowError("the integers do not fit one type of 64 bits")


def from_number(x: Any, op: str) -> Numbers:
    """`op` is the reduction's name, or empty."""
    if not isinstance(x, int):
        return Numbers(np.array(x))
    dtype = np.bool_ if type(x) is bool and op != "sum" else _dtype_for(x, x)
    return Numbers(np.array(x, dtype), int(x), int(x))


def from_rectangle(x: list[Any], types: set[type], op: str) -> Numbers:
    """It raises OverflowError unless one dtype holds all the numbers."""
    floating = np.complex128 if complex in types else np.float64
    if not any(issubclass(kind, _INTEGERS) for kind in types):
        return Numbers(np.array(x, floating))
    objects = np.array(x, object)
    if all(issubclass(kind, _INTEGERS) for kind in types):
        least, most = int(objects.min()), int(objects.max())
        dtype = np.bool_ if types == {bool} and op != "sum" else _dtype_for(least, most)
        return Numbers(objects.astype(dtype), least, most)
    integers = [int(item) for item in objects.flat if isinstance(item, _INTEGERS)]
    least, most = min(integers), max(integers)
    if max(-least, most) > _EXACT_IN_FLOAT:
        raise OverflowError("the integers would be rounded beside the list's floats")
    return Numbers(objects.astype(floating), least, most)


def along_axis(numbers: Numbers, op: str, axis: Any) -> Numbers:
    """For a reduction that first runs along an axis of this replica's own."""
    array = numbers.array
    if array.dtype.kind in "fc":
        return Numbers(array)
    if op == "mean":
        return Numbers(array.astype(np.float64))
    try:
        sums = array.astype(object).sum(operator.index(axis), keepdims=True)
    except (TypeError, ValueError, OverflowError):
        return numbers  # The SDK says what is wrong with the axis.
    least, most = int(np.min(sums)), int(np.max(sums))
    # The terms may wrap, since their sums do not.
    return Numbers(array.astype(_dtype_for(least, most)), least, most)


def retyper(x: list[Any], op: str) -> Callable[[Any], Any]:
    """Gives each result the type that its place in `x` has, if that holds it."""

    def types_in(item: Any) -> Any:
        if isinstance(item, list):
            return [types_in(each) for each in item]
        if op == "mean" and isinstance(item, _INTEGERS):
            return float
        return int if op == "sum" and type(item) is bool else type(item)

    types = types_in(x)
    return lambda results: _retyped(results, types)


def _retyped(value: Any, kind: Any) -> Any:
    if isinstance(kind, list):
        return [_retyped(*each) for each in zip(value, kind, strict=True)]
    may_be_rounded = not isinstance(value, int) and abs(value) > _EXACT_IN_FLOAT
    if kind is not complex and not (may_be_rounded and issubclass(kind, _INTEGERS)):
        with contextlib.suppress(ValueError, OverflowError):
            if (cast := kind(value.real)) == value:
                return cast
    return value
