"""The manifests' pods, as containers with the names and limits that they would have."""

import concurrent.futures

import engine
from containers import ContainerTest, certificates
from engine import docker, until
from manifests import environment_of, pods_of


class PodsTest(ContainerTest):
    def start_pod(self, pod):
        (mount,) = pod.container["volumeMounts"]
        return docker(
            *("run", "--detach", "--no-healthcheck", "--read-only", "--cap-drop=ALL"),
            *(f"--network={self.network}", f"--network-alias={pod.dns_name}"),
            f"--hostname={pod.hostname}",
            f"-v={certificates()}:{mount['mountPath']}:ro",
            *(f"--env={name}={value}" for name, value in pod.environment.items()),
            engine.muster_image(),
            *pod.container["command"],
        )

    def test_the_indexed_job_completes(self):
        containers = [self.start_pod(pod) for pod in reversed(pods_of("job.yaml"))]
        exits = docker("wait", *containers).split()
        logs = [docker("logs", container) for container in containers]
        self.assertEqual(exits, ["0"] * 3, logs)
        self.assertIn("Joined a group of 6", logs[-1])
        self.assertIn("Every element is right.", logs[-1])

    def test_the_stateful_set_gets_ready_alone_and_serves_a_job(self):
        pods = pods_of("statefulset.yaml")
        containers = [self.start_pod(pods[2])]
        probe = pods[2].container["readinessProbe"]["exec"]["command"]
        script = ["sh", "-c", '"$@" >/dev/null 2>&1 && echo ready', "-", *probe]
        until(lambda: docker("exec", containers[0], *script, status=None), "readiness")
        containers += [self.start_pod(pod) for pod in pods[:2]]

        (sidecar,) = pods[0].sidecars
        (mount,) = sidecar["volumeMounts"]

        def run_sidecar(container):
            return docker(
                *("run", f"--network=container:{container}"),
                f"-v={certificates()}:{mount['mountPath']}:ro",
                *(f"--env={n}={value}" for n, value in environment_of(sidecar).items()),
                engine.muster_image(),
                "muster-demo",
            )

        with concurrent.futures.ThreadPoolExecutor(3) as threads:
            said = "".join(threads.map(run_sidecar, containers))
        self.assertIn("Joined a group of 3", said)
        self.assertIn("Every element is right.", said)
