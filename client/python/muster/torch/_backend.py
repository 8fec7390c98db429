"""muster as a per-device Backend, which Python can define from PyTorch 2.14 on.

PyTorch's own ProcessGroup stays in front of it. So device strings, the flight
recorder, the NaN check and dispatch modes work as they do for its own backends.
"""

from datetime import timedelta
from typing import Any

import torch
from torch._C import _distributed_c10d as c10d

from muster._errors import Error
from muster.torch import _buckets, _forwarding, _views
from muster.torch._calls import Calls
from muster.torch._delegation import BACKEND
from muster.torch._membership import Membership, membership_of

_PYTORCHS_NAME = c10d.ProcessGroup.name


def _name(group: Any) -> str:
    """A process group would call any backend that PyTorch does not ship "custom"."""
    name: str = _PYTORCHS_NAME(group)
    return BACKEND if name == "custom" and membership_of(group) else name


c10d.ProcessGroup.name = c10d.ProcessGroup._get_backend_name = _name
_forwarding.install()
_views.install()


class Backend(Calls, c10d.Backend):
    supports_splitting = True
    # Before 2.16, reading one that a subclass leaves out recurses without end.
    supports_reconfigure = supports_shrinking = supports_window = False
    supports_time_estimate = _supports_time_estimate = False

    def __init__(
        self, membership: Membership, timeout: timedelta, options: Any
    ) -> None:
        c10d.Backend.__init__(self, membership.rank, membership.size)
        Calls.__init__(self, membership, timeout, options)
        if self._has_buckets:
            _buckets.ask_ddp()
        self._options = options if isinstance(options, c10d.Backend.Options) else None

    @property
    def options(self) -> Any:
        if self._options is None:
            return c10d.Backend.Options(BACKEND, self._timeout)
        self._options._timeout = self._timeout
        return self._options

    def split(self, store: Any, ranks: list[int], opts: Any) -> "Backend | None":
        """Every rank calls it, with its own part or with one that it is not in."""
        if self._rank not in ranks:
            if torch.__version__ < "2.16":  # None would crash it.
                raise Error(
                    "Before PyTorch 2.16, a split must put every rank into some group.",
                    "UNIMPLEMENTED",
                )
            return None
        members = [self.membership.global_ranks[rank] for rank in ranks]
        rank, timeout = ranks.index(self._rank), opts._timeout
        membership = Membership.form(
            store,
            opts.group_name,
            getattr(opts, "group_desc", None),
            members,
            rank,
            timeout,
        )
        return Backend(
            membership, timeout, None if type(opts) is c10d.Backend.Options else opts
        )

    def perform_nocolor_split(self, _device: object) -> None:
        """A rank that is not in a new group has no part in making it."""


def create(options: Any, backend_options: object = None) -> Any:
    return Backend(Membership.from_options(options), options.timeout, backend_options)
