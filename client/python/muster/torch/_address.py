"""Finds an address at which the other hosts reach rank 0.

MASTER_ADDR will not do. It names the store's host, which need not be rank 0's, and
on that host it may be "localhost".
"""

import contextlib
import ipaddress
import os
import socket
from pathlib import Path
from typing import Any, NamedTuple

from muster import _native


class Whereabouts(NamedTuple):
    """What one rank knows of its own place."""

    network: str  # Equal for processes that share a loopback interface.
    store_host: str  # As this rank names it. Empty if the store has none.


def own_whereabouts(store: Any) -> Whereabouts:
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    namespace = os.stat("/proc/self/ns/net").st_ino
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return Whereabouts(
        f"{socket.gethostname()} {boot} {namespace}",
        getattr(store, "host", os.environ.get("MASTER_ADDR", "")),
    )


def interface_for(ranks: list[Whereabouts]) -> str:
    """muster's own setting, or else Gloo's. A job on one host stays on loopback."""
    has_others = len({rank.network for rank in ranks}) > 1
    default = os.environ.get("GLOO_SOCKET_IFNAME", "") if has_others else "lo"
    return os.environ.get("MUSTER_INTERFACE") or default


def own_address(ranks: list[Whereabouts]) -> str:
    """On rank 0."""
    if interface := interface_for(ranks):
        return _native.address_of_interface(interface)
    if source := _source_toward(ranks[0].store_host):
        return source
    # The store is on this host, so the others have a name for it.
    names = (rank.store_host for rank in ranks if rank.network != ranks[0].network)
    return next((name for name in names if not _is_self(name)), socket.gethostname())


def _source_toward(host: str) -> str | None:
    """This host's address on the way to `host`, if that is another one."""
    if _is_self(host):
        return None
    with contextlib.suppress(OSError):
        for family, kind, _, _, to in socket.getaddrinfo(host, 1, 0, socket.SOCK_DGRAM):
            # Connecting a datagram socket only looks up the route.
            with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                probe.connect(to)
                source: str = probe.getsockname()[0]
                return None if source == to[0] or _is_self(source) else source
    return None


def _is_self(host: str) -> bool:
    """Whether every host takes this name for its own."""
    try:
        address = ipaddress.ip_address(host.strip("[]"))
    except ValueError:
        return host in ("", "localhost")
    return address.is_loopback or address.is_unspecified
