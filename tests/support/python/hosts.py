"""A test case that runs the built programs on three hosts, a, b and c."""

import json

import namespaces
import numpy as np
from commands import CommandTest

TOKEN = "the-token-of-the-job"
PORT = 7070


def torchrun(rank, master, size=3):
    """The variables of a job with one process on each node."""
    return {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": 0,
        "LOCAL_WORLD_SIZE": 1,
        "GROUP_RANK": rank,
        "GROUP_WORLD_SIZE": size,
        "MASTER_ADDR": master,
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RUN_ID": "run",
        "MUSTER_TOKEN": TOKEN,
    }


class HostsTest(CommandTest):
    def setUp(self):
        if reason := namespaces.why_unavailable():
            self.skipTest(reason)
        super().setUp()
        self.network = self.enterContext(namespaces.three_hosts())
        self.hosts = self.a, self.b, self.c = self.network.hosts

    def tearDown(self):
        self.network.close()
        super().tearDown()

    def start_on(self, host, *words, **variables):
        variables = {"MUSTER_TIMEOUT": "20s", **variables}
        env = {name: str(value) for name, value in variables.items()}
        return self.start(*host.command(*words), env=env)

    def run_on(self, host, *words, status=0, **variables):
        return self.finish(self.start_on(host, *words, **variables), status)

    def write_cluster(self, names="abc", **settings):
        """Returns the variables that give a process this cluster."""
        (self.folder / "token").write_text(TOKEN)
        (self.folder / "token").chmod(0o600)
        spec = {
            "cluster": {"worker": [f"{name}:{PORT}" for name in names]},
            "security": {"token_file": "token"},
            **settings,
        }
        (self.folder / "cluster.json").write_text(json.dumps(spec))
        return {"MUSTER_CLUSTER": "cluster.json"}

    def start_daemons(self, cluster, *flags):
        """Returns once the workers on a, b and c have all their links."""
        daemons = [self.start_on(h, "musterd", *flags, **cluster) for h in self.hosts]
        self.until(lambda: all("Listening" in daemon.err for daemon in daemons))
        self.await_links(self.a, **cluster)
        return daemons

    def workers_seen_from(self, host, *flags, **variables):
        """What `muster status` says of each worker, or [] while it finds none."""
        status = self.start_on(host, "muster", "status", "--json", *flags, **variables)
        if status.process.wait() != 0:
            return []
        return json.loads(status.out)["clusters"][0]["workers"]

    def await_links(self, host, **variables):
        def linked():
            workers = self.workers_seen_from(host, **variables)
            return workers and all(w.get("no_link_to") == [] for w in workers)

        self.until(linked)

    def start_gather(self, host, rank, length=3, **variables):
        np.save(self.folder / f"in-{rank}.npy", np.arange(length) + rank * length)
        words = ("muster", "all-gather", f"in-{rank}.npy", "-o", f"out-{rank}.npy")
        return self.start_on(host, *words, **variables)

    def assert_gathers(self, variables, length=3, hosts=None):
        """Runs a job in which each rank has its own of `variables`."""
        jobs = [
            self.start_gather(host, rank, length, **variables[rank])
            for rank, host in enumerate(hosts or self.hosts)
        ]
        for rank, job in enumerate(jobs):
            self.finish(job)
            result = self.folder / f"out-{rank}.npy"
            np.testing.assert_array_equal(np.load(result), range(len(jobs) * length))
            result.unlink()

    def failures(self, doctor):
        return [line for line in doctor.lines() if line.startswith("FAIL")]
