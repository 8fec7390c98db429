"""`muster status`, `muster doctor`, metrics and logs give the one true cause."""

import json
import sys

import certificates
from hosts import PORT, TOKEN, HostsTest, torchrun

SCRAPE = """
import http.client
server = http.client.HTTPConnection("127.0.0.1", 9464)
server.request("GET", "/metrics")
print(server.getresponse().read().decode())
"""


class StatusTest(HostsTest):
    def start_waiting_job(self):
        """Rank 2 never reads its input. Returns once all have their links."""
        self.c.run("mkfifo", self.folder / "never.npy")
        for rank, host in enumerate(self.hosts):
            variables = torchrun(rank, "a") | {"MUSTER_TIMEOUT": "2m"}
            if host is self.c:
                words = ("muster", "all-gather", "never.npy", "-o", "out.npy")
                self.start_on(host, *words, **variables)
            else:
                self.start_gather(host, rank, **variables)
        self.await_links(self.b)

    def test_status_and_trace_need_no_token_to_see_a_whole_job(self):
        self.start_waiting_job()
        for host in self.hosts:
            workers = self.workers_seen_from(host)
            self.assertEqual([worker["host"] for worker in workers], ["a", "b", "c"])
        self.until(
            lambda: "missing: rank 2" in self.run_on(self.b, "muster", "status").out
        )
        self.assertEqual(self.run_on(self.b, "muster", "trace").err, "")

        self.c.drop("ip saddr 10.0.0.2 tcp flags syn")
        status = self.run_on(self.b, "muster", "status").out
        self.assertRegex(status, "worker:2 at .* NOT ANSWERING: no reply within 1s")
        self.assertEqual(status.count("NOT ANSWERING"), 1)

    def test_nor_to_see_the_cluster_of_a_file(self):
        cluster = self.write_cluster(security={})
        self.start_daemons(cluster | {"MUSTER_TOKEN": TOKEN})
        workers = self.workers_seen_from(self.b, **cluster)
        self.assertEqual([worker["answering"] for worker in workers], [True] * 3)

    def test_local_status_does_not_speak_ill_of_those_that_it_has_not_asked(self):
        self.start_daemons(self.write_cluster())
        status = self.run_on(self.b, "muster", "status", "--local").out
        self.assertNotIn("NOT ANSWERING", status)
        self.assertIn(f"worker:2 at c:{PORT} was not asked", status)
        workers = self.workers_seen_from(self.b, "--local")
        self.assertEqual([w["answering"] for w in workers], [None, True, None])

    def test_doctor_needs_no_flags_to_check_the_links_of_a_running_job(self):
        self.b.drop("ip saddr 10.0.0.3")
        for rank, host in enumerate(self.hosts):
            self.start_on(host, "musterd", **torchrun(rank, "a"))

        def links():
            return [w.get("no_link_to") for w in self.workers_seen_from(self.a)]

        self.until(lambda: links() == [[], ["worker:2"], ["worker:1"]])
        doctor = self.run_on(self.a, "muster", "doctor", status=1)
        (failure,) = self.failures(doctor)
        self.assertRegex(failure, "worker:1 at .* has no link with worker:2 at ")


class ResolverTest(HostsTest):
    def connected(self, host):
        lines = host.run(sys.executable, "-c", SCRAPE).splitlines()
        (line,) = (x for x in lines if x.startswith("muster_resolver_connected "))
        return float(line.split()[1])

    def test_a_worker_that_is_cut_off_from_the_resolver_shows(self):
        cluster = self.write_cluster(resolver="a:7071", heartbeat_timeout="2s")
        self.start_on(self.a, "musterd", "--task=resolver", **cluster)
        self.start_daemons(cluster, "--metrics=9464")
        self.until(lambda: self.connected(self.c) == 1)
        self.run_on(self.b, "muster", "doctor", **cluster)

        self.a.drop("ip saddr 10.0.0.3 tcp dport 7071")
        self.until(lambda: self.connected(self.c) == 0)
        self.assertEqual(self.connected(self.b), 1)
        doctor = self.run_on(self.b, "muster", "doctor", status=1, **cluster)
        (failure,) = self.failures(doctor)
        self.assertIn(f"c:{PORT} has no link with the resolver at a:7071", failure)


class CertificatesTest(HostsTest):
    def setUp(self):
        super().setUp()
        self.muster("certs", "ours")
        self.muster("certs", "theirs")
        self.cluster = self.write_cluster(security={"tls_dir": "ours/cluster"})

    def test_doctor_gives_a_fault_in_its_own_certificate_once(self):
        self.start_daemons(self.cluster)
        certificates.issue(self.folder / "ours/ca", self.folder / "expired", days=-1)
        for folder, cause in ("expired", "expired on"), ("theirs/cluster", "another"):
            words = ("muster", "doctor", "--tls-dir", folder)
            doctor = self.run_on(self.b, *words, status=1, **self.cluster)
            (failure,) = self.failures(doctor)
            self.assertRegex(failure, f"security .*{cause}")
            self.assertEqual(doctor.err, "")

    def attempts(self):
        """How many TCP connections c has begun."""
        rows = [x.split() for x in self.c.run("cat", "/proc/net/snmp").splitlines()]
        names, counts = (row for row in rows if row[0] == "Tcp:")
        return int(counts[names.index("ActiveOpens")])

    def test_a_daemon_that_is_refused_says_why_once(self):
        others = [self.start_on(h, "musterd", **self.cluster) for h in (self.a, self.b)]
        self.until(lambda: all("Listening" in daemon.err for daemon in others))
        plain = json.loads((self.folder / "cluster.json").read_text())
        plain["security"] = {"token_file": "token"}
        (self.folder / "plain.json").write_text(json.dumps(plain))
        for flag, cause in (
            ("--tls-dir=theirs/cluster", "signed by another authority"),
            ("--cluster=plain.json", "requires mutual TLS"),
        ):
            with self.subTest(cause):
                enough = self.attempts() + 30
                daemon = self.start_on(self.c, "musterd", flag, **self.cluster)
                self.until(lambda: cause in daemon.err and self.attempts() > enough)  # noqa: B023
                said = [x for x in daemon.err.splitlines() if "Listening" not in x]
                daemon.process.terminate()
                self.finish(daemon)
                self.assertEqual(len(said), 1, said)
        for daemon in others:
            for line in daemon.err.splitlines():
                self.assertRegex(line, r"^[-\d]+ [:.\d]+ musterd worker:\d: ")
