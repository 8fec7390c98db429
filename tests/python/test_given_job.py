"""A job that the caller describes, as the PyTorch backend does, hides all others."""

import contextlib
import json
import os

import pytest
from replicas import PATIENCE, script, started

PROGRAM = """
    import json, sys
    address, device = muster._native.join_daemon(json.loads(sys.argv[1]), False, None)
    assert address and device
    with muster.connect(address, device) as group:
        print(group.rank, group.all_gather(np.array([group.rank + 5])).tolist())
"""

# Each of these alone describes another job, or a faulty one.
OTHER_JOBS = {
    "TF_CONFIG": json.dumps({"cluster": {"worker": ["127.0.0.1:1", "127.0.0.1:2"]}}),
    "PMI_SIZE": "8",
    "PMIX_RANK": "7",
    "OMPI_COMM_WORLD_SIZE": "9",
    "SLURM_STEP_NODELIST": "n[",
    "SLURM_STEP_NUM_TASKS": "16",
    "GROUP_RANK": "5",
    "GROUP_WORLD_SIZE": "6",
    "LWS_GROUP_SIZE": "4",
    "MUSTER_DAEMON_PID": "1",
}


def given(rank, size, local_size):
    variables = {
        "RANK": rank,
        "WORLD_SIZE": size,
        "LOCAL_RANK": rank % local_size,
        "LOCAL_WORLD_SIZE": local_size,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": os.getpid(),
    }
    return json.dumps({name: str(value) for name, value in variables.items()})


@pytest.mark.parametrize(("size", "local_size"), [(1, 1), (2, 2), (2, 1)])
def test_other_launchers_variables_are_ignored(size, local_size):
    env = os.environ | OTHER_JOBS
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(
                started(*script(PROGRAM), given(rank, size, local_size), env=env)
            )
            for rank in range(size)
        ]
        for rank, process in enumerate(processes):
            expected = f"{rank} {list(range(5, 5 + size))}\n"
            assert process.communicate(timeout=PATIENCE) == (expected, "")


def test_musters_own_settings_apply(tmp_path):
    settings = tmp_path / "settings.yaml"
    settings.write_text("devices: 1")
    env = os.environ | OTHER_JOBS | {"MUSTER_CLUSTER": str(settings)}
    with started(*script(PROGRAM), given(0, 2, 2), env=env) as process:
        assert "only 1 devices" in process.communicate(timeout=PATIENCE)[1]
