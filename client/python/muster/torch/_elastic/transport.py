"""Sums buckets: through muster itself, or through a checked delegate such as NCCL."""

import concurrent.futures
import contextlib
import itertools
from collections.abc import Callable, Iterable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from muster._errors import Error
from muster._group import Group
from muster.torch import _delegation
from muster.torch._checked import watchdog
from muster.torch._checked.delegates import Call
from muster.torch._checked.path import CheckedPath
from muster.torch._membership import Membership

# A rank that waits in the store must be out of that before its guard gives up on it.
_STORE_PATIENCE = timedelta(seconds=20)
_EXCHANGE_SECONDS = 0.002


class Transport:
    """For one epoch. All members make it, and its delegates connect then."""

    def __init__(self, group: Group, devices: Iterable[Any], timeout: float) -> None:
        self._group = group
        self._timeout = timedelta(seconds=timeout)
        self._path: CheckedPath | None = None
        self._membership: Membership | None = None
        self._use = contextlib.ExitStack()
        self._is_in_use = False
        names = _delegation.delegates() if group.size > 1 else {}
        # A delegate serves one device of a kind, and muster moves those of others.
        firsts = {x.type: x for x in reversed(list(devices)) if x.type in names}
        self._delegated = list(firsts.values())
        if firsts:
            self._connect({kind: names[kind] for kind in firsts})

    def start_sum(self, flat: Any, name: str) -> Callable[[], object]:
        """In place. Returns what waits for it."""
        if flat.device in self._delegated and (work := self._delegate(flat)):
            return lambda: self._wait_for(work)
        host = flat.cpu()
        handle = self._group.all_reduce(host, out=host, name=name, async_op=True)
        return handle.result if host is flat else lambda: flat.copy_(handle.result())

    def settle(self) -> None:
        """Raises unless the sums that have been waited for are whole."""
        self._is_in_use = False
        self._use.close()

    def close(self) -> None:
        with contextlib.suppress(Error):
            self.settle()
        if self._membership is not None:
            watchdog.close(self._membership, waits=True, shuts_down=True)
        self._path = self._membership = None

    def _delegate(self, flat: Any) -> Any:
        """None where it cannot serve, as when ranks share a GPU."""
        assert self._path is not None
        call = Call("allreduce", ([flat], dist.AllreduceOptions()))
        return self._path.run(call, self._timeout)

    def _wait_for(self, work: Any) -> None:
        # On a GPU the wait ends before the result exists.
        if not self._is_in_use:
            self._is_in_use = True
            self._use.enter_context(watchdog.recoverable())
        work.wait()

    def _connect(self, names: dict[str, str]) -> None:
        """Each rank has a store of its own, as any rank's server could be lost."""
        store = dist.HashStore()
        store.set_timeout(_STORE_PATIENCE)
        ranks = list(range(self._group.size))
        self._membership = Membership(self._group, "elastic", ranks, None, store, "")
        connected: concurrent.futures.Future[None] = concurrent.futures.Future()
        with (
            self._group.subgroup(ranks, "store") as peers,
            concurrent.futures.ThreadPoolExecutor(1, "muster") as thread,
        ):
            exchange = thread.submit(_exchange_keys, store, peers, connected)
            try:
                self._path = CheckedPath(self._membership, names, self._timeout, None)
                for device in self._delegated:
                    self.start_sum(torch.zeros(1, device=device), "connect")()
                self.settle()
            except Error:
                self.close()
                raise
            finally:
                connected.set_result(None)
            exchange.result()


def _exchange_keys(
    store: Any, peers: Group, connected: "concurrent.futures.Future[None]"
) -> None:
    """Copies every rank's keys to all, until all have connected."""
    known: set[str] = set()
    while True:
        news = {key: store.get(key) for key in set(store.list_keys()) - known}
        told, are_done = zip(
            *peers.all_gather_object((news, connected.done())), strict=True
        )
        for key, value in itertools.chain(*(each.items() for each in told)):
            store.set(key, value)
            known.add(key)
        if all(are_done):
            return
        concurrent.futures.wait([connected], _EXCHANGE_SECONDS)
