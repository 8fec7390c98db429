"""Finds out whether ranks share a GPU, which NCCL cannot serve.

A rank's GPU is known only from its first tensor on one. It then publishes that in the
store, so that a send needs to wait for no call of its receiver's in particular.
"""

import os
import time
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch

from muster._errors import Timeout, warn
from muster.torch._checked.guard import Guard

_POLL_SECONDS = 0.002
_has_told = False


def identity_of(device: Any) -> str | None:
    """Equal for two ranks just if NCCL would take them to share a GPU."""
    if device.type != "cuda":
        return None
    may_share = os.environ.get("NCCL_MULTI_RANK_GPU_ENABLE") == "1"
    if may_share and torch.cuda.nccl.version() >= (2, 30):
        return f"process {os.getpid()}, {torch.cuda.get_device_properties(device).uuid}"
    host = os.environ.get("NCCL_HOSTID", "")
    return f"{host} {torch.cuda.get_device_properties(device).uuid}"


class Placement:
    """Of one process group's ranks, on one kind of device."""

    def __init__(self, guard: Guard, store: Any, identity: str) -> None:
        self._guard = guard
        self._store = store
        self._known = {guard.membership.rank: identity}
        store.set(f"gpu/{guard.membership.rank}", identity)

    def are_apart(self, ranks: Sequence[int], timeout: timedelta) -> bool:
        """Waits until each has come to its first call on a GPU."""
        unknown = [rank for rank in ranks if rank not in self._known]
        if keys := [f"gpu/{rank}" for rank in unknown]:
            deadline = time.monotonic() + timeout.total_seconds()
            while not self._store.check(keys):
                self._guard.raise_if_broken()
                if time.monotonic() > deadline:
                    self._give_up(unknown, timeout)
                time.sleep(_POLL_SECONDS)
            found = (value.decode() for value in self._store.multi_get(keys))
            self._known.update(zip(unknown, found, strict=True))
        first_on: dict[str, int] = {}
        for rank in sorted(ranks):
            if (first := first_on.setdefault(self._known[rank], rank)) != rank:
                _tell_once(first, rank)
                return False
        return True

    def _give_up(self, ranks: list[int], timeout: timedelta) -> None:
        absent = [rank for rank in ranks if not self._store.check([f"gpu/{rank}"])]
        if not absent:
            return
        message = (
            f"Timeout in this group's first call on a GPU after "
            f"{timeout.total_seconds():g} s: ranks {absent} have made none. "
            "Give init_process_group a device_id, so that all connect there."
        )
        self._guard.membership.group.abort(message)
        raise Timeout(message, "DEADLINE_EXCEEDED", absent)


def _tell_once(one: int, other: int) -> None:
    global _has_told
    if not _has_told:
        _has_told = True
        warn(
            f"Ranks {one} and {other} share a GPU, which NCCL cannot serve. Tensors "
            "go through host memory instead, which is slower."
        )
