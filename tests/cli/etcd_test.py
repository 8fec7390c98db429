"""Workers that elect their resolver in a real etcd."""

import json
import signal
import subprocess
import time

from certificates import issue
from commands import BIN, CommandTest

OK, DEADLINE_EXCEEDED = 0, 4


class Etcd:
    """One member. It keeps its data when it is started again."""

    def __init__(self, test, tls=None):
        self._test = test
        self.address, peer = test.reserve_address(), test.reserve_address()
        url = f"{'https' if tls else 'http'}://{self.address}"
        self._flags = [
            f"--data-dir=etcd-{self.address}",
            f"--listen-client-urls={url}",
            f"--advertise-client-urls={url}",
            f"--listen-peer-urls=http://{peer}",
            f"--initial-advertise-peer-urls=http://{peer}",
            f"--initial-cluster=default=http://{peer}",
            "--heartbeat-interval=20",
            "--election-timeout=100",
        ]
        if tls:
            self._flags += [
                f"--cert-file={tls}/tls.crt",
                f"--key-file={tls}/tls.key",
                f"--trusted-ca-file={tls}/ca.crt",
                "--client-cert-auth",
            ]
        self.start()

    def start(self):
        command = self._test.start("etcd", *self._flags)
        self.process = command.process
        self._test.until(lambda: "serving" in command.err)

    def kill(self):
        self.process.kill()
        self.process.wait()


class ElectionTest(CommandTest):
    def start_cluster(self, workers, **settings):
        self.etcd = Etcd(self)
        self.addresses = self.write_cluster_file(
            workers, etcd=[self.etcd.address], **settings
        )
        self.daemons, self.replicas = {}, {}
        self.start_workers(*range(workers))
        self.together("connect", 1)

    def start_workers(self, *indices):
        for index in indices:
            self.daemons[index] = self.start(
                "musterd", "--cluster=cluster.json", f"--task=worker:{index}"
            )
            self.replicas[index] = self.start(
                BIN.parent / "tests/test_replica",
                *(self.addresses[index], 0),
                stdin=subprocess.PIPE,
            )
            self.addCleanup(self.replicas[index].process.stdin.close)

    def kill_workers(self, *indices):
        for index in indices:
            for command in self.daemons.pop(index), self.replicas.pop(index):
                command.process.kill()
                command.process.wait()

    def tell(self, index, command, number=0, milliseconds=0):
        """Returns what waits for the answer's code and text."""
        replica = self.replicas[index]
        before = len(replica.lines())
        replica.process.stdin.write(f"{command} {number} {milliseconds}\n".encode())
        replica.process.stdin.flush()

        def answer():
            code, text = self.until(lambda: replica.lines()[before:])[0].split("\t")[:2]
            return int(code), text

        return answer

    def together(self, *order, among=None, code=OK):
        waits = [self.tell(index, *order) for index in among or sorted(self.replicas)]
        answers = [wait() for wait in waits]
        self.assertEqual([each for each, _ in answers], [code] * len(waits), answers)
        return [text for _, text in answers]

    def status(self, index):
        said = self.muster(
            "status", "--json", f"--address={self.addresses[index]}", status=None
        )
        return json.loads(said.out)["clusters"][0]

    def holder(self):
        resolver = self.status(min(self.daemons))["resolver"]
        return self.addresses.index(resolver["address"])

    def test_whichever_worker_has_the_resolver_is_killed_three_times(self):
        self.start_cluster(4)
        for left in (3, 2, 1):
            self.kill_workers(self.holder())
            # The reform's own timeout is the bound.
            ranks = self.together("reform", 1, 10_000)
            self.assertEqual(ranks, [str(rank) for rank in range(left)])
            self.together("sum", 1000)
        self.assertEqual(self.status(min(self.daemons))["groups"][0]["epoch"], 4)

    def test_a_launcher_starts_again_while_the_old_resolver_stays_dead(self):
        self.start_cluster(3)
        old = self.holder()
        self.kill_workers(old)
        self.together("reform", 2)
        again = min(set(self.daemons) - {self.holder()})
        self.kill_workers(again)
        run = "run", "--cluster=cluster.json", f"--task=worker:{again}"
        self.assertEqual(self.muster(*run, "printenv", "WORLD_SIZE").out[-2:], "3\n")

    def test_a_deposed_resolver_that_wakes_grants_nothing(self):
        self.start_cluster(3, heartbeat_timeout=1)
        old = self.holder()
        others = sorted({0, 1, 2} - {old})
        host = self.replicas[old].process, self.daemons[old].process
        for process in host:
            process.send_signal(signal.SIGSTOP)
        lone = self.tell(old, "reform", 1)
        self.assertEqual(self.together("reform", 2, among=others), ["0", "1"])
        for process in host:
            process.send_signal(signal.SIGCONT)
        self.until(lambda: "no longer has the resolver" in self.daemons[old].err)
        self.together("sum", 5, among=others)
        self.together("reform", 3, among=others)
        self.assertEqual(lone(), (OK, str(old)))
        self.together("sum", 5)

    def test_calls_go_on_without_etcd_and_a_reform_names_it(self):
        self.start_cluster(2)
        for fail, mend in (
            (self.etcd.kill, self.etcd.start),
            (
                lambda: self.etcd.process.send_signal(signal.SIGSTOP),
                lambda: self.etcd.process.send_signal(signal.SIGCONT),
            ),
        ):
            fail()
            lease_ends = time.monotonic() + 3.5
            while time.monotonic() < lease_ends:
                self.together("sum", 1000)
            for text in self.together("reform", 0, 500, code=DEADLINE_EXCEEDED):
                self.assertIn(f"etcd ({self.etcd.address}) does not answer", text)
            mend()
            self.together("reform")
            self.together("sum", 5)

    def test_the_view_of_an_ended_run_is_in_nobodys_way(self):
        self.start_cluster(3)
        self.together("reform")
        self.kill_workers(0, 1, 2)
        self.start_workers(0, 1, 2)
        self.together("connect", 1)
        self.assertEqual(self.status(0)["groups"][0]["epoch"], 1)

    def test_an_etcd_that_has_lost_its_data_is_no_harm(self):
        self.start_cluster(2)
        self.etcd.kill()
        data = self.folder / f"etcd-{self.etcd.address}"
        data.rename(self.folder / "lost")
        self.etcd.start()
        keys = f"--endpoints={self.etcd.address}", "get", "--prefix", "/muster/"
        ask = "etcdctl", *keys, "--keys-only"
        self.until(lambda: "/views/" in self.finish(self.start(*ask)).out)
        self.kill_workers(self.holder())
        self.assertEqual(self.together("reform", 1), ["0"])


