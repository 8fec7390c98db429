"""Every method of a protected daemon, called by a plain gRPC client."""

import json
import pathlib
from concurrent.futures import ThreadPoolExecutor

import certificates
import grpc
import numpy as np
from commands import CommandTest
from stubs import status, worker_grpc

from client import PATIENCE

TOKEN = "correct-horse-battery"
REFLECTION = "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
# With a request that each would answer: an Attach, a wish to list the services.
METHODS = {
    "/muster.v1.Worker/Session": b"\x0a\x00",
    "/muster.v1.Worker/GetStatus": b"",
    "/muster.v1.Peer/Link": b"",
    "/muster.v1.Resolver/Register": b"",
    "/muster.v1.Resolver/Enroll": b"",
    "/grpc.health.v1.Health/Check": b"",
    "/grpc.health.v1.Health/Watch": b"",
    REFLECTION: b"\x3a\x01*",
}
OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]


class GateTest(CommandTest):
    def start_daemon(self, *flags, **env):
        self.address = self.reserve_address()
        self.daemon = self.start("musterd", "--listen", self.address, *flags, env=env)
        self.until(lambda: "Listening" in self.daemon.err)

    def plain(self, target=None):
        return self.enterContext(grpc.insecure_channel(target or self.address, OPTIONS))

    def secure(self, folder=None):
        """It trusts the daemon, and checks its host as any client would."""
        files = ["ours/ca/ca.crt"]
        if folder:
            files += [f"{folder}/tls.key", f"{folder}/tls.crt"]
        texts = [(self.folder / file).read_bytes() for file in files]
        credentials = grpc.ssl_channel_credentials(*texts)
        return self.enterContext(
            grpc.secure_channel(self.address, credentials, OPTIONS)
        )

    def call(self, channel, method, token=None):
        """Returns the code and the text, or None if there was an answer."""
        metadata = [("authorization", f"Bearer {token}")] if token else []
        replies = channel.stream_stream(method)(
            iter([METHODS[method]]), timeout=PATIENCE, metadata=metadata
        )
        try:
            next(replies)
        except grpc.RpcError as error:
            return error.code(), error.details()
        replies.cancel()
        return None

    def assert_all_refuse(self, channel, reason, token=None):
        for method in METHODS:
            with self.subTest(method=method, reason=reason):
                code, text = self.call(channel, method, token)
                self.assertEqual(code, grpc.StatusCode.UNAUTHENTICATED)
                self.assertIn(reason, text)
        self.assertIn(reason, self.daemon.err)
        self.assertNotIn("Refused a call from : ", self.daemon.err)

    def assert_all_admit(self, channel, token=None):
        for method in METHODS:
            with self.subTest(method):
                refusal = self.call(channel, method, token)
                if method.startswith(("/muster.v1.Peer", "/muster.v1.Resolver")):
                    # Once admitted, they find that this is no daemon.
                    self.assertEqual(refusal[0], grpc.StatusCode.FAILED_PRECONDITION)
                else:
                    self.assertIsNone(refusal)


