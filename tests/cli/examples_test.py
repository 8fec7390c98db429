"""The programs of client/examples."""

import re
import signal

from commands import CommandTest


class DemoTest(CommandTest):
    def test_it_gathers_reduces_and_survives_a_mismatch(self):
        job = self.muster("run", "--workers", 2, "--devices", 2, "muster-demo")
        self.assertIn("Every rank now has: 0 10 11 20 21 22 30 31 32 33\n", job.out)
        self.assertRegex(job.out, r"Every element is right\..* GB/s")
        self.assertRegex(job.out, r"rank 3 \(worker:1 CPU:1.*float32\[3,2\]")
        self.assertIn("The mean of the ranks is 1.5.", job.out)
        self.assertEqual(job.err, "")

    def test_it_runs_without_a_launcher(self):
        self.assertIn("a group of 1 ", self.finish(self.start("muster-demo")).out)


class TrainingTest(CommandTest):
    def check(self, job, replicas):
        lines = [line.removeprefix("[0] ").split(": ") for line in job.lines()]
        report = dict(lines)
        self.assertEqual(len(lines), len(report), "Only the chief reports.")
        self.assertEqual((report["replicas"], report["steps"]), (str(replicas), "140"))
        self.assertLess(float(report["difference from one thread"]), 1e-12)
        for name in "weights", "moving average":
            for weight, truth in zip(report[name].split(), (1, 2, 3, 4), strict=True):
                self.assertAlmostEqual(float(weight), truth, delta=0.05)

    def train(self, words, status=0, **options):
        command = self.start("muster-training", *words.split(), **options)
        return self.finish(command, status)

    def test_on_a_daemon_of_its_own(self):
        self.check(self.train("default"), 1)
        self.check(self.train("one_device cpu:1"), 1)
        self.check(self.train("mirrored cpu:0 cpu:1 cpu:2"), 3)
        self.check(self.train("central_storage cpu:0 cpu:1 cpu:2"), 3)

    def test_with_a_process_for_each_device(self):
        words = "run --workers 2 --devices 2 muster-training multi_worker_mirrored"
        self.check(self.muster(*words.split()), 4)

    def test_with_a_process_for_each_worker(self):
        jobs = []
        for index, address in enumerate(self.write_cluster_file(2)):
            words = ["muster-training", "multi_worker_mirrored"]
            jobs.append(self.start(*words, env={"MUSTER_ADDRESS": address}))
            flags = f"--task=worker:{index}", f"--devices={index + 2}"
            self.start("musterd", "--cluster=cluster.json", *flags)
        self.check(self.finish(jobs[0]), 5)
        self.assertEqual(self.finish(jobs[1]).out, "")

    def test_on_a_remote_worker(self):
        address = self.reserve_address()
        self.start("musterd", "--listen", address, "--devices=3")
        self.check(self.train("remote_worker", env={"MUSTER_ADDRESS": address}), 3)

    def test_refusals(self):
        self.assertIn("TPUs are not supported", self.train("tpu", 1).err)
        alone = self.train("multi_worker_mirrored", 1, env={"WORLD_SIZE": "2"})
        self.assertIn("WORLD_SIZE says that this process is one of 2", alone.err)


class ElasticTrainingTest(CommandTest):
    def train(self, launcher_flags, flag, sizes):
        """Checks the sizes that the group goes through, and its weights."""
        # A restarted replica stays away until the others have gone on without it.
        script = (
            "until [ $MUSTER_RESTART_COUNT = 0 -o -e return ]; do sleep 0.01; done;"
            f"exec muster-elastic-training {flag} 100"
        )
        job = self.start("muster", "run", *launcher_flags.split(), "sh", "-c", script)
        self.until(lambda: f"has {sizes[1]} of" in job.out)
        (self.folder / "return").touch()
        self.finish(job, 0 if sizes[-1] == sizes[0] else 128 + signal.SIGKILL)

        self.assertEqual(re.findall(r"has (\d) of", job.out), [*map(str, sizes)], job)
        ending = re.search(rf"step 1000: .* identical on {sizes[-1]} .*: (.*)", job.out)
        self.assertIsNotNone(ending, job)
        for weight, truth in zip(ending[1].split(), (1, 2, 3, 4), strict=True):
            self.assertAlmostEqual(float(weight), truth, places=3)
        # No survivor ends early.
        self.assertEqual(re.findall(r"Rank (\d+) ", job.err), ["2"], job)
        return job

    def test_a_worker_is_lost_and_taken_back(self):
        job = self.train("--workers 3 --max-restarts 1", "--kill-worker-at", [3, 2, 3])
        self.assertIn("The daemon of worker:2 was killed by SIGKILL.", job.err)

    def test_a_replica_is_lost_and_taken_back(self):
        self.train("--devices 3 --max-restarts 1", "--kill-replica-at", [3, 2, 3])

    def test_a_worker_is_lost_for_good(self):
        self.train("--workers 3 --keep-going", "--kill-worker-at", [3, 2])

    def test_a_worker_of_two_replicas_returns_whenever_it_can(self):
        flags = "--workers 2 --devices 2 --max-restarts 1"
        words = f"run {flags} muster-elastic-training --kill-worker-at 100"
        self.assertIn("identical on 4 of 4", self.muster(*words.split()).out)
