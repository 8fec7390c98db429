"""A daemon at its limits: large messages, many pings and too few descriptors."""

import contextlib
import itertools
import os
import pathlib
import re
import resource
import socket
import struct

import grpc
from credentials_test import METHODS, OPTIONS, TOKEN, GateTest
from stubs import health, health_grpc, status, worker, worker_grpc

from client import PATIENCE, Session

MIB = 1 << 20
STATUS = "/muster.v1.Worker/GetStatus"
EXHAUSTED = grpc.StatusCode.RESOURCE_EXHAUSTED
STATE = health.HealthCheckResponse


def padded(size):
    """A message of so many bytes. Only a Request knows its one field."""
    message = worker.Request(data=bytes(size - 5)).SerializeToString()
    assert abs(len(message) - size) <= 1
    return message


def code_of(channel, method, *messages, **options):
    replies = channel.stream_stream(method)(iter(messages), PATIENCE, **options)
    with contextlib.suppress(grpc.RpcError):
        list(replies)
    return replies.code()


class MessageSizeTest(GateTest):
    def peak_bytes(self):
        """The most memory that the daemon has held."""
        text = pathlib.Path(f"/proc/{self.daemon.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", text)[1]) << 10

    def test_the_limit_is_64_mib_on_both_routes(self):
        self.start_daemon("--socket=socket")
        fits, too_large = padded(64 * MIB), padded(64 * MIB + 1)
        for target in self.address, f"unix:{self.folder}/socket":
            channel = self.plain(target)
            self.assertEqual(code_of(channel, STATUS, fits), grpc.StatusCode.OK)
            for method in STATUS, "/muster.v1.Worker/Session":
                self.assertEqual(code_of(channel, method, too_large), EXHAUSTED)

    def test_no_method_buffers_a_large_request(self):
        large = padded(250 * MIB)
        for method in METHODS:
            with self.subTest(method):
                # In an older daemon, each thread's heap may keep an earlier peak.
                self.start_daemon()
                before = self.peak_bytes()
                code = code_of(self.plain(), method, large)
                if not method.endswith("/Enroll"):  # That ends at once.
                    self.assertEqual(code, EXHAUSTED)
                self.assertLess(self.peak_bytes() - before, 200 * MIB)
                self.assert_all_admit(self.plain())

    def test_nor_does_a_session_under_tls_that_has_attached(self):
        self.muster("certs", "ours")
        self.start_daemon("--tls-dir=ours/cluster")
        before = self.peak_bytes()
        session = Session(self.secure("ours/cluster"))
        self.addCleanup(session.cancel)
        session.attach()
        session.send(input={}, data=bytes(250 * MIB))
        code, text = session.ending()
        self.assertEqual(code, EXHAUSTED)
        self.assertIn("limit of 64 MiB", text)
        self.assertLess(self.peak_bytes() - before, 200 * MIB)

    def test_a_refused_callers_request_is_neither_buffered_nor_inflated(self):
        large = padded(100 * MIB)
        self.start_daemon(MUSTER_TOKEN=TOKEN)
        before = self.peak_bytes()
        for method, compression in itertools.product(
            (STATUS, "/grpc.health.v1.Health/Check", "/muster.v1.Peer/Link"),
            (None, grpc.Compression.Gzip),
        ):
            code = code_of(self.plain(), method, large, compression=compression)
            self.assertEqual(code, grpc.StatusCode.UNAUTHENTICATED)
        self.assertLess(self.peak_bytes() - before, 64 * MIB)

    def test_a_request_may_be_compressed_and_counts_in_full(self):
        self.start_daemon()
        for size, code in (8 * MIB, grpc.StatusCode.OK), (65 * MIB, EXHAUSTED):
            gzip = {"compression": grpc.Compression.Gzip}
            self.assertEqual(code_of(self.plain(), STATUS, padded(size), **gzip), code)


class PingTest(GateTest):
    def test_a_client_may_ping_as_often_as_it_likes(self):
        settings, ping, goaway, ack = 4, 6, 7, 1

        def frame(kind, body=b""):
            return struct.pack(">IBI", len(body) << 8 | kind, 0, 0) + body

        self.start_daemon()
        host, port = self.address.split(":")
        connection = self.enterContext(socket.create_connection((host, port), PATIENCE))
        replies = self.enterContext(connection.makefile("rb"))
        connection.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings))
        for number in range(20):
            sent = frame(ping, struct.pack(">Q", number))
            connection.sendall(sent)
            while True:
                head, flags, _ = struct.unpack(">IBI", replies.read(9))
                body = replies.read(head >> 8)
                self.assertNotEqual(head & 0xFF, goaway, body)
                if (head & 0xFF, flags, body) == (ping, ack, sent[9:]):
                    break


class DescriptorTest(GateTest):
    def test_the_port_works_again_and_the_health_check_tells(self):
        self.start_daemon("--socket=socket")
        checker = health_grpc.HealthStub(self.plain())
        request = health.HealthCheckRequest()
        watch = checker.Watch(request, timeout=PATIENCE)
        self.addCleanup(watch.cancel)
        self.assertEqual(next(watch).status, STATE.SERVING)
        pid = self.daemon.process.pid
        limit = len(os.listdir(f"/proc/{pid}/fd")) + 16
        resource.prlimit(pid, resource.RLIMIT_NOFILE, (limit, limit))

        host, port = self.address.split(":")
        with contextlib.ExitStack() as held:
            for _ in range(40):
                held.enter_context(socket.create_connection((host, port)))
            self.assertEqual(next(watch).status, STATE.NOT_SERVING)
            self.assertEqual(checker.Check(request, PATIENCE).status, STATE.NOT_SERVING)
            self.until(lambda: "run out of descriptors" in self.daemon.err)
            waiting = [
                worker_grpc.WorkerStub(
                    self.enterContext(grpc.insecure_channel(target, OPTIONS))
                ).GetStatus.future(status.StatusRequest(), PATIENCE)
                for target in (self.address, f"unix:{self.folder}/socket")
            ]
        for answer in waiting:
            self.assertEqual(answer.result().pid, pid)
        self.assertEqual(next(watch).status, STATE.SERVING)
        self.assert_all_admit(self.plain())
