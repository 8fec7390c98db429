"""What a function that Strategy.run calls knows of its replica."""

import contextlib
import contextvars
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from muster import _native
from muster._errors import Error, Failure, describe
from muster._group import Group

T = TypeVar("T")

current: contextvars.ContextVar["Replica | None"] = contextvars.ContextVar(
    "replica", default=None
)
scopes: contextvars.ContextVar[tuple[str, ...]] = contextvars.ContextVar(
    "scopes", default=()
)


class PerReplica(tuple[T, ...]):
    """A value for each replica of this process. `run` hands each its own."""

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
    """One replica during one `run`. Its `group` has the collectives."""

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
    """One replica's side of a PerReplica, or of a list, tuple or dict with some."""
    if isinstance(value, PerReplica):
        return value[local_rank]
    if not _has_per_replica(value):
        return value
    if isinstance(value, dict):
        return {key: select(item, local_rank) for key, item in value.items()}
    return getattr(value, "_make", type(value))(
        select(item, local_rank) for item in value
    )


def _has_per_replica(value: Any) -> bool:
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, PerReplica):
        return True
    return isinstance(value, (list, tuple)) and any(map(_has_per_replica, value))


def current_replica() -> Replica | None:
    """This thread's, or None in cross-replica context."""
    return current.get()


@contextlib.contextmanager
def device_scope(device: str) -> Iterator[None]:
    """Names the current device, in whole or in part. Scopes nest."""
    token = scopes.set((*scopes.get(), device))
    try:
        yield
    finally:
        scopes.reset(token)
