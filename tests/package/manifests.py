"""The pods that Kubernetes would make of a manifest in deploy/kubernetes."""

import dataclasses
import pathlib

import yaml

FOLDER = pathlib.Path(__file__).resolve().parents[2] / "deploy/kubernetes"


@dataclasses.dataclass
class Pod:
    hostname: str
    # As other pods of its namespace know it.
    dns_name: str
    environment: dict
    container: dict


def pods_of(name):
    service, workload = yaml.safe_load_all((FOLDER / name).read_text())
    spec = workload["spec"]
    template = spec["template"]
    is_job = workload["kind"] == "Job"
    if is_job:
        # Otherwise pods have no index, or do not all run at once.
        assert spec["completionMode"] == "Indexed"
        assert spec["parallelism"] == spec["completions"]
    subdomain = template["spec"]["subdomain"] if is_job else spec["serviceName"]

    # Otherwise pods get no names in DNS, or not until they are ready.
    assert service["metadata"]["name"] == subdomain
    assert service["spec"]["clusterIP"] == "None"
    assert service["spec"]["publishNotReadyAddresses"]
    assert service["spec"]["selector"].items() <= template["metadata"]["labels"].items()

    (container,) = template["spec"]["containers"]
    pods = []
    for index in range(spec["completions" if is_job else "replicas"]):
        hostname = f"{workload['metadata']['name']}-{index}"
        environment = {"HOSTNAME": hostname, "KUBERNETES_SERVICE_HOST": "127.0.0.1"}
        if is_job:
            environment["JOB_COMPLETION_INDEX"] = str(index)
        environment |= {entry["name"]: entry["value"] for entry in container["env"]}
        pods.append(Pod(hostname, f"{hostname}.{subdomain}", environment, container))
    return pods
