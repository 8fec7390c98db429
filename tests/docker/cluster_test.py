"""Three workers in containers, on a network of their own, under mutual TLS."""

import concurrent.futures
import http.client
import io
import json
import subprocess
import tempfile
import time

import engine
import numpy as np
from containers import TEST_REPLICA, TLS_DIR, UNAVAILABLE, ContainerTest
from engine import docker, until

# Numbers of 4-byte elements. test_replica checks every element of a sum.
SMALL = 7
LARGE = 16 << 20
HUGE = 64 << 20
HEARTBEAT_TIMEOUT = 5


class ResultsTest(ContainerTest):
    def gather(self, rank, part):
        file = io.BytesIO()
        np.save(file, part)
        command = "muster all-gather --axis 1 /dev/stdin -o /dev/stdout --address"
        words = [self.workers[rank], *command.split(), f"worker-{rank}:7070"]
        done = subprocess.run(
            ["docker", "exec", "-i", *words],
            input=file.getvalue(),
            capture_output=True,
            timeout=engine.PATIENCE,
        )
        self.assertEqual(done.returncode, 0, done.stderr)
        return np.load(io.BytesIO(done.stdout))

    def test_ragged_gather_and_a_reduction_four_times_the_size_of_dev_shm(self):
        for index in range(3):
            self.start_worker(index)
        shm = docker("exec", self.workers[0], "df", "-m", "--output=size", "/dev/shm")
        self.assertEqual(shm.split()[-1], "64")

        random = np.random.default_rng(6)
        parts = [random.random((3, length, 2)) for length in (100_001, 0, 5)]
        with concurrent.futures.ThreadPoolExecutor(3) as threads:
            for result in threads.map(self.gather, range(3), parts):
                np.testing.assert_array_equal(result, np.concatenate(parts, axis=1))

        replicas = [self.replica_beside(index) for index in range(3)]
        self.assertEqual(self.together(replicas, "connect", 1), [0, 1, 2])
        self.together(replicas, "sum", HUGE)

    def test_the_first_worker_starts_last(self):
        # Until its container runs, its name does not resolve.
        self.start_worker(1)
        self.start_worker(2)
        replicas = [self.replica_beside(1), self.replica_beside(2)]
        for replica in replicas:
            replica.tell("connect", 1)
        until(lambda: "worker-0:7070" in self.log(2), "a line on who is missing")

        self.start_worker(0)
        started = time.monotonic()
        replicas.insert(0, self.replica_beside(0))
        replicas[0].tell("connect", 1)
        self.assertEqual(self.numbers(replicas), [0, 1, 2])
        # Not after the half minute for which gRPC would remember a name.
        self.assertLess(time.monotonic() - started, 15)
        self.together(replicas, "sum", SMALL)

    def test_clients_in_containers_of_their_own_and_outside(self):
        sockets = f"-v={engine.create('volume')}:/run/muster"
        self.start_worker(0, sockets, flags=["--socket=/run/muster/0.sock"])
        self.start_worker(1)
        self.start_worker(2, "--publish=127.0.0.1::7070")
        own = ["docker", "run", "-i", "--no-healthcheck"]
        program = [engine.replica_image(), *TEST_REPLICA]
        network = f"--network={self.network}"
        folder = self.enterContext(tempfile.TemporaryDirectory())
        docker("cp", f"{self.workers[2]}:{TLS_DIR}/.", folder)
        replicas = [
            self.start_replica(
                *own, "--network=none", sockets, *program, "unix:/run/muster/0.sock", 0
            ),
            self.start_replica(*own, network, *self.tls, *program, "worker-1:7070", 0),
            self.start_replica(
                engine.BUILD / "tests/test_replica",
                docker("port", self.workers[2], "7070"),
                0,
                env={"MUSTER_TLS_DIR": folder},
            ),
        ]
        self.assertEqual(self.together(replicas, "connect", 1), [0, 1, 2])
        self.together(replicas, "sum", HUGE)
        # The socket brought shared memory, and not just gRPC.
        self.assertIn("/memfd:", docker("exec", self.workers[0], "cat", "/proc/1/maps"))

        ask = [engine.muster_image(), "muster", "status", "--address=worker-1:7070"]
        self.assertIn("rank 2", docker("run", network, *self.tls, *ask))
        self.assertIn("TLS", docker("run", network, *ask, status=1))

    def test_metrics_reach_a_published_port_with_consent(self):
        flags = ["--metrics=0.0.0.0:9464", "--insecure-metrics"]
        worker = self.start_worker(0, "--publish=127.0.0.1::9464", flags=flags)
        until(lambda: "Serving metrics" in self.log(0), "the metrics")
        server = http.client.HTTPConnection(
            docker("port", worker, "9464"), timeout=engine.PATIENCE
        )
        self.addCleanup(server.close)
        server.request("GET", "/metrics")
        self.assertIn(b'task="worker:0"', server.getresponse().read())


