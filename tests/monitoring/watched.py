"""A test case of three workers that serve metrics, with a gRPC replica per device."""

import json
import pathlib
import shutil
import subprocess
import tempfile
import urllib.request

import grpc
import numpy as np
from commands import BIN, PATIENCE, CommandTest
from prometheus_client.parser import text_string_to_metric_families

from client import CallError, Session, describe, together


def promtool():
    """Debian's is unpacked, since installing its package would start a server."""
    if found := shutil.which("promtool"):
        return found
    folder = BIN.parent / "prometheus"
    if not folder.exists():
        with tempfile.TemporaryDirectory(dir=BIN.parent) as scratch:
            script = "apt-get download prometheus && dpkg-deb --extract *.deb files"
            subprocess.run(["sh", "-c", script], cwd=scratch, check=True, timeout=600)
            pathlib.Path(scratch, "files").rename(folder)
    return folder / "usr/bin/promtool"


def fetch(address, path="/metrics"):
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with direct.open(f"http://{address}{path}", timeout=PATIENCE) as reply:
        return reply.read().decode()


def samples(text, name):
    """Pairs of labels and a value."""
    return [
        (sample.labels, sample.value)
        for family in text_string_to_metric_families(text)
        for sample in family.samples
        if sample.name == name
    ]


class WatchedTest(CommandTest):
    cluster_name = "vision"
    devices = 1  # Of each worker.

    def setUp(self):
        super().setUp()
        self.addresses = self.write_cluster_file(
            3, name=self.cluster_name, heartbeat_timeout="10m"
        )
        self.metrics = [self.reserve_address() for _ in range(3)]
        self.daemons = [
            self.start(
                *("musterd", "--cluster=cluster.json", f"--task=worker:{index}"),
                *(f"--metrics={self.metrics[index]}", f"--devices={self.devices}"),
            )
            for index in range(3)
        ]
        self.until(lambda: all("Serving metrics" in one.err for one in self.daemons))
        options = [("grpc.enable_http_proxy", 0)]
        self.sessions = [
            Session(self.enterContext(grpc.insecure_channel(address, options)))
            for address in self.addresses
            for _ in range(self.devices)
        ]
        ranks = together(self.sessions, lambda session, _: session.attach().rank)
        self.sessions = [self.sessions[ranks.index(r)] for r in range(len(ranks))]

    def tearDown(self):
        for session in self.sessions:
            session.cancel()
        super().tearDown()

    def begin(self, rank, call_id=1, length=4, name="", **fields):
        """Starts a small all_reduce, which `end` waits for."""
        array = np.arange(length, dtype=np.float32) + rank
        call = {"id": call_id, "call": describe("ALL_REDUCE", array, name=name)}
        self.sessions[rank].send(call=call | fields, data=array.tobytes())

    def end(self, rank):
        while not (reply := self.sessions[rank].receive()).HasField("done"):
            pass
        if reply.done.HasField("error"):
            raise CallError(reply.done.error)

    def reduce(self, **options):
        for rank in range(3):
            self.begin(rank, **options)
        for rank in range(3):
            self.end(rank)

    def reduce_alone_in_subgroup(self, name):
        session = self.sessions[0]
        session.send(open_group={"id": 1, "ranks": [0], "name": name})
        key = session.receive().group_opened.group
        self.end(0)
        self.begin(0, group=key)
        self.end(0)

    def total(self, worker, name, **labels):
        """The sum of the series that have these labels. There must be one."""
        values = [
            value
            for found, value in samples(fetch(self.metrics[worker]), name)
            if labels.items() <= found.items()
        ]
        self.assertTrue(values, f"There is no {name} with {labels}.")
        return sum(values)

    def await_wait(self, seconds):
        """Until rank 0 has been in its call for so long."""
        self.until(lambda: self.total(0, "muster_oldest_call_age_seconds") >= seconds)

    def promtool_accepts(self, text):
        (self.folder / "metrics").write_text(text)
        with (self.folder / "metrics").open() as file:
            self.finish(self.start(promtool(), "check", "metrics", stdin=file))

    def trace(self):
        self.muster("trace", "--cluster=cluster.json", "-o", "trace.json")
        return json.loads((self.folder / "trace.json").read_text())["traceEvents"]
