"""deploy/docker/compose.yaml, with whichever Compose this machine has."""

import shutil
import subprocess
import unittest

import engine


class ComposeTest(unittest.TestCase):
    def run_the_job_twice(self, *program):
        file = engine.SOURCE / "deploy/docker/compose.yaml"
        # An image that is not there yet, and is built from the engine's cache.
        image = f"{engine.RUN}:{'-'.join(program)}-{len(program)}"
        env = engine.build_arguments() | {"MUSTER_IMAGE": image}

        def compose(*words):
            words = [*program, "-p", engine.RUN, "-f", file, *words]
            return engine.run(*words, env=env, timeout=engine.BUILD_PATIENCE)

        self.addCleanup(compose, "down", "--volumes")
        for _ in range(2):
            said = compose("run", "--rm", "-T", "job")
            self.assertIn("Joined a group of 3", said)
            self.assertIn("Every element is right.", said)
        ask = ["worker-0", "muster", "status", "--address=worker-1:7070"]
        self.assertNotIn("NOT ANSWERING", compose("exec", "-T", *ask))

    def test_the_standalone_program(self):
        if not shutil.which("docker-compose"):
            self.skipTest("There is no docker-compose.")
        self.run_the_job_twice("docker-compose")

    def test_the_plugin(self):
        probe = subprocess.run(["docker", "compose", "version"], capture_output=True)
        if probe.returncode != 0:
            self.skipTest("docker has no compose plugin.")
        self.run_the_job_twice("docker", "compose")
