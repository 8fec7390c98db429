"""A replica's place in a group. _collectives.py has its calls."""

import operator
import weakref
from collections.abc import Callable, Iterable
from typing import Any, Self, SupportsIndex

from muster import _native, _tensors
from muster._collectives import Member, Seconds
from muster._errors import Mismatch, text_of
from muster._exit import at_exit
from muster._objects import ObjectCollectives


def _rank_or_invalid(rank: Any) -> int:
    """The daemon refuses -1, and tells the other members."""
    is_rank = isinstance(rank, SupportsIndex) and 0 <= operator.index(rank) < 2**31
    return operator.index(rank) if is_rank else -1


def _integer(name: str, value: Any, bits: int) -> int:
    if isinstance(value, SupportsIndex) and -(2 ** (bits - 1)) <= operator.index(
        value
    ) < 2 ** (bits - 1):
        return operator.index(value)
    raise Mismatch(
        f"{name} must be an integer of {bits} bits, not {text_of(repr(value))}",
        "INVALID_ARGUMENT",
    )


def _name(name: str, value: Any) -> str:
    if value is None or isinstance(value, str):
        return text_of(value or "")
    raise Mismatch(f"{name} must be a string, not {value!r}", "INVALID_ARGUMENT")


def _count(name: str, value: Any) -> int | None:
    return None if value is None else _integer(name, value, 32)


class Group(ObjectCollectives):
    """A replica's place in a group, as `connect` returns it.

    It is thread-safe, and closes as a context manager. Each collective takes a tensor
    or a nest of them, and returns the same kind. They share these arguments:

    - `out` takes the results, and may be the input.
    - `name` appears in errors, and must be the same on every replica.
    - `key` makes calls match by it, in any order.
    - `timeout` is for the whole call, in seconds or as a `timedelta`.
    - `hint` is "auto", "ring" or "nccl". Such words may be in either case.
    - `async_op` makes the call return a `Handle` at once.
    - `root`, `to` and `source` are ranks, or members' names.

    A bad value raises `Mismatch` on every replica. A misspelt keyword is Python's own
    `TypeError`, which the other replicas do not hear of.
    """

    _parent: "Group | None" = None
    _before_reform: "Callable[[Group], None] | None" = None

    @property
    def rank(self) -> int:
        """This replica's number in the group, from 0. A reform may change it."""
        return self._group.rank

    @property
    def size(self) -> int:
        """The number of replicas in the group."""
        return self._group.size

    @property
    def epoch(self) -> int:
        """A number that rises with each reform."""
        return self._group.epoch

    @property
    def members(self) -> list[str]:
        """The members' names, by rank. A call takes one wherever it takes a rank."""
        return self._group.members

    @property
    def job(self) -> str | None:
        """The name of the job, if it has one."""
        return self._group.job or None

    @property
    def committed(self) -> int:
        """The number of steps that the group has committed."""
        return self._group.committed

    @property
    def device(self) -> str:
        """The full name, such as "/job:worker/replica:0/task:1/device:CPU:0"."""
        return self._group.device

    @property
    def gpu(self) -> int | None:
        """The device's number in this process, if it is a GPU."""
        return self._group.gpu

    def empty(
        self, shape: SupportsIndex | Iterable[SupportsIndex], dtype: Any = "float32"
    ) -> Any:
        """Returns zeros in memory that the daemon works on in place, which is fastest.

        It is a torch tensor for a torch dtype. Otherwise it is a NumPy array, or
        on a GPU, a DLPack producer. It stays valid after the group closes.
        """
        sizes = shape if isinstance(shape, Iterable) else [shape]
        tensor = self._group.empty(
            [operator.index(size) for size in sizes], _tensors.code_of(dtype)
        )
        return (_tensors.to_torch if _tensors.is_torch(dtype) else _tensors.to_any)(
            tensor
        )

    def subgroup(
        self,
        ranks: Iterable[Member],
        name: str = "",
        timeout: Seconds = None,
        *,
        label: str = "",
        keep_order: bool = False,
    ) -> "Group":
        """Returns a group of these ranks. Only they call this.

        They are numbered in rising order, or with `keep_order`, as they are given.
        They must agree on its `name`. Errors show that, or else a `label`, on which
        they need not.
        """
        members = [_rank_or_invalid(self._rank_of(rank)) for rank in ranks]
        return self._adopt(
            self._group.subgroup(
                members, name, timeout, text_of(label), bool(keep_order)
            )
        )

    def split(
        self,
        color: int | None,
        key: int = 0,
        timeout: Seconds = None,
        *,
        label: str = "",
    ) -> "Group | None":
        """Returns the subgroup of the replicas with this `color`. All must call it.

        Their ranks go by `key`, and then by their ranks here. One whose color is None
        gets None.
        """
        try:
            color = None if color is None else _integer("color", color, 64)
            key = _integer("key", key, 64)
        except Mismatch as error:
            self.refuse(str(error), timeout=timeout)
        subgroup = self._adopt(self._group.split(color, key, timeout, text_of(label)))
        if color is not None:
            return subgroup
        subgroup.close()
        return None

    def assemble(
        self, group_key: int, group_size: int, timeout: Seconds = None
    ) -> "Group":
        """Returns a subgroup of the first `group_size` replicas to give this key."""
        return self._adopt(self._group.assemble(group_key, group_size, timeout))

    def _adopt(self, native: _native.Group) -> "Group":
        subgroup = Group(native)
        subgroup._parent = self  # Dropping that would end it.
        return subgroup

    def commit(
        self, ok: object = True, name: str | None = None, timeout: Seconds = None
    ) -> bool:
        """Votes on a step, and returns whether every replica said `ok`.

        On a group that is already broken it returns False. If it raises, `reform`
        tells whether the step was committed.
        """
        return self._group.commit({"ok": ok, "name": name, "timeout": timeout})

    def reform(
        self,
        min_size: int | None = None,
        timeout: Seconds = None,
        *,
        exclude: Member | Iterable[Member] = (),
    ) -> int:
        """Moves the group to its next epoch, and returns `committed`.

        It waits for all of the job's replicas or, given `min_size` here or to
        `connect`, for the live ones. Those in `exclude` are evicted, on one member's
        word. Ranks are renumbered, and subgroups end.
        """
        members = [exclude] if isinstance(exclude, str | int) else exclude
        evicted = [
            text_of(x) if isinstance(x, str) else _integer("a rank", x, 32)
            for x in members
        ]
        if self._before_reform is not None:
            self._before_reform(self)
        return self._group.reform(min_size, timeout, evicted)

    def count_joiners(self) -> int:
        """Returns how many replicas wait to join at the next `reform`."""
        return self._group.count_joiners()

    def abort(self, reason: str = "no reason given") -> None:
        """Breaks the group: every replica's calls raise Aborted."""
        self._group.abort(text_of(reason))

    def close(self) -> None:
        """Leaves the group. That fails only this replica's unfinished calls."""
        self._group.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<muster.Group: rank {self.rank} of {self.size}, epoch {self.epoch}>"


