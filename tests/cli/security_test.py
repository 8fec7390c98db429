"""Tokens, certificates and the Unix socket, as the programs and the SDK meet them.

tests/interop/credentials_test.py tries every service with a plain gRPC client.
"""

import os
import pathlib
import re
import shutil
import unittest

import certificates
import numpy as np
from commands import BIN, CommandTest

TOKEN = "correct-horse-battery"
OTHER_TOKEN = "wrong-donkey-battery"
# Run as a replica, it leaves the sum of all in out-RANK.npy.
REDUCE = ("all-reduce", "in-{rank}.npy", "-o", "out-{rank}.npy")


class SecurityTest(CommandTest):
    def setUp(self):
        super().setUp()
        self.parts = [np.arange(300_000) * (rank + 2) for rank in range(2)]
        for rank, part in enumerate(self.parts):
            np.save(self.folder / f"in-{rank}.npy", part)

    def daemon(self, *flags, **env):
        daemon = self.start("musterd", *flags, env=env)
        self.until(lambda: "Listening on" in daemon.err)
        return daemon

    def worker(self, index, *flags, **env):
        task = f"--task=worker:{index}"
        return self.daemon("--cluster=cluster.json", task, *flags, **env)

    def reduce(self, address, *flags, **env):
        # Under another name, the SDK does not find the daemon's Unix socket.
        address = address.replace("127.0.0.1", "localhost")
        return self.start("muster", *REDUCE, "--address", address, *flags, env=env)

    def assert_summed(self, ranks):
        for rank in range(ranks):
            result = np.load(self.folder / f"out-{rank}.npy")
            np.testing.assert_array_equal(result, sum(self.parts[:ranks]))

    def make_certificates(self):
        for name in ("ours", "theirs"):
            self.muster("certs", name)
        certificates.issue(self.folder / "ours/ca", self.folder / "expired", days=-1)


class CertsTest(SecurityTest):
    def test_openssl_accepts_what_it_makes(self):
        self.muster("certs", "made", "Node-A", "10.0.0.7", "--days", 3)
        for name, check in (("node-a", "-verify_hostname"), ("10.0.0.7", "-verify_ip")):
            folder = self.folder / "made" / name
            self.assertEqual(
                sorted(os.listdir(folder)), ["ca.crt", "tls.crt", "tls.key"]
            )
            self.assertEqual((folder / "tls.key").stat().st_mode & 0o777, 0o600)
            for purpose in ("sslclient", "sslserver"):
                verdict = certificates.openssl(
                    *("verify", "-x509_strict", "-purpose", purpose, check, name),
                    *("-CAfile", self.folder / "made/ca/ca.crt", folder / "tls.crt"),
                )
                self.assertIn(": OK", verdict)
        self.assertEqual((self.folder / "made/ca/ca.key").stat().st_mode & 0o77, 0)

    def test_a_folders_name_stays_plain_text(self):
        lines = self.muster("certs", "x\x1b[2J\nforged").lines()
        self.assertEqual([line.isprintable() for line in lines], [True, True])

    def test_a_second_run_renews_under_the_same_authority(self):
        files = [self.folder / "made" / n for n in ("ca/ca.crt", "cluster/tls.crt")]
        self.muster("certs", "made")
        before = [file.read_text() for file in files]
        self.muster("certs", "made")
        self.assertEqual(files[0].read_text(), before[0])
        self.assertNotEqual(files[1].read_text(), before[1])

        (self.folder / "made/ca/ca.key").unlink()
        self.assertIn("ca.key", self.muster("certs", "made", status=1).err)
        self.assertEqual(files[0].read_text(), before[0])


