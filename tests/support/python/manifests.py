"""The pods that Kubernetes would make of a manifest in deploy/kubernetes."""

import dataclasses
import pathlib

import yaml

FOLDER = pathlib.Path(__file__).resolve().parents[3] / "deploy/kubernetes"
NAMESPACE = "default"


def environment_of(container):
    return {entry["name"]: entry["value"] for entry in container["env"]}


@dataclasses.dataclass
class Pod:
    hostname: str
    subdomain: str
    # As other pods of its namespace know it.
    dns_name: str
    # Of the first container.
    environment: dict
    container: dict
    sidecars: list

    @property
    def full_name(self):
        """As it stands in the pod's own hosts file."""
        return f"{self.hostname}.{self.subdomain}.{NAMESPACE}.svc.cluster.local"


def _pod(template, hostname, subdomain, **variables):
    container, *sidecars = template["spec"]["containers"]
    variables |= {"HOSTNAME": hostname, "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    variables |= environment_of(container)
    dns_name = f"{hostname}.{subdomain}"
    return Pod(hostname, subdomain, dns_name, variables, container, sidecars)


def _check_service(service, template, subdomain):
    # Otherwise pods get no names in DNS, or not until they are ready.
    assert service["metadata"]["name"] == subdomain
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["publishNotReadyAddresses"]
    assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()


def _indexed_pods(name, spec, subdomain):
    # Otherwise pods have no index, or do not all run at once.
    assert spec["completionMode"] == "Indexed"
    assert spec["parallelism"] == spec["completions"]
    return [
        _pod(spec["template"], f"{name}-{i}", subdomain, JOB_COMPLETION_INDEX=str(i))
        for i in range(spec["completions"])
    ]


def _job(name, spec, service):
    subdomain = spec["template"]["spec"]["subdomain"]
    _check_service(service, spec["template"], subdomain)
    return _indexed_pods(name, spec, subdomain)


def _stateful_set(name, spec, service):
    template, subdomain = spec["template"], spec["serviceName"]
    _check_service(service, template, subdomain)
    return [_pod(template, f"{name}-{i}", subdomain) for i in range(spec["replicas"])]


def _job_set(name, spec):
    (jobs,) = spec["replicatedJobs"]
    names = [f"{name}-{jobs['name']}-{i}" for i in range(jobs["replicas"])]
    job = jobs["template"]["spec"]
    return [pod for each in names for pod in _indexed_pods(each, job, name)]


def _leader_worker_set(name, spec):
    """The pods of its first group."""
    group = spec["leaderWorkerTemplate"]
    pods = [
        _pod(
            group["workerTemplate"],
            f"{name}-0-{i}" if i else f"{name}-0",
            name,
            LWS_GROUP_SIZE=str(group["size"]),
            LWS_WORKER_INDEX=str(i),
            LWS_LEADER_ADDRESS=f"{name}-0.{name}.{NAMESPACE}",
        )
        for i in range(group["size"])
    ]
    for pod in pods:
        pod.dns_name += f".{NAMESPACE}"
    return pods


def pods_of(name):
    *services, workload = yaml.safe_load_all((FOLDER / name).read_text())
    make = {
        "Job": _job,
        "StatefulSet": _stateful_set,
        "JobSet": _job_set,
        "LeaderWorkerSet": _leader_worker_set,
    }[workload["kind"]]
    return make(workload["metadata"]["name"], workload["spec"], *services)
