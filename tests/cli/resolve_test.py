"""`muster resolve` and `muster doctor`."""

import json
import os
import socket

import certificates
from commands import CommandTest

TWO = {"worker": ["a:1", "b:1"]}


def tf_config(cluster=TWO, **keys):
    return {"TF_CONFIG": json.dumps({"cluster": cluster, **keys})}


def task(kind, index):
    return {"type": kind, "index": index}


def nodes(hosts):
    return {"SLURM_STEP_NODELIST": hosts, "SLURM_PROCID": "1", "MUSTER_PORT": "1"}


class ResolveTest(CommandTest):
    def resolve(self, *flags, **env):
        return json.loads(self.muster("resolve", "--json", *flags, env=env).out)

    def test_the_json(self):
        cluster = {"worker": ["b:7070"], "chief": ["a:7070"]}
        found = self.resolve(
            **tf_config(cluster, task=task("worker", 0)), **nodes("x,y")
        )
        self.assertEqual(
            found,
            {
                "source": "TF_CONFIG",
                "self": 1,
                "workers": [
                    {"task": "chief:0", "address": "a:7070"},
                    {"task": "worker:0", "address": "b:7070"},
                ],
                "complete": True,
                "name": "default",
                "resolver": "a:7070",
                "etcd": [],
                "devices": ["cpu:0"],
                "launch": None,
                "overruled": ["Slurm"],
            },
        )

    def test_descriptions_from_the_field(self):
        printed = "{'cluster': {'worker': ['grpc://a:1', '[2001:db8::1]:1']}}"
        for env, addresses, place in (
            (tf_config(task=task("worker", "1")), "a:1 b:1", 1),
            (tf_config(TWO | {"chief": ["c:1"]}), "c:1 a:1 b:1", None),
            (
                tf_config(TWO | {"master": ["m:1"]}, task=task("master", 0)),
                "m:1 a:1 b:1",
                0,
            ),
            (
                tf_config(
                    TWO | {"ps": ["p:1"]},
                    task=task("evaluator", 0),
                    environment="cloud",
                ),
                "a:1 b:1",
                None,
            ),
            (tf_config({"worker": {"1": "b:1", "0": "a:1"}}), "a:1 b:1", None),
            ({"TF_CONFIG": printed}, "a:1 [2001:db8::1]:1", None),
            (tf_config({"worker": ["[::1]:2222"]}), "[::1]:2222", 0),
            (nodes("r[1-2]n[01-02]"), "r1n01:1 r1n02:1 r2n01:1 r2n02:1", 1),
        ):
            with self.subTest(env):
                found = self.resolve(**env)
                listed = [worker["address"] for worker in found["workers"]]
                self.assertEqual((listed, found["self"]), (addresses.split(), place))

    def test_mistakes_from_the_field(self):
        for env, error in (
            (tf_config({"worker": {"0": "a:1", "2": "b:1"}}), "worker:1 is missing"),
            ({"TF_CONFIG": json.dumps({"sparseCluster": TWO})}, "full list"),
            (tf_config(task=task("chief", 0)), "chief:0 .* worker:0, worker:1"),
            (tf_config(task=task("worker", -1)), "worker:-1 .* worker:0, worker:1"),
            (tf_config(task=task("worker", 2)), "worker:2 .* worker:0, worker:1"),
            (tf_config({"worker": ["a:1", "a:1"]}), "same address"),
            (tf_config({"worker": ["::1:2222"]}), "in brackets"),
            (nodes("n[3-1]"), "SLURM_STEP_NODELIST.*backwards"),
        ):
            with self.subTest(env):
                command = self.muster("resolve", env=env, status=1)
                self.assertRegex(command.err, f"^muster: (TF_CONFIG|Slurm).*{error}")
                self.assertEqual(command.out, "")

    def test_flags_come_before_the_environment(self):
        addresses = self.write_cluster_file(2, task="worker:0")
        env = tf_config() | {"MUSTER_CLUSTER": "absent", "MUSTER_TASK": "worker:0"}
        flags = ("--cluster=cluster.json", "--task=worker:1")
        text = self.muster("resolve", *flags, env=env).out
        self.assertIn("from cluster.json, which comes before TF_CONFIG\n", text)
        self.assertIn(f"worker:1 at {addresses[1]} (this one)\n", text)
        self.assertIsNone(self.resolve(flags[0], "--task=ps:0")["self"])
        mistake = self.muster("resolve", flags[0], "--task=worker:2", status=2)
        self.assertIn("worker:0, worker:1", mistake.err)


