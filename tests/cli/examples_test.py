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
