"""A tensor with a copy for each replica of a strategy."""

import contextlib
from typing import Any

import numpy as np

from muster import _native, _replica, _tensors
from muster._nest import flatten_tensor
from muster._strategy import Strategy

# In the order of the C++ enums.
_SYNCHRONIZATIONS = ("on_write", "on_read")
_AGGREGATIONS = ("none", "sum", "mean", "only_first_replica")


class Variable:
    """Every copy starts from rank 0's `initial`, and is kept on the host.

    Every process must make it, in cross-replica context. `synchronization` is
    "on_write" or "on_read", and `aggregation` is "none", "sum", "mean" or
    "only_first_replica". Values come out as the kind that `initial` is.
    """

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
        tensor, self._kind = flatten_tensor(initial)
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
        """In a replica or a device scope, that device's copy, and otherwise the value.

        Later updates do not change the result.
        """
        return self._kind(self._variable.read(_replica.scopes.get()))

    def save(self) -> Any:
        """The logical value, the same in every process. All must call it."""
        return self._kind(self._variable.save())

    def assign(self, value: Any) -> None:
        self._variable.assign(self._operand(value))

    def assign_add(self, value: Any) -> None:
        self._variable.assign_add(self._operand(value))

    def assign_sub(self, value: Any) -> None:
        self._variable.assign_sub(self._operand(value))

    def _operand(self, value: Any) -> _native.Tensor:
        """A Python number takes the variable's dtype, as it would in NumPy."""
        if self.dtype == "bfloat16":
            if type(value) in (bool, int, float):
                return _tensors.bfloat16_of(value)
        elif type(value) in _tensors.NUMBERS:
            own = np.dtype(self.dtype)
            with contextlib.suppress(OverflowError):
                if np.result_type(own, value) == own:
                    value = np.array(value, own)
        return flatten_tensor(value)[0]
