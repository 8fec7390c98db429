"""The variables that launchers give a rank, for `counts` processes on each node."""

import os
import pathlib

from commands import children_of


def slurm(rank, counts, cyclic=False):
    """The nodes are 127.0.0.1, 127.0.0.2 and so on."""
    places = [(node, i) for node, count in enumerate(counts) for i in range(count)]
    node, local = sorted(places, key=lambda p: p[::-1] if cyclic else p)[rank]
    return {
        "SLURM_JOB_ID": os.getpid(),
        "SLURM_STEP_ID": 0,
        "SLURM_STEP_NODELIST": f"127.0.0.[1-{len(counts)}]",
        "SLURM_STEP_TASKS_PER_NODE": ",".join(map(str, counts)),
        "SLURM_STEP_NUM_TASKS": sum(counts),
        "SLURM_PROCID": rank,
        "SLURM_NODEID": node,
        "SLURM_LOCALID": local,
    }


def torchrun(rank, counts):
    place = slurm(rank, counts)
    return {
        "RANK": rank,
        "WORLD_SIZE": sum(counts),
        "LOCAL_RANK": place["SLURM_LOCALID"],
        "LOCAL_WORLD_SIZE": counts[place["SLURM_NODEID"]],
        "GROUP_RANK": place["SLURM_NODEID"],
        "GROUP_WORLD_SIZE": len(counts),
        "MASTER_ADDR": "localhost",
        "MASTER_PORT": 29500,
        "TORCHELASTIC_RUN_ID": os.getpid(),
    }


def mpirun(rank, counts, cyclic=False):
    place = slurm(rank, counts, cyclic)
    return {
        "OMPI_COMM_WORLD_RANK": rank,
        "OMPI_COMM_WORLD_SIZE": sum(counts),
        "OMPI_COMM_WORLD_LOCAL_RANK": place["SLURM_LOCALID"],
        "OMPI_COMM_WORLD_LOCAL_SIZE": counts[place["SLURM_NODEID"]],
        "PMIX_NAMESPACE": os.getpid(),
        "PMIX_SERVER_URI2": place["SLURM_NODEID"],
        "MUSTER_RESOLVER": "127.0.0.1",
    }


def virtual_torchrun(rank, counts):
    variables = torchrun(rank, counts)
    log = f"/logs/attempt_0/{variables['LOCAL_RANK']}/error.json"
    return variables | {"LOCAL_RANK": 0, "TORCHELASTIC_ERROR_FILE": log}


def deepspeed(rank, counts):
    place = slurm(rank, counts)
    return {
        "RANK": rank,
        "WORLD_SIZE": sum(counts),
        "LOCAL_RANK": place["SLURM_LOCALID"],
        "LOCAL_SIZE": counts[place["SLURM_NODEID"]],
        "CROSS_RANK": place["SLURM_NODEID"],
        "CROSS_SIZE": len(counts),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": os.getpid(),
    }


def daemons_under(pid):
    found = []
    for child in children_of(pid):
        try:
            name = pathlib.Path(f"/proc/{child}/comm").read_text()
        except OSError:
            continue
        found += [child] if name == "musterd\n" else daemons_under(child)
    return found
