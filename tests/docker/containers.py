"""A test case with a network of its own, a certificate, and ways to fill them."""

import codecs
import dataclasses
import functools
import os
import queue
import subprocess
import threading
import time
import unittest

import engine
from engine import docker

TLS_DIR = "/etc/muster/tls"
OK, UNAVAILABLE = 0, 14
# It dies with its parent, which must not be the runtime's short-lived one.
TEST_REPLICA = ["timeout", "--foreground", "10m", "test_replica"]


@dataclasses.dataclass
class Answer:
    code: int
    text: str
    # The ranks at fault, as "0,2".
    ranks: str
    time: float


class Replica:
    """A running test_replica. tests/support/replica_main.cc lists its commands."""

    def __init__(self, words, env=None):
        self._process = subprocess.Popen(
            words,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | (env or {}),
            text=True,
        )
        self._answers = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        for line in self._process.stdout:
            code, text, *payloads = line.rstrip("\n").split("\t")
            text = codecs.decode(text, "unicode_escape")
            ranks = payloads[1] if payloads else ""
            self._answers.put(Answer(int(code), text, ranks, time.monotonic()))
        self._answers.put(Answer(-1, "The replica has ended.", "", time.monotonic()))

    def tell(self, command, number=0):
        print(command, number, 0, file=self._process.stdin, flush=True)

    def answer(self):
        try:
            return self._answers.get(timeout=engine.PATIENCE)
        except queue.Empty:
            raise AssertionError(f"{self._process.args} does not answer.") from None

    def close(self):
        self._process.kill()
        self._reader.join()
        with self._process:
            pass


@functools.cache
def certificates():
    """A volume with what `muster certs` makes for a cluster."""
    volume = engine.create("volume")
    script = f"muster certs /tmp/certs && cp /tmp/certs/cluster/* {TLS_DIR}"
    docker(
        "run",
        "--rm",
        f"-v={volume}:{TLS_DIR}",
        engine.muster_image(),
        "sh",
        "-c",
        script,
    )
    return volume


class ContainerTest(unittest.TestCase):
    def setUp(self):
        self.network = engine.create("network")
        self.addCleanup(engine.remove, "container", "network")
        self.tls = [f"-v={certificates()}:{TLS_DIR}:ro", f"-eMUSTER_TLS_DIR={TLS_DIR}"]
        self.workers = {}

    def start_worker(self, index, *options, flags=()):
        """Returns the container, whose daemon may not listen yet."""
        self.workers[index] = docker(
            *("run", "--detach", "--no-healthcheck", *self.tls, *options),
            *(f"--network={self.network}", f"--network-alias=worker-{index}"),
            *(f"--hostname=worker-{index}", engine.replica_image(), "musterd"),
            *("--cluster=/etc/muster/cluster.yaml", f"--task=worker:{index}", *flags),
        )
        return self.workers[index]

    def start_replica(self, *words, env=None):
        replica = Replica([str(word) for word in words], env)
        self.addCleanup(replica.close)
        return replica

    def replica_beside(self, index):
        """In the worker's own container."""
        program = [*TEST_REPLICA, f"worker-{index}:7070", "0"]
        return self.start_replica("docker", "exec", "-i", self.workers[index], *program)

    def together(self, replicas, command, number=0):
        """Has them all do it, and returns the numbers that they answer."""
        for replica in replicas:
            replica.tell(command, number)
        return self.numbers(replicas)

    def numbers(self, replicas):
        answers = [replica.answer() for replica in replicas]
        for answer in answers:
            if answer.code != OK:
                self.fail("\n".join([answer.text, *map(self.log, self.workers)]))
        return [int(answer.text) for answer in answers]

    def log(self, index):
        return docker("logs", self.workers[index])
