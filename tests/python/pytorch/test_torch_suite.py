"""PyTorch's own distributed tests: muster passes every one that Gloo passes."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("torch")
pytest.importorskip("expecttest")


def outcomes(backend, *names):
    command = (
        sys.executable,
        Path(__file__).with_name("torch_suite.py"),
        backend,
        *names,
    )
    lines = subprocess.check_output(command, text=True, timeout=3000).splitlines()
    return {name: rest for name, *rest in map(json.loads, lines)}


@pytest.mark.parametrize("delegate", ["", "cpu:gloo"])
def test_pytorchs_own_suite(delegate, monkeypatch):
    monkeypatch.setenv("MUSTER_TORCH_DELEGATE", delegate)
    ours = outcomes("muster")
    others = {name: why for name, (outcome, why) in ours.items() if outcome != "passed"}
    assert len(ours) - len(others) >= 100, "the suite has changed, or has not run"
    lost = [
        f"{name}: {others[name]}"
        for name, (outcome, _) in outcomes("gloo", *others).items()
        if outcome == "passed"
    ]
    assert not lost, "\n".join(lost)
