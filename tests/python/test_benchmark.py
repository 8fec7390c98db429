"""The comparison of tests/bench, at its shortest. No time is judged here."""

import json
import os
import sys

import pytest
from replicas import ROOT, output_of, started

COMPARE = sys.executable, "-B", ROOT / "tests/bench/compare.py", "--rounds=2"


def test_a_ratio_is_that_of_the_times_beside_it(tmp_path):
    pytest.importorskip("torch")
    row = "gather, 2 x 1, against Gloo"
    tables = output_of(*COMPARE, "--seconds=0", "--only", row, "--out", tmp_path)
    assert "| 2 x 1, against Gloo | " in tables
    ratios = json.loads((tmp_path / "results.json").read_text())["ratios"]
    assert len(ratios) == 4
    for each in ratios:
        assert len(each["our seconds"]) == len(each["their seconds"]) == 2
        expected = sum(each["their seconds"]) / sum(each["our seconds"])
        assert each["ratio"] == pytest.approx(expected)


def test_a_wrong_result_ends_the_comparison(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(
        "import muster\n"
        "right = muster.Group.all_reduce\n"
        "def wrong(group, x, **options):\n"
        "    result = right(group, x, **options)\n"
        "    if group.rank == 1 and len(x) == 1000:\n"
        "        result[-1][-1] += 1\n"
        "    return result\n"
        "muster.Group.all_reduce = wrong\n"
    )
    command = *COMPARE, "--only=1,000 arrays", "--out", tmp_path
    with started(*command, env=os.environ | {"PYTHONPATH": str(tmp_path)}) as process:
        tables, errors = process.communicate(timeout=60)
    assert (process.returncode, tables) == (1, "")
    assert "gave rank 1 a wrong result" in errors
