"""Hosts for tests, as network namespaces that reach only each other.

    with Network() as network:
        a, b = network.host("a"), network.host("b")
        network.switch("eth0", {a: "10.0.0.1/24", b: "10.0.0.2/24"})
        network.name({"a": "10.0.0.1", "b": "10.0.0.2"})
        b.drop("meta length > 1400")
        subprocess.run(a.command("muster", "doctor"))

Each host has its own host name, hosts file and resolver settings. Its name server is
its own loopback, where nothing listens, so `drop("udp dport 53")` makes a dead one.
It needs iproute2, nftables and util-linux, and either root or user namespaces.

A namespace lasts as long as a process that reads a pipe from this one, so none is left
even if this one is killed.
"""

import contextlib
import functools
import os
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

_IS_ROOT = os.geteuid() == 0
_FILES = {
    "hosts": "127.0.0.1 localhost\n",
    "resolv.conf": "nameserver 127.0.0.1\n",
    "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files dns\n",
}


class _Namespace:
    def __init__(self, unshare: list[str], kinds: list[str]) -> None:
        self._kinds = kinds if _IS_ROOT else [*kinds, "-U", "--preserve-credentials"]
        self._holder = subprocess.Popen(
            [*unshare, *kinds, "sh", "-c", "echo ready; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )
        self.pid = self._holder.pid
        if (line := self._holder.stdout.readline()) != "ready\n":
            self._holder.communicate()
            raise OSError(line.strip())
        self._identity = os.readlink(f"/proc/{self.pid}/ns/net")

    def command(self, *words: object) -> list[str]:
        """What runs `words` here, with the caller's folder and the child's pid."""
        enter = " ".join(["nsenter", "-t", str(self.pid), *self._kinds])
        script = f'exec {enter} env -C "$PWD" "$@"'
        return ["sh", "-c", script, "sh", *map(str, words)]

    def run(self, *words: object) -> str:
        """Runs a command to its end, and returns its output."""
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        done = subprocess.run(
            self.command(*words),
            env=os.environ | {"PATH": path},
            capture_output=True,
            text=True,
        )
        if done.returncode != 0:
            raise OSError(f"{' '.join(map(str, words))}: {done.stderr.strip()}")
        return done.stdout

    def close(self) -> None:
        """Kills whatever the test has left running in this namespace."""
        for pid in filter(str.isdigit, os.listdir("/proc")):
            with contextlib.suppress(OSError):
                if os.readlink(f"/proc/{pid}/ns/net") == self._identity:
                    os.kill(int(pid), signal.SIGKILL)
        self._holder.communicate()


class Host(_Namespace):
    """Made by `Network.host`."""

    def __init__(self, name: str, hub: _Namespace, folder: Path) -> None:
        super().__init__(hub.command("unshare"), ["--net", "--uts", "--mount"])
        self.name = name
        self._folder = folder

    def _configure(self) -> None:
        for file, text in _FILES.items():
            (self._folder / file).write_text(text)
        steps = [
            *(f'mount --bind "$2/{file}" /etc/{file}' for file in _FILES),
            'hostname "$1"',
            "ip link set lo up",
            "nft add table inet test",
            "nft 'add chain inet test in { type filter hook input priority 0; }'",
        ]
        self.run("sh", "-ec", "\n".join(steps), "sh", self.name, self._folder)

    def _raise_interface(self, interface: str, address: str) -> None:
        # IPv6 would not use an address until it had looked for a duplicate.
        flags = ["nodad"] if ":" in address else []
        self.run("ip", "address", "add", address, "dev", interface, *flags)
        self.run("ip", "link", "set", interface, "up")

    def know(self, addresses: Mapping[str, str]) -> None:
        """Adds names to the hosts file, in place of earlier lines for them."""
        file = self._folder / "hosts"
        lines = dict(line.split()[::-1] for line in file.read_text().splitlines())
        lines.update(addresses)
        file.write_text("".join(f"{ip} {name}\n" for name, ip in lines.items()))

    def drop(self, match: str) -> None:
        """Silently drops the arriving packets that match, in nftables' language."""
        self.run("nft", f"add rule inet test in {match} drop")

    def drop_nothing(self) -> None:
        self.run("nft", "flush chain inet test in")

    def received(self, interface: str) -> int:
        """The bytes that have arrived on the interface."""
        for line in Path(f"/proc/{self.pid}/net/dev").read_text().splitlines():
            name, _, counts = line.partition(":")
            if name.strip() == interface:
                return int(counts.split()[0])
        raise KeyError(interface)


class Network(contextlib.ExitStack):
    """Closing it ends its hosts, and every process on them."""

    def __init__(self) -> None:
        super().__init__()
        self.hosts: list[Host] = []
        self._devices = 0
        # It holds the switches and, for a user other than root, the user namespace.
        unshare = ["unshare"] if _IS_ROOT else ["unshare", "--map-root-user"]
        self._hub = _Namespace(unshare, ["--net"])
        self.callback(self._hub.close)

    def host(self, name: str) -> Host:
        """A new host, with only loopback."""
        folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        host = Host(name, self._hub, folder)
        self.callback(host.close)
        host._configure()
        self.hosts.append(host)
        return host

    def switch(self, interface: str, addresses: Mapping[Host, str]) -> None:
        """Joins the hosts by a new interface on each, at such as "10.0.0.1/24"."""
        bridge = self._new_device()
        self._hub.run("ip", "link", "add", bridge, "up", "type", "bridge")
        for host, address in addresses.items():
            port = f"{self._new_device()} up master {bridge}"
            peer = f"peer name {interface} netns {host.pid}"
            self._hub.run(*f"ip link add {port} type veth {peer}".split())
            host._raise_interface(interface, address)

    def name(self, addresses: Mapping[str, str]) -> None:
        """Adds names to the hosts file of every host."""
        for host in self.hosts:
            host.know(addresses)

    def _new_device(self) -> str:
        self._devices += 1
        return f"device{self._devices}"


@contextlib.contextmanager
def three_hosts() -> Iterator[Network]:
    """Hosts a, b and c at 10.0.0.1 to 10.0.0.3 on eth0, which know their names."""
    with Network() as network:
        hosts = [network.host(name) for name in "abc"]
        ips = {host: f"10.0.0.{i}" for i, host in enumerate(hosts, start=1)}
        network.switch("eth0", {host: f"{ip}/24" for host, ip in ips.items()})
        network.name({host.name: ip for host, ip in ips.items()})
        yield network


@functools.cache
def why_unavailable() -> str:
    """A reason to skip a test that needs hosts, or "" if they can be made."""
    try:
        with Network() as network:
            host = network.host("a")
            network.switch("eth0", {host: "10.0.0.1/24"})
            host.drop("udp dport 53")
    except OSError as error:
        return f"needs network namespaces, iproute2 and nftables ({error})"
    return ""


if __name__ == "__main__" and why_unavailable():
    print(why_unavailable())
    raise SystemExit(1)
