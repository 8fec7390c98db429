"""The image, and the package that it installs into a clean system."""

import unittest

import engine
from engine import docker, inspect, until

MAIN_JOB = "muster run --workers 2 --devices 2 -- muster-demo"


class ImageTest(unittest.TestCase):
    def setUp(self):
        self.image = engine.muster_image()
        self.addCleanup(engine.remove, "container")

    def test_the_main_job_runs_without_privileges(self):
        bare = ["--network=none", "--read-only", "--cap-drop=ALL"]
        said = docker("run", *bare, self.image, "sh", "-c", f"id -u && {MAIN_JOB}")
        self.assertEqual(said.split()[0], "10001")
        self.assertIn("Every element is right.", said)

    def test_it_adds_little_to_its_base(self):
        base = int(inspect(engine.base_image(), ".Size"))
        self.assertLess(int(inspect(self.image, ".Size")) - base, 50e6)

    def test_health_follows_the_daemon_and_docker_stops_it_cleanly(self):
        # Behind an init, since a container's first process cannot be frozen.
        quick = ["--init", "--health-interval=200ms", "--health-retries=1"]
        container = docker("run", "--detach", "--network=none", *quick, self.image)

        def becomes(health):
            until(lambda: inspect(container, ".State.Health.Status") == health, health)

        def signal_daemon(name):
            script = f"kill -{name} $(cat /proc/1/task/1/children)"
            docker("exec", container, "sh", "-c", script)

        becomes("healthy")
        signal_daemon("STOP")
        becomes("unhealthy")
        signal_daemon("CONT")
        becomes("healthy")
        docker("stop", container)
        self.assertEqual(inspect(container, ".State.ExitCode"), "0")

    def test_the_package_can_be_purged_and_brings_the_units_user(self):
        package = engine.SOURCE / engine.package("muster")
        script = f"""
            dpkg --purge muster
            userdel muster
            test ! -e /usr/bin/musterd
            dpkg --install /muster.deb
            unit=/usr/lib/systemd/system/musterd.service
            runuser -u $(sed -n 's/^User=//p' $unit) -- {MAIN_JOB}
        """
        options = ["--user=root", "--network=none", f"-v={package}:/muster.deb:ro"]
        said = docker("run", *options, self.image, "sh", "-exc", script)
        self.assertIn("Every element is right.", said)
