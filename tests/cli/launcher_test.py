"""Jobs under each launcher, whose variables the tests set themselves."""

import contextlib
import json
import os
import pathlib
import signal
import socket

import numpy as np
from commands import PATIENCE, CommandTest
from launches import daemons_under, deepspeed, mpirun, slurm, torchrun, virtual_torchrun


def socket_of(daemon):
    """The name of its Unix socket, in a set that is empty until it has one."""
    held = set()
    for descriptor in pathlib.Path(f"/proc/{daemon}/fd").iterdir():
        with contextlib.suppress(OSError):
            held.add(os.readlink(descriptor))
    rows = map(str.split, pathlib.Path("/proc/net/unix").read_text().splitlines())
    return {
        row[-1]
        for row in rows
        if f"socket:[{row[6]}]" in held and row[-1].startswith("@muster/")
    }


class LauncherTest(CommandTest):
    def launch(self, variables, *words, value=0, **more):
        """Starts one process, whose part of the gather is `value`."""
        np.save(self.folder / f"in-{value}.npy", [value])
        words = words or ("muster", "all-gather", f"in-{value}.npy", "-o", "{rank}.npy")
        env = {name: str(text) for name, text in (variables | more).items()}
        return self.start(*words, env=env)

    def launch_all(self, launcher, counts, ranks=None, **more):
        ranks = range(sum(counts)) if ranks is None else ranks
        return [self.launch(launcher(r, counts), value=r, **more) for r in ranks]

    def assert_gathered(self, jobs, order):
        for job in jobs:
            self.finish(job)
        for rank in range(len(order)):
            result = self.folder / f"{rank}.npy"
            self.assertEqual(np.load(result).tolist(), order)
            result.unlink()
        self.await_no_processes()

    def await_waiting(self, replicas):
        def waiting_at(name):
            words = ("status", "--json", "--local", f"--address=unix:{name}")
            return self.muster(*words).out.count('"state":"waiting"')

        def sockets():
            return [
                name for pid in daemons_under(os.getpid()) for name in socket_of(pid)
            ]

        self.until(lambda: sum(map(waiting_at, sockets())) == replicas)

    def test_each_host_gets_one_daemon_which_ends_with_the_job(self):
        for launcher in (slurm, torchrun, mpirun):
            for counts in ([4], [3, 1, 2]):
                with self.subTest(launcher=launcher.__name__, counts=counts):
                    *early, last = range(sum(counts))
                    jobs = self.launch_all(
                        launcher, counts, early[::-1], MUSTER_TOKEN="shared-token"
                    )
                    self.await_waiting(len(early))
                    self.assertEqual(len(daemons_under(os.getpid())), len(counts))
                    jobs += self.launch_all(launcher, counts, [last])
                    self.assert_gathered(jobs, [*early, last])
                    self.assertEqual([job.err for job in jobs], [""] * len(jobs))

    def test_deepspeed_and_virtual_local_ranks(self):
        for launcher in (deepspeed, virtual_torchrun):
            for counts in ([3], [1, 2, 2]):
                with self.subTest(launcher=launcher.__name__, counts=counts):
                    jobs = self.launch_all(launcher, counts)
                    self.assert_gathered(jobs, list(range(sum(counts))))

    def test_a_heterogeneous_step_goes_by_the_names_of_its_nodes(self):
        # The first component has one task, on the node that is listed last.
        places = [("127.0.0.2", 0, 0), ("127.0.0.1", 1, 0), ("127.0.0.1", 1, 1)]
        jobs = [
            self.launch(
                slurm(rank, [2, 1]),
                value=rank,
                SLURMD_NODENAME=name,
                SLURM_NODEID=node,
                SLURM_LOCALID=local,
            )
            for rank, (name, node, local) in enumerate(places)
        ]
        self.assert_gathered(jobs, [1, 2, 0])

    def test_an_unknown_launchers_process_never_works_alone(self):
        self.write_cluster_file(1)
        for setting in (
            "PMIX_RANK=1",
            "PMI_RANK=1",
            "FLUX_JOB_SIZE=2",
            "HOROVOD_SIZE=2",
        ):
            name, value = setting.split("=")
            for words, status in (
                ("", 1),
                ("env MUSTER_CLUSTER=cluster.json muster-demo", 1),
                ("muster-training multi_worker_mirrored", 1),
                ("muster bench", 1),
                ("muster resolve", 1),
                ("muster run true", 2),
            ):
                with self.subTest(setting, words=words):
                    job = self.launch({name: value}, *words.split())
                    self.assertIn(f"{name} says", self.finish(job, status).err)
        words = "muster run --workers 1 muster all-gather in-0.npy -o 0.npy"
        job = self.launch({"PMIX_RANK": 1}, *words.split())
        self.assertEqual(self.finish(job).err, "")

    def test_a_group_of_one_that_was_asked_for_says_so(self):
        address = self.reserve_address()
        daemon = self.start("musterd", "--listen", address)
        self.until(lambda: "Listening" in daemon.err)
        for more, reason in (
            ({"MUSTER_ADDRESS": address}, "MUSTER_ADDRESS"),
            (torchrun(0, [1]), "the innermost launcher"),
        ):
            for words in ((), ("muster-training", "multi_worker_mirrored")):
                job = self.finish(self.launch(slurm(1, [1, 1]) | more, *words))
                self.assertRegex(job.err, f"one of 2, but .* group of one, .*{reason}")

    def test_ranks_dealt_out_in_turn_are_renumbered_aloud(self):
        for launcher in (slurm, mpirun):
            jobs = [self.launch(launcher(r, [2, 2], True), value=r) for r in range(4)]
            self.assert_gathered(jobs, [0, 2, 1, 3])
            self.assertIn("rank 1 is rank 2 of the group", jobs[1].err)
            self.assertEqual(jobs[3].err, "")

    def test_hosts_enroll_over_tls(self):
        self.muster("certs", "certs")
        jobs = self.launch_all(torchrun, [1, 2], MUSTER_TLS_DIR="certs/cluster")
        self.assert_gathered(jobs, [0, 1, 2])

    def test_programs_may_follow_each_other_in_one_step(self):
        script = (
            "for i in 1 2 3; do muster all-gather in-$0.npy -o {rank}.npy || exit; done"
        )
        for launcher in (slurm, torchrun):
            jobs = [
                self.launch(launcher(r, [2, 1]), "sh", "-c", script, r, value=r)
                for r in range(3)
            ]
            self.assert_gathered(jobs, [0, 1, 2])

    def test_two_jobs_share_a_host(self):
        other = self.launch(torchrun(0, [2]), value=9, MASTER_PORT=29501)
        self.await_waiting(1)
        for job in self.launch_all(torchrun, [2]):
            self.finish(job)
        self.assertEqual(np.load(self.folder / "0.npy").tolist(), [0, 1])
        self.assertIsNone(other.process.poll())

    def test_the_daemon_outlives_the_process_that_started_it_but_not_the_last(self):
        first, second = [], []
        for rank, jobs in enumerate((first, second)):
            jobs += self.launch_all(slurm, [3], [rank])
            self.await_waiting(rank + 1)
        daemons = daemons_under(os.getpid())
        first[0].process.kill()
        self.await_waiting(1)
        self.assertEqual(daemons_under(os.getpid()), daemons)
        second[0].process.send_signal(signal.SIGINT)
        self.await_no_processes()

    def test_the_daemon_shares_all_cores_and_sits_out_the_jobs_signals(self):
        cores = sorted(os.sched_getaffinity(0))[:2]
        jobs = []
        for rank in range(2):
            words = ("muster", "all-gather", f"in-{rank}.npy", "-o", "{rank}.npy")
            bind = ("taskset", "-c", cores[rank % len(cores)])
            jobs.append(self.launch(slurm(rank, [3]), *bind, *words, value=rank))
        self.await_waiting(2)
        (daemon,) = daemons_under(os.getpid())
        self.assertEqual(os.sched_getaffinity(daemon), set(cores))
        for number in (signal.SIGUSR1, signal.SIGTERM):
            os.kill(daemon, number)
        self.assert_gathered(jobs + self.launch_all(slurm, [3], [2]), [0, 1, 2])

    def test_the_last_process_waits_for_its_daemon(self):
        host, port = self.reserve_address().split(":")
        for job in self.launch_all(slurm, [2], MUSTER_PORT=port):
            self.assertEqual(job.process.wait(PATIENCE), 0)
        with self.assertRaises(ConnectionRefusedError):
            socket.create_connection((host, port)).close()

    def test_strategies_and_the_benchmark_join_the_job(self):
        for words, phrase in (
            ("muster-training multi_worker_mirrored", "replicas: 3\n"),
            ("muster bench --sizes=8 --iterations=1 --json", '"ranks":3'),
        ):
            jobs = [self.launch(torchrun(r, [2, 1]), *words.split()) for r in range(3)]
            self.assertIn(phrase, "".join(self.finish(job).out for job in jobs))

    def test_a_timeout_says_who_is_missing(self):
        for launcher, counts, rank, reason in (
            (torchrun, [1, 2, 1], 0, "no daemon has enrolled for ranks 1-3"),
            (torchrun, [1, 1], 1, r"the daemon of rank 0 \(localhost:\d+\) does not"),
            (mpirun, [1, 2], 0, "no daemon has enrolled for 2 of the 3"),
            (mpirun, [1, 2], 2, "the first of the job's processes on this host"),
            (slurm, [1, 1], 0, r"worker:1 .*127\.0\.0\.2"),
        ):
            with self.subTest(reason):
                (job,) = self.launch_all(launcher, counts, [rank], MUSTER_TIMEOUT=1)
                self.assertRegex(self.finish(job, 1).err, f"Timeout.*\n.*{reason}")

    def test_a_host_with_another_token_is_refused(self):
        self.launch(torchrun(0, [1, 1]), MUSTER_TOKEN="the-first-token")
        job = self.launch(torchrun(1, [1, 1]), MUSTER_TOKEN="the-other-token")
        self.until(lambda: "token is wrong" in job.err)

    def test_every_process_hears_why_there_is_no_daemon(self):
        taken = self.reserve_address()
        daemon = self.start("musterd", "--listen", taken)
        self.until(lambda: "Listening" in daemon.err)
        for changes, reason in (
            ({"MUSTER_PORT": taken.split(":")[1]}, "the port is already in use"),
            ({"SLURM_STEP_NODELIST": "a,b"}, "MUSTER_TOKEN.*MUSTER_INSECURE"),
            ({"MUSTER_DAEMON": "absent"}, "MUSTER_DAEMON"),
            ({"MUSTER_DAEMON": "/bin/false"}, "ended before it was ready"),
            ({"MUSTER_DEVICES": "cpu:0"}, "2 processes on this host"),
            ({"PMI_SIZE": 8}, "PMI_SIZE says that this process is one of 8"),
        ):
            with self.subTest(reason):
                for job in self.launch_all(slurm, [2, 1], [0, 1], **changes):
                    self.until(lambda: job.process.poll())  # noqa: B023
                    self.assertRegex(job.err, reason)

    def test_tf_config_starts_a_daemon_unless_one_is_there(self):
        cluster = {
            "worker": [self.reserve_address()],
            "chief": [self.reserve_address()],
        }
        worker, chief = (
            {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": name}})}
            for name in cluster
        )
        daemon = self.launch(chief, "musterd")
        self.until(lambda: "Listening" in daemon.err)
        for job in (self.launch(worker, value=1), self.launch(chief, value=0)):
            self.finish(job)
        self.assertEqual(np.load(self.folder / "1.npy").tolist(), [0, 1])
        self.until(lambda: daemons_under(os.getpid()) == [daemon.process.pid])

    def test_muster_run_takes_the_cluster_of_one_task_for_each_node(self):
        words = ("muster", "run", "--devices=2", "sh", "-c", "echo $RANK/$WORLD_SIZE")
        jobs = [self.launch(slurm(rank, [1, 1]), *words) for rank in range(2)]
        self.assertEqual(sorted(self.finish(jobs[1]).lines()), ["[2] 2/4", "[3] 3/4"])
        self.finish(jobs[0])
        for variables in (slurm(0, [2]), torchrun(0, [1, 1])):
            self.assertIn("itself", self.finish(self.launch(variables, *words), 2).err)
