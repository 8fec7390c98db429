"""A tensor with a copy for each replica of a strategy."""

import sys
from typing import Any, Self

import numpy as np

from muster import _native, _numbers, _replica, _tensors
from muster._nest import flatten_tensor
from muster._operators import Arithmetic
from muster._strategy import Strategy

# In the order of the C++ enums.
_SYNCHRONIZATIONS = ("on_write", "on_read")
_AGGREGATIONS = ("none", "sum", "mean", "only_first_replica")
# The widest of Python's numbers that a dtype takes, by its first letter.
_FAMILIES = {"b": bool, "i": int, "u": int, "f": float, "c": complex}


def _as_lists(value: Any) -> Any:
    """A variable holds one tensor, so a tuple can only be a row of it."""
    if type(value) is tuple or (type(value) is list and tuple in map(type, value)):
        return [_as_lists(item) for item in value]
    return value


class Variable(Arithmetic):
    """A tensor with a copy for each replica of a strategy.

    Every copy starts from rank 0's `initial`, and is kept on the host. Every process
    must make the variable, or inside `run`, every replica, which all get the same one.

    `synchronization` is "on_write" or "on_read". `aggregation` is "none", "sum",
    "mean" or "only_first_replica", and a mean needs floats. By default it is
    `trainable` unless it is "on_read".

    Values come out as the kind that `initial` is. In arithmetic, as in `v + 1.0` or
    `torch.matmul(x, v)`, and in a group's collectives, it stands for `read()`. In
    `Strategy.gather` and `Strategy.reduce`, each replica brings its own copy. `v += 1`
    and `out=v` are errors, so use `assign_add` or `assign`.

    It has the attributes `name`, `dtype`, `shape`, `synchronization`, `aggregation`,
    `trainable` and `devices`.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        replica = _replica.current_replica()
        if replica is None:
            return super().__new__(cls)
        return replica.merge_call(lambda: cls(*args, **kwargs))

    def __init__(
        self,
        strategy: Strategy,
        initial: Any,
        name: str = "",
        *,
        synchronization: str = "on_write",
        aggregation: str = "none",
        trainable: bool | None = None,
    ) -> None:
        tensor, kind = flatten_tensor(_as_lists(initial))
        synchronization = str(synchronization).lower()
        aggregation = str(aggregation).lower()
        if (replica := _replica.current_replica()) is not None:
            # It exists by now, and the roll call checks that all meant the same one.
            title = f"create {name!a:.200}: {synchronization}, {aggregation}"
            options: dict[str, object] = {"root": 0, "name": title}
            replica.group._group.start("broadcast", tensor, None, options, True).check()
            return
        self._kind = kind
        codes = []
        for word, words in (
            (synchronization, _SYNCHRONIZATIONS),
            (aggregation, _AGGREGATIONS),
        ):
            codes.append(words.index(word) if word in words else 0)
            if word not in words:
                tensor = _native.Tensor.refusing(
                    f"{word!a} is none of {', '.join(words)}"
                )
        self._variable = _native.Variable.create(
            strategy._strategy, tensor, name, codes[0], codes[1], trainable
        )
        self._strategy = strategy  # Dropping that would end it.
        self.name = self._variable.name
        self.dtype = self._variable.dtype
        self.shape = tuple(self._variable.shape)
        self.synchronization = synchronization
        self.aggregation = aggregation
        self.trainable = self._variable.trainable
        self.devices = self._variable.devices

    def read(self) -> Any:
        """Returns the value, or in a replica or a device scope, that device's copy.

        Later updates do not change the result.
        """
        return self._kind(self._variable.read(_replica.scopes.get()))

    def save(self) -> Any:
        """Returns the logical value, the same in every process. All must call it."""
        return self._kind(self._variable.save())

    def assign(self, value: Any) -> None:
        """Sets the value.

        Python's numbers take the variable's dtype, and are refused if they are out of
        its range or of a wider kind.
        """
        self._variable.assign(self._operand(value))

    def assign_add(self, value: Any) -> None:
        """Adds `value`, which it takes as `assign` does."""
        self._variable.assign_add(self._operand(value))

    def assign_sub(self, value: Any) -> None:
        """Subtracts `value`, which it takes as `assign` does."""
        self._variable.assign_sub(self._operand(value))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("A scalar variable has no length.")
        return self.shape[0]

    def __repr__(self) -> str:
        return f"<muster.Variable {self.name!r}: {self.dtype}{list(self.shape)}>"

    def _operand(self, value: Any) -> _native.Tensor:
        """Python's numbers take the variable's dtype, if that can hold them."""
        try:
            if isinstance(value, _tensors.Operand):
                value = value.read()
            value = _as_lists(value)
            types = {type(value)}
            if isinstance(value, list):
                survey = _numbers.survey(value)
                types = survey.types if survey.shape else {list}
            if types <= set(_numbers.NUMBERS):
                value = self._converted(value, types)
        except (TypeError, ValueError, OverflowError, RecursionError) as error:
            return _native.Tensor.refusing(str(error))
        return flatten_tensor(value)[0]

    def _converted(self, numbers: Any, types: set[type]) -> Any:
        family = _FAMILIES[self.dtype[0]] if self.dtype != "bfloat16" else float
        for kind in types:
            if _numbers.NUMBERS.index(kind) > _numbers.NUMBERS.index(family):
                raise ValueError(f"a variable of {self.dtype} takes no {kind.__name__}")
        too_large = OverflowError(f"the value is out of range for {self.dtype}")
        if family is bool:
            return np.array(numbers, bool)
        if family is int:
            exact, limits = np.array(numbers, object), np.iinfo(self.dtype)
            if np.any((exact < limits.min) | (exact > limits.max)):
                raise too_large
            return exact.astype(self.dtype)
        wide: Any = np.array(numbers, family)
        library, dtype = self._library_and_dtype()
        parts = np.abs([wide.real, wide.imag])
        if np.any(np.isfinite(parts) & (parts > float(library.finfo(dtype).max))):
            raise too_large
        if _tensors.is_torch(dtype):
            return library.from_numpy(wide).to(dtype)
        return wide.astype(dtype)

    def _library_and_dtype(self) -> tuple[Any, Any]:
        """NumPy itself has neither bfloat16 nor float8."""
        if hasattr(np, self.dtype):
            return np, np.dtype(self.dtype)
        if self._kind is _tensors.to_torch:
            library = sys.modules["torch"]
        else:
            library = _tensors.ml_dtypes_for(self.dtype)
        return library, getattr(library, self.dtype)
