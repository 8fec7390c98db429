"""The manifests' jobs, on hosts with the names and variables of their pods."""

import unittest

import namespaces
from commands import CommandTest
from manifests import pods_of


@unittest.skipIf(namespaces.why_unavailable(), namespaces.why_unavailable())
class PodsTest(CommandTest):
    def check(self, manifest, replicas):
        with namespaces.Network() as network:
            said = self.run_pods(pods_of(manifest), network)
        self.assertIn(f"Joined a group of {replicas}", said)
        self.assertIn("Every element is right.", said)

    def run_pods(self, pods, network):
        hosts = {
            f"10.0.0.{i + 1}": network.host(p.hostname) for i, p in enumerate(pods)
        }
        network.switch("eth0", {host: f"{ip}/24" for ip, host in hosts.items()})
        network.name({pod.dns_name: ip for pod, ip in zip(pods, hosts, strict=True)})
        self.muster("certs", "certs")
        jobs = []
        for pod, (ip, host) in zip(pods, hosts.items(), strict=True):
            host.know({pod.full_name: ip})
            env = pod.environment | {"MUSTER_TLS_DIR": "certs/cluster"}
            jobs.append(self.start(*host.command(*pod.container["command"]), env=env))
        return "".join(self.finish(job).out for job in jobs)

    def test_job_set(self):
        self.check("jobset.yaml", 4)

    def test_leader_worker_set(self):
        self.check("leaderworkerset.yaml", 3)
