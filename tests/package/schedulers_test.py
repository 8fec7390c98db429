"""What `muster resolve` makes of the manifests' and the batch script's environments."""

import json
import pathlib
import re

from commands import CommandTest
from manifests import pods_of

BATCH_SCRIPT = pathlib.Path(__file__).resolve().parents[2] / "deploy/slurm/job.sbatch"

# Runs its command once for each task, in turn, with the variables of a job step.
SRUN = """#!/bin/bash -e
while [[ $1 == -* ]]; do shift; done
export SLURM_JOB_ID=4711 SLURM_STEP_ID=0 SLURM_STEP_NODELIST="gpu[09-$((8 + NODES))]"
export SLURM_STEP_NUM_NODES=$NODES SLURM_STEP_NUM_TASKS=$((NODES * TASKS))
export SLURM_STEP_TASKS_PER_NODE="$TASKS(x$NODES)"
for ((task = 0; task < NODES * TASKS; ++task)); do
  SLURM_PROCID=$task SLURM_NODEID=$((task / TASKS)) SLURM_LOCALID=$((task % TASKS)) "$@"
done
"""


def documents(text):
    """The JSON values that stand one after another in the text."""
    while text := text.lstrip():
        value, end = json.JSONDecoder().raw_decode(text)
        yield value
        text = text[end:]


class KubernetesTest(CommandTest):
    def check(self, manifest):
        pods = pods_of(manifest)
        for index, pod in enumerate(pods):
            found = json.loads(
                self.muster("resolve", "--json", env=pod.environment).out
            )
            self.assertEqual((found["source"], found["self"]), ("Kubernetes", index))
            self.assertEqual(
                [worker["address"] for worker in found["workers"]],
                [f"{peer.dns_name}:7070" for peer in pods],
            )

    def test_indexed_job(self):
        self.check("job.yaml")

    def test_stateful_set(self):
        self.check("statefulset.yaml")


class SlurmTest(CommandTest):
    def setUp(self):
        super().setUp()
        options = dict(re.findall(r"#SBATCH --(\S+)=(\S+)", BATCH_SCRIPT.read_text()))
        self.nodes, self.tasks = int(options["nodes"]), int(options["ntasks-per-node"])
        srun = self.folder / "srun"
        srun.write_text(SRUN)
        srun.chmod(0o755)

    def sbatch(self, *command):
        script = 'PATH=$PWD:$PATH exec bash "$@"'
        env = {"NODES": str(self.nodes), "TASKS": str(self.tasks)}
        job = self.start("sh", "-c", script, "-", BATCH_SCRIPT, *command, env=env)
        return self.finish(job).out

    def test_every_task_finds_the_same_cluster_and_its_own_node(self):
        tasks = list(documents(self.sbatch("muster", "resolve", "--json")))
        self.assertEqual(
            [(task["source"], task["self"]) for task in tasks],
            [("Slurm", node) for node in range(self.nodes) for _ in range(self.tasks)],
        )
        workers = tasks[0]["workers"]
        self.assertEqual([task["workers"] for task in tasks], [workers] * len(tasks))
        self.assertEqual(
            [worker["address"].split(":")[0] for worker in workers],
            [f"gpu{9 + node:02}" for node in range(self.nodes)],
        )

    def test_each_job_has_a_token_of_its_own(self):
        (first,) = set(self.sbatch("printenv", "MUSTER_TOKEN").split())
        self.assertRegex(first, "^[0-9a-f]{64}$")
        self.assertNotIn(first, self.sbatch("printenv", "MUSTER_TOKEN"))
