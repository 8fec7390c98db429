"""deploy/docker/compose.yaml, with whichever Compose this machine has."""

import shutil
import subprocess
import unittest

import engine

# Each as torchrun would start it, with a replica on each worker.
TWO_JOBS = """
printf '%s %s\\n' a 0 b 0 b 1 a 1 a 2 b 2 | xargs -P 0 -L 1 sh -c '
    MUSTER_JOB=$0 MUSTER_ADDRESS=unix:/run/muster/$1.sock \\
    RANK=$1 LOCAL_RANK=$1 WORLD_SIZE=3 LOCAL_WORLD_SIZE=3 exec muster-demo'
"""


class ComposeTest(unittest.TestCase):
    def run_jobs(self, *program):
        file = engine.SOURCE / "deploy/docker/compose.yaml"
        # An image that is not there yet, and is built from the engine's cache.
        image = f"{engine.RUN}:{'-'.join(program)}-{len(program)}"
        env = engine.build_arguments() | {"MUSTER_IMAGE": image}

        def compose(*words, **variables):
            words = [*program, "-p", engine.RUN, "-f", file, *words]
            return engine.run(
                *words, env=env | variables, timeout=engine.BUILD_PATIENCE
            )

        self.addCleanup(compose, "down", "--volumes")
        for _ in range(2):
            said = compose("run", "--rm", "-T", "job")
            self.assertIn("Joined a group of 3", said)
            self.assertIn("Every element is right.", said)
        ask = ["worker-0", "muster", "status", "--address=worker-1:7070"]
        self.assertNotIn("NOT ANSWERING", compose("exec", "-T", *ask))
        compose("down")
        said = compose(
            "run", "--rm", "-T", "job", "sh", "-c", TWO_JOBS, MUSTER_DEVICES="2"
        )
        self.assertEqual(said.count("Joined a group of 3"), 2)
        self.assertEqual(said.count("Every element is right."), 2)

    def test_the_standalone_program(self):
        if not shutil.which("docker-compose"):
            self.skipTest("There is no docker-compose.")
        self.run_jobs("docker-compose")

    def test_the_plugin(self):
        probe = subprocess.run(["docker", "compose", "version"], capture_output=True)
        if probe.returncode != 0:
            self.skipTest("docker has no compose plugin.")
        self.run_jobs("docker", "compose")
