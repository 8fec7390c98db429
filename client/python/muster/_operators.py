"""Lets an object take part in arithmetic as the value that it holds."""

import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np

from muster import _tensors


def _value_of(x: Any) -> Any:
    """A list comes as an array, since its own + and * would join and repeat it."""
    if type(x) in (list, tuple):
        return type(x)(map(_value_of, x))
    if not isinstance(x, Arithmetic):
        return x
    value = x.read()
    return np.array(value, x.dtype) if isinstance(value, list) else value


def _applying(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(_value_of, operands))


def _both_ways(function: Callable[[Any, Any], Any]) -> tuple[Any, Any]:
    return _applying(function), _applying(lambda own, other: function(other, own))


class Arithmetic(_tensors.Operand):
    dtype: str

    __add__, __radd__ = _both_ways(operator.add)
    __sub__, __rsub__ = _both_ways(operator.sub)
    __mul__, __rmul__ = _both_ways(operator.mul)
    __matmul__, __rmatmul__ = _both_ways(operator.matmul)
    __truediv__, __rtruediv__ = _both_ways(operator.truediv)
    __floordiv__, __rfloordiv__ = _both_ways(operator.floordiv)
    __mod__, __rmod__ = _both_ways(operator.mod)
    __divmod__, __rdivmod__ = _both_ways(divmod)
    __pow__, __rpow__ = _both_ways(operator.pow)
    __and__, __rand__ = _both_ways(operator.and_)
    __or__, __ror__ = _both_ways(operator.or_)
    __xor__, __rxor__ = _both_ways(operator.xor)
    __lt__, __gt__ = _both_ways(operator.lt)
    __le__, __ge__ = _both_ways(operator.le)
    __eq__ = _applying(operator.eq)
    __ne__ = _applying(operator.ne)
    __hash__ = object.__hash__  # So that it can be a dict's key, as a tensor can.
    __neg__ = _applying(operator.neg)
    __pos__ = _applying(operator.pos)
    __invert__ = _applying(operator.invert)
    __abs__ = _applying(abs)
    __round__ = _applying(round)
    __bool__ = _applying(bool)
    __int__ = _applying(int)
    __index__ = _applying(operator.index)
    __float__ = _applying(float)
    __complex__ = _applying(complex)
    __getitem__ = _applying(operator.getitem)

    def __format__(self, spec: str) -> str:
        return format(_value_of(self), spec) if spec else str(self)

    def __iter__(self) -> Iterator[Any]:
        items: Iterator[Any] = iter(_value_of(self))
        return items

    def _refuse_update(self, _: object) -> NoReturn:
        """Python would otherwise bind the name to a result, and update nothing."""
        raise TypeError("Update a Variable with assign, assign_add or assign_sub.")

    __iadd__ = __isub__ = __imul__ = __imatmul__ = __itruediv__ = _refuse_update
    __ifloordiv__ = __imod__ = __ipow__ = _refuse_update
    __iand__ = __ior__ = __ixor__ = _refuse_update

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        array = np.asarray(_value_of(self), dtype)
        return array.copy() if copy else array

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any
    ) -> Any:
        written = inputs[:1] if method == "at" else options.get("out", ())
        if any(isinstance(each, Arithmetic) for each in written):
            self._refuse_update(None)
        options = {name: _value_of(value) for name, value in options.items()}
        return getattr(ufunc, method)(*_value_of(inputs), **options)

    @classmethod
    def __torch_function__(
        cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = getattr(function, "__name__", "")
        in_place = name.endswith("_") and not name.endswith("__") and args
        for written in (kwargs.get("out"), args[0] if in_place else None):
            if isinstance(written, Arithmetic):
                written._refuse_update(None)
        options = {name: _tensor_of(value) for name, value in kwargs.items()}
        return function(*_tensor_of(args), **options)


def _tensor_of(x: Any) -> Any:
    if type(x) in (list, tuple):
        return type(x)(map(_tensor_of, x))
    if not isinstance(x, Arithmetic):
        return x
    value = _value_of(x)
    return value if _tensors.is_torch(value) else sys.modules["torch"].tensor(value)
