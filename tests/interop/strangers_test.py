"""Other users of the host, at either end of a loopback connection."""

import contextlib
import ctypes
import errno
import grp
import json
import os
import platform
import pwd
import select
import shutil
import socket
import struct
import subprocess
import unittest

import grpc
import numpy as np
from commands import BIN
from credentials_test import OPTIONS, TOKEN, GateTest

from client import PATIENCE

NOBODY = 65534
SOMEBODY = 4001
REDUCE = ("all-reduce", "in.npy", "-o", "out-{rank}.npy")


@contextlib.contextmanager
def acting_as(user):
    """The sockets that are made meanwhile are that user's."""
    os.seteuid(user)
    try:
        yield
    finally:
        os.seteuid(0)


def deny_netlink():
    """Makes this process's kernel look like one that has no sock_diag."""
    call = {"x86_64": 41, "aarch64": 198}[platform.machine()]
    load, if_equal, answer = 0x20, 0x15, 0x06
    steps = [
        (load, 0, 0, 0),  # The number of the system call.
        (if_equal, 0, 3, call),
        (load, 0, 0, 16),  # Its first argument.
        (if_equal, 0, 1, socket.AF_NETLINK),
        (answer, 0, 0, 0x0005_0000 | errno.EAFNOSUPPORT),
        (answer, 0, 0, 0x7FFF_0000),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *s) for s in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    set_seccomp, mode_filter = 22, 2
    assert ctypes.CDLL(None).prctl(set_seccomp, mode_filter, program) == 0


@unittest.skipUnless(os.geteuid() == 0, "Only root can be another user.")
class StrangerTest(GateTest):
    def setUp(self):
        super().setUp()
        # The build folder may be closed to them.
        for program in "muster", "musterd":
            shutil.copy(BIN / program, self.folder)
        self.folder.parent.chmod(0o755)
        self.folder.chmod(0o777)
        np.save(self.folder / "in.npy", [3, 4])

    def start_as(self, user, program, *words, **options):
        words = (self.folder / program, *words)
        return self.start(*words, user=user, group=user, extra_groups=[], **options)

    def daemon_as(self, user, *flags, **options):
        self.daemon = self.start_as(user, "musterd", *flags, **options)
        self.until(lambda: "Listening" in self.daemon.err)
        return self.daemon

    def channel_of(self, user, address):
        with acting_as(user):
            channel = self.enterContext(grpc.insecure_channel(address, OPTIONS))
            grpc.channel_ready_future(channel).result(PATIENCE)
        return channel

    def listener_of(self, user, address):
        host, port = address.rsplit(":", 1)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        with acting_as(user):
            listener = socket.create_server((host, int(port)), family=family)
        return self.enterContext(listener)

    def need_ipv6(self):
        try:
            socket.create_server(("::1", 0), family=socket.AF_INET6).close()
        except OSError:
            self.skipTest("The host has no IPv6.")

    def assert_was_sent_nothing(self, listener):
        while select.select([listener], [], [], 0)[0]:
            with listener.accept()[0] as connection:
                self.assertEqual(connection.recv(1), b"")

    def assert_result(self, rank, expected):
        self.assertEqual(np.load(self.folder / f"out-{rank}.npy").tolist(), expected)


class CallerTest(StrangerTest):
    def assert_admits_only_its_own_user_and_root(self, address):
        self.daemon_as(SOMEBODY, "--listen", address)
        stranger = self.channel_of(NOBODY, address)
        self.assert_all_refuse(stranger, f"does not admit user {NOBODY}")
        for user in SOMEBODY, 0:
            self.assert_all_admit(self.channel_of(user, address))
        self.assert_all_refuse(stranger, f"does not admit user {NOBODY}")

    def test_only_the_daemons_user_and_root_get_in(self):
        self.assert_admits_only_its_own_user_and_root(self.reserve_address())

    def test_likewise_over_ipv6(self):
        self.need_ipv6()
        address = self.reserve_address().replace("127.0.0.1", "[::1]")
        self.assert_admits_only_its_own_user_and_root(address)

    def test_a_list_a_token_or_insecure_lets_another_in(self):
        user = pwd.getpwuid(NOBODY)
        for flags, token in (
            ([f"--socket-users={user.pw_name}"], ""),
            ([f"--socket-users=@{grp.getgrgid(user.pw_gid).gr_name}"], ""),
            (["--socket-users=*"], ""),
            (["--insecure"], ""),
            ([], TOKEN),
        ):
            with self.subTest(flags):
                self.start_daemon(*flags, MUSTER_TOKEN=token)
                self.assert_all_admit(self.channel_of(NOBODY, self.address), token)
        self.start_daemon(f"--socket-users={SOMEBODY},@{SOMEBODY}")
        self.assert_all_refuse(self.channel_of(NOBODY, self.address), "not admit")

    def test_a_resolver_that_runs_alone_refuses_too(self):
        resolver = self.reserve_address()
        self.write_cluster_file(1, resolver=resolver)
        self.daemon_as(0, "--cluster=cluster.json", "--task=resolver")
        self.assert_all_refuse(self.channel_of(NOBODY, resolver), "not admit")

    def test_a_stranger_cannot_join_a_job_however_it_started(self):
        for source in "TF_CONFIG", "run":
            with self.subTest(source):
                (address,) = self.write_cluster_file(1, devices=2)
                if source == "run":
                    words = ("run", "--cluster=cluster.json", "muster", *REDUCE)
                    (self.folder / "in.npy").rename(self.folder / "in-0.npy")
                    os.mkfifo(self.folder / "in.npy")  # Its replicas wait here.
                    own = self.start("muster", *words)
                else:
                    config = {"cluster": {"worker": [address]}}
                    config["task"] = {"type": "worker", "index": 0}
                    env = {"TF_CONFIG": json.dumps(config), "MUSTER_DEVICES": "2"}
                    own = self.start("muster", *REDUCE, env=env)
                words = ("bench", "--sizes=8")
                env = {"MUSTER_ADDRESS": address}
                job = self.finish(self.start_as(NOBODY, "muster", *words, env=env), 1)
                self.assertIn(f"does not admit user {NOBODY}", job.err)
                own.process.terminate()
                self.await_no_processes()

    def test_an_unknown_owner_is_refused(self):
        address = self.reserve_address()
        self.daemon_as(0, "--listen", address, preexec_fn=deny_netlink)
        self.assert_all_refuse(self.plain(address), "cannot tell which user")

    def test_the_ways_out_work_on_such_a_kernel(self):
        for env in {"MUSTER_TOKEN": TOKEN}, {"MUSTER_INSECURE": "1"}:
            address = self.reserve_address()
            self.daemon_as(0, "--listen", address, env=env, preexec_fn=deny_netlink)
            words = (*REDUCE, "--address", address.replace("127.0.0.1", "localhost"))
            self.muster(*words, env=env, preexec_fn=deny_netlink)