class DoctorTest(CommandTest):
    def doctor(self, *flags, status, **env):
        words = ("doctor", "--cluster=cluster.json", "--task=worker:0", *flags)
        return self.muster(*words, status=status, env=env).out

    def start_worker(self, index, *flags, file="cluster.json", **env):
        words = ("musterd", "--cluster", file, f"--task=worker:{index}", *flags)
        daemon = self.start(*words, env=env)
        self.until(lambda: "Listening" in daemon.err)
        return daemon

    def assert_fails(self, report, topic, text, mend):
        self.assertRegex(report, f"FAIL +{topic} .*{text}.*\n +.*{mend}")

    def test_it_follows_a_cluster_as_that_comes_up(self):
        addresses = self.write_cluster_file(2, security={"tls_dir": "certs/cluster"})
        self.muster("certs", "certs")
        report = self.doctor(status=1)
        self.assertRegex(report, r"ok +port +port \d+ is free")
        self.assert_fails(report, "daemon", f"{addresses[1]}: nothing", "worker:1")

        for index in range(2):
            self.start_worker(index)
        self.until(lambda: '"connected":false' not in self.status())
        report = self.doctor(status=0)
        self.assertEqual(report.count(" answers: muster "), 2)
        self.assertRegex(report, r"ok +security +mutual TLS.*\n(.*\n)*ok +gpus")
        self.assertTrue(report.endswith("0 failures, 0 warnings.\n"))

        self.muster("certs", "theirs")
        report = self.doctor("--tls-dir=theirs/cluster", status=1)
        self.assert_fails(report, "security", "another authority", "one authority")

    def status(self):
        return self.muster("status", "--json", "--cluster=cluster.json").out

    def test_it_tells_what_holds_a_port(self):
        with socket.create_server(("127.0.0.1", 0)) as silent:
            addresses = [f"127.0.0.1:{silent.getsockname()[1]}", self.reserve_address()]
            for name in ("cluster", "other"):
                spec = {"name": name, "cluster": {"worker": addresses}}
                (self.folder / f"{name}.json").write_text(json.dumps(spec))
            self.start_worker(1, file="other.json")
            report = self.doctor(status=1)
        self.assert_fails(report, "port", "is in use", "ss -ltnp")
        self.assert_fails(report, "daemon", 'another cluster.*"other"', "same cluster")

    def test_it_checks_credentials_programs_and_gpus(self):
        self.write_cluster_file(1)
        self.muster("certs", "certs", "--days=2")
        (self.folder / "certs/cluster/tls.key").chmod(0o644)
        report = self.doctor("--tls-dir=certs/cluster", status=0)
        self.assertRegex(report, "warn +security .* soon\n +Run `muster certs`")
        self.assertRegex(report, "warn +security .*tls.key is open.*\n.*chmod")

        certificates.issue(self.folder / "certs/ca", self.folder / "expired", days=-1)
        old = self.folder / "musterd"
        old.write_text("#!/bin/sh\necho musterd 0.0.1\n")
        old.chmod(0o755)
        env = {"MUSTER_DAEMON": os.fspath(old), "MUSTER_DEVICES": "gpu:200"}
        report = self.doctor("--tls-dir=expired", status=1, **env)
        self.assert_fails(report, "security", "expired on", "muster certs")
        self.assert_fails(report, "version", "is musterd 0.0.1", "MUSTER_DAEMON")
        self.assert_fails(report, "gpus", "", "GPUs")

        report = self.muster("doctor", status=1, env={"FLUX_JOB_SIZE": "2"}).out
        self.assert_fails(report, "job", "FLUX_JOB_SIZE", "no replica connects")

        (self.folder / "cluster.json").write_text('{"clutser": {}}')
        self.assert_fails(self.doctor(status=1), "cluster", "did you mean", "first")

    def test_it_checks_names_and_asks_for_protection(self):
        # In a network of its own, from which no name server can be reached.
        if self.start("unshare", "-rn", "true").process.wait() != 0:
            self.skipTest("This machine does not allow user namespaces.")
        pod = {"KUBERNETES_SERVICE_HOST": "x", "MUSTER_WORKERS": "2", "HOSTNAME": "w-0"}
        doctor = self.start("unshare", "-rn", "muster", "doctor", env=pod)
        report = self.finish(doctor, 1).out
        self.assert_fails(report, "names", "w-1.w, of worker:1, does not", "headless")
        self.assert_fails(report, "security", "neither", "MUSTER_TOKEN")