class StartTest(SecurityTest):
    def assert_refused(self, reason, *flags, **env):
        listen = f"--listen={self.reserve_address()}"
        daemon = self.finish(self.start("musterd", listen, *flags, env=env), 1)
        self.assertRegex(daemon.err, f"^musterd: .*{reason}.*\n$")
        return daemon

    def test_listening_widely_needs_protection(self):
        for env in ({}, {"MUSTER_INSECURE": "0"}, {"MUSTER_TOKEN": ""}):
            daemon = self.start("musterd", "--listen=0.0.0.0:7070", env=env)
            self.assertRegex(
                self.finish(daemon, 1).err, "muster certs.*MUSTER_TOKEN.*--insecure"
            )
        self.assert_refused("MUSTER_INSECURE must be", MUSTER_INSECURE="maybe")

    def test_a_bad_token_is_named_but_not_shown(self):
        for text in ("", "short", "two secret words", "secret\x01secret", "s" * 2000):
            (self.folder / "token").write_text(text)
            daemon = self.assert_refused("token: ", "--token-file=token")
            self.assertNotIn(text[:5] or "secret", daemon.err)
        self.assert_refused("absent: cannot read", MUSTER_TOKEN_FILE="absent")
        self.assert_refused("larger than 1 MiB", "--token-file=/dev/zero")

    def test_a_bad_tls_folder_is_named(self):
        self.make_certificates()
        self.assert_refused(r"tls\.crt: expired on \d", "--tls-dir=expired")
        self.assert_refused("ours/ca.crt: cannot read.*DIR/cluster", "--tls-dir=ours")
        for name, extensions, reason in (
            ("unnamed", "subjectAltName=DNS:node-a", 'lacks the DNS name "muster"'),
            ("client", certificates.SOUND.replace("serverAuth,", ""), "serverAuth"),
        ):
            certificates.issue(
                self.folder / "ours/ca", self.folder / name, 9, extensions
            )
            self.assert_refused(reason, "--tls-dir", name)
        for source, target, reason in (
            ("theirs/cluster/ca.crt", "ca.crt", "signed by another authority"),
            ("theirs/cluster/tls.key", "tls.key", "belongs to another certificate"),
            ("ours/cluster/tls.key", "ca.crt", r"ca\.crt: is damaged"),
            ("ours/cluster/tls.crt", "tls.key", r"tls\.key: is damaged"),
        ):
            mixed = self.folder / "mixed"
            shutil.copytree(self.folder / "ours/cluster", mixed, dirs_exist_ok=True)
            shutil.copy(self.folder / source, mixed / target)
            self.assert_refused(reason, "--tls-dir=mixed")


class ClusterTest(SecurityTest):
    def test_a_job_runs_with_both_however_they_are_given(self):
        self.muster("certs", "certs", "a", "b", "c")
        # As Notepad saves it.
        (self.folder / "token").write_text(f"{TOKEN}\r\n", encoding="utf-16")
        security = {"tls_dir": "certs/a", "token_file": "token"}
        addresses = self.write_cluster_file(2, security=security)
        (self.folder / "elsewhere").mkdir()
        first = self.start(
            "sh",
            "-c",
            "cd elsewhere; exec musterd --cluster ../cluster.json --task worker:0",
        )
        self.worker(1, "--tls-dir=certs/b", MUSTER_TOKEN=TOKEN, MUSTER_TLS_DIR="absent")
        env = {"MUSTER_TLS_DIR": "certs/c", "MUSTER_TOKEN_FILE": "token"}
        for job in [self.reduce(address, **env) for address in addresses]:
            self.finish(job)
        self.assert_summed(2)
        self.assertIn("with mutual TLS and a token", first.err)
        self.assertNotIn(TOKEN, first.err)

    def test_an_intermediate_authority_will_do(self):
        root = self.folder / "root"
        root.mkdir()
        certificates.openssl(
            *["req", "-x509", "-nodes", "-subj", "/CN=root", "-newkey", "ed25519"],
            *("-keyout", root / "ca.key", "-out", root / "ca.crt"),
        )
        middle = certificates.issue(
            root, self.folder / "middle", 9, "basicConstraints=CA:TRUE"
        )
        leaf = certificates.issue_below(middle, self.folder / "leaf")
        address = self.reserve_address()
        self.daemon("--listen", address, "--tls-dir", leaf)
        self.finish(self.reduce(address, MUSTER_TLS_DIR="leaf"))
        self.assert_summed(1)

    def test_a_client_is_told_why_it_is_refused(self):
        self.make_certificates()
        plain, secured = self.reserve_address(), self.reserve_address()
        self.daemon("--listen", plain, MUSTER_TOKEN=TOKEN)
        daemon = self.daemon("--listen", secured, "--tls-dir=ours/cluster")
        for address, env, reason in (
            (plain, {}, "requires a token"),
            (plain, {"MUSTER_TOKEN": OTHER_TOKEN}, "token is wrong"),
            (plain, {"MUSTER_TLS_DIR": "ours/cluster"}, "does not speak TLS"),
            (secured, {}, "requires mutual TLS"),
            (secured, {"MUSTER_TLS_DIR": "theirs/cluster"}, "another authority"),
            (secured, {"MUSTER_TLS_DIR": "expired"}, "expired on"),
        ):
            with self.subTest(reason):
                self.assertIn(reason, self.finish(self.reduce(address, **env), 1).err)
                name = address.replace("127.0.0.1", "localhost")
                status = self.muster("status", "--address", name, env=env, status=1)
                self.assertIn(reason, status.out)
        self.assertIsNone(daemon.process.poll())

    def test_a_daemon_is_told_why_it_is_refused_and_tells_its_replicas(self):
        self.make_certificates()
        addresses = self.write_cluster_file(2)
        first = self.worker(0, "--tls-dir=ours/cluster", MUSTER_TOKEN=TOKEN)
        for flags, token, reason in (
            (["--tls-dir=ours/cluster"], OTHER_TOKEN, "token is wrong"),
            (["--tls-dir=theirs/cluster"], TOKEN, "signed by another authority"),
            ([], TOKEN, "requires mutual TLS"),
        ):
            with self.subTest(reason):
                second = self.worker(1, *flags, MUSTER_TOKEN=token)
                said = re.compile(f"Refused by the resolver .*{reason}")
                self.until(lambda: said.search(second.err))  # noqa: B023
                words = ("--address", addresses[1], "--timeout=0.1")
                self.assertIn(reason, self.muster(*REDUCE, *words, status=1).err)
                second.process.terminate()
                self.assertNotIn(token, self.finish(second).err + first.err)
        self.assertEqual(first.err.count("token is wrong"), 1)

    def test_muster_run_makes_a_token_that_no_command_line_or_log_shows(self):
        script = """
            echo $MUSTER_TOKEN > token-$RANK
            cat /proc/$MUSTER_DAEMON_PID/cmdline /proc/$PPID/cmdline
            name=localhost:${MUSTER_ADDRESS#*:}
            MUSTER_TOKEN= muster status --local --address $name
            muster status --local --address $name
        """
        tokens = set()
        for _ in range(2):
            job = self.muster("run", "--workers=2", "sh", "-c", script)
            (token,) = {(self.folder / f"token-{r}").read_text() for r in range(2)}
            self.assertRegex(token, "^[0-9a-f]{64}\n$")
            self.assertEqual(job.out.count("--ready-fd"), 2)
            self.assertEqual(job.out.count("requires a token"), 2)
            self.assertNotIn(token[:16], job.out + job.err)
            tokens.add(token)
        self.assertEqual(len(tokens), 2)

    def test_a_health_check_needs_no_secret_and_asks_no_other_worker(self):
        self.write_cluster_file(2)
        daemon = self.worker(0, "--socket=socket", MUSTER_TOKEN=TOKEN)
        words = ("status", "--local", "--address=unix:socket")
        report = self.muster(*words, env={"MUSTER_TLS_DIR": "absent"}).out
        self.assertRegex(report, "worker:1 .*not asked")
        daemon.process.terminate()
        self.finish(daemon)
        self.muster(*words, status=1)

    def test_muster_run_passes_its_credentials_on(self):
        self.muster("certs", "certs")
        (self.folder / "token").write_text(TOKEN)
        self.write_cluster_file(2)
        script = f"muster {' '.join(REDUCE)} --address localhost:${{MUSTER_ADDRESS#*:}}"
        flags = "--cluster=cluster.json --tls-dir=certs/cluster --token-file=token"
        for job in [
            self.start("muster", "run", *flags.split(), task, "sh", "-c", script)
            for task in ("--task=worker:0", "--task=worker:1")
        ]:
            self.finish(job)
        self.assert_summed(2)


