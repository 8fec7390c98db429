"""Jobs under the real mpiexec of MPICH and of Open MPI 5, from conda-forge."""

import os
import pathlib
import shlex
import unittest

import namespaces
import numpy as np
from commands import CommandTest
from launches import daemons_under

# Where `./dev test launchers` installs them.
CACHE = pathlib.Path(
    os.environ.get("XDG_CACHE_HOME", "~/.cache"), "muster"
).expanduser()
RANK = "${PMI_RANK:-$OMPI_COMM_WORLD_RANK}"
GATHER = f"muster all-gather $0in{RANK}.npy -o $0out{RANK}-{{rank}}.npy"
TOKEN = "the-token-of-this-test"


class AnyMpiexec:
    def mpiexec(self, size, *flags, script=GATHER, job="", host=None):
        for rank in range(size):
            np.save(self.folder / f"{job}in{rank}.npy", [len(job) * 10 + rank])
        words = [*self.MPIEXEC, "-n", size, *flags, "sh", "-c", script, job]
        if host:
            words = host.command(*words)
        return self.start(*words, env={"TMPDIR": str(self.folder.parent)})

    def assert_gathered(self, order, job=""):
        """`order` has the launcher's ranks, in the order of the group's."""
        for place, rank in enumerate(order):
            result = np.load(self.folder / f"{job}out{rank}-{place}.npy")
            self.assertEqual(result.tolist(), [len(job) * 10 + r for r in order])

    def test_the_groups_ranks_are_the_launchers(self):
        # Once it has more processes than cores, Open MPI shuffles its local ranks.
        for size in (1, min(len(os.sched_getaffinity(0)), 32) + 1):
            self.assertEqual(self.finish(self.mpiexec(size)).err, "")
            self.assert_gathered(range(size))
            self.await_no_processes()

    def test_two_jobs_on_one_host_stay_apart(self):
        # Rank 0 of one job and rank 1 of the other come first, and would fit.
        late = f"[ {RANK} != %d ] || until [ -e go ]; do sleep 0.01; done; {GATHER}"
        jobs = [self.mpiexec(2, script=late % n, job="j" * n) for n in (0, 1)]
        self.await_daemons(2)
        (self.folder / "go").touch()
        for n, job in enumerate(jobs):
            self.finish(job)
            self.assert_gathered([0, 1], "j" * n)

    def await_daemons(self, count):
        self.until(lambda: len(daemons_under(os.getpid())) == count)

    @unittest.skipIf(namespaces.why_unavailable(), namespaces.why_unavailable())
    def test_three_hosts(self):
        with namespaces.three_hosts() as network:
            self.check_hosts(network.hosts)

    def check_hosts(self, hosts):
        # In place of ssh. The launcher starts all the others from the first host.
        cases = "".join(
            f"{host.name}) exec nsenter -t {host.pid} -n -u -m "
            f'env -C {shlex.quote(str(self.folder))} sh -c "$*";;\n'
            for host in hosts
        )
        ssh = self.folder / "remote"
        ssh.write_text(
            '#!/bin/sh\nwhile [ "${1#-}" != "$1" ]; do shift; done\n'
            f"host=$1; shift\ncase $host in\n{cases}esac\n"
        )
        ssh.chmod(0o755)
        flags = self.flags_for(ssh, "a:2,b:1,c:2")
        script = f"MUSTER_TOKEN={TOKEN} {GATHER}"
        job = self.mpiexec(5, *flags, script=f"{script}; true", host=hosts[0])
        self.assertEqual(self.finish(job).err.count("set MUSTER_RESOLVER"), 5, job)
        script = f"MUSTER_RESOLVER=a {script}"
        self.finish(self.mpiexec(5, *flags, script=script, host=hosts[0]))
        self.assert_gathered(range(5))


class MpichTest(AnyMpiexec, CommandTest):
    MPIEXEC = (CACHE / "mpich/bin/mpiexec",)

    def flags_for(self, ssh, hosts):
        return ("-launcher", "ssh", "-launcher-exec", ssh, "-hosts", hosts)

    def test_ranks_dealt_out_in_turn_are_renumbered_aloud(self):
        flags = ("-launcher", "fork", "-hosts", "127.0.0.1,127.0.0.2")
        script = f"MUSTER_RESOLVER=127.0.0.1 {GATHER}"
        job = self.finish(self.mpiexec(3, *flags, script=script))
        self.assert_gathered([0, 2, 1])
        self.assertIn("rank 1 is rank 2 of the group", job.err)

    def test_a_job_that_hides_its_size_is_refused(self):
        job = self.mpiexec(2, "-pmi-port", script="muster-demo; true")
        self.assertEqual(self.finish(job).err.count("one of at least 2"), 2, job)


class OpenMpiTest(AnyMpiexec, CommandTest):
    MPIEXEC = (CACHE / "openmpi/bin/mpiexec", "--allow-run-as-root", "--oversubscribe")

    def flags_for(self, ssh, hosts):
        return ("--prtemca", "plm_ssh_agent", ssh, "-H", hosts, "--map-by", "slot")

    def test_it_is_version_5_or_later(self):
        version = self.finish(self.start(self.MPIEXEC[0], "--version")).out
        self.assertRegex(version, r"Open MPI\) [5-9]\.")