_connected: "weakref.WeakSet[Group]" = weakref.WeakSet()


def _close_all() -> None:
    for group in list(_connected):
        group.close()


at_exit(_close_all)


def connect(
    address: str | None = None,
    device: str | int | None = None,
    timeout: Seconds = None,
    *,
    job: str | None = None,
    size: int | None = None,
    rank: int | None = None,
    min_size: int | None = None,
    name: str | None = None,
    shared_memory: bool = True,
    token: str | None = None,
    tls_dir: str | None = None,
    label: str = "",
) -> Group:
    """Takes a device, and waits until all of the job's replicas have.

    With no job and no cluster in the environment, it starts a daemon of its own, for a
    group of one.

    Args:
        address: The daemon, as "HOST:PORT" or "unix:PATH". The default is
            `MUSTER_ADDRESS`, or else a daemon that it starts on this host.
        device: "cpu:1", "gpu:0", a full name or an index. The default is
            `MUSTER_DEVICE`, or else the local rank's device or the first free one.
        timeout: For connecting, and the default for every call. The default is
            `MUSTER_TIMEOUT`, or else 10 minutes.
        job: The job's name. The default is `MUSTER_JOB`, or else the launcher's id.
        size: How many replicas the job has. If no replica gives this or `min_size`,
            it has one for each device of the cluster.
        rank: This replica's rank, which may be in any order across workers. Replicas
            without one fill the gaps, by worker and then by device.
        min_size: The job starts with this many, and lets more in at `reform`.
        name: What the other members know this replica by, in every epoch. It is
            printable text, and by default something like "worker:0/7".
        shared_memory: If false, tensors go over gRPC even to a daemon on this host.
        token: The cluster's token, in place of `MUSTER_TOKEN`.
        tls_dir: A folder for mutual TLS, in place of `MUSTER_TLS_DIR`.
        label: What errors call the group, in place of "world".
    """
    group = Group(
        _native.connect(
            address or "",
            "" if device is None else str(device),
            timeout,
            shared_memory,
            token or "",
            str(tls_dir or ""),
            text_of(label),
            _name("job", job),
            _count("size", size),
            _count("rank", rank),
            _count("min_size", min_size),
            _name("name", name),
        )
    )
    _connected.add(group)
    return group