@unittest.skipUnless(os.geteuid() == 0, "Only root can be another user.")
class SocketUserTest(SecurityTest):
    def setUp(self):
        super().setUp()
        # The build folder may be closed to them.
        self.program = pathlib.Path(shutil.copy(BIN / "muster", self.folder))
        self.folder.parent.chmod(0o755)
        self.folder.chmod(0o777)

    def reduce_as(self, user, address, groups=()):
        words = (self.program, *REDUCE, "--address", address)
        return self.start(*words, user=user, group=user, extra_groups=groups)

    def test_another_user_is_refused_with_the_reason(self):
        address = self.reserve_address()
        daemon = self.daemon("--listen", address, MUSTER_TOKEN=TOKEN)
        job = self.finish(self.reduce_as(4001, f"unix:@muster/{address}"), 1)
        self.assertIn("does not admit user 4001", job.err)
        self.assertIn("does not admit user 4001", daemon.err)
        job = self.finish(self.reduce_as(4001, address), 1)
        self.assertIn("requires a token", job.err)

        self.daemon("--listen", self.reserve_address(), "--socket=socket")
        (self.folder / "socket").chmod(0o700)
        job = self.finish(self.reduce_as(4001, "unix:socket"), 1)
        self.assertIn("--socket-users", job.err)

    def test_listed_users_and_groups_need_no_token(self):
        flags = ("--socket=socket", "--socket-users=4001,@4100")
        self.daemon("--listen", self.reserve_address(), *flags, MUSTER_TOKEN=TOKEN)
        for user, groups in ((4001, []), (4002, [4100])):
            self.finish(self.reduce_as(user, "unix:socket", groups))
            self.assert_summed(1)
            (self.folder / "out-0.npy").unlink()
        job = self.finish(self.reduce_as(4100 + 1, "unix:socket", [4001]), 1)
        self.assertIn("does not admit user 4101", job.err)
        job = self.start("musterd", "--socket-users=no-such-user")
        self.assertIn("no such user", self.finish(job, 1).err)
