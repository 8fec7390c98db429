"""Three workers that elect their resolver in three members of etcd, all over TLS."""

import json
import shutil

import engine
from containers import OK, TLS_DIR, ContainerTest
from engine import docker

MEMBERS = [f"etcd-{index}" for index in range(3)]


class FailoverTest(ContainerTest):
    def start_etcd(self, name):
        """This machine's own program runs there, as the image is of its release."""
        peers = ",".join(f"{each}=http://{each}:2380" for each in MEMBERS)
        container = docker(
            *("create", "--no-healthcheck", *self.tls, f"--network={self.network}"),
            *(f"--network-alias={name}", engine.replica_image(), "etcd"),
            *(f"--name={name}", "--data-dir=/tmp/etcd", f"--initial-cluster={peers}"),
            "--listen-peer-urls=http://0.0.0.0:2380",
            f"--initial-advertise-peer-urls=http://{name}:2380",
            "--listen-client-urls=https://0.0.0.0:2379",
            f"--advertise-client-urls=https://{name}:2379",
            *(f"--cert-file={TLS_DIR}/tls.crt", f"--key-file={TLS_DIR}/tls.key"),
            *(f"--trusted-ca-file={TLS_DIR}/ca.crt", "--client-cert-auth"),
        )
        docker("cp", "--follow-link", shutil.which("etcd"), f"{container}:/usr/bin/")
        docker("start", container)
        return container

    def holder(self, asked):
        words = "muster", "status", "--json", f"--address=worker-{asked}:7070"
        status = json.loads(docker("exec", self.workers[asked], *words, status=None))
        return int(status["clusters"][0]["resolver"]["task"].removeprefix("worker:"))

    def train(self, replicas):
        for _ in range(5):
            self.together(replicas, "sum", 300_001)
            self.assertEqual(self.together(replicas, "commit", 1), [1] * len(replicas))

    def test_training_goes_on_without_the_resolver_and_a_member_of_etcd(self):
        members = [self.start_etcd(name) for name in MEMBERS]
        etcd = ",".join(f"{name}:2379" for name in MEMBERS)
        for index in range(3):
            self.start_worker(index, f"-eMUSTER_ETCD={etcd}")
        replicas = [self.replica_beside(index) for index in range(3)]
        self.together(replicas, "connect", 1)
        self.train(replicas)

        old = self.holder(0)
        docker("stop", members[old])  # The one that it began with.
        self.train(replicas)
        self.together(replicas, "reform")
        self.train(replicas)

        old = self.holder(0)
        docker("network", "disconnect", self.network, self.workers[old])
        survivors = replicas[:old] + replicas[old + 1 :]
        # It would settle for a group of one, which its own resolver must not grant.
        replicas[old].tell("reform", 1)
        self.assertEqual(self.together(survivors, "reform", 2), [0, 1])
        self.train(survivors)

        alias = f"--alias=worker-{old}"
        docker("network", "connect", alias, self.network, self.workers[old])
        self.together(survivors, "reform", 3)
        answer = replicas[old].answer()
        self.assertEqual((answer.code, answer.text), (OK, str(old)))
        self.train(replicas)
