"""A test case with two daemons of its own, of one device each."""

import json
import os
import pathlib
import socket
import subprocess
import tempfile
import time
import unittest

import grpc
import numpy as np
from stubs import calls, status, worker_grpc

from client import PATIENCE, Session, together


class DaemonTest(unittest.TestCase):
    def setUp(self):
        folder = pathlib.Path(self.enterContext(tempfile.TemporaryDirectory()))
        self.addresses = [self._reserve_port() for _ in range(2)]
        self.sockets = [str(folder / f"worker{i}.sock") for i in range(2)]
        self._file = folder / "cluster.json"
        self._file.write_text(json.dumps({"cluster": {"worker": self.addresses}}))
        self.daemons = [self._start(i) for i in range(2)]

    def channel(self, target):
        options = [("grpc.enable_http_proxy", 0)]
        return self.enterContext(grpc.insecure_channel(target, options))

    def session(self, target):
        session = Session(self.channel(target))
        self.addCleanup(session.cancel)
        return session

    def join(self, targets=None):
        """Returns a session for each rank."""
        sessions = [self.session(target) for target in targets or self.addresses]
        ranks = together(sessions, lambda session, _: session.attach().rank)
        self.assertEqual(ranks, [0, 1])
        return sessions

    def await_free_devices(self):
        deadline = time.monotonic() + PATIENCE
        for address in self.addresses:
            stub = worker_grpc.WorkerStub(self.channel(address))
            while True:
                report = stub.GetStatus(status.StatusRequest(), timeout=PATIENCE)
                if report.devices[0].state == status.DeviceStatus.FREE:
                    break
                self.assertLess(time.monotonic(), deadline, report)
                time.sleep(0.005)

    def assert_sum_works(self, sessions):
        parts = [np.arange(100_000) * (rank + 2) for rank in range(2)]
        for result in together(
            sessions, lambda s, rank: s.call(calls.ALL_REDUCE, parts[rank])
        ):
            np.testing.assert_array_equal(result, parts[0] + parts[1])

    def assert_next_job_works(self):
        self.await_free_devices()
        sessions = self.join()
        self.assert_sum_works(sessions)
        for session in sessions:
            self.assertEqual(session.close(), (grpc.StatusCode.OK, ""))

    def _reserve_port(self):
        # The daemon can listen on it, but the system gives it to nobody else.
        holder = self.enterContext(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        return f"127.0.0.1:{holder.getsockname()[1]}"

    def _start(self, index):
        ready, theirs = socket.socketpair()
        with ready:
            with theirs:
                daemon = subprocess.Popen(
                    [
                        pathlib.Path(os.environ["MUSTER_BIN"], "musterd"),
                        f"--cluster={self._file}",
                        f"--task=worker:{index}",
                        f"--socket={self.sockets[index]}",
                        f"--parent={os.getpid()}",
                        f"--ready-fd={theirs.fileno()}",
                        "--quiet",
                    ],
                    pass_fds=[theirs.fileno()],
                )
            self.addCleanup(self._stop, daemon)
            ready.settimeout(PATIENCE)
            self.assertTrue(ready.recv(1), "The daemon did not start.")
        return daemon

    def _stop(self, daemon):
        daemon.terminate()
        try:
            self.assertEqual(daemon.wait(PATIENCE), 0)
        finally:
            daemon.kill()
