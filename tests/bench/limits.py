"""What the machine can do with no library in the way."""

import os
import select
import socket
import statistics
import time
from collections.abc import Callable

import numpy as np


def _median_time(work: Callable[[], object], size: int) -> float:
    times = []
    for _ in range(min(max(2**27 // size, 7), 500)):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def memory_copy(size: int) -> float:
    source, target = np.ones(size, np.uint8), np.ones(size, np.uint8)
    return _median_time(lambda: np.copyto(target, source), size)


def _exchange_time(peer: socket.socket, size: int) -> float:
    peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    peer.setblocking(False)
    source, target = (np.ones(size, np.uint8).data for _ in range(2))

    def exchange() -> None:
        sent = received = 0
        while sent < size or received < size:
            readable, writable, _ = select.select(
                [peer] * (received < size), [peer] * (sent < size), []
            )
            if writable:
                sent += peer.send(source[sent:])
            if readable:
                count = peer.recv_into(target[received:])
                if count == 0:
                    raise ConnectionError("The other side of the exchange has ended.")
                received += count

    return _median_time(exchange, size)


def tcp_exchange(size: int) -> float:
    """Two processes send each other `size` bytes, as two workers do for a sum."""
    with socket.create_server(("127.0.0.1", 0)) as server:
        theirs = socket.create_connection(server.getsockname())
        ours, _ = server.accept()
    child = os.fork()
    if child == 0:
        try:
            ours.close()
            _exchange_time(theirs, size)
        finally:
            os._exit(0)
    theirs.close()
    with ours:
        seconds = _exchange_time(ours, size)
    os.waitpid(child, 0)
    return seconds


LIMITS = {"a memory copy": memory_copy, "a plain TCP exchange": tcp_exchange}