class CredentialsTest(GateTest):
    def test_the_methods_are_all_that_the_contract_has(self):
        root = pathlib.Path(__file__).parents[2] / "proto"
        count = sum(file.read_text().count("  rpc ") for file in root.rglob("*.proto"))
        self.assertEqual(count, len(METHODS.keys() - {REFLECTION}))

    def test_a_token(self):
        self.start_daemon("--socket=socket", MUSTER_TOKEN=TOKEN)
        self.assert_all_refuse(self.plain(), "requires a token")
        for wrong in (TOKEN[:-1], TOKEN + "y", TOKEN.upper()):
            self.assert_all_refuse(self.plain(), "token is wrong", wrong)

        local = self.plain(f"unix:{self.folder}/socket")
        report = worker_grpc.WorkerStub(local).GetStatus(status.StatusRequest())
        self.assertEqual(len(report.groups), 0, "A refused Attach has joined.")
        self.assert_all_admit(self.plain(), TOKEN)
        self.assertNotIn(TOKEN[:8], self.daemon.err)

    def test_certificates(self):
        for name in ("ours", "theirs"):
            self.muster("certs", name)
        ours = self.folder / "ours/ca"
        certificates.issue(ours, self.folder / "expired", days=-1)
        certificates.issue(ours, self.folder / "web", 9, "subjectAltName=DNS:www")
        self.start_daemon("--tls-dir=ours/cluster")
        for folder, reason in (
            (None, "has no certificate"),
            ("theirs/cluster", "signed by another authority"),
            ("expired", "expired on"),
            ("web", 'lacks the DNS name "muster"'),
        ):
            self.assert_all_refuse(self.secure(folder), reason)
        for method in METHODS:
            code, _ = self.call(self.plain(), method)
            self.assertEqual(code, grpc.StatusCode.UNAVAILABLE)
        self.assert_all_admit(self.secure("ours/cluster"))

    def test_a_common_name_is_no_dns_name(self):
        self.muster("certs", "ours")
        usage = "extendedKeyUsage=clientAuth"
        certificates.issue(self.folder / "ours/ca", self.folder / "muster", 9, usage)
        self.start_daemon("--tls-dir=ours/cluster")
        self.assert_all_refuse(self.secure("muster"), 'lacks the DNS name "muster"')

    def test_a_member_cannot_sign_for_a_stranger(self):
        self.muster("certs", "ours")
        member = self.folder / "ours/cluster"
        certificates.issue_below(member, self.folder / "forged")
        self.start_daemon("--tls-dir", member)
        self.assert_all_refuse(self.secure("forged"), "The caller's certificate")

    def test_with_both_neither_is_enough(self):
        self.muster("certs", "ours")
        self.start_daemon("--tls-dir=ours/cluster", MUSTER_TOKEN=TOKEN)
        self.assert_all_refuse(self.secure(), "has no certificate", TOKEN)
        self.assert_all_refuse(self.secure("ours/cluster"), "requires a token")
        self.assert_all_admit(self.secure("ours/cluster"), TOKEN)

    def test_a_local_replica_needs_no_token_while_its_daemon_starts(self):
        test = self

        class Port(worker_grpc.WorkerServicer):
            """By the time that it refuses, the daemon has opened its socket."""

            def GetStatus(self, request, context):  # noqa: N802
                test.start_daemon("--cluster=cluster.json", MUSTER_TOKEN=TOKEN)
                context.abort(grpc.StatusCode.UNAUTHENTICATED, "It requires a token.")

        np.save(self.folder / "in.npy", [7])
        for variable in "MUSTER_ADDRESS", "MUSTER_CLUSTER":
            server = grpc.server(self.enterContext(ThreadPoolExecutor(1)))
            worker_grpc.add_WorkerServicer_to_server(Port(), server)
            address = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
            spec = {"cluster": {"worker": [address]}}
            (self.folder / "cluster.json").write_text(json.dumps(spec))
            server.start()
            self.addCleanup(lambda server=server: server.stop(None).wait())
            value = address if variable == "MUSTER_ADDRESS" else "cluster.json"
            with self.subTest(variable):
                self.muster(
                    "all-reduce", "in.npy", "-o", "out.npy", env={variable: value}
                )

    def start_stand_in(self, folder, report):
        """Serves GetStatus with a certificate that musterd would not start with."""

        class Worker(worker_grpc.WorkerServicer):
            def GetStatus(self, request, context):  # noqa: N802
                return report

        threads = self.enterContext(ThreadPoolExecutor(1))
        server = grpc.server(threads)
        worker_grpc.add_WorkerServicer_to_server(Worker(), server)
        pair = [(folder / name).read_bytes() for name in ("tls.key", "tls.crt")]
        port = server.add_secure_port(
            "127.0.0.1:0", grpc.ssl_server_credentials([pair])
        )
        server.start()
        self.addCleanup(lambda: server.stop(None).wait())
        return f"127.0.0.1:{port}"

    def test_a_client_checks_the_daemon_too(self):
        self.muster("certs", "ours")
        ours = self.folder / "ours/ca"
        report = status.WorkerStatus(
            cluster="default", task="worker:0", version="0.0.1"
        )
        peer = report.workers.add(task="worker:0", connected=True)
        for folder, finding in (
            (
                certificates.issue(ours, self.folder / "old", -1),
                "certificate expired on",
            ),
            (
                certificates.issue(
                    ours, self.folder / "web", 9, "subjectAltName=DNS:localhost"
                ),
                'certificate lacks the DNS name "muster"',
            ),
            (self.folder / "ours/cluster", "runs muster 0.0.1, and this is"),
        ):
            peer.address = self.start_stand_in(folder, report)
            (self.folder / "file").write_text(f"cluster: {{worker: [{peer.address}]}}")
            words = ("doctor", "--cluster=file", "--tls-dir=ours/cluster")
            self.assertRegex(self.muster(*words, status=1).out, f"FAIL .*{finding}")