class FaultTest(ContainerTest):
    """worker:2 is lost in the middle of a transfer, and later comes back."""

    def setUp(self):
        super().setUp()
        for index in range(3):
            self.start_worker(index)
        self.victim = self.workers[2]
        self.survivors = [self.replica_beside(0), self.replica_beside(1)]
        stalled = self.replica_beside(2)
        self.together([*self.survivors, stalled], "connect", 1)
        for replica in self.survivors:
            replica.tell("sum", LARGE)
        stalled.tell("stall", LARGE)
        self.stalled_pid = until(self.stopped_process, "the replica to stall")
        (call,) = self.cluster()["groups"][0]["pending"]
        self.assertTrue(call["moving"])

    def stopped_process(self):
        script = "grep -ls '^State:.*stopped' /proc/[0-9]*/status | cut -d/ -f3"
        return docker("exec", self.victim, "sh", "-c", script)

    def cluster(self):
        status = docker("exec", self.workers[0], "muster", "status", "--json")
        return json.loads(status)["clusters"][0]

    def lose(self, *words, within):
        docker(*words, self.victim)
        deadline = time.monotonic() + within
        for replica in self.survivors:
            answer = replica.answer()
            self.assertEqual((answer.code, answer.ranks), (UNAVAILABLE, "2"), answer)
            self.assertIn("worker:2", answer.text)
            self.assertLess(answer.time, deadline)
        self.assertEqual(self.together(self.survivors, "reform", 2), [0, 1])
        self.together(self.survivors, "sum", SMALL)

    def rejoin(self):
        newcomer = self.replica_beside(2)
        newcomer.tell("connect", 1)
        for replica in self.survivors:
            replica.tell("reform")
        self.assertEqual(self.numbers([*self.survivors, newcomer]), [0, 1, 2])
        self.together([*self.survivors, newcomer], "sum", 300_001)

    def kill_stalled_replica(self):
        docker("exec", self.victim, "sh", "-c", f"kill -KILL {self.stalled_pid}")

    def take_the_victims_address(self):
        """So that it comes back with another, as a pod does."""
        network = f"--network={self.network}"
        docker("run", "-d", network, engine.base_image(), "sleep", 2 * engine.PATIENCE)

    def address(self):
        return engine.inspect(
            self.victim, "range .NetworkSettings.Networks}}{{.IPAddress}}{{end"
        )

    def test_kill(self):
        before = self.address()
        self.lose("kill", within=1)
        self.take_the_victims_address()
        docker("start", self.victim)
        self.assertNotEqual(self.address(), before)
        self.rejoin()

    def test_pause(self):
        self.lose("pause", within=HEARTBEAT_TIMEOUT + 1)
        docker("unpause", self.victim)
        self.kill_stalled_replica()
        self.rejoin()

    def test_network_disconnect(self):
        self.lose("network", "disconnect", self.network, within=HEARTBEAT_TIMEOUT + 1)
        docker("network", "connect", "--alias=worker-2", self.network, self.victim)
        self.kill_stalled_replica()
        self.rejoin()
