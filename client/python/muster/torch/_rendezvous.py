"""Turns a process group's store into a muster group with the same ranks."""

import hashlib
import itertools
import json
import os
import secrets
import weakref
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from muster import _native
from muster._errors import Mismatch
from muster._group import Group, connect
from muster.torch import _address, _delegation
from muster.torch._address import Whereabouts
from muster.torch._meeting import meet

# The same for each group that this process leads, so that a job that starts over
# finds its daemons again.
_TOKEN = secrets.token_hex(32)
_PROTECTIONS = (
    "MUSTER_TOKEN",
    "MUSTER_TOKEN_FILE",
    "MUSTER_TLS_DIR",
    "MUSTER_INSECURE",
)

_joined: weakref.WeakSet[Group] = weakref.WeakSet()


class _Record(NamedTuple):
    """What a rank tells the others."""

    whereabouts: Whereabouts
    place: str  # Equal for processes that can share a daemon.
    pid: int
    has_daemon: bool  # For another group, which then has the configured port.
    delegates: dict[str, str]


def join(
    store: Any,
    name: str,
    label: str,
    global_ranks: list[int],
    rank: int,
    timeout: timedelta,
) -> tuple[Group, str]:
    """Also returns a random word that is the same on all ranks."""
    size = len(global_ranks)
    told, terms = meet(store, rank, size, _own_record(store), _terms_for, timeout)
    records = _parsed(told)
    # Neighbours on one host share a worker, so that ranks keep their order.
    by_place = itertools.groupby(range(size), lambda each: records[each].place)
    runs = [list(run) for _, run in by_place]
    node = next(index for index, run in enumerate(runs) if rank in run)
    local_rank = rank - runs[node][0]

    # A daemon that the launcher has started has one device for each process, which
    # is the world's.
    address = os.environ.get("MUSTER_ADDRESS", "")
    if address and not dist.is_initialized():
        device = os.environ.get("MUSTER_DEVICE", "")
    else:
        job = hashlib.sha256(json.dumps([name, told]).encode()).hexdigest()[:16]
        variables = {
            "RANK": str(rank),
            "WORLD_SIZE": str(size),
            "LOCAL_RANK": str(local_rank),
            "LOCAL_WORLD_SIZE": str(len(runs[node])),
            "GROUP_RANK": str(node),
            "GROUP_WORLD_SIZE": str(len(runs)),
            "TORCHELASTIC_RUN_ID": job,
            "MASTER_ADDR": terms["address"],
            **_settings(records, global_ranks, len(runs[node]), terms["token"]),
        }
        is_extra = _is_second(records) or not _is_world(global_ranks)
        address, device = _native.join_daemon(variables, is_extra, timeout)

    if _may_share_daemons():
        # A GPU's tensors need the device of that GPU.
        if not device and torch.cuda.is_available():
            device = str(local_rank)
        job = os.environ.get("MUSTER_JOB") or "torch"
        job += f"-{terms['nonce']}"
        group = connect(
            address, device or None, timeout, job=job, size=size, rank=rank, label=label
        )
    else:
        group = connect(address, device or local_rank, timeout, label=label)
    if (group.rank, group.size) != (rank, size):
        found = f"rank {group.rank} of {group.size}"
        group.close()
        raise Mismatch(
            f"PyTorch's rank {rank} of {size} is {found} at {address}. The cluster "
            "must have a device for each process, in the order of their ranks.",
            "INVALID_ARGUMENT",
            [rank],
        )
    _joined.add(group)
    return group, terms["nonce"]


def _may_share_daemons() -> bool:
    """Whether they may be other than those that were started for this group."""
    if os.environ.get("MUSTER_ADDRESS") and not dist.is_initialized():
        return not os.environ.get("MUSTER_DAEMON_PID")
    return bool(os.environ.get("MUSTER_CLUSTER"))


def leave(group: Group) -> None:
    _joined.discard(group)
    group.close()


def _own_record(store: Any) -> _Record:
    whereabouts = _address.own_whereabouts(store)
    chosen = [os.environ.get(name) for name in ("GROUP_RANK", "MUSTER_ADDRESS")]
    place = f"{whereabouts.network} {os.geteuid()} {chosen}"
    return _Record(
        whereabouts, place, os.getpid(), bool(_joined), _delegation.asked_for()
    )


def _parsed(told: list[Any]) -> list[_Record]:
    return [_Record(Whereabouts(*first), *rest) for first, *rest in told]


def _terms_for(told: list[Any]) -> dict[str, str]:
    """Rank 0 says where the daemons meet, and with which token."""
    records = _parsed(told)
    if others := [
        n for n, x in enumerate(records) if x.delegates != records[0].delegates
    ]:
        raise Mismatch(
            f"{_delegation.VARIABLE} must be the same on all ranks, and ranks {others} "
            "differ from rank 0.",
            "INVALID_ARGUMENT",
            others,
        )
    address = _address.own_address([record.whereabouts for record in records])
    # Others can read the store, and a job's only daemon makes a token of its own.
    has_peers = len({record.place for record in records}) > 1
    needs_token = has_peers or os.environ.get("MUSTER_CLUSTER")
    token = _TOKEN if needs_token else ""
    return {"address": address, "token": token, "nonce": secrets.token_hex(8)}


def _is_world(global_ranks: list[int]) -> bool:
    """Whether these are all ranks, in order."""
    size = dist.get_world_size() if dist.is_initialized() else len(global_ranks)
    return global_ranks == list(range(size))


def _is_second(records: list[_Record]) -> bool:
    return any(record.has_daemon for record in records)


def _settings(
    records: list[_Record], global_ranks: list[int], local_size: int, token: str
) -> dict[str, str]:
    """muster's variables, where the user's are missing or are not for this group.

    An empty one counts as unset.
    """
    ranks = [record.whereabouts for record in records]
    settings = {"MUSTER_INTERFACE": _address.interface_for(ranks)}
    if token and not any(os.environ.get(name) for name in _PROTECTIONS):
        settings["MUSTER_TOKEN"] = token
    is_world, is_second = _is_world(global_ranks), _is_second(records)
    if not (is_world and os.environ.get("MUSTER_DEVICES")):
        settings["MUSTER_DEVICES"] = str(local_size)
    # Groups of other ranks may be forming on this host too.
    is_local_part = not is_world and len({rank.network for rank in ranks}) == 1
    if is_second or is_local_part:
        settings["MUSTER_PORT"] = ""
    if is_second or global_ranks[0] != 0:
        settings["MUSTER_RESOLVER"] = ""
    return settings
