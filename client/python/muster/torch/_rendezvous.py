"""Turns a process group's store into a muster group with the same ranks."""

import hashlib
import itertools
import json
import os
import secrets
import socket
import time
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from muster import _native
from muster._errors import Error, Mismatch, Timeout
from muster._group import Group, connect
from muster.torch._backend import ProcessGroup

# The same for each group that this process leads, so that a job that starts over
# finds its daemons again.
_TOKEN = secrets.token_hex(32)


def create_process_group(options: Any, _backend_options: object = None) -> ProcessGroup:
    ranks = list(options.global_ranks_in_group)
    world = dist.group.WORLD if ranks else None
    if not isinstance(world, ProcessGroup):
        group = _join(
            options.store,
            options.group_id,
            options.group_rank,
            options.group_size,
            options.timeout,
        )
    elif ranks == sorted(ranks):
        group = world.group.subgroup(
            ranks, f"process group {options.group_id}", options.timeout
        )
    else:
        raise Error("A process group's ranks must be in rising order.", "UNIMPLEMENTED")
    return ProcessGroup(group, options.timeout)


def _join(store: Any, name: str, rank: int, size: int, timeout: timedelta) -> Group:
    store = _fresh(store, rank, size)
    store.set(str(rank), json.dumps({"place": _place(), "pid": os.getpid()}))
    records = [json.loads(store.get(str(other))) for other in range(size)]
    # Neighbours on one host share a worker, so that ranks keep their order.
    runs = [
        [*run]
        for _, run in itertools.groupby(range(size), lambda r: records[r]["place"])
    ]
    node = next(index for index, run in enumerate(runs) if rank in run)
    local_rank = rank - runs[node][0]

    # A daemon that the launcher has started has one device for each process, which
    # is the world's.
    address = os.environ.get("MUSTER_ADDRESS", "")
    if address and not dist.is_initialized():
        device = os.environ.get("MUSTER_DEVICE", "") or str(local_rank)
    else:
        job = hashlib.sha256(json.dumps([name, records]).encode()).hexdigest()[:16]
        variables = {
            "RANK": rank,
            "WORLD_SIZE": size,
            "LOCAL_RANK": local_rank,
            "LOCAL_WORLD_SIZE": len(runs[node]),
            "GROUP_RANK": node,
            "GROUP_WORLD_SIZE": len(runs),
            "TORCHELASTIC_RUN_ID": job,
            "TORCHELASTIC_RESTART_COUNT": "",
            "MASTER_PORT": "",
            "MUSTER_DEVICES": os.environ.get("MUSTER_DEVICES") or len(runs[node]),
            **_terms(store, rank),
        }
        address, device = _native.join_daemon(
            {key: str(value) for key, value in variables.items()}, timeout
        )

    group = connect(address, device or local_rank, timeout)
    if (group.rank, group.size) != (rank, size):
        found = f"rank {group.rank} of {group.size}"
        group.close()
        raise Mismatch(
            f"PyTorch's rank {rank} of {size} is {found} at {address}. The cluster "
            "must have a device for each process, in the order of their ranks.",
            "INVALID_ARGUMENT",
            [rank],
        )
    return group


def _place() -> str:
    """Equal for processes that can share a daemon's abstract socket."""
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    network = os.stat("/proc/self/ns/net").st_ino
    chosen = [os.environ.get(name) for name in ("GROUP_RANK", "MUSTER_ADDRESS")]
    return f"{socket.gethostname()} {boot} {network} {os.geteuid()} {chosen}"


def _fresh(store: Any, rank: int, size: int) -> Any:
    """A part of the store without keys of an earlier group of the same name.

    Those stay when a group is made again, and when torchrun restarts a job whose
    ranks may have got differently far. So each rank sends rank 0 a random word,
    and takes the answer that is addressed to that.
    """
    if rank != 0:
        word = secrets.token_hex(8)
        store.set(f"word/{rank}", word)
        return dist.PrefixStore(store.get(f"answer/{word}").decode(), store)
    prefix = secrets.token_hex(8)
    fresh = dist.PrefixStore(prefix, store)
    absent = set(range(1, size))
    deadline = time.monotonic() + store.timeout.total_seconds()
    while absent := {other for other in absent if not fresh.check([str(other)])}:
        if time.monotonic() > deadline:
            raise Timeout(
                f"Timeout in init_process_group: ranks {sorted(absent)} have not come.",
                "DEADLINE_EXCEEDED",
                sorted(absent),
            )
        for other in absent:
            if store.check([f"word/{other}"]):
                word = store.get(f"word/{other}").decode()
                store.compare_set(f"answer/{word}", "", prefix)
        time.sleep(0.005)
    return fresh


def _terms(store: Any, rank: int) -> dict[str, str]:
    """Where the daemons meet, and unless they are protected already, their token."""
    if rank == 0:
        store.set("terms", json.dumps([_own_host(store), _TOKEN]))
    host, token = json.loads(store.get("terms"))
    protections = ("TOKEN", "TOKEN_FILE", "TLS_DIR", "INSECURE")
    if any(os.environ.get(f"MUSTER_{name}") for name in protections):
        return {"MASTER_ADDR": host}
    return {"MASTER_ADDR": host, "MUSTER_TOKEN": token}


def _own_host(store: Any) -> str:
    """The name by which the others reach rank 0, which serves the store."""
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return (
        os.environ.get("MASTER_ADDR")
        or getattr(store, "host", "")
        or socket.gethostname()
    )
