"""`muster status`, with daemons that are started by hand."""

import json
import os
import signal
import subprocess
import sys

import numpy as np
from commands import CommandTest, stat_of

# `ip link set lo up`, which not every machine has, and then the arguments.
LOOPBACK_UP = """
import fcntl, os, socket, struct, sys
SIOCSIFFLAGS, IFF_UP = 0x8914, 1
fcntl.ioctl(socket.socket(), SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
os.execvp(sys.argv[1], sys.argv[1:])
"""


class StatusTest(CommandTest):
    """Three workers, of which rank 2 has joined but not made the call."""

    def setUp(self):
        super().setUp()
        self.addresses = self.write_cluster_file(
            3, name="vision", heartbeat_timeout="10m"
        )
        self.daemons = [
            self.start("musterd", "--cluster=cluster.json", f"--task=worker:{i}")
            for i in range(3)
        ]
        for rank in range(2):
            np.save(self.folder / f"in{rank}.npy", np.arange(3) + rank)
        os.mkfifo(self.folder / "in2.npy")
        call = "muster all-gather in{rank}.npy -o out.npy --name logits --address"
        self.replicas = [self.start(*call.split(), a) for a in self.addresses]
        self.until(lambda: self.arrived() == [[0, 1]])

    def status(self, *flags, **options):
        return self.muster("status", *flags or ["--cluster=cluster.json"], **options)

    def cluster(self, flag="--cluster=cluster.json"):
        (cluster,) = json.loads(self.status("--json", flag).out)["clusters"]
        return cluster

    def arrived(self):
        asking = self.start("muster", "status", "--json", "--cluster=cluster.json")
        asking.process.wait()
        return [
            call["arrived"]
            for cluster in json.loads(asking.out)["clusters"]
            for group in cluster["groups"]
            for call in group["pending"]
        ]

    def test_text_says_who_is_waited_for(self):
        text = self.status().out
        self.assertIn('Cluster "vision"', text)
        for rank, address in enumerate(self.addresses):
            self.assertIn(f"worker:{rank} at {address}", text)
            self.assertIn(f"task:{rank}/device:CPU:0  member, rank {rank}", text)
        self.assertRegex(text, r'Group "world", epoch \d+: size 3')
        self.assertRegex(text, r'all_gather #\d+ "logits".* has waited for [0-9.]+ s')
        self.assertIn("arrived: ranks 0-1\n", text)
        pid = self.replicas[2].process.pid
        self.assertRegex(text, rf"missing: rank 2 \(worker:2 CPU:0, .*pid {pid}\)")

    def test_any_one_daemon_leads_to_all(self):
        cluster = self.cluster(f"--address={self.addresses[2]}")
        self.assertEqual(
            [(w["pid"], w["devices"][0]["pid"]) for w in cluster["workers"]],
            [
                (daemon.process.pid, replica.process.pid)
                for daemon, replica in zip(self.daemons, self.replicas, strict=True)
            ],
        )
        (call,) = cluster["groups"][0]["pending"]
        self.assertEqual(call["missing"], [{"rank": 2, "last_call": None}])
        later = self.status("--json", env={"MUSTER_ADDRESS": self.addresses[1]})
        (again,) = json.loads(later.out)["clusters"][0]["groups"][0]["pending"]
        self.assertGreater(again["waited_seconds"], call["waited_seconds"])

    def test_a_frozen_worker_does_not_stop_it(self):
        frozen = self.daemons[2].process
        frozen.send_signal(signal.SIGSTOP)
        self.until(lambda: stat_of(frozen.pid)[0] == "T")
        cluster = self.cluster()
        answering = [worker["answering"] for worker in cluster["workers"]]
        self.assertEqual(answering, [True, True, False])
        self.assertIn("frozen", cluster["workers"][2]["error"])
        (call,) = cluster["groups"][0]["pending"]
        self.assertEqual((call["arrived"], call["unknown"]), ([0, 1], [2]))

    def test_a_dead_worker_is_shown(self):
        self.daemons[0].process.kill()
        self.assertIn("worker:0", self.finish(self.replicas[1], 1).err)
        text = self.status().out
        self.assertIn(f"worker:0 at {self.addresses[0]} is NOT ANSWERING", text)
        self.assertRegex(text, "worker:1 .* has no link to worker:0")
        self.assertRegex(text, 'Group "world".* BROKEN\n +UNAVAILABLE: ')

    def test_watch_follows_changes_and_outlasts_its_first_daemon(self):
        address = f"--address={self.addresses[1]}"
        watch = self.start("muster", "status", "--watch", "--json", address)

        def answering():
            cluster = json.loads(self.until(watch.lines)[-1])["clusters"][0]
            return [worker["answering"] for worker in cluster["workers"]]

        self.until(lambda: answering() == [True, True, True])
        self.daemons[1].process.kill()
        self.until(lambda: answering() == [True, False, True])


class FindingTest(CommandTest):
    def test_it_fails_if_nobody_answers(self):
        address = self.reserve_address()
        status = self.muster("status", "--address", address, status=1)
        self.assertIn(f"{address} is NOT ANSWERING: nothing listens", status.out)

    def test_without_flags_it_finds_this_hosts_daemons(self):
        # In a network of its own, where it meets no daemons but the test's.
        isolate = ["unshare", "--map-root-user", "--net"]
        if subprocess.run([*isolate, "true"], capture_output=True).returncode:
            self.skipTest("This user cannot create a network namespace.")
        alone = self.finish(self.start(*isolate, "muster", "status"), 1)
        self.assertIn("No daemon of yours runs on this host.", alone.err)

        job = "muster run --workers 2 --keep-going -- env -u MUSTER_ADDRESS sh -c"
        script = "[ $RANK = 1 ] || muster status --json"
        loopback_up = [sys.executable, "-c", LOOPBACK_UP]
        asked = self.finish(self.start(*isolate, *loopback_up, *job.split(), script))
        (cluster,) = json.loads(asked.out.removeprefix("[0] "))["clusters"]
        self.assertEqual([w["answering"] for w in cluster["workers"]], [True, True])
        self.assertEqual(cluster["resolver"]["task"], "resolver")