class SettingsTest(CommandTest):
    def job(self, env):
        words = "run", "--workers=2", "--max-restarts=1", "--", "muster", "bench"
        flags = "--sizes=8", "--iterations=1"
        return self.start("muster", *words, *flags, env=env)

    def test_clusters_share_an_etcd(self):
        env = {
            "MUSTER_ETCD": f" http://{Etcd(self).address}/, {self.reserve_address()}"
        }
        for job in [self.job(env), self.job(env)]:
            self.finish(job)

    def test_tls_with_the_clusters_certificates_or_its_own(self):
        for name in "ours", "theirs":
            self.muster("certs", name)
        own = issue(
            self.folder / "theirs/ca",
            self.folder / "etcd",
            extensions="subjectAltName=IP:127.0.0.1",
        )
        shared = {"MUSTER_TLS_DIR": "ours/cluster"}
        first, second = Etcd(self, "ours/cluster"), Etcd(self, own)
        self.finish(self.job(shared | {"MUSTER_ETCD": f"https://{first.address}"}))
        other = shared | {"MUSTER_ETCD": f"https://{second.address}"}
        self.finish(self.job(other | {"MUSTER_ETCD_TLS_DIR": "theirs/cluster"}))
        said = self.muster("doctor", env=other, status=1).out
        self.assertRegex(said, rf"etcd +{second.address}, over TLS, does not answer")

    def test_doctor_asks_each_member(self):
        etcd, absent = Etcd(self), self.reserve_address()
        env = {"MUSTER_ETCD": f"{etcd.address},{absent}"}
        said = self.muster("doctor", env=env, status=None).out
        self.assertRegex(said, rf"(?i)ok +etcd +{etcd.address} answers")
        self.assertRegex(said, rf"(?i)warn\w* +etcd +{absent} does not answer")
        etcd.kill()
        said = self.muster("doctor", env=env, status=1).out
        self.assertRegex(said, rf"(?i)fail +etcd +{etcd.address} does not answer")

    def test_bad_settings_are_named(self):
        daemon = "musterd", "--cluster=cluster.json", "--task=worker:0"
        for settings, text in (
            ({"etcd": ["etcd.invalid:2379"]}, "etcd at etcd.invalid:2379 needs TLS"),
            ({"etcd": ["localhost"]}, "cluster.json:1"),
            ({"etcd": "localhost:1", "resolver": "localhost:2"}, 'remove "resolver"'),
        ):
            self.write_cluster_file(2, **settings)
            self.assertIn(text, self.finish(self.start(*daemon), None).err)
