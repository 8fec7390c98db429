"""Which daemon a replica takes for its own, and where it ends up in the group."""

import contextlib
import os
import select
import socket
import subprocess
import unittest

import numpy as np
from commands import CommandTest
from launches import daemons_under, mpirun, slurm, torchrun

FILE = {"MUSTER_CLUSTER": "cluster.json"}
NOBODY = 65534


def gather_words(value):
    return ("muster", "all-gather", f"in-{value}.npy", "-o", "{rank}.npy")


class HostDaemonTest(CommandTest):
    def launch(self, variables, *words, value=0, **streams):
        np.save(self.folder / f"in-{value}.npy", [value])
        env = {name: str(text) for name, text in variables.items()}
        return self.start(*(words or gather_words(value)), env=env, **streams)

    def start_daemon(self, *flags):
        daemon = self.start("musterd", *flags)
        self.until(lambda: "Listening" in daemon.err)
        return daemon

    def assert_gathered(self, jobs, order):
        for job in jobs:
            self.finish(job)
        self.assertEqual(np.load(self.folder / "0.npy").tolist(), order)

    def await_waiting(self, address, replicas):
        def waiting():
            words = ("status", "--json", "--local", "--address", address)
            command = self.start("muster", *words)
            self.until(lambda: command.process.poll() is not None)
            return command.out.count('"state":"waiting"')

        self.until(lambda: waiting() == replicas)

    def test_the_daemon_of_another_cluster_is_refused(self):
        first, second = self.write_cluster_file(2)
        for flags in ((), ("--socket=socket",)):
            with self.subTest(flags):
                daemon = self.start_daemon("--listen", first, *flags)
                job = self.launch(FILE | {"MUSTER_TASK": "worker:0"})
                self.until(lambda: job.process.poll() is not None)  # noqa: B023
                daemon.process.terminate()
                self.finish(daemon)
                self.assertRegex(
                    self.finish(job, 1).err,
                    f"The daemon at {first} is .* but cluster.json .*{second}",
                )

    def test_a_daemon_with_a_socket_of_its_own_is_found_by_its_port(self):
        self.write_cluster_file(1)
        self.start_daemon("--cluster=cluster.json", "--socket=socket")
        self.assert_gathered([self.launch(FILE, value=7)], [7])

    def test_the_daemon_lets_go_of_its_starters_stderr(self):
        address = self.reserve_address()
        port = {"MUSTER_PORT": address.split(":")[1]}
        starter = self.launch(slurm(0, [3]) | port, stderr=subprocess.PIPE)
        pipe = self.enterContext(starter.process.stderr)
        self.await_waiting(address, 1)
        other = self.launch(slurm(1, [3]) | port, value=1)
        self.await_waiting(address, 2)
        starter.process.kill()
        self.until(lambda: select.select([pipe], [], [], 0)[0] and not pipe.read1())
        jobs = [self.launch(slurm(r, [3]) | port, value=r) for r in (0, 2)]
        self.assert_gathered([other, *jobs], [0, 1, 2])

    def test_listed_devices_go_by_local_rank_and_not_by_arrival(self):
        for launcher in (slurm, torchrun, mpirun):
            (address,) = self.write_cluster_file(1, devices=3)
            jobs = []
            for rank in (2, 1, 0):
                jobs.append(self.launch(launcher(rank, [3]) | FILE, value=rank))
                if rank > 0:
                    self.await_waiting(address, len(jobs))
            self.assert_gathered(jobs, [0, 1, 2])
            self.assertEqual([job.err for job in jobs], [""] * 3)

    def test_listed_workers_in_another_order_renumber_aloud(self):
        self.write_cluster_file(2)
        jobs = [
            self.launch(
                slurm(r, [2]) | FILE | {"MUSTER_TASK": f"worker:{1 - r}"}, value=r
            )
            for r in range(2)
        ]
        self.assert_gathered(jobs, [1, 0])
        self.assertIn("rank 0 is rank 1 of the group", jobs[0].err)

    def test_a_strategy_is_renumbered_aloud(self):
        words = ("muster-training", "multi_worker_mirrored")
        jobs = [self.launch(slurm(r, [2, 1], cyclic=True), *words) for r in range(3)]
        self.assertEqual(self.finish(jobs[0]).err, "")
        self.assertIn("rank 1 is rank 2 of the group", self.finish(jobs[1]).err)

    def test_a_strategy_alone_on_its_host_still_takes_all_listed_devices(self):
        self.write_cluster_file(1, devices=2)
        words = ("muster-training", "multi_worker_mirrored")
        job = self.finish(self.launch(slurm(0, [1]) | FILE, *words))
        self.assertIn("replicas: 2\n", job.out)

    def test_a_group_smaller_than_the_launchers_job_is_refused(self):
        for words in ((), ("muster-training", "multi_worker_mirrored")):
            for workers in (1, 2):
                self.write_cluster_file(workers)
                jobs = [
                    self.launch(
                        slurm(r, [1] * 4) | FILE | {"MUSTER_TASK": f"worker:{r}"},
                        *words,
                        value=r,
                    )
                    for r in range(workers)
                ]
                for job in jobs:
                    self.assertRegex(
                        self.finish(job, 1).err,
                        f"started 4 processes, .* devices for {workers}",
                    )

    def test_an_unknown_launcher_within_mpirun_is_refused(self):
        job = self.launch(mpirun(0, [1]) | {"WORLD_SIZE": 8})
        self.assertIn("one of 8", self.finish(job, 1).err)

    def test_each_task_of_srun_may_run_a_job_of_its_own(self):
        outer = slurm(1, [4]) | {"PMI_SIZE": 4}
        for launcher in (torchrun, mpirun):
            jobs = [self.launch(outer | launcher(r, [2]), value=r) for r in range(2)]
            self.assert_gathered(jobs, [0, 1])

    def test_a_jobs_daemon_waits_for_the_last_one_to_free_the_port(self):
        address = self.reserve_address()
        last = self.start_daemon("--listen", address)
        port = {"MUSTER_PORT": address.split(":")[1]}
        early = self.launch(torchrun(0, [2]) | port | {"MUSTER_TIMEOUT": 2})
        jobs = [self.launch(torchrun(1, [2]) | port, value=1)]
        self.assertIn(f"waits for {address}", self.finish(early, 1).err)
        last.process.terminate()
        jobs.append(self.launch(torchrun(0, [2]) | port))
        self.assert_gathered(jobs, [0, 1])

    def test_every_thread_of_the_daemon_shares_the_jobs_cores(self):
        cores = sorted(os.sched_getaffinity(0))[:2]
        address = self.reserve_address()
        for rank in range(2):
            variables = slurm(rank, [3]) | {"MUSTER_PORT": address.split(":")[1]}
            bind = ("taskset", "-c", cores[rank % len(cores)])
            self.launch(variables, *bind, *gather_words(rank), value=rank)
            self.await_waiting(address, rank + 1)
        (daemon,) = daemons_under(os.getpid())
        threads = os.listdir(f"/proc/{daemon}/task")
        self.assertGreater(len(threads), 1)
        # The event loop is pinned for a moment whenever it moves to another core.
        for thread in map(int, threads):
            with contextlib.suppress(ProcessLookupError):
                self.until(lambda id=thread: os.sched_getaffinity(id) == set(cores))

    def test_a_replica_on_its_own_takes_the_first_of_its_devices(self):
        self.assert_gathered([self.launch({"MUSTER_DEVICES": 3}, value=5)], [5])
        for words in ((), ("muster-training", "multi_worker_mirrored")):
            job = self.launch({"MUSTER_DEVICES": "gpu:200"}, *words)
            self.assertRegex(self.finish(job, 1).err, "(?i)gpu|cuda")

    @unittest.skipUnless(os.geteuid() == 0, "Only root can listen as another user.")
    def test_another_user_at_the_path_in_a_status_gets_nothing(self):
        address = self.reserve_address()
        path = self.folder / "socket"
        self.start_daemon("--listen", address, "--socket", path)
        # As if the daemon were on another host, where the path is its own.
        path.unlink()
        listener = self.enterContext(socket.socket(socket.AF_UNIX))
        listener.bind(str(path))
        os.seteuid(NOBODY)
        try:
            listener.listen()
        finally:
            os.seteuid(0)
        job = self.launch({"MUSTER_ADDRESS": address}, value=3)
        self.until(lambda: select.select([listener], [], [], 0)[0])
        with listener.accept()[0] as connection:
            self.assertEqual(connection.recv(1), b"")
        self.assert_gathered([job], [3])