class PeerTest(StrangerTest):
    def worker_as(self, user, index, *flags, **options):
        flags = ("--cluster=cluster.json", f"--task=worker:{index}", *flags)
        return self.daemon_as(user, *flags, **options)

    def test_a_stranger_cannot_pose_as_a_worker(self):
        addresses = self.write_cluster_file(2)
        self.worker_as(0, 0)
        stranger = self.worker_as(NOBODY, 1, "--insecure")
        self.until(lambda: f"does not admit user {NOBODY}" in stranger.err)
        words = (*REDUCE, "--address", addresses[0], "--timeout=0.1")
        self.muster(*words, status=1)

    def test_users_who_list_each_other_form_a_cluster(self):
        users = [NOBODY, SOMEBODY]
        security = {"socket_users": [str(user) for user in users]}
        addresses = self.write_cluster_file(2, security=security)
        for index, user in enumerate(users):
            self.worker_as(user, index)
        # Each replica uses the other's daemon.
        for job in [
            self.start_as(user, "muster", *REDUCE, "--address", address)
            for user, address in zip(reversed(users), addresses, strict=True)
        ]:
            self.finish(job)
        self.assert_result(1, [6, 8])

    def test_a_daemon_sends_a_stranger_at_its_peers_port_nothing(self):
        for token in "", TOKEN:
            with self.subTest(token):
                addresses = self.write_cluster_file(2)
                listener = self.listener_of(NOBODY, addresses[0])
                self.worker_as(0, 1, env={"MUSTER_TOKEN": token})
                self.until(lambda: f"held by user {NOBODY}" in self.daemon.err)
                words = (*REDUCE, "--address", addresses[1], "--timeout=0.1")
                self.assertIn("held by user", self.muster(*words, status=1).err)
                self.assert_was_sent_nothing(listener)

                listener.close()
                self.worker_as(0, 0, env={"MUSTER_TOKEN": token})
                jobs = [
                    self.start("muster", *REDUCE, "--address", a) for a in addresses
                ]
                for job in jobs:
                    self.finish(job)


class ListenerTest(StrangerTest):
    def test_a_replica_does_not_take_a_strangers_daemon_for_its_own(self):
        self.write_cluster_file(1)
        self.daemon_as(NOBODY, "--cluster=cluster.json")
        env = {"MUSTER_CLUSTER": "cluster.json"}
        job = self.muster(*REDUCE, env=env, status=1)
        self.assertRegex(job.err, f"held by user {NOBODY}.*MUSTER_SOCKET_USERS")
        for consent in {"MUSTER_SOCKET_USERS": str(NOBODY)}, {"MUSTER_INSECURE": "1"}:
            self.muster(*REDUCE, env=env | consent)

    def test_nor_does_it_send_one_its_token(self):
        (address,) = self.write_cluster_file(1)
        listener = self.listener_of(NOBODY, address)
        env = {"MUSTER_CLUSTER": "cluster.json", "MUSTER_TOKEN": TOKEN}
        self.assertIn("held by user", self.muster(*REDUCE, env=env, status=1).err)
        self.assert_was_sent_nothing(listener)

    def test_localhost_does_not_lead_to_a_stranger_on_ipv6(self):
        self.need_ipv6()
        if subprocess.run(["unshare", "--mount", "true"], check=False).returncode:
            self.skipTest("It needs a hosts file of its own.")
        (self.folder / "hosts").write_text("::1 localhost\n127.0.0.1 localhost\n")
        self.start_daemon("--socket=socket", MUSTER_TOKEN=TOKEN)
        (self.folder / "socket").unlink()  # So the session must use TCP.
        listener = self.listener_of(NOBODY, self.address.replace("127.0.0.1", "::1"))
        address = self.address.replace("127.0.0.1", "localhost")
        script = f"mount --bind hosts /etc/hosts && muster {' '.join(REDUCE)}"
        env = {"MUSTER_ADDRESS": address, "MUSTER_TOKEN": TOKEN}
        self.finish(self.start("unshare", "--mount", "sh", "-c", script, env=env))
        self.assert_was_sent_nothing(listener)
