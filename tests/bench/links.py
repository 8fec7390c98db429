"""Two network namespaces, joined by a link with a rate and a delay. It needs root."""

import contextlib
import fcntl
import os
import queue
import select
import struct
import subprocess
import threading
import time
from collections.abc import Iterator

ADDRESSES = "10.213.0.1", "10.213.0.2"
_TUNSETIFF, _TUN_WITHOUT_HEADERS = 0x400454CA, 0x1001
# Few packets, so that Python can carry them.
_TUN_MTU = 65000


def _do(command: str) -> None:
    subprocess.run(command.split(), check=True)


def _carry(source: int, target: int, delay: float, stop: threading.Event) -> None:
    packets: queue.SimpleQueue[tuple[float, bytes] | None] = queue.SimpleQueue()

    def deliver() -> None:
        for due, packet in iter(packets.get, None):
            time.sleep(max(due - time.monotonic(), 0))
            os.write(target, packet)

    deliverer = threading.Thread(target=deliver)
    deliverer.start()
    while not stop.is_set():
        if select.select([source], [], [], 0.1)[0]:
            packets.put((time.monotonic() + delay, os.read(source, _TUN_MTU)))
    packets.put(None)
    deliverer.join()


def _join_with_delay(
    stack: contextlib.ExitStack, names: list[str], delay: float
) -> None:
    """Through this process, since not every kernel has netem."""
    ends = []
    for name in names:
        ends.append(os.open("/dev/net/tun", os.O_RDWR))
        stack.callback(os.close, ends[-1])
        request = struct.pack("16sH22x", name.encode(), _TUN_WITHOUT_HEADERS)
        fcntl.ioctl(ends[-1], _TUNSETIFF, request)
        _do(f"ip link set {name} mtu {_TUN_MTU} netns {name}")
        _do(f"ip -n {name} link set {name} up")
    stop = threading.Event()
    for source, target in (ends, reversed(ends)):
        thread = threading.Thread(target=_carry, args=(source, target, delay, stop))
        thread.start()
        stack.callback(thread.join)
        stack.callback(stop.set)


@contextlib.contextmanager
def link(bits_per_second: int | None, round_trip: float) -> Iterator[list[str]]:
    """Gives the namespaces' names, which are also those of their interfaces."""
    names = [f"muster{os.getpid()}{side}" for side in "ab"]
    with contextlib.ExitStack() as stack:
        for name in names:
            _do(f"ip netns add {name}")
            stack.callback(_do, f"ip netns delete {name}")
        if round_trip:
            _join_with_delay(stack, names, round_trip / 2)
        else:
            a, b = names
            _do(f"ip link add {a} netns {a} type veth peer name {b} netns {b}")
        for name, address in zip(names, ADDRESSES, strict=True):
            _do(f"ip -n {name} address add {address}/24 dev {name}")
            _do(f"ip -n {name} link set {name} up")
            _do(f"ip -n {name} link set lo up")
            if bits_per_second:
                shape = f"tbf rate {bits_per_second} burst 256k latency 50ms"
                _do(f"tc -n {name} qdisc add dev {name} root {shape}")
        yield names
