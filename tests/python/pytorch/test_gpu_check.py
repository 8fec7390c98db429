"""The folder of `./dev package gpu-check`, as far as a CPU can run it."""

import os
import subprocess
import sys

import pytest
from replicas import ROOT

pytest.importorskip("torch")


def test_the_folder_runs_by_itself(tmp_path):
    (wheel,) = (ROOT / "build/dist").glob("muster_collectives-*.whl")
    subprocess.run([ROOT / "tests/gpu/check/assemble", tmp_path, wheel], check=True)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 47 << 20
    check = subprocess.run(
        [tmp_path / "run", "--cpu", "--round=0.01"],
        # The Python that has PyTorch, and not the one that has muster too.
        env={"PATH": os.defpath, "PYTHON": f"{sys.base_prefix}/bin/python3"}
        | {"PYTHONPATH": os.path.dirname(os.path.dirname(pytest.__file__))},
        capture_output=True,
        text=True,
        timeout=480,
    )
    assert check.returncode == 0, check.stdout + check.stderr
    assert check.stdout.count("| passed |") == 10
    assert "| FSDP2 step |" in check.stdout and "beside DETAIL" in check.stdout
