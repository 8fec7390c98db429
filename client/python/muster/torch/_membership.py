"""The muster.Group behind a process group: how it is formed, and how it is found."""

import sys
import weakref
from datetime import timedelta
from typing import Any

import torch.distributed as dist

from muster import _native
from muster._errors import Error
from muster._group import Group
from muster.torch import _rendezvous
from muster.torch._delegation import BACKEND

_open: "weakref.WeakSet[Membership]" = weakref.WeakSet()


class Membership:
    """A muster.Group whose ranks are those of a process group."""

    def __init__(
        self,
        group: Group,
        name: str,
        global_ranks: list[int],
        world: "Membership | None",
        store: Any,
        nonce: str,
    ) -> None:
        self.group = group
        self.name = name
        self.rank = group.rank
        self.size = group.size
        self.global_ranks = global_ranks
        self.global_rank = global_ranks[self.rank]
        self.world = world
        self.is_world = not dist.is_initialized()
        # A part of the process group's that no earlier group of its name has used.
        self.store = dist.PrefixStore(nonce, store)
        self.guard: Any = None  # Once it has a delegate, the newest Guard.
        self._nonce = nonce
        self._change = ""
        _open.add(self)

    @staticmethod
    def from_options(options: Any) -> "Membership":
        """Of what PyTorch gives a backend's factory. The world lists no ranks."""
        ranks = list(options.global_ranks_in_group or range(options.group_size))
        # Most releases do not pass it on, so only their frame can tell.
        description = sys._getframe(2).f_locals.get("group_desc")
        return Membership.form(
            options.store,
            options.group_id,
            description,
            ranks,
            options.group_rank,
            options.timeout,
        )

    @staticmethod
    def form(
        store: Any,
        name: str,
        description: str | None,
        global_ranks: list[int],
        rank: int,
        timeout: timedelta,
    ) -> "Membership":
        """Its members call this, and nobody else."""
        world = membership_of(dist.group.WORLD) if dist.is_initialized() else None
        if world is not None:
            world.check()
        label = ""
        if dist.is_initialized():
            timeout = bounded(timeout)
            label = f"process group {name}"
            if description not in (None, "", "undefined"):
                label = str(description)
        if world is not None:
            group = world.group.subgroup(
                global_ranks,
                f"process group {name}",
                timeout,
                label=label,
                keep_order=True,
            )
            nonce = world._nonce
        else:
            group, nonce = _rendezvous.join(
                store, name, label, global_ranks, rank, timeout
            )
        return Membership(group, name, global_ranks, world, store, nonce)

    def check(self) -> None:
        """Raises, from then on, once a reform has changed the ranks.

        PyTorch keeps the old rank and size, and DDP would divide by that.
        """
        if self.world is not None:
            self.world.check()
        rank, size = self.group.rank, self.group.size
        if rank != self.rank or size != self.size:
            self._change = f"rank {self.rank} of {self.size} into rank {rank} of {size}"
        if self._change:
            raise Error(
                f"A reform has made {self._change}, and a process group cannot follow "
                "that. Go on with the muster.Group itself, or destroy the process "
                "group and initialize a new one.",
                "FAILED_PRECONDITION",
            )

    def close(self) -> None:
        _open.discard(self)
        _rendezvous.leave(self.group)


def bounded(timeout: timedelta) -> timedelta:
    """PyTorch always gives a timeout, so MUSTER_TIMEOUT can only shorten it."""
    most = _native.timeout_of_environment()
    if most is None or most >= timeout.total_seconds():
        return timeout
    return timedelta(seconds=most)


def open_memberships() -> list[Membership]:
    return list(_open)


def membership_of(group: Any, device: Any = None) -> Membership | None:
    """If muster is the process group's backend, for that device or for any."""
    if not isinstance(group, dist.ProcessGroup):
        return None
    for each in group._device_types:
        if device is None or device.type == each.type:
            backend = group._get_backend(each)
            # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps it.
            backend = getattr(backend, "wrapped_pg", backend)
            if isinstance(found := getattr(backend, "membership", None), Membership):
                return found
    return None


def group_of(group: Any = None) -> Group:
    """The muster.Group behind a process group, or behind the default one."""
    if isinstance(group, Group):
        return group
    found = dist.group.WORLD if group is None else group
    if membership := membership_of(found):
        return membership.group
    raise Error(
        f'This needs a process group of the backend "{BACKEND}", not {found!r}.',
        "FAILED_PRECONDITION",
    )
