"""What a function that Strategy.run calls knows of its replica."""

import contextlib
import contextvars
import dataclasses
from collections import UserDict
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import numpy as np

from muster import _containers, _native
from muster._errors import Error, Failure, describe
from muster._group import Group

T = TypeVar("T")

_NEVER_NESTS = {bool, int, float, str, np.ndarray}

current: contextvars.ContextVar["Replica | None"] = contextvars.ContextVar(
    "replica", default=None
)
scopes: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar(
    "scopes", default=()
)


class PerReplica(tuple[T, ...]):
    """A tuple with a value for each replica of this process. `run` hands each its own.

    An integer picks a replica. If the values are dicts, named tuples or
    dataclasses, a key or a field's name picks a PerReplica of that item.

    ```python
    out = strategy.run(lambda replica: {"loss": 0.5, "rank": replica.rank})
    out[0]  # The first replica's dict.
    strategy.reduce(out["loss"])
    strategy.run(report, **out)
    loss, count = strategy.run(lambda replica: [0.5, 8]).unzip()
    ```
    """

    def unzip(self) -> Any:
        """Turns a PerReplica of containers into one such container of PerReplicas."""
        parts = [_containers.take_apart(value) for value in self]
        first = parts[0]
        columns = []
        for value, part in zip(self, parts, strict=True):
            if first is None or part is None:
                raise TypeError(f"A {type(value).__name__} cannot be taken apart.")
            if set(part.keys) != set(first.keys):
                raise ValueError(
                    "The replicas' values differ in structure: "
                    f"{list(first.keys)} and {list(part.keys)}."
                )
            columns.append(dict(zip(part.keys, part.items, strict=True)))
        assert first is not None
        items = [PerReplica(own[key] for own in columns) for key in first.keys]
        return _containers.remake(self[0], first.category, first.keys, items)

    def _holds_mappings(self) -> bool:
        return len(self) > 0 and all(isinstance(value, Mapping) for value in self)

    def _has_field(self, name: str) -> bool:
        return len(self) > 0 and all(
            name in _containers.fields_of(type(value)) for value in self
        )

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) or hasattr(key, "__index__"):
            return super().__getitem__(key)
        if self._holds_mappings():
            return PerReplica(value[key] for value in self)  # type: ignore[index]
        if self._has_field(key):
            return PerReplica(getattr(value, key) for value in self)
        raise TypeError(f"The replicas' values have no key or field {key!r}.")

    def __contains__(self, item: object) -> bool:
        if isinstance(item, str) and self._holds_mappings():
            return all(item in value for value in self)  # type: ignore[operator]
        return super().__contains__(item)

    def __getattribute__(self, name: str) -> Any:
        """A field comes first, as it may be called `count` or `index`."""
        if not name.startswith("_"):
            if self._has_field(name):
                return PerReplica(getattr(value, name) for value in self)
            if name in ("keys", "values", "items", "get") and self._holds_mappings():
                return getattr(self.unzip(), name)
        return super().__getattribute__(name)

    def __repr__(self) -> str:
        return f"PerReplica({list(self)!r})"


class Raised:
    """Carries the exceptions of functions that the SDK calls to its own caller."""

    def __init__(self) -> None:
        self._errors: list[BaseException] = []

    def note(self, error: BaseException) -> Failure:
        self._errors.append(error)
        return describe(error)

    @contextlib.contextmanager
    def as_cause(self) -> Iterator[None]:
        """Raises the exception itself, where the SDK's error only reports it."""
        try:
            yield
        except Error as reported:
            for error in self._errors:
                if not isinstance(error, Error) and describe(error)[1][:200] in str(
                    reported
                ):
                    raise error from None
            raise
        finally:
            self._errors.clear()


@dataclasses.dataclass
class _Slot:
    """One replica's part in a merge call."""

    args: tuple[Any, ...]
    result: Any = None
    error: BaseException | None = None


class Replica:
    """One replica during one `Strategy.run`.

    Attributes:
        group (Group): Its group, which has the collectives.
        rank (int): Its rank among the replicas of all processes.
        size (int): The number of those.
        device (str): The full name of its device.
        local_rank (int): Its place among this process's replicas.
    """

    def __init__(self, group: Group, local_rank: int) -> None:
        self.group = group
        self.rank = group.rank
        self.size = group.size
        self.device = group.device
        self.local_rank = local_rank

    def merge_call(self, merge: Callable[..., T], *args: Any) -> T:
        """Waits for every replica, and calls `merge` once in each process.

        That is in cross-replica context, and gets a PerReplica for each of `args`.
        Each replica gets what it returns, or its own item if that is a PerReplica.
        """

        def merge_slots(slots: list[_Slot]) -> Failure | None:
            try:
                columns = zip(*(slot.args for slot in slots), strict=True)
                result = merge(*map(PerReplica, columns))
                for local_rank, slot in enumerate(slots):
                    slot.result = select(result, local_rank)
            except BaseException as error:
                for slot in slots:
                    slot.error = error
                return describe(error)
            return None

        own = _Slot(args)
        try:
            _native.merge_call(merge_slots, own)
        except Error:
            if own.error is None:
                raise
            raise own.error from None
        result: T = own.result
        return result


def select(value: Any, local_rank: int) -> Any:
    """One replica's side of a PerReplica, or of a nest with some."""
    if isinstance(value, PerReplica):
        return value[local_rank]
    parts = _parts_of(value)
    if parts is None or not _has_per_replica(value, set()):
        return value
    items = [select(item, local_rank) for item in parts.items]
    return _containers.remake(value, parts.category, parts.keys, items)


def _parts_of(value: Any) -> _containers.Parts | None:
    """A mapping that is no dict may be a file, which is not to be read here."""
    if isinstance(value, Mapping) and not isinstance(value, (dict, UserDict)):
        return None
    return _containers.take_apart(value)


def _has_per_replica(value: Any, seen: set[int]) -> bool:
    if isinstance(value, PerReplica):
        return True
    if id(value) in seen or (parts := _parts_of(value)) is None:
        return False
    seen.add(id(value))
    items = (item for item in parts.items if type(item) not in _NEVER_NESTS)
    return any(_has_per_replica(item, seen) for item in items)


def current_replica() -> Replica | None:
    """Returns this thread's replica, or None in cross-replica context."""
    return current.get()


@contextlib.contextmanager
def device_scope(device: str) -> Iterator[None]:
    """Names the current device, in whole or in part. Scopes nest."""
    token = scopes.set((*scopes.get(), device))
    try:
        yield
    finally:
        scopes.reset(token)
